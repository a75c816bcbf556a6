//! Errors over HTTP, in OpenAI's body or in Anthropic's.

use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::error::{ErrorKind, RouterError};

/// What this request called the parameters that have several names.
#[derive(Clone, Copy)]
pub struct Names {
    pub prompt: &'static str,
    pub messages: &'static str,
    pub max_tokens: &'static str,
    pub stop: &'static str,
    pub reasoning_effort: &'static str,
    pub top_logprobs: &'static str,
    pub structure: &'static str,
}

impl Default for Names {
    fn default() -> Self {
        Self {
            prompt: "prompt",
            messages: "messages",
            max_tokens: "max_tokens",
            stop: "stop",
            reasoning_effort: "reasoning_effort",
            top_logprobs: "logprobs",
            structure: "response_format",
        }
    }
}

impl Names {
    /// What the request called this field of the `tandem.v1` message.
    pub fn of(self, param: &str) -> &str {
        match param {
            "prompt" => self.prompt,
            "messages" => self.messages,
            "max_tokens" => self.max_tokens,
            "stop" => self.stop,
            "reasoning_effort" => self.reasoning_effort,
            "top_logprobs" => self.top_logprobs,
            "structure" => self.structure,
            "template_variables" => "chat_template_kwargs",
            "allowed_tools" => "tool_choice",
            "ids" => "tokens",
            param => param,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ErrorFormat {
    OpenAi,
    Anthropic,
}

impl ErrorFormat {
    /// What the client of a request can read, whether or not its route exists.
    pub fn of(request: &Request) -> Self {
        let is_anthropic = request.uri().path().starts_with("/v1/messages")
            || request.headers().contains_key("anthropic-version");
        if is_anthropic { Self::Anthropic } else { Self::OpenAi }
    }
}

/// An error as HTTP has it.
pub struct Failure {
    pub status: StatusCode,
    pub error: RouterError,
    format: ErrorFormat,
}

impl Failure {
    /// For a request that reached no route.
    pub fn new(status: StatusCode, message: String) -> Self {
        Self { status, error: ErrorKind::Invalid.error(message), format: ErrorFormat::OpenAi }
    }

    /// For a fault of the `tandem.v1` message, whose fields have other names.
    pub fn renamed(error: &RouterError, names: Names) -> Self {
        let param = error.param.as_deref().map(|param| names.of(param).into());
        RouterError { param, ..error.clone() }.into()
    }

    pub fn in_format(self, format: ErrorFormat) -> Self {
        Self { format, ..self }
    }

    pub fn body(&self) -> Value {
        match self.format {
            ErrorFormat::OpenAi => self.openai_body(),
            ErrorFormat::Anthropic => self.anthropic_body(),
        }
    }

    /// Anthropic's clients show only the message, so that has to name the parameter.
    fn anthropic_body(&self) -> Value {
        let RouterError { kind, message, param } = &self.error;
        let message = match param.as_deref() {
            // Claude Code shortens its conversation on these words.
            _ if *kind == ErrorKind::ContextLengthExceeded => {
                format!("prompt is too long: {message}")
            }
            Some(param) if !message.starts_with(param) => format!("{param}: {message}"),
            _ => message.clone(),
        };
        let name = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::REQUEST_TIMEOUT => "timeout_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "api_error",
        };
        let mut error =
            json!({"type": name, "message": message, "param": param, "code": kind.code()});
        if param.as_deref() == Some("thread") {
            // On this code, the SDK's tool runner goes on without a thread.
            error["details"] = json!({"error_code": "thread_unsupported_request"});
        }
        json!({"type": "error", "error": error})
    }

    fn openai_body(&self) -> Value {
        let RouterError { kind, message, param } = &self.error;
        let code = kind.code();
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
    }
}

impl From<RouterError> for Failure {
    fn from(error: RouterError) -> Self {
        let status = match error.kind {
            ErrorKind::Invalid
            | ErrorKind::UnsupportedParameter
            | ErrorKind::UnsupportedValue
            | ErrorKind::ContextLengthExceeded => StatusCode::BAD_REQUEST,
            ErrorKind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            ErrorKind::ModelNotFound => StatusCode::NOT_FOUND,
            ErrorKind::FingerprintNotServed => StatusCode::CONFLICT,
            ErrorKind::Unauthenticated => StatusCode::UNAUTHORIZED,
            ErrorKind::Forbidden => StatusCode::FORBIDDEN,
            ErrorKind::Overloaded { .. } | ErrorKind::RateLimited { .. } => {
                StatusCode::TOO_MANY_REQUESTS
            }
            ErrorKind::Unavailable | ErrorKind::TooManyFailures => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::BodyTimeout => StatusCode::REQUEST_TIMEOUT,
            ErrorKind::NonFiniteLogits | ErrorKind::Cancelled | ErrorKind::Internal => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        Self { status, error, format: ErrorFormat::OpenAi }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let kind = self.error.kind;
        // OpenAI's clients heed this header, and would otherwise repeat every 500.
        let may_pass = kind.retry_after().is_some()
            || matches!(kind, ErrorKind::Unavailable | ErrorKind::BodyTimeout);
        let headers =
            [("x-should-retry", may_pass.to_string()), ("content-type", "application/json".into())];
        let wait = kind.retry_after().map(|wait| wait.as_millis() as u64);
        let wait = wait.map(|ms| [("retry-after", ms.div_ceil(1000)), ("retry-after-ms", ms)]);
        let challenge =
            (kind == ErrorKind::Unauthenticated).then_some([("www-authenticate", "Bearer")]);
        (self.status, headers, challenge, wait, self.body().to_string()).into_response()
    }
}
