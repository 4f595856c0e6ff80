//! Integer products on AMX.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::bytes::ROUNDER;
use super::finish::{Finish, Levels};
use super::squares::{self, Overlapped, SIDE, SQUARE, Squares, Unit};
use super::tile::LINE;
use super::vnni::KERNELS_512;
use super::{IntegerKernels, PANEL};
use crate::kernels::amx::{hold, is_granted};

pub(super) fn detect() -> Option<&'static IntegerKernels> {
    static KERNELS: IntegerKernels = IntegerKernels {
        name: "amx",
        density: 360,
        row_multiple: SIDE,
        quad_multiple: SIDE,
        hold,
        multiply: squares::multiply::<Tiles>,
        multiply_and_finish: Some(multiply_and_finish),
        ..KERNELS_512
    };
    super::vnni::detect_512().filter(|_| is_granted()).map(|_| &KERNELS)
}

/// One instruction, perhaps on rows in memory.
macro_rules! amx {
    ($text:literal) => {
        asm!($text, options(nomem, nostack, preserves_flags))
    };
    ($text:literal, $start:expr, $pitch:expr) => {
        asm!($text, in(reg) $start, in(reg) $pitch, options(nostack, preserves_flags))
    };
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vbmi")]
unsafe fn multiply_and_finish(squares: Squares, block: &Finish) {
    // SAFETY: the contract is the same.
    unsafe { block.visit(Overlapped(squares, Tiles)) }
}

/// Registers 0 to 3 have the sums, 4 and 5 the left side, and 6 and 7 the right. It is only used while they are claimed.
///
/// Weights pass the first-level cache by, which then keeps the rows for the next square.
#[derive(Default)]
struct Tiles;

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
            amx!("tileloadd tmm0, [{} + {}]", initial, 0usize);
            amx!("tileloadd tmm1, [{} + {}]", initial.add(PANEL), 0usize);
            amx!("tileloadd tmm2, [{} + {}]", initial, 0usize);
            amx!("tileloadd tmm3, [{} + {}]", initial.add(PANEL), 0usize);
        }
    }

    #[inline(always)]
    unsafe fn add(
        &mut self,
        (left, pitch): ([*const u8; 2], usize),
        right: [*const i8; 2],
        [is_tall, is_wide]: [bool; 2],
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            amx!("tileloadd tmm4, [{} + {}]", left[0], pitch);
            amx!("tileloaddt1 tmm6, [{} + {}]", right[0], LINE);
            amx!("tdpbusd tmm0, tmm4, tmm6");
            if is_wide {
                amx!("tileloaddt1 tmm7, [{} + {}]", right[1], LINE);
                amx!("tdpbusd tmm1, tmm4, tmm7");
            }
            if is_tall {
                amx!("tileloadd tmm5, [{} + {}]", left[1], pitch);
                amx!("tdpbusd tmm2, tmm5, tmm6");
                if is_wide {
                    amx!("tdpbusd tmm3, tmm5, tmm7");
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn store(&self, to: *mut i32, pitch: usize, is_tall: bool) {
        // SAFETY: the caller's promise.
        unsafe {
            amx!("tilestored [{} + {}], tmm0", to, 4 * pitch);
            amx!("tilestored [{} + {}], tmm1", to.add(PANEL), 4 * pitch);
            if is_tall {
                amx!("tilestored [{} + {}], tmm2", to.add(SIDE * pitch), 4 * pitch);
                amx!("tilestored [{} + {}], tmm3", to.add(SIDE * pitch + PANEL), 4 * pitch);
            }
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
