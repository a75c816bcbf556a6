//! How a GEMM's rows and outputs are shared out among blocks. No choice here changes a bit.

use super::limits::{HOPPER, TILE_OUTPUTS};
use crate::{Dtype, Format};

/// Room for the sums of splits that have blocks of their own.
pub const WORKSPACE_BYTES: usize = 32 << 20;
/// Counters of the splits that have finished, one for each place in the output.
pub const ARRIVALS: usize = 1024;

/// The constants of `mma_pipeline.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mma {
    /// The warps that share a split.
    pub across: usize,
    /// For each warp.
    pub tiles: usize,
    pub rows: usize,
    /// Chunks in a stage, and stages. Fewer are used where shared memory has no room for them.
    pub step: usize,
    pub stages: usize,
}

/// The constants of `gemm_tiled.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiled {
    pub across: usize,
    pub down: usize,
    /// Both for each warp.
    pub tiles: usize,
    pub row_tiles: usize,
    pub stages: usize,
}

/// The constants of `gemm_wgmma.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wgmma {
    /// Each has 64 outputs.
    pub warpgroups: usize,
    pub rows: usize,
    /// Fewer are used where shared memory has no room for them.
    pub stages: usize,
}

/// A dense GEMM's kernel with its constants. Each kind is named after its file, such as `gemm_mma.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tiling {
    Mma(Mma),
    Tiled(Tiled),
    Wgmma(Wgmma),
}

/// With few rows, small blocks give every multiprocessor work and deep pipelines keep the memory busy.
const FEW_ROWS: &[Tiling] = &[
    Tiling::Mma(Mma { across: 2, tiles: 1, rows: 1, step: 2, stages: 8 }),
    Tiling::Mma(Mma { across: 1, tiles: 1, rows: 8, step: 4, stages: 5 }),
    Tiling::Mma(Mma { across: 2, tiles: 1, rows: 8, step: 2, stages: 8 }),
    Tiling::Mma(Mma { across: 2, tiles: 1, rows: 32, step: 1, stages: 8 }),
];

const PLAIN: Tiling =
    Tiling::Tiled(Tiled { across: 2, down: 2, tiles: 2, row_tiles: 4, stages: 8 });

/// Hopper has it too, in case its own variants are rejected.
const TILED_128: Tiling =
    Tiling::Tiled(Tiled { across: 2, down: 2, tiles: 4, row_tiles: 8, stages: 4 });

const TILED: &[Tiling] = &[
    Tiling::Tiled(Tiled { across: 2, down: 2, tiles: 4, row_tiles: 4, stages: 6 }),
    TILED_128,
    Tiling::Tiled(Tiled { across: 4, down: 2, tiles: 4, row_tiles: 8, stages: 4 }),
];

const ON_HOPPER: &[Tiling] = &[
    TILED_128,
    Tiling::Wgmma(Wgmma { warpgroups: 1, rows: 32, stages: 16 }),
    Tiling::Wgmma(Wgmma { warpgroups: 1, rows: 64, stages: 12 }),
    Tiling::Wgmma(Wgmma { warpgroups: 2, rows: 128, stages: 7 }),
    Tiling::Wgmma(Wgmma { warpgroups: 3, rows: 128, stages: 5 }),
    Tiling::Wgmma(Wgmma { warpgroups: 2, rows: 256, stages: 4 }),
];

/// Each warp dequantizes two chunks in a stage, which halves the pipeline's instructions for a weight.
const QUANTIZED_FEW_ROWS: &[Tiling] = &[
    Tiling::Mma(Mma { across: 2, tiles: 1, rows: 1, step: 2, stages: 6 }),
    Tiling::Mma(Mma { across: 1, tiles: 2, rows: 8, step: 1, stages: 6 }),
    Tiling::Mma(Mma { across: 2, tiles: 2, rows: 8, step: 1, stages: 8 }),
    Tiling::Mma(Mma { across: 1, tiles: 2, rows: 16, step: 1, stages: 4 }),
];

/// The plain kernel of quantized GEMMs, and of all grouped ones.
pub const PLAIN_MMA: Mma = Mma { across: 4, tiles: 2, rows: 64, step: 1, stages: 3 };

const QUANTIZED_MMA: &[Tiling] = &[
    Tiling::Mma(Mma { across: 1, tiles: 2, rows: 32, step: 1, stages: 3 }),
    Tiling::Mma(Mma { across: 2, tiles: 2, rows: 64, step: 1, stages: 4 }),
];

const QUANTIZED_WGMMA: &[Tiling] = &[
    Tiling::Wgmma(Wgmma { warpgroups: 1, rows: 32, stages: 6 }),
    Tiling::Wgmma(Wgmma { warpgroups: 1, rows: 64, stages: 4 }),
    Tiling::Wgmma(Wgmma { warpgroups: 2, rows: 128, stages: 5 }),
    Tiling::Wgmma(Wgmma { warpgroups: 2, rows: 256, stages: 3 }),
];

/// The tilings of `gemm_grouped.cu`, with the fewest rows first.
pub const GROUPED: [Mma; 3] = [
    Mma { across: 4, tiles: 1, rows: 8, step: 2, stages: 4 },
    Mma { across: 4, tiles: 2, rows: 16, step: 1, stages: 4 },
    PLAIN_MMA,
];

impl Tiling {
    /// Those for a weight of this format, on a GPU of this compute capability.
    pub fn all(format: Format, capability: u32) -> Vec<Self> {
        let (few_rows, many_rows) = match (format, capability) {
            (Format::Quantized(_), HOPPER) => (QUANTIZED_FEW_ROWS, QUANTIZED_WGMMA),
            (Format::Quantized(_), _) => (QUANTIZED_FEW_ROWS, QUANTIZED_MMA),
            (Format::Plain(Dtype::Bf16 | Dtype::F16), HOPPER) => (FEW_ROWS, ON_HOPPER),
            (Format::Plain(_), _) => (FEW_ROWS, TILED),
        };
        [few_rows, &[Self::plain(format)], many_rows].concat()
    }

    /// That of the plain kernel, which every GPU has.
    pub fn plain(format: Format) -> Self {
        if let Format::Quantized(_) = format { Self::Mma(PLAIN_MMA) } else { PLAIN }
    }

    /// The outputs of a block.
    pub fn outputs(self) -> usize {
        let tiles = match self {
            Self::Mma(Mma { across, tiles, .. }) => across * tiles,
            Self::Tiled(Tiled { across, tiles, .. }) => across * tiles,
            Self::Wgmma(Wgmma { warpgroups, .. }) => 4 * warpgroups,
        };
        tiles * TILE_OUTPUTS
    }

    /// The rows of a block.
    pub fn rows(self) -> usize {
        match self {
            Self::Mma(Mma { rows, .. }) | Self::Wgmma(Wgmma { rows, .. }) => rows,
            Self::Tiled(Tiled { down, row_tiles, .. }) => 8 * down * row_tiles,
        }
    }

    /// How many blocks cover the output once.
    pub fn places(self, size: Size) -> usize {
        size.outputs.div_ceil(self.outputs()) * size.rows.div_ceil(self.rows())
    }

    /// A block's outputs and rows, such as `128x64`.
    pub fn shape(self) -> String {
        format!("{}x{}", self.outputs(), self.rows())
    }
}

/// The size of a GEMM.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    pub rows: usize,
    pub outputs: usize,
    pub chunks: usize,
    pub splits: usize,
}

/// A tiling, and whether each split has a block of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    pub tiling: Tiling,
    pub is_split_k: bool,
}

impl Variant {
    pub fn all(format: Format, capability: u32) -> Vec<Self> {
        let tilings = Tiling::all(format, capability).into_iter();
        let both =
            tilings.flat_map(|tiling| [false, true].map(|is_split_k| Self { tiling, is_split_k }));
        both.filter(|variant| !variant.is_split_k || matches!(variant.tiling, Tiling::Tiled(_)))
            .collect()
    }

    pub fn name(self) -> String {
        let kind = match self.tiling {
            Tiling::Mma(_) => "mma",
            Tiling::Tiled(_) => "tiled",
            Tiling::Wgmma(_) => "wgmma",
        };
        let split = if self.is_split_k { " split-K" } else { "" };
        format!("{kind} {}{split}", self.tiling.shape())
    }

    /// Blocks for each place in the output.
    pub fn blocks_per_place(self, size: Size) -> usize {
        let places = self.tiling.places(size);
        let sums = places * size.splits * self.tiling.outputs() * self.tiling.rows();
        let fits = places <= ARRIVALS && sums * size_of::<f32>() <= WORKSPACE_BYTES;
        if self.is_split_k && fits { size.splits } else { 1 }
    }
}
