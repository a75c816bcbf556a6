//! When a node drafts with its model's MTP layer, and when it goes without.

use std::process::Stdio;

use candle_core::{DType, Device, Tensor};
use serde_json::Value;
use tandem_tests::client::Client;
use tandem_tests::mtp::{self, edit_tensors};
use tandem_tests::process::Server;
use tandem_tests::tiny::Tiny;
use tempfile::TempDir;
use tokio::io::AsyncReadExt;
use tokio::process::Command;

use crate::hub::hub;
use crate::{path, refuse, succeed, tandem};

const FALLBACK: &str = "drafting by lookup alone";

fn up(model: &str, flags: &[&str]) -> Command {
    let mut up = tandem(&["up", "--model", model, "--grpc", "127.0.0.1:0", "--threads", "1"]);
    up.args(["--prefill", "0"])
        .args(flags)
        .env("TANDEM_LOG", "warn")
        .env_remove("TANDEM_DISAGGREGATE");
    up
}

/// What a cluster shows once it has answered.
struct Served {
    answer: String,
    /// As `tandem status` has the decode node.
    node: Value,
    warnings: String,
}

async fn serve(mut up: Command) -> Served {
    up.stderr(Stdio::piped());
    let mut server = Server::start(up).await;
    let router = &server.address;
    let ask = ["generate", "Hello", "--seed", "7", "--max-tokens", "20", "--router", router];
    let (answer, _) = succeed(tandem(&ask)).await;
    Client::connect(router).await.wait_until_idle(1).await;
    let (status, _) = succeed(tandem(&["status", "--json", "--router", router])).await;
    let node = serde_json::from_str::<Value>(&status).unwrap()["nodes"][0].take();
    let mut stderr = server.child.stderr.take().unwrap();
    server.child.kill().await.unwrap();
    let mut warnings = String::new();
    stderr.read_to_string(&mut warnings).await.unwrap();
    Served { answer, node, warnings }
}

#[tokio::test]
async fn a_model_that_holds_the_layer_drafts_with_it_unless_told_otherwise() {
    let model = mtp::fixture("glm4_moe");
    let want = serve(up(path(&model), &["--draft", "none"])).await;
    for (flags, draft) in
        [(&[][..], "mtp"), (&["--draft", "mtp"], "mtp"), (&["--draft", "lookup"], "lookup")]
    {
        let Served { answer, node, warnings } = serve(up(path(&model), flags)).await;
        assert_eq!(answer, want.answer);
        assert!(node["draft"] == draft && !warnings.contains(FALLBACK), "{node} {warnings}");
        assert_eq!(node["claimed"]["draft_bytes"].as_u64().unwrap() > 0, draft == "mtp");
    }
    let profile = model.path().join("profile.json");
    let mut doctor = tandem(&["doctor", "--quick", "--threads", "1", "--model", path(&model)]);
    doctor.arg("--profile").arg(profile);
    assert!(succeed(doctor).await.0.contains("mtp on"));
}

#[tokio::test]
async fn a_layer_that_only_the_config_names_is_missed_only_if_it_is_asked_for() {
    let model = mtp::fixture("glm4_moe");
    edit_tensors(&model.path().join("model.safetensors"), |tensors| {
        tensors.retain(|name, _| !name.starts_with("model.layers.2."));
    });
    let Served { node, warnings, .. } = serve(up(path(&model), &[])).await;
    assert!(node["draft"] == "lookup" && !warnings.contains("MTP"), "{node} {warnings}");
    refuse(up(path(&model), &["--draft", "mtp"]), "has none", "--draft lookup").await;
}

#[tokio::test]
async fn a_default_layer_that_cannot_be_read_or_does_not_fit_gives_way_with_the_cause() {
    let model = Tiny::default().write();
    mtp::add_layer(model.path());
    let small = ["--draft", "mtp", "--kv-memory", "64KiB"];
    let claimed = serve(up(path(&model), &small)).await.node["claimed"].take();
    let bytes = |part: &str| claimed[format!("{part}_bytes")].as_f64().unwrap();
    let of_target = bytes("target") + bytes("target_kv");
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    for (limit, cause) in [
        (of_target + bytes("draft") / 2.0, "with the MTP layer --gpu-memory-utilization allows"),
        (of_target + bytes("draft") + bytes("draft_kv"), "the MTP layer would leave only"),
    ] {
        let share = (limit / system.total_memory() as f64).to_string();
        let flags = ["--gpu-memory-utilization", &share];
        let Served { node, warnings, .. } = serve(up(path(&model), &flags)).await;
        assert!(node["draft"] == "lookup" && warnings.contains(cause), "{node} {warnings}");
    }

    edit_tensors(&model.path().join(mtp::LAYER_FILE), |tensors| {
        let unread = Tensor::zeros((48, 96), DType::F64, &Device::Cpu).unwrap();
        tensors.insert("mtp.fc.weight".into(), unread);
    });
    let Served { node, warnings, .. } = serve(up(path(&model), &[])).await;
    assert!(node["draft"] == "lookup" && warnings.contains(FALLBACK), "{node} {warnings}");
    assert!(warnings.contains("F64 for mtp.fc.weight"), "{warnings}");
    refuse(up(path(&model), &["--draft", "mtp"]), "F64 for mtp.fc.weight", "docs/").await;
}

#[tokio::test]
async fn a_download_has_the_file_that_holds_the_layer() {
    let model = Tiny::default().write();
    mtp::add_layer(model.path());
    let home = TempDir::new().unwrap();
    let (_server, address) = hub(model.path()).await;
    let mut up = up("acme/open", &[]);
    up.env("HF_ENDPOINT", format!("http://{address}")).env("HF_HOME", home.path());
    up.env_remove("HF_HUB_CACHE").env_remove("HF_HUB_OFFLINE").env_remove("HF_TOKEN");
    assert_eq!(serve(up).await.node["draft"], "mtp");
}
