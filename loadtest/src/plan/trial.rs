//! One simulated run, recorded as a real one is.

use std::ops::ControlFlow;

use serde::Serialize;
use tandem_domain::{RequestError, RequestStats};
use tandem_sim::{Control, Load, Observer, Profiles, Session, Setup, Usage, simulate_with};

use super::Widths;
use crate::figures::{Figures, Times};
use crate::record::{Failure, Record, Served, Targets};
use crate::reuse::{Repeated, SeenPrompts};

/// How a setup did.
#[derive(Clone, Debug, Serialize)]
pub struct Trial {
    /// The cluster.
    pub setup: Setup,
    /// The GPUs in each of its nodes.
    pub tensor_parallel: Widths,
    /// The GPUs in all.
    pub gpus: usize,
    /// The router's `--gap-target`, to which nodes fit their prefill chunks.
    pub gap_target: Option<f64>,
    /// The tokens of whole answers, for each GPU and second.
    pub output_tokens_per_gpu_second: f64,
    /// The tokens of their prompts, cached ones included.
    pub prompt_tokens_per_second: f64,
    /// How close the last request that has to be good came to a target. Up to 1 meets them.
    pub strain: f64,
    /// How its nodes spent their time.
    pub usage: Usage,
    /// What clients saw.
    pub figures: Figures,
    #[serde(skip)]
    pub(super) records: Vec<Record>,
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Such as "4 prefill nodes of width 2 and 1 decode node of width 8".
pub fn nodes_in_words(trial: &Trial) -> String {
    let role = |nodes, noun, width| match width {
        1 => counted(nodes, noun),
        _ => format!("{} of width {width}", counted(nodes, noun)),
    };
    let decode = role(trial.setup.decode_nodes, "decode node", trial.tensor_parallel.decode);
    match trial.setup.prefill_nodes {
        0 => decode,
        nodes => {
            format!("{} and {decode}", role(nodes, "prefill node", trial.tensor_parallel.prefill))
        }
    }
}

struct Recorder<'a> {
    sessions: &'a [Session],
    seen: SeenPrompts,
    records: Vec<Record>,
    gaps: Times,
    targets: Targets,
    /// Bad requests after which the run is given up.
    patience: usize,
    bad: usize,
}

impl Observer for Recorder<'_> {
    fn due(&mut self, now: f64, session: usize, turn: usize, prompt_tokens: usize) {
        let prompt_tokens = prompt_tokens as u64;
        let input = &self.sessions[session].turns[turn].input;
        let new_tokens: u64 = input.iter().map(|segment| u64::from(segment.len)).sum();
        let repeated = match prompt_tokens - new_tokens {
            0 => self.seen.add(0, input),
            history => Repeated::History(history),
        };
        self.records.push(Record {
            session,
            turn,
            due: now,
            sent: now,
            prompt_tokens: Some(prompt_tokens),
            reusable_tokens: Some(repeated.reusable_tokens(prompt_tokens)),
            ..Record::default()
        });
    }

    fn tokens(&mut self, now: f64, request: usize, count: usize) {
        if let Some(gap) = self.records[request].chunk(now, count as u64) {
            self.gaps.add(gap);
        }
    }

    fn refused(&mut self, now: f64, request: usize) {
        let record = &mut self.records[request];
        record.end = now;
        record.failure = Some(Failure::new("turned away", "the cluster is full"));
        self.bad += 1;
    }

    fn ended(
        &mut self,
        now: f64,
        request: usize,
        outcome: Result<RequestStats, RequestError>,
    ) -> ControlFlow<()> {
        let record = &mut self.records[request];
        record.end = now;
        match outcome {
            Err(refusal) => record.failure = Some(Failure::new("too long", refusal)),
            Ok(stats) => {
                record.cached_tokens = Some(stats.cached_tokens as u64);
                record.served = Some(Served {
                    accept_length: stats.generated as f64 / stats.steps as f64,
                    draft_time_share: stats.draft_time.as_secs_f64()
                        / (stats.draft_time + stats.target_time).as_secs_f64().max(1e-12),
                    kv_bytes: stats.kv_bytes,
                    transfer_seconds: stats.transfer_time.as_secs_f64(),
                });
            }
        }
        self.bad += usize::from(self.targets.strain(record) > 1.0);
        if self.bad > self.patience { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

impl Trial {
    /// Simulates a load. If it `may_give_up`, it does so once the targets cannot be met.
    pub fn run_with<'a>(
        profiles: impl Into<Profiles<'a>>,
        setup: Setup,
        control: Control,
        load: Load<'_>,
        targets: Targets,
        may_give_up: bool,
    ) -> Option<Self> {
        let profiles = profiles.into();
        let requests = load.sessions.iter().map(|session| session.turns.len()).sum::<usize>();
        let patience = if may_give_up { requests - targets.needed(requests) } else { usize::MAX };
        let mut recorder = Recorder {
            sessions: load.sessions,
            seen: SeenPrompts::default(),
            records: Vec::new(),
            gaps: Times::default(),
            targets,
            patience,
            bad: 0,
        };
        let usage = simulate_with(profiles, setup, control, load, &mut recorder);
        let Recorder { mut records, gaps, bad, .. } = recorder;
        if bad > patience {
            return None;
        }
        let unsent = |record: &Record| record.unsent(load.sessions[record.session].turns.len());
        records.extend(Vec::from_iter(records.iter().flat_map(unsent)));
        let mut strains = Vec::from_iter(records.iter().map(|record| targets.strain(record)));
        let last_needed = targets.needed(strains.len()).max(1) - 1;
        let strain = *strains.select_nth_unstable_by(last_needed, f64::total_cmp).1;
        let figures = Figures::of(&records, &gaps, &targets);
        let Profiles { prefill, decode } = profiles;
        let tensor_parallel = Widths { prefill: prefill.ranks.count, decode: decode.ranks.count };
        let gpus = tensor_parallel.gpus(&setup);
        let answered = records.iter().filter(|record| record.failure.is_none());
        let prompt_tokens: u64 = answered.filter_map(|record| record.prompt_tokens).sum();
        let trial = Self {
            setup,
            tensor_parallel,
            gpus,
            gap_target: control.policy.targets.gap,
            output_tokens_per_gpu_second: figures.output_tokens_per_second / gpus as f64,
            prompt_tokens_per_second: prompt_tokens as f64 / figures.seconds.max(1e-9),
            strain,
            usage,
            figures,
            records,
        };
        Some(trial).filter(|trial| !may_give_up || trial.strain <= 1.0)
    }

    /// Each request.
    pub fn records(&self) -> &[Record] {
        &self.records
    }

    /// How many times as long its load would have to last for queues to show.
    pub(super) fn too_short_by(&self) -> f64 {
        self.figures.too_short_by(&self.records)
    }

    /// Prefill and decode nodes together.
    pub fn nodes(&self) -> usize {
        self.setup.prefill_nodes + self.setup.decode_nodes
    }

    /// The GPUs of its prefill nodes.
    pub fn prefill_gpus(&self) -> usize {
        self.setup.prefill_nodes * self.tensor_parallel.prefill
    }

    /// The GPUs of its decode nodes.
    pub fn decode_gpus(&self) -> usize {
        self.gpus - self.prefill_gpus()
    }
}
