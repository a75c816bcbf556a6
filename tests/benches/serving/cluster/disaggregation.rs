//! A prefill and a decode node against two decode nodes, as the limit on token gaps tightens.

use std::path::Path;

use tandem_loadtest::record::{Record, Targets};

use super::traffic::NO_TARGETS;
use crate::plot::{self, Axes};
use crate::report::{Report, Target};
use crate::site::Site;

/// In plain steps.
const LIMITS: [f64; 4] = [1.5, 2.0, 3.0, 5.0];
/// The limit on the first token, in what nine of ten requests take alone.
pub const TTFT: f64 = 4.0;
const NAMES: [&str; 5] = [
    "1 + 1, auto",
    "1 + 1, always",
    "1 + 1, never",
    "2 decode, best fixed chunk",
    "2 decode, --gap-target",
];
const AXES: Axes =
    Axes { x: "limit on gaps, in plain steps", y: "goodput, requests a second", is_rising: true };

/// The 90th percentiles of the first token and of the longest gap.
pub fn usual(records: &[Record]) -> [f64; 2] {
    let figures: [fn(&Record) -> f64; 2] = [|r| r.ttft().unwrap_or(0.0), |r| r.longest_gap];
    figures.map(|figure| {
        let mut all = Vec::from_iter(records.iter().map(figure));
        all.sort_by(f64::total_cmp);
        all[all.len() * 9 / 10]
    })
}

/// `rows` has each limit with the goodputs in the order of [`NAMES`].
fn show(
    rows: &[(f64, Vec<f64>)],
    plots: Option<&Path>,
    file: &str,
    title: &str,
    report: &mut Report,
) -> anyhow::Result<()> {
    println!("    {NAMES:?}");
    for (limit, goodputs) in rows {
        println!("    at {limit}: {goodputs:.3?}");
        let fixed = goodputs[1].max(goodputs[2]);
        let ratio = (fixed > 0.0).then(|| goodputs[0] / fixed);
        ratio.map(|ratio| {
            report.line("auto / the better fixed mode", [ratio], Target::AtLeast(0.95))
        });
        if goodputs[3] > 0.0 {
            let ratio = goodputs[4] / goodputs[3];
            report.line("--gap-target / the best fixed chunk", [ratio], Target::AtLeast(0.95));
        }
    }
    let curve = |(at, name): (usize, &&str)| {
        (name.to_string(), rows.iter().map(|(x, y)| (*x, y[at])).collect())
    };
    plot::write(plots, file, title, AXES, &Vec::from_iter(NAMES.iter().enumerate().map(curve)))
}

/// One load for all, which keeps a prefill node busy for about half of the time. Its goodput is the
/// requests that meet the targets, over the time in which they came.
pub async fn measured(plots: Option<&Path>, report: &mut Report) -> anyhow::Result<()> {
    const REQUESTS: f64 = 50.0;
    let site = Site::start().await?;
    let test = async |nodes: usize, flags: &str, load: &str| {
        let (router, _) = super::router(&site, "0,1", flags, nodes).await;
        let line = format!(
            "loadtest --router {} --prompt-tokens 32-224 --output-tokens 16-32 {load}",
            router.address
        );
        site.json("0,1", &format!("{line} --output result.json")).await?;
        let file = tandem_loadtest::stored::read::<tandem_loadtest::report::Report>(
            &site.folder.path().join("result.json"),
        )?;
        anyhow::Ok(file.runs.into_iter().flat_map(|run| run.requests).collect::<Vec<_>>())
    };
    // Each run has new nodes, so that it finds nothing cached.
    let start = async |roles: [&str; 2], chunk: usize| {
        let flags = format!("--kv-memory 256MiB --max-step-tokens {chunk}");
        [
            super::node(&site, roles[0], 0, &flags).await,
            super::node(&site, roles[1], 1, &flags).await,
        ]
    };
    let stop = async |nodes: [tandem_tests::process::Server; 2]| {
        for mut node in nodes {
            node.child.kill().await?;
        }
        anyhow::Ok(())
    };
    let nodes = start(["prefill", "decode"], 512).await;
    let alone = test(2, "--disaggregate always", "--requests 10 --seed 1").await?;
    let ([ttft, _], mean) =
        (usual(&alone), alone.iter().filter_map(Record::ttft).sum::<f64>() / 10.0);
    let plain = alone.iter().filter_map(Record::tpot).sum::<f64>() / 10.0;
    let rate = 0.5 / mean;
    let ttft = TTFT * ttft;
    println!(
        "SmolLM2-135M, one core a node, {rate:.2} requests/s: a plain step is {:.1} ms, the first token's limit {ttft:.1} s",
        plain * 1e3
    );
    let load = format!("--rate {rate} --requests {REQUESTS}");
    let good = |records: &[Record], limit: f64| {
        let targets = Targets { ttft: Some(ttft), gap: Some(limit * plain), ..NO_TARGETS };
        rate * records.iter().filter(|record| targets.strain(record) <= 1.0).count() as f64
            / REQUESTS
    };
    stop(nodes).await?;

    let mut rows = Vec::from(LIMITS.map(|limit| (limit, vec![0.0; NAMES.len()])));
    let aiming = async |first_role: &str, mode: &str, limit: f64| {
        let nodes = start([first_role, "decode"], 512).await;
        let gap = limit * plain;
        let flags = format!("--disaggregate {mode} --ttft-target {ttft}s --gap-target {gap}s");
        // Nodes keep a target only once they have timed steps with prompts and answers in them.
        test(2, &flags, &format!("--rate {rate} --requests 10 --seed 1")).await?;
        let goodput = good(&test(2, &flags, &load).await?, limit);
        stop(nodes).await?;
        anyhow::Ok(goodput)
    };
    // Runs that are compared follow each other, since the host's speed drifts.
    for chunk in [4, 8, 16] {
        let nodes = start(["decode"; 2], chunk).await;
        let records = test(2, &format!("--ttft-target {ttft}s"), &load).await?;
        rows.iter_mut().for_each(|(limit, row)| row[3] = good(&records, *limit).max(row[3]));
        stop(nodes).await?;
    }
    for (limit, row) in &mut rows {
        row[4] = aiming("decode", "never", *limit).await?;
    }
    for (limit, row) in &mut rows {
        for (at, mode) in ["auto", "always", "never"].into_iter().enumerate() {
            row[at] = aiming("prefill", mode, *limit).await?;
        }
    }
    show(&rows, plots, "goodput-cpu.svg", "SmolLM2-135M on two cores", report)
}
