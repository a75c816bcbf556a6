//! `tandem serve`: has vLLM's spelling turned into that of `tandem up`, before the flags are parsed.

use std::ffi::OsString;

use clap::ArgAction;
use clap::error::ErrorKind;
use tandem_vllm_flags::{Arity, Environment, Error, Launch, OwnFlag};

/// Translates the `words` after `serve` into the flags of `Up`.
pub fn translate<Up: clap::Args>(
    words: &[OsString],
    environment: &Environment,
) -> Result<Launch, clap::Error> {
    let refusal = |message: &str| clap::Error::raw(ErrorKind::InvalidValue, format!("{message}\n"));
    let mut texts = Vec::new();
    let mut help = None;
    for word in words {
        match word.to_str().ok_or_else(|| refusal("an argument is not UTF-8 text"))? {
            "-h" => help = Some("-h"),
            text if text == "--help" || text.starts_with("--help=") => help = Some("--help"),
            text => texts.push(text.to_owned()),
        }
    }
    // As with other commands, help follows a check of the flags, but needs no model and no sound environment.
    let environment = if help.is_some() { &Environment::new() } else { environment };
    let mut launch = match tandem_vllm_flags::translate(&texts, environment, &flags_of::<Up>()) {
        Err(Error::NoModel) if help.is_some() => Launch::default(),
        outcome => outcome.map_err(|error| refusal(&error.to_string()))?,
    };
    launch.args.extend(help.map(String::from));
    Ok(launch)
}

pub fn environment() -> Environment {
    let text = |text: OsString| text.to_string_lossy().into_owned();
    std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
}

fn flags_of<Up: clap::Args>() -> Vec<OwnFlag> {
    let own = |arg: &clap::Arg| {
        let arity = match arg.get_action() {
            ArgAction::Set => Arity::One,
            ArgAction::Append => Arity::Repeated,
            _ => Arity::Switch,
        };
        Some(OwnFlag { name: arg.get_long()?.into(), arity })
    };
    let up = Up::augment_args(clap::Command::new("up"));
    up.get_arguments().filter_map(own).collect()
}

#[cfg(test)]
mod tests;
