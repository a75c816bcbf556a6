//! Published comparisons of disaggregated with colocated serving, repeated in the simulator.
//!
//! Each takes its source's setup, data-sheet figures and the one efficiency that all share. All three
//! sources ran vLLM, so ranks all-reduce. The scheduler is Tandem's.

use std::ops::ControlFlow;

use tandem_domain::{RequestError, RequestStats};
use tandem_loadtest::plan::{Combining, Model, Widths};
use tandem_sim::{Control, Device, Efficiency, Load, Observer, Profile, Profiles, Rule, Shard};

use super::{Options, models};
use crate::cluster::traffic::{Traffic, setup};
use crate::report::{Report, Target};

const EFFICIENCY: f64 = 0.5;
/// Each figure is the mean over so many seeds of the workload.
const SEEDS: usize = 5;

/// One side of a comparison.
struct Side {
    /// Prefill and decode nodes.
    nodes: [usize; 2],
    widths: Widths,
    step_tokens: usize,
    rule: Rule,
    published: f64,
}

struct Measurement {
    source: &'static str,
    device: Device,
    model: Model,
    /// 2 where the server multiplies in FP8, which data sheets rate at twice bfloat16.
    gemm_speedup: f64,
    link_gbits: f64,
    workload: Workload,
    figure: Figure,
    colocated: Side,
    disaggregated: Side,
}

struct Workload {
    /// As `tandem loadtest` takes them.
    flags: &'static str,
    /// If set, each turn after a conversation's first adds so many tokens.
    later_turn_tokens: Option<u32>,
    concurrency: Option<usize>,
    think_seconds: f64,
}

#[derive(Clone, Copy, Debug)]
enum Figure {
    /// Those with a first token within 1 s, and 99% of their gaps within 50 ms.
    GoodRequests,
    MeanLatencySeconds,
    RequestsPerSecond,
}

/// AMD and Embedded LLM, "Why Your Single-Node vLLM Setup Needs Prefill-Decode Disaggregation", vLLM blog,
/// 7 April 2026, table 3: two instances of width 4 against the MORI-IO connector's write mode.
fn mori_io() -> Measurement {
    let widths = Widths { prefill: 4, decode: 4 };
    Measurement {
        source: "vLLM blog, MORI-IO",
        // A GPU has a link of 64 GB/s to each other, and so three within a node of four.
        device: Device {
            name: "MI300X",
            memory: 192e9,
            bandwidth: 5300e9,
            operations: 1307e12,
            interconnect: 3.0 * 64e9,
            ..Device::H100
        },
        model: models::qwen3_235b_fp8(),
        gemm_speedup: 2.0,
        // The source names RDMA, and no rate.
        link_gbits: 400.0,
        workload: Workload::open_loop(
            "--rate 8 --requests 100 --prompt-tokens 2000 --output-tokens 1000",
        ),
        figure: Figure::GoodRequests,
        colocated: Side {
            nodes: [0, 2],
            widths,
            step_tokens: 8192,
            rule: Rule::RoundRobin,
            published: 30.0,
        },
        disaggregated: Side {
            nodes: [1, 1],
            widths,
            step_tokens: 4096,
            rule: Rule::Cost,
            published: 73.0,
        },
    }
}

/// github.com/llm-d/llm-d, `guides/pd-disaggregation/README.md` at 00dd867: 16 replicas behind a
/// Kubernetes Service against its guide's deployment. Steps have vLLM's default size.
fn llm_d() -> Measurement {
    let widths = Widths { prefill: 1, decode: 1 };
    Measurement {
        source: "llm-d's guide",
        device: Device::H200,
        model: models::gpt_oss_120b(),
        gemm_speedup: 1.0,
        // The source names InfiniBand, and no rate.
        link_gbits: 400.0,
        workload: Workload::open_loop(
            "--rate 45 --arrival constant --requests 5400 --prompt-tokens 5000 --output-tokens 250",
        ),
        figure: Figure::MeanLatencySeconds,
        colocated: Side {
            nodes: [0, 16],
            widths,
            step_tokens: 8192,
            rule: Rule::Random,
            published: 6.7,
        },
        disaggregated: Side {
            nodes: [8, 2],
            widths: Widths { decode: 4, ..widths },
            step_tokens: 8192,
            rule: Rule::Cost,
            published: 3.5,
        },
    }
}

/// SOURCE: eight replicas against its best split, at 24 conversations.
fn capacity_scan() -> Measurement {
    let widths = Widths { prefill: 1, decode: 1 };
    Measurement {
        source: "PAP's capacity scan",
        device: Device { name: "L20", operations: 119.5e12, ..Device::L40S },
        model: models::qwen3_8b(),
        gemm_speedup: 1.0,
        // PCIe 4, within one machine.
        link_gbits: 256.0,
        workload: Workload {
            flags: "--requests 640 --turns 5 --prompt-tokens 8021 --output-tokens 32~10",
            later_turn_tokens: Some(1408),
            concurrency: Some(24),
            // The mean of its 3, 3, 1 and 3 s.
            think_seconds: 2.5,
        },
        figure: Figure::RequestsPerSecond,
        colocated: Side {
            nodes: [0, 8],
            widths,
            step_tokens: 2048,
            rule: Rule::Cost,
            published: 5.383,
        },
        disaggregated: Side {
            nodes: [6, 2],
            widths,
            step_tokens: 2048,
            rule: Rule::Cost,
            published: 3.785,
        },
    }
}

impl Workload {
    fn open_loop(flags: &'static str) -> Self {
        Self { flags, later_turn_tokens: None, concurrency: None, think_seconds: 0.0 }
    }

    fn traffic(&self, seed: usize) -> anyhow::Result<Traffic> {
        let mut traffic = Traffic::generated("", &format!("{} --seed {seed}", self.flags))?;
        if let Some(tokens) = self.later_turn_tokens {
            let later = traffic.sessions.iter_mut().flat_map(|session| &mut session.turns[1..]);
            later.for_each(|turn| turn.input[0].len = tokens);
        }
        Ok(traffic)
    }
}

/// For each request, when it was due and when each of its tokens came.
#[derive(Default)]
struct Timelines(Vec<Vec<f64>>);

impl Observer for Timelines {
    fn due(&mut self, now: f64, _: usize, _: usize, _: usize) {
        self.0.push(vec![now]);
    }

    fn tokens(&mut self, now: f64, request: usize, _: usize) {
        self.0[request].push(now);
    }

    fn ended(
        &mut self,
        _: f64,
        _: usize,
        outcome: Result<RequestStats, RequestError>,
    ) -> ControlFlow<()> {
        outcome.expect("every request fits");
        ControlFlow::Continue(())
    }
}

impl Figure {
    fn of(self, Timelines(requests): &Timelines) -> f64 {
        let count = requests.len() as f64;
        let end = |times: &Vec<f64>| times[times.len() - 1];
        let is_good = |times: &&Vec<f64>| {
            let long_gaps = times[1..].windows(2).filter(|pair| pair[1] - pair[0] >= 0.05).count();
            times[1] - times[0] < 1.0 && 100 * long_gaps <= times.len() - 2
        };
        match self {
            Self::GoodRequests => requests.iter().filter(is_good).count() as f64,
            Self::MeanLatencySeconds => {
                requests.iter().map(|times| end(times) - times[0]).sum::<f64>() / count
            }
            Self::RequestsPerSecond => count / requests.iter().map(end).fold(0.0, f64::max),
        }
    }

    /// How many times better disaggregation is.
    fn gain(self, colocated: f64, disaggregated: f64) -> f64 {
        match self {
            Self::MeanLatencySeconds => colocated / disaggregated,
            Self::GoodRequests | Self::RequestsPerSecond => disaggregated / colocated,
        }
    }
}

impl Measurement {
    fn simulate(&self, side: &Side, efficiency: f64) -> anyhow::Result<f64> {
        let device = Device { efficiency: Efficiency::uniform(efficiency), ..self.device };
        let mut model = self.model.clone();
        model.combining = Combining::AllReduce;
        let profile = |ranks| {
            let shard = Shard { gemm_speedup: self.gemm_speedup, ..model.shard(ranks) };
            Profile::stated(&device, &shard, None).expect("the source ran it")
        };
        let profiles = Profiles {
            prefill: &profile(side.widths.prefill),
            decode: &profile(side.widths.decode),
        };
        let mut setup = setup(side.nodes, side.step_tokens);
        setup.link_bytes_per_second = efficiency * self.link_gbits * 1e9 / 8.0;
        let control = Control { rule: side.rule, ..Control::default() };
        let Workload { concurrency, think_seconds: think, .. } = self.workload;
        let mut sum = 0.0;
        for seed in 0..SEEDS {
            let traffic = self.workload.traffic(seed)?;
            let mut timelines = Timelines::default();
            let load = Load { concurrency, think, ..traffic.at(1.0) };
            tandem_sim::simulate_with(profiles, setup, control, load, &mut timelines);
            sum += self.figure.of(&timelines);
        }
        Ok(sum / SEEDS as f64)
    }
}

pub fn run(options: &Options, report: &mut Report) -> anyhow::Result<()> {
    let efficiency = options.efficiency.unwrap_or(EFFICIENCY);
    println!("Published measurements, simulated at {efficiency} of every data-sheet peak");
    for measurement in [mori_io(), llm_d(), capacity_scan()] {
        let Measurement { source, device, model, figure, colocated, disaggregated, .. } =
            &measurement;
        println!("  {source}: {} on {}, {figure:?}", model.name(), device.name);
        let simulate = |name: &str, side: &Side| {
            let simulated = measurement.simulate(side, efficiency)?;
            let error = 100.0 * (simulated / side.published - 1.0);
            println!(
                "    {name}: published {}, simulated {simulated:.2} ({error:+.0}%)",
                side.published
            );
            anyhow::Ok(simulated)
        };
        let simulated = figure
            .gain(simulate("colocated", colocated)?, simulate("disaggregated", disaggregated)?);
        let published = figure.gain(colocated.published, disaggregated.published);
        println!("    gain: published {published:.2}, simulated {simulated:.2}");
        report.line(
            "error in the gain",
            [(simulated / published - 1.0).abs()],
            Target::AtMost(0.25),
        );
    }
    Ok(())
}
