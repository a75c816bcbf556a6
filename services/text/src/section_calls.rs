//! Reads a section of DeepSeek's or Kimi's tool calls, one character at a time.
//!
//! Arguments are passed on as they come, so those that are cut off or malformed are incomplete JSON.

use std::mem::take;

use crate::calls::{LONGEST_HEAD, Nesting, Step};
use crate::parts::{Part, Parts};
use crate::section_syntax::SectionSyntax;
use crate::tag_matcher::TagMatcher;

#[derive(Clone)]
enum Place {
    /// Before a call or the end of the section.
    BetweenCalls,
    /// With this much of a call's head read.
    Head(String),
    Arguments(Nesting),
    /// The arguments are complete, and the call's closing token has not come.
    AfterArguments,
}

#[derive(Clone)]
pub struct SectionCalls {
    syntax: &'static SectionSyntax,
    place: Place,
    matcher: TagMatcher,
    /// The text since the mark or the latest call, in case it turns out to be no call.
    unused: String,
    has_called: bool,
}

fn is_fence(c: char) -> bool {
    c == '`' || c.is_whitespace()
}

impl SectionCalls {
    pub fn new(syntax: &'static SectionSyntax, mark: String) -> Self {
        let is_in_call = mark.ends_with(syntax.call_open);
        Self {
            syntax,
            place: if is_in_call { Place::Head(String::new()) } else { Place::BetweenCalls },
            matcher: TagMatcher::default(),
            unused: mark,
            has_called: false,
        }
    }

    /// The text that has given no call.
    pub fn unused(&mut self) -> String {
        let is_used = self.has_called && !matches!(self.place, Place::Head(_));
        if is_used { String::new() } else { take(&mut self.unused) }
    }

    pub fn read(&mut self, c: char, parts: &mut Parts) -> Step {
        let step = match &mut self.place {
            Place::Head(head) => {
                let head = take(head);
                self.read_head(head, c, parts)
            }
            // A string may quote the section's own tokens.
            Place::Arguments(nesting) if nesting.in_string => {
                nesting.read(c);
                parts.add(Part::Arguments(c.into()));
                Step::More
            }
            _ => self.read_token_or_text(c, parts),
        };
        let may_be_no_call = matches!(self.place, Place::BetweenCalls | Place::Head(_));
        if may_be_no_call && matches!(step, Step::More | Step::Called) {
            self.unused.push(c);
        }
        step
    }

    fn read_head(&mut self, mut head: String, c: char, parts: &mut Parts) -> Step {
        if c == '{' {
            let Some(name) = self.syntax.read_head(&head) else { return Step::Stray };
            self.begin_call(name, parts);
            self.place = Place::Arguments(Nesting::default());
            return self.read(c, parts);
        }
        head.push(c);
        if let Some(head) = head.strip_suffix(self.syntax.call_close) {
            let Some(name) = self.syntax.read_head(head.trim_end_matches(is_fence)) else {
                return Step::Stray;
            };
            self.begin_call(name, parts);
            parts.add(Part::Arguments("{}".into()));
            self.place = Place::BetweenCalls;
            return Step::Called;
        }
        if head.len() > LONGEST_HEAD {
            return Step::Stray;
        }
        self.place = Place::Head(head);
        Step::More
    }

    fn begin_call(&mut self, name: &str, parts: &mut Parts) {
        parts.add(Part::Call(name.into()));
        self.has_called = true;
        self.unused.clear();
    }

    fn read_token_or_text(&mut self, c: char, parts: &mut Parts) -> Step {
        let SectionSyntax { call_open, call_close, section_close, .. } = *self.syntax;
        let (text, token) = self.matcher.push(c, &[call_open, call_close, section_close]);
        let Some(token) = token else { return self.read_text(text, parts) };
        if !self.has_called && token != call_open {
            return Step::Stray;
        }
        let held = self.matcher.release();
        let is_malformed = matches!(self.place, Place::Arguments(_));
        if token == call_open {
            if self.has_called {
                // `read` adds the last character.
                self.unused = held[..held.len() - c.len_utf8()].into();
            }
            self.place = Place::Head(String::new());
        } else {
            self.place = Place::BetweenCalls;
        }
        match (token == section_close, is_malformed) {
            (true, _) => Step::Closed(String::new()),
            (false, true) => Step::Called,
            (false, false) => Step::More,
        }
    }

    /// Takes text that is no token, and no part of a head or of a JSON string.
    fn read_text(&mut self, text: String, parts: &mut Parts) -> Step {
        match &mut self.place {
            _ if text.is_empty() => Step::More,
            Place::Arguments(nesting) => {
                text.chars().for_each(|c| nesting.read(c));
                parts.add(Part::Arguments(text));
                if !nesting.is_closed() {
                    return Step::More;
                }
                self.place = Place::AfterArguments;
                Step::Called
            }
            Place::AfterArguments => {
                if !text.chars().all(is_fence) {
                    parts.add(Part::Content(text));
                }
                Step::More
            }
            _ if self.has_called => Step::Closed(text + &self.matcher.release()),
            _ => Step::Stray,
        }
    }
}
