//! Sixteen fp32 lanes on each instruction set, and the choice among them at run time.

mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::fmt;
use std::str::FromStr;

pub(super) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(super) use x86::{Avx2, Avx512, Avx512Bf16};

use crate::math::LANES;

/// Vector operations. A value of the type proves that the CPU has them.
pub(super) trait Simd: Copy {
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
    /// Widens the odd, upper bfloat16 of each lane's bits.
    fn odd(self, pairs: Self::V) -> Self::V;
    /// Widens the even, lower one.
    fn even(self, pairs: Self::V) -> Self::V;
    /// `a * b + c`, rounded once.
    fn fma(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;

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

/// Asks for a cache line in the second-level cache. Any address will do.
#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes no register or memory.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// An instruction set. All of them give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    /// AVX-512 with its bfloat16 dot product.
    Avx512Bf16,
    /// AVX-512.
    Avx512,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// Whatever the compiler makes of plain loops: NEON on Arm.
    Portable,
}

impl Isa {
    const ALL: [Self; 4] = [Self::Avx512Bf16, Self::Avx512, Self::Avx2, Self::Portable];

    /// Those that this CPU has, best first.
    pub fn available() -> Vec<Self> {
        Self::ALL.into_iter().filter(|isa| isa.vectors().is_some()).collect()
    }

    /// The best that this CPU has.
    pub fn best() -> Self {
        Self::available()[0]
    }

    pub(super) fn vectors(self) -> Option<Vectors> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16 => Avx512Bf16::detect().map(Vectors::Avx512Bf16),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Avx512::detect().map(Vectors::Avx512),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Avx2::detect().map(Vectors::Avx2),
            _ => (self == Self::Portable).then_some(Vectors::Portable(Portable)),
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Avx512Bf16 => "avx512-bf16",
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Portable => "portable",
        })
    }
}

impl FromStr for Isa {
    type Err = String;
    fn from_str(name: &str) -> Result<Self, String> {
        let known = Self::ALL.into_iter().find(|isa| isa.to_string() == name);
        known.ok_or_else(|| format!("use one of {}", Self::ALL.map(|i| i.to_string()).join(", ")))
    }
}

/// An instruction set that the CPU has.
#[derive(Clone, Copy)]
pub(super) enum Vectors {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(Avx512Bf16),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    Portable(Portable),
}

/// Compiles `$work` once for each instruction set, with `$simd` bound to it, and runs the one that
/// `$vectors` names. Only what is inlined into `$work` is compiled for that set.
macro_rules! vectorised {
    ($vectors:expr, |$simd:ident| $work:expr) => {{
        use $crate::cpu::simd::{Simd as _, Vectors};
        match $vectors {
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx512Bf16($simd) => $simd.enable(
                #[inline(always)]
                || $work,
            ),
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx512($simd) => $simd.enable(
                #[inline(always)]
                || $work,
            ),
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx2($simd) => $simd.enable(
                #[inline(always)]
                || $work,
            ),
            Vectors::Portable($simd) => $simd.enable(
                #[inline(always)]
                || $work,
            ),
        }
    }};
}
pub(super) use vectorised;
