//! The planner's predictions against real clusters, and its speed.

use std::time::Instant;

use futures_util::future::try_join_all;
use tandem_tests::REAL_MODEL;
use tandem_tests::client::Client;

use crate::report::{Report, Target};
use crate::site::{Site, figure};

const LARGER: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";
const LENGTHS: &str = "--prompt-tokens 32-160 --output-tokens 16-48";
/// The offered loads, as parts of what the cluster is predicted to complete when it is never idle.
/// The best of their goodputs is the cluster's.
const LOADS: [f64; 3] = [0.5, 0.65, 0.8];
/// The targets are this percentile of what is predicted at the second load, so that they bind.
const PERCENTILE: &str = "p90";
/// Profiles and runs take short turns, since a shared machine's speed drifts within a minute.
const SECONDS: u32 = 12;
const ROUNDS: usize = 3;

/// A name, the model and its draft, and each node's role and cores.
type Cluster = (&'static str, [&'static str; 2], &'static [(&'static str, &'static str)]);

const CLUSTERS: [Cluster; 5] = [
    ("one node on one core", [REAL_MODEL, "none"], &[("decode", "0")]),
    ("one node on two cores", [REAL_MODEL, "none"], &[("decode", "0,1")]),
    ("two decode nodes", [REAL_MODEL, "none"], &[("decode", "0"), ("decode", "1")]),
    ("a prefill and a decode node", [REAL_MODEL, "none"], &[("prefill", "0"), ("decode", "1")]),
    ("360M with a draft, on two cores", [LARGER, REAL_MODEL], &[("decode", "0,1")]),
];

pub async fn time(report: &mut Report) -> anyhow::Result<()> {
    println!("The simulator on one core");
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
    Ok(())
}

/// `only` has the numbers of the clusters, from 1, or none for all.
pub async fn run(only: &[usize], report: &mut Report) -> anyhow::Result<()> {
    println!("The planner against real clusters");
    for (_, cluster) in
        (1..).zip(CLUSTERS).filter(|(number, _)| only.is_empty() || only.contains(number))
    {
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
    // Nodes that share a machine slow each other, so all their cores are timed at once.
    let profile = async || {
        let time = |((_, cores), number): (&(&str, &str), u32)| {
            site.tandem(cores, &format!("doctor --quick --profile {number}.json {models}")).output()
        };
        for timed in try_join_all(roles.iter().zip(0..).map(time)).await? {
            anyhow::ensure!(timed.status.success(), "{}", String::from_utf8_lossy(&timed.stderr));
        }
        anyhow::Ok(())
    };
    profile().await?;
    let router = site.serve("0,1", "router --grpc 127.0.0.1:0").await;
    let mut nodes = Vec::new();
    for (role, cores) in roles {
        nodes.push(
            site.serve(cores, &format!("node --role {role} --draft-tokens 5 {models}")).await,
        );
    }
    Client::connect(&router.address)
        .await
        .wait_until("all have joined", |all| all.len() == roles.len())
        .await;
    let test = format!("loadtest --router {} {LENGTHS}", router.address);
    // Other words than the test's. It also gives the accept length, which a profile cannot know.
    let warm = site.json("0,1", &format!("{test} --requests 12 --concurrency 2 --seed 1")).await?;
    let accept_length = figure(&warm, "/runs/0/figures/accept_length");
    let drafted = if draft == "none" { 0 } else { 5 };

    let prefill = roles.iter().filter(|(role, _)| *role == "prefill").count();
    let plan = format!(
        "plan --profile 0.json {LENGTHS} --prefill {prefill} --decode {} --max-step-tokens 512 \
         --draft-tokens {drafted} --accept-length {accept_length} --link-gbits 16",
        roles.len() - prefill
    );
    let flat_out = site.json("0,1", &format!("{plan} --concurrency 16 --requests 400")).await?;
    let rates = LOADS.map(|load| load * figure(&flat_out, "/recommended/figures/throughput"));
    let free = site.json("0,1", &format!("{plan} --rate {} --requests 1000", rates[1])).await?;
    let [ttft, tpot] = ["ttft", "tpot"]
        .map(|time| figure(&free, &format!("/recommended/figures/{time}/{PERCENTILE}")));

    // For each load, simulated and measured: the good requests and the seconds.
    let mut sums = [[[0.0; 2]; 2]; LOADS.len()];
    for (seed, at) in (2..).zip((0..ROUNDS).flat_map(|_| 0..LOADS.len())) {
        profile().await?;
        let load = format!(
            "--rate {} --duration {SECONDS}s --seed {seed} --ttft-target {ttft}s --tpot-target {tpot}s",
            rates[at]
        );
        let predicted =
            site.json("0,1", &format!("{plan} {load}")).await?["recommended"]["figures"].take();
        let measured =
            site.json("0,1", &format!("{test} {load}")).await?["runs"][0]["figures"].take();
        for (sum, figures) in sums[at].iter_mut().zip([predicted, measured]) {
            *sum = [sum[0] + figure(&figures, "/good"), sum[1] + figure(&figures, "/seconds")];
        }
    }
    let goodputs = sums.map(|sides| sides.map(|[good, seconds]| good / seconds));
    let best = [0, 1].map(|side| goodputs.iter().map(|both| both[side]).fold(0.0, f64::max));
    println!("    at {rates:.2?} a second, simulated and measured goodput: {goodputs:.2?}");
    report.line(
        &format!("{name}: error in goodput"),
        [(best[0] / best[1] - 1.0).abs()],
        Target::AtMost(0.15),
    );
    Ok(())
}
