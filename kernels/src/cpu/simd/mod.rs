//! Sixteen fp32 lanes on each instruction set, and the choice among them at run time.

mod floats;
mod integers;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;
#[cfg(target_arch = "x86_64")]
mod x86_integers;

pub use self::floats::Simd;
use std::fmt;
use std::str::FromStr;

pub(super) use integers::{Integers, Reach};
pub(super) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(super) use x86::{Avx2, Avx512, Avx512Bf16};
#[cfg(target_arch = "x86_64")]
use x86_integers::{WideVnni, Ymm};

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

    /// With VNNI where the CPU has it in this width, and else with AVX2.
    pub(super) fn integers(self) -> Dots {
        #[cfg(target_arch = "x86_64")]
        {
            let wide = WideVnni::detect().filter(|_| self != Self::Avx2).map(Dots::WideVnni);
            let best = wide.or(Ymm::detect().map(Dots::Vnni)).or(Ymm::detect().map(Dots::Avx2));
            best.filter(|_| self != Self::Portable).unwrap_or(Dots::Portable(Portable))
        }
        #[cfg(not(target_arch = "x86_64"))]
        Dots::Portable(Portable)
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

/// Integer instructions that the CPU has.
#[derive(Clone, Copy)]
pub(super) enum Dots {
    #[cfg(target_arch = "x86_64")]
    WideVnni(WideVnni),
    #[cfg(target_arch = "x86_64")]
    Vnni(Ymm<true>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Ymm<false>),
    Portable(Portable),
}

/// The instructions that a backend uses.
#[derive(Clone, Copy)]
pub(super) struct Isas {
    pub vectors: Vectors,
    pub integers: Dots,
}

/// As [`vectorised`], for [`Dots`].
macro_rules! with_integers {
    ($dots:expr, |$simd:ident| $work:expr) => {
        $crate::cpu::simd::with_integers!($dots, |$simd| $work, WideVnni Vnni Avx2)
    };
    ($dots:expr, |$simd:ident| $work:expr, $($x86:ident)*) => {{
        use $crate::cpu::simd::{Dots, Integers};
        match $dots {
            $(#[cfg(target_arch = "x86_64")]
            Dots::$x86($simd) => Integers::enable($simd, #[inline(always)] || $work),)*
            Dots::Portable($simd) => Integers::enable($simd, #[inline(always)] || $work),
        }
    }};
}
pub(super) use with_integers;

/// Compiles `$work` once for each instruction set, with `$simd` bound to it, and runs the one that
/// `$vectors` names. Only what is inlined into `$work` is compiled for that set.
macro_rules! vectorised {
    ($vectors:expr, |$simd:ident| $work:expr) => {{
        use $crate::cpu::simd::{Simd, Vectors};
        match $vectors {
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx512Bf16($simd) => Simd::enable(
                $simd,
                #[inline(always)]
                || $work,
            ),
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx512($simd) => Simd::enable(
                $simd,
                #[inline(always)]
                || $work,
            ),
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx2($simd) => Simd::enable(
                $simd,
                #[inline(always)]
                || $work,
            ),
            Vectors::Portable($simd) => Simd::enable(
                $simd,
                #[inline(always)]
                || $work,
            ),
        }
    }};
}
pub(super) use vectorised;
