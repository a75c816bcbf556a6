//! Recommends a cluster for a workload, by simulating many.

mod search;
mod trial;

use std::fmt;

use clap::{Args, value_parser};
use serde::Serialize;
use tandem_domain::DEFAULT_DRAFT_SHARE;
use tandem_sim::{Load, Profile, Setup};

use self::search::{Search, rank};
pub use self::trial::Trial;
use crate::record::Targets;
use crate::report::{Report, grid};
use crate::run::Run;
use crate::units::{number, percent, positive};
use crate::workload::{Description, Workload};
use crate::{Error, Result};

const DRAFTS: [usize; 4] = [0, 1, 3, 5];
/// The first is the default of a node.
const STEP_SIZES: [usize; 3] = [512, 128, 2048];
/// What `--accept-length` is measured with, which is the default of a node.
const USUAL_DRAFT: i32 = 5;

/// The clusters to consider, as flags.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Cluster")]
#[group(id = "cluster")]
pub struct Options {
    /// Split exactly this many nodes [default: the fewest that meet the targets]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024), conflicts_with_all = ["prefill", "decode"])]
    pub nodes: Option<u16>,
    /// The most nodes to consider
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = value_parser!(u16).range(1..=1024))]
    pub max_nodes: u16,
    /// With --decode, predict this one cluster
    #[arg(long, value_name = "N", requires = "decode", value_parser = value_parser!(u16).range(..=1024))]
    pub prefill: Option<u16>,
    /// See --prefill
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    pub decode: Option<u16>,
    /// Tokens to draft in a step; 0 for no draft [default: the best of 0, 1, 3 and 5; 5 with --decode]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(..=64))]
    pub draft_tokens: Option<u16>,
    /// The most tokens in a step [default: the best of 128, 512 and 2048; 512 with --decode]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=65_536))]
    pub max_step_tokens: Option<u32>,
    /// The accept length on this traffic with --draft-tokens 5, as `tandem loadtest` reports it
    #[arg(long, value_name = "F", default_value_t = 3.0, value_parser = positive)]
    pub accept_length: f64,
    /// What a prefill node can send, in Gbit/s
    #[arg(long, value_name = "F", default_value_t = 100.0, value_parser = positive)]
    pub link_gbits: f64,
}

/// What the planner found. Every figure in it is simulated.
#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    /// Always true.
    pub is_simulated: bool,
    /// Whether the costs of steps were timed on the device, and not estimated from its data sheet.
    pub has_measured_costs: bool,
    /// The device and the model, and where their costs came from.
    pub profile: String,
    /// What was asked of them.
    pub workload: Description,
    /// What they had to meet.
    pub targets: Targets,
    /// Whether `recommended` does.
    pub meets_targets: bool,
    /// The best cluster.
    pub recommended: Trial,
    /// The best of the other kind, with prefill nodes or without, if one was found.
    pub alternative: Option<Trial>,
    /// The highest rate at which `recommended` meets the targets, to within a tenth.
    pub highest_rate: Option<f64>,
    /// The recommendation as a test's result.
    #[serde(skip)]
    pub report: Report,
    #[serde(skip)]
    has_compared: bool,
}

/// The chance for each drafted token that gives this accept length.
fn acceptance(accept_length: f64) -> f64 {
    let length = |chance: f64| (0..=USUAL_DRAFT).map(|drafted| chance.powi(drafted)).sum::<f64>();
    (0..=1000)
        .map(|step| f64::from(step) / 1000.0)
        .find(|chance| length(*chance) >= accept_length)
        .unwrap_or(1.0)
}

fn variants(options: &Options, profile: &Profile) -> Result<Vec<Setup>> {
    let drafts = match (options.draft_tokens, &profile.draft) {
        (Some(1..), None) => {
            return Err(Error(
                "the profile has no draft model; give it one, or remove --draft-tokens".into(),
            ));
        }
        (Some(tokens), _) => vec![tokens.into()],
        (None, None) => vec![0],
        (None, Some(_)) if options.decode.is_some() => vec![USUAL_DRAFT as usize],
        (None, Some(_)) => DRAFTS.into(),
    };
    if !(1.0..=f64::from(USUAL_DRAFT + 1)).contains(&options.accept_length) {
        return Err(Error(
            "--accept-length has to be from 1 to 6, as it is with five drafted tokens".into(),
        ));
    }
    let usual = if options.decode.is_some() { &STEP_SIZES[..1] } else { &STEP_SIZES };
    let steps = options.max_step_tokens.map_or(usual.into(), |tokens| vec![tokens as usize]);
    let acceptance = acceptance(options.accept_length);
    let link_bytes_per_second = options.link_gbits * 1e9 / 8.0;
    let variant = |draft_tokens, max_step_tokens| Setup {
        prefill_nodes: 0,
        decode_nodes: 1,
        draft_tokens,
        is_adaptive: false,
        draft_time_share: DEFAULT_DRAFT_SHARE,
        max_step_tokens,
        acceptance,
        link_bytes_per_second,
    };
    Ok(steps.iter().flat_map(|step| drafts.iter().map(|draft| variant(*draft, *step))).collect())
}

/// The workload as the simulator takes it. Answers are as long as their limits.
pub fn sessions(workload: &Workload) -> Result<Vec<tandem_sim::Session>> {
    if workload.is_endless() {
        return Err(Error(
            "a plan needs a known number of requests; give --rate or --requests".into(),
        ));
    }
    let turn = |turn: &crate::workload::Turn| tandem_sim::Turn {
        input: turn.input.segments(),
        output: turn.output,
    };
    let session = |s: crate::workload::Session| tandem_sim::Session {
        at: s.at.unwrap_or(0.0),
        turns: s.turns.iter().map(turn).collect(),
    };
    workload.sessions(workload.rate(), 0).map(|one| one.map(session)).collect()
}

impl Plan {
    /// Searches the clusters that `options` allow.
    pub fn make(
        options: &Options,
        profile: &Profile,
        workload: &Workload,
        targets: Targets,
    ) -> Result<Self> {
        if targets.each().next().is_none() && options.decode.is_none() {
            return Err(Error(
                "a plan needs a target to meet; give --ttft-target, --tpot-target or --gap-target"
                    .into(),
            ));
        }
        let variants = variants(options, profile)?;
        let sessions = sessions(workload)?;
        let load = Load {
            sessions: &sessions,
            speed: 1.0,
            concurrency: workload.concurrency(),
            think: workload.options.think_time,
        };
        let search = Search { profile, load, targets, variants };
        let most = options.max_nodes.into();
        let splitting = |nodes| [search.with(0, nodes), search.split(nodes)];
        let found = match (options.decode, options.nodes) {
            (Some(decode), _) => {
                [search.with(options.prefill.unwrap_or(0).into(), decode.into()), None]
            }
            (None, Some(nodes)) => splitting(nodes.into()),
            (None, None) => match [search.fewest_together(most), search.fewest_apart(most)] {
                [None, None] => splitting(most),
                found => found,
            },
        };
        let mut found = Vec::from_iter(found.into_iter().flatten());
        found.sort_by_key(rank);
        let mut recommended = found.remove(0);
        let alternative = found.pop();
        let seeks_rate = options.decode.is_none() && load.concurrency.is_none();
        let highest_rate = workload.rate().filter(|_| seeks_rate).and_then(|rate| {
            let sweep = search.headroom(&recommended);
            Some(rate * sweep.failed.and(sweep.passed)?)
        });

        let source = if profile.is_measured {
            "measured costs"
        } else {
            "unmeasured costs from stated figures"
        };
        let description = workload.describe()?;
        let requests = std::mem::take(&mut recommended.records);
        let run = Run {
            rate: workload.rate(),
            was_interrupted: false,
            client_behind: 0.0,
            figures: recommended.figures.clone(),
            requests,
        };
        let report = Report {
            label: nodes_in_words(&recommended.setup),
            is_simulated: true,
            created: crate::report::now(),
            server: format!(
                "{} of {}, with {source}",
                nodes_in_words(&recommended.setup),
                profile.device
            ),
            model: profile.target.model.clone(),
            workload: description.clone(),
            targets,
            is_sweep: false,
            runs: vec![run],
        };
        Ok(Self {
            is_simulated: true,
            has_measured_costs: profile.is_measured,
            profile: format!("{} on {}, with {source}", profile.target.model, profile.device),
            workload: description,
            targets,
            meets_targets: recommended.strain <= 1.0,
            recommended,
            alternative,
            highest_rate,
            report,
            has_compared: options.decode.is_none(),
        })
    }

    /// The target that the recommended cluster comes closest to, or misses most.
    fn tightest(&self) -> Option<&'static str> {
        let records = &self.report.runs[0].requests;
        let strain = |index: usize| {
            let mut all = Vec::from_iter(
                records.iter().filter_map(|record| self.targets.strains(record).nth(index)),
            );
            let last_needed = self.targets.needed(all.len()).max(1) - 1;
            *all.select_nth_unstable_by(last_needed, f64::total_cmp).1
        };
        self.targets
            .each()
            .enumerate()
            .max_by(|a, b| strain(a.0).total_cmp(&strain(b.0)))
            .map(|(_, (name, _))| name)
    }
}

fn nodes_in_words(setup: &Setup) -> String {
    match (setup.prefill_nodes, setup.decode_nodes) {
        (0, 1) => "1 decode node".into(),
        (0, decode) => format!("{decode} decode nodes"),
        (prefill, decode) => format!("{prefill} prefill and {decode} decode nodes"),
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Trial { setup, usage, .. } = &self.recommended;
        writeln!(f, "{}\n", self.report)?;
        if self.has_compared {
            let row = |Trial { setup, usage, figures, .. }: &Trial| {
                let sizes =
                    [setup.draft_tokens, setup.max_step_tokens].map(|tokens| tokens.to_string());
                let shares =
                    [usage.draft_share, usage.prefill_busy, usage.link_busy, figures.attainment]
                        .map(percent);
                [nodes_in_words(setup)].into_iter().chain(sizes).chain(shares).collect()
            };
            let heading = [
                "Simulated",
                "drafted",
                "step",
                "draft share",
                "prefill busy",
                "link busy",
                "good",
            ]
            .map(String::from)
            .into();
            let trials = [&self.recommended].into_iter().chain(&self.alternative);
            writeln!(f, "{}", grid(&Vec::from_iter([heading].into_iter().chain(trials.map(row)))))?;
        }
        let verb = match (self.has_compared, self.meets_targets) {
            (false, _) => "Simulated",
            (true, true) => "Recommended, by simulation",
            (true, false) => "No cluster of this size meets the targets. The best, by simulation",
        };
        writeln!(f, "{verb}: {}.", nodes_in_words(setup))?;
        if !self.has_measured_costs {
            writeln!(
                f,
                "These costs are unmeasured estimates. `tandem doctor --profile` measures a device."
            )?;
        }
        let is_founded = self.meets_targets
            || self
                .alternative
                .as_ref()
                .is_some_and(|other| other.figures.good < self.recommended.figures.good);
        if self.has_compared && is_founded && setup.prefill_nodes == 0 {
            writeln!(
                f,
                "Not disaggregating is better here: the decode nodes compute their own prompts."
            )?;
        }
        let draft = match setup.draft_tokens {
            0 => "--draft none".into(),
            tokens => format!(
                "--draft-tokens {tokens} (a draft share of {}, if {} of drafted tokens stand)",
                percent(usage.draft_share),
                percent(setup.acceptance)
            ),
        };
        write!(f, "Nodes: --max-step-tokens {} {draft}", setup.max_step_tokens)?;
        if let Some(target) = self.tightest().filter(|_| self.recommended.strain.is_finite()) {
            let memory = if usage.preemptions > 0 { ", and KV memory runs out" } else { "" };
            write!(f, "\nThe tightest target is the {target}{memory}.")?;
        }
        self.highest_rate.map_or(Ok(()), |rate| {
            write!(f, " It holds up to {} a second (simulated).", number(rate))
        })
    }
}
