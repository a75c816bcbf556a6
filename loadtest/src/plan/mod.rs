//! Recommends a cluster for a workload, by simulating many.

mod collectives;
mod deployment;
mod model;
mod options;
mod search;
mod size;
mod text;
mod tiers;
mod trial;
mod widths;

use serde::Serialize;
use tandem_sim::Load;

pub use self::collectives::Combining;
pub use self::deployment::{Deployment, ModelFlags};
pub use self::model::{Model, Storage, recurrent};
pub use self::options::Options;
use self::search::{Candidate, Search, rank};
pub use self::size::ModelSize;
pub use self::tiers::{TierOptions, TierTrial};
pub use self::trial::Trial;
use self::trial::nodes_in_words;
pub use self::widths::{FixedWidths, NodeChoices, Stated, Widths};
use crate::record::Targets;
use crate::report::Report;
use crate::run::Run;
use crate::workload::{Description, Workload};
use crate::{Error, Result};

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
    /// The highest rate at which `recommended` meets the targets, to within a tenth. Unknown if the
    /// requests are too few to show it.
    pub highest_rate: Option<f64>,
    /// Its output tokens a second for each GPU at that rate.
    pub highest_output_tokens_per_gpu_second: Option<f64>,
    /// `recommended` with tiers of several sizes, if that makes a difference.
    pub tier_sizes: Vec<TierTrial>,
    /// How to start `recommended`.
    pub deployment: Deployment,
    /// The recommendation as a test's result.
    #[serde(skip)]
    pub report: Report,
    /// How many times as many requests it would take to be sure of `recommended` and its highest rate.
    #[serde(skip)]
    pub too_short_by: f64,
    #[serde(skip)]
    has_compared: bool,
    /// What the output calls the devices.
    #[serde(skip)]
    devices: &'static str,
}

/// The workload as the simulator takes it. Answers are as long as their limits.
pub fn sessions(workload: &Workload) -> Result<Vec<tandem_sim::Session>> {
    if workload.is_endless() {
        return Err(Error(
            "a plan needs a known number of requests; give --rate, --requests or --chats".into(),
        ));
    }
    let turn = |turn: &crate::workload::Turn| tandem_sim::Turn {
        input: turn.input.segments(),
        output: turn.output,
        pause: turn.pause,
        drops_history: turn.drops_history,
    };
    let session = |s: crate::workload::Session| tandem_sim::Session {
        at: s.at.unwrap_or(0.0),
        turns: s.turns.iter().map(turn).collect(),
    };
    workload.sessions(workload.rate(), 0).map(|one| one.map(session)).collect()
}

/// The nodes that hold the `longest` request with one of the `variants`, or else those that hold any.
/// Returns them with the tokens that they hold.
fn with_room(
    choices: &NodeChoices,
    variants: &[Candidate],
    longest: Option<usize>,
) -> Result<(NodeChoices, usize)> {
    let setups = variants.iter().map(|variant| &variant.setup);
    let leanest = setups.min_by_key(|setup| (setup.draft_tokens, setup.max_step_tokens));
    let leanest = leanest.expect("there is a variant");
    let mut sizes = longest.into_iter().chain([1]);
    sizes.find_map(|tokens| Some((choices.holding(tokens, leanest)?, tokens))).ok_or_else(|| {
        Error(
            "the draft and the buffers of steps leave no room for KV; raise --tensor-parallel, lower --max-step-tokens, or give --draft-tokens 0".into(),
        )
    })
}

impl Plan {
    /// Searches the clusters that `options` allow.
    pub fn make(
        options: &Options,
        choices: &NodeChoices,
        models: &ModelFlags,
        workload: &Workload,
        targets: Targets,
    ) -> Result<Self> {
        if targets.each().next().is_none() && options.decode.is_none() {
            return Err(Error(
                "a plan needs a target to meet; give --ttft-target, --tpot-target or --gap-target"
                    .into(),
            ));
        }
        let variants = options::variants(options, choices, targets)?;
        let sessions = sessions(workload)?;
        let description = workload.describe()?;
        // Only a cluster that the user has chosen, or the best that there is, may turn a request away for its size.
        let longest = options.decode.is_none().then_some(description.longest_request as usize);
        let (choices, request_tokens) = &with_room(choices, &variants, longest)?;
        let load = Load {
            sessions: &sessions,
            speed: 1.0,
            concurrency: workload.concurrency(),
            think: 0.0,
        };
        let most_nodes = options.nodes.unwrap_or(options.max_nodes).into();
        let search = Search {
            choices,
            load,
            targets,
            variants,
            most_nodes,
            request_tokens: *request_tokens,
        };
        let found = match (options.decode, options.nodes) {
            (Some(decode), _) => {
                let prefill = options.prefill.unwrap_or(0);
                [search.with(choices.narrowest_for_context(), prefill.into(), decode.into()), None]
            }
            (None, Some(_)) => [search.all_together(), search.all_apart()],
            (None, None) => match [search.fewest_together(), search.fewest_apart()] {
                [None, None] => {
                    let widths = choices.fastest();
                    [search.with(widths, 0, most_nodes), search.split(widths)]
                }
                found => found,
            },
        };
        let mut found = Vec::from_iter(found.into_iter().flatten());
        found.sort_by_key(rank);
        let mut recommended = found.remove(0);
        let alternative = found.pop();
        let seeks_rate = options.decode.is_none() && load.concurrency.is_none();
        let highest = workload.rate().filter(|_| seeks_rate).and_then(|rate| {
            search.headroom(&recommended).map(|(speed, trial)| (rate * speed, trial))
        });
        // A fixed number of clients makes no queue grow.
        let trials = highest.iter().map(|(_, trial)| trial).chain([&recommended]);
        let trials = trials.filter(|_| load.concurrency.is_none());
        let too_short_by = trials.map(Trial::too_short_by).fold(0.0, f64::max);
        let highest = highest.filter(|(_, trial)| trial.too_short_by() <= 1.0);

        let profiles = choices.profiles(recommended.tensor_parallel);
        let profile = profiles.decode;
        let with_tiers = |tiers| search.with_tiers(&recommended, tiers);
        let tier_sizes = tiers::compare_sizes(&recommended, profile, with_tiers);
        let source = if profile.is_measured {
            "measured costs"
        } else {
            "unmeasured costs from stated figures"
        };
        let requests = std::mem::take(&mut recommended.records);
        let run = Run {
            rate: workload.rate(),
            was_interrupted: false,
            client_behind: 0.0,
            figures: recommended.figures.clone(),
            requests,
        };
        let report = Report {
            label: nodes_in_words(&recommended),
            is_simulated: true,
            created: crate::report::now(),
            server: format!(
                "{} on {}, with {source}",
                nodes_in_words(&recommended),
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
            deployment: Deployment::new(&recommended, profiles, models),
            tier_sizes,
            devices: if profile.is_cpu() { "CPU devices" } else { "GPUs" },
            recommended,
            alternative,
            highest_rate: highest.as_ref().map(|(rate, _)| *rate),
            highest_output_tokens_per_gpu_second: highest
                .map(|(_, trial)| trial.output_tokens_per_gpu_second),
            too_short_by,
            report,
            has_compared: options.decode.is_none(),
        })
    }
}
