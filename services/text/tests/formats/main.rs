//! Each family's prompts, reasoning and tool calls, from a template to the parts of an answer.

mod custom_tools;
mod dates;
mod deepseek;
mod glm;
mod granite;
mod harmony;
mod kimi;
mod model;
mod qwen3_5;
mod qwen_coder;
mod roles;
mod sections;
mod think_tags;
