//! A request's fault is a gRPC status that names the parameter. The HTTP front translates it.

use tandem_domain::RequestError;
use tandem_text::TextError;
use tonic::metadata::MetadataValue;
use tonic::{Code, Status};

const PARAM: &str = "tandem-param";
const REASON: &str = "tandem-reason";
const RETRY_AFTER: &str = "retry-after-ms";

/// The reason given for a request that may be what kills nodes, so that clients should not repeat it.
pub const POISON: &str = "too_many_failures";

/// The reason given for a request whose body did not arrive in time.
pub const TOO_SLOW: &str = "request_timeout";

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

/// How long a refusal says to wait, in milliseconds.
pub fn retry_after(status: &Status) -> Option<u64> {
    status.metadata().get(RETRY_AFTER)?.to_str().ok()?.parse().ok()
}

/// The cluster is full, for about so many milliseconds.
pub fn overloaded(cause: &str, wait: u64) -> Status {
    // Clients that were turned away together must not come back together.
    let wait = wait.clamp(100, 40_000);
    let wait = wait + fastrand::u64(..wait / 2);
    let message = format!("the cluster is full ({cause}); try again in {:.1} s", wait as f64 / 1e3);
    let mut status = with_reason(Status::resource_exhausted(message), "overloaded");
    // gRPC's own retries heed the second.
    for key in [RETRY_AFTER, "grpc-retry-pushback-ms"] {
        status.metadata_mut().insert(key, wait.into());
    }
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
