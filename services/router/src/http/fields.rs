//! A JSON object whose fields are taken one by one. Null means unset. A field that nobody takes is
//! recorded as unused, unless it looks like a slip of one that was asked for.

use std::cell::RefCell;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{ErrorKind, RouterError, invalid};
use crate::unused::Unused;

/// Other servers' fields that are a letter away from one of ours.
const NO_SLIPS: [&str; 8] =
    ["context", "min_a", "mode", "models", "speed", "top_a", "top_n", "top_n_sigma"];

pub struct Fields {
    map: Map<String, Value>,
    /// Where the object is in the request, such as `messages[2]`. Empty for the request itself.
    path: String,
    /// The names that have been asked for, and that the object lacks.
    absent: RefCell<Vec<&'static str>>,
    unused: Unused,
}

/// JSON that may have come as a value or as a string that holds it.
pub fn json_text(value: Value) -> String {
    match value {
        Value::String(text) => text,
        value => value.to_string(),
    }
}

/// The typing errors that make `name` of `known`, if they are few. Case and separators count for none.
fn slips(name: &str, known: &str) -> Option<usize> {
    if name.len() > 2 * known.len() || NO_SLIPS.contains(&name) {
        return None;
    }
    let [name, known] = [name, known].map(|text| text.to_lowercase().replace(['_', '-', ' '], ""));
    let most = match known.len() {
        ..4 => 0,
        4..10 => 1,
        _ => 2,
    };
    Some(strsim::damerau_levenshtein(&name, &known)).filter(|errors| *errors <= most)
}

/// `messages[].name` for `messages[2].name`, so that a list's items do not each add a name.
fn without_indices(path: &str) -> String {
    let pieces = path.split('[').map(|piece| piece.split_once(']').map_or(piece, |(_, rest)| rest));
    Vec::from_iter(pieces).join("[]")
}

impl Fields {
    /// Reads a request. Also returns the fields that `read` leaves, at any depth.
    pub fn request<T>(
        value: Value,
        read: impl FnOnce(&mut Self) -> Result<T, RouterError>,
    ) -> Result<(T, Unused), RouterError> {
        let mut unused = Unused::default();
        let taken = Self::whole(value, String::new(), &mut unused, read)?;
        Ok((taken, unused))
    }

    fn whole<T>(
        value: Value,
        path: String,
        unused: &mut Unused,
        read: impl FnOnce(&mut Self) -> Result<T, RouterError>,
    ) -> Result<T, RouterError> {
        let Value::Object(mut map) = value else {
            return Err(match &*path {
                "" => ErrorKind::Invalid.error("the request has to be a JSON object"),
                path => invalid(path, format!("{path} has to be an object")),
            });
        };
        map.retain(|_, value| !value.is_null());
        let mut fields =
            Self { map, path, absent: RefCell::default(), unused: std::mem::take(unused) };
        let taken = read(&mut fields)?;
        let known = fields.absent.take();
        for name in std::mem::take(&mut fields.map).keys() {
            // Looking for slips takes far longer than parsing, so it ends with the list of names.
            if fields.unused.0.len() == Unused::MAX_NAMES {
                break;
            }
            let near = known.iter().filter_map(|known| Some((slips(name, known)?, known)));
            if let Some((_, known)) = near.min() {
                let fault =
                    fields.fault(name, &format!("is no parameter; write {known}, or remove it"));
                return Err(unsupported(fault));
            }
            fields.note_unused(name);
        }
        *unused = fields.unused;
        Ok(taken)
    }

    pub fn note_unused(&mut self, name: &str) {
        let separator = if self.path.is_empty() { "" } else { "." };
        self.unused.add(&format!("{}{separator}{name}", without_indices(&self.path)));
    }

    /// Records the whole object as unused, under the name of its `kind`.
    pub fn note_all_unused(&mut self, kind: &str) {
        self.map.clear();
        self.note_unused(kind);
    }

    /// Refuses fields that would change the answer, and that Tandem does not offer.
    pub fn refuse(&self, names: &[&str], remedy: &str) -> Result<(), RouterError> {
        let is_empty = |value: &Value| *value == "" || value.as_array().is_some_and(Vec::is_empty);
        let is_set = |name: &&&str| self.map.get(**name).is_some_and(|value| !is_empty(value));
        let Some(name) = names.iter().find(is_set) else {
            return Ok(());
        };
        Err(unsupported(self.fault(name, &format!("is not supported; {remedy}"))))
    }

    pub fn path(&self, name: &str) -> String {
        if self.path.is_empty() { name.into() } else { format!("{}.{name}", self.path) }
    }

    pub fn fault(&self, name: &str, what: &str) -> RouterError {
        let path = self.path(&name.chars().take(100).collect::<String>());
        invalid(&path, format!("{path} {what}"))
    }

    pub fn missing(&self, name: &str) -> RouterError {
        self.fault(name, "is missing; set it")
    }

    pub fn has(&self, name: &'static str) -> bool {
        self.peek(name).is_some()
    }

    pub fn value(&mut self, name: &'static str) -> Option<Value> {
        self.peek(name)?;
        self.map.shift_remove(name)
    }

    /// Drops fields that have no bearing on the answer.
    pub fn skip(&mut self, names: &[&str]) {
        names.iter().for_each(|name| drop(self.map.shift_remove(*name)));
    }

    pub fn convert<T: DeserializeOwned>(&self, name: &str, value: Value) -> Result<T, RouterError> {
        // Some clients write every number with a fraction.
        let whole = value.as_f64().filter(|x| value.is_f64() && x.fract() == 0.0 && x.abs() < 9e15);
        let value = whole.map_or(value, |x| (x as i64).into());
        serde_json::from_value(value).map_err(|error| {
            let cause = error.to_string();
            let plain = [
                ("u32", "a whole number from 0"),
                ("u64", "a whole number from 0"),
                ("i64", "a whole number"),
                ("f32", "a number"),
                ("a sequence", "a list"),
                ("a map", "an object"),
            ];
            let wanted =
                cause.rsplit_once(", expected ").map_or("something else", |(_, wanted)| wanted);
            let wanted =
                plain.iter().find(|(rust, _)| *rust == wanted).map_or(wanted, |(_, plain)| plain);
            self.fault(name, &format!("has a wrong type or value; Tandem expected {wanted}"))
        })
    }

    pub fn take<T: DeserializeOwned>(
        &mut self,
        name: &'static str,
    ) -> Result<Option<T>, RouterError> {
        self.value(name).map(|value| self.convert(name, value)).transpose()
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &'static str) -> Result<T, RouterError> {
        self.take(name)?.ok_or_else(|| self.missing(name))
    }

    /// Accepts a field only with the one value that changes nothing.
    pub fn only(
        &mut self,
        name: &'static str,
        neutral: &Value,
        remedy: &str,
    ) -> Result<(), RouterError> {
        let differs = |value: &Value| {
            value != neutral && (!value.is_number() || value.as_f64() != neutral.as_f64())
        };
        match self.value(name).filter(differs) {
            Some(_) => Err(RouterError {
                kind: ErrorKind::UnsupportedValue,
                ..self.fault(name, &format!("can only be {neutral} here; {remedy}"))
            }),
            None => Ok(()),
        }
    }

    pub fn object<T>(
        &mut self,
        name: &'static str,
        read: impl FnOnce(&mut Self) -> Result<T, RouterError>,
    ) -> Result<Option<T>, RouterError> {
        self.value(name)
            .map(|value| Self::whole(value, self.path(name), &mut self.unused, read))
            .transpose()
    }

    pub fn require_object<T>(
        &mut self,
        name: &'static str,
        read: impl FnOnce(&mut Self) -> Result<T, RouterError>,
    ) -> Result<T, RouterError> {
        self.object(name, read)?.ok_or_else(|| self.missing(name))
    }

    /// Reads a list of objects, which is empty if it is unset.
    pub fn objects<T>(
        &mut self,
        name: &'static str,
        mut read: impl FnMut(&mut Self) -> Result<T, RouterError>,
    ) -> Result<Vec<T>, RouterError> {
        let items = match self.value(name) {
            None => Vec::new(),
            Some(Value::Array(items)) => items,
            Some(_) => return Err(self.fault(name, "has to be a list")),
        };
        let item = |(index, item)| {
            Self::whole(item, format!("{}[{index}]", self.path(name)), &mut self.unused, &mut read)
        };
        items.into_iter().enumerate().map(item).collect()
    }

    /// Looks at a field without taking it.
    pub fn peek(&self, name: &'static str) -> Option<&Value> {
        let value = self.map.get(name);
        self.absent.borrow_mut().extend(value.is_none().then_some(name));
        value
    }
}

fn unsupported(error: RouterError) -> RouterError {
    RouterError { kind: ErrorKind::UnsupportedParameter, ..error }
}
