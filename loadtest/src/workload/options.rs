//! The flags that describe a workload.

use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};

use crate::units::{Length, MAX_TOKENS, Pause, positive, seconds};

/// When requests are sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Arrival {
    /// At random, at --rate
    Poisson,
    /// In clumps, at --rate
    Bursty,
    /// Evenly, at --rate
    Constant,
    /// As earlier ones end, --concurrency at a time
    Concurrent,
    /// At the file's own times
    Replay,
}

/// What a plain number means as a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[allow(missing_docs, reason = "the names say it")]
pub enum TimeUnit {
    Ms,
    S,
    Days,
}

/// The order of a date's day, month and year.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[allow(missing_docs, reason = "the names say it")]
pub enum DateOrder {
    Dmy,
    Mdy,
    Ymd,
}

/// A workload, as flags.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Workload")]
pub struct Options {
    /// Prompts (JSON Lines, ShareGPT, OpenAI batch) or a trace (Azure, Mooncake) [default: random words]
    #[arg(long, value_name = "FILE")]
    pub workload: Option<PathBuf>,
    /// Coding agents: chats that grow by a tool's output in each turn. Their default lengths shrink with a smaller context
    #[arg(long, conflicts_with = "workload")]
    pub agent: bool,
    /// Tokens in a made prompt: 200, 100-300 (even) or 200~80 (log-normal) [default: 256; an agent's task: 2000~2000]
    #[arg(long, value_name = "LENGTH", conflicts_with = "workload")]
    pub prompt_tokens: Option<Length>,
    /// Tokens in an answer whose length the file does not give [default: 128; an agent's: 450~450]
    #[arg(long, value_name = "LENGTH")]
    pub output_tokens: Option<Length>,
    /// Tokens of a shared prefix before each made prompt [default: none; an agent's system prompt and tools: 16000]
    #[arg(long, value_name = "N", conflicts_with = "workload", value_parser = value_parser!(u32).range(..=i64::from(MAX_TOKENS)))]
    pub prefix_tokens: Option<u32>,
    /// How many different prefixes there are
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..))]
    pub prefixes: u64,
    /// Turns in a made chat, or the most to take from a file's [default: 1, or all; an agent's: until its context is full]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    pub turns: Option<u16>,
    /// The pause between an answer and the next turn: 2s, 1s-3s or 5s~15s [default: 0s; an agent's tool: 5s~15s]
    #[arg(long, value_name = "TIME")]
    pub think_time: Option<Pause>,
    /// Tokens in the output of an agent's tool [default: 2500~5000]
    #[arg(long, value_name = "LENGTH", requires = "agent")]
    pub tool_tokens: Option<Length>,
    /// The most tokens in an agent's context [default: 380000, or 95% of the model's if that is less]
    #[arg(long, value_name = "N", requires = "agent", value_parser = value_parser!(u32).range(1..=i64::from(MAX_TOKENS)))]
    pub context_tokens: Option<u32>,
    /// Tokens in the summary that replaces an agent's full context before --turns are over [default: 6000~2000]
    #[arg(long, value_name = "LENGTH", requires = "agent")]
    pub summary_tokens: Option<Length>,
    /// Multiplies the lengths of made prompts and of answers; shared prefixes stay shared
    #[arg(long, value_name = "F", default_value_t = 1.0, value_parser = positive)]
    pub length_scale: f64,
    /// Then cuts made prompts to this many tokens
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub max_prompt_tokens: Option<u32>,

    /// [default: concurrent with --concurrency, replay for a trace, poisson with --rate, else concurrent]
    #[arg(long, value_name = "HOW")]
    pub arrival: Option<Arrival>,
    /// Requests, or chats, a second; a replay is sped up or slowed to this mean
    #[arg(long, value_name = "F", value_parser = positive, conflicts_with = "concurrency")]
    pub rate: Option<f64>,
    /// Requests, or chats, at a time [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub concurrency: Option<u32>,
    /// For bursty: the deviation of the pauses over their mean, which is 1 for poisson
    #[arg(long, value_name = "F", default_value_t = 3.0, value_parser = positive)]
    pub burstiness: f64,
    /// Multiplies a replay's times, so that 10 is ten times slower
    #[arg(long, value_name = "F", value_parser = positive, conflicts_with_all = ["rate", "concurrency"])]
    pub time_scale: Option<f64>,
    /// Stop after this many requests; a file of prompts is repeated to reach it
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=super::MAX_REQUESTS))]
    pub requests: Option<u64>,
    /// Stop after this many whole chats
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=super::MAX_REQUESTS))]
    pub chats: Option<u64>,
    /// Begin no request, or chat, after this long
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    pub duration: Option<f64>,
    /// Selects lengths, words and arrivals
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,

    /// For a file whose times are plain numbers [default: ms in JSON, s in a table]
    #[arg(long, value_name = "UNIT")]
    pub time_unit: Option<TimeUnit>,
    /// For a file whose dates could be read either way
    #[arg(long, value_name = "ORDER")]
    pub date_order: Option<DateOrder>,
}

impl Options {
    /// Whether no file, count or duration says where the workload ends.
    pub fn is_open_ended(&self) -> bool {
        self.workload.is_none() && self.duration.is_none() && self.most_sessions().is_none()
    }

    /// A session has at least one request.
    pub(super) fn most_sessions(&self) -> Option<u64> {
        self.requests.into_iter().chain(self.chats).min()
    }
}
