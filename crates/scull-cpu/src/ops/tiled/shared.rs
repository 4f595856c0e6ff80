//! A product whose input is converted once for all threads.

use std::ops::Range;
use std::sync::Arc;

use scull_ir::Conv;

use super::strips::Strips;
use super::{Filters, Source, Tiled};
use crate::ops::Site;
use crate::task::{Extent, Matrix, Stored, Task, Worker};

/// Where threads share out the columns, each would fetch and convert all of the input. So that is done once, into a new
/// buffer, by the first of these two tasks.
pub(in crate::ops) fn shared_tasks(
    site: &Site,
    conv: Option<&Conv>,
    filters: &Arc<Filters>,
    buffer_bytes: &mut Vec<usize>,
) -> Option<[Box<dyn Task>; 2]> {
    let (rows, threads, tiling) = (site.output().rows, site.machine.pool.threads(), &filters.tiling);
    let is_cut = threads > 2 && (tiling.width()..tiling.width() * threads).contains(&rows) && tiling.columns > 2 * rows;
    let mut product = is_cut.then(|| Tiled::new(site, conv, filters))?;
    let Source::Rows { input: input @ Stored { is_narrow: false, .. }, .. } = product.source else { return None };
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
    input: Stored,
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
        let from = self.input.at(worker, units.start * width).skip(0, steps.start);
        let size = [
            self.rows.min(units.end * width) - units.start * width,
            tiling.run.min(steps.end * width) - steps.start * width,
        ];
        let to = worker.rows(self.output, units.start).at(0, steps.start * tiling.step_values());
        // SAFETY: the caller's promise.
        unsafe { self.strips.convert(from, size, to) };
    }
}
