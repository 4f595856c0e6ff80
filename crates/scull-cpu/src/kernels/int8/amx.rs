//! Integer products on AMX.

use std::arch::asm;

use super::finish::Finish;
use super::squares::{self, Overlapped, SIDE, Squares, Unit};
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

#[target_feature(enable = "avx512f,avx512bw,avx512vl")]
unsafe fn multiply_and_finish(squares: Squares, block: &Finish) {
    // SAFETY: the contract is the same.
    unsafe { block.visit(Overlapped(squares, Tiles)) }
}

/// Registers 0 to 3 have the sums, 4 and 5 the left side, and 6 and 7 the right. It is only used while they are claimed.
///
/// Weights pass the first-level cache by, which then keeps the rows for the next square.
#[derive(Default)]
struct Tiles;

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
    unsafe fn add(&mut self, (left, pitch): (*const u8, usize), right: [*const i8; 2], [is_tall, is_wide]: [bool; 2]) {
        // SAFETY: the caller's promise.
        unsafe {
            amx!("tileloadd tmm4, [{} + {}]", left, pitch);
            amx!("tileloaddt1 tmm6, [{} + {}]", right[0], LINE);
            amx!("tdpbusd tmm0, tmm4, tmm6");
            if is_wide {
                amx!("tileloaddt1 tmm7, [{} + {}]", right[1], LINE);
                amx!("tdpbusd tmm1, tmm4, tmm7");
            }
            if is_tall {
                amx!("tileloadd tmm5, [{} + {}]", left.add(SIDE * pitch), pitch);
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
