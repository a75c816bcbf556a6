//! Each mistake gets one line with its cause and its remedy.

use serde_json::json;
use tandem_tests::cluster::port;
use tandem_tests::process::finish;
use tandem_tests::tiny::{Tiny, edit_json};

use crate::{path, refuse, tandem};

fn generate(model: &str, flags: &[&str]) -> tokio::process::Command {
    tandem(&[&["generate", "Hello", "--model", model], flags].concat())
}

#[tokio::test]
async fn a_missing_folder() {
    refuse(generate("./no/such", &[]), "./no/such is not a folder", "config.json").await;
}

#[tokio::test]
async fn a_truncated_file() {
    let model = Tiny::default().write();
    let file = std::fs::File::options().write(true).open(model.path().join("model.safetensors"));
    file.unwrap().set_len(50_000).unwrap();
    refuse(
        generate(path(&model), &[]),
        "model.safetensors is truncated",
        "download or copy it again",
    )
    .await;
}

#[tokio::test]
async fn an_unsupported_architecture() {
    let model = Tiny::default().write();
    edit_json(&model.path().join("config.json"), &json!({"architectures": ["GPT2LMHeadModel"]}));
    refuse(generate(path(&model), &[]), "GPT2LMHeadModel", "docs/models.md").await;
}

#[tokio::test]
async fn a_draft_with_another_vocabulary_of_the_same_size() {
    let model = Tiny::default().write();
    let draft = Tiny::default().write();
    let tokenizer = draft.path().join("tokenizer.json");
    std::fs::write(
        &tokenizer,
        std::fs::read_to_string(&tokenizer).unwrap().replace("\"~\"", "\"§\""),
    )
    .unwrap();
    refuse(
        generate(path(&model), &["--draft", path(&draft)]),
        "another vocabulary",
        "--draft lookup",
    )
    .await;
}

#[tokio::test]
async fn too_little_memory() {
    let model = Tiny::default().write();
    refuse(
        generate(path(&model), &["--kv-memory", "900TiB"]),
        "too little memory",
        "lower --kv-memory",
    )
    .await;
    refuse(
        generate(path(&model), &["--kv-memory", "1KiB"]),
        "cannot hold one block",
        "at least 8.0 KiB",
    )
    .await;
}

#[tokio::test]
async fn a_request_that_could_not_finish_alone() {
    let model = Tiny::default().write();
    let long = generate(path(&model), &["--max-tokens", "500"]);
    refuse(long, "maximum context length is 512", "lower max_tokens").await;
    let large = generate(path(&model), &["--max-tokens", "100", "--kv-memory", "24KiB"]);
    refuse(large, "64 tokens, which is what the KV pool holds", "more --kv-memory").await;
}

#[tokio::test]
async fn a_port_in_use() {
    let (_taken, address) = port().await;
    refuse(
        tandem(&["up", "--grpc", "127.0.0.1:0", "--http", &address]),
        "already in use",
        "--http",
    )
    .await;
    refuse(tandem(&["up", "--grpc", &address]), "already in use", "--grpc").await;
    refuse(tandem(&["router", "--etcd", &address, "--grpc", &address]), "already in use", "--grpc")
        .await;
    let node = tandem(&["node", "--role", "decode", "--etcd", &address, "--listen", &address]);
    refuse(node, "already in use", "--listen").await;
}

#[tokio::test]
async fn an_etcd_or_a_router_that_is_absent_or_never_answers() {
    // A socket that is bound but does not listen refuses connections, and keeps its port taken.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let (_silent, silent) = port().await;
    let check = async |url: String| {
        let cause = format!("cannot reach etcd at {url}");
        let remedy = "correct --etcd";
        tokio::join!(
            refuse(tandem(&["router", "--etcd", &url, "--grpc", "127.0.0.1:0"]), &cause, remedy),
            refuse(tandem(&["node", "--role", "prefill", "--etcd", &url]), &cause, remedy),
            refuse(
                tandem(&["status", "--router", &url]),
                "cannot reach a router",
                "correct --router"
            ),
        );
    };
    tokio::join!(check(format!("http://{}", closed.local_addr().unwrap())), check(silent));
}

#[tokio::test]
async fn a_named_transport_that_cannot_work() {
    let model = Tiny::default().write();
    let up = ["up", "--model", path(&model), "--grpc", "127.0.0.1:0", "--transport", "rdma"];
    // No machine has this card, whether or not it has others, or a build with RDMA.
    let named = tandem(&[&up[..], &["--rdma-device", "none"]].concat());
    refuse(named, "RDMA does not work", "; ").await;
    for (flag, value, range) in
        [("--rdma-traffic-class", "256", "0..=255"), ("--pieces-in-flight", "9", "1..=8")]
    {
        let (code, _, err) = finish(tandem(&[&up[..], &[flag, value]].concat())).await;
        assert!(code == Some(2) && err.contains(flag) && err.contains(range), "{err}");
    }
}

#[tokio::test]
async fn an_override_or_a_default_that_cannot_work() {
    let model = Tiny::default().write();
    let with = |flag, value: &str| generate(path(&model), &[flag, value]);
    refuse(with("--max-model-len", "513"), "513 is more than the context", "512 or less").await;
    refuse(with("--hub-revision", "v1"), "no revision \"v1\"", "of a Hub id").await;
    let file = model.path().join("mine.jinja");
    let template = || with("--chat-template", file.to_str().unwrap());
    refuse(template(), "No such file", "a Jinja template").await;
    for (source, cause) in
        [("", "never reads `messages`"), ("{% for m in messages %}", "syntax error")]
    {
        std::fs::write(&file, source).unwrap();
        refuse(template(), cause, "a Jinja template").await;
    }
    std::fs::write(model.path().join("generation_config.json"), r#"{"top_p": 7}"#).unwrap();
    refuse(generate(path(&model), &[]), "top_p is 7", "correct or remove").await;
}
