//! Single steps of the engine, each round beside the machine's limits.

use std::path::Path;
use std::time::Instant;

use tandem_checkpoint::ModelSpec;
use tandem_domain::{BlockId, Blocks, Chunk, Sampler, SeqId, TargetWork};
use tandem_domain::{DraftTree, TokenId};
use tandem_engine::{Draft, ModelRunner};
use tandem_kernels::cpu::Cpu;
use tandem_kernels::cpu::probe::{BandwidthProbe, arithmetic_peak};
use tandem_tests::runner;

use crate::TARGET;
use crate::report::{Report, Target};

const PREFILL: usize = 512;
/// Tokens before the rows of a decoding step.
const CONTEXT: usize = 128;
const STEPS_IN_ROUND: usize = 6;

struct Round {
    bandwidth: f64,
    one_row: f64,
    six_rows: f64,
    peak: f64,
    prefill: f64,
}

/// Two for each multiply-add that a prefill needs: the GEMMs and causal attention, but only one
/// row of logits and of the last feed-forward network.
pub fn prefill_operations(spec: &ModelSpec) -> f64 {
    let layers = spec.layers.len();
    let hidden_size = spec.hidden_size;
    let intermediate_size = spec.active_intermediate_size();
    let heads = spec.heads();
    let embeddings = spec.vocab_size;
    let queries = heads.query * heads.dim;
    let products = PREFILL * hidden_size * (heads.qkv_width() + queries + 3 * intermediate_size);
    let attention = PREFILL * (PREFILL + 1) * queries;
    let unneeded = (PREFILL - 1) * hidden_size * 3 * intermediate_size;
    2.0 * (layers * (products + attention) - unneeded + hidden_size * embeddings) as f64
}

pub async fn run(
    cpu: Cpu,
    probe: &BandwidthProbe,
    rounds: u32,
    report: &mut Report,
) -> anyhow::Result<()> {
    let loaded = tandem_tests::cluster::load_models(cpu, Path::new(TARGET), Draft::None).await;
    let blocks: Vec<_> = (0..Blocks::covering(PREFILL).0 as u32).map(BlockId).collect();
    let mut engine = ModelRunner::new(&loaded, PREFILL, Blocks(blocks.len()))?;
    let tokens: Vec<_> = (0..PREFILL as u32).map(|i| TokenId(100 + i * 79)).collect();
    // Seconds for `known` tokens and `drafted` ones from position `start`, sampling included.
    let mut time = |start: usize, known: usize, drafted: usize| {
        let chunk = Chunk::new(SeqId(0), start, &tokens[start..start + known], &blocks);
        let verify = &DraftTree::chain(&vec![TokenId(7); drafted]);
        let sampler = Some(Sampler::GREEDY);
        let began = Instant::now();
        runner::verify(&mut engine, &[TargetWork::new(chunk, verify, sampler)]);
        anyhow::Ok(began.elapsed().as_secs_f64())
    };

    time(0, PREFILL, 0)?;
    let mut all = Vec::new();
    for _ in 0..rounds {
        let mut bandwidth = 0.0;
        let mut one_row = 0.0;
        let mut six_rows = 0.0;
        for _ in 0..STEPS_IN_ROUND {
            bandwidth += probe.measure(&loaded.backends[0]) / STEPS_IN_ROUND as f64;
            one_row += time(CONTEXT, 1, 0)? / STEPS_IN_ROUND as f64;
            six_rows += time(CONTEXT, 1, 5)? / STEPS_IN_ROUND as f64;
        }
        let before = arithmetic_peak(&loaded.backends[0]);
        let prefill = time(0, PREFILL, 0)?;
        let peak = before.max(arithmetic_peak(&loaded.backends[0]));
        all.push(Round { bandwidth, one_row, six_rows, peak, prefill });
    }

    let checkpoint = &loaded.target.checkpoint;
    let bytes = checkpoint.weight_bytes as f64;
    let operations = prefill_operations(&checkpoint.spec);
    let mut line = |name, figure: &dyn Fn(&Round) -> f64, target| {
        report.line(name, all.iter().map(figure), target)
    };
    println!("Single steps, {rounds} rounds");
    line("read bandwidth, GB/s", &|r| r.bandwidth / 1e9, Target::None);
    line("arithmetic peak, G operations/s", &|r| r.peak / 1e9, Target::None);
    line("step of 1 row, ms", &|r| r.one_row * 1e3, Target::None);
    line("step of 6 rows, ms", &|r| r.six_rows * 1e3, Target::None);
    line("prefill of 512, tokens/s", &|r| PREFILL as f64 / r.prefill, Target::None);
    line(
        "1 row: weights read / bandwidth",
        &|r| bytes / r.one_row / r.bandwidth,
        Target::AtLeast(0.8),
    );
    line("6 rows / 1 row", &|r| r.six_rows / r.one_row, Target::AtMost(1.3));
    line("prefill / peak", &|r| operations / r.prefill / r.peak, Target::AtLeast(0.6));
    Ok(())
}
