//! Sorts harmony's messages into reasoning, content and tool calls as they arrive.

use std::mem::{replace, take};

use super::tokens::{CALL, CHANNEL, CONSTRAIN, DELIMITERS, END, MESSAGE, RETURN, START};
use crate::parts::{Part, Parts};
use crate::{Calling, Turn};

const ROLE: &str = "assistant";
const RECIPIENT_PREFIX: &str = "to=";
/// More than a header takes. A longer one lacks its `<|message|>`.
const MAX_HEADER_BYTES: usize = 512;

/// What precedes a message's text.
#[derive(Clone, Default)]
struct Header {
    /// With a space in place of each delimiter.
    text: String,
    /// Where the channel's name begins in `text`.
    channel_start: Option<usize>,
    /// Whether it began with `<|start|>`, so that its first word is a role.
    has_role: bool,
}

impl Header {
    fn channel(&self) -> Option<&str> {
        self.text[self.channel_start?..].split_whitespace().next()
    }

    fn recipient(&self) -> Option<&str> {
        let mut words = self.text.split_whitespace();
        words.find_map(|word| word.strip_prefix(RECIPIENT_PREFIX)).filter(|name| *name != ROLE)
    }

    /// Whether the model has left out the header, or the token that ends it.
    fn is_text(&self) -> bool {
        let start = self.text.trim_start();
        let is_plausible = self.has_role
            || self.channel_start.is_some()
            || start.starts_with(RECIPIENT_PREFIX)
            || RECIPIENT_PREFIX.starts_with(start);
        !is_plausible || self.text.len() > MAX_HEADER_BYTES
    }

    /// What a header that never ended has besides its role and its channel.
    fn leftover(&self) -> String {
        fn after_first_word(text: &str) -> &str {
            text.trim_start().trim_start_matches(|c: char| !c.is_whitespace()).trim_start()
        }
        let (before, channel) = self.text.split_at(self.channel_start.unwrap_or(self.text.len()));
        let before = if self.has_role { after_first_word(before) } else { before.trim_start() };
        [before, after_first_word(channel)].concat()
    }
}

#[derive(Clone)]
enum State {
    Header(Header),
    Reasoning,
    Content,
    Arguments {
        is_empty: bool,
    },
    /// The one call that was allowed is complete.
    Over,
}

#[derive(Clone)]
pub struct HarmonyParser {
    state: State,
    /// The functions on offer. With none, a call is content.
    tools: Vec<String>,
    is_parallel: bool,
    has_reasoning: bool,
    has_content: bool,
    /// Whether the current message has had no text yet.
    is_new_message: bool,
}

impl HarmonyParser {
    pub fn new(turn: Turn, calling: Option<Calling<'_>>) -> Self {
        let state = match turn {
            Turn::New | Turn::Closed => State::Header(Header::default()),
            Turn::Continued => State::Content,
        };
        let tools = calling.iter().flat_map(|calling| calling.tools);
        Self {
            state,
            tools: tools.map(|tool| tool.name.clone()).collect(),
            is_parallel: calling.is_none_or(|calling| calling.is_parallel),
            has_reasoning: false,
            has_content: false,
            is_new_message: false,
        }
    }

    pub fn is_delimiter(token: &str) -> bool {
        DELIMITERS.contains(&token) || [CALL, RETURN].contains(&token)
    }

    pub fn is_in_header(&self) -> bool {
        matches!(self.state, State::Header(_))
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, State::Reasoning)
    }

    pub fn is_over(&self) -> bool {
        matches!(self.state, State::Over)
    }

    pub fn push(&mut self, text: &str, parts: &mut Parts) {
        let mut rest = text.chars();
        while let State::Header(header) = &mut self.state {
            let Some(c) = rest.next() else { return };
            header.text.push(c);
            if header.is_text() {
                let header = take(header);
                self.read_as_text(&header, parts);
            }
        }
        self.add_text(rest.as_str(), parts);
    }

    /// Takes a token for which [`Self::is_delimiter`] holds.
    pub fn push_delimiter(&mut self, token: &str, parts: &mut Parts) {
        match (token, &mut self.state) {
            (CHANNEL, State::Header(header)) => {
                header.text.push(' ');
                header.channel_start.get_or_insert(header.text.len());
            }
            (CONSTRAIN, State::Header(header)) => header.text.push(' '),
            (MESSAGE, State::Header(header)) => {
                let header = take(header);
                self.begin_message(&header, parts);
            }
            (CHANNEL, _) => {
                self.end_message(Header { channel_start: Some(0), ..Header::default() }, parts)
            }
            (START, _) => self.end_message(Header { has_role: true, ..Header::default() }, parts),
            (END | CALL | RETURN, _) => self.end_message(Header::default(), parts),
            _ => {}
        }
    }

    pub fn finish(&mut self, is_cut_off: bool, parts: &mut Parts) {
        if self.is_in_header() || !is_cut_off {
            self.end_message(Header::default(), parts);
        }
    }

    fn begin_message(&mut self, header: &Header, parts: &mut Parts) {
        self.is_new_message = true;
        let Some(recipient) = header.recipient() else {
            let is_reasoning = header.channel() == Some("analysis");
            self.state = if is_reasoning { State::Reasoning } else { State::Content };
            return;
        };
        let is_offered = self.tools.iter().any(|tool| tool == recipient);
        let name = recipient.strip_prefix("functions.").or(is_offered.then_some(recipient));
        match name.filter(|name| !name.is_empty() && !self.tools.is_empty()) {
            Some(name) => {
                parts.add(Part::Call(name.into()));
                self.state = State::Arguments { is_empty: true };
            }
            None => {
                self.state = State::Content;
                self.add_text(&format!("{RECIPIENT_PREFIX}{recipient} "), parts);
            }
        }
    }

    fn end_message(&mut self, next: Header, parts: &mut Parts) {
        if let State::Header(header) = &mut self.state {
            let header = take(header);
            self.read_as_text(&header, parts);
        }
        match replace(&mut self.state, State::Header(next)) {
            State::Arguments { is_empty } => {
                if is_empty {
                    parts.add(Part::Arguments("{}".into()));
                }
                if !self.is_parallel {
                    self.state = State::Over;
                }
            }
            State::Over => self.state = State::Over,
            State::Header(_) | State::Reasoning | State::Content => {}
        }
    }

    /// Passes on a header that has turned out to be none, or that was cut off.
    fn read_as_text(&mut self, header: &Header, parts: &mut Parts) {
        let is_reasoning = header.channel() == Some("analysis") && header.recipient().is_none();
        self.state = if is_reasoning { State::Reasoning } else { State::Content };
        self.is_new_message = true;
        self.add_text(&header.leftover(), parts);
    }

    fn add_text(&mut self, text: &str, parts: &mut Parts) {
        if text.is_empty() {
            return;
        }
        let is_new_message = take(&mut self.is_new_message);
        let separated = |has_earlier_text: bool| match is_new_message && has_earlier_text {
            true => format!("\n{text}"),
            false => text.into(),
        };
        match &mut self.state {
            State::Reasoning => {
                parts.add(Part::Reasoning(separated(replace(&mut self.has_reasoning, true))))
            }
            State::Content => {
                parts.add(Part::Content(separated(replace(&mut self.has_content, true))))
            }
            State::Arguments { is_empty } => {
                *is_empty = false;
                parts.add(Part::Arguments(text.into()));
            }
            State::Header(_) | State::Over => {}
        }
    }
}
