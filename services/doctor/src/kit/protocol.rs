//! What the runner tells a worker, and what the worker reports back.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tandem_launch::flags::{DeviceArg, Hardware};

use super::folder::Folder;
use super::stage::Stage;
use super::summary::{CheckResult, Rehearsal};

/// A worker's argument.
#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub task: Task,
    pub rehearsal: Option<Rehearsal>,
    /// The GPU to check, then any other of its architecture. Empty on the CPU.
    pub gpus: Vec<usize>,
    /// How long the runner gives a check.
    pub check_limit: Duration,
    /// The report's folder.
    pub out: PathBuf,
    /// A folder that lasts for the call.
    pub scratch: PathBuf,
    pub python: PathBuf,
    /// `LD_LIBRARY_PATH` as the user has it, which is what Python should get.
    pub user_library_path: Option<OsString>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Task {
    /// Describe the machine and choose its GPUs.
    Survey,
    /// Run a stage's checks from this one on, or `only` the one of that name.
    Stage { stage: Stage, first_check: usize, only: Option<String> },
    /// Launch every kernel, for compute-sanitizer to watch. It sends no events.
    SanitizerWorkload,
    /// Time one figure of a check, for ncu to watch. It sends no events.
    ProfilerWorkload { check: String, figure: String },
}

impl Job {
    /// The command that starts a worker with this job but another task.
    pub fn command(&self, task: Task) -> anyhow::Result<Command> {
        let job = serde_json::to_string(&Self { task, ..self.clone() })?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["gpu-kit", "--worker-job", &job, "--out"]).arg(&self.out);
        Ok(command)
    }

    /// The device to check, as `--device` names it.
    pub fn device(&self) -> String {
        self.gpus.first().map_or("cpu".into(), |ordinal| format!("cuda:{ordinal}"))
    }

    pub fn hardware(&self) -> Hardware {
        let device = self.gpus.first().map_or(DeviceArg::Cpu, |ordinal| DeviceArg::Cuda(*ordinal));
        let kernel_cache = Some(self.kernel_cache());
        Hardware { device: vec![device], threads: None, cpu_isa: None, kernel_cache }
    }

    /// A command of Tandem's own on `device`.
    pub fn tandem(&self, subcommand: &str, device: &str) -> anyhow::Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([subcommand, "--device", device, "--kernel-cache"]).arg(self.kernel_cache());
        Ok(command)
    }

    pub fn folder(&self) -> Folder {
        Folder::new(&self.out, &self.scratch)
    }

    fn kernel_cache(&self) -> PathBuf {
        self.scratch.join("kernels")
    }
}

/// A worker writes these as JSON lines to the socket that is its standard input.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// The end of a survey.
    Surveyed { facts: Map<String, Value>, gpus: Vec<usize> },
    /// The names of all the stage's checks.
    Planned(Vec<String>),
    /// The check with this place among them has begun. `repeat` is for the report, should it fail.
    Started { index: usize, is_brief: bool, repeat: Option<String> },
    /// The running check has measured this.
    Figure(Value),
    /// The running check has ended.
    Finished(Box<CheckResult>),
    /// The worker cannot do its task at all.
    Unable(String),
}
