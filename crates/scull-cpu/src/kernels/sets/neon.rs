//! The kernels for NEON.

use std::arch::aarch64::*;
use std::arch::asm;

use crate::kernels::matrix_unit::dots::Dot;
use crate::kernels::matrix_unit::{MatrixKernels, Pairs, matrix_kernels};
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

pub(super) fn detect_bf16() -> Option<&'static MatrixKernels> {
    static KERNELS: MatrixKernels =
        matrix_kernels!("bfdot", Neon, dots: DotProducts, #[target_feature(enable = "neon,bf16")]);
    std::arch::is_aarch64_feature_detected!("bf16").then_some(&KERNELS)
}

struct DotProducts;

impl Dot<Neon> for DotProducts {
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

impl Pairs<Neon> for DotProducts {
    #[inline(always)]
    fn round(first: Neon, second: Neon) -> Neon {
        // SAFETY: as for `add`.
        unsafe { Neon(vreinterpretq_f32_u16(vcombine_u16(rounded(first), rounded(second)))) }
    }

    #[inline(always)]
    fn pair(first: Neon, second: Neon) -> Neon {
        // SAFETY: as for `add`.
        unsafe { Self::round(Neon(vzip1q_f32(first.0, second.0)), Neon(vzip2q_f32(first.0, second.0))) }
    }

    #[inline(always)]
    fn widen(pairs: Neon) -> [Neon; 2] {
        // SAFETY: holding the vector proves that the instructions exist.
        unsafe {
            let (zeros, words) = (vdupq_n_u16(0), vreinterpretq_u16_f32(pairs.0));
            [
                Neon(vreinterpretq_f32_u16(vzip1q_u16(zeros, words))),
                Neon(vreinterpretq_f32_u16(vzip2q_u16(zeros, words))),
            ]
        }
    }
}
