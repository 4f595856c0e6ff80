//! Splits the rows of the left side into digits, and tells which are in doubt.

use super::{DIGITS, FULL_SCALE, HIGHEST_DIGIT, QUAD, Unit, step_values};
use crate::kernels::Rows;
use crate::kernels::lookahead::{Prefetcher, Span};
use crate::kernels::product::Left;
use crate::kernels::unpacked::row_by_columns;
use crate::vector::Vector;

/// The rows whose largest sizes are found together, so that none waits for its own.
pub(crate) const ROWS_AT_ONCE: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct Splitting<'a> {
    pub left: Left,
    /// The values of a tap.
    pub run: usize,
    /// What each step of depth is multiplied by first, in whole steps and with a vector to spare.
    pub scales: &'a [f32],
    /// For each step of depth, 1 if its value counts towards a row's sum, and otherwise 0.
    pub counts: &'a [f32],
    /// Room for [`ROWS_AT_ONCE`] times as many values as there are scales.
    pub spare: *mut f32,
    pub digits: *mut f32,
    /// For each row, what one of its highest digit stands for, or NaN if the row is in doubt.
    pub factors: *mut f32,
    /// Some columns that are summed here in plain f32, each in whole steps and divided by the scales. Then room for each one's sums.
    pub plain: &'a [f32],
    pub plain_sums: *mut f32,
    /// Prefetched evenly over the work.
    pub upcoming: Span,
}

/// In a row's sum, no size counts for more than this share of the largest.
const CAP: f32 = 1.0 / 16.0;

/// A row is in doubt if a few values outweigh the others, whose last bits they would cost, or if it nears the ends of the range.
/// `sum` is that of the sizes, with the largest at full scale.
fn factor_of(peak: f32, sum: f32) -> f32 {
    let is_sure = if peak == 0.0 { sum == 0.0 } else { sum >= FULL_SCALE / 2.0 && (1e-18..1e18).contains(&peak) };
    if is_sure { peak / HIGHEST_DIGIT } else { f32::NAN }
}

/// Puts a row's scaled values side by side in the spare room, and gives the largest size.
#[inline(always)]
unsafe fn gather<V: Vector>(job: &Splitting, row: usize, spare: *mut f32) -> f32 {
    let (Splitting { left, run, .. }, side) = (*job, V::LANES);
    let (scales, mut peaks) = (job.scales.as_ptr(), [V::zero(); QUAD]);
    // SAFETY: see `split_rows`.
    unsafe {
        for tap in 0..left.taps {
            let (from, mut k) = (*left.table.add(tap * left.rows + row), 0);
            macro_rules! take {
                ($peak:expr, $values:expr) => {
                    let position = tap * run + k;
                    let values = $values * V::load(scales.add(position));
                    values.store(spare.add(position));
                    $peak = $peak.max(values.abs());
                    k += side;
                };
            }
            while k + QUAD * side <= run {
                for peak in &mut peaks {
                    take!(*peak, V::load(from.add(k)));
                }
            }
            while k < run {
                take!(peaks[0], V::load_up_to(from.add(k), run - k));
            }
        }
    }
    peaks[0].max(peaks[1]).max(peaks[2].max(peaks[3])).max_lanes()
}

/// # Safety
/// Everything that `job` describes must be valid.
#[inline(always)]
pub(crate) unsafe fn split_rows<V: Vector, U: Unit<V>>(job: &Splitting) {
    // A copy, which no store can be taken to change.
    let job = &{ *job };
    let (side, depth, steps) = (V::LANES, job.left.taps * job.run, job.scales.len() / (QUAD * V::LANES));
    let mut upcoming = Prefetcher::new(job.upcoming, job.left.rows * steps);
    let columns = job.plain.len() / (steps * QUAD * side);
    // Long rows would not stay in the first-level cache together.
    let at_once = if steps > 16 && columns == 0 { 1 } else { ROWS_AT_ONCE };
    let (spare, mut peaks) = (Rows::new(job.spare, job.scales.len()), [0.0; ROWS_AT_ONCE]);
    // SAFETY: the caller's promise.
    unsafe {
        (0..ROWS_AT_ONCE).for_each(|row| spare.at(row, depth).write_bytes(0, job.scales.len() - depth));
        for row in 0..job.left.rows {
            if row & (at_once - 1) == 0 {
                let count = at_once.min(job.left.rows - row);
                for (index, peak) in peaks.iter_mut().enumerate().take(count) {
                    *peak = gather::<V>(job, row + index, spare.at(index, 0));
                }
                for index in 0..columns {
                    let column = job.plain.as_ptr().add(index * steps * QUAD * side);
                    row_by_columns::<V>(column, spare, [count, depth], job.plain_sums.add(index * job.left.rows + row));
                }
            }
            let (peak, from, mut sums) =
                (peaks[row & (at_once - 1)], spare.at(row & (at_once - 1), 0), [V::zero(); QUAD]);
            let scale = V::splat(FULL_SCALE / peak.max(1e-18));
            let to = job.digits.add(row / side * steps * step_values(side) + row % side * side);
            for step in 0..steps {
                let mut values = [V::zero(); QUAD];
                for (index, value) in values.iter_mut().enumerate() {
                    let k = (step * QUAD + index) * side;
                    *value = V::load(from.add(k)) * scale;
                    let size = V::splat(CAP * FULL_SCALE).min(value.abs());
                    sums[index] = size.mul_add(V::load(job.counts.as_ptr().add(k)), sums[index]);
                }
                for (index, digit) in U::split(values).iter().enumerate() {
                    digit.store(to.add((step * DIGITS + index) * side * side));
                }
                upcoming.advance();
            }
            *job.factors.add(row) = factor_of(peak, (sums[0] + sums[1] + (sums[2] + sums[3])).sum_lanes());
        }
    }
}
