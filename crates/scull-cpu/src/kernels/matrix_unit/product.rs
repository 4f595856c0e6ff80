//! Sums a product a *square* at a time: two tiles of rows by a strip of columns.

use std::marker::PhantomData;

use super::finish::{Curve, Walk, visit};
use super::left::Converted;
use super::pipeline::{Finisher, Pipeline, Registers, Room, Steps};
use super::{Pairs, Side, step_values};
use crate::kernels::lookahead::{Prefetcher, Span};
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

/// The steps of a strip that fit the first-level cache.
const RESIDENT_STEPS: usize = 16;

/// # Safety
/// Everything that `job` describes must be valid, and the unit claimed.
pub(crate) unsafe fn multiply<V: Vector, U: Registers + Pairs<V>>(job: &Product) {
    // SAFETY: the contract is the same.
    unsafe { visit::<V, U>(job, Strips::<U>(job, PhantomData)) }
}

struct Strips<'a, U>(&'a Product<'a>, PhantomData<U>);

impl<U: Registers> Walk for Strips<'_, U> {
    #[inline(always)]
    unsafe fn walk(self, finisher: impl Finisher) {
        // SAFETY: the promise of `multiply`.
        unsafe {
            U::apart(
                #[inline(always)]
                move || self.run(finisher),
            )
        }
    }
}

impl<U: Registers> Strips<'_, U> {
    #[inline(always)]
    unsafe fn run(self, finisher: impl Finisher) {
        let (job, side, step, mut room) = (self.0, U::SIDE, step_values(U::SIDE), Room::EMPTY);
        let Converted { start, pitch, steps: offsets, rows, .. } = job.left;
        let (strips, turns) = (job.columns.div_ceil(2 * side), rows.div_ceil(2 * side) * offsets.len());
        // What stays in the first-level cache: a convolution's planes, which all its taps read, or else as much of a strip as fits.
        let is_overlapping =
            pitch == side && offsets.len() > RESIDENT_STEPS + 2 && offsets[1].wrapping_sub(offsets[0]) != step;
        let steps = Steps {
            left: Rows::new(start, pitch),
            offsets,
            left_streams: !is_overlapping && (job.is_cold || strips == 1),
            tile_pitch: side * side,
            step_pitch: step,
            resident: if is_overlapping { 0 } else { RESIDENT_STEPS },
        };
        let mut pipeline = Pipeline::<U, _>::new(finisher, [offsets.len(), 2 * side], &mut room);
        let mut upcoming = Prefetcher::new(job.upcoming, strips * turns);
        for strip in 0..strips {
            let (right, column) = (job.right.at(strip, 0).cast_const(), 2 * side * strip);
            if job.is_cold {
                let next = Span { start: job.right.at(strip + 1, 0).cast(), bytes: 4 * offsets.len() * step };
                upcoming = Prefetcher::new(if strip + 1 < strips { next } else { job.upcoming }, turns);
            }
            for pair in job.left.pairs(side) {
                // SAFETY: the promise of `multiply`.
                unsafe { pipeline.sum(&steps, pair, (right, column, job.columns - column > side), &mut upcoming) };
            }
        }
        // SAFETY: as above.
        unsafe { pipeline.drain() };
    }
}
