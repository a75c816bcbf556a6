//! A node's `/health`, `/live` and `/metrics`, which answer while its models load too.

use std::sync::{Arc, OnceLock};

use axum::Extension;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use tandem_node::Health;
use tandem_security::{IDLE_TIMEOUT, Membership, TlsListener, Visitor};
use tandem_telemetry::{METRICS_TYPE, Vitals};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

/// Set once the node has started.
pub type Started = Arc<OnceLock<watch::Receiver<Health>>>;

fn verdict(fault: Option<String>) -> (StatusCode, String) {
    match fault {
        Some(why) => (StatusCode::SERVICE_UNAVAILABLE, why + "\n"),
        None => (StatusCode::OK, "ok\n".into()),
    }
}

/// Serves for as long as the process runs, which ends with its node. With a `membership`, the metrics are
/// for those who share it.
pub fn serve(
    listener: TcpListener,
    membership: Option<&Membership>,
    vitals: Vitals,
    node: Started,
) {
    let health = async move || {
        verdict(match node.get() {
            Some(health) => health.borrow().refusal().map(|why| why.to_string()),
            None => Some("it is starting".into()),
        })
    };
    let is_open = membership.is_none();
    let own = vitals.clone();
    let live = async move || verdict(own.fault());
    let metrics =
        async move |Extension(visitor): Extension<Visitor>| match is_open || visitor.is_member {
            true => Ok(([(CONTENT_TYPE, METRICS_TYPE)], vitals.metrics())),
            false => Err((StatusCode::FORBIDDEN, "show a certificate of the cluster\n")),
        };
    let routes = axum::Router::new().route("/health", get(health)).route("/live", get(live));
    let routes = routes.route("/metrics", get(metrics));
    let listener = TlsListener::new(vec![listener], membership.map(Membership::lenient_acceptor));
    tokio::spawn(tandem_security::serve(listener, routes, IDLE_TIMEOUT, CancellationToken::new()));
}
