//! Winograd's three stages as jobs of their own, for many threads on a small image.
//!
//! Threads that share out the tiles each read all weights of their filters. If they share out the positions instead, each weight is
//! read once, but the planes pass from core to core.

use std::ops::Range;
use std::sync::Arc;

use scull_ir::Conv;

use super::{Filters, LEAST_PIXELS, Winograd, positions, tiles_of};
use crate::ops::Site;
use crate::ops::geometry::Geometry;
use crate::task::{Extent, Task, Worker, blocks, fetch_cost};

/// Fewer stay in a core's cache, and would not pay for two more waits.
const LEAST_WEIGHT_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
enum Stage {
    /// Units are tiles.
    Inputs,
    /// A unit is a position of a set of filters.
    Products,
    /// Units are tiles, and slices are sets.
    Outputs,
}

struct Staged(Arc<Winograd>, Stage);

impl Filters {
    /// The first two tasks each write a new buffer, which the next reads. The last reads the input too.
    pub fn stages(
        self: &Arc<Self>,
        site: &Site,
        conv: &Conv,
        buffer_bytes: &mut Vec<usize>,
    ) -> Option<[Box<dyn Task>; 3]> {
        let (geometry, whole) = (Geometry::of_conv(site, conv), &self.whole);
        let tiles = geometry.images * tiles_of(&geometry).iter().product::<usize>();
        let rereads = site.machine.pool.threads().div_ceil(self.sets()) - 1;
        let pays = site.output().rows >= LEAST_PIXELS
            && self.packed.bytes() >= LEAST_WEIGHT_BYTES
            && rereads * whole.len() > 3 * tiles * (whole.depth + whole.columns);
        let winograd = pays.then(|| Arc::new(Winograd::new(site, conv, self, Some(buffer_bytes))))?;
        Some(
            [Stage::Inputs, Stage::Products, Stage::Outputs]
                .map(|stage| Box::new(Staged(winograd.clone(), stage)) as _),
        )
    }
}

impl Task for Staged {
    fn extent(&self) -> Extent {
        let (all, filters) = (self.0.extent(), &self.0.filters);
        let (Extent { units: tiles, slices: sets, .. }, positions) = (all, positions(filters.is_line));
        let extent = match self.1 {
            Stage::Inputs => Extent::new(tiles, all.unit_setup + fetch_cost(positions * filters.whole.depth)),
            Stage::Products => {
                Extent::new(sets * positions, (tiles * all.cost + all.slices_setup) / (sets * positions))
            }
            Stage::Outputs => {
                Extent { slices: sets, ..Extent::new(tiles, 3 * fetch_cost(positions * filters.whole.columns)) }
            }
        };
        Extent { scratch_bytes: all.scratch_bytes, ..extent }
    }

    unsafe fn run(&self, units: Range<usize>, sets: Range<usize>, worker: &Worker) {
        let Self(winograd, stage) = self;
        let (positions, _mode) = (positions(winograd.filters.is_line), winograd.output.kernel_mode());
        // SAFETY: the caller's promise; the planes hold all tiles, and the stage before has filled them.
        unsafe {
            match stage {
                Stage::Inputs => winograd.transform_inputs(worker, units),
                Stage::Products => {
                    let left = winograd.left(worker, winograd.extent().units);
                    units.for_each(|unit| winograd.multiply(worker, left, unit / positions, unit % positions));
                }
                Stage::Outputs => {
                    for tiles in blocks(units, winograd.block, 1) {
                        sets.clone().for_each(|set| {
                            winograd.transform_outputs(worker, tiles.clone(), winograd.filters.set(set).0)
                        });
                        winograd.guard(worker, tiles, &sets);
                    }
                }
            }
        }
    }

    fn method(&self) -> Option<&'static str> {
        Some("winograd in stages")
    }
}
