//! The same products on a CPU that has no such unit, with its vector units' dot products of pairs.
//!
//! A few rows by a strip of columns stay in registers. Unlike a unit, they leave out the padding of the depth and the rows that
//! belong to no output.

use std::sync::atomic::{Ordering, compiler_fence};

use super::finish::{Walk, visit};
use super::pipeline::Finisher;
use super::{Pairs, Product, step_values};
use crate::kernels::Rows;
use crate::kernels::lookahead::Prefetcher;
use crate::vector::{MAX_LANES, Vector};

/// With a strip's two vectors, enough sums to hide the latency of a dot product.
const HEIGHT: usize = 8;

/// The rows whose pointers are gathered at a time.
const BATCH: usize = 32 * HEIGHT;

pub(crate) trait Dot<V> {
    /// Adds to each lane of `sum` the products of that lane's two pairs.
    fn add(left: V, right: V, sum: V) -> V;
}

/// [`finish`], compiled apart from the loop that calls it, which then keeps its values in registers.
pub(crate) type Finish = unsafe fn(&Product, *const f32, usize, usize, usize);

/// Finishes `count` rows of a strip's sums, for the output from `target` and `column` on.
///
/// # Safety
/// Those must lie inside the product.
#[inline(always)]
pub(crate) unsafe fn finish<V: Vector, D: Pairs<V>>(
    job: &Product,
    sums: *const f32,
    count: usize,
    target: usize,
    column: usize,
) {
    // SAFETY: the contract is the same.
    unsafe { visit::<V, D>(job, Summed { sums: Rows::new(sums, 2 * V::LANES), count, target, column }) }
}

struct Summed {
    sums: Rows,
    count: usize,
    target: usize,
    column: usize,
}

impl Walk for Summed {
    #[inline(always)]
    unsafe fn walk(self, mut finisher: impl Finisher) {
        // SAFETY: the promise of `finish`.
        unsafe {
            finisher.move_to(self.target, self.column);
            for row in 0..self.count {
                finisher.finish(self.sums.at(row, 0));
            }
        }
    }
}

/// # Safety
/// Everything that `job` describes must be valid.
#[inline(always)]
pub(crate) unsafe fn multiply<V: Vector, D: Dot<V>>(job: &Product, finish: Finish) {
    #[repr(align(64))]
    struct Stored([f32; 2 * HEIGHT * MAX_LANES]);
    let (left, side, mut stored) = (job.left, V::LANES, Stored([0.0; _]));
    let (sums, strips) = (Rows::new(stored.0.as_mut_ptr(), 2 * side), job.columns.div_ceil(2 * side));
    let mut rows = left.runs.iter().flat_map(|run| run.start..run.end.min(left.rows));
    let mut upcoming = Prefetcher::new(job.upcoming, left.rows.div_ceil(HEIGHT) * strips * left.steps.len());
    let (mut table, mut first) = ([left.start; BATCH], 0);
    loop {
        let starts = rows.by_ref().map(|row| left.start.wrapping_add(left.tiles[row / side] + row % side * left.pitch));
        let count = table.iter_mut().zip(starts).map(|(pointer, start)| *pointer = start).count();
        for strip in 0..strips {
            let (column, right, mut done) = (2 * side * strip, job.right.at(strip, 0).cast_const(), 0);
            while done < count {
                // A remainder shares the last full tile's rows, since a short tile waits on its own sums.
                let rest = count - done;
                let height = if rest >= 2 * HEIGHT { HEIGHT } else { rest.div_ceil(rest.div_ceil(HEIGHT)) };
                // SAFETY: the caller's promise; the table has that many rows.
                unsafe {
                    let rows = table.as_ptr().add(done);
                    macro_rules! tiles {
                        ($($height:literal)+) => {
                            match (height, job.columns - column > side) {
                                $(($height, true) => tile::<V, D, $height, 2>(job, rows, right, sums, &mut upcoming),)+
                                $(($height, false) => tile::<V, D, $height, 1>(job, rows, right, sums, &mut upcoming),)+
                                _ => unreachable!("no tile is taller"),
                            }
                        };
                    }
                    tiles!(8 7 6 5 4 3 2 1);
                    finish(job, sums.start, height, first + done, column);
                }
                done += height;
            }
        }
        if count < BATCH {
            return;
        }
        first += BATCH;
    }
}

#[inline(always)]
unsafe fn tile<V: Vector, D: Dot<V>, const ROWS: usize, const VECTORS: usize>(
    job: &Product,
    rows: *const *const f32,
    mut right: *const f32,
    to: Rows,
    upcoming: &mut Prefetcher,
) {
    let (steps, mut sums) = (job.left.steps, [[V::zero(); VECTORS]; ROWS]);
    // SAFETY: see `multiply`.
    unsafe {
        let rows: [*const f32; ROWS] = *rows.cast();
        for (index, &offset) in steps.iter().enumerate() {
            let pairs = if index < job.whole_steps { V::LANES } else { job.last_pairs };
            let (mut pair, end, mut line) = (offset, offset + pairs, right);
            while pair + 4 <= end {
                add::<V, D, ROWS, VECTORS>(&mut sums, &rows, pair, line);
                add::<V, D, ROWS, VECTORS>(&mut sums, &rows, pair + 1, line.add(V::LANES));
                add::<V, D, ROWS, VECTORS>(&mut sums, &rows, pair + 2, line.add(2 * V::LANES));
                add::<V, D, ROWS, VECTORS>(&mut sums, &rows, pair + 3, line.add(3 * V::LANES));
                (pair, line) = (pair + 4, line.add(4 * V::LANES));
            }
            while pair < end {
                add::<V, D, ROWS, VECTORS>(&mut sums, &rows, pair, line);
                (pair, line) = (pair + 1, line.add(V::LANES));
            }
            right = right.wrapping_add(step_values(V::LANES));
            upcoming.advance();
        }
        for (row, sums) in sums.iter().enumerate() {
            for (index, sum) in sums.iter().enumerate() {
                sum.store(to.at(row, index * V::LANES));
            }
        }
    }
}

/// Adds the products of one pair of each row. `line` is that pair's in the first tile of a step.
#[inline(always)]
unsafe fn add<V: Vector, D: Dot<V>, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    rows: &[*const f32; ROWS],
    pair: usize,
    line: *const f32,
) {
    // Loads hoisted from later pairs would push sums out of their registers.
    compiler_fence(Ordering::SeqCst);
    let mut right = [V::zero(); VECTORS];
    // SAFETY: see `multiply`.
    unsafe {
        for (index, vector) in right.iter_mut().enumerate() {
            *vector = V::load(line.add(index * V::LANES * V::LANES));
        }
        for (sums, row) in sums.iter_mut().zip(rows) {
            let left = V::splat(*row.add(pair));
            for (sum, &right) in sums.iter_mut().zip(&right) {
                *sum = D::add(left, right, *sum);
            }
        }
    }
}
