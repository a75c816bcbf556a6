//! The innermost loop of a product: a few rows of activations times a stretch of one panel.

use super::matrix::{GROUP, PANEL};
use super::simd::{Simd, prefetch};
use crate::Dtype;
use crate::math::LANES;

/// The running sums of one row for the outputs of a panel.
pub type Sums = [[f32; LANES]; 2];

/// One core draws more from memory along several streams than along one.
pub const STREAMS: usize = 8;

/// Prefetches weights that a later call needs, a little with each pair of inputs.
#[derive(Clone, Copy)]
pub struct Lookahead {
    /// Where the first stream stands.
    pub at: *const u8,
    /// Bytes from one stream to the next.
    pub apart: usize,
    /// Bytes that the streams advance with each round.
    pub pace: usize,
}

/// A tile's share of the work.
pub struct Tile<'a> {
    /// For each group of inputs and each row, the row's values as [`words_in_group`] words.
    pub activations: &'a [f32],
    /// The same groups of a panel.
    pub weights: &'a [u8],
    /// Read, added to and written back. Its length is the tile's height.
    pub sums: &'a mut [Sums],
    pub lookahead: Lookahead,
}

/// The most rows whose sums fit in registers.
pub const fn max_height<S: Simd>() -> usize {
    if S::WIDE { 12 } else { 6 }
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
                $($rows if const { S::WIDE || $rows <= 2 } => run::<S, F, $rows, 2>(simd, &mut tile, 0),)*
                // With few registers, a taller tile takes the panel's halves one after the other.
                $($rows if const { !S::WIDE && $rows > 2 } => {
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
            let pair_bytes = 2 * PANEL * F::DTYPE.bytes();
            let pairs_in_round = STREAMS * 64 / pair_bytes;
            let mut sums = [[simd.splat(0.0); HALVES]; ROWS];
            for (sums, stored) in sums.iter_mut().zip(&*tile.sums) {
                for (half, sum) in sums.iter_mut().enumerate() {
                    *sum = simd.load(&stored[first + half]);
                }
            }
            let Lookahead { mut at, apart, pace } = tile.lookahead;
            let groups = tile.weights.chunks_exact(GROUP / 2 * pair_bytes);
            for (weights, x) in groups.zip(tile.activations.chunks_exact(ROWS * words)) {
                for round in 0..GROUP / 2 / pairs_in_round {
                    // Each half's pass asks for its share of the streams.
                    for stream in 0..STREAMS / 2 * HALVES {
                        prefetch(at.wrapping_add((first * STREAMS / 2 + stream) * apart));
                    }
                    at = at.wrapping_add(pace);
                    for pair in round * pairs_in_round..(round + 1) * pairs_in_round {
                        let weights = &weights[pair * pair_bytes..][..pair_bytes];
                        add_pair::<S, F, ROWS, HALVES>(simd, x, pair, weights, first, &mut sums);
                    }
                }
            }
            for (sums, stored) in sums.iter().zip(&mut *tile.sums) {
                for (half, sum) in sums.iter().enumerate() {
                    simd.store(*sum, &mut stored[first + half]);
                }
            }
        },
    );
}

/// Adds the products of one pair of inputs: the odd one, then the even one.
#[inline(always)]
fn add_pair<S: Simd, F: Format, const ROWS: usize, const HALVES: usize>(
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
            let x = simd.splat(x[row * words + word]);
            for (sum, w) in sums.iter_mut().zip(w) {
                *sum = match F::DTYPE {
                    Dtype::Bf16 if is_paired => simd.dot_pairs(w, x, *sum),
                    Dtype::Bf16 => simd.fma_exact(w, x, *sum),
                    Dtype::F16 | Dtype::F32 => simd.fma(w, x, *sum),
                };
            }
        }
    }
}

/// The `index`th vector of `bytes`.
#[inline(always)]
fn vector<T: bytemuck::Pod>(bytes: &[u8], index: usize) -> [T; LANES] {
    let size = size_of::<[T; LANES]>();
    bytemuck::pod_read_unaligned(&bytes[index * size..][..size])
}
