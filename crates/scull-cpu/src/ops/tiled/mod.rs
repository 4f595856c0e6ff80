//! Dense convolution, and the product with a constant matrix, in bf16 on a matrix unit.

mod computed;
mod filters;
mod strips;

use std::ops::Range;
use std::sync::Arc;

use scull_compile::schedule::View;
use scull_ir::{Conv, DType};

pub(super) use self::computed::Computed;
pub(super) use self::filters::Filters;
pub(crate) use self::filters::Tiling;
use self::strips::Strips;
use super::Site;
use super::geometry::Geometry;
use super::planes::{Filler, Planes};
use crate::kernels::lookahead::Span;
use crate::kernels::matrix_unit::{Claim, Conversion, Converted, Offsets, Product};
use crate::kernels::{Activation, Rows};
use crate::task::epilogue::Output;
use crate::task::{Area, Extent, Lines, Matrix, Scratch, Task, Worker, blocks};

/// The converted rows of a block: where the weights are at hand, and where the rows share one fetch of them.
const BLOCK_BYTES: [usize; 2] = [32 << 10, 900 << 10];
/// The same for planes, whose blocks repeat some lines.
const PLANE_BYTES: [usize; 2] = [96 << 10, 900 << 10];
/// The strips whose sums get the rest of the epilogue together.
const BLOCK_STRIPS: usize = 8;

/// A view's rows, in pairs if it is bf16, and whether it is.
fn rows_of(site: &Site, view: &View) -> (Matrix, bool) {
    let (Matrix { buffer, offset, pitch }, is_narrow) = (Matrix::new(view, site.sizes), view.dtype == DType::BF16);
    (Matrix { buffer, offset: offset >> u8::from(is_narrow), pitch: pitch >> u8::from(is_narrow) }, is_narrow)
}

/// Where threads share out the columns, each would fetch and convert all of the input. So that is done once, into a new
/// buffer, by the first of these two tasks.
pub(super) fn shared_tasks(
    site: &Site,
    conv: Option<&Conv>,
    filters: &Arc<Filters>,
    buffer_bytes: &mut Vec<usize>,
) -> Option<[Box<dyn Task>; 2]> {
    let (rows, threads, tiling) = (site.output().rows, site.machine.pool.threads(), &filters.tiling);
    let is_cut = threads > 2 && (tiling.width()..tiling.width() * threads).contains(&rows) && tiling.columns > 2 * rows;
    let mut product = is_cut.then(|| Tiled::new(site, conv, filters))?;
    let Source::Rows { input: (input, false), .. } = product.source else { return None };
    let strips = || Strips::new(tiling.unit, rows, tiling.steps());
    let output = Matrix { buffer: buffer_bytes.len(), offset: 0, pitch: strips().pitch() };
    buffer_bytes.push(4 * strips().len());
    product.source = Source::Converted(output, strips());
    Some([
        Box::new(Converter { filters: Arc::clone(filters), input, rows, output, strips: strips() }),
        Box::new(product),
    ])
}

/// Rounds rows to bf16 in the unit's layout. Units are strips of rows, and slices are steps.
struct Converter {
    filters: Arc<Filters>,
    input: Matrix,
    rows: usize,
    output: Matrix,
    strips: Strips,
}

impl Task for Converter {
    fn extent(&self) -> Extent {
        let tiling = &self.filters.tiling;
        Extent {
            slices: tiling.steps(),
            ..Extent::new(self.rows.div_ceil(tiling.width()), 2 * tiling.width() * tiling.run)
        }
    }

    unsafe fn run(&self, units: Range<usize>, steps: Range<usize>, worker: &Worker) {
        let (tiling, width) = (&self.filters.tiling, self.filters.tiling.width());
        let from = worker.rows(self.input, units.start * width).skip(0, steps.start * width);
        let size = [
            self.rows.min(units.end * width) - units.start * width,
            tiling.run.min(steps.end * width) - steps.start * width,
        ];
        let to = worker.rows(self.output, units.start).at(0, steps.start * tiling.step_values());
        // SAFETY: the caller's promise.
        unsafe { self.strips.convert((from, false), size, to) };
    }
}

enum Source {
    /// Each output row reads the same input row, which is converted a pass at a time.
    Rows {
        input: (Matrix, bool),
        strips: Strips,
        room: Area,
    },
    /// An earlier job has converted all rows.
    Converted(Matrix, Strips),
    Planes(Planes),
}

/// Units are output rows, and slices are strips of columns.
pub(super) struct Tiled {
    filters: Arc<Filters>,
    source: Source,
    /// Set if so few strips read the rows that a copy would not pay.
    in_place: Option<Offsets>,
    output: Output,
    /// Whether the residual, and the output, are bf16.
    are_narrow: [bool; 2],
    /// Where a program finishes the sums for a narrow output.
    wide: Option<Area>,
    block_rows: usize,
    scratch: Scratch,
}

impl Tiled {
    pub fn new(site: &Site, conv: Option<&Conv>, filters: &Arc<Filters>) -> Self {
        let (tiling, cold, mut scratch) = (&filters.tiling, usize::from(filters.is_cold()), Scratch::default());
        let (input, (matrix, is_narrow)) = (rows_of(site, &site.step.inputs[0]), rows_of(site, &site.step.output));
        let (mut output, width) = (site.output(), tiling.width());
        output.matrix = matrix;
        let geometry = conv.map(|conv| Geometry::of_conv(site, conv)).filter(|geometry| !geometry.is_pointwise());
        let (source, block_rows) = match tiling.window.as_ref().zip(geometry) {
            Some((window, geometry)) => {
                let fitting = PLANE_BYTES[cold] / (2 * window.phases() * tiling.run.next_multiple_of(width));
                let rows = fitting.clamp(4 * width, 16 * width).max(2 * window.halo() * output.width).min(output.rows);
                let rows = rows.next_multiple_of(width);
                (Source::Planes(Planes::new(window, geometry, input, [rows, tiling.unit.lanes], &mut scratch)), rows)
            }
            None => {
                let strips = BLOCK_BYTES[cold] / (4 * tiling.pass_steps() * tiling.step_values());
                // Dot products hardly notice whether their rows come from the second-level cache.
                let rows = if tiling.unit.has_tiles { strips.clamp(1 << cold, 4 << cold) * width } else { 128 << cold };
                let strips = Strips::new(tiling.unit, rows, tiling.pass_steps());
                (Source::Rows { input, room: scratch.reserve::<f32>(&[strips.len()]), strips }, rows)
            }
        };
        let wide = (is_narrow && output.has_program())
            .then(|| scratch.reserve::<f32>(&[block_rows, BLOCK_STRIPS * width + tiling.unit.lanes]));
        let are_narrow = [output.has_narrow_residual(), is_narrow];
        let is_read_little = (tiling.columns <= 4 * width || !tiling.unit.has_tiles) && tiling.has_one_pass();
        let in_place = (is_read_little && matches!(source, Source::Rows { input: (_, true), .. }))
            .then(|| Offsets::of_rows(tiling.unit.lanes, [block_rows, tiling.steps()], input.0.pitch));
        Self { filters: Arc::clone(filters), source, in_place, output, are_narrow, wide, block_rows, scratch }
    }

    /// Multiplies the converted steps of some rows, from step `first` on, by some strips. `after` are the weights that follow the
    /// last pass, if they are known.
    ///
    /// # Safety
    /// As for [`Task::run`], with the unit claimed.
    unsafe fn pass(
        &self,
        worker: &Worker,
        left: Converted,
        rows: &Range<usize>,
        first: usize,
        (strips, after): (Range<usize>, Option<Span>),
    ) {
        let (filters, tiling, to) = (&*self.filters, &self.filters.tiling, self.output.destination(worker, rows.start));
        let (width, step, steps) = (tiling.width(), tiling.step_values(), left.steps.len());
        let is_last = first + steps == tiling.steps();
        for group in blocks(strips.clone(), BLOCK_STRIPS, 1) {
            let columns = group.start * width..tiling.columns.min(group.end * width);
            let pitch = BLOCK_STRIPS * width + tiling.unit.lanes;
            let wide = self.wide.map(|area| Rows::new(worker.scratch::<f32>(area).wrapping_sub(columns.start), pitch));
            let are_narrow = [self.are_narrow[0], self.are_narrow[1] && wide.is_none()];
            // Weights from afar come a strip at a time, so that the next can be on its way.
            for own in blocks(group, if filters.is_cold() { 1 } else { BLOCK_STRIPS }, 1) {
                let right = Rows::new(filters.strips.start(), tiling.steps() * step).skip(own.start, first * step);
                let (column, [of_residual, of_output]) = (own.start * width, are_narrow.map(u8::from));
                let output = wide.unwrap_or(to.output).skip(0, column >> of_output);
                let job = Product {
                    left,
                    whole_steps: tiling.whole_steps().saturating_sub(first),
                    last_pairs: (tiling.run % width).div_ceil(2),
                    right,
                    columns: tiling.columns.min(own.end * width) - column,
                    initial: if first == 0 {
                        to.bias.map(|bias| Rows::new(bias, 0).skip(0, column))
                    } else {
                        Some(output)
                    },
                    residual: to.residual.filter(|_| is_last).map(|residual| residual.skip(0, column >> of_residual)),
                    activation: if is_last { to.activation } else { Activation::Identity },
                    output,
                    are_narrow,
                    upcoming: match filters.is_cold() {
                        true => after
                            .filter(|_| is_last && own.end == strips.end)
                            .unwrap_or(Span { start: right.at(1, 0).cast(), bytes: 4 * steps * step }),
                        false => worker.lookahead.take(rows.len().div_ceil(width) * own.len() * steps * 256),
                    },
                };
                // SAFETY: the caller's promise.
                unsafe { (tiling.unit.multiply)(&job) };
            }
            // SAFETY: the caller's promise.
            unsafe {
                if let Some(wide) = wide {
                    self.output.finish_in(
                        worker,
                        Rows::new(wide.start.wrapping_sub(rows.start * pitch), pitch),
                        rows.clone(),
                        columns.clone(),
                    );
                    let (from, to) = (wide.skip(0, columns.start), to.output.skip(0, columns.start / 2));
                    (tiling.unit.convert)(&Conversion {
                        from,
                        is_narrow: false,
                        rows: rows.len(),
                        depth: columns.len(),
                        to,
                        step_pitch: width / 2,
                    });
                } else if is_last {
                    self.output.finish(worker, rows.clone(), columns);
                }
            }
        }
    }

    /// Whether a block's converted rows are all in the scratch memory at the end.
    fn keeps_rows(&self) -> bool {
        !matches!(self.source, Source::Rows { .. }) || self.filters.tiling.has_one_pass()
    }

    /// The output rows whose input a block converts beyond its own.
    fn halo(&self) -> usize {
        self.filters.tiling.window.as_ref().map_or(0, |window| window.halo() * self.output.width)
    }
}

impl Task for Tiled {
    fn extent(&self) -> Extent {
        let (tiling, lanes) = (&self.filters.tiling, self.filters.tiling.unit.lanes);
        // Beside such quick arithmetic, a byte from another core or from memory costs half an instruction.
        let unit_setup = match &self.source {
            Source::Rows { input: (_, true), .. } | Source::Converted(..) => tiling.run,
            Source::Rows { .. } => 2 * tiling.run + tiling.run / 6,
            Source::Planes(_) => {
                2 * tiling.run + tiling.run * tiling.window.as_ref().map_or(1, |window| window.phases()) / 6
            }
        };
        Extent {
            units: self.output.rows,
            unit_multiple: match &self.source {
                Source::Rows { .. } => lanes,
                Source::Converted(..) => tiling.width(),
                Source::Planes(planes) => planes.row_multiple(),
            },
            slices: tiling.columns.div_ceil(tiling.width()),
            cost: tiling.steps() * tiling.width() * tiling.columns / tiling.unit.density()
                + tiling.columns / 2
                + self.output.cost(lanes),
            unit_setup,
            slices_setup: self.filters.strips.bytes() / 2 + self.halo() * unit_setup,
            kept_units: if self.keeps_rows() { self.block_rows } else { 0 },
            scratch_bytes: self.scratch.bytes,
        }
    }

    unsafe fn run(&self, units: Range<usize>, slices: Range<usize>, worker: &Worker) {
        let (tiling, width, _mode) = (&self.filters.tiling, self.filters.tiling.width(), self.output.kernel_mode());
        // SAFETY: the caller's promise; the scratch memory was sized for a block.
        unsafe {
            let _claim = Claim::new(tiling.unit.hold);
            if !self.filters.is_cold() {
                worker.lookahead.push(worker.next_weights().unwrap_or(Span::EMPTY));
            }
            for rows in blocks(units.clone(), self.block_rows, width) {
                let passes = blocks(0..tiling.steps(), tiling.pass_steps(), 1);
                let after =
                    if rows.end == units.end { worker.next_weights() } else { Some(self.first_weights(&slices)) };
                let pass = |left: Converted, steps: Range<usize>| {
                    self.pass(worker, left, &rows, steps.start, (slices.clone(), after))
                };
                if let (Some(offsets), Source::Rows { input: (input, _), .. }) = (&self.in_place, &self.source)
                    && (rows.len().is_multiple_of(width / 2) || !tiling.unit.has_tiles)
                {
                    pass(
                        offsets.at(worker.rows(*input, rows.start).start, rows.len(), tiling.steps()),
                        0..tiling.steps(),
                    );
                    continue;
                }
                match (&self.source, &tiling.window) {
                    (Source::Rows { strips, room, .. }, _) if worker.has_units => passes.for_each(|steps| {
                        pass(strips.offsets.at(worker.scratch(*room), rows.len(), steps.len()), steps)
                    }),
                    (Source::Rows { input: (input, is_narrow), strips, room }, _) => passes.for_each(|steps| {
                        let from =
                            worker.rows(*input, rows.start).skip(0, (steps.start * width) >> u8::from(*is_narrow));
                        let size = [rows.len(), tiling.run.min(steps.end * width) - steps.start * width];
                        pass(strips.convert((from, *is_narrow), size, worker.scratch(*room)), steps);
                    }),
                    (Source::Converted(all, strips), _) => passes.for_each(|steps| {
                        let start = worker.rows(*all, rows.start / width).at(0, steps.start * tiling.step_values());
                        pass(strips.offsets.at(start, rows.len(), steps.len()), steps);
                    }),
                    (Source::Planes(planes), Some(window)) => {
                        let filler = Filler { convert: &|job| (tiling.unit.convert)(job), padding: 0 };
                        let left = planes.left(&filler, window, worker, rows.clone());
                        passes.for_each(|steps| pass(Converted { steps: &left.steps[steps.clone()], ..left }, steps));
                    }
                    (Source::Planes(_), None) => unreachable!("only a convolution has planes"),
                }
            }
        }
    }

    fn first_weights(&self, slices: &Range<usize>) -> Span {
        let (filters, tiling) = (&*self.filters, &self.filters.tiling);
        let steps = if filters.is_cold() { tiling.pass_steps() } else { slices.len() * tiling.steps() };
        let start = filters.strips.start().wrapping_add(slices.start * tiling.steps() * tiling.step_values());
        Span { start: start.cast(), bytes: 4 * steps * tiling.step_values() }
    }

    fn lines(&self) -> Option<Lines> {
        let (windowed, weight_bytes) = (matches!(self.source, Source::Planes(_)), self.filters.strips.bytes());
        let lines =
            Lines { windowed, weight_bytes, least_units: self.halo().max(96), ..Lines::of_rows(self.output.width) };
        (!matches!(self.source, Source::Converted(..))).then_some(lines)
    }

    fn reach(&self, line: isize) -> Range<isize> {
        if let Source::Planes(planes) = &self.source { planes.geometry.axes[1].reach(line) } else { line..line + 1 }
    }

    fn method(&self) -> Option<&'static str> {
        Some(if self.are_narrow[1] { "tiles into bf16" } else { "tiles" })
    }
}
