//! OpenAI's error body.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tonic::{Code, Status};

use crate::refusal::details;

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

pub struct Failure {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<String>,
}

impl Failure {
    pub fn new(status: StatusCode, message: String) -> Self {
        Self { status, message, param: None, code: None }
    }

    /// For a fault of the `tandem.v1` message, whose fields have other names.
    pub fn renamed(status: &Status, names: Names) -> Self {
        let param = details(status)[0].map(|param| match param {
            "prompt" => names.prompt,
            "max_tokens" => names.max_tokens,
            "top_logprobs" => names.top_logprobs,
            "structure" => names.structure,
            "template_variables" => "chat_template_kwargs",
            "ids" => "tokens",
            param => param,
        });
        Self { param: param.map(String::from), ..status.clone().into() }
    }

    pub fn body(&self) -> Value {
        let Self { status, message, param, code } = self;
        let kind = if status.is_client_error() { "invalid_request_error" } else { "server_error" };
        json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
    }
}

impl From<Status> for Failure {
    fn from(fault: Status) -> Self {
        let status = match fault.code() {
            Code::InvalidArgument => StatusCode::BAD_REQUEST,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::OutOfRange => StatusCode::PAYLOAD_TOO_LARGE,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let [param, code] = details(&fault).map(|detail| detail.map(String::from));
        Self { status, message: fault.message().into(), param, code }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        // OpenAI's clients heed this header, and would otherwise repeat every 500.
        let retry = if self.status == StatusCode::SERVICE_UNAVAILABLE { "true" } else { "false" };
        (self.status, [("x-should-retry", retry)], super::json_response(self.body().to_string()))
            .into_response()
    }
}
