//! The left side of a plain matrix product, laid out as the right side is.

use crate::kernels::Rows;
use crate::kernels::matrix_unit::{Conversion, Converted, MatrixKernels, step_values};

/// The tables for up to so many rows and steps.
pub(super) struct Strips {
    unit: &'static MatrixKernels,
    row_pitch: usize,
    tiles: Vec<usize>,
    steps: Vec<usize>,
    targets: Vec<u32>,
}

impl Strips {
    pub fn new(unit: &'static MatrixKernels, rows: usize, steps: usize) -> Self {
        let (side, step) = (unit.lanes, step_values(unit.lanes));
        let tiles = (0..rows.div_ceil(side)).map(|tile| tile / 2 * steps * step + tile % 2 * side * side).collect();
        Self {
            unit,
            row_pitch: side,
            tiles,
            steps: (0..steps).map(|index| index * step).collect(),
            targets: (0..rows as u32).collect(),
        }
    }

    /// For whole tiles of rows that are bf16 already, and are read where they lie.
    pub fn in_place(unit: &'static MatrixKernels, rows: usize, steps: usize, row_pitch: usize) -> Self {
        let starts = |count: usize, pitch: usize| (0..count).map(|index| index * unit.lanes * pitch).collect();
        let (tiles, steps) = (starts(rows / unit.lanes, row_pitch), starts(steps, 1));
        Self { unit, row_pitch, tiles, steps, targets: (0..rows as u32).collect() }
    }

    /// The values in a strip.
    pub fn pitch(&self) -> usize {
        self.steps.len() * step_values(self.unit.lanes)
    }

    /// The values in all.
    pub fn len(&self) -> usize {
        self.tiles.len().div_ceil(2) * self.pitch()
    }

    pub fn at(&self, start: *const f32, rows: usize, steps: usize) -> Converted<'_> {
        Converted {
            start,
            pitch: self.row_pitch,
            tiles: &self.tiles,
            steps: &self.steps[..steps],
            targets: &self.targets[..rows],
        }
    }

    /// # Safety
    /// The rows must be readable, and `to` must have room for them.
    pub unsafe fn convert(
        &self,
        (from, is_narrow): (Rows, bool),
        [rows, depth]: [usize; 2],
        to: *mut f32,
    ) -> Converted<'_> {
        let (side, step_pitch) = (self.unit.lanes, step_values(self.unit.lanes));
        for first in (0..rows).step_by(2 * side) {
            let (from, to) = (from.skip(first, 0), Rows::new(to.wrapping_add(self.tiles[first / side]), side));
            // SAFETY: the caller's promise.
            unsafe {
                (self.unit.convert)(&Conversion {
                    from,
                    is_narrow,
                    rows: (rows - first).min(2 * side),
                    depth,
                    to,
                    step_pitch,
                })
            };
        }
        self.at(to, rows, depth.div_ceil(2 * side))
    }
}
