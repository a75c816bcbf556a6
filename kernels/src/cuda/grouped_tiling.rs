//! The tilings of the grouped GEMM.

use super::limits::{GROUPED_TILE_ROWS, MAX_SHARED_BYTES, TILE_OUTPUTS};
use super::program::Program;
use super::tiling::format_defines;
use crate::Format;

/// The constants of one kernel from `gemm_grouped.cu`.
#[derive(Clone, Copy)]
pub struct GroupedTiling {
    warps: usize,
    /// For each warp.
    tiles: usize,
    pub rows: usize,
    most_stages: usize,
}

/// With few rows, small blocks give every multiprocessor work and deep pipelines keep the memory busy.
pub const GROUPED_TILINGS: [GroupedTiling; 2] = [
    GroupedTiling { warps: 2, tiles: 1, rows: GROUPED_TILE_ROWS[0], most_stages: 6 },
    GroupedTiling { warps: 4, tiles: 2, rows: GROUPED_TILE_ROWS[1], most_stages: 3 },
];

impl GroupedTiling {
    pub fn outputs(self) -> usize {
        self.warps * self.tiles * TILE_OUTPUTS
    }

    pub fn name(self) -> String {
        format!("{}x{}", self.outputs(), self.rows)
    }

    pub fn program(self, format: Format) -> Program {
        let weights = format_defines(format);
        let row_bytes = if let Format::Quantized(_) = format { 256 } else { 128 };
        let stage_bytes = self.warps * self.tiles * weights.tile_bytes + self.rows * row_bytes;
        let stages = self.most_stages.min(MAX_SHARED_BYTES / stage_bytes);
        let own = [
            ("WARPS", self.warps),
            ("TILES", self.tiles),
            ("ROW_TILES", self.rows / 8),
            ("STAGES", stages),
        ];
        let of_weights = weights.defines.iter().map(|(name, value)| (&**name, *value));
        let variant = format!("_{}_{}", self.name(), weights.name);
        let defines = Vec::from_iter(of_weights.chain(own));
        Program::new("gemm_grouped", &variant, [32 * self.warps, stages * stage_bytes], &defines)
    }
}
