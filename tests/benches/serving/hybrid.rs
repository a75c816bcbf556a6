//! A hybrid of Qwen3.5-0.8B's shape with random weights, beside llama.cpp and beside a dense model.

use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use tandem_domain::TokenId;
use tandem_kernels::cpu::Cpu;
use tandem_kernels::cpu::probe::BandwidthProbe;
use tandem_tests::fixtures::{path, write_tokenizer};
use tandem_tests::llama::{home, output, quantized_gguf};

use crate::bare::Bare;
use crate::peers::{self, Case, DECODING, Options, PREFILL, Round};
use crate::report::{Report, Target};

const VOCAB: usize = 248_320;
/// Steps are timed at each place in a block, since a hybrid replays the tokens since the block's start.
const POSITIONS: std::ops::Range<usize> = 128..144;
const VERIFIED_ROWS: usize = 8;

/// The folder of both checkpoints, which are made once.
fn models() -> anyhow::Result<PathBuf> {
    let folder = home().join("random-models");
    if !folder.join("hybrid.gguf").exists() {
        let script = path("make_bench_models.py");
        output(Command::new("quantizers-python").arg("-B").args([&script, &folder]))?;
    }
    ["hybrid", "dense"].iter().for_each(|name| write_tokenizer(&folder.join(name), VOCAB));
    Ok(folder)
}

/// The time of a step that verifies a chain, over that of a step of one row.
fn verification_cost(model: &mut Bare) -> anyhow::Result<f64> {
    let tokens =
        Vec::from_iter((0..(POSITIONS.end + VERIFIED_ROWS) as u32).map(|at| TokenId(79 * at)));
    model.step(&tokens, 0..POSITIONS.start, [1, 0])?;
    let mut seconds = [0.0; 2];
    for at in POSITIONS {
        for (rows, seconds) in [1, VERIFIED_ROWS].into_iter().zip(&mut seconds) {
            let began = Instant::now();
            model.step(&tokens, at..at + rows, [1, rows])?;
            *seconds += began.elapsed().as_secs_f64();
        }
    }
    Ok(seconds[1] / seconds[0])
}

pub async fn run(
    cpu: &Cpu,
    options: &Options,
    rounds: u32,
    report: &mut Report,
) -> anyhow::Result<()> {
    let folder = models()?;
    let probe = BandwidthProbe::new(2 << 30)?;
    let peers = options.peers();
    for &precision in options.precisions() {
        let load =
            async |name| Bare::load(cpu, &folder.join(name), precision.quantize(), 4096).await;
        let mut model = load("hybrid").await?;
        let file = |kind: &str| quantized_gguf(&folder.join("hybrid.gguf"), kind);
        let rivals = peers::rivals(&peers, precision, file)?;
        for case in [Case::Decode, Case::Prefill, Case::Streams] {
            println!(
                "Qwen3.5-0.8B's shape in {precision:?}, {case:?} {:?}, {rounds} rounds",
                case.size()
            );
            let round = |_| Round::run(&mut model, &rivals, case, precision, &probe);
            let all = (0..rounds).map(round).collect::<Result<Vec<_>, _>>()?;
            match case {
                Case::Decode => peers::judge_decoding(&all, &rivals, &model, report)?,
                Case::Prefill => {
                    _ = peers::compare(&all, &rivals, PREFILL, Target::AtLeast(1.3), report)
                }
                _ => _ = peers::compare(&all, &rivals, DECODING, Target::None, report),
            }
        }
        let mut dense = load("dense").await?;
        let round =
            |_| anyhow::Ok([verification_cost(&mut model)?, verification_cost(&mut dense)?]);
        let all = (0..rounds).map(round).collect::<Result<Vec<_>, _>>()?;
        println!("{VERIFIED_ROWS} rows / 1 row in {precision:?}, {rounds} rounds");
        report.line("hybrid", all.iter().map(|round| round[0]), Target::None);
        report.line("dense", all.iter().map(|round| round[1]), Target::None);
        report.line(
            "hybrid / dense",
            all.iter().map(|round| round[0] / round[1]),
            Target::AtMost(1.2),
        );
    }
    Ok(())
}
