//! The HTTP front: OpenAI's API, with the extensions that vLLM's clients use.

mod chat;
mod error;
mod fields;
mod reply;
mod request;
mod stream;

use std::time::{Duration, SystemTime};

use axum::body::Body;
use axum::extract::{Extension, Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use serde_json::{Value, json};
use tandem_proto::v1::{DetokenizeRequest, Model, TokenizeRequest, tokenize_request};
use tandem_telemetry::METRICS_TYPE;
use tandem_trust::{Access, Door};
use tonic::Status;

pub use self::error::Failure;
use self::fields::Fields;
use self::request::Api;
use crate::guard::Call;
use crate::limits::{MAX_REQUEST_BYTES, parse_json, read_body};
use crate::observation::Observation;
use crate::service::{HEAVY_BYTES, Service};

/// About what a token takes in an answer that lists it.
const LISTED_TOKEN_BYTES: usize = 100;

#[derive(Clone)]
struct Front {
    service: Service,
    keep_alive: Duration,
    started: u64,
}

type Outcome = Result<Response, Failure>;

pub async fn serve((door, access): (Door, Access), service: Service, keep_alive: Duration) {
    let closed = service.closing.shut.clone().cancelled_owned();
    let generating =
        |api| post(move |State(front), Extension(call), body| generate(front, call, api, body));
    let routes = axum::Router::new()
        .route("/v1/chat/completions", generating(Api::Chat))
        .route("/v1/completions", generating(Api::Completions))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(describe_model))
        .route("/tokenize", post(tokenize))
        .route("/detokenize", post(detokenize))
        .route("/health", get(health))
        .route("/live", get(live))
        .route("/metrics", get(metrics))
        .fallback(async |uri: Uri| {
            let message =
                format!("there is no route {}; a client's base URL ends in /v1", uri.path());
            Failure::new(StatusCode::NOT_FOUND, message)
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            Failure::new(
                StatusCode::METHOD_NOT_ALLOWED,
                format!("{} does not take {method}", uri.path()),
            )
        })
        .layer(axum::middleware::from_fn_with_state((access, service.clone()), crate::guard::http))
        .with_state(Front { service, keep_alive, started: now() });
    if let Err(error) = axum::serve(door, routes).with_graceful_shutdown(closed).await {
        tracing::error!("the HTTP server failed: {error}");
    }
}

/// Seconds since 1970.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn json_response(text: String) -> Response {
    ([(CONTENT_TYPE, "application/json")], text).into_response()
}

impl Front {
    /// Does light work at once, and heavy work on another thread.
    async fn work<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        if bytes < HEAVY_BYTES { work() } else { self.service.aside(bytes, work).await }
    }

    /// Reads a JSON body, all of whose fields `read` has to take.
    async fn read<T: Send + 'static>(
        &self,
        body: Body,
        read: impl FnOnce(&mut Fields) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        let body = read_body(body, MAX_REQUEST_BYTES).await?;
        let _queued = self.service.take_in(body.len())?;
        let parse = self.work(body.len(), move || {
            let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body);
            Fields::whole(parse_json(text, None)?, String::new(), read)
        });
        parse.await
    }

    fn model_json(&self, Model { name, context }: Model) -> Value {
        json!({"id": name, "object": "model", "created": self.started, "owned_by": "tandem", "max_model_len": context})
    }
}

async fn generate(front: Front, call: Call, api: Api, body: Body) -> Outcome {
    let observation = Observation::begin(&front.service.meters, &call, api == Api::Chat);
    let directory = front.service.directory.clone();
    let read = front.read(body, move |fields| request::read(fields, api, &directory)).await;
    let (message, options) = read.inspect_err(|status| observation.note_fault(status))?;
    let (names, rivals) = (options.names, message.top_logprobs as usize);
    let failed = move |status| Failure::renamed(&status, names);
    let running =
        front.service.generate((call.caller, observation), message).await.map_err(failed)?;
    if options.streams {
        return stream::respond(running, options, front.keep_alive).await.map_err(failed);
    }
    let choices = running.choices;
    let answers = running.gather(options.has_logprobs || options.has_ids).await.map_err(failed)?;
    let bytes = answers.iter().map(|answer| {
        let listed = (answer.tokens.len() + answer.prompt_logprobs.len()) * (1 + rivals);
        answer.text.len() + listed * LISTED_TOKEN_BYTES
    });
    Ok(json_response(
        front.work(bytes.sum(), move || Ok(reply::whole(answers, choices, options))).await?,
    ))
}

async fn list_models(State(front): State<Front>) -> Response {
    let models = front.service.directory.models().into_iter().map(|model| front.model_json(model));
    json_response(json!({"object": "list", "data": Value::from_iter(models)}).to_string())
}

async fn describe_model(State(front): State<Front>, Path(name): Path<String>) -> Outcome {
    let context = front.service.directory.serving(&name)?.0.info.limits.context as u32;
    Ok(json_response(front.model_json(Model { name, context }).to_string()))
}

async fn tokenize(State(front): State<Front>, body: Body) -> Outcome {
    let message = front.read(body, |fields| {
        let prompt = match fields.has("messages") {
            true => tokenize_request::Prompt::Chat(chat::read(fields, None)?),
            false => tokenize_request::Prompt::Text(fields.require("prompt")?),
        };
        fields.only("return_token_strs", &json!(false), "use /detokenize")?;
        let model = fields.take("model")?.unwrap_or_default();
        Ok(TokenizeRequest {
            model,
            prompt: Some(prompt),
            add_special_tokens: fields.take("add_special_tokens")?,
        })
    });
    let tokenized = front.service.tokenize(message.await?).await;
    let tokenized = tokenized.map_err(|status| Failure::renamed(&status, Default::default()))?;
    let text = front.work(tokenized.ids.len(), move || {
        Ok(json!({"count": tokenized.ids.len(), "max_model_len": tokenized.context, "tokens": tokenized.ids}).to_string())
    });
    Ok(json_response(text.await?))
}

async fn detokenize(State(front): State<Front>, body: Body) -> Outcome {
    let message = front.read(body, |fields| {
        Ok(DetokenizeRequest {
            model: fields.take("model")?.unwrap_or_default(),
            ids: fields.require("tokens")?,
        })
    });
    let text = front.service.detokenize(message.await?).await;
    let text = text.map_err(|status| Failure::renamed(&status, Default::default()))?;
    Ok(json_response(
        front.work(text.len(), move || Ok(json!({"prompt": text}).to_string())).await?,
    ))
}

async fn health(State(front): State<Front>) -> Outcome {
    front.service.health()?;
    Ok(json_response(json!({"status": "ok"}).to_string()))
}

async fn live(State(front): State<Front>) -> Outcome {
    match front.service.vitals.fault() {
        Some(fault) => Err(Status::unavailable(fault).into()),
        None => Ok(json_response(json!({"status": "ok"}).to_string())),
    }
}

async fn metrics(State(front): State<Front>) -> Response {
    ([(CONTENT_TYPE, METRICS_TYPE)], front.service.vitals.metrics()).into_response()
}
