//! How a product's rows and outputs are shared out among blocks. No choice here changes a bit.
//!
//! An architecture that wants other instructions or another weight layout gets its own table here,
//! and its own packing in `matrix.rs`. The revision names the architecture, so its bits may differ.

use super::program::Program;
use crate::Dtype;

/// Outputs in a tile, and bytes of inputs in a slab: the units of a packed weight.
pub const TILE_OUTPUTS: usize = 16;
pub const SLAB_BYTES: usize = 64;

/// Room for the sums of splits that have blocks of their own, and for counting their arrivals.
pub const PARTIAL_BYTES: usize = 32 << 20;
pub const ARRIVALS: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub enum Tiling {
    /// See `product_thin.cu`.
    Thin { row_tiles: usize, stages: usize },
    /// See `product_wide.cu`.
    Wide { across: usize, down: usize, tiles: usize, row_tiles: usize, stages: usize },
}

pub const TILINGS: [Tiling; 7] = [
    Tiling::Thin { row_tiles: 1, stages: 4 },
    Tiling::Thin { row_tiles: 2, stages: 4 },
    Tiling::Thin { row_tiles: 4, stages: 3 },
    Tiling::Wide { across: 2, down: 2, tiles: 2, row_tiles: 4, stages: 8 },
    Tiling::Wide { across: 2, down: 2, tiles: 4, row_tiles: 4, stages: 6 },
    Tiling::Wide { across: 2, down: 2, tiles: 4, row_tiles: 8, stages: 4 },
    Tiling::Wide { across: 4, down: 2, tiles: 4, row_tiles: 8, stages: 4 },
];

impl Tiling {
    /// A block's outputs and rows.
    fn block(self) -> [usize; 2] {
        match self {
            Self::Thin { row_tiles, .. } => [2 * TILE_OUTPUTS, 8 * row_tiles],
            Self::Wide { across, down, tiles, row_tiles, .. } => {
                [across * tiles * TILE_OUTPUTS, down * row_tiles * 8]
            }
        }
    }

    pub fn program(self, dtype: Dtype) -> Program {
        let [outputs, rows] = self.block();
        let variant = format!("_{outputs}x{rows}_{dtype:?}").to_lowercase();
        let slab = (outputs + rows) * SLAB_BYTES;
        let dtype = ("DTYPE", dtype as usize);
        match self {
            Self::Thin { row_tiles, stages } => {
                let defines = [dtype, ("ROW_TILES", row_tiles), ("STAGES", stages)];
                Program::new("product_thin", &variant, [256, stages * 8 * slab], &defines)
            }
            Self::Wide { across, down, tiles, row_tiles, stages } => {
                let defines = [
                    dtype,
                    ("WARPS_ACROSS", across),
                    ("WARPS_DOWN", down),
                    ("TILES", tiles),
                    ("ROW_TILES", row_tiles),
                    ("STAGES", stages),
                ];
                let block = [32 * across * down, stages * slab];
                Program::new("product_wide", &variant, block, &defines)
            }
        }
    }
}

/// The size of a product.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    pub rows: usize,
    pub outputs: usize,
    pub slabs: usize,
    pub splits: usize,
}

/// A tiling, and whether each split has a block of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Way {
    pub tiling: usize,
    pub is_spread: bool,
}

impl Way {
    pub fn all() -> impl Iterator<Item = Self> {
        let ways = (0..TILINGS.len())
            .flat_map(|tiling| [false, true].map(|is_spread| Self { tiling, is_spread }));
        ways.filter(|way| !way.is_spread || way.is_wide())
    }

    pub fn is_wide(self) -> bool {
        matches!(TILINGS[self.tiling], Tiling::Wide { .. })
    }

    pub fn name(self) -> String {
        let [outputs, rows] = TILINGS[self.tiling].block();
        format!("{outputs}x{rows}{}", if self.is_spread { " spread" } else { "" })
    }

    /// Blocks for each place in the output.
    pub fn spread(self, size: Size) -> usize {
        let [outputs, rows] = TILINGS[self.tiling].block();
        let places = self.places(size);
        let bytes = places * size.splits * outputs * rows * size_of::<f32>();
        if self.is_spread && places <= ARRIVALS && bytes <= PARTIAL_BYTES { size.splits } else { 1 }
    }

    pub fn places(self, size: Size) -> usize {
        let [outputs, rows] = TILINGS[self.tiling].block();
        size.outputs.div_ceil(outputs) * size.rows.div_ceil(rows)
    }

    /// The way that should be fastest on a GPU with this many multiprocessors.
    pub fn choose(size: Size, multiprocessors: usize) -> Self {
        let fits = |way: &Self| !way.is_wide() && TILINGS[way.tiling].block()[1] >= size.rows;
        let cheapest = || Self::all().min_by_key(|way| way.cycles(size, multiprocessors));
        Self::all().find(fits).or_else(cheapest).expect("there are ways")
    }

    /// An estimate for the busiest multiprocessor, from an A100's rates: 1,024 multiply-adds a
    /// cycle, and 32 bytes a cycle from the L2 cache.
    fn cycles(self, size: Size, multiprocessors: usize) -> usize {
        const ROUND_TRIP: usize = 600;
        let [outputs, rows] = TILINGS[self.tiling].block();
        let (multiply, fetch) = (outputs * rows / 32, (outputs + rows) * SLAB_BYTES / 32);
        let slab = multiply.max(fetch) + multiply.min(fetch) / 4;
        let spread = self.spread(size);
        // Trips of a block's sums to memory and back.
        let trips = match (self.is_wide(), spread) {
            (false, _) => 1,
            (true, 1) => size.splits,
            (true, _) => 3,
        };
        let block = size.slabs / spread * slab + trips * (ROUND_TRIP + outputs * rows / 4);
        (self.places(size) * spread).div_ceil(multiprocessors) * block
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chosen_way_gives_half_the_multiprocessors_or_more_work_at_an_8b_models_shapes() {
        let weights = [(6144, 128, 2), (4096, 128, 2), (28_672, 128, 1), (4096, 448, 4)];
        for (outputs, slabs, splits) in weights {
            for (rows, multiprocessors) in [1, 8, 32, 64, 128, 256, 512, 2048]
                .into_iter()
                .flat_map(|rows| [(rows, 108), (rows, 132)])
            {
                let size = Size { rows, outputs, slabs, splits };
                let way = Way::choose(size, multiprocessors);
                let blocks = way.places(size) * way.spread(size);
                assert!(2 * blocks >= multiprocessors, "{size:?}: {}", way.name());
                assert_eq!(way.is_wide(), rows > 32, "{size:?}");
            }
        }
    }
}
