//! Attention over latents, by one formula for prefill, decoding and verification.
//!
//! All heads of a row see the same latents, so lanes are heads and nothing is masked. A split's latents are widened
//! once for all of a task's heads, in the order of their positions. In a tree, only those that differ from the row
//! before are read again.

#![allow(clippy::needless_range_loop, reason = "indices name the registers of a tile")]

use std::ops::Range;

use tandem_domain::BLOCK_TOKENS;

use super::gemm::{self, room};
use super::kv::{Element, Line};
use super::latent_pages;
use super::pool::Disjoint;
use super::simd::Simd;
use crate::host::Rows;
use crate::math::{self, LANES, exp};
use crate::{ATTENTION_SPLIT, Batch, LatentHeads, Span};

/// The most [groups](HeadGroup) in a task. Their queries and sums stay in the second-level cache beside a split.
pub const TASK_GROUPS: usize = 8;

type Lanes = [f32; LANES];

/// Some groups of heads of one sequence. They are numbered row by row.
pub struct Task<'a> {
    pub heads: &'a LatentHeads,
    pub groups: Range<usize>,
    pub batch: &'a Batch,
    pub span: &'a Span,
    /// The sequence's pages in this layer.
    pub pages: &'a [&'a [Line]],
    pub absorbed: &'a Rows,
    pub rotated: &'a Rows,
    pub scale: f32,
    /// No other task has these heads, so their outputs are this task's alone.
    pub out: &'a Disjoint<'a, f32>,
}

/// Up to 16 heads of one row, and the merge of the splits that they have seen.
struct HeadGroup<'a> {
    row: usize,
    head_rows: Range<usize>,
    /// Laid out as a stored latent is.
    queries: &'a [Lanes],
    mixed: &'a mut [Lanes],
    peaks: Lanes,
    totals: Lanes,
}

/// The latents of one split that a row sees.
struct Split<'a> {
    /// A whole split's, of which the first `len` count.
    latents: &'a [f32],
    width: usize,
    len: usize,
    scale: f32,
}

impl Task<'_> {
    #[inline(always)]
    pub fn run<S: Simd, E: Element>(&self, simd: S, scratch: &mut Vec<gemm::Line>) {
        let width = 2 * self.heads.pool_heads().dim;
        let group_lines = width + self.heads.rope_at();
        let words = ATTENTION_SPLIT * width + self.groups.len() * group_lines * LANES;
        let (latents, of_groups) = room(scratch, words).split_at_mut(ATTENTION_SPLIT * width);
        of_groups.fill(0.0);
        let rooms = of_groups.as_chunks_mut().0.chunks_exact_mut(group_lines);
        let groups = self.groups.clone().zip(rooms).map(|(index, room)| self.group(index, room));
        let mut groups = Vec::from_iter(groups);

        let ends = groups.iter().map(|group| self.batch.path(group.row).position() + 1);
        for start in (0..ends.fold(0, usize::max)).step_by(ATTENTION_SPLIT) {
            let mut places = [None; ATTENTION_SPLIT];
            for of_row in groups.chunk_by_mut(|a, b| a.row == b.row) {
                let path = self.batch.path(of_row[0].row);
                let len = (path.position() + 1).saturating_sub(start).min(ATTENTION_SPLIT);
                if len == 0 {
                    continue;
                }
                for (key, latent) in latents.chunks_exact_mut(width).take(len).enumerate() {
                    let place = path.place(start + key);
                    if places[key].replace(place) != Some(place) {
                        let page = self.pages[place / BLOCK_TOKENS];
                        let slot = place % BLOCK_TOKENS;
                        latent_pages::read::<S, E>(simd, self.heads, page, slot, latent);
                    }
                }
                let split = Split { latents, width, len, scale: self.scale };
                for tile in of_row.chunks_mut(if S::WIDE { 2 } else { 1 }) {
                    match (tile.len(), S::WIDE) {
                        (2, true) => split.visit::<S, 2, 8>(simd, tile),
                        (_, true) => split.visit::<S, 1, 8>(simd, tile),
                        (_, false) => split.visit::<S, 1, 4>(simd, tile),
                    }
                }
            }
        }
        groups.iter().for_each(|group| self.deliver(group));
    }

    /// `room` is cleared.
    fn group<'a>(&self, index: usize, room: &'a mut [Lanes]) -> HeadGroup<'a> {
        let heads = self.heads.query;
        let row_groups = heads.div_ceil(LANES);
        let row = self.span.rows.start + index / row_groups;
        let first = row * heads + index % row_groups * LANES;
        let head_rows = first..(first + LANES).min((row + 1) * heads);
        let (mixed, queries) = room.split_at_mut(self.heads.rope_at());
        for (lane, head_row) in head_rows.clone().enumerate() {
            for (part, at) in [(self.absorbed, 0), (self.rotated, self.heads.rope_at())] {
                let lines = queries[at..].iter_mut();
                lines.zip(part.row(head_row)).for_each(|(line, x)| line[lane] = *x);
            }
        }
        let peaks = [f32::NEG_INFINITY; LANES];
        HeadGroup { row, head_rows, queries, mixed, peaks, totals: [0.0; LANES] }
    }

    fn deliver(&self, group: &HeadGroup<'_>) {
        let rank = self.heads.kv_lora_rank;
        for (lane, head_row) in group.head_rows.clone().enumerate() {
            // SAFETY: this head row belongs to this task alone, which asks for it once.
            let out = unsafe { self.out.get(head_row * rank..(head_row + 1) * rank) };
            for (out, line) in out.iter_mut().zip(&*group.mixed) {
                *out = line[lane] / group.totals[lane];
            }
        }
    }
}

impl Split<'_> {
    /// Sums the split for `G` groups, `C` keys or values at a time, and merges it into each.
    #[inline(always)]
    fn visit<S: Simd, const G: usize, const C: usize>(
        &self,
        simd: S,
        groups: &mut [HeadGroup<'_>],
    ) {
        simd.enable(
            #[inline(always)]
            || {
                let groups = &mut groups[..G];
                let mut weights = [[[0.0; LANES]; ATTENTION_SPLIT]; G];
                self.score::<S, G, C>(simd, groups, &mut weights);
                let mut blends = [[[0.0; LANES]; 2]; G];
                for g in 0..G {
                    blends[g] = groups[g].merge(&mut weights[g][..self.len], self.scale);
                }
                self.mix::<S, G, C>(simd, &weights, &blends, groups);
            },
        );
    }

    /// Keys past the last are scored too, and the results go unused.
    #[inline(always)]
    fn score<S: Simd, const G: usize, const C: usize>(
        &self,
        simd: S,
        groups: &[HeadGroup<'_>],
        scores: &mut [[Lanes; ATTENTION_SPLIT]; G],
    ) {
        let width = self.width;
        let mut queries = [&[][..]; G];
        for g in 0..G {
            queries[g] = &groups[g].queries[..width];
        }
        for first in (0..self.len).step_by(C) {
            let mut keys = [&[][..]; C];
            for c in 0..C {
                keys[c] = &self.latents[(first + c) * width..][..width];
            }
            let mut sums = [[simd.splat(0.0); C]; G];
            for i in 0..width {
                let factors = std::array::from_fn(|c| keys[c][i]);
                add_products(simd, std::array::from_fn(|g| &queries[g][i]), factors, &mut sums);
            }
            for g in 0..G {
                for c in 0..C {
                    simd.store(sums[g][c], &mut scores[g][first + c]);
                }
            }
        }
    }

    #[inline(always)]
    fn mix<S: Simd, const G: usize, const C: usize>(
        &self,
        simd: S,
        weights: &[[Lanes; ATTENTION_SPLIT]; G],
        blends: &[[Lanes; 2]; G],
        groups: &mut [HeadGroup<'_>],
    ) {
        for first in (0..groups[0].mixed.len()).step_by(C) {
            let mut sums = [[simd.splat(0.0); C]; G];
            for key in 0..self.len.min(ATTENTION_SPLIT) {
                let values = &self.latents[key * self.width + first..][..C];
                let factors = std::array::from_fn(|c| values[c]);
                add_products(simd, std::array::from_fn(|g| &weights[g][key]), factors, &mut sums);
            }
            for g in 0..G {
                let old = simd.load(&blends[g][0]);
                let new = simd.load(&blends[g][1]);
                let mixed = &mut groups[g].mixed[first..][..C];
                for c in 0..C {
                    let earlier = simd.mul(simd.load(&mixed[c]), old);
                    simd.store(simd.fma(sums[g][c], new, earlier), &mut mixed[c]);
                }
            }
        }
    }
}

/// Adds each vector times each factor to their sum.
#[inline(always)]
fn add_products<S: Simd, const G: usize, const C: usize>(
    simd: S,
    vectors: [&Lanes; G],
    factors: [f32; C],
    sums: &mut [[S::V; C]; G],
) {
    for c in 0..C {
        let factor = simd.splat(factors[c]);
        for g in 0..G {
            sums[g][c] = simd.fma(simd.load(vectors[g]), factor, sums[g][c]);
        }
    }
}

impl HeadGroup<'_> {
    /// Turns a split's scores into weights, and takes in their peaks and totals. Returns the factors of the earlier
    /// splits' values and of this one's.
    #[inline(always)]
    fn merge(&mut self, scores: &mut [Lanes], scale: f32) -> [Lanes; 2] {
        let mut peaks = [f32::NEG_INFINITY; LANES];
        for of_key in &mut *scores {
            for head in 0..LANES {
                of_key[head] *= scale;
                peaks[head] = math::max(peaks[head], of_key[head]);
            }
        }
        // Each head's total has the 16 partial sums that the reference gives a long sum.
        let mut partials = [[0.0; LANES]; LANES];
        for (key, of_key) in scores.iter_mut().enumerate() {
            for head in 0..LANES {
                of_key[head] = exp(of_key[head] - peaks[head]);
                partials[key % LANES][head] += of_key[head];
            }
        }
        let [mut old, mut new] = [[0.0; LANES]; 2];
        for head in 0..LANES {
            let total = math::fold(std::array::from_fn(|partial| partials[partial][head]));
            let merged_peak = math::max(self.peaks[head], peaks[head]);
            old[head] = exp(self.peaks[head] - merged_peak);
            new[head] = exp(peaks[head] - merged_peak);
            self.totals[head] = total.mul_add(new[head], self.totals[head] * old[head]);
            self.peaks[head] = merged_peak;
        }
        [old, new]
    }
}
