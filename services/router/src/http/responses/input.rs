//! From the items of a Responses request to messages.

use serde_json::{Value, json};
use tandem_proto::v1::{Message, ToolCall};
use tandem_text::Tool;

use super::tools::{Tools, name_in};
use crate::error::RouterError;
use crate::http::chat;
use crate::http::fields::{Fields, json_text};

/// Some clients send back nothing of a reasoning item but its `encrypted_content`. Ours is this, and the plain text.
pub const REASONING_PREFIX: &str = "plain:";

/// Reads `instructions` and `input`. An item may declare more `tools`.
pub fn read(fields: &mut Fields, tools: &mut Tools) -> Result<Vec<Message>, RouterError> {
    let instructions = fields.take::<String>("instructions")?.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| chat::say("system", text)));
    match fields.peek("input") {
        None => return Err(fields.missing("input")),
        Some(Value::String(_)) => messages.push(chat::say("user", fields.require("input")?)),
        Some(_) => _ = fields.objects("input", |item| read_item(item, &mut messages, tools))?,
    }
    Ok(messages)
}

fn read_item(
    item: &mut Fields,
    messages: &mut Vec<Message>,
    tools: &mut Tools,
) -> Result<(), RouterError> {
    item.skip(&["id", "status", "phase"]);
    let kind: Option<String> = item.take("type")?;
    match kind.as_deref() {
        None if !item.has("role") => return Err(item.missing("role")),
        None | Some("message") => read_message(item, messages)?,
        Some("reasoning") => {
            let text = reasoning(item)?;
            if !text.is_empty() {
                let is_fresh =
                    |turn: &Message| turn.content.is_empty() && turn.tool_calls.is_empty();
                assistant_turn(messages, is_fresh).reasoning += &text;
            }
        }
        Some(kind @ ("function_call" | "custom_tool_call")) => {
            item.skip(&["parsed_arguments"]);
            let arguments = match kind {
                "function_call" => item.value("arguments").map(json_text).unwrap_or_default(),
                _ => json!({Tool::INPUT: item.require::<String>("input")?}).to_string(),
            };
            let call = ToolCall { id: item.require("call_id")?, name: name_in(item)?, arguments };
            assistant_turn(messages, |_| true).tool_calls.push(call);
        }
        Some("function_call_output" | "custom_tool_call_output") => {
            item.skip(&["name", "namespace"]);
            let output = chat::content(item, "output")?.ok_or_else(|| item.missing("output"))?;
            let tool_call_id = item.take("call_id")?.unwrap_or_default();
            messages.push(Message { tool_call_id, ..chat::say("tool", output) });
        }
        Some("additional_tools") => {
            item.skip(&["role"]);
            tools.read(item)?;
        }
        Some("item_reference") => {
            let remedy = "is item_reference, but Tandem stores nothing; send the item itself, as \
                          clients do when store is false";
            return Err(item.fault("type", remedy));
        }
        Some(kind) => return Err(chat::unreadable(item, kind)),
    }
    Ok(())
}

fn read_message(item: &mut Fields, messages: &mut Vec<Message>) -> Result<(), RouterError> {
    let role: String = item.require("role")?;
    let text = chat::content(item, "content")?.ok_or_else(|| item.missing("content"))?;
    match &*role {
        // Text after a call came in that call's turn, since no result lies between them.
        "assistant" => {
            let goes_on = |turn: &Message| turn.content.is_empty() || !turn.tool_calls.is_empty();
            assistant_turn(messages, goes_on).content += &text;
        }
        role => messages.push(chat::say(role, text)),
    }
    Ok(())
}

/// A summary stands in where the reasoning itself is missing.
fn reasoning(item: &mut Fields) -> Result<String, RouterError> {
    let carried: String = item.take("encrypted_content")?.unwrap_or_default();
    let carried = carried.strip_prefix(REASONING_PREFIX).map(String::from);
    let summary = chat::content(item, "summary")?;
    let content = chat::content(item, "content")?.filter(|text| !text.is_empty());
    Ok(content.or(carried).or(summary).unwrap_or_default())
}

/// One turn comes as several items. Returns the latest message if it is such a turn and `goes_on`, or else a new one.
fn assistant_turn(messages: &mut Vec<Message>, goes_on: fn(&Message) -> bool) -> &mut Message {
    if !messages.last().is_some_and(|last| last.role == "assistant" && goes_on(last)) {
        messages.push(chat::say("assistant", String::new()));
    }
    messages.last_mut().expect("it has just been checked or added")
}
