//! What Jinja2 and transformers give a template, where minijinja lacks it or differs.

use std::fmt::Write;

use chrono::{DateTime, NaiveDate, NaiveTime, Utc};
use minijinja::value::{Kwargs, Rest, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::python_json::{MAX_BYTES, Style};

/// In Jinja2, `x.items` is the method of a dict even where the dict has that key.
pub const DICT_METHODS: [&str; 3] = ["items", "keys", "values"];
/// The method that stands for such an attribute in the rewritten source.
pub const ATTRIBUTE_METHOD: &str = "jinja2_attribute";
pub const STRFTIME_NOW: &str = "strftime_now";
/// The variable that pins the date. The rewritten source passes it to each call of [`STRFTIME_NOW`].
pub const DATE_VARIABLE: &str = "template_date";

pub fn install(environment: &mut Environment<'_>) {
    environment.set_unknown_method_callback(call_method);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    environment.add_function(STRFTIME_NOW, strftime_now);
    environment.add_filter("tojson", to_json);
    environment.add_filter("indent", indent);
    environment.add_test("iterable", is_iterable);
    environment.add_test("sequence", is_iterable);
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn call_method(state: &mut State, of: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    match (name, args) {
        (ATTRIBUTE_METHOD, [_]) if of.kind() == ValueKind::Map => {
            Ok(Value::from_function(|| Err::<(), _>(invalid("call the method on its dict"))))
        }
        (ATTRIBUTE_METHOD, [attribute]) => of.get_item(attribute),
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, of, name, args),
    }
}

/// Strings and dicts count as sequences too, and none as neither.
fn is_iterable(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

/// The start of the pinned day, or else the present. In UTC, so that all routers of a cluster write the
/// same prompt.
fn now(pinned: &Value) -> Result<DateTime<Utc>, Error> {
    if pinned.is_undefined() || pinned.is_none() {
        return Ok(Utc::now());
    }
    let date = pinned.as_str().and_then(|text| text.parse::<NaiveDate>().ok());
    let fault = || invalid(format!("{DATE_VARIABLE} has to be a date such as \"2025-01-31\""));
    Ok(date.ok_or_else(fault)?.and_time(NaiveTime::MIN).and_utc())
}

fn strftime_now(arguments: Rest<Value>) -> Result<String, Error> {
    let (now, format) = match &arguments[..] {
        [pinned, format] => (now(pinned)?, format),
        [format] => (Utc::now(), format),
        _ => return Err(invalid("strftime_now takes one format")),
    };
    let bad_format = || invalid("bad time format");
    let mut text = String::new();
    write!(text, "{}", now.format(format.as_str().ok_or_else(bad_format)?))
        .map_err(|_| bad_format())?;
    Ok(text)
}

/// A number of spaces, or the text itself.
fn indentation(unit: Value) -> Result<String, Error> {
    match unit.as_str() {
        Some(text) => Ok(text.into()),
        None => Ok(" ".repeat(u8::try_from(unit)?.into())),
    }
}

fn indent(
    text: &str,
    width: Option<Value>,
    first: Option<bool>,
    blank: Option<bool>,
    named: Kwargs,
) -> Result<String, Error> {
    let unit = indentation(width.or(named.get("width")?).unwrap_or(4.into()))?;
    let indents_first = first.or(named.get("first")?).unwrap_or(false);
    let indents_blank = blank.or(named.get("blank")?).unwrap_or(false);
    named.assert_all_used()?;
    // These end a line for Python's `splitlines`.
    let is_line_end =
        |c| matches!(c, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let text = format!("{text}\n").replace("\r\n", "\n");
    let mut indented = if indents_first { unit.clone() } else { String::new() };
    for (index, line) in text.split_terminator(is_line_end).enumerate() {
        if indented.len() > MAX_BYTES {
            return Err(ErrorKind::WriteFailure.into());
        }
        if index > 0 {
            indented.push('\n');
            indented += if indents_blank || !line.is_empty() { &unit } else { "" };
        }
        indented += line;
    }
    Ok(indented)
}

fn to_json(value: Value, arguments: Kwargs) -> Result<String, Error> {
    let separators = match arguments.get::<Option<Vec<String>>>("separators")?.as_deref() {
        None => None,
        Some([comma, colon]) => Some((comma.clone(), colon.clone())),
        Some(_) => return Err(invalid("separators takes two strings")),
    };
    let indent = arguments.get::<Option<Value>>("indent")?.filter(|unit| !unit.is_none());
    let style = Style {
        indent: indent.map(indentation).transpose()?,
        separators,
        sort_keys: arguments.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        ensure_ascii: arguments.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false),
    };
    arguments.assert_all_used()?;
    Ok(style.dumps(&serde_json::to_value(&value).map_err(invalid)?))
}
