//! Products in f32 on a matrix unit that multiplies bytes, as AMX does.
//!
//! Each row of the left side and each column of the right is scaled to whole numbers of 24 bits, which are written as three
//! signed bytes: their *digits*. The unit sums products of digits exactly, in one tile for each of four *places*. Only the
//! product of the two lowest digits is left out.
//!
//! A tile's side is a vector's lanes, and a *step* is four vectors of depth. A lane's four bytes come one from each of them.
//! Both sides are laid out as `[tile of rows, or panel of columns][step][digit][tile]`.

mod left;
mod product;

pub(crate) use self::left::{ROWS_AT_ONCE, Splitting, split_rows};
pub(crate) use self::product::{Product, multiply};
use super::Rows;
use super::matrix_unit::pipeline::Registers;
use crate::vector::Vector;

pub(crate) const DIGITS: usize = 3;
pub(crate) const PLACES: usize = 4;

/// The vectors in a step.
pub(crate) const QUAD: usize = 4;

/// What the largest value is scaled to. Three signed digits reach 8,355,711.
pub(crate) const FULL_SCALE: f32 = 8_323_072.0;

/// The same as a value of the highest digit.
pub(crate) const HIGHEST_DIGIT: f32 = FULL_SCALE / 65_536.0;

/// The sums of a place fit 32 bits up to this depth.
pub(crate) const MOST_DEPTH: usize = 1 << 15;

/// Only handed out on a CPU that has the unit. Each entry has the contract of the generic function of its name.
pub(crate) struct DigitKernels {
    pub name: &'static str,
    pub lanes: usize,
    pub split_rows: unsafe fn(&Splitting),
    pub multiply: unsafe fn(&Product),
    pub pack: unsafe fn(Rows, usize, &Scales, *mut f32),
    pub unpack: unsafe fn(*const f32, &Scales, *mut f32),
    /// Called with true before a thread uses the unit, and with false after.
    pub hold: unsafe fn(bool),
}

pub(crate) trait Unit<V: Vector>: Registers {
    /// Adds the product of two tiles of digits to a tile of sums, which are counted row by row.
    fn add_digits<const PLACE: usize, const LEFT: usize, const RIGHT: usize>(&mut self);

    /// Rounds values within [`FULL_SCALE`] to whole numbers, and gives their digits.
    fn split(values: [V; QUAD]) -> [V; DIGITS];
    /// The reverse.
    fn join(digits: [V; DIGITS]) -> [V; QUAD];
    /// Reads each lane as a 32-bit integer.
    fn to_float(sums: V) -> V;
}

/// The 32-bit values in one step of either side.
pub(crate) const fn step_values(lanes: usize) -> usize {
    DIGITS * lanes * lanes
}

/// What the values of a panel are multiplied by.
pub(crate) struct Scales<'a> {
    /// In whole steps.
    pub by_depth: &'a [f32],
    /// A vector.
    pub by_column: *const f32,
}

/// Makes a panel of the right side from so many rows of a vector each.
///
/// # Safety
/// Both sides must be valid.
#[inline(always)]
pub(crate) unsafe fn pack<V: Vector, U: Unit<V>>(from: Rows, depth: usize, scales: &Scales, to: *mut f32) {
    let side = V::LANES;
    for line in 0..scales.by_depth.len() / QUAD {
        let (step, lane, mut values) = (line / side, line % side, [V::zero(); QUAD]);
        // SAFETY: the caller's promise.
        unsafe {
            for (index, value) in values.iter_mut().enumerate() {
                let k = (step * QUAD + index) * side + lane;
                if k < depth {
                    *value = V::load(from.at(k, 0)) * V::splat(scales.by_depth[k]) * V::load(scales.by_column);
                }
            }
            for (index, digit) in U::split(values).iter().enumerate() {
                digit.store(to.add(((step * DIGITS + index) * side + lane) * side));
            }
        }
    }
}

/// Turns a panel back into a vector for each step of depth.
///
/// # Safety
/// Both sides must be valid.
#[inline(always)]
pub(crate) unsafe fn unpack<V: Vector, U: Unit<V>>(from: *const f32, scales: &Scales, to: *mut f32) {
    let side = V::LANES;
    for (step, by_depth) in scales.by_depth.chunks_exact(QUAD * side).enumerate() {
        for lane in 0..side {
            // SAFETY: the caller's promise.
            unsafe {
                let (from, tile) = (from.add(step * step_values(side) + lane * side), side * side);
                let values = U::join([V::load(from), V::load(from.add(tile)), V::load(from.add(2 * tile))]);
                for (index, &value) in values.iter().enumerate() {
                    let value = value * V::load(scales.by_column) * V::splat(by_depth[index * side + lane]);
                    value.store(to.add(((step * QUAD + index) * side + lane) * side));
                }
            }
        }
    }
}

/// Defines a table, compiling its kernels under the given attribute.
macro_rules! digit_kernels {
    ($label:literal, $vector:ty, $unit:ty, #[$attribute:meta], $hold:expr) => {{
        use $crate::kernels::digits::{self, DigitKernels, Scales, Splitting};

        digit_kernels!(@fill $label, $vector, $unit, #[$attribute], $hold,
            split_rows(job: &Splitting);
            pack(from: Rows, depth: usize, scales: &Scales, to: *mut f32);
            unpack(from: *const f32, scales: &Scales, to: *mut f32);
        )
    }};
    (@fill $label:literal, $vector:ty, $unit:ty, #[$attribute:meta], $hold:expr, $($name:ident($($argument:ident: $type:ty),+);)+) => {
        DigitKernels {
            lanes: <$vector as $crate::vector::Vector>::LANES,
            name: $label,
            hold: $hold,
            multiply: digits::multiply::<$vector, $unit>,
            $($name: {
                #[$attribute]
                unsafe fn $name($($argument: $type),+) {
                    // SAFETY: the contract is the same.
                    unsafe { digits::$name::<$vector, $unit>($($argument),+) }
                }
                $name
            },)+
        }
    };
}
pub(crate) use digit_kernels;
