//! Integer products on a matrix unit, which holds four tiles of sums: a *square* of 32 rows by 32 columns.

use std::marker::PhantomData;

use super::finish::{Columns, Element, Finish, Levels, Typed, Walk};
use super::tile::LINE;
use super::{GROUP, PANEL, Strip};
use crate::kernels::Rows;
use crate::kernels::lookahead::{Prefetcher, Span};
use crate::kernels::matrix_unit::pipeline::{Finisher, Registers};
use crate::kernels::matrix_unit::sweep::{RESIDENT_STEPS, Sweep};
use crate::kernels::matrix_unit::{Converted, step_values};

/// The rows of a tile, and its quads. A tile of the right side is so many quads of a panel as they lie.
pub(crate) const SIDE: usize = 16;
pub(crate) const SQUARE: usize = 2 * SIDE;

pub(super) trait Unit: Registers + Levels<SQUARE> {
    /// # Safety
    /// There must be a value for each column, with which all its rows start.
    unsafe fn start(&mut self, initial: *const i32);
}

/// # Safety
/// The strip must be valid, with its rows and quads padded to whole tiles, and the unit claimed.
#[inline(always)]
pub(super) unsafe fn multiply<U: Unit>(strip: &Strip) {
    let (Strip { left, quads, weights, panels, initial, sums }, mut unit) = (strip, U::default());
    // Weights that are few stay in the cache, or soon will.
    let bytes = if *quads > 4 * SIDE { 2 * quads * LINE } else { 0 };
    for panel in (0..*panels).step_by(2) {
        let next = Span { start: weights.wrapping_add((panel + 2) * quads * LINE).cast(), bytes };
        let mut upcoming = Prefetcher::new(next, left.rows.div_ceil(SQUARE) * quads / SIDE);
        for row in (0..left.rows).step_by(SQUARE) {
            let (is_tall, is_wide) = (row + SIDE < left.rows, panel + 1 < *panels);
            // SAFETY: the caller's promise.
            unsafe {
                unit.start(initial.as_ptr().add(panel * PANEL));
                for quad in (0..*quads).step_by(SIDE) {
                    let right = weights.add((panel * quads + quad) * LINE);
                    let rows = Rows::new(left.start.cast(), left.pitch / 4).skip(row, quad);
                    unit.load_left::<0>(rows, false);
                    unit.load_right::<0>(right.cast(), true);
                    unit.add::<0, 0>();
                    if is_wide {
                        unit.load_right::<1>(right.add(quads * LINE).cast(), true);
                        unit.add::<0, 1>();
                    }
                    if is_tall {
                        unit.load_left::<1>(rows.skip(SIDE, 0), false);
                        unit.add::<1, 0>();
                        if is_wide {
                            unit.add::<1, 1>();
                        }
                    }
                    upcoming.advance();
                }
                let to = Rows::new(sums.cast(), GROUP).skip(row, panel * PANEL);
                unit.store::<0, 0>(to);
                unit.store::<0, 1>(to.skip(0, SIDE));
                if is_tall {
                    unit.store::<1, 0>(to.skip(SIDE, 0));
                    unit.store::<1, 1>(to.skip(SIDE, SIDE));
                }
            }
        }
    }
}

/// A product of whole squares' columns, whose sums are finished as they come.
#[derive(Clone, Copy)]
pub(crate) struct Squares<'a> {
    /// A step is a tile's quads.
    pub left: Converted<'a>,
    /// As in a [`Strip`].
    pub weights: *const i8,
    pub initial: &'a [i32],
    /// Whether the weights come from afar. All rows then meet one group while the next is fetched.
    pub is_cold: bool,
    /// What is fetched in place of the group after the last.
    pub after: Option<Span>,
}

/// # Safety
/// The product and the block must be valid, and the unit claimed.
pub(super) unsafe fn multiply_and_finish<U: Unit>(squares: Squares, block: &Finish) {
    // SAFETY: the contract is the same.
    unsafe { block.visit(Overlapped::<U>(squares, PhantomData)) }
}

struct Overlapped<'a, U>(Squares<'a>, PhantomData<U>);

impl<U: Unit> Walk for Overlapped<'_, U> {
    #[inline(always)]
    unsafe fn walk<R: Element, O: Element, const SECOND: bool>(self, block: &Typed<R, O, SECOND>) {
        let Squares { left, weights, initial, is_cold, after } = self.0;
        let (steps, columns) = (left.steps.len(), block.columns);
        let (right, group) = (Rows::new(weights.cast(), steps * step_values(SIDE)), GROUP / SQUARE);
        let strips = columns.div_ceil(SQUARE);
        let next = Span { start: right.at(strips, 0).cast(), bytes: if is_cold { 4 * group * right.pitch } else { 0 } };
        let sweep = Sweep {
            left,
            right,
            tile_pitch: right.pitch / 2,
            step_pitch: SIDE * SIDE,
            columns,
            group: if is_cold { group } else { strips },
            after: after.unwrap_or(next),
            resident: if is_cold && group * steps <= RESIDENT_STEPS { steps } else { 0 },
        };
        let (block, starts, unit) = (*block, [0; SQUARE], PhantomData::<U>);
        // SAFETY: the contract is the same.
        unsafe { sweep.run::<U>(Cursor { block, initial, rest: block, columns: Columns::ZERO, starts, unit }) }
    }
}

/// A place in a block.
struct Cursor<'a, U, R, O, const SECOND: bool> {
    block: Typed<'a, R, O, SECOND>,
    initial: &'a [i32],
    /// The block from the next row on.
    rest: Typed<'a, R, O, SECOND>,
    columns: Columns<SQUARE>,
    /// The initial sums of those. Adding them here is quicker than loading them into the unit.
    starts: [i32; SQUARE],
    unit: PhantomData<U>,
}

impl<U: Unit, R: Element, O: Element, const SECOND: bool> Finisher for Cursor<'_, U, R, O, SECOND> {
    const IS_LONG: bool = SECOND;

    #[inline(always)]
    unsafe fn move_to(&mut self, row: usize, column: usize) {
        (self.rest, self.columns) = (self.block.skip(row), self.block.columns(column));
        self.starts.copy_from_slice(&self.initial[column..column + SQUARE]);
    }

    #[inline(always)]
    unsafe fn finish(&mut self, sums: *const f32) {
        // SAFETY: the caller's promise.
        let mut sums = unsafe { *sums.cast::<[i32; SQUARE]>() };
        for (sum, start) in sums.iter_mut().zip(self.starts) {
            *sum = sum.wrapping_add(start);
        }
        self.rest.request(8, &self.columns);
        // SAFETY: as above.
        unsafe { self.rest.finish::<U, SQUARE>(0, &self.columns, sums) };
        self.rest = self.rest.skip(1);
    }
}

/// Gives AMX's results on any CPU, so that tests reach its paths.
#[cfg(test)]
pub(crate) mod emulated {
    use super::super::{IntegerKernels, portable};
    use super::*;

    pub static KERNELS: IntegerKernels = IntegerKernels {
        name: "emulated tiles",
        row_multiple: SIDE,
        quad_multiple: SIDE,
        multiply: multiply::<Tiles>,
        multiply_and_finish: Some(multiply_and_finish::<Tiles>),
        ..portable::KERNELS
    };

    type Tiles = crate::kernels::matrix_unit::emulated::Tiles<SIDE, true>;

    impl Levels<SQUARE> for Tiles {}

    impl Unit for Tiles {
        unsafe fn start(&mut self, initial: *const i32) {
            // SAFETY: the caller's promise.
            self.sums.fill(unsafe { *initial.cast::<[[f32; SIDE]; 2]>() }.map(|row| [row; SIDE]));
        }
    }
}
