//! Sends one request to a server, and tells when its tokens come.

mod grpc;
mod openai;
mod request;

pub use self::request::{Api, Options};
pub(crate) use self::request::{Ask, Prompt};
use self::request::{Ending, OnChunk};
use crate::record::Failure;
use crate::workload::Description;
use crate::{Error, Result};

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
    /// The most tokens in one of its requests, if the server says.
    pub context: Option<u32>,
    protocol: Protocol,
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
        let names = Vec::from_iter(models.iter().map(|model| model.name.clone()));
        let model = match (&options.model, &names[..]) {
            (Some(model), _) | (None, [model]) => model.clone(),
            (None, []) => {
                return Err(Error(format!(
                    "{server} lists no model; start a node, or give --model"
                )));
            }
            (None, _) => {
                return Err(Error(format!(
                    "{server} has several models; give --model one of {names:?}"
                )));
            }
        };
        let context = models.iter().find(|one| one.name == model).and_then(|one| one.context);
        Ok(Self { options, server, model, context, protocol })
    }

    pub(crate) async fn send(
        &self,
        ask: Ask<'_>,
        on_chunk: OnChunk<'_>,
    ) -> std::result::Result<Ending, Failure> {
        match &self.protocol {
            Protocol::Grpc(server) => server.send(&self.options, &self.model, ask, on_chunk).await,
            Protocol::OpenAi(server) => {
                server.send(&self.options, &self.model, ask, on_chunk).await
            }
        }
    }
}
