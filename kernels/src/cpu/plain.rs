//! Weights that are not quantized, packed for the GEMM.
//!
//! A panel is read pair of inputs by pair of inputs, and the pairs are dealt out to the planes in
//! turn. In bfloat16 the two inputs of a pair are interleaved, as the dot product wants them.

use std::ops::Range;

use super::layout::{GROUP, PANEL, PLANES, Source, group_bytes, pair_bytes};
use super::panels::{NEAR, Panels, TileLayout, Tiling};
use super::pool::{Disjoint, Pool};
use super::simd::{Isas, Simd, vectorised};
use super::tile::{self, Lookahead, Sums, Tile};
use crate::host::Buffer;
use crate::math::{self, flush};
use crate::{DeviceError, Dtype};

/// A panel is read in slabs of at most this size, so that the slab in use and the one being
/// prefetched stay in the second-level cache while all tiles of a band visit them.
const SLAB_BYTES: usize = 64 << 10;

/// With up to so many tiles, few passes share a slab, and smaller ones stay in the nearest cache.
const FEW_TILES: usize = 2;
const SMALL_SLAB_BYTES: usize = 16 << 10;

/// Outputs of one precision.
pub struct Plain {
    dtype: Dtype,
    inputs: usize,
    /// From the start of one plane to the next.
    plane_bytes: usize,
    bytes: Buffer<u8>,
}

impl Plain {
    /// Room for so many panels.
    pub(super) fn new(dtype: Dtype, inputs: usize, panels: usize) -> Result<Self, DeviceError> {
        let share = inputs.div_ceil(GROUP) * group_bytes(dtype);
        // The planes start a quarter of a page apart, so that they do not compete for cache sets.
        let plane_bytes = (panels * share).next_multiple_of(4096) + 4096 / PLANES;
        Ok(Self { dtype, inputs, plane_bytes, bytes: Buffer::huge(PLANES * plane_bytes)? })
    }

    /// Groups of inputs in a panel.
    fn groups(&self) -> usize {
        self.inputs.div_ceil(GROUP)
    }

    /// Each plane's part of some groups of a panel.
    #[inline(always)]
    fn planes(&self, panel: usize, groups: Range<usize>) -> [&[u8]; PLANES] {
        let (bytes, size): (&[u8], _) = (&self.bytes, group_bytes(self.dtype));
        let start = (panel * self.groups() + groups.start) * size;
        std::array::from_fn(|plane| {
            &bytes[plane * self.plane_bytes + start..][..groups.len() * size]
        })
    }

    /// Lays out a tile's rows as [`Tile::activations`] describes.
    #[inline(always)]
    fn lay_out<S: Simd>(&self, _simd: S, x: &[f32], packed: &mut [f32]) {
        let dtype = self.dtype;
        let words = tile::words_in_group::<S>(dtype);
        let height = x.len() / self.inputs;
        for (row, x) in x.chunks(self.inputs).enumerate() {
            let (groups, rest) = x.as_chunks::<GROUP>();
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
    fn sum<S: Simd>(
        &self,
        simd: S,
        tiling: Tiling,
        packed: &[f32],
        panel: usize,
        sums: &mut [Sums],
    ) {
        let words = tile::words_in_group::<S>(self.dtype);
        let groups = self.groups();
        let dtype = self.dtype;
        let tiles = sums.len().div_ceil(tiling.tile_rows);
        let passes = tiles * tile::passes::<S>(tiling.tile_rows);
        let slab_bytes =
            if passes > 1 && tiles <= FEW_TILES { SMALL_SLAB_BYTES } else { SLAB_BYTES };
        let slab_groups =
            groups.div_ceil((groups * PLANES * group_bytes(dtype)).div_ceil(slab_bytes));
        let pace = pair_bytes(dtype).div_ceil(passes);
        for first in (0..groups).step_by(slab_groups) {
            let weights = self.planes(panel, first..groups.min(first + slab_groups));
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
}

impl Panels for Plain {
    fn fill(&mut self, pool: &Pool, first: usize, source: &Source<'_>) {
        let Self { dtype, plane_bytes, .. } = *self;
        let share = self.groups() * group_bytes(dtype);
        assert!((first + source.panels()) * share <= plane_bytes);
        let all = Disjoint::new(&mut self.bytes);
        pool.for_each(source.panels(), |panel| {
            let mut planes: [_; PLANES] = std::array::from_fn(|plane| {
                let start = plane * plane_bytes + (first + panel) * share;
                // SAFETY: each panel has its own stretch of each plane, and one task.
                unsafe { all.get(start..start + share) }
            });
            let rows = source.panel(panel);
            match dtype {
                Dtype::Bf16 => transpose::<4>(dtype, &rows, &mut planes),
                Dtype::F16 => transpose::<2>(dtype, &rows, &mut planes),
                Dtype::F32 => transpose::<4>(dtype, &rows, &mut planes),
            }
        });
    }

    fn tile_layout(&self, isas: Isas) -> TileLayout {
        fn layout<S: Simd>(_simd: S, weight: &Plain) -> TileLayout {
            let block_words = tile::words_in_group::<S>(weight.dtype);
            TileLayout { max_height: tile::max_height::<S>(), blocks: weight.groups(), block_words }
        }
        vectorised!(isas.vectors, |simd| layout(simd, self))
    }

    fn pack(&self, isas: Isas, x: &[f32], order: Option<&[u32]>, packed: &mut [f32]) {
        assert!(order.is_none(), "only quantized weights have an order of their own");
        vectorised!(isas.vectors, |simd| self.lay_out(simd, x, packed));
    }

    fn multiply(
        &self,
        isas: Isas,
        tiling: Tiling,
        packed: &[f32],
        panel: usize,
        sums: &mut [Sums],
    ) {
        vectorised!(isas.vectors, |simd| self.sum(simd, tiling, packed, panel, sums));
    }

    fn unpack_row(&self, output: usize, into: &mut [f32]) {
        let planes = self.planes(output / PANEL, 0..self.groups());
        for (input, value) in into.iter_mut().enumerate() {
            let (plane, at) = place(self.dtype, input, output % PANEL);
            *value = self.dtype.weight(&planes[plane][at..]);
        }
    }
}

/// The plane that holds a weight, and its offset in the panel's part of that plane.
#[inline(always)]
fn place(dtype: Dtype, input: usize, lane: usize) -> (usize, usize) {
    let pair = input / 2;
    let parity = input % 2;
    let index = if dtype == Dtype::Bf16 { 2 * lane + parity } else { parity * PANEL + lane };
    (pair % PLANES, pair / PLANES * pair_bytes(dtype) + index * dtype.bytes())
}

/// Fills a panel from its rows, a group of inputs at a time, so that every cache line is read
/// once and written once. `UNIT` bytes of a row stay together.
#[inline(always)]
fn transpose<const UNIT: usize>(
    dtype: Dtype,
    rows: &[&[u8]; PANEL],
    planes: &mut [&mut [u8]; PLANES],
) {
    let size = GROUP * dtype.bytes();
    let mut tile = [[0u16; 2 * GROUP]; PANEL];
    for group in 0..planes[0].len() / group_bytes(dtype) {
        for (staged, row) in tile.iter_mut().zip(rows) {
            let bytes = &mut bytemuck::cast_slice_mut(staged)[..size];
            match row.get(group * size..).unwrap_or_default() {
                rest if rest.len() >= size => bytes.copy_from_slice(&rest[..size]),
                rest => {
                    bytes.fill(0);
                    bytes[..rest.len()].copy_from_slice(rest);
                }
            }
            if dtype == Dtype::Bf16 {
                staged[..GROUP].iter_mut().for_each(|weight| *weight = flush(*weight));
            }
        }
        for unit in 0..size / UNIT {
            let (plane, at) = place(dtype, group * GROUP + unit * UNIT / dtype.bytes(), 0);
            let line = planes[plane][at..at + PANEL * UNIT].as_chunks_mut::<UNIT>().0;
            for (to, staged) in line.iter_mut().zip(&tile) {
                to.copy_from_slice(&bytemuck::cast_slice(staged)[unit * UNIT..][..UNIT]);
            }
        }
    }
}
