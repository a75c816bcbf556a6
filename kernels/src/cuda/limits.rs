//! Sizes that the kernels and their host code share.

/// The shared memory that a block can have on every GPU from Ampere on.
pub const MAX_SHARED_BYTES: usize = 99 << 10;

/// The shared memory that a block can have on Hopper.
pub const HOPPER_SHARED_BYTES: usize = 227 << 10;

/// Hopper's compute capability. No other architecture has `wgmma`.
pub const HOPPER: u32 = 90;

/// Attention splits a row's keys at multiples of this position.
pub const SPLIT_KEYS: usize = 256;

/// More keys than any sequence has.
pub const NO_WINDOW: usize = 1 << 30;

/// Sampling summarises a row in segments of so many logits, each in so many bytes.
pub const SEGMENT_LOGITS: usize = 256;
pub const SEGMENT_BYTES: usize = 32;

/// Outputs in a tile, the unit of a packed weight.
pub const TILE_OUTPUTS: usize = 16;

/// What one asynchronous copy moves, and what the swizzle keeps together.
pub const PIECE_BYTES: usize = 16;

/// A line of a swizzled panel.
pub const LINE_BYTES: usize = 128;

/// Run number `index` of `N` bytes, with zeros for those that are missing.
pub fn padded<const N: usize>(bytes: Option<&[u8]>, index: usize) -> [u8; N] {
    let rest = bytes.and_then(|bytes| bytes.get(index * N..)).unwrap_or_default();
    rest.first_chunk().copied().unwrap_or_else(|| {
        let mut padded = [0; N];
        padded[..rest.len()].copy_from_slice(rest);
        padded
    })
}
