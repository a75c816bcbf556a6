//! Tandem's own API.

use std::time::Duration;

use tandem_proto::v1::generate_event::Event;
use tandem_proto::v1::generate_request;
use tandem_proto::v1::inference_client::InferenceClient;
use tandem_proto::v1::{Chat, GenerateRequest, ListModelsRequest, Message, Sampling};
use tandem_security::{Credentials, Signed, resend_until_taken};
use tonic::Status;

use super::request::{Ask, Ending, Listed, OnChunk, Options, Prompt, root_cause};
use crate::Error;
use crate::record::{Failure, Served};
use crate::workload::content;

/// The fields of a workload's requests that are passed on.
pub const FIELDS: [&str; 3] = ["temperature", "top_p", "seed"];
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Grpc(InferenceClient<Signed>);

/// A status with a source comes from the connection, not from the server.
fn failure(status: Status) -> Failure {
    match std::error::Error::source(&status) {
        Some(source) => Failure::new("connection", root_cause(source)),
        None => Failure::new(format!("gRPC {:?}", status.code()), status.message()),
    }
}

impl Grpc {
    /// Also returns the models.
    pub async fn connect(
        router: &str,
        credentials: &Credentials,
    ) -> Result<(Self, Vec<Listed>), Error> {
        let ask = async {
            // No stream may wait for the window of the connection that they all share.
            let channel =
                credentials.connect(router, |e| e.initial_connection_window_size(1 << 30));
            let channel = channel.await.map_err(|error| error.to_string())?;
            let client = InferenceClient::new(channel.map_err(|error| root_cause(&error))?);
            let list = || async { client.clone().list_models(ListModelsRequest {}).await };
            let listed =
                resend_until_taken(list).await.map_err(|status| failure(status).message)?;
            let models = listed.into_inner().models.into_iter().map(|model| Listed {
                name: model.name,
                context: Some(model.context).filter(|context| *context > 0),
            });
            Ok((Self(client), models.collect()))
        };
        let answer = tokio::time::timeout(PATIENCE, ask)
            .await
            .unwrap_or(Err("it does not answer".to_owned()));
        answer.map_err(|cause| Error(format!("cannot reach a router at {router}: {cause}; start one with `tandem up`, correct --router, --api-key or --tls-ca, or give --url")))
    }

    pub async fn send(
        &self,
        options: &Options,
        model: &str,
        ask: Ask<'_>,
        on_chunk: OnChunk<'_>,
    ) -> Result<Ending, Failure> {
        let message = |message: &serde_json::Value| Message {
            role: message["role"].as_str().unwrap_or_default().into(),
            content: content(message),
            ..Default::default()
        };
        let number = |name: &str| Some(ask.fields.get(name)?.as_f64()? as f32);
        let temperature = number("temperature").or(Some(options.temperature));
        let request = || GenerateRequest {
            model: model.into(),
            prompt: Some(match ask.prompt {
                Prompt::Text(text) => generate_request::Prompt::Text(text.into()),
                Prompt::Messages(all) => generate_request::Prompt::Chat(Chat {
                    messages: all.iter().map(message).collect(),
                    ..Default::default()
                }),
            }),
            max_tokens: Some(ask.max_tokens),
            sampling: Some(Sampling { temperature, top_p: number("top_p"), ..Default::default() }),
            seed: ask.fields.get("seed").and_then(|seed| seed.as_u64()).or(Some(ask.seed)),
            ignore_eos: ask.is_exact,
            cache_salt: ask.cache_salt.into(),
            ..Default::default()
        };
        let generate = || async { self.0.clone().generate_stream(request()).await };
        let mut events = resend_until_taken(generate).await.map_err(failure)?.into_inner();
        let mut ending = Ending::default();
        while let Some(event) = events.message().await.map_err(failure)? {
            match event.event {
                Some(Event::Started(started)) => {
                    ending.prompt_tokens = Some(started.prompt_tokens.into())
                }
                Some(Event::Delta(delta)) => on_chunk(delta.tokens.len() as u64, &delta.text),
                Some(Event::Finished(finished)) => {
                    let figures = finished.figures.unwrap_or_default();
                    let tandem_proto::v1::Figures {
                        accept_length,
                        draft_time_share,
                        kv_bytes,
                        transfer_seconds,
                        ..
                    } = figures;
                    ending.served = Some(Served {
                        accept_length,
                        draft_time_share,
                        kv_bytes,
                        transfer_seconds,
                    });
                    ending.cached_tokens = Some(figures.cached_tokens.into());
                    ending.output_tokens = Some(finished.completion_tokens.into());
                }
                _ => {}
            }
        }
        ending
            .served
            .map(|_| ending)
            .ok_or_else(|| Failure::new("cut off", "the stream ended before the answer"))
    }
}
