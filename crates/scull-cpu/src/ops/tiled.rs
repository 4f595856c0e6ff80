//! Dense convolution, and the product with a constant matrix, on a matrix unit: in bf16, or in f32 split into three bf16.
//!
//! Split weights would take half as much memory again, and be slower for a few rows. So they stay plain, unless they are
//! few, and each strip is split just before a block of rows uses it. The same weights then serve the plain product, which
//! takes short inputs, and again any row with a value that the parts cannot carry.

use std::ops::Range;
use std::sync::Arc;

use scull_ir::{Conv, Result, Tensor};

use super::conv::{self, Convolution, Source};
use super::{Site, guard, narrowed};
use crate::kernels::lookahead::Span;
use crate::kernels::matrix_unit::{Claim, Conversion, MatrixKernels, Product, step_values};
use crate::kernels::product::Left;
use crate::kernels::{Activation, Rows};
use crate::system::memory::{WeightStore, Weights};
use crate::task::epilogue::Output;
use crate::task::{Area, Extent, Lines, Matrix, Scratch, Task, Worker, blocks};

/// Up to so many weights are split at load. A convolution's blocks are short in a band, so it may have four times as many.
const SPLIT_AHEAD: usize = 1 << 16;
/// Weights up to this size stay in the second-level cache beside a band's rings.
const RESIDENT_BYTES: usize = 256 << 10;
/// The converted rows that share one fetch of larger weights.
const BLOCK_BYTES: usize = 900 << 10;
/// The steps of one part that a pass sums. Deeper products take several.
const PASS_STEPS: usize = 144;
/// The strips whose sums get the rest of the epilogue together.
const BLOCK_STRIPS: usize = 8;
/// The unit drops what is under 2^-126. A row's sum of squares, and a column's largest weight, must be far from that and
/// from overflow.
const ENERGIES: Range<f32> = 1e-24..1e30;
const PEAKS: Range<f32> = 1e-15..1e12;

pub(super) struct Filters {
    unit: &'static MatrixKernels,
    depth: usize,
    columns: usize,
    channels: usize,
    /// What a tap in the padding reads.
    zeros: Weights,
    /// Unless they are split as they are used.
    strips: Option<Weights>,
    /// In f32.
    plain: Option<Arc<conv::Filters>>,
}

/// The depth, the columns, and the strides along both.
fn form_of(weights: &Tensor, conv: Option<&Conv>) -> ([usize; 2], [usize; 2]) {
    let (first, rest) = (weights.shape()[0], weights.len() / weights.shape()[0].max(1));
    if conv.is_some() { ([rest, first], [1, rest]) } else { ([first, rest], [rest, 1]) }
}

/// Whether trained weights in f32 gain from the unit, and lose nothing to it. `flushes` lets dead filters be dropped.
pub(super) fn splits(unit: &MatrixKernels, weights: &Tensor, conv: Option<&Conv>, flushes: bool) -> Result<bool> {
    let (([depth, columns], _), side) = (form_of(weights, conv), unit.plain.lanes);
    let padded = depth.next_multiple_of(2 * side) * columns.next_multiple_of(side);
    if depth.min(columns) < 2 * side || 10 * padded > 14 * depth * columns {
        return Ok(false);
    }
    // The bits of sizes are in their order, with NaN above all.
    let (size, mut peaks) = (|weight: &f32| weight.abs().to_bits(), vec![0; columns]);
    for (index, line) in
        weights.as_slice::<f32>()?.chunks_exact(if conv.is_some() { depth } else { columns }).enumerate()
    {
        match conv {
            Some(_) => peaks[index] = line.iter().map(size).fold(0, u32::max),
            None => peaks.iter_mut().zip(line).for_each(|(peak, weight)| *peak = size(weight).max(*peak)),
        }
    }
    let (is_live, is_dead) = (|peak| PEAKS.contains(&peak), |peak| peak == 0.0 || (flushes && peak < PEAKS.start));
    let mut peaks = peaks.into_iter().map(f32::from_bits);
    Ok(peaks.clone().any(is_live) && peaks.all(|peak| is_live(peak) || is_dead(peak)))
}

impl Filters {
    pub fn new(
        unit: &'static MatrixKernels,
        weights: &Tensor,
        conv: Option<&Conv>,
        is_split: bool,
        store: &WeightStore,
    ) -> Result<Self> {
        let (([depth, columns], strides), shape) = (form_of(weights, conv), weights.shape());
        let channels = if conv.is_some() { shape[shape.len() - 1] } else { depth };
        let plain = is_split.then(|| match conv {
            Some(_) => conv::Filters::of_conv(weights, 1, unit.plain, None, store),
            None => conv::Filters::of_matrix(weights, unit.plain, None, store),
        });
        let zeros = store.take(conv.map_or(0, |_| channels * shape[shape.len() - 2]))?;
        let mut own =
            Self { unit, depth, columns, channels, zeros, strips: None, plain: plain.transpose()?.map(Arc::new) };
        if is_split && weights.len() > SPLIT_AHEAD << if conv.is_some() { 2 } else { 0 } {
            return Ok(own);
        }
        let (side, pitch) = (unit.plain.lanes, own.steps() * own.step_values());
        let (mut strips, values) = (store.take(own.strip_count() * pitch)?, weights.as_slice::<f32>()?);
        for (strip, to) in strips.values_mut().chunks_exact_mut(pitch).enumerate() {
            if is_split {
                // SAFETY: the slice is a whole strip.
                unsafe { (unit.split_right)(own.panel(strip), depth, to.as_mut_ptr()) };
                continue;
            }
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
        own.strips = Some(strips);
        Ok(own)
    }

    fn parts(&self) -> usize {
        if self.plain.is_some() { 3 } else { 1 }
    }

    /// The rows or columns of a strip, and the depth of a step.
    fn width(&self) -> usize {
        2 * self.unit.plain.lanes
    }

    fn steps(&self) -> usize {
        self.depth.div_ceil(self.width())
    }

    fn step_values(&self) -> usize {
        step_values(self.unit.plain.lanes, self.parts())
    }

    fn strip_count(&self) -> usize {
        self.columns.div_ceil(self.width())
    }

    /// A strip's plain weights.
    fn panel(&self, strip: usize) -> Rows {
        let plain = self.plain.as_ref().expect("the weights are in f32");
        let (first, width) = plain.layout.panel(strip);
        Rows::new(plain.packed.start().wrapping_add(first * self.depth), width)
    }

    /// Those that a run reads.
    fn bytes(&self) -> usize {
        self.strips.as_ref().map_or(4 * self.depth * self.columns, Weights::bytes)
    }

    fn is_cold(&self) -> bool {
        self.strips.is_none() || self.bytes() > RESIDENT_BYTES
    }

    pub fn task(self: &Arc<Self>, site: &Site, conv: Option<&Conv>) -> Box<dyn Task> {
        let least_rows = if self.strips.is_some() { self.width() / 4 } else { self.width() * 3 / 4 };
        match &self.plain {
            Some(plain) if site.output().rows < least_rows => Box::new(Convolution::new(site, conv, plain)),
            _ => Box::new(Tiled::new(site, conv, self)),
        }
    }
}

impl Filters {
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
        let mut product = (is_cut && self.plain.is_none()).then(|| Tiled::new(site, conv, self))?;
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
            // SAFETY: the caller's promise. With one tap and one part, nothing is gathered and no energy is summed.
            unsafe {
                filters.unit.convert_left[0](&Conversion {
                    left: Left::plain(worker.scratch(self.table), input, rows),
                    run: filters.depth,
                    start: steps.start * width,
                    depth: filters.depth.min(steps.end * width) - steps.start * width,
                    output: worker.rows(self.output, strip).skip(0, steps.start * filters.step_values()),
                    gathered: Rows::new(std::ptr::null::<f32>(), 0),
                    energies: std::ptr::null_mut(),
                });
            }
        }
    }
}

/// Units are output rows, and slices are strips of columns.
struct Tiled {
    filters: Arc<Filters>,
    source: Source,
    output: Output,
    block_rows: usize,
    pass_steps: usize,
    left: Area,
    /// Set if an earlier job has converted all rows.
    converted: Option<Matrix>,
    right: Area,
    gathered: Area,
    energies: Area,
    plain: Option<Convolution>,
    scratch_bytes: usize,
}

impl Tiled {
    fn new(site: &Site, conv: Option<&Conv>, filters: &Arc<Filters>) -> Self {
        let (width, steps, step, mut scratch) =
            (filters.width(), filters.steps(), filters.step_values(), Scratch::default());
        let pass_steps = steps.div_ceil(steps.div_ceil(PASS_STEPS / filters.parts().pow(2).min(6)));
        let strips = if filters.is_cold() {
            BLOCK_BYTES / (4 * pass_steps * step)
        } else {
            (96 << 10) / (4 * pass_steps * step)
        };
        let strips = strips.clamp(if filters.is_cold() { 2 } else { 1 }, if filters.is_cold() { 8 } else { 4 });
        let source = Source::new(site, conv, filters.channels, strips * width, &mut scratch);
        let is_windowed = matches!(source, Source::Patches(_));
        let left = scratch.reserve::<f32>(&[strips, pass_steps, step]);
        let right = scratch.reserve::<f32>(&[filters.strips.is_none().into(), pass_steps, step]);
        let gathered = scratch.reserve::<f32>(&[is_windowed.into(), width / 2, filters.depth + width]);
        let (energies, own_bytes) = (scratch.reserve::<f32>(&[strips, width]), scratch.bytes);
        let plain = filters.plain.as_ref().map(|plain| Convolution::after(site, conv, plain, scratch));
        let scratch_bytes = plain.as_ref().map_or(own_bytes, Convolution::scratch_bytes);
        let (filters, output, block_rows) = (Arc::clone(filters), site.output(), strips * width);
        Self {
            filters,
            source,
            output,
            block_rows,
            pass_steps,
            left,
            converted: None,
            right,
            gathered,
            energies,
            plain,
            scratch_bytes,
        }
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
        let (width, is_last) = (filters.width(), steps.end == filters.steps());
        let (pitch, start) = (filters.steps() * filters.step_values(), steps.start * width);
        let depth = (steps.end * width).min(filters.depth) - start;
        for group in blocks(strips, BLOCK_STRIPS, 1) {
            // Weights from afar come a strip at a time, so that the next can be on its way.
            for own in blocks(group.clone(), if filters.is_cold() { 1 } else { BLOCK_STRIPS }, 1) {
                let (right, next, values) = match &filters.strips {
                    Some(all) => {
                        let right = Rows::new(all.start(), pitch).skip(own.start, steps.start * filters.step_values());
                        (right, right.at(own.len(), 0), own.len() * steps.len() * filters.step_values())
                    }
                    None => {
                        let (panel, right) = (filters.panel(own.start).skip(start, 0), worker.scratch(self.right));
                        // SAFETY: the scratch memory was sized for a pass.
                        unsafe { (filters.unit.split_right)(panel, depth, right) };
                        (Rows::new(right, 0), panel.at(filters.depth, 0), depth * width)
                    }
                };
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
                        true => Span { start: next.cast(), bytes: 4 * values },
                        false => worker
                            .lookahead
                            .take(rows.len().div_ceil(width) * own.len() * steps.len() * filters.parts() * 256),
                    },
                };
                // SAFETY: the caller's promise.
                unsafe { filters.unit.multiply[filters.parts() / 2](&job) };
            }
            if is_last {
                // SAFETY: the caller's promise.
                unsafe {
                    self.output.finish(
                        worker,
                        rows.clone(),
                        group.start * width..filters.columns.min(group.end * width),
                    )
                };
            }
        }
    }
}

impl Task for Tiled {
    fn extent(&self) -> Extent {
        let (filters, lanes) = (&*self.filters, self.filters.unit.plain.lanes);
        let products = if filters.parts() == 1 { 1 } else { 6 };
        let splitting = if filters.strips.is_some() { 0 } else { filters.depth * filters.columns / 2 };
        Extent {
            units: self.output.rows,
            unit_multiple: if self.converted.is_some() { filters.width() } else { lanes },
            slices: filters.strip_count(),
            cost: filters.depth * filters.columns * products / 180 + filters.columns / 2 + self.output.cost(lanes),
            // Beside such quick arithmetic, a byte from another core or from memory costs half an instruction.
            unit_setup: if self.converted.is_some() {
                filters.depth
            } else {
                2 * filters.channels + filters.depth * filters.parts() / 6
            },
            slices_setup: splitting + filters.bytes() / 2,
            scratch_bytes: self.scratch_bytes,
        }
    }

    unsafe fn run(&self, units: Range<usize>, slices: Range<usize>, worker: &Worker) {
        let (filters, _mode) = (&*self.filters, self.output.kernel_mode());
        let width = filters.width();
        // SAFETY: the caller's promise; the scratch memory was sized for a block.
        unsafe {
            let _claim = Claim::new(filters.unit.hold);
            for rows in blocks(units, self.block_rows, width) {
                let left = self.source.left(worker, rows.clone(), filters.zeros.start());
                let energies = worker.scratch_slice::<f32>(self.energies, rows.len());
                energies.fill(0.0);
                for steps in blocks(0..filters.steps(), self.pass_steps, 1) {
                    if let Some(converted) = self.converted {
                        let left =
                            worker.rows(converted, rows.start / width).skip(0, steps.start * filters.step_values());
                        self.pass(worker, left, &rows, &steps, slices.clone());
                        continue;
                    }
                    let output = Rows::new(worker.scratch(self.left), steps.len() * filters.step_values());
                    filters.unit.convert_left[filters.parts() / 2](&Conversion {
                        left,
                        run: filters.depth / left.taps,
                        start: steps.start * width,
                        depth: filters.depth.min(steps.end * width) - steps.start * width,
                        output,
                        gathered: Rows::new(worker.scratch(self.gathered), filters.depth + width),
                        energies: energies.as_mut_ptr(),
                    });
                    self.pass(worker, output, &rows, &steps, slices.clone());
                }
                if let Some(plain) = &self.plain {
                    for run in guard::runs(rows.len(), |row| !ENERGIES.contains(&energies[row])) {
                        plain.run(rows.start + run.start..rows.start + run.end, slices.clone(), worker);
                    }
                }
            }
        }
    }

    fn lines(&self) -> Option<Lines> {
        let (windowed, weight_bytes) = (matches!(self.source, Source::Patches(_)), self.filters.bytes());
        let least_units = if self.filters.strips.is_none() { 192 } else { 96 };
        self.converted.is_none().then_some(Lines {
            windowed,
            weight_bytes,
            least_units,
            ..Lines::of_rows(self.output.width)
        })
    }

    fn reach(&self, line: isize) -> Range<isize> {
        self.source.reach(line)
    }

    fn method(&self) -> Option<&'static str> {
        Some(if self.plain.is_some() { "tiles in three parts" } else { "tiles" })
    }
}
