//! Turns the arguments, config file and environment of `vllm serve` into flags of `tandem up`.
//!
//! Internal to Tandem. It knows no model and no device, and leaves the ranges of values to `tandem up`.
//! No message has the value of a flag or variable that could be a key.

mod catalog;
mod config_file;
mod environment;
mod error;
mod flags;
mod launch;
mod mapping;
mod names;
mod speculative;
mod yaml;

pub use environment::Environment;
pub use error::Error;
pub use launch::Launch;
pub use names::{Arity, OwnFlag};

use crate::flags::Flags;
use crate::names::Names;

/// Translates the `words` after `serve`. Those of `own`, the flags of `tandem up`, pass through.
pub fn translate(
    words: &[String],
    environment: &Environment,
    own: &[OwnFlag],
) -> Result<Launch, Error> {
    let names = Names::new(own);
    let mut flags = Flags::from_words(words, &names)?;
    if let Some(path) = flags.take("config") {
        flags.fall_back_on(config_file::read(&path, &names)?);
    }
    let mut launch = Launch::default();
    mapping::apply(flags, &names, environment, &mut launch)?;
    environment::apply(environment, &mut launch)?;
    Ok(launch)
}
