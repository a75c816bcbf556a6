//! Traces, and the simulated H100s with an 8B model that serve them.

use std::path::PathBuf;

use clap::{Args, Command, FromArgMatches};
use tandem_loadtest::plan::{self, Trial};
use tandem_loadtest::record::Targets;
use tandem_loadtest::workload::{Options, Workload};
use tandem_sim::{Control, Load, Profile, Session, Setup, Tiers};

/// Stands in for a trace: chats that share a few system prompts.
const CHATS: &str = "--rate 1 --requests 2000 --turns 4 --prefix-tokens 2000 --prefixes 16 \
                     --prompt-tokens 1150~1100 --output-tokens 210~160";

pub const NO_TARGETS: Targets = Targets { ttft: None, tpot: None, gap: None, attainment: 0.9 };

pub struct Traffic {
    pub name: String,
    pub sessions: Vec<Session>,
}

pub fn h100() -> Profile {
    tandem_tests::margins::h100(None)
}

pub fn setup([prefill_nodes, decode_nodes]: [usize; 2], max_step_tokens: usize) -> Setup {
    Setup {
        prefill_nodes,
        decode_nodes,
        draft_tokens: 0,
        is_adaptive: false,
        draft_time_share: 0.0,
        max_step_tokens,
        acceptance: 0.0,
        link_bytes_per_second: 100e9 / 8.0,
        tiers: Tiers::NONE,
    }
}

impl Traffic {
    fn open(name: String, flags: Vec<String>) -> anyhow::Result<Self> {
        let command = Options::augment_args(Command::new("").no_binary_name(true));
        let options = Options::from_arg_matches(&command.try_get_matches_from(flags)?)?;
        Ok(Self { name, sessions: plan::sessions(&Workload::open(options, 0)?)? })
    }

    /// What a load test with these `flags` sends.
    pub fn generated(name: &str, flags: &str) -> anyhow::Result<Self> {
        Self::open(name.into(), flags.split_whitespace().map(String::from).collect())
    }

    /// The traces as a load test with these `flags` sends them.
    pub fn all(traces: &[PathBuf], flags: &[&str]) -> anyhow::Result<Vec<Self>> {
        if traces.is_empty() {
            return Ok(vec![Self::generated("chats", CHATS)?]);
        }
        let trace = |file: &PathBuf| {
            let name = file.file_stem().unwrap_or_default().to_string_lossy().into();
            let flags = flags.iter().map(ToString::to_string);
            Self::open(
                name,
                flags.chain([format!("--workload={}", crate::from_root(file).display())]).collect(),
            )
        };
        traces.iter().map(trace).collect()
    }

    /// Requests a second, at its own speed.
    pub fn rate(&self) -> f64 {
        let requests: usize = self.sessions.iter().map(|session| session.turns.len()).sum();
        requests as f64 / self.sessions.last().map_or(1.0, |last| last.at)
    }

    pub fn at(&self, speed: f64) -> Load<'_> {
        Load { sessions: &self.sessions, speed, concurrency: None, think: 5.0 }
    }

    /// With one request at a time on one node, whose pool is that of so many.
    pub fn alone(&self, pools: u64) -> Trial {
        let profile = Profile { kv_memory: h100().kv_memory.map(|bytes| bytes * pools), ..h100() };
        serve(
            &profile,
            (setup([0, 1], 2048), Control::default()),
            Load { concurrency: Some(1), ..self.at(1.0) },
        )
    }
}

pub fn serve(profile: &Profile, cluster: (Setup, Control), load: Load<'_>) -> Trial {
    let (setup, control) = cluster;
    Trial::run_with(profile, setup, control, load, NO_TARGETS, false).expect("it does not give up")
}
