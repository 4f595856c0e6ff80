//! The left side of a plain matrix product, laid out as the right side is.

use crate::kernels::Rows;
use crate::kernels::matrix_unit::{Conversion, Converted, MatrixKernels, Offsets, Side, step_values};

/// The tables for up to so many rows and steps.
pub(super) struct Strips {
    unit: &'static MatrixKernels,
    pub offsets: Offsets,
}

impl Strips {
    pub fn new(unit: &'static MatrixKernels, rows: usize, steps: usize) -> Self {
        let (side, step) = (unit.lanes, step_values(unit.lanes));
        let tiles = (0..rows.div_ceil(side)).map(|tile| tile / 2 * steps * step + tile % 2 * side * side).collect();
        Self { unit, offsets: Offsets { pitch: side, tiles, steps: (0..steps).map(|index| index * step).collect() } }
    }

    /// The values in a strip.
    pub fn pitch(&self) -> usize {
        self.offsets.steps.len() * step_values(self.unit.lanes)
    }

    /// The values in all.
    pub fn len(&self) -> usize {
        self.offsets.tiles.len().div_ceil(2) * self.pitch()
    }

    /// # Safety
    /// The rows must be readable, and `to` must have room for them.
    pub unsafe fn convert(&self, from: Side, [rows, depth]: [usize; 2], to: *mut f32) -> Converted<'_> {
        let (side, step_pitch) = (self.unit.lanes, step_values(self.unit.lanes));
        for first in (0..rows).step_by(2 * side) {
            let (from, to) = (from.skip(first, 0), Rows::new(to.wrapping_add(self.offsets.tiles[first / side]), side));
            // SAFETY: the caller's promise.
            unsafe {
                (self.unit.convert)(&Conversion { from, rows: (rows - first).min(2 * side), depth, to, step_pitch })
            };
        }
        self.offsets.at(to, rows, depth.div_ceil(2 * side))
    }
}
