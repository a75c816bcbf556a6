//! What happened to each request.

use clap::Args;
use serde::{Deserialize, Serialize};

use crate::units::{percent, seconds, share, time};

/// Why a request has no whole answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    /// What it is counted as, such as `HTTP 429` or `timeout`.
    pub kind: String,
    /// What the server or the system said.
    pub message: String,
}

impl Failure {
    /// The kind of a request that was still running when the test was stopped.
    pub const INTERRUPTED: &str = "interrupted";
    /// The kind of a turn whose chat had already failed.
    pub const NOT_SENT: &str = "not sent";

    pub(crate) fn new(kind: impl Into<String>, message: impl ToString) -> Self {
        Self { kind: kind.into(), message: message.to_string().chars().take(300).collect() }
    }
}

/// What Tandem says of how it served a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs, reason = "named as in the API")]
pub struct Served {
    pub accept_length: f64,
    pub draft_time_share: f64,
    pub kv_bytes: u64,
    pub transfer_seconds: f64,
}

/// One request. Moments are seconds from the start of its run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// Its conversation, from 0.
    pub session: usize,
    /// Its place in that, from 0.
    pub turn: usize,
    /// When it should have been sent. Latency counts from here.
    pub due: f64,
    /// When it was.
    pub sent: f64,
    /// When the chunk with its first token came.
    pub first_token: Option<f64>,
    /// When its second token came, unless the chunks held more tokens than they said.
    pub second_token: Option<f64>,
    /// When its last token came.
    pub last_token: Option<f64>,
    /// When it ended or failed.
    pub end: f64,
    /// As the server counted, if it said.
    pub prompt_tokens: Option<u64>,
    /// Of those, the ones that the server had cached, if it said.
    pub cached_tokens: Option<u64>,
    /// The prompt tokens that a cache without bounds would have had.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reusable_tokens: Option<u64>,
    /// How long the answer was to be, if that was fixed.
    pub wanted_tokens: Option<u64>,
    /// As the server counted, or else one for each chunk.
    pub output_tokens: u64,
    /// Messages that had tokens.
    pub chunks: u64,
    /// The longest wait from one to the next.
    pub longest_gap: f64,
    /// From Tandem only.
    pub served: Option<Served>,
    /// Absent if the answer was whole.
    pub failure: Option<Failure>,
}

impl Record {
    /// Notes a chunk, and returns the gap before it, unless it is the first.
    pub(crate) fn chunk(&mut self, now: f64, tokens: u64) -> Option<f64> {
        self.chunks += 1;
        self.output_tokens += tokens;
        self.first_token.get_or_insert(now);
        self.second_token = self.second_token.or((self.output_tokens > 1).then_some(now));
        let gap = now - self.last_token.replace(now)?;
        self.longest_gap = self.longest_gap.max(gap);
        Some(gap)
    }

    /// The rest of a chat of so many `turns`, if this one has failed. They were wanted too.
    pub(crate) fn unsent(&self, turns: usize) -> impl Iterator<Item = Self> + use<> {
        let Self { session, turn, end, .. } = *self;
        let has_failed = self.failure.as_ref().is_some_and(|f| f.kind != Failure::INTERRUPTED);
        (turn + 1..if has_failed { turns } else { 0 }).map(move |turn| {
            let failure =
                Some(Failure::new(Failure::NOT_SENT, "an earlier turn of its chat failed"));
            Self { session, turn, due: end, sent: end, end, failure, ..Self::default() }
        })
    }

    /// Time to first token.
    pub fn ttft(&self) -> Option<f64> {
        Some(self.first_token? - self.due)
    }

    /// Time per output token after the first.
    pub fn tpot(&self) -> Option<f64> {
        let later = self.output_tokens.checked_sub(1).filter(|later| *later > 0)?;
        Some((self.last_token? - self.first_token?) / later as f64)
    }
}

/// What a request has to meet to count as good.
#[derive(Args, Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[command(next_help_heading = "Targets")]
pub struct Targets {
    /// The longest time to a request's first token, such as 500ms
    #[arg(long = "ttft-target", value_name = "TIME", value_parser = target)]
    pub ttft: Option<f64>,
    /// The longest time per output token, as the mean over an answer
    #[arg(long = "tpot-target", value_name = "TIME", value_parser = target)]
    pub tpot: Option<f64>,
    /// The longest pause within an answer
    #[arg(long = "gap-target", value_name = "TIME", value_parser = target)]
    pub gap: Option<f64>,
    /// The share of requests that have to succeed and meet all targets
    #[arg(long, value_name = "F", default_value = "0.9", value_parser = share)]
    pub attainment: f64,
}

fn target(text: &str) -> Result<f64, &'static str> {
    Some(seconds(text)?).filter(|seconds| *seconds > 0.0).ok_or("give a time above zero")
}

impl Targets {
    /// Each target that is set, by name.
    pub fn each(&self) -> impl Iterator<Item = (&'static str, f64)> {
        let all = [
            ("time to first token", self.ttft),
            ("time per output token", self.tpot),
            ("longest gap", self.gap),
        ];
        all.into_iter().filter_map(|(name, target)| Some((name, target?)))
    }

    /// A request's figure over its target, for each of [`Self::each`].
    pub fn strains(&self, record: &Record) -> impl Iterator<Item = f64> + use<> {
        let pairs = [
            (record.ttft(), self.ttft),
            (record.tpot(), self.tpot),
            (Some(record.longest_gap), self.gap),
        ];
        pairs.into_iter().filter_map(|(figure, target)| Some(figure.unwrap_or(0.0) / target?))
    }

    /// The largest of those, which is at most 1 for a good request and infinite for a failed one.
    pub fn strain(&self, record: &Record) -> f64 {
        if record.failure.is_some() {
            f64::INFINITY
        } else {
            self.strains(record).fold(0.0, f64::max)
        }
    }

    /// How many of so many requests have to be good.
    pub fn needed(&self, requests: usize) -> usize {
        (self.attainment * requests as f64 - 1e-9).ceil() as usize
    }
}

impl std::fmt::Display for Targets {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let each =
            Vec::from_iter(self.each().map(|(name, target)| format!("{name} ≤ {}", time(target))));
        let what =
            if each.is_empty() { "succeed".into() } else { format!("have {}", each.join(", ")) };
        write!(f, "{} of requests {what}", percent(self.attainment))
    }
}
