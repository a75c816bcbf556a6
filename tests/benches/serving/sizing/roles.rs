//! `--role auto` against the best fixed split of the same nodes, on traffic that swings and on steady traffic.

use tandem_loadtest::plan::{FixedWidths, Model, NodeChoices, Stated, Widths};
use tandem_loadtest::record::Targets;
use tandem_sim::{Device, Disaggregate, Session};

use super::highest_rate::{Best, Point, Setting};
use super::{Options, models};
use crate::cluster::traffic::{NO_TARGETS, Traffic};
use crate::report::{Report, Target};

const NODES: usize = 4;
const TTFT: f64 = 3.0;

const DOCUMENTS: &str = "--prompt-tokens 8000~2400 --output-tokens 150~45";
const REASONING: &str = "--prompt-tokens 500~150 --output-tokens 2000~600";
const CHAT: &str = "--prompt-tokens 2000~1500 --output-tokens 400~300";

struct Scenario {
    name: &'static str,
    model: fn() -> Model,
    width: usize,
    gap: f64,
    /// The kinds of request, one after the other at one rate.
    phases: &'static [&'static str],
    requests_in_phase: usize,
    target: Target,
}

const SWING: Scenario = Scenario {
    name: "documents and reasoning in turn",
    model: models::qwen3_235b_fp8,
    width: 4,
    gap: 0.025,
    phases: &[DOCUMENTS, REASONING, DOCUMENTS, REASONING],
    requests_in_phase: 1500,
    target: Target::AtLeast(1.2),
};

/// Where one split is always about the best, little may be lost.
const EVEN: Scenario = Scenario {
    phases: &[DOCUMENTS, REASONING, DOCUMENTS],
    requests_in_phase: 1000,
    target: Target::AtLeast(0.95),
    ..SWING
};

const SCENARIOS: [Scenario; 6] = [
    SWING,
    Scenario {
        name: "the same in short turns",
        requests_in_phase: 400,
        target: Target::None,
        ..SWING
    },
    Scenario { name: "the same with a loose gap", gap: 0.05, ..EVEN },
    Scenario { name: "the same on a dense model", model: models::llama_8b, width: 1, ..EVEN },
    Scenario { name: "steady documents", phases: &[DOCUMENTS; 3], ..EVEN },
    Scenario { name: "steady chat", phases: &[CHAT; 3], ..EVEN },
];

impl Scenario {
    fn traffic(&self) -> anyhow::Result<Traffic> {
        let mut sessions = Vec::<Session>::new();
        for (seed, lengths) in self.phases.iter().enumerate() {
            let flags =
                format!("--rate 1 --requests {} --seed {seed} {lengths}", self.requests_in_phase);
            let start = sessions.last().map_or(0.0, |last| last.at);
            let phase = Traffic::generated(self.name, &flags)?.sessions.into_iter();
            sessions.extend(phase.map(|session| Session { at: start + session.at, ..session }));
        }
        Ok(Traffic { name: self.name.into(), sessions })
    }

    fn split(&self, prefill: usize) -> Setting {
        Setting {
            nodes: [prefill, NODES - prefill],
            widths: Widths { prefill: self.width, decode: self.width },
            mode: Disaggregate::Auto,
            step_tokens: 2048,
            has_gap_target: true,
            has_ttft_target: true,
            has_auto_roles: false,
        }
    }
}

pub fn run(options: &Options, report: &mut Report) -> anyhow::Result<()> {
    let device = &options.device(Device::H200);
    println!(
        "Simulated, not measured: the highest rate at which {NODES} nodes keep 90% of requests good"
    );
    for scenario in SCENARIOS {
        let target = &(scenario.model)();
        let choices =
            &NodeChoices::stated(Stated { device, target, draft: None }, FixedWidths::default())?;
        let targets = Targets { ttft: Some(TTFT), gap: Some(scenario.gap), ..NO_TARGETS };
        let point = Point { choices, traffic: &scenario.traffic()?, targets };
        let splits = Vec::from_iter((0..NODES).map(|prefill| scenario.split(prefill)));
        let fixed = point.best(&splits, Best { setting: splits[NODES / 2], rate: NODES as f64 });
        // As in a real cluster, all nodes start by decoding.
        let auto = point.rate(Setting { has_auto_roles: true, ..splits[0] }, fixed.rate);
        println!(
            "{}: {} on {} × {} a node; {targets}",
            scenario.name,
            target.name(),
            scenario.width,
            device.name
        );
        println!("  fixed {:.2} requests/s with {}", fixed.rate, fixed.setting);
        println!("  auto  {auto:.2} requests/s");
        report.line("--role auto / the best fixed split", [auto / fixed.rate], scenario.target);
    }
    Ok(())
}
