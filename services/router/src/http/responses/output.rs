//! An answer as the items and events of a response.

use std::collections::HashMap;
use std::mem::take;

use serde_json::{Value, json};
use tandem_proto::v1::{FinishReason, Finished, Started, Token};

use super::custom_input::CustomInput;
use super::input::REASONING_PREFIX;
use super::tools::Declared;
use crate::error::{ErrorKind, RouterError};
use crate::http::blocks::{Block, BlockFormat, Events, merge, object};
use crate::http::error::Failure;
use crate::http::reply;

/// Logprobs in a response, top logprobs included. The last events of a stream each repeat them all.
const MAX_LOGPROBS: usize = 1 << 18;

enum Kind {
    Reasoning,
    /// Reasoning, for a client that shows only summaries.
    Summary,
    Message,
    FunctionCall,
    CustomToolCall(CustomInput),
}

impl Kind {
    /// The name of its events before `.delta` and `.done`, and the member that has its whole text.
    fn names(&self) -> (&'static str, &'static str) {
        match self {
            Self::Reasoning => ("response.reasoning_text", "text"),
            Self::Summary => ("response.reasoning_summary_text", "text"),
            Self::Message => ("response.output_text", "text"),
            Self::FunctionCall => ("response.function_call_arguments", "arguments"),
            Self::CustomToolCall(_) => ("response.custom_tool_call_input", "input"),
        }
    }

    /// If its text is in a part: the name of that part's events, the item's list of parts, and the index in it.
    fn part_names(&self) -> Option<[&'static str; 3]> {
        match self {
            Self::Reasoning | Self::Message => {
                Some(["response.content_part", "content", "content_index"])
            }
            Self::Summary => Some(["response.reasoning_summary_part", "summary", "summary_index"]),
            Self::FunctionCall | Self::CustomToolCall(_) => None,
        }
    }
}

/// The item that is being written.
struct Item {
    kind: Kind,
    /// Its members but for the text and the status.
    head: Value,
    /// The members by which events refer to it.
    place: Value,
    text: String,
    /// Each as JSON.
    logprobs: Vec<String>,
    sent_logprobs: usize,
}

fn list(items: &[String]) -> String {
    format!("[{}]", items.join(","))
}

impl Item {
    fn part(&self) -> String {
        match self.kind {
            Kind::Message => object(
                &json!({"type": "output_text", "text": self.text, "annotations": []}),
                &[("logprobs", &list(&self.logprobs))],
            ),
            Kind::Summary => json!({"type": "summary_text", "text": self.text}).to_string(),
            _ => json!({"type": "reasoning_text", "text": self.text}).to_string(),
        }
    }

    fn json(&self, status: &str) -> String {
        let mut item = self.head.clone();
        item["status"] = status.into();
        let Some([_, member, _]) = self.kind.part_names() else {
            item[self.kind.names().1] = self.text.clone().into();
            return item.to_string();
        };
        let is_done = status != "in_progress";
        if is_done && !matches!(self.kind, Kind::Message) {
            item["encrypted_content"] = format!("{REASONING_PREFIX}{}", self.text).into();
        }
        object(&item, &[(member, &list(&Vec::from_iter(is_done.then(|| self.part()))))])
    }

    fn event(&self, members: Value) -> Value {
        let mut event = self.place.clone();
        merge(&mut event, members);
        event
    }
}

/// What a response has only on request.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub logprobs: bool,
    pub summary: bool,
}

pub struct Output {
    /// The members of the response that are known at its start.
    head: Value,
    /// The request's parameters that it repeats, as JSON.
    echoed: Vec<(&'static str, String)>,
    declared: HashMap<String, Declared>,
    wanted: Wanted,
    logprobs: usize,
    prompt_tokens: u32,
    /// Those that are done, as JSON.
    items: Vec<String>,
    open: Option<Item>,
    sequence_number: u64,
}

impl Output {
    pub fn new(
        mut echoed: Vec<(&'static str, String)>,
        declared: HashMap<String, Declared>,
        wanted: Wanted,
    ) -> Self {
        for (name, default) in
            [("parallel_tool_calls", "true"), ("tool_choice", "\"auto\""), ("tools", "[]")]
        {
            if echoed.iter().all(|(given, _)| *given != name) {
                echoed.push((name, default.into()));
            }
        }
        Self {
            head: Value::Null,
            echoed,
            declared,
            wanted,
            logprobs: 0,
            prompt_tokens: 0,
            items: Vec::new(),
            open: None,
            sequence_number: 0,
        }
    }

    fn send(&mut self, events: &mut Events, name: &str, mut members: Value, more: &[(&str, &str)]) {
        members["sequence_number"] = self.sequence_number.into();
        self.sequence_number += 1;
        events.send(name, members, more);
    }

    /// Sends the event `name` with the response so far and these members, and returns that response.
    fn send_response(&mut self, events: &mut Events, name: &str, members: Value) -> String {
        let mut response = self.head.clone();
        merge(&mut response, members);
        let output = list(&self.items);
        let echoed = self.echoed.iter().map(|(name, json)| (*name, json.as_str()));
        let response = object(&response, &Vec::from_iter(echoed.chain([("output", &*output)])));
        self.send(events, name, json!({}), &[("response", &response)]);
        response
    }

    /// The kind of a block, the start of its id, and its own members.
    fn describe(&self, block: Block) -> (Kind, &'static str, Value) {
        let (id, name) = match block {
            Block::Reasoning if self.wanted.summary => {
                return (Kind::Summary, "rs", json!({"type": "reasoning"}));
            }
            Block::Reasoning => {
                return (Kind::Reasoning, "rs", json!({"type": "reasoning", "summary": []}));
            }
            Block::Text => {
                return (Kind::Message, "msg", json!({"type": "message", "role": "assistant"}));
            }
            Block::Call { id, name } => (id, name),
        };
        let declared = self.declared.get(&name);
        let name = declared.map_or(&name, |tool| &tool.name);
        let mut call = json!({"type": "function_call", "call_id": id, "name": name});
        if let Some(namespace) = declared.and_then(|tool| tool.namespace.clone()) {
            call["namespace"] = namespace.into();
        }
        if !declared.is_some_and(|tool| tool.is_custom) {
            return (Kind::FunctionCall, "fc", call);
        }
        call["type"] = "custom_tool_call".into();
        (Kind::CustomToolCall(CustomInput::default()), "ctc", call)
    }

    fn count_logprobs(&mut self, tokens: &[Token]) -> Result<(), RouterError> {
        self.logprobs += tokens.iter().map(|token| 1 + token.top.len()).sum::<usize>();
        if self.logprobs <= MAX_LOGPROBS {
            return Ok(());
        }
        let message = format!(
            "the response would list more than {MAX_LOGPROBS} logprobs; lower top_logprobs, or \
             stream a chat completion"
        );
        Err(ErrorKind::TooLarge.at("top_logprobs", message))
    }
}

impl BlockFormat for Output {
    const KEEP_ALIVE: &str = ": keep-alive\n\n";

    fn start(&mut self, started: &Started, extensions: Value, events: &mut Events) {
        self.prompt_tokens = started.prompt_tokens;
        self.head = json!({
            "id": reply::new_id("resp_"),
            "object": "response",
            "created_at": reply::now(),
            "model": started.model,
            "status": "in_progress",
            "error": null,
            "incomplete_details": null,
            "store": false,
            "usage": null,
        });
        merge(&mut self.head, extensions);
        self.send_response(events, "response.created", json!({}));
        self.send_response(events, "response.in_progress", json!({}));
    }

    fn open(&mut self, block: Block, events: &mut Events) {
        let (kind, prefix, mut head) = self.describe(block);
        head["id"] = reply::new_id(&format!("{prefix}_")).into();
        let index = json!({"output_index": self.items.len()});
        let mut place = json!({"item_id": head["id"], "output_index": self.items.len()});
        if let Some([_, _, index]) = kind.part_names() {
            place[index] = 0.into();
        }
        let item =
            Item { kind, head, place, text: String::new(), logprobs: Vec::new(), sent_logprobs: 0 };
        self.send(
            events,
            "response.output_item.added",
            index,
            &[("item", &item.json("in_progress"))],
        );
        if let Some([part, ..]) = item.kind.part_names() {
            self.send(
                events,
                &format!("{part}.added"),
                item.place.clone(),
                &[("part", &item.part())],
            );
        }
        self.open = Some(item);
    }

    fn extend(
        &mut self,
        text: &str,
        tokens: &[Token],
        events: &mut Events,
    ) -> Result<(), RouterError> {
        let is_message = self.open.as_ref().is_some_and(|item| matches!(item.kind, Kind::Message));
        let tokens = if is_message && self.wanted.logprobs { tokens } else { &[] };
        self.count_logprobs(tokens)?;
        let item = self.open.as_mut().expect("a block is open");
        item.logprobs.extend(tokens.iter().map(|token| reply::token_logprob(token).to_string()));
        let delta = match &mut item.kind {
            Kind::CustomToolCall(input) => input.push(text),
            _ => text.into(),
        };
        if delta.is_empty() {
            return Ok(());
        }
        item.text += &delta;
        let logprobs = list(&item.logprobs[item.sent_logprobs..]);
        item.sent_logprobs = item.logprobs.len();
        let name = format!("{}.delta", item.kind.names().0);
        let event = item.event(json!({"delta": delta}));
        self.send(events, &name, event, is_message.then_some(("logprobs", &*logprobs)).as_slice());
        Ok(())
    }

    fn close(&mut self, is_cut_off: bool, events: &mut Events) {
        let item = take(&mut self.open).expect("a block is open");
        let (name, member) = item.kind.names();
        let logprobs = list(&item.logprobs);
        let logprobs = matches!(item.kind, Kind::Message).then_some(("logprobs", &*logprobs));
        self.send(
            events,
            &format!("{name}.done"),
            item.event(json!({member: item.text})),
            logprobs.as_slice(),
        );
        if let Some([part, ..]) = item.kind.part_names() {
            self.send(
                events,
                &format!("{part}.done"),
                item.place.clone(),
                &[("part", &item.part())],
            );
        }
        let json = item.json(if is_cut_off { "incomplete" } else { "completed" });
        let index = json!({"output_index": self.items.len()});
        self.send(events, "response.output_item.done", index, &[("item", &json)]);
        self.items.push(json);
    }

    fn finish(&mut self, finished: &Finished, mut members: Value, events: &mut Events) -> String {
        let cached_tokens = finished.figures.unwrap_or_default().cached_tokens;
        members["usage"] = json!({
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
            "output_tokens": finished.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
            "total_tokens": self.prompt_tokens + finished.completion_tokens,
        });
        if finished.reason() == FinishReason::Length {
            members["status"] = "incomplete".into();
            members["incomplete_details"] = json!({"reason": "max_output_tokens"});
            return self.send_response(events, "response.incomplete", members);
        }
        members["status"] = "completed".into();
        members["completed_at"] = reply::now().into();
        self.send_response(events, "response.completed", members)
    }

    fn fail(&mut self, failure: Failure, events: &mut Events) {
        let code = match failure.error.kind {
            ErrorKind::Overloaded { .. } => "rate_limit_exceeded",
            _ if failure.status.is_client_error() => "invalid_prompt",
            _ => "server_error",
        };
        let RouterError { message, param, .. } = failure.error;
        let error = json!({"code": code, "message": message, "param": param});
        self.send_response(events, "response.failed", json!({"status": "failed", "error": error}));
    }
}
