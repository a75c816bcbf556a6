//! Turns a node's tokens into what the client sees.

use tandem_domain::{Digest, NoiseKey, TokenId};
use tandem_proto::internal::Tokens;
use tandem_proto::v1::{Delta, FinishReason, Finished, GenerateRequest, PromptLogprobs, Token};
use tandem_proto::v1::{ToolCall, ToolCallDelta};
use tandem_text::{Detokenizer, Part, ReplyParser, Specials, StopMatcher, Tokenizer, ToolFormat};

use crate::prompt::TokenizedPrompt;

/// Gives a token, and its rivals, their text.
fn label(token: &mut Token, tokenizer: &Tokenizer) {
    token.bytes = tokenizer.bytes(TokenId(token.id)).into();
    token.text = String::from_utf8_lossy(&token.bytes).into();
    token.top.iter_mut().for_each(|rival| label(rival, tokenizer));
}

/// One answer. Its text passes the detokenizer, the stop strings and the parser, in that order.
#[derive(Clone)]
pub struct Answer {
    detokenizer: Detokenizer,
    stops: StopMatcher,
    parser: ReplyParser,
    format: ToolFormat,
    min_tokens: u32,
    includes_stop: bool,
    /// The ids of its calls follow from this, so that they repeat with the rest.
    pub key: NoiseKey,
    calls: u32,
    chars: u32,
    /// Tokens passed on so far.
    len: u32,
    /// Those of them that were reasoning, with its tags.
    reasoning_tokens: u32,
}

impl Answer {
    pub fn new(
        detokenizer: Detokenizer,
        stops: StopMatcher,
        parser: ReplyParser,
        format: ToolFormat,
        request: &GenerateRequest,
    ) -> Self {
        let min_tokens = request.min_tokens;
        let includes_stop = request.include_stop_text;
        Self {
            detokenizer,
            stops,
            parser,
            format,
            min_tokens,
            includes_stop,
            key: NoiseKey::default(),
            calls: 0,
            chars: 0,
            len: 0,
            reasoning_tokens: 0,
        }
    }

    /// Takes the tokens of one step, one at a time, so that the answer ends at the same token
    /// however they were grouped. Returns them with their text, and the end if this is it.
    pub fn extend(&mut self, step: Tokens, tokenizer: &Tokenizer) -> (Delta, Option<Finished>) {
        let mut reason = step.finish();
        let mut stop = None;
        let mut delta = Delta::default();
        let count = step.tokens.len();
        let mut text = String::new();
        for (mut token, number) in step.tokens.into_iter().zip(1..) {
            text.clear();
            let is_end_token = number == count && reason == FinishReason::End;
            if !is_end_token || self.includes_stop {
                self.detokenizer.push(tokenizer, TokenId(token.id), &mut text);
            }
            let is_hidden = !is_end_token && self.detokenizer.hides(tokenizer, TokenId(token.id));
            label(&mut token, tokenizer);
            token.offset = self.chars;
            self.chars += text.chars().count() as u32;
            self.len += 1;
            let was_reasoning = self.parser.is_reasoning();
            stop = match is_hidden {
                true => self.show_hidden(&token.text, &mut delta),
                false => self.show(&text, &mut delta),
            };
            delta.tokens.push(token);
            // Reasoning comes first, so all tokens up to here are its own or its opening tag's.
            if was_reasoning || self.parser.is_reasoning() {
                self.reasoning_tokens = self.len;
            }
            if stop.is_some() || self.parser.is_over() {
                reason = FinishReason::End;
                break;
            }
        }
        if reason == FinishReason::Unspecified {
            return (delta, None);
        }
        let stop = self.close(stop, &mut delta);
        let reason = match reason {
            _ if stop.is_some() && !self.parser.is_over() => FinishReason::Stop,
            FinishReason::End if self.calls > 0 => FinishReason::ToolCalls,
            reason => reason,
        };
        let finished = Finished {
            reason: reason.into(),
            stop: stop.filter(|_| reason == FinishReason::Stop).unwrap_or_default(),
            completion_tokens: self.len,
            reasoning_tokens: self.reasoning_tokens,
            ..Default::default()
        };
        (delta, Some(finished))
    }

    /// Adds to `delta` all that is held back, and returns the stop string that ended the answer.
    fn close(&mut self, stop: Option<String>, delta: &mut Delta) -> Option<String> {
        let stop = stop.or_else(|| {
            let mut rest = String::new();
            self.detokenizer.finish(&mut rest);
            self.show(&rest, delta)
        });
        let held =
            stop.clone().filter(|_| self.includes_stop).unwrap_or_else(|| self.stops.finish());
        let parts = [self.parser.push(&held), self.parser.finish()].concat();
        self.sort(parts, delta);
        stop
    }

    /// Adds to `delta` what is safe to show, and returns the stop string that `text` completes.
    fn show(&mut self, text: &str, delta: &mut Delta) -> Option<String> {
        let (safe, stop) = match self.len > self.min_tokens {
            true => self.stops.push(text),
            false => (text.into(), None),
        };
        let parts = self.parser.push(&safe);
        self.sort(parts, delta);
        stop
    }

    /// Takes a special token that gives no text, but may be part of a stop string.
    fn show_hidden(&mut self, name: &str, delta: &mut Delta) -> Option<String> {
        if self.len <= self.min_tokens {
            return None;
        }
        let (safe, stop) = self.stops.push_hidden(name);
        let parts = self.parser.push(&safe);
        self.sort(parts, delta);
        stop
    }

    fn sort(&mut self, parts: Vec<Part>, delta: &mut Delta) {
        for part in parts {
            match part {
                Part::Content(text) => delta.text += &text,
                Part::Reasoning(text) => delta.reasoning += &text,
                Part::Call(name) => {
                    let luck = [self.key.0, self.calls.into()].map(u64::to_le_bytes);
                    let id = self.format.call_id(Digest::of("call", luck));
                    let call = Some(ToolCall { id, name, arguments: String::new() });
                    delta.tool_calls.push(ToolCallDelta { index: self.calls, call });
                    self.calls += 1;
                }
                Part::Arguments(text) => {
                    if delta.tool_calls.is_empty() {
                        delta.tool_calls.push(ToolCallDelta { index: self.calls - 1, call: None });
                    }
                    let latest = delta.tool_calls.len() - 1;
                    delta.tool_calls[latest].call.get_or_insert_default().arguments += &text;
                }
            }
        }
    }
}

/// The tokens of a prompt that is being scored.
pub struct Scores {
    detokenizer: Detokenizer,
    chars: u32,
    /// Tokens passed on so far.
    pub len: usize,
}

impl Scores {
    pub fn new(tokenizer: &Tokenizer) -> Self {
        Self { detokenizer: Detokenizer::beginning(tokenizer, Specials::Shown), chars: 0, len: 0 }
    }

    /// Labels the prompt's next tokens.
    pub fn extend(
        &mut self,
        mut tokens: Vec<Token>,
        prompt: &TokenizedPrompt,
        tokenizer: &Tokenizer,
    ) -> PromptLogprobs {
        for token in &mut tokens {
            let mut text = String::new();
            if self.len > 0 || !prompt.has_added_start {
                self.detokenizer.push(tokenizer, TokenId(token.id), &mut text);
            }
            label(token, tokenizer);
            token.offset = self.chars;
            self.chars += text.chars().count() as u32;
            self.len += 1;
        }
        PromptLogprobs { tokens }
    }
}
