//! Dense and grouped convolution, and the product with a constant matrix, which is a convolution with one tap.

use std::ops::Range;
use std::sync::Arc;

use scull_ir::{Conv, Result, Tensor};

use super::Site;
use super::geometry::{Geometry, Patches};
use crate::kernels::Kernels;
use crate::kernels::product::{Left, Panels, Right, multiply_taps};
use crate::system::memory::{WeightStore, Weights};
use crate::task::epilogue::Output;
use crate::task::{Area, Extent, Lines, Matrix, Scratch, Task, Worker, blocks, fetch_cost, segments};

/// The input and output of a block of rows, where the weights are at hand: most of a first-level cache.
const BLOCK_BYTES: usize = 24 << 10;

/// The rows that share one fetch of distant weights, and the columns whose sums are in flight together. Both sides of
/// such a block stay in the second-level cache.
const COLD_BLOCK_ROWS: usize = 216;
const BLOCK_COLUMNS: usize = 256;

/// One packed matrix for each group.
pub(super) struct Filters {
    pub layout: Panels,
    pub groups: usize,
    /// The input channels of a group.
    pub channels: usize,
    /// What a tap in the padding reads.
    pub zeros: Weights,
    pub packed: Weights,
    /// Whether a tap that reads only padding adds nothing, and is a run of the layout's depth.
    skips_padding: bool,
}

impl Filters {
    pub fn of_conv(weights: &Tensor, groups: usize, kernels: &'static Kernels, store: &WeightStore) -> Result<Self> {
        let shape = weights.shape();
        let (depth, [width, channels]) = (weights.len() / shape[0], [2, 1].map(|back| shape[shape.len() - back]));
        let layout = Panels::new(kernels, depth, shape[0] / groups);
        let packed = pack(weights, layout, [1, depth], store)?;
        let is_finite = |values: &[f32]| values.iter().fold(true, |all, value| all & value.is_finite());
        let skips_padding = depth > channels && is_finite(weights.as_slice()?);
        Ok(Self { layout, groups, channels, zeros: store.take(channels * groups.max(width))?, packed, skips_padding })
    }

    pub fn of_matrix(weights: &Tensor, kernels: &'static Kernels, store: &WeightStore) -> Result<Self> {
        let [depth, columns] = [0, 1].map(|axis| weights.shape()[axis]);
        let layout = Panels::new(kernels, depth, columns);
        let packed = pack(weights, layout, [columns, 1], store)?;
        Ok(Self { layout, groups: 1, channels: depth, zeros: store.take(0)?, packed, skips_padding: false })
    }

    pub fn right(&self, group: usize, panels: Range<usize>) -> Right {
        Right::new(self.layout, self.packed.start().wrapping_add(group * self.layout.len()), panels)
    }

    /// The rows to multiply at a time: many if the weights must come from afar for each block, and otherwise few
    /// enough to stay in the first-level cache for all panels.
    pub fn block_rows(&self) -> usize {
        let multiple = self.layout.tile_height();
        let fitting = (BLOCK_BYTES / (4 * (self.channels + self.layout.columns).max(1))).clamp(48, 192);
        (if self.layout.is_cold() { COLD_BLOCK_ROWS } else { fitting }).next_multiple_of(multiple)
    }
}

/// Packs each matrix of this size in the weights.
fn pack(weights: &Tensor, layout: Panels, strides: [usize; 2], store: &WeightStore) -> Result<Weights> {
    let (values, size) = (weights.as_slice::<f32>()?, (layout.depth * layout.columns).max(1));
    let mut packed = store.take(values.len() / size * layout.len())?;
    for (from, to) in values.chunks_exact(size).zip(packed.values_mut().chunks_exact_mut(layout.len().max(1))) {
        // SAFETY: the slices are a whole matrix and a whole layout.
        unsafe { layout.pack(from.as_ptr(), strides, to.as_mut_ptr()) };
    }
    Ok(packed)
}

/// Where the left side comes from.
pub(super) enum Source {
    /// Each output row reads the same input row.
    Rows {
        input: Matrix,
        table: Area,
    },
    Patches(Patches),
}

impl Source {
    /// `channels` is what one tap reads of a pixel, and `rows` the largest block.
    pub fn new(site: &Site, conv: Option<&Conv>, channels: usize, rows: usize, scratch: &mut Scratch) -> Self {
        let input = site.input(0);
        match conv.map(|conv| Geometry::of_conv(site, conv)).filter(|geometry| !geometry.is_pointwise()) {
            Some(geometry) => Self::Patches(Patches::new(geometry, input, channels, rows, scratch)),
            None => Self::Rows { input, table: scratch.reserve::<*const f32>(&[rows]) },
        }
    }

    /// # Safety
    /// As for [`Patches::left`].
    pub unsafe fn left(&self, worker: &Worker, rows: Range<usize>, zeros: *const f32) -> Left {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Rows { input, table } => {
                    Left::plain(worker.scratch(*table), worker.rows(*input, rows.start), rows.len())
                }
                Self::Patches(patches) => patches.left(worker, rows, zeros),
            }
        }
    }

    pub fn reach(&self, line: isize) -> Range<isize> {
        match self {
            Self::Rows { .. } => line..line + 1,
            Self::Patches(patches) => patches.geometry.axes[1].reach(line),
        }
    }
}

/// Units are output rows, and slices are the panels of all groups.
pub(super) struct Convolution {
    filters: Arc<Filters>,
    source: Source,
    /// Set if the others lie in the padding for every output.
    taps: Option<Range<usize>>,
    output: Output,
    scratch: Scratch,
}

impl Convolution {
    pub fn new(site: &Site, conv: Option<&Conv>, filters: &Arc<Filters>) -> Self {
        Self::after(site, conv, filters, Scratch::default())
    }

    /// As part of another task, whose scratch memory comes first.
    pub fn after(site: &Site, conv: Option<&Conv>, filters: &Arc<Filters>, mut scratch: Scratch) -> Self {
        let rows = filters.block_rows();
        let source = Source::new(site, conv, filters.channels, rows, &mut scratch);
        let taps = match &source {
            Source::Patches(patches) if filters.skips_padding => patches.taps_in_use(),
            _ => None,
        };
        Self { filters: Arc::clone(filters), source, taps, output: site.output(), scratch }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    /// Computes some rows again, in the columns of whole panels.
    ///
    /// # Safety
    /// As for [`Task::run`].
    pub unsafe fn redo(&self, rows: Range<usize>, columns: Range<usize>, worker: &Worker) {
        let (width, count) = (self.filters.layout.usual_width(), self.filters.layout.count);
        // SAFETY: the caller's promise.
        unsafe { self.run(rows, columns.start / width..columns.end.div_ceil(width).min(count), worker) }
    }
}

impl Task for Convolution {
    fn extent(&self) -> Extent {
        let Filters { layout, groups, .. } = &*self.filters;
        let lanes = layout.kernels.lanes;
        Extent {
            units: self.output.rows,
            unit_multiple: self.filters.layout.tile_height(),
            slices: groups * layout.count,
            cost: groups * layout.len() / lanes + self.output.cost(lanes),
            unit_setup: fetch_cost(self.filters.channels),
            slices_setup: if self.filters.layout.is_cold() { fetch_cost(groups * layout.len()) } else { 0 },
            kept_units: 0,
            scatter_cost: 0,
            scratch_bytes: self.scratch.bytes,
        }
    }

    unsafe fn run(&self, units: Range<usize>, slices: Range<usize>, worker: &Worker) {
        let filters = &*self.filters;
        let layout = &filters.layout;
        let _mode = self.output.kernel_mode();
        for (block, rows) in blocks(units, filters.block_rows(), filters.layout.tile_height()).enumerate() {
            // Even small weights come from afar the first time.
            let is_first_use = block == 0 && !worker.in_band;
            // SAFETY: the caller's promise; the scratch memory was sized for a block.
            unsafe {
                let left = self.source.left(worker, rows.clone(), filters.zeros.start());
                let destination = self.output.destination(worker, rows.start);
                for (group, panels) in segments(slices.clone(), layout.count) {
                    let (left, first) = (Left { offset: group * filters.channels, ..left }, group * layout.columns);
                    for panels in blocks(panels, BLOCK_COLUMNS / layout.usual_width(), 1) {
                        let columns = layout.columns_of(panels.clone());
                        let mut right = filters.right(group, panels);
                        right.cold |= is_first_use;
                        let taps = self.taps.clone().unwrap_or(0..left.taps);
                        multiply_taps(left, taps, &right, &destination.skip_columns(first), &worker.lookahead);
                        self.output.finish(worker, rows.clone(), first + columns.start..first + columns.end);
                    }
                }
            }
        }
    }

    fn lines(&self) -> Option<Lines> {
        let (windowed, weight_bytes) = (matches!(self.source, Source::Patches(_)), self.filters.packed.bytes());
        let least_units = if self.filters.layout.is_cold() { 96 } else { 48 };
        Some(Lines { windowed, weight_bytes, least_units, ..Lines::of_rows(self.output.width) })
    }

    fn reach(&self, line: isize) -> Range<isize> {
        self.source.reach(line)
    }
}
