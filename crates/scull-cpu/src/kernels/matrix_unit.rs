//! Products on a matrix unit such as AMX, which multiplies square tiles of bf16 pairs and sums in f32.
//!
//! A tile's side is a vector's lanes. The unit holds two tiles of each side and their four products, and a *step* is the
//! depth of one tile. The right side is laid out as `[strip][step][2][tile]`, where a strip is two tiles' columns. Tables say
//! where the left side's tiles lie, so they may overlap, as a convolution's do.

use super::lookahead::{Prefetcher, Span};
use super::tile::LINE;
use super::{Activation, Rows};
use crate::vector::{MAX_LANES, Vector, prefetch};

/// Only handed out on a CPU that has the unit. Each entry has the contract of the generic function of its name.
pub(crate) struct MatrixKernels {
    pub name: &'static str,
    pub lanes: usize,
    pub multiply: unsafe fn(&Product),
    pub convert: unsafe fn(&Conversion),
    pub pair_rows: unsafe fn(Rows, [usize; 2], Rows),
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
    /// A tile that `streams` should displace nothing from the first-level cache.
    ///
    /// # Safety
    /// A tile must be readable.
    unsafe fn load_left<const ROW: usize>(&mut self, tile: Rows, streams: bool);
    /// # Safety
    /// As above.
    unsafe fn load_right<const COLUMN: usize>(&mut self, tile: *const f32, streams: bool);
    fn add<const ROW: usize, const COLUMN: usize>(&mut self);
    /// # Safety
    /// A tile must be writable.
    unsafe fn store<const ROW: usize, const COLUMN: usize>(&self, to: Rows);

    /// Both vectors' values in order, rounded to bf16.
    fn round(first: V, second: V) -> V;
    /// The same, with their values in turn.
    fn pair(first: V, second: V) -> V;
    /// # Safety
    /// A bf16 for each lane must be readable.
    unsafe fn widen(from: *const f32) -> V;
}

/// The 32-bit values in one step of a strip.
pub(crate) const fn step_values(lanes: usize) -> usize {
    2 * lanes * lanes
}

/// Rounds rows to bf16, and fills their last step with zeros.
#[derive(Clone, Copy)]
pub(crate) struct Conversion {
    pub from: Rows,
    /// Whether they are pairs of bf16 already, in whole steps.
    pub is_narrow: bool,
    pub rows: usize,
    pub depth: usize,
    /// Where the first step goes, and the values from there to the next.
    pub to: Rows,
    pub step_pitch: usize,
}

/// # Safety
/// Both sides must be valid.
#[inline(always)]
pub(crate) unsafe fn convert<V: Vector, U: Unit<V>>(job: &Conversion) {
    let (Conversion { from, is_narrow, rows, depth, to, step_pitch }, width) = (*job, 2 * V::LANES);
    let whole = depth / width;
    for row in 0..rows {
        // SAFETY: the caller's promise.
        unsafe {
            if is_narrow {
                for step in 0..whole {
                    V::load(from.at(row, step * V::LANES)).store(to.at(row, step * step_pitch));
                }
                continue;
            }
            for step in 0..whole {
                let from = from.at(row, step * width);
                U::round(V::load(from), V::load(from.add(V::LANES))).store(to.at(row, step * step_pitch));
            }
            if depth % width > 0 {
                let [first, second] = load_pair::<V>(from.at(row, whole * width), depth % width);
                U::round(first, second).store(to.at(row, whole * step_pitch));
            }
        }
    }
}

/// Makes a right side of a matrix. `to` has a row for each strip.
///
/// # Safety
/// Both sides must be valid.
#[inline(always)]
pub(crate) unsafe fn pair_rows<V: Vector, U: Unit<V>>(from: Rows, [depth, columns]: [usize; 2], to: Rows) {
    let side = V::LANES;
    for pair in 0..depth.div_ceil(2).next_multiple_of(side) {
        for tile in 0..columns.div_ceil(side) {
            let mut rows = [V::zero(); 2];
            // SAFETY: the caller's promise.
            unsafe {
                for (values, row) in rows.iter_mut().zip(2 * pair..depth) {
                    *values = V::load_up_to(from.at(row, tile * side), columns - tile * side);
                }
                U::pair(rows[0], rows[1])
                    .store(to.at(tile / 2, ((pair / side * 2 + tile % 2) * side + pair % side) * side));
            }
        }
    }
}

/// Stands for a row of a tile that belongs to no output.
pub(crate) const NO_ROW: u32 = u32::MAX;

/// A converted left side. Each tile lies at the sum of two offsets.
#[derive(Clone, Copy)]
pub(crate) struct Converted<'a> {
    pub start: *const f32,
    /// From one row of a tile to the next.
    pub pitch: usize,
    pub tiles: &'a [usize],
    pub steps: &'a [usize],
    /// For each row of the tiles, that of the output. They count up by one.
    pub targets: &'a [u32],
}

/// Converted rows against some strips of columns.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a> {
    pub left: Converted<'a>,
    /// A row for each strip.
    pub right: Rows,
    pub columns: usize,
    /// What the sums start from: a bias with a pitch of zero, or the sums so far.
    pub initial: Option<Rows>,
    pub residual: Option<Rows>,
    pub activation: Activation,
    pub output: Rows,
    /// Whether the residual, and the output, are pairs of bf16, in whole strips.
    pub are_narrow: [bool; 2],
    /// Prefetched evenly over the work.
    pub upcoming: Span,
}

/// The steps of a strip that fit the first-level cache.
const RESIDENT_STEPS: usize = 16;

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

/// Takes `ROWS` rows of a square from the stored sums to the output, from its row `target` on.
#[inline(always)]
unsafe fn finish<V: Vector, U: Unit<V>, const ROWS: usize, const IS_NARROW: bool>(
    job: &Product,
    sums: Rows,
    [target, column]: [usize; 2],
    columns: usize,
) {
    let mut values = [[V::zero(); 2]; ROWS];
    // SAFETY: the square lies inside the product.
    unsafe {
        for (row, values) in values.iter_mut().enumerate() {
            *values = [V::load(sums.at(row, 0)), V::load(sums.at(row, V::LANES))];
        }
        macro_rules! add {
            ($rows:expr, $start:ident => $terms:expr) => {
                let rows: Rows = $rows;
                for (row, values) in values.iter_mut().enumerate() {
                    let $start = rows.at(row, 0);
                    let terms: [V; 2] = $terms;
                    *values = [values[0] + terms[0], values[1] + terms[1]];
                }
            };
        }
        match job.initial {
            Some(Rows { start, pitch: 0 }) => {
                add!(Rows::new(start.add(column), 0), start => load_pair(start, columns));
            }
            Some(rows) => {
                add!(rows.skip(target, column), start => load_pair(start, columns));
            }
            None => {}
        }
        match (job.residual, job.are_narrow[0]) {
            (Some(rows), true) => {
                request::<ROWS>(rows.skip(target, column / 2), 1);
                add!(rows.skip(target, column / 2), start => [U::widen(start), U::widen(start.add(V::LANES / 2))]);
            }
            (Some(rows), false) => {
                request::<ROWS>(rows.skip(target, column), 2);
                add!(rows.skip(target, column), start => load_pair(start, columns));
            }
            (None, _) => {}
        }
        job.activation.apply(&mut values);
        let output = job.output.skip(target, column >> u8::from(IS_NARROW));
        request::<ROWS>(output, 2 - usize::from(IS_NARROW));
        for (row, values) in values.iter().enumerate() {
            if IS_NARROW {
                U::round(values[0], values[1]).store(output.at(row, 0));
            } else {
                values[0].store_up_to(output.at(row, 0), columns);
                if columns > V::LANES {
                    values[1].store_up_to(output.at(row, V::LANES), columns - V::LANES);
                }
            }
        }
    }
}

/// Asks for the next strip of rows that have so many cache lines in each. A wide image's rows fall in few sets of the first-level
/// cache, and would push each other out of it.
#[inline(always)]
fn request<const ROWS: usize>(rows: Rows, lines: usize) {
    for row in 0..ROWS {
        for line in lines..2 * lines {
            prefetch(rows.at(row, line * LINE + LINE - 1).cast());
        }
    }
}

/// Finishes the rows of a square from `done` on, up to `until` or a few more, and gives the first that is left.
#[inline(always)]
unsafe fn finish_rows<V: Vector, U: Unit<V>, const IS_NARROW: bool>(
    job: &Product,
    sums: Rows,
    square: Square,
    mut done: usize,
    until: usize,
) -> usize {
    let (targets, width) = (&job.left.targets[square.row..][..square.rows], 2 * V::LANES);
    while done < until.min(square.rows) {
        let (target, sums) = (targets[done], sums.skip(done, 0));
        let (place, has_four) =
            ([target as usize, square.column], targets.get(done + 3) == Some(&target.wrapping_add(3)));
        // SAFETY: only rows that have targets are taken.
        done += unsafe {
            match (has_four, square.columns == width) {
                _ if target == NO_ROW => 1,
                (true, true) => (finish::<V, U, 4, IS_NARROW>(job, sums, place, width), 4).1,
                (true, false) => (finish::<V, U, 4, IS_NARROW>(job, sums, place, square.columns), 4).1,
                (false, _) => (finish::<V, U, 1, IS_NARROW>(job, sums, place, square.columns), 1).1,
            }
        };
    }
    done
}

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
pub(crate) unsafe fn multiply<V: Vector, U: Unit<V>>(job: &Product) {
    // SAFETY: the contract is the same. No store can be taken to change a copy of the job.
    unsafe { if job.are_narrow[1] { squares::<V, U, true>(&{ *job }) } else { squares::<V, U, false>(&{ *job }) } }
}

#[inline(always)]
unsafe fn squares<V: Vector, U: Unit<V>, const IS_NARROW: bool>(job: &Product) {
    #[repr(align(64))]
    struct Stored(std::mem::MaybeUninit<[f32; 4 * MAX_LANES * MAX_LANES]>);
    let (side, step, mut stored) = (V::LANES, step_values(V::LANES), Stored(std::mem::MaybeUninit::uninit()));
    let (sums, mut unit) = (Rows::new(stored.0.as_mut_ptr().cast(), 2 * side), U::default());
    let Converted { start, pitch, tiles, steps, targets } = job.left;
    let counts = [targets.len(), job.columns].map(|count| count.div_ceil(2 * side));
    // What stays in the first-level cache: a convolution's planes, which all its taps read, or else as much of a lone strip as fits.
    let is_overlapping = pitch == side && steps.len() > RESIDENT_STEPS + 2 && steps[1].wrapping_sub(steps[0]) != step;
    let (streams, resident) = if is_overlapping { (false, 0) } else { (job.columns == 2 * side, RESIDENT_STEPS) };
    let mut upcoming = Prefetcher::new(job.upcoming, counts[0] * counts[1] * steps.len());
    let (share, mut earlier) = ((2 * side).div_ceil(steps.len()), Square::default());
    // SAFETY: the caller's promise.
    unsafe {
        for strip in 0..counts[1] {
            for band in 0..counts[0] {
                let (row, column) = (2 * side * band, 2 * side * strip);
                let square = Square {
                    row,
                    rows: (targets.len() - row).min(2 * side),
                    column,
                    columns: (job.columns - column).min(2 * side),
                };
                let shape = [square.rows > side, square.columns > side];
                let left = [0, usize::from(shape[0])].map(|half| start.add(tiles[2 * band + half]));
                let mut done = 0;
                unit.zero();
                for (index, &offset) in steps.iter().enumerate() {
                    add_step::<V, U>(
                        &mut unit,
                        [Rows::new(left[0].add(offset), pitch), Rows::new(left[1].add(offset), pitch)],
                        job.right.at(strip, index * step),
                        shape,
                        [streams, index >= resident],
                    );
                    upcoming.advance();
                    done = finish_rows::<V, U, IS_NARROW>(job, sums, earlier, done, (index + 1) * share);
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
        finish_rows::<V, U, IS_NARROW>(job, sums, earlier, 0, earlier.rows);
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
        unsafe fn convert(job: &Conversion) {
            // SAFETY: the contract is the same.
            unsafe { matrix_unit::convert::<$vector, $unit>(job) }
        }

        #[$attribute]
        unsafe fn pair_rows(from: Rows, size: [usize; 2], to: Rows) {
            // SAFETY: the contract is the same.
            unsafe { matrix_unit::pair_rows::<$vector, $unit>(from, size, to) }
        }

        let lanes = <$vector as $crate::vector::Vector>::LANES;
        MatrixKernels { name: $name, lanes, multiply, convert, pair_rows, hold: $hold }
    }};
}
pub(crate) use matrix_kernels;
