//! Child processes that end with the test.

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::client::HANG;

/// A command for the `tandem` binary at `path`, untouched by the caller's `TANDEM_` variables.
pub fn command(path: &str, args: &[&str]) -> Command {
    let mut command = Command::new(path);
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"TANDEM_"))
    {
        command.env_remove(name);
    }
    command.args(args).stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// A `tandem` server that has said that it is ready.
pub struct Server {
    /// The process.
    pub child: Child,
    /// Where it serves.
    pub address: String,
}

impl Server {
    /// Runs `command`, and waits for its first line.
    pub async fn start(mut command: Command) -> Self {
        let mut child = command.env("TANDEM_LOG", "error").stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let line = tokio::time::timeout(HANG, lines.next_line()).await.unwrap().unwrap();
        let line = line.unwrap_or_else(|| panic!("{command:?} ended before it was ready"));
        Self { child, address: line.rsplit(' ').next().unwrap().into() }
    }
}
