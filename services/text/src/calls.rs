//! Reads the JSON tool calls that follow a mark, one character at a time.

use std::mem::take;

use crate::ToolFormat;
use crate::parts::{Part, Parts};

const CLOSING_TAG: &str = "</tool_call>";
const ARGUMENT_KEYS: [&str; 2] = ["\"arguments\"", "\"parameters\""];
/// More than a function's name takes, with a format's marks around it.
pub const LONGEST_HEAD: usize = 256;

pub enum Step {
    More,
    /// A call is complete.
    Called,
    /// A call is complete with its closing tag, and this text follows it.
    Completed(String),
    /// The calls have ended, and this text follows them.
    Closed(String),
    /// This text was read as part of a value, and has to be read again as what follows that value.
    Reread(String),
    /// This character belongs to no call, nor does what [`Calls::unused`] returns.
    Stray,
}

/// Finds the ends of JSON values without checking them.
#[derive(Clone, Default)]
pub struct Nesting {
    depth: usize,
    pub in_string: bool,
    is_escaped: bool,
}

impl Nesting {
    pub fn read(&mut self, c: char) {
        match (self.in_string, take(&mut self.is_escaped), c) {
            (_, true, _) => {}
            (true, _, '\\') => self.is_escaped = true,
            (_, _, '"') => self.in_string = !self.in_string,
            (false, _, '{' | '[') => self.depth += 1,
            (false, _, '}' | ']') => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }

    pub fn is_closed(&self) -> bool {
        self.depth == 0
    }
}

/// A call's JSON object, so far.
#[derive(Clone, Default)]
struct Object {
    nesting: Nesting,
    /// The key of the value being read, with its quotes.
    key: Option<String>,
    /// The key or the value being read.
    text: String,
    name: Option<String>,
    /// Arguments that could not be passed on as they came.
    arguments: Option<String>,
    has_begun: bool,
}

#[derive(Clone)]
enum Place {
    /// Outside any call, with this much of a closing tag or of Mistral's next name read.
    Between(String),
    Object(Object),
    /// In arguments that are passed on as they come, perhaps inside a call's object.
    Arguments(Nesting, Option<Object>),
}

#[derive(Clone)]
pub struct Calls {
    format: ToolFormat,
    place: Place,
    /// The text since the mark or the latest call, in case it turns out to be no call.
    unused: String,
    /// With no mark, only JSON that names one of these functions and has arguments is a call.
    only: Option<Vec<String>>,
    has_called: bool,
}

impl Calls {
    pub fn new(format: ToolFormat, mark: String, only: Option<Vec<String>>) -> Self {
        Self { format, place: Place::Between(String::new()), unused: mark, only, has_called: false }
    }

    /// The text that has given no call.
    pub fn unused(&mut self) -> String {
        let is_used = match &self.place {
            Place::Between(word) => {
                self.has_called && (word.is_empty() || CLOSING_TAG.starts_with(word))
            }
            Place::Object(object) => object.has_begun,
            Place::Arguments(..) => true,
        };
        if is_used { String::new() } else { take(&mut self.unused) }
    }

    pub fn read(&mut self, c: char, parts: &mut Parts) -> Step {
        let step = match std::mem::replace(&mut self.place, Place::Between(String::new())) {
            Place::Between(word) => self.read_between(word, c, parts),
            Place::Object(object) => self.read_object(object, c, parts),
            Place::Arguments(nesting, object) => self.read_arguments(nesting, object, c, parts),
        };
        match step {
            Step::Called => (self.unused, self.has_called) = (String::new(), true),
            Step::More => self.unused.push(c),
            Step::Completed(_) | Step::Closed(_) | Step::Reread(_) | Step::Stray => {}
        }
        step
    }

    fn read_between(&mut self, mut word: String, c: char, parts: &mut Parts) -> Step {
        let is_named = self.format == ToolFormat::MistralNamed;
        if c == '{' && word.is_empty() {
            self.place = Place::Object(Object {
                nesting: Nesting { depth: 1, ..Nesting::default() },
                ..Object::default()
            });
            return Step::More;
        }
        if c == '{' && is_named {
            let head = word.strip_prefix(self.format.marks()[0]).unwrap_or(&word);
            parts.add(Part::Call(head.split('[').next().unwrap_or_default().into()));
            return self.read_arguments(Nesting::default(), None, c, parts);
        }
        if word.is_empty() && (c.is_whitespace() || ",;]".contains(c) || (c == '[' && !is_named)) {
            return Step::More;
        }
        let goes_on = match self.format {
            ToolFormat::Tagged | ToolFormat::Granite => {
                self.has_called && CLOSING_TAG[word.len()..].starts_with(c)
            }
            ToolFormat::MistralNamed => !c.is_whitespace() && word.len() < LONGEST_HEAD,
            _ => false,
        };
        if !goes_on {
            return if self.has_called { Step::Closed(format!("{word}{c}")) } else { Step::Stray };
        }
        word.push(c);
        let is_closed = word == CLOSING_TAG;
        self.place = Place::Between(word);
        if is_closed { Step::Closed(String::new()) } else { Step::More }
    }

    fn read_arguments(
        &mut self,
        mut nesting: Nesting,
        object: Option<Object>,
        c: char,
        parts: &mut Parts,
    ) -> Step {
        nesting.read(c);
        parts.add(Part::Arguments(c.into()));
        self.place = match (nesting.depth, object) {
            (0, None) => return Step::Called,
            (0, Some(object)) => Place::Object(object),
            (_, object) => Place::Arguments(nesting, object),
        };
        Step::More
    }

    fn read_object(&mut self, mut object: Object, c: char, parts: &mut Parts) -> Step {
        let is_outer = object.nesting.depth == 1 && !object.nesting.in_string;
        let is_arguments = object.key.as_deref().is_some_and(|key| ARGUMENT_KEYS.contains(&key));
        match (is_outer, c) {
            (true, _) if c.is_whitespace() => {}
            (true, ':') if object.key.is_none() => {
                let key = object.key.insert(take(&mut object.text)).as_str();
                let is_usual =
                    ARGUMENT_KEYS.contains(&key) || ["\"name\"", "\"type\""].contains(&key);
                if self.only.is_some() && !is_usual && !object.has_begun {
                    self.has_called = false;
                    return Step::Stray;
                }
            }
            (true, '{') if is_arguments && object.name.is_some() && !object.has_begun => {
                parts.add(Part::Call(object.name.clone().unwrap_or_default()));
                object.has_begun = true;
                return self.read_arguments(Nesting::default(), Some(object), c, parts);
            }
            (true, ',' | '}') => {
                let key = object.key.take();
                let value = take(&mut object.text);
                // Some models write the arguments as a string that holds JSON.
                let unquoted = serde_json::from_str::<String>(&value).ok();
                if is_arguments {
                    object.arguments =
                        Some(unquoted.unwrap_or(value)).filter(|text| text != "null");
                } else if key.as_deref() == Some("\"name\"") {
                    object.name = unquoted
                        .filter(|name| self.only.as_ref().is_none_or(|only| only.contains(name)));
                }
                if c == '}' {
                    return self.end_object(object, parts);
                }
            }
            _ => {
                object.nesting.read(c);
                object.text.push(c);
            }
        }
        self.place = Place::Object(object);
        Step::More
    }

    fn end_object(&mut self, object: Object, parts: &mut Parts) -> Step {
        match object {
            Object { has_begun: true, .. } => {}
            Object { name: Some(name), arguments, .. }
                if arguments.is_some() || self.only.is_none() =>
            {
                parts.add(Part::Call(name));
                parts.add(Part::Arguments(arguments.unwrap_or_else(|| "{}".into())));
            }
            _ => {
                self.has_called = false;
                return Step::Stray;
            }
        }
        Step::Called
    }
}
