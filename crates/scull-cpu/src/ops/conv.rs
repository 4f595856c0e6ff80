//! Dense and grouped convolution, and the product with a constant matrix, which is a convolution with one tap.

use std::ops::Range;
use std::sync::Arc;

use scull_ir::{Conv, Result, Tensor};

use super::Site;
use super::geometry::{Geometry, Patches};
use crate::epilogue::Output;
use crate::kernels::Kernels;
use crate::memory::{WeightStore, Weights};
use crate::product::{Left, Panels, ROW_MULTIPLE, Right, multiply};
use crate::task::{Area, Extent, Lines, Matrix, Scratch, Task, Worker, blocks, segments};

/// One packed matrix for each group.
pub(super) struct Filters {
    pub layout: Panels,
    pub groups: usize,
    /// The input channels of a group.
    pub channels: usize,
    /// What a tap in the padding reads.
    pub zeros: Weights,
    pub packed: Weights,
}

impl Filters {
    pub fn of_conv(weights: &Tensor, groups: usize, kernels: &'static Kernels, store: &WeightStore) -> Result<Self> {
        let shape = weights.shape();
        let (depth, [width, channels]) = (weights.len() / shape[0], [2, 1].map(|back| shape[shape.len() - back]));
        let layout = Panels::new(kernels, depth, shape[0] / groups);
        let zeros = store.take(channels * groups.max(width))?;
        Ok(Self { layout, groups, channels, zeros, packed: pack(weights, layout, groups, [1, depth], store)? })
    }

    pub fn of_matrix(weights: &Tensor, kernels: &'static Kernels, store: &WeightStore) -> Result<Self> {
        let [depth, columns] = [0, 1].map(|axis| weights.shape()[axis]);
        let layout = Panels::new(kernels, depth, columns);
        let (zeros, packed) = (store.take(0)?, pack(weights, layout, 1, [columns, 1], store)?);
        Ok(Self { layout, groups: 1, channels: depth, zeros, packed })
    }

    pub fn right(&self, group: usize, panels: Range<usize>) -> Right {
        Right::new(self.layout, self.packed.start().wrapping_add(group * self.layout.len()), panels)
    }

    /// The rows to multiply at a time: many if the weights must come from afar for each block, and otherwise few
    /// enough to stay in the first-level cache for all panels.
    pub fn block_rows(&self) -> usize {
        let row_bytes = 4 * ROW_MULTIPLE * (self.channels + self.layout.columns).max(1);
        let fitting = ((crate::tune(6, 24) << 10) / row_bytes).clamp(2, 8);
        ROW_MULTIPLE * if self.right(0, 0..0).cold { crate::tune(5, 9) } else { fitting }
    }
}

fn pack(weights: &Tensor, layout: Panels, groups: usize, strides: [usize; 2], store: &WeightStore) -> Result<Weights> {
    let (values, mut packed) = (weights.as_slice::<f32>()?, store.take(groups * layout.len())?);
    for group in 0..groups {
        let from = &values[group * layout.depth * layout.columns..][..layout.depth * layout.columns];
        let to = &mut packed.values_mut()[group * layout.len()..][..layout.len()];
        // SAFETY: the slices are a whole matrix and a whole layout.
        unsafe { layout.pack(from.as_ptr(), strides, to.as_mut_ptr()) };
    }
    Ok(packed)
}

enum Source {
    /// Each output row reads the same input row.
    Rows {
        input: Matrix,
        table: Area,
    },
    Patches(Patches),
}

/// Units are output rows, and slices are the panels of all groups.
pub(super) struct Convolution {
    filters: Arc<Filters>,
    source: Source,
    output: Output,
    scratch: Scratch,
}

impl Convolution {
    pub fn new(site: &Site, conv: Option<&Conv>, filters: &Arc<Filters>) -> Self {
        let (mut scratch, input, rows) = (Scratch::default(), site.input(0), filters.block_rows());
        let source = match conv.map(|conv| Geometry::of_conv(site, conv)).filter(|geometry| !geometry.is_pointwise()) {
            Some(geometry) => Source::Patches(Patches::new(geometry, input, filters.channels, rows, &mut scratch)),
            None => Source::Rows { input, table: scratch.reserve::<*const f32>(&[rows]) },
        };
        Self { filters: Arc::clone(filters), source, output: site.output(), scratch }
    }
}

impl Task for Convolution {
    fn extent(&self) -> Extent {
        let Filters { layout, groups, .. } = &*self.filters;
        let lanes = layout.kernels.lanes;
        Extent {
            units: self.output.rows,
            unit_multiple: ROW_MULTIPLE,
            slices: groups * layout.count,
            prefers_slices: layout.columns > self.output.rows,
            cost: groups * layout.len() / lanes + self.output.cost(lanes),
            scratch_bytes: self.scratch.bytes,
        }
    }

    unsafe fn run(&self, units: Range<usize>, slices: Range<usize>, worker: &Worker) {
        let filters = &*self.filters;
        let layout = &filters.layout;
        for rows in blocks(units, filters.block_rows(), ROW_MULTIPLE / 2) {
            // SAFETY: the caller's promise; the scratch memory was sized for a block.
            unsafe {
                let left = match &self.source {
                    Source::Rows { input, table } => {
                        Left::plain(worker.scratch(*table), worker.rows(*input, rows.start), rows.len())
                    }
                    Source::Patches(patches) => patches.left(worker, rows.clone(), filters.zeros.start()),
                };
                let destination = self.output.destination(worker, rows.start);
                for (group, panels) in segments(slices.clone(), layout.count) {
                    let (left, first) = (Left { offset: group * filters.channels, ..left }, group * layout.columns);
                    // A few panels at a time, so that sums and results are still in the cache when next needed.
                    for panels in blocks(panels, crate::tune(7, 256) / layout.usual_width(), 1) {
                        let columns = layout.columns_of(panels.clone());
                        multiply(
                            left,
                            &filters.right(group, panels),
                            &destination.skip_columns(first),
                            &worker.lookahead,
                        );
                        self.output.finish(worker, rows.clone(), first + columns.start..first + columns.end);
                    }
                }
            }
        }
    }

    fn lines(&self) -> Option<Lines> {
        let (windowed, weight_bytes) = (matches!(self.source, Source::Patches(_)), self.filters.packed.bytes());
        let least_units = if self.filters.right(0, 0..0).cold { crate::tune(14, 96) } else { crate::tune(3, 48) };
        Some(Lines { windowed, weight_bytes, least_units, ..Lines::of_rows(self.output.width) })
    }

    fn reach(&self, line: isize) -> Range<isize> {
        match &self.source {
            Source::Rows { .. } => line..line + 1,
            Source::Patches(patches) => patches.geometry.axes[1].reach(line),
        }
    }
}
