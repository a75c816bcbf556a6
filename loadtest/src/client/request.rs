//! What the clients of both protocols take and give.

use clap::{Args, ValueEnum};
use serde_json::{Map, Value};
use tandem_security::Credentials;

use crate::record::Served;

/// Which of OpenAI's two APIs a prompt goes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Api {
    /// Completions for random words, whose length is then exact, and chat for the rest
    Auto,
    /// Always through the chat template
    Chat,
    /// Never
    Completions,
}

/// A server, as flags.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Server")]
#[group(id = "server")]
pub struct Options {
    /// Tandem's gRPC address
    #[arg(long, value_name = "URL", default_value = "127.0.0.1:50051")]
    pub router: String,
    /// Or the base URL of any OpenAI-compatible server, such as http://127.0.0.1:8000/v1
    #[arg(long, value_name = "URL")]
    pub url: Option<String>,
    /// The model's name [default: the server's only one]
    #[arg(long)]
    pub model: Option<String>,
    /// What lets the test in
    #[command(flatten)]
    pub credentials: Credentials,
    /// How prompts are sent
    #[arg(long, default_value = "auto")]
    pub api: Api,
    /// For requests that do not set their own
    #[arg(long, value_name = "F", default_value_t = 0.0)]
    pub temperature: f32,
    /// Make every answer as long as its limit, as those of traces and random words are
    #[arg(long)]
    pub ignore_eos: bool,
    /// Send --url only fields that OpenAI knows; answers may then end early
    #[arg(long, conflicts_with = "ignore_eos")]
    pub plain_api: bool,
}

/// A model as its server lists it.
pub(crate) struct Listed {
    pub name: String,
    pub context: Option<u32>,
}

pub(crate) enum Prompt<'a> {
    Text(&'a str),
    Messages(&'a [Value]),
}

pub(crate) struct Ask<'a> {
    pub prompt: Prompt<'a>,
    pub max_tokens: u32,
    pub is_exact: bool,
    pub seed: u64,
    pub cache_salt: &'a str,
    pub fields: &'a Map<String, Value>,
}

/// What a server says of a whole answer.
#[derive(Default)]
pub(crate) struct Ending {
    pub prompt_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    pub served: Option<Served>,
}

/// Called for each chunk, with the number of its tokens and its text. Text may come after its tokens.
pub(crate) type OnChunk<'a> = &'a mut (dyn FnMut(u64, &str) + Send);

/// The innermost cause of an error, which is the one that says something.
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}
