//! What a GEMM asks of a weight format, and how it divides its rows.

use std::ops::Range;

use super::layout::Source;
use super::pool::Pool;
use super::simd::Isas;
use super::tile::Sums;

/// Rows that take one pass over the weights. Their activations stay in cache meanwhile.
pub(crate) const BAND_ROWS: usize = 144;

/// How far ahead in each plane a GEMM prefetches when it passes over the weights only once.
pub const NEAR: usize = 2048;

/// How rows are divided into tiles and bands, all nearly equal in size.
#[derive(Clone, Copy)]
pub struct Tiling {
    rows: usize,
    pub tile_rows: usize,
    pub band_rows: usize,
    /// Words of packed activations for each row.
    pub row_words: usize,
}

impl Tiling {
    pub fn new(rows: usize, layout: TileLayout) -> Self {
        let row_words = layout.row_words();
        let tiles = rows.div_ceil(layout.max_height);
        let tile_rows = rows.div_ceil(tiles);
        let bands = tiles.div_ceil(BAND_ROWS / tile_rows);
        Self { rows, tile_rows, band_rows: tiles.div_ceil(bands) * tile_rows, row_words }
    }

    pub fn bands(&self) -> usize {
        self.rows.div_ceil(self.band_rows)
    }

    pub fn band(&self, index: usize) -> Range<usize> {
        index * self.band_rows..self.rows.min((index + 1) * self.band_rows)
    }
}

/// A packed tile holds, for each block of inputs and each of its rows, `block_words` words.
#[derive(Clone, Copy)]
pub struct TileLayout {
    /// The most rows in a tile.
    pub max_height: usize,
    pub blocks: usize,
    pub block_words: usize,
}

impl TileLayout {
    pub fn row_words(self) -> usize {
        self.blocks * self.block_words
    }
}

/// Calls `work` with cleared sums for a band of so many `rows`.
#[inline(always)]
pub fn with_sums(rows: usize, work: impl FnOnce(&mut [Sums])) {
    let mut sums = std::mem::MaybeUninit::<[Sums; BAND_ROWS]>::uninit();
    assert!(rows <= BAND_ROWS);
    // SAFETY: the band fits in the array, and zero bits are valid floats. Clearing only
    // the rows in use matters when there is one.
    work(unsafe {
        let first = sums.as_mut_ptr().cast::<Sums>();
        first.write_bytes(0, rows);
        std::slice::from_raw_parts_mut(first, rows)
    });
}

/// What a format of weights has to do for a GEMM.
pub(super) trait Panels: Send + Sync {
    /// Packs `source` into the panels from `first` on.
    fn fill(&mut self, pool: &Pool, first: usize, source: &Source<'_>);
    /// How it takes its activations.
    fn tile_layout(&self, isas: Isas) -> TileLayout;
    /// Packs the rows of one tile, with their inputs in `order` if there is one.
    fn pack(&self, isas: Isas, x: &[f32], order: Option<&[u32]>, packed: &mut [f32]);
    /// Adds the products of a band's tiles with one panel to their sums.
    fn multiply(&self, isas: Isas, tiling: Tiling, packed: &[f32], panel: usize, sums: &mut [Sums]);
    /// The weights of one output.
    fn unpack_row(&self, output: usize, into: &mut [f32]);
}
