//! Products on a matrix unit such as AMX, which multiplies square tiles of bf16 pairs and sums in f32.
//!
//! A tile's side is a vector's lanes. The unit holds two tiles of each side and their four products, and a *step* is the
//! depth of one tile. The right side is laid out as `[strip][step][2][tile]`, where a strip is two tiles' columns. Tables say
//! where the left side's tiles lie, so they may overlap, as a convolution's do. Where a CPU has only dot products of
//! pairs, [`dots`] stands in for the unit.

pub(crate) mod convert;
pub(crate) mod dots;
pub(crate) mod emulated;
pub(crate) mod finish;
mod left;
pub(crate) mod pipeline;
pub(crate) mod pool;
pub(crate) mod product;
pub(crate) mod sweep;

pub(crate) use convert::Conversion;
pub(crate) use left::{Converted, Kept, Offsets, Run};
pub(crate) use product::Product;

use super::Rows;
use super::window::WindowRun;

/// Only handed out on a CPU that has the unit. Each entry has the contract of the generic function of its name.
pub(crate) struct MatrixKernels {
    pub name: &'static str,
    pub lanes: usize,
    /// Unset for [`dots`], which take any rows as they lie.
    pub has_tiles: bool,
    pub multiply: unsafe fn(&Product),
    pub convert: unsafe fn(&Conversion),
    pub pair_rows: unsafe fn(Rows, [usize; 2], Rows),
    pub pool: unsafe fn(&WindowRun),
    /// Called with true before a thread uses the unit, and with false after.
    pub hold: unsafe fn(bool),
}

impl MatrixKernels {
    /// The multiplications that it does in the time of a vector instruction.
    pub fn density(&self) -> usize {
        if self.has_tiles { 180 } else { 2 * self.lanes }
    }
}

/// Rows whose columns lie a strip at a time, as f32 or as pairs of bf16.
#[derive(Clone, Copy)]
pub(crate) struct Side {
    /// Those of the first strip, and the values from there to the next.
    pub rows: Rows,
    pub strip_pitch: usize,
    /// Then its strips are whole.
    pub is_narrow: bool,
}

impl Side {
    /// Plain rows of f32, for a unit of so many lanes.
    pub fn wide(rows: Rows, lanes: usize) -> Self {
        Self { rows, strip_pitch: 2 * lanes, is_narrow: false }
    }

    #[inline(always)]
    pub fn skip(self, rows: usize, strips: usize) -> Self {
        Self { rows: self.rows.skip(rows, strips * self.strip_pitch), ..self }
    }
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

    pub fn is_of(&self, hold: unsafe fn(bool)) -> bool {
        std::ptr::fn_addr_eq(self.0, hold)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // SAFETY: as above.
        unsafe { (self.0)(false) };
    }
}

/// Two neighbours in bf16 share one lane, the first in the low half.
pub(crate) trait Pairs<V> {
    /// Both vectors' values in order, rounded to bf16.
    fn round(first: V, second: V) -> V;
    /// The same, with their values in turn.
    fn pair(first: V, second: V) -> V;
    /// The reverse of [`Self::round`].
    fn widen(pairs: V) -> [V; 2];
}

/// The 32-bit values in one step of a strip.
pub(crate) const fn step_values(lanes: usize) -> usize {
    2 * lanes * lanes
}

/// Defines a table, compiling its kernels under the given attribute.
macro_rules! matrix_kernels {
    ($name:literal, $vector:ty, dots: $unit:ty, #[$attribute:meta]) => {{
        use $crate::kernels::matrix_unit::{Product, dots};

        #[$attribute]
        unsafe fn multiply(job: &Product) {
            // SAFETY: the contract is the same. Hidden from the compiler, the function stays a call.
            unsafe { dots::multiply::<$vector, $unit>(job, std::hint::black_box(finish)) }
        }

        #[$attribute]
        unsafe fn finish(job: &Product, sums: *const f32, count: usize, target: usize, column: usize) {
            // SAFETY: the contract is the same.
            unsafe { dots::finish::<$vector, $unit>(job, sums, count, target, column) }
        }

        matrix_kernels!(@ $name, $vector, $unit, #[$attribute], multiply, false, |_| ())
    }};
    ($name:literal, $vector:ty, tiles: $unit:ty, #[$attribute:meta], $hold:expr) => {{
        let multiply = $crate::kernels::matrix_unit::product::multiply::<$vector, $unit>;
        matrix_kernels!(@ $name, $vector, $unit, #[$attribute], multiply, true, $hold)
    }};
    (@ $name:literal, $vector:ty, $unit:ty, #[$attribute:meta], $multiply:ident, $has_tiles:literal, $hold:expr) => {{
        use $crate::kernels::Rows;
        use $crate::kernels::matrix_unit::{self, Conversion, MatrixKernels};

        #[$attribute]
        unsafe fn convert(job: &Conversion) {
            // SAFETY: the contract is the same.
            unsafe { matrix_unit::convert::convert::<$vector, $unit>(job) }
        }

        #[$attribute]
        unsafe fn pair_rows(from: Rows, size: [usize; 2], to: Rows) {
            // SAFETY: the contract is the same.
            unsafe { matrix_unit::convert::pair_rows::<$vector, $unit>(from, size, to) }
        }

        #[$attribute]
        unsafe fn pool(run: &$crate::kernels::window::WindowRun) {
            // SAFETY: the contract is the same.
            unsafe { matrix_unit::pool::pool::<{ 2 * LANES }>(run) }
        }

        const LANES: usize = <$vector as $crate::vector::Vector>::LANES;
        MatrixKernels { name: $name, lanes: LANES, has_tiles: $has_tiles, multiply: $multiply, convert, pair_rows, pool, hold: $hold }
    }};
}
pub(crate) use matrix_kernels;
