//! Products on a matrix unit such as AMX, which multiplies square tiles of bf16 pairs and sums in f32.
//!
//! A tile's side is a vector's lanes. The unit holds two tiles of each side and their four products, and a *step* is the
//! depth of one tile. Both sides are laid out as `[strip][step][part][2][tile]`, where a strip is two tiles' rows or
//! columns. In bf16 there is one part. An f32 has three, whose sum it is exactly, and the six largest of their products
//! give f32's accuracy.

use super::lookahead::Span;
use super::product::Left;
use super::{Activation, Kernels, Rows};
use crate::vector::{MAX_LANES, Vector, prefetch, prefetch_soon};

/// Only handed out on a CPU that has the unit. Each entry has the contract of the generic function of its name.
pub(crate) struct MatrixKernels {
    pub name: &'static str,
    /// For the plain product on the same weights. Its panels are a strip wide.
    pub plain: &'static Kernels,
    /// For one part, and for three.
    pub multiply: [unsafe fn(&Product); 2],
    pub convert_left: [unsafe fn(&Conversion); 2],
    pub split_right: unsafe fn(Rows, usize, *mut f32),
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
    /// Cuts each lane off after the bits of a bf16.
    fn truncate(vector: V) -> V;
    /// In each lane, the pair of what those cuts leave.
    fn pair(low: V, high: V) -> V;
}

/// The 32-bit values in one step of a strip.
pub(crate) const fn step_values(lanes: usize, parts: usize) -> usize {
    2 * parts * lanes * lanes
}

/// Writes one row of each part's tile. Split pairs hold depths a vector apart, which costs no shuffle on either side.
#[inline(always)]
unsafe fn store_parts<V: Vector, U: Unit<V>, const PARTS: usize>([mut low, mut high]: [V; 2], to: *mut f32) {
    for part in 0..PARTS {
        let pairs = if PARTS == 1 { U::round(low, high) } else { U::pair(low, high) };
        // SAFETY: the caller has room for a step.
        unsafe { pairs.store(to.add(step_values(V::LANES, part))) };
        (low, high) = (low - U::truncate(low), high - U::truncate(high));
    }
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
    /// With three parts, each row's sum of squares is added to this.
    pub energies: *mut f32,
}

/// # Safety
/// The left side must be readable, and the output must have its strips. `start` is a whole number of steps.
#[inline(always)]
pub(crate) unsafe fn convert_left<V: Vector, U: Unit<V>, const PARTS: usize>(job: &Conversion) {
    let Conversion { left, run, start, depth, output, gathered, energies } = *job;
    let (side, step) = (V::LANES, step_values(V::LANES, PARTS));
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
                let (mut tap, mut offset, mut remaining, mut energy) = (first_tap, first_offset, depth, [V::zero(); 2]);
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
                        store_parts::<V, U, PARTS>(values, to);
                        if PARTS > 1 {
                            energy = [values[0].mul_add(values[0], energy[0]), values[1].mul_add(values[1], energy[1])];
                        }
                        (from, to, count) = (from.wrapping_add(2 * side), to.add(step), count.saturating_sub(2 * side));
                    }
                }
                if PARTS > 1 {
                    *energies.add(row) += (energy[0] + energy[1]).sum_lanes();
                }
            }
        }
    }
}

/// Makes a strip in three parts of a plain panel, whose pitch is one or two vectors.
///
/// # Safety
/// The panel must have this depth, and `to` room for the strip.
#[inline(always)]
pub(crate) unsafe fn split_right<V: Vector, U: Unit<V>>(panel: Rows, depth: usize, to: *mut f32) {
    let side = V::LANES;
    for step in 0..depth.div_ceil(2 * side) {
        for line in 0..side {
            let k = 2 * side * step + line;
            for tile in 0..panel.pitch / side {
                // SAFETY: the caller's promise.
                unsafe {
                    let low = if k < depth { V::load(panel.at(k, tile * side)) } else { V::zero() };
                    let high = if k + side < depth { V::load(panel.at(k + side, tile * side)) } else { V::zero() };
                    store_parts::<V, U, 3>(
                        [low, high],
                        to.add(step * step_values(side, 3) + (tile * side + line) * side),
                    );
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
unsafe fn add_step<V: Vector, U: Unit<V>, const PARTS: usize>(
    unit: &mut U,
    [left, right]: [*mut f32; 2],
    [is_tall, is_wide]: [bool; 2],
) {
    let tile = V::LANES * V::LANES;
    macro_rules! products {
        ($left:expr, $right:expr) => {
            let (own, other): (Option<usize>, Option<usize>) = ($left, $right);
            // SAFETY: both sides have this step.
            unsafe {
                if let Some(part) = own {
                    unit.load_left::<0>(left.add(2 * part * tile));
                }
                if let Some(part) = other {
                    unit.load_right::<0>(right.add(2 * part * tile));
                }
                unit.add::<0, 0>();
                if let (Some(part), true) = (other, is_wide) {
                    unit.load_right::<1>(right.add((2 * part + 1) * tile));
                }
                if is_wide {
                    unit.add::<0, 1>();
                }
                if let (Some(part), true) = (own, is_tall) {
                    unit.load_left::<1>(left.add((2 * part + 1) * tile));
                }
                if is_tall {
                    unit.add::<1, 0>();
                    if is_wide {
                        unit.add::<1, 1>();
                    }
                }
            }
        };
    }
    if PARTS == 1 {
        products!(Some(0), Some(0));
        return;
    }
    // Each but one keeps a side of the one before.
    products!(Some(0), Some(2));
    products!(None, Some(1));
    products!(Some(1), None);
    products!(None, Some(0));
    products!(Some(2), None);
    products!(Some(0), None);
}

/// While the unit sums one square, the vector units finish the one before.
///
/// # Safety
/// Everything that `job` describes must be valid, and the unit claimed.
#[inline(always)]
pub(crate) unsafe fn multiply<V: Vector, U: Unit<V>, const PARTS: usize>(job: &Product) {
    #[repr(align(64))]
    struct Stored(std::mem::MaybeUninit<[f32; 4 * MAX_LANES * MAX_LANES]>);
    let (side, step, mut stored) = (V::LANES, step_values(V::LANES, PARTS), Stored(std::mem::MaybeUninit::uninit()));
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
                    add_step::<V, U, PARTS>(&mut unit, sides, shape);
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

/// Defines a table, compiling its kernels under the given attribute. `$table` has the vector's plain kernels.
macro_rules! matrix_kernels {
    ($name:literal, $vector:ty, $unit:ty, #[$attribute:meta], $table:ident, $hold:expr) => {{
        use $crate::kernels::matrix_unit::{self, Conversion, MatrixKernels, Product};
        use $crate::kernels::{Kernels, Rows, tile};

        #[$attribute]
        unsafe fn multiply<const PARTS: usize>(job: &Product) {
            // SAFETY: the contract is the same.
            unsafe { matrix_unit::multiply::<$vector, $unit, PARTS>(job) }
        }

        #[$attribute]
        unsafe fn convert_left<const PARTS: usize>(job: &Conversion) {
            // SAFETY: the contract is the same.
            unsafe { matrix_unit::convert_left::<$vector, $unit, PARTS>(job) }
        }

        #[$attribute]
        unsafe fn split_right(panel: Rows, depth: usize, to: *mut f32) {
            // SAFETY: the contract is the same.
            unsafe { matrix_unit::split_right::<$vector, $unit>(panel, depth, to) }
        }

        #[$attribute]
        unsafe fn streaming(strip: &mut tile::Strip, row: usize, _: usize) {
            // SAFETY: the contract is the same.
            unsafe { tile::streaming::<$vector, { tile::STREAMS * 2 }>(strip, row) }
        }

        static PLAIN: Kernels = Kernels {
            panel_vectors: 2,
            tiles: &[$table.tiles[0], $table.tiles[1]],
            streaming: Some(streaming),
            ..$table
        };
        MatrixKernels {
            name: $name,
            plain: &PLAIN,
            multiply: [multiply::<1>, multiply::<3>],
            convert_left: [convert_left::<1>, convert_left::<3>],
            split_right,
            hold: $hold,
        }
    }};
}
pub(crate) use matrix_kernels;
