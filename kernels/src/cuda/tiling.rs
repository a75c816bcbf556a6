//! How a GEMM's rows and outputs are shared out among blocks. No choice here changes a bit.

use super::limits::{HOPPER, MAX_SHARED_BYTES, TILE_OUTPUTS};
use super::program::Program;
use super::quantized::{self, SchemeDefines};
use crate::{Dtype, Format};

pub const SLAB_BYTES: usize = 64;

/// Room for the sums of splits that have blocks of their own, or for interleaved rows.
pub const WORKSPACE_BYTES: usize = 32 << 20;
/// Counters of the splits that have finished, one for each place in the output.
pub const ARRIVALS: usize = 1024;

/// A GEMM kernel with its constants. Each kind is named after its file, such as `gemm_skinny.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tiling {
    Skinny { row_tiles: usize, stages: usize },
    Tiled { across: usize, down: usize, tiles: usize, row_tiles: usize, stages: usize },
    Quantized { tiles: usize, row_tiles: usize, most_stages: usize },
    Wgmma { warps: usize, tiles: usize, row_tiles: usize, stages: usize },
}

const SKINNY: &[Tiling] = &[
    Tiling::Skinny { row_tiles: 1, stages: 4 },
    Tiling::Skinny { row_tiles: 2, stages: 4 },
    Tiling::Skinny { row_tiles: 4, stages: 3 },
];

const TILED: &[Tiling] = &[
    Tiling::Tiled { across: 2, down: 2, tiles: 2, row_tiles: 4, stages: 8 },
    Tiling::Tiled { across: 2, down: 2, tiles: 4, row_tiles: 4, stages: 6 },
    Tiling::Tiled { across: 2, down: 2, tiles: 4, row_tiles: 8, stages: 4 },
    Tiling::Tiled { across: 4, down: 2, tiles: 4, row_tiles: 8, stages: 4 },
];

const WGMMA: &[Tiling] = &[
    Tiling::Wgmma { warps: 4, tiles: 1, row_tiles: 4, stages: 9 },
    Tiling::Wgmma { warps: 4, tiles: 1, row_tiles: 8, stages: 7 },
    Tiling::Wgmma { warps: 8, tiles: 1, row_tiles: 16, stages: 6 },
    Tiling::Wgmma { warps: 8, tiles: 1, row_tiles: 32, stages: 4 },
];

const QUANTIZED_SKINNY: &[Tiling] = &[
    Tiling::Quantized { tiles: 2, row_tiles: 1, most_stages: 4 },
    Tiling::Quantized { tiles: 2, row_tiles: 2, most_stages: 4 },
];

const QUANTIZED_TILED: &[Tiling] = &[Tiling::Quantized { tiles: 2, row_tiles: 8, most_stages: 2 }];

const QUANTIZED_WGMMA: &[Tiling] = &[
    Tiling::Wgmma { warps: 4, tiles: 1, row_tiles: 4, stages: 5 },
    Tiling::Wgmma { warps: 8, tiles: 1, row_tiles: 16, stages: 4 },
];

impl Tiling {
    /// Those for a weight of this format, on a GPU of this compute capability.
    pub fn all(format: Format, capability: u32) -> Vec<Self> {
        match (format, capability) {
            (Format::Quantized(_), HOPPER) => [QUANTIZED_SKINNY, QUANTIZED_WGMMA].concat(),
            (Format::Quantized(_), _) => [QUANTIZED_SKINNY, QUANTIZED_TILED].concat(),
            (Format::Plain(Dtype::Bf16 | Dtype::F16), HOPPER) => [SKINNY, WGMMA].concat(),
            (Format::Plain(_), _) => [SKINNY, TILED].concat(),
        }
    }

    /// The outputs of a block.
    pub fn outputs(self) -> usize {
        TILE_OUTPUTS
            * match self {
                Self::Skinny { .. } => 2,
                Self::Tiled { across, tiles, .. } => across * tiles,
                Self::Quantized { tiles, .. } => tiles,
                Self::Wgmma { warps, tiles, .. } => warps * tiles,
            }
    }

    /// The rows of a block.
    pub fn rows(self) -> usize {
        8 * match self {
            Self::Tiled { down, row_tiles, .. } => down * row_tiles,
            Self::Skinny { row_tiles, .. }
            | Self::Quantized { row_tiles, .. }
            | Self::Wgmma { row_tiles, .. } => row_tiles,
        }
    }

    /// How many blocks cover the output once.
    pub fn places(self, size: Size) -> usize {
        size.outputs.div_ceil(self.outputs()) * size.rows.div_ceil(self.rows())
    }

    pub fn program(self, format: Format) -> Program {
        let weights = format_defines(format);
        let variant = format!("_{}x{}_{}", self.outputs(), self.rows(), weights.name);
        let program = |stem, threads, shared_bytes, own: &[(&str, usize)]| {
            let of_weights = weights.defines.iter().map(|(name, value)| (&**name, *value));
            let defines = Vec::from_iter(of_weights.chain(own.iter().copied()));
            Program::new(stem, &variant, [threads, shared_bytes], &defines)
        };
        let slab_bytes = (self.outputs() + self.rows()) * SLAB_BYTES;
        match self {
            Self::Skinny { row_tiles, stages } => {
                let defines = [("ROW_TILES", row_tiles), ("STAGES", stages)];
                program("gemm_skinny", 256, stages * 8 * slab_bytes, &defines)
            }
            Self::Tiled { across, down, tiles, row_tiles, stages } => {
                let defines = [
                    ("WARPS_ACROSS", across),
                    ("WARPS_DOWN", down),
                    ("TILES", tiles),
                    ("ROW_TILES", row_tiles),
                    ("STAGES", stages),
                ];
                program("gemm_tiled", 32 * across * down, stages * slab_bytes, &defines)
            }
            Self::Quantized { tiles, row_tiles, most_stages } => {
                let stage_bytes = quantized::SPLITS * tiles * weights.tile_bytes;
                let stages = most_stages.min(MAX_SHARED_BYTES / stage_bytes);
                let sums_bytes = tiles * row_tiles * 256 * size_of::<[f32; 4]>();
                let defines = [("TILES", tiles), ("ROW_TILES", row_tiles), ("STAGES", stages)];
                program("gemm_quantized", 256, sums_bytes.max(stages * stage_bytes), &defines)
            }
            Self::Wgmma { warps, tiles, row_tiles, stages } => {
                let panels = if matches!(format, Format::Quantized(_)) { 2 } else { 1 };
                let stage_bytes = panels * self.rows() * 2 * SLAB_BYTES
                    + warps * tiles * weights.tile_bytes
                    + size_of::<u64>();
                let defines = [
                    ("WARPS", warps),
                    ("TILES", tiles),
                    ("ROW_TILES", row_tiles),
                    ("STAGES", stages),
                ];
                program("gemm_wgmma", 32 * warps, stages * stage_bytes, &defines)
            }
        }
    }
}

/// What a GEMM kernel has to know of a format. A plain tile's stage is two slabs.
pub fn format_defines(format: Format) -> SchemeDefines {
    match format {
        Format::Plain(dtype) => SchemeDefines {
            name: format!("{dtype:?}").to_lowercase(),
            defines: vec![("DTYPE".into(), dtype as usize), ("QUANTIZED".into(), 0)],
            tile_bytes: 2 * TILE_OUTPUTS * SLAB_BYTES,
        },
        Format::Quantized(scheme) => quantized::defines(scheme),
    }
}

/// The size of a GEMM.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    pub rows: usize,
    pub outputs: usize,
    pub slabs: usize,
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
        both.filter(|variant| !variant.is_split_k || matches!(variant.tiling, Tiling::Tiled { .. }))
            .collect()
    }

    pub fn name(self) -> String {
        let kind = if matches!(self.tiling, Tiling::Wgmma { .. }) { " wgmma" } else { "" };
        let split = if self.is_split_k { " split-K" } else { "" };
        format!("{}x{}{kind}{split}", self.tiling.outputs(), self.tiling.rows())
    }

    /// Blocks for each place in the output.
    pub fn blocks_per_place(self, size: Size) -> usize {
        let places = self.tiling.places(size);
        let sums = places * size.splits * self.tiling.outputs() * self.tiling.rows();
        let fits = places <= ARRIVALS && sums * size_of::<f32>() <= WORKSPACE_BYTES;
        if self.is_split_k && fits { size.splits } else { 1 }
    }
}
