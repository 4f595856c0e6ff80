//! The micro-kernel behind every matrix product and dense convolution.
//!
//! The left side is never packed: it arrives as a table of row pointers for each tap, so a convolution needs no im2col
//! buffer and a padded pixel is a pointer to zeros.

use std::sync::atomic::{Ordering, compiler_fence};

use super::{Activation, Rows};
use crate::vector::{Vector, prefetch};

/// One panel of the right side, against many rows of the left.
pub(crate) struct Strip {
    /// `taps` lists of row pointers, each `table_pitch` after the one before.
    pub table: *const *const f32,
    pub table_pitch: usize,
    pub taps: usize,
    /// Each row contributes `depth` values per tap, from `offset` on.
    pub offset: usize,
    pub depth: usize,
    /// `[taps * depth][vectors * LANES]`.
    pub panel: *const f32,
    /// The depth from one panel to the next.
    pub whole_depth: usize,
    /// What the sums start from: a bias with a pitch of zero, or the sums so far.
    pub initial: Rows,
    pub residual: Option<Rows>,
    pub activation: Activation,
    pub output: Rows,
    /// Whether the output is likely to be outside the cache.
    pub cold_output: bool,
    /// Lanes in use in the panel's last vector.
    pub last_lanes: usize,
    /// Where to prefetch next, and the bytes to move on each time.
    pub upcoming: *const u8,
    pub upcoming_step: usize,
}

/// Values in a cache line.
pub(crate) const LINE: usize = 16;

/// The prefetches in every four steps of depth, for a panel of this many values' width: half the lines that those read.
pub(crate) const fn prefetches(width: usize) -> usize {
    if width < 2 * LINE { 2 } else { width / 8 }
}

/// Computes `count` tiles of `ROWS` rows, from `first_row` on, and moves `upcoming` along.
///
/// # Safety
/// Everything that `strip` describes must be valid for those rows.
#[inline(always)]
pub(crate) unsafe fn tiles<V: Vector, const ROWS: usize, const VECTORS: usize>(
    strip: &mut Strip,
    first_row: usize,
    count: usize,
) {
    for tile in 0..count {
        let row = first_row + tile * ROWS;
        if let Some(residual) = strip.residual {
            request::<V, ROWS, VECTORS>(residual.skip(row, 0));
        }
        if strip.cold_output {
            // A row that starts in the middle of a line shares that line with the panel before.
            request::<V, ROWS, VECTORS>(strip.output.skip(row, LINE - 1));
        }
        // SAFETY: the caller's promise.
        unsafe {
            let mut sums = [[V::zero(); VECTORS]; ROWS];
            read::<V, ROWS, VECTORS, false>(&mut sums, strip.initial.skip(row, 0), strip.last_lanes);
            accumulate::<V, ROWS, VECTORS>(&mut sums, strip, row);
            finish(sums, strip, row);
        }
    }
}

/// The panels that one row is multiplied by at a time. Memory delivers several streams faster than one.
pub(crate) const STREAMS: usize = 4;

/// Computes one row against [`STREAMS`] adjacent panels of `VECTORS` in all. The strip must cover their whole depth.
///
/// # Safety
/// As for [`tiles`].
#[inline(always)]
pub(crate) unsafe fn streaming<V: Vector, const VECTORS: usize>(strip: &Strip, row: usize) {
    let (mut sums, vectors) = ([[V::zero(); VECTORS]], VECTORS / STREAMS);
    let (mut panel, pitch) = (strip.panel, strip.whole_depth * vectors * V::LANES);
    // SAFETY: the caller's promise.
    unsafe {
        read::<V, 1, VECTORS, false>(&mut sums, strip.initial.skip(row, 0), strip.last_lanes);
        for tap in 0..strip.taps {
            let values = *strip.table.add(tap * strip.table_pitch + row);
            for k in strip.offset..strip.offset + strip.depth {
                let left = V::splat(*values.add(k));
                for (index, sum) in sums[0].iter_mut().enumerate() {
                    *sum = left.mul_add(V::load(panel.add(index / vectors * pitch + index % vectors * V::LANES)), *sum);
                }
                panel = panel.add(vectors * V::LANES);
            }
        }
        finish(sums, strip, row);
    }
}

#[inline(always)]
unsafe fn finish<V: Vector, const ROWS: usize, const VECTORS: usize>(
    mut sums: [[V; VECTORS]; ROWS],
    strip: &Strip,
    row: usize,
) {
    // SAFETY: the tile lies inside the strip.
    unsafe {
        if let Some(residual) = strip.residual {
            read::<V, ROWS, VECTORS, true>(&mut sums, residual.skip(row, 0), strip.last_lanes);
        }
        strip.activation.apply(&mut sums);
        write(&sums, strip.output.skip(row, 0), strip.last_lanes);
    }
}

/// Asks for a tile's cache lines, which then arrive while its sums are formed.
#[inline(always)]
fn request<V: Vector, const ROWS: usize, const VECTORS: usize>(tile: Rows) {
    for row in 0..ROWS {
        for line in 0..(VECTORS * V::LANES).div_ceil(LINE) {
            prefetch(tile.at(row, line * LINE).cast());
        }
    }
}

#[inline(always)]
unsafe fn accumulate<V: Vector, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    strip: &mut Strip,
    row: usize,
) {
    let (mut panel, mut upcoming, upcoming_step) = (strip.panel, strip.upcoming, strip.upcoming_step);
    let width = VECTORS * V::LANES;
    // SAFETY: the table has `taps` lists, each row `offset + depth` values, and the panel a line for each pair.
    unsafe {
        for tap in 0..strip.taps {
            let rows: [*const f32; ROWS] = *strip.table.add(tap * strip.table_pitch + row).cast();
            let (mut k, end) = (strip.offset, strip.offset + strip.depth);
            // With more rows, the step is read afresh: as a local it would take a register that the row pointers need.
            macro_rules! four_steps {
                () => {
                    for _ in 0..prefetches(width) {
                        prefetch(upcoming);
                        upcoming = upcoming.wrapping_add(if ROWS > 6 { strip.upcoming_step } else { upcoming_step });
                    }
                    step::<V, ROWS, VECTORS>(sums, &rows, k, panel);
                    step::<V, ROWS, VECTORS>(sums, &rows, k + 1, panel.add(width));
                    step::<V, ROWS, VECTORS>(sums, &rows, k + 2, panel.add(2 * width));
                    step::<V, ROWS, VECTORS>(sums, &rows, k + 3, panel.add(3 * width));
                    (k, panel) = (k + 4, panel.add(4 * width));
                };
            }
            // Twelve sums, the most on AVX2, take so few cycles a step that the loop's own instructions show.
            if const { ROWS * VECTORS == 12 && V::LANES == 8 } {
                while k + 8 <= end {
                    four_steps!();
                    four_steps!();
                }
            }
            while k != end - strip.depth % 4 {
                four_steps!();
            }
            while k != end {
                step::<V, ROWS, VECTORS>(sums, &rows, k, panel);
                (k, panel) = (k + 1, panel.add(width));
            }
        }
    }
    strip.upcoming = upcoming;
}

#[inline(always)]
unsafe fn step<V: Vector, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    rows: &[*const f32; ROWS],
    k: usize,
    panel: *const f32,
) {
    // The largest tiles have no registers to spare for loads hoisted from the next step.
    compiler_fence(Ordering::SeqCst);
    let mut right = [V::zero(); VECTORS];
    // SAFETY: see `accumulate`.
    unsafe {
        for (index, vector) in right.iter_mut().enumerate() {
            *vector = V::load(panel.add(index * V::LANES));
        }
        for row in 0..ROWS {
            let left = V::splat(*rows[row].add(k));
            for index in 0..VECTORS {
                sums[row][index] = left.accumulate(right[index], sums[row][index]);
            }
        }
    }
}

/// Loads a tile into `sums`, or adds it to them.
#[inline(always)]
unsafe fn read<V: Vector, const ROWS: usize, const VECTORS: usize, const ADD: bool>(
    sums: &mut [[V; VECTORS]; ROWS],
    from: Rows,
    last_lanes: usize,
) {
    for (row, sums) in sums.iter_mut().enumerate() {
        for (index, sum) in sums.iter_mut().enumerate() {
            let lanes = if index + 1 < VECTORS { V::LANES } else { last_lanes };
            // SAFETY: the tile lies inside `from`.
            let value = unsafe { V::load_up_to(from.at(row, index * V::LANES), lanes) };
            *sum = if ADD { *sum + value } else { value };
        }
    }
}

#[inline(always)]
unsafe fn write<V: Vector, const ROWS: usize, const VECTORS: usize>(
    sums: &[[V; VECTORS]; ROWS],
    to: Rows,
    last_lanes: usize,
) {
    // SAFETY: the tile lies inside `to`.
    unsafe {
        if last_lanes == V::LANES {
            for (row, sums) in sums.iter().enumerate() {
                for (index, sum) in sums.iter().enumerate() {
                    sum.store(to.at(row, index * V::LANES));
                }
            }
            return;
        }
        let mut last = [V::zero(); ROWS];
        for (row, sums) in sums.iter().enumerate() {
            for (index, sum) in sums[..VECTORS - 1].iter().enumerate() {
                sum.store(to.at(row, index * V::LANES));
            }
            last[row] = sums[VECTORS - 1];
        }
        for (row, sum) in last.iter().enumerate() {
            sum.store_partial(to.at(row, (VECTORS - 1) * V::LANES), last_lanes);
        }
    }
}
