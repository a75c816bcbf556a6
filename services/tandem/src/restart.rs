//! Sets variables that libraries read. Starting anew is the one safe way to change an environment.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// Starts this program anew with those of the variables that are not set. Returns at once if all are.
pub fn with_defaults(variables: &[(&str, String)]) -> std::io::Result<()> {
    let is_unset = |(name, _): &&(&str, String)| env::var_os(name).is_none();
    with(&Vec::from_iter(variables.iter().filter(is_unset).cloned()))
}

/// Starts this program anew with the variables. Returns at once if they have these values already.
pub fn with(variables: &[(&str, String)]) -> std::io::Result<()> {
    if variables.iter().all(|(name, value)| env::var(name).as_ref() == Ok(value)) {
        return Ok(());
    }
    let variables = variables.iter().cloned();
    Err(Command::new(env::current_exe()?).args(env::args_os().skip(1)).envs(variables).exec())
}
