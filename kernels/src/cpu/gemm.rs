//! GEMMs: packs the activations, shares the panels among threads, and delivers the sums.
//!
//! Blocking decides only when a sum is worked on. Its terms always come in the order of the inputs.

use std::ops::Range;

use super::layout::panel_outputs;
use super::matrix::{Matrix, Piece};
use super::panels::{Tiling, with_sums};
use super::pool::{Disjoint, Pool};
use super::simd::{Isas, vectorised};
use super::tile::Sums;
use crate::host::Rows;
use crate::math::{self, LANES};

/// Below this many values, packing on one thread is quicker than sharing it out.
pub const PACK_ALONE: usize = 32 << 10;

/// Room for packed activations, aligned to cache lines.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct Line([f32; LANES]);

// SAFETY: a line is sixteen floats with no padding, and all bits are valid floats.
unsafe impl bytemuck::Zeroable for Line {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Line {}

/// The first so many `words` of the scratch memory, which grows to hold them.
pub fn room(scratch: &mut Vec<Line>, words: usize) -> &mut [f32] {
    if scratch.len() * LANES < words {
        scratch.resize(words.div_ceil(LANES), Line::default());
    }
    &mut bytemuck::cast_slice_mut(scratch)[..words]
}

/// One GEMM, with all that its tasks share.
pub struct Gemm<'a> {
    pub x: &'a Rows,
    pub weight: &'a Matrix,
    /// Whether the result is added to the output instead of replacing it.
    pub accumulate: bool,
}

impl Gemm<'_> {
    pub fn run(&self, pool: &Pool, isas: Isas, scratch: &mut Vec<Line>, out: &mut Rows) {
        let Self { x, weight, .. } = *self;
        assert_eq!((x.width, out.width), (weight.inputs, weight.outputs));
        let out = Disjoint::new(out.resize(x.len));
        if x.len > 0 {
            for piece in &weight.pieces {
                self.run_piece(pool, isas, scratch, piece, &out);
            }
        }
    }

    fn run_piece(
        &self,
        pool: &Pool,
        isas: Isas,
        scratch: &mut Vec<Line>,
        piece: &Piece,
        out: &Disjoint<'_, f32>,
    ) {
        let x = self.x;
        let Piece { outputs, panels: weights, order } = piece;
        let tiling = Tiling::new(x.len, weights.tile_layout(isas));
        let packed = room(scratch, x.len * tiling.row_words);
        let tile_words = tiling.tile_rows * tiling.row_words;
        let pack = |tile: usize, packed: &mut [f32]| {
            let rows = &x.values()[tile * tiling.tile_rows * x.width..];
            let rows = &rows[..packed.len() / tiling.row_words * x.width];
            weights.pack(isas, rows, order.as_deref(), packed);
        };
        if x.values().len() < PACK_ALONE {
            packed.chunks_mut(tile_words).enumerate().for_each(|(tile, packed)| pack(tile, packed));
        } else {
            pool.for_chunks(packed, tile_words, pack);
        }

        let width = panel_outputs(self.weight.is_gated);
        let panels = outputs.len().div_ceil(width);
        pool.for_each(tiling.bands() * panels, |task| {
            let band = tiling.band(task / panels);
            let panel = task % panels;
            let packed = &packed[band.start * tiling.row_words..band.end * tiling.row_words];
            let first = outputs.start + panel * width;
            let columns = first..outputs.end.min(first + width);
            with_sums(band.len(), |sums| {
                weights.multiply(isas, tiling, packed, panel, sums);
                vectorised!(isas.vectors, |simd| self.deliver(sums, band.start, columns, out));
            });
        });
    }

    #[inline(always)]
    fn deliver(
        &self,
        sums: &mut [Sums],
        first_row: usize,
        columns: Range<usize>,
        out: &Disjoint<'_, f32>,
    ) {
        let Matrix { outputs, is_gated, .. } = *self.weight;
        for (row, sums) in (first_row..).zip(sums) {
            if is_gated {
                let [gate, up] = sums;
                for (gate, up) in gate.iter_mut().zip(up) {
                    *gate = math::gated(*gate, *up);
                }
            }
            // SAFETY: no other task has both this band's rows and this panel's columns.
            let out =
                unsafe { out.get(row * outputs + columns.start..row * outputs + columns.end) };
            for (out, sum) in out.iter_mut().zip(sums.as_flattened()) {
                *out = if self.accumulate { *out + sum } else { *sum };
            }
        }
    }
}
