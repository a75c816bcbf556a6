//! From the messages and tools of a body to a `tandem.v1` chat. Responses and Messages share its parts.

use serde_json::{Value, json};
use tandem_proto::v1::{Chat, Message, Tool, ToolCall, ToolChoice};

use super::fields::{Fields, json_text};
use super::parameters;
use crate::error::RouterError;

/// The members in which clients put an image, a video or a sound, in a message or in a part.
const MEDIA: [&str; 9] = [
    "image",
    "images",
    "image_url",
    "image_embeds",
    "video",
    "video_url",
    "audio",
    "audio_url",
    "input_audio",
];
const TEXT_ONLY: &str = "Tandem's models read only text and tool calls; remove it";

pub fn say(role: &str, content: String) -> Message {
    Message { role: role.into(), content, ..Message::default() }
}

pub fn read(fields: &mut Fields) -> Result<Chat, RouterError> {
    fields.refuse(&["functions", "function_call"], "use tools and tool_choice")?;
    let choice = tool_choice(fields)?;
    let chat = Chat {
        messages: fields.objects("messages", message)?,
        tools: fields.objects("tools", |item| function(item, |named| tool(named, "parameters")))?,
        parallel_tool_calls: fields.take("parallel_tool_calls")?,
        reasoning_effort: fields.take("reasoning_effort")?.unwrap_or_default(),
        ..choice
    };
    parameters::template_options(fields, chat)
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

/// A function whose schema is the member `schema`.
pub fn tool(function: &mut Fields, schema: &'static str) -> Result<Tool, RouterError> {
    Ok(Tool {
        name: function.require("name")?,
        description: function.take("description")?,
        parameters: function.value(schema).map(|schema| schema.to_string()).unwrap_or_default(),
        strict: function.take("strict")?.unwrap_or(false),
        input: None,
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
            choice.require_object("allowed_tools", |allowed| {
                let names = allowed.objects("tools", function_name)?;
                allowed_tools(allowed, names)
            })
        }),
        Some(false) => {
            let required_tool = fields.require_object(NAME, function_name)?;
            Ok(Chat { tool_choice: ToolChoice::Required.into(), required_tool, ..Chat::default() })
        }
        None => Ok(Chat { tool_choice: mode(fields, NAME)?.into(), ..Chat::default() }),
    }
}

pub fn mode(fields: &mut Fields, name: &'static str) -> Result<ToolChoice, RouterError> {
    match fields.take::<String>(name)?.as_deref() {
        None | Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        // The second is Mistral's word.
        Some("required" | "any") => Ok(ToolChoice::Required),
        Some(_) => Err(fields.fault(name, "has to be auto, none, required or a named function")),
    }
}

fn function_name(fields: &mut Fields) -> Result<String, RouterError> {
    function(fields, nonempty_name)
}

pub fn nonempty_name(fields: &mut Fields) -> Result<String, RouterError> {
    match fields.require::<String>("name")? {
        name if name.is_empty() => {
            Err(fields.fault("name", "names no function; give it one of tools"))
        }
        name => Ok(name),
    }
}

/// Reads the `mode` in which these tools may be called.
pub fn allowed_tools(fields: &mut Fields, allowed_tools: Vec<String>) -> Result<Chat, RouterError> {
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
    fields.refuse(&MEDIA, TEXT_ONLY)?;
    let role: String = fields.require("role")?;
    let content = content(fields, "content")?.or(fields.take("refusal")?);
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

/// A member that is a string, or a list of parts that are text.
pub fn content(fields: &mut Fields, name: &'static str) -> Result<Option<String>, RouterError> {
    match fields.peek(name) {
        Some(Value::Array(_)) => Ok(Some(fields.objects(name, part)?.join("\n"))),
        _ => fields.take(name),
    }
}

pub fn part(fields: &mut Fields) -> Result<String, RouterError> {
    // Clients send back what came with an answer, and what their libraries added.
    fields.skip(&["cache_control", "id", "index", "annotations", "citations", "logprobs"]);
    fields.skip(&["parsed", "parsed_output"]);
    // vLLM takes such a part without its type.
    if !fields.has("type") {
        fields.refuse(&MEDIA, TEXT_ONLY)?;
    }
    match &*fields.require::<String>("type")? {
        "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
            fields.refuse(&MEDIA, TEXT_ONLY)?;
            fields.require("text")
        }
        "refusal" => fields.require("refusal"),
        // What a client's search for tools has found. The model has been shown them all.
        "tool_reference" => fields.require("tool_name"),
        kind => Err(unreadable(fields, kind)),
    }
}

/// Refuses a part or an item of the type `kind`.
pub fn unreadable(fields: &Fields, kind: &str) -> RouterError {
    let kind = String::from_iter(kind.chars().take(100));
    fields.fault("type", &format!("is {kind}, but {TEXT_ONLY}"))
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
