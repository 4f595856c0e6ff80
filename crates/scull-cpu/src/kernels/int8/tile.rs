//! The micro-kernel of integer products.

use std::sync::atomic::{Ordering, compiler_fence};

use super::{GROUP, Left, PANEL};
use crate::vector::prefetch;

/// The bytes of one quad of a panel.
pub(super) const LINE: usize = 4 * PANEL;

/// A block of rows against the panels of one group of columns.
pub(crate) struct Strip {
    pub left: Left,
    pub quads: usize,
    /// `[panels][quads][PANEL][4]`. What follows them is prefetched.
    pub weights: *const i8,
    pub panels: usize,
    /// What each column's sums start from.
    pub initial: [i32; GROUP],
    /// `[rows][GROUP]`.
    pub sums: *mut i32,
}

/// 32 bits for each column of a panel, in one register or several. As with [`Vector`](crate::vector::Vector), a type is
/// only used in functions that are compiled for its instructions.
pub(super) trait Lanes: Copy {
    /// Whether its instruction set has a fused multiply-add.
    const FUSES: bool = true;

    /// # Safety
    /// `PANEL` values must be readable.
    unsafe fn load(from: *const i32) -> Self;
    /// # Safety
    /// `PANEL` values must be writable.
    unsafe fn store(self, to: *mut i32);
    /// Adds to each lane the products of the four u8 in `left` and the lane's four i8 in `weights`. The sum wraps.
    fn add_products(self, left: u32, weights: Self) -> Self;

    /// Adds the products of four quads, for a tile.
    ///
    /// # Safety
    /// They must lie inside a strip.
    #[inline(always)]
    unsafe fn add_four<const ROWS: usize, const PANELS: usize>(sums: &mut [[Self; PANELS]; ROWS], at: Cursor) {
        // SAFETY: the caller's promise.
        unsafe {
            step(sums, at);
            step(sums, at.skip(1));
            step(sums, at.skip(2));
            step(sums, at.skip(3));
        }
    }
}

/// One quad of a tile's two sides.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    left: *const u8,
    row_pitch: usize,
    weights: *const i8,
    panel_pitch: usize,
}

impl Cursor {
    #[inline(always)]
    pub fn skip(self, quads: usize) -> Self {
        Self { left: self.left.wrapping_add(4 * quads), weights: self.weights.wrapping_add(quads * LINE), ..self }
    }

    /// # Safety
    /// The row must be one of the tile's.
    #[inline(always)]
    pub unsafe fn left(self, row: usize) -> u32 {
        // SAFETY: the caller's promise.
        unsafe { self.left.add(row * self.row_pitch).cast::<u32>().read_unaligned() }
    }

    /// # Safety
    /// The tile must have this many panels.
    #[inline(always)]
    pub unsafe fn weights<L: Lanes, const PANELS: usize>(self) -> [L; PANELS] {
        // There are no registers to spare for loads hoisted from the next quad.
        compiler_fence(Ordering::SeqCst);
        // SAFETY: the caller's promise.
        unsafe { load(self.weights, self.panel_pitch) }
    }
}

/// # Safety
/// Everything that `strip` describes must be valid.
#[inline(always)]
pub(super) unsafe fn multiply<L: Lanes, const ROWS: usize, const PANELS: usize>(strip: &Strip) {
    let mut panel = 0;
    while panel < strip.panels {
        // SAFETY: the caller's promise; no more panels are taken than are left.
        panel += unsafe {
            match strip.panels - panel {
                left if left >= PANELS => tiles::<L, ROWS, PANELS>(strip, panel),
                2.. if PANELS > 2 => tiles::<L, ROWS, 2>(strip, panel),
                _ => tiles::<L, ROWS, 1>(strip, panel),
            }
        };
    }
}

/// Covers all rows, for `PANELS` panels from `panel` on, and gives that number.
#[inline(always)]
unsafe fn tiles<L: Lanes, const ROWS: usize, const PANELS: usize>(strip: &Strip, panel: usize) -> usize {
    let rows = strip.left.rows;
    let next = strip.weights.wrapping_add((panel + PANELS) * strip.quads * LINE).cast();
    // The next panels are fetched evenly over all tiles.
    let mut upcoming = Upcoming { next, step: (4 * LINE).div_ceil((rows / ROWS).max(1)).min(LINE) };
    let mut row = 0;
    while row < rows {
        // SAFETY: the caller's promise; no more rows are taken than are left.
        row += unsafe {
            match rows - row {
                left if left >= ROWS => tile::<L, ROWS, PANELS>(strip, row, panel, &mut upcoming),
                2.. => tile::<L, 2, PANELS>(strip, row, panel, &mut upcoming),
                _ => tile::<L, 1, PANELS>(strip, row, panel, &mut upcoming),
            }
        };
    }
    PANELS
}

struct Upcoming {
    next: *const u8,
    step: usize,
}

/// Gives `ROWS`.
#[inline(always)]
unsafe fn tile<L: Lanes, const ROWS: usize, const PANELS: usize>(
    strip: &Strip,
    row: usize,
    panel: usize,
    upcoming: &mut Upcoming,
) -> usize {
    let (pitch, quads) = (strip.left.pitch, strip.quads);
    let (left, weights) =
        (strip.left.start.wrapping_add(row * pitch), strip.weights.wrapping_add(panel * quads * LINE));
    let mut at = Cursor { left, row_pitch: pitch, weights, panel_pitch: quads * LINE };
    // SAFETY: the tile lies inside the strip.
    unsafe {
        let mut sums = [load::<L, PANELS>(strip.initial.as_ptr().add(panel * PANEL).cast(), LINE); ROWS];
        for _ in 0..quads / 4 {
            for _ in 0..PANELS {
                prefetch(upcoming.next);
                upcoming.next = upcoming.next.wrapping_add(upcoming.step);
            }
            L::add_four(&mut sums, at);
            at = at.skip(4);
        }
        for quad in 0..quads % 4 {
            step(&mut sums, at.skip(quad));
        }
        for (row, sums) in (row..).zip(&sums) {
            for (panel, sum) in (panel..).zip(sums) {
                sum.store(strip.sums.add(row * GROUP + panel * PANEL));
            }
        }
    }
    ROWS
}

#[inline(always)]
unsafe fn load<L: Lanes, const PANELS: usize>(from: *const i8, pitch: usize) -> [L; PANELS] {
    // SAFETY: the caller has a line for each panel.
    unsafe {
        let mut lanes = [L::load(from.cast()); PANELS];
        for (panel, lanes) in lanes.iter_mut().enumerate().skip(1) {
            *lanes = L::load(from.add(panel * pitch).cast());
        }
        lanes
    }
}

#[inline(always)]
unsafe fn step<L: Lanes, const ROWS: usize, const PANELS: usize>(sums: &mut [[L; PANELS]; ROWS], at: Cursor) {
    // SAFETY: the quad lies inside the strip.
    unsafe {
        let weights = at.weights::<L, PANELS>();
        for (row, sums) in sums.iter_mut().enumerate() {
            let left = at.left(row);
            for (sum, &weights) in sums.iter_mut().zip(&weights) {
                *sum = sum.add_products(left, weights);
            }
        }
    }
}
