//! Gives every call its id, and holds it to its key before its body is read. Only health probes need none.

use std::time::Instant;

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, CONNECTION};
use axum::http::{HeaderValue, Version};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tandem_telemetry::Origin;
use tandem_trust::{Access, Caller, Right};
use tonic::{Code, Status};

use crate::http::Failure;
use crate::refusal::with_reason;
use crate::service::Service;

/// What the routes learn of a call that has passed.
#[derive(Clone)]
pub struct Call {
    pub caller: Caller,
    pub origin: Origin,
    pub arrived: Instant,
}

async fn pass(
    (access, service): &(Access, Service),
    right: Option<Right>,
    (mut request, next): (Request, Next),
    refuse: fn(Status) -> Response,
) -> Response {
    let (origin, arrived) = (Origin::read(request.headers()), Instant::now());
    let header = request.headers().get(AUTHORIZATION).map(|value| value.as_bytes());
    let mut response =
        match right.map_or(Ok(Caller::default()), |right| access.check(header, right)) {
            Ok(caller) => {
                request.extensions_mut().insert(Call { caller, origin: origin.clone(), arrived });
                next.run(request).await
            }
            Err(status) => {
                service.meters.strangers.inc();
                refuse(status)
            }
        };
    origin.label(response.headers_mut());
    response
}

pub async fn http(
    State(guard): State<(Access, Service)>,
    request: Request,
    next: Next,
) -> Response {
    let right = match request.uri().path() {
        "/health" | "/live" => None,
        "/metrics" => Some(Right::Read),
        _ => Some(Right::Use),
    };
    let refuse = |status: Status| {
        let is_unknown = status.code() == Code::Unauthenticated;
        let status = if is_unknown { with_reason(status, "invalid_api_key") } else { status };
        Failure::from(status).into_response()
    };
    let is_http1 = request.version() < Version::HTTP_2;
    let mut response = pass(&guard, right, (request, next), refuse).await;
    // A load balancer moves only new connections away.
    if is_http1 && guard.1.closing.began.is_cancelled() {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

pub async fn grpc(
    State(guard): State<(Access, Service)>,
    request: Request,
    next: Next,
) -> Response {
    let right = match request.uri().path().rsplit_once('/').unwrap_or_default() {
        ("/grpc.health.v1.Health", _) => None,
        ("/tandem.v1.Cluster", "Status" | "GetPolicy") => Some(Right::Read),
        ("/tandem.v1.Cluster", _) => Some(Right::Govern),
        (service, _) if service.starts_with("/grpc.reflection.") => Some(Right::Read),
        _ => Some(Right::Use),
    };
    pass(&guard, right, (request, next), Status::into_http).await
}
