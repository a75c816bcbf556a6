//! Reads the fields of a `config.json`, and says what is wrong with one.

use serde_json::Value;

use crate::ModelError;

/// Above any real dimension, and low enough that no product of two can overflow.
pub const MAX_DIMENSION: u64 = 1 << 24;

/// What is wrong with a config.
pub enum Flaw {
    Unsupported(String),
    Inconsistent(String),
    /// Unsupported in a draft that reads hidden states.
    Draft(String),
    /// A version of our own format.
    Later(u64),
}

impl Flaw {
    pub fn of(self, model: &str) -> ModelError {
        match self {
            Self::Unsupported(what) => ModelError::Unsupported { model: model.into(), what },
            Self::Inconsistent(what) => ModelError::Inconsistent { model: model.into(), what },
            Self::Draft(what) => ModelError::UnsupportedDraft { model: model.into(), what },
            Self::Later(version) => ModelError::Later { model: model.into(), version },
        }
    }

    pub fn setting(json: &Value, name: &str) -> Self {
        Self::Unsupported(format!("{name} = {}", json[name]))
    }
}

/// A field that is null or absent takes the default, if it has one.
pub(crate) fn field<T>(
    json: &Value,
    name: &str,
    default: Option<T>,
    read: impl Fn(&Value) -> Option<T>,
    wanted: &str,
) -> Result<T, Flaw> {
    match &json[name] {
        Value::Null => default.ok_or_else(|| format!("config.json lacks {name}")),
        value => read(value).ok_or_else(|| format!("{name} is {value}, not {wanted}")),
    }
    .map_err(Flaw::Inconsistent)
}

pub(crate) fn size(json: &Value, name: &str, default: Option<usize>) -> Result<usize, Flaw> {
    let read =
        |v: &Value| v.as_u64().filter(|n| (1..=MAX_DIMENSION).contains(n)).map(|n| n as usize);
    field(json, name, default, read, "a whole number from 1 to 2^24")
}

pub(crate) fn positive(json: &Value, name: &str, default: Option<f64>) -> Result<f64, Flaw> {
    field(json, name, default, |v: &Value| v.as_f64().filter(|x| *x > 0.0), "a positive number")
}

pub(crate) fn flag(json: &Value, name: &str) -> Result<bool, Flaw> {
    field(json, name, Some(false), Value::as_bool, "true or false")
}

/// A whole number that may be zero.
pub(crate) fn count(json: &Value, name: &str, default: usize) -> Result<usize, Flaw> {
    let read = |v: &Value| v.as_u64().filter(|n| *n <= MAX_DIMENSION).map(|n| n as usize);
    field(json, name, Some(default), read, "a whole number")
}

/// A list of whole numbers, which is empty by default.
pub(crate) fn counts(json: &Value, name: &str) -> Result<Vec<usize>, Flaw> {
    let read = |v: &Value| v.as_array()?.iter().map(|n| Some(n.as_u64()? as usize)).collect();
    field(json, name, Some(Vec::new()), read, "a list of whole numbers")
}

/// The config with each of the `defaults` that it does not mention.
pub(crate) fn with_defaults(json: &Value, mut defaults: Value) -> Value {
    for (name, value) in json.as_object().into_iter().flatten() {
        defaults[name] = value.clone();
    }
    defaults
}
