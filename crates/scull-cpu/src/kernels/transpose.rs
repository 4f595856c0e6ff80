//! Transposes of 32-bit values, four by four, in instructions that every x86-64 and 64-bit Arm core has.

use super::Rows;

/// The values along each side of a block, few enough for both sides' cache lines to stay put.
const SIDE: usize = 32;

/// Copies element `(row, column)` to `(column, row)`.
///
/// # Safety
/// Both sides must be valid and must not overlap.
pub(crate) unsafe fn transpose(from: Rows, to: Rows, rows: usize, columns: usize) {
    // SAFETY: the caller's promise. A square at the edge overlaps the one before.
    unsafe {
        if rows < 4 || columns < 4 {
            return (0..rows)
                .for_each(|row| (0..columns).for_each(|column| *to.at(column, row) = *from.at(row, column)));
        }
        for top in (0..rows).step_by(SIDE) {
            for left in (0..columns).step_by(SIDE) {
                for column in (left..columns.min(left + SIDE)).step_by(4).map(|column| column.min(columns - 4)) {
                    for row in (top..rows.min(top + SIDE)).step_by(4).map(|row| row.min(rows - 4)) {
                        square([0, 1, 2, 3].map(|line| from.at(row + line, column)), to.skip(column, row));
                    }
                }
            }
        }
    }
}

/// Makes pixels of three adjacent channels out of three planes, as at the input of a model of colour images.
///
/// # Safety
/// As for [`transpose`].
pub(crate) unsafe fn interleave_three(planes: Rows, to: *mut f32, pixels: usize) {
    let (to, whole) = (Rows::new(to, 3), pixels.saturating_sub(1) / 4 * 4);
    // SAFETY: the caller's promise. A square's fourth channel spills into the next pixel, which is written later.
    unsafe {
        for pixel in (0..whole).step_by(4) {
            square([0, 1, 2, 2].map(|plane| planes.at(plane, pixel)), to.skip(pixel, 0));
        }
        transpose(planes.skip(0, whole), to.skip(whole, 0), 3, pixels - whole);
    }
}

/// The same in bytes.
///
/// # Safety
/// As for [`transpose`].
pub(crate) unsafe fn interleave_three_bytes(planes: [*const u8; 3], to: *mut u8, pixels: usize) {
    const RUN: usize = 64;
    // SAFETY: the caller's promise. A pixel's fourth byte spills into the next, which is written later.
    unsafe {
        let whole = pixels.saturating_sub(1) / RUN * RUN;
        for first in (0..whole).step_by(RUN) {
            let [a, b, c] = planes.map(|plane| *plane.add(first).cast::<[u8; RUN]>());
            let words: [u32; RUN] =
                std::array::from_fn(|at| u32::from(a[at]) | u32::from(b[at]) << 8 | u32::from(c[at]) << 16);
            (first..).zip(words).for_each(|(pixel, word)| *to.add(3 * pixel).cast() = word.to_le_bytes());
        }
        (whole..pixels).for_each(|pixel| *to.add(3 * pixel).cast() = planes.map(|plane| *plane.add(pixel)));
    }
}

/// Writes the four rows of the result in order.
#[inline(always)]
unsafe fn square(from: [*mut f32; 4], to: Rows) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller has four values in each of four rows on both sides, and SSE is part of x86-64.
    unsafe {
        use std::arch::x86_64::{_MM_TRANSPOSE4_PS, _mm_loadu_ps, _mm_storeu_ps};
        let [mut a, mut b, mut c, mut d] = from.map(|row| _mm_loadu_ps(row));
        _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d);
        [a, b, c, d].into_iter().enumerate().for_each(|(row, values)| _mm_storeu_ps(to.at(row, 0), values));
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: the caller has four values in each of four rows on both sides.
    unsafe {
        let rows = from.map(|row| *row.cast::<[u32; 4]>());
        (0..4).for_each(|column| *to.at(column, 0).cast::<[u32; 4]>() = rows.map(|row| row[column]));
    }
}
