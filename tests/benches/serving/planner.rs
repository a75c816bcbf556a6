//! The planner's predictions against real clusters, and its speed.

use std::time::Instant;

use tandem_tests::REAL_MODEL;
use tandem_tests::client::Client;

use crate::report::{Report, Target};
use crate::site::{Site, figure};

const LARGER: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";
const LENGTHS: &str = "--prompt-tokens 32-160 --output-tokens 16-48";
/// The offered load, as a part of what the cluster is predicted to complete when it is never idle.
const LOAD: f64 = 0.75;
/// The targets are the predicted percentile of each figure, so that an error either way shows.
const PERCENTILE: &str = "p90";
const SECONDS: u32 = 60;

/// A name, the model and its draft, and each node's role and cores.
type Cluster = (&'static str, [&'static str; 2], &'static [(&'static str, &'static str)]);

const CLUSTERS: [Cluster; 4] = [
    ("one node on two cores", [REAL_MODEL, "none"], &[("decode", "0,1")]),
    ("two decode nodes", [REAL_MODEL, "none"], &[("decode", "0"), ("decode", "1")]),
    ("a prefill and a decode node", [REAL_MODEL, "none"], &[("prefill", "0"), ("decode", "1")]),
    ("360M with a draft, on two cores", [LARGER, REAL_MODEL], &[("decode", "0,1")]),
];

pub async fn run(report: &mut Report) -> anyhow::Result<()> {
    println!("The planner");
    let site = Site::start().await?;
    let hour = "plan --gpu h100 --model-size 8B --prefill 16 --decode 48 --max-step-tokens 2048 --duration 1h \
                --prompt-tokens 1150~1100 --output-tokens 210~160";
    for (rate, target) in [(64, Target::AtMost(60.0)), (256, Target::None)] {
        let start = Instant::now();
        site.json("0", &format!("{hour} --rate {rate}")).await?;
        report.line(
            &format!("an hour of 64 nodes at {rate} requests/s, s"),
            [start.elapsed().as_secs_f64()],
            target,
        );
    }
    for cluster in CLUSTERS {
        predict(&Site::start().await?, cluster, report).await?;
    }
    Ok(())
}

async fn predict(
    site: &Site,
    (name, [model, draft], roles): Cluster,
    report: &mut Report,
) -> anyhow::Result<()> {
    let models = format!("--model {model} --draft {draft} --kv-memory 1GiB");
    let timed = site
        .tandem(roles[0].1, &format!("doctor --profile profile.json {models}"))
        .output()
        .await?;
    anyhow::ensure!(timed.status.success(), "{}", String::from_utf8_lossy(&timed.stderr));
    let (router, mut nodes) = (site.serve("0,1", "router --grpc 127.0.0.1:0").await, Vec::new());
    for (role, cores) in roles {
        nodes.push(site.serve(cores, &format!("node --role {role} {models}")).await);
    }
    Client::connect(&router.address)
        .await
        .wait_until("all have joined", |all| all.len() == roles.len())
        .await;
    let test = format!("loadtest --router {} {LENGTHS}", router.address);
    // Other words than the test's. It also gives the accept length, which a profile cannot know.
    let warm = site.json("0,1", &format!("{test} --requests 12 --concurrency 2 --seed 1")).await?;
    let (accept_length, drafted) =
        (figure(&warm, "/runs/0/figures/accept_length"), if draft == "none" { 0 } else { 5 });

    let prefill = roles.iter().filter(|(role, _)| *role == "prefill").count();
    let plan = format!(
        "plan --profile profile.json {LENGTHS} --prefill {prefill} --decode {} --max-step-tokens 512 \
         --draft-tokens {drafted} --accept-length {accept_length} --link-gbits 16",
        roles.len() - prefill
    );
    let flat_out = site.json("0,1", &format!("{plan} --concurrency 16 --requests 400")).await?;
    let load = format!(
        "--rate {} --duration {SECONDS}s",
        LOAD * figure(&flat_out, "/recommended/figures/throughput")
    );
    let free = site.json("0,1", &format!("{plan} {load}")).await?;
    let [ttft, tpot] = ["ttft", "tpot"]
        .map(|time| figure(&free, &format!("/recommended/figures/{time}/{PERCENTILE}")));
    let load = format!("{load} --ttft-target {ttft}s --tpot-target {tpot}s");
    let predicted =
        site.json("0,1", &format!("{plan} {load}")).await?["recommended"]["figures"].take();
    let measured = site.json("0,1", &format!("{test} {load}")).await?["runs"][0]["figures"].take();

    let both = |pointer| [figure(&predicted, pointer), figure(&measured, pointer)];
    let ([simulated, real], [ttft, tpot, good]) =
        (both("/goodput"), ["/ttft/p50", "/tpot/p50", "/attainment"].map(both));
    report.line(
        &format!("{name}: error in goodput"),
        [(simulated / real - 1.0).abs()],
        Target::AtMost(0.15),
    );
    println!(
        "    simulated and measured: goodput {:.2?}, good {good:.2?}, median first token {ttft:.3?}, per token {tpot:.3?}",
        [simulated, real]
    );
    Ok(())
}
