//! The kernels for NEON.

use std::arch::aarch64::{uint16x4_t, vst1_u16};
use std::arch::asm;

use crate::kernels::pairs::{self, Narrowing, PairKernels, Round};
use crate::kernels::tile::{self, Multiply, Strip};
use crate::kernels::{Kernels, kernel_table};
use crate::vector::{Neon, Vector};

kernel_table!(Neon, #[target_feature(enable = "neon")], panel_vectors: 3, strassen: None, pairs_lines: false, tiles: [
    1: [1, 2, 3, 4, 5, 6, 7, 8],
    2: [1, 2, 3, 4, 5, 6, 7, 8],
    3: [1, 2, 3, 4, 5, 6, 7, 8],
    4: [1, 2, 3, 4, 5, 6]
]);

pub(super) fn detect() -> Option<&'static Kernels> {
    std::arch::is_aarch64_feature_detected!("neon").then_some(&KERNELS)
}

pub(super) fn detect_pairs() -> Option<&'static PairKernels> {
    macro_rules! heights {
        ($vectors:literal) => {
            &[
                dots::<1, $vectors>,
                dots::<2, $vectors>,
                dots::<3, $vectors>,
                dots::<4, $vectors>,
                dots::<5, $vectors>,
                dots::<6, $vectors>,
            ]
        };
    }
    static TILES: Kernels = Kernels {
        panel_vectors: 4,
        tiles: &[heights!(1), heights!(2), heights!(3), heights!(4)],
        streaming: None,
        ..KERNELS
    };
    static PAIRS: PairKernels = PairKernels { name: "bfdot", kernels: &TILES, narrow };
    std::arch::is_aarch64_feature_detected!("bf16").then_some(&PAIRS)
}

struct Pairs;

impl Multiply<Neon> for Pairs {
    #[inline(always)]
    fn add(left: Neon, right: Neon, sum: Neon) -> Neon {
        // SAFETY: this is only used in functions compiled for, and called on, a CPU with BF16.
        unsafe { add_pairs(left, right, sum) }
    }
}

#[inline]
#[target_feature(enable = "neon,bf16")]
fn add_pairs(left: Neon, right: Neon, mut sum: Neon) -> Neon {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!("bfdot {:v}.4s, {:v}.8h, {:v}.8h", inout(vreg) sum.0, in(vreg) left.0, in(vreg) right.0, options(pure, nomem, nostack, preserves_flags));
    }
    sum
}

#[inline]
#[target_feature(enable = "neon,bf16")]
fn rounded(vector: Neon) -> uint16x4_t {
    let halves;
    // SAFETY: as above.
    unsafe { asm!("bfcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) vector.0, options(pure, nomem, nostack)) };
    halves
}

impl Round<Neon> for Pairs {
    #[inline(always)]
    unsafe fn store(vector: Neon, to: *mut u16) {
        // SAFETY: as for `add`, and the caller's promise.
        unsafe { vst1_u16(to, rounded(vector)) }
    }
}

#[target_feature(enable = "neon,bf16")]
unsafe fn narrow(job: &Narrowing) {
    // SAFETY: the contract is the same.
    unsafe { pairs::narrow::<Neon, Pairs>(job) }
}

#[target_feature(enable = "neon,bf16")]
unsafe fn dots<const ROWS: usize, const VECTORS: usize>(strip: &mut Strip, row: usize, count: usize) {
    // SAFETY: the contract is the same.
    unsafe { tile::tiles::<Neon, Pairs, ROWS, VECTORS>(strip, row, count) }
}
