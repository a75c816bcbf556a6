//! A request's fault is a gRPC status that names the parameter. The HTTP front translates it.

use tandem_domain::RequestError;
use tandem_text::TextError;
use tonic::metadata::MetadataValue;
use tonic::{Code, Status};

const PARAM: &str = "tandem-param";
const REASON: &str = "tandem-reason";

/// A message may quote what the client sent, and has to fit in a header.
const MESSAGE_CHARS: usize = 600;

pub fn refuse(code: Code, param: &str, message: impl ToString) -> Status {
    let mut status =
        Status::new(code, message.to_string().chars().take(MESSAGE_CHARS).collect::<String>());
    if let Ok(param) =
        param.chars().take(100).flat_map(char::escape_default).collect::<String>().parse()
    {
        status.metadata_mut().insert(PARAM, param);
    }
    status
}

pub fn invalid(param: &str, message: impl ToString) -> Status {
    refuse(Code::InvalidArgument, param, message)
}

/// Adds the code that OpenAI gives such a fault.
pub fn with_reason(mut status: Status, reason: &'static str) -> Status {
    status.metadata_mut().insert(REASON, MetadataValue::from_static(reason));
    status
}

pub fn of_request(error: RequestError) -> Status {
    let status = invalid(error.param(), &error);
    match error {
        RequestError::Context { .. } | RequestError::Pool { .. } => {
            with_reason(status, "context_length_exceeded")
        }
        _ => status,
    }
}

pub fn of_text(param: &str, error: TextError) -> Status {
    let status = invalid(param, &error);
    match error {
        TextError::TooLong { .. } => with_reason(status, "context_length_exceeded"),
        _ => status,
    }
}

/// The parameter and the reason, where the status has them.
pub fn details(status: &Status) -> [Option<&str>; 2] {
    [PARAM, REASON].map(|key| status.metadata().get(key)?.to_str().ok())
}
