//! The hits of simulated H100s with host tiers of several sizes, against those of one cache without bounds.

use std::path::PathBuf;

use tandem_loadtest::plan::{Stated, Trial};
use tandem_loadtest::record::Targets;
use tandem_sim::{Control, Device, Load, Profile, Setup, Tiers};

use super::models::llama_70b;
use crate::cluster::traffic::{NO_TARGETS, Traffic, setup};
use crate::report::{Report, Target};

const RANKS: usize = 8;
/// For each GPU. The third is a node's default on a DGX H100, and the last is three quarters of its 2 TiB.
const HOST_GIB: [u64; 4] = [0, 64, 128, 192];
/// The nodes that serve a trace at its own speed.
const TRACE_NODES: usize = 4;
const AGENT_NODES: usize = 2;
const AGENTS: usize = 16;
const TARGETS: Targets = Targets { ttft: Some(10.0), tpot: Some(0.1), ..NO_TARGETS };

pub fn run(traces: &[PathBuf], report: &mut Report) -> anyhow::Result<()> {
    let stated = Stated { device: &Device::H100, target: &llama_70b(), draft: None };
    // The agents' prompts, and a few of Mooncake's, are longer than this model takes.
    let profile = &Profile { context: 1 << 19, ..stated.profile(RANKS).expect("it fits") };
    for traffic in Traffic::all(traces, &[])? {
        compare(profile, TRACE_NODES, &traffic.name, traffic.at(1.0), report);
    }
    let agents = Traffic::generated("agents", &format!("--agent --concurrency {AGENTS}"))?;
    let load = Load { concurrency: Some(AGENTS), think: 0.0, ..agents.at(1.0) };
    compare(profile, AGENT_NODES, &format!("{AGENTS} agents"), load, report);
    Ok(())
}

fn compare(profile: &Profile, nodes: usize, name: &str, load: Load<'_>, report: &mut Report) {
    let model = &profile.target.model;
    println!("Simulated, {name}: {model} on {nodes} nodes of {RANKS} H100s; good if {TARGETS}");
    println!(
        "    GiB a GPU  hits / unbounded  of all tokens  TTFT mean   p90   good  goodput/s  busy"
    );
    let mut hits = 0.0;
    for gib in HOST_GIB {
        let tiers = Tiers { host_bytes: Some((gib * RANKS as u64) << 30), ..Tiers::NONE };
        let setup = Setup { tiers, ..setup([0, nodes], 2048) };
        let trial = Trial::run_with(profile, setup, Control::default(), load, TARGETS, false);
        let Trial { figures, usage, .. } = trial.expect("it does not give up");
        let ttft = figures.ttft.expect("requests are answered");
        // A request's reusable tokens follow from the workload alone, and not from any simulated cache.
        let Some(share) = figures.reusable_cached_share else {
            return println!("    no prompt repeats another");
        };
        hits = share;
        println!(
            "    {gib:>9}  {hits:>16.3}  {:>13.3}  {:>9.2}  {:>5.2}  {:>4.2}  {:>9.3}  {:>4.2}",
            figures.cached_share.unwrap_or(0.0),
            ttft.mean,
            ttft.p90,
            figures.attainment,
            figures.goodput,
            usage.decode_busy,
        );
    }
    report.line("hits with the largest tier / unbounded", [hits], Target::AtLeast(0.9));
}
