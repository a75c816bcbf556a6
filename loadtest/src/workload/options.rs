//! The flags that describe a workload.

use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};

use crate::units::{Length, MAX_TOKENS, positive, seconds};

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
    /// Tokens in a made prompt: 200, 100-300 (even) or 200~80 (log-normal) [default: 256]
    #[arg(long, value_name = "LENGTH", conflicts_with = "workload")]
    pub prompt_tokens: Option<Length>,
    /// Tokens in an answer whose length the file does not give
    #[arg(long, value_name = "LENGTH", default_value = "128")]
    pub output_tokens: Length,
    /// Tokens of a shared prefix before each made prompt
    #[arg(long, value_name = "N", conflicts_with = "workload", value_parser = value_parser!(u32).range(..=i64::from(MAX_TOKENS)))]
    pub prefix_tokens: Option<u32>,
    /// How many different prefixes there are
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..))]
    pub prefixes: u64,
    /// Turns in a made chat, or the most to take from a file's [default: 1, or all]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    pub turns: Option<u16>,
    /// The pause between an answer and the next turn
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = seconds)]
    pub think_time: f64,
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
