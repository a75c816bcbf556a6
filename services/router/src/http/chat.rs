//! From the messages and tools of a body to a `tandem.v1` chat.

use serde_json::{Map, Value, json};
use tandem_proto::v1::{Chat, Message, Tool, ToolCall, ToolChoice, Turn};
use tandem_text::Tokenizer;
use tonic::Status;

use super::fields::Fields;

/// JSON that may have come as a value or as a string that holds it.
pub fn json_text(value: Value) -> String {
    match value {
        Value::String(text) => text,
        value => value.to_string(),
    }
}

/// `reasoning_effort` is taken only with the model's tokenizer, whose template has to know it.
pub fn read(fields: &mut Fields, tokenizer: Option<&Tokenizer>) -> Result<Chat, Status> {
    let mut variables: Map<_, _> = fields.take("chat_template_kwargs")?.unwrap_or_default();
    if let Some(tokenizer) = tokenizer {
        let effort: String = fields.require("reasoning_effort")?;
        if tokenizer.template_reads("reasoning_effort") {
            variables.insert("reasoning_effort".into(), effort.into());
        } else if tokenizer.template_reads("enable_thinking") && effort == "none" {
            variables.insert("enable_thinking".into(), false.into());
        } else if effort != "none" || tokenizer.template_reads("<think>") {
            return Err(
                fields.fault("reasoning_effort", "has no such setting in this model; remove it")
            );
        }
    }
    let turn =
        match (fields.take("continue_final_message")?, fields.take("add_generation_prompt")?) {
            (Some(true), Some(true)) => {
                return Err(fields
                    .fault("continue_final_message", "needs add_generation_prompt to be false"));
            }
            (Some(true), _) => Turn::Continued,
            (_, Some(false)) => Turn::Closed,
            _ => Turn::New,
        };
    if let Some(name) = ["functions", "function_call"].into_iter().find(|name| fields.has(name)) {
        return Err(fields.fault(name, "is not supported; use tools and tool_choice"));
    }
    let (tool_choice, required_tool) = tool_choice(fields)?;
    Ok(Chat {
        messages: fields.objects("messages", message)?,
        tools: fields.objects("tools", |tool| function(tool, self::tool))?,
        tool_choice: tool_choice.into(),
        required_tool,
        parallel_tool_calls: fields.take("parallel_tool_calls")?,
        template_variables: if variables.is_empty() {
            String::new()
        } else {
            Value::from(variables).to_string()
        },
        turn: turn.into(),
    })
}

/// Reads `{"type": "function", "function": …}`.
fn function<T>(
    fields: &mut Fields,
    read: impl FnOnce(&mut Fields) -> Result<T, Status>,
) -> Result<T, Status> {
    fields.only("type", &json!("function"), "Tandem has no other kind of tool")?;
    fields.skip(&["cache_control"]);
    fields.require_object("function", read)
}

fn tool(function: &mut Fields) -> Result<Tool, Status> {
    Ok(Tool {
        name: function.require("name")?,
        description: function.take("description")?,
        parameters: function
            .value("parameters")
            .map(|schema| schema.to_string())
            .unwrap_or_default(),
        strict: function.take("strict")?.unwrap_or(false),
    })
}

fn tool_choice(fields: &mut Fields) -> Result<(ToolChoice, String), Status> {
    const NAME: &str = "tool_choice";
    if fields.peek(NAME).is_some_and(Value::is_object) {
        let name: String = fields
            .require_object(NAME, |choice| function(choice, |named| named.require("name")))?;
        return match name.is_empty() {
            true => Err(fields.fault(NAME, "names no function; give it one of tools")),
            false => Ok((ToolChoice::Required, name)),
        };
    }
    let choice = match fields.take::<String>(NAME)?.as_deref() {
        None | Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("required") => ToolChoice::Required,
        Some(_) => {
            return Err(fields.fault(NAME, "has to be auto, none, required or a named function"));
        }
    };
    Ok((choice, String::new()))
}

fn message(fields: &mut Fields) -> Result<Message, Status> {
    // Clients send back what their libraries added to an answer.
    fields.skip(&["annotations", "parsed", "cache_control", "provider_specific_fields", "id"]);
    fields.only("type", &json!("text"), "remove it")?;
    let role: String = fields.require("role")?;
    let content = match fields.peek("content") {
        Some(Value::Array(_)) => Some(fields.objects("content", part)?.join("\n")),
        _ => fields.take("content")?,
    };
    let content = content.or(fields.take("refusal")?);
    if content.is_none() && role != "assistant" {
        return Err(fields.fault("content", "is missing; set it"));
    }
    let reasoning = fields.take("reasoning_content")?.or(fields.take("reasoning")?);
    Ok(Message {
        role,
        content: content.unwrap_or_default(),
        name: fields.take("name")?.unwrap_or_default(),
        reasoning: reasoning.unwrap_or_default(),
        tool_calls: fields.objects("tool_calls", call)?,
        tool_call_id: fields.take("tool_call_id")?.unwrap_or_default(),
    })
}

fn part(fields: &mut Fields) -> Result<String, Status> {
    fields.skip(&["cache_control", "id", "index", "annotations"]);
    match &*fields.require::<String>("type")? {
        kind @ ("text" | "refusal") => fields.require(kind),
        _ => Err(fields.fault("type", "has to be text, since Tandem's models read nothing else")),
    }
}

fn call(fields: &mut Fields) -> Result<ToolCall, Status> {
    fields.skip(&["index"]);
    let id = fields.take("id")?.unwrap_or_default();
    function(fields, |called| {
        called.skip(&["parsed_arguments"]);
        let arguments = called.value("arguments").map(json_text).unwrap_or_default();
        Ok(ToolCall { id, name: called.require("name")?, arguments })
    })
}
