//! From Anthropic's messages and their content blocks to those of `tandem.v1`.

use serde_json::Value;
use tandem_proto::v1::{Message, ToolCall};

use crate::error::RouterError;
use crate::http::chat;
use crate::http::fields::{Fields, json_text};

enum Block {
    Text(String),
    Thinking(String),
    ToolUse(ToolCall),
    ToolResult(Message),
}

/// One of the request's messages.
struct Turn {
    role: String,
    blocks: Vec<Block>,
    /// Whether the next user message ends it.
    is_temporary: bool,
}

/// Reads `system` and `messages`. A system message among the others stays in its place.
pub fn read(fields: &mut Fields) -> Result<Vec<Message>, RouterError> {
    let system = chat::content(fields, "system")?.filter(|text| !text.is_empty());
    let mut turns = fields.objects("messages", turn)?;
    if turns.is_empty() {
        return Err(fields.fault("messages", "needs at least one message"));
    }
    let last_user = turns.iter().rposition(|turn| turn.role == "user").unwrap_or(0);
    for cleared in turns[..last_user].iter_mut().filter(|turn| turn.is_temporary) {
        cleared.blocks.clear();
    }
    turns.retain(|turn| turn.role != "system" || !turn.blocks.is_empty());

    let mut messages = Vec::from_iter(system.map(|text| chat::say("system", text)));
    for run in turns.chunk_by_mut(|a, b| a.role == b.role && a.role != "system") {
        add_turns(run, &mut messages);
    }
    Ok(messages)
}

fn turn(fields: &mut Fields) -> Result<Turn, RouterError> {
    fields.skip(&["cache_control"]);
    let role: String = fields.require("role")?;
    if !["user", "assistant", "system"].contains(&&*role) {
        return Err(fields.fault("role", "has to be user, assistant or system"));
    }
    let blocks = match fields.peek("content") {
        Some(Value::Array(_)) => fields.objects("content", block)?,
        _ => vec![Block::Text(fields.require("content")?)],
    };
    let is_temporary = role == "system"
        && fields.take::<String>("clear_at")?.as_deref() == Some("next_user_message");
    Ok(Turn { role, blocks, is_temporary })
}

/// Turns of one role in a row are one message. Each result in them is a message of its own, and comes first.
fn add_turns(turns: &mut [Turn], messages: &mut Vec<Message>) {
    let mut own = chat::say(&turns[0].role, String::new());
    let earlier = messages.len();
    let mut has_text = false;
    for turn in turns {
        let mut follows_text = false;
        for block in turn.blocks.drain(..) {
            let is_text = matches!(block, Block::Text(_));
            match block {
                Block::Text(text) => {
                    // An answer's text is divided around its calls, with nothing left out.
                    if follows_text || (has_text && own.role != "assistant") {
                        own.content.push('\n');
                    }
                    own.content += &text;
                }
                Block::Thinking(text) => own.reasoning += &text,
                Block::ToolUse(call) => own.tool_calls.push(call),
                Block::ToolResult(result) => messages.push(result),
            }
            follows_text = is_text;
            has_text |= is_text;
        }
    }
    if messages.len() == earlier || has_text || !own.tool_calls.is_empty() {
        messages.push(own);
    }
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
                arguments: json_text(arguments),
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
