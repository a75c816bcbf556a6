//! Reads a command line as vLLM's argument parser does.

use serde_json::{Map, Value};

use crate::Error;
use crate::names::{Arity, Definition, Names};

/// A flag that was given.
pub struct Flag<'a> {
    pub definition: Definition<'a>,
    /// As the user spelt it, for messages.
    pub written: String,
    /// False for a switch that was turned off.
    pub is_on: bool,
    pub values: Vec<String>,
    /// The parts of a JSON value that came one by one, as `--flag.key value`.
    fields: Map<String, Value>,
}

impl Flag<'_> {
    /// The value of a flag that takes one.
    pub fn value(&self) -> &str {
        self.values.last().map_or("", String::as_str)
    }
}

/// The flags of a command line or a config file, each once.
#[derive(Default)]
pub struct Flags<'a>(pub Vec<Flag<'a>>);

/// Whether a word starts a flag. A negative number does not.
fn is_flag(word: &str) -> bool {
    word.starts_with('-') && word.parse::<f64>().is_err()
}

impl<'a> Flags<'a> {
    pub fn from_words(words: &[String], names: &Names<'a>) -> Result<Self, Error> {
        let mut flags = Self::default();
        let mut model = None;
        let mut previous = "";
        let mut words = words.iter().peekable();
        while let Some(word) = words.next() {
            // A stray word is never repeated in a message, since it may be a key.
            if !is_flag(word) {
                if model.replace(word).is_some() {
                    let place =
                        if previous.is_empty() { "MODEL".into() } else { format!("--{previous}") };
                    return Err(Error::invalid(
                        &place,
                        "is followed by a word that belongs to no flag",
                    ));
                }
                previous = "";
                continue;
            }
            let (written, attached) = match word.split_once('=') {
                Some((written, value)) => (written, Some(value)),
                None if word.len() == 3 && word.starts_with("-O") => ("-O", Some(&word[2..])),
                None => (word.as_str(), None),
            };
            let definition = match definition(written, names) {
                Err(_) if previous == "api-key" && !word.starts_with("--") => {
                    let problem = "is followed by no known flag; write such a key as --api-key=KEY";
                    return Err(Error::invalid("--api-key", problem));
                }
                outcome => outcome?,
            };
            let most = match definition.arity {
                _ if attached.is_some() => 0,
                Arity::Switch => 0,
                Arity::One | Arity::Repeated => 1,
                Arity::Several => usize::MAX,
            };
            let following = std::iter::from_fn(|| words.next_if(|word| !is_flag(word))).take(most);
            let values = attached.map(String::from).into_iter().chain(following.cloned());
            flags.add(written, values.collect(), names)?;
            previous = definition.name;
        }
        if let Some(model) = model {
            if flags.get("model").is_some() {
                return Err(Error::invalid(
                    "--model",
                    "is given beside MODEL; name the model once",
                ));
            }
            flags.add("--model", vec![model.clone()], names)?;
        }
        Ok(flags)
    }

    /// Adds a flag as it is `written`, with its dashes and any `.key`.
    pub fn add(
        &mut self,
        written: &str,
        values: Vec<String>,
        names: &Names<'a>,
    ) -> Result<(), Error> {
        let (written, path) = written.split_once('.').unwrap_or((written, ""));
        let (definition, is_on) = names.resolve(written)?;
        match (definition.arity, values.len()) {
            (Arity::Switch, 1..) => return Err(Error::invalid(written, "takes no value")),
            (Arity::Switch, 0) => {}
            (_, 0) => return Err(Error::invalid(written, "needs a value")),
            _ => {}
        }
        if !path.is_empty() && definition.arity != Arity::One {
            return Err(Error::invalid(written, "takes no JSON, and so no .key after its name"));
        }
        let mut flag = self.remove(definition.name).unwrap_or(Flag {
            definition,
            written: String::new(),
            is_on,
            values: Vec::new(),
            fields: Map::new(),
        });
        flag.written = written.into();
        flag.is_on = is_on;
        if !path.is_empty() {
            set_field(&mut flag.fields, path, &values[0]);
        }
        match definition.arity {
            // As in vLLM, keys that come one by one replace a whole value, wherever it stands.
            _ if !flag.fields.is_empty() => {
                flag.values = vec![Value::from(flag.fields.clone()).to_string()];
            }
            Arity::Repeated | Arity::Several => flag.values.extend(values),
            Arity::Switch | Arity::One => flag.values = values,
        }
        self.0.push(flag);
        Ok(())
    }

    /// Adds those of the other flags that are not here yet.
    pub fn fall_back_on(&mut self, others: Self) {
        for flag in others.0 {
            if self.get(flag.definition.name).is_none() {
                self.0.push(flag);
            }
        }
    }

    pub fn get(&self, name: &str) -> Option<&Flag<'a>> {
        self.0.iter().find(|flag| flag.definition.name == name)
    }

    pub fn remove(&mut self, name: &str) -> Option<Flag<'a>> {
        let index = self.0.iter().position(|flag| flag.definition.name == name)?;
        Some(self.0.remove(index))
    }

    /// Removes a flag, and returns its value. To vLLM, `None` is no value.
    pub fn take(&mut self, name: &str) -> Option<String> {
        self.remove(name)?.values.pop().filter(|value| value != "None")
    }
}

/// The flag of a name that may end in `.key`.
pub fn definition<'a>(written: &str, names: &Names<'a>) -> Result<Definition<'a>, Error> {
    let is_in_name = |c: char| c.is_ascii_alphanumeric() || "-_.+".contains(c);
    // The rest may be a key, as in the single argument "--api-key KEY".
    if let Some((start, _)) = written.split_once(|c| !is_in_name(c)) {
        let problem = "is joined to other text; give a flag and its value apart, or with =";
        return Err(Error::invalid(start, problem));
    }
    let name = written.split_once('.').map_or(written, |(name, _)| name);
    Ok(names.resolve(name)?.0)
}

/// Sets the field at a `path` such as `a.b`. With `a.b+`, the text has more items for a list.
fn set_field(fields: &mut Map<String, Value>, path: &str, text: &str) {
    if let Some((key, rest)) = path.split_once('.') {
        let mut inner = fields.get(key).and_then(Value::as_object).cloned().unwrap_or_default();
        set_field(&mut inner, rest, text);
        fields.insert(key.into(), inner.into());
    } else if let Some(key) = path.strip_suffix('+') {
        let mut items = fields.get(key).and_then(Value::as_array).cloned().unwrap_or_default();
        items.extend(text.split(',').map(Value::from));
        fields.insert(key.into(), items.into());
    } else {
        fields.insert(path.into(), json_or_text(text));
    }
}

/// The text as JSON, or else as a size such as `32K`, or else as it is.
pub fn json_or_text(text: &str) -> Value {
    let json = serde_json::from_str(text).ok();
    json.or_else(|| size(text).map(Value::from)).unwrap_or_else(|| text.into())
}

/// Reads a whole number, in which `k`, `m`, `g` and `t` are powers of 1000, and capitals powers of 1024.
pub fn size(text: &str) -> Option<u64> {
    let text = text.trim();
    let Some(number) = text.strip_suffix(|c| "kmgtKMGT".contains(c)) else {
        return text.parse().ok();
    };
    let unit = &text[number.len()..];
    let power = 1 + "kmgt".find(&unit.to_lowercase())? as u32;
    if "KMGT".contains(unit) {
        return number.parse::<u64>().ok()?.checked_mul(1024_u64.pow(power));
    }
    let number =
        number.parse::<f64>().ok().filter(|number| number.is_finite() && *number >= 0.0)?;
    Some((number * 1000_u64.pow(power) as f64) as u64)
}

/// Removes a flag whose value is a JSON object. One that was not given is empty.
pub fn take_object(flags: &mut Flags<'_>, name: &str) -> Result<Map<String, Value>, Error> {
    let Some(text) = flags.take(name) else { return Ok(Map::new()) };
    let problem = match serde_json::from_str(&text) {
        Ok(Value::Object(object)) => return Ok(object),
        Ok(_) => "takes a JSON object".into(),
        Err(error) => format!("takes a JSON object ({error})"),
    };
    Err(Error::invalid(&format!("--{name}"), &problem))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_letters_count_in_thousands_and_capitals_in_powers_of_two() {
        let sizes = ["512", "32k", "32K", "25.6k", "2G"].map(|text| size(text).unwrap());
        assert_eq!(sizes, [512, 32_000, 32_768, 25_600, 2 << 30]);
        for wrong in ["", "k", "1.5K", "-2k", "8GiB", "99999999999T", "é"] {
            assert_eq!(size(wrong), None, "{wrong}");
        }
    }

    #[test]
    fn dotted_keys_make_one_json_value() {
        let line = "-cc.a.b=1 --compilation_config.a.c_d x -cc.e+ p,q -cc.e+=r -cc.f 2K -cc {}";
        let words = Vec::from_iter(line.split(' ').map(String::from));
        let mut flags = Flags::from_words(&words, &Names::new(&[])).unwrap();
        let wanted = r#"{"a":{"b":1,"c_d":"x"},"e":["p","q","r"],"f":2048}"#;
        assert_eq!(flags.take("compilation-config").unwrap(), wanted);
    }
}
