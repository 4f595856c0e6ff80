//! AMX's products in digits. Registers 0 to 3 have the places.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Tiles, hold, is_granted};
use crate::kernels::Rows;
use crate::kernels::digits::{self, DIGITS, DigitKernels, QUAD, digit_kernels};
use crate::vector::Avx512;

pub(in crate::kernels::sets) fn detect() -> Option<&'static DigitKernels> {
    static AMX: DigitKernels =
        digit_kernels!("amx", Avx512, Tiles, #[target_feature(enable = "avx512f,avx512bw")], hold);
    is_granted().then_some(&AMX)
}

/// The bits of `first` where a mask has ones, and those of `second` elsewhere.
#[inline(always)]
unsafe fn blend(mask: u32, first: __m512i, second: __m512i) -> __m512i {
    // SAFETY: the caller runs on AVX-512.
    unsafe { _mm512_ternarylogic_epi32::<0xca>(_mm512_set1_epi32(mask.cast_signed()), first, second) }
}

/// In each lane, byte `i` of vector `j` changes places with byte `j` of vector `i`.
#[inline(always)]
unsafe fn transpose_bytes([a, b, c, d]: [__m512i; 4]) -> [__m512i; 4] {
    // SAFETY: the caller runs on AVX-512.
    unsafe {
        let (a, c) = (blend(0xffff, a, _mm512_slli_epi32::<16>(c)), blend(0xffff, _mm512_srli_epi32::<16>(a), c));
        let (b, d) = (blend(0xffff, b, _mm512_slli_epi32::<16>(d)), blend(0xffff, _mm512_srli_epi32::<16>(b), d));
        [
            blend(0xff_00ff, a, _mm512_slli_epi32::<8>(b)),
            blend(0xff_00ff, _mm512_srli_epi32::<8>(a), b),
            blend(0xff_00ff, c, _mm512_slli_epi32::<8>(d)),
            blend(0xff_00ff, _mm512_srli_epi32::<8>(c), d),
        ]
    }
}

/// With this added to a number, each of its three low bytes is 128 more than its signed digit.
const EXCESS: i32 = 0x80_8080;

impl digits::Unit<Avx512> for Tiles {
    #[inline(always)]
    fn add_digits<const PLACE: usize, const LEFT: usize, const RIGHT: usize>(&mut self) {
        // SAFETY: the registers are claimed.
        unsafe {
            asm!("tdpbssd tmm{}, tmm{}, tmm{}", const PLACE, const 4 + LEFT, const 6 + RIGHT, options(nomem, nostack, preserves_flags));
        }
    }

    #[inline(always)]
    fn split(values: [Avx512; QUAD]) -> [Avx512; DIGITS] {
        // SAFETY: holding the vectors proves that the instructions exist.
        unsafe {
            let (mut numbers, mut digits) = ([_mm512_set1_epi32(EXCESS); QUAD], [values[0]; DIGITS]);
            for (number, value) in numbers.iter_mut().zip(values) {
                *number = _mm512_add_epi32(*number, _mm512_cvtps_epi32(value.0));
            }
            for (digit, bytes) in digits.iter_mut().rev().zip(transpose_bytes(numbers)) {
                digit.0 = _mm512_castsi512_ps(_mm512_xor_si512(bytes, _mm512_set1_epi8(i8::MIN)));
            }
            digits
        }
    }

    #[inline(always)]
    fn join(digits: [Avx512; DIGITS]) -> [Avx512; QUAD] {
        // SAFETY: as above.
        unsafe {
            let (mut bytes, mut values) = ([_mm512_setzero_si512(); QUAD], [digits[0]; QUAD]);
            for (bytes, digit) in bytes.iter_mut().zip(digits.iter().rev()) {
                *bytes = _mm512_xor_si512(_mm512_castps_si512(digit.0), _mm512_set1_epi8(i8::MIN));
            }
            for (value, number) in values.iter_mut().zip(transpose_bytes(bytes)) {
                value.0 = _mm512_cvtepi32_ps(_mm512_sub_epi32(number, _mm512_set1_epi32(EXCESS)));
            }
            values
        }
    }

    #[inline(always)]
    fn to_float(sums: Avx512) -> Avx512 {
        // SAFETY: as above.
        Avx512(unsafe { _mm512_cvtepi32_ps(_mm512_castps_si512(sums.0)) })
    }
}
