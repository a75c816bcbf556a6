//! The addresses that servers listen on, and when they are ready.

use serde_json::json;
use tandem_tests::client::Client;
use tandem_tests::http::Http;
use tandem_tests::process::Server;
use tandem_tests::tiny::Tiny;

use crate::etcd::Site;
use crate::{path, tandem};

#[tokio::test]
async fn a_router_knows_the_nodes_as_soon_as_it_is_ready_and_all_of_it_works_over_ipv6() {
    let site = Site::start().await;
    // The chart writes a pod's address without brackets.
    let _nodes = [
        site.node_with("decode", &["--listen", "::1:0"]).await,
        site.node_with("prefill", &["--listen", "[::1]:0"]).await,
    ];
    for _ in 0..3 {
        let router = ["router", "--etcd", &site.urls[0], "--grpc", "[::1]:0", "--http", "[::1]:0"];
        let router = Server::start(tandem(&router)).await;
        let body = json!({"prompt": format!("{} is the address", router.http), "max_tokens": 2});
        let answer = Http::new(&router.http).post("/v1/completions", &body).await;
        assert!(answer["choices"][0]["tandem"]["kv_bytes"].as_u64() > Some(0), "{answer}");
    }
}

#[tokio::test]
async fn a_front_on_loopback_has_both_of_localhosts_addresses_and_takes_its_exceptions_from_flags()
{
    let model = Tiny::default().write();
    let mut up = tandem(&["up", "--model", path(&model), "--grpc", "127.0.0.1:0"]);
    up.args([
        "--allowed-origin",
        "https://a.test,HTTPS://B.test:443/",
        "--allowed-host",
        "llm.test",
    ]);
    let up = Server::start(up).await;
    let over_ipv6 = |address: &str| address.replace("127.0.0.1", "[::1]");
    assert_eq!(Client::connect(&over_ipv6(&up.address)).await.nodes().await.len(), 2);
    let request = Http::new(&over_ipv6(&up.http)).request("GET", "/v1/models");
    let response =
        request.header("origin", "https://b.test").header("host", "llm.test").send().await;
    assert_eq!(response.unwrap().headers()["access-control-allow-origin"], "https://b.test");
}
