//! Scalar functions built from IEEE operations alone, so that every CPU gives the same bits.
//!
//! Those on hot paths are free of branches and vectorise where they are inlined.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

/// Every long sum, other than a GEMM's, runs in this many interleaved lanes.
pub const LANES: usize = 16;

/// What the delta rule adds to the squared length of a query or key before it divides by the length.
pub(crate) const L2_NORM_EPS: f32 = 1e-6;

/// A bfloat16 NaN.
pub(crate) const BF16_NAN: u16 = 0x7fc0;

/// ln 2 in two parts. The first has few bits, so that its product with an exponent is exact.
const LN2_HIGH: f32 = 355.0 / 512.0;
const LN2_LOW: f32 = -2.121_944_4e-4;

/// Adding 1.5 × 2^23 rounds to a whole number and leaves it in the low bits.
pub(crate) const ROUND: f32 = 12_582_912.0;

/// Rounds a value from −127 to 127, ties to even.
#[inline(always)]
pub fn round_to_byte(x: f32) -> i8 {
    (x + ROUND).to_bits() as i8
}

/// Adds up lanes pairwise.
#[inline(always)]
pub fn fold(mut lanes: [f32; LANES]) -> f32 {
    for half in [8, 4, 2, 1] {
        for i in 0..half {
            lanes[i] += lanes[i + half];
        }
    }
    lanes[0]
}

/// The larger value. A NaN in `b` is ignored here, and spreads through the sum that follows.
#[inline(always)]
pub fn max(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

/// e to the `x`. Zero below −80, so that sums of its results meet no slow denormals.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let clamped = if x > 88.0 { 88.0 } else { x };
    let clamped = if clamped < -80.0 { -80.0 } else { clamped };
    let shifted = clamped.mul_add(LOG2_E, ROUND);
    let n = shifted - ROUND;
    let r = n.mul_add(-LN2_LOW, n.mul_add(-LN2_HIGH, clamped));
    let mut series = 1.0f32 / 5040.0;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(r, coefficient);
    }
    let result = series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -80.0 { 0.0 } else { result }
}

/// The natural logarithm of a positive, finite `x`; NaN for a NaN.
#[inline(always)]
pub fn ln(x: f32) -> f32 {
    if x.is_nan() {
        return x;
    }
    let (x, bias) = if x < f32::MIN_POSITIVE { (x * 16_777_216.0, -24) } else { (x, 0) };
    // x = m × 2^e, with m from √½ to √2.
    let e = (x.to_bits() as i32 - FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let m = f32::from_bits((x.to_bits() as i32 - (e << 23)) as u32);
    let s = (m - 1.0) / (m + 1.0);
    let mut series = 2.0f32 / 9.0;
    for coefficient in [2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0] {
        series = series.mul_add(s * s, coefficient);
    }
    let e = (e + bias) as f32;
    e.mul_add(LN2_HIGH, e.mul_add(LN2_LOW, s * series))
}

/// `ln(1 + e^x)`.
#[inline(always)]
fn softplus(x: f32) -> f32 {
    if x > 20.0 {
        return x;
    }
    let power = exp(x);
    let sum = 1.0 + power;
    // The quotient undoes the rounding of the sum, which would else swamp a small power.
    if sum == 1.0 { power } else { ln(sum) * (power / (sum - 1.0)) }
}

/// The delta rule's `exp(−rate × softplus(time_step))`. Zero below e^−40, so that a state times it is no slow denormal.
#[inline(always)]
pub fn delta_decay(rate: f32, time_step: f32) -> f32 {
    let exponent = rate * softplus(time_step);
    if exponent > 40.0 { 0.0 } else { exp(-exponent) }
}

/// `x * sigmoid(x)`.
#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

/// `silu(gate) * up`.
#[inline(always)]
pub fn gated(gate: f32, up: f32) -> f32 {
    silu(gate) * up
}

/// The logistic function.
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// Turns the pair `(a, b)` by an angle.
#[inline(always)]
pub fn rotate(a: f32, b: f32, cos: f32, sin: f32) -> (f32, f32) {
    (a.mul_add(cos, -(b * sin)), b.mul_add(cos, a * sin))
}

/// Rounds to the nearest bfloat16, ties to even.
#[inline(always)]
pub fn to_bf16(x: f32) -> u16 {
    let bits = x.to_bits();
    let rounded = (bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16) as u16;
    if x.is_nan() { BF16_NAN } else { rounded }
}

/// Widens a bfloat16.
#[inline(always)]
pub fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// The denormal rule: a bfloat16 factor of a GEMM is zero if it is smaller than 2^−50.
///
/// All terms and partial sums are then multiples of 2^−114, so none is denormal, and hardware
/// that flushes denormals agrees with hardware that keeps them.
#[inline(always)]
pub fn flush(bits: u16) -> u16 {
    const SMALLEST: u16 = (127 - 50) << 7;
    if bits & 0x7fff < SMALLEST { 0 } else { bits }
}

/// The weight of a token for top-p, given its tempered logit less the largest. It is a whole
/// number, so that sums of weights are exact in any order.
#[inline(always)]
pub fn mass(tempered: f32) -> u64 {
    (exp(tempered) * 4_294_967_296.0) as u64
}

/// The weight that top-p keeps, at least, out of `total`.
pub fn mass_to_keep(top_p: f32, total: u64) -> u64 {
    (f64::from(top_p) * total as f64).ceil() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn relative_error(got: f32, want: f64) -> f64 {
        (f64::from(got) / want - 1.0).abs()
    }

    #[test]
    fn exp_is_within_two_ulps() {
        for x in (-80_000..88_000).map(|i| i as f32 / 1000.0) {
            assert!(relative_error(exp(x), f64::from(x).exp()) < 2.4e-7, "exp({x})");
        }
        assert_eq!([exp(0.0), exp(-81.0), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
        assert!(exp(f32::NAN).is_nan());
    }

    #[test]
    fn ln_is_within_three_ulps_down_to_denormals() {
        for x in (1..f32::MAX.to_bits()).step_by(9973).map(f32::from_bits) {
            assert!(relative_error(ln(x), f64::from(x).ln()) < 3.6e-7, "ln({x})");
        }
        assert_eq!(ln(1.0), 0.0);
    }

    #[test]
    fn softplus_is_precise_for_small_results_too_and_a_tiny_decay_is_zero() {
        for x in (-70_000..90_000).map(|i| i as f32 / 1000.0) {
            assert!(
                relative_error(softplus(x), f64::from(x).exp().ln_1p()) < 6e-7,
                "softplus({x})"
            );
        }
        assert_eq!([delta_decay(1.0, 41.0), delta_decay(1.0, -90.0)], [0.0, 1.0]);
        assert!(delta_decay(1.0, 39.0) > 0.0 && delta_decay(1.0, f32::NAN).is_nan());
    }

    #[test]
    fn rounding_to_bf16_agrees_with_the_half_crate() {
        for x in (0..u32::MAX).step_by(0x4000).map(f32::from_bits).filter(|x| !x.is_nan()) {
            assert_eq!(to_bf16(x), half::bf16::from_f32(x).to_bits(), "{x}");
        }
        assert!(from_bf16(to_bf16(f32::from_bits(u32::MAX))).is_nan());
    }
}
