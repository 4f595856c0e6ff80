//! Rounds both sides of a product to bf16, in the unit's layout.

use super::{MatrixKernels, Pairs, Side};
use crate::kernels::Rows;
use crate::kernels::transpose::transpose;
use crate::vector::Vector;

/// Rounds rows to bf16, and fills their last step with zeros.
#[derive(Clone, Copy)]
pub(crate) struct Conversion {
    pub from: Side,
    pub rows: usize,
    pub depth: usize,
    /// Where the first step goes, and the values from there to the next.
    pub to: Rows,
    pub step_pitch: usize,
}

/// # Safety
/// Both sides must be valid.
#[inline(always)]
pub(crate) unsafe fn convert<V: Vector, U: Pairs<V>>(job: &Conversion) {
    let (Conversion { from, rows, depth, to, step_pitch }, width) = (*job, 2 * V::LANES);
    let (Side { rows: from, strip_pitch, is_narrow }, whole) = (from, depth / width);
    // SAFETY: the caller's promise.
    unsafe {
        macro_rules! whole_steps {
            (|$values:ident| $result:expr) => {{
                let step_values = if is_narrow { strip_pitch } else { width };
                let one = |row: usize, step: usize| (from.at(row, step * step_values), to.at(row, step * step_pitch));
                // The longer loop goes inside, unless it would pass over long rows many times.
                if whole <= 4 {
                    for step in 0..whole {
                        for row in 0..rows {
                            let ($values, to) = one(row, step);
                            V::store($result, to);
                        }
                    }
                } else {
                    for row in 0..rows {
                        for step in 0..whole {
                            let ($values, to) = one(row, step);
                            V::store($result, to);
                        }
                    }
                }
            }};
        }
        if is_narrow {
            return whole_steps!(|values| V::load(values));
        }
        whole_steps!(|values| U::round(V::load(values), V::load(values.add(V::LANES))));
        let (from, to, rest) = (from.skip(0, whole * width), to.skip(0, whole * step_pitch), depth % width);
        if rest > V::LANES {
            for row in 0..rows {
                let second = V::load_partial(from.at(row, V::LANES), rest - V::LANES);
                U::round(V::load(from.at(row, 0)), second).store(to.at(row, 0));
            }
        } else if rest > 0 {
            for row in 0..rows {
                U::round(V::load_up_to(from.at(row, 0), rest), V::zero()).store(to.at(row, 0));
            }
        }
    }
}

/// Makes a right side of a matrix. `to` has a row for each strip.
///
/// # Safety
/// Both sides must be valid.
#[inline(always)]
pub(crate) unsafe fn pair_rows<V: Vector, U: Pairs<V>>(from: Rows, [depth, columns]: [usize; 2], to: Rows) {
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

/// As [`pair_rows`], for a matrix that has a row for each column. Its steps go `step_pitch` values apart, by way of `spare`.
///
/// # Safety
/// Both sides must be valid, and `spare` must have room for a tile in each step.
pub(crate) unsafe fn pair_columns(
    unit: &MatrixKernels,
    from: Rows,
    [depth, columns]: [usize; 2],
    (to, step_pitch): (Rows, usize),
    spare: *mut f32,
) {
    let (side, spare) = (unit.lanes, Rows::new(spare, unit.lanes));
    for tile in 0..columns.div_ceil(side) {
        let (from, rows) = (Side::wide(from.skip(tile * side, 0), side), side.min(columns - tile * side));
        // SAFETY: the caller's promise.
        unsafe {
            (unit.convert)(&Conversion { from, rows, depth, to: spare, step_pitch: side * side });
            for step in 0..depth.div_ceil(2 * side) {
                let place = Rows::new(to.at(tile / 2, step * step_pitch + tile % 2 * side * side), side);
                transpose(spare.skip(step * side, 0), place, rows, side);
            }
        }
    }
}
