//! An answer as server-sent events.

use std::convert::Infallible;
use std::io::Write;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderName};
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, stream};
use serde_json::{Value, json};
use tandem_proto::v1::generate_event::Event;
use tandem_proto::v1::{Delta, GenerateEvent, Started, ToolCallDelta};

use super::error::Failure;
use super::reply::{self, Run, Usage};
use super::request::{Api, Options};
use crate::error::{ErrorKind, RouterError};
use crate::service::Running;
use crate::unused::Unused;

/// Events that are ready together go out in one write, up to about this size.
const WRITE_BYTES: usize = 32 << 10;

/// Waits until a node has taken the request, so that a refusal still has its own error code.
pub async fn respond(
    mut running: Running,
    options: Options,
    unused: &Unused,
    keep_alive: Duration,
) -> Result<Response, RouterError> {
    let first = running.next().await?;
    let Some(GenerateEvent { event: Some(Event::Started(started)), .. }) = &first else {
        return Err(ErrorKind::Internal.error("the answer has no start"));
    };
    let mut writer = Writer {
        head: reply::head(started, options),
        unused: reply::unused_member(unused, &started.unused_parameters, options.names),
        seed: started.seed,
        answers: vec![Progress::default(); running.answers],
        choices: running.choices,
        options,
        usage: Usage::default(),
        out: Vec::new(),
        is_over: false,
    };
    writer.take(Ok(first));
    let body = stream::unfold((running, writer), move |(mut running, mut writer)| async move {
        while writer.out.is_empty() && !writer.is_over {
            match tokio::time::timeout(keep_alive, running.next()).await {
                Ok(event) => writer.take(event),
                Err(_) => writer.out.extend(b": keep-alive\n\n"),
            }
        }
        while !writer.is_over && writer.out.len() < WRITE_BYTES {
            let Some(event) = running.next().now_or_never() else { break };
            writer.take(event);
        }
        let out = std::mem::take(&mut writer.out);
        (!out.is_empty()).then_some((Ok::<_, Infallible>(out), (running, writer)))
    });
    let headers = [
        (CONTENT_TYPE, "text/event-stream"),
        (CACHE_CONTROL, "no-cache"),
        // Keeps nginx from holding tokens back.
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    Ok((headers, Body::from_stream(body)).into_response())
}

/// What has been sent of one answer.
#[derive(Clone, Default)]
struct Progress {
    /// Goes out with the first chunk, since a chunk of its own would pass for the first token.
    unsent: Option<Box<Started>>,
    echoed_chars: usize,
    has_role: bool,
}

struct Writer {
    head: String,
    /// Goes out with the first chunk.
    unused: String,
    seed: u64,
    answers: Vec<Progress>,
    choices: usize,
    options: Options,
    usage: Usage,
    out: Vec<u8>,
    is_over: bool,
}

impl Writer {
    /// A stream that fails ends with the error, and without `[DONE]`.
    fn take(&mut self, event: Result<Option<GenerateEvent>, RouterError>) {
        self.is_over = !matches!(event, Ok(Some(_)));
        match event {
            Ok(Some(GenerateEvent { event: Some(event), answer })) => {
                self.write(answer as usize, event)
            }
            Ok(Some(_)) => {}
            Ok(None) => {
                if self.options.has_usage {
                    self.chunk(None);
                }
                self.out.extend(b"data: [DONE]\n\n");
            }
            Err(error) => {
                _ = write!(
                    self.out,
                    "data: {}\n\n",
                    Failure::renamed(&error, self.options.names).body()
                )
            }
        }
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

    fn write(&mut self, index: usize, event: Event) {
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
                self.usage.completion += delta.tokens.len() as u64;
                self.choice(index, delta)
            }
            Event::Finished(finished) => {
                let cached = finished.figures.unwrap_or_default().cached_tokens;
                self.usage.reasoning += u64::from(finished.reasoning_tokens);
                self.usage.cached += if counts_prompt { cached.into() } else { 0 };
                let mut choice = self.choice(index, Delta::default());
                reply::add_ending(&mut choice, finished, self.seed);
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
        let Progress { unsent, echoed_chars, has_role } = &mut self.answers[index];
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
