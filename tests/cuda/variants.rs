//! Every kernel variant gives the plain kernel's bits, whatever the rows of the step.

#![allow(clippy::redundant_closure, reason = "a closure's type names its test")]

use tandem_domain::{BlockId, Blocks, TokenId};
use tandem_kernels::conformance::{noise_weight, schemes};
use tandem_kernels::cpu::own_scheme;
use tandem_kernels::cuda::Cuda;
use tandem_kernels::quant::{Code, Scheme};
use tandem_kernels::{Activation, Batch, Device, Dtype, Epilogue, Feed, Format, Heads, HostMatrix};
use tandem_kernels::{KvDtype, KvShape, KvStore, Ops, Queue, Router, RowSet, Softmax};
use tandem_kernels::{TiledOperation, Weight};

use crate::machine::{GPU, Machine, on, open};

const AMPERE: &str = "80:2:4096";

/// No block has more rows.
const LARGEST_BLOCK: usize = 256;
/// Inputs enough for a weight's sums to be split, in any format.
const SPLIT_INPUTS: usize = 2048;

type Rows = <Cuda as Device>::Rows;
type Step = <Cuda as Device>::Step;

fn int4() -> Format {
    Format::Quantized(own_scheme(Code::U4, false))
}

/// The first rows are the same whatever their number.
fn random_rows(gpu: &Cuda, rows: usize, width: usize) -> Rows {
    let mut rng = fastrand::Rng::with_seed(width as u64);
    gpu.upload(&Vec::from_iter((0..rows * width).map(|_| rng.f32() - 0.5)), width).unwrap()
}

/// One sequence's step of so many rows, after `start` tokens.
fn staged(gpu: &Cuda, pool: KvShape, start: usize, rows: usize) -> Step {
    let table = Vec::from_iter((0..pool.blocks.0 as u32).rev().map(BlockId));
    let mut batch = Batch::default();
    batch.push(start, (0..rows).map(|_| Feed::Token(TokenId(0))), &table);
    let mut step = gpu.step(rows, start + rows, pool).unwrap();
    gpu.stage(&batch, &mut step);
    step
}

/// Holds the first rows of each variant's steps to those of the plain kernel's longest step.
fn compare(
    gpu: &Cuda,
    operation: TiledOperation,
    row_counts: &[usize],
    run: impl Fn(usize) -> Rows,
) {
    let bits = |variant: &str, rows| {
        gpu.force_tiling(Some(variant));
        Vec::from_iter(gpu.download(&run(rows)).unwrap().into_iter().map(f32::to_bits))
    };
    let variants = gpu.tilings(operation);
    let plain = variants.iter().find(|variant| variant.is_plain).unwrap();
    let most_rows = *row_counts.iter().max().unwrap();
    let want = bits(&plain.name, most_rows);
    assert!(want.iter().all(|bits| f32::from_bits(*bits).is_normal()));
    for variant in &variants {
        for &rows in row_counts {
            let want = &want[..want.len() / most_rows * rows];
            assert!(bits(&variant.name, rows) == want, "{variant} of {operation}, {rows} rows");
        }
    }
    println!("{operation}: {} variants at {} row counts", variants.len(), row_counts.len());
}

fn compare_gemms(format: Format, inputs: usize, row_counts: &[usize]) {
    const OUTPUTS: usize = 19;
    let gpu = &open(0);
    let weights = noise_weight(format, OUTPUTS, inputs);
    let matrix = gpu.matrix(&[HostMatrix::new(format, inputs, &weights)]).unwrap();
    compare(gpu, TiledOperation::Gemm(format), row_counts, |rows| {
        let mut out = random_rows(gpu, rows, OUTPUTS);
        gpu.add_gemm(&random_rows(gpu, rows, inputs), &matrix, &mut out);
        out
    });
}

fn compare_grouped_gemms(format: Format, row_counts: &[usize]) {
    let gpu = &open(0);
    let router = Router::top_k(3, 2);
    let weight = Weight::new(format, 160, 19);
    let mut experts = gpu.experts(router.experts, weight).unwrap();
    let row_bytes = format.row_bytes(weight.inputs);
    let weights = noise_weight(format, router.experts * weight.outputs, weight.inputs);
    for (index, bytes) in weights.chunks(weight.outputs * row_bytes).enumerate() {
        let parts = [HostMatrix::new(format, weight.inputs, bytes)];
        gpu.pack_expert(&mut experts, index, &parts).unwrap();
    }
    compare(gpu, TiledOperation::GroupedGemm, row_counts, |rows| {
        let heads = Heads { query: 1, kv: 1, dim: 16 };
        let step =
            staged(gpu, KvShape { layers: 1, heads, blocks: Blocks::covering(rows) }, 0, rows);
        let mut routing = gpu.routing(rows, router).unwrap();
        gpu.route(&random_rows(gpu, rows, router.experts), None, &step, RowSet::All, &mut routing);
        let x = random_rows(gpu, rows * router.active, weight.inputs);
        let mut out =
            gpu.rows(rows.next_multiple_of(LARGEST_BLOCK) * router.active, weight.outputs).unwrap();
        let epilogue = Epilogue { bias: None, activation: Activation::SwiGlu };
        gpu.grouped_gemm(&x, &experts, &epilogue, &routing, &mut out);
        out
    });
}

/// The steps start shortly before the end of the first split of keys.
fn compare_attention(dtype: KvDtype, row_counts: &[usize]) {
    const START: usize = 250;
    let gpu = &open(0).with_kv_dtype(dtype);
    let heads = Heads { query: 2, kv: 1, dim: 64 };
    let context = START + row_counts.iter().max().unwrap();
    let pool = KvShape { layers: 1, heads, blocks: Blocks::covering(context) };
    let kv = gpu.kv(pool).unwrap();
    (0..pool.blocks.0 as u32).for_each(|block| kv.poison(BlockId(block), 0).unwrap());
    let mut all = random_rows(gpu, context, heads.qkv_width());
    gpu.rope_and_store(&mut all, None, &staged(gpu, pool, 0, context), &kv, 0);
    compare(gpu, TiledOperation::Attention, row_counts, |rows| {
        let qkv = random_rows(gpu, rows, heads.qkv_width());
        let mut out = gpu.operands(rows, heads.query * heads.dim, Dtype::F32).unwrap();
        gpu.attend(&qkv, &staged(gpu, pool, START, rows), &kv, 0, &Softmax::plain(heads), &mut out);
        out
    });
}

fn compare_all(gemm_rows: &[usize], grouped_rows: &[usize], attention_rows: &[usize]) {
    for format in [Format::BF16, int4()] {
        compare_gemms(format, 160, gemm_rows);
        compare_grouped_gemms(format, grouped_rows);
    }
    compare_attention(KvDtype::Bf16, attention_rows);
    compare_attention(KvDtype::Int8, attention_rows);
}

/// Up to more than one block of each kernel.
fn compare_at_every_row_count() {
    let [gemm, grouped, attention] =
        [LARGEST_BLOCK + 17, 110, 70].map(|most_rows| Vec::from_iter(1..=most_rows));
    compare_all(&gemm, &grouped, &attention);
}

#[test]
fn variants_give_the_plain_kernels_bits_at_the_edges_of_their_blocks() {
    on(|| Machine::new(GPU), || compare_all(&[1, 9, 257], &[1, 13, 100], &[1, 33, 65]));
}

#[test]
#[ignore = "slow on the emulated GPU: make test-full"]
fn hoppers_variants_give_the_plain_kernels_bits_at_every_row_count() {
    on(|| Machine::new(GPU), || compare_at_every_row_count());
}

#[test]
#[ignore = "slow on the emulated GPU: make test-full"]
fn amperes_variants_give_the_plain_kernels_bits_at_every_row_count() {
    on(|| Machine::new(AMPERE), || compare_at_every_row_count());
}

#[test]
#[ignore = "slow on the emulated GPU: make test-full"]
fn variants_give_the_plain_kernels_bits_in_every_scheme_with_split_sums() {
    on(
        || Machine::new(GPU),
        || {
            compare_gemms(Format::BF16, SPLIT_INPUTS, &[1, 9, 257]);
            // The last split is shorter, and ends within a chunk.
            for scheme in schemes().into_iter().chain([Scheme::MXFP4]) {
                compare_gemms(Format::Quantized(scheme), SPLIT_INPUTS + 96, &[1, 33]);
            }
        },
    );
}
