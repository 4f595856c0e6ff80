//! Products in bf16.
//!
//! Two neighbours along the depth share one 32-bit value, the first in the low half. That is the form the hardware
//! takes, and it lets panels, tables and blocking treat a pair as they treat an f32. Sums stay in f32.

use super::Kernels;
use crate::kernels::product::Left;
use crate::vector::{MAX_LANES, Vector};

/// One way of multiplying pairs. Only handed out on a CPU that has it.
pub(crate) struct PairKernels {
    pub name: &'static str,
    /// Its tiles multiply pairs.
    pub kernels: &'static Kernels,
    pub narrow: unsafe fn(&Narrowing),
}

/// Rounds a left side to bf16, with each row's taps one after another.
pub(crate) struct Narrowing {
    pub left: Left,
    /// The values in one tap.
    pub run: usize,
    pub output: *mut u16,
    /// The values in a row, padding included.
    pub depth: usize,
    /// At least [`SLACK`] more than `depth`.
    pub pitch: usize,
}

/// Whole vectors are stored, so a row needs this many values of room after its end.
pub(crate) const SLACK: usize = 2 * MAX_LANES;

/// How a vector type rounds to bf16.
pub(crate) trait Round<V> {
    /// # Safety
    /// `to` must have room for a value per lane.
    unsafe fn store(vector: V, to: *mut u16);
}

/// # Safety
/// The left side must be readable, and the output must have its rows.
#[inline(always)]
pub(crate) unsafe fn narrow<V: Vector, R: Round<V>>(job: &Narrowing) {
    let Narrowing { left, run, output, depth, pitch } = *job;
    for row in 0..left.rows {
        // SAFETY: the caller's promise. What a store spills past its tap is overwritten by the next, or is slack.
        unsafe {
            let to = output.add(row * pitch);
            for tap in 0..left.taps {
                let from = (*left.table.add(tap * left.rows + row)).add(left.offset);
                for index in (0..run).step_by(V::LANES) {
                    R::store(V::load_up_to(from.add(index), run - index), to.add(tap * run + index));
                }
            }
            for index in (left.taps * run..depth).step_by(V::LANES) {
                R::store(V::zero(), to.add(index));
            }
        }
    }
}
