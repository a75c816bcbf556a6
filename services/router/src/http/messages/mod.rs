//! Anthropic's Messages API.

mod input;
mod output;

use tandem_proto::v1::generate_request::Prompt;
use tandem_proto::v1::{Chat, GenerateRequest, Structure, Tool, ToolChoice, Turn};

pub use self::output::Output;
use super::blocks::BlockOptions;
use super::error::Names;
use super::fields::Fields;
use super::{chat, forms, parameters};
use crate::error::RouterError;

pub fn read(fields: &mut Fields) -> Result<(GenerateRequest, BlockOptions, Output), RouterError> {
    // Later turns of a thread hold only their new messages.
    fields.refuse(&["thread"], "Tandem stores nothing, so send all messages each time")?;
    let mut names = Names {
        prompt: "messages",
        reasoning_effort: "output_config.effort",
        stop: "stop_sequences",
        ..Names::default()
    };
    let config = fields.object("output_config", |config| {
        Ok((config.take::<String>("effort")?, config.object("format", format)?))
    });
    let (effort, form) = config?.unwrap_or_default();
    let form = match fields.object("output_format", format)? {
        Some(form) => Some(("output_format", form)),
        None => form.map(|form| ("output_config.format", form)),
    };
    let mut request = parameters::read_single(fields, form, &mut names)?;
    request.stop.extend(fields.take::<Vec<String>>("stop_sequences")?.unwrap_or_default());

    let messages = input::read(fields)?;
    let is_prefilled =
        messages.last().is_some_and(|last| last.role == "assistant" && last.tool_calls.is_empty());
    let tools = Vec::from_iter(fields.objects("tools", tool)?.into_iter().flatten());
    let eager_tools =
        tools.iter().filter(|(_, is_eager)| *is_eager).map(|(tool, _)| tool.name.clone());
    let output = Output::new(request.max_tokens, eager_tools.collect());
    let chat = Chat {
        messages,
        tools: tools.into_iter().map(|(tool, _)| tool).collect(),
        turn: if is_prefilled { Turn::Continued } else { Turn::New }.into(),
        reasoning_effort: effort.unwrap_or_default(),
        thinking: fields.object("thinking", thinking)?,
        ..fields.object("tool_choice", tool_choice)?.unwrap_or_default()
    };
    request.prompt = Some(Prompt::Chat(parameters::template_options(fields, chat)?));
    // Every prompt is cached.
    fields.skip(&["cache_control"]);
    let options = BlockOptions {
        streams: fields.take("stream")?.unwrap_or(false),
        has_ids: request.return_prompt_token_ids,
        names,
    };
    Ok((request, options, output))
}

fn format(fields: &mut Fields) -> Result<Structure, RouterError> {
    fields.only("type", &"json_schema".into(), "Tandem knows no other format")?;
    forms::named_schema(fields)
}

fn thinking(fields: &mut Fields) -> Result<bool, RouterError> {
    match &*fields.require::<String>("type")? {
        "disabled" => Ok(false),
        "enabled" | "adaptive" | "between_tools" => Ok(true),
        _ => Err(fields.fault("type", "has to be enabled, adaptive or disabled")),
    }
}

/// A tool, and whether its arguments stream as they come. `None` for one that Anthropic defines or hosts.
fn tool(fields: &mut Fields) -> Result<Option<(Tool, bool)>, RouterError> {
    fields.skip(&["cache_control", "defer_loading"]);
    match fields.take::<String>("type")?.as_deref() {
        None | Some("custom") => {
            let tool = chat::tool(fields, "input_schema")?;
            let is_eager = fields.take("eager_input_streaming")?.unwrap_or(tool.strict);
            Ok(Some((tool, is_eager)))
        }
        Some("function") => {
            Err(fields.fault("type", "is for OpenAI's routes; give name and input_schema alone"))
        }
        Some(kind) => {
            fields.note_all_unused(kind);
            Ok(None)
        }
    }
}

/// A chat with only the fields that `tool_choice` sets.
fn tool_choice(fields: &mut Fields) -> Result<Chat, RouterError> {
    let (choice, required_tool) = match &*fields.require::<String>("type")? {
        "auto" => (ToolChoice::Auto, String::new()),
        "none" => (ToolChoice::None, String::new()),
        "any" => (ToolChoice::Required, String::new()),
        "tool" => (ToolChoice::Required, chat::nonempty_name(fields)?),
        _ => return Err(fields.fault("type", "has to be auto, any, tool or none")),
    };
    let is_single: Option<bool> = fields.take("disable_parallel_tool_use")?;
    Ok(Chat {
        tool_choice: choice.into(),
        required_tool,
        parallel_tool_calls: is_single.map(|is_single| !is_single),
        ..Chat::default()
    })
}
