//! OpenAI's error body.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tonic::{Code, Status};

use crate::refusal::{POISON, details, retry_after};

/// What this request called the parameters that have several names.
#[derive(Clone, Copy)]
pub struct Names {
    pub prompt: &'static str,
    pub max_tokens: &'static str,
    pub top_logprobs: &'static str,
    pub structure: &'static str,
}

impl Default for Names {
    fn default() -> Self {
        Self {
            prompt: "prompt",
            max_tokens: "max_tokens",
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
            "max_tokens" => self.max_tokens,
            "top_logprobs" => self.top_logprobs,
            "structure" => self.structure,
            "template_variables" => "chat_template_kwargs",
            "allowed_tools" => "tool_choice",
            "ids" => "tokens",
            param => param,
        }
    }
}

pub struct Failure {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<String>,
    /// In milliseconds.
    retry_after: Option<u64>,
}

impl Failure {
    pub fn new(status: StatusCode, message: String) -> Self {
        Self { status, message, param: None, code: None, retry_after: None }
    }

    /// For a fault of the `tandem.v1` message, whose fields have other names.
    pub fn renamed(status: &Status, names: Names) -> Self {
        let param = details(status)[0].map(|param| names.of(param));
        Self { param: param.map(String::from), ..status.clone().into() }
    }

    pub fn body(&self) -> Value {
        let Self { status, message, param, code, .. } = self;
        let kind = match *status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
    }
}

impl From<Status> for Failure {
    fn from(fault: Status) -> Self {
        let status = match fault.code() {
            Code::InvalidArgument => StatusCode::BAD_REQUEST,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::DeadlineExceeded => StatusCode::REQUEST_TIMEOUT,
            Code::OutOfRange => StatusCode::PAYLOAD_TOO_LARGE,
            Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let [param, code] = details(&fault).map(|detail| detail.map(String::from));
        Self {
            status,
            message: fault.message().into(),
            param,
            code,
            retry_after: retry_after(&fault),
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        // OpenAI's clients heed this header, and would otherwise repeat every 500.
        let may_pass = [StatusCode::SERVICE_UNAVAILABLE, StatusCode::REQUEST_TIMEOUT]
            .contains(&self.status)
            || self.retry_after.is_some();
        let retry = if may_pass && self.code.as_deref() != Some(POISON) { "true" } else { "false" };
        let wait =
            self.retry_after.map(|ms| [("retry-after", ms.div_ceil(1000)), ("retry-after-ms", ms)]);
        let challenge =
            (self.status == StatusCode::UNAUTHORIZED).then_some([("www-authenticate", "Bearer")]);
        (
            self.status,
            [("x-should-retry", retry)],
            challenge,
            wait,
            super::json_response(self.body().to_string()),
        )
            .into_response()
    }
}
