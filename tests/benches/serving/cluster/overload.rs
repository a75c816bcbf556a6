//! Far more requests than a cluster can serve, for seconds and for half an hour.

use std::time::Duration;

use tandem_tests::process::{Server, path};
use tandem_tests::tiny::Tiny;
use tokio::time::sleep;

use crate::report::{Report, Target};
use crate::site::{Site, figure, megabytes};

/// As multiples of the most that the node has completed so far, which grows with its batches.
const LOADS: [f64; 5] = [0.7, 1.0, 1.5, 3.0, 10.0];
const SECONDS: u64 = 30;
pub const TARGETS: &str = "--ttft-target 2s --gap-target 250ms";
/// How a request of the soak may fail.
const EXPECTED: [&str; 3] = ["timeout", "gRPC ResourceExhausted", "not sent"];

fn resident(servers: &[&Server]) -> anyhow::Result<f64> {
    servers.iter().map(|server| megabytes(&server.child, "VmRSS")).sum()
}

pub async fn run(report: &mut Report) -> anyhow::Result<()> {
    println!("SmolLM2-135M on one core, with {TARGETS}");
    let site = Site::start().await?;
    let node = super::node(&site, "decode", 0, "--kv-memory 64MiB").await;
    let (router, client) = super::router(&site, "1", TARGETS, 1).await;
    let test = format!(
        "loadtest --router {} --prompt-tokens 32-96 --output-tokens 16-32 {TARGETS}",
        router.address
    );
    let flat_out =
        site.json("1", &format!("{test} --concurrency 6 --duration 15s --seed 99")).await?;
    let mut capacity = figure(&flat_out, "/runs/0/figures/throughput");
    let mut goodputs = Vec::new();
    let mut memory = [0.0; 2];
    for (load, seed) in LOADS.into_iter().zip(0..) {
        let line = format!("{test} --rate {} --duration {SECONDS}s --seed {seed}", load * capacity);
        let early = async {
            sleep(Duration::from_secs(SECONDS / 4)).await;
            resident(&[&node, &router])
        };
        let (result, early) = tokio::try_join!(site.json("1", &line), early)?;
        let [goodput, good, served] = ["goodput", "good", "succeeded"]
            .map(|name| figure(&result, &format!("/runs/0/figures/{name}")));
        println!(
            "    at {load} times {capacity:.2} requests/s: {goodput:.2} good a second, {good} of {served} admitted; misses {}",
            result["runs"][0]["figures"]["misses"]
        );
        goodputs.push(goodput);
        capacity = capacity.max(goodput);
        memory = [early, resident(&[&node, &router])?];
    }
    let peak = goodputs.iter().copied().fold(0.0, f64::max);
    report.line(
        "goodput at ten times capacity / its peak",
        [goodputs[LOADS.len() - 1] / peak],
        Target::AtLeast(0.9),
    );
    report.line(
        "memory at that run's end / early in it",
        [memory[1] / memory[0]],
        Target::AtMost(1.02),
    );
    client.wait_until_idle(0).await;
    Ok(())
}

/// Bursts of chats on a tiny model with small pools and short queues. Clients give up, and a node is
/// killed every minute.
pub async fn soak(minutes: u32, report: &mut Report) -> anyhow::Result<()> {
    println!("A soak of {minutes} minutes");
    let site = Site::start().await?;
    let model = Tiny { context: 2048, ..Tiny::default() };
    let target = model.write();
    let draft = model.draft().write();
    let node = async |role: &str| {
        let models = format!("--model {} --draft {}", path(&target), path(&draft));
        site.serve("0,1", &format!("node --role {role} {models} --threads 1 --kv-memory 1MiB --max-queue 4 --max-step-tokens 64")).await
    };
    let nodes = [node("prefill").await, node("decode").await, node("decode").await];
    let (router, client) = super::router(&site, "0,1", "--disaggregate auto", 3).await;
    // Prompts are made of words, and the tiny model takes a token for each letter.
    let test = format!(
        "loadtest --router {} --arrival bursty --burstiness 5 --rate 30 --duration 1m --timeout 100ms --turns 2 \
         --prefix-tokens 20 --prefixes 9 --prompt-tokens 2-50 --output-tokens 1-400 --output result.json",
        router.address
    );
    let servers = Vec::from_iter(nodes.iter().chain([&router]));
    let mut counts = std::collections::BTreeMap::new();
    let mut memory = Vec::new();
    for minute in 0..minutes {
        let line = format!("{test} --seed {minute}");
        let mut victim = node(["decode", "prefill"][minute as usize % 2]).await;
        let kill = async {
            sleep(Duration::from_secs(30)).await;
            Ok(victim.child.kill().await?)
        };
        let figures =
            tokio::try_join!(site.json("0,1", &line), kill)?.0["runs"][0]["figures"].take();
        *counts.entry("whole".to_owned()).or_insert(0.0) += figure(&figures, "/succeeded");
        for (kind, failures) in figures["failures"].as_object().into_iter().flatten() {
            anyhow::ensure!(EXPECTED.contains(&kind.as_str()), "{kind}: {failures}");
            *counts.entry(kind.clone()).or_insert(0.0) += figure(failures, "/count");
        }
        memory.push(resident(&servers)?);
    }
    sleep(Duration::from_secs(5)).await;
    let statuses = client.nodes().await;
    anyhow::ensure!(statuses.len() == nodes.len(), "a node was lost");
    let preemptions: u64 =
        statuses.iter().map(|node| node.totals.unwrap_or_default().preemptions).sum();
    println!("    {counts:?}, {preemptions} preemptions; MB by the minute: {memory:.0?}");
    anyhow::ensure!(
        preemptions > 0 && EXPECTED.iter().all(|kind| counts.contains_key(*kind)),
        "the load was too light to cancel, turn away and preempt requests"
    );
    let held = statuses
        .iter()
        .flat_map(|node| [node.target_kv, node.draft_kv])
        .map(|pool| pool.unwrap_or_default().used);
    report.line(
        "blocks that are neither free nor cached",
        [held.sum::<u64>() as f64],
        Target::AtMost(0.0),
    );
    report.line(
        "memory at the end / after a third",
        [memory[memory.len() - 1] / memory[memory.len() / 3]],
        Target::AtMost(1.1),
    );
    Ok(())
}
