//! The flags of `distill`.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueEnum, value_parser};
use tandem_distill::{DraftKind, Opening};
use tandem_launch::flags::{Hardware, Precision, count, size, time};

fn run_time(text: &str) -> Result<Duration, &'static str> {
    Some(time(text)?).filter(|time| time.as_secs() >= 5).ok_or("give 5s or more, such as 30m")
}

fn model(text: &str) -> Result<String, &'static str> {
    let name = Some(text.into()).filter(|_| !["lookup", "none", "mtp"].contains(&text));
    name.ok_or("only a separate model can be tuned; leave out --draft to make a new one")
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Eagle3,
    Dspark,
}

#[derive(Args)]
#[allow(missing_docs, reason = "clap would show doc comments as help")]
pub struct Distill {
    /// The target, as on a node [default: HuggingFaceTB/SmolLM2-1.7B-Instruct]
    #[arg(long)]
    pub model: Option<String>,
    /// Prompts like those that it will serve: JSON Lines, ShareGPT or an OpenAI batch
    #[arg(long, value_name = "FILE")]
    pub prompts: PathBuf,
    /// The folder for the draft
    #[arg(long, value_name = "DIR", value_parser = NonEmptyStringValueParser::new())]
    pub out: String,
    /// The most that the whole run takes, downloads aside
    #[arg(long, value_name = "TIME", default_value = "30m", value_parser = run_time)]
    pub time: Duration,
    /// A small model or an EAGLE-3 draft to tune [default: make a new draft]
    #[arg(long, value_parser = model)]
    pub draft: Option<String>,
    /// The kind of a new draft; eagle3 measured faster for the same training time
    #[arg(long, default_value = "eagle3", conflicts_with = "draft")]
    kind: Kind,
    /// Tokens that a new draft can propose [default: enough for 99% of the answers, from 4096 to 16384]
    #[arg(long, value_name = "N", conflicts_with = "draft", value_parser = count(32..=1 << 24))]
    pub vocab: Option<usize>,
    /// The most tokens in an answer whose length the file does not give
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u32).range(8..=2048))]
    pub max_tokens: u32,
    /// Go on with the run in --out that was cut short, for what is left of --time
    #[arg(long, conflicts_with = "overwrite")]
    pub resume: bool,
    /// Replace what an earlier run wrote to --out
    #[arg(long)]
    pub overwrite: bool,
    /// As on a node
    #[arg(long, value_name = "REV", help_heading = "Model and device")]
    pub hub_revision: Option<String>,
    /// As on a node
    #[arg(long, value_name = "FILE", help_heading = "Model and device")]
    pub chat_template: Option<PathBuf>,
    /// As on a node
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Model and device")]
    pub kv_memory: Option<ByteSize>,
    #[command(flatten, next_help_heading = "Model and device")]
    pub precision: Precision,
    #[command(flatten)]
    pub hardware: Hardware,
}

impl Distill {
    /// What to make, unless a draft is tuned.
    pub fn kind(&self) -> DraftKind {
        match self.kind {
            Kind::Eagle3 => DraftKind::Eagle3,
            Kind::Dspark => DraftKind::Dspark,
        }
    }

    /// What to do with a folder that is not empty.
    pub fn opening(&self) -> Opening {
        match (self.resume, self.overwrite) {
            (true, _) => Opening::Resume,
            (_, true) => Opening::Overwrite,
            _ => Opening::New,
        }
    }
}
