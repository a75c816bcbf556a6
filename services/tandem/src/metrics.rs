//! A node's `/health` and `/metrics`.

use std::fmt::Write;
use std::sync::Arc;

use axum::extract::ConnectInfo;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use tandem_node::Node;
use tandem_proto::v1::Link;
use tandem_trust::{Door, Membership, Visitor};
use tokio::net::TcpListener;

/// Serves for as long as the process runs, which ends with its node. With a `membership`, only health is
/// for those who do not share it.
pub fn serve(listener: TcpListener, membership: Option<&Membership>, node: &Node) {
    let (station, health) = (Arc::clone(node.station()), node.health());
    let health = move || {
        std::future::ready(match health.borrow().refusal() {
            Some(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{}\n", why.message())),
            None => (StatusCode::OK, "ok\n".into()),
        })
    };
    let is_open = membership.is_none();
    let metrics = move |ConnectInfo(visitor): ConnectInfo<Visitor>| {
        std::future::ready(match is_open || visitor.is_member {
            true => Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4")], render(&station.links()))),
            false => Err((StatusCode::FORBIDDEN, "show a certificate of the cluster\n")),
        })
    };
    let routes = axum::Router::new().route("/health", get(health)).route("/metrics", get(metrics));
    let door = Door::new(listener, membership.map(Membership::lenient_acceptor));
    let routes = routes.into_make_service_with_connect_info::<Visitor>();
    tokio::spawn(async move { axum::serve(door, routes).await });
}

/// In Prometheus's text format.
fn render(links: &[Link]) -> String {
    let peer =
        |link: &Link| link.peer.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let mut text = String::from(
        "# HELP tandem_kv_sent_bytes_total KV sent to a decode node.\n\
         # TYPE tandem_kv_sent_bytes_total counter\n",
    );
    for link in links {
        let _ =
            writeln!(text, "tandem_kv_sent_bytes_total{{peer=\"{}\"}} {}", peer(link), link.bytes);
    }
    text += "# HELP tandem_kv_transport How the latest KV went to a decode node.\n\
             # TYPE tandem_kv_transport gauge\n";
    for link @ Link { transport, .. } in links {
        let _ = writeln!(
            text,
            "tandem_kv_transport{{peer=\"{}\",transport=\"{transport}\"}} 1",
            peer(link)
        );
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_name_stays_inside_its_label() {
        let text = render(&[Link { peer: "a\"}\n\\".into(), transport: "tcp".into(), bytes: 7 }]);
        assert!(
            text.contains("\ntandem_kv_sent_bytes_total{peer=\"a\\\"}\\n\\\\\"} 7\n"),
            "{text}"
        );
    }
}
