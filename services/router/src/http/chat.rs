//! From the messages and tools of a body to a `tandem.v1` chat.

use serde_json::{Map, Value, json};
use tandem_proto::v1::{Chat, Message, Tool, ToolCall, ToolChoice, Turn};
use tandem_text::Tokenizer;

use super::fields::Fields;
use crate::directory::Directory;
use crate::error::RouterError;

/// JSON that may have come as a value or as a string that holds it.
pub fn json_text(value: Value) -> String {
    match value {
        Value::String(text) => text,
        value => value.to_string(),
    }
}

/// Puts `reasoning_effort` as the model's template knows it, if it does.
fn reasoning_effort(
    fields: &mut Fields,
    tokenizer: &Tokenizer,
    variables: &mut Map<String, Value>,
) -> Result<(), RouterError> {
    const NAME: &str = "reasoning_effort";
    let effort: String = fields.require(NAME)?;
    if let Some(known) = tokenizer.reasoning_efforts().filter(|known| !known.contains(&&*effort)) {
        let what = format!("has to be one of {} for this model", known.join(", "));
        return Err(fields.fault(NAME, &what));
    }
    if tokenizer.template_reads(NAME) {
        variables.insert(NAME.into(), effort.into());
    } else if tokenizer.template_reads("enable_thinking") && effort == "none" {
        variables.insert("enable_thinking".into(), false.into());
    } else {
        fields.note_unused(NAME);
    }
    Ok(())
}

pub fn read(fields: &mut Fields, model: &str, directory: &Directory) -> Result<Chat, RouterError> {
    let mut variables: Map<_, _> = fields.take("chat_template_kwargs")?.unwrap_or_default();
    if fields.has("reasoning_effort") {
        reasoning_effort(fields, &directory.serving(model)?.1.tokenizer, &mut variables)?;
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
    fields.refuse(&["functions", "function_call"], "use tools and tool_choice")?;
    fields.refuse(&["chat_template"], "start the nodes with --chat-template")?;
    let choice = tool_choice(fields)?;
    Ok(Chat {
        messages: fields.objects("messages", message)?,
        tools: fields.objects("tools", |tool| function(tool, self::tool))?,
        parallel_tool_calls: fields.take("parallel_tool_calls")?,
        template_variables: if variables.is_empty() {
            String::new()
        } else {
            Value::from(variables).to_string()
        },
        turn: turn.into(),
        ..choice
    })
}

/// Reads `{"type": "function", "function": …}`.
fn function<T>(
    fields: &mut Fields,
    read: impl FnOnce(&mut Fields) -> Result<T, RouterError>,
) -> Result<T, RouterError> {
    fields.only("type", &json!("function"), "Tandem has no other kind of tool")?;
    fields.skip(&["cache_control"]);
    fields.require_object("function", read)
}

fn tool(function: &mut Fields) -> Result<Tool, RouterError> {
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

/// A chat with only the fields that `tool_choice` sets.
fn tool_choice(fields: &mut Fields) -> Result<Chat, RouterError> {
    const NAME: &str = "tool_choice";
    match fields
        .peek(NAME)
        .filter(|choice| choice.is_object())
        .map(|choice| choice["type"] == "allowed_tools")
    {
        Some(true) => fields.require_object(NAME, |choice| {
            choice.skip(&["type"]);
            choice.require_object("allowed_tools", allowed_tools)
        }),
        Some(false) => {
            let required_tool = fields.require_object(NAME, function_name)?;
            Ok(Chat { tool_choice: ToolChoice::Required.into(), required_tool, ..Chat::default() })
        }
        None => Ok(Chat { tool_choice: mode(fields, NAME)?.into(), ..Chat::default() }),
    }
}

fn mode(fields: &mut Fields, name: &'static str) -> Result<ToolChoice, RouterError> {
    match fields.take::<String>(name)?.as_deref() {
        None | Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        // The second is Mistral's word.
        Some("required" | "any") => Ok(ToolChoice::Required),
        Some(_) => Err(fields.fault(name, "has to be auto, none, required or a named function")),
    }
}

fn function_name(fields: &mut Fields) -> Result<String, RouterError> {
    function(fields, |named| match named.require::<String>("name")? {
        name if name.is_empty() => {
            Err(named.fault("name", "names no function; give it one of tools"))
        }
        name => Ok(name),
    })
}

fn allowed_tools(fields: &mut Fields) -> Result<Chat, RouterError> {
    let allowed_tools = fields.objects("tools", function_name)?;
    let choice = match mode(fields, "mode")? {
        ToolChoice::Required if allowed_tools.is_empty() => {
            return Err(
                fields.fault("tools", "is empty, though a call is required; list a function")
            );
        }
        _ if allowed_tools.is_empty() => ToolChoice::None,
        choice => choice,
    };
    Ok(Chat { tool_choice: choice.into(), allowed_tools, ..Chat::default() })
}

fn message(fields: &mut Fields) -> Result<Message, RouterError> {
    // Clients send back what their libraries added to an answer.
    fields.skip(&["annotations", "parsed", "cache_control", "provider_specific_fields", "id"]);
    fields.skip(&["type"]);
    fields.refuse(&["function_call"], "use tool_calls")?;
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

fn part(fields: &mut Fields) -> Result<String, RouterError> {
    fields.skip(&["cache_control", "id", "index", "annotations"]);
    match &*fields.require::<String>("type")? {
        "text" | "input_text" | "output_text" => fields.require("text"),
        "refusal" => fields.require("refusal"),
        _ => Err(fields.fault("type", "has to be text, since Tandem's models read nothing else")),
    }
}

fn call(fields: &mut Fields) -> Result<ToolCall, RouterError> {
    fields.skip(&["index"]);
    let id = fields.take("id")?.unwrap_or_default();
    function(fields, |called| {
        called.skip(&["parsed_arguments"]);
        let arguments = called.value("arguments").map(json_text).unwrap_or_default();
        Ok(ToolCall { id, name: called.require("name")?, arguments })
    })
}
