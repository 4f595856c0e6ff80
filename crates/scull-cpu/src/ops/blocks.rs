//! The product with block weights. A few rows read them packed. Many share a slice that is unpacked as it is needed.

use std::ops::Range;
use std::sync::Arc;

use scull_ir::{Blocks, Result, Tensor};

use super::Site;
use crate::kernels::blocks::{GROUP, group_lines};
use crate::kernels::product::{Left, Panels, ROW_MULTIPLE, Right, multiply};
use crate::kernels::{Kernels, Rows};
use crate::system::memory::{WeightStore, Weights};
use crate::task::epilogue::Output;
use crate::task::{Area, Extent, Matrix, Scratch, Task, Worker, blocks, fetch_cost};
use crate::vector::MAX_LANES;

/// Columns unpacked at a time. A multiple of every group's width and every panel's.
const SLICE: usize = 48;
const BLOCK_ROWS: usize = 9 * ROW_MULTIPLE;
const FEW_ROWS: usize = 2;

pub(super) struct Filters {
    form: Blocks,
    /// Of a group, in columns and in values.
    width: usize,
    pitch: usize,
    packed: Weights,
}

impl Filters {
    pub fn new(form: Blocks, weights: &Tensor, kernels: &Kernels, store: &WeightStore) -> Result<Self> {
        let width = GROUP * kernels.lanes;
        let (pitch, words) = (width * group_lines(&form), form.size * form.bits / 32);
        let mut packed = store.take(weights.shape()[0].div_ceil(width) * pitch)?;
        let values = packed.values_mut();
        values.fill(0.0);
        for (column, row) in weights.bytes().chunks_exact(form.row_bytes()).enumerate() {
            let mut lane = values[column / width * pitch..][..pitch].iter_mut().skip(column % width).step_by(width);
            for (block, levels) in row[..form.depth * form.bits / 8].as_chunks().0.chunks(words).enumerate() {
                let parameters = form.parameters(row, block).into_iter().take(1 + usize::from(form.has_zeros));
                let own = parameters.chain(levels.iter().map(|&word| f32::from_le_bytes(word)));
                own.zip(&mut lane).for_each(|(value, to)| *to = value);
            }
        }
        Ok(Self { form, width, pitch, packed })
    }

    fn group_at(&self, column: usize) -> *const f32 {
        self.packed.start().wrapping_add(column / self.width * self.pitch)
    }
}

/// Units are rows, and slices are runs of columns.
pub(super) struct BlockMatMul {
    kernels: &'static Kernels,
    filters: Arc<Filters>,
    input: Matrix,
    output: Output,
    table: Area,
    unpacked: Area,
    scratch: Scratch,
}

impl BlockMatMul {
    pub fn new(site: &Site, filters: &Arc<Filters>) -> Self {
        let (output, mut scratch) = (site.output(), Scratch::default());
        let depth = if output.rows > FEW_ROWS { filters.form.depth } else { 0 };
        let (table, unpacked) = (scratch.reserve::<*const f32>(&[BLOCK_ROWS]), scratch.reserve::<f32>(&[depth, SLICE]));
        Self {
            kernels: site.kernels(),
            filters: filters.clone(),
            input: site.input(0),
            output,
            table,
            unpacked,
            scratch,
        }
    }

    /// # Safety
    /// `to` must have room for the layout, whose columns are those from `first` on.
    unsafe fn unpack(&self, first: usize, layout: &Panels, to: *mut f32) {
        let mut spare = [0.0; MAX_LANES];
        let spare = Rows::new(spare.as_mut_ptr(), 0);
        let target = |column: usize| {
            let (start, width) = layout.panel((column / layout.usual_width()).min(layout.count - 1));
            let own = Rows::new(to.wrapping_add(start * layout.depth + column - start), width);
            if column < layout.columns { own } else { spare }
        };
        for column in (0..layout.columns).step_by(self.filters.width) {
            let targets = std::array::from_fn(|vector| target(column + vector * self.kernels.lanes));
            // SAFETY: the caller's promise. A vector past the last column goes to the spare one.
            unsafe { (self.kernels.unpack_blocks)(&self.filters.form, self.filters.group_at(first + column), targets) };
        }
    }
}

impl Task for BlockMatMul {
    fn extent(&self) -> Extent {
        let (lanes, depth, Output { rows, columns, .. }) = (self.kernels.lanes, self.filters.form.depth, &self.output);
        let vectors = depth * columns.div_ceil(lanes);
        Extent {
            units: *rows,
            unit_multiple: ROW_MULTIPLE,
            slices: columns.div_ceil(SLICE),
            unit_setup: fetch_cost(depth),
            slices_setup: 3 * vectors,
            cost: vectors + self.output.cost(lanes),
            kept_units: 0,
            scatter_cost: 0,
            scratch_bytes: self.scratch.bytes,
        }
    }

    unsafe fn run(&self, units: Range<usize>, slices: Range<usize>, worker: &Worker) {
        let (filters, columns) = (&*self.filters, slices.start * SLICE..self.output.columns.min(slices.end * SLICE));
        if self.output.rows <= FEW_ROWS {
            // SAFETY: the caller's promise.
            unsafe {
                for first in columns.clone().step_by(filters.width) {
                    for row in units.clone() {
                        let (left, count) =
                            (worker.rows(self.input, row).start, filters.width.min(columns.end - first));
                        let to = self.output.destination(worker, row).skip_columns(first);
                        (self.kernels.row_by_blocks)(left, &filters.form, filters.group_at(first), count, &to);
                    }
                }
                return self.output.finish(worker, units, columns);
            }
        }
        for rows in blocks(units, BLOCK_ROWS, ROW_MULTIPLE) {
            // SAFETY: the caller's promise; the scratch memory was sized for a slice and a block.
            unsafe {
                let left = Left::plain(worker.scratch(self.table), worker.rows(self.input, rows.start), rows.len());
                for first in columns.clone().step_by(SLICE) {
                    let layout = Panels::new(self.kernels, filters.form.depth, SLICE.min(columns.end - first));
                    self.unpack(first, &layout, worker.scratch(self.unpacked));
                    let right =
                        Right { layout, packed: worker.scratch(self.unpacked), panels: 0..layout.count, cold: false };
                    let to = self.output.destination(worker, rows.start).skip_columns(first);
                    multiply(left, &right, &to, &worker.lookahead);
                    self.output.finish(worker, rows.clone(), first..first + layout.columns);
                }
            }
        }
    }
}
