//! Integer products with `vpdpbusd`, which adds a quad's products in 32 bits and so never saturates.

use std::arch::x86_64::*;

use super::avx2::{Dot, Halves};
use super::bytes::ByteRows;
use super::depthwise::PairLanes;
use super::tile::Lanes;
use super::{IntegerKernels, PANEL, integer_kernels};

integer_kernels!(
    KERNELS_256, "avx-vnni", #[target_feature(enable = "avx2,fma,avxvnni")], Halves<Vnni256>, [6, 1],
    density: 32, narrow: None, look_up: super::avx2::look_up
);

integer_kernels!(
    GENERIC_512, "avx512-vnni", #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")], Vnni512, [6, 4],
    density: 64, narrow: None, look_up: super::avx2::look_up
);

pub(super) static KERNELS_512: IntegerKernels = IntegerKernels { copy_rows, ..GENERIC_512 };

/// A mask moves a row of up to a cache line in one piece.
#[target_feature(enable = "avx512f,avx512bw,avx512vl")]
unsafe fn copy_rows(from: ByteRows, to: ByteRows, size @ [rows, length]: [usize; 2], flip: u8) {
    let (mask, flips) =
        (u64::MAX.unbounded_shr(64u32.saturating_sub(length as u32)), _mm512_set1_epi8(flip.cast_signed()));
    // SAFETY: the caller's promise; masked bytes are not touched.
    unsafe {
        match length {
            ..=32 => {
                for row in 0..rows {
                    let bytes = _mm256_maskz_loadu_epi8(mask as u32, from.at(row, 0).cast());
                    let flipped = _mm256_xor_si256(bytes, _mm512_castsi512_si256(flips));
                    _mm256_mask_storeu_epi8(to.at(row, 0).cast(), mask as u32, flipped);
                }
            }
            33..=64 => {
                for row in 0..rows {
                    let bytes = _mm512_maskz_loadu_epi8(mask, from.at(row, 0).cast());
                    _mm512_mask_storeu_epi8(to.at(row, 0).cast(), mask, _mm512_xor_si512(bytes, flips));
                }
            }
            _ => (GENERIC_512.copy_rows)(from, to, size, flip),
        }
    }
}

pub(super) fn detect_256() -> Option<&'static IntegerKernels> {
    super::avx2::detect().filter(|_| is_x86_feature_detected!("avxvnni")).map(|_| &KERNELS_256)
}

pub(super) fn detect_512() -> Option<&'static IntegerKernels> {
    let present = is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("avx512vnni");
    present.then_some(&KERNELS_512)
}

#[derive(Clone, Copy)]
struct Vnni256;

impl Dot for Vnni256 {
    #[inline(always)]
    unsafe fn add(sums: __m256i, left: __m256i, weights: __m256i) -> __m256i {
        // SAFETY: the caller's promise.
        unsafe { _mm256_dpbusd_avx_epi32(sums, left, weights) }
    }
}

#[derive(Clone, Copy)]
struct Vnni512(__m512i);

impl Lanes for Vnni512 {
    #[inline(always)]
    unsafe fn load(from: *const i32) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { _mm512_loadu_si512(from.cast()) })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut i32) {
        // SAFETY: the caller's promise.
        unsafe { _mm512_storeu_si512(to.cast(), self.0) }
    }

    #[inline(always)]
    fn add_products(self, left: u32, weights: Self) -> Self {
        // SAFETY: the type is only used in functions compiled for, and called on, its instruction set.
        Self(unsafe { accumulate(self.0, _mm512_set1_epi32(left as i32), weights.0) })
    }
}

impl PairLanes for Vnni512 {
    #[inline(always)]
    fn pairs(bytes: [[u8; PANEL]; 2], flip: u8, zero: u8) -> Self {
        // SAFETY: as for `add_products`, and the loads read the arrays.
        unsafe {
            let (a, b) = (_mm_loadu_si128(bytes[0].as_ptr().cast()), _mm_loadu_si128(bytes[1].as_ptr().cast()));
            let words = _mm512_cvtepu8_epi16(_mm256_set_m128i(_mm_unpackhi_epi8(a, b), _mm_unpacklo_epi8(a, b)));
            let flipped = _mm512_xor_si512(words, _mm512_set1_epi16(flip.into()));
            Self(_mm512_sub_epi16(flipped, _mm512_set1_epi16(zero.into())))
        }
    }

    #[inline(always)]
    fn add_pair_products(self, values: Self, weights: Self) -> Self {
        // SAFETY: as for `add_products`.
        Self(unsafe { _mm512_add_epi32(self.0, _mm512_madd_epi16(values.0, weights.0)) })
    }
}

/// In assembly, which nothing is moved across. Left to itself, the compiler loads ahead and runs out of registers.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn accumulate(mut sums: __m512i, left: __m512i, weights: __m512i) -> __m512i {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        std::arch::asm!("vpdpbusd {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) left, in(zmm_reg) weights, options(nostack, preserves_flags));
    }
    sums
}
