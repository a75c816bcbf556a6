//! Paged attention, by one formula for prefill, decoding and verification.
//!
//! In a tree, some of a query's keys are displaced. Their scores are taken where they lie and copied to their
//! positions, and their values are added last, so every sum has the order that it has in a chain.

#![allow(clippy::needless_range_loop, reason = "indices name the registers of a tile")]

use std::marker::PhantomData;
use std::ops::Range;

use tandem_domain::{BLOCK_TOKENS, MAX_TREE_NODES};

use super::kv::{Element, Line, head_lines, value_lines};
use super::pool::Disjoint;
use super::simd::{Simd, prefetch};
use crate::host::Rows;
use crate::math::{self, LANES, exp};
use crate::{ATTENTION_SPLIT, Batch, Heads, KvDtype, MAX_HEAD_DIM, Softmax, Span};

/// Queries in a task. They all visit a split while it is in the nearest cache.
pub const TASK_QUERIES: usize = 48;

const SPLIT_BLOCKS: usize = ATTENTION_SPLIT / BLOCK_TOKENS;

// A tree's blocks are scored as one split.
const _: () = assert!(BLOCK_TOKENS + MAX_TREE_NODES <= ATTENTION_SPLIT);

/// Queries that share each load of keys and values.
const TILE: usize = 4;

type Lanes = [f32; LANES];

/// Some queries of one sequence that read the same KV head. They are numbered row by row, and
/// within a row by their place in the head's group.
pub struct Task<'a> {
    pub heads: Heads,
    pub kv_head: usize,
    pub queries: Range<usize>,
    pub batch: &'a Batch,
    pub span: &'a Span,
    pub softmax: &'a Softmax<'a, Rows>,
    /// The sequence's pages in this layer.
    pub pages: &'a [&'a [Line]],
    /// The pages and the KV head of the task that its thread is likely to take next.
    pub next: (&'a [&'a [Line]], usize),
    pub qkv: &'a Rows,
    /// No other task has these queries, so their outputs are this task's alone.
    pub out: &'a Disjoint<'a, f32>,
}

/// One query, and the merge of the splits that it has seen. The merged values are in `out`.
#[derive(Default)]
struct Query<'a> {
    values: &'a [f32],
    out: &'a mut [f32],
    /// The positions of the keys that it may see.
    visible: Range<usize>,
    /// The places of the last of those, unless they are their positions.
    displaced: &'a [usize],
    peak: f32,
    total: f32,
}

/// What a tile of queries works in during one split.
#[repr(align(64))]
struct Scratch {
    weights: [[Lanes; SPLIT_BLOCKS]; TILE],
    /// The same for displaced keys, by their places.
    displaced: [[Lanes; SPLIT_BLOCKS]; TILE],
    mixed: [[Lanes; MAX_HEAD_DIM / LANES]; TILE],
}

impl Task<'_> {
    #[inline(always)]
    pub fn run<S: Simd, E: Element>(&self, simd: S) {
        let mut queries: [Query<'_>; TASK_QUERIES] = std::array::from_fn(|_| Query::default());
        let queries = &mut queries[..self.queries.len()];
        for (query, index) in queries.iter_mut().zip(self.queries.clone()) {
            *query = self.query(index);
        }
        let mut scratch = Scratch {
            weights: [[[0.0; LANES]; SPLIT_BLOCKS]; TILE],
            displaced: [[[0.0; LANES]; SPLIT_BLOCKS]; TILE],
            mixed: [[[0.0; LANES]; MAX_HEAD_DIM / LANES]; TILE],
        };
        let keys = hull(queries.iter().map(|query| query.visible.clone()));
        for start in (keys.start - keys.start % ATTENTION_SPLIT..keys.end).step_by(ATTENTION_SPLIT)
        {
            let sees = |query: &Query| !within_split(&query.visible, start).is_empty();
            let mut ahead = Some(self.after::<E>(start, keys.end));
            let runs = queries.chunk_by_mut(|a, b| sees(a) == sees(b)).filter(|run| sees(&run[0]));
            for tile in runs.flat_map(|run| run.chunks_mut(TILE)) {
                let split =
                    Split::<E> { task: self, start, ahead: ahead.take(), element: PhantomData };
                let scratch = &mut scratch;
                match (tile.len(), S::WIDE) {
                    (1, true) => split.visit::<S, 1, 4>(simd, tile, scratch),
                    (2, true) => split.visit::<S, 2, 4>(simd, tile, scratch),
                    (3, true) => split.visit::<S, 3, 4>(simd, tile, scratch),
                    (_, true) => split.visit::<S, TILE, 4>(simd, tile, scratch),
                    (1, false) => split.visit::<S, 1, 4>(simd, tile, scratch),
                    (2, false) => split.visit::<S, 2, 2>(simd, tile, scratch),
                    (3, false) => split.visit::<S, 3, 1>(simd, tile, scratch),
                    (_, false) => split.visit::<S, TILE, 1>(simd, tile, scratch),
                }
            }
        }
        for query in queries {
            for out in query.out.iter_mut() {
                *out /= query.total;
            }
        }
    }

    /// Where each block of the split begins that is read after the one at `start`.
    #[inline(always)]
    fn after<E: Element>(&self, start: usize, end: usize) -> [*const u8; SPLIT_BLOCKS] {
        let ((pages, head), first) = match start + ATTENTION_SPLIT {
            next if next < end => ((self.pages, self.kv_head), next / BLOCK_TOKENS),
            _ => (self.next, 0),
        };
        let lines = head_lines(self.heads, E::DTYPE);
        let blocks = std::array::from_fn(|index| {
            pages[(first + index).min(pages.len() - 1)].as_ptr().wrapping_add(head * lines).cast()
        });
        if E::DTYPE == KvDtype::Int8 {
            let scales = (lines - 2) * size_of::<Line>();
            blocks.iter().for_each(|block: &*const u8| prefetch(block.wrapping_add(scales)));
        }
        blocks
    }

    #[inline(always)]
    fn query(&self, index: usize) -> Query<'_> {
        let Heads { query: heads, kv, dim } = self.heads;
        let group = heads / kv;
        let row = self.span.rows.start + index / group;
        let head = self.kv_head * group + index % group;
        let at = (row * heads + head) * dim;
        // SAFETY: this query belongs to this task alone, which asks for it once.
        let out = unsafe { self.out.get(at..at + dim) };
        out.fill(0.0);
        let values = &self.qkv.row(row)[head * dim..][..dim];
        let visible = self.batch.visible(self.span, row, self.softmax);
        let displaced = self.batch.path(row).displaced;
        let (peak, total) = match self.softmax.sinks {
            Some(sinks) => (sinks.row(0)[head], 1.0),
            None => (f32::NEG_INFINITY, 0.0),
        };
        Query { values, out, visible, displaced, peak, total }
    }
}

/// The smallest range that holds all of some ranges.
#[inline(always)]
fn hull(ranges: impl Iterator<Item = Range<usize>>) -> Range<usize> {
    ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
}

/// Those of some `positions` that lie in the split at `start`, counted from there.
#[inline(always)]
fn within_split(positions: &Range<usize>, start: usize) -> Range<usize> {
    let within = |position: usize| position.saturating_sub(start).min(ATTENTION_SPLIT);
    within(positions.start)..within(positions.end)
}

/// The keys from position `start` up to the next multiple of [`ATTENTION_SPLIT`].
struct Split<'a, E> {
    task: &'a Task<'a>,
    start: usize,
    /// On the first visit, the blocks to prefetch. A head has little of each, so memory is kept
    /// busy only by asking for lines of several in turn.
    ahead: Option<[*const u8; SPLIT_BLOCKS]>,
    element: PhantomData<E>,
}

impl<E: Element> Split<'_, E> {
    /// Bytes in a vector, and vectors in a cache line.
    const VECTOR: usize = size_of::<[E; LANES]>();
    const IN_LINE: usize = 64 / Self::VECTOR;

    #[inline(always)]
    fn lines(&self, index: usize) -> &[Line] {
        let lines = head_lines(self.task.heads, E::DTYPE);
        &self.task.pages[index][self.task.kv_head * lines..][..lines]
    }

    /// This head's part of a block: keys, then values.
    #[inline(always)]
    fn block(&self, index: usize) -> &[[E; LANES]] {
        let lines = self.lines(index);
        let len = size_of_val(lines) / Self::VECTOR;
        // SAFETY: the bytes are the same, any bits are valid, and no element is wider than a line's.
        unsafe { std::slice::from_raw_parts(lines.as_ptr().cast(), len) }
    }

    /// With eight bits, multiplies what each query has for the first `keys` by the scales of those
    /// keys, or of their values.
    #[inline(always)]
    fn rescale<S: Simd>(
        &self,
        simd: S,
        keys: usize,
        of_values: bool,
        rows: &mut [[Lanes; SPLIT_BLOCKS]],
    ) {
        for block in 0..if E::DTYPE == KvDtype::Int8 { keys.div_ceil(BLOCK_TOKENS) } else { 0 } {
            let lines = self.lines(self.start / BLOCK_TOKENS + block);
            let scales = simd.load_bf16(&lines[lines.len() - 2 + usize::from(of_values)]);
            for row in &mut *rows {
                simd.store(simd.mul(simd.load(&row[block]), scales), &mut row[block]);
            }
        }
    }

    /// The blocks that hold the displaced keys which some queries see in this split, and the keys in them.
    #[inline(always)]
    fn displaced_split(&self, queries: &[Query<'_>]) -> Option<(Self, usize)> {
        let displaced = queries.iter().flat_map(|query| query.displaced_keys(self.start));
        let places = hull(displaced.map(|(_, place)| place..place + 1));
        let start = places.start - places.start % BLOCK_TOKENS;
        (!places.is_empty()).then(|| (Self { start, ahead: None, ..*self }, places.end - start))
    }

    /// Sums the split for `Q` queries, `C` vectors at a time, and merges it into each.
    #[inline(always)]
    fn visit<S: Simd, const Q: usize, const C: usize>(
        &self,
        simd: S,
        queries: &mut [Query<'_>],
        scratch: &mut Scratch,
    ) {
        simd.enable(
            #[inline(always)]
            || {
                let queries = &mut queries[..Q];
                let seen: [_; Q] =
                    std::array::from_fn(|q| within_split(&queries[q].visible, self.start));
                let in_place: [_; Q] = std::array::from_fn(|q| queries[q].in_place(self.start));
                let keys = hull(in_place.iter().cloned()).end;
                let Scratch { weights, displaced, mixed } = scratch;
                self.score::<S, Q, C>(simd, queries, keys, weights);
                self.rescale(simd, keys, false, &mut weights[..Q]);
                let tree = self.displaced_split(queries);
                if let Some((tree, keys)) = &tree {
                    tree.score::<S, Q, C>(simd, queries, *keys, displaced);
                    tree.rescale(simd, *keys, false, &mut displaced[..Q]);
                    for q in 0..Q {
                        for (key, place) in queries[q].displaced_keys(self.start) {
                            weights[q].as_flattened_mut()[key] =
                                displaced[q].as_flattened()[place - tree.start];
                        }
                    }
                }
                let mut softened = [(0.0, 0.0); Q];
                for q in 0..Q {
                    let scale = self.task.softmax.scale;
                    softened[q] = soften(&mut weights[q], seen[q].clone(), scale);
                    mixed[q][..value_lines(self.task.heads)].fill([0.0; LANES]);
                }
                if let Some((tree, keys)) = &tree {
                    for q in 0..Q {
                        for (key, place) in queries[q].displaced_keys(self.start) {
                            displaced[q].as_flattened_mut()[place - tree.start] =
                                weights[q].as_flattened()[key];
                        }
                    }
                    tree.rescale(simd, *keys, true, &mut displaced[..Q]);
                }
                self.rescale(simd, keys, true, &mut weights[..Q]);
                // A masked key may hold anything, so a query never multiplies one.
                let first = in_place.iter().map(|keys| keys.start).fold(0, usize::max);
                let end = in_place.iter().map(|keys| keys.end).fold(usize::MAX, usize::min);
                let shared = first..end.max(first);
                for q in 0..Q {
                    let before = in_place[q].start..shared.start.min(in_place[q].end);
                    self.mix::<S, 1, C>(simd, before, &weights[q..], &mut mixed[q..]);
                }
                self.mix::<S, Q, C>(simd, shared.clone(), weights, mixed);
                for q in 0..Q {
                    self.mix::<S, 1, C>(
                        simd,
                        shared.end..in_place[q].end,
                        &weights[q..],
                        &mut mixed[q..],
                    );
                    let Some((tree, _)) = &tree else { continue };
                    for (_, place) in queries[q].displaced_keys(self.start) {
                        let key = place - tree.start;
                        tree.mix::<S, 1, C>(simd, key..key + 1, &displaced[q..], &mut mixed[q..]);
                    }
                }
                for q in 0..Q {
                    queries[q].merge(softened[q], mixed[q].as_flattened());
                }
            },
        );
    }

    #[inline(always)]
    fn score<S: Simd, const Q: usize, const C: usize>(
        &self,
        simd: S,
        queries: &[Query<'_>],
        keys: usize,
        scores: &mut [[Lanes; SPLIT_BLOCKS]],
    ) {
        let dim = self.task.heads.dim;
        let first = self.start / BLOCK_TOKENS;
        let blocks = keys.div_ceil(BLOCK_TOKENS);
        let mut x = [&[][..]; Q];
        for q in 0..Q {
            x[q] = &queries[q].values[..dim];
        }
        for at in (0..blocks).step_by(C) {
            // Past the last block, the last is scored again and the result goes unused.
            let mut keys = [&[][..]; C];
            for (c, keys) in keys.iter_mut().enumerate() {
                *keys = &self.block(first + (at + c).min(blocks - 1))[..dim];
            }
            let mut sums = [[simd.splat(0.0); C]; Q];
            for i in 0..dim {
                if let Some(ahead) = &self.ahead {
                    let count = C.div_ceil(Self::IN_LINE);
                    for turn in i * count..(i + 1) * count {
                        let block = ahead[(at + turn % C) % SPLIT_BLOCKS];
                        prefetch(block.wrapping_add(i * Self::VECTOR));
                    }
                }
                let factors = std::array::from_fn(|q| x[q][i]);
                add_products(simd, factors, std::array::from_fn(|c| &keys[c][i]), &mut sums);
            }
            for q in 0..Q {
                for c in 0..C {
                    simd.store(sums[q][c], &mut scores[q][at + c]);
                }
            }
        }
    }

    /// Adds the values of `keys`, counted from the split's start, each times its weight.
    #[inline(always)]
    fn mix<S: Simd, const Q: usize, const C: usize>(
        &self,
        simd: S,
        keys: Range<usize>,
        weights: &[[Lanes; SPLIT_BLOCKS]],
        mixed: &mut [[Lanes; MAX_HEAD_DIM / LANES]],
    ) {
        if keys.is_empty() {
            return;
        }
        let task = self.task;
        let first = self.start / BLOCK_TOKENS;
        let lines = value_lines(task.heads);
        let weights = &weights[..Q];
        let mixed = &mut mixed[..Q];
        for at in (0..lines).step_by(C) {
            let mut sums = [[simd.splat(0.0); C]; Q];
            for q in 0..Q {
                for c in 0..C {
                    sums[q][c] = simd.load(&mixed[q][at + c]);
                }
            }
            let blocks = keys.end.div_ceil(BLOCK_TOKENS);
            let mut turn = 0;
            let mut next = task.heads.dim + at;
            for block in keys.start / BLOCK_TOKENS..blocks {
                let values = &self.block(first + block)[task.heads.dim..];
                let base = block * BLOCK_TOKENS;
                let slots = keys.start.saturating_sub(base)..(keys.end - base).min(BLOCK_TOKENS);
                for (slot, token) in
                    slots.clone().zip(values[slots.start * lines..].chunks_exact(lines))
                {
                    if let Some(ahead) = &self.ahead {
                        for c in (0..C).step_by(Self::IN_LINE) {
                            prefetch(
                                ahead[turn % SPLIT_BLOCKS].wrapping_add((next + c) * Self::VECTOR),
                            );
                        }
                        (turn, next) =
                            if turn + 1 < blocks { (turn + 1, next) } else { (0, next + lines) };
                    }
                    let factors = std::array::from_fn(|q| weights[q][block][slot]);
                    let vectors = std::array::from_fn(|c| &token[(at + c).min(token.len() - 1)]);
                    add_products(simd, factors, vectors, &mut sums);
                }
            }
            for q in 0..Q {
                for c in 0..C {
                    simd.store(sums[q][c], &mut mixed[q][at + c]);
                }
            }
        }
    }
}

/// Adds each factor times each vector to their sum.
#[inline(always)]
fn add_products<S: Simd, E: Element, const Q: usize, const C: usize>(
    simd: S,
    factors: [f32; Q],
    vectors: [&[E; LANES]; C],
    sums: &mut [[S::V; C]; Q],
) {
    for c in 0..C {
        let vector = E::load(simd, vectors[c]);
        for q in 0..Q {
            sums[q][c] = simd.fma(simd.splat(factors[q]), vector, sums[q][c]);
        }
    }
}

/// Turns the scores of `keys` into weights, and returns their peak score and their total.
#[inline(always)]
fn soften(scores: &mut [Lanes; SPLIT_BLOCKS], keys: Range<usize>, scale: f32) -> (f32, f32) {
    let scores = &mut scores[..keys.end.div_ceil(LANES)];
    let first = keys.start as u32;
    let count = keys.len() as u32;
    for (i, score) in scores.as_flattened_mut().iter_mut().enumerate() {
        let is_seen = (i as u32).wrapping_sub(first) < count;
        *score = if is_seen { *score * scale } else { f32::NEG_INFINITY };
    }
    let peak = super::rowwise::largest(scores.as_flattened());
    for score in scores.as_flattened_mut() {
        *score = exp(*score - peak);
    }
    (peak, super::rowwise::lane_sum(scores.as_flattened(), |weight| weight))
}

impl Query<'_> {
    /// The keys that it sees at their own places in the split at `start`, counted from there.
    #[inline(always)]
    fn in_place(&self, start: usize) -> Range<usize> {
        within_split(&(self.visible.start..self.visible.end - self.displaced.len()), start)
    }

    /// The other keys that it sees in that split, each with its place.
    #[inline(always)]
    fn displaced_keys(&self, start: usize) -> impl Iterator<Item = (usize, usize)> {
        let first = self.visible.end - self.displaced.len();
        let keys = within_split(&(first.max(self.visible.start)..self.visible.end), start);
        keys.map(move |key| (key, self.displaced[start + key - first]))
    }

    #[inline(always)]
    fn merge(&mut self, (peak, total): (f32, f32), mixed: &[f32]) {
        let merged_peak = math::max(self.peak, peak);
        let old = exp(self.peak - merged_peak);
        let new = exp(peak - merged_peak);
        for (out, sum) in self.out.iter_mut().zip(mixed) {
            *out = sum.mul_add(new, *out * old);
        }
        self.total = total.mul_add(new, self.total * old);
        self.peak = merged_peak;
    }
}
