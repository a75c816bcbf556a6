//! Lanes in AVX-512 and AVX2 registers.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::floats::Simd;
use crate::math::LANES;

/// Defines operations whose bodies are intrinsics.
macro_rules! intrinsics {
    ($(fn $name:ident($($arg:ident: $type:ty),*) $(-> $out:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) $(-> $out)? {
            // SAFETY: `self` proves that the CPU has the instructions, and every load and store
            // stays within the array that it was given.
            unsafe { $body }
        }
    )*};
}
pub(super) use intrinsics;

/// Sixteen E4M3 values as half-precision ones with the same fields.
#[inline]
#[target_feature(enable = "avx2")]
fn e4m3_as_f16(from: &[u8; LANES]) -> __m256i {
    // SAFETY: the load stays within the array.
    let signed = _mm256_cvtepi8_epi16(unsafe { _mm_loadu_si128(from.as_ptr().cast()) });
    _mm256_and_si256(_mm256_slli_epi16::<7>(signed), _mm256_set1_epi16(0xbf80u16 as i16))
}

/// AVX-512, with the bfloat16 dot product if `DOT`.
#[derive(Clone, Copy)]
pub struct Zmm<const DOT: bool>(());
pub type Avx512 = Zmm<false>;
pub type Avx512Bf16 = Zmm<true>;

impl<const DOT: bool> Zmm<DOT> {
    pub fn detect() -> Option<Self> {
        let has_all = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!DOT || is_x86_feature_detected!("avx512bf16"));
        has_all.then_some(Self(()))
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
fn with_avx512<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
fn with_avx512_bf16<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// As [`pinned`], for AVX-512.
#[inline]
#[target_feature(enable = "avx512f")]
fn pinned_wide(mut sum: __m512) -> __m512 {
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {0} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags))
    };
    sum
}

impl<const DOT: bool> Simd for Zmm<DOT> {
    type V = __m512;
    const WIDE: bool = true;
    const BF16_DOT: bool = DOT;

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` saw these features.
        unsafe { if DOT { with_avx512_bf16(work) } else { with_avx512(work) } }
    }

    intrinsics! {
        fn splat(x: f32) -> __m512 { _mm512_set1_ps(x) }
        fn load(from: &[f32; LANES]) -> __m512 { _mm512_loadu_ps(from.as_ptr()) }
        fn store(v: __m512, to: &mut [f32; LANES]) { _mm512_storeu_ps(to.as_mut_ptr(), v) }
        fn load_bf16(from: &[u16; LANES]) -> __m512 {
            let wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.as_ptr().cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(wide))
        }
        fn load_f16(from: &[u16; LANES]) -> __m512 {
            _mm512_cvtph_ps(_mm256_loadu_si256(from.as_ptr().cast()))
        }
        fn load_i8(from: &[i8; LANES]) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.as_ptr().cast())))
        }
        fn load_u8(from: &[u8; LANES]) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(from.as_ptr().cast())))
        }
        fn load_e4m3(from: &[u8; LANES]) -> __m512 { _mm512_cvtph_ps(e4m3_as_f16(from)) }
        fn pin(sum: __m512) -> __m512 { pinned_wide(sum) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn odd(pairs: __m512) -> __m512 {
            _mm512_and_ps(pairs, _mm512_castsi512_ps(_mm512_set1_epi32(!0xffff)))
        }
        fn even(pairs: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_castps_si512(pairs)))
        }
        fn fma(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn dot_pairs(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
        assert!(DOT, "callers check BF16_DOT");
        // SAFETY: `detect` saw the instruction, and both vector types are 512 plain bits.
        unsafe {
            _mm512_dpbf16_ps(
                sum,
                transmute::<__m512, __m512bh>(a),
                transmute::<__m512, __m512bh>(b),
            )
        }
    }
}

/// AVX2, with sixteen lanes in two registers.
#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let has_all = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        has_all.then_some(Self(()))
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Hides a sum from the compiler, which would else put off all additions and spill their terms.
#[inline]
#[target_feature(enable = "avx2")]
pub fn pinned(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags))
    };
    sum
}

/// Evaluates `$half` with `$i` as 0, then as 1.
macro_rules! halves {
    (|$i:ident| $half:expr) => {
        [
            {
                let $i = 0;
                $half
            },
            {
                let $i = 1;
                $half
            },
        ]
    };
}
pub(super) use halves;

impl Simd for Avx2 {
    type V = [__m256; 2];

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` saw these features.
        unsafe { with_avx2(work) }
    }

    intrinsics! {
        fn splat(x: f32) -> Self::V { [_mm256_set1_ps(x); 2] }
        fn load(from: &[f32; LANES]) -> Self::V {
            halves!(|i| _mm256_loadu_ps(from.as_ptr().add(8 * i)))
        }
        fn store(v: Self::V, to: &mut [f32; LANES]) {
            halves!(|i| _mm256_storeu_ps(to.as_mut_ptr().add(8 * i), v[i]));
        }
        fn load_bf16(from: &[u16; LANES]) -> Self::V {
            halves!(|i| {
                let wide = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.as_ptr().add(8 * i).cast()));
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(wide))
            })
        }
        fn load_f16(from: &[u16; LANES]) -> Self::V {
            halves!(|i| _mm256_cvtph_ps(_mm_loadu_si128(from.as_ptr().add(8 * i).cast())))
        }
        fn load_i8(from: &[i8; LANES]) -> Self::V {
            halves!(|i| _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.as_ptr().add(8 * i).cast()))))
        }
        fn load_u8(from: &[u8; LANES]) -> Self::V {
            halves!(|i| _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from.as_ptr().add(8 * i).cast()))))
        }
        fn load_e4m3(from: &[u8; LANES]) -> Self::V {
            let both = e4m3_as_f16(from);
            [_mm256_cvtph_ps(_mm256_castsi256_si128(both)), _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(both))]
        }
        fn pin(sum: Self::V) -> Self::V { halves!(|i| _mm256_castsi256_ps(pinned(_mm256_castps_si256(sum[i])))) }
        fn mul(a: Self::V, b: Self::V) -> Self::V { halves!(|i| _mm256_mul_ps(a[i], b[i])) }
        fn odd(pairs: Self::V) -> Self::V {
            halves!(|i| _mm256_and_ps(pairs[i], _mm256_castsi256_ps(_mm256_set1_epi32(!0xffff))))
        }
        fn even(pairs: Self::V) -> Self::V {
            halves!(|i| _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_castps_si256(pairs[i]))))
        }
        fn fma(a: Self::V, b: Self::V, c: Self::V) -> Self::V {
            halves!(|i| _mm256_fmadd_ps(a[i], b[i], c[i]))
        }
    }
}
