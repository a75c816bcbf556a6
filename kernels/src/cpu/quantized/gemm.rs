//! GEMMs with quantized weights: quantizes the inputs, and converts a slab's factors for its tiles.

#![allow(clippy::needless_range_loop, reason = "indices name the lanes of a vector")]

use std::mem::MaybeUninit;

use super::tile::{self, Inputs, Tile};
use super::{FACTORS, HIGH, LINE, Quantized, SLAB, block_bytes};
use crate::cpu::layout::{PANEL, PLANES, Source};
use crate::cpu::panels::{NEAR, Panels, TileLayout, Tiling};
use crate::cpu::pool::Pool;
use crate::cpu::simd::{Integers, Isas, Simd, prefetch, vectorised, with_integers};
use crate::cpu::tile::{Lookahead, Sums, vector};
use crate::math::LANES;
use crate::quant::{BLOCK, Code, Factor, Number, Part, quantize_inputs, unrotate};

/// From so many short tiles on, it pays to take four-bit codes apart once for all of them.
const MANY_TILES: usize = 8;

/// The most blocks in a slab that is passed over only once, so that only its factors have to stay in a cache.
const LONG_SLAB: usize = 2 * SLAB;

impl Panels for Quantized {
    fn fill(&mut self, pool: &Pool, first: usize, source: &Source<'_>) {
        self.fill_panels(pool, first, source);
    }

    fn tile_layout(&self, isas: Isas) -> TileLayout {
        TileLayout {
            max_height: with_integers!(isas.integers, |simd| tile::max_height(simd)),
            blocks: self.inputs.div_ceil(BLOCK),
            block_words: tile::words(self.scheme.code),
        }
    }

    fn pack(&self, isas: Isas, x: &[f32], order: Option<&[u32]>, packed: &mut [f32]) {
        vectorised!(isas.vectors, |simd| self.quantize(x, order, packed));
    }

    fn multiply(
        &self,
        isas: Isas,
        tiling: Tiling,
        packed: &[f32],
        panel: usize,
        sums: &mut [Sums],
    ) {
        with_integers!(isas.integers, |simd| self.sum(simd, tiling, packed, panel, sums));
    }

    fn unpack_row(&self, output: usize, into: &mut [f32]) {
        self.unpack(output, into);
    }
}

impl Quantized {
    /// Lays out a tile's rows as [`Tile::inputs`] describes.
    #[inline(always)]
    fn quantize(&self, x: &[f32], order: Option<&[u32]>, packed: &mut [f32]) {
        let code = self.scheme.code;
        let height = x.len() / self.inputs;
        let words = tile::words(code);
        let middle = -i32::from(code.middle());
        let is_halved = self.scheme.run() < BLOCK;
        for (row, x) in x.chunks(self.inputs).enumerate() {
            for (block, to) in packed.chunks_mut(height * words).enumerate() {
                let to = &mut to[row * words..][..words];
                let start = block * BLOCK;
                let mut values = [0.0; BLOCK];
                match (order, x[start..].first_chunk()) {
                    (None, Some(whole)) => values = *whole,
                    (None, None) => values[..x.len() - start].copy_from_slice(&x[start..]),
                    (Some(order), _) => {
                        values
                            .iter_mut()
                            .zip(&order[start..])
                            .for_each(|(to, at)| *to = x[*at as usize]);
                    }
                }
                if self.scheme.is_rotated {
                    unrotate(&mut values);
                }
                if code == Code::E4m3 {
                    to.copy_from_slice(&values);
                    continue;
                }
                let (codes, scale) = quantize_inputs(&values, self.scheme.is_rotated);
                // Hidden, so that the compiler vectorises the rounding by itself.
                let [first, second] =
                    bytemuck::cast::<_, [_; 2]>(std::hint::black_box(codes)).map(sum_of_codes);
                let runs = if is_halved { [first, second] } else { [first + second, 0] };
                *bytemuck::from_bytes_mut(bytemuck::cast_slice_mut(to)) = Inputs {
                    quads: bytemuck::cast(codes),
                    corrections: [(middle * runs[0]) as u32, (middle * runs[1]) as u32],
                    scale: scale * code.unit(),
                    total: scale * (first + second) as f32,
                };
            }
        }
    }

    #[inline(always)]
    fn sum<S: Integers>(
        &self,
        simd: S,
        tiling: Tiling,
        packed: &[f32],
        panel: usize,
        sums: &mut [Sums],
    ) {
        let scheme = &self.scheme;
        let streams = self.panel(panel);
        let blocks = self.inputs.div_ceil(BLOCK);
        let words = tile::words(scheme.code);
        let runs = if scheme.run() < BLOCK { 2 } else { 1 };
        let (plane, high) = block_bytes(scheme.code);
        let tiles =
            if sums.len() == tiling.tile_rows { 1 } else { sums.len().div_ceil(tiling.tile_rows) };
        let passes = tiles * tile::passes::<S>(tiling.tile_rows);
        let pace = if passes == 1 { plane } else { plane.div_ceil(passes) };
        let factors = Factors { simd: simd.floats(), weight: self, bytes: streams[FACTORS] };
        let factor_pace = streams[FACTORS].len().div_ceil(blocks);
        let slab = if passes == 1 { LONG_SLAB } else { self.slab };
        let mut scales = [MaybeUninit::uninit(); 2 * LONG_SLAB];
        let mut offsets = [MaybeUninit::uninit(); LONG_SLAB];
        let is_widened = scheme.code == Code::U4 && tiles >= MANY_TILES && !S::F::WIDE;
        let mut widened = UnpackedSlab([[MaybeUninit::uninit(); SLAB]; PLANES]);
        let mut first = 0;
        while first < blocks {
            let count = slab.min(blocks - first);
            let scales = factors.scales(first * BLOCK, &mut scales[..count * runs]);
            let offsets = &mut offsets[..if scheme.has_offset() { count } else { 0 }];
            let offsets = factors.offsets(first * BLOCK, scales, offsets);
            let stored: [_; PLANES] =
                std::array::from_fn(|index| &streams[index][first * plane..][..count * plane]);
            let planes = if is_widened { widened.fill(stored) } else { stored };
            let high = &streams[HIGH][first * high..][..count * high];
            let next_factors = (
                streams[FACTORS].as_ptr_range().end.wrapping_add(first * factor_pace),
                factor_pace,
            );
            let mut rest = &mut *sums;
            let mut packed = packed;
            let mut offset = if passes == 1 { NEAR } else { count * plane };
            while !rest.is_empty() {
                let sums;
                (sums, rest) = rest.split_at_mut(tiling.tile_rows.min(rest.len()));
                let inputs = &packed[first * sums.len() * words..][..count * sums.len() * words];
                packed = &packed[sums.len() * tiling.row_words..];
                let share = offset..offset + count * pace * tile::passes::<S>(tiling.tile_rows);
                let mut lookahead = Lookahead { offset, pace };
                offset = share.end;
                if is_widened {
                    // The tile does not see the stored planes, so its share is asked for here.
                    for at in share.step_by(64) {
                        stored.iter().for_each(|plane| prefetch(plane.as_ptr().wrapping_add(at)));
                    }
                    lookahead = Lookahead { offset: 0, pace: 0 };
                }
                let tile =
                    Tile { inputs, planes, high, scales, offsets, sums, lookahead, next_factors };
                tile::multiply(simd, scheme, is_widened, tile);
            }
            first += count;
        }
    }
}

/// A slab of four-bit codes, laid out as eight-bit ones are.
#[repr(align(64))]
struct UnpackedSlab([[MaybeUninit<[[u8; LINE]; 2]>; SLAB]; PLANES]);

impl UnpackedSlab {
    #[inline(always)]
    fn fill(&mut self, stored: [&[u8]; PLANES]) -> [&[u8]; PLANES] {
        let mut planes = [&[][..]; PLANES];
        for ((plane, room), stored) in planes.iter_mut().zip(&mut self.0).zip(stored) {
            let lines = stored.as_chunks::<LINE>().0;
            let room = &mut room[..lines.len()];
            for (to, line) in room.iter_mut().zip(lines) {
                let mut quads = [[0; LINE]; 2];
                for i in 0..LINE {
                    quads[0][i] = line[i] & 15;
                    quads[1][i] = line[i] >> 4;
                }
                to.write(quads);
            }
            // SAFETY: each of them was just written.
            *plane = unsafe { room.assume_init_ref() }.as_flattened().as_flattened();
        }
        planes
    }
}

/// The factors of one panel. They are combined operation for operation as
/// [`Terms`](crate::quant::Terms) does.
struct Factors<'a, S> {
    simd: S,
    weight: &'a Quantized,
    bytes: &'a [u8],
}

impl<S: Simd> Factors<'_, S> {
    /// The scale of each run from input `first` on.
    #[inline(always)]
    fn scales<'a>(&self, first: usize, room: &'a mut [MaybeUninit<Sums>]) -> &'a [Sums] {
        let step = self.weight.scheme.run();
        self.each(
            Part::Scale,
            first,
            step,
            room,
            #[inline(always)]
            |to, scales| _ = to.write(scales),
        );
        // SAFETY: every scheme has a scale, so all were written.
        let scales = unsafe { room.assume_init_mut() };
        self.each(
            Part::Multiplier,
            first,
            step,
            scales,
            #[inline(always)]
            |to, by| combine(to, &by, |x, by| x * by),
        );
        self.each(
            Part::Divisor,
            first,
            step,
            scales,
            #[inline(always)]
            |to, by| combine(to, &by, |x, by| x / by),
        );
        scales
    }

    /// The weight of each block's middle code. Such schemes have one run to a block.
    #[inline(always)]
    fn offsets<'a>(
        &self,
        first: usize,
        scales: &[Sums],
        room: &'a mut [MaybeUninit<Sums>],
    ) -> &'a [Sums] {
        if room.is_empty() {
            return &[];
        }
        let scheme = &self.weight.scheme;
        let step = BLOCK;
        let middle = f32::from(scheme.code.middle());
        let has_zero = scheme.factor(Part::Zero).is_some();
        self.each(
            if has_zero { Part::Zero } else { Part::Minimum },
            first,
            step,
            room,
            #[inline(always)]
            |to, values| _ = to.write(values),
        );
        // SAFETY: a scheme with offsets has one of the two, so all were written.
        let offsets = unsafe { room.assume_init_mut() };
        self.each(
            Part::MinimumMultiplier,
            first,
            step,
            offsets,
            #[inline(always)]
            |to, by| combine(to, &by, |x, by| x * by),
        );
        for (offset, scale) in offsets.iter_mut().zip(scales) {
            if has_zero {
                combine(offset, scale, |zero, scale| (0.0 - (zero - middle)) * scale);
            } else {
                combine(offset, scale, |minimum, scale| middle * scale - minimum);
            }
        }
        offsets
    }

    /// Calls `take` with each of `all` and the factor of its inputs, which are `step` apart from
    /// `first` on, if the scheme has that part.
    #[inline(always)]
    fn each<T>(
        &self,
        part: Part,
        first: usize,
        step: usize,
        all: &mut [T],
        take: impl Fn(&mut T, Sums),
    ) {
        let (simd, Some(Factor { number, span })) = (self.simd, self.weight.scheme.factor(part))
        else {
            return;
        };
        let column = &self.bytes[self.weight.starts[part as usize] * PANEL..];
        macro_rules! with {
            (|$from:ident| $load:expr) => {
                for (index, to) in all.iter_mut().enumerate() {
                    let size = PANEL * number.bytes();
                    let mut values = [[0.0; LANES]; 2];
                    let at = ((first + index * step) >> span.trailing_zeros()) * size;
                    let bytes = &column[at..at + size];
                    for half in 0..2 {
                        let $from = &vector(bytes, half);
                        simd.store($load, &mut values[half]);
                    }
                    take(to, values);
                }
            };
        }
        match number {
            Number::F32 => with!(|from| simd.load(from)),
            Number::F16 => with!(|from| simd.load_f16(from)),
            Number::Bf16 => with!(|from| simd.load_bf16(from)),
            Number::I8 => with!(|from| simd.load_i8(from)),
            Number::U8 => with!(|from| simd.load_u8(from)),
            Number::E8m0 => with!(|from| simd.load(&powers_of_two(from))),
            Number::E4m3 => {
                with!(|from| simd.mul(simd.load_e4m3(from), simd.splat(Number::E4M3_GAIN)))
            }
        }
    }
}

#[inline(always)]
fn powers_of_two(exponents: &[u8; LANES]) -> [f32; LANES] {
    let mut powers = [0.0; LANES];
    for lane in 0..LANES {
        powers[lane] = Number::e8m0_as_f32(exponents[lane]);
    }
    powers
}

#[inline(always)]
fn combine(to: &mut Sums, with: &Sums, rule: impl Fn(f32, f32) -> f32) {
    for (to, with) in to.as_flattened_mut().iter_mut().zip(with.as_flattened()) {
        *to = rule(*to, *with);
    }
}

/// Adds sixteen signed bytes, four at a time.
#[inline(always)]
fn sum_of_codes(words: [u64; 2]) -> i32 {
    const ONES: u64 = 0x0001_0001_0001_0001;
    let pairs = |word: u64| (word & (0xff * ONES)) + (word >> 8 & (0xff * ONES));
    let [first, second] = words.map(|word| pairs(word ^ (0x8080 * ONES)));
    ((first + second).wrapping_mul(ONES) >> 48) as i32 - 16 * 128
}
