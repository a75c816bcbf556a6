//! Any server with OpenAI's API.

use std::time::Duration;

use reqwest::{Method, RequestBuilder, Response, Url};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tandem_security::Credentials;

use super::request::{Ask, Ending, Listed, OnChunk, Options, Prompt, root_cause};
use crate::Error;
use crate::record::{Failure, Served};

const PATIENCE: Duration = Duration::from_secs(10);
/// The most of one event, or of a body that is no stream, that is kept.
const MAX_BYTES: usize = 4 << 20;

pub struct OpenAi {
    http: reqwest::Client,
    base: Url,
    key: Option<String>,
    pub shown: String,
}

/// The parts of a chunk that tell of its tokens.
#[derive(Deserialize)]
struct Chunk {
    choices: Option<Vec<Choice>>,
    usage: Option<Usage>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Choice {
    text: Option<String>,
    delta: Option<Delta>,
    finish_reason: Option<Value>,
    tandem: Option<Served>,
}

#[derive(Default, Deserialize)]
struct Delta {
    content: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<IgnoredAny>>,
}

#[derive(Deserialize)]
struct Usage {
    prompt_tokens: Option<u64>,
    completion_tokens: Option<u64>,
    prompt_tokens_details: Option<Details>,
}

#[derive(Deserialize)]
struct Details {
    cached_tokens: Option<u64>,
}

fn broken(error: reqwest::Error) -> Failure {
    Failure::new(if error.is_connect() { "connection" } else { "cut off" }, root_cause(&error))
}

fn message_of(error: &Value) -> String {
    error["message"].as_str().or(error.as_str()).map_or_else(|| error.to_string(), String::from)
}

async fn body(mut response: Response) -> Vec<u8> {
    let mut body = Vec::new();
    while let (true, Ok(Some(bytes))) = (body.len() < MAX_BYTES, response.chunk().await) {
        body.extend(bytes);
    }
    body
}

async fn refusal(response: Response) -> Failure {
    let kind = format!("HTTP {}", response.status().as_u16());
    let body = body(response).await;
    match serde_json::from_slice::<Value>(&body) {
        Ok(json) => Failure::new(kind, message_of(json.get("error").unwrap_or(&json))),
        Err(_) => Failure::new(kind, String::from_utf8_lossy(&body)),
    }
}

impl OpenAi {
    /// `url` may lack its scheme or its `/v1`, may name a route, or may be `unix://` and a socket.
    pub fn new(url: &str, credentials: &Credentials) -> Result<Self, Error> {
        let key = credentials.api_key.clone();
        let wrong = |cause: String| {
            Error(format!("--url is not usable: {cause}; give it as http://HOST:PORT/v1"))
        };
        let mut builder = reqwest::Client::builder().no_proxy();
        let socket = url.strip_prefix("unix://");
        let full = match socket {
            Some(_) => "http://localhost".into(),
            None => credentials.url(url),
        };
        let mut base = Url::parse(&full).map_err(|error| wrong(error.to_string()))?;
        let path = base
            .path()
            .trim_end_matches('/')
            .trim_end_matches("/completions")
            .trim_end_matches("/chat")
            .to_owned();
        base.set_path(if path.is_empty() { "/v1" } else { &path });
        if let Some(socket) = socket {
            builder = builder.unix_socket(socket);
        }
        if base.scheme() != "https" {
            builder = builder.tls_certs_only([]);
        } else if let Some(roots) = credentials.roots().map_err(|error| Error(error.to_string()))? {
            let roots = reqwest::Certificate::from_pem_bundle(roots.as_bytes());
            builder = builder.tls_certs_only(roots.map_err(|error| wrong(root_cause(&error)))?);
        }
        let shown = socket
            .map_or_else(|| base.origin().ascii_serialization() + base.path(), |_| url.into());
        Ok(Self {
            http: builder.build().map_err(|error| wrong(root_cause(&error)))?,
            base,
            key,
            shown,
        })
    }

    fn request(&self, method: Method, route: &str) -> RequestBuilder {
        let mut url = self.base.clone();
        url.set_path(&format!("{}/{route}", self.base.path()));
        self.key.iter().fold(self.http.request(method, url), RequestBuilder::bearer_auth)
    }

    /// Unless the list is `needed`, any answer shows that the server is there.
    pub async fn models(&self, needed: bool) -> Result<Vec<Listed>, Error> {
        let response = self.request(Method::GET, "models").timeout(PATIENCE).send().await.map_err(
            |error| {
                Error(format!(
                    "cannot reach {}: {}; start the server, or correct --url",
                    self.shown,
                    root_cause(&error)
                ))
            },
        )?;
        if needed && !response.status().is_success() {
            let Failure { kind, message } = refusal(response).await;
            return Err(Error(format!(
                "{} does not list its models ({kind}: {message:?}); correct --url or --api-key, or give --model",
                self.shown
            )));
        }
        let listed: Value = serde_json::from_slice(&body(response).await).unwrap_or_default();
        let model = |model: &Value| {
            let context = model["max_model_len"].as_u64().and_then(|tokens| tokens.try_into().ok());
            Some(Listed { name: model["id"].as_str()?.into(), context })
        };
        Ok(listed["data"].as_array().into_iter().flatten().filter_map(model).collect())
    }

    pub async fn send(
        &self,
        options: &Options,
        model: &str,
        ask: Ask<'_>,
        on_chunk: OnChunk<'_>,
    ) -> Result<Ending, Failure> {
        let (route, body) = request_body(options, model, ask);
        let request = self.request(Method::POST, route).header("content-type", "application/json");
        let mut response = request.body(body).send().await.map_err(broken)?;
        if !response.status().is_success() {
            return Err(refusal(response).await);
        }
        let mut stream = Stream::default();
        let mut line = Vec::new();
        while let Some(bytes) = response.chunk().await.map_err(broken)? {
            for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
                line.extend(piece);
                if line.ends_with(b"\n") {
                    stream.read(&line, on_chunk)?;
                    line.clear();
                } else if line.len() > MAX_BYTES {
                    return Err(Failure::new("bad response", "an event has no end"));
                }
            }
        }
        // A last line that lacks its end counts only if it is whole.
        if let Err(failure) = stream.read(&line, on_chunk)
            && failure.kind != "bad response"
        {
            return Err(failure);
        }
        stream
            .has_finished
            .then_some(stream.ending)
            .ok_or_else(|| Failure::new("cut off", "the stream ended before the answer"))
    }
}

fn request_body(options: &Options, model: &str, ask: Ask<'_>) -> (&'static str, String) {
    let mut body = json!({
        "model": model,
        "max_tokens": ask.max_tokens,
        "temperature": options.temperature,
        "seed": ask.seed,
        "stream": true,
        "stream_options": {"include_usage": true},
    });
    if !options.plain_api {
        // With it, each chunk tells how many tokens it has.
        body["stream_options"]["continuous_usage_stats"] = true.into();
        body["ignore_eos"] = ask.is_exact.into();
        body["cache_salt"] = ask.cache_salt.into();
    }
    ask.fields.iter().for_each(|(name, value)| body[name] = value.clone());
    let (route, name, prompt) = match ask.prompt {
        Prompt::Text(text) => ("completions", "prompt", text.into()),
        Prompt::Messages(messages) => ("chat/completions", "messages", messages.into()),
    };
    body[name] = prompt;
    (route, body.to_string())
}

#[derive(Default)]
struct Stream {
    ending: Ending,
    /// Tokens passed on so far.
    counted: u64,
    /// Whether a chunk before the last has told how many there were.
    is_counting: bool,
    has_finished: bool,
}

impl Stream {
    /// Takes one line. A chunk with only a role has no token.
    fn read(&mut self, line: &[u8], on_chunk: OnChunk<'_>) -> Result<(), Failure> {
        // Some servers give an error a field of its own, or send it in place of the stream.
        let bare = serde_json::from_slice::<Value>;
        if let Some(text) = line.strip_prefix(b"error:") {
            let error = bare(text).unwrap_or_else(|_| String::from_utf8_lossy(text).trim().into());
            return Err(Failure::new("error in stream", message_of(&error)));
        } else if let Some(Ok(json)) = line.starts_with(b"{").then(|| bare(line)) {
            return Err(Failure::new("no stream", message_of(json.get("error").unwrap_or(&json))));
        }
        let data = match line.strip_prefix(b"data:").map(<[u8]>::trim_ascii) {
            None | Some(b"") => return Ok(()),
            Some(b"[DONE]") => {
                self.has_finished = true;
                return Ok(());
            }
            Some(data) => data,
        };
        let Chunk { choices, usage, error } =
            serde_json::from_slice(data).map_err(|error| Failure::new("bad response", error))?;
        if let Some(error) = error {
            return Err(Failure::new("error in stream", message_of(&error)));
        }
        let so_far = usage.as_ref().and_then(|usage| usage.completion_tokens);
        if let Some(usage) = usage {
            self.ending.prompt_tokens = usage.prompt_tokens;
            self.ending.output_tokens = so_far;
            self.ending.cached_tokens =
                usage.prompt_tokens_details.and_then(|details| details.cached_tokens);
        }
        let Some(Choice { text, delta, finish_reason, tandem }) =
            choices.into_iter().flatten().next()
        else {
            return Ok(());
        };
        self.ending.served = tandem.or(self.ending.served);
        if let Some(reason @ ("abort" | "error")) = finish_reason.as_ref().and_then(Value::as_str) {
            return Err(Failure::new("error in stream", format!("finish_reason is {reason}")));
        }
        self.has_finished |= finish_reason.is_some();
        self.is_counting |= so_far.is_some() && !self.has_finished;
        let Delta { content, reasoning, reasoning_content, tool_calls } = delta.unwrap_or_default();
        let text = text.as_deref().or(content.as_deref()).unwrap_or_default();
        let has_output = !text.is_empty()
            || [reasoning, reasoning_content].iter().flatten().any(|thought| !thought.is_empty())
            || tool_calls.is_some_and(|calls| !calls.is_empty());
        // A total that comes only with the end says nothing of the chunk that brings it.
        let tokens = match so_far {
            Some(total) if has_output || self.is_counting => total.saturating_sub(self.counted),
            _ => has_output.into(),
        };
        self.counted += tokens;
        on_chunk(tokens, text);
        Ok(())
    }
}
