//! The vector operations on floats that each instruction set implements.

use crate::math::LANES;

/// Vector operations. A value of the type proves that the CPU has them.
pub trait Simd: Copy {
    /// Sixteen fp32 lanes.
    type V: Copy;
    /// Whether 32 vectors fit in registers. Otherwise about 8 do.
    const WIDE: bool = false;
    /// Whether there is a [`Simd::dot_pairs`].
    const BF16_DOT: bool = false;

    /// Runs `work`, which must be inlined, with this instruction set enabled.
    fn enable<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, x: f32) -> Self::V;
    fn load(self, from: &[f32; LANES]) -> Self::V;
    fn store(self, v: Self::V, to: &mut [f32; LANES]);
    fn load_bf16(self, from: &[u16; LANES]) -> Self::V;
    fn load_f16(self, from: &[u16; LANES]) -> Self::V;
    fn load_i8(self, from: &[i8; LANES]) -> Self::V;
    fn load_u8(self, from: &[u8; LANES]) -> Self::V;
    /// E4M3 values, each divided by [`Number::E4M3_GAIN`](crate::quant::Number::E4M3_GAIN).
    fn load_e4m3(self, from: &[u8; LANES]) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    /// Widens the odd, upper bfloat16 of each lane's bits.
    fn odd(self, pairs: Self::V) -> Self::V;
    /// Widens the even, lower one.
    fn even(self, pairs: Self::V) -> Self::V;
    /// `a * b + c`, rounded once.
    fn fma(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;

    /// Makes the compiler finish a sum here. It would else put that off, and spill its terms.
    #[inline(always)]
    fn pin(self, sum: Self::V) -> Self::V {
        sum
    }

    /// [`Simd::fma`] for factors whose product is exact, so that fusing makes no difference.
    #[inline(always)]
    fn fma_exact(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V {
        self.fma(a, b, c)
    }

    /// Adds to `sum` the product of each lane's odd bfloat16s, then that of its even ones.
    #[inline(always)]
    fn dot_pairs(self, _a: Self::V, _b: Self::V, _sum: Self::V) -> Self::V {
        unreachable!("callers check BF16_DOT")
    }
}
