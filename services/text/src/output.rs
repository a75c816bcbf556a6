//! One answer's way from tokens to parts: the detokenizer, the stop strings and the parser, in that order.

use tandem_domain::TokenId;

use crate::{Detokenizer, Part, ReplyParser, StopMatcher, Tokenizer};

/// How stop strings apply to an answer.
#[derive(Clone, Debug)]
pub struct Stops {
    /// Finds them.
    pub matcher: StopMatcher,
    /// None counts within this many tokens.
    pub min_tokens: u32,
    /// Whether the stop string or the end token is part of the text.
    pub includes_stop: bool,
}

/// Turns one answer's tokens into reasoning, content and tool calls.
#[derive(Clone)]
pub struct OutputProcessor {
    detokenizer: Detokenizer,
    stops: Stops,
    parser: ReplyParser,
    /// The parts that have not been taken.
    parts: Vec<Part>,
    /// The stop string that ended the answer.
    stop: Option<String>,
    has_end_token: bool,
    chars: u32,
    tokens: u32,
    reasoning_tokens: u32,
    /// The tokens since the latest that was reasoning or gave a part. They count as reasoning if that follows.
    pending_tokens: u32,
}

impl OutputProcessor {
    /// For an answer that has not begun.
    pub fn new(detokenizer: Detokenizer, stops: Stops, parser: ReplyParser) -> Self {
        Self {
            detokenizer,
            stops,
            parser,
            parts: Vec::new(),
            stop: None,
            has_end_token: false,
            chars: 0,
            tokens: 0,
            reasoning_tokens: 0,
            pending_tokens: 0,
        }
    }

    /// Takes the next token, which `is_end_token` if the model ended its answer with it.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: TokenId, is_end_token: bool) {
        self.tokens += 1;
        self.pending_tokens += 1;
        self.has_end_token = is_end_token;
        let was_reasoning = self.parser.is_reasoning();
        let earlier_parts = self.parts.len();

        let name = String::from_utf8_lossy(tokenizer.bytes(token));
        let is_delimiter = tokenizer.is_special(token) && self.parser.is_delimiter(&name);
        match (is_end_token, is_delimiter) {
            (true, _) if is_delimiter || !self.stops.includes_stop => self.push_text(""),
            (false, true) => self.push_delimiter(&name),
            (false, false) if self.detokenizer.hides(tokenizer, token) => self.push_hidden(&name),
            _ => {
                let mut text = String::new();
                self.detokenizer.push(tokenizer, token, &mut text);
                self.chars += text.chars().count() as u32;
                self.push_text(&text);
            }
        }

        if was_reasoning || self.parser.is_reasoning() {
            self.reasoning_tokens += std::mem::take(&mut self.pending_tokens);
        } else if self.parts.len() > earlier_parts {
            self.pending_tokens = 0;
        }
    }

    /// Passes on all that is held back at the end of the answer.
    pub fn finish(&mut self) {
        if self.stop.is_none() {
            self.flush_detokenizer();
        }
        let included = self.stop.clone().filter(|_| self.stops.includes_stop);
        let held = included.unwrap_or_else(|| self.stops.matcher.finish());
        self.parts.extend(self.parser.push(&held));
        let is_cut_off = self.stop.is_some() || !self.has_end_token;
        self.parts.extend(self.parser.finish(is_cut_off));
    }

    /// The parts since the last call of this method.
    pub fn take_parts(&mut self) -> Vec<Part> {
        std::mem::take(&mut self.parts)
    }

    /// Whether the answer ends here, at a stop string or after the one call that it may make.
    pub fn is_over(&self) -> bool {
        self.stop.is_some() || self.parser.is_over()
    }

    /// The stop string that ended the answer, unless a call had ended it first.
    pub fn stop(&self) -> Option<&str> {
        self.stop.as_deref().filter(|_| !self.parser.is_over())
    }

    /// The characters that the tokens so far have given.
    pub fn chars(&self) -> u32 {
        self.chars
    }

    /// The tokens so far.
    pub fn tokens(&self) -> u32 {
        self.tokens
    }

    /// The tokens that were reasoning, with its tags or its header.
    pub fn reasoning_tokens(&self) -> u32 {
        self.reasoning_tokens
    }

    fn checks_stops(&self) -> bool {
        self.tokens > self.stops.min_tokens
    }

    fn push_text(&mut self, text: &str) {
        // A header is no part of the answer's text, so a stop string such as "final" does not see it.
        if !self.checks_stops() || self.parser.is_in_header() {
            return self.parts.extend(self.parser.push(text));
        }
        let (safe, stop) = self.stops.matcher.push(text);
        self.parts.extend(self.parser.push(&safe));
        self.stop = stop;
    }

    /// Takes a special token that gives no text, but may be part of a stop string.
    fn push_hidden(&mut self, name: &str) {
        if !self.checks_stops() {
            return;
        }
        let (safe, stop) = self.stops.matcher.push_hidden(name);
        self.parts.extend(self.parser.push(&safe));
        self.stop = stop;
    }

    /// Text that is held back belongs to the message before the delimiter.
    fn push_delimiter(&mut self, name: &str) {
        self.flush_detokenizer();
        if self.stop.is_none() {
            self.push_hidden(name);
        }
        if self.stop.is_none() {
            self.parts.extend(self.parser.push(&self.stops.matcher.finish()));
            self.parts.extend(self.parser.push_delimiter(name));
        }
    }

    fn flush_detokenizer(&mut self) {
        let mut rest = String::new();
        self.detokenizer.finish(&mut rest);
        self.push_text(&rest);
    }
}
