//! Latent attention at a model's size: against the reference, and for the same bits in any step and under every tiling.
//!
//! The reference is too slow for all of a model's heads. So heads repeat a few random ones, which it computes.

use std::ops::Range;

use fastrand::Rng;
use tandem_domain::{BlockId, Blocks, TokenId};

use super::compare::{Error, Output, Precision, Recorder};
use super::inputs::{Outputs, SEED, poisoned_pool, random_weight, repeated, rounded, values};
use super::shapes::{FORCED_ROWS, Mode, ROW_PERIOD};
use crate::{Batch, DeviceError, Dtype, Feed, Format, HostMatrix, KvShape, LatentCache};
use crate::{LatentHeads, LatentShape, Ops, Reference, SlotList, TiledOperation, Weight};

/// A prime, so that no tile's edge meets it in step.
const HEAD_PERIOD: usize = 3;

/// Tokens in the sequence: several splits on any backend. It ends within a block, whose other slots are poisoned.
const CONTEXT: usize = 270;
/// The rows that attend, as the two sequences of one step.
const CHUNKS: [Range<usize>; 2] = [0..18, 250..CONTEXT];
/// Some of those, at the edges of blocks and splits.
const PROBES: [Range<usize>; 4] = [0..1, 16..17, 254..258, CONTEXT - 1..CONTEXT];
/// The tree crosses the edge of a block, and of a split on every backend.
const TREE_START: usize = 254;
const PARENTS: [Option<usize>; 7] = [None, None, Some(1), Some(1), Some(0), Some(3), Some(5)];
/// The nodes that have the sequence's own tokens. The others have earlier ones.
const ACCEPTED: [usize; 4] = [1, 3, 5, 6];

/// Small and awkward shapes, and last one as wide as a GPU takes.
pub fn shapes() -> [LatentShape; 3] {
    let odd = LatentHeads {
        query: 3,
        kv_lora_rank: 21,
        nope_dim: 7,
        rope_dim: 6,
        value_dim: 11,
        is_interleaved: false,
    };
    let many = LatentHeads { query: 35, kv_lora_rank: 40, is_interleaved: true, ..odd };
    let wide = LatentHeads { query: 1, nope_dim: 16, value_dim: 16, ..LatentHeads::DEEPSEEK_V3 };
    let pairs = [(odd, Dtype::F32), (many, Dtype::Bf16), (wide, Dtype::Bf16)];
    pairs.map(|(heads, dtype)| LatentShape { heads, dtype })
}

/// The shape with only the heads that differ.
fn with_distinct_heads(shape: LatentShape) -> LatentShape {
    let query = shape.heads.query.min(HEAD_PERIOD);
    LatentShape { heads: LatentHeads { query, ..shape.heads }, ..shape }
}

/// Repeats the distinct heads of each row, of `dim` values each, up to so many `heads`.
fn to_all_heads(rows: &[f32], dim: usize, heads: usize) -> Vec<f32> {
    rows.chunks(heads.min(HEAD_PERIOD) * dim).flat_map(|row| repeated(row, dim, heads)).collect()
}

fn batch(spans: &[Range<usize>], table: &[BlockId]) -> Batch {
    let mut batch = Batch::default();
    for span in spans {
        batch.push(span.start, span.clone().map(|_| Feed::Token(TokenId(0))), table);
    }
    batch
}

fn rows_of(all: &[f32], width: usize, rows: &[usize]) -> Vec<f32> {
    rows.iter().flat_map(|row| &all[row * width..][..width]).copied().collect()
}

fn positions(spans: &[Range<usize>]) -> Vec<usize> {
    spans.iter().cloned().flatten().collect()
}

/// The two weights of each head, and the queries that go into the first.
struct Projections<B: Ops> {
    shape: LatentShape,
    keys: B::Experts,
    values: B::Experts,
    angles: B::Rows,
    queries: Vec<f32>,
    mixed: Vec<f32>,
}

impl<B: Ops> Projections<B> {
    fn new(backend: &B, shape: LatentShape) -> Result<Self, DeviceError> {
        let heads @ LatentHeads { query, kv_lora_rank, .. } = shape.heads;
        let rng = &mut Rng::with_seed(SEED);
        let format = Format::Plain(shape.dtype);
        let mut pack = |inputs, outputs| {
            let period = [(); HEAD_PERIOD].map(|()| random_weight(rng, format, outputs, inputs));
            let mut weights = backend.experts(query, Weight::new(format, inputs, outputs))?;
            for head in 0..query {
                let weight = HostMatrix::new(format, inputs, &period[head % HEAD_PERIOD]);
                backend.pack_expert(&mut weights, head, &[weight])?;
            }
            Ok::<_, DeviceError>(weights)
        };
        let keys = pack(heads.nope_dim, kv_lora_rank)?;
        let value_weights = pack(kv_lora_rank, heads.value_dim)?;
        let angles = backend.upload(&values(rng, ROW_PERIOD * heads.rope_dim), heads.rope_dim)?;
        let mut of_heads =
            |dim| to_all_heads(&values(rng, ROW_PERIOD * query.min(HEAD_PERIOD) * dim), dim, query);
        let queries = of_heads(heads.query_dim());
        let mixed = of_heads(kv_lora_rank);
        Ok(Self { shape, keys, values: value_weights, angles, queries, mixed })
    }

    /// The rotated queries, the absorbed ones, and the heads' values side by side.
    fn run(&self, backend: &B, rows: usize, mode: Mode) -> Outputs {
        let LatentShape { heads, dtype } = self.shape;
        let head_rows = rows * heads.query;
        let pool = KvShape { layers: 1, heads: heads.step_heads(), blocks: Blocks(1) };
        let mut step = backend.step(rows, ROW_PERIOD, pool)?;
        let spans = (0..rows).step_by(ROW_PERIOD).map(|first| 0..ROW_PERIOD.min(rows - first));
        backend.stage(&batch(&Vec::from_iter(spans), &[BlockId(0)]), &mut step);
        let mut plan = backend.latent_plan(rows, heads)?;
        let width = heads.query * heads.query_dim();
        let queries = backend.upload(&repeated(&self.queries, width, rows), width)?;
        let rank = heads.kv_lora_rank;
        let mixed = backend.upload(&repeated(&self.mixed, rank, head_rows), rank)?;
        let operands = if mode == Mode::FromFp32 { Dtype::F32 } else { dtype };
        let mut unrotated = backend.operands(head_rows, heads.nope_dim, operands)?;
        let mut rotated = backend.rows(head_rows, heads.rope_dim)?;
        let mut absorbed = backend.rows(head_rows, rank)?;
        let mut head_values = backend.rows(head_rows, heads.value_dim)?;
        let mut joined = backend.operands(rows, heads.query * heads.value_dim, dtype)?;
        let mut recorder = Recorder::new(backend);
        let mut queue = || {
            let angles = &self.angles;
            backend.split_queries(&queries, angles, &step, &mut plan, &mut unrotated, &mut rotated);
            backend.head_gemm(&unrotated, &self.keys, &plan, &mut absorbed);
            backend.head_gemm(&mixed, &self.values, &plan, &mut head_values);
            backend.concat_heads(&head_values, &plan, &mut joined);
        };
        if mode == Mode::Replayed {
            queue();
            backend.build_graph()?;
        }
        queue();
        Ok(vec![
            recorder.rows("rotated queries", Precision::Exact, &rotated)?,
            recorder.rows("absorbed queries", Precision::Sum, &absorbed)?,
            recorder.rows("heads' values", Precision::Rounded, &joined)?,
        ])
    }
}

pub fn check_projections<B: Ops>(
    backend: &B,
    shape: LatentShape,
    tolerance: f32,
) -> Result<(), Error> {
    let heads = shape.heads;
    let plain = &Reference::default();
    let reference = Projections::new(plain, with_distinct_heads(shape))?;
    let wanted = reference.run(plain, ROW_PERIOD, Mode::Plain)?;
    let projections = Projections::new(backend, shape)?;
    let first = projections.run(backend, ROW_PERIOD, Mode::Plain)?;
    let dims = [heads.rope_dim, heads.kv_lora_rank, heads.value_dim];
    for ((got, want), dim) in first.iter().zip(wanted).zip(dims) {
        got.check_against_reference(&to_all_heads(&want.values, dim, heads.query), tolerance)?;
    }
    let check_same_bits = |rows, mode| {
        let outputs = projections.run(backend, rows, mode)?;
        outputs.iter().zip(&first).try_for_each(|(got, first)| got.check_same_bits(first))
    };
    check_same_bits(1, Mode::Plain)?;
    check_same_bits(ROW_PERIOD, Mode::FromFp32)?;
    check_same_bits(2 * ROW_PERIOD, Mode::Replayed)?;
    let tilings = backend.tilings(TiledOperation::GroupedGemm);
    for name in tilings.iter().map(|tiling| Some(&*tiling.name)).chain([None]) {
        backend.force_tiling(name);
        check_same_bits(FORCED_ROWS, Mode::Plain)?;
    }
    Ok(())
}

/// One sequence's projections and queries by position, and a pool for its latents.
struct Sequence<'a, B: Ops> {
    backend: &'a B,
    shape: LatentShape,
    projected: Vec<f32>,
    /// Of the distinct heads.
    absorbed: Vec<f32>,
    rotated: Vec<f32>,
    norm: B::Rows,
    angles: B::Rows,
    table: Vec<BlockId>,
    kv: B::Kv,
    step: B::Step,
    plan: B::LatentPlan,
}

impl<'a, B: Ops> Sequence<'a, B> {
    const LAYER: usize = 1;

    /// With all its latents stored.
    fn new(backend: &'a B, shape: LatentShape) -> Result<Self, DeviceError> {
        let heads = shape.heads;
        let rng = &mut Rng::with_seed(SEED);
        let blocks = Blocks::covering(CONTEXT);
        let pool = KvShape { layers: Self::LAYER + 1, heads: heads.pool_heads(), blocks };
        let (kv, table) = poisoned_pool(backend, rng, pool)?;
        let head_rows = CONTEXT * heads.query.min(HEAD_PERIOD);
        let mut sequence = Self {
            backend,
            shape,
            projected: values(rng, CONTEXT * heads.latent_dim()),
            absorbed: rounded(&values(rng, head_rows * heads.kv_lora_rank)),
            rotated: rounded(&values(rng, head_rows * heads.rope_dim)),
            norm: backend.upload(&values(rng, heads.kv_lora_rank), heads.kv_lora_rank)?,
            angles: backend.upload(&values(rng, CONTEXT * heads.rope_dim), heads.rope_dim)?,
            step: backend.step(CONTEXT, CONTEXT, KvShape { heads: heads.step_heads(), ..pool })?,
            plan: backend.latent_plan(CONTEXT, heads)?,
            table,
            kv,
        };
        let all = 0..CONTEXT;
        backend.stage(&batch(std::slice::from_ref(&all), &sequence.table), &mut sequence.step);
        sequence.store(&Vec::from_iter(all))?;
        Ok(sequence)
    }

    fn cache(&self) -> LatentCache<'_, B::Step, B::Kv> {
        LatentCache { step: &self.step, kv: &self.kv, layer: Self::LAYER }
    }

    /// Stores the latents of these tokens as the rows of the staged batch.
    fn store(&self, tokens: &[usize]) -> Result<(), DeviceError> {
        let Self { backend, norm, angles, plan, .. } = self;
        let width = self.shape.heads.latent_dim();
        let projected = backend.upload(&rows_of(&self.projected, width, tokens), width)?;
        backend.store_latents(&projected, norm, 1e-6, angles, &self.cache(), plan);
        backend.wait(0)
    }

    /// Attends with the queries of these tokens as the rows of the staged batch.
    fn attend(&self, tokens: &[usize], mode: Mode) -> Result<Vec<f32>, DeviceError> {
        let Self { backend, plan, shape: LatentShape { heads, dtype }, .. } = self;
        let upload = |all: &[f32], dim: usize| {
            let distinct = rows_of(all, heads.query.min(HEAD_PERIOD) * dim, tokens);
            backend.upload(&to_all_heads(&distinct, dim, heads.query), dim)
        };
        let absorbed = upload(&self.absorbed, heads.kv_lora_rank)?;
        let rotated = upload(&self.rotated, heads.rope_dim)?;
        let mut out = backend.operands(tokens.len() * heads.query, heads.kv_lora_rank, *dtype)?;
        // Scores then differ by a few units, so that some keys stand out.
        let scale = 6.0 / (heads.latent_dim() as f32).sqrt();
        let mut queue =
            || backend.attend_latents(&absorbed, &rotated, scale, &self.cache(), plan, &mut out);
        if mode == Mode::Replayed {
            queue();
            backend.build_graph()?;
        }
        queue();
        backend.download(&out)
    }

    fn attend_spans(
        &mut self,
        spans: &[Range<usize>],
        mode: Mode,
    ) -> Result<Vec<f32>, DeviceError> {
        self.backend.stage(&batch(spans, &self.table), &mut self.step);
        self.attend(&positions(spans), mode)
    }

    /// The accepted nodes in a tree, and then the last of them again once all have moved into place.
    fn as_tree(&mut self) -> Result<Vec<f32>, DeviceError> {
        let backend = self.backend;
        let depth = |node| ACCEPTED.iter().position(|accepted| *accepted == node);
        let token = |node| depth(node).map_or(node, |depth| TREE_START + depth);
        let tokens = Vec::from_iter((0..PARENTS.len()).map(token));
        let places = TREE_START..TREE_START + PARENTS.len();
        let mut tree = batch(&[places], &self.table);
        tree.set_tree(&PARENTS);
        backend.stage(&tree, &mut self.step);
        self.store(&tokens)?;
        let nodes = self.attend(&tokens, Mode::Plain)?;

        let slot = |node: usize| Some(tree.slot(&tree.spans()[0], TREE_START + node));
        let mut moves = Batch::default();
        moves.add_slots(SlotList::MovedFrom, ACCEPTED.map(slot));
        moves.add_slots(SlotList::MovedTo, (0..ACCEPTED.len()).map(slot));
        backend.stage(&moves, &mut self.step);
        backend.move_slots(&self.step, &self.kv);
        backend.wait(0)?;
        let last = TREE_START + ACCEPTED.len() - 1..TREE_START + ACCEPTED.len();
        let moved = self.attend_spans(&[last], Mode::Plain)?;
        Ok([rows_of(&nodes, nodes.len() / PARENTS.len(), &ACCEPTED), moved].concat())
    }

    /// The first two rows, in a step whose third overflows. Also whether that one is spoilt.
    fn before_overflow(&mut self) -> Result<(Vec<f32>, bool), DeviceError> {
        let rows = 0..3;
        self.projected[2 * self.shape.heads.latent_dim()] = f32::INFINITY;
        self.backend.stage(&batch(&[rows], &self.table), &mut self.step);
        self.store(&[0, 1, 2])?;
        let mut earlier = self.attend(&[0, 1, 2], Mode::Plain)?;
        let last = earlier.split_off(earlier.len() / 3 * 2);
        Ok((earlier, last.iter().any(|value| !value.is_finite())))
    }
}

pub fn check_attention<B: Ops>(
    backend: &B,
    shape: LatentShape,
    tolerance: f32,
) -> Result<(), Error> {
    let LatentHeads { query, kv_lora_rank, .. } = shape.heads;
    let plain = &Reference(backend.kv_dtype());
    let want =
        Sequence::new(plain, with_distinct_heads(shape))?.attend_spans(&CHUNKS, Mode::Plain)?;
    let mut recorder = Recorder::new(backend);
    let mut sequence = Sequence::new(backend, shape)?;
    let values = sequence.attend_spans(&CHUNKS, Mode::Plain)?;
    let first = recorder.values("prefill", Precision::Attention, values);
    first.check_against_reference(&to_all_heads(&want, kv_lora_rank, query), tolerance)?;

    let chunk_positions = positions(&CHUNKS);
    let mut check_same_bits = |name: &str, values, positions: &[usize]| {
        let row = |position| chunk_positions.binary_search(position).expect("a chunk has the row");
        let rows = Vec::from_iter(positions.iter().map(row));
        let earlier = rows_of(&first.values, query * kv_lora_rank, &rows);
        let got = recorder.values(name, Precision::Exact, values);
        got.check_same_bits(&Output { values: earlier, ..got.clone() })
    };
    let tilings = backend.tilings(TiledOperation::Attention);
    let names = Vec::from_iter(tilings.iter().map(|tiling| Some(&*tiling.name)).chain([None]));
    for name in &names {
        backend.force_tiling(*name);
        let values = sequence.attend_spans(&PROBES, Mode::Replayed)?;
        check_same_bits("a step after prefill", values, &positions(&PROBES))?;
    }
    let mut path = Vec::from_iter(TREE_START..TREE_START + ACCEPTED.len());
    path.extend(path.last().copied());
    for name in names {
        backend.force_tiling(name);
        check_same_bits("a tree", sequence.as_tree()?, &path)?;
    }
    let (earlier, is_spoilt) = sequence.before_overflow()?;
    check_same_bits("the rows before an overflow", earlier, &[0, 1])?;
    let spoilt = recorder.values("overflow", Precision::Exact, vec![is_spoilt.into()]);
    spoilt.check_against_reference(&[1.0], tolerance)
}

/// What the operations give at one shape, for pinning the arithmetic.
pub fn outputs<B: Ops>(backend: &B, shape: LatentShape) -> Result<Vec<f32>, DeviceError> {
    let projected = Projections::new(backend, shape)?.run(backend, ROW_PERIOD, Mode::Plain)?;
    let attended = Sequence::new(backend, shape)?.attend_spans(&PROBES, Mode::Plain)?;
    Ok(projected.into_iter().flat_map(|output| output.values).chain(attended).collect())
}
