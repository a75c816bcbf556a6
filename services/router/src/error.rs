//! Why a request fails. Each front translates this into its own protocol.

use std::time::Duration;

use tandem_domain::RequestError;
use tandem_routing::RouteError;
use tandem_security::Denied;
use tandem_text::TextError;

/// A message may quote what the client sent, and has to fit in a header.
const MESSAGE_CHARS: usize = 600;
const PARAM_CHARS: usize = 100;

/// What went wrong, sorted by what the caller should do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    // Fix the request.
    Invalid,
    UnsupportedParameter,
    UnsupportedValue,
    ContextLengthExceeded,
    TooLarge,
    ModelNotFound,
    FingerprintNotServed,
    Unauthenticated,
    Forbidden,

    // Send it again.
    Overloaded {
        retry_after: Duration,
    },
    /// Its key is over a limit in the policy.
    RateLimited {
        retry_after: Duration,
    },
    Unavailable,
    /// Its body did not arrive in time.
    BodyTimeout,

    // Give up.
    /// The request may be what kills nodes.
    TooManyFailures,
    NonFiniteLogits,
    Cancelled,
    Internal,
}

/// A failed request.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct RouterError {
    pub kind: ErrorKind,
    pub message: String,
    /// The field of the `tandem.v1` message that is at fault, in printable ASCII.
    pub param: Option<String>,
}

impl ErrorKind {
    /// An error of this kind about the request as a whole.
    pub fn error(self, message: impl ToString) -> RouterError {
        RouterError { kind: self, message: message.to_string(), param: None }
    }

    /// An error of this kind about one parameter.
    pub fn at(self, param: &str, message: impl ToString) -> RouterError {
        RouterError {
            kind: self,
            message: message.to_string().chars().take(MESSAGE_CHARS).collect(),
            param: Some(param.chars().take(PARAM_CHARS).flat_map(char::escape_default).collect()),
        }
    }

    /// How long the client should wait, if it was turned away for now.
    pub fn retry_after(self) -> Option<Duration> {
        match self {
            Self::Overloaded { retry_after } | Self::RateLimited { retry_after } => {
                Some(retry_after)
            }
            _ => None,
        }
    }

    /// The name that clients can match on. It is OpenAI's where there is one.
    pub fn code(self) -> Option<&'static str> {
        match self {
            Self::UnsupportedParameter => Some("unsupported_parameter"),
            Self::UnsupportedValue => Some("unsupported_value"),
            Self::ContextLengthExceeded => Some("context_length_exceeded"),
            Self::ModelNotFound => Some("model_not_found"),
            Self::FingerprintNotServed => Some("fingerprint_not_served"),
            Self::Unauthenticated => Some("invalid_api_key"),
            Self::Overloaded { .. } => Some("overloaded"),
            Self::RateLimited { .. } => Some("rate_limit_exceeded"),
            Self::BodyTimeout => Some("request_timeout"),
            Self::TooManyFailures => Some("too_many_failures"),
            _ => None,
        }
    }

    /// The `error.type` of spans and metrics.
    pub fn label(self) -> &'static str {
        match self {
            Self::Invalid
            | Self::UnsupportedParameter
            | Self::UnsupportedValue
            | Self::ContextLengthExceeded
            | Self::TooLarge => "invalid_request",
            Self::ModelNotFound | Self::FingerprintNotServed => "model_not_found",
            Self::Overloaded { .. } => "overloaded",
            Self::RateLimited { .. } => "rate_limited",
            Self::Unavailable | Self::TooManyFailures => "unavailable",
            Self::BodyTimeout | Self::Cancelled => "cancelled",
            Self::Unauthenticated | Self::Forbidden | Self::NonFiniteLogits | Self::Internal => {
                "internal"
            }
        }
    }
}

pub fn invalid(param: &str, message: impl ToString) -> RouterError {
    ErrorKind::Invalid.at(param, message)
}

/// The cluster is full, for about so many milliseconds.
pub fn overloaded(cause: &str, wait: u64) -> RouterError {
    // Clients that were turned away together must not come back together.
    let wait = wait.clamp(100, 40_000);
    let retry_after = Duration::from_millis(wait + fastrand::u64(..wait / 2));
    let message =
        format!("the cluster is full ({cause}); try again in {:.1} s", retry_after.as_secs_f64());
    ErrorKind::Overloaded { retry_after }.error(message)
}

/// The text of this parameter cannot be rendered or tokenized.
pub fn of_text(param: &str, error: TextError) -> RouterError {
    match error {
        TextError::TooLong { .. } => ErrorKind::ContextLengthExceeded.at(param, error),
        _ => invalid(param, error),
    }
}

impl From<RequestError> for RouterError {
    fn from(error: RequestError) -> Self {
        let is_too_long = matches!(error, RequestError::Context { .. } | RequestError::Pool { .. });
        let kind = if is_too_long { ErrorKind::ContextLengthExceeded } else { ErrorKind::Invalid };
        kind.at(error.param(), &error)
    }
}

impl From<RouteError> for RouterError {
    fn from(error: RouteError) -> Self {
        match error {
            RouteError::NoDecodeNode | RouteError::NoPrefillNode => {
                ErrorKind::Unavailable.error(error)
            }
            RouteError::UnknownModel { .. } => ErrorKind::ModelNotFound.at("model", error),
            RouteError::Ambiguous { .. } => invalid("model", error),
            RouteError::UnknownRevision { .. } => {
                ErrorKind::FingerprintNotServed.at("system_fingerprint", error)
            }
        }
    }
}

impl From<Denied> for RouterError {
    fn from(denied: Denied) -> Self {
        match denied {
            Denied::Unauthenticated(message) => ErrorKind::Unauthenticated.error(message),
            Denied::Forbidden(message) => ErrorKind::Forbidden.error(message),
        }
    }
}
