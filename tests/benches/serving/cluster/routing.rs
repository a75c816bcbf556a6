//! Routing by cost against simpler rules and against one pooled cache, and the time that a choice takes.

use std::path::PathBuf;
use std::time::Instant;

use fastrand::Rng;
use tandem_domain::{
    Forecast, LatencyModel, Limits, Location, NodeId, PrefixHash, Role, Targets, Work,
    hashed_tokens,
};
use tandem_loadtest::plan::Trial;
use tandem_routing::{Disaggregate, Job, NodeInfo, RoutingPolicy, Table};
use tandem_sim::{Control, Rule};

use super::traffic::{Traffic, h100, serve, setup};
use crate::report::{Report, Target};

/// The parts of the nodes' time that the prompts alone would take, with a pooled cache.
const LOADS: [f64; 2] = [0.25, 0.5];

fn hits(trial: &Trial) -> f64 {
    trial.records().iter().filter_map(|record| record.cached_tokens).sum::<u64>() as f64
}

pub fn run(traces: &[PathBuf], report: &mut Report) -> anyhow::Result<()> {
    for traffic in Traffic::all(traces, &[])? {
        for nodes in [8, 64] {
            let pooled = traffic.alone(nodes as u64);
            let reading = pooled.figures.ttft.as_ref().map_or(1.0, |ttft| ttft.mean);
            for load in LOADS {
                let rate = load * nodes as f64 / reading;
                println!("Simulated, {} on {nodes} H100s at {rate:.1} requests/s", traffic.name);
                let rules = [
                    (Rule::Cost, 1),
                    (Rule::Cost, 8),
                    (Rule::RoundRobin, 1),
                    (Rule::LeastLoaded, 1),
                ];
                let trials = rules.map(|(rule, routers)| {
                    let cluster =
                        (setup([0, nodes], 2048), Control { rule, routers, ..Control::default() });
                    serve(&h100(), cluster, traffic.at(rate / traffic.rate()))
                });
                let p99 =
                    |trial: &Trial| trial.figures.ttft.as_ref().map_or(f64::NAN, |ttft| ttft.p99);
                let names = ["by cost", "by cost, 8 routers", "round robin", "least loaded"];
                for (at, (name, trial)) in names.iter().zip(&trials).enumerate() {
                    let targets = [
                        Target::AtLeast(0.9),
                        Target::AtMost(p99(&trials[2]).min(p99(&trials[3]))),
                    ];
                    // Least loaded knows every node's state at once, as only a single router can.
                    let [most_hits, soonest] = [0, 1]
                        .map(|which| if at + which < 2 { targets[which] } else { Target::None });
                    if hits(&pooled) > 0.0 {
                        report.line(
                            &format!("{name}: hits / pooled"),
                            [hits(trial) / hits(&pooled)],
                            most_hits,
                        );
                    }
                    report.line(&format!("{name}: p99 first token, s"), [p99(trial)], soonest);
                }
            }
        }
    }
    time_choices(report);
    Ok(())
}

/// Every node has a system prompt cached, and 30 conversations of 12,000 tokens.
fn time_choices(report: &mut Report) {
    println!("A choice among 250 prefill and 750 decode nodes");
    let rng = &mut Rng::with_seed(1);
    let targets = Targets { ttft: Some(5.0), gap: Some(0.1) };
    let mut table = Table::new(RoutingPolicy { targets, ..Disaggregate::Auto.into() }, 1);
    let prefix_hashes = |seed: u64, count: usize| {
        let mut rng = Rng::with_seed(seed);
        (0..count).map(move |_| PrefixHash(rng.u64(..)))
    };
    let prompt =
        |seed, count| Vec::from_iter(prefix_hashes(u64::MAX, 40).chain(prefix_hashes(seed, count)));
    for node in 0..1000 {
        let id = NodeId(node.to_string());
        let role = if node < 250 { Role::Prefill } else { Role::Decode };
        let limits = Limits { vocab: 1, context: 1 << 17, pool_tokens: 400_000 };
        table.insert(
            id.clone(),
            NodeInfo { role, names: vec!["m".into()], revision: "r".into(), limits },
        );
        let answers = if role == Role::Decode { rng.usize(..20) } else { 0 };
        let work = (0..answers)
            .fold(Work::prompt(rng.usize(..9000), 0), |sum, _| sum + Work::answer(12_000));
        let forecast = Forecast {
            load_seconds: Default::default(),
            latency: Some(LatencyModel::prior(0.001)),
            precision: [1.0; tandem_domain::TERMS],
            overrun: 1.1,
            step_tokens: 2048,
            free_tokens: 200_000,
            most_answers: None,
            work,
            deferred: Work::default(),
            demand: Default::default(),
        };
        let changes = (0..30)
            .flat_map(|chat| prompt(30 * node + chat, 160))
            .map(|mark| (mark, Some(Location::Pool)))
            .collect();
        table.report(&id, tandem_routing::Report { forecast, changes, ..Default::default() });
    }
    let mut times = Vec::from_iter((0..20_000).map(|_| {
        let prefix_hashes = &prompt(rng.u64(..60_000), 180);
        let start = Instant::now();
        let revision = &table.serving("m").expect("it is served").info.revision;
        let job = Job {
            revision,
            prompt: hashed_tokens(prefix_hashes.len()) + 9,
            prefix_hashes,
            answer: 300,
            takes_kv: true,
            avoid: &[],
        };
        let route = table.route(0.0, &job).expect("it fits");
        let time = start.elapsed();
        route.prefill.iter().chain([&route.decode]).for_each(|place| table.release(place));
        time.as_secs_f64() * 1e6
    }));
    times.sort_by(f64::total_cmp);
    report.line("median, µs", [times[times.len() / 2]], Target::AtMost(100.0));
    report.line("p99, µs", [times[times.len() * 99 / 100]], Target::None);
}
