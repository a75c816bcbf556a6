//! Products: packs the activations, shares the panels among threads, and delivers the sums.
//!
//! Blocking decides only when a sum is worked on. Its terms always come in the order of the inputs.

use std::ops::Range;

use super::matrix::{GROUP, Matrix, PANEL, PLANES, group_bytes, pair_bytes};
use super::pool::{Disjoint, Pool};
use super::simd::{Simd, Vectors, vectorised};
use super::tile::{self, Lookahead, Sums, Tile};
use crate::Dtype;
use crate::host::Rows;
use crate::math::{self, LANES};

/// Rows that take one pass over the weights. Their activations stay in cache meanwhile.
const BAND_ROWS: usize = 144;

/// A panel is read in slabs of at most this size, so that the slab in use and the one being
/// prefetched stay in the second-level cache while all tiles of a band visit them.
const SLAB_BYTES: usize = 64 << 10;

/// How far ahead in each plane a product prefetches when it passes over the weights only once.
const NEAR: usize = 2048;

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
struct Tiling {
    rows: usize,
    tile_rows: usize,
    band_rows: usize,
    /// Words of packed activations for each row.
    row_words: usize,
}

impl Tiling {
    fn new<S: Simd>(_simd: S, rows: usize, weight: &Matrix) -> Self {
        let tiles = rows.div_ceil(tile::max_height::<S>());
        let tile_rows = rows.div_ceil(tiles);
        let bands = tiles.div_ceil(BAND_ROWS / tile_rows);
        let row_words = weight.groups() * tile::words_in_group::<S>(weight.dtype);
        Self { rows, tile_rows, band_rows: tiles.div_ceil(bands) * tile_rows, row_words }
    }

    fn band(&self, index: usize) -> Range<usize> {
        index * self.band_rows..self.rows.min((index + 1) * self.band_rows)
    }
}

/// One product, with all that its tasks share.
pub struct Product<'a> {
    pub x: &'a Rows,
    pub weight: &'a Matrix,
    /// Whether the result is added to the output instead of replacing it.
    pub accumulate: bool,
}

impl Product<'_> {
    pub fn run(&self, pool: &Pool, vectors: Vectors, scratch: &mut Vec<Line>, out: &mut Rows) {
        let Self { x, weight, .. } = *self;
        assert_eq!((x.width, out.width), (weight.inputs, weight.outputs));
        let out = Disjoint::new(out.resize(x.len));
        if x.len == 0 {
            return;
        }
        let tiling = vectorised!(vectors, |simd| Tiling::new(simd, x.len, weight));
        let lines = x.len * tiling.row_words / LANES;
        if scratch.len() < lines {
            scratch.resize(lines, Line::default());
        }
        let packed: &mut [f32] = bytemuck::cast_slice_mut(&mut scratch[..lines]);
        let tile_words = tiling.tile_rows * tiling.row_words;
        let pack = |tile: usize, packed: &mut [f32]| {
            vectorised!(vectors, |simd| self.pack(simd, tile * tiling.tile_rows, packed));
        };
        if x.values().len() < PACK_ALONE {
            packed.chunks_mut(tile_words).enumerate().for_each(|(tile, packed)| pack(tile, packed));
        } else {
            pool.for_chunks(packed, tile_words, pack);
        }

        let panels = weight.panels;
        pool.for_each(x.len.div_ceil(tiling.band_rows) * panels, |task| {
            let (band, panel) = (tiling.band(task / panels), task % panels);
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
            vectorised!(vectors, |simd| {
                self.multiply(simd, tiling, packed, panel, sums);
                self.deliver(sums, band.start, panel, &out);
            });
        });
    }

    /// Lays out the tile that starts at `first_row` as [`Tile::activations`] describes.
    #[inline(always)]
    fn pack<S: Simd>(&self, _simd: S, first_row: usize, packed: &mut [f32]) {
        let dtype = self.weight.dtype;
        let words = tile::words_in_group::<S>(dtype);
        let height = packed.len() / (self.weight.groups() * words);
        for row in 0..height {
            let (groups, rest) = self.x.row(first_row + row).as_chunks::<GROUP>();
            let mut last = [0.0; GROUP];
            last[..rest.len()].copy_from_slice(rest);
            for (values, to) in groups.iter().chain([&last]).zip(packed.chunks_mut(height * words))
            {
                let to = &mut to[row * words..][..words];
                if words < GROUP {
                    let to: &mut [u16] = bytemuck::cast_slice_mut(to);
                    for (to, x) in to[..GROUP].iter_mut().zip(values) {
                        *to = math::flush(math::to_bf16(*x));
                    }
                } else if dtype == Dtype::Bf16 {
                    for (to, x) in to[..GROUP].iter_mut().zip(values) {
                        *to = Dtype::Bf16.activation(*x);
                    }
                } else {
                    to.copy_from_slice(values);
                }
            }
        }
    }

    /// Sums a band's rows against a panel, slab by slab. Several passes over a slab share the work
    /// of prefetching the next, which follows it in memory.
    #[inline(always)]
    fn multiply<S: Simd>(
        &self,
        simd: S,
        tiling: Tiling,
        packed: &[f32],
        panel: usize,
        sums: &mut [Sums],
    ) {
        let weight = self.weight;
        let words = tile::words_in_group::<S>(weight.dtype);
        let (groups, dtype) = (weight.groups(), weight.dtype);
        let slab_groups =
            groups.div_ceil((groups * PLANES * group_bytes(dtype)).div_ceil(SLAB_BYTES));
        let tiles = sums.len().div_ceil(tiling.tile_rows);
        let passes = tiles * tile::passes::<S>(tiling.tile_rows);
        let pace = pair_bytes(dtype).div_ceil(passes);
        for first in (0..groups).step_by(slab_groups) {
            let weights = weight.planes(panel, first..groups.min(first + slab_groups));
            let slab = weights[0].len();
            let packed = packed.chunks(tiling.tile_rows * tiling.row_words);
            for (t, (sums, packed)) in sums.chunks_mut(tiling.tile_rows).zip(packed).enumerate() {
                let offset = if passes == 1 { NEAR } else { slab + t * slab / tiles };
                let activations = &packed[first * sums.len() * words..];
                let lookahead = Lookahead { offset, pace };
                tile::multiply(simd, dtype, Tile { activations, weights, sums, lookahead });
            }
        }
    }

    #[inline(always)]
    fn deliver(&self, sums: &mut [Sums], first_row: usize, panel: usize, out: &Disjoint<'_, f32>) {
        let Matrix { outputs, is_gated, .. } = *self.weight;
        let width = if is_gated { LANES } else { PANEL };
        let columns = panel * width..outputs.min((panel + 1) * width);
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
