//! Sums a product a *square* at a time: two tiles of rows by a strip of columns.

use super::finish::{Curve, Finish};
use super::left::{Converted, Pending};
use super::{Side, Unit, step_values};
use crate::kernels::lookahead::{Prefetcher, Span};
use crate::kernels::{Activation, Rows};
use crate::vector::{MAX_LANES, Vector};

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
    /// What the sums start from: a bias with a pitch of zero, or the sums so far.
    pub initial: Option<Rows>,
    pub residual: Option<Side>,
    pub activation: Activation,
    /// Only without a residual or an activation.
    pub curve: Option<Curve>,
    pub output: Side,
    /// Prefetched evenly over the work.
    pub upcoming: Span,
}

/// The steps of a strip that fit the first-level cache.
const RESIDENT_STEPS: usize = 16;

/// Adds one step's products. A tile is loaded anew only after its last use, since the unit has no spare registers.
#[inline(always)]
unsafe fn add_step<V: Vector, U: Unit<V>>(
    unit: &mut U,
    left: [Rows; 2],
    right: *const f32,
    [is_tall, is_wide]: [bool; 2],
    [streams, right_streams]: [bool; 2],
) {
    let tile = V::LANES * V::LANES;
    // SAFETY: both sides have this step.
    unsafe {
        unit.load_left::<0>(left[0], streams);
        unit.load_right::<0>(right, right_streams);
        unit.add::<0, 0>();
        if is_wide {
            unit.load_right::<1>(right.add(tile), right_streams);
            unit.add::<0, 1>();
        }
        if is_tall {
            unit.load_left::<1>(left[1], streams);
            unit.add::<1, 0>();
            if is_wide {
                unit.add::<1, 1>();
            }
        }
    }
}

/// While the unit sums one square, the vector units finish the one before.
///
/// # Safety
/// Everything that `job` describes must be valid, and the unit claimed.
#[inline(always)]
pub(crate) unsafe fn multiply<V: Vector, U: Unit<V>>(job: &Product, finish: Finish) {
    #[repr(align(64))]
    struct Stored(std::mem::MaybeUninit<[f32; 4 * MAX_LANES * MAX_LANES]>);
    let (side, step, mut stored) = (V::LANES, step_values(V::LANES), Stored(std::mem::MaybeUninit::uninit()));
    let (sums, mut unit) = (Rows::new(stored.0.as_mut_ptr().cast(), 2 * side), U::default());
    let Converted { start, pitch, steps, rows, .. } = job.left;
    let counts = [rows, job.columns].map(|count| count.div_ceil(2 * side));
    // What stays in the first-level cache: a convolution's planes, which all its taps read, or else as much of a lone strip as fits.
    let is_overlapping = pitch == side && steps.len() > RESIDENT_STEPS + 2 && steps[1].wrapping_sub(steps[0]) != step;
    let (streams, resident) = if is_overlapping { (false, 0) } else { (job.columns == 2 * side, RESIDENT_STEPS) };
    let mut upcoming = Prefetcher::new(job.upcoming, counts[0] * counts[1] * steps.len());
    // A turn of finishing costs as many instructions as eight of its rows.
    let turn = steps.len().div_ceil(if steps.len() < 16 { 2 } else { 4 });
    let (share, mut earlier) = ((2 * side).div_ceil(steps.len().div_ceil(turn)), (Pending::default(), 0));
    // SAFETY: the caller's promise. Only rows that were stored are finished.
    unsafe {
        macro_rules! finish {
            ($until:expr) => {
                while let Some(run) = earlier.0.take($until) {
                    finish(job, sums.at(run.start, 0), run.end - run.start, run.target, earlier.1);
                }
            };
        }
        for strip in 0..counts[1] {
            let (column, first) = (2 * side * strip, job.right.at(strip, 0).cast_const());
            let streaming = first.wrapping_add(resident * step);
            for pair in job.left.pairs(side) {
                let shape = [pair.is_tall, job.columns - column > side];
                let (left, mut right, mut done) = (pair.tiles.map(|tile| Rows::new(start.add(tile), pitch)), first, 0);
                unit.zero();
                for steps in steps.chunks(turn) {
                    macro_rules! sum {
                        ($shape:expr, $streams:expr) => {
                            for &offset in steps {
                                let left = [left[0].skip(0, offset), left[1].skip(0, offset)];
                                add_step::<V, U>(&mut unit, left, right, $shape, [$streams, right >= streaming]);
                                right = right.wrapping_add(step);
                                upcoming.advance();
                            }
                        };
                    }
                    match (shape, streams) {
                        ([true, true], false) => sum!([true; 2], false),
                        ([true, true], true) => sum!([true; 2], true),
                        _ => sum!(shape, streams),
                    }
                    done += share;
                    finish!(done);
                }
                unit.store::<0, 0>(sums);
                unit.store::<0, 1>(sums.skip(0, side));
                if shape[0] {
                    unit.store::<1, 0>(sums.skip(side, 0));
                    unit.store::<1, 1>(sums.skip(side, side));
                }
                earlier = (pair.pending, column);
            }
        }
        finish!(2 * side);
    }
}
