//! The stages, their order and their time limits.

use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// The most valuable first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    Kernels,
    Serving,
    Nccl,
    Timings,
    Sanitizer,
    TensorCores,
}

pub const FIRST_CALL: [Stage; 3] = [Stage::Kernels, Stage::Serving, Stage::Nccl];
pub const SECOND_CALL: [Stage; 3] = [Stage::Timings, Stage::Sanitizer, Stage::TensorCores];

/// For asking Python where its packages are.
pub const PYTHON_QUERY_LIMIT: Duration = Duration::from_secs(10);
/// For looking at the machine, before the first stage.
pub const SURVEY_LIMIT: Duration = Duration::from_secs(40);
/// How long a killed worker is waited for. One that is stuck in the driver may never end.
pub const KILL_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Limits {
    pub stage: Duration,
    /// Shorter than the stage's, so that a hang leaves time for the other checks.
    pub check: Duration,
    /// For a check that takes well under a second. A hanging kernel may be in dozens of those.
    pub brief_check: Duration,
}

impl Limits {
    pub fn uniform(limit: Duration) -> Self {
        Self { stage: limit, check: limit, brief_check: limit }
    }
}

impl Stage {
    pub fn limits(self, is_rehearsal: bool) -> Limits {
        let (stage, check) = match self {
            Self::Kernels => (200, 90),
            Self::Serving => (180, 110),
            Self::Nccl => (130, 60),
            Self::Timings => (310, 100),
            Self::Sanitizer => (180, 60),
            Self::TensorCores => (25, 25),
        };
        // A rehearsal has the C++ compiler build each kernel, and is on no borrowed machine.
        let factor = if is_rehearsal { 10 } else { 1 };
        Limits {
            stage: Duration::from_secs(factor * stage),
            check: Duration::from_secs(factor * check),
            brief_check: Duration::from_secs(factor * 12),
        }
    }
}

impl std::fmt::Display for Stage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.to_possible_value().expect("no stage is hidden").get_name())
    }
}

/// What one name after `--stage` stands for.
#[derive(Clone)]
pub struct Stages(pub Vec<Stage>);

fn parse_one(name: &str) -> Result<Stage, String> {
    let names = Vec::from_iter(Stage::value_variants().iter().map(Stage::to_string));
    Stage::from_str(name, true).map_err(|_| format!("the stages are {}", names.join(", ")))
}

pub fn parse(name: &str) -> Result<Stages, String> {
    Ok(Stages(match name {
        "first" => FIRST_CALL.into(),
        "second" => SECOND_CALL.into(),
        _ => vec![parse_one(name).map_err(|stages| format!("{stages}; or give first or second"))?],
    }))
}

pub fn parse_limit(text: &str) -> Result<(Stage, Duration), String> {
    let (name, time) =
        text.split_once('=').ok_or("give a stage and a time, such as timings=20m")?;
    Ok((parse_one(name)?, tandem_launch::flags::time(time)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_two_calls_have_every_stage_and_end_within_ten_minutes_if_all_hang() {
        assert_eq!([FIRST_CALL, SECOND_CALL].concat(), Stage::value_variants());
        for call in [FIRST_CALL, SECOND_CALL] {
            let stages = call.map(|stage| stage.limits(false).stage + KILL_LIMIT);
            let total = PYTHON_QUERY_LIMIT + SURVEY_LIMIT + stages.iter().sum::<Duration>();
            assert!(total < Duration::from_secs(590), "{call:?}: {total:?}");
        }
    }
}
