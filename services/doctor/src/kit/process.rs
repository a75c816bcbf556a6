//! A worker's child processes. What they print goes to the log as it comes, so a hang loses none.

use std::io::{BufRead, BufReader, ErrorKind};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, channel};

use anyhow::{anyhow, bail};
use serde_json::Value;

use super::environment::LIBRARY_PATH;
use super::protocol::Job;
use crate::check::Skipped;

/// The status with which a Python script says that a package is missing.
const LACKS_PACKAGE: i32 = 77;

/// Dropping it kills the process.
pub struct Process {
    name: String,
    child: Child,
    output: Receiver<String>,
    /// The lines that have been read.
    pub lines: Vec<String>,
}

impl Process {
    /// A program that is not installed gives [`Skipped`], with the `remedy`.
    pub fn start(name: &str, mut command: Command, remedy: &str) -> anyhow::Result<Self> {
        let (reader, writer) = std::io::pipe()?;
        let spawned =
            command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).spawn();
        let child = spawned.map_err(|error| match error.kind() {
            ErrorKind::NotFound => Skipped(format!("{name} was not found; {remedy}")).into(),
            _ => anyhow!("{name} does not start: {error}"),
        })?;
        let (sender, output) = channel();
        std::thread::spawn(move || {
            for line in BufReader::new(reader).split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8_lossy(&line).into_owned();
                println!("{line}");
                let _ = sender.send(line);
            }
        });
        Ok(Self { name: name.into(), child, output, lines: Vec::new() })
    }

    /// Starts this binary.
    pub fn tandem(name: &str, command: Command) -> anyhow::Result<Self> {
        Self::start(name, command, "do not move the kit while it runs")
    }

    /// `None` once it has closed its output.
    fn next_line(&mut self) -> Option<&str> {
        self.lines.push(self.output.recv().ok()?);
        self.lines.last().map(String::as_str)
    }

    /// Waits for a line that has `marker`, and returns the word after it.
    pub fn word_after(&mut self, marker: &str) -> anyhow::Result<String> {
        while let Some(line) = self.next_line() {
            if let Some((_, rest)) = line.split_once(marker) {
                return Ok(rest.split(' ').next().unwrap_or_default().into());
            }
        }
        let status = self.wait()?;
        Err(self.failure(status))
    }

    /// Reads all that it prints, and waits for its end.
    pub fn wait(&mut self) -> anyhow::Result<ExitStatus> {
        while self.next_line().is_some() {}
        Ok(self.child.wait()?)
    }

    /// Waits for its end, which has to be a success.
    pub fn finish(&mut self) -> anyhow::Result<()> {
        let status = self.wait()?;
        if status.success() { Ok(()) } else { Err(self.failure(status)) }
    }

    fn failure(&self, status: ExitStatus) -> anyhow::Error {
        anyhow!("{} ended with {status}: {}", self.name, last_lines(&self.lines.join("\n")))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Why a process failed, on one line: Tandem's own error, or else the end of what it printed.
pub fn last_lines(output: &str) -> String {
    let lines = Vec::from_iter(output.lines().map(str::trim).filter(|line| !line.is_empty()));
    let error = lines.iter().rfind(|line| line.starts_with("error: ")).map(|line| line.to_string());
    let end = || lines[lines.len().saturating_sub(3)..].join(" | ");
    error.unwrap_or_else(end).chars().take(1000).collect()
}

/// Runs a Python script on `input`, and calls `on_result` with each JSON object that it prints.
pub fn run_python(
    job: &Job,
    script: &str,
    input: &Value,
    mut on_result: impl FnMut(Value),
) -> anyhow::Result<()> {
    let files = [job.scratch.join("script.py"), job.scratch.join("script.json")];
    std::fs::write(&files[0], script)?;
    std::fs::write(&files[1], input.to_string())?;
    let mut command = Command::new(&job.python);
    command.args(files).env("HF_HUB_OFFLINE", "1").env("PYTHONUNBUFFERED", "1");
    command.env(LIBRARY_PATH, job.user_library_path.clone().unwrap_or_default());
    let remedy = "give --python one that has PyTorch and transformers";
    let mut python = Process::start("Python", command, remedy)?;
    while let Some(line) = python.next_line() {
        serde_json::from_str(line).ok().filter(Value::is_object).map(&mut on_result);
    }
    let status = python.wait()?;
    if status.code() == Some(LACKS_PACKAGE) {
        bail!(Skipped(format!("{}; {remedy}", python.lines.pop().unwrap_or_default())));
    }
    python.finish()
}
