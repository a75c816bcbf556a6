//! A worker as the runner sees it: a process group, and the events that it sends.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::process::Child;
use tokio::time::{Instant, timeout, timeout_at};

use super::environment::Environment;
use super::process::last_lines;
use super::protocol::{Event, Job, Task};
use super::stage::KILL_LIMIT;

/// Dropping it closes its socket, upon which the worker kills its own group.
pub struct Worker {
    child: Child,
    events: Lines<BufReader<UnixStream>>,
    log: PathBuf,
}

/// What came of waiting for a worker.
pub enum Waited {
    Event(Event),
    Exited,
    TimedOut,
}

impl Worker {
    pub fn start(
        job: &Job,
        task: Task,
        environment: &Environment,
        log: &Path,
    ) -> anyhow::Result<Self> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let output = File::create(log)?;
        let mut command = job.command(task)?;
        environment.apply(&mut command);
        command.stdin(OwnedFd::from(theirs)).stdout(output.try_clone()?).stderr(output);
        command.process_group(0);
        let child = tokio::process::Command::from(command).spawn()?;
        Ok(Self {
            child,
            events: BufReader::new(UnixStream::from_std(ours)?).lines(),
            log: log.into(),
        })
    }

    pub async fn next(&mut self, deadline: Instant) -> Waited {
        match timeout_at(deadline, self.events.next_line()).await {
            // A line that is cut was being written when the worker died.
            Ok(Ok(Some(line))) => serde_json::from_str(&line).map_or(Waited::Exited, Waited::Event),
            Ok(_) => Waited::Exited,
            Err(_) => Waited::TimedOut,
        }
    }

    /// All that it and its children have printed.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into()
    }

    /// Kills it with all that it started. Unless it had ended with success, the error says how it ended.
    pub async fn stop(&mut self) -> Result<(), String> {
        // It has not been waited for, so its id is still its own.
        if let Some(group) = self.child.id().and_then(|id| Pid::from_raw(id as i32)) {
            let _ = kill_process_group(group, Signal::KILL);
        }
        let status = match timeout(KILL_LIMIT, self.child.wait()).await {
            Ok(Ok(status)) if status.success() => return Ok(()),
            Ok(Ok(status)) => status.to_string(),
            _ => "no status".into(),
        };
        Err(format!("ended with {status}: {}", last_lines(&self.output())))
    }
}
