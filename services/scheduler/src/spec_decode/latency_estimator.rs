//! What a model's passes cost, learnt from the passes that it runs.
//!
//! A Kalman filter tracks the logarithm of each term of a [`LatencyModel`]. It expects neighbouring knots to be
//! alike and all terms to drift together, so one measurement corrects the whole latency model.

use std::time::Duration;

use tandem_domain::{KNOTS, LatencyModel, Pass, TERMS};

/// Variances: of a measurement, and what a pass adds to that of all terms together and of each alone.
const NOISE: f64 = 0.06 * 0.06;
const DRIFT: f64 = 0.02 * 0.02;
const OWN_DRIFT: f64 = 0.002 * 0.002;

/// Bounds on the logarithm of the overrun that is allowed for, and what each pass with a prompt leaves of it.
/// It has to be remembered for many answers' length, or a good part of them would meet a larger one.
const OVERRUN: [f64; 2] = [0.08, 0.7];
const OVERRUN_KEPT: f64 = 0.999;

/// The two overruns in mean sizes of a surprise, and what each pass leaves of that mean. Steps without a prompt
/// count too, so the margin is there before a chunk has broken a gap target.
const USUAL_SPREADS: f64 = 4.0;
const WORST_SPREADS: f64 = 10.0;
const SPREAD_KEPT: f64 = 0.99;

/// The variance that drift leaves to a pass that runs often, and the deviations beyond it that are allowed for.
const SETTLED: f64 = NOISE / 2.0;
const DEVIATIONS: f64 = 3.0;

/// How many times its predicted cost a pass may take.
#[derive(Clone, Copy, Debug)]
pub struct Overrun {
    /// Few passes take longer.
    pub usual: f64,
    /// Hardly any pass does.
    pub worst: f64,
}

pub struct LatencyEstimator {
    pub latency: LatencyModel,
    /// Of the logarithms.
    covariance: Box<[[f64; TERMS]; TERMS]>,
    /// The term that the latest pass owed most to, if there has been one.
    latest: Option<usize>,
    /// The worst recent surprise among passes with a prompt.
    worst: f64,
    /// The mean size of recent surprises, and the weight of the passes in that mean.
    spread: f64,
    weight: f64,
}

impl LatencyEstimator {
    /// The `prior` holds until the first measurement, which scales it as a whole.
    pub fn new(prior: LatencyModel) -> Self {
        // The level is unknown. So is the slope, and the latency model wanders about it.
        let place = |term: usize| KNOTS.get(term).map_or(0.0, |rows| (*rows as f64).ln());
        let covariance = |i: usize, j: usize| {
            let own = if i == j && i >= KNOTS.len() { 1.0 } else { 0.0 };
            4.0 + 0.1 * place(i) * place(j) + 0.1 * place(i).min(place(j)) + own
        };
        let covariance = std::array::from_fn(|i| std::array::from_fn(|j| covariance(i, j)));
        Self {
            latency: prior,
            covariance: Box::new(covariance),
            latest: None,
            worst: 0.0,
            spread: 0.0,
            weight: 0.0,
        }
    }

    /// The latency model, once it rests on a measurement.
    pub fn measured(&self) -> Option<&LatencyModel> {
        self.latest.map(|_| &self.latency)
    }

    /// By what has been seen lately.
    pub fn overrun(&self) -> Overrun {
        let bounded = |logarithm: f64| logarithm.clamp(OVERRUN[0], OVERRUN[1]).exp();
        Overrun {
            usual: bounded(USUAL_SPREADS * self.spread),
            worst: bounded(self.worst.max(WORST_SPREADS * self.spread)),
        }
    }

    /// How many times its predicted cost `pass` may take because few passes like it have run.
    pub fn uncertainty(&self, pass: Pass) -> f64 {
        let expected = self.latency.of(pass);
        let slopes = LatencyModel::terms(pass)
            .map(|(term, count)| (term, self.latency.0[term] * count / expected));
        let with_others = |&(i, slope): &(usize, f64)| {
            slope * slopes.iter().map(|&(j, other)| other * self.covariance[i][j]).sum::<f64>()
        };
        let variance: f64 = slopes.iter().map(with_others).sum();
        (DEVIATIONS * (variance - SETTLED).max(0.0).sqrt()).exp()
    }

    /// One over each term's variance.
    pub fn precision(&self) -> [f64; TERMS] {
        std::array::from_fn(|term| 1.0 / self.covariance[term][term].max(NOISE))
    }

    /// Learns that these passes together took so long.
    pub fn observe(&mut self, passes: &[Pass], time: Duration) {
        let mut slopes = [0.0; TERMS];
        for (term, count) in
            passes.iter().filter(|pass| pass.rows > 0).flat_map(|pass| LatencyModel::terms(*pass))
        {
            slopes[term] += self.latency.0[term] * count;
        }
        let expected: f64 = slopes.iter().sum();
        if expected == 0.0 || time.is_zero() {
            return;
        }
        slopes.iter_mut().for_each(|slope| *slope /= expected);
        let mut surprise = (time.as_secs_f64() / expected).ln();
        let largest = (0..KNOTS.len()).max_by(|a, b| slopes[*a].total_cmp(&slopes[*b]));
        let previous = std::mem::replace(&mut self.latest, largest);
        if previous.is_none() {
            self.latency.0.iter_mut().for_each(|term| *term *= surprise.exp());
            surprise = 0.0;
        }
        let dot = |row: &[f64; TERMS]| row.iter().zip(&slopes).map(|(a, b)| a * b).sum::<f64>();
        let shared = self.covariance.each_ref().map(dot);
        // A size that has not run yet says nothing of the machine's noise.
        let is_known = dot(&shared) < NOISE;
        if is_known && passes.iter().any(|pass| pass.rows > pass.samples) {
            self.worst = surprise.min(OVERRUN[1]).max(self.worst * OVERRUN_KEPT);
        }
        // The pass before has just corrected this size, so little of the surprise is the model's error.
        if is_known && previous == largest {
            self.weight = 1.0 + self.weight * SPREAD_KEPT;
            self.spread += (surprise.abs().min(OVERRUN[1]) - self.spread) / self.weight;
        }
        // A pass that was far too slow was likely disturbed, so it counts for less.
        let doubt = surprise * surprise * if surprise > 0.0 { 0.25 } else { 0.02 };
        let variance = dot(&shared) + NOISE + doubt;
        for (i, row) in self.covariance.iter_mut().enumerate() {
            let gain = shared[i] / variance;
            self.latency.0[i] *= (gain * surprise).exp();
            row.iter_mut().zip(&shared).for_each(|(entry, shared)| *entry += DRIFT - gain * shared);
            row[i] += if row[i] < 1.0 { OWN_DRIFT } else { 0.0 };
        }
    }

    /// The latency model with each knot as cheap, beside the latest, as it may yet turn out to be. Planning
    /// with it now and then finds out.
    pub fn optimistic(&self) -> LatencyModel {
        self.lower_bound(2.0)
    }

    /// The latency model with each knot so many standard `deviations` cheaper beside the latest.
    pub fn lower_bound(&self, deviations: f64) -> LatencyModel {
        let mut latency = self.latency.clone();
        let covariance = &self.covariance;
        let latest = self.latest.unwrap_or(0);
        for (i, term) in latency.0[..KNOTS.len()].iter_mut().enumerate() {
            let variance =
                covariance[i][i] + covariance[latest][latest] - 2.0 * covariance[i][latest];
            *term *= (-deviations * variance.max(0.0).sqrt()).exp();
        }
        latency
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    fn pass(rows: usize, context: usize) -> Pass {
        let mut pass = Pass::default();
        pass.add(context, rows, rows);
        pass
    }

    #[test]
    fn a_knee_and_the_cost_of_context_are_learnt_through_noise_drift_and_stalls() {
        let truth = |pass: Pass| 0.09f64.max(0.018 * pass.rows as f64) + 6e-6 * pass.keys as f64;
        for seed in 0..20 {
            let rng = &mut Rng::with_seed(seed);
            let mut costs = LatencyEstimator::new(LatencyModel::prior(1.0));
            let mut speed = 1.0;
            for step in 0..3000 {
                speed = 1.0 + 0.2 * (f64::from(step) / 200.0).sin();
                let pass = pass([1, 2, 4, 8, 16, 64][rng.usize(..6)], rng.usize(..8000));
                let stall = if step < 2900 && rng.u8(..50) == 0 { 5.0 } else { 1.0 };
                let seconds = truth(pass) * speed * stall * (0.95 + 0.1 * rng.f64());
                costs.observe(&[pass], Duration::from_secs_f64(seconds));
            }
            for pass in [pass(1, 100), pass(1, 8000), pass(4, 100), pass(8, 4000), pass(64, 100)] {
                let error = costs.latency.of(pass) / (truth(pass) * speed) - 1.0;
                assert!(error.abs() < 0.12, "seed {seed}: {pass:?} is off by {error}");
            }
        }
    }

    #[test]
    fn hope_is_kept_for_sizes_that_were_not_tried() {
        let mut costs = LatencyEstimator::new(LatencyModel::prior(1.0));
        (0..50).for_each(|_| costs.observe(&[pass(1, 0)], Duration::from_millis(90)));
        let optimism =
            |rows| costs.optimistic().of(pass(rows, 0)) / costs.latency.of(pass(rows, 0));
        assert!(optimism(1) > 0.99 && optimism(4) < 0.5);
    }
}
