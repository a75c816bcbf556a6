//! The default pair against the limits of this machine, both measured in one run.
//!
//! Exits with 1 if a target is missed.

mod handoff;
mod relay;
mod report;
mod router;
mod served;
mod steps;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use tandem_kernels::Backend;
use tandem_kernels::cpu::probe::BandwidthProbe;
use tandem_kernels::cpu::{Cpu, Isa};

const TARGET: &str = "HuggingFaceTB/SmolLM2-1.7B-Instruct";

#[derive(Parser)]
struct Args {
    /// JSON Lines with a "prompt" in each [default: the few that ship with the benchmark]
    #[arg(long)]
    prompts: Option<PathBuf>,
    /// The most tokens in each answer
    #[arg(long, default_value_t = 128)]
    max_tokens: u32,
    /// Rounds of the measurements of single steps, of the handoff and of the router
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Measure single steps only
    #[arg(long)]
    steps_only: bool,
    /// Measure the KV handoff only
    #[arg(long, conflicts_with = "steps_only")]
    handoff_only: bool,
    /// Measure the router only
    #[arg(long, conflicts_with_all = ["steps_only", "handoff_only"])]
    router_only: bool,
    #[arg(long)]
    cpu_isa: Option<Isa>,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn prompts(file: Option<&Path>) -> anyhow::Result<Vec<String>> {
    // Cargo runs benchmarks in their package's folder, but people name files from the root.
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let file = file.unwrap_or(Path::new("tests/benches/serving/prompts.jsonl"));
    let text = std::fs::read_to_string(root.join(file));
    let text = text.with_context(|| format!("cannot read {} as UTF-8", file.display()))?;
    let lines = text
        .trim_start_matches('\u{feff}')
        .lines()
        .zip(1..)
        .filter(|(line, _)| !line.trim().is_empty());
    let prompts = lines.map(|(line, number)| {
        let json = serde_json::from_str::<serde_json::Value>(line).unwrap_or_default();
        let prompt = json["prompt"].as_str().map(String::from);
        prompt.with_context(|| {
            format!("line {number} of {} is no JSON object with a prompt", file.display())
        })
    });
    let prompts = prompts.collect::<anyhow::Result<Vec<_>>>()?;
    anyhow::ensure!(!prompts.is_empty(), "{} has no prompts", file.display());
    Ok(prompts)
}

#[tokio::main]
async fn main() -> anyhow::Result<ExitCode> {
    let args = Args::parse();
    let prompts = prompts(args.prompts.as_deref())?;
    let isa = args.cpu_isa.unwrap_or_else(Isa::best);
    let cpu = || Cpu::new(Cpu::available_threads(), isa);
    println!("On {}; medians, with the range in brackets", cpu()?.describe());

    let mut report = report::Report::default();
    if !args.handoff_only && !args.router_only {
        println!("{TARGET}");
        let probe = BandwidthProbe::new(2 << 30)?;
        steps::run(cpu()?, &probe, args.rounds, &mut report).await?;
        if !args.steps_only {
            let setup = served::Setup { cpu: cpu()?, isa, probe, max_tokens: args.max_tokens };
            setup.run(&prompts, &mut report).await?;
        }
    }
    if !args.steps_only && !args.router_only {
        handoff::run(args.rounds, &mut report).await?;
    }
    // Last, since it leaves this process on one core.
    if !args.steps_only && !args.handoff_only {
        tokio::task::block_in_place(|| router::run_pinned(args.rounds, &mut report))?;
    }
    Ok(if report.has_missed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
