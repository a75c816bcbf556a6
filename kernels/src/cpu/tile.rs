//! The innermost loop of a GEMM: a few rows of activations times a stretch of one panel.

#![allow(clippy::needless_range_loop, reason = "indices name the registers of a tile")]

use std::sync::atomic::{Ordering, compiler_fence};

use super::layout::{GROUP, PLANES, group_bytes, pair_bytes};
use super::simd::{Simd, prefetch};
use crate::Dtype;
use crate::math::LANES;

/// The running sums of one row for the outputs of a panel.
pub type Sums = [[f32; LANES]; 2];

/// Prefetches weights that are needed later, a little with each round of the planes.
#[derive(Clone, Copy)]
pub struct Lookahead {
    /// Bytes from the start of the tile's weights to the first that it prefetches.
    pub offset: usize,
    /// Bytes that it advances in each plane with each round.
    pub pace: usize,
}

/// A tile's share of the work.
pub struct Tile<'a> {
    /// For each group of inputs and each row, the row's values as [`words_in_group`] words.
    pub activations: &'a [f32],
    /// The same groups of a panel, in each plane.
    pub weights: [&'a [u8]; PLANES],
    /// Read, added to and written back. Its length is the tile's height.
    pub sums: &'a mut [Sums],
    pub lookahead: Lookahead,
}

/// The most rows whose sums fit in registers.
pub const fn max_height<S: Simd>() -> usize {
    if S::WIDE { 12 } else { 6 }
}

/// How often a tile of `rows` rows goes over its weights. With few registers, a taller tile takes
/// the panel's halves one after the other.
pub const fn passes<S: Simd>(rows: usize) -> usize {
    if S::WIDE || rows <= 2 { 1 } else { 2 }
}

/// Activations are bfloat16 pairs where the dot product takes them, and fp32 elsewhere.
#[inline(always)]
pub fn words_in_group<S: Simd>(dtype: Dtype) -> usize {
    if S::BF16_DOT && dtype == Dtype::Bf16 { GROUP / 2 } else { GROUP }
}

/// Adds the tile's products to its sums.
#[inline(always)]
pub fn multiply<S: Simd>(simd: S, dtype: Dtype, tile: Tile<'_>) {
    match dtype {
        Dtype::Bf16 => by_height::<S, Bf16>(simd, tile),
        Dtype::F16 => by_height::<S, F16>(simd, tile),
        Dtype::F32 => by_height::<S, F32>(simd, tile),
    }
}

/// A precision, known when compiling.
trait Format {
    const DTYPE: Dtype;
}
struct Bf16;
struct F16;
struct F32;
impl Format for Bf16 {
    const DTYPE: Dtype = Dtype::Bf16;
}
impl Format for F16 {
    const DTYPE: Dtype = Dtype::F16;
}
impl Format for F32 {
    const DTYPE: Dtype = Dtype::F32;
}

#[inline(always)]
fn by_height<S: Simd, F: Format>(simd: S, mut tile: Tile<'_>) {
    macro_rules! dispatch {
        ($($rows:literal)*; $($wide_rows:literal)*) => {
            match tile.sums.len() {
                $($rows if const { passes::<S>($rows) == 1 } => run::<S, F, $rows, 2>(simd, &mut tile, 0),)*
                $($rows if const { passes::<S>($rows) == 2 } => {
                    run::<S, F, $rows, 1>(simd, &mut tile, 0);
                    run::<S, F, $rows, 1>(simd, &mut tile, 1);
                })*
                $($wide_rows if const { S::WIDE } => run::<S, F, $wide_rows, 2>(simd, &mut tile, 0),)*
                rows => unreachable!("a tile of {rows} rows"),
            }
        };
    }
    dispatch!(1 2 3 4 5 6; 7 8 9 10 11 12);
}

/// Multiplies `ROWS` rows by `HALVES` halves of the panel, from half `first` on.
#[inline(always)]
fn run<S: Simd, F: Format, const ROWS: usize, const HALVES: usize>(
    simd: S,
    tile: &mut Tile<'_>,
    first: usize,
) {
    simd.enable(
        #[inline(always)]
        || {
            let words = words_in_group::<S>(F::DTYPE);
            let pair_bytes = pair_bytes(F::DTYPE);
            let group_bytes = group_bytes(F::DTYPE);
            let first = if HALVES == 2 { 0 } else { first & 1 };
            let mut sums = [[simd.splat(0.0); HALVES]; ROWS];
            let stored = &mut tile.sums[..ROWS];
            for row in 0..ROWS {
                for half in 0..HALVES {
                    sums[row][half] = simd.load(&stored[row][first + half]);
                }
            }
            let planes = tile.weights;
            let Lookahead { mut offset, pace } = tile.lookahead;
            let groups = planes[0].len() / group_bytes;
            assert!(planes.iter().all(|plane| plane.len() == groups * group_bytes));
            for (group, x) in (0..groups).zip(tile.activations.chunks_exact(ROWS * words)) {
                for round in 0..GROUP / 2 / PLANES {
                    let at = group * group_bytes + round * pair_bytes;
                    // SAFETY: the round's first word lies within the first row.
                    let x = unsafe { x.get_unchecked(round * words / (GROUP / 2 / PLANES)..) };
                    // The compiler would leave a tall tile's loop over the planes rolled.
                    macro_rules! each_plane {
                        ($($index:literal)*) => {$(
                            for line in (0..pair_bytes * HALVES / 2).step_by(64) {
                                prefetch(planes[$index].as_ptr().wrapping_add(offset + line));
                            }
                            // SAFETY: the pair lies within its group, which every plane has, and `x` has
                            // the round's pairs for each row.
                            unsafe {
                                let weights = planes[$index].get_unchecked(at..at + pair_bytes);
                                add_pair::<S, F, ROWS, HALVES>(simd, x, $index, weights, first, &mut sums);
                            }
                        )*};
                    }
                    const { assert!(PLANES == 4) };
                    each_plane!(0 1 2 3);
                    offset += pace;
                }
            }
            tile.lookahead.offset = offset;
            for row in 0..ROWS {
                for half in 0..HALVES {
                    simd.store(sums[row][half], &mut stored[row][first + half]);
                }
            }
        },
    );
}

/// Adds the products of one pair of inputs: the odd one, then the even one.
///
/// # Safety
/// `x` has that pair's words for each row.
#[inline(always)]
unsafe fn add_pair<S: Simd, F: Format, const ROWS: usize, const HALVES: usize>(
    simd: S,
    x: &[f32],
    pair: usize,
    weights: &[u8],
    first: usize,
    sums: &mut [[S::V; HALVES]; ROWS],
) {
    let words = words_in_group::<S>(F::DTYPE);
    let is_paired = words < GROUP;
    for parity in [1, 0].into_iter().take(if is_paired { 1 } else { 2 }) {
        // Keeps the compiler from holding loaded weights over, which would spill the sums.
        compiler_fence(Ordering::SeqCst);
        let mut w = [simd.splat(0.0); HALVES];
        for (half, w) in w.iter_mut().enumerate() {
            let half = (first + half) & 1;
            *w = match F::DTYPE {
                Dtype::Bf16 if is_paired => simd.load(&vector(weights, half)),
                Dtype::Bf16 if parity == 1 => simd.odd(simd.load(&vector(weights, half))),
                Dtype::Bf16 => simd.even(simd.load(&vector(weights, half))),
                Dtype::F16 => simd.load_f16(&vector(weights, 2 * parity + half)),
                Dtype::F32 => simd.load(&vector(weights, 2 * parity + half)),
            };
        }
        let word = if is_paired { pair } else { 2 * pair + parity };
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the caller vouches for it. A check here would take a fifth of the loop's instructions.
            let x = simd.splat(unsafe { *x.get_unchecked(row * words + word) });
            for (sum, w) in sums.iter_mut().zip(w) {
                *sum = simd.pin(match F::DTYPE {
                    Dtype::Bf16 if is_paired => simd.dot_pairs(w, x, *sum),
                    Dtype::Bf16 => simd.fma_exact(w, x, *sum),
                    Dtype::F16 | Dtype::F32 => simd.fma(w, x, *sum),
                });
            }
        }
    }
}

/// The `index`th vector of `bytes`.
#[inline(always)]
pub fn vector<T: bytemuck::Pod>(bytes: &[u8], index: usize) -> [T; LANES] {
    let size = size_of::<[T; LANES]>();
    bytemuck::pod_read_unaligned(&bytes[index * size..][..size])
}
