//! Products on a matrix unit such as AMX, which multiplies square tiles of bf16 pairs and sums in f32.
//!
//! A tile's side is a vector's lanes. The unit holds two tiles of each side and their four products, and a *step* is the
//! depth of one tile. Both sides are laid out as `[strip][step][2][tile]`, where a strip is two tiles' rows or columns.

use super::lookahead::Span;
use super::product::Left;
use super::{Activation, Rows};
use crate::vector::{MAX_LANES, Vector, prefetch, prefetch_soon};

/// Only handed out on a CPU that has the unit. Each entry has the contract of the generic function of its name.
pub(crate) struct MatrixKernels {
    pub name: &'static str,
    pub lanes: usize,
    pub multiply: unsafe fn(&Product),
    pub convert_left: unsafe fn(&Conversion),
    /// Called with true before a thread uses the unit, and with false after.
    pub hold: unsafe fn(bool),
}

/// Lets this thread use the unit until it is dropped.
pub(crate) struct Claim(unsafe fn(bool));

impl Claim {
    /// # Safety
    /// `hold` must come from a table of kernels.
    pub unsafe fn new(hold: unsafe fn(bool)) -> Self {
        // SAFETY: the table proves that the CPU has the unit.
        unsafe { hold(true) };
        Self(hold)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // SAFETY: as above.
        unsafe { (self.0)(false) };
    }
}

pub(crate) trait Unit<V: Vector>: Default {
    fn zero(&mut self);
    /// # Safety
    /// A tile must be readable.
    unsafe fn load_left<const ROW: usize>(&mut self, tile: *const f32);
    /// # Safety
    /// As above.
    unsafe fn load_right<const COLUMN: usize>(&mut self, tile: *const f32);
    fn add<const ROW: usize, const COLUMN: usize>(&mut self);
    /// # Safety
    /// A tile must be writable.
    unsafe fn store<const ROW: usize, const COLUMN: usize>(&self, to: Rows);

    /// Both vectors' values in order, rounded to bf16.
    fn round(first: V, second: V) -> V;
}

/// The 32-bit values in one step of a strip.
pub(crate) const fn step_values(lanes: usize) -> usize {
    2 * lanes * lanes
}

/// Some of the depth of a left side.
pub(crate) struct Conversion {
    pub left: Left,
    /// The values in one tap.
    pub run: usize,
    pub start: usize,
    pub depth: usize,
    /// A row for each strip.
    pub output: Rows,
    /// Room for a tile's rows, each with all its taps and a vector more.
    pub gathered: Rows,
}

/// # Safety
/// The left side must be readable, and the output must have its strips. `start` is a whole number of steps.
#[inline(always)]
pub(crate) unsafe fn convert_left<V: Vector, U: Unit<V>>(job: &Conversion) {
    let Conversion { left, run, start, depth, output, gathered } = *job;
    let (side, step) = (V::LANES, step_values(V::LANES));
    let is_direct = left.taps == 1 || run.is_multiple_of(2 * side);
    // SAFETY: the caller's promise. What a store spills past a gathered tap is overwritten by the next, or is slack.
    unsafe {
        let tap_of = |row: usize, tap: usize| (*left.table.add(tap * left.rows + row)).add(left.offset);
        let (first_tap, first_offset) = if is_direct { (start / run, start % run) } else { (0, start) };
        for tile in 0..left.rows.div_ceil(side) {
            let rows = tile * side..left.rows.min((tile + 1) * side);
            for row in rows.clone().filter(|_| !is_direct) {
                for tap in 0..left.taps {
                    let (from, to) = (tap_of(row, tap), gathered.at(row % side, tap * run));
                    let mut index = 0;
                    while index < run {
                        V::load_up_to(from.add(index), run - index).store(to.add(index));
                        index += side;
                    }
                }
            }
            for row in rows {
                let mut to = output.at(tile / 2, (tile % 2 * side + row % side) * side);
                let (mut tap, mut offset, mut remaining) = (first_tap, first_offset, depth);
                while remaining > 0 {
                    let whole = if is_direct { tap_of(row, tap) } else { gathered.at(row % side, 0).cast_const() };
                    let mut count = if is_direct { remaining.min(run - offset) } else { remaining };
                    let mut from = whole.add(offset);
                    (tap, offset, remaining) = (tap + 1, 0, remaining - count);
                    while count > 0 {
                        let values = if count >= 2 * side {
                            [V::load(from), V::load(from.add(side))]
                        } else {
                            let high =
                                if count > side { V::load_partial(from.add(side), count - side) } else { V::zero() };
                            [V::load_up_to(from, count), high]
                        };
                        U::round(values[0], values[1]).store(to);
                        (from, to, count) = (from.wrapping_add(2 * side), to.add(step), count.saturating_sub(2 * side));
                    }
                }
            }
        }
    }
}

/// Converted rows against some strips of columns.
pub(crate) struct Product {
    /// Both sides have a row for each strip.
    pub left: Rows,
    pub rows: usize,
    pub steps: usize,
    pub right: Rows,
    pub columns: usize,
    /// What the sums start from: a bias with a pitch of zero, or the sums so far.
    pub initial: Option<Rows>,
    pub residual: Option<Rows>,
    pub activation: Activation,
    pub output: Rows,
    /// Prefetched evenly over the work.
    pub upcoming: Span,
}

/// The part of the output that four tiles of sums cover.
#[derive(Clone, Copy, Default)]
struct Square {
    row: usize,
    rows: usize,
    column: usize,
    columns: usize,
}

#[inline(always)]
unsafe fn load_pair<V: Vector>(from: *const f32, columns: usize) -> [V; 2] {
    // SAFETY: the caller has that many values.
    unsafe {
        let second = if columns > V::LANES { V::load_up_to(from.add(V::LANES), columns - V::LANES) } else { V::zero() };
        [V::load_up_to(from, columns), second]
    }
}

/// Takes `ROWS` rows of a square, from its row `first` on, from the stored sums to the output.
#[inline(always)]
unsafe fn finish<V: Vector, const ROWS: usize>(
    job: &Product,
    sums: Rows,
    square: Square,
    first: usize,
    columns: usize,
) {
    let mut values = [[V::zero(); 2]; ROWS];
    // SAFETY: the square lies inside the product.
    unsafe {
        for (row, values) in values.iter_mut().enumerate() {
            *values = [V::load(sums.at(first + row, 0)), V::load(sums.at(first + row, V::LANES))];
        }
        macro_rules! add {
            ($rows:expr) => {
                if let Some(rows) = $rows {
                    for (row, values) in values.iter_mut().enumerate() {
                        let terms = load_pair::<V>(rows.at(square.row + first + row, square.column), columns);
                        *values = [values[0] + terms[0], values[1] + terms[1]];
                    }
                }
            };
        }
        add!(job.initial);
        add!(job.residual);
        job.activation.apply(&mut values);
        for (row, values) in values.iter().enumerate() {
            let to = job.output.at(square.row + first + row, square.column);
            values[0].store_up_to(to, columns);
            if columns > V::LANES {
                values[1].store_up_to(to.add(V::LANES), columns - V::LANES);
            }
        }
    }
}

/// Finishes the rows of a square from `done` on, up to `until` or a few more, and gives the first that is left.
#[inline(always)]
unsafe fn finish_rows<V: Vector>(job: &Product, sums: Rows, square: Square, mut done: usize, until: usize) -> usize {
    while done < until.min(square.rows) {
        // SAFETY: no more rows are taken than are left.
        done += unsafe {
            match (square.rows - done >= 4, square.columns == 2 * V::LANES) {
                (true, true) => (finish::<V, 4>(job, sums, square, done, 2 * V::LANES), 4).1,
                (true, false) => (finish::<V, 4>(job, sums, square, done, square.columns), 4).1,
                (false, _) => (finish::<V, 1>(job, sums, square, done, square.columns), 1).1,
            }
        };
    }
    done
}

/// Adds one step's products. A tile is loaded anew only after its last use, since the unit has no spare registers.
#[inline(always)]
unsafe fn add_step<V: Vector, U: Unit<V>>(unit: &mut U, [left, right]: [*mut f32; 2], [is_tall, is_wide]: [bool; 2]) {
    let tile = V::LANES * V::LANES;
    // SAFETY: both sides have this step.
    unsafe {
        unit.load_left::<0>(left);
        unit.load_right::<0>(right);
        unit.add::<0, 0>();
        if is_wide {
            unit.load_right::<1>(right.add(tile));
            unit.add::<0, 1>();
        }
        if is_tall {
            unit.load_left::<1>(left.add(tile));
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
pub(crate) unsafe fn multiply<V: Vector, U: Unit<V>>(job: &Product) {
    #[repr(align(64))]
    struct Stored(std::mem::MaybeUninit<[f32; 4 * MAX_LANES * MAX_LANES]>);
    let (side, step, mut stored) = (V::LANES, step_values(V::LANES), Stored(std::mem::MaybeUninit::uninit()));
    let (sums, mut unit) = (Rows::new(stored.0.as_mut_ptr().cast(), 2 * side), U::default());
    let counts = [job.rows, job.columns].map(|count| count.div_ceil(2 * side));
    let lines = job.upcoming.bytes.div_ceil(64 * counts[0] * counts[1] * job.steps);
    let (share, mut upcoming, mut earlier) = ((2 * side).div_ceil(job.steps), job.upcoming.start, Square::default());
    // SAFETY: the caller's promise.
    unsafe {
        for strip in 0..counts[1] {
            for band in 0..counts[0] {
                let (row, column) = (2 * side * band, 2 * side * strip);
                let square = Square {
                    row,
                    rows: (job.rows - row).min(2 * side),
                    column,
                    columns: (job.columns - column).min(2 * side),
                };
                let shape = [square.rows > side, square.columns > side];
                let (mut sides, mut done) = ([job.left.at(band, 0), job.right.at(strip, 0)], 0);
                unit.zero();
                for index in 0..job.steps {
                    add_step::<V, U>(&mut unit, sides, shape);
                    sides = [sides[0].add(step), sides[1].add(step)];
                    for _ in 0..lines {
                        prefetch(upcoming);
                        upcoming = upcoming.wrapping_add(64);
                    }
                    for row in row + index * share..row + square.rows.min((index + 1) * share) {
                        for rows in [Some(job.output), job.residual].into_iter().flatten() {
                            prefetch_soon(rows.at(row, column).cast());
                            prefetch_soon(rows.at(row, column + square.columns - 1).cast());
                        }
                    }
                    done = finish_rows::<V>(job, sums, earlier, done, (index + 1) * share);
                }
                unit.store::<0, 0>(sums);
                unit.store::<0, 1>(sums.skip(0, side));
                if shape[0] {
                    unit.store::<1, 0>(sums.skip(side, 0));
                    unit.store::<1, 1>(sums.skip(side, side));
                }
                earlier = square;
            }
        }
        finish_rows::<V>(job, sums, earlier, 0, earlier.rows);
    }
}

/// Defines a table, compiling its kernels under the given attribute.
macro_rules! matrix_kernels {
    ($name:literal, $vector:ty, $unit:ty, #[$attribute:meta], $hold:expr) => {{
        use $crate::kernels::matrix_unit::{self, Conversion, MatrixKernels, Product};

        #[$attribute]
        unsafe fn multiply(job: &Product) {
            // SAFETY: the contract is the same.
            unsafe { matrix_unit::multiply::<$vector, $unit>(job) }
        }

        #[$attribute]
        unsafe fn convert_left(job: &Conversion) {
            // SAFETY: the contract is the same.
            unsafe { matrix_unit::convert_left::<$vector, $unit>(job) }
        }

        let lanes = <$vector as $crate::vector::Vector>::LANES;
        MatrixKernels { name: $name, lanes, multiply, convert_left, hold: $hold }
    }};
}
pub(crate) use matrix_kernels;
