//! A node's `/health` and `/metrics`.

use std::fmt::Write;
use std::sync::Arc;

use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use tandem_node::Node;
use tandem_proto::v1::Link;
use tokio::net::TcpListener;

/// Serves for as long as the process runs, which ends with its node.
pub fn serve(listener: TcpListener, node: &Node) {
    let (station, health) = (Arc::clone(node.station()), node.health());
    let health = move || {
        std::future::ready(match health.borrow().refusal() {
            Some(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{}\n", why.message())),
            None => (StatusCode::OK, "ok\n".into()),
        })
    };
    let metrics = move || {
        std::future::ready((
            [(CONTENT_TYPE, "text/plain; version=0.0.4")],
            render(&station.links()),
        ))
    };
    let routes = axum::Router::new().route("/health", get(health)).route("/metrics", get(metrics));
    tokio::spawn(async move { axum::serve(listener, routes).await });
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
