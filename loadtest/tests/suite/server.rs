//! A server that follows the script in each prompt, over both protocols.
//!
//! It listens on a Unix socket, which delivers at once. The tests' clock is paused and moves only
//! when nothing else can, so their times do not depend on the machine.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use futures_util::stream::{self, BoxStream, StreamExt};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tandem_proto::v1::generate_event::Event;
use tandem_proto::v1::inference_server::{Inference, InferenceServer};
use tandem_proto::v1::*;
use tempfile::TempDir;
use tokio::net::UnixListener;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};

/// What every answer reports.
pub const PROMPT_TOKENS: u32 = 40;
pub const CACHED_TOKENS: u32 = 10;
const FIGURES: Figures = Figures {
    cached_tokens: CACHED_TOKENS,
    kv_bytes: 7,
    drafted_tokens: 0,
    accepted_tokens: 0,
    accept_length: 2.5,
    draft_time_share: 0.25,
    transfer_seconds: 1.5,
};

/// A script is words. `3:2` waits three seconds and sends two tokens. The others are `refuse`,
/// `late` (text with no token), `bare`, `fail`, `abort`, `complain`, `cut`, `garble`, and `stall`, which holds every stream for 40 seconds. An answer to a
/// script with none of those ends properly.
#[derive(Clone, Default)]
struct Scripts {
    stalled_until: Arc<Mutex<Option<Instant>>>,
    bodies: Arc<Mutex<Vec<Value>>>,
}

enum Step {
    Tokens {
        count: u32,
        so_far: u32,
    },
    Fail,
    Garble,
    /// Text that only HTTP has.
    Raw(&'static str),
    Late(Value),
    End(u32),
}

impl Scripts {
    fn follow(&self, script: &str) -> BoxStream<'static, Step> {
        let words = Vec::from_iter(script.split(' ').map(String::from).chain(["end".into()]));
        let state = (words.into_iter(), 0, Arc::clone(&self.stalled_until));
        let steps = stream::unfold(state, async |(mut words, mut so_far, stall)| {
            let step = loop {
                let word = words.next()?;
                match (&*word, word.split_once(':')) {
                    ("stall", _) => *stall.lock() = Some(Instant::now() + Duration::from_secs(40)),
                    ("fail", _) => break Step::Fail,
                    ("garble", _) => break Step::Garble,
                    ("abort", _) => {
                        break Step::Raw(
                            "data: {\"choices\": [{\"finish_reason\": \"abort\"}]}\n\n",
                        );
                    }
                    ("late", _) => {
                        let chunk = json!({"choices": [{"delta": {"content": "!"}}], "usage": {"completion_tokens": so_far}});
                        break Step::Late(chunk);
                    }
                    ("complain", _) => break Step::Raw("error: {\"message\": \"no slot\"}\n\n"),
                    ("cut", _) => return None,
                    ("end", _) => break Step::End(so_far),
                    (_, Some((seconds, count))) => {
                        sleep(Duration::from_secs(seconds.parse().unwrap())).await;
                        let until = stall.lock().unwrap_or_else(Instant::now);
                        sleep_until(until).await;
                        so_far += count.parse::<u32>().unwrap();
                        break Step::Tokens { count: count.parse().unwrap(), so_far };
                    }
                    _ => {}
                }
            };
            Some((step, (words, so_far, stall)))
        });
        steps.boxed()
    }

    fn over_http(&self, body: &[u8]) -> axum::response::Response {
        let body: Value = serde_json::from_slice(body).unwrap();
        self.bodies.lock().push(body.clone());
        let last = body["messages"]
            .as_array()
            .map_or(&body["prompt"], |all| &all[all.len() - 1]["content"]);
        if last == "refuse" {
            return (StatusCode::TOO_MANY_REQUESTS, r#"{"error": {"message": "<b>busy</b>"}}"#)
                .into_response();
        }
        if last == "bare" {
            return r#"{"error": "no model"}"#.into_response();
        }
        let counts = body["stream_options"]["continuous_usage_stats"] == true;
        let usage = |so_far| json!({"prompt_tokens": PROMPT_TOKENS, "completion_tokens": so_far, "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS}});
        let served = json!({"accept_length": 2.5, "draft_time_share": 0.25, "kv_bytes": 7, "transfer_seconds": 1.5});
        // Random words begin with a space, and are no script.
        let script = last.as_str().filter(|text| !text.starts_with(' ')).unwrap_or("1:8 late");
        let events = self.follow(script).map(move |step| match step {
            Step::Tokens { so_far, .. } => {
                let chunk = json!({"choices": [{"delta": {"content": "é"}, "finish_reason": null}], "usage": counts.then(|| usage(so_far))});
                format!(": waiting\r\n\r\ndata:{chunk}\r\n\r\n")
            }
            Step::Fail => "data: {\"error\": {\"message\": \"it broke\"}}\n\ndata: [DONE]\n\n".into(),
            Step::Late(chunk) => format!("data: {chunk}\n\n"),
            Step::Raw(text) => text.into(),
            Step::Garble => "data: {\"choices\n\n".into(),
            Step::End(all) => {
                let chunks = [json!({"choices": [{"delta": {}, "finish_reason": "stop", "tandem": served}]}), json!({"choices": [], "usage": usage(all)})];
                format!("data: {}\n\ndata: {}\n\ndata: [DONE]", chunks[0], chunks[1])
            }
        });
        // A role at once, as many servers send it, and every event in pieces.
        let role = stream::iter([
            r#"data: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}"#.to_owned()
                + "\n\n",
        ]);
        let pieces = role.chain(events).flat_map(|event| {
            stream::iter(Vec::from_iter(event.as_bytes().chunks(49).map(Bytes::copy_from_slice)))
        });
        Body::from_stream(pieces.map(Ok::<_, Status>)).into_response()
    }
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Inference for Scripts {
    type GenerateStreamStream = BoxStream<'static, Result<GenerateEvent, Status>>;

    async fn generate_stream(
        &self,
        request: Request<GenerateRequest>,
    ) -> Reply<Self::GenerateStreamStream> {
        let Some(generate_request::Prompt::Chat(chat)) = request.into_inner().prompt else {
            panic!("no chat")
        };
        self.bodies.lock().push(json!(chat.messages[0].content));
        if chat.messages[0].content == "refuse" {
            return Err(Status::resource_exhausted("<b>busy</b>"));
        }
        let events = self.follow(&chat.messages[0].content).map(|step| match step {
            Step::Tokens { count, .. } => Ok(Event::Delta(Delta {
                tokens: vec![Token::default(); count as usize],
                ..Default::default()
            })),
            Step::Fail => Err(Status::unavailable("it broke")),
            Step::Garble | Step::Raw(_) | Step::Late(_) => Err(Status::data_loss("garbled")),
            Step::End(completion_tokens) => Ok(Event::Finished(Finished {
                completion_tokens,
                figures: Some(FIGURES),
                ..Default::default()
            })),
        });
        let started = stream::iter([Ok(Event::Started(Started {
            prompt_tokens: PROMPT_TOKENS,
            ..Default::default()
        }))]);
        Ok(Response::new(
            started
                .chain(events)
                .map(|event| Ok(GenerateEvent { event: Some(event?), answer: 0 }))
                .boxed(),
        ))
    }

    async fn list_models(&self, _: Request<ListModelsRequest>) -> Reply<ListModelsResponse> {
        Ok(Response::new(ListModelsResponse {
            models: vec![Model { name: "scripted".into(), context: 4096 }],
        }))
    }

    async fn generate(&self, _: Request<GenerateRequest>) -> Reply<GenerateResponse> {
        Err(Status::unimplemented("a load test streams"))
    }

    async fn tokenize(&self, _: Request<TokenizeRequest>) -> Reply<TokenizeResponse> {
        Err(Status::unimplemented("a load test streams"))
    }

    async fn detokenize(&self, _: Request<DetokenizeRequest>) -> Reply<DetokenizeResponse> {
        Err(Status::unimplemented("a load test streams"))
    }
}

pub struct Server {
    /// The flags that name it, for HTTP and for gRPC.
    pub flags: [String; 2],
    /// Of the requests over HTTP, and the scripts of those over gRPC.
    pub bodies: Arc<Mutex<Vec<Value>>>,
    _held: (TempDir, JoinSet<()>),
}

impl Server {
    pub fn start() -> Self {
        Self::with(tonic::transport::Server::builder())
    }

    pub fn with(mut transport: tonic::transport::Server) -> Self {
        let folder = TempDir::new().unwrap();
        let scripts = Scripts::default();
        let mut tasks = JoinSet::new();
        let paths = ["http", "grpc"].map(|name| folder.path().join(name));
        let [http, grpc] = paths.each_ref().map(|path| UnixListener::bind(path).unwrap());
        let bodies = Arc::clone(&scripts.bodies);
        let for_http = scripts.clone();
        let answer = post(move |body: Bytes| std::future::ready(for_http.over_http(&body)));
        let routes = axum::Router::new()
            .route("/v1/models", get(r#"{"data": [{"id": "scripted", "max_model_len": 4096}]}"#));
        let routes =
            routes.route("/v1/chat/completions", answer.clone()).route("/v1/completions", answer);
        tasks.spawn(async { axum::serve(http, routes).await.unwrap() });
        let server = transport.add_service(InferenceServer::new(scripts));
        tasks.spawn(async {
            server.serve_with_incoming(UnixListenerStream::new(grpc)).await.unwrap()
        });
        // A paused clock jumps to the next timer even while bytes wait in a socket.
        tasks.spawn(async {
            loop {
                sleep(Duration::from_millis(1)).await;
            }
        });
        let flags = [
            format!("--url unix://{}", paths[0].display()),
            format!("--router unix://{}", paths[1].display()),
        ];
        Self { flags, bodies, _held: (folder, tasks) }
    }
}
