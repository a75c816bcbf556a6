//! Sixteen lanes of four bytes, whose dot products are exact on each instruction set.

use super::Portable;
use super::floats::Simd;
use super::portable::lanes;
use crate::math::LANES;

/// How large a weight's codes are, which decides the instructions where there is no dot product.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// A whole run of products fits in 16 bits.
    Small,
    /// A pair of them does.
    Medium,
    /// Not even that, unless the codes are first given their signs.
    Large,
}

/// Integer vector operations. A value of the type proves that the CPU has them.
pub trait Integers: Copy {
    /// The same lanes as floats.
    type F: Simd;
    /// Sixty-four bytes.
    type I: Copy;

    fn floats(self) -> Self::F;
    /// Runs `work`, which must be inlined, with this instruction set enabled.
    fn enable<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, word: u32) -> Self::I;
    fn load(self, from: &[u8; 4 * LANES]) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    /// Shifts each lane up, or down if `by` is negative.
    fn shift(self, v: Self::I, by: i32) -> Self::I;
    /// Replaces each byte, which is below 16, by that entry of the table.
    fn look_up(self, table: &[u8; 16], v: Self::I) -> Self::I;

    /// The start of a sum. `correction` is minus the middle code times the sum of the inputs.
    #[inline(always)]
    fn begin(self, _reach: Reach, correction: u32) -> Self::I {
        self.splat(correction)
    }
    /// Adds the products of each lane's codes, which have no sign, with its inputs, up to ±127.
    fn dot(self, reach: Reach, sum: Self::I, codes: Self::I, inputs: Self::I) -> Self::I;
    /// The sum, as if the middle had been taken from each code.
    fn end(self, reach: Reach, sum: Self::I, correction: u32) -> <Self::F as Simd>::V;
}

impl Integers for Portable {
    type F = Self;
    type I = [u32; LANES];

    #[inline(always)]
    fn floats(self) -> Self {
        self
    }

    #[inline(never)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, word: u32) -> Self::I {
        [word; LANES]
    }

    #[inline(always)]
    fn load(self, from: &[u8; 4 * LANES]) -> Self::I {
        bytemuck::cast(*from)
    }

    #[inline(always)]
    fn and(self, a: Self::I, b: Self::I) -> Self::I {
        lanes(|i| a[i] & b[i])
    }

    #[inline(always)]
    fn or(self, a: Self::I, b: Self::I) -> Self::I {
        lanes(|i| a[i] | b[i])
    }

    #[inline(always)]
    fn shift(self, v: Self::I, by: i32) -> Self::I {
        lanes(|i| if by < 0 { v[i] >> -by } else { v[i] << by })
    }

    #[inline(never)]
    fn look_up(self, table: &[u8; 16], v: Self::I) -> Self::I {
        lanes(|i| u32::from_le_bytes(v[i].to_le_bytes().map(|byte| table[usize::from(byte & 15)])))
    }

    /// Not inlined, since a tile would hold hundreds of copies.
    #[inline(never)]
    fn dot(self, _: Reach, sum: Self::I, codes: Self::I, inputs: Self::I) -> Self::I {
        let (codes, inputs): ([u8; 64], [i8; 64]) = (bytemuck::cast(codes), bytemuck::cast(inputs));
        let product = |at: usize| i32::from(i16::from(codes[at]) * i16::from(inputs[at]));
        lanes(|i| sum[i].wrapping_add_signed((4 * i..4 * i + 4).map(product).sum()))
    }

    #[inline(always)]
    fn end(self, _: Reach, sum: Self::I, _: u32) -> [f32; LANES] {
        lanes(|i| sum[i] as i32 as f32)
    }
}
