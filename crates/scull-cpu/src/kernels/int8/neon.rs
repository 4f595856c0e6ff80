//! Integer products on Arm: with `sdot`, and with i8mm's `usmmla`.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::depthwise::PairLanes;
use super::tile::{LINE, Lanes};
use super::{GROUP, IntegerKernels, PANEL, Strip, integer_kernels};
use crate::vector::prefetch;

integer_kernels!(
    SIGNED, "dotprod", #[target_feature(enable = "neon,dotprod")], Quarters, [6, 1],
    density: 16, narrow: None, look_up: look_up
);

pub(super) fn detect_dot() -> Option<&'static IntegerKernels> {
    // `sdot` takes both sides as signed.
    static KERNELS: IntegerKernels = IntegerKernels { left_offset: 128, ..SIGNED };
    is_aarch64_feature_detected!("dotprod").then_some(&KERNELS)
}

pub(super) fn detect_i8mm() -> Option<&'static IntegerKernels> {
    static KERNELS: IntegerKernels = IntegerKernels { name: "i8mm", density: 28, quad_multiple: 2, multiply, ..SIGNED };
    detect_dot().filter(|_| is_aarch64_feature_detected!("i8mm")).map(|_| &KERNELS)
}

/// A panel's columns, four in each register.
#[derive(Clone, Copy)]
struct Quarters([int32x4_t; 4]);

#[inline]
#[target_feature(enable = "neon,dotprod")]
fn add_dot(mut sums: int32x4_t, left: int32x4_t, weights: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) left, in(vreg) weights, options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

impl Lanes for Quarters {
    #[inline(always)]
    unsafe fn load(from: *const i32) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { from.cast::<[int32x4_t; 4]>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut i32) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<[int32x4_t; 4]>().write_unaligned(self.0) }
    }

    #[inline(always)]
    fn add_products(mut self, left: u32, weights: Self) -> Self {
        // SAFETY: the type is only used in functions compiled for, and called on, its instruction set.
        unsafe {
            let signed = vdupq_n_s32((left ^ 0x8080_8080) as i32);
            for quarter in 0..4 {
                self.0[quarter] = add_dot(self.0[quarter], signed, weights.0[quarter]);
            }
        }
        self
    }
}

impl PairLanes for Quarters {
    #[inline(always)]
    fn pairs(bytes: [[u8; PANEL]; 2], flip: u8, zero: u8) -> Self {
        // SAFETY: as for `add_products`, and the loads read the arrays.
        unsafe {
            let [a, b] = bytes.map(|own| veorq_u8(vld1q_u8(own.as_ptr()), vdupq_n_u8(flip)));
            let (low, high) = (vzip1q_u8(a, b), vzip2q_u8(a, b));
            let halves = [vget_low_u8(low), vget_high_u8(low), vget_low_u8(high), vget_high_u8(high)];
            Self(halves.map(|own| vreinterpretq_s32_u16(vsubl_u8(own, vdup_n_u8(zero)))))
        }
    }

    #[inline(always)]
    fn add_pair_products(mut self, values: Self, weights: Self) -> Self {
        for quarter in 0..4 {
            // SAFETY: as for `add_products`.
            unsafe {
                let (x, w) = (vreinterpretq_s16_s32(values.0[quarter]), vreinterpretq_s16_s32(weights.0[quarter]));
                let pairs = vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(w)), vmull_high_s16(x, w));
                self.0[quarter] = vaddq_s32(self.0[quarter], pairs);
            }
        }
        self
    }
}

/// Each quarter of the table answers for the indices in its range.
unsafe fn look_up(table: &[u8; 256], from: &[u8], to: &mut [u8]) {
    let ((runs, rest), (targets, last)) = (from.as_chunks::<16>(), to.as_chunks_mut::<16>());
    // SAFETY: NEON is part of every 64-bit Arm, and each access covers one array.
    unsafe {
        let quarters = [0, 64, 128, 192].map(|start| (vdupq_n_u8(start), vld1q_u8_x4(table[start.into()..].as_ptr())));
        for (run, target) in runs.iter().zip(targets) {
            let indices = vld1q_u8(run.as_ptr());
            let found =
                quarters.iter().fold(indices, |found, &(start, own)| vqtbx4q_u8(found, own, vsubq_u8(indices, start)));
            vst1q_u8(target.as_mut_ptr(), found);
        }
    }
    super::bytes::look_up(table, rest, last);
}

/// Adds to two rows by two columns the products of their two quads.
#[inline]
#[target_feature(enable = "neon,i8mm")]
fn add_square(mut sums: int32x4_t, left: uint8x16_t, weights: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!("usmmla {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) left, in(vreg) weights, options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

#[target_feature(enable = "neon,i8mm")]
unsafe fn multiply(strip: &Strip) {
    for panel in 0..strip.panels {
        let mut row = 0;
        while row < strip.left.rows {
            // SAFETY: the strip is valid, and has room for an even number of rows.
            row += unsafe {
                if strip.left.rows - row > 4 { tile::<3>(strip, row, panel) } else { tile::<1>(strip, row, panel) }
            };
        }
    }
}

/// So many pairs of rows against one panel. Gives the rows.
#[inline]
#[target_feature(enable = "neon,i8mm")]
unsafe fn tile<const PAIRS: usize>(strip: &Strip, row: usize, panel: usize) -> usize {
    let (pitch, mut sums) = (strip.left.pitch, [[vdupq_n_s32(0); PANEL / 2]; PAIRS]);
    // SAFETY: the tile lies inside the strip, whose quads come in pairs.
    unsafe {
        let (left, weights) = (strip.left.start.add(row * pitch), strip.weights.add(panel * strip.quads * LINE));
        for quad in (0..strip.quads).step_by(2) {
            prefetch(weights.wrapping_add((strip.quads + quad + row / 2 % 2) * LINE).cast());
            let mut rows = [vdupq_n_u8(0); PAIRS];
            for (pair, rows) in rows.iter_mut().enumerate() {
                let first = left.add(2 * pair * pitch + 4 * quad);
                *rows = vcombine_u8(vld1_u8(first), vld1_u8(first.add(pitch)));
            }
            for quarter in 0..4 {
                let at = weights.add(quad * LINE + 16 * quarter);
                let (first, second) = (vld1q_s32(at.cast()), vld1q_s32(at.add(LINE).cast()));
                let columns = [vzip1q_s32(first, second), vzip2q_s32(first, second)];
                for (sums, &rows) in sums.iter_mut().zip(&rows) {
                    sums[2 * quarter] = add_square(sums[2 * quarter], rows, columns[0]);
                    sums[2 * quarter + 1] = add_square(sums[2 * quarter + 1], rows, columns[1]);
                }
            }
        }
        for (pair, sums) in sums.iter().enumerate() {
            for quarter in 0..4 {
                let (column, [a, b]) = (panel * PANEL + 4 * quarter, [sums[2 * quarter], sums[2 * quarter + 1]]);
                let (initial, to) =
                    (vld1q_s32(strip.initial.as_ptr().add(column)), strip.sums.add((row + 2 * pair) * GROUP + column));
                vst1q_s32(to, vaddq_s32(initial, vcombine_s32(vget_low_s32(a), vget_low_s32(b))));
                vst1q_s32(to.add(GROUP), vaddq_s32(initial, vcombine_s32(vget_high_s32(a), vget_high_s32(b))));
            }
        }
    }
    2 * PAIRS
}
