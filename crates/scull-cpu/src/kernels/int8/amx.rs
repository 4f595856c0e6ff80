//! Integer products on AMX.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::IntegerKernels;
use super::bytes::ROUNDER;
use super::finish::Levels;
use super::squares::{self, SIDE, SQUARE, Unit};
use super::vnni::KERNELS_512;
use crate::kernels::amx::{self, hold, is_granted};

type Tiles = amx::Tiles<true>;

pub(super) fn detect() -> Option<&'static IntegerKernels> {
    static KERNELS: IntegerKernels = IntegerKernels {
        name: "amx",
        density: 360,
        row_multiple: SIDE,
        quad_multiple: SIDE,
        hold,
        multiply: squares::multiply::<Tiles>,
        multiply_and_finish: Some(squares::multiply_and_finish::<Tiles>),
        ..KERNELS_512
    };
    super::vnni::detect_512().filter(|_| is_granted()).map(|_| &KERNELS)
}

impl Levels<SQUARE> for Tiles {
    #[inline(always)]
    fn levels(values: [f32; SQUARE], zero: u8) -> [u8; SQUARE] {
        // SAFETY: this is only used in functions compiled for AVX-512 VBMI, and the types are plain bits of the same size.
        unsafe { transmute(levels(transmute::<[f32; SQUARE], [__m512; 2]>(values), zero)) }
    }
}

/// Two permutations, in assembly, gather the lowest bytes in half the time of the truncations that the compiler would take.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
fn levels([first, second]: [__m512; 2], zero: u8) -> __m256i {
    let (rounder, lowest) = (_mm512_set1_ps(ROUNDER), const { lowest_bytes() });
    // The compiler would move this from a general register for every row, which takes the port that permutes.
    static UPPER: u64 = 0xffff_0000;
    let bytes: __m512i;
    // SAFETY: the instructions touch only these registers, and read a constant.
    unsafe {
        asm!(
            "kmovq {upper}, qword ptr [{mask}]",
            "vpermb {bytes}, {lowest}, {first}",
            "vpermb {bytes} {{{upper}}}, {lowest}, {second}",
            bytes = out(zmm_reg) bytes,
            lowest = in(zmm_reg) lowest,
            first = in(zmm_reg) _mm512_add_ps(first, rounder),
            second = in(zmm_reg) _mm512_add_ps(second, rounder),
            upper = out(kreg) _,
            mask = in(reg) &UPPER,
            options(pure, readonly, nostack, preserves_flags),
        );
    }
    _mm256_add_epi8(_mm512_castsi512_si256(bytes), _mm256_set1_epi8(zero.cast_signed()))
}

/// The index of each lane's lowest byte, four times over.
const fn lowest_bytes() -> __m512i {
    // SAFETY: both are 64 bytes.
    unsafe { transmute([[0u8, 4, 8, 12, 16, 20, 24, 28, 32, 36, 40, 44, 48, 52, 56, 60]; 4]) }
}

impl Unit for Tiles {
    #[inline(always)]
    unsafe fn start(&mut self, initial: *const i32) {
        // SAFETY: the caller's promise.
        unsafe {
            asm!(
                "tileloadd tmm0, [{first} + {pitch}]",
                "tileloadd tmm1, [{first} + {pitch} + 64]",
                "tileloadd tmm2, [{first} + {pitch}]",
                "tileloadd tmm3, [{first} + {pitch} + 64]",
                first = in(reg) initial,
                pitch = in(reg) 0usize,
                options(readonly, nostack, preserves_flags),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::finish::Stored;
    use super::*;

    /// Processors without AMX may have the permutations too.
    #[test]
    fn every_way_to_gather_levels_rounds_to_even() {
        let permutes = is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vbmi");
        let mut random = fastrand::Rng::with_seed(0);
        for zero in 0..=u8::MAX {
            let values = [(); SQUARE].map(|()| f32::from(random.u16(..=1020)) / 4.0 - f32::from(zero));
            let expected = values.map(|steps| (steps.round_ties_even() + f32::from(zero)) as u8);
            assert_eq!(Stored::levels(values, zero), expected);
            assert!(!permutes || Tiles::levels(values, zero) == expected, "{values:?}");
        }
    }
}
