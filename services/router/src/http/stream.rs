//! The chunks of a streamed completion or chat completion.

use std::io::Write;

use serde_json::{Value, json};
use tandem_proto::v1::generate_event::Event;
use tandem_proto::v1::{Delta, GenerateEvent, Started, ToolCallDelta};

use super::error::Failure;
use super::reply::{self, Run, Usage};
use super::request::{Api, Options};
use super::sse::EventWriter;
use crate::error::RouterError;
use crate::service::Running;
use crate::unused::Unused;

/// What has been sent of one answer.
#[derive(Clone, Default)]
struct Progress {
    /// Goes out with the first chunk, since a chunk of its own would pass for the first token.
    unsent: Option<Box<Started>>,
    echoed_chars: usize,
    has_role: bool,
    /// Those that the usage has counted.
    tokens: u64,
}

pub struct ChunkWriter {
    head: String,
    /// Goes out with the first chunk.
    unused: String,
    seed: u64,
    answers: Vec<Progress>,
    choices: usize,
    options: Options,
    usage: Usage,
    out: Vec<u8>,
}

impl EventWriter for ChunkWriter {
    fn write(&mut self, event: Option<GenerateEvent>) -> Result<(), RouterError> {
        match event {
            Some(GenerateEvent { event: Some(event), answer }) => {
                self.write_choice(answer as usize, event)
            }
            Some(_) => {}
            None => {
                if self.options.has_usage {
                    self.chunk(None);
                }
                self.out.extend(b"data: [DONE]\n\n");
            }
        }
        Ok(())
    }

    /// No `[DONE]` follows.
    fn fail(&mut self, error: &RouterError) {
        let _ =
            write!(self.out, "data: {}\n\n", Failure::renamed(error, self.options.names).body());
    }

    fn output(&mut self) -> &mut Vec<u8> {
        &mut self.out
    }
}

impl ChunkWriter {
    /// For a request whose first answer has `started`.
    pub fn new(running: &Running, options: Options, started: Started, unused: &Unused) -> Self {
        let mut writer = Self {
            head: reply::head(&started, options),
            unused: reply::unused_member(unused, &started.unused_parameters, options.names),
            seed: started.seed,
            answers: vec![Progress::default(); running.answers],
            choices: running.choices,
            options,
            usage: Usage::default(),
            out: Vec::new(),
        };
        writer.write_choice(0, Event::Started(started));
        writer
    }

    /// OpenAI's Python client needs a chat's choices to open in order, and each but the first with
    /// an empty chunk. These go out with a token of the same prompt, so they fake no first token.
    fn open_choices_up_to(&mut self, index: usize) {
        for index in 0..=index {
            if self.answers[index].has_role {
                continue;
            }
            self.answers[index].has_role = true;
            let choice = json!({"index": index, "delta": {"role": "assistant"}, "logprobs": null, "finish_reason": null});
            self.chunk(Some(choice));
        }
    }

    fn write_choice(&mut self, index: usize, event: Event) {
        if self.options.api == Api::Chat && index > 0 && matches!(event, Event::Delta(_)) {
            self.open_choices_up_to(index);
        }
        let progress = &mut self.answers[index];
        let counts_prompt = index.is_multiple_of(self.choices);
        let choice = match event {
            Event::Started(started) => {
                self.usage.prompt += if counts_prompt { started.prompt_tokens.into() } else { 0 };
                progress.echoed_chars = started.prompt_text.chars().count();
                return progress.unsent = Some(Box::new(started));
            }
            Event::PromptLogprobs(scores) => {
                let run =
                    Run { tokens: &scores.tokens, after: 0, is_first: progress.unsent.is_some() };
                let mut choice = self.choice(index, Delta::default());
                choice["logprobs"] = reply::logprobs(&[run], self.options);
                choice
            }
            Event::Delta(delta) => {
                progress.tokens += delta.tokens.len() as u64;
                self.usage.completion += delta.tokens.len() as u64;
                self.choice(index, delta)
            }
            Event::Finished(finished) => {
                let cached = finished.figures.unwrap_or_default().cached_tokens;
                // No delta has listed the tokens that an answer continues from.
                self.usage.completion += u64::from(finished.completion_tokens) - progress.tokens;
                self.usage.reasoning += u64::from(finished.reasoning_tokens);
                self.usage.cached += if counts_prompt { cached.into() } else { 0 };
                let mut choice = self.choice(index, Delta::default());
                reply::add_ending(&mut choice, &finished, self.seed);
                choice
            }
        };
        self.chunk(Some(choice));
    }

    fn choice(
        &mut self,
        index: usize,
        Delta { text, tokens, reasoning, tool_calls }: Delta,
    ) -> Value {
        let Progress { unsent, echoed_chars, has_role, .. } = &mut self.answers[index];
        let mut started = unsent.take();
        let mut choice = json!({"index": index});
        if self.options.api == Api::Chat {
            let mut delta = if std::mem::replace(has_role, true) {
                json!({})
            } else {
                json!({"role": "assistant"})
            };
            if !text.is_empty() {
                delta["content"] = text.into();
            }
            let numbered = |ToolCallDelta { index, call }| {
                let mut call = reply::call_json(call.unwrap_or_default());
                call["index"] = index.into();
                call
            };
            reply::add_to_message(
                &mut delta,
                reasoning,
                tool_calls.into_iter().map(numbered).collect(),
            );
            choice["delta"] = delta;
        } else {
            let echoed = started.as_mut().map(|started| std::mem::take(&mut started.prompt_text));
            choice["text"] = (echoed.unwrap_or_default() + &text).into();
        }
        let run = Run { tokens: &tokens, after: *echoed_chars, is_first: false };
        choice["logprobs"] =
            if tokens.is_empty() { Value::Null } else { reply::logprobs(&[run], self.options) };
        if self.options.has_ids {
            started
                .into_iter()
                .for_each(|started| choice["prompt_token_ids"] = started.prompt_token_ids.into());
            choice["token_ids"] = tokens.iter().map(|token| token.id).collect();
        }
        choice["finish_reason"] = Value::Null;
        choice
    }

    /// A chunk with no choice is the one that carries the usage.
    fn chunk(&mut self, choice: Option<Value>) {
        let Self { out, head, unused, options, usage, .. } = self;
        let _ = write!(out, "data: {head}");
        let _ = serde_json::to_writer(&mut *out, choice.as_slice());
        if choice.is_none() || options.has_running_usage {
            let _ = write!(out, ",\"usage\":{}", usage.json());
        } else if options.has_usage {
            out.extend(b",\"usage\":null");
        }
        out.extend(std::mem::take(unused).into_bytes());
        out.extend(b"}\n\n");
    }
}
