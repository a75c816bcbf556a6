//! Lanes as arrays, for the compiler to vectorise.

use super::floats::Simd;
use crate::math::{LANES, from_bf16};
use crate::quant::Number;

#[derive(Clone, Copy)]
pub struct Portable;

#[inline(always)]
pub fn lanes<T: Copy + Default>(lane: impl Fn(usize) -> T) -> [T; LANES] {
    let mut v = [T::default(); LANES];
    for (i, v) in v.iter_mut().enumerate() {
        *v = lane(i);
    }
    v
}

impl Simd for Portable {
    type V = [f32; LANES];

    #[inline(never)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, x: f32) -> Self::V {
        [x; LANES]
    }

    #[inline(always)]
    fn load(self, from: &[f32; LANES]) -> Self::V {
        *from
    }

    #[inline(always)]
    fn store(self, v: Self::V, to: &mut [f32; LANES]) {
        *to = v;
    }

    #[inline(always)]
    fn load_bf16(self, from: &[u16; LANES]) -> Self::V {
        lanes(|i| from_bf16(from[i]))
    }

    #[inline(always)]
    fn load_f16(self, from: &[u16; LANES]) -> Self::V {
        // Moves the fields into place, then scales by the difference of the exponent biases.
        lanes(|i| {
            let bits = u32::from(from[i]);
            let moved = (bits & 0x8000) << 16 | (bits & 0x7fff) << 13;
            let not_finite = if bits & 0x7c00 == 0x7c00 { 0x7f80_0000 } else { 0 };
            f32::from_bits(moved | not_finite) * f32::from_bits((127 + 112) << 23)
        })
    }

    #[inline(always)]
    fn load_i8(self, from: &[i8; LANES]) -> Self::V {
        lanes(|i| from[i].into())
    }

    #[inline(always)]
    fn load_u8(self, from: &[u8; LANES]) -> Self::V {
        lanes(|i| from[i].into())
    }

    #[inline(always)]
    fn load_e4m3(self, from: &[u8; LANES]) -> Self::V {
        self.load_f16(&lanes(|i| Number::e4m3_as_f16(from[i])))
    }

    #[inline(always)]
    fn mul(self, a: Self::V, b: Self::V) -> Self::V {
        lanes(|i| a[i] * b[i])
    }

    #[inline(always)]
    fn odd(self, pairs: Self::V) -> Self::V {
        lanes(|i| f32::from_bits(pairs[i].to_bits() & 0xffff_0000))
    }

    #[inline(always)]
    fn even(self, pairs: Self::V) -> Self::V {
        lanes(|i| f32::from_bits(pairs[i].to_bits() << 16))
    }

    #[inline(always)]
    fn fma(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V {
        lanes(|i| a[i].mul_add(b[i], c[i]))
    }

    /// Baseline x86 has no fused multiply-add, and would call a function for each lane.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn fma_exact(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V {
        lanes(|i| a[i] * b[i] + c[i])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_half_precision_value_widens_exactly() {
        for bits in 0..=u16::MAX {
            let got = Portable.load_f16(&[bits; LANES])[0];
            let want = half::f16::from_bits(bits);
            assert!(got.to_bits() == want.to_f32().to_bits() || got.is_nan() && want.is_nan());
        }
    }
}
