//! The same checks at a model's full size, under every way of dividing the work.
//!
//! The reference is far too slow for a real weight. So weights and inputs repeat a few random rows,
//! the reference multiplies those, and every output of the backend is compared.

use std::ops::Range;

use fastrand::Rng;
use tandem_domain::{BlockId, Blocks, TokenId};

use super::cases::{Case, staged};
use super::{Failure, Output, Precision, check_case, random_rows, rounded, stored, values};
use crate::{Backend, Batch, DeviceError, Dtype, Feed, Format, Heads, HostMatrix};
use crate::{KvShape, KvStore, Reference};

/// Primes, so that no tile's edge meets them in step.
const OUTPUT_PERIOD: usize = 61;
const ROW_PERIOD: usize = 5;

/// Rows under a forced way: more than two of the smaller tiles, and no multiple of any.
const FORCED_ROWS: usize = 70;
/// More rows take more time and try nothing new.
const MOST_ROWS: usize = 512;

/// The shape of a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Weight {
    pub format: Format,
    pub inputs: usize,
    pub outputs: usize,
    pub is_gated: bool,
}

/// All that a model's kernels depend on.
#[derive(Clone, Debug)]
pub struct Shapes {
    /// Each different weight.
    pub weights: Vec<Weight>,
    /// The attention heads.
    pub heads: Heads,
    /// Logits in a row.
    pub logits: usize,
    /// How many of those are sampled among.
    pub vocab: usize,
    /// The most rows in a step.
    pub rows: usize,
}

/// Checks that a backend agrees with the reference at these shapes, as [`check`](super::check)
/// does, and that a row has the same bits in steps of every size.
pub fn check_shapes<B: Backend>(
    backend: &B,
    shapes: &Shapes,
    tolerance: f32,
) -> Result<(), Failure> {
    // A queue for each, so that what was forced and rehearsed goes away with it.
    for weight in &shapes.weights {
        check_weight(&backend.fork()?, *weight, shapes.rows.min(MOST_ROWS), tolerance)?;
    }
    check_attention(&backend.fork()?, shapes.heads, tolerance)?;
    check_case(backend, Case::Switches(shapes.heads), tolerance)?;
    let (vocab, padding) = (shapes.vocab, shapes.logits - shapes.vocab);
    check_case(backend, Case::Sampling { vocab, padding, draws: 24 }, tolerance)
}

/// `count` rows that repeat `rows`.
fn repeated<T: Copy>(rows: &[T], width: usize, count: usize) -> Vec<T> {
    let mut all = rows.repeat((count * width).div_ceil(rows.len()));
    all.truncate(count * width);
    all
}

fn same_bits(case: &str, got: &[f32], earlier: &[f32]) -> Result<(), Failure> {
    let mut pairs = got.iter().zip(earlier.iter().cycle()).enumerate();
    match pairs.find(|(_, (got, earlier))| got.to_bits() != earlier.to_bits()) {
        Some((index, (&got, &earlier))) => {
            Err(Failure::Variant { case: case.into(), index, got, earlier })
        }
        None => Ok(()),
    }
}

/// A weight, and what goes into it.
struct Product<B: Backend> {
    shape: Weight,
    matrix: B::Matrix,
    norm: B::Rows,
    x: Vec<f32>,
}

impl<B: Backend> Product<B> {
    fn new(backend: &B, shape: Weight) -> Result<Self, DeviceError> {
        let Weight { format, inputs, outputs, is_gated } = shape;
        let (rng, row_bytes) = (&mut Rng::with_seed(7), format.row_bytes(inputs));
        let mut period = || {
            let scale = (inputs as f32).sqrt().recip();
            match format {
                Format::Quantized(scheme) => {
                    random_rows(rng, scheme, [OUTPUT_PERIOD, inputs], scale)
                }
                Format::Plain(dtype) => {
                    let rows = values(rng, OUTPUT_PERIOD * inputs);
                    stored(dtype, &Vec::from_iter(rows.into_iter().map(|w| w * scale)))
                }
            }
        };
        let periods = [period(), period()];
        let matrix = if is_gated {
            let [gate, up] = periods.map(|rows| repeated(&rows, row_bytes, outputs));
            let [gate, up] = [&gate, &up].map(|bytes| HostMatrix::new(format, inputs, bytes));
            backend.gated_matrix(gate, up)?
        } else {
            let part = |first| &periods[0][..OUTPUT_PERIOD.min(outputs - first) * row_bytes];
            let parts = (0..outputs).step_by(OUTPUT_PERIOD);
            let parts = parts.map(|first| HostMatrix::new(format, inputs, part(first)));
            backend.matrix(&Vec::from_iter(parts))?
        };
        let norm = backend.upload(&values(rng, inputs), inputs)?;
        Ok(Self { shape, matrix, norm, x: values(rng, ROW_PERIOD * inputs) })
    }

    /// A norm and the product, and where that can be, the product added once more. If `replays`,
    /// they are rehearsed first.
    fn run(&self, backend: &B, rows: usize, replays: bool) -> Result<Vec<f32>, DeviceError> {
        let Weight { format, inputs, outputs, is_gated } = self.shape;
        let dtype = format.operands();
        let x = backend.upload(&repeated(&self.x, inputs, rows), inputs)?;
        let mut normed = backend.operands(rows, inputs, dtype)?;
        let mut out = backend.operands(rows, outputs, if is_gated { dtype } else { Dtype::F32 })?;
        let mut queue = || {
            backend.rms_norm(&x, &self.norm, 1e-5, &mut normed);
            backend.product(&normed, &self.matrix, &mut out);
            if !is_gated {
                backend.add_product(&normed, &self.matrix, &mut out);
            }
        };
        if replays {
            queue();
            backend.rehearse()?;
        }
        queue();
        backend.download(&out)
    }

    fn embed(&self, backend: &B, tokens: [usize; 3]) -> Result<Vec<f32>, DeviceError> {
        let (mut batch, mut out) = (Batch::default(), backend.rows(3, self.shape.inputs)?);
        batch.push(0, tokens.map(|id| Feed::Token(TokenId(id as u32))), &[BlockId(0)]);
        backend.embed(&self.matrix, &staged(backend, &batch)?, &backend.picks(0)?, &mut out);
        backend.download(&out)
    }
}

fn check_weight<B: Backend>(
    backend: &B,
    shape: Weight,
    most_rows: usize,
    tolerance: f32,
) -> Result<(), Failure> {
    let (case, outputs) = (format!("{shape:?}"), shape.outputs);
    let product = Product::new(backend, shape)?;
    let plain = &Reference::default();
    let reference = Product::new(plain, Weight { outputs: OUTPUT_PERIOD, ..shape })?;
    if !shape.is_gated {
        let tokens = [0, outputs / 2, outputs - 1];
        let want = reference.embed(plain, tokens.map(|id| id % OUTPUT_PERIOD))?;
        let got = product.embed(backend, tokens)?;
        Output::new("embedding", Precision::Fp32, want).compare(&case, &got, tolerance)?;
    }
    let want = reference.run(plain, ROW_PERIOD, false)?;
    let want = want.chunks(OUTPUT_PERIOD).flat_map(|row| repeated(row, 1, outputs)).collect();
    let first = product.run(backend, ROW_PERIOD, false)?;
    Output::new("product", Precision::Rounded.with(shape.format), want)
        .compare(&case, &first, tolerance)?;

    let replayed = backend.replayed_rows().iter().filter(|rows| **rows < most_rows);
    for (rows, replays) in
        replayed.map(|rows| (*rows, true)).chain([(1, false), (most_rows, false)])
    {
        let got = product.run(backend, rows, replays)?;
        same_bits(&format!("product of {rows} rows with {case}"), &got, &first)?;
    }
    for (way, name) in backend.ways().iter().enumerate() {
        backend.force(Some(way));
        let got = product.run(backend, FORCED_ROWS, false)?;
        same_bits(&format!("product by {name} with {case}"), &got, &first)?;
    }
    Ok(())
}

/// Tokens in the sequence: several splits on any backend.
const CONTEXT: usize = 600;
const CHUNK: usize = 150;
/// Positions at the edges of blocks and splits, as a step of several sequences.
const PROBES: [Range<usize>; 5] = [0..1, 16..17, 253..259, 512..513, 580..CONTEXT];

/// The probes see their keys through this window too. Its edge lies before, in and between splits.
const WINDOW: usize = 75;

/// One sequence's projections, and a pool for them.
struct Attention<B: Backend> {
    heads: Heads,
    qkv: Vec<f32>,
    table: Vec<BlockId>,
    angles: B::Rows,
    kv: B::Kv,
    step: B::Step,
}

impl<B: Backend> Attention<B> {
    fn new(backend: &B, heads: Heads) -> Result<Self, DeviceError> {
        let rng = &mut Rng::with_seed(7);
        let shape = KvShape { layers: 1, heads, blocks: Blocks::covering(CONTEXT) };
        let (kv, mut table) =
            (backend.kv(shape)?, Vec::from_iter((0..shape.blocks.0 as u32).map(BlockId)));
        rng.shuffle(&mut table);
        table.iter().try_for_each(|block| kv.poison(*block, 0))?;
        let qkv = values(rng, CONTEXT * heads.qkv_width()).into_iter().map(|x| 3.0 * x).collect();
        let angles = backend.upload(&values(rng, CONTEXT * heads.dim), heads.dim)?;
        Ok(Self { heads, qkv, table, angles, kv, step: backend.step(CHUNK, CONTEXT, shape)? })
    }

    /// Stores the KV of these positions, and returns their attention through each of `windows`.
    fn run(
        &mut self,
        backend: &B,
        spans: &[Range<usize>],
        windows: &[Option<usize>],
    ) -> Result<Vec<Vec<f32>>, DeviceError> {
        let (mut batch, width) = (Batch::default(), self.heads.qkv_width());
        for span in spans {
            batch.push(span.start, span.clone().map(|_| Feed::Token(TokenId(0))), &self.table);
        }
        let mut qkv = backend.upload(&rows_of(&self.qkv, width, spans), width)?;
        let mut out = backend.operands(CHUNK, self.heads.query * self.heads.dim, Dtype::Bf16)?;
        backend.stage(&batch, &mut self.step);
        backend.rope_and_store(&mut qkv, &self.angles, &self.step, &self.kv, 0);
        let qkv = backend.upload(&rounded(&backend.download(&qkv)?), width)?;
        let attend = |window: &Option<usize>| {
            backend.attend(&qkv, &self.step, &self.kv, 0, *window, &mut out);
            backend.download(&out)
        };
        windows.iter().map(attend).collect()
    }

    /// Stores the whole sequence, and returns the attention of the probes' rows through each window.
    fn prefill(
        &mut self,
        backend: &B,
        windows: &[Option<usize>],
    ) -> Result<Vec<Vec<f32>>, DeviceError> {
        let mut all = vec![Vec::new(); windows.len()];
        for chunk in (0..CONTEXT).step_by(CHUNK).map(|start| start..start + CHUNK) {
            let outputs = self.run(backend, &[chunk], windows)?;
            all.iter_mut().zip(outputs).for_each(|(all, rows)| all.extend(rows));
        }
        let width = self.heads.query * self.heads.dim;
        Ok(all.iter().map(|rows| rows_of(rows, width, &PROBES)).collect())
    }
}

fn rows_of(all: &[f32], width: usize, spans: &[Range<usize>]) -> Vec<f32> {
    spans.iter().flat_map(|span| &all[span.start * width..span.end * width]).copied().collect()
}

fn check_attention<B: Backend>(backend: &B, heads: Heads, tolerance: f32) -> Result<(), Failure> {
    let plain = &Reference(backend.kv_dtype());
    let mut reference = Attention::new(plain, heads)?;
    reference.prefill(plain, &[])?;
    let windows = &[None, Some(WINDOW)];
    let want = reference.run(plain, &PROBES, windows)?.concat();
    let mut attention = Attention::new(backend, heads)?;
    let first = attention.prefill(backend, windows)?.concat();
    let case = format!("{heads:?}");
    Output::new("attention", Precision::Attention, want).compare(&case, &first, tolerance)?;

    for way in (0..backend.ways().len()).map(Some).chain([None]) {
        backend.force(way);
        let got = attention.run(backend, &PROBES, windows)?.concat();
        same_bits(&format!("attention after prefill of {case}"), &got, &first)?;
    }
    Ok(())
}
