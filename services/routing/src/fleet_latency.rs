//! The costs that the nodes of one revision have in common.
//!
//! Each node knows only the sizes of step that it has run, and knows those with noise. Comparing their
//! own curves would send all work to the one that errs most.

use std::ops::Range;

use tandem_domain::{Forecast, LatencyModel, TERMS};

/// A node within this much of the usual speed counts as having it.
const ALIKE: Range<f64> = 1.0 / 1.5..1.5;

pub struct FleetLatencyModel {
    logarithms: [f64; TERMS],
    curve: LatencyModel,
    /// The reports with costs so far, and their number when it is next made anew.
    reports: usize,
    due: usize,
}

impl Default for FleetLatencyModel {
    fn default() -> Self {
        let curve = LatencyModel::prior(0.01);
        Self { logarithms: curve.0.map(f64::ln), curve, reports: 0, due: 1 }
    }
}

impl FleetLatencyModel {
    /// Counts a report with costs. Returns whether it is time to [`Self::renew`]: often at first, and
    /// then so seldom that it costs little for each report.
    pub fn is_due(&mut self, nodes: usize) -> bool {
        self.reports += 1;
        let is_due = self.reports >= self.due;
        self.due = if is_due { self.reports + self.reports.min(4 * nodes) } else { self.due };
        is_due
    }

    /// Each term becomes the mean of the nodes', as far as each trusts its own.
    pub fn renew<'a>(&mut self, nodes: impl Iterator<Item = &'a Forecast>) {
        let mut sums = [[0.0; 2]; TERMS];
        for (curve, trust) in nodes.filter_map(|node| Some((node.curve.as_ref()?, &node.trust))) {
            for (sum, (term, trust)) in sums.iter_mut().zip(curve.0.iter().zip(trust)) {
                *sum = [sum[0] + trust * term.ln(), sum[1] + trust];
            }
        }
        let means = sums.map(|[sum, trust]| sum / trust);
        if means.iter().all(|mean| mean.is_finite()) {
            self.logarithms = means;
            self.curve = LatencyModel(means.map(f64::exp));
        }
    }

    /// The costs by which to weigh a node: the usual ones, at its own speed if that clearly differs.
    pub fn curve_for(&self, node: &Forecast) -> LatencyModel {
        let Some(own) = &node.curve else { return self.curve.clone() };
        let excess = |term: usize| node.trust[term] * (own.0[term].ln() - self.logarithms[term]);
        let factor = ((0..TERMS).map(excess).sum::<f64>() / node.trust.iter().sum::<f64>()).exp();
        let factor = if ALIKE.contains(&factor) || !factor.is_finite() { 1.0 } else { factor };
        LatencyModel(self.curve.0.map(|term| term * factor))
    }
}
