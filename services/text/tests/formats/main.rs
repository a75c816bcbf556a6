//! Each family's prompts, reasoning and tool calls, from a template to the parts of an answer.

mod custom_tools;
mod dates;
mod glm;
mod granite;
mod harmony;
mod model;
mod qwen_coder;
mod roles;
mod think_tags;
