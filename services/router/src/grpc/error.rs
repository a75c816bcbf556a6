//! The router's errors as gRPC statuses.

use tonic::metadata::MetadataValue;
use tonic::{Code, Response, Status};

use crate::error::{ErrorKind, RouterError};

pub type Reply<T> = Result<Response<T>, Status>;

impl From<RouterError> for Status {
    fn from(RouterError { kind, message, param }: RouterError) -> Self {
        let code = match kind {
            ErrorKind::Invalid
            | ErrorKind::UnsupportedParameter
            | ErrorKind::UnsupportedValue
            | ErrorKind::ContextLengthExceeded => Code::InvalidArgument,
            ErrorKind::TooLarge => Code::OutOfRange,
            ErrorKind::ModelNotFound => Code::NotFound,
            ErrorKind::FingerprintNotServed => Code::FailedPrecondition,
            ErrorKind::Unauthenticated => Code::Unauthenticated,
            ErrorKind::Forbidden => Code::PermissionDenied,
            ErrorKind::Overloaded { .. } | ErrorKind::RateLimited { .. } => Code::ResourceExhausted,
            ErrorKind::Unavailable | ErrorKind::TooManyFailures => Code::Unavailable,
            ErrorKind::BodyTimeout => Code::DeadlineExceeded,
            ErrorKind::NonFiniteLogits => Code::DataLoss,
            ErrorKind::Cancelled => Code::Cancelled,
            ErrorKind::Internal => Code::Internal,
        };
        let mut status = Self::new(code, message);
        let metadata = status.metadata_mut();
        if let Some(param) = param.and_then(|param| param.parse().ok()) {
            metadata.insert("tandem-param", param);
        }
        if let Some(reason) = kind.code() {
            metadata.insert("tandem-reason", MetadataValue::from_static(reason));
        }
        if let Some(retry_after) = kind.retry_after() {
            // gRPC's own retries heed the second.
            for key in ["retry-after-ms", "grpc-retry-pushback-ms"] {
                metadata.insert(key, (retry_after.as_millis() as u64).into());
            }
        }
        status
    }
}
