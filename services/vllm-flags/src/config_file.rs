//! Reads `--config FILE`: YAML, in which each key is a flag.

use serde_json::Value;

use crate::Error;
use crate::flags::{self, Flags};
use crate::names::{Arity, Names};
use crate::yaml::{self, text_of};

pub fn read<'a>(path: &str, names: &Names<'a>) -> Result<Flags<'a>, Error> {
    let unusable = |cause: String| Error::Config { path: path.into(), cause };
    let bytes = std::fs::read(path).map_err(|error| unusable(error.to_string()))?;
    let (text, _, false) = encoding_rs::UTF_8.decode(&bytes) else {
        return Err(unusable("it is not UTF-8 text".into()));
    };
    let mut flags = Flags::default();
    for (key, value) in yaml::read(&text).map_err(unusable)? {
        add(&mut flags, &format!("--{key}"), value, names)
            .map_err(|error| unusable(error.to_string()))?;
    }
    if flags.get("config").is_some() {
        return Err(unusable("it names another config file".into()));
    }
    Ok(flags)
}

fn add<'a>(
    flags: &mut Flags<'a>,
    written: &str,
    value: Value,
    names: &Names<'a>,
) -> Result<(), Error> {
    let definition = flags::definition(written, names)?;
    match (definition.arity, &value) {
        (_, Value::Null) => Ok(()),
        (Arity::Switch, Value::Bool(true)) => flags.add(written, Vec::new(), names),
        (Arity::Switch, Value::Bool(false)) if written.starts_with("--no-") => Ok(()),
        (Arity::Switch, Value::Bool(false)) => {
            flags.add(&format!("--no-{}", &written[2..]), Vec::new(), names)
        }
        (Arity::Switch, _) => Err(Error::invalid(written, "takes true or false")),
        (Arity::One, _) => flags.add(written, vec![text_of(&value)], names),
        (Arity::Repeated | Arity::Several, _) => {
            let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
            // Otherwise `api-key: false` would make a key of that word.
            if !items.iter().all(Value::is_string) {
                return Err(Error::invalid(written, "takes text or a list of texts"));
            }
            flags.add(written, items.iter().map(text_of).collect(), names)
        }
    }
}
