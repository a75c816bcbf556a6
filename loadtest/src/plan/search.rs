//! Looks for the best cluster with prefill nodes, and for the best without.

use std::collections::BTreeSet;

use tandem_domain::DEFAULT_MAX_QUEUE;
use tandem_sim::{Control, Load, Profiles, Setup, Tiers};

use super::widths::holds;
use super::{NodeChoices, Trial, Widths};
use crate::record::Targets;
use crate::sweep::Sweep;

/// Rates that the search for the highest may try.
const RATE_TRIALS: usize = 12;

/// A cluster to try.
#[derive(Clone, Copy)]
pub struct Candidate {
    pub setup: Setup,
    pub widths: Widths,
    /// If the router has one, nodes fit their prefill chunks to it.
    pub gap_target: Option<f64>,
}

impl Candidate {
    fn of(trial: &Trial) -> Self {
        Self { setup: trial.setup, widths: trial.tensor_parallel, gap_target: trial.gap_target }
    }

    fn with_widths(self, widths: Widths) -> Self {
        Self { widths, ..self }
    }

    fn with_nodes(self, prefill_nodes: usize, decode_nodes: usize) -> Self {
        Self { setup: Setup { prefill_nodes, decode_nodes, ..self.setup }, ..self }
    }

    fn nodes(self) -> usize {
        self.setup.prefill_nodes + self.setup.decode_nodes
    }

    fn gpus(self) -> usize {
        self.widths.gpus(&self.setup)
    }
}

pub struct Search<'a> {
    pub choices: &'a NodeChoices,
    pub load: Load<'a>,
    pub targets: Targets,
    /// The drafts and step sizes to try, with any numbers and widths of nodes.
    pub variants: Vec<Candidate>,
    pub most_nodes: usize,
    /// A cluster counts only if its KV pools hold a request of so many tokens.
    pub request_tokens: usize,
}

/// The least count up to `most` that passes, if more never do worse. It starts from a guess.
fn least(
    guess: usize,
    most: usize,
    mut trial: impl FnMut(usize) -> Option<Trial>,
) -> Option<(usize, Trial)> {
    let mut failed = 0;
    let mut passed = None::<(usize, Trial)>;
    let mut count = guess.clamp(1, most.max(1));
    while count > failed && count <= most {
        match trial(count) {
            Some(trial) => passed = Some((count, trial)),
            None => failed = count,
        }
        count = passed.as_ref().map_or((2 * failed).min(most), |(passed, _)| (failed + passed) / 2);
    }
    passed
}

/// Meeting the targets is best, with fewer GPUs and then with more room. Otherwise more good requests are.
pub fn rank(trial: &Trial) -> (bool, i64, i64) {
    let gpus = trial.gpus as i64;
    if trial.strain > 1.0 {
        (true, (-1e9 * trial.figures.goodput) as i64, gpus)
    } else {
        (false, gpus, (1e9 * trial.strain) as i64)
    }
}

fn better(best: Option<Trial>, other: Option<Trial>) -> Option<Trial> {
    best.into_iter().chain(other).min_by_key(rank)
}

/// A cluster with more GPUs than this is of no interest.
fn most_gpus(best: Option<&Trial>) -> usize {
    best.filter(|best| best.strain <= 1.0).map_or(usize::MAX, |best| best.gpus)
}

impl Search<'_> {
    fn run(&self, candidate: Candidate, load: Load<'_>, may_give_up: bool) -> Option<Trial> {
        let mut control = Control { max_queue: Some(DEFAULT_MAX_QUEUE), ..Control::default() };
        control.policy.targets.gap = candidate.gap_target;
        let profiles @ Profiles { prefill, decode } = self.choices.profiles(candidate.widths);
        let has_room = |profile| holds(profile, self.request_tokens, &candidate.setup);
        if !has_room(decode) || (candidate.setup.prefill_nodes > 0 && !has_room(prefill)) {
            return None;
        }
        Trial::run_with(profiles, candidate.setup, control, load, self.targets, may_give_up)
    }

    fn passing(&self, candidate: Candidate) -> Option<Trial> {
        self.run(candidate, self.load, true)
    }

    /// The pairs in which only the decode nodes' width differs.
    fn decode_widths(&self, prefill: usize) -> impl Iterator<Item = Widths> {
        self.choices.pairs().filter(move |widths| widths.prefill == prefill)
    }

    /// The best variant with exactly these nodes, whether or not it meets the targets.
    pub fn with(&self, widths: Widths, prefill_nodes: usize, decode_nodes: usize) -> Option<Trial> {
        let trial = |variant: &Candidate| {
            let candidate = variant.with_widths(widths).with_nodes(prefill_nodes, decode_nodes);
            self.run(candidate, self.load, false)
        };
        self.variants.iter().filter_map(trial).min_by_key(rank)
    }

    /// The best width for exactly the most nodes, all of which decode.
    pub fn all_together(&self) -> Option<Trial> {
        self.decode_widths(self.choices.fastest().prefill).fold(None, |best, widths| {
            if self.most_nodes * widths.decode > most_gpus(best.as_ref()) {
                return best;
            }
            better(best, self.with(widths, 0, self.most_nodes))
        })
    }

    /// The best widths and roles for exactly the most nodes. If the fastest miss the targets, no others are tried.
    pub fn all_apart(&self) -> Option<Trial> {
        let mut best = self.split(self.choices.fastest());
        if best.as_ref()?.strain > 1.0 || self.choices.pairs().count() == 1 {
            return best;
        }
        for variant in &self.variants {
            for start in self.lower_bounds(*variant, best.as_ref()) {
                let more = self.most_nodes.checked_sub(start.nodes());
                let found =
                    more.and_then(|more| self.with_more(start, more, most_gpus(best.as_ref())));
                best = better(best, found);
            }
        }
        best
    }

    /// The best way to make some of the most nodes prefill nodes. A coarse look is refined around its best.
    pub fn split(&self, widths: Widths) -> Option<Trial> {
        let nodes = self.most_nodes;
        let with_prefill = |prefill| self.with(widths, prefill, nodes - prefill);
        let mut stride = nodes.div_ceil(6);
        let mut best = (stride..nodes).step_by(stride).filter_map(with_prefill).min_by_key(rank)?;
        while stride > 1 {
            stride = stride.div_ceil(2);
            let around = [
                best.setup.prefill_nodes.saturating_sub(stride),
                best.setup.prefill_nodes + stride,
            ];
            let around = around.into_iter().filter(|prefill| (1..nodes).contains(prefill));
            best = around.filter_map(with_prefill).chain([best]).min_by_key(rank)?;
        }
        Some(best)
    }

    /// The fewest GPUs in decode nodes that meet the targets alone.
    pub fn fewest_together(&self) -> Option<Trial> {
        let mut best = None::<Trial>;
        for variant in &self.variants {
            for widths in self.decode_widths(self.choices.fastest().prefill) {
                // A variant is of interest only if it does as well as the best so far.
                let most = self.most_nodes.min(most_gpus(best.as_ref()) / widths.decode);
                let guess = if best.is_some() { most } else { 1 };
                let candidate = variant.with_widths(widths);
                let found =
                    least(guess, most, |nodes| self.passing(candidate.with_nodes(0, nodes)));
                best = better(best, found.map(|(_, trial)| trial));
            }
        }
        best
    }

    /// The fewest GPUs in nodes of both roles that meet the targets.
    pub fn fewest_apart(&self) -> Option<Trial> {
        let mut best = None::<Trial>;
        for variant in &self.variants {
            for candidate in self.lower_bounds(*variant, best.as_ref()) {
                let found = self.grow(candidate, most_gpus(best.as_ref()));
                best = better(best, found.map(|trial| self.trim(trial)));
            }
        }
        best
    }

    /// Sizes each role at each width beside plenty of the other role. Returns the pairs, with the fewest GPUs first.
    fn lower_bounds(&self, variant: Candidate, best: Option<&Trial>) -> Vec<Candidate> {
        let fastest = self.choices.fastest();
        let most_gpus = most_gpus(best);
        let plenty = self.most_nodes.min(most_gpus);
        let mut prefill_sizes = Vec::new();
        for widths in self.choices.pairs().filter(|widths| widths.decode == fastest.decode) {
            let guess = best.map_or(1, |best| best.prefill_gpus() / widths.prefill);
            let most = (self.most_nodes - 1).min((most_gpus - 1) / widths.prefill);
            let candidate = variant.with_widths(widths);
            let found =
                least(guess, most, |nodes| self.passing(candidate.with_nodes(nodes, plenty)));
            prefill_sizes.extend(found.map(|(nodes, _)| candidate.with_nodes(nodes, 0)));
        }
        let Some(widest) = prefill_sizes.last() else { return Vec::new() };
        let least_gpus = prefill_sizes.iter().map(|size| size.gpus()).fold(usize::MAX, usize::min);
        let plenty = 2 * widest.setup.prefill_nodes;
        let mut pairs = Vec::new();
        for widths in self.decode_widths(widest.widths.prefill) {
            let guess = best.map_or(1, |best| best.decode_gpus() / widths.decode);
            let most = (self.most_nodes - 1).min((most_gpus - least_gpus) / widths.decode);
            let candidate = variant.with_widths(widths);
            let found =
                least(guess, most, |nodes| self.passing(candidate.with_nodes(plenty, nodes)));
            let Some((decode_nodes, _)) = found else { continue };
            pairs.extend(prefill_sizes.iter().map(|size| {
                size.with_widths(Widths { decode: widths.decode, ..size.widths })
                    .with_nodes(size.setup.prefill_nodes, decode_nodes)
            }));
        }
        pairs.sort_by_key(|pair| pair.gpus());
        pairs
    }

    /// Gives so many `more` nodes to one role, or half to each.
    fn with_more(&self, start: Candidate, more: usize, most_gpus: usize) -> Option<Trial> {
        let Setup { prefill_nodes, decode_nodes, .. } = start.setup;
        BTreeSet::from([0, more / 2, more])
            .into_iter()
            .map(|share| start.with_nodes(prefill_nodes + share, decode_nodes + more - share))
            .filter(|candidate| candidate.gpus() <= most_gpus)
            .filter_map(|candidate| self.passing(candidate))
            .min_by_key(rank)
    }

    /// Adds nodes until both roles suffice together.
    fn grow(&self, start: Candidate, most_gpus: usize) -> Option<Trial> {
        let mut additions = 0..=self.most_nodes.checked_sub(start.nodes())?;
        additions.find_map(|more| self.with_more(start, more, most_gpus))
    }

    /// Takes nodes away for as long as the targets are met. Plenty of one role can hurt the other,
    /// as by spreading a shared prefix over more caches.
    fn trim(&self, trial: Trial) -> Trial {
        let Setup { prefill_nodes: prefill, decode_nodes: decode, .. } = trial.setup;
        let mut fewer =
            [(prefill - 1, decode), (prefill, decode - 1)].into_iter().filter(|(p, d)| p * d > 0);
        fewer
            .find_map(|(p, d)| self.passing(Candidate::of(&trial).with_nodes(p, d)))
            .map_or(trial, |fewer| self.trim(fewer))
    }

    /// A trial's cluster with other `tiers`.
    pub fn with_tiers(&self, trial: &Trial, tiers: Tiers) -> Option<Trial> {
        let setup = Setup { tiers, ..trial.setup };
        self.run(Candidate { setup, ..Candidate::of(trial) }, self.load, false)
    }

    /// How many times the load a cluster holds, and how it does then.
    pub fn headroom(&self, trial: &Trial) -> Option<(f64, Trial)> {
        let mut sweep = Sweep::default();
        let mut next = sweep.after(1.0, trial.strain <= 1.0);
        let mut highest = sweep.passed.map(|speed| (speed, trial.clone()));
        for _ in 0..RATE_TRIALS {
            let Some(speed) = next else { break };
            let passed = self.run(Candidate::of(trial), Load { speed, ..self.load }, true);
            next = sweep.after(speed, passed.is_some());
            highest = passed.map(|trial| (speed, trial)).or(highest);
        }
        sweep.failed.and(highest)
    }
}
