//! Convolution and the product with a constant matrix, in 8-bit integers.

use std::ops::Range;
use std::slice::from_raw_parts;
use std::sync::Arc;

use scull_ir::Conv;

use super::ending::{Finisher, Stages, Sums};
use super::patches::Patches;
use super::planes::BytePlanes;
use super::{Parameters, byte_rows};
use crate::kernels::int8::bytes::{ByteRows, Quantization, flip_of};
use crate::kernels::int8::squares::{SIDE, SQUARE};
use crate::kernels::int8::weights::Packed;
use crate::kernels::int8::{GROUP, IntegerKernels, Left, Outlier};
use crate::kernels::lookahead::Span;
use crate::kernels::matrix_unit::{Converted, Offsets};
use crate::ops::Site;
use crate::ops::geometry::Geometry;
use crate::system::memory::ALIGNMENT;
use crate::task::{Area, Extent, SCATTER_COST, Scratch, Task, Worker, blocks, fetch_cost};

/// Weights up to this size stay in the core's caches from one block of rows to the next.
const RESIDENT_BYTES: usize = 64 << 10;

/// The left side of a block that shares one fetch of larger weights: half of a second-level cache.
const BLOCK_BYTES: usize = 256 << 10;

fn is_resident(weights: &Packed) -> bool {
    weights.depth * weights.columns <= RESIDENT_BYTES
}

/// Units are output rows, and slices are groups of columns.
pub(super) struct Product {
    kernels: &'static IntegerKernels,
    weights: Arc<Packed>,
    patches: Patches,
    parameters: Parameters,
    finisher: Finisher,
    block_rows: usize,
    /// The groups that a matrix unit finishes while it multiplies them, which come first.
    overlapped: usize,
    /// For those: planes if all groups are such, or else the tables for gathered rows and for rows in place.
    planes: Option<BytePlanes>,
    offsets: [Offsets; 2],
    /// Whether whole tiles of rows need no copy.
    reads_in_place: bool,
    left: Area,
    outliers: Area,
    row_totals: Area,
    initial: Area,
    sums: Area,
    scratch: Scratch,
}

impl Product {
    pub fn new(site: &Site, conv: Option<&Conv>, weights: &Arc<Packed>, stages: &Arc<Stages>) -> Self {
        let (input, pitch, rows) = (&site.step.inputs[0], weights.pitch(), site.step.output.rows(site.sizes));
        let geometry = conv.map(|conv| Geometry::of_conv(site, conv));
        let patches = Patches {
            kernels: site.machine.integers,
            geometry: geometry.filter(|geometry| !geometry.is_pointwise()),
            input: site.input(0),
            channels: site.sizes.size(input.columns()),
            flip: flip_of(input.dtype),
        };
        let (multiple, mut scratch) = (site.machine.integers.row_multiple, Scratch::default());
        let overlaps =
            site.machine.integers.multiply_and_finish.is_some() && stages.takes_pending() && !weights.has_zeros();
        let overlapped =
            if overlaps { weights.groups() - usize::from(!weights.columns.is_multiple_of(SQUARE)) } else { 0 };
        let planes = conv
            .filter(|_| overlapped == weights.groups())
            .and_then(|conv| BytePlanes::new(site, conv, &patches, !is_resident(weights), &mut scratch));
        let reads_in_place = site.machine.integers.keeps_left()
            && (patches.geometry.is_none() && patches.flip == 0 && !weights.has_zeros())
            && [weights.depth, patches.input.pitch].iter().all(|bytes| bytes.is_multiple_of(ALIGNMENT));
        let is_tall = !is_resident(weights) || (reads_in_place && overlapped == weights.groups());
        let multiples = if is_tall {
            18
        } else if overlapped > 0 {
            8
        } else {
            4
        };
        let most_rows = (BLOCK_BYTES / pitch).clamp(2 * multiple, multiples * multiple);
        let block_rows = planes.as_ref().map_or(most_rows.min(rows).next_multiple_of(multiple), |own| own.block_rows);
        let rows = if planes.is_some() { 0 } else { block_rows };
        let size = if overlapped > 0 { [rows, weights.steps()] } else { [0; 2] };
        Self {
            reads_in_place,
            kernels: site.machine.integers,
            weights: Arc::clone(weights),
            offsets: [pitch, patches.input.pitch].map(|pitch| Offsets::of_rows(SIDE, size, pitch / 4)),
            patches,
            parameters: Parameters::new(site, 2),
            finisher: Finisher::new(site, stages, block_rows, &mut scratch),
            block_rows,
            overlapped,
            planes,
            left: scratch.reserve::<u8>(&[rows, pitch]),
            outliers: scratch.reserve::<Outlier>(&[Outlier::capacity(rows, pitch)]),
            row_totals: scratch.reserve::<i32>(&[rows]),
            initial: scratch.reserve::<i32>(&[weights.columns]),
            sums: scratch.reserve::<i32>(&[rows, GROUP]),
            scratch,
        }
    }
}

impl Task for Product {
    fn extent(&self) -> Extent {
        let Packed { depth, columns, .. } = *self.weights;
        // Tiles hide most of what they fetch.
        let [of_inputs, of_weights] = if self.overlapped > 0 { [3, 2] } else { [1, 1] };
        Extent {
            units: self.finisher.output.rows,
            unit_multiple: self.planes.as_ref().map_or(self.kernels.row_multiple, |own| own.planes.row_multiple()),
            slices: self.weights.groups(),
            cost: depth * columns / self.kernels.density + columns + self.finisher.output.cost(8),
            unit_setup: fetch_cost(depth) / of_inputs,
            slices_setup: if is_resident(&self.weights) { 0 } else { fetch_cost(depth * columns / 4) / of_weights },
            kept_units: if self.overlapped > 0 { self.block_rows } else { 0 },
            scatter_cost: if self.overlapped > 0 { SCATTER_COST } else { 0 },
            scratch_bytes: self.scratch.bytes,
        }
    }

    unsafe fn run(&self, units: Range<usize>, slices: Range<usize>, worker: &Worker) {
        let (weights, start) = (&*self.weights, worker.scratch::<u8>(self.left));
        // Neighbouring blocks are alike, so a tier that failed is not tried again.
        let (pitch, mut tier) = (weights.pitch(), 0);
        // SAFETY: the caller's promise; the scratch memory was sized for a block, and any bits are valid in it.
        unsafe {
            worker.claim(self.kernels.hold);
            let Quantization { scale, zero, .. } = self.parameters.read(worker);
            let zero = zero ^ self.patches.flip;
            let middle = self.overlapped.clamp(slices.start, slices.end);
            let (initial, early) = (worker.scratch_slice(self.initial, weights.columns), slices.start * GROUP);
            weights.start_sums(zero, early..weights.columns.min(middle * GROUP), &mut initial[early..]);
            for rows in blocks(units.clone(), self.block_rows, self.kernels.row_multiple) {
                let overlap = |left: Converted| {
                    let (Some(kernel), at_once) =
                        (self.kernels.multiply_and_finish, self.finisher.most_pending_groups())
                    else {
                        return;
                    };
                    for first in (slices.start..middle).step_by(at_once) {
                        let is_last = rows.end == units.end && at_once >= slices.end - first;
                        let after = if is_last { worker.next_weights() } else { None };
                        let sums =
                            Sums::Pending(kernel, weights.squares(left, first, initial, !is_resident(weights), after));
                        self.finisher.finish(
                            worker,
                            sums,
                            rows.clone(),
                            first..first + at_once.min(middle - first),
                            scale,
                        );
                    }
                };
                if let Some(planes) = &self.planes {
                    overlap(planes.left(&self.patches, worker, rows.clone(), zero));
                    continue;
                }
                let (mut left, mut offsets) = (Left { start, pitch, rows: rows.len() }, &self.offsets[0]);
                let has_whole_tiles = self.reads_in_place && rows.len().is_multiple_of(self.kernels.row_multiple);
                let input = has_whole_tiles.then(|| byte_rows(worker, self.patches.input, rows.start, 1));
                if let Some(ByteRows { start, pitch }) =
                    input.filter(|input| input.start.addr().is_multiple_of(ALIGNMENT))
                {
                    (left, offsets) = (Left { start, pitch, ..left }, &self.offsets[1]);
                } else if !worker.has_units {
                    self.patches.gather(worker, rows.clone(), zero, ByteRows { start, pitch });
                }
                let row_totals = worker.scratch_slice(self.row_totals, rows.len());
                if weights.has_zeros() {
                    for (total, row) in
                        row_totals.iter_mut().zip(from_raw_parts(start, rows.len() * pitch).chunks(pitch))
                    {
                        *total = row[..weights.depth].iter().map(|&value| i32::from(value)).sum();
                    }
                }
                let list = worker.scratch_slice(self.outliers, Outlier::capacity(rows.len(), pitch));
                let method = self.kernels.prepare(&left, weights, tier, list);
                tier = method.tier;
                if middle > slices.start {
                    overlap(offsets.at(left.start.cast(), rows.len(), weights.steps()));
                }
                for group in middle..slices.end {
                    self.kernels.sum(&weights.strip(left, zero, group, worker.scratch(self.sums)), method);
                    let sums = worker.scratch_slice(self.sums, rows.len() * GROUP);
                    if weights.has_zeros() {
                        weights.remove_zeros(group, row_totals, sums);
                    }
                    self.finisher.finish(worker, Sums::Stored(sums), rows.clone(), group..group + 1, scale);
                }
            }
        }
    }

    fn first_weights(&self, slices: &Range<usize>) -> Span {
        self.weights.span(if is_resident(&self.weights) { slices.clone() } else { slices.start..slices.start + 1 })
    }

    fn twin(&self) -> Option<usize> {
        // Other groups may finish some columns twice.
        self.finisher.twin().filter(|_| self.overlapped == self.weights.groups())
    }

    fn method(&self) -> Option<&'static str> {
        Some(self.kernels.name)
    }
}
