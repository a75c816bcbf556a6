//! The SDKs of OpenAI and Anthropic, the Agents SDK and pydantic-ai, over Responses and Messages.

use std::path::Path;

use tandem_router::{Disaggregate, Fronts};
use tandem_security::{Access, Keys};
use tandem_tests::cluster::Cluster;
use tandem_tests::fixtures;
use tandem_tests::process::Server;
use tandem_tests::stand_in::StandIn;
use tokio::process::Command;

use crate::tandem;

pub const KEY: &str = "a-key-for-the-clients";
/// A small model that calls tools by itself, and whose context holds a coding agent's prompt.
pub const GRANITE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

/// A call as the template `tagged` teaches it.
pub fn call(name: &str, arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
}

/// A router that needs [`KEY`], with a model that follows `script`.
pub async fn stand_in(script: fn(&str) -> String) -> StandIn {
    let users = Keys::open("", &[KEY.into()], None).unwrap();
    let keyed = |fronts| Fronts { access: Access { users, admins: None }, ..fronts };
    let cluster = Cluster::fronted(Disaggregate::Never.into(), keyed).await;
    StandIn::join(cluster, fixtures::template("tagged"), script).await
}

/// A router that needs [`KEY`], and a prefill and a decode node of [`GRANITE`]. Clients send no seed, so it is greedy.
pub async fn granite() -> Server {
    let mut serve = tandem(&["serve", GRANITE, "--api-key", KEY, "--prefill", "1"]);
    serve.args(["--grpc", "127.0.0.1:0", "--max-model-len", "16K", "--kv-memory", "2GiB"]);
    serve.args(["--override-generation-config", r#"{"temperature": 0}"#]);
    serve.args(["--default-chat-template-kwargs", r#"{"template_date": "2025-01-31"}"#]);
    Server::start(serve).await
}

async fn run_the_sdks(address: &str, model: &str) {
    let mut pytest = Command::new("clients-python");
    pytest.args(["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/clients/test_sdks.py"]);
    pytest.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")).kill_on_drop(true);
    pytest.envs([("ADDRESS", address), ("KEY", KEY), ("MODEL", model)]);
    pytest.envs([("no_proxy", "127.0.0.1"), ("NO_PROXY", "127.0.0.1")]);
    // The Agents SDK would otherwise send its traces to OpenAI.
    pytest.envs([("OPENAI_AGENTS_DISABLE_TRACING", "1"), ("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")]);
    let output = pytest.output().await.unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{printed}{}", String::from_utf8_lossy(&output.stderr));
    println!("{printed}");
}

#[tokio::test]
async fn finish_their_tool_rounds_with_a_model_that_reasons() {
    let model = stand_in(|prompt| {
        let answer = match prompt {
            _ if prompt.contains("<tool_response>") => "It is at 14:35.".into(),
            _ if prompt.contains("alarm") => call("alarm", r#"{"input": "14:35"}"#),
            _ if prompt.contains("in JSON") => r#"{"port": "Oban"}"#.into(),
            _ => format!("Let me look.\n{}", call("tide", r#"{"port": "Oban"}"#)),
        };
        format!("<think>\nOban is in Argyll.\n</think>\n\n{answer}")
    })
    .await;
    run_the_sdks(&model.cluster.http.address, "scripted").await;
    let turns = model.turns();
    let results =
        Vec::from_iter(turns.iter().filter(|turn| turn.prompt.contains("<tool_response>")));
    assert_eq!(results.len(), 9);
    for turn in results {
        assert!(turn.prompt.contains("When is high tide"), "{}", turn.prompt);
        let sent_back = "<think>\nOban is in Argyll.\n</think>\nLet me look.\n<tool_call>";
        assert!(turn.prompt.contains(sent_back), "{}", turn.prompt);
    }
}

#[tokio::test]
#[ignore = "downloads 2.7 GB; make test-agents runs it"]
async fn finish_their_tool_rounds_with_a_real_model() {
    run_the_sdks(&granite().await.http, GRANITE).await;
}
