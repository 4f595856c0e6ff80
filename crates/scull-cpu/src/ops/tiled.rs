//! Dense convolution, and the product with a constant matrix, in bf16 on a matrix unit.

use std::ops::Range;
use std::sync::Arc;

use scull_ir::{Conv, Result, Tensor};

use super::conv::Source;
use super::{Site, narrowed};
use crate::kernels::lookahead::Span;
use crate::kernels::matrix_unit::{Claim, Conversion, MatrixKernels, Product, step_values};
use crate::kernels::product::Left;
use crate::kernels::{Activation, Rows};
use crate::system::memory::{WeightStore, Weights};
use crate::task::epilogue::Output;
use crate::task::{Area, Extent, Lines, Matrix, Scratch, Task, Worker, blocks};

/// Weights up to this size stay in the second-level cache beside a band's rings.
const RESIDENT_BYTES: usize = 256 << 10;
/// The converted rows of a block: where the weights are at hand, and where the rows share one fetch of them.
const BLOCK_BYTES: [usize; 2] = [96 << 10, 900 << 10];
/// The steps that a pass sums. Deeper products take several.
const PASS_STEPS: usize = 144;
/// The strips whose sums get the rest of the epilogue together.
const BLOCK_STRIPS: usize = 8;

pub(super) struct Filters {
    unit: &'static MatrixKernels,
    depth: usize,
    columns: usize,
    channels: usize,
    /// What a tap in the padding reads.
    zeros: Weights,
    strips: Weights,
}

impl Filters {
    pub fn new(unit: &'static MatrixKernels, weights: &Tensor, is_conv: bool, store: &WeightStore) -> Result<Self> {
        let (shape, rest, side) = (weights.shape(), weights.len() / weights.shape()[0], unit.lanes);
        let ([depth, columns], strides) =
            if is_conv { ([rest, shape[0]], [1, rest]) } else { ([shape[0], rest], [rest, 1]) };
        let channels = if is_conv { shape[shape.len() - 1] } else { depth };
        let zeros = store.take(if is_conv { channels * shape[shape.len() - 2] } else { 0 })?;
        let pitch = depth.div_ceil(2 * side) * step_values(side);
        let (mut strips, values) = (store.take(columns.div_ceil(2 * side) * pitch)?, weights.as_slice::<f32>()?);
        for (strip, to) in strips.values_mut().chunks_exact_mut(pitch).enumerate() {
            for (index, line) in to.chunks_exact_mut(side).enumerate() {
                let (k, first) =
                    (2 * (index / (2 * side) * side + index % side), (2 * strip + index / side % 2) * side);
                for (to, column) in line.iter_mut().zip(first..columns) {
                    let at = |k: usize| {
                        if k < depth { narrowed::rounded(values[k * strides[0] + column * strides[1]]) } else { 0 }
                    };
                    *to = f32::from_bits(at(k) | at(k + 1) << 16);
                }
            }
        }
        Ok(Self { unit, depth, columns, channels, zeros, strips })
    }

    /// The rows or columns of a strip, and the depth of a step.
    fn width(&self) -> usize {
        2 * self.unit.lanes
    }

    fn steps(&self) -> usize {
        self.depth.div_ceil(self.width())
    }

    fn step_values(&self) -> usize {
        step_values(self.unit.lanes)
    }

    fn is_cold(&self) -> bool {
        self.strips.bytes() > RESIDENT_BYTES
    }

    /// Where threads share out the columns, each would fetch and convert all of the input. So that is done once, into a new
    /// buffer, by the first of these two tasks.
    pub fn shared_tasks(
        self: &Arc<Self>,
        site: &Site,
        conv: Option<&Conv>,
        buffer_bytes: &mut Vec<usize>,
    ) -> Option<[Box<dyn Task>; 2]> {
        let (rows, threads) = (site.output().rows, site.machine.pool.threads());
        let is_cut = threads > 2 && (self.width()..self.width() * threads).contains(&rows) && self.columns > 2 * rows;
        let mut product = is_cut.then(|| Tiled::new(site, conv, self))?;
        let Source::Rows { input, .. } = product.source else { return None };
        let output = Matrix { buffer: buffer_bytes.len(), offset: 0, pitch: self.steps() * self.step_values() };
        buffer_bytes.push(4 * rows.div_ceil(self.width()) * output.pitch);
        product.converted = Some(output);
        let mut scratch = Scratch::default();
        let table = scratch.reserve::<*const f32>(&[self.width()]);
        Some([
            Box::new(Converter { filters: Arc::clone(self), input, rows, output, table, scratch }),
            Box::new(product),
        ])
    }
}

/// Rounds rows to bf16 in the unit's layout. Units are strips of rows, and slices are steps.
struct Converter {
    filters: Arc<Filters>,
    input: Matrix,
    rows: usize,
    output: Matrix,
    table: Area,
    scratch: Scratch,
}

impl Task for Converter {
    fn extent(&self) -> Extent {
        let (width, depth) = (self.filters.width(), self.filters.depth);
        Extent {
            slices: self.filters.steps(),
            scratch_bytes: self.scratch.bytes,
            ..Extent::new(self.rows.div_ceil(width), 2 * width * depth)
        }
    }

    unsafe fn run(&self, units: Range<usize>, steps: Range<usize>, worker: &Worker) {
        let (filters, width) = (&*self.filters, self.filters.width());
        for strip in units {
            let (input, rows) = (worker.rows(self.input, strip * width), width.min(self.rows - strip * width));
            // SAFETY: the caller's promise. With one tap, nothing is gathered.
            unsafe {
                (filters.unit.convert_left)(&Conversion {
                    left: Left::plain(worker.scratch(self.table), input, rows),
                    run: filters.depth,
                    start: steps.start * width,
                    depth: filters.depth.min(steps.end * width) - steps.start * width,
                    output: worker.rows(self.output, strip).skip(0, steps.start * filters.step_values()),
                    gathered: Rows::new(std::ptr::null::<f32>(), 0),
                });
            }
        }
    }
}

/// Units are output rows, and slices are strips of columns.
pub(super) struct Tiled {
    filters: Arc<Filters>,
    source: Source,
    output: Output,
    block_rows: usize,
    pass_steps: usize,
    left: Area,
    /// Set if an earlier job has converted all rows.
    converted: Option<Matrix>,
    gathered: Area,
    scratch: Scratch,
}

impl Tiled {
    pub fn new(site: &Site, conv: Option<&Conv>, filters: &Arc<Filters>) -> Self {
        let (width, steps, step, mut scratch) =
            (filters.width(), filters.steps(), filters.step_values(), Scratch::default());
        let (pass_steps, cold) = (steps.div_ceil(steps.div_ceil(PASS_STEPS)), usize::from(filters.is_cold()));
        let strips = (BLOCK_BYTES[cold] / (4 * pass_steps * step)).clamp(1 << cold, 4 << cold);
        let source = Source::new(site, conv, filters.channels, strips * width, &mut scratch);
        let is_windowed = matches!(source, Source::Patches(_));
        let left = scratch.reserve::<f32>(&[strips, pass_steps, step]);
        let gathered = scratch.reserve::<f32>(&[is_windowed.into(), width / 2, filters.depth + width]);
        let (filters, output, block_rows) = (Arc::clone(filters), site.output(), strips * width);
        Self { filters, source, output, block_rows, pass_steps, left, converted: None, gathered, scratch }
    }

    /// Multiplies the converted steps of some rows by some strips.
    ///
    /// # Safety
    /// As for [`Task::run`], with the unit claimed.
    unsafe fn pass(
        &self,
        worker: &Worker,
        left: Rows,
        rows: &Range<usize>,
        steps: &Range<usize>,
        strips: Range<usize>,
    ) {
        let (filters, to) = (&*self.filters, self.output.destination(worker, rows.start));
        let (width, step, is_last) = (filters.width(), filters.step_values(), steps.end == filters.steps());
        for group in blocks(strips, BLOCK_STRIPS, 1) {
            // Weights from afar come a strip at a time, so that the next can be on its way.
            for own in blocks(group.clone(), if filters.is_cold() { 1 } else { BLOCK_STRIPS }, 1) {
                let right =
                    Rows::new(filters.strips.start(), filters.steps() * step).skip(own.start, steps.start * step);
                let (first, to) = (own.start * width, to.skip_columns(own.start * width));
                let job = Product {
                    left,
                    rows: rows.len(),
                    steps: steps.len(),
                    right,
                    columns: filters.columns.min(own.end * width) - first,
                    initial: if steps.start == 0 { to.bias.map(|bias| Rows::new(bias, 0)) } else { Some(to.output) },
                    residual: to.residual.filter(|_| is_last),
                    activation: if is_last { to.activation } else { Activation::Identity },
                    output: to.output,
                    upcoming: match filters.is_cold() {
                        true => Span { start: right.at(1, 0).cast(), bytes: 4 * steps.len() * step },
                        false => worker.lookahead.take(rows.len().div_ceil(width) * own.len() * steps.len() * 256),
                    },
                };
                // SAFETY: the caller's promise.
                unsafe { (filters.unit.multiply)(&job) };
            }
            if is_last {
                let columns = group.start * width..filters.columns.min(group.end * width);
                // SAFETY: the caller's promise.
                unsafe { self.output.finish(worker, rows.clone(), columns) };
            }
        }
    }
}

impl Task for Tiled {
    fn extent(&self) -> Extent {
        let (filters, lanes) = (&*self.filters, self.filters.unit.lanes);
        Extent {
            units: self.output.rows,
            unit_multiple: if self.converted.is_some() { filters.width() } else { lanes },
            slices: filters.columns.div_ceil(filters.width()),
            cost: filters.depth * filters.columns / 180 + filters.columns / 2 + self.output.cost(lanes),
            // Beside such quick arithmetic, a byte from another core or from memory costs half an instruction.
            unit_setup: if self.converted.is_some() { filters.depth } else { 2 * filters.channels + filters.depth / 6 },
            slices_setup: filters.strips.bytes() / 2,
            scratch_bytes: self.scratch.bytes,
        }
    }

    unsafe fn run(&self, units: Range<usize>, slices: Range<usize>, worker: &Worker) {
        let (filters, _mode) = (&*self.filters, self.output.kernel_mode());
        let (width, step) = (filters.width(), filters.step_values());
        // SAFETY: the caller's promise; the scratch memory was sized for a block.
        unsafe {
            let _claim = Claim::new(filters.unit.hold);
            for rows in blocks(units, self.block_rows, width) {
                let left = self.source.left(worker, rows.clone(), filters.zeros.start());
                for steps in blocks(0..filters.steps(), self.pass_steps, 1) {
                    let shared =
                        self.converted.map(|all| worker.rows(all, rows.start / width).skip(0, steps.start * step));
                    let converted = shared.unwrap_or_else(|| {
                        let output = Rows::new(worker.scratch(self.left), steps.len() * step);
                        (filters.unit.convert_left)(&Conversion {
                            left,
                            run: filters.depth / left.taps,
                            start: steps.start * width,
                            depth: filters.depth.min(steps.end * width) - steps.start * width,
                            output,
                            gathered: Rows::new(worker.scratch(self.gathered), filters.depth + width),
                        });
                        output
                    });
                    self.pass(worker, converted, &rows, &steps, slices.clone());
                }
            }
        }
    }

    fn lines(&self) -> Option<Lines> {
        let (windowed, weight_bytes) = (matches!(self.source, Source::Patches(_)), self.filters.strips.bytes());
        self.converted.is_none().then_some(Lines {
            windowed,
            weight_bytes,
            least_units: 96,
            ..Lines::of_rows(self.output.width)
        })
    }

    fn reach(&self, line: isize) -> Range<isize> {
        self.source.reach(line)
    }

    fn method(&self) -> Option<&'static str> {
        Some("tiles")
    }
}
