//! Whether a pull is faster than computing, by what this node has measured of both.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use tandem_domain::{Forecast, LatencyModel, Targets, Work};

/// A link's speed is a mean over about so many tokens, so that a large transfer counts for more.
const WINDOW_TOKENS: f64 = 2048.0;
/// The weight of the latest wait for a peer in their mean.
const WAIT_WEIGHT: f64 = 0.25;
/// One in so many pulls that seem too slow is made all the same, so that the estimates can recover.
const RETRY_EVERY: u32 = 8;
/// A pull may take this much longer than computing would.
const GRACE: Duration = Duration::from_secs(4);
/// A peer that has cost so much time and then failed is not asked for so long.
const COSTLY_FAILURE: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_secs(30);

/// What a node has pulled since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PullTotals {
    /// Pulls that brought all that the peer had.
    pub completed: u64,
    /// Those for which the peer had no more than this node.
    pub missed: u64,
    /// Those that broke off, or took too long.
    pub failed: u64,
    /// Those that were not made, since computing is faster or the peer has failed lately.
    pub declined: u64,
    /// Tokens that needed no computing because of a pull.
    pub tokens: u64,
    /// Bytes that arrived.
    pub bytes: u64,
}

/// What moving one token's KV took lately, in seconds. It is 0 while unknown.
#[derive(Clone, Copy, Default)]
pub struct TokenSeconds(pub f64);

impl TokenSeconds {
    pub fn observe(&mut self, tokens: usize, time: Duration) {
        let surprise = time.as_secs_f64() - tokens as f64 * self.0;
        self.0 += surprise / (tokens as f64 + WINDOW_TOKENS);
    }
}

/// Until a pull has been timed, pulls count as free.
#[derive(Default)]
pub struct PullEstimator {
    /// The seconds from asking a peer until it connects.
    wait: f64,
    per_token: TokenSeconds,
    too_slow: u32,
    /// Until when each peer that has failed is not asked.
    paused: BTreeMap<u64, Duration>,
}

impl PullEstimator {
    /// Whether to pull the KV of these positions.
    pub fn is_worth_pulling(&mut self, forecast: &Forecast, positions: Range<usize>) -> bool {
        let pulling = self.wait + positions.len() as f64 * self.per_token.0;
        if pulling < computing(forecast, positions) {
            return true;
        }
        self.too_slow = (self.too_slow + 1) % RETRY_EVERY;
        self.too_slow == 0
    }

    /// What pulling one token's KV took lately, in seconds. It is 0 while unknown.
    pub fn token_seconds(&self) -> f64 {
        self.per_token.0
    }

    pub(crate) fn avoids(&self, now: Duration, peer: u64) -> bool {
        self.paused.get(&peer).is_some_and(|until| now < *until)
    }

    /// A peer connected after `wait`, and then sent so many `tokens` in so much `time`.
    pub fn note_pull(&mut self, wait: Duration, tokens: usize, time: Duration) {
        self.wait += WAIT_WEIGHT * (wait.as_secs_f64() - self.wait);
        if tokens > 0 {
            self.per_token.observe(tokens, time);
        }
    }

    pub(crate) fn note_failure(&mut self, now: Duration, peer: u64, lost: Duration) {
        self.paused.retain(|_, until| now < *until);
        if lost > COSTLY_FAILURE {
            self.paused.insert(peer, now + PAUSE);
        }
    }
}

/// After how long a pull of these positions is given up.
pub fn patience(forecast: &Forecast, positions: Range<usize>) -> Duration {
    GRACE + Duration::try_from_secs_f64(computing(forecast, positions)).unwrap_or_default()
}

/// The seconds that these positions take beside the running answers.
fn computing(forecast: &Forecast, positions: Range<usize>) -> f64 {
    let latency = forecast.latency.clone().unwrap_or_else(LatencyModel::untimed);
    let pace = forecast.pace(&latency, Targets::default());
    pace.reading(&Work::prompt(positions.end, positions.start))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Computes about 3,000 tokens a second.
    fn forecast() -> Forecast {
        let latency = Some(LatencyModel::prior(0.01));
        Forecast { latency, step_tokens: 512, ..Forecast::default() }
    }

    fn pulls_among_16(estimator: &mut PullEstimator, tokens: usize) -> usize {
        (0..16).filter(|_| estimator.is_worth_pulling(&forecast(), 0..tokens)).count()
    }

    #[test]
    fn a_link_that_is_slower_than_computing_is_only_tried_now_and_then_until_it_recovers() {
        let estimator = &mut PullEstimator::default();
        assert_eq!(pulls_among_16(estimator, 3000), 16);
        estimator.note_pull(Duration::ZERO, 3000, 4 * SECOND);
        assert_eq!(pulls_among_16(estimator, 3000), 2);
        (0..2).for_each(|_| estimator.note_pull(Duration::ZERO, 3000, SECOND / 10));
        assert_eq!(pulls_among_16(estimator, 3000), 16);
    }

    #[test]
    fn a_long_wait_for_peers_rules_out_only_short_pulls() {
        let estimator = &mut PullEstimator::default();
        estimator.note_pull(SECOND, 100, Duration::ZERO);
        assert_eq!([100, 3000].map(|tokens| pulls_among_16(estimator, tokens)), [2, 16]);
    }

    #[test]
    fn only_a_peer_whose_failure_took_long_is_avoided_and_only_for_a_while() {
        let mut estimator = PullEstimator::default();
        estimator.note_failure(SECOND, 1, GRACE);
        estimator.note_failure(SECOND, 2, SECOND / 100);
        assert_eq!([1, 2].map(|peer| estimator.avoids(PAUSE, peer)), [true, false]);
        assert!(!estimator.avoids(SECOND + PAUSE, 1));
    }
}
