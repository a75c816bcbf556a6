//! Usage by the name of an API key. Names come from the keys files, so clients cannot add series.

use std::collections::HashSet;

use parking_lot::Mutex;
use prometheus::{IntCounter, IntCounterVec, Opts};
use tandem_domain::KeyName;
use tandem_telemetry::Vitals;

/// So many names get series of their own, and later ones share those of a label that is no name.
const MOST_NAMES: usize = 1000;
const OTHER_NAMES: &str = "(other)";

pub struct KeyMeters {
    names: Mutex<HashSet<KeyName>>,
    requests: IntCounterVec,
    prompt_tokens: IntCounterVec,
    cached_tokens: IntCounterVec,
    generated_tokens: IntCounterVec,
    refusals: IntCounterVec,
}

/// The series of one name.
pub struct KeySeries {
    pub requests: IntCounter,
    pub prompt_tokens: IntCounter,
    pub cached_tokens: IntCounter,
    pub generated_tokens: IntCounter,
    pub overloaded: IntCounter,
    pub rate_limited: IntCounter,
}

impl KeyMeters {
    pub fn new(vitals: &Vitals) -> Self {
        let labelled = |name: &str, labels: &[&str], help: &str| {
            vitals.keep(IntCounterVec::new(Opts::new(name, help), labels))
        };
        let counter = |name, help| labelled(name, &["key_name"], help);
        Self {
            names: Mutex::default(),
            requests: counter("tandem_key_requests_total", "Requests to generate, served or not."),
            prompt_tokens: counter(
                "tandem_key_prompt_tokens_total",
                "Prompt tokens of requests that began to be answered.",
            ),
            cached_tokens: counter(
                "tandem_key_cached_tokens_total",
                "The prompt tokens that the decode node had cached.",
            ),
            generated_tokens: counter("tandem_key_generated_tokens_total", "Tokens in answers."),
            refusals: labelled(
                "tandem_key_refusals_total",
                &["key_name", "reason"],
                "Requests that were turned away by a full cluster or by the key's rate limit.",
            ),
        }
    }

    pub fn series(&self, name: &KeyName) -> KeySeries {
        let mut names = self.names.lock();
        let is_own =
            names.contains(name) || (names.len() < MOST_NAMES && names.insert(name.clone()));
        drop(names);
        let label = if is_own { name.as_str() } else { OTHER_NAMES };
        KeySeries {
            requests: self.requests.with_label_values(&[label]),
            prompt_tokens: self.prompt_tokens.with_label_values(&[label]),
            cached_tokens: self.cached_tokens.with_label_values(&[label]),
            generated_tokens: self.generated_tokens.with_label_values(&[label]),
            overloaded: self.refusals.with_label_values(&[label, "overloaded"]),
            rate_limited: self.refusals.with_label_values(&[label, "rate_limited"]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_past_the_limit_share_one_series() {
        let vitals = Vitals::default();
        let meters = KeyMeters::new(&vitals);
        for number in (0..MOST_NAMES + 5).chain([0]) {
            meters.series(&number.to_string().parse().unwrap()).requests.inc();
        }
        let page = vitals.metrics();
        assert_eq!(page.matches("\ntandem_key_requests_total{").count(), MOST_NAMES + 1);
        assert!(page.contains("tandem_key_requests_total{key_name=\"(other)\"} 5\n"));
        assert!(page.contains("tandem_key_requests_total{key_name=\"0\"} 2\n"));
    }
}
