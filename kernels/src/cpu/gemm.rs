//! GEMMs: packs the activations, shares the panels among threads, and delivers the sums.
//!
//! Blocking decides only when a sum is worked on. Its terms always come in the order of the inputs.

use std::ops::Range;

use super::matrix::{Matrix, PANEL};
use super::pool::{Disjoint, Pool};
use super::simd::{Isas, vectorised};
use super::tile::Sums;
use crate::host::Rows;
use crate::math::{self, LANES};

/// Rows that take one pass over the weights. Their activations stay in cache meanwhile.
const BAND_ROWS: usize = 144;

/// How far ahead in each plane a GEMM prefetches when it passes over the weights only once.
pub const NEAR: usize = 2048;

/// Below this many values, packing on one thread is quicker than sharing it out.
const PACK_ALONE: usize = 32 << 10;

/// Room for packed activations, aligned to cache lines.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct Line([f32; LANES]);

// SAFETY: a line is sixteen floats with no padding, and all bits are valid floats.
unsafe impl bytemuck::Zeroable for Line {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Line {}

/// How rows are divided into tiles and bands, all nearly equal in size.
#[derive(Clone, Copy)]
pub struct Tiling {
    rows: usize,
    pub tile_rows: usize,
    band_rows: usize,
    /// Words of packed activations for each row.
    pub row_words: usize,
}

impl Tiling {
    fn new(rows: usize, max_height: usize, row_words: usize) -> Self {
        let tiles = rows.div_ceil(max_height);
        let tile_rows = rows.div_ceil(tiles);
        let bands = tiles.div_ceil(BAND_ROWS / tile_rows);
        Self { rows, tile_rows, band_rows: tiles.div_ceil(bands) * tile_rows, row_words }
    }

    fn band(&self, index: usize) -> Range<usize> {
        index * self.band_rows..self.rows.min((index + 1) * self.band_rows)
    }
}

/// What a format of weights has to do for a GEMM.
pub(super) trait Panels: Send + Sync {
    /// The most rows in a tile, and the words of packed activations for each row.
    fn tile_limits(&self, isas: Isas) -> (usize, usize);
    /// Packs the rows of one tile.
    fn pack(&self, isas: Isas, x: &[f32], packed: &mut [f32]);
    /// Adds the products of a band's tiles with one panel to their sums.
    fn multiply(&self, isas: Isas, tiling: Tiling, packed: &[f32], panel: usize, sums: &mut [Sums]);
    /// The weights of one output.
    fn unpack_row(&self, output: usize, into: &mut [f32]);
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
            for (outputs, piece) in weight.pieces.iter() {
                self.run_piece(pool, isas, scratch, outputs, &**piece, &out);
            }
        }
    }

    fn run_piece(
        &self,
        pool: &Pool,
        isas: Isas,
        scratch: &mut Vec<Line>,
        outputs: &Range<usize>,
        piece: &dyn Panels,
        out: &Disjoint<'_, f32>,
    ) {
        let x = self.x;
        let (max_height, row_words) = piece.tile_limits(isas);
        let tiling = Tiling::new(self.x.len, max_height, row_words);
        let words = x.len * tiling.row_words;
        if scratch.len() * LANES < words {
            scratch.resize(words.div_ceil(LANES), Line::default());
        }
        let packed = &mut bytemuck::cast_slice_mut(scratch)[..words];
        let tile_words = tiling.tile_rows * tiling.row_words;
        let pack = |tile: usize, packed: &mut [f32]| {
            let rows = &x.values()[tile * tiling.tile_rows * x.width..];
            piece.pack(isas, &rows[..packed.len() / tiling.row_words * x.width], packed);
        };
        if x.values().len() < PACK_ALONE {
            packed.chunks_mut(tile_words).enumerate().for_each(|(tile, packed)| pack(tile, packed));
        } else {
            pool.for_chunks(packed, tile_words, pack);
        }

        let width = if self.weight.is_gated { LANES } else { PANEL };
        let panels = outputs.len().div_ceil(width);
        pool.for_each(x.len.div_ceil(tiling.band_rows) * panels, |task| {
            let band = tiling.band(task / panels);
            let panel = task % panels;
            let packed = &packed[band.start * tiling.row_words..band.end * tiling.row_words];
            let mut sums = std::mem::MaybeUninit::<[Sums; BAND_ROWS]>::uninit();
            assert!(band.len() <= BAND_ROWS);
            // SAFETY: the band fits in the array, and zero bits are valid floats. Clearing only
            // the rows in use matters when there is one.
            let sums = unsafe {
                let first = sums.as_mut_ptr().cast::<Sums>();
                first.write_bytes(0, band.len());
                std::slice::from_raw_parts_mut(first, band.len())
            };
            piece.multiply(isas, tiling, packed, panel, sums);
            let first = outputs.start + panel * width;
            let columns = first..outputs.end.min(first + width);
            vectorised!(isas.vectors, |simd| self.deliver(sums, band.start, columns, out));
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
