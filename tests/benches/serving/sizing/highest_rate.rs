//! Finds the setting that serves the highest rate within the targets.

use std::fmt;

use tandem_domain::DEFAULT_MAX_QUEUE;
use tandem_loadtest::plan::{NodeChoices, Trial, Widths};
use tandem_loadtest::record::Targets;
use tandem_sim::{Control, Disaggregate, RoutingPolicy};

use crate::cluster::traffic::{Traffic, setup};

/// Rates are found to within this factor.
const RESOLUTION: f64 = 1.02;
/// Requests a second below which a setting counts as serving none.
const LEAST_RATE: f64 = 0.05;
/// A short trace at a higher rate is one burst.
const MOST_RATE: f64 = 2000.0;
const LINK_GBITS: f64 = 400.0;

/// A cluster and its flags.
#[derive(Clone, Copy, PartialEq)]
pub struct Setting {
    /// Prefill and decode nodes.
    pub nodes: [usize; 2],
    pub widths: Widths,
    pub mode: Disaggregate,
    pub step_tokens: usize,
    /// Whether the router has `--gap-target`, to which nodes fit their chunks.
    pub has_gap_target: bool,
    /// Whether it has `--ttft-target`, for which nodes turn requests away.
    pub has_ttft_target: bool,
    /// Whether all nodes have `--role auto`, so that `nodes` says only how they start.
    pub has_auto_roles: bool,
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [prefill, decode] = self.nodes;
        if prefill > 0 {
            write!(f, "{prefill} prefill × {} + ", self.widths.prefill)?;
        }
        write!(f, "{decode} decode × {}, steps of {}", self.widths.decode, self.step_tokens)?;
        let gap = if self.has_gap_target { ", --gap-target" } else { "" };
        write!(f, "{gap}{}", if self.has_ttft_target { ", --ttft-target" } else { "" })
    }
}

/// A setting, and the requests a second that it serves.
#[derive(Clone, Copy)]
pub struct Best {
    pub setting: Setting,
    pub rate: f64,
}

/// One model and one trace at one pair of targets.
pub struct Point<'a> {
    pub choices: &'a NodeChoices,
    pub traffic: &'a Traffic,
    pub targets: Targets,
}

/// A search's steps grow until they double the rate.
fn next_factor(factor: f64) -> f64 {
    (factor * factor).min(2.0)
}

impl Point<'_> {
    fn meets(&self, setting: Setting, rate: f64) -> bool {
        let targets = tandem_domain::Targets {
            ttft: self.targets.ttft.filter(|_| setting.has_ttft_target),
            gap: self.targets.gap.filter(|_| setting.has_gap_target),
        };
        let policy = RoutingPolicy { targets, ..setting.mode.into() };
        let control = Control {
            policy,
            max_queue: Some(DEFAULT_MAX_QUEUE),
            has_auto_roles: setting.has_auto_roles,
            ..Control::default()
        };
        let mut setup = setup(setting.nodes, setting.step_tokens);
        setup.link_bytes_per_second = LINK_GBITS * 1e9 / 8.0;
        let load = self.traffic.at(rate / self.traffic.rate());
        let profiles = self.choices.profiles(setting.widths);
        Trial::run_with(profiles, setup, control, load, self.targets, true).is_some()
    }

    /// Narrows down between a rate that meets the targets and one that does not.
    fn bisect(&self, setting: Setting, mut low: f64, mut high: f64) -> f64 {
        while high / low > RESOLUTION {
            let rate = (low * high).sqrt();
            if self.meets(setting, rate) { low = rate } else { high = rate }
        }
        low
    }

    /// The highest rate, in growing steps from one that meets the targets.
    fn climb(&self, setting: Setting, mut low: f64) -> f64 {
        let mut factor = RESOLUTION.powi(2);
        while low < MOST_RATE && self.meets(setting, low * factor) {
            low *= factor;
            factor = next_factor(factor);
        }
        if low < MOST_RATE { self.bisect(setting, low, low * factor) } else { MOST_RATE }
    }

    /// A setting's highest rate, which is looked for around a `guess`.
    pub fn rate(&self, setting: Setting, guess: f64) -> f64 {
        let mut rate = guess.max(LEAST_RATE);
        if self.meets(setting, rate) {
            return self.climb(setting, rate);
        }
        let mut factor = RESOLUTION.powi(2);
        while rate > LEAST_RATE {
            let low = (rate / factor).max(LEAST_RATE);
            if self.meets(setting, low) {
                return self.bisect(setting, low, rate);
            }
            rate = low;
            factor = next_factor(factor);
        }
        0.0
    }

    /// The best of `best` and the `others`. A setting that fails just above the best rate costs one run.
    pub fn improve(&self, mut best: Best, others: impl IntoIterator<Item = Setting>) -> Best {
        let first = best.setting;
        for setting in others.into_iter().filter(|setting| *setting != first) {
            let rate = (RESOLUTION * best.rate).max(LEAST_RATE);
            if self.meets(setting, rate) {
                best = Best { setting, rate: self.climb(setting, rate) };
            }
        }
        best
    }

    /// The best of the `settings`. The best of a similar point is tried first, so that most others fail early.
    pub fn best(&self, settings: &[Setting], similar: Best) -> Best {
        let first = Best { rate: self.rate(similar.setting, similar.rate), ..similar };
        self.improve(first, settings.iter().copied())
    }
}
