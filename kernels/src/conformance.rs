//! Holds a backend to the [`Reference`] on seeded inputs of awkward shapes.
//!
//! Each case runs the same script of operations on both and compares all that they output. KV
//! pools start full of NaN, so that a read of a masked slot shows.

use fastrand::Rng;
use tandem_domain::{BlockId, Blocks, NoiseKey, Sampler, Sampling, TokenId};

use crate::math::to_bf16;
use crate::{Backend, Batch, DeviceError, Dtype, Feed, Heads, HostMatrix};
use crate::{KvShape, KvStore, Reference};

/// Why a backend failed the suite.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// It computed something else.
    #[error("{case}: output {index} is {got}, but the reference gives {want}")]
    #[allow(missing_docs, reason = "the message says it")]
    Mismatch { case: String, index: usize, got: f32, want: f32 },
    /// It could not run a case.
    #[error(transparent)]
    Device(#[from] DeviceError),
}

#[derive(Clone, Copy, Debug)]
enum Case {
    Products { dtype: Dtype, rows: usize, inputs: usize, outputs: usize },
    Attention(Heads),
    Sampling { vocab: usize, padding: usize },
}

fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for dtype in [Dtype::Bf16, Dtype::F16, Dtype::F32] {
        let heights = (1..=13).map(|rows| (rows, 96, 40));
        let shapes = heights.chain([(3, 1, 1), (5, 37, 17), (25, 2100, 70), (301, 128, 33)]);
        cases.extend(shapes.map(|(rows, inputs, outputs)| Case::Products {
            dtype,
            rows,
            inputs,
            outputs,
        }));
    }
    let heads = [(2, 2, 64), (9, 3, 16), (4, 1, 6), (2, 1, 80), (1, 1, 256)];
    cases.extend(heads.map(|(query, kv, dim)| Case::Attention(Heads { query, kv, dim })));
    let vocabularies = [(1, 0), (37, 0), (1000, 24)];
    cases.extend(vocabularies.map(|(vocab, padding)| Case::Sampling { vocab, padding }));
    cases
}

/// Runs every case. With a `tolerance` of zero the bits must be equal; otherwise each output may
/// differ by that much, relative to one plus its size.
pub fn check<B: Backend>(backend: &B, tolerance: f32) -> Result<(), Failure> {
    for case in cases() {
        let (got, want) = (run(backend, case)?, run(&Reference, case)?);
        for index in 0..got.len().max(want.len()) {
            let [got, want] = [&got, &want].map(|all| all.get(index).copied().unwrap_or(f32::NAN));
            let is_close = (got - want).abs() < tolerance * (1.0 + want.abs());
            if want.is_nan() || (got.to_bits() != want.to_bits() && !is_close) {
                return Err(Failure::Mismatch { case: format!("{case:?}"), index, got, want });
            }
        }
    }
    Ok(())
}

/// All outputs of all cases, for pinning the arithmetic.
pub fn outputs<B: Backend>(backend: &B) -> Result<Vec<f32>, DeviceError> {
    let outputs: Result<Vec<_>, _> = cases().into_iter().map(|case| run(backend, case)).collect();
    Ok(outputs?.concat())
}

type Outputs = Result<Vec<f32>, DeviceError>;

fn run<B: Backend>(backend: &B, case: Case) -> Outputs {
    let rng = &mut Rng::with_seed(7);
    match case {
        Case::Products { dtype, rows, inputs, outputs } => {
            products(backend, rng, dtype, [rows, inputs, outputs])
        }
        Case::Attention(heads) => attention(backend, rng, heads),
        Case::Sampling { vocab, padding } => sampling(backend, rng, vocab, padding),
    }
}

/// Values from −1 to 1, among them zeros, denormals, and ones whose products would be denormal.
fn values(rng: &mut Rng, count: usize) -> Vec<f32> {
    let scales = [0.0, 1e-39, 1e-20, 1e-15];
    let mut value = || {
        let scale = scales.get(rng.u32(0..40) as usize).unwrap_or(&1.0);
        rng.i32(-1_000_000..1_000_000) as f32 / 1e6 * scale
    };
    (0..count).map(|_| value()).collect()
}

fn stored(dtype: Dtype, values: &[f32]) -> Vec<u8> {
    match dtype {
        Dtype::Bf16 => values.iter().flat_map(|x| to_bf16(*x).to_le_bytes()).collect(),
        Dtype::F16 => values.iter().flat_map(|x| half::f16::from_f32(*x).to_le_bytes()).collect(),
        Dtype::F32 => values.iter().flat_map(|x| x.to_le_bytes()).collect(),
    }
}

/// A step of `batch`, for the operations that use no KV.
fn staged<B: Backend>(backend: &B, batch: &Batch) -> Result<B::Step, DeviceError> {
    let heads = Heads { query: 1, kv: 1, dim: 16 };
    let shape = KvShape { layers: 1, heads, blocks: Blocks(batch.blocks().len()) };
    let mut step = backend.step(batch.feeds().len(), shape)?;
    backend.stage(batch, &mut step);
    Ok(step)
}

fn products<B: Backend>(backend: &B, rng: &mut Rng, dtype: Dtype, shape: [usize; 3]) -> Outputs {
    let [rows, inputs, outputs] = shape;
    let mut weights = [(); 2].map(|()| values(rng, outputs * inputs));
    // With the small first row below, this output has only terms that the denormal rule governs.
    weights[0][..inputs].iter_mut().for_each(|w| *w *= 1e-20);
    let bytes = weights.map(|values| stored(dtype, &values));
    let [a, b] = [0, 1].map(|i| HostMatrix { dtype, inputs, bytes: &bytes[i] });
    let (stacked, gated) = (backend.matrix(&[a, b])?, backend.gated_matrix(a, b)?);
    let mut x = values(rng, rows * inputs);
    if rows > 1 && dtype == Dtype::Bf16 {
        x[..inputs].iter_mut().for_each(|x| *x *= 1e-20);
    }
    let x = backend.upload(&x, inputs)?;

    let mut batch = Batch::default();
    let table: Vec<_> = (0..rows as u32).map(BlockId).collect();
    batch.push(0, (0..rows).map(|_| Feed::Token(TokenId(rng.u32(0..2 * outputs as u32)))), &table);
    let (mut embedded, mut normed) = (backend.rows(rows, inputs)?, backend.rows(rows, inputs)?);
    backend.embed(&stacked, &staged(backend, &batch)?, &backend.picks(0)?, &mut embedded);
    backend.rms_norm(&x, &backend.upload(&values(rng, inputs), inputs)?, 1e-5, &mut normed);
    let (mut sums, mut activated) =
        (backend.rows(rows, 2 * outputs)?, backend.rows(rows, outputs)?);
    backend.product(&x, &stacked, &mut sums);
    let mut all = backend.download(&sums)?;
    backend.add_product(&embedded, &stacked, &mut sums);
    backend.product(&x, &gated, &mut activated);
    for rows in [embedded, normed, sums, activated] {
        all.extend(backend.download(&rows)?);
    }
    Ok(all)
}

fn attention<B: Backend>(backend: &B, rng: &mut Rng, heads: Heads) -> Outputs {
    // Each step's rows for three sequences. They cross the edges of blocks and of splits.
    const STEPS: [[usize; 3]; 5] = [[127, 1, 14], [1, 1, 2], [1, 6, 3], [140, 1, 1], [1, 9, 5]];
    const ROWS: usize = 142;
    let shape = KvShape { layers: 2, heads, blocks: Blocks(3 * 17) };
    let mut blocks: Vec<_> = (0..shape.blocks.0 as u32).map(BlockId).collect();
    blocks.sort_by_cached_key(|_| rng.u32(..));
    let mut kv = backend.kv(shape)?;
    blocks.iter().for_each(|block| kv.poison(*block, 0));
    let angles = backend.upload(&values(rng, 272 * heads.dim), heads.dim)?;
    let (mut step, mut out) =
        (backend.step(ROWS, shape)?, backend.rows(ROWS, heads.query * heads.dim)?);
    let (mut starts, mut all) = ([0; 3], Vec::new());
    for counts in STEPS {
        let mut batch = Batch::default();
        for ((start, count), table) in starts.iter_mut().zip(counts).zip(blocks.chunks(17)) {
            batch.push(*start, vec![Feed::Token(TokenId(0)); count], table);
            *start += count;
        }
        backend.stage(&batch, &mut step);
        let qkv = values(rng, batch.feeds().len() * heads.qkv_width());
        let qkv: Vec<_> = qkv.iter().map(|x| x * 4.0).collect();
        let mut qkv = backend.upload(&qkv, heads.qkv_width())?;
        backend.rope_and_store(&mut qkv, &angles, &step, &kv, 1);
        backend.attend(&qkv, &step, &kv, 1, &mut out);
        all.extend(backend.download(&out)?);

        // The next step runs on a copy, made as a transfer makes it.
        let (copy, mut page) = (backend.kv(shape)?, vec![0; kv.page_bytes()]);
        for block in &blocks {
            kv.read_page(1, *block, &mut page);
            copy.write_page(1, *block, &page);
        }
        kv = copy;
    }
    Ok(all)
}

fn sampling<B: Backend>(backend: &B, rng: &mut Rng, vocab: usize, padding: usize) -> Outputs {
    const DRAWS: usize = 300;
    let mut batch = Batch::default();
    for slot in (0..DRAWS).rev() {
        let mut one_of = |choices: [f32; 4]| choices[rng.u32(0..4) as usize];
        let sampling = Sampling {
            temperature: one_of([0.0, 1e-30, 0.8, 5.0]),
            top_k: one_of([0.0, 0.0, 5.0, 500.0]) as u32,
            top_p: one_of([1.0, 1e-9, 0.5, 0.95]),
            min_p: one_of([0.0, 0.0, 0.1, 1.0]),
        };
        let sampler = Sampler { sampling, key: NoiseKey(rng.u64(..)), top_logprobs: slot % 4 };
        batch.push(slot % 14, [Feed::Token(TokenId(0)); 2], &[BlockId(0)]);
        batch.draw(sampler, slot..slot + 1);
    }
    let step = staged(backend, &batch)?;
    // Coarse logits, so that there are ties at every cut.
    let width = vocab + padding;
    let logits: Vec<_> = (0..2 * DRAWS * width).map(|_| rng.i32(-24..8) as f32 / 4.0).collect();
    let (mut gathered, mut picks) = (backend.rows(DRAWS, width)?, backend.picks(DRAWS)?);
    backend.gather(&backend.upload(&logits, width)?, &step, &mut gathered);
    backend.sample(&gathered, vocab, &step, &mut picks);

    let mut fed = Batch::default();
    fed.push(0, (0..16).map(Feed::Pick), &[BlockId(0)]);
    let bytes = &stored(Dtype::Bf16, &values(rng, vocab * 2));
    let table = backend.matrix(&[HostMatrix { dtype: Dtype::Bf16, inputs: 2, bytes }])?;
    let mut embedded = backend.rows(16, 2)?;
    backend.embed(&table, &staged(backend, &fed)?, &picks, &mut embedded);

    let mut all = backend.download(&embedded)?;
    for pick in backend.read_picks(&picks, DRAWS)? {
        let reported = [(pick.token, pick.logprob)].into_iter().chain(pick.top);
        all.extend(reported.flat_map(|(token, logprob)| [token.0 as f32, logprob]));
    }
    Ok(all)
}
