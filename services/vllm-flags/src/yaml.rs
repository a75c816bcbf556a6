//! Reads YAML into JSON values. The library's own loader would turn a key such as `007` into a number.

use std::str::Chars;

use serde_json::{Map, Value};
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;

const MAX_DEPTH: usize = 32;

/// The entries of the text's one mapping. Numbers stay text, except within a further mapping.
pub fn read(text: &str) -> Result<Map<String, Value>, String> {
    let mut reader = Reader(Parser::new_from_str(text));
    if (reader.next()?, reader.next()?) == (Event::StreamStart, Event::DocumentStart)
        && let Some(Value::Object(entries)) = reader.value(0, 0)?
        && (reader.next()?, reader.next()?) == (Event::DocumentEnd, Event::StreamEnd)
    {
        return Ok(entries);
    }
    Err("give one YAML document, with lines such as `port: 8000`".into())
}

struct Reader<'a>(Parser<Chars<'a>>);

impl Reader<'_> {
    fn next(&mut self) -> Result<Event, String> {
        self.0.next_token().map(|(event, _)| event).map_err(|error| error.to_string())
    }

    /// The next value, or none at the end of a list or mapping. `mappings` counts those around it.
    fn value(&mut self, depth: usize, mappings: usize) -> Result<Option<Value>, String> {
        if depth > MAX_DEPTH {
            return Err(format!("it has more than {MAX_DEPTH} levels"));
        }
        Ok(Some(match self.next()? {
            Event::Scalar(text, TScalarStyle::Plain, ..) => unquoted(text, mappings > 1),
            Event::Scalar(text, ..) => text.into(),
            Event::SequenceStart(..) => {
                let mut items = Vec::new();
                while let Some(item) = self.value(depth + 1, mappings)? {
                    items.push(item);
                }
                items.into()
            }
            Event::MappingStart(..) => {
                let mut entries = Map::new();
                while let Some(key) = self.value(depth + 1, mappings)? {
                    let value = self.value(depth + 1, mappings + 1)?;
                    entries.insert(text_of(&key), value.unwrap_or_default());
                }
                entries.into()
            }
            Event::Alias(_) => return Err("it has an alias; write the value out".into()),
            _ => return Ok(None),
        }))
    }
}

/// vLLM reads YAML 1.1, which has several words for true and false.
fn unquoted(text: String, has_numbers: bool) -> Value {
    match text.to_ascii_lowercase().as_str() {
        "" | "~" | "null" => Value::Null,
        "true" | "yes" | "on" => true.into(),
        "false" | "no" | "off" => false.into(),
        _ => serde_json::from_str(&text).ok().filter(|_| has_numbers).unwrap_or(text.into()),
    }
}

/// A value as it would stand on a command line.
pub fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}
