//! A run in figures. Real and simulated runs are summed up by the same code.

use std::collections::BTreeMap;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use crate::record::{Failure, Record, Targets};

/// The percentiles that are kept.
pub const PERCENTILES: [f64; 15] =
    [0.0, 10.0, 20.0, 30.0, 40.0, 50.0, 60.0, 70.0, 80.0, 90.0, 95.0, 98.0, 99.0, 99.9, 100.0];

/// Times, to three digits and a microsecond.
#[derive(Clone)]
pub struct Times(Histogram<u64>);

impl Default for Times {
    fn default() -> Self {
        Self(Histogram::new_with_bounds(1, 1 << 48, 3).expect("the bounds are valid"))
    }
}

impl FromIterator<f64> for Times {
    fn from_iter<I: IntoIterator<Item = f64>>(all: I) -> Self {
        let mut times = Self::default();
        all.into_iter().for_each(|seconds| times.add(seconds));
        times
    }
}

impl Times {
    pub(crate) fn add(&mut self, seconds: f64) {
        self.0.saturating_record((seconds * 1e6).round() as u64);
    }

    fn spread(&self) -> Option<Spread> {
        let at = |percentile: f64| self.0.value_at_percentile(percentile) as f64 / 1e6;
        (!self.0.is_empty()).then(|| Spread {
            count: self.0.len(),
            mean: self.0.mean() / 1e6,
            p50: at(50.0),
            p90: at(90.0),
            p99: at(99.0),
            max: at(100.0),
            percentiles: PERCENTILES.map(|percentile| (percentile, at(percentile))).into(),
        })
    }
}

/// How some times are distributed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Spread {
    pub count: u64,
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
    pub percentiles: Vec<(f64, f64)>,
}

/// The failures of one kind.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failures {
    /// How many.
    pub count: usize,
    /// The first one's message.
    pub example: String,
}

/// What a run's requests add up to. A figure that nothing gave is absent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    /// All that were due.
    pub requests: usize,
    /// Those with a whole answer.
    pub succeeded: usize,
    /// Those that also met every target.
    pub good: usize,
    /// By kind.
    pub failures: BTreeMap<String, Failures>,
    /// For each target, the whole answers that missed it.
    pub misses: BTreeMap<String, usize>,
    /// From the first request's being due to the last's, or to the end of the last whole answer.
    pub seconds: f64,
    /// Good requests over all.
    pub attainment: f64,
    /// Good requests a second.
    pub goodput: f64,
    /// Whole answers a second.
    pub throughput: f64,
    /// Their tokens a second.
    pub output_tokens_per_second: f64,
    /// Their tokens for each chunk.
    pub tokens_per_chunk: Option<f64>,
    /// Time to first token.
    pub ttft: Option<Spread>,
    /// Time to second token.
    pub ttst: Option<Spread>,
    /// Time per output token of whole answers.
    pub tpot: Option<Spread>,
    /// Every gap between two chunks.
    pub gap: Option<Spread>,
    /// From due to the end of a whole answer.
    pub latency: Option<Spread>,
    /// How late the client sent requests.
    pub send_lag: Option<Spread>,
    /// Cached prompt tokens over all.
    pub cached_share: Option<f64>,
    /// The part of the reusable prompt tokens that was cached.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reusable_cached_share: Option<f64>,
    /// Tokens for each step of Tandem's target.
    pub accept_length: Option<f64>,
    /// The draft's share of the time, as the mean over output tokens.
    pub draft_share: Option<f64>,
    /// From reserving blocks to the last KV, where some moved.
    pub transfer: Option<Spread>,
}

/// The sum of the first values over the sum of the second, unless that is zero.
fn ratio(pairs: impl Iterator<Item = (f64, f64)>) -> Option<f64> {
    let (part, whole) = pairs.fold((0.0, 0.0), |sum, pair| (sum.0 + pair.0, sum.1 + pair.1));
    (whole > 0.0).then(|| part / whole)
}

impl Figures {
    /// How many times as long the sending of their `records` would have to last for queues to show.
    pub fn too_short_by(&self, records: &[Record]) -> f64 {
        const ANSWERS: f64 = 5.0;
        let sending = records.iter().map(|record| record.due).fold(0.0, f64::max);
        self.latency.as_ref().map_or(0.0, |latency| ANSWERS * latency.p50 / sending)
    }

    /// `gaps` are those of the same requests.
    pub fn of(records: &[Record], gaps: &Times, targets: &Targets) -> Self {
        let whole = || records.iter().filter(|record| record.failure.is_none());
        let good = whole().filter(|record| targets.strain(record) <= 1.0).count();
        let began = records.iter().map(|record| record.due).fold(f64::INFINITY, f64::min);
        // One request that hangs until its timeout must not thin out the rates of all the others.
        let moments =
            records.iter().map(|record| record.due).chain(whole().map(|record| record.end));
        let seconds = moments.map(|moment| moment - began).fold(0.0, f64::max);
        let rate = |count: f64| if seconds > 0.0 { count / seconds } else { 0.0 };
        let mut failures = BTreeMap::new();
        for failure in records.iter().filter_map(|record| record.failure.as_ref()) {
            let first = || Failures { count: 0, example: failure.message.clone() };
            failures.entry(failure.kind.clone()).or_insert_with(first).count += 1;
        }
        let missed = |(index, (name, _)): (usize, (&str, f64))| {
            (
                name.into(),
                whole().filter(|record| targets.strains(record).nth(index) > Some(1.0)).count(),
            )
        };
        let served =
            || whole().filter_map(|record| Some((record.served?, record.output_tokens as f64)));
        let of_all = |time: fn(&Record) -> Option<f64>| {
            Times::from_iter(records.iter().filter_map(time)).spread()
        };
        Self {
            requests: records.len(),
            succeeded: whole().count(),
            good,
            failures,
            misses: targets.each().enumerate().map(missed).collect(),
            seconds,
            attainment: good as f64 / records.len().max(1) as f64,
            goodput: rate(good as f64),
            throughput: rate(whole().count() as f64),
            output_tokens_per_second: rate(
                whole().map(|record| record.output_tokens).sum::<u64>() as f64
            ),
            tokens_per_chunk: ratio(
                whole().map(|record| (record.output_tokens as f64, record.chunks as f64)),
            ),
            ttft: of_all(Record::ttft),
            ttst: of_all(|record| Some(record.second_token? - record.due)),
            tpot: Times::from_iter(whole().filter_map(Record::tpot)).spread(),
            gap: gaps.spread(),
            latency: Times::from_iter(whole().map(|record| record.end - record.due)).spread(),
            send_lag: of_all(|record| Some(record.sent - record.due)),
            cached_share: ratio(
                whole().filter_map(|r| Some((r.cached_tokens? as f64, r.prompt_tokens? as f64))),
            ),
            reusable_cached_share: ratio(whole().filter_map(|record| {
                let reusable = record.reusable_tokens?;
                Some((record.cached_tokens?.min(reusable) as f64, reusable as f64))
            })),
            accept_length: ratio(
                served()
                    .filter(|(s, _)| s.accept_length > 0.0)
                    .map(|(s, tokens)| (tokens, tokens / s.accept_length)),
            ),
            draft_share: ratio(
                served().map(|(served, tokens)| (served.draft_time_share * tokens, tokens)),
            ),
            transfer: Times::from_iter(
                served().filter(|(s, _)| s.kv_bytes > 0).map(|(s, _)| s.transfer_seconds),
            )
            .spread(),
        }
    }

    /// Whether enough requests were good.
    pub fn meets(&self, targets: &Targets) -> bool {
        self.requests > 0 && self.good >= targets.needed(self.requests)
    }

    /// What most requests that were not good have in common.
    pub fn limit(&self) -> Option<String> {
        let failures = self
            .failures
            .iter()
            .filter(|(kind, _)| *kind != Failure::NOT_SENT)
            .map(|(kind, all)| (all.count, format!("failures ({kind})")));
        let causes = self.misses.iter().map(|(name, count)| (*count, name.clone())).chain(failures);
        causes.max().filter(|(count, _)| *count > 0).map(|(_, cause)| cause)
    }

    /// The distributions of time, each with its name.
    pub fn spreads(&self) -> impl Iterator<Item = (&'static str, &Spread)> {
        [
            ("time to first token", &self.ttft),
            ("time to second token", &self.ttst),
            ("time per output token", &self.tpot),
            ("gap between chunks", &self.gap),
            ("whole answer", &self.latency),
            ("prefill with KV transfer", &self.transfer),
        ]
        .into_iter()
        .filter_map(|(name, spread)| Some((name, spread.as_ref()?)))
    }
}
