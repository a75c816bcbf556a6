//! Sorts an answer whose reasoning and tool calls are marked by tags in its text.
//!
//! It reads one character at a time, so the result cannot depend on how the text was cut. What
//! looked like a call and is none comes out as content.

use std::mem::take;
use std::sync::Arc;

use crate::calls::{Calls, Step};
use crate::dialect::{RESPONSE_CLOSE, RESPONSE_OPEN};
use crate::parts::{Part, Parts};
use crate::schema::ToolTypes;
use crate::section_calls::SectionCalls;
use crate::tag_matcher::TagMatcher;
use crate::xml_calls::XmlCall;
use crate::{Calling, ThinkTags, Thinking, ToolFormat};

#[derive(Clone)]
enum State {
    /// Reasoning may yet begin.
    Opening(ThinkTags),
    Reasoning(ThinkTags),
    /// In reasoning, with the text from a call's mark on held back. It is a call only if the
    /// answer ends before the reasoning does.
    CallInReasoning(ThinkTags, String),
    /// Granite's tag around the content may yet come.
    OpeningResponse,
    Content,
    Calls(Box<Calls>),
    XmlCall(Box<XmlCall>),
    Section(Box<SectionCalls>),
    /// The one call that was allowed is complete.
    Over,
}

#[derive(Clone)]
pub struct TagParser {
    state: State,
    matcher: TagMatcher,
    /// The characters that are dropped, for as long as no other has followed the latest tag.
    gap: &'static str,
    /// The tags that content is searched for.
    tags: Vec<&'static str>,
    /// Granite's closing tag, which is held back since it is content if more content follows.
    response_close: String,
    format: Option<ToolFormat>,
    tool_types: Arc<ToolTypes>,
    is_parallel: bool,
    /// A structured answer makes no call once it has begun.
    is_structured: bool,
    /// The functions that bare JSON may call, for as long as no content has come.
    bare: Vec<String>,
}

impl TagParser {
    pub fn new(thinking: Thinking, calling: Option<Calling<'_>>, is_structured: bool) -> Self {
        let (state, gap) = match thinking {
            Thinking::Never | Thinking::Harmony(_) => (State::Content, ""),
            Thinking::Maybe(tags) => (State::Opening(tags), ""),
            Thinking::Begun(tags) => (State::Reasoning(tags), "\n"),
            Thinking::Ended => (State::Content, "\n"),
        };
        let format = calling.map(|calling| calling.format);
        let tools = calling.map_or(&[][..], |calling| calling.tools);
        let has_bare_calls = match format {
            Some(ToolFormat::Llama) => true,
            Some(ToolFormat::Granite) => !is_structured,
            _ => false,
        };
        let bare = if has_bare_calls { tools } else { &[] };
        let typed = if format.and_then(ToolFormat::xml).is_some() { tools } else { &[] };
        Self {
            state,
            matcher: TagMatcher::default(),
            gap,
            tags: format.map(ToolFormat::marks).unwrap_or_default().into(),
            response_close: String::new(),
            format,
            tool_types: Arc::new(ToolTypes::new(typed)),
            is_parallel: calling.is_none_or(|calling| calling.is_parallel),
            is_structured,
            bare: bare.iter().map(|tool| tool.name.clone()).collect(),
        }
    }

    pub fn push(&mut self, text: &str, parts: &mut Parts) {
        match self.state {
            State::Content if self.tags.is_empty() && self.gap.is_empty() => {
                parts.add(Part::Content(text.into()))
            }
            _ => text.chars().for_each(|c| self.read(c, parts)),
        }
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, State::Reasoning(_) | State::CallInReasoning(..))
    }

    pub fn is_over(&self) -> bool {
        matches!(self.state, State::Over)
    }

    pub fn finish(&mut self, is_cut_off: bool, parts: &mut Parts) {
        while !is_cut_off
            && let State::XmlCall(call) = &mut self.state
            && let Some(rest) = call.close_unbalanced_value(parts)
        {
            self.push(&rest, parts);
        }
        let held = self.matcher.release();
        match &mut self.state {
            State::Reasoning(_) => parts.add(Part::Reasoning(held)),
            State::CallInReasoning(_, text) => {
                let text = take(text) + &held;
                self.finish_call_in_reasoning(text, is_cut_off, parts);
            }
            State::Content if !self.response_close.is_empty() && held.trim().is_empty() => {}
            State::Opening(_) | State::OpeningResponse | State::Content => {
                parts.add(Part::Content(take(&mut self.response_close) + &held))
            }
            State::Calls(calls) => parts.add(Part::Content(calls.unused())),
            State::XmlCall(call) => call.finish(is_cut_off, parts),
            State::Section(calls) => parts.add(Part::Content(calls.unused())),
            State::Over => {}
        }
    }

    fn finish_call_in_reasoning(&mut self, text: String, is_cut_off: bool, parts: &mut Parts) {
        let mut as_calls = Parts::default();
        if !is_cut_off {
            self.enter(State::Content, "");
            self.push(&text, &mut as_calls);
            self.finish(is_cut_off, &mut as_calls);
        }
        if matches!(as_calls.0.first(), Some(Part::Call(_))) {
            as_calls.0.into_iter().for_each(|part| parts.add(part));
        } else {
            parts.add(Part::Reasoning(text));
        }
    }

    fn enter(&mut self, state: State, gap: &'static str) {
        self.state = state;
        self.matcher = TagMatcher::default();
        self.gap = gap;
    }

    fn read(&mut self, c: char, parts: &mut Parts) {
        if self.gap.contains(c) {
            return;
        }
        self.gap = "";
        match &mut self.state {
            &mut State::Opening(tags) => {
                if self.read_opening(c, tags.open, parts) {
                    self.enter(State::Reasoning(tags), tags.gap);
                }
            }
            &mut State::Reasoning(tags) => self.read_reasoning(c, tags, parts),
            State::CallInReasoning(tags, held) => {
                let tags = *tags;
                let (free, tag) = self.matcher.push(c, &[tags.close]);
                *held += &free;
                if tag.is_some() {
                    parts.add(Part::Reasoning(take(held)));
                    self.close_reasoning(tags);
                }
            }
            State::OpeningResponse => {
                if self.read_opening(c, RESPONSE_OPEN, parts) {
                    self.tags.push(RESPONSE_CLOSE);
                    self.bare.clear();
                    self.enter(State::Content, "\n");
                }
            }
            State::Content => self.read_content(c, parts),
            State::Calls(calls) => {
                let step = calls.read(c, parts);
                self.take_step(step, c, parts);
            }
            State::XmlCall(call) => {
                let step = call.read(c, parts);
                self.take_step(step, c, parts);
            }
            State::Section(calls) => {
                let step = calls.read(c, parts);
                self.take_step(step, c, parts);
            }
            State::Over => {}
        }
    }

    fn read_reasoning(&mut self, c: char, tags: ThinkTags, parts: &mut Parts) {
        let (free, tag) = match self.format.filter(|format| format.calls_from_reasoning()) {
            Some(format) => self.matcher.push(c, &[tags.close, format.marks()[0]]),
            None => self.matcher.push(c, &[tags.close]),
        };
        parts.add(Part::Reasoning(free));
        if tag == Some(tags.close) {
            self.close_reasoning(tags);
        } else if tag.is_some() {
            self.state = State::CallInReasoning(tags, self.matcher.release());
        }
    }

    fn close_reasoning(&mut self, tags: ThinkTags) {
        let may_wrap = tags.wraps_response && !self.is_structured;
        let next = if may_wrap { State::OpeningResponse } else { State::Content };
        self.enter(next, tags.gap);
    }

    /// Returns whether `tag` is complete. Any other text is read again as content.
    fn read_opening(&mut self, c: char, tag: &'static str, parts: &mut Parts) -> bool {
        let (free, tag) = self.matcher.push(c, &[tag]);
        if !free.is_empty() {
            self.state = State::Content;
            (free + &self.matcher.release()).chars().for_each(|c| self.read(c, parts));
        }
        tag.is_some()
    }

    /// Acts on what the reader of calls made of `c`.
    fn take_step(&mut self, step: Step, c: char, parts: &mut Parts) {
        match step {
            Step::Called | Step::Completed(_) if !self.is_parallel => self.state = State::Over,
            Step::More | Step::Called => {}
            Step::Closed(rest) | Step::Completed(rest) => {
                self.enter(State::Content, "\n");
                rest.chars().for_each(|c| self.read(c, parts));
            }
            Step::Reread(rest) => self.push(&rest, parts),
            Step::Stray => {
                match std::mem::replace(&mut self.state, State::Content) {
                    State::Calls(mut calls) => parts.add(Part::Content(calls.unused())),
                    State::XmlCall(mut call) => parts.add(Part::Content(call.unused())),
                    State::Section(mut calls) => parts.add(Part::Content(calls.unused())),
                    _ => {}
                }
                self.read(c, parts);
            }
        }
    }

    fn read_content(&mut self, c: char, parts: &mut Parts) {
        if self.tags.is_empty() {
            return parts.add(Part::Content(c.into()));
        }
        let may_be_bare = !self.bare.is_empty() && !self.matcher.is_in_tag();
        if let Some(format) = self.format.filter(|f| may_be_bare && f.bare_start() == Some(c)) {
            let calls = Calls::new(format, self.matcher.release(), Some(take(&mut self.bare)));
            self.state = State::Calls(Box::new(calls));
            return self.read(c, parts);
        }
        let (free, tag) = self.matcher.push(c, &self.tags);
        if tag.is_some() || !free.is_empty() {
            self.bare.clear();
            let response_close = take(&mut self.response_close);
            let starts_call = tag.is_some_and(|tag| tag != RESPONSE_CLOSE);
            if !starts_call {
                parts.add(Part::Content(response_close));
            }
        }
        if self.is_structured && !free.is_empty() {
            self.tags.clear();
            return parts.add(Part::Content(free + &self.matcher.release()));
        }
        parts.add(Part::Content(free));
        match (tag, self.format) {
            (None, _) => {}
            (Some(RESPONSE_CLOSE), _) | (_, None) => self.response_close = self.matcher.release(),
            (_, Some(format)) => {
                let mark = self.matcher.release();
                self.state = match (format.xml(), format.section()) {
                    (Some(syntax), _) => {
                        let types = Arc::clone(&self.tool_types);
                        State::XmlCall(Box::new(XmlCall::new(syntax, types, mark)))
                    }
                    (_, Some(syntax)) => State::Section(Box::new(SectionCalls::new(syntax, mark))),
                    (None, None) => State::Calls(Box::new(Calls::new(format, mark, None))),
                };
            }
        }
    }
}
