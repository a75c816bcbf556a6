//! `loadtest`, `doctor --profile` and `plan`, with a real cluster.

use std::process::Stdio;

use serde_json::Value;
use tandem_tests::REAL_MODEL;
use tandem_tests::client::{Client, HANG};
use tandem_tests::process::{Server, finish};
use tandem_tests::tiny::Tiny;
use tempfile::TempDir;
use tokio::process::Command;

use crate::{path, refuse, succeed, tandem};

/// A command whose arguments have no spaces, run in `folder`.
fn run(folder: &TempDir, line: &str) -> Command {
    let mut command = tandem(&Vec::from_iter(line.split(' ')));
    command.current_dir(folder.path());
    command
}

fn json(folder: &TempDir, name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(folder.path().join(name)).unwrap()).unwrap()
}

async fn up(model: &str) -> Server {
    Server::start(tandem(&[
        "up",
        "--model",
        model,
        "--grpc",
        "127.0.0.1:0",
        "--kv-memory",
        "64MiB",
    ]))
    .await
}

#[tokio::test]
async fn a_trace_replays_over_both_fronts_with_its_exact_lengths_and_its_sharing() {
    let folder = TempDir::new().unwrap();
    let server = up(REAL_MODEL).await;
    let rows = r#"{"timestamp": 0, "input_length": 1100, "output_length": 50, "hash_ids": [0, 1, 2]}
        {"timestamp": 10, "input_length": 700, "output_length": 30, "hash_ids": [0, 3]}"#;
    std::fs::write(folder.path().join("trace.jsonl"), rows).unwrap();
    let trace = "loadtest --workload trace.jsonl --length-scale 0.1 --json";
    let read: Value =
        serde_json::from_str(&succeed(run(&folder, &format!("{trace} --dry-run"))).await.0)
            .unwrap();
    assert_eq!([&read["requests"], &read["input_tokens"], &read["output_tokens"]], [2, 180, 8]);

    for (seed, front) in [format!("--router {}", server.address), format!("--url {}", server.http)]
        .iter()
        .enumerate()
    {
        let (out, _) = succeed(run(
            &folder,
            &format!("{trace} {front} --concurrency 1 --seed {seed} --output {seed}.json"),
        ))
        .await;
        let result = json(&folder, &format!("{seed}.json"));
        assert_eq!(serde_json::from_str::<Value>(&out).unwrap(), result);
        let counts = |request: &Value| {
            ["prompt_tokens", "cached_tokens", "output_tokens"]
                .map(|name| request[name].as_u64().unwrap())
        };
        let run = &result["runs"][0];
        assert_eq!([0, 1].map(|index| counts(&run["requests"][index])), [[110, 0, 5], [70, 48, 3]]);
        assert!(
            run["figures"]["transfer"]["count"] == 2
                && run["figures"]["transfer"]["mean"].as_f64() > Some(0.0)
        );
    }
    succeed(run(&folder, "loadtest --compare 0.json 1.json --report both.html")).await;
    assert_eq!(
        std::fs::read_to_string(folder.path().join("both.html"))
            .unwrap()
            .matches("No targets were set")
            .count(),
        2
    );
    refuse(
        run(&folder, "loadtest --compare 0.json --report 0.json"),
        "would be overwritten",
        "paths of their own",
    )
    .await;
}

#[tokio::test]
async fn no_run_or_lap_over_a_file_is_served_from_an_earlier_one() {
    let folder = TempDir::new().unwrap();
    let model = Tiny::default().write();
    let server = up(path(&model)).await;
    let row = r#"{"prompt": "The two rows of this file share more than a block of tokens.", "max_tokens": 2}"#;
    std::fs::write(folder.path().join("prompts.jsonl"), [row, row].join("\n")).unwrap();
    let fronts = [format!("--router {}", server.address), format!("--url {}", server.http)];
    for front in fronts.iter().cycle().take(4) {
        let line = format!("loadtest --workload prompts.jsonl --requests 4 --json {front}");
        let (out, _) = succeed(run(&folder, &line)).await;
        let result: Value = serde_json::from_str(&out).unwrap();
        let requests = result["runs"][0]["requests"].as_array().unwrap();
        let is_cached = |request: &Value| request["cached_tokens"].as_u64().unwrap() > 0;
        assert_eq!(Vec::from_iter(requests.iter().map(is_cached)), [false, true, false, true]);
    }
}

#[tokio::test]
async fn a_page_that_was_not_named_replaces_no_file() {
    let folder = TempDir::new().unwrap();
    let model = Tiny::default().write();
    let server = up(path(&model)).await;
    let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
    std::fs::write(folder.path().join("index.html"), "mine").unwrap();
    let test = format!(
        "loadtest --router {} --prompt-tokens 9 --output-tokens 4 --requests 1 --output index.json",
        server.address
    );
    for page in ["index-2.html", "index-3.html"] {
        let (out, err) = succeed(run(&folder, &test)).await;
        assert!(err.contains(&format!("Wrote index.json and {page}")), "{err}");
        assert!(!(out + &read(page)).contains("Meets the targets"));
    }
    assert_eq!(read("index.html"), "mine");
    succeed(run(&folder, &format!("{test} --report index.html"))).await;
    assert!(read("index.html").contains("No targets were set"));
}

#[tokio::test]
async fn the_exit_status_tells_a_miss_from_an_error_and_a_sweep_goes_both_ways() {
    let folder = TempDir::new().unwrap();
    let model = Tiny::default().write();
    let server = up(path(&model)).await;
    let test = format!(
        "loadtest --router {} --prompt-tokens 9 --output-tokens 4 --requests 3 --output out.json",
        server.address
    );
    for (flags, status, rates, words) in [
        (
            "--rate 64 --sweep --sweep-runs 3 --ttft-target 1h",
            0,
            &[64.0, 128.0, 256.0][..],
            "Holds at least 256",
        ),
        (
            "--rate 64 --sweep --sweep-runs 2 --ttft-target 0.001ms",
            3,
            &[64.0, 32.0],
            "Misses the targets even at 32.0",
        ),
        (
            "--rate 64 --length-scale 99",
            3,
            &[64.0],
            "3 failed, gRPC InvalidArgument: This model's maximum",
        ),
    ] {
        let (code, out, err) = finish(run(&folder, &format!("{test} {flags}"))).await;
        assert!(code == Some(status) && out.contains(words), "{out}{err}");
        assert!(
            json(&folder, "out.json")["runs"]
                .as_array()
                .unwrap()
                .iter()
                .map(|run| &run["rate"])
                .eq(rates)
        );
    }
    refuse(
        run(&folder, &format!("{test} --report no/page.html")),
        "cannot write no/page.html",
        "--report",
    )
    .await;
    refuse(run(&folder, &format!("{test} --sweep")), "needs a target", "--ttft-target").await;
    let closed = tandem_tests::etcd::free_addresses::<1>();
    refuse(run(&folder, &format!("loadtest --url {}", closed[0])), "cannot reach", "correct --url")
        .await;
}

#[tokio::test]
async fn an_interrupt_still_writes_the_result_and_the_page() {
    let folder = TempDir::new().unwrap();
    let model = Tiny::default().write();
    let server = up(path(&model)).await;
    let mut test = run(
        &folder,
        &format!(
            "loadtest --router {} --prompt-tokens 9 --duration 1h --output out.json",
            server.address
        ),
    );
    let child = test.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let client = Client::connect(&server.address).await;
    client.wait_until("one has ended", |nodes| nodes[0].totals.unwrap().requests > 1).await;
    assert!(
        Command::new("kill")
            .args(["-INT", &child.id().unwrap().to_string()])
            .status()
            .await
            .unwrap()
            .success()
    );
    let output = tokio::time::timeout(HANG, child.wait_with_output()).await.unwrap().unwrap();
    assert_eq!(output.status.code(), Some(130));
    assert!(json(&folder, "out.json")["runs"][0]["figures"]["succeeded"].as_u64() > Some(0));
    assert!(
        std::fs::read_to_string(folder.path().join("out.html")).unwrap().contains("Stopped early")
    );
}

#[tokio::test]
async fn a_plan_is_made_from_a_measured_profile_or_from_stated_figures() {
    let folder = TempDir::new().unwrap();
    let target = Tiny::default().write();
    let draft = Tiny::default().draft().write();
    succeed(run(
        &folder,
        &format!(
            "doctor --quick --profile p.json --model {} --draft {}",
            path(&target),
            path(&draft)
        ),
    ))
    .await;
    let load = "--rate 2 --requests 20 --prompt-tokens 40 --output-tokens 9 --ttft-target 1h --max-nodes 2";
    let (out, _) =
        succeed(run(&folder, &format!("plan --profile p.json {load} --json --output sim.json")))
            .await;
    let plan: Value = serde_json::from_str(&out).unwrap();
    assert!(plan["is_simulated"] == true && plan["recommended"]["setup"]["decode_nodes"] == 1);
    succeed(run(&folder, "loadtest --compare sim.json --report sim.html")).await;
    assert!(
        std::fs::read_to_string(folder.path().join("sim.html"))
            .unwrap()
            .contains("Simulated: Meets")
    );

    let (out, _) = succeed(run(&folder, &format!("plan --gpu h100 --model-size 8B {load}"))).await;
    assert!(out.contains("H100 SXM, with unmeasured costs"), "{out}");
    refuse(
        run(&folder, &format!("plan --gpu h100 --model-size 700B {load}")),
        "do not fit",
        "a smaller model",
    )
    .await;
    refuse(run(&folder, &format!("plan {load}")), "needs a device", "--profile").await;
    let wider = format!("plan --profile p.json --tensor-parallel 2 {load}");
    refuse(run(&folder, &wider), "width 1 only", "--gpu").await;
    let (code, _, err) =
        finish(run(&folder, &format!("plan --profile p.json --quantize int4 {load}"))).await;
    assert!(code == Some(2) && err.contains("--quantize"), "{err}");
}

#[tokio::test]
async fn a_plan_needs_only_a_config_in_a_folder_or_as_a_file() {
    let folder = TempDir::new().unwrap();
    let config = r#"{"model_type": "llama", "num_hidden_layers": 80, "hidden_size": 8192, "vocab_size": 128256,
        "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 8192}"#;
    std::fs::create_dir(folder.path().join("big")).unwrap();
    std::fs::write(folder.path().join("big/config.json"), config).unwrap();
    std::fs::write(folder.path().join("copy.json"), config).unwrap();
    let plan = "plan --gpu a100 --rate 1 --requests 5 --decode 1";
    for (flags, expected) in [
        ("--model big", "--model big --draft none --tensor-parallel 2"),
        (
            "--model big/config.json --quantize int4",
            "--model big --draft none --quantize int4 --tensor-parallel 1",
        ),
        (
            "--model copy.json --kv-precision int8 --tensor-parallel 8",
            "decode --model MODEL --draft none --kv-precision int8 --tensor-parallel 8",
        ),
    ] {
        let (out, _) = succeed(run(&folder, &format!("{plan} {flags}"))).await;
        assert!(out.contains(expected), "{out}");
    }
    refuse(
        run(&folder, &format!("{plan} --model big --tensor-parallel 3")),
        "does not divide",
        "2, 4, 8",
    )
    .await;
}

#[tokio::test]
async fn a_plan_drafts_with_the_mtp_layer_that_a_config_names() {
    let folder = TempDir::new().unwrap();
    for (file, layers) in [("with.json", 1), ("without.json", 0)] {
        let mut config = tandem_tests::mtp::glm_4_5_air();
        config["num_nextn_predict_layers"] = layers.into();
        std::fs::write(folder.path().join(file), config.to_string()).unwrap();
    }
    let plan = "plan --gpu h200 --rate 1 --requests 5 --decode 1 --draft mtp";
    let (out, _) = succeed(run(&folder, &format!("{plan} --model with.json"))).await;
    assert!(out.contains("--draft mtp") && out.contains("--draft-tokens"), "{out}");
    refuse(run(&folder, &format!("{plan} --model without.json")), "has none", "--draft").await;
    refuse(run(&folder, &format!("{plan} --model-size 8B")), "--draft mtp", "give --model").await;
}

#[tokio::test]
async fn a_plan_lengthens_a_load_that_an_overloaded_cluster_would_absorb_as_one_burst() {
    let folder = TempDir::new().unwrap();
    let plan = "plan --gpu h100 --model-size 8B --decode 4 --max-step-tokens 8192 --rate 10000 \
                --prompt-tokens 2 --output-tokens 20 --tpot-target 40ms";
    let (out, _) = succeed(run(&folder, &format!("{plan} --requests 2000"))).await;
    assert!(out.contains("too short for queues to show"), "{out}");
    let (code, out, err) = finish(run(&folder, plan)).await;
    assert!(code == Some(3) && err.contains("Planning again"), "{out}{err}");
}
