//! How packed weights lie in memory.

use crate::Dtype;
use crate::math::LANES;

/// Outputs in a panel.
pub const PANEL: usize = 2 * LANES;

/// Streams that a GEMM reads side by side.
pub const PLANES: usize = 4;

/// What a piece is packed from.
pub(super) struct Source<'a> {
    pub inputs: usize,
    pub order: Option<&'a [u32]>,
    /// One for each lane of each panel. Those that no output uses are empty or absent.
    pub rows: Vec<&'a [u8]>,
}

impl<'a> Source<'a> {
    pub fn panels(&self) -> usize {
        self.rows.len().div_ceil(PANEL)
    }

    pub fn panel(&self, panel: usize) -> [&'a [u8]; PANEL] {
        std::array::from_fn(|lane| self.rows.get(panel * PANEL + lane).copied().unwrap_or_default())
    }
}

/// Inputs are padded with zeros to a multiple of this.
pub const GROUP: usize = 32;

/// Bytes that a panel has for one pair of inputs.
pub const fn pair_bytes(dtype: Dtype) -> usize {
    2 * PANEL * dtype.bytes()
}

/// Bytes that a panel has for one group of inputs in one plane.
pub const fn group_bytes(dtype: Dtype) -> usize {
    GROUP / 2 / PLANES * pair_bytes(dtype)
}
