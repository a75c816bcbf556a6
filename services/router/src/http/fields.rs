//! A JSON object whose fields are taken one by one. Null means unset, and a field that nobody takes
//! is refused, so that none can be ignored by accident.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tonic::Status;

use crate::refusal::{invalid, with_reason};

pub struct Fields {
    map: Map<String, Value>,
    /// Where the object is in the request, such as `messages[2]`. Empty for the request itself.
    path: String,
}

impl Fields {
    /// Reads the object at `path`, and refuses what `read` leaves.
    pub fn whole<T>(
        value: Value,
        path: String,
        read: impl FnOnce(&mut Self) -> Result<T, Status>,
    ) -> Result<T, Status> {
        let Value::Object(mut map) = value else {
            return Err(match &*path {
                "" => Status::invalid_argument("the request has to be a JSON object"),
                path => invalid(path, format!("{path} has to be an object")),
            });
        };
        map.retain(|_, value| !value.is_null());
        let mut fields = Self { map, path };
        let taken = read(&mut fields)?;
        match fields.map.keys().next() {
            Some(name) => Err(with_reason(
                fields.fault(name, "is not supported; remove it"),
                "unsupported_parameter",
            )),
            None => Ok(taken),
        }
    }

    pub fn path(&self, name: &str) -> String {
        if self.path.is_empty() { name.into() } else { format!("{}.{name}", self.path) }
    }

    pub fn fault(&self, name: &str, what: &str) -> Status {
        let path = self.path(&name.chars().take(100).collect::<String>());
        invalid(&path, format!("{path} {what}"))
    }

    pub fn has(&self, name: &str) -> bool {
        self.map.contains_key(name)
    }

    pub fn value(&mut self, name: &str) -> Option<Value> {
        self.map.swap_remove(name)
    }

    /// Drops fields that have no bearing on the answer.
    pub fn skip(&mut self, names: &[&str]) {
        names.iter().for_each(|name| drop(self.value(name)));
    }

    pub fn convert<T: DeserializeOwned>(&self, name: &str, value: Value) -> Result<T, Status> {
        // Some clients write every number with a fraction.
        let whole = value.as_f64().filter(|x| value.is_f64() && x.fract() == 0.0 && x.abs() < 9e15);
        let value = whole.map_or(value, |x| (x as i64).into());
        serde_json::from_value(value).map_err(|error| {
            let cause = error.to_string();
            let plain = [
                ("u32", "a whole number from 0"),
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

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Status> {
        self.value(name).map(|value| self.convert(name, value)).transpose()
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Status> {
        self.take(name)?.ok_or_else(|| self.fault(name, "is missing; set it"))
    }

    /// Accepts a field only with the one value that changes nothing.
    pub fn only(&mut self, name: &str, neutral: &Value, remedy: &str) -> Result<(), Status> {
        let differs = |value: &Value| {
            value != neutral && (!value.is_number() || value.as_f64() != neutral.as_f64())
        };
        match self.value(name).filter(differs) {
            Some(_) => Err(with_reason(
                self.fault(name, &format!("can only be {neutral} here; {remedy}")),
                "unsupported_value",
            )),
            None => Ok(()),
        }
    }

    pub fn object<T>(
        &mut self,
        name: &str,
        read: impl FnOnce(&mut Self) -> Result<T, Status>,
    ) -> Result<Option<T>, Status> {
        self.value(name).map(|value| Self::whole(value, self.path(name), read)).transpose()
    }

    pub fn require_object<T>(
        &mut self,
        name: &str,
        read: impl FnOnce(&mut Self) -> Result<T, Status>,
    ) -> Result<T, Status> {
        self.object(name, read)?.ok_or_else(|| self.fault(name, "is missing; set it"))
    }

    /// Reads a list of objects, which is empty if it is unset.
    pub fn objects<T>(
        &mut self,
        name: &str,
        read: impl Fn(&mut Self) -> Result<T, Status>,
    ) -> Result<Vec<T>, Status> {
        let items = match self.value(name) {
            None => Vec::new(),
            Some(Value::Array(items)) => items,
            Some(_) => return Err(self.fault(name, "has to be a list")),
        };
        let item =
            |(index, item)| Self::whole(item, format!("{}[{index}]", self.path(name)), &read);
        items.into_iter().enumerate().map(item).collect()
    }

    /// Looks at a field without taking it.
    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.map.get(name)
    }
}
