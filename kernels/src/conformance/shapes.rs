//! The same checks at a model's full size, under every tiling.
//!
//! The reference is far too slow for a real weight. So weights and inputs repeat a few random rows,
//! the reference multiplies those, and every output of the backend is compared.

use std::ops::Range;

use fastrand::Rng;
use tandem_domain::{BlockId, Blocks, TokenId};

use super::compare::{Error, Output, Precision, Recorder};
use super::inputs::{SEED, poisoned_pool, random_weight, repeated, rounded, staged, values};
use crate::{Batch, DeviceError, Dtype, Feed, Heads, HostMatrix, KvShape, Ops, Reference};
use crate::{Softmax, TiledOperation, Weight};

/// Primes, so that no tile's edge meets them in step.
pub const OUTPUT_PERIOD: usize = 61;
pub const ROW_PERIOD: usize = 5;

/// Rows under a forced tiling: more than two of the smaller tiles, and no multiple of any.
pub const FORCED_ROWS: usize = 70;

/// How a GEMM is run.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Plain,
    /// As a graph.
    Replayed,
    /// From rows in fp32, as in a model whose weights differ in precision.
    FromFp32,
}

/// A weight, and what goes into it.
struct Gemm<B: Ops> {
    shape: Weight,
    matrix: B::Matrix,
    norm: B::Rows,
    x: Vec<f32>,
}

impl<B: Ops> Gemm<B> {
    fn new(backend: &B, shape: Weight) -> Result<Self, DeviceError> {
        let Weight { format, inputs, outputs, is_gated, has_act_order, .. } = shape;
        let rng = &mut Rng::with_seed(SEED);
        let row_bytes = format.row_bytes(inputs);
        let periods = [(); 2].map(|()| random_weight(rng, format, OUTPUT_PERIOD, inputs));
        let mut order = Vec::from_iter(0..inputs as u32);
        order.sort_by_cached_key(|_| rng.u32(..));
        let order = has_act_order.then_some(&order[..]);
        let matrix = if is_gated {
            let [gate, up] = periods.map(|rows| repeated(&rows, row_bytes, outputs));
            let [gate, up] = [&gate, &up]
                .map(|bytes| HostMatrix { order, ..HostMatrix::new(format, inputs, bytes) });
            backend.gated_matrix(gate, up)?
        } else {
            let part = |first| &periods[0][..OUTPUT_PERIOD.min(outputs - first) * row_bytes];
            let parts = (0..outputs).step_by(OUTPUT_PERIOD);
            let parts = parts
                .map(|first| HostMatrix { order, ..HostMatrix::new(format, inputs, part(first)) });
            backend.matrix(&Vec::from_iter(parts))?
        };
        let norm = backend.upload(&values(rng, inputs), inputs)?;
        Ok(Self { shape, matrix, norm, x: values(rng, ROW_PERIOD * inputs) })
    }

    /// A norm and the GEMM, and where that can be, the GEMM added once more.
    fn run(&self, backend: &B, name: &str, rows: usize, mode: Mode) -> Result<Output, DeviceError> {
        let Weight { format, inputs, outputs, is_gated, has_act_order, .. } = self.shape;
        let dtype = format.operands();
        let x = backend.upload(&repeated(&self.x, inputs, rows), inputs)?;
        let is_fp32 = has_act_order || mode == Mode::FromFp32;
        let mut normed =
            backend.operands(rows, inputs, if is_fp32 { Dtype::F32 } else { dtype })?;
        let mut recorder = Recorder::new(backend);
        let mut out = backend.operands(rows, outputs, if is_gated { dtype } else { Dtype::F32 })?;
        let mut queue = || {
            backend.rms_norm(&x, &self.norm, 1e-5, &mut normed);
            backend.gemm(&normed, &self.matrix, &mut out);
            if !is_gated {
                backend.add_gemm(&normed, &self.matrix, &mut out);
            }
        };
        if mode == Mode::Replayed {
            queue();
            backend.build_graph()?;
        }
        queue();
        recorder.rows(name, Precision::Rounded.with(format), &out)
    }

    fn embed(&self, backend: &B, tokens: [usize; 3]) -> Result<Output, DeviceError> {
        let mut recorder = Recorder::new(backend);
        let mut batch = Batch::default();
        let mut out = backend.rows(3, self.shape.inputs)?;
        batch.push(0, tokens.map(|id| Feed::Token(TokenId(id as u32))), &[BlockId(0)]);
        backend.embed(
            &self.matrix,
            &staged(backend, &batch)?,
            &backend.sampled_tokens(0)?,
            &mut out,
        );
        recorder.rows("embedding", Precision::Fp32, &out)
    }
}

pub fn check_weight<B: Ops>(
    backend: &B,
    shape: Weight,
    most_rows: usize,
    tolerance: f32,
) -> Result<(), Error> {
    let outputs = shape.outputs;
    let gemm = Gemm::new(backend, shape)?;
    let plain = &Reference::default();
    let reference = Gemm::new(plain, Weight { outputs: OUTPUT_PERIOD, ..shape })?;
    if !shape.is_gated && !shape.has_act_order {
        let tokens = [0, outputs / 2, outputs - 1];
        let want = reference.embed(plain, tokens.map(|id| id % OUTPUT_PERIOD))?;
        gemm.embed(backend, tokens)?.check_against_reference(&want.values, tolerance)?;
    }
    let want = reference.run(plain, "GEMM", ROW_PERIOD, Mode::Plain)?.values;
    let want = Vec::from_iter(want.chunks(OUTPUT_PERIOD).flat_map(|row| repeated(row, 1, outputs)));
    let first = gemm.run(backend, "GEMM", ROW_PERIOD, Mode::Plain)?;
    first.check_against_reference(&want, tolerance)?;

    let replayed = backend.graph_rows().iter().filter(|rows| **rows < most_rows);
    let others = [(1, Mode::Plain), (ROW_PERIOD, Mode::FromFp32), (most_rows, Mode::Plain)];
    for (rows, mode) in replayed.map(|rows| (*rows, Mode::Replayed)).chain(others) {
        let name = format!("GEMM of {rows} rows");
        gemm.run(backend, &name, rows, mode)?.check_same_bits(&first)?;
    }
    for tiling in backend.tilings(TiledOperation::Gemm(shape.format)) {
        backend.force_tiling(Some(&tiling.name));
        let name = format!("GEMM of {FORCED_ROWS} rows by {tiling}");
        gemm.run(backend, &name, FORCED_ROWS, Mode::Plain)?.check_same_bits(&first)?;
    }
    Ok(())
}

/// Tokens in the sequence: several splits on any backend.
const CONTEXT: usize = 600;
const CHUNK: usize = 150;
/// Positions at the edges of blocks and splits, as a step of several sequences.
const PROBES: [Range<usize>; 5] = [0..1, 16..17, 253..259, 512..513, 580..CONTEXT];

/// The probes see their keys through this window too, with sinks. Its edge lies before, in and between splits.
const WINDOW: usize = 75;

/// One sequence's projections, and a pool for them.
struct Attention<B: Ops> {
    heads: Heads,
    qkv: Vec<f32>,
    table: Vec<BlockId>,
    angles: B::Rows,
    sinks: B::Rows,
    kv: B::Kv,
    step: B::Step,
}

impl<B: Ops> Attention<B> {
    fn new(backend: &B, heads: Heads) -> Result<Self, DeviceError> {
        let rng = &mut Rng::with_seed(SEED);
        let shape = KvShape { layers: 1, heads, blocks: Blocks::covering(CONTEXT) };
        let (kv, table) = poisoned_pool(backend, rng, shape)?;
        let qkv = values(rng, CONTEXT * heads.qkv_width()).into_iter().map(|x| 3.0 * x).collect();
        let angles = backend.upload(&values(rng, CONTEXT * heads.dim), heads.dim)?;
        let sinks = Vec::from_iter(values(rng, heads.query).into_iter().map(|sink| 6.0 + sink));
        let sinks = backend.upload(&sinks, heads.query)?;
        let step = backend.step(CHUNK, CONTEXT, shape)?;
        Ok(Self { heads, qkv, table, angles, sinks, kv, step })
    }

    /// Stores the KV of these positions, and returns their attention through each of `windows`.
    fn run(
        &mut self,
        backend: &B,
        spans: &[Range<usize>],
        windows: &[Option<usize>],
    ) -> Result<Vec<Vec<f32>>, DeviceError> {
        let mut batch = Batch::default();
        let width = self.heads.qkv_width();
        for span in spans {
            batch.push(span.start, span.clone().map(|_| Feed::Token(TokenId(0))), &self.table);
        }
        let mut qkv = backend.upload(&rows_of(&self.qkv, width, spans), width)?;
        let mut out = backend.operands(CHUNK, self.heads.query * self.heads.dim, Dtype::Bf16)?;
        backend.stage(&batch, &mut self.step);
        backend.rope_and_store(&mut qkv, Some(&self.angles), &self.step, &self.kv, 0);
        let qkv = backend.upload(&rounded(&backend.download(&qkv)?), width)?;
        let attend = |window: &Option<usize>| {
            let sinks = window.and(Some(&self.sinks));
            let softmax = Softmax { window: *window, sinks, ..Softmax::plain(self.heads) };
            backend.attend(&qkv, &self.step, &self.kv, 0, &softmax, &mut out);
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

pub fn check_attention<B: Ops>(backend: &B, heads: Heads, tolerance: f32) -> Result<(), Error> {
    let plain = &Reference(backend.kv_dtype());
    let mut reference = Attention::new(plain, heads)?;
    reference.prefill(plain, &[])?;
    let windows = &[None, Some(WINDOW)];
    let want = reference.run(plain, &PROBES, windows)?.concat();
    let mut attention = Attention::new(backend, heads)?;
    let mut recorder = Recorder::new(backend);
    let values = attention.prefill(backend, windows)?.concat();
    let first = recorder.values("prefill", Precision::Attention, values);
    first.check_against_reference(&want, tolerance)?;

    let tilings = backend.tilings(TiledOperation::Attention);
    for name in tilings.iter().map(|tiling| Some(&*tiling.name)).chain([None]) {
        backend.force_tiling(name);
        let values = attention.run(backend, &PROBES, windows)?.concat();
        recorder
            .values("a step after prefill", Precision::Exact, values)
            .check_same_bits(&first)?;
    }
    Ok(())
}
