//! Products in bf16 with AVX-512 BF16's dot products of pairs.

use std::arch::x86_64::*;
use std::mem::transmute;

use crate::kernels::matrix_unit::dots::Dot;
use crate::kernels::matrix_unit::{MatrixKernels, Pairs, matrix_kernels};
use crate::vector::Avx512;

pub(super) fn detect() -> Option<&'static MatrixKernels> {
    static KERNELS: MatrixKernels = matrix_kernels!("avx512-bf16", Avx512, dots: DotProducts, #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]);
    let present = is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512bf16");
    super::avx512::detect().filter(|_| present).map(|_| &KERNELS)
}

pub(super) struct DotProducts;

impl Dot<Avx512> for DotProducts {
    #[inline(always)]
    fn add(left: Avx512, right: Avx512, sum: Avx512) -> Avx512 {
        // SAFETY: this is only used in functions compiled for AVX-512 BF16, and both types are 512 plain bits.
        Avx512(unsafe {
            _mm512_dpbf16_ps(sum.0, transmute::<__m512, __m512bh>(left.0), transmute::<__m512, __m512bh>(right.0))
        })
    }
}

impl Pairs<Avx512> for DotProducts {
    #[inline(always)]
    fn round(first: Avx512, second: Avx512) -> Avx512 {
        // SAFETY: this is only used in functions compiled for AVX-512 BF16, and both types are 512 plain bits.
        Avx512(unsafe { transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(second.0, first.0)) })
    }

    #[inline(always)]
    fn pair(first: Avx512, second: Avx512) -> Avx512 {
        const IN_TURN: [u16; 32] = [
            0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14,
            30, 15, 31,
        ];
        // SAFETY: as above, and the table has a vector's bytes.
        Avx512(unsafe {
            let order = _mm512_loadu_si512(IN_TURN.as_ptr().cast());
            _mm512_castsi512_ps(_mm512_permutexvar_epi16(order, _mm512_castps_si512(Self::round(first, second).0)))
        })
    }

    #[inline(always)]
    fn widen(pairs: Avx512) -> [Avx512; 2] {
        // SAFETY: holding the vector proves that the instructions exist.
        unsafe {
            let words = _mm512_castps_si512(pairs.0);
            let first = _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm512_castsi512_si256(words)));
            let second = _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm512_extracti64x4_epi64::<1>(words)));
            [Avx512(_mm512_castsi512_ps(first)), Avx512(_mm512_castsi512_ps(second))]
        }
    }
}
