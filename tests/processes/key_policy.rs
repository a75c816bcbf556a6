//! `tandem policy` for API keys.

use serde_json::{Value, json};
use tandem_tests::client::HANG;
use tandem_tests::http::Http;
use tandem_tests::process::{Server, finish};
use tandem_tests::tiny::Tiny;
use tokio::process::Command;

use crate::etcd::Site;
use crate::{path, succeed, tandem};

fn policy(router: &Server, line: &str) -> Command {
    let mut command = tandem(&["policy", "--router", &router.address, "--admin-key", "admin"]);
    command.args(line.split_whitespace());
    command
}

async fn guarded(args: &[&str]) -> Server {
    let mut command = tandem(args);
    command.args([
        "--grpc",
        "127.0.0.1:0",
        "--api-key",
        "sesame name=team",
        "--admin-key",
        "admin",
    ]);
    Server::start(command).await
}

/// Sends requests until one gets this `status`.
async fn becomes(router: &Server, status: u16) {
    let http = Http::new(&router.http);
    let body = json!({"prompt": "hi", "max_tokens": 1}).to_string();
    let send = || http.request("POST", "/v1/completions").bearer_auth("sesame").body(body.clone());
    let wait = async { while send().send().await.unwrap().status() != status {} };
    tokio::time::timeout(HANG, wait).await.unwrap();
}

#[tokio::test]
async fn a_rule_that_is_set_on_one_router_holds_on_the_others_until_it_is_cleared() {
    let site = Site::start().await;
    let _node = site.node_with("decode", &[]).await;
    let args = ["router", "--etcd", &site.urls[0]];
    let (one, other) = tokio::join!(guarded(&args), guarded(&args));
    succeed(policy(&one, "set key:team --weight 3")).await;
    succeed(policy(&one, "set key:team --tokens-per-minute 1")).await;
    let (rules, warnings) = succeed(policy(&other, "--json")).await;
    let rule = json!({"scope": "key:team", "weight": 3.0, "tokens_per_minute": 1, "requests_per_minute": null});
    assert_eq!(serde_json::from_str::<Value>(&rules).unwrap()["rules"], json!([rule]));
    assert_eq!(warnings, "");
    becomes(&other, 429).await;
    succeed(policy(&one, "clear key:team")).await;
    becomes(&other, 200).await;
}

#[tokio::test]
async fn tandem_up_takes_rules_for_keys_and_bad_values_are_named() {
    let model = Tiny::default().write();
    let up = guarded(&["up", "--model", path(&model), "--threads", "1"]).await;
    succeed(policy(&up, "set cluster 0.2")).await;
    let (table, _) = succeed(policy(&up, "set key:team --requests-per-minute 2")).await;
    let cells = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
    let keys = ["SCOPE WEIGHT TOKENS/MIN REQUESTS/MIN", "key:team - - 2"];
    assert_eq!(Vec::from_iter(table.lines().map(cells))[3..], keys);
    becomes(&up, 429).await;
    let (_, warning) = succeed(policy(&up, "set key:nobody --weight 2")).await;
    assert!(warning.contains("no API key of this router is in \"key:nobody\""), "{warning}");
    for (line, cause) in [
        ("set key:team --weight -1", "no weight"),
        ("set key:team --tokens-per-minute 0", "a whole number from 1"),
        ("set key:a/b --weight 1", "a key's name has"),
        ("set key:team", "--weight"),
        ("set cluster --weight 2", "give key:NAME"),
    ] {
        let (code, _, error) = finish(policy(&up, line)).await;
        assert!(code != Some(0) && error.contains(cause), "{line}: {error}");
    }
}
