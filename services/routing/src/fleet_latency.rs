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
    latency: LatencyModel,
    /// The reports with costs so far, and their number when it is next made anew.
    reports: usize,
    due: usize,
}

impl Default for FleetLatencyModel {
    fn default() -> Self {
        let latency = LatencyModel::untimed();
        Self { logarithms: latency.0.map(f64::ln), latency, reports: 0, due: 1 }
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
        for (latency, precision) in
            nodes.filter_map(|node| Some((node.latency.as_ref()?, &node.precision)))
        {
            for (sum, (term, precision)) in sums.iter_mut().zip(latency.0.iter().zip(precision)) {
                *sum = [sum[0] + precision * term.ln(), sum[1] + precision];
            }
        }
        let means = sums.map(|[sum, precision]| sum / precision);
        if means.iter().all(|mean| mean.is_finite()) {
            self.logarithms = means;
            self.latency = LatencyModel(means.map(f64::exp));
        }
    }

    pub fn latency(&self) -> &LatencyModel {
        &self.latency
    }

    /// The costs by which to weigh a node: the usual ones, at its own speed if that clearly differs.
    pub fn latency_for(&self, node: &Forecast) -> LatencyModel {
        let factor = self.slowness(node);
        LatencyModel(self.latency.0.map(|term| term * factor))
    }

    /// How many times as long as usual a node takes, or 1 unless that clearly differs.
    pub fn slowness(&self, node: &Forecast) -> f64 {
        let Some(own) = &node.latency else { return 1.0 };
        let excess =
            |term: usize| node.precision[term] * (own.0[term].ln() - self.logarithms[term]);
        let factor =
            ((0..TERMS).map(excess).sum::<f64>() / node.precision.iter().sum::<f64>()).exp();
        if ALIKE.contains(&factor) || !factor.is_finite() { 1.0 } else { factor }
    }
}
