//! From Anthropic's messages and their content blocks to those of `tandem.v1`.

use serde_json::Value;
use tandem_proto::v1::{Message, ToolCall};

use crate::error::RouterError;
use crate::http::chat;
use crate::http::fields::Fields;

enum Block {
    Text(String),
    Thinking(String),
    ToolUse(ToolCall),
    ToolResult(Message),
}

/// Reads `system` and `messages`. A system message among the others stays in its place.
pub fn read(fields: &mut Fields) -> Result<Vec<Message>, RouterError> {
    let system = chat::content(fields, "system")?.filter(|text| !text.is_empty());
    let turns = fields.objects("messages", turn)?;
    if turns.is_empty() {
        return Err(fields.fault("messages", "needs at least one message"));
    }
    let system = system.map(|text| chat::say("system", text));
    Ok(system.into_iter().chain(turns.into_iter().flatten()).collect())
}

/// Each result in a turn is a message of its own, and comes before the turn's text.
fn turn(fields: &mut Fields) -> Result<Vec<Message>, RouterError> {
    fields.skip(&["cache_control"]);
    let role: String = fields.require("role")?;
    if !["user", "assistant", "system"].contains(&&*role) {
        return Err(fields.fault("role", "has to be user, assistant or system"));
    }
    let blocks = match fields.peek("content") {
        Some(Value::Array(_)) => fields.objects("content", block)?,
        _ => vec![Block::Text(fields.require("content")?)],
    };
    let mut messages = Vec::new();
    let mut own = chat::say(&role, String::new());
    let mut texts = Vec::new();
    for block in blocks {
        match block {
            Block::Text(text) => texts.push(text),
            Block::Thinking(text) => own.reasoning += &text,
            Block::ToolUse(call) => own.tool_calls.push(call),
            Block::ToolResult(result) => messages.push(result),
        }
    }
    if messages.is_empty() || !texts.is_empty() || !own.tool_calls.is_empty() {
        messages.push(Message { content: texts.join("\n"), ..own });
    }
    Ok(messages)
}

fn block(fields: &mut Fields) -> Result<Block, RouterError> {
    fields.skip(&["cache_control", "signature", "caller"]);
    match fields.peek("type").and_then(Value::as_str) {
        Some("thinking") => {
            fields.skip(&["type"]);
            Ok(Block::Thinking(fields.require("thinking")?))
        }
        Some("redacted_thinking") => {
            fields.note_all_unused("redacted_thinking");
            Ok(Block::Thinking(String::new()))
        }
        Some("tool_use") => {
            fields.skip(&["type"]);
            let arguments = fields.value("input").ok_or_else(|| fields.missing("input"))?;
            Ok(Block::ToolUse(ToolCall {
                id: fields.require("id")?,
                name: fields.require("name")?,
                arguments: chat::json_text(arguments),
            }))
        }
        Some("tool_result") => {
            fields.skip(&["type"]);
            let mut text = chat::content(fields, "content")?.unwrap_or_default();
            // Templates have no place for the flag.
            if fields.take("is_error")? == Some(true) {
                text.insert_str(0, "Error: ");
            }
            let tool_call_id = fields.require("tool_use_id")?;
            Ok(Block::ToolResult(Message { tool_call_id, ..chat::say("tool", text) }))
        }
        _ => chat::part(fields).map(Block::Text),
    }
}
