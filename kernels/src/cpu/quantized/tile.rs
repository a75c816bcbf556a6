//! The innermost loops of a GEMM with quantized weights.

#![allow(clippy::needless_range_loop, reason = "indices name the registers of a tile")]

use std::sync::atomic::{Ordering, compiler_fence};

use bytemuck::{Pod, Zeroable};

use super::{LINE, block_bytes};
use crate::cpu::layout::PLANES;
use crate::cpu::simd::{Integers, Reach, Simd, prefetch};
use crate::cpu::tile::{Lookahead, Sums, vector};
use crate::quant::{BLOCK, Code, Number, Scheme};

/// One block of one row, for weights that are summed as integers.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Inputs {
    pub quads: [u32; BLOCK / 4],
    /// For each run, as [`Integers::begin`] takes it.
    pub corrections: [u32; 2],
    pub scale: f32,
    /// The sum of the block's values.
    pub total: f32,
}

/// Words for one block of one row.
#[inline(always)]
pub fn words(code: Code) -> usize {
    if code == Code::E4m3 { BLOCK } else { size_of::<Inputs>() / 4 }
}

/// A tile's share of the work: some blocks of a panel.
pub struct Tile<'a> {
    /// For each block and each row, its [`Inputs`], or for E4M3 its values.
    pub inputs: &'a [f32],
    pub planes: [&'a [u8]; PLANES],
    pub high: &'a [u8],
    /// One for each run.
    pub scales: &'a [Sums],
    /// One for each block, or none.
    pub offsets: &'a [Sums],
    /// Read, added to and written back. Its length is the tile's height.
    pub sums: &'a mut [Sums],
    /// Its pace is for each block.
    pub lookahead: Lookahead,
    /// Where the next panel's factors are prefetched from, and how many bytes of them with each block.
    pub next_factors: (*const u8, usize),
}

/// The most rows whose sums fit in registers.
pub fn max_height<S: Integers>(_simd: S) -> usize {
    if S::F::WIDE { 8 } else { 4 }
}

/// How often a tile of `rows` rows goes over its weights.
pub const fn passes<S: Integers>(rows: usize) -> usize {
    if S::F::WIDE || rows == 1 { 1 } else { 2 }
}

/// A code with the runs in a block, known when compiling.
trait Kind {
    const CODE: Code;
    const RUNS: usize;
    const REACH: Reach;
}

/// Adds the tile's products to its sums. If it `is_widened`, its four-bit codes each have a byte.
#[inline(always)]
pub fn multiply<S: Integers>(simd: S, scheme: &Scheme, is_widened: bool, tile: Tile<'_>) {
    macro_rules! kinds {
        ($($code:ident $runs:literal $reach:ident $(if $when:expr)?),*) => {
            match (if is_widened { Code::U8 } else { scheme.code }, BLOCK / scheme.run()) {
                $((Code::$code, $runs) $(if $when)? => {
                    struct Known;
                    impl Kind for Known {
                        const CODE: Code = Code::$code;
                        const RUNS: usize = $runs;
                        const REACH: Reach = Reach::$reach;
                    }
                    by_height::<S, Known>(simd, tile)
                })*
                _ => unreachable!("no loader gives {scheme:?}"),
            }
        };
    }
    kinds!(
        U4 1 Small, E2m1 2 Small, U5 1 Small if scheme.is_rotated, U5 1 Medium, U6 1 Medium, U6 2 Medium,
        U8 1 Small if is_widened, U8 1 Medium if scheme.is_rotated, U8 1 Large, E4m3 1 Large
    );
}

#[inline(always)]
fn by_height<S: Integers, K: Kind>(simd: S, mut tile: Tile<'_>) {
    macro_rules! dispatch {
        ($($rows:literal)*; $($wide_rows:literal)*) => {
            match tile.sums.len() {
                $($rows if const { passes::<S>($rows) == 1 } => run::<S, K, $rows, 2>(simd, &mut tile, 0),)*
                $($rows if const { passes::<S>($rows) == 2 } => {
                    (0..2).for_each(|half| run::<S, K, $rows, 1>(simd, &mut tile, half));
                })*
                $($wide_rows if const { S::F::WIDE } => run::<S, K, $wide_rows, 2>(simd, &mut tile, 0),)*
                rows => unreachable!("a tile of {rows} rows"),
            }
        };
    }
    dispatch!(1 2 3 4; 5 6 7 8);
}

/// One block of a tile, for `HALVES` halves of the panel from half `first` on.
struct Block<'a, const HALVES: usize> {
    planes: [&'a [u8]; PLANES],
    high: &'a [u8],
    scales: &'a [Sums],
    first: usize,
    /// Bytes from its weights to those that it prefetches.
    ahead: usize,
}

#[inline(never)]
fn run<S: Integers, K: Kind, const ROWS: usize, const HALVES: usize>(
    simd: S,
    tile: &mut Tile<'_>,
    first: usize,
) {
    simd.enable(
        #[inline(always)]
        || {
            let (plane, high) = block_bytes(K::CODE);
            let floats = simd.floats();
            let Tile { inputs, planes, high: highs, scales, offsets, lookahead, .. } = *tile;
            let mut ahead = lookahead.offset;
            let (mut next_factors, factor_pace) = tile.next_factors;
            let count = scales.len() / K::RUNS;
            assert!(
                planes.iter().all(|bytes| bytes.len() == count * plane)
                    && highs.len() == count * high
            );
            let sums = &mut tile.sums[..ROWS];
            let first = if HALVES == 2 { 0 } else { first & 1 };
            let blocks =
                inputs.chunks_exact(ROWS * words(K::CODE)).zip(scales.chunks_exact(K::RUNS));
            for (index, (x, scales)) in blocks.enumerate() {
                for line in (0..high * HALVES / 2).step_by(64) {
                    prefetch(highs.as_ptr().wrapping_add(ahead * high / plane + line));
                }
                prefetch(next_factors);
                if factor_pace > 64 {
                    prefetch(next_factors.wrapping_add(64));
                }
                next_factors = next_factors.wrapping_add(factor_pace);
                // SAFETY: there are `count` blocks, by the scales and the assertion.
                let block = unsafe {
                    let planes = std::array::from_fn(|at| {
                        planes[at].get_unchecked(index * plane..(index + 1) * plane)
                    });
                    Block::<HALVES> {
                        planes,
                        high: highs.get_unchecked(index * high..(index + 1) * high),
                        scales,
                        first,
                        ahead: ahead.wrapping_sub(index * plane),
                    }
                };
                ahead += lookahead.pace;
                if K::CODE == Code::E4m3 {
                    block.add_floats::<S::F, ROWS>(floats, x, sums);
                    continue;
                }
                let x: &[Inputs; ROWS] =
                    bytemuck::cast_slice(x).first_chunk().expect("a block has each row");
                block.add_run::<S, K, ROWS>(simd, 0, x, sums);
                if K::RUNS == 2 {
                    block.add_run::<S, K, ROWS>(simd, 1, x, sums);
                }
                if let Some(offsets) = offsets.get(index) {
                    for half in first..first + HALVES {
                        let offset = floats.load(&offsets[half]);
                        for row in 0..ROWS {
                            let sum = &mut sums[row][half];
                            floats.store(
                                floats.fma(offset, floats.splat(x[row].total), floats.load(sum)),
                                sum,
                            );
                        }
                    }
                }
            }
            tile.lookahead.offset = ahead;
        },
    );
}

impl<const HALVES: usize> Block<'_, HALVES> {
    /// A quad's share. Requests that come in a burst fill the queues, and stall the core.
    #[inline(always)]
    fn prefetch(&self, quad: usize) {
        let plane = self.planes[quad / 2];
        for line in (quad % 2 * 64..plane.len() * HALVES / 2).step_by(128) {
            prefetch(plane.as_ptr().wrapping_add(self.ahead).wrapping_add(line));
        }
    }

    #[inline(always)]
    fn add_run<S: Integers, K: Kind, const ROWS: usize>(
        &self,
        simd: S,
        run: usize,
        x: &[Inputs; ROWS],
        sums: &mut [Sums],
    ) {
        let mut dots = [[simd.splat(0); HALVES]; ROWS];
        for row in 0..ROWS {
            dots[row] = [simd.begin(K::REACH, x[row].corrections[run]); HALVES];
        }
        macro_rules! quads {
            ($($quad:literal)*) => {$(
                if $quad * K::RUNS / 8 == run {
                    // Keeps the compiler from loading ahead, which would spill the sums.
                    compiler_fence(Ordering::SeqCst);
                    self.prefetch($quad);
                    for half in 0..HALVES {
                        let codes = self.codes::<S, K>(simd, $quad, self.first + half);
                        for row in 0..ROWS {
                            dots[row][half] = simd.dot(K::REACH, dots[row][half], codes, simd.splat(x[row].quads[$quad]));
                        }
                    }
                }
            )*};
        }
        quads!(0 1 2 3 4 5 6 7);
        compiler_fence(Ordering::SeqCst);
        let floats = simd.floats();
        for half in 0..HALVES {
            let scale = floats.load(&self.scales[run][self.first + half]);
            for row in 0..ROWS {
                let dot = simd.end(K::REACH, dots[row][half], x[row].corrections[run]);
                let scale = floats.mul(scale, floats.splat(x[row].scale));
                let sum = &mut sums[row][self.first + half];
                floats.store(floats.fma(dot, scale, floats.load(sum)), sum);
            }
        }
    }

    /// A quad's codes for half a panel, each in a byte.
    #[inline(always)]
    fn codes<S: Integers, K: Kind>(&self, simd: S, quad: usize, half: usize) -> S::I {
        let plane = self.planes[quad / 2].as_chunks().0;
        if K::CODE == Code::U8 {
            return simd.load(&plane[quad % 2 * 2 + half]);
        }
        let both = simd.load(&plane[half]);
        let mut codes = simd.and(simd.shift(both, quad as i32 % 2 * -4), simd.splat(0x0f0f_0f0f));
        for bit in 4..K::CODE.bits() {
            let bits = simd.load(&self.high[(bit - 4) * LINE..].as_chunks().0[half]);
            codes = simd.or(
                codes,
                simd.and(
                    simd.shift(bits, bit as i32 - quad as i32),
                    simd.splat(0x0101_0101 << bit),
                ),
            );
        }
        if K::CODE == Code::E2m1 { simd.look_up(&Code::E2M1_LEVELS, codes) } else { codes }
    }

    /// One fused multiply-add for each input, in order.
    #[inline(always)]
    fn add_floats<S: Simd, const ROWS: usize>(&self, simd: S, x: &[f32], stored: &mut [Sums]) {
        let mut scales = [simd.splat(0.0); HALVES];
        let mut sums = [[simd.splat(0.0); HALVES]; ROWS];
        for half in 0..HALVES {
            scales[half] = simd
                .mul(simd.load(&self.scales[0][self.first + half]), simd.splat(Number::E4M3_GAIN));
            for row in 0..ROWS {
                sums[row][half] = simd.load(&stored[row][self.first + half]);
            }
        }
        for (index, plane) in self.planes.iter().enumerate() {
            for input in 0..BLOCK / PLANES {
                compiler_fence(Ordering::SeqCst);
                if input % 4 == 0 {
                    self.prefetch(2 * index + input / 4);
                }
                for half in 0..HALVES {
                    let weights = simd.mul(
                        simd.load_e4m3(&vector(plane, 2 * input + self.first + half)),
                        scales[half],
                    );
                    for row in 0..ROWS {
                        let x = simd.splat(x[row * BLOCK + index * BLOCK / PLANES + input]);
                        sums[row][half] = simd.fma(weights, x, sums[row][half]);
                    }
                }
            }
        }
        for half in 0..HALVES {
            for row in 0..ROWS {
                simd.store(sums[row][half], &mut stored[row][self.first + half]);
            }
        }
    }
}
