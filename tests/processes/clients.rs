//! Other people's clients against the binary: the `openai` package, `grpcurl` and gRPC's Python.

use std::path::Path;

use serde_json::{Value, json};
use tandem_tests::REAL_MODEL;
use tandem_tests::process::{Server, finish};
use tandem_tests::tiny::Tiny;
use tokio::process::Command;

use crate::{path, succeed, tandem};

async fn up(model: &str, flags: &[&str]) -> Server {
    let up = [
        "up",
        "--model",
        model,
        "--grpc",
        "127.0.0.1:0",
        "--kv-memory",
        "128MiB",
        "--threads",
        "1",
    ];
    Server::start(tandem(&[&up, flags].concat())).await
}

/// A tool that `make test` provides, run in the repository's root and past any proxy.
fn tool(name: &str, args: &[&str]) -> Command {
    let mut command = Command::new(name);
    command.args(args).current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."));
    command.env("no_proxy", "127.0.0.1").env("NO_PROXY", "127.0.0.1").kill_on_drop(true);
    command
}

#[tokio::test]
async fn the_openai_package() {
    let target = Tiny::default().write();
    let draft = Tiny::default().draft().write();
    let real =
        up(REAL_MODEL, &["--served-model-name", "smol,also/smol", "--max-model-len", "600"]).await;
    let always = ["--draft", path(&draft), "--draft-tokens", "5", "--draft-time-share", "1"];
    let random = up(path(&target), &always).await;
    let mut pytest = tool(
        "clients-python",
        &["-m", "pytest", "-p", "no:cacheprovider", "tests/clients/test_openai.py"],
    );
    pytest.env("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1");
    for (name, server) in [("REAL_URL", &real), ("RANDOM_URL", &random)] {
        pytest.env(name, format!("http://{}/v1", server.http));
    }
    let (code, out, err) = finish(pytest).await;
    assert_eq!(code, Some(0), "{out}{err}");
}

#[tokio::test]
async fn grpcurl_and_the_python_example() {
    let model = Tiny { context: 30_000, ..Tiny::default() }.write();
    let server = up(path(&model), &["--served-model-name", "tiny"]).await;
    let grpcurl = |before: &[&str], after: &[&str]| {
        tool("grpcurl", &[&["-plaintext"], before, &[&server.address], after].concat())
    };
    let call = async |method: &str, request: Value| {
        let (out, _) = succeed(grpcurl(&["-d", &request.to_string()], &[method])).await;
        serde_json::Deserializer::from_str(&out)
            .into_iter()
            .map(Result::unwrap)
            .collect::<Vec<Value>>()
    };
    let (services, _) = succeed(grpcurl(&[], &["list"])).await;
    assert!(
        services.contains("tandem.v1.Inference\n") && !services.contains("internal"),
        "{services}"
    );
    let (described, _) = succeed(grpcurl(&[], &["describe", "tandem.v1.Sampling"])).await;
    assert!(described.contains("// Divides the logits."), "{described}");
    assert_eq!(
        call("grpc.health.v1.Health/Check", json!({})).await,
        [json!({"status": "SERVING"})]
    );
    assert_eq!(
        call("tandem.v1.Inference/ListModels", json!({})).await,
        [json!({"models": [{"name": "tiny", "context": 30_000}]})]
    );
    let ids =
        call("tandem.v1.Inference/Tokenize", json!({"text": "café"})).await.remove(0)["ids"].take();
    assert_eq!(
        call("tandem.v1.Inference/Detokenize", json!({"ids": ids})).await,
        [json!({"text": "café"})]
    );

    let request = json!({"chat": {"messages": [{"role": "user", "content": "Hi"}]}, "sampling": {"temperature": 0.7}, "seed": 7, "max_tokens": 64});
    let whole = call("tandem.v1.Inference/Generate", request.clone()).await.remove(0);
    let events = call("tandem.v1.Inference/GenerateStream", request).await;
    let text = String::from_iter(events.iter().filter_map(|event| event["delta"]["text"].as_str()));
    assert!(!text.is_empty() && whole["text"] == text, "{whole}");
    let copy = model.path().join("client.py");
    std::fs::write(&copy, include_str!("../../docs/examples/client.py")).unwrap();
    let mut example = tool("clients-python", &["client.py", &server.address, "Hi"]);
    example.current_dir(&model);
    assert_eq!(succeed(example).await.0, text + "\n");

    let endless = json!({"text": "a", "ignore_eos": true, "n": 8}).to_string();
    for (flags, code) in [
        (&["-d", "{}"][..], "InvalidArgument"),
        (&["-max-time", "3", "-d", &endless], "DeadlineExceeded"),
    ] {
        let (_, _, err) = finish(grpcurl(flags, &["tandem.v1.Inference/Generate"])).await;
        assert!(err.contains(code), "{err}");
    }
}
