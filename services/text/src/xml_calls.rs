//! Reads a tool call in XML one character at a time, and gives its arguments as JSON.
//!
//! Arguments that are cut off or malformed are left as incomplete JSON, so that no client runs half a call.

use std::mem::{replace, take};
use std::sync::Arc;

use serde_json::Value;

use crate::calls::{Nesting, Step};
use crate::conversation::{MAX_NAME_BYTES, is_name_char};
use crate::parts::{Part, Parts};
use crate::schema::{ToolTypes, ValueTypes};
use crate::xml_syntax::{CALL_CLOSE, CALL_OPEN, XmlSyntax};

#[derive(Clone, Copy)]
enum Place {
    BeforeName,
    Name,
    /// Before a key or the end of the call.
    BetweenArguments,
    Key,
    BeforeValue(ValueTypes),
    /// In a value that is passed on as it comes.
    StringValue,
    /// In a value whose type depends on all of its text.
    OtherValue(ValueTypes),
    /// The call is complete, but for a closing tag that the model may leave out.
    AfterArguments,
}

#[derive(Clone)]
pub struct XmlCall {
    syntax: &'static XmlSyntax,
    types: Arc<ToolTypes>,
    place: Place,
    name: String,
    /// The part of a tag, key or value that has not been passed on.
    held: String,
    /// The text since the mark, until it is known to be a call.
    unused: String,
    has_begun: bool,
    has_arguments: bool,
    /// Whether the next character is the first after a value's opening tag.
    is_at_value_start: bool,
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
    pub fn new(syntax: &'static XmlSyntax, types: Arc<ToolTypes>, mark: String) -> Self {
        Self {
            syntax,
            types,
            place: if mark.ends_with(syntax.name_open) { Place::Name } else { Place::BeforeName },
            name: String::new(),
            held: String::new(),
            unused: mark,
            has_begun: false,
            has_arguments: false,
            is_at_value_start: false,
        }
    }

    /// The text that has given no call.
    pub fn unused(&mut self) -> String {
        take(&mut self.unused)
    }

    pub fn read(&mut self, c: char, parts: &mut Parts) -> Step {
        let XmlSyntax { name_open, key_open, value_open, arguments_close, .. } = *self.syntax;
        if take(&mut self.is_at_value_start) && self.syntax.padding.starts_with(c) {
            return Step::More;
        }
        let step = match self.place {
            Place::BeforeName => self.read_tag(c, &[name_open], parts),
            Place::Name => self.read_name(c, parts),
            Place::BetweenArguments => {
                self.read_tag(c, &[key_open, arguments_close, CALL_CLOSE, CALL_OPEN], parts)
            }
            Place::BeforeValue(_) => self.read_tag(c, &[value_open], parts),
            Place::AfterArguments => self.read_tag(c, &[CALL_CLOSE], parts),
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
        let end = self.held.find(self.syntax.value_close)?;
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
            Place::BeforeName
            | Place::Name
            | Place::BetweenArguments
            | Place::BeforeValue(_)
            | Place::AfterArguments => return,
            Place::Key => Part::Arguments(format!("{}\"{}", self.comma(), escaped(&held))),
            Place::StringValue => Part::Arguments(escaped(&held)),
            Place::OtherValue(_) => Part::Arguments(held),
        });
    }

    fn comma(&mut self) -> &'static str {
        if replace(&mut self.has_arguments, true) { ", " } else { "" }
    }

    fn read_name(&mut self, c: char, parts: &mut Parts) -> Step {
        if is_name_char(c) && self.name.len() < MAX_NAME_BYTES {
            self.name.push(c);
            return Step::More;
        }
        if self.name.is_empty() {
            return if c.is_whitespace() { Step::More } else { Step::Stray };
        }
        self.place = Place::BetweenArguments;
        match self.syntax.name_close {
            "" => self.read_tag(c, &[self.syntax.key_open, CALL_CLOSE], parts),
            close if close.starts_with(c) => Step::More,
            _ => Step::Stray,
        }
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
        let tag = take(&mut self.held);
        match self.place {
            Place::BeforeName => self.place = Place::Name,
            Place::BeforeValue(types) => self.begin_value(types, parts),
            Place::AfterArguments => return Step::Completed(String::new()),
            _ => return self.read_between_arguments(tag, parts),
        }
        Step::More
    }

    /// Takes the tag that opens a key or ends the arguments.
    fn read_between_arguments(&mut self, tag: String, parts: &mut Parts) -> Step {
        if !replace(&mut self.has_begun, true) {
            self.unused.clear();
            parts.add(Part::Call(self.name.clone()));
            parts.add(Part::Arguments("{".into()));
        }
        if tag == self.syntax.key_open {
            self.place = Place::Key;
            return Step::More;
        }
        parts.add(Part::Arguments("}".into()));
        match &*tag {
            CALL_OPEN => Step::Completed(tag),
            CALL_CLOSE => Step::Completed(String::new()),
            _ => {
                self.place = Place::AfterArguments;
                Step::Called
            }
        }
    }

    fn read_key(&mut self, c: char, parts: &mut Parts) -> Step {
        self.held.push(c);
        if let Some(key) = self.held.strip_suffix(self.syntax.key_close).map(String::from) {
            self.held.clear();
            parts.add(Part::Arguments(format!("{}\"{}\": ", self.comma(), escaped(&key))));
            let types = self.types.of(&self.name).of(&key);
            match self.syntax.value_open {
                "" => self.begin_value(types, parts),
                _ => self.place = Place::BeforeValue(types),
            }
        }
        Step::More
    }

    fn begin_value(&mut self, types: ValueTypes, parts: &mut Parts) {
        self.is_at_value_start = true;
        self.place = Place::OtherValue(types);
        if types.is_only_string() {
            parts.add(Part::Arguments("\"".into()));
            self.place = Place::StringValue;
        }
    }

    fn read_string_value(&mut self, c: char, parts: &mut Parts) -> Step {
        let XmlSyntax { padding, value_close, .. } = *self.syntax;
        self.held.push(c);
        let mut free = String::new();
        loop {
            let tag = self.held.strip_prefix(padding).unwrap_or(&self.held);
            if value_close.starts_with(tag) {
                parts.add(Part::Arguments(escaped(&free)));
                if tag == value_close {
                    self.held.clear();
                    parts.add(Part::Arguments("\"".into()));
                    self.place = Place::BetweenArguments;
                }
                return Step::More;
            }
            free.push(self.held.remove(0));
        }
    }

    fn read_other_value(&mut self, c: char, types: ValueTypes, parts: &mut Parts) -> Step {
        let value_close = self.syntax.value_close;
        self.held.push(c);
        let Some(text) = self.held.strip_suffix(value_close) else { return Step::More };
        if types.takes_json() && ends_in_json_string(text) {
            return Step::More;
        }
        // Only valid JSON has closing tags inside it. Other text has left a quote open.
        let end = match text.find(value_close) {
            Some(first_tag) if serde_json::from_str::<Value>(text).is_err() => first_tag,
            _ => text.len(),
        };
        Step::Reread(self.close_value(types, end, parts))
    }

    /// Ends the value at the closing tag that begins at `end` of the held text. Returns what follows the tag.
    fn close_value(&mut self, types: ValueTypes, end: usize, parts: &mut Parts) -> String {
        let held = take(&mut self.held);
        let (text, rest) = held.split_at(end);
        let text = text.strip_suffix(self.syntax.padding).unwrap_or(text);
        parts.add(Part::Arguments(types.to_json(text, self.syntax.shows_python)));
        self.place = Place::BetweenArguments;
        rest[self.syntax.value_close.len()..].into()
    }
}
