//! Sizes that the kernels and their host code share.

/// The shared memory that a block can have on every GPU from Ampere on.
pub const MAX_SHARED_BYTES: usize = 99 << 10;

/// Hopper's compute capability. No other architecture has `wgmma`.
pub const HOPPER: u32 = 90;

/// Attention splits a row's keys at multiples of this position.
pub const SPLIT_KEYS: usize = 256;

/// The most assignments that one block of a grouped GEMM takes, for each of its tilings.
pub const GROUPED_TILE_ROWS: [usize; 2] = [8, 64];

/// Outputs in a tile, and bytes of inputs in a slab: the units of a packed weight.
pub const TILE_OUTPUTS: usize = 16;
