//! Tandem beside llama.cpp and its forks, in turns, with the machine's limits between them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::Context;
use clap::ValueEnum;
use tandem_checkpoint::{Checkpoint, Quantize, Rank};
use tandem_domain::TokenId;
use tandem_kernels::cpu::Cpu;
use tandem_kernels::cpu::probe::{BandwidthProbe, arithmetic_peak, integer_peak};
use tandem_kernels::{Device, ExpertsShape};
use tandem_tests::REAL_MODEL;
use tandem_tests::llama::{gguf, home, output, quantized_gguf};

use crate::EXPERTS_TARGET;
use crate::bare::{Bare, STEP};
use crate::report::{Report, Target};
use crate::steps::prefill_operations;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Precision {
    Bf16,
    Int8,
    Int4,
}

impl Precision {
    pub fn quantize(self) -> Option<Quantize> {
        match self {
            Self::Bf16 => None,
            Self::Int8 => Some(Quantize::Int8),
            Self::Int4 => Some(Quantize::Int4),
        }
    }

    /// The types of GGUF file that match it.
    fn gguf_types(self) -> &'static [&'static str] {
        match self {
            Self::Bf16 => &["BF16"],
            Self::Int8 => &["Q8_0"],
            Self::Int4 => &["Q4_0", "Q4_K_M"],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Case {
    Decode,
    Prefill,
    Long,
    Streams,
    Small,
}

impl Case {
    /// Streams, then each one's tokens in its prompt and in its answer.
    pub fn size(self) -> [usize; 3] {
        match self {
            Self::Decode => [1, 16, 32],
            Self::Prefill => [1, 512, 1],
            Self::Long => [1, 4000, 16],
            Self::Streams => [16, 16, 16],
            Self::Small => [1, 16, 256],
        }
    }
}

#[derive(clap::Args)]
pub struct Options {
    /// The full path of a llama-batched-bench, with its flags; repeat it for other builds and settings [default: llama.cpp, with and without flash attention]
    #[arg(long, value_name = "COMMAND")]
    peer: Vec<String>,
    /// Beside peers and for the loss, where bf16 stands for 8-bit KV [default: all]
    #[arg(long, value_delimiter = ',')]
    precisions: Vec<Precision>,
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    cases: Vec<Case>,
    /// Leave out the peers, for tuning
    #[arg(long, conflicts_with = "peer")]
    pub alone: bool,
}

impl Options {
    pub fn precisions(&self) -> &[Precision] {
        chosen(&self.precisions)
    }

    /// The peers' commands, which it prints.
    pub fn peers(&self) -> Vec<String> {
        let usual = ["on", "off"].map(|flash| {
            format!("{} -fa {flash}", home().join("build/bin/llama-batched-bench").display())
        });
        let peers = if self.peer.is_empty() && !self.alone { &usual[..] } else { &self.peer };
        peers.iter().zip(1..).for_each(|(peer, number)| println!("Peer {number}: {peer}"));
        peers.into()
    }
}

/// Tokens a second while prompts are computed, and while answers are.
type Rates = [f64; 2];
pub const PREFILL: usize = 0;
pub const DECODING: usize = 1;

pub struct Round {
    ours: Rates,
    /// For each peer and each of its types.
    theirs: Vec<Rates>,
    bandwidth: f64,
    peak: f64,
}

/// A peer with a file of one type.
pub struct Rival {
    name: String,
    command: String,
    file: PathBuf,
}

/// Each of the `peers` with each `file` that matches the precision.
pub fn rivals(
    peers: &[String],
    precision: Precision,
    file: impl Fn(&str) -> anyhow::Result<PathBuf>,
) -> anyhow::Result<Vec<Rival>> {
    let mut rivals = Vec::new();
    for (command, number) in peers.iter().zip(1..) {
        for kind in precision.gguf_types() {
            let name = format!("peer {number} {kind}");
            rivals.push(Rival { name, command: command.clone(), file: file(kind)? });
        }
    }
    Ok(rivals)
}

impl Round {
    pub fn run(
        model: &mut Bare,
        rivals: &[Rival],
        case: Case,
        precision: Precision,
        probe: &BandwidthProbe,
    ) -> anyhow::Result<Self> {
        let cpu = &model.cpu.clone();
        let peak = || match precision {
            Precision::Bf16 => arithmetic_peak(cpu),
            _ => integer_peak(cpu, precision == Precision::Int4),
        };
        ours(model, [1, 16, 2])?;
        let before = (probe.measure(cpu), peak());
        let ours = ours(model, case.size())?;
        let after = (probe.measure(cpu), peak());
        let theirs = rivals.iter().map(|rival| theirs(&rival.command, &rival.file, case.size()));
        Ok(Self {
            ours,
            theirs: theirs.collect::<Result<_, _>>()?,
            bandwidth: (before.0 + after.0) / 2.0,
            peak: before.1.max(after.1),
        })
    }
}

fn ours(model: &mut Bare, [streams, prompt, answer]: [usize; 3]) -> anyhow::Result<Rates> {
    let tokens =
        Vec::from_iter((0..(prompt + answer) as u32).map(|at| TokenId(100 + at * 79 % 40_000)));
    let began = Instant::now();
    for start in (0..prompt).step_by(STEP / streams) {
        let end = prompt.min(start + STEP / streams);
        model.step(&tokens, start..end, [streams, usize::from(end == prompt)])?;
    }
    let prefill = began.elapsed().as_secs_f64();
    let began = Instant::now();
    (prompt..prompt + answer).try_for_each(|at| model.step(&tokens, at..at + 1, [streams, 1]))?;
    Ok([
        (streams * prompt) as f64 / prefill,
        (streams * answer) as f64 / began.elapsed().as_secs_f64(),
    ])
}

fn theirs(peer: &str, file: &Path, [streams, prompt, answer]: [usize; 3]) -> anyhow::Result<Rates> {
    let threads = Cpu::available_threads();
    let context = streams * (prompt + answer).next_multiple_of(256);
    let flags = format!(
        "{peer} -t {threads} -tb {threads} -c {context} -npl {streams} -npp {prompt} -ntg {answer} -m"
    );
    let mut words = flags.split_whitespace();
    // Some builds leave a log where they run.
    let mut command = Command::new(words.next().unwrap_or_default());
    let printed = output(command.args(words).arg(file).current_dir(home()))?;
    // The table has ten figures in a row, of which the sixth and the eighth are these.
    let row = |line: &str| {
        Vec::from_iter(line.split('|').filter_map(|cell| cell.trim().parse::<f64>().ok()))
    };
    let row = printed.lines().map(row).find(|row| row.len() == 10);
    row.map(|row| [row[5], row[7]]).with_context(|| format!("{peer} printed no result: {printed}"))
}

fn chosen<T: ValueEnum>(given: &[T]) -> &[T] {
    if given.is_empty() { T::value_variants() } else { given }
}

/// Runs the cases on `target`, apart from the one that has a small model of its own.
pub async fn run(
    cpu: &Cpu,
    target: &str,
    options: &Options,
    rounds: u32,
    report: &mut Report,
) -> anyhow::Result<()> {
    let peers = options.peers();
    let probe = BandwidthProbe::new(2 << 30)?;
    for &precision in options.precisions() {
        let mut loaded = None::<Bare>;
        for &case in chosen(&options.cases) {
            if target == EXPERTS_TARGET && matches!(case, Case::Long | Case::Small) {
                continue;
            }
            let name = if case == Case::Small { REAL_MODEL } else { target };
            let mut model = match loaded.take().filter(|model| model.checkpoint.name == name) {
                Some(model) => model,
                None => Bare::load(cpu, Path::new(name), precision.quantize(), 4096).await?,
            };
            let mut rivals = Vec::new();
            if !peers.is_empty() {
                let plain = gguf(name, "BF16").await?;
                rivals = self::rivals(&peers, precision, |kind| quantized_gguf(&plain, kind))?;
            }
            let round = |_| Round::run(&mut model, &rivals, case, precision, &probe);
            let all = (0..rounds).map(round).collect::<Result<Vec<_>, _>>()?;
            println!("{name} in {precision:?}, {case:?} {:?}, {rounds} rounds", case.size());
            if name == EXPERTS_TARGET {
                judge_experts(&all, &rivals, &model, case, report)?;
            } else {
                for (phase, target) in dense_targets(case, precision) {
                    compare(&all, &rivals, phase, target, report);
                }
                against_limits(&all, &model, case, precision, report);
            }
            loaded = Some(model);
        }
    }
    Ok(())
}

fn dense_targets(case: Case, precision: Precision) -> Vec<(usize, Target)> {
    let is_plain = precision == Precision::Bf16;
    let prefill = (PREFILL, Target::AtLeast(if is_plain { 1.0 } else { 1.5 }));
    match case {
        Case::Prefill => vec![prefill],
        Case::Long => vec![prefill, (DECODING, Target::None)],
        Case::Decode => vec![(DECODING, Target::AtLeast(1.0))],
        Case::Small if is_plain => vec![(DECODING, Target::None)],
        Case::Streams | Case::Small => vec![(DECODING, Target::AtLeast(1.3))],
    }
}

/// Returns Tandem's rate over that of the fastest rival, if there is any.
pub fn compare(
    all: &[Round],
    rivals: &[Rival],
    phase: usize,
    target: Target,
    report: &mut Report,
) -> Option<f64> {
    let name = format!("{}, tokens/s", ["prefill", "decoding"][phase]);
    report.line(&name, all.iter().map(|round| round.ours[phase]), Target::None);
    let medians = rivals.iter().enumerate().map(|(at, rival)| {
        let rates = all.iter().map(|round| round.theirs[at][phase]);
        (report.line(&format!("  {}", rival.name), rates, Target::None), at)
    });
    let (_, fastest) = medians.max_by(|a, b| a.0.total_cmp(&b.0))?;
    let ratios = all.iter().map(|round| round.ours[phase] / round.theirs[fastest][phase]);
    Some(report.line("  Tandem / the fastest", ratios, target))
}

/// The bytes of the weights that one token is multiplied with.
fn active_bytes(checkpoint: &Checkpoint) -> anyhow::Result<f64> {
    let layers = checkpoint.spec.layers.iter().filter_map(|layer| layer.ffn.experts()).count();
    let idle = checkpoint.shapes(Rank::ONLY, 1)?.experts.into_iter().map(
        |ExpertsShape { router, weight }| {
            let rows = weight.outputs << u8::from(weight.is_gated);
            (router.experts - router.active) * rows * weight.format.packed_bytes(weight.inputs)
        },
    );
    Ok(checkpoint.weight_bytes as f64 - (layers * idle.sum::<usize>()) as f64)
}

fn judge_experts(
    all: &[Round],
    rivals: &[Rival],
    model: &Bare,
    case: Case,
    report: &mut Report,
) -> anyhow::Result<()> {
    if case != Case::Decode {
        let phase = if case == Case::Prefill { PREFILL } else { DECODING };
        compare(all, rivals, phase, Target::AtLeast(1.5), report);
        return Ok(());
    }
    judge_decoding(all, rivals, model, report)
}

/// Decoding has to lead the peers by a tenth, or be close to the read bandwidth.
pub fn judge_decoding(
    all: &[Round],
    rivals: &[Rival],
    model: &Bare,
    report: &mut Report,
) -> anyhow::Result<()> {
    let lead = compare(all, rivals, DECODING, Target::None, report).unwrap_or(0.0);
    let bytes = active_bytes(&model.checkpoint)?;
    report.line(
        "read bandwidth, GB/s",
        all.iter().map(|round| round.bandwidth / 1e9),
        Target::None,
    );
    let shares = all.iter().map(|round| bytes * round.ours[DECODING] / round.bandwidth);
    let share = report.line("active weights read / bandwidth", shares, Target::None);
    let better = (lead / 1.1).max(share / 0.85);
    report.line("  lead / 1.1, or share / 0.85 if that is more", [better], Target::AtLeast(1.0));
    Ok(())
}

fn against_limits(
    all: &[Round],
    model: &Bare,
    case: Case,
    precision: Precision,
    report: &mut Report,
) {
    let spec = &model.checkpoint.spec;
    let weights = model.checkpoint.weight_bytes as f64;
    if case == Case::Prefill {
        let share =
            |round: &Round| prefill_operations(spec) * round.ours[0] / STEP as f64 / round.peak;
        report.line("peak, G operations/s", all.iter().map(|round| round.peak / 1e9), Target::None);
        report.line(
            "prefill / peak",
            all.iter().map(share),
            Target::AtLeast(if precision == Precision::Bf16 { 0.8 } else { 0.5 }),
        );
        return;
    }
    let target = match (case, precision) {
        (Case::Streams, _) => return,
        (Case::Small, _) | (Case::Decode, Precision::Int8) => Target::None,
        (Case::Decode, Precision::Bf16) => Target::AtLeast(0.9),
        _ => Target::AtLeast(0.8),
    };
    let kv = (model.cpu.page_bytes(spec.heads()) * spec.layers.len() * case.size()[1]
        / tandem_domain::BLOCK_TOKENS) as f64;
    report.line(
        "read bandwidth, GB/s",
        all.iter().map(|round| round.bandwidth / 1e9),
        Target::None,
    );
    report.line(
        "weights and KV read / bandwidth",
        all.iter().map(|round| (weights + kv) * round.ours[1] / round.bandwidth),
        target,
    );
}
