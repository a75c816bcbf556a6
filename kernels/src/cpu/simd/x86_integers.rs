//! Integer lanes with VNNI in either width, and with AVX2 alone.

use std::arch::x86_64::*;

use super::integers::{Integers, Reach};
use super::x86::{Avx2, Avx512, halves, intrinsics, pinned};

/// AVX-512 with VNNI.
#[derive(Clone, Copy)]
pub struct WideVnni(Avx512);

impl WideVnni {
    pub fn detect() -> Option<Self> {
        Avx512::detect().filter(|_| is_x86_feature_detected!("avx512vnni")).map(Self)
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
fn with_wide_vnni<R>(work: impl FnOnce() -> R) -> R {
    work()
}

impl Integers for WideVnni {
    type F = Avx512;
    type I = __m512i;

    #[inline(always)]
    fn floats(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` saw these features.
        unsafe { with_wide_vnni(work) }
    }

    intrinsics! {
        fn splat(word: u32) -> __m512i { _mm512_set1_epi32(word as i32) }
        fn load(from: &[u8; 64]) -> __m512i { _mm512_loadu_si512(from.as_ptr().cast()) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn shift(v: __m512i, by: i32) -> __m512i {
            let count = _mm_cvtsi32_si128(by.abs());
            if by < 0 { _mm512_srl_epi32(v, count) } else { _mm512_sll_epi32(v, count) }
        }
        fn look_up(table: &[u8; 16], v: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), v)
        }
        fn dot(_reach: Reach, sum: __m512i, codes: __m512i, inputs: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(sum, codes, inputs)
        }
        fn end(_reach: Reach, sum: __m512i, _correction: u32) -> __m512 { _mm512_cvtepi32_ps(sum) }
    }
}

/// AVX2, with its own form of VNNI if `VNNI`.
#[derive(Clone, Copy)]
pub struct Ymm<const VNNI: bool>(Avx2);

impl<const VNNI: bool> Ymm<VNNI> {
    pub fn detect() -> Option<Self> {
        Avx2::detect().filter(|_| !VNNI || is_x86_feature_detected!("avxvnni")).map(Self)
    }
}

#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
fn with_vnni<R>(work: impl FnOnce() -> R) -> R {
    work()
}

impl<const VNNI: bool> Integers for Ymm<VNNI> {
    type F = Avx2;
    type I = [__m256i; 2];

    #[inline(always)]
    fn floats(self) -> Avx2 {
        self.0
    }

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` saw these features.
        if VNNI { unsafe { with_vnni(work) } } else { super::floats::Simd::enable(self.0, work) }
    }

    intrinsics! {
        fn splat(word: u32) -> Self::I { [_mm256_set1_epi32(word as i32); 2] }
        fn load(from: &[u8; 64]) -> Self::I {
            halves!(|i| _mm256_loadu_si256(from.as_ptr().add(32 * i).cast()))
        }
        fn and(a: Self::I, b: Self::I) -> Self::I { halves!(|i| _mm256_and_si256(a[i], b[i])) }
        fn or(a: Self::I, b: Self::I) -> Self::I { halves!(|i| _mm256_or_si256(a[i], b[i])) }
        fn shift(v: Self::I, by: i32) -> Self::I {
            let count = _mm_cvtsi32_si128(by.abs());
            halves!(|i| if by < 0 { _mm256_srl_epi32(v[i], count) } else { _mm256_sll_epi32(v[i], count) })
        }
        fn look_up(table: &[u8; 16], v: Self::I) -> Self::I {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            halves!(|i| _mm256_shuffle_epi8(table, v[i]))
        }
        fn begin(reach: Reach, correction: u32) -> Self::I {
            [_mm256_set1_epi32(if VNNI || reach == Reach::Medium { correction as i32 } else { 0 }); 2]
        }
        fn dot(reach: Reach, sum: Self::I, codes: Self::I, inputs: Self::I) -> Self::I {
            let add_pairs = _mm256_set1_epi16(1);
            halves!(|i| pinned(match reach {
                _ if VNNI => _mm256_dpbusd_avx_epi32(sum[i], codes[i], inputs[i]),
                Reach::Small => _mm256_add_epi16(sum[i], _mm256_maddubs_epi16(codes[i], inputs[i])),
                Reach::Medium => {
                    let pairs = _mm256_maddubs_epi16(codes[i], inputs[i]);
                    _mm256_add_epi32(sum[i], _mm256_madd_epi16(pairs, add_pairs))
                }
                Reach::Large => {
                    // The signs move to the inputs, so that a pair is at most 2 × 128 × 127.
                    let signed = _mm256_xor_si256(codes[i], _mm256_set1_epi8(i8::MIN));
                    let inputs = _mm256_sign_epi8(inputs[i], signed);
                    let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(signed), inputs);
                    _mm256_add_epi32(sum[i], _mm256_madd_epi16(pairs, add_pairs))
                }
            }))
        }
        fn end(reach: Reach, sum: Self::I, correction: u32) -> [__m256; 2] {
            halves!(|i| _mm256_cvtepi32_ps(if VNNI || reach != Reach::Small {
                sum[i]
            } else {
                let whole = _mm256_madd_epi16(sum[i], _mm256_set1_epi16(1));
                _mm256_add_epi32(whole, _mm256_set1_epi32(correction as i32))
            }))
        }
    }
}
