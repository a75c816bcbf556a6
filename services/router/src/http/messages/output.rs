//! An answer as the content blocks and events of a message.

use std::collections::HashSet;

use serde_json::{Value, json};
use tandem_proto::v1::{FinishReason, Finished, Started, Token};

use crate::error::RouterError;
use crate::http::blocks::{Block, BlockFormat, Events, merge};
use crate::http::error::{ErrorFormat, Failure};
use crate::http::reply;
use crate::limits::parse_json;

/// Clients send thinking back only if it has a signature. None is ever checked.
const SIGNATURE: &str = "unsigned";

pub struct Output {
    /// What the request allowed.
    max_tokens: Option<u32>,
    /// The tools whose arguments stream as they come. SDKs fail on malformed JSON, so others wait until they are whole.
    eager_tools: HashSet<String>,
    prompt_tokens: u32,
    /// The members of the message that are known at its start.
    head: Value,
    /// Each with its text or its arguments. The last may be open.
    blocks: Vec<(Block, String)>,
}

fn as_object(arguments: &str) -> Option<Value> {
    parse_json(arguments.as_bytes(), None).ok().filter(Value::is_object)
}

/// A call's input has to be an object. Arguments that are cut off or malformed are kept as text.
fn input(arguments: &str) -> Value {
    as_object(arguments).unwrap_or_else(|| json!({"arguments": arguments}))
}

impl Output {
    pub fn new(max_tokens: Option<u32>, eager_tools: HashSet<String>) -> Self {
        Self { max_tokens, eager_tools, prompt_tokens: 0, head: Value::Null, blocks: Vec::new() }
    }

    fn stop_reason(&self, finished: &Finished) -> &'static str {
        let had_room = self.max_tokens.is_some_and(|most| finished.completion_tokens < most);
        match finished.reason() {
            FinishReason::Length if had_room => "model_context_window_exceeded",
            FinishReason::Length => "max_tokens",
            FinishReason::Stop => "stop_sequence",
            FinishReason::ToolCalls => "tool_use",
            FinishReason::End | FinishReason::Unspecified => "end_turn",
        }
    }

    /// `input_tokens` leaves the cached ones out.
    fn usage(&self, finished: &Finished) -> Value {
        let cached = finished.figures.unwrap_or_default().cached_tokens;
        json!({
            "input_tokens": self.prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": finished.completion_tokens,
        })
    }

    fn send_delta(&self, delta: Value, events: &mut Events) {
        events.send(
            "content_block_delta",
            json!({"index": self.blocks.len() - 1, "delta": delta}),
            &[],
        );
    }
}

impl BlockFormat for Output {
    const KEEP_ALIVE: &str = "event: ping\ndata: {\"type\":\"ping\"}\n\n";

    /// How much of the prompt is cached is not known yet, so the last event corrects the usage.
    fn start(&mut self, started: &Started, extensions: Value, events: &mut Events) {
        self.prompt_tokens = started.prompt_tokens;
        self.head = json!({
            "id": reply::new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": started.model,
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
            "usage": self.usage(&Finished::default()),
        });
        merge(&mut self.head, extensions);
        events.send("message_start", json!({"message": self.head}), &[]);
    }

    fn open(&mut self, block: Block, events: &mut Events) {
        let empty = match &block {
            Block::Reasoning => json!({"type": "thinking", "thinking": "", "signature": ""}),
            Block::Text => json!({"type": "text", "text": ""}),
            Block::Call { id, name } => {
                json!({"type": "tool_use", "id": id, "name": name, "input": {}})
            }
        };
        events.send(
            "content_block_start",
            json!({"index": self.blocks.len(), "content_block": empty}),
            &[],
        );
        self.blocks.push((block, String::new()));
    }

    fn extend(&mut self, text: &str, _: &[Token], events: &mut Events) -> Result<(), RouterError> {
        let Some((block, all)) = self.blocks.last_mut().filter(|_| !text.is_empty()) else {
            return Ok(());
        };
        *all += text;
        let delta = match block {
            Block::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
            Block::Text => json!({"type": "text_delta", "text": text}),
            Block::Call { name, .. } => {
                let shown = if self.eager_tools.contains(name) { text } else { "" };
                json!({"type": "input_json_delta", "partial_json": shown})
            }
        };
        self.send_delta(delta, events);
        Ok(())
    }

    fn close(&mut self, _: bool, events: &mut Events) {
        match self.blocks.last() {
            Some((Block::Reasoning, _)) => {
                self.send_delta(json!({"type": "signature_delta", "signature": SIGNATURE}), events);
            }
            Some((Block::Call { name, .. }, text)) if !self.eager_tools.contains(name) => {
                let whole =
                    as_object(text).map_or_else(|| input(text).to_string(), |_| text.clone());
                self.send_delta(json!({"type": "input_json_delta", "partial_json": whole}), events);
            }
            _ => {}
        }
        events.send("content_block_stop", json!({"index": self.blocks.len() - 1}), &[]);
    }

    fn finish(&mut self, finished: &Finished, extensions: Value, events: &mut Events) -> String {
        let stop_sequence = Some(&finished.stop).filter(|stop| !stop.is_empty());
        let ending =
            json!({"stop_reason": self.stop_reason(finished), "stop_sequence": stop_sequence});
        let usage = self.usage(finished);
        events.send(
            "message_delta",
            json!({"delta": ending, "usage": usage, "tandem": extensions["tandem"]}),
            &[],
        );
        events.send("message_stop", json!({}), &[]);

        let content = self.blocks.drain(..).map(|(block, text)| match block {
            Block::Reasoning => {
                json!({"type": "thinking", "thinking": text, "signature": SIGNATURE})
            }
            Block::Text => json!({"type": "text", "text": text}),
            Block::Call { id, name } => {
                json!({"type": "tool_use", "id": id, "name": name, "input": input(&text)})
            }
        });
        let mut message = self.head.take();
        message["content"] = content.collect();
        message["usage"] = usage;
        merge(&mut message, ending);
        merge(&mut message, extensions);
        message.to_string()
    }

    fn fail(&mut self, failure: Failure, events: &mut Events) {
        events.send("error", failure.in_format(ErrorFormat::Anthropic).body(), &[]);
    }
}
