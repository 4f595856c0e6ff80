//! Convolution and the product with a constant matrix, in 8-bit integers.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::Arc;

use scull_compile::schedule::Step;
use scull_ir::{DType, QuantizedProduct, Result, Store, Tensor};

use super::patches::Patches;
use super::{Parameters, byte_rows};
use crate::epilogue::{Argument, Form, Fusing, Output};
use crate::int8::bytes::{ByteRows, Quantization, copy_rows, flip_of};
use crate::int8::finish::{Finish, Side};
use crate::int8::tail::Tail;
use crate::int8::weights::Packed;
use crate::int8::{GROUP, IntegerKernels, Left, Outlier, ROW_MULTIPLE};
use crate::kernels::Rows;
use crate::memory::WeightStore;
use crate::ops::Site;
use crate::ops::geometry::Geometry;
use crate::task::{Area, Extent, Scratch, Task, Worker, blocks, fetch_cost};

/// Weights up to this size stay in the core's caches from one block of rows to the next.
const RESIDENT_BYTES: usize = 64 << 10;

/// The left side of a block that shares one fetch of larger weights: half of a second-level cache.
const BLOCK_BYTES: usize = 256 << 10;

/// How finished sums reach the output.
#[derive(Clone, Copy)]
enum Ending {
    Sums,
    Floats,
    /// The tail rounds them, to this zero point.
    Bytes(u8),
    /// As f32 in scratch memory, for the rest of the epilogue, and then quantised.
    Staged(Quantization),
}

pub(in crate::ops) struct Filters {
    weights: Packed,
    tail: Tail,
    ending: Ending,
}

impl Filters {
    /// Also gives the part of the epilogue that the tail leaves.
    pub fn new(
        step: &Step,
        product: &QuantizedProduct,
        weights: &Tensor,
        constants: &[Option<Tensor>],
        kernels: &IntegerKernels,
        store: &WeightStore,
    ) -> Result<(Self, Form)> {
        let (mut tail, rest) = Tail::new(step, constants, &product.scales);
        let ending = match product.store {
            Store::Sums => Ending::Sums,
            Store::Float => Ending::Floats,
            Store::Quantized { dtype, scale, zero } => {
                let quantization = Quantization::new(dtype, scale, zero as u8);
                let joins = rest.is_empty() && tail.quantize(&quantization);
                if joins { Ending::Bytes(quantization.zero) } else { Ending::Staged(quantization) }
            }
        };
        let form = Form::new(&Step { epilogue: rest, ..step.clone() }, constants, Fusing::Nothing);
        Ok((Self { weights: Packed::new(weights, &product.zeros, kernels, store)?, tail, ending }, form))
    }

    fn is_resident(&self) -> bool {
        self.weights.depth * self.weights.columns <= RESIDENT_BYTES
    }
}

/// Units are output rows, and slices are groups of columns.
pub(in crate::ops) struct Product {
    kernels: &'static IntegerKernels,
    filters: Arc<Filters>,
    patches: Patches,
    parameters: Parameters,
    residual: Option<Argument>,
    output: Output,
    block_rows: usize,
    left: Area,
    outliers: Area,
    row_totals: Area,
    sums: Area,
    floats: Area,
    scratch: Scratch,
}

impl Product {
    pub fn new(site: &Site, product: &QuantizedProduct, filters: &Arc<Filters>) -> Self {
        let (input, pitch, output) = (&site.step.inputs[0], filters.weights.pitch(), site.output());
        let geometry = product.conv.as_ref().map(|conv| Geometry::of_conv(site, conv));
        let patches = Patches {
            geometry: geometry.filter(|geometry| !geometry.is_pointwise()),
            input: site.input(0),
            channels: site.sizes.size(input.columns()),
            flip: flip_of(input.dtype),
        };
        let most_rows = (BLOCK_BYTES / pitch).clamp(24, if filters.is_resident() { 48 } else { 216 });
        let (rows, mut scratch) = (most_rows.min(output.rows).next_multiple_of(ROW_MULTIPLE), Scratch::default());
        Self {
            kernels: site.machine.integers,
            filters: Arc::clone(filters),
            patches,
            parameters: Parameters::new(site, 2),
            residual: filters.tail.residual.map(|index| Argument::new(&site.step.operands[index], site.sizes)),
            output,
            block_rows: rows,
            left: scratch.reserve::<u8>(&[rows, pitch]),
            outliers: scratch.reserve::<Outlier>(&[Outlier::capacity(rows, pitch)]),
            row_totals: scratch.reserve::<i32>(&[rows]),
            sums: scratch.reserve::<i32>(&[rows, GROUP]),
            floats: scratch.reserve::<f32>(&[rows, GROUP]),
            scratch,
        }
    }

    /// Takes one group's sums for a block of rows to the output. `scale` is the input's.
    unsafe fn finish(&self, worker: &Worker, sums: &[i32], rows: Range<usize>, group: usize, scale: f32) {
        let Filters { weights, tail, ending } = &*self.filters;
        let columns = weights.columns_of(group);
        let output =
            |size: usize| byte_rows(worker, self.output.matrix, rows.start, size).skip(0, columns.start * size);
        let staged = ByteRows { start: worker.scratch(self.floats), pitch: 4 * GROUP };
        let residual = self.residual.map(|residual| {
            let ((start, pitch, _), size) = (residual.locate(worker, rows.start), residual.dtype.size());
            let rows = ByteRows { start: start.cast_mut(), pitch: pitch * size }.skip(0, columns.start * size);
            if residual.dtype == DType::F32 { Side::Floats(rows) } else { Side::Bytes(rows, flip_of(residual.dtype)) }
        });
        let gains = &tail.gains.as_chunks::<GROUP>().0[group].map(|gain| gain * scale);
        let (biases, bounds, second) = (&tail.biases.as_chunks().0[group], tail.bounds, tail.second);
        let block = |output| Finish { sums, columns: columns.len(), gains, biases, bounds, second, residual, output };
        // SAFETY: the block belongs to this thread, and the scratch memory was sized for one.
        unsafe {
            match ending {
                Ending::Sums => {
                    let sums = ByteRows { start: sums.as_ptr().cast_mut().cast(), pitch: 4 * GROUP };
                    copy_rows(sums, output(4), [rows.len(), 4 * columns.len()], 0);
                }
                Ending::Floats => {
                    (self.kernels.finish)(&block(Side::Floats(output(4))));
                    self.output.finish(worker, rows.clone(), columns.clone());
                }
                Ending::Bytes(zero) => (self.kernels.finish)(&block(Side::Bytes(output(1), *zero))),
                Ending::Staged(quantization) => {
                    (self.kernels.finish)(&block(Side::Floats(staged)));
                    let origin = staged.start.cast::<f32>().wrapping_sub(rows.start * GROUP + columns.start);
                    self.output.finish_in(worker, Rows::new(origin, GROUP), rows.clone(), columns.clone());
                    for row in 0..rows.len() {
                        let from = from_raw_parts(staged.at(row, 0).cast(), columns.len());
                        (self.kernels.quantize)(
                            from,
                            quantization,
                            from_raw_parts_mut(output(1).at(row, 0), columns.len()),
                        );
                    }
                }
            }
        }
    }
}

impl Task for Product {
    fn extent(&self) -> Extent {
        let Packed { depth, columns, .. } = self.filters.weights;
        Extent {
            units: self.output.rows,
            unit_multiple: ROW_MULTIPLE,
            slices: self.filters.weights.groups(),
            cost: depth * columns / self.kernels.density + columns + self.output.cost(8),
            unit_setup: fetch_cost(depth),
            slices_setup: if self.filters.is_resident() { 0 } else { fetch_cost(depth * columns / 4) },
            scratch_bytes: self.scratch.bytes,
        }
    }

    unsafe fn run(&self, units: Range<usize>, slices: Range<usize>, worker: &Worker) {
        let (weights, start) = (&self.filters.weights, worker.scratch::<u8>(self.left));
        // Neighbouring blocks are alike, so a tier that failed is not tried again.
        let (pitch, mut tier) = (weights.pitch(), 0);
        // SAFETY: the caller's promise; the scratch memory was sized for a block, and any bits are valid in it.
        unsafe {
            let Quantization { scale, zero, .. } = self.parameters.read(worker);
            let zero = zero ^ self.patches.flip;
            for rows in blocks(units, self.block_rows, ROW_MULTIPLE) {
                let left = Left { start, pitch, rows: rows.len() };
                self.patches.gather(worker, rows.clone(), zero, ByteRows { start, pitch });
                let row_totals = from_raw_parts_mut(worker.scratch::<i32>(self.row_totals), rows.len());
                if weights.has_zeros() {
                    for (total, row) in
                        row_totals.iter_mut().zip(from_raw_parts(start, rows.len() * pitch).chunks(pitch))
                    {
                        *total = row[..weights.depth].iter().map(|&value| i32::from(value)).sum();
                    }
                }
                let list = from_raw_parts_mut(worker.scratch(self.outliers), Outlier::capacity(rows.len(), pitch));
                let method = self.kernels.prepare(&left, weights, tier, list);
                tier = method.tier;
                for group in slices.clone() {
                    self.kernels.sum(&weights.strip(left, zero, group, worker.scratch(self.sums)), method);
                    let sums = from_raw_parts_mut(worker.scratch(self.sums), rows.len() * GROUP);
                    if weights.has_zeros() {
                        weights.remove_zeros(group, row_totals, sums);
                    }
                    self.finish(worker, sums, rows.clone(), group, scale);
                }
            }
        }
    }

    fn method(&self) -> Option<&'static str> {
        Some(self.kernels.name)
    }
}
