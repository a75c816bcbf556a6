//! Eight bits for the values that change with every token: a GEMM's inputs, and KV.

use crate::math::{from_bf16, round_to_byte, to_bf16};

/// The Hadamard transform. It spreads an outlier over its block, so that one scale suits all of it.
#[inline(always)]
pub fn rotate(block: &mut [f32; BLOCK]) {
    // Five equal stages, each of which the compiler can vectorise.
    for _ in 0..BLOCK.ilog2() {
        let from = *block;
        for i in 0..BLOCK / 2 {
            block[i] = from[2 * i] + from[2 * i + 1];
            block[BLOCK / 2 + i] = from[2 * i] - from[2 * i + 1];
        }
    }
}

/// Undoes [`rotate`]. Applied to inputs, it keeps their products with rotated weights as they were.
#[inline(always)]
pub fn unrotate(block: &mut [f32; BLOCK]) {
    rotate(block);
    block.iter_mut().for_each(|x| *x *= 1.0 / BLOCK as f32);
}

/// The largest magnitude, which is a NaN if any value is.
#[inline(always)]
fn reach(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |most, x| most.max(x.to_bits() & 0x7fff_ffff)))
}

/// Values that are all smaller than this become zero.
const SMALLEST: f32 = 1e-30;

/// A block of a GEMM's inputs as whole numbers up to ±127, and their scale. If `in_pairs`,
/// the sum of each two neighbours stays within ±128 too.
#[inline(always)]
pub fn quantize_inputs(block: &[f32; BLOCK], in_pairs: bool) -> ([i8; BLOCK], f32) {
    let mut sums = [0.0; BLOCK / 2];
    if in_pairs {
        sums.iter_mut().zip(block.as_chunks().0).for_each(|(sum, [a, b])| *sum = a + b);
    }
    let reach = f32::from_bits(reach(block).to_bits().max(reach(&sums).to_bits()));
    let mut codes = [0; BLOCK];
    let gain = if reach > SMALLEST { 127.0 / reach } else { 0.0 };
    for (code, x) in codes.iter_mut().zip(block) {
        *code = round_to_byte(x * gain);
    }
    (codes, if reach < SMALLEST { 0.0 } else { reach / 127.0 })
}

/// Quantizes a key or a value of one head to int8, with the scale in bfloat16.
#[inline(always)]
pub fn quantize_head(values: &[f32]) -> (impl Iterator<Item = i8>, u16) {
    let scale = to_bf16(reach(values) / 127.0);
    let gain = if from_bf16(scale) > SMALLEST { 1.0 / from_bf16(scale) } else { 0.0 };
    (values.iter().map(move |x| round_to_byte((x * gain).clamp(-127.0, 127.0))), scale)
}

/// Inputs that are quantized, and summed as integers, together.
pub const BLOCK: usize = 32;
