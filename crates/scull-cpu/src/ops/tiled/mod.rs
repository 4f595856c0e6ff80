//! Dense convolution, and the product with a constant matrix, in bf16 on a matrix unit.

mod computed;
mod filters;
mod shared;
mod strips;

use std::ops::Range;
use std::sync::Arc;

use scull_compile::schedule::View;
use scull_ir::{Conv, DType, Dim};

pub(super) use self::computed::Computed;
pub(super) use self::filters::Filters;
pub(crate) use self::filters::Tiling;
pub(super) use self::shared::shared_tasks;
use self::strips::Strips;
use super::Site;
use super::geometry::Geometry;
use super::planes::{Filler, Planes};
use crate::kernels::lookahead::Span;
use crate::kernels::matrix_unit::{Conversion, Converted, Offsets, Product, Side};
use crate::kernels::{Activation, Rows};
use crate::task::epilogue::Output;
use crate::task::{Area, Extent, Lines, Matrix, SCATTER_COST, Scratch, Stored, Striped, Task, Worker, blocks};

/// The converted rows of a block: where the weights are at hand, and where the rows share one fetch of them.
const BLOCK_BYTES: [usize; 2] = [64 << 10, 900 << 10];
/// The same for planes, whose blocks repeat some lines.
const PLANE_BYTES: [usize; 2] = [96 << 10, 900 << 10];
/// The strips whose sums get the rest of the epilogue together.
const BLOCK_STRIPS: usize = 8;

enum Source {
    /// Each output row reads the same input row, which is converted a pass at a time.
    Rows {
        input: Stored,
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
    /// Set if the rows are read as they lie: they are striped, or so few strips read them that a copy would not pay.
    in_place: Option<Offsets>,
    /// Whether a last tile may reach beyond the input's rows.
    is_padded: bool,
    output: Output,
    residual: Option<Stored>,
    target: Stored,
    /// For the input, the residual and the output.
    striped: [Option<Striped>; 3],
    /// Where a program finishes the sums for a narrow output.
    wide: Option<Area>,
    block_rows: usize,
    /// A band's call should cover so many times the lines that it converts again. Many threads need the smaller shares more.
    least_halos: usize,
    scratch: Scratch,
}

impl Tiled {
    pub fn new(site: &Site, conv: Option<&Conv>, filters: &Arc<Filters>) -> Self {
        let (tiling, cold, mut scratch) = (&filters.tiling, usize::from(filters.is_cold()), Scratch::default());
        let (output, width, lanes) = (site.output(), tiling.width(), tiling.unit.lanes);
        let stored = |view: &View, matrix: Matrix| Stored::new(matrix, view.dtype == DType::BF16, lanes);
        let residual = output.residual().map(|(index, matrix)| (&site.step.operands[index].view, matrix));
        let (input, target) = (stored(&site.step.inputs[0], site.input(0)), stored(&site.step.output, output.matrix));
        let striped = |view: &View| {
            let (rows, strips) = (view.rows(site.sizes), site.sizes.size(view.columns()) / width);
            let suits = tiling.unit.has_tiles && view.dtype == DType::BF16 && view.dense && view.offset == Dim::ZERO;
            (suits && strips > 1).then_some(Striped { buffer: view.buffer.0, rows, strips, lanes })
        };
        // A program might read the residual too.
        let views = [
            Some(&site.step.inputs[0]),
            residual.filter(|_| !output.has_program()).map(|own| own.0),
            Some(&site.step.output),
        ];
        let striped = views.map(|view| view.and_then(striped));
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
                let rows = if tiling.unit.has_tiles { strips.clamp(2, 8) * width } else { 128 << cold };
                let strips = Strips::new(tiling.unit, rows, tiling.pass_steps());
                (Source::Rows { input, room: scratch.reserve::<f32>(&[strips.len()]), strips }, rows)
            }
        };
        let wide = (target.is_narrow && output.has_program())
            .then(|| scratch.reserve::<f32>(&[block_rows, BLOCK_STRIPS * width + lanes]));
        let is_read_little = (tiling.columns <= 4 * width || !tiling.unit.has_tiles) && tiling.has_one_pass();
        let in_place = (is_read_little && input.is_narrow && matches!(source, Source::Rows { .. }))
            .then(|| Offsets::of_rows(lanes, [block_rows, tiling.steps()], input.matrix.pitch));
        let least_halos = (4 / site.machine.pool.threads()).max(1);
        let (filters, residual) = (Arc::clone(filters), residual.map(|(view, matrix)| stored(view, matrix)));
        Self {
            filters,
            source,
            in_place,
            is_padded: false,
            output,
            residual,
            target,
            striped,
            wide,
            block_rows,
            least_halos,
            scratch,
        }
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
        let (filters, tiling, form) = (&*self.filters, &self.filters.tiling, &self.output.form);
        let (residual, target) =
            (self.residual.map(|own| own.at(worker, rows.start)), self.target.at(worker, rows.start));
        let (width, step, steps) = (tiling.width(), tiling.step_values(), left.steps.len());
        let most = if self.output.has_program() { BLOCK_STRIPS } else { usize::MAX };
        let is_last = first + steps == tiling.steps();
        for group in blocks(strips.clone(), most, 1) {
            let columns = group.start * width..tiling.columns.min(group.end * width);
            let pitch = BLOCK_STRIPS * width + tiling.unit.lanes;
            let wide = self.wide.map(|area| Rows::new(worker.scratch::<f32>(area).wrapping_sub(columns.start), pitch));
            // Dot products take weights from afar a strip at a time, so that the next can be on its way.
            for own in blocks(group, if filters.is_cold() && !tiling.unit.has_tiles { 1 } else { most }, 1) {
                let right = Rows::new(filters.strips.start(), tiling.steps() * step).skip(own.start, first * step);
                let column = own.start * width;
                let output = wide.map_or(target, |wide| Side::wide(wide, width / 2)).skip(0, own.start);
                let job = Product {
                    left,
                    whole_steps: tiling.whole_steps().saturating_sub(first),
                    last_pairs: (tiling.run % width).div_ceil(2),
                    right,
                    columns: tiling.columns.min(own.end * width) - column,
                    bias: form.bias_start().filter(|_| first == 0).map(|bias| bias.wrapping_add(column)),
                    earlier: (first > 0).then_some(output.rows),
                    residual: residual.filter(|_| is_last).map(|residual| residual.skip(0, own.start)),
                    activation: if is_last { form.activation } else { Activation::Identity },
                    curve: form.curve.filter(|_| is_last),
                    output,
                    is_cold: filters.is_cold(),
                    upcoming: match filters.is_cold() {
                        true => after
                            .filter(|_| is_last && own.end == strips.end)
                            .unwrap_or(Span { start: right.at(own.len(), 0).cast(), bytes: 4 * steps * step }),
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
                    (tiling.unit.convert)(&Conversion {
                        from: Side::wide(wide.skip(0, columns.start), width / 2),
                        rows: rows.len(),
                        depth: columns.len(),
                        to: target.skip(0, columns.start / width).rows,
                        step_pitch: target.strip_pitch,
                    });
                } else if is_last {
                    self.output.finish(worker, rows.clone(), columns);
                }
            }
        }
    }

    /// Whether a block's converted rows are all in the scratch memory at the end.
    fn keeps_rows(&self) -> bool {
        !matches!(self.source, Source::Rows { .. }) || self.in_place.is_some() || self.filters.tiling.has_one_pass()
    }

    /// The output rows whose input a block converts beyond its own.
    fn halo(&self) -> usize {
        self.filters.tiling.window.as_ref().map_or(0, |window| window.halo() * self.output.width)
    }
}

impl Task for Tiled {
    fn extent(&self) -> Extent {
        let (tiling, lanes) = (&self.filters.tiling, self.filters.tiling.unit.lanes);
        // Beside dot products, a byte from another core or from memory costs half an instruction.
        let unit_setup = match &self.source {
            Source::Rows { input: Stored { is_narrow: true, .. }, .. } | Source::Converted(..) => tiling.run,
            Source::Rows { .. } => 2 * tiling.run + tiling.run / 6,
            Source::Planes(_) => {
                2 * tiling.run + tiling.run * tiling.window.as_ref().map_or(1, |window| window.phases()) / 6
            }
        };
        // Tiles hide most of that.
        let (unit_setup, weight_bytes) = if tiling.unit.has_tiles { (unit_setup / 3, 20) } else { (unit_setup, 2) };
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
                + self.output.form.curve.map_or(0, |_| 12 * tiling.columns / lanes)
                + self.output.cost(lanes),
            unit_setup,
            slices_setup: self.filters.strips.bytes() / weight_bytes + self.halo() * unit_setup,
            kept_units: if self.keeps_rows() { self.block_rows } else { 0 },
            scatter_cost: match (tiling.unit.has_tiles, self.target.strip_pitch > tiling.width()) {
                (false, _) => 0,
                (true, false) => SCATTER_COST,
                // A striped output is written in long runs however it is cut.
                (true, true) => SCATTER_COST / 6,
            },
            scratch_bytes: self.scratch.bytes,
        }
    }

    unsafe fn run(&self, units: Range<usize>, slices: Range<usize>, worker: &Worker) {
        let (tiling, width, _mode) = (&self.filters.tiling, self.filters.tiling.width(), self.output.kernel_mode());
        // SAFETY: the caller's promise; the scratch memory was sized for a block.
        unsafe {
            worker.claim(tiling.unit.hold);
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
                let has_whole_tiles = self.is_padded || rows.len().is_multiple_of(width / 2) || !tiling.unit.has_tiles;
                match (&self.source, self.in_place.as_ref().filter(|_| has_whole_tiles)) {
                    (Source::Rows { input, .. }, Some(offsets)) => passes.for_each(|steps| {
                        let start = input.at(worker, rows.start).skip(0, steps.start).rows.start;
                        pass(offsets.at(start, rows.len(), steps.len()), steps);
                    }),
                    (Source::Rows { strips, room, .. }, _) if worker.has_units => passes.for_each(|steps| {
                        pass(strips.offsets.at(worker.scratch(*room), rows.len(), steps.len()), steps)
                    }),
                    (Source::Rows { input, strips, room }, _) => passes.for_each(|steps| {
                        let from = input.at(worker, rows.start).skip(0, steps.start);
                        let size = [rows.len(), tiling.run.min(steps.end * width) - steps.start * width];
                        pass(strips.convert(from, size, worker.scratch(*room)), steps);
                    }),
                    (Source::Converted(all, strips), _) => passes.for_each(|steps| {
                        let start = worker.rows(*all, rows.start / width).at(0, steps.start * tiling.step_values());
                        pass(strips.offsets.at(start, rows.len(), steps.len()), steps);
                    }),
                    (Source::Planes(planes), _) => {
                        let Some(window) = &tiling.window else { unreachable!("only a convolution has planes") };
                        let filler = Filler { convert: &|job| (tiling.unit.convert)(job), padding: 0 };
                        let left = planes.left(&filler, window, worker, rows.clone());
                        passes.for_each(|steps| pass(Converted { steps: &left.steps[steps.clone()], ..left }, steps));
                    }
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

    fn twin(&self) -> Option<usize> {
        self.output.twin_residual().filter(|_| self.filters.tiling.has_one_pass())
    }

    fn striped(&self) -> [Option<Striped>; 3] {
        self.striped
    }

    fn stripe(&mut self, chosen: [bool; 3]) {
        let [input, residual, output] =
            [0, 1, 2].map(|at| self.striped[at].filter(|_| chosen[at]).map(Striped::stored));
        (self.residual, self.target) = (residual.or(self.residual), output.unwrap_or(self.target));
        match (&mut self.source, input) {
            (Source::Planes(planes), Some(input)) => planes.input = input,
            (Source::Rows { input: own, .. }, Some(input)) => {
                let (lanes, steps) = (self.filters.tiling.unit.lanes, self.filters.tiling.pass_steps());
                let steps = (0..steps).map(|step| step * input.strip_pitch).collect();
                self.in_place = Some(Offsets { steps, ..Offsets::of_rows(lanes, [self.block_rows, 0], lanes) });
                (*own, self.is_padded) = (input, true);
            }
            // What is converted once for all threads is f32, and never striped.
            (Source::Converted(..), _) | (_, None) => {}
        }
    }

    fn lines(&self) -> Option<Lines> {
        let (windowed, weight_bytes) = (matches!(self.source, Source::Planes(_)), self.filters.strips.bytes());
        let lines = Lines {
            windowed,
            weight_bytes,
            least_units: (self.halo() * self.least_halos).max(96),
            ..Lines::of_rows(self.output.width)
        };
        (!matches!(self.source, Source::Converted(..))).then_some(lines)
    }

    fn reach(&self, line: isize) -> Range<isize> {
        if let Source::Planes(planes) = &self.source { planes.geometry.axes[1].reach(line) } else { line..line + 1 }
    }

    fn method(&self) -> Option<&'static str> {
        Some(if self.target.is_narrow { "tiles into bf16" } else { "tiles" })
    }
}
