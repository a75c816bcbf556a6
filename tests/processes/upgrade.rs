//! What the previous release stored, and a cluster that rolls from it to this one.
//!
//! The binary of that release wrote the fixtures, for the default tiny model. They must never change.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use futures_util::future::join_all;
use serde_json::{Value, json};
use tandem_tests::client::{Client, HANG, bits};
use tandem_tests::fixtures;
use tandem_tests::process::{Server, command, signal};
use tandem_tests::tiny::Tiny;
use tempfile::TempDir;

use crate::etcd::{Site, answers, requests};
use crate::{path, succeed, tandem};

fn stored(name: &str) -> PathBuf {
    fixtures::path("stored-4ad24a9").join(name)
}

#[tokio::test]
async fn a_stored_policy_opens_whole() {
    let site = Site::start().await;
    let keys = std::fs::read(stored("policy.json")).unwrap();
    let mut etcd = etcd_client::Client::connect(&site.urls[..1], None).await.unwrap();
    for (key, value) in serde_json::from_slice::<BTreeMap<String, String>>(&keys).unwrap() {
        etcd.put(key, value, None).await.unwrap();
    }
    let (router, _) = site.router("default").await;
    let (policy, _) = succeed(tandem(&["policy", "--json", "--router", &router.address])).await;
    let policy: Value = serde_json::from_str(&policy).unwrap();
    let rules = json!([
        {"scope": "cluster", "draft_time_share": 0.25, "memory_bytes": null},
        {"scope": "model:tiny", "draft_time_share": 0.2, "memory_bytes": null},
        {"scope": "device:gpu-a", "draft_time_share": 0.5, "memory_bytes": 8u64 << 30},
    ]);
    assert_eq!((&policy["rules"], &policy["skipped"]), (&rules, &json!({})));
}

#[tokio::test]
async fn a_stored_draft_is_accepted_as_often_as_by_the_release_that_trained_it() {
    let model = Tiny::default().write();
    for (prompt, accept_length) in [("abc", "1.26"), ("hello", "1.14"), ("zyxw", "1.33")] {
        let mut generate =
            tandem(&["generate", prompt, "--model", path(&model), "--max-tokens", "24"]);
        generate
            .args(["--draft-tokens", "4", "--draft-time-share", "1", "--draft"])
            .arg(stored("draft"));
        let (_, figures) = succeed(generate).await;
        assert!(figures.contains(&format!("accept length {accept_length} ")), "{figures}");
    }
}

#[tokio::test]
async fn an_unfinished_distill_run_goes_on_with_all_its_samples() {
    let model = Tiny::default().write();
    let folder = TempDir::new().unwrap();
    let mut copy = command("cp", &["-r"]);
    copy.arg(stored("unfinished")).arg(folder.path());
    succeed(copy).await;
    let mut distill =
        tandem(&["distill", "--resume", "--model", path(&model), "--out", "unfinished"]);
    distill.args(["--time", "60s", "--max-tokens", "8", "--vocab", "64", "--threads", "1"]);
    distill.arg("--prompts").arg(stored("prompts.jsonl")).current_dir(folder.path());
    let (summary, progress) = succeed(distill).await;
    assert!(!progress.contains("answered"), "{progress}");
    assert!(
        summary.contains("on 27 answers, with 4 more held out (116 tokens in all)"),
        "{summary}"
    );
}

async fn stop(mut server: Server) {
    signal(&server.child, "TERM").await;
    assert!(tokio::time::timeout(HANG, server.child.wait()).await.unwrap().unwrap().success());
}

/// Replaces a router and two nodes of each role in this order, one process at a time, while clients keep
/// the cluster busy. Each new process is ready before the old one gets SIGTERM, as in a Deployment.
async fn roll(order: [&str; 5]) {
    let previous = std::env::var("TEST_PREVIOUS").expect("TEST_PREVIOUS names the previous binary");
    let site = Site::start().await;
    let start = async |binary: &str, role: &str| {
        let mut process = command(binary, &[]);
        match role {
            "router" => process.args(["router", "--grpc", "127.0.0.1:0", "--drain-delay", "1s"]),
            _ => process.args(["node", "--role", role, "--threads", "1", "--kv-memory", "32MiB"]),
        };
        process.env("TANDEM_ETCD", &site.urls[0]).env("TANDEM_SERVED_MODEL_NAME", "tiny");
        process
            .env("TANDEM_MODEL", path(&site.models[0]))
            .env("TANDEM_DRAFT", path(&site.models[1]));
        Server::start(process).await
    };
    let old = join_all(order.map(|role| start(&previous, role))).await;
    let router = order.iter().position(|role| *role == "router").unwrap();
    let client = RefCell::new(Client::connect(&old[router].address).await);
    let current = || client.borrow().clone();
    current().wait_until("all have joined", |nodes| nodes.len() == 4).await;
    let requests = requests(0);
    let want = answers(&current().generate_all(&requests).await);

    let served = Cell::new(0);
    let is_done = Cell::new(false);
    let revisions = RefCell::new(BTreeSet::new());
    let load = async |first: usize| {
        for index in (0..requests.len()).cycle().skip(first).take_while(|_| !is_done.get()) {
            let mut request = requests[index].clone();
            // No prompt is cached, so each is handed off.
            request.cache_salt = format!("{first} {}", served.get());
            let response = current().generate(request).await;
            assert!(bits(&response.tokens) == want[index]);
            revisions.borrow_mut().insert(response.started.unwrap().system_fingerprint);
            served.set(served.get() + 1);
        }
    };
    let serve_some = async || {
        let enough = served.get() + 48;
        while served.get() < enough {
            tokio::time::sleep(HANG / 10_000).await;
        }
    };
    let replace_all = async {
        let mut new = Vec::new();
        for (role, old) in order.into_iter().zip(old) {
            let server = start(env!("CARGO_BIN_EXE_tandem"), role).await;
            if role == "router" {
                let next = Client::connect(&server.address).await;
                next.wait_until("it knows the nodes", |nodes| nodes.len() == 4).await;
                client.replace(next);
            } else {
                current().wait_until("the node has joined", |nodes| nodes.len() == 5).await;
            }
            serve_some().await;
            stop(old).await;
            serve_some().await;
            new.push(server);
        }
        is_done.set(true);
        new
    };
    tokio::join!(join_all((0..8).map(load)), replace_all);
    println!("{order:?}: {} requests, none failed, on {:?}", served.get(), revisions.borrow());
}

#[tokio::test]
#[ignore = "needs the previous release's binary; `make test-upgrade` builds it"]
async fn a_cluster_rolls_from_the_previous_release_under_load_and_no_request_fails() {
    roll(["router", "decode", "prefill", "decode", "prefill"]).await;
    roll(["prefill", "prefill", "decode", "decode", "router"]).await;
    roll(["decode", "decode", "router", "prefill", "prefill"]).await;
}
