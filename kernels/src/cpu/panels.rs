//! What a GEMM asks of a weight format, and how it divides its rows.

use std::ops::Range;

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
    pub fn new(rows: usize, max_height: usize, row_words: usize) -> Self {
        let tiles = rows.div_ceil(max_height);
        let tile_rows = rows.div_ceil(tiles);
        let bands = tiles.div_ceil(BAND_ROWS / tile_rows);
        Self { rows, tile_rows, band_rows: tiles.div_ceil(bands) * tile_rows, row_words }
    }

    pub fn band(&self, index: usize) -> Range<usize> {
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
