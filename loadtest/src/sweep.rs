//! Finds the highest rate that meets the targets: doubles or halves, then narrows down.

/// The search ends once the highest rate that passed is this close to the lowest that did not.
const CLOSE_ENOUGH: f64 = 1.1;

/// What has been tried.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sweep {
    /// The highest rate that passed.
    pub passed: Option<f64>,
    /// The lowest that did not.
    pub failed: Option<f64>,
}

impl Sweep {
    /// Notes how a rate did, and returns the next to try, unless the answer is known.
    pub fn after(&mut self, rate: f64, has_passed: bool) -> Option<f64> {
        *(if has_passed { &mut self.passed } else { &mut self.failed }) = Some(rate);
        match (self.passed, self.failed) {
            (Some(low), Some(high)) => (high > CLOSE_ENOUGH * low).then(|| (low * high).sqrt()),
            _ => Some(if has_passed { 2.0 * rate } else { rate / 2.0 }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_brackets_the_limit_from_either_side() {
        for (start, limit) in [(1.0, 37.0), (100.0, 0.9), (5.0, 5.0)] {
            let mut sweep = Sweep::default();
            let tried =
                std::iter::successors(Some(start), |rate| sweep.after(*rate, *rate <= limit))
                    .count();
            let low = sweep.passed.unwrap();
            let high = sweep.failed.unwrap();
            assert!(
                low <= limit && limit < high && high <= CLOSE_ENOUGH * low && tried <= 11,
                "{sweep:?}"
            );
        }
    }
}
