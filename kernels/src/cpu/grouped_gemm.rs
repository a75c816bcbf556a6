//! The grouped GEMM: each expert's assignments are a GEMM of their own, and all share one parallel loop.
//!
//! It runs the dense GEMM's tiles, so a row's product with an expert has the bits of that GEMM.

use std::ops::Range;

use super::gemm::{Line, PACK_ALONE, room};
use super::layout::{Source, panel_outputs};
use super::matrix::allocate;
use super::panels::{Panels, TileLayout, Tiling, with_sums};
use super::pool::{Disjoint, Pool};
use super::routing::Routing;
use super::simd::{Isas, vectorised};
use super::tile::Sums;
use crate::host::Rows;
use crate::math::LANES;
use crate::{Activation, DeviceError, Epilogue, HostMatrix, Weight};

/// Rows in one task of packing.
const PACKED_ROWS: usize = 8;

/// A layer's experts, one after the other in one set of panels. Alone, an expert is often smaller than a
/// huge page.
pub struct Experts {
    weight: Weight,
    panels: Box<dyn Panels>,
    panels_each: usize,
    /// For each expert, the order of its inputs if it has one.
    orders: Vec<Option<Vec<u32>>>,
}

impl Experts {
    pub(super) fn new(count: usize, weight: Weight) -> Result<Self, DeviceError> {
        let panels_each = weight.outputs.div_ceil(panel_outputs(weight.is_gated));
        let panels = allocate(weight.format, weight.inputs, count * panels_each)?;
        Ok(Self { weight, panels, panels_each, orders: vec![None; count] })
    }

    pub(super) fn pack(&mut self, pool: &Pool, index: usize, parts: &[HostMatrix<'_>]) {
        self.weight.assert_describes(parts);
        let source = match *parts {
            [gate, up] => Source::gated(gate, up),
            _ => Source::stacked(parts),
        };
        self.orders[index] = parts[0].order.map(Vec::from);
        self.panels.fill(pool, index * self.panels_each, &source);
    }
}

/// Some of one expert's assignments, which take one pass over its weights.
struct Band {
    expert: usize,
    tiling: Tiling,
    /// Among the sorted assignments.
    places: Range<usize>,
}

/// One grouped GEMM, with all that its tasks share.
pub struct GroupedGemm<'a> {
    pub x: &'a Rows,
    pub experts: &'a Experts,
    pub epilogue: &'a Epilogue<'a, Rows>,
    pub routing: &'a Routing,
    pub pool: &'a Pool,
    pub isas: Isas,
}

impl GroupedGemm<'_> {
    pub fn run(&self, scratch: &mut Vec<Line>, out: &mut Rows) {
        let Self { x, experts, routing, pool, isas, .. } = *self;
        let weight = experts.weight;
        let assignments = routing.assignments.len();
        assert_eq!((x.width, out.width), (weight.inputs, weight.outputs));
        assert_eq!(x.len * self.uses(), assignments);
        assert_eq!(routing.router.experts, experts.orders.len());

        let layout = experts.panels.tile_layout(isas);
        let row_words = layout.row_words();
        let bands = self.bands(layout);
        // A row that several experts take in the same order is packed once.
        let sharing = if weight.has_act_order { 1 } else { self.uses() };
        let words = (assignments + assignments / sharing) * row_words;
        let (tiles, rows) = room(scratch, words).split_at_mut(assignments * row_words);
        self.pack_rows(row_words, sharing, rows);
        self.make_tiles(&bands, layout, sharing, rows, tiles);

        let out = &Disjoint::new(out.resize(assignments));
        pool.for_each(bands.len() * experts.panels_each, |task| {
            let band = &bands[task / experts.panels_each];
            let panel = task % experts.panels_each;
            let tiles = &tiles[band.places.start * row_words..band.places.end * row_words];
            with_sums(band.places.len(), |sums| {
                let stored = band.expert * experts.panels_each + panel;
                experts.panels.multiply(isas, band.tiling, tiles, stored, sums);
                vectorised!(isas.vectors, |simd| self.deliver(sums, band, panel, out));
            });
        });
    }

    /// The assignments that read each row of `x`.
    fn uses(&self) -> usize {
        if self.experts.weight.is_gated { self.routing.router.active } else { 1 }
    }

    fn bands(&self, layout: TileLayout) -> Vec<Band> {
        let of_expert = |(expert, places): (usize, Range<usize>)| {
            let tiling = Tiling::new(places.len(), layout);
            (0..tiling.bands()).map(move |index| {
                let rows = tiling.band(index);
                Band { expert, tiling, places: places.start + rows.start..places.start + rows.end }
            })
        };
        self.routing.groups().flat_map(of_expert).collect()
    }

    /// Calls `task` with each index below `count`, on all threads if there are enough `values` to pay for that.
    fn for_each(&self, count: usize, values: usize, task: impl Fn(usize) + Sync) {
        if values < PACK_ALONE {
            (0..count).for_each(task)
        } else {
            self.pool.for_each(count, task)
        }
    }

    /// Packs a tile of one row for each run of `sharing` assignments.
    fn pack_rows(&self, row_words: usize, sharing: usize, rows: &mut [f32]) {
        let count = rows.len() / row_words;
        let rows = Disjoint::new(rows);
        self.for_each(count.div_ceil(PACKED_ROWS), count * self.x.width, |task| {
            for row in task * PACKED_ROWS..count.min((task + 1) * PACKED_ROWS) {
                let assignment = row * sharing;
                let order = &self.experts.orders[self.routing.assignments[assignment].expert];
                // SAFETY: each row belongs to one task.
                let packed = unsafe { rows.get(row * row_words..(row + 1) * row_words) };
                let x = self.x.row(assignment / self.uses());
                self.experts.panels.pack(self.isas, x, order.as_deref(), packed);
            }
        });
    }

    /// Interleaves those rows into each band's tiles.
    fn make_tiles(
        &self,
        bands: &[Band],
        layout: TileLayout,
        sharing: usize,
        rows: &[f32],
        tiles: &mut [f32],
    ) {
        let row_words = layout.row_words();
        let block_words = layout.block_words;
        let words = tiles.len();
        let tiles = Disjoint::new(tiles);
        self.for_each(bands.len(), words, |index| {
            let Band { tiling, places, .. } = &bands[index];
            // SAFETY: each place belongs to one band.
            let tiles = unsafe { tiles.get(places.start * row_words..places.end * row_words) };
            let assignments = self.routing.sorted[places.clone()].chunks(tiling.tile_rows);
            for (tile, assignments) in
                tiles.chunks_mut(tiling.tile_rows * row_words).zip(assignments)
            {
                for (row, assignment) in assignments.iter().enumerate() {
                    let from = &rows[assignment / sharing * row_words..][..row_words];
                    let to = tile.chunks_exact_mut(assignments.len() * block_words);
                    for (to, from) in to.zip(from.chunks_exact(block_words)) {
                        copy_block(from, &mut to[row * block_words..][..block_words]);
                    }
                }
            }
        });
    }

    #[inline(always)]
    fn deliver(&self, sums: &mut [Sums], band: &Band, panel: usize, out: &Disjoint<'_, f32>) {
        let Weight { outputs, is_gated, .. } = self.experts.weight;
        let first = panel * panel_outputs(is_gated);
        let width = panel_outputs(is_gated).min(outputs - first);
        let bias = self.epilogue.bias.map(|bias| &bias.row(band.expert)[first..]);
        for (sums, assignment) in sums.iter_mut().zip(&self.routing.sorted[band.places.clone()]) {
            match (bias, is_gated) {
                (Some(bias), true) => {
                    add(&mut sums[0][..width], bias);
                    add(&mut sums[1][..width], &bias[outputs..]);
                }
                (Some(bias), false) => add(&mut sums.as_flattened_mut()[..width], bias),
                (None, _) => {}
            }
            // Each kind of activation gets a loop of its own, which the compiler can vectorise.
            match self.epilogue.activation {
                _ if !is_gated => {}
                Activation::SwiGlu => activate(Activation::SwiGlu, sums),
                clamped @ Activation::ClampedSwiGlu { .. } => activate(clamped, sums),
            }
            let start = assignment * outputs + first;
            // SAFETY: no other task has both this assignment and this panel's columns.
            let out = unsafe { out.get(start..start + width) };
            for (out, sum) in out.iter_mut().zip(sums.as_flattened()) {
                *out = *sum;
            }
        }
    }
}

/// The usual sizes get inlined copies, since a block is too short for a call to `memcpy`.
#[inline(always)]
fn copy_block(from: &[f32], to: &mut [f32]) {
    match (from.len(), to.len()) {
        (12, 12) => to[..12].copy_from_slice(&from[..12]),
        (16, 16) => to[..16].copy_from_slice(&from[..16]),
        (32, 32) => to[..32].copy_from_slice(&from[..32]),
        _ => to.copy_from_slice(from),
    }
}

#[inline(always)]
fn add(sums: &mut [f32], bias: &[f32]) {
    for (sum, bias) in sums.iter_mut().zip(bias) {
        *sum += bias;
    }
}

#[inline(always)]
fn activate(activation: Activation, [gate, up]: &mut Sums) {
    for lane in 0..LANES {
        gate[lane] = activation.apply(gate[lane], up[lane]);
    }
}
