//! A collector that takes traces over OTLP, by gRPC and by HTTP on one port.

use std::collections::BTreeMap;

use axum::body::Bytes;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use prost::Message;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tonic::codec::CompressionEncoding;
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

use crate::client::HANG;

/// A span as it arrived. Ids are in hexadecimal.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Span {
    pub name: String,
    pub trace: String,
    pub id: String,
    pub parent: String,
    pub has_failed: bool,
    pub was_compressed: bool,
    /// Nanoseconds since 1970.
    pub time: std::ops::Range<u64>,
    /// Its own and its process's.
    pub attributes: BTreeMap<String, String>,
}

#[derive(Clone, Default)]
struct Store(watch::Sender<Vec<Span>>);

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn entry(pair: &KeyValue) -> (String, String) {
    let value = match pair.value.clone().and_then(|any| any.value) {
        Some(Value::StringValue(text)) => text,
        Some(Value::IntValue(number)) => number.to_string(),
        other => format!("{other:?}"),
    };
    (pair.key.clone(), value)
}

impl Store {
    fn take(&self, request: ExportTraceServiceRequest, was_compressed: bool) {
        for process in request.resource_spans {
            let shared = process.resource.unwrap_or_default().attributes;
            let spans =
                process.scope_spans.into_iter().flat_map(|scope| scope.spans).map(|span| Span {
                    trace: hex(&span.trace_id),
                    id: hex(&span.span_id),
                    parent: hex(&span.parent_span_id),
                    has_failed: span
                        .status
                        .is_some_and(|status| status.code() == StatusCode::Error),
                    time: span.start_time_unix_nano..span.end_time_unix_nano,
                    attributes: shared.iter().chain(&span.attributes).map(entry).collect(),
                    name: span.name,
                    was_compressed,
                });
            self.0.send_modify(|all| all.extend(spans));
        }
    }
}

#[tonic::async_trait]
impl TraceService for Store {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let was_compressed = request.metadata().contains_key("grpc-encoding");
        self.take(request.into_inner(), was_compressed);
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

/// It listens for as long as it is kept.
pub struct Collector {
    /// For `OTEL_EXPORTER_OTLP_ENDPOINT`.
    pub url: String,
    store: Store,
    _server: AbortOnDropHandle<Result<(), tonic::transport::Error>>,
}

impl Collector {
    /// On a free port.
    pub async fn start() -> Self {
        let (listener, address) = crate::cluster::port().await;
        let store = Store::default();
        let own = store.clone();
        let take = async move |body: Bytes| own.take(Message::decode(body).unwrap(), false);
        let service =
            TraceServiceServer::new(store.clone()).accept_compressed(CompressionEncoding::Gzip);
        let routes = Routes::new(service).into_axum_router();
        let routes = Routes::from(routes.route("/v1/traces", axum::routing::post(take)));
        let server = tonic::transport::Server::builder().accept_http1(true).add_routes(routes);
        let server = tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));
        Self { url: format!("http://{address}"), store, _server: AbortOnDropHandle::new(server) }
    }

    /// All spans so far, as soon as they are `enough`.
    pub async fn spans(&self, enough: impl Fn(&[Span]) -> bool) -> Vec<Span> {
        let mut spans = self.store.0.subscribe();
        let has_enough =
            tokio::time::timeout(HANG, spans.wait_for(|all| enough(all))).await.is_ok();
        let spans = spans.borrow().clone();
        assert!(has_enough, "{spans:#?}");
        spans
    }
}
