//! `summary.json`: what each stage and each check found.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tandem_kernels::conformance::{self, Mismatch, Oracle};
use tandem_loadtest::stored::Stored;

use super::stage::Stage;

/// What a rehearsal has in place of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rehearsal {
    EmulatedGpu,
    Cpu,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// Its turn has not come, or its stage ended before it did.
    #[default]
    NotRun,
    Running,
    Passed,
    /// The machine lacks something that it needs.
    Skipped,
    /// Of a stage: some checks passed, and the others were skipped.
    Partial,
    Failed,
    TimedOut,
}

impl Status {
    pub fn is_problem(self) -> bool {
        matches!(self, Self::Failed | Self::TimedOut)
    }
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::NotRun => "not run",
            Self::Running => "running",
            Self::Passed => "passed",
            Self::Skipped => "skipped",
            Self::Partial => "partial",
            Self::Failed => "FAILED",
            Self::TimedOut => "TIMED OUT",
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct Summary {
    /// The release that wrote it.
    pub tandem: String,
    /// Absent for a real GPU.
    pub rehearsal: Option<Rehearsal>,
    pub machine: Map<String, Value>,
    /// A line for each check that failed or timed out.
    pub problems: Vec<String>,
    /// A line for each that was skipped, and for each stage with checks that were not reached.
    pub could_not_run: Vec<String>,
    pub stages: Vec<StageResult>,
}

impl Stored for Summary {
    const FORMAT: &str = "tandem-gpu-kit";
    const VERSION: u32 = 1;
    const WRITER: &str = "run --out";

    fn check(&self) -> Result<(), String> {
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub struct StageResult {
    pub name: Stage,
    pub status: Status,
    pub seconds: f64,
    /// What went wrong outside its checks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    pub checks: Vec<CheckResult>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct CheckResult {
    pub name: String,
    pub status: Status,
    pub seconds: f64,
    /// What it found, why it failed, or why it was skipped.
    pub message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mismatch: Option<WrongValue>,
    /// The command that runs it again on the emulated GPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repeat: Option<String>,
    /// Those that it launched.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kernels: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub figures: Vec<Value>,
}

/// The first wrong element of a conformance check.
#[derive(Serialize, Deserialize)]
pub struct WrongValue {
    pub operation: String,
    pub kernels: Vec<String>,
    pub shapes: String,
    pub seed: u64,
    pub index: usize,
    /// As text with its bits, since JSON has no NaN.
    pub got: String,
    pub want: String,
    pub want_from: String,
}

impl WrongValue {
    pub fn new(shapes: &str, mismatch: &Mismatch) -> Self {
        let exact = |value: f32| format!("{value:e} ({:#010x})", value.to_bits());
        let want_from = match mismatch.oracle {
            Oracle::Reference => "the reference",
            Oracle::AnotherStep => "another step",
        };
        Self {
            operation: mismatch.operation.clone(),
            kernels: mismatch.kernels.clone(),
            shapes: shapes.into(),
            seed: conformance::SEED,
            index: mismatch.index,
            got: exact(mismatch.got),
            want: exact(mismatch.want),
            want_from: want_from.into(),
        }
    }
}

impl StageResult {
    pub fn new(name: Stage) -> Self {
        Self { name, status: Status::NotRun, seconds: 0.0, error: None, checks: Vec::new() }
    }

    pub fn count(&self, status: Status) -> usize {
        self.checks.iter().filter(|check| check.status == status).count()
    }

    /// Sets its status from those of its checks, unless it has a problem of its own.
    pub fn conclude(&mut self) {
        if self.status.is_problem() {
            return;
        }
        let has = |status| self.count(status) > 0;
        self.status = if has(Status::Failed) {
            Status::Failed
        } else if has(Status::TimedOut) {
            Status::TimedOut
        } else if !has(Status::Passed) {
            Status::Skipped
        } else if has(Status::Skipped) {
            Status::Partial
        } else {
            Status::Passed
        };
    }

    fn lines(&self, is_wanted: impl Fn(Status) -> bool) -> impl Iterator<Item = String> {
        let checks = self.checks.iter().filter(move |check| is_wanted(check.status));
        checks.map(|check| format!("{}: {}: {}", self.name, check.name, check.message))
    }

    fn problems(&self) -> impl Iterator<Item = String> {
        let own = self.error.iter().map(|error| format!("{}: {error}", self.name));
        self.lines(Status::is_problem).chain(own)
    }

    fn could_not_run(&self) -> impl Iterator<Item = String> {
        let unreached = self.count(Status::NotRun);
        let unreached =
            (unreached > 0).then(|| format!("{}: {unreached} checks were not reached", self.name));
        self.lines(|status| status == Status::Skipped).chain(unreached)
    }
}

impl Summary {
    pub fn stage(&mut self, name: Stage) -> &mut StageResult {
        let place =
            self.stages.binary_search_by_key(&name, |stage| stage.name).unwrap_or_else(|place| {
                self.stages.insert(place, StageResult::new(name));
                place
            });
        &mut self.stages[place]
    }

    /// Brings the two lists at its top up to date.
    pub fn refresh(&mut self) {
        self.problems = self.stages.iter().flat_map(StageResult::problems).collect();
        self.could_not_run = self.stages.iter().flat_map(StageResult::could_not_run).collect();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tandem_loadtest::stored;

    use super::*;

    #[test]
    fn a_summary_of_version_1_opens_whole() {
        let check = json!({
            "name": "hidden states of 5 values",
            "status": "failed",
            "seconds": 0.5,
            "message": "value 3 is NaN",
            "mismatch": {
                "operation": "states",
                "kernels": ["tandem_gather_states"],
                "shapes": "hidden states of 5 values",
                "seed": 7,
                "index": 3,
                "got": "NaN (0x7fc00000)",
                "want": "1e0 (0x3f800000)",
                "want_from": "the reference",
            },
            "repeat": "./run --rehearse",
            "kernels": ["tandem_scatter_states", "tandem_gather_states"],
            "figures": [{"name": "read bandwidth", "value": 1.5, "unit": "GB/s"}],
        });
        let saved = json!({
            "format": "tandem-gpu-kit",
            "version": 1,
            "tandem": "0.1.0",
            "rehearsal": "emulated_gpu",
            "machine": {"NVRTC": "13.0"},
            "problems": ["kernels: hidden states of 5 values: value 3 is NaN", "tensor-cores: it hung"],
            "could_not_run": [],
            "stages": [
                {"name": "kernels", "status": "failed", "seconds": 1.5, "checks": [check]},
                {"name": "tensor-cores", "status": "timed_out", "seconds": 25.0, "error": "it hung", "checks": []},
            ],
        });
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, saved.to_string()).unwrap();
        let mut summary: Summary = stored::read(file.path()).unwrap();
        summary.refresh();
        let mut written = Vec::new();
        stored::write_indented(&summary, &mut written).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&written).unwrap(), saved);
    }
}
