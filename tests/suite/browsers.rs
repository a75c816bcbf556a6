//! Web pages, host names, and clients that have come to the other front's port.

use serde_json::json;
use tandem_proto::v1::StatusRequest;
use tandem_proto::v1::cluster_client::ClusterClient;
use tandem_router::browsers::Browsers;
use tandem_router::{Disaggregate, Fronts};
use tandem_security::{Access, Keys};
use tandem_tests::client::{Client, chat, greedy};
use tandem_tests::cluster::Cluster;
use tandem_tests::http::{Http, read};
use tonic::Code;
use tonic::transport::Endpoint;

const PAGE: &str = "https://chat.test";

async fn router(origins: &[&str], hosts: &[&str], key: Option<&str>) -> Cluster {
    let list = |names: &[&str]| Vec::from_iter(names.iter().map(|name| name.to_string()));
    let browsers = Browsers { allowed_origins: list(origins), allowed_hosts: list(hosts) };
    let access =
        Access { users: Keys::open("", &list(key.as_slice()), None).unwrap(), admins: None };
    Cluster::fronted(Disaggregate::Never.into(), |fronts| Fronts { browsers, access, ..fronts })
        .await
}

async fn status(http: &Http, route: (&str, &str), header: &str, value: &str) -> u16 {
    http.request(route.0, route.1).header(header, value).send().await.unwrap().status().as_u16()
}

#[tokio::test]
async fn a_router_with_no_key_refuses_web_pages_and_other_host_names_on_every_route() {
    let Cluster { http, grpc, router: _router, .. } = router(&[], &[], None).await;
    let routes = [
        ("GET", "/v1/models"),
        ("GET", "/metrics"),
        ("POST", "/v1/chat/completions"),
        ("POST", "/tokenize"),
        ("OPTIONS", "/v1/completions"),
    ];
    for route in routes {
        for origin in [PAGE, "null", "http://localhost:3000"] {
            assert_eq!(status(&http, route, "origin", origin).await, 403, "{origin} {route:?}");
        }
        for host in ["rebound.test:8000", "localhost.rebound.test", "127.0.0.1.rebound.test"] {
            assert_eq!(status(&http, route, "host", host).await, 403, "{host} {route:?}");
        }
        for host in ["localhost:8000", "LOCALHOST", "app.localhost", "127.0.0.1", "[::1]:8000"] {
            assert_ne!(status(&http, route, "host", host).await, 403, "{host} {route:?}");
        }
    }

    let endpoint = Endpoint::from_shared(format!("http://{grpc}")).unwrap();
    let rebound = endpoint.origin("http://rebound.test".parse().unwrap()).connect_lazy();
    let refusal = ClusterClient::new(rebound).status(StatusRequest {}).await.unwrap_err();
    assert!(
        refusal.code() == Code::PermissionDenied && refusal.message().contains("--allowed-host")
    );
}

#[tokio::test]
async fn a_named_page_and_a_named_host_are_served_and_no_others() {
    let cluster = router(&[PAGE], &["llm.test"], None).await;
    for (header, value, want) in [
        ("origin", PAGE, 200),
        ("origin", "https://chat.test.rebound.test", 403),
        ("origin", "http://chat.test", 403),
        ("host", "LLM.test:8000", 200),
        ("host", "rebound.test", 403),
    ] {
        assert_eq!(
            status(&cluster.http, ("GET", "/v1/models"), header, value).await,
            want,
            "{value}"
        );
    }
}

#[tokio::test]
async fn a_named_page_passes_the_preflight_without_its_key_and_can_read_a_refusal() {
    let cluster = router(&[PAGE], &[], Some("sesame")).await;
    for (origin, allowed) in [(PAGE, Some(PAGE)), ("https://other.test", None)] {
        let request =
            |method| cluster.http.request(method, "/v1/completions").header("origin", origin);
        let preflight = request("OPTIONS")
            .header("access-control-request-method", "POST")
            .header("access-control-request-headers", "authorization,x-stainless-os");
        let preflight = preflight.send().await.unwrap();
        let refusal = request("POST").send().await.unwrap();
        assert_eq!([preflight.status(), refusal.status()], [200, 401]);
        assert_eq!(
            preflight.headers()["access-control-allow-headers"],
            "authorization,x-stainless-os"
        );
        for response in [preflight, refusal] {
            let header = response.headers().get("access-control-allow-origin");
            assert_eq!(header.map(|value| value.to_str().unwrap()), allowed);
        }
    }
}

#[tokio::test]
async fn a_client_at_the_other_fronts_port_is_told_so_in_its_own_protocol() {
    let cluster = router(&[], &[], None).await;
    let client = Client::connect(&cluster.http.address).await;
    let refusal = client.try_generate(greedy(chat("hi"), 1)).await.unwrap_err();
    assert!(refusal.message().contains("HTTP port; use the address of its --grpc"), "{refusal}");

    let body = json!({"prompt": "hi"}).to_string();
    let (_, answer) = read(Http::new(&cluster.grpc).send("/v1/completions", body).await).await;
    let message = answer["error"]["message"].as_str().unwrap();
    assert!(message.contains("gRPC port; use the address of its --http"), "{message}");
}
