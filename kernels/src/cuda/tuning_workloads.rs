//! Random operands on which the tuner runs an operation.

use fastrand::Rng;
use tandem_domain::{BlockId, Blocks, TokenId};

use super::Cuda;
use super::gemm::Output;
use super::grouped_gemm::Experts;
use super::kv::{Kv, page_bytes};
use super::matrix::Matrix;
use super::program::Ending;
use super::routing::Routing;
use super::rows::Rows;
use super::step::Step;
use super::tiling_choice::{DECODE_ROWS, Problem};
use crate::conformance::{SEED, noise, random_weight, repeated, values};
use crate::{Activation, Batch, Device, DeviceError, Dtype, Epilogue, Feed, Heads, HostMatrix};
use crate::{KvDtype, KvShape, KvStore, LEAF_UNIT, Ops, Portion, Router, RowSet, Softmax, Weight};

/// Random operands repeat after so many outputs or values. Both are prime, so no tile meets them in step.
const OUTPUT_PERIOD: usize = 61;
const VALUE_PERIOD: usize = 65_521;

/// The keys of each sequence: several splits.
const CONTEXT: usize = 1024;

/// What a workload queues.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    /// The usual launches, on as many copies of the weights as it takes to outgrow the L2 cache.
    Timed,
    /// The operation's other options, on rows that fill no block where a step can have those.
    Other,
}

pub trait Workload {
    /// Queues the same launches whenever it is given the same arguments.
    fn queue(&mut self, rows: usize, usage: Use) -> Result<(), DeviceError>;

    fn outputs(&self) -> Vec<&Rows>;

    /// Of a step's rows, how many share a weight.
    fn sharing_rows(&self, rows: usize) -> usize {
        rows
    }
}

pub fn new<'a>(
    cuda: &'a Cuda,
    problem: &Problem,
    most_rows: usize,
) -> Result<Box<dyn Workload + 'a>, DeviceError> {
    Ok(match problem {
        Problem::Gemm(weight) => Box::new(Gemm::new(cuda, *weight, most_rows)?),
        Problem::Experts { experts, active, weights } => {
            Box::new(GroupedGemms::new(cuda, Router::top_k(*experts, *active), weights, most_rows)?)
        }
        Problem::Attention(heads, dtype) => {
            Box::new(Attention::new(cuda, *heads, *dtype, most_rows)?)
        }
    })
}

/// How many operands of this size have to take turns, so that none is read from the L2 cache.
fn turns(cuda: &Cuda, bytes: usize) -> usize {
    const MOST_TURNS: usize = 128;
    (3 * cuda.gpu().l2_bytes).div_ceil(bytes).clamp(1, MOST_TURNS)
}

/// Shorter steps are padded to their bucket. Longer ones have any number of rows.
fn step_rows(bucket: usize, usage: Use) -> usize {
    if usage == Use::Other && bucket > DECODE_ROWS { bucket - 59 } else { bucket }
}

fn packed_bytes(weight: Weight) -> usize {
    (weight.outputs * weight.format.packed_bytes(weight.inputs)) << u8::from(weight.is_gated)
}

fn random_rows(cuda: &Cuda, rng: &mut Rng, rows: usize, width: usize) -> Result<Rows, DeviceError> {
    let period = values(rng, VALUE_PERIOD.min(rows * width));
    cuda.upload(&repeated(&period, width, rows), width)
}

/// The rows of a weight. A gated one has one more, since its two halves start a row apart.
fn weight_bytes(rng: &mut Rng, weight: Weight) -> Vec<u8> {
    let Weight { format, inputs, outputs, is_gated, .. } = weight;
    let period = random_weight(rng, format, OUTPUT_PERIOD, inputs);
    repeated(&period, format.row_bytes(inputs), outputs + usize::from(is_gated))
}

/// The matrix in `bytes`, or the gate and what it gates.
fn parts(weight: Weight, bytes: &[u8]) -> Vec<HostMatrix<'_>> {
    let Weight { format, inputs, outputs, is_gated, portion, .. } = weight;
    let row_bytes = format.row_bytes(inputs);
    let part = |first: usize| {
        let bytes = &bytes[first * row_bytes..][..outputs * row_bytes];
        HostMatrix { portion, ..HostMatrix::new(format, inputs, bytes) }
    };
    (0..=usize::from(is_gated)).map(part).collect()
}

/// The random inputs of a weight, and room for its outputs.
struct Operands {
    x: Rows,
    out: Rows,
}

impl Operands {
    fn new(cuda: &Cuda, rng: &mut Rng, weight: Weight, rows: usize) -> Result<Self, DeviceError> {
        let Weight { format, inputs, outputs, .. } = weight;
        // A leaf's inputs lie between those of others.
        let inputs = inputs + if weight.portion == Portion::Leaf { 2 * LEAF_UNIT } else { 0 };
        let mut x = cuda.operands(rows, inputs, format.operands())?;
        let norm = random_rows(cuda, rng, 1, inputs)?;
        cuda.rms_norm(&random_rows(cuda, rng, rows, inputs)?, &norm, 1e-5, &mut x);
        cuda.stream_context.lock().wait(0)?;
        let out_dtype = match weight.portion {
            Portion::Leaf => Dtype::Bf16,
            _ if weight.is_gated => format.operands(),
            _ => Dtype::F32,
        };
        Ok(Self { x, out: cuda.operands(rows, outputs, out_dtype)? })
    }
}

struct Gemm<'a> {
    cuda: &'a Cuda,
    copies: Vec<Matrix>,
    operands: Operands,
}

impl<'a> Gemm<'a> {
    fn new(cuda: &'a Cuda, weight: Weight, most_rows: usize) -> Result<Self, DeviceError> {
        let rng = &mut Rng::with_seed(SEED);
        let bytes = weight_bytes(rng, weight);
        let parts = parts(weight, &bytes);
        let pack = |_| match parts[..] {
            [gate, up] => cuda.gated_matrix(gate, up),
            _ => cuda.matrix(&parts),
        };
        let copies = (0..turns(cuda, packed_bytes(weight))).map(pack).collect::<Result<_, _>>()?;
        Ok(Self { cuda, copies, operands: Operands::new(cuda, rng, weight, most_rows)? })
    }
}

impl Workload for Gemm<'_> {
    fn queue(&mut self, rows: usize, usage: Use) -> Result<(), DeviceError> {
        let Operands { x, out } = &mut self.operands;
        x.len = step_rows(rows, usage);
        let copies = if usage == Use::Timed { &self.copies[..] } else { &self.copies[..1] };
        for matrix in copies {
            if matrix.portion == Portion::Leaf {
                out.len = x.len;
                let (memory, stride, dtype) = (&out.memory, out.stride(), out.dtype);
                let to = Output { memory, offset: 0, stride, dtype, ending: Ending::Set };
                self.cuda.multiply_pieces(x, LEAF_UNIT, matrix, to)?;
                continue;
            }
            self.cuda.gemm(x, matrix, out);
            if usage == Use::Other && !matrix.is_gated {
                self.cuda.add_gemm(x, matrix, out);
            }
        }
        Ok(())
    }

    fn outputs(&self) -> Vec<&Rows> {
        vec![&self.operands.out]
    }
}

/// Sequences with blocks of their own, whose last `rows_each` tokens are in the step.
fn batch(sequences: usize, rows_each: usize, context: usize) -> Batch {
    let blocks = Blocks::covering(context).0;
    let mut batch = Batch::default();
    for sequence in 0..sequences {
        let table = (sequence * blocks..).take(blocks).map(|block| BlockId(block as u32));
        let feeds = (0..rows_each).map(|_| Feed::Token(TokenId(0)));
        batch.push(context - rows_each, feeds, &Vec::from_iter(table));
    }
    batch
}

struct Projection {
    is_gated: bool,
    experts: Experts,
    bias: Rows,
    operands: Operands,
}

struct GroupedGemms<'a> {
    cuda: &'a Cuda,
    step: Step,
    routing: Routing,
    /// For each turn, so that a short step wakes other experts in each.
    logits: Vec<Rows>,
    projections: Vec<Projection>,
}

impl<'a> GroupedGemms<'a> {
    fn new(
        cuda: &'a Cuda,
        router: Router,
        weights: &[Weight],
        most_rows: usize,
    ) -> Result<Self, DeviceError> {
        let rng = &mut Rng::with_seed(SEED);
        let mut projections = Vec::new();
        for &weight in weights {
            let mut experts = cuda.experts(router.experts, weight)?;
            // Each expert starts at another row, so that taking the wrong one changes the result.
            let bytes =
                weight_bytes(rng, Weight { outputs: weight.outputs + OUTPUT_PERIOD, ..weight });
            for index in 0..router.experts {
                let start = index % OUTPUT_PERIOD * weight.format.row_bytes(weight.inputs);
                cuda.pack_expert(&mut experts, index, &parts(weight, &bytes[start..]))?;
            }
            let stored_outputs = weight.outputs << u8::from(weight.is_gated);
            projections.push(Projection {
                is_gated: weight.is_gated,
                experts,
                bias: random_rows(cuda, rng, router.experts, stored_outputs)?,
                operands: Operands::new(cuda, rng, weight, most_rows * router.active)?,
            });
        }
        let row_reads = router.active * weights.iter().copied().map(packed_bytes).sum::<usize>();
        let logits =
            (0..turns(cuda, row_reads)).map(|_| random_rows(cuda, rng, most_rows, router.experts));
        let heads = Heads { query: 1, kv: 1, dim: 16 };
        let pool = KvShape { layers: 1, heads, blocks: Blocks::covering(most_rows) };
        Ok(Self {
            cuda,
            step: cuda.step(most_rows, most_rows, pool)?,
            routing: cuda.routing(most_rows, router)?,
            logits: logits.collect::<Result<_, _>>()?,
            projections,
        })
    }
}

impl Workload for GroupedGemms<'_> {
    fn queue(&mut self, rows: usize, usage: Use) -> Result<(), DeviceError> {
        let Self { cuda, step, routing, logits, projections } = self;
        let rows = step_rows(rows, usage);
        cuda.stage(&batch(1, rows, rows), step);
        let turns = logits.len().div_ceil(rows);
        for logits in &mut logits[..turns] {
            logits.len = rows;
            cuda.route(logits, None, step, RowSet::All, routing);
            for Projection { is_gated, experts, bias, operands } in projections.iter_mut() {
                operands.x.len = if *is_gated { rows } else { rows * routing.router.active };
                let epilogue = match usage {
                    Use::Timed => Epilogue { bias: None, activation: Activation::SwiGlu },
                    Use::Other => Epilogue {
                        bias: Some(&*bias),
                        activation: Activation::ClampedSwiGlu { alpha: 1.7, limit: 1.0 },
                    },
                };
                cuda.grouped_gemm(&operands.x, experts, &epilogue, routing, &mut operands.out);
            }
        }
        Ok(())
    }

    fn outputs(&self) -> Vec<&Rows> {
        self.projections.iter().map(|projection| &projection.operands.out).collect()
    }

    fn sharing_rows(&self, rows: usize) -> usize {
        (rows * self.routing.router.active).div_ceil(self.routing.router.experts)
    }
}

struct Attention<'a> {
    cuda: &'a Cuda,
    /// The most in a step of decode: one for each multiprocessor, which fills the GPU with any heads.
    sequences: usize,
    kv: Kv,
    step: Step,
    qkv: Rows,
    sinks: Rows,
    out: Rows,
}

impl<'a> Attention<'a> {
    fn new(
        cuda: &'a Cuda,
        heads: Heads,
        dtype: KvDtype,
        most_rows: usize,
    ) -> Result<Self, DeviceError> {
        let rng = &mut Rng::with_seed(SEED);
        let rows = 2 * DECODE_ROWS;
        let sequences = cuda.gpu().multiprocessors.min(most_rows).min(DECODE_ROWS);
        let blocks = Blocks(sequences * Blocks::covering(CONTEXT).0);
        let pages = noise(blocks.0 * page_bytes(heads, dtype));
        let pool = KvShape { layers: turns(cuda, pages.len()), heads, blocks };
        let kv = Kv::new(&cuda.device, pool, dtype)?;
        let ids = Vec::from_iter((0..blocks.0 as u32).map(BlockId));
        (0..pool.layers).try_for_each(|layer| kv.write(layer, &ids, &pages))?;
        Ok(Self {
            cuda,
            sequences,
            kv,
            step: cuda.step(rows, CONTEXT, pool)?,
            qkv: random_rows(cuda, rng, rows, heads.qkv_width())?,
            sinks: random_rows(cuda, rng, 1, heads.query)?,
            out: cuda.operands(rows, heads.query * heads.dim, Dtype::Bf16)?,
        })
    }
}

impl Workload for Attention<'_> {
    fn queue(&mut self, rows: usize, usage: Use) -> Result<(), DeviceError> {
        let Self { cuda, sequences, kv, step, qkv, sinks, out } = self;
        let is_decode = rows <= DECODE_ROWS;
        let (sequences, rows_each) =
            if is_decode { (rows.min(*sequences), 1) } else { (1, step_rows(rows, usage)) };
        qkv.len = sequences * rows_each;
        cuda.stage(&batch(sequences, rows_each, CONTEXT), step);
        // Keys are small, and with the usual scale all would get nearly the same weight.
        let mut softmax = Softmax::plain(kv.shape().heads);
        softmax.scale *= 32.0;
        if usage == Use::Other {
            softmax = Softmax { window: Some(300), sinks: Some(&*sinks), ..softmax };
        }
        let layers = if is_decode { kv.shape().layers } else { 1 };
        (0..layers).for_each(|layer| cuda.attend(qkv, step, kv, layer, &softmax, out));
        Ok(())
    }

    fn outputs(&self) -> Vec<&Rows> {
        vec![&self.out]
    }
}
