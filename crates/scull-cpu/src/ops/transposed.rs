//! Transposed convolution, as an ordinary one that makes a whole cell of `stride` outputs per axis at each position.
//!
//! Along an axis, output `o` is phase `(o + pad) % stride` of cell `(o + pad) / stride`. Tap `k` adds input `i` to phase
//! `k * dilation % stride` of cell `i + k * dilation / stride`. Each output is computed once, with no sums in memory.
//!
//! Where a phase has no tap for an input of its cell, its weight is zero. That would let in an infinity or a NaN which the output
//! does not read, so a block with a NaN in it is computed again, a phase at a time and without those inputs.

use std::ops::Range;
use std::sync::Arc;

use scull_ir::{Conv, DType, ReduceKind, Result, Tensor};

use super::geometry::{Axis, Geometry, Patches};
use super::{Site, conv};
use crate::kernels::product::{Destination, Left, Panels, ROW_MULTIPLE, Right, multiply};
use crate::kernels::{Activation, Kernels, Rows};
use crate::system::memory::WeightStore;
use crate::task::epilogue::Output;
use crate::task::{Area, Extent, Lines, Scratch, Task, Worker, blocks, segments};

/// The cells that one input reaches along each axis.
fn spans(conv: &Conv, weights: &Tensor) -> Vec<usize> {
    let span = |axis: usize| (weights.shape()[axis + 1] - 1) * conv.dilations[axis] / conv.strides[axis] + 1;
    (0..conv.strides.len()).map(span).collect()
}

/// Whether the equivalent convolution's weights would be nearly all zeros.
pub(super) fn is_too_sparse(conv: &Conv, weights: &Tensor) -> bool {
    let taps: usize = weights.shape()[1..=conv.strides.len()].iter().product();
    let slots =
        spans(conv, weights).iter().chain(&conv.strides).fold(1usize, |count, &size| count.saturating_mul(size));
    slots > 64 * taps
}

pub(super) struct Filters {
    /// Each group's columns are `[phase][filter]`, and are packed as so many matrices.
    dense: conv::Filters,
    matrices: usize,
    /// For each group, a value per padded column.
    bias: Vec<f32>,
    spans: Vec<usize>,
    /// By phase and then by input of the cell: whether no tap joins them. Empty if there is always one.
    absent: Vec<bool>,
}

impl Filters {
    pub fn new(
        conv: &Conv,
        weights: &Tensor,
        bias: &[f32],
        kernels: &'static Kernels,
        store: &WeightStore,
    ) -> Result<Self> {
        let (shape, spans) = (weights.shape(), spans(conv, weights));
        let (kernel, channels, per_group) =
            (&shape[1..shape.len() - 1], shape[shape.len() - 1], shape[0] / conv.groups);
        let [taps, phases, cells] = [kernel, &conv.strides, &spans].map(|sizes| sizes.iter().product::<usize>());
        let mut expanded =
            Tensor::zeroed_weights(DType::F32, &[&[shape[0] * phases], &spans[..], &[channels]].concat())?;
        let (values, mut absent) = (expanded.as_slice_mut::<f32>()?, vec![true; phases * cells]);
        for (index, from) in weights.as_slice::<f32>()?.chunks_exact(channels).enumerate() {
            let (filter, mut phase, mut cell, mut inner) = (index / taps, 0, 0, taps);
            for (axis, (&stride, &span)) in conv.strides.iter().zip(&spans).enumerate() {
                inner /= kernel[axis];
                let reach = index / inner % kernel[axis] * conv.dilations[axis];
                (phase, cell) = (phase * stride + reach % stride, cell * span + span - 1 - reach / stride);
            }
            let column = (filter / per_group * phases + phase) * per_group + filter % per_group;
            values[(column * cells + cell) * channels..][..channels].copy_from_slice(from);
            absent[phase * cells + cell] = false;
        }
        if !absent.contains(&true) {
            absent.clear();
        }
        // With a matrix for each line of phases, products may go straight to the output's lines.
        let line = per_group * conv.strides[conv.strides.len() - 1];
        let is_wide = line.is_multiple_of(kernels.lanes) && line >= kernels.panel_vectors * kernels.lanes;
        let matrices = if is_wide && absent.is_empty() { phases * per_group / line } else { 1 };
        let dense = conv::Filters::of_conv(&expanded, conv.groups * matrices, kernels, store)?;
        let padded = matrices * dense.layout.padded_columns();
        let repeated = |index: usize| bias.get(index / padded * per_group + index % padded % per_group).copied();
        let bias = (0..conv.groups * padded).map(|index| repeated(index).unwrap_or(0.0)).collect();
        Ok(Self { dense, matrices, bias, spans, absent })
    }

    fn groups(&self) -> usize {
        self.dense.groups / self.matrices
    }

    /// Multiplies by one of all groups' matrices.
    ///
    /// # Safety
    /// As for [`multiply`], with room for padded columns.
    unsafe fn multiply(&self, worker: &Worker, left: Left, matrix: usize, activation: Activation, output: Rows) {
        // Whole vectors: the padding is zero, and partial stores are slow.
        let layout = Panels { columns: self.dense.layout.padded_columns(), ..self.dense.layout };
        let (left, right) = (
            Left { offset: matrix / self.matrices * self.dense.channels, ..left },
            Right { layout, ..self.dense.right(matrix, 0..layout.count) },
        );
        let bias = Some(self.bias[matrix * layout.columns..].as_ptr());
        // SAFETY: the caller's promise.
        unsafe {
            multiply(left, &right, &Destination { bias, activation, ..Destination::plain(output) }, &worker.lookahead)
        }
    }
}

/// Units are cells.
pub(super) struct Transposed {
    filters: Arc<Filters>,
    patches: Patches,
    /// Maps a cell and a phase, as an output and a tap, to a position in the real output, as an input.
    scatter: Geometry,
    output: Output,
    /// Whether each matrix makes the adjacent pixels of whole cells, in lines long enough for a block.
    is_direct: bool,
    products: Area,
    /// A second table and second products, for one phase.
    again: [Area; 2],
    scratch: Scratch,
}

impl Transposed {
    pub fn new(site: &Site, conv: &Conv, filters: &Arc<Filters>) -> Self {
        let mut gather = Geometry::new(site, [&filters.spans, &conv.strides, &conv.dilations], &conv.pads);
        let mut scatter = gather;
        for (gather, scatter) in gather.axes.iter_mut().zip(&mut scatter.axes) {
            let Axis { input, output, kernel, stride, padding, .. } = *gather;
            let (first_cell, skipped) = (padding.div_euclid(stride as isize), padding.rem_euclid(stride as isize));
            let cells = (skipped as usize + output).div_ceil(stride);
            *gather = Axis { input, output: cells, kernel, padding: kernel as isize - 1 - first_cell, ..Axis::SINGLE };
            *scatter = Axis { input: output, output: cells, kernel: stride, stride, dilation: 1, padding: skipped };
        }
        let (mut scratch, dense) = (Scratch::default(), &filters.dense);
        let (patches, redone_rows): (fn(_, _, _, _, &mut Scratch) -> _, _) =
            if filters.absent.is_empty() { (Patches::new, 0) } else { (Patches::by_taps, dense.block_rows()) };
        let (output, width, columns) = (site.output(), scatter.axes[2], dense.layout.padded_columns());
        let is_direct = (filters.groups() == 1 && filters.absent.is_empty() && output.matrix.pitch == output.columns)
            && (width.padding == 0 && width.input == width.output * width.stride)
            && (columns == width.stride * output.columns && columns == dense.layout.columns)
            && width.output >= dense.block_rows() / 2;
        Self {
            filters: Arc::clone(filters),
            patches: patches(gather, site.input(0), dense.channels, dense.block_rows(), &mut scratch),
            scatter,
            output,
            is_direct,
            products: scratch.reserve::<f32>(&[dense.block_rows(), filters.matrices, columns]),
            again: [
                scratch.reserve::<*const f32>(&[redone_rows, filters.spans.iter().product()]),
                scratch.reserve::<f32>(&[redone_rows, columns]),
            ],
            scratch,
        }
    }

    /// Computes a block's products again, each phase from its own inputs alone.
    unsafe fn redo_by_phases(&self, worker: &Worker, left: Left, group: usize, products: Rows) {
        let (Filters { dense, absent, .. }, activation) = (&*self.filters, self.output.form.activation);
        let (count, output) =
            (self.output.columns / self.filters.groups(), Rows::new(worker.scratch(self.again[1]), products.pitch));
        // SAFETY: the caller's promise; both areas were sized for a block.
        unsafe {
            let table = worker.scratch_slice::<*const f32>(self.again[0], left.taps * left.rows);
            for (phase, absent) in absent.chunks_exact(left.taps).enumerate() {
                table.copy_from_slice(std::slice::from_raw_parts(left.table, table.len()));
                let taps = table.chunks_exact_mut(left.rows).zip(absent);
                taps.filter(|(_, absent)| **absent).for_each(|(pointers, _)| pointers.fill(dense.zeros.start()));
                self.filters.multiply(worker, Left { table: table.as_ptr(), ..left }, group, activation, output);
                (worker.kernels.copy_rows)(
                    output.skip(0, phase * count),
                    products.skip(0, phase * count),
                    left.rows,
                    count,
                );
            }
        }
    }

    unsafe fn run_direct(&self, units: Range<usize>, worker: &Worker) {
        let (dense, width, activation) = (&self.filters.dense, &self.scatter.axes[2], self.output.form.activation);
        for (line, cells) in segments(units, width.output) {
            for cells in blocks(cells, dense.block_rows(), dense.layout.tile_height()) {
                let first = line * width.output;
                // SAFETY: the caller's promise; these cells' pixels lie inside the output.
                unsafe {
                    let left = self.patches.left(worker, first + cells.start..first + cells.end, dense.zeros.start());
                    for (matrix, row) in self.scatter.lines_under(line) {
                        let start = worker.rows(self.output.matrix, row).at(cells.start * width.stride, 0);
                        self.filters.multiply(worker, left, matrix, activation, Rows::new(start, dense.layout.columns));
                        let pixels = row + cells.start * width.stride..row + cells.end * width.stride;
                        self.output.finish(worker, pixels, 0..self.output.columns);
                    }
                }
            }
        }
    }

    /// Moves one group's products for some cells of a line to their places, and finishes them.
    unsafe fn store(&self, worker: &Worker, products: Rows, (line, cells): (usize, Range<usize>), group: usize) {
        let (width, count) = (&self.scatter.axes[2], self.output.columns / self.filters.groups());
        // Where the phases of a cell are all inside the line and adjacent, they move as one.
        let start = width.outputs_of(0).start.clamp(cells.start, cells.end);
        let end = width.outputs_of(width.kernel - 1).end.clamp(start, cells.end);
        let whole = start..if self.output.matrix.pitch == count { end } else { start };
        for (phases_above, row) in self.scatter.lines_under(line) {
            let line = worker.rows(self.output.matrix, row);
            let copy = |some: Range<usize>, phase: usize, phases: usize| {
                if some.is_empty() {
                    return;
                }
                let from = products.skip(some.start - cells.start, (phases_above * width.kernel + phase) * count);
                let to = line.at(width.position(some.start, phase) as usize, group * count);
                // SAFETY: these cells' pixels of these phases lie inside the output.
                unsafe {
                    (worker.kernels.copy_rows)(
                        from,
                        Rows::new(to, line.pitch * width.stride),
                        some.len(),
                        phases * count,
                    )
                };
            };
            copy(whole.clone(), 0, width.kernel);
            for rest in [cells.start..whole.start, whole.end..cells.end].into_iter().filter(|rest| !rest.is_empty()) {
                for (phase, inside) in (0..width.kernel).map(|phase| (phase, width.outputs_of(phase))) {
                    copy(inside.start.max(rest.start)..inside.end.min(rest.end), phase, 1);
                }
            }
            let edge = |cell| row + width.position(cell, 0).clamp(0, width.input as isize) as usize;
            // SAFETY: these are the pixels just stored.
            unsafe {
                self.output.finish(worker, edge(cells.start)..edge(cells.end), group * count..(group + 1) * count)
            };
        }
    }
}

impl Task for Transposed {
    fn extent(&self) -> Extent {
        let conv::Filters { layout, groups, .. } = &self.filters.dense;
        let (units, cost) =
            (self.scatter.lines() * self.scatter.axes[2].output, groups * layout.len() / layout.kernels.lanes);
        Extent { unit_multiple: ROW_MULTIPLE, scratch_bytes: self.scratch.bytes, ..Extent::new(units, cost) }
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        let (Filters { dense, matrices, absent, .. }, _mode) = (&*self.filters, self.output.kernel_mode());
        if self.is_direct {
            // SAFETY: the caller's promise.
            return unsafe { self.run_direct(units, worker) };
        }
        let (columns, activation) = (dense.layout.padded_columns(), self.output.form.activation);
        let products = Rows::new(worker.scratch(self.products), matrices * columns);
        for cells in blocks(units, dense.block_rows(), dense.layout.tile_height()) {
            // SAFETY: the caller's promise; the scratch memory was sized for a block.
            unsafe {
                let left = self.patches.left(worker, cells.clone(), dense.zeros.start());
                for group in 0..self.filters.groups() {
                    for matrix in 0..*matrices {
                        let to = products.skip(0, matrix * columns);
                        self.filters.multiply(worker, left, group * matrices + matrix, activation, to);
                    }
                    let total = || (worker.kernels.reduce_row)(ReduceKind::Sum, products.start, cells.len() * columns);
                    if !absent.is_empty() && total().is_nan() {
                        self.redo_by_phases(worker, left, group, products);
                    }
                    let mut done = 0;
                    for (line, cells) in segments(cells.clone(), self.scatter.axes[2].output) {
                        self.store(worker, products.skip(done, 0), (line, cells.clone()), group);
                        done += cells.len();
                    }
                }
            }
        }
    }

    fn lines(&self) -> Option<Lines> {
        let ([_, height, width], weight_bytes) = (&self.scatter.axes, self.filters.dense.packed.bytes());
        let lines = Lines {
            group: height.stride,
            units_per_group: width.output,
            windowed: true,
            weight_bytes,
            least_units: ROW_MULTIPLE,
        };
        (height.padding == 0).then_some(lines)
    }

    fn reach(&self, line: isize) -> Range<isize> {
        self.patches.geometry.axes[1].reach(line.div_euclid(self.scatter.axes[1].stride as isize))
    }
}
