//! Reads a GLM tool call one character at a time, and gives its arguments as JSON.
//!
//! A call is `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>…</tool_call>`. Arguments
//! that are cut off or malformed are left as incomplete JSON, so that no client runs half a call.

use std::mem::{replace, take};
use std::sync::Arc;

use serde_json::Value;

use crate::calls::{Nesting, Step};
use crate::parts::{Part, Parts};
use crate::schema::xml::{CALL_CLOSE, CALL_OPEN, KEY_CLOSE, KEY_OPEN, VALUE_CLOSE, VALUE_OPEN};
use crate::schema::{ToolTypes, ValueTypes};

/// The longest name that a tool may have.
const MAX_NAME_BYTES: usize = 128;

#[derive(Clone, Copy)]
enum Place {
    Name,
    /// Before a key or the end of the call.
    BetweenArguments,
    Key,
    BeforeValue(ValueTypes),
    /// In a value that is passed on as it comes.
    StringValue,
    /// In a value whose type depends on all of its text.
    OtherValue(ValueTypes),
}

#[derive(Clone)]
pub struct XmlCall {
    types: Arc<ToolTypes>,
    place: Place,
    name: String,
    /// The part of a tag, key or value that has not been passed on.
    held: String,
    /// The text since the mark, until it is known to be a call.
    unused: String,
    has_begun: bool,
    has_arguments: bool,
}

/// The inside of a JSON string.
fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

/// Whether `text` is the start of a JSON value and ends inside one of its strings.
fn ends_in_json_string(text: &str) -> bool {
    let mut nesting = Nesting::default();
    text.chars().for_each(|c| nesting.read(c));
    text.starts_with(['"', '[', '{'])
        && nesting.in_string
        && serde_json::from_str::<Value>(text).is_err_and(|error| error.is_eof())
}

impl XmlCall {
    pub fn new(types: Arc<ToolTypes>, mark: String) -> Self {
        Self {
            types,
            place: Place::Name,
            name: String::new(),
            held: String::new(),
            unused: mark,
            has_begun: false,
            has_arguments: false,
        }
    }

    /// The text that has given no call.
    pub fn unused(&mut self) -> String {
        take(&mut self.unused)
    }

    pub fn read(&mut self, c: char, parts: &mut Parts) -> Step {
        let step = match self.place {
            Place::Name => self.read_name(c, parts),
            Place::BetweenArguments => self.read_tag(c, &[KEY_OPEN, CALL_CLOSE, CALL_OPEN], parts),
            Place::BeforeValue(_) => self.read_tag(c, &[VALUE_OPEN], parts),
            Place::Key => self.read_key(c, parts),
            Place::StringValue => self.read_string_value(c, parts),
            Place::OtherValue(types) => self.read_other_value(c, types, parts),
        };
        if !self.has_begun && matches!(step, Step::More) {
            self.unused.push(c);
        }
        step
    }

    /// At the end of a whole answer, ends a value that has left a quote open at its first closing tag.
    /// Returns the text after that tag, which has to be read again.
    pub fn close_unbalanced_value(&mut self, parts: &mut Parts) -> Option<String> {
        let Place::OtherValue(types) = self.place else { return None };
        let end = self.held.find(VALUE_CLOSE)?;
        Some(self.close_value(types, end, parts))
    }

    /// Passes on what is held back at the end of the answer.
    pub fn finish(&mut self, is_cut_off: bool, parts: &mut Parts) {
        let held = take(&mut self.held);
        parts.add(match self.place {
            _ if !self.has_begun => Part::Content(self.unused()),
            Place::BetweenArguments if !is_cut_off && held.is_empty() => {
                Part::Arguments("}".into())
            }
            Place::Name | Place::BetweenArguments | Place::BeforeValue(_) => return,
            Place::Key => Part::Arguments(format!("{}\"{}", self.comma(), escaped(&held))),
            Place::StringValue => Part::Arguments(escaped(&held)),
            Place::OtherValue(_) => Part::Arguments(held),
        });
    }

    fn comma(&mut self) -> &'static str {
        if replace(&mut self.has_arguments, true) { ", " } else { "" }
    }

    fn read_name(&mut self, c: char, parts: &mut Parts) -> Step {
        let is_name = c.is_ascii_alphanumeric() || "_-.".contains(c);
        if is_name && self.name.len() < MAX_NAME_BYTES {
            self.name.push(c);
            return Step::More;
        }
        if self.name.is_empty() {
            return if c.is_whitespace() { Step::More } else { Step::Stray };
        }
        self.place = Place::BetweenArguments;
        self.read_tag(c, &[KEY_OPEN, CALL_CLOSE], parts)
    }

    fn read_tag(&mut self, c: char, tags: &[&str], parts: &mut Parts) -> Step {
        if self.held.is_empty() && c.is_whitespace() {
            return Step::More;
        }
        self.held.push(c);
        let is_possible = tags.iter().any(|tag| tag.starts_with(&self.held));
        if !self.has_begun && (!is_possible || self.held == CALL_OPEN) {
            return Step::Stray;
        }
        if !is_possible {
            return Step::Closed(take(&mut self.held));
        }
        if !tags.contains(&self.held.as_str()) {
            return Step::More;
        }
        if !replace(&mut self.has_begun, true) {
            self.unused.clear();
            parts.add(Part::Call(self.name.clone()));
            parts.add(Part::Arguments("{".into()));
        }
        let tag = take(&mut self.held);
        self.place = match self.place {
            Place::BeforeValue(types) if types.is_only_string() => {
                parts.add(Part::Arguments("\"".into()));
                Place::StringValue
            }
            Place::BeforeValue(types) => Place::OtherValue(types),
            _ if tag == KEY_OPEN => Place::Key,
            _ => {
                parts.add(Part::Arguments("}".into()));
                return Step::Completed(if tag == CALL_OPEN { tag } else { String::new() });
            }
        };
        Step::More
    }

    fn read_key(&mut self, c: char, parts: &mut Parts) -> Step {
        self.held.push(c);
        if let Some(key) = self.held.strip_suffix(KEY_CLOSE).map(String::from) {
            self.held.clear();
            parts.add(Part::Arguments(format!("{}\"{}\": ", self.comma(), escaped(&key))));
            self.place = Place::BeforeValue(self.types.of(&self.name).of(&key));
        }
        Step::More
    }

    fn read_string_value(&mut self, c: char, parts: &mut Parts) -> Step {
        self.held.push(c);
        if self.held == VALUE_CLOSE {
            self.held.clear();
            parts.add(Part::Arguments("\"".into()));
            self.place = Place::BetweenArguments;
        } else if !VALUE_CLOSE.starts_with(&self.held) {
            let kept = self.held.split_off(self.held.len() - usize::from(c == '<'));
            parts.add(Part::Arguments(escaped(&replace(&mut self.held, kept))));
        }
        Step::More
    }

    fn read_other_value(&mut self, c: char, types: ValueTypes, parts: &mut Parts) -> Step {
        self.held.push(c);
        let Some(text) = self.held.strip_suffix(VALUE_CLOSE) else { return Step::More };
        if types.takes_json() && ends_in_json_string(text) {
            return Step::More;
        }
        // Only valid JSON has closing tags inside it. Other text has left a quote open.
        let end = match text.find(VALUE_CLOSE) {
            Some(first_tag) if serde_json::from_str::<Value>(text).is_err() => first_tag,
            _ => text.len(),
        };
        Step::Reread(self.close_value(types, end, parts))
    }

    /// Ends the value at the closing tag that begins at `end` of the held text. Returns what follows the tag.
    fn close_value(&mut self, types: ValueTypes, end: usize, parts: &mut Parts) -> String {
        let held = take(&mut self.held);
        parts.add(Part::Arguments(types.to_json(&held[..end])));
        self.place = Place::BetweenArguments;
        held[end + VALUE_CLOSE.len()..].into()
    }
}
