//! What a model's passes cost, learnt from the passes that it runs.
//!
//! A cost is linear between [`KNOTS`] in the rows, plus terms for draws and attention. A Kalman filter
//! tracks the logarithm of each term. It expects neighbouring knots to be alike and all terms to drift
//! together, so one measurement corrects the whole curve.

use std::time::Duration;

use tandem_domain::Pass;

/// Close together where a device's tiles make the cost a staircase.
const KNOTS: [usize; 22] =
    [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 2048, 65_536];

/// The first guess for a draw, a key and a pair, as parts of a pass of one row.
const EXTRAS: [f64; 3] = [3e-3, 5e-5, 2e-6];
const TERMS: usize = KNOTS.len() + EXTRAS.len();

/// The first guess is that so many rows double the cost of one.
const DOUBLING_ROWS: f64 = 32.0;

/// Variances: of a measurement, and what a pass adds to that of all terms together and of each alone.
const NOISE: f64 = 0.06 * 0.06;
const DRIFT: f64 = 0.02 * 0.02;
const OWN_DRIFT: f64 = 0.002 * 0.002;

/// Seconds for each term.
#[derive(Clone)]
pub struct Curve([f64; TERMS]);

/// The terms that a pass has, and how often.
fn terms(Pass { rows, draws, keys, pairs }: Pass) -> [(usize, f64); 5] {
    let after = KNOTS.partition_point(|knot| *knot < rows).clamp(1, KNOTS.len() - 1);
    let part = (rows - KNOTS[after - 1]) as f64 / (KNOTS[after] - KNOTS[after - 1]) as f64;
    let extra = |index: usize, count: usize| (KNOTS.len() + index, count as f64);
    [(after - 1, 1.0 - part), (after, part), extra(0, draws), extra(1, keys), extra(2, pairs)]
}

impl Curve {
    /// In seconds.
    pub fn of(&self, pass: Pass) -> f64 {
        if pass.rows == 0 {
            0.0
        } else {
            terms(pass).iter().map(|(term, count)| self.0[*term] * count).sum()
        }
    }
}

pub struct Costs {
    pub curve: Curve,
    /// Of the logarithms.
    covariance: Box<[[f64; TERMS]; TERMS]>,
    /// The term that the latest pass owed most to, if there has been one.
    latest: Option<usize>,
}

impl Costs {
    /// `one_row` holds until the first measurement.
    pub fn new(one_row: f64) -> Self {
        let guess = |term: usize| match KNOTS.get(term) {
            Some(rows) => one_row * (1.0 + *rows as f64 / DOUBLING_ROWS),
            None => one_row * EXTRAS[term - KNOTS.len()],
        };
        // The level is unknown. So is the slope, and the curve wanders about it.
        let place = |term: usize| KNOTS.get(term).map_or(0.0, |rows| (*rows as f64).ln());
        let covariance = |i: usize, j: usize| {
            let own = if i == j && i >= KNOTS.len() { 1.0 } else { 0.0 };
            4.0 + 0.1 * place(i) * place(j) + 0.1 * place(i).min(place(j)) + own
        };
        let covariance = std::array::from_fn(|i| std::array::from_fn(|j| covariance(i, j)));
        Self {
            curve: Curve(std::array::from_fn(guess)),
            covariance: Box::new(covariance),
            latest: None,
        }
    }

    /// Learns that these passes together took so long.
    pub fn observe(&mut self, passes: &[Pass], time: Duration) {
        let mut slopes = [0.0; TERMS];
        for (term, count) in
            passes.iter().filter(|pass| pass.rows > 0).flat_map(|pass| terms(*pass))
        {
            slopes[term] += self.curve.0[term] * count;
        }
        let expected: f64 = slopes.iter().sum();
        if expected == 0.0 || time.is_zero() {
            return;
        }
        slopes.iter_mut().for_each(|slope| *slope /= expected);
        let mut surprise = (time.as_secs_f64() / expected).ln();
        let largest = (0..KNOTS.len()).max_by(|a, b| slopes[*a].total_cmp(&slopes[*b]));
        if std::mem::replace(&mut self.latest, largest).is_none() {
            self.curve.0.iter_mut().for_each(|term| *term *= surprise.exp());
            surprise = 0.0;
        }
        let dot = |row: &[f64; TERMS]| row.iter().zip(&slopes).map(|(a, b)| a * b).sum::<f64>();
        let shared = self.covariance.each_ref().map(dot);
        // A pass that was far too slow was likely disturbed, so it counts for less.
        let doubt = surprise * surprise * if surprise > 0.0 { 0.25 } else { 0.02 };
        let variance = dot(&shared) + NOISE + doubt;
        for (i, row) in self.covariance.iter_mut().enumerate() {
            let gain = shared[i] / variance;
            self.curve.0[i] *= (gain * surprise).exp();
            row.iter_mut().zip(&shared).for_each(|(entry, shared)| *entry += DRIFT - gain * shared);
            row[i] += if row[i] < 1.0 { OWN_DRIFT } else { 0.0 };
        }
    }

    /// The curve with each knot as cheap, beside the latest, as it may yet turn out to be. Planning
    /// with it now and then finds out.
    pub fn hopeful(&self) -> Curve {
        let (mut curve, covariance, latest) =
            (self.curve.clone(), &self.covariance, self.latest.unwrap_or(0));
        for (i, term) in curve.0[..KNOTS.len()].iter_mut().enumerate() {
            let variance =
                covariance[i][i] + covariance[latest][latest] - 2.0 * covariance[i][latest];
            *term *= (-2.0 * variance.max(0.0).sqrt()).exp();
        }
        curve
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
            let (rng, mut costs, mut speed) = (&mut Rng::with_seed(seed), Costs::new(1.0), 1.0);
            for step in 0..3000 {
                speed = 1.0 + 0.2 * (f64::from(step) / 200.0).sin();
                let pass = pass([1, 2, 4, 8, 16, 64][rng.usize(..6)], rng.usize(..8000));
                let stall = if step < 2900 && rng.u8(..50) == 0 { 5.0 } else { 1.0 };
                let seconds = truth(pass) * speed * stall * (0.95 + 0.1 * rng.f64());
                costs.observe(&[pass], Duration::from_secs_f64(seconds));
            }
            for pass in [pass(1, 100), pass(1, 8000), pass(4, 100), pass(8, 4000), pass(64, 100)] {
                let error = costs.curve.of(pass) / (truth(pass) * speed) - 1.0;
                assert!(error.abs() < 0.12, "seed {seed}: {pass:?} is off by {error}");
            }
        }
    }

    #[test]
    fn hope_is_kept_for_sizes_that_were_not_tried() {
        let mut costs = Costs::new(1.0);
        (0..50).for_each(|_| costs.observe(&[pass(1, 0)], Duration::from_millis(90)));
        let hope = |rows| costs.hopeful().of(pass(rows, 0)) / costs.curve.of(pass(rows, 0));
        assert!(hope(1) > 0.99 && hope(4) < 0.5);
    }
}
