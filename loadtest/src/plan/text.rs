//! A plan for people.

use std::fmt;

use bytesize::ByteSize;

use super::tiers::uses_tiers;
use super::trial::{Trial, nodes_in_words};
use super::{Plan, TierTrial, Widths};
use crate::report::grid;
use crate::units::{number, percent, time};

const HEADING: [&str; 9] = [
    "Simulated",
    "GPUs",
    "tokens/s a GPU",
    "drafted",
    "step",
    "draft share",
    "prefill busy",
    "link busy",
    "good",
];

fn row(trial: &Trial) -> Vec<String> {
    let Trial { setup, usage, figures, .. } = trial;
    let step = trial.gap_target.map_or(setup.max_step_tokens.to_string(), |_| "fitted".into());
    let mut row = vec![
        nodes_in_words(trial),
        trial.gpus.to_string(),
        number(trial.output_tokens_per_gpu_second),
        setup.draft_tokens.to_string(),
        step,
    ];
    let shares = [usage.draft_share, usage.prefill_busy, usage.link_busy, figures.attainment];
    row.extend(shares.map(percent));
    row
}

const TIER_HEADING: [&str; 7] = [
    "Host tier a node",
    "disk",
    "reusable tokens cached",
    "prompt tokens computed",
    "first token p90",
    "good",
    "goodput/s",
];

fn tier_row(trial: &TierTrial) -> Vec<String> {
    let size = |bytes| if bytes == 0 { "none".into() } else { ByteSize(bytes).to_string() };
    vec![
        size(trial.host_bytes) + if trial.is_planned { " (planned)" } else { "" },
        size(trial.disk_bytes),
        percent(trial.reusable_cached_share),
        percent(trial.computed_share),
        time(trial.ttft_p90),
        percent(trial.attainment),
        number(trial.goodput),
    ]
}

impl Plan {
    fn write_tier_sizes(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.tier_sizes.is_empty() {
            return Ok(());
        }
        let rows = self.tier_sizes.iter().map(tier_row);
        let rows = Vec::from_iter([TIER_HEADING.map(String::from).into()].into_iter().chain(rows));
        write!(f, "\nThe same cluster with other --kv-host and --kv-disk-size:\n{}", grid(&rows))
    }

    /// The target that the recommended cluster comes closest to.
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

    fn write_verdict(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let trial = &self.recommended;
        let verb = match (self.has_compared, self.meets_targets) {
            (false, _) => "Simulated",
            (true, true) => "Recommended, by simulation",
            (true, false) => "No cluster of this size meets the targets. The best, by simulation",
        };
        writeln!(f, "{verb}: {}.", nodes_in_words(trial))?;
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
                .is_some_and(|other| other.figures.good < trial.figures.good);
        if self.has_compared && is_founded && trial.setup.prefill_nodes == 0 {
            writeln!(
                f,
                "Not disaggregating is better here: the decode nodes compute their own prompts."
            )?;
        }
        if trial.setup.draft_tokens > 0 {
            writeln!(
                f,
                "The draft takes {} of the time, if {} of its tokens are accepted.",
                percent(trial.usage.draft_share),
                percent(trial.setup.acceptance)
            )?;
        }
        if let Some(target) = self.tightest().filter(|_| self.meets_targets) {
            let memory = if trial.usage.preemptions > 0 { ", and KV memory runs out" } else { "" };
            writeln!(f, "The tightest target is the {target}{memory}.")?;
        }
        if self.has_compared && self.meets_targets && self.too_short_by > 1.0 {
            writeln!(f, "The requests are too few to find the highest rate; raise --requests.")?;
        }
        let highest = self.highest_rate.zip(self.highest_output_tokens_per_gpu_second);
        highest.map_or(Ok(()), |(rate, each)| {
            let [rate, each] = [rate, each].map(number);
            writeln!(
                f,
                "The cluster holds up to {rate} requests a second, with {each} output tokens/s a GPU (simulated)."
            )
        })
    }

    fn write_throughput(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let trial = &self.recommended;
        let each = number(trial.output_tokens_per_gpu_second);
        write!(
            f,
            "{}: {}, with {each} output tokens/s for each at this load",
            self.devices, trial.gpus
        )?;
        if trial.setup.prefill_nodes > 0 {
            let output = trial.figures.output_tokens_per_second;
            write!(
                f,
                ". Prefill has {}, at {} prompt tokens/s each; decode has {}, at {} output tokens/s each",
                trial.prefill_gpus(),
                number(trial.prompt_tokens_per_second / trial.prefill_gpus() as f64),
                trial.decode_gpus(),
                number(output / trial.decode_gpus() as f64),
            )?;
        }
        writeln!(f, ".")
    }

    fn write_deployment(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let deployment = &self.deployment;
        writeln!(f, "\nFlags:\n  tandem router {}", deployment.router_flags)?;
        for flags in deployment.prefill_flags.iter().chain([&deployment.decode_flags]) {
            writeln!(f, "  tandem node {flags}")?;
        }
        if self.has_measured_costs {
            writeln!(
                f,
                "Add the flags for threads and precision that the profile was measured with."
            )?;
        }
        let Widths { prefill, decode } = self.recommended.tensor_parallel;
        if prefill.max(decode) > 1 {
            writeln!(
                f,
                "\nFor the pods' memory and startup time, see `nodes` in values-large.yaml."
            )?;
        }
        if uses_tiers(&self.recommended) && self.recommended.usage.host_loaded_tokens > 0 {
            writeln!(f, "\nThe pods' memory has to hold kvHost too.")?;
        }
        write!(f, "\nChart values:{}", deployment.values_yaml().replace('\n', "\n  "))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n", self.report)?;
        if self.has_compared {
            let trials = [&self.recommended].into_iter().chain(&self.alternative);
            let rows = [HEADING.map(String::from).into()].into_iter().chain(trials.map(row));
            writeln!(f, "{}", grid(&Vec::from_iter(rows)))?;
        }
        self.write_verdict(f)?;
        if self.recommended.figures.good == 0 {
            return self.write_tier_sizes(f);
        }
        self.write_throughput(f)?;
        self.write_tier_sizes(f)?;
        self.write_deployment(f)
    }
}
