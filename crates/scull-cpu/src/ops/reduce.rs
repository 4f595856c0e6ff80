//! Reductions over a run of adjacent axes.

use std::ops::Range;

use scull_ir::ReduceKind;

use super::Site;
use super::rows::RowByRow;
use crate::task::{Access, Extent, Grid, Job, Lines, Matrix, Task, Worker};

/// Columns in a slice.
const SLICE: usize = 1024;

/// Reduces `[outer, length, inner]` to `[outer, inner]`. Units are `outer`.
#[derive(Clone, Copy)]
struct Reduce {
    kind: ReduceKind,
    sizes: [usize; 3],
    divisor: f32,
    /// Rows of `inner`, or of `length` if `along_rows`.
    input: Matrix,
    along_rows: bool,
    /// Whether each unit is a line of an image.
    by_lines: bool,
    output: Matrix,
    lanes: usize,
}

/// Several axes are reduced in two jobs, lines first. That job can run in parallel, and in a band with its producer
/// while each line is still in the cache.
pub(super) fn jobs(
    site: &Site,
    step: usize,
    (kind, axes): (ReduceKind, Range<usize>),
    (mut reads, write): (Vec<Access>, Access),
    buffer_bytes: &mut Vec<usize>,
) -> Vec<Job> {
    let (shape, output) = (site.input_shape(0), site.output());
    let sizes = [0..axes.start, axes.clone(), axes.end..shape.len()].map(|axes| shape[axes].iter().product());
    let [outer, length, inner] = sizes;
    let along_rows = inner == 1 && (axes.end == shape.len() || site.step.inputs[0].dense);
    let pitch = match (site.step.inputs[0].dense, along_rows) {
        (true, true) => length,
        (true, false) => inner,
        (false, _) => site.input(0).pitch,
    };
    let mut reduce = Reduce {
        kind,
        sizes,
        divisor: if kind == ReduceKind::Mean { length as f32 } else { 1.0 },
        input: Matrix { pitch, ..site.input(0) },
        along_rows,
        by_lines: false,
        output: Matrix { pitch: inner, ..output.matrix },
        lanes: site.kernels().lanes,
    };
    let (mut jobs, mut source, width) = (Vec::new(), reads.remove(0), shape[axes.end - 1]);
    if !along_rows && width > 1 && length > width {
        let lines = Matrix { buffer: buffer_bytes.len(), offset: 0, pitch: inner };
        buffer_bytes.push(outer * (length / width) * inner * 4);
        let grid = source.grid.filter(|_| axes == (1..3)).map(|grid| Grid { line_bytes: inner * 4, ..grid });
        let sizes = [outer * (length / width), width, inner];
        let task = Box::new(Reduce { sizes, divisor: 1.0, by_lines: grid.is_some(), output: lines, ..reduce });
        let write = Access { buffer: lines.buffer, grid };
        jobs.push(Job { step, task, reads: vec![source], write });
        (source, reduce.input, reduce.sizes[1]) = (write, lines, length / width);
    }
    let write = Access { grid: None, ..write };
    jobs.push(Job { step, task: Box::new(reduce), reads: vec![source], write });
    if output.has_program() {
        jobs.push(Job { step, task: Box::new(RowByRow::map(site)), reads, write });
    }
    jobs
}

impl Task for Reduce {
    fn extent(&self) -> Extent {
        let [outer, length, inner] = self.sizes;
        let cost = if self.along_rows { length.div_ceil(self.lanes) + 8 } else { length * inner.div_ceil(self.lanes) };
        Extent { slices: inner.div_ceil(SLICE), ..Extent::new(outer, 3 * cost) }
    }

    unsafe fn run(&self, units: Range<usize>, slices: Range<usize>, worker: &Worker) {
        let [_, length, inner] = self.sizes;
        if self.along_rows && self.kind == ReduceKind::Sum && (1..=4).contains(&length) {
            let (input, output) = (worker.rows(self.input, 0), worker.rows(self.output, 0));
            for unit in units {
                // SAFETY: the caller's promise.
                unsafe { *output.at(unit, 0) = (0..length).fold(0.0, |sum, at| sum + *input.at(unit, at)) };
            }
            return;
        }
        for unit in units {
            let output = worker.rows(self.output, unit);
            // SAFETY: the caller's promise.
            unsafe {
                if self.along_rows {
                    let total = (worker.kernels.reduce_row)(self.kind, worker.rows(self.input, unit).start, length);
                    *output.start = total / self.divisor;
                    continue;
                }
                for first in slices.clone().map(|slice| slice * SLICE) {
                    let input = worker.rows(self.input, unit * length).skip(0, first);
                    let size = [length, SLICE.min(inner - first)];
                    (worker.kernels.reduce_columns)(self.kind, input, size, self.divisor, output.at(0, first));
                }
            }
        }
    }

    fn lines(&self) -> Option<Lines> {
        self.by_lines.then_some(Lines::of_rows(1))
    }
}
