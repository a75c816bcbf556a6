//! A light key's goodput alone, and beside a key that sends ten times what the node can serve.

use std::time::Duration;

use serde_json::Value;
use tokio::time::sleep;

use super::overload::TARGETS;
use crate::report::{Report, Target};
use crate::site::{Site, figure};

/// As multiples of the throughput of six clients, which larger batches exceed by up to half.
const LIGHT_LOAD: f64 = 0.1;
const FLOOD_LOAD: f64 = 16.0;
/// By which the flood begins before the light key, and ends after it.
const LEAD_SECONDS: u64 = 3;

/// The same requests are sent in each run, so each has a key, and with it a cache, of its own.
const KEYS: &str = "--api-key alone --api-key light --api-key flood";

fn of(result: &Value, name: &str) -> f64 {
    figure(result, &format!("/runs/0/figures/{name}"))
}

fn describe(who: &str, result: &Value) {
    let [requests, served, good] = ["requests", "succeeded", "good"].map(|name| of(result, name));
    let misses = &result["runs"][0]["figures"]["misses"];
    println!("    {who}: {requests} sent, {served} served, {good} good; misses {misses}");
}

pub async fn run(seconds: u64, report: &mut Report) -> anyhow::Result<()> {
    println!("Two keys on SmolLM2-135M on one core, with {TARGETS}");
    let site = Site::start().await?;
    let _node = super::node(&site, "decode", 0, "--kv-memory 64MiB").await;
    let router = site.serve("1", &format!("router --grpc 127.0.0.1:0 {TARGETS} {KEYS}")).await;
    let test = async |key: &str, load: String| {
        let lengths = "--prompt-tokens 32-96 --output-tokens 16-32";
        let address = &router.address;
        let line =
            format!("loadtest --router {address} --api-key {key} {lengths} {TARGETS} {load}");
        site.json("1", &line).await
    };
    let flat_out = test("flood", format!("--concurrency 6 --duration {}s --seed 99", seconds / 3));
    let capacity = of(&flat_out.await?, "throughput");
    let light = async |key: &str| {
        sleep(Duration::from_secs(LEAD_SECONDS)).await;
        test(key, format!("--rate {} --duration {seconds}s --seed 0", LIGHT_LOAD * capacity)).await
    };
    let flood = |seed: u32| {
        let seconds = seconds + 2 * LEAD_SECONDS;
        test(
            "flood",
            format!("--rate {} --duration {seconds}s --seed {seed}", FLOOD_LOAD * capacity),
        )
    };

    let alone = light("alone").await?;
    describe("the light key alone", &alone);
    let (beside, flooded) = tokio::try_join!(light("light"), flood(1))?;
    describe("beside the flood", &beside);
    describe("the flood", &flooded);
    let (shared, _) = tokio::try_join!(light("flood"), flood(2))?;
    describe("under the flood's own key", &shared);

    let served = of(&flooded, "throughput") + of(&beside, "throughput");
    let overload = FLOOD_LOAD * capacity / served;
    report.line("the flood's rate / all that is served", [overload], Target::AtLeast(10.0));
    // Each run has the same requests at the same times. Their rate would also follow when the last one ends.
    let kept = |result| [of(result, "good") / of(&alone, "good")];
    report.line("light goodput beside the flood / alone", kept(&beside), Target::AtLeast(0.95));
    report.line("the same under the flood's key", kept(&shared), Target::None);
    Ok(())
}
