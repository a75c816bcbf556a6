//! JSON spaced and escaped as Python's `json.dumps` does it, since that is what models were
//! trained on.

use std::fmt::Write;

use serde_json::Value;

/// Longer text is cut off, since indents can multiply a value's size. No template may write this much.
pub const MAX_BYTES: usize = 32 << 20;

/// The arguments of `json.dumps`.
#[derive(Default)]
pub struct Style {
    pub indent: Option<String>,
    /// What follows an item, and what follows a key.
    pub separators: Option<(String, String)>,
    pub sort_keys: bool,
    pub ensure_ascii: bool,
}

impl Style {
    pub fn dumps(&self, value: &Value) -> String {
        let mut out = String::new();
        self.write(value, 0, &mut out);
        if !self.ensure_ascii {
            return out;
        }
        out.encode_utf16().fold(String::new(), |mut ascii, unit| {
            match u8::try_from(unit) {
                Ok(byte @ ..0x7f) => ascii.push(byte.into()),
                _ => _ = write!(ascii, "\\u{unit:04x}"),
            }
            ascii
        })
    }

    fn write(&self, value: &Value, depth: usize, out: &mut String) {
        let (brackets, mut items): (_, Vec<_>) = match value {
            Value::Array(items) if !items.is_empty() => {
                (['[', ']'], items.iter().map(|item| (None, item)).collect())
            }
            Value::Object(fields) if !fields.is_empty() => {
                (['{', '}'], fields.iter().map(|(key, item)| (Some(key.as_str()), item)).collect())
            }
            Value::Number(number) if number.is_f64() => {
                return out.extend(number.as_f64().map(float));
            }
            _ => return out.push_str(&value.to_string()),
        };
        if self.sort_keys {
            items.sort_by_key(|(key, _)| *key);
        }
        let (comma, colon) = match &self.separators {
            Some((comma, colon)) => (comma.as_str(), colon.as_str()),
            None => (if self.indent.is_some() { "," } else { ", " }, ": "),
        };
        let line =
            |depth: usize| self.indent.as_ref().map(|unit| format!("\n{}", unit.repeat(depth)));
        out.push(brackets[0]);
        for (index, (key, item)) in items.into_iter().enumerate() {
            if out.len() > MAX_BYTES {
                return;
            }
            out.push_str(if index > 0 { comma } else { "" });
            out.extend(line(depth + 1));
            out.extend(key.map(|key| format!("{}{colon}", Value::from(key))));
            self.write(item, depth + 1, out);
        }
        out.extend(line(depth));
        out.push(brackets[1]);
    }
}

/// Python and Rust turn to exponents at the same sizes, but Python signs and pads them.
fn float(x: f64) -> String {
    let text = format!("{x:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
