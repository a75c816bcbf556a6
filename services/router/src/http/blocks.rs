//! One answer as a row of blocks, which Responses calls items: reasoning, text and calls, in the model's order.
//!
//! A whole response is built by the same steps as a stream, so the two cannot differ.

use std::io::Write;
use std::mem::take;

use serde_json::{Value, json};
use tandem_proto::v1::generate_event::Event;
use tandem_proto::v1::{Delta, FinishReason, Finished, GenerateEvent, Started, Token};

use super::error::{Failure, Names};
use super::reply;
use super::sse::EventWriter;
use crate::error::RouterError;
use crate::unused::Unused;

#[derive(Clone, PartialEq, Eq)]
pub enum Block {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

/// How one API writes blocks. One block at most is open.
pub trait BlockFormat: Send + 'static {
    const KEEP_ALIVE: &str;

    /// `extensions` are Tandem's own members of the response.
    fn start(&mut self, started: &Started, extensions: Value, events: &mut Events);

    fn open(&mut self, block: Block, events: &mut Events);

    /// Adds text, or a call's arguments, with the tokens that came since the last time.
    fn extend(
        &mut self,
        text: &str,
        tokens: &[Token],
        events: &mut Events,
    ) -> Result<(), RouterError>;

    fn close(&mut self, is_cut_off: bool, events: &mut Events);

    /// Returns the whole response.
    fn finish(&mut self, finished: &Finished, extensions: Value, events: &mut Events) -> String;

    fn fail(&mut self, failure: Failure, events: &mut Events);
}

/// The text of the object `members`, which is not empty, with more members that are JSON text already.
pub fn object(members: &Value, more: &[(&str, &str)]) -> String {
    let mut text = members.to_string();
    text.pop();
    for (name, json) in more {
        text.extend([",\"", name, "\":", json]);
    }
    text + "}"
}

/// Adds the members of one object to another.
pub fn merge(object: &mut Value, more: Value) {
    if let (Value::Object(object), Value::Object(more)) = (object, more) {
        object.extend(more);
    }
}

/// Named server-sent events. They are dropped unless the request streams.
pub struct Events {
    streams: bool,
    out: Vec<u8>,
    /// They go out with the next event.
    token_ids: Vec<u32>,
}

impl Events {
    /// Takes the members as [`object`] does.
    pub fn send(&mut self, name: &str, members: Value, more: &[(&str, &str)]) {
        if !self.streams {
            return;
        }
        let mut event = json!({"type": name});
        merge(&mut event, members);
        if !self.token_ids.is_empty() {
            event["token_ids"] = take(&mut self.token_ids).into();
        }
        let _ = write!(self.out, "event: {name}\ndata: {}\n\n", object(&event, more));
    }
}

#[derive(Clone, Copy)]
pub struct BlockOptions {
    pub streams: bool,
    pub has_ids: bool,
    pub names: Names,
}

pub struct BlockWriter<F> {
    format: F,
    options: BlockOptions,
    events: Events,
    seed: u64,
    open: Option<Block>,
    /// Those that came before the first block.
    early_tokens: Vec<Token>,
    token_ids: Vec<u32>,
    /// Once the answer has finished.
    pub whole: String,
}

impl<F: BlockFormat> BlockWriter<F> {
    pub fn new(mut format: F, options: BlockOptions, started: &Started, unused: &Unused) -> Self {
        let mut events =
            Events { streams: options.streams, out: Vec::new(), token_ids: Vec::new() };
        let mut extensions =
            json!({"seed": started.seed, "system_fingerprint": started.system_fingerprint});
        let unused = reply::unused_names(unused, &started.unused_parameters, options.names);
        if !unused.is_empty() {
            extensions["unused_parameters"] = unused.into();
        }
        if options.has_ids {
            extensions["prompt_token_ids"] = started.prompt_token_ids.clone().into();
        }
        format.start(started, extensions, &mut events);
        Self {
            format,
            options,
            events,
            seed: started.seed,
            open: None,
            early_tokens: Vec::new(),
            token_ids: Vec::new(),
            whole: String::new(),
        }
    }

    fn extend(&mut self, delta: Delta) -> Result<(), RouterError> {
        let Delta { text, reasoning, mut tool_calls, tokens } = delta;
        if self.options.has_ids {
            let ids = tokens.iter().map(|token| token.id);
            self.events.token_ids.extend(ids.clone());
            self.token_ids.extend(ids);
        }
        let (block, text) = match tool_calls.pop().and_then(|delta| delta.call) {
            Some(call) if call.id.is_empty() => (None, call.arguments),
            Some(call) => (Some(Block::Call { id: call.id, name: call.name }), call.arguments),
            None if !reasoning.is_empty() => (Some(Block::Reasoning), reasoning),
            None => ((!text.is_empty()).then_some(Block::Text), text),
        };
        if let Some(block) = block.filter(|block| self.open.as_ref() != Some(block)) {
            self.close(false);
            self.open = Some(block.clone());
            self.format.open(block, &mut self.events);
        }
        self.early_tokens.extend(tokens);
        match self.open {
            Some(_) => self.format.extend(&text, &take(&mut self.early_tokens), &mut self.events),
            None => Ok(()),
        }
    }

    fn close(&mut self, is_cut_off: bool) {
        if self.open.take().is_some() {
            self.format.close(is_cut_off, &mut self.events);
        }
    }

    fn finish(&mut self, finished: &Finished) {
        self.close(finished.reason() == FinishReason::Length);
        let mut extensions = json!({"tandem": reply::figures(finished, self.seed)});
        if self.options.has_ids {
            extensions["token_ids"] = take(&mut self.token_ids).into();
        }
        self.whole = self.format.finish(finished, extensions, &mut self.events);
    }
}

impl<F: BlockFormat> EventWriter for BlockWriter<F> {
    const KEEP_ALIVE: &str = F::KEEP_ALIVE;

    fn write(&mut self, event: Option<GenerateEvent>) -> Result<(), RouterError> {
        match event.and_then(|event| event.event) {
            Some(Event::Delta(delta)) => self.extend(delta)?,
            Some(Event::Finished(finished)) => self.finish(&finished),
            Some(Event::Started(_) | Event::PromptLogprobs(_)) | None => {}
        }
        Ok(())
    }

    fn fail(&mut self, error: &RouterError) {
        self.format.fail(Failure::renamed(error, self.options.names), &mut self.events);
    }

    fn output(&mut self) -> &mut Vec<u8> {
        &mut self.events.out
    }
}
