//! Integer products on a matrix unit, which holds four tiles of sums: a *square* of 32 rows by 32 columns.

use super::finish::{Element, Levels, Typed, Walk};
use super::tile::LINE;
use super::{GROUP, PANEL, Strip};
use crate::kernels::lookahead::{Prefetcher, Span};
use crate::kernels::matrix_unit::{Converted, Pending};

/// The rows of a tile, and its quads. A tile of the right side is so many quads of a panel as they lie.
pub(crate) const SIDE: usize = 16;
pub(crate) const SQUARE: usize = 2 * SIDE;

/// `shape` says whether the square has its lower tiles, and its right ones.
pub(super) trait Unit: Default + Levels<SQUARE> {
    /// # Safety
    /// There must be a value for each column, with which all its rows start.
    unsafe fn start(&mut self, initial: *const i32);
    /// # Safety
    /// Both tiles of each side must be readable, as far as the shape has them. The left ones come with their pitch.
    unsafe fn add(&mut self, left: ([*const u8; 2], usize), right: [*const i8; 2], shape: [bool; 2]);
    /// # Safety
    /// There must be room for whole rows of the square, `pitch` values apart.
    unsafe fn store(&self, to: *mut i32, pitch: usize, is_tall: bool);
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
            let shape = [row + SIDE < left.rows, panel + 1 < *panels];
            // SAFETY: the caller's promise.
            unsafe {
                unit.start(initial.as_ptr().add(panel * PANEL));
                for quad in (0..*quads).step_by(SIDE) {
                    let right = [0, 1].map(|half| weights.wrapping_add(((panel + half) * quads + quad) * LINE));
                    let rows =
                        [row, row + SIDE].map(|row| left.start.wrapping_add(row * left.pitch + 4 * quad).cast_const());
                    unit.add((rows, left.pitch), right, shape);
                    upcoming.advance();
                }
                unit.store(sums.add(row * GROUP + panel * PANEL), GROUP, shape[0]);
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

/// While the unit sums one square, the vector units finish the one before.
pub(super) struct Overlapped<'a, U>(pub Squares<'a>, pub U);

#[repr(align(64))]
struct Sums([[[i32; SQUARE]; SQUARE]; 2]);

impl<U: Unit> Walk for Overlapped<'_, U> {
    #[inline(always)]
    unsafe fn walk<R: Element, O: Element, const SECOND: bool>(self, block: &Typed<R, O, SECOND>) {
        let Self(Squares { left, weights, initial, is_cold, after }, mut unit) = self;
        let mut sums = std::mem::MaybeUninit::<Sums>::uninit();
        // SAFETY: this only takes an address.
        let stored = unsafe { &raw mut (*sums.as_mut_ptr()).0 }.cast::<[[i32; SQUARE]; SQUARE]>();
        let (mut filled, mut free) = (stored, stored.wrapping_add(1));
        let (span, panel) = (if is_cold { GROUP } else { block.columns }, left.steps.len() * SIDE * LINE);
        let bytes = if is_cold { span / PANEL * panel } else { 0 };
        let steps = left.rows.div_ceil(SQUARE) * span.div_ceil(SQUARE) * left.steps.len();
        // A square is finished in a few turns. One is left for after the store, whose sums take a while to arrive.
        let turn = left.steps.len().div_ceil(if SECOND || left.steps.len() >= 16 { 4 } else { 2 });
        let share = SQUARE.div_ceil(left.steps.len().div_ceil(turn) + 1);
        let mut earlier = (Pending::default(), block.columns::<SQUARE>(0));
        // SAFETY: the caller's promise. Only rows that were stored are read.
        unsafe {
            macro_rules! finish {
                ($until:expr) => {
                    while let Some(run) = earlier.0.take($until) {
                        for (target, row) in (run.target..).zip(run.start..run.end) {
                            block.request(target + 8, &earlier.1);
                            block.finish::<U, SQUARE>(target, &earlier.1, *filled.cast::<[i32; SQUARE]>().add(row));
                        }
                    }
                };
            }
            for first in (0..block.columns).step_by(span) {
                let next = weights.wrapping_add((first + span) / PANEL * panel).cast();
                let next = after.filter(|_| first + span >= block.columns).unwrap_or(Span { start: next, bytes });
                let mut upcoming = Prefetcher::new(next, steps);
                for pair in left.pairs(SIDE) {
                    let (rows, is_tall) = (pair.tiles.map(|tile| left.start.add(tile)), pair.is_tall);
                    for column in (first..block.columns.min(first + span)).step_by(SQUARE) {
                        let (mut right, mut done) = (weights.add(column / PANEL * panel), 0);
                        unit.start(initial[column..][..SQUARE].as_ptr());
                        for steps in left.steps.chunks(turn) {
                            for &step in steps {
                                let rows = rows.map(|rows| rows.add(step).cast());
                                unit.add((rows, 4 * left.pitch), [right, right.add(panel)], [is_tall, true]);
                                right = right.add(SIDE * LINE);
                                upcoming.advance();
                            }
                            done += share;
                            finish!(done);
                        }
                        unit.store(free.cast(), SQUARE, is_tall);
                        finish!(SQUARE);
                        (filled, free, earlier) = (free, filled, (pair.pending, block.columns(column)));
                    }
                }
            }
            finish!(SQUARE);
        }
    }
}

/// Gives AMX's results on any CPU, so that tests reach its paths.
#[cfg(test)]
pub(crate) mod emulated {
    use super::super::finish::Finish;
    use super::super::{IntegerKernels, portable};
    use super::*;

    pub static KERNELS: IntegerKernels = IntegerKernels {
        name: "emulated tiles",
        row_multiple: SIDE,
        quad_multiple: SIDE,
        multiply: multiply::<Tiles>,
        multiply_and_finish: Some(multiply_and_finish),
        ..portable::KERNELS
    };

    unsafe fn multiply_and_finish(squares: Squares, block: &Finish) {
        // SAFETY: the contract is the same.
        unsafe { block.visit(Overlapped(squares, Tiles::default())) }
    }

    #[derive(Default)]
    struct Tiles([[i32; SQUARE]; SQUARE]);

    impl Levels<SQUARE> for Tiles {}

    impl Unit for Tiles {
        unsafe fn start(&mut self, initial: *const i32) {
            // SAFETY: the caller's promise.
            self.0.fill(unsafe { *initial.cast() });
        }

        unsafe fn add(&mut self, (left, pitch): ([*const u8; 2], usize), right: [*const i8; 2], shape: [bool; 2]) {
            let [rows, columns] = shape.map(|has_both| SIDE << u8::from(has_both));
            for (row, column, k) in
                (0..rows * columns * LINE).map(|at| (at / LINE / columns, at / LINE % columns, at % LINE))
            {
                // SAFETY: the caller's promise.
                let (x, w) = unsafe {
                    (
                        *left[row / SIDE].add(row % SIDE * pitch + k),
                        *right[column / PANEL].add(k / 4 * LINE + column % PANEL * 4 + k % 4),
                    )
                };
                self.0[row][column] = self.0[row][column].wrapping_add(i32::from(x) * i32::from(w));
            }
        }

        unsafe fn store(&self, to: *mut i32, pitch: usize, is_tall: bool) {
            // SAFETY: the caller's promise.
            (0..SIDE << u8::from(is_tall)).for_each(|row| unsafe { *to.add(row * pitch).cast() = self.0[row] });
        }
    }
}
