//! Matrix products whose right side is computed, or batched. It is packed as it is used, if enough rows share it.

use std::ops::Range;

use super::{Site, offset_of};
use crate::kernels::product::{Destination, Left, Panels, ROW_MULTIPLE, Right, multiply};
use crate::kernels::unpacked::FEW_ROWS;
use crate::kernels::{Kernels, Rows};
use crate::task::epilogue::Output;
use crate::task::{Area, Extent, Matrix, Scratch, Task, Worker, blocks, fetch_cost, segments};

const BLOCK_ROWS: usize = 4 * ROW_MULTIPLE;

/// Columns packed at a time. A multiple of every panel width.
const SLICE: usize = 96;

/// A matrix for each position of the batch.
struct Side {
    first: Matrix,
    batch_strides: Vec<usize>,
}

/// Units are the rows of all batches, and slices are runs of columns.
pub(super) struct MatMul {
    kernels: &'static Kernels,
    batch: Vec<usize>,
    rows: usize,
    depth: usize,
    sides: [Side; 2],
    /// From one column of the right side to the next. Unless that is 1, its pitch is.
    across: usize,
    output: Output,
    table: Area,
    packed: Area,
    scratch: Scratch,
}

impl MatMul {
    pub fn new(site: &Site) -> Self {
        let (output, right) = (site.output(), site.input_shape(1));
        let (axes, depth) = (right.len() - 2, right[right.len() - 2]);
        let batch = site.shape(&site.step.output)[..axes].to_vec();
        let side = |index: usize| {
            let strides = site.strides(&site.step.inputs[index]);
            let first =
                if axes == 0 { site.input(index) } else { Matrix { pitch: strides[axes], ..site.input(index) } };
            Side { first, batch_strides: strides[..axes].to_vec() }
        };
        let across = if right[axes + 1] > 1 { site.strides(&site.step.inputs[1])[axes + 1] } else { 1 };
        let mut scratch = Scratch::default();
        Self {
            kernels: site.kernels(),
            rows: output.rows / batch.iter().product::<usize>(),
            batch,
            depth,
            sides: [0, 1].map(side),
            across,
            output,
            table: scratch.reserve::<*const f32>(&[BLOCK_ROWS]),
            packed: scratch.reserve::<f32>(&[depth.max(1), SLICE]),
            scratch,
        }
    }

    /// Multiplies one row by so many columns as they lie.
    ///
    /// # Safety
    /// All three must be valid.
    unsafe fn row_by(&self, worker: &Worker, row: *const f32, right: Rows, columns: usize, to: &Destination) {
        let sums = Rows::new(worker.scratch(self.packed), 0);
        // SAFETY: the caller's promise; the scratch memory has room for a slice's sums.
        unsafe {
            if self.across == 1 {
                return (self.kernels.row_by_rows)(row, right, [self.depth, columns], to);
            }
            for own in blocks(0..columns, SLICE, 1) {
                let right = Rows::new(right.start, self.across).skip(own.start, 0);
                (self.kernels.row_by_columns)(row, right, [own.len(), self.depth], sums.start);
                // A product by one takes the sums through the epilogue.
                (self.kernels.row_by_rows)(&1.0, sums, [1, own.len()], &to.skip_columns(own.start));
            }
        }
    }
}

impl Task for MatMul {
    fn extent(&self) -> Extent {
        let (lanes, Output { rows, columns, .. }) = (self.kernels.lanes, &self.output);
        Extent {
            units: *rows,
            unit_multiple: self.rows.min(BLOCK_ROWS),
            slices: columns.div_ceil(SLICE),
            unit_setup: fetch_cost(self.depth),
            slices_setup: fetch_cost(self.depth * columns),
            cost: self.depth * columns.div_ceil(lanes) + self.output.cost(lanes),
            kept_units: 0,
            scatter_cost: 0,
            scratch_bytes: self.scratch.bytes,
        }
    }

    unsafe fn run(&self, units: Range<usize>, slices: Range<usize>, worker: &Worker) {
        for (position, rows) in segments(units, self.rows) {
            let offset = |side: &Side| offset_of(position, &self.batch, &side.batch_strides);
            let [a, b] = self.sides.each_ref().map(|side| worker.rows(side.first, 0).skip(0, offset(side)));
            if self.rows <= FEW_ROWS {
                let columns = slices.start * SLICE..self.output.columns.min(slices.end * SLICE);
                for (left, row) in rows.map(|row| (a.at(row, 0), position * self.rows + row)) {
                    let to = self.output.destination(worker, row).skip_columns(columns.start);
                    // SAFETY: the caller's promise.
                    unsafe {
                        self.row_by(worker, left, b.skip(0, columns.start * self.across), columns.len(), &to);
                        self.output.finish(worker, row..row + 1, columns.clone());
                    }
                }
                continue;
            }
            for first in slices.clone().map(|slice| slice * SLICE) {
                let layout = Panels::new(self.kernels, self.depth, SLICE.min(self.output.columns - first));
                let right = Right { layout, packed: worker.scratch(self.packed), panels: 0..layout.count, cold: false };
                // SAFETY: the caller's promise; the scratch memory was sized for a slice and a block.
                unsafe {
                    layout.pack(b.at(0, first * self.across), [b.pitch, self.across], worker.scratch(self.packed));
                    for rows in blocks(rows.clone(), BLOCK_ROWS, ROW_MULTIPLE) {
                        let left = Left::plain(worker.scratch(self.table), a.skip(rows.start, 0), rows.len());
                        let row = position * self.rows + rows.start;
                        multiply(
                            left,
                            &right,
                            &self.output.destination(worker, row).skip_columns(first),
                            &worker.lookahead,
                        );
                        self.output.finish(worker, row..row + rows.len(), first..first + layout.columns);
                    }
                }
            }
        }
    }
}
