//! Holds every call to its key, before its body is read. Only health probes need none.

use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tandem_trust::{Access, Right};
use tonic::{Code, Status};

use crate::http::Failure;
use crate::refusal::with_reason;

/// Gives the routes the request with its [`tandem_trust::Caller`].
async fn pass(
    access: &Access,
    right: Option<Right>,
    mut request: Request,
    next: Next,
) -> Result<Response, Status> {
    if let Some(right) = right {
        let header = request.headers().get(AUTHORIZATION).map(|value| value.as_bytes());
        let caller = access.check(header, right)?;
        request.extensions_mut().insert(caller);
    }
    Ok(next.run(request).await)
}

pub async fn http(State(access): State<Access>, request: Request, next: Next) -> Response {
    let right = (request.uri().path() != "/health").then_some(Right::Use);
    pass(&access, right, request, next).await.unwrap_or_else(|status| {
        let is_unknown = status.code() == Code::Unauthenticated;
        let status = if is_unknown { with_reason(status, "invalid_api_key") } else { status };
        Failure::from(status).into_response()
    })
}

pub async fn grpc(State(access): State<Access>, request: Request, next: Next) -> Response {
    let right = match request.uri().path().rsplit_once('/').unwrap_or_default() {
        ("/grpc.health.v1.Health", _) => None,
        ("/tandem.v1.Cluster", "Status" | "GetPolicy") => Some(Right::Read),
        ("/tandem.v1.Cluster", _) => Some(Right::Govern),
        (service, _) if service.starts_with("/grpc.reflection.") => Some(Right::Read),
        _ => Some(Right::Use),
    };
    pass(&access, right, request, next).await.unwrap_or_else(Status::into_http)
}
