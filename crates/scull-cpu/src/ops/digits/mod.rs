//! Dense convolution, and the product with a constant matrix, in f32 on a matrix unit, as [digits](crate::kernels::digits).
//!
//! A row that is in doubt is computed on the vector units, from weights that are unpacked for it.

mod filters;
mod survey;

use std::ops::Range;
use std::sync::Arc;

use scull_ir::Conv;

pub(super) use self::filters::{Filters, relative_cost};
use super::Site;
use super::conv::Source;
use super::guard::runs;
use crate::kernels::Rows;
use crate::kernels::digits::{Product, QUAD, ROWS_AT_ONCE, Splitting};
use crate::kernels::lookahead::{Lookahead, Span};
use crate::kernels::product::{Destination, Panels, Right, multiply};
use crate::task::epilogue::Output;
use crate::task::{Area, Extent, Lines, SCATTER_COST, Scratch, Task, Worker, blocks};
use crate::vector::{Arithmetic, Portable};

/// The digits of a block of rows that share one fetch of distant weights.
const COLD_BLOCK_BYTES: usize = 1200 << 10;
/// The bytes of the lookahead that a step fetches at most, which is about what memory delivers meanwhile.
const LOOKAHEAD_STEP: usize = 768;
/// The panels whose sums get the rest of the epilogue together.
const BLOCK_PANELS: usize = 16;

/// Units are output rows, and slices are panels of columns.
pub(super) struct Digits {
    filters: Arc<Filters>,
    source: Source,
    output: Output,
    block_rows: usize,
    spare: Area,
    digits: Area,
    factors: Area,
    plain_sums: Area,
    unpacked: Area,
    redone: Area,
    scratch: Scratch,
}

impl Digits {
    pub fn new(site: &Site, conv: Option<&Conv>, filters: &Arc<Filters>) -> Self {
        let (side, output, mut scratch) = (filters.unit.lanes, site.output(), Scratch::default());
        let tiles = if filters.is_cold() { (COLD_BLOCK_BYTES / (4 * filters.pitch())).clamp(2, 16) } else { 4 };
        let tiles = tiles.min(output.rows.div_ceil(side));
        Self {
            filters: Arc::clone(filters),
            source: Source::new(site, conv, filters.channels, tiles * side, &mut scratch),
            output,
            block_rows: tiles * side,
            spare: scratch.reserve::<f32>(&[ROWS_AT_ONCE, filters.scales.values().len()]),
            digits: scratch.reserve::<f32>(&[tiles, filters.pitch()]),
            factors: scratch.reserve::<f32>(&[tiles, side]),
            plain_sums: scratch.reserve::<f32>(&[tiles, side, filters.plain.0.len()]),
            unpacked: scratch.reserve::<f32>(&[filters.steps(), QUAD, side, side]),
            redone: scratch.reserve::<f32>(&[tiles, side, side]),
            scratch,
        }
    }

    /// # Safety
    /// As for [`Task::run`].
    unsafe fn split(&self, worker: &Worker, rows: Range<usize>, upcoming: Span) {
        let filters = &*self.filters;
        // SAFETY: the caller's promise; the scratch memory was sized for a block.
        unsafe {
            let left = self.source.left(worker, rows, filters.zeros.start());
            (filters.unit.split_rows)(&Splitting {
                left,
                run: filters.depth / left.taps,
                scales: filters.scales.values(),
                counts: filters.counts.values(),
                spare: worker.scratch(self.spare),
                digits: worker.scratch(self.digits),
                factors: worker.scratch(self.factors),
                plain: filters.plain.1.values(),
                plain_sums: worker.scratch(self.plain_sums),
                upcoming,
            });
        }
    }

    /// Takes a block's sums for those of these columns that are plain to the output.
    ///
    /// # Safety
    /// As for [`Task::run`].
    unsafe fn finish_plain(&self, worker: &Worker, rows: Range<usize>, columns: &Range<usize>) {
        let (plain, to) = (&self.filters.plain.0, self.output.destination(worker, rows.start));
        // SAFETY: the caller's promise.
        unsafe {
            let sums = worker.scratch_slice::<f32>(self.plain_sums, rows.len() * plain.len());
            for (index, &column) in plain.iter().enumerate().filter(|(_, column)| columns.contains(column)) {
                let bias = to.bias.map_or(0.0, |bias| *bias.add(column));
                for (row, sum) in sums[index * rows.len()..][..rows.len()].iter().enumerate() {
                    let sum = sum + bias + to.residual.map_or(0.0, |residual| *residual.at(row, column));
                    *to.output.at(row, column) = to.activation.at(Portable::splat(sum)).0[0];
                }
            }
        }
    }

    /// Computes the rows in doubt, of a block that starts at `first` and has these factors.
    ///
    /// # Safety
    /// As for [`Task::run`].
    unsafe fn redo(&self, worker: &Worker, first: usize, factors: &[f32], panel: usize) {
        let (filters, side) = (&*self.filters, self.filters.unit.lanes);
        let columns = filters.columns_of(&(panel..panel + 1));
        // SAFETY: the caller's promise.
        unsafe {
            let weights = worker.scratch_slice(self.unpacked, filters.steps() * QUAD * side * side);
            filters.unpack(panel, weights);
            let layout = Panels::new(worker.kernels, filters.depth, columns.len());
            let right = Right { layout, packed: weights.as_ptr(), panels: 0..1, cold: false };
            for run in runs(factors.len(), |row| factors[row].is_nan()) {
                let left = self.source.left(worker, first + run.start..first + run.end, filters.zeros.start());
                let to = self.output.destination(worker, first + run.start).skip_columns(columns.start);
                // A long sum waits in its output between passes, and the real one may hold the residual.
                let output = Rows::new(worker.scratch(self.redone), side);
                multiply(left, &right, &Destination { output, ..to }, &Lookahead::new());
                (0..run.len()).for_each(|row| to.output.at(row, 0).copy_from(output.at(row, 0), columns.len()));
            }
        }
    }
}

impl Task for Digits {
    fn extent(&self) -> Extent {
        let (filters, side) = (&*self.filters, self.filters.unit.lanes);
        let (steps, panels) = (filters.steps(), filters.columns.div_ceil(side));
        Extent {
            units: self.output.rows,
            unit_multiple: side,
            slices: panels,
            cost: (26 * steps + 16) * panels + self.output.cost(side),
            unit_setup: (48 + 6 * filters.plain.0.len()) * steps + filters.channels,
            slices_setup: filters.panels.bytes() / 10,
            kept_units: self.block_rows,
            scatter_cost: SCATTER_COST,
            scratch_bytes: self.scratch.bytes,
        }
    }

    unsafe fn run(&self, units: Range<usize>, slices: Range<usize>, worker: &Worker) {
        let (filters, _mode) = (&*self.filters, self.output.kernel_mode());
        // SAFETY: the caller's promise; the scratch memory was sized for a block.
        unsafe {
            worker.claim(filters.unit.hold);
            for (block, rows) in blocks(units.clone(), self.block_rows, filters.unit.lanes).enumerate() {
                // Even small weights come from afar the first time.
                let is_cold = filters.is_cold() || (block == 0 && !worker.in_band);
                if !worker.has_units {
                    let first = if is_cold { filters.span(slices.start..slices.start + 1) } else { Span::EMPTY };
                    self.split(worker, rows.clone(), first);
                }
                if let (Source::Rows { input, .. }, false) = (&self.source, worker.in_band || filters.is_cold()) {
                    let bytes = rows.len().min(units.end - rows.end) * input.pitch * 4;
                    worker.lookahead.push(Span { start: worker.rows(*input, rows.end).start.cast(), bytes });
                }
                let next =
                    if rows.end == units.end { worker.next_weights() } else { Some(self.first_weights(&slices)) };
                if !is_cold && rows.end == units.end {
                    worker.lookahead.push(next.unwrap_or(Span::EMPTY));
                }
                let factors = &*worker.scratch_slice::<f32>(self.factors, rows.len());
                let in_doubt = factors.iter().filter(|factor| factor.is_nan()).count();
                for panels in blocks(slices.clone(), BLOCK_PANELS, 1) {
                    let columns = filters.columns_of(&panels);
                    let steps = rows.len().div_ceil(filters.unit.lanes) * panels.len() * filters.steps();
                    if in_doubt < rows.len() {
                        (filters.unit.multiply)(&Product {
                            left: worker.scratch(self.digits),
                            right: filters.span(panels.clone()).start.cast(),
                            rows: rows.len(),
                            columns: columns.len(),
                            steps: filters.steps(),
                            row_factors: factors.as_ptr(),
                            column_factors: filters.factors.start().add(columns.start),
                            to: self.output.destination(worker, rows.start).skip_columns(columns.start),
                            is_cold,
                            after: next
                                .filter(|_| panels.end == slices.end)
                                .unwrap_or(filters.span(panels.end..panels.end + 1)),
                            upcoming: worker.lookahead.take(steps * LOOKAHEAD_STEP),
                        });
                        self.finish_plain(worker, rows.clone(), &columns);
                    }
                    panels.filter(|_| in_doubt > 0).for_each(|panel| self.redo(worker, rows.start, factors, panel));
                    self.output.finish(worker, rows.clone(), columns);
                }
            }
        }
    }

    fn first_weights(&self, slices: &Range<usize>) -> Span {
        self.filters.span(slices.start..slices.start + 1)
    }

    fn twin(&self) -> Option<usize> {
        self.output.twin_residual().filter(|_| self.filters.plain.0.is_empty())
    }

    fn lines(&self) -> Option<Lines> {
        let (windowed, weight_bytes) = (matches!(self.source, Source::Patches(_)), self.filters.panels.bytes());
        Some(Lines { windowed, weight_bytes, least_units: 96, ..Lines::of_rows(self.output.width) })
    }

    fn reach(&self, line: isize) -> Range<isize> {
        self.source.reach(line)
    }

    fn method(&self) -> Option<&'static str> {
        Some("digits")
    }
}
