//! Keeps a matrix unit and the vector units busy together, in bf16, int8 and digits.
//!
//! Three *squares*, each of two tiles of rows by two of columns, are under way at a time. The unit sums one, and stores each tile of
//! the one before just as it needs the register. After each product of tiles, the vector units finish a few rows of the one before
//! that. A core looks only about a hundred instructions ahead, so with longer turns the two would wait for each other.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::left::Kept;
use crate::kernels::Rows;
use crate::vector::MAX_LANES;

/// Two tiles of each side, and their four sums. All count in values of 32 bits.
pub(crate) trait Registers: Default {
    const SIDE: usize;

    /// Does some work in a function of its own, which has the vector instructions that go with the unit. All of a kernel's
    /// cases in one function would take the compiler many minutes.
    ///
    /// # Safety
    /// The CPU must have the unit.
    #[inline(never)]
    unsafe fn apart(work: impl FnOnce()) {
        work();
    }

    fn zero<const ROW: usize, const COLUMN: usize>(&mut self);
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
}

/// Takes the sums of a strip of columns to the output, a row at a time.
pub(crate) trait Finisher {
    /// Whether a row takes so long that, in a square of one step, it would hold up the stores.
    const IS_LONG: bool = false;

    /// # Safety
    /// The place must lie inside the product.
    unsafe fn move_to(&mut self, row: usize, column: usize);
    /// Finishes a row, and moves to the next.
    ///
    /// # Safety
    /// As above, and `sums` must have a strip's values.
    unsafe fn finish(&mut self, sums: *const f32);
}

/// The sums of two squares.
#[repr(align(64))]
pub(crate) struct Room(MaybeUninit<[f32; 8 * MAX_LANES * MAX_LANES]>);

impl Room {
    pub const EMPTY: Self = Self(MaybeUninit::uninit());
}

/// Where the sums of a square belong.
#[derive(Clone, Copy, Default)]
pub(crate) struct Place {
    pub kept: Kept,
    pub column: usize,
    /// Whether its lower tiles have sums.
    pub is_tall: bool,
}

/// Each square takes a [`Self::begin`], steps of four [turns](Self::turn), and an [`Self::end`]. All need the unit claimed, and places that
/// lie inside the product.
pub(crate) struct Pipeline<'a, U, F> {
    pub unit: U,
    finisher: F,
    /// The rows that each turn of a step finishes, spread as evenly as they can be.
    shares: [u32; 4],
    /// A bit for each row whose turn has not come.
    later: u64,
    /// The squares that are in the registers and in `filled`.
    held: Place,
    stored: Place,
    filled: Rows,
    free: Rows,
    room: PhantomData<&'a mut Room>,
}

impl<'a, U: Registers, F: Finisher> Pipeline<'a, U, F> {
    /// For squares of so many steps, which give up to so many rows.
    #[inline(always)]
    pub fn new(finisher: F, [steps, rows]: [usize; 2], room: &'a mut Room) -> Self {
        let (filled, share) = (Rows::new(room.0.as_mut_ptr().cast(), 2 * U::SIDE), rows.div_ceil(steps) as u32);
        let shares =
            if steps == 1 && F::IS_LONG { [0, 0, 0, share] } else { [3, 1, 2, 0].map(|extra| (share + extra) / 4) };
        let free = filled.skip(2 * U::SIDE, 0);
        let (held, stored) = Default::default();
        Self { unit: U::default(), finisher, shares, later: 0, held, stored, filled, free, room: PhantomData }
    }

    /// # Safety
    /// See the type.
    #[inline(always)]
    pub unsafe fn begin(&mut self) {
        self.later = u64::MAX;
        if self.stored.kept.rows != 0 {
            // SAFETY: the caller's promise.
            unsafe { self.finisher.move_to(self.stored.kept.target, self.stored.column) };
        }
    }

    /// Frees a tile of sums for the first step.
    ///
    /// # Safety
    /// See the type.
    #[inline(always)]
    pub unsafe fn renew<const ROW: usize, const COLUMN: usize>(&mut self) {
        if [self.held.kept.rows != 0, self.held.is_tall][ROW] {
            // SAFETY: the room has a square there.
            unsafe { self.unit.store::<ROW, COLUMN>(self.free.skip(ROW * U::SIDE, COLUMN * U::SIDE)) };
        }
        self.unit.zero::<ROW, COLUMN>();
    }

    /// # Safety
    /// See the type.
    #[inline(always)]
    pub unsafe fn turn(&mut self, index: usize) {
        let rows = &mut self.stored.kept.rows;
        self.later <<= self.shares[index];
        while *rows & !self.later as u32 != 0 {
            // SAFETY: the caller's promise, and each row that is kept was stored.
            unsafe { self.finisher.finish(self.filled.at(rows.trailing_zeros() as usize, 0)) };
            *rows &= *rows - 1;
        }
    }

    #[inline(always)]
    pub fn end(&mut self, summed: Place) {
        debug_assert_eq!(self.stored.kept.rows, 0);
        (self.stored, self.held, self.filled, self.free) = (self.held, summed, self.free, self.filled);
    }

    /// Finishes the last two squares.
    ///
    /// # Safety
    /// See the type.
    #[inline(always)]
    pub unsafe fn drain(mut self) {
        // SAFETY: the caller's promise.
        unsafe {
            self.renew::<0, 0>();
            self.renew::<0, 1>();
            self.renew::<1, 0>();
            self.renew::<1, 1>();
            while self.held.kept.rows | self.stored.kept.rows != 0 {
                self.begin();
                self.later = 0;
                self.turn(0);
                self.end(Place::default());
            }
        }
    }
}
