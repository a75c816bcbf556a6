//! The bound on the draft's time.
//!
//! Draft work is paid from a capped bucket that the target's time fills at s/(1−s). An overrun is
//! debt. So over any interval, draft time ≤ s × busy time + the cap + one piece. The balance is also
//! held to what the last [`WINDOW`] has left of its share, so over that long the cap drops out.

use std::collections::VecDeque;
use std::time::Duration;

/// Busy time over which the share is measured.
pub const WINDOW: Duration = Duration::from_secs(10);

/// The bucket holds the draft's share of this much busy time.
const BURST: Duration = Duration::from_secs(2);

/// Times are in seconds.
pub struct Budget {
    share: f64,
    balance: f64,
    busy: Duration,
    /// For each piece in the window, the busy time at its end, and its length.
    pieces: VecDeque<(Duration, Duration)>,
    in_window: Duration,
}

impl Budget {
    /// It starts full.
    pub fn new(share: f64) -> Self {
        Self {
            share,
            balance: share * BURST.as_secs_f64(),
            busy: Default::default(),
            pieces: Default::default(),
            in_window: Default::default(),
        }
    }

    pub fn share(&self) -> f64 {
        self.share
    }

    pub fn set_share(&mut self, share: f64) {
        self.share = share;
        self.earn(Duration::ZERO);
    }

    pub fn is_bounded(&self) -> bool {
        self.share < 1.0
    }

    pub fn cap(&self) -> f64 {
        self.share * BURST.as_secs_f64()
    }

    /// What so much of the target's time pays for.
    pub fn earnings(&self, target: f64) -> f64 {
        if self.is_bounded() { target * self.share / (1.0 - self.share) } else { f64::INFINITY }
    }

    /// How long the next piece may be expected to take. A full bucket pays for the `smallest`.
    pub fn allowance(&self, smallest: f64) -> f64 {
        if !self.is_bounded() {
            return f64::INFINITY;
        }
        let is_full = self.share > 0.0 && self.balance >= self.cap();
        if is_full { self.balance.max(smallest) } else { self.balance }
    }

    pub fn earn(&mut self, target: Duration) {
        self.busy += target;
        while let Some((_, length)) =
            self.pieces.pop_front_if(|(end, _)| *end + WINDOW <= self.busy)
        {
            self.in_window -= length;
        }
        let left = (self.share * WINDOW.as_secs_f64() - self.in_window.as_secs_f64()).max(0.0);
        self.balance =
            (self.balance + self.earnings(target.as_secs_f64())).min(self.cap()).min(left);
    }

    pub fn spend(&mut self, draft: Duration) {
        self.busy += draft;
        self.balance -= draft.as_secs_f64();
        self.in_window += draft;
        self.pieces.extend((!draft.is_zero()).then_some((self.busy, draft)));
    }

    /// The draft's part of the last [`WINDOW`].
    pub fn used(&self) -> f64 {
        if self.busy.is_zero() {
            0.0
        } else {
            self.in_window.div_duration_f64(self.busy.min(WINDOW)).min(1.0)
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// Spends whatever it may, in pieces that take up to `overrun` longer than the balance. Returns the
    /// draft's and the busy time before each piece and after it.
    fn run(budget: &mut Budget, rng: &mut Rng, overrun: f64) -> Vec<(f64, f64)> {
        let mut prefix_hashes = Vec::new();
        let mut draft = 0.0;
        let mut busy = 0.0;
        let longest = [0.01, 0.3, 20.0][rng.usize(..3)];
        for _ in 0..300 {
            let target = rng.f64().powi(3) * longest;
            budget.earn(Duration::from_secs_f64(target));
            busy += target;
            while budget.allowance(0.0) > 0.0 && rng.u8(..) > 50 {
                let smallest = overrun * rng.f64() / 2.0;
                let error = overrun * rng.f64().powi(8) / 2.0;
                let piece = budget.allowance(smallest) * rng.f64() + error;
                prefix_hashes.extend([(draft, busy), (draft + piece, busy + piece)]);
                budget.spend(Duration::from_secs_f64(piece));
                draft += piece;
                busy += piece;
            }
        }
        prefix_hashes
    }

    #[test]
    fn whatever_the_steps_cost_and_the_share_was_before_no_interval_passes_the_bound() {
        let mut closest = 0.0f64;
        for seed in 0..100 {
            let rng = &mut Rng::with_seed(seed);
            let mut budget = Budget::new(rng.f64());
            let overrun = [0.0, 0.01, 3.0][rng.usize(..3)];
            for share in [rng.f64(), [0.0, 0.05, 0.35][rng.usize(..3)]] {
                budget.set_share(share);
                let prefix_hashes = run(&mut budget, rng, overrun);
                assert!(share > 0.0 || prefix_hashes.is_empty());
                for (index, from) in prefix_hashes.iter().enumerate() {
                    for to in &prefix_hashes[index..] {
                        let draft = to.0 - from.0;
                        let busy = to.1 - from.1;
                        let slack = overrun + 1e-6;
                        let window = WINDOW.as_secs_f64();
                        assert!(draft <= share * busy + budget.cap() + slack, "seed {seed}");
                        if busy <= window {
                            assert!(draft <= share * window + slack, "seed {seed}");
                            closest = closest.max(draft / (share * window + slack));
                        }
                    }
                }
            }
        }
        assert!(closest > 0.99, "the share is there to be used");
    }

    #[test]
    fn a_piece_larger_than_the_bucket_waits_until_that_is_full() {
        let mut budget = Budget::new(0.001);
        assert_eq!(budget.allowance(0.1), 0.1);
        budget.spend(Duration::from_millis(100));
        budget.earn(Duration::from_secs(99));
        assert!(budget.allowance(0.1) < 0.1);
        budget.earn(Duration::from_secs(2));
        assert_eq!(budget.allowance(0.1), 0.1);
    }
}
