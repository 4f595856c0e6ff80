//! A product on the matrix unit whose right side is computed, as attention's two are.

use super::strips::Strips;
use crate::kernels::lookahead::Span;
use crate::kernels::matrix_unit::convert::pair_columns;
use crate::kernels::matrix_unit::{MatrixKernels, Product, Side, step_values};
use crate::kernels::{Activation, Rows};
use crate::task::{Area, Scratch, Worker};

pub(in crate::ops) struct Computed {
    pub unit: &'static MatrixKernels,
    depth: usize,
    columns: usize,
    strips: Strips,
    left: Area,
    right: Area,
}

impl Computed {
    /// No size may be zero. `rows` is the most that are multiplied at a time.
    pub fn new(unit: &'static MatrixKernels, [rows, depth, columns]: [usize; 3], scratch: &mut Scratch) -> Self {
        let width = 2 * unit.lanes;
        let strips = Strips::new(unit, rows, depth.div_ceil(width));
        let (left, right) = (
            scratch.reserve::<f32>(&[strips.len()]),
            scratch.reserve::<f32>(&[columns.div_ceil(width), strips.pitch()]),
        );
        Self { unit, depth, columns, strips, left, right }
    }

    fn right(&self, worker: &Worker) -> Rows {
        Rows::new(worker.scratch(self.right), self.strips.pitch())
    }

    /// Takes `[depth][columns]` for the right side.
    ///
    /// # Safety
    /// The matrix must be readable, and the worker must have the task's scratch memory.
    pub unsafe fn pack(&self, worker: &Worker, matrix: Rows) {
        // SAFETY: the caller's promise.
        unsafe { (self.unit.pair_rows)(matrix, [self.depth, self.columns], self.right(worker)) }
    }

    /// Takes `[columns][depth]`, a tile at a time by way of the left side's room.
    ///
    /// # Safety
    /// As above.
    pub unsafe fn pack_transposed(&self, worker: &Worker, matrix: Rows) {
        let to = (self.right(worker), step_values(self.unit.lanes));
        // SAFETY: the caller's promise.
        unsafe { pair_columns(self.unit, matrix, [self.depth, self.columns], to, worker.scratch(self.left)) }
    }

    /// # Safety
    /// Both sides must have that many rows, the right side must be packed, and the unit claimed.
    pub unsafe fn multiply(&self, worker: &Worker, left: Rows, rows: usize, output: Rows) {
        // SAFETY: the caller's promise.
        unsafe {
            (self.unit.multiply)(&Product {
                left: self.strips.convert(
                    Side::wide(left, self.unit.lanes),
                    [rows, self.depth],
                    worker.scratch(self.left),
                ),
                whole_steps: self.depth / (2 * self.unit.lanes),
                last_pairs: (self.depth % (2 * self.unit.lanes)).div_ceil(2),
                right: self.right(worker),
                columns: self.columns,
                bias: None,
                earlier: None,
                residual: None,
                activation: Activation::Identity,
                curve: None,
                output: Side::wide(output, self.unit.lanes),
                is_cold: false,
                upcoming: Span::EMPTY,
            })
        }
    }
}
