//! Sends one request to a server, and tells when its tokens come.

mod grpc;
mod openai;

use clap::{Args, ValueEnum};
use serde_json::{Map, Value};
use tandem_security::Credentials;

use crate::record::{Failure, Served};
use crate::workload::Description;
use crate::{Error, Result};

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

pub(crate) enum Prompt<'a> {
    Text(&'a str),
    Messages(&'a [Value]),
}

pub(crate) struct Ask<'a> {
    pub prompt: Prompt<'a>,
    pub max_tokens: u32,
    pub is_exact: bool,
    pub seed: u64,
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

/// Called for each chunk that has tokens, with their number and their text.
pub(crate) type OnChunk<'a> = &'a mut (dyn FnMut(u64, &str) + Send);

enum Protocol {
    Grpc(grpc::Grpc),
    OpenAi(openai::OpenAi),
}

/// A server that has answered.
pub struct Client {
    pub(crate) options: Options,
    /// Its address, without any password.
    pub server: String,
    /// The model that is tested.
    pub model: String,
    protocol: Protocol,
}

/// The innermost cause of an error, which is the one that says something.
fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

impl Client {
    /// Checks that the server is there, and that it can be sent this workload.
    pub async fn connect(options: Options, workload: &Description) -> Result<Self> {
        let (server, protocol, models) = match &options.url {
            Some(url) => {
                let server = openai::OpenAi::new(url, &options.credentials)?;
                let models = server.models(options.model.is_none()).await?;
                (server.shown.clone(), Protocol::OpenAi(server), models)
            }
            None => {
                if let Some(field) =
                    workload.fields.iter().find(|field| !grpc::FIELDS.contains(&field.as_str()))
                {
                    return Err(Error(format!(
                        "the workload sets {field:?}, which is sent over HTTP only; give --url"
                    )));
                }
                let (server, models) =
                    grpc::Grpc::connect(&options.router, &options.credentials).await?;
                (format!("{} (gRPC)", options.router), Protocol::Grpc(server), models)
            }
        };
        let model = match (&options.model, &models[..]) {
            (Some(model), _) | (None, [model]) => model.clone(),
            (None, []) => {
                return Err(Error(format!(
                    "{server} lists no model; start a node, or give --model"
                )));
            }
            (None, _) => {
                return Err(Error(format!(
                    "{server} has several models; give --model one of {models:?}"
                )));
            }
        };
        Ok(Self { options, server, model, protocol })
    }

    pub(crate) async fn send(
        &self,
        ask: Ask<'_>,
        on_chunk: OnChunk<'_>,
    ) -> std::result::Result<Ending, Failure> {
        match &self.protocol {
            Protocol::Grpc(server) => server.send(self, ask, on_chunk).await,
            Protocol::OpenAi(server) => server.send(self, ask, on_chunk).await,
        }
    }
}
