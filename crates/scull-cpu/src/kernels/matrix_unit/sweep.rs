//! The order in which a product in bf16 or int8 takes its squares through the [pipeline](super::pipeline).

use super::left::{Converted, Pair};
use super::pipeline::{Finisher, Pipeline, Place, Registers, Room};
use super::step_values;
use crate::kernels::Rows;
use crate::kernels::lookahead::{Prefetcher, Span};

/// The steps of a strip that fit the first-level cache.
pub(crate) const RESIDENT_STEPS: usize = 16;

/// Rows against strips of columns, in 32-bit values.
#[derive(Clone, Copy)]
pub(crate) struct Sweep<'a> {
    /// It has at least one step.
    pub left: Converted<'a>,
    /// A row for each strip. Then the values from one tile of a step to the other, and from step to step.
    pub right: Rows,
    pub tile_pitch: usize,
    pub step_pitch: usize,
    pub columns: usize,
    /// The strips that all rows meet while the next as many are fetched, and what is fetched during the last.
    pub group: usize,
    pub after: Span,
    /// The steps of each strip that the first-level cache keeps while the rows pass it by. With none, it keeps the rows.
    pub resident: usize,
}

impl Sweep<'_> {
    /// # Safety
    /// Both sides and the finisher's outputs must be valid, and the unit claimed.
    #[inline(always)]
    pub unsafe fn run<U: Registers>(self, finisher: impl Finisher) {
        // SAFETY: the contract is the same.
        unsafe {
            U::apart(
                #[inline(always)]
                move || self.run_here::<U>(finisher),
            )
        }
    }

    #[inline(always)]
    unsafe fn run_here<U: Registers>(self, finisher: impl Finisher) {
        let (Self { left, group, .. }, width, mut room) = (self, 2 * U::SIDE, Room::EMPTY);
        let (strips, steps) = (self.columns.div_ceil(width), left.steps.len());
        let mut pipeline = Pipeline::<U, _>::new(finisher, [steps, width], &mut room);
        for first in (0..strips).step_by(group.max(1)) {
            let end = strips.min(first + group);
            let next = Span { start: self.right.at(end, 0).cast(), bytes: 4 * group * steps * step_values(U::SIDE) };
            let turns = left.rows.div_ceil(width) * (end - first) * steps;
            let mut upcoming = Prefetcher::new(if end < strips { next } else { self.after }, turns);
            for pair in left.pairs(U::SIDE) {
                for strip in first..end {
                    // SAFETY: the promise of `run`.
                    unsafe { self.sum(&mut pipeline, pair, strip, &mut upcoming) };
                }
            }
        }
        // SAFETY: as above.
        unsafe { pipeline.drain() };
    }

    #[inline(always)]
    unsafe fn sum<U: Registers>(
        &self,
        pipeline: &mut Pipeline<U, impl Finisher>,
        Pair { is_tall, tiles: [upper, lower], kept }: Pair,
        strip: usize,
        upcoming: &mut Prefetcher,
    ) {
        let (rows, column) = (Rows::new(self.left.start, self.left.pitch), 2 * U::SIDE * strip);
        let (left, mut right) = ([rows.skip(0, upper), rows.skip(0, lower)], self.right.at(strip, 0));
        let (is_wide, streaming) =
            (self.columns - column > U::SIDE, right.wrapping_add(self.resident * self.step_pitch));
        macro_rules! product {
            ($row:literal, $column:literal, $is_first:literal, $is_there:expr, $offset:expr) => {
                if $is_first {
                    pipeline.renew::<$row, $column>();
                }
                // A tile is loaded anew only after its last use, since the unit has no spare registers.
                if $is_there {
                    if $column == 0 {
                        pipeline.unit.load_left::<$row>(left[$row].skip(0, $offset), self.resident > 0);
                    }
                    if $row == 0 {
                        pipeline.unit.load_right::<$column>(right.add($column * self.tile_pitch), right >= streaming);
                    }
                    pipeline.unit.add::<$row, $column>();
                }
                pipeline.turn(2 * $row + $column);
            };
        }
        macro_rules! step {
            ($offset:expr, $is_first:literal) => {
                product!(0, 0, $is_first, true, $offset);
                product!(0, 1, $is_first, is_wide, $offset);
                product!(1, 0, $is_first, is_tall, $offset);
                product!(1, 1, $is_first, is_tall && is_wide, $offset);
                upcoming.advance();
            };
        }
        // SAFETY: the promise of `run`.
        unsafe {
            pipeline.begin();
            step!(self.left.steps[0], true);
            for &offset in &self.left.steps[1..] {
                right = right.add(self.step_pitch);
                step!(offset, false);
            }
        }
        pipeline.end(Place { kept, column, is_tall });
    }
}
