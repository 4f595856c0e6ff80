//! A product in bf16.

use std::marker::PhantomData;

use super::finish::{Curve, Walk, visit};
use super::left::Converted;
use super::pipeline::{Finisher, Registers};
use super::sweep::{RESIDENT_STEPS, Sweep};
use super::{Pairs, Side, step_values};
use crate::kernels::lookahead::Span;
use crate::kernels::{Activation, Rows};
use crate::vector::Vector;

/// Converted rows against some strips of columns.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a> {
    pub left: Converted<'a>,
    /// The steps after so many have only `last_pairs`, and then zeros.
    pub whole_steps: usize,
    pub last_pairs: usize,
    /// A row for each strip.
    pub right: Rows,
    pub columns: usize,
    pub bias: Option<*const f32>,
    /// The sums of the passes before.
    pub earlier: Option<Rows>,
    pub residual: Option<Side>,
    pub activation: Activation,
    /// Only without a residual or an activation.
    pub curve: Option<Curve>,
    pub output: Side,
    /// Whether the weights come from afar. While all rows meet one strip, tiles then fetch the next.
    pub is_cold: bool,
    /// Prefetched evenly over the work, or over the last strip of cold weights.
    pub upcoming: Span,
}

/// # Safety
/// Everything that `job` describes must be valid, and the unit claimed.
pub(crate) unsafe fn multiply<V: Vector, U: Registers + Pairs<V>>(job: &Product) {
    let (Product { left, right, columns, .. }, side, step) = (*job, U::SIDE, step_values(U::SIDE));
    let group = if job.is_cold { 1 } else { columns.div_ceil(2 * side) };
    // A convolution's planes, which all its taps read, have the first claim to the cache.
    let is_overlapping = left.overlaps && left.steps.len() > RESIDENT_STEPS;
    let resident = if group == 1 && !is_overlapping { RESIDENT_STEPS } else { 0 };
    let (tile_pitch, after) = (side * side, job.upcoming);
    let sweep = Sweep { left, right, tile_pitch, step_pitch: step, columns, group, after, resident };
    // SAFETY: the contract is the same.
    unsafe { visit::<V, U>(job, OnUnit::<U>(sweep, PhantomData)) }
}

struct OnUnit<'a, U>(Sweep<'a>, PhantomData<U>);

impl<U: Registers> Walk for OnUnit<'_, U> {
    #[inline(always)]
    unsafe fn walk(self, finisher: impl Finisher) {
        // SAFETY: the promise of `multiply`.
        unsafe { self.0.run::<U>(finisher) }
    }
}
