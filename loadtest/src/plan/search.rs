//! Looks for the best setup with prefill nodes, and for the best without.

use tandem_sim::{Load, Profile, Setup};

use super::Trial;
use crate::record::Targets;
use crate::sweep::Sweep;

/// Rates that the search for the highest may try.
const RATE_TRIALS: usize = 12;

pub struct Search<'a> {
    pub profile: &'a Profile,
    pub load: Load<'a>,
    pub targets: Targets,
    /// The drafts and step sizes to try, with any numbers of nodes.
    pub variants: Vec<Setup>,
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

/// Fewer nodes are better, then meeting the targets, with more good requests or with more room.
pub fn rank(trial: &Trial) -> (usize, bool, i64) {
    let is_missed = trial.strain > 1.0;
    (
        trial.nodes(),
        is_missed,
        (1e9 * if is_missed { -trial.figures.goodput } else { trial.strain }) as i64,
    )
}

impl Search<'_> {
    fn passing(&self, variant: Setup, prefill_nodes: usize, decode_nodes: usize) -> Option<Trial> {
        Trial::run(
            self.profile,
            Setup { prefill_nodes, decode_nodes, ..variant },
            self.load,
            self.targets,
            true,
        )
    }

    /// The best variant with exactly these nodes, whether or not it meets the targets.
    pub fn with(&self, prefill_nodes: usize, decode_nodes: usize) -> Option<Trial> {
        let trial = |variant: &Setup| {
            Trial::run(
                self.profile,
                Setup { prefill_nodes, decode_nodes, ..*variant },
                self.load,
                self.targets,
                false,
            )
        };
        self.variants.iter().filter_map(trial).min_by_key(rank)
    }

    /// The best way to make some of `nodes` prefill nodes. A coarse look is refined around its best.
    pub fn split(&self, nodes: usize) -> Option<Trial> {
        let mut stride = nodes.div_ceil(6);
        let coarse = (stride..nodes)
            .step_by(stride)
            .filter_map(|prefill| self.with(prefill, nodes - prefill));
        let mut best = coarse.min_by_key(rank)?;
        while stride > 1 {
            stride = stride.div_ceil(2);
            let around = [
                best.setup.prefill_nodes.saturating_sub(stride),
                best.setup.prefill_nodes + stride,
            ];
            let around = around.into_iter().filter(|prefill| (1..nodes).contains(prefill));
            best = around
                .filter_map(|prefill| self.with(prefill, nodes - prefill))
                .chain([best])
                .min_by_key(rank)?;
        }
        Some(best)
    }

    /// The fewest decode nodes that meet the targets alone.
    pub fn fewest_together(&self, most: usize) -> Option<Trial> {
        self.variants.iter().fold(None, |best: Option<Trial>, variant| {
            // A variant is of interest only if it does as well as the best so far.
            let (guess, most) =
                best.as_ref().map_or((1, most), |best| (best.nodes(), best.nodes()));
            let found = least(guess, most, |nodes| self.passing(*variant, 0, nodes));
            best.into_iter().chain(found.map(|(_, trial)| trial)).min_by_key(rank)
        })
    }

    /// The fewest nodes of both roles that do. Each role is sized beside plenty of the other, and
    /// then nodes are added until the two suffice together.
    pub fn fewest_apart(&self, most: usize) -> Option<Trial> {
        self.variants.iter().fold(None, |best: Option<Trial>, variant| {
            let most = best.as_ref().map_or(most, Trial::nodes);
            let guess = best
                .as_ref()
                .map_or((1, 1), |best| (best.setup.prefill_nodes, best.setup.decode_nodes));
            let found = least(guess.0, most - 1, |prefill| self.passing(*variant, prefill, most))
                .and_then(|(prefill, _)| {
                    let (decode, _) = least(guess.1, most - prefill, |decode| {
                        self.passing(*variant, 2 * prefill, decode)
                    })?;
                    let mut growing = (0..=most - prefill - decode).map(|more| {
                        let shares =
                            std::collections::BTreeSet::from([0, more / 2, more]).into_iter();
                        shares
                            .filter_map(|share| {
                                self.passing(*variant, prefill + share, decode + more - share)
                            })
                            .min_by_key(rank)
                    });
                    growing.find_map(|trial| trial).map(|trial| self.trim(trial))
                });
            best.into_iter().chain(found).min_by_key(rank)
        })
    }

    /// Takes nodes away for as long as the targets are met. Plenty of one role can hurt the other,
    /// as by spreading a shared prefix over more caches.
    fn trim(&self, trial: Trial) -> Trial {
        let Setup { prefill_nodes: prefill, decode_nodes: decode, .. } = trial.setup;
        let mut fewer =
            [(prefill - 1, decode), (prefill, decode - 1)].into_iter().filter(|(p, d)| p * d > 0);
        fewer
            .find_map(|(p, d)| self.passing(trial.setup, p, d))
            .map_or(trial, |fewer| self.trim(fewer))
    }

    /// Brackets how many times the load a setup holds.
    pub fn headroom(&self, trial: &Trial) -> Sweep {
        let mut sweep = Sweep::default();
        let mut next = sweep.after(1.0, trial.strain <= 1.0);
        for _ in 0..RATE_TRIALS {
            let Some(speed) = next else { break };
            let passes = Trial::run(
                self.profile,
                trial.setup,
                Load { speed, ..self.load },
                self.targets,
                true,
            );
            next = sweep.after(speed, passes.is_some());
        }
        sweep
    }
}
