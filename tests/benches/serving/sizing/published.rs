//! Published comparisons of disaggregated with colocated serving, repeated in the simulator.
//!
//! Each takes its source's setup, data-sheet figures and the one efficiency that all share. All the
//! sources ran vLLM, so ranks all-reduce. The scheduler is Tandem's.

use std::ops::ControlFlow;

use tandem_domain::{RequestError, RequestStats};
use tandem_loadtest::plan::Combining;
use tandem_sim::{Buffers, Control, Device, Efficiency, Load, Observer, Profile, Profiles, Shard};

use super::Options;
use super::sources::{self, Cluster, Figure, Measurement, Workload};
use crate::cluster::traffic::setup;
use crate::report::{Report, Target};

const EFFICIENCY: f64 = 0.5;
/// Each figure is the mean over so many seeds of the workload.
const SEEDS: u64 = 5;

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
    fn simulate(&self, cluster: &Cluster, efficiency: f64) -> anyhow::Result<f64> {
        let device = Device { efficiency: Efficiency::uniform(efficiency), ..self.device };
        let mut model = self.model.clone();
        model.combining = Combining::AllReduce;
        let profile = |ranks| {
            let shard = model.shard(ranks);
            // vLLM's weights and KV take nine tenths of the memory together. With this, nine tenths of the rest is that KV.
            let buffers =
                Buffers { process_bytes: shard.weight_bytes / 9.0, step_token_bytes: 0.0 };
            let shard = Shard { gemm_speedup: self.gemm_speedup, buffers, ..shard };
            Profile::stated(&device, &shard, None).expect("the source ran it")
        };
        let profiles = Profiles {
            prefill: &profile(cluster.widths.prefill),
            decode: &profile(cluster.widths.decode),
        };
        let mut setup = setup(cluster.nodes, cluster.step_tokens);
        setup.link_bytes_per_second = efficiency * self.link_gbits * 1e9 / 8.0;
        let control = Control { rule: cluster.rule, ..Control::default() };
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
    for measurement in sources::all() {
        let Measurement { source, device, model, figure, colocated, .. } = &measurement;
        println!("  {source}: {} on {}, {figure:?}", model.name(), device.name);
        let simulate = |cluster: &Cluster| {
            let Cluster { nodes: [prefill, decode], published, .. } = cluster;
            let simulated = measurement.simulate(cluster, efficiency)?;
            let error = 100.0 * (simulated / published - 1.0);
            println!(
                "    {prefill} prefill + {decode} decode: published {published}, simulated {simulated:.2} ({error:+.0}%)"
            );
            anyhow::Ok(simulated)
        };
        let simulated_colocated = simulate(colocated)?;
        for cluster in &measurement.disaggregated {
            let simulated = figure.gain(simulated_colocated, simulate(cluster)?);
            let published = figure.gain(colocated.published, cluster.published);
            let name = format!("gain {published:.2}, simulated {simulated:.2}: error");
            report.line(&name, [(simulated / published - 1.0).abs()], Target::AtMost(0.25));
        }
    }
    Ok(())
}
