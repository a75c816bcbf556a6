//! Sorts an answer's text into reasoning, content and tool calls as it arrives.
//!
//! It reads one character at a time, so the result cannot depend on how the text was cut. What
//! looked like a call and is none comes out as content.

use std::mem::take;

use crate::calls::{Calls, Step};
use crate::parts::{Part, Parts};
use crate::{Calling, ThinkTags, Thinking, ToolFormat};

/// Looks for a mark whose first character occurs in it once, and holds back the space before it.
#[derive(Clone, Default)]
struct TagMatcher {
    spaces: String,
    matched: String,
}

impl TagMatcher {
    /// Returns the text that is now known to be no part of the mark or its space, and whether the
    /// mark is complete.
    fn push(&mut self, c: char, mark: &str) -> (String, bool) {
        let is_broken = !self.matched.is_empty() && !mark[self.matched.len()..].starts_with(c);
        let mut free = if is_broken { self.release() } else { String::new() };
        if mark[self.matched.len()..].starts_with(c) {
            self.matched.push(c);
        } else if c.is_whitespace() {
            self.spaces.push(c);
        } else {
            free += &self.release();
            free.push(c);
        }
        (free, self.matched.len() == mark.len())
    }

    fn release(&mut self) -> String {
        take(&mut self.spaces) + &take(&mut self.matched)
    }
}

#[derive(Clone)]
enum State {
    /// Reasoning may yet begin.
    Opening(ThinkTags),
    Reasoning(ThinkTags),
    Content,
    Calls(Box<Calls>),
    /// The one call that was allowed is complete.
    Over,
}

/// The parser of one answer.
#[derive(Clone)]
pub struct ReplyParser {
    state: State,
    matcher: TagMatcher,
    /// Whether no text has come since the latest mark, so that newlines are dropped.
    follows_mark: bool,
    format: Option<ToolFormat>,
    is_parallel: bool,
    /// A structured answer makes no call once it has begun.
    is_structured: bool,
    /// The functions that bare JSON may call, for as long as no content has come.
    bare: Vec<String>,
}

impl ReplyParser {
    /// For an answer that may call tools, and whose content may have to be `structured`.
    pub fn new(thinking: Thinking, calling: Option<Calling<'_>>, structured: bool) -> Self {
        let state = match thinking {
            Thinking::Never => State::Content,
            Thinking::Maybe(tags) => State::Opening(tags),
            Thinking::Begun(tags) => State::Reasoning(tags),
        };
        let bare = calling.filter(|c| c.format == ToolFormat::Llama);
        Self {
            state,
            matcher: TagMatcher::default(),
            follows_mark: matches!(thinking, Thinking::Begun(_)),
            format: calling.map(|calling| calling.format),
            is_parallel: calling.is_none_or(|calling| calling.is_parallel),
            is_structured: structured,
            bare: bare.iter().flat_map(|c| c.tools).map(|tool| tool.name.clone()).collect(),
        }
    }

    /// Takes more text.
    pub fn push(&mut self, text: &str) -> Vec<Part> {
        let mut parts = Parts::default();
        match (&self.state, self.format, self.follows_mark) {
            (State::Content, None, false) => parts.add(Part::Content(text.into())),
            _ => text.chars().for_each(|c| self.read(c, &mut parts)),
        }
        parts.0
    }

    /// Whether the text so far ends inside reasoning.
    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, State::Reasoning(_))
    }

    /// Whether the answer should end here.
    pub fn is_over(&self) -> bool {
        matches!(self.state, State::Over)
    }

    /// Returns what is still held back at the end.
    pub fn finish(&mut self) -> Vec<Part> {
        let mut parts = Parts::default();
        let held = self.matcher.release();
        match &mut self.state {
            State::Reasoning(_) => parts.add(Part::Reasoning(held)),
            State::Opening(_) | State::Content => parts.add(Part::Content(held)),
            State::Calls(calls) => parts.add(Part::Content(calls.unused())),
            State::Over => {}
        }
        parts.0
    }

    fn enter(&mut self, state: State) {
        self.state = state;
        self.matcher = TagMatcher::default();
        self.follows_mark = true;
    }

    fn read(&mut self, c: char, parts: &mut Parts) {
        if self.follows_mark && c == '\n' {
            return;
        }
        self.follows_mark = false;
        match &mut self.state {
            &mut State::Opening(tags) => match self.matcher.push(c, tags.open) {
                (_, true) => self.enter(State::Reasoning(tags)),
                (free, false) if free.is_empty() => {}
                (free, false) => {
                    self.state = State::Content;
                    (free + &self.matcher.release()).chars().for_each(|c| self.read(c, parts));
                }
            },
            State::Reasoning(tags) => {
                let (free, is_end) = self.matcher.push(c, tags.close);
                parts.add(Part::Reasoning(free));
                if is_end {
                    self.enter(State::Content);
                }
            }
            State::Content => self.read_content(c, parts),
            State::Calls(calls) => match calls.read(c, parts) {
                Step::Called if !self.is_parallel => self.state = State::Over,
                Step::More | Step::Called => {}
                Step::Closed(rest) => {
                    self.enter(State::Content);
                    rest.chars().for_each(|c| self.read(c, parts));
                }
                Step::Stray => {
                    parts.add(Part::Content(calls.unused()));
                    self.state = State::Content;
                    self.read(c, parts);
                }
            },
            State::Over => {}
        }
    }

    fn read_content(&mut self, c: char, parts: &mut Parts) {
        let Some(format) = self.format else { return parts.add(Part::Content(c.into())) };
        if c == '{' && !self.bare.is_empty() && self.matcher.matched.is_empty() {
            let calls = Calls::new(format, self.matcher.release(), Some(take(&mut self.bare)));
            self.state = State::Calls(Box::new(calls));
            return self.read(c, parts);
        }
        let (free, is_marked) = self.matcher.push(c, format.mark());
        if is_marked || !free.is_empty() {
            self.bare.clear();
        }
        if self.is_structured && !free.is_empty() {
            self.format = None;
            return parts.add(Part::Content(free + &self.matcher.release()));
        }
        parts.add(Part::Content(free));
        if is_marked {
            self.state = State::Calls(Box::new(Calls::new(format, self.matcher.release(), None)));
        }
    }
}
