//! `up`, `generate` and `status`.

use serde_json::Value;
use tandem_tests::REAL_MODEL;
use tandem_tests::client::Client;
use tandem_tests::process::Server;
use tandem_tests::tiny::Tiny;

use crate::{path, succeed, tandem};

#[tokio::test]
async fn generate_answers_through_a_cluster_of_its_own_and_prints_its_figures() {
    // A first download may take longer than a command is given.
    tandem_tests::cluster::open(REAL_MODEL.as_ref()).await.unwrap();
    let prompt = "What is the capital of France?";
    let (out, err) =
        succeed(tandem(&["generate", prompt, "--model", REAL_MODEL, "--max-tokens", "12"])).await;
    assert!(out.contains("Paris"), "{out}");
    for figure in
        ["time to first token", "tokens/s", "accept length", "draft share", "KV moved 1.1 MiB"]
    {
        assert!(err.lines().last().unwrap().contains(figure), "{err}");
    }
}

#[tokio::test]
async fn up_serves_generate_and_status_and_takes_flags_from_the_environment() {
    let target = Tiny::default().write();
    let draft = Tiny::default().draft().write();
    let mut up =
        tandem(&["up", "--model", path(&target), "--grpc", "127.0.0.1:0", "--threads", "3"]);
    up.env("TANDEM_DRAFT", path(&draft)).env("TANDEM_DECODE", "2").env("TANDEM_KV_MEMORY", "1MiB");
    let server = Server::start(up).await;
    let ask = ["generate", "Hello", "--temperature", "0.8", "--seed", "7", "--max-tokens", "50"];
    let (remote, figures) =
        succeed(tandem(&[&ask[..], &["--router", &server.address]].concat())).await;
    let (own, _) =
        succeed(tandem(&[&ask[..], &["--model", path(&target), "--draft", "none"]].concat())).await;
    assert!(remote == own && figures.contains("seed 7"), "{remote} {own} {figures}");

    Client::connect(&server.address).await.wait_until_idle(2).await;
    let mut status = tandem(&["status", "--router", &format!("http://{}", server.address)]);
    status.env("TANDEM_JSON", "1");
    let json: Value = serde_json::from_str(&succeed(status).await.0).unwrap();
    let nodes = json["nodes"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(nodes.iter().map(|node| &node["role"])),
        ["decode", "decode", "prefill"]
    );
    assert!(nodes[2]["totals"]["kv_bytes"].as_u64() > Some(0) && nodes[2]["draft"] == path(&draft));
    let (table, _) = succeed(tandem(&["status", "--router", &server.address])).await;
    assert!(nodes.iter().all(|node| table.contains(node["id"].as_str().unwrap())), "{table}");

    #[cfg(target_os = "linux")]
    assert_eq!(threads_once_all_sleep(server.child.id().unwrap(), "tandem-cpu").await, 2);
}

/// Waits until no thread of a process is running, and counts those whose name has `name` in it.
#[cfg(target_os = "linux")]
async fn threads_once_all_sleep(pid: u32, name: &str) -> usize {
    for _ in 0..1000 {
        let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        let stats = threads
            .filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("stat")).ok());
        let stats: Vec<_> = stats.collect();
        if stats.iter().all(|stat| stat.contains(") S ")) {
            return stats.iter().filter(|stat| stat.contains(name)).count();
        }
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
    panic!("an idle server keeps a thread running");
}

#[tokio::test]
async fn no_kv_moves_with_no_prefill_node_or_when_told_not_to() {
    let model = Tiny::default().write();
    for flags in [["--prefill", "0"], ["--disaggregate", "never"]] {
        let up = ["up", "--model", path(&model), "--grpc", "127.0.0.1:0"];
        let server = Server::start(tandem(&[&up[..], &flags].concat())).await;
        let (_, figures) =
            succeed(tandem(&["generate", "Hello", "--router", &server.address])).await;
        assert!(figures.contains("KV moved 0 B"), "{figures}");
    }
}

#[tokio::test]
async fn doctor_measures_a_link() {
    let waiting = ["doctor", "--quick", "--transport", "tcp", "--link-listen", "127.0.0.1:0"];
    let mut server = Server::start(tandem(&waiting)).await;
    let (out, _) = succeed(tandem(&["doctor", "--quick", "--link-to", &server.address])).await;
    assert!(out.starts_with("4.0 MiB of KV by tcp") && out.contains("GB/s"), "{out}");
    assert!(server.child.wait().await.unwrap().success());
}
