//! The steps of quantised models: integer products, quantising, tables, and max pooling of 8-bit images.

mod depthwise;
mod ending;
mod patches;
mod planes;
mod product;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::Arc;

use depthwise::Depthwise;
use ending::Stages;
use product::Product;
use scull_compile::schedule::Step;
use scull_ir::{Pool, QuantizedProduct, Result, Tensor};

use super::Site;
use super::geometry::Geometry;
use crate::kernels::int8::IntegerKernels;
use crate::kernels::int8::bytes::{ByteRows, Quantization, flip_of};
use crate::kernels::int8::depthwise::PairWeights;
use crate::kernels::int8::weights::Packed;
use crate::system::memory::WeightStore;
use crate::task::epilogue::Form;
use crate::task::{Dense, Extent, Matrix, Task, Worker};

/// Elements in a unit of an elementwise step.
const RUN: usize = 1024;

/// What an integer product keeps for all shapes.
#[derive(Clone)]
pub(super) struct Filters {
    layout: Layout,
    stages: Arc<Stages>,
}

#[derive(Clone)]
enum Layout {
    Dense(Arc<Packed>),
    Depthwise(Arc<PairWeights>),
}

impl Filters {
    /// Also gives the part of the epilogue that the kernels leave. `earlier` may have the weights packed already.
    pub fn new(
        step: &Step,
        product: &QuantizedProduct,
        (weights, earlier): (&Tensor, Option<&Self>),
        constants: &[Option<Tensor>],
        kernels: &IntegerKernels,
        store: &WeightStore,
    ) -> Result<(Self, Form)> {
        let layout = if let Some(earlier) = earlier {
            earlier.layout.clone()
        } else if product.conv.as_ref().is_some_and(|conv| conv.groups > 1) {
            Layout::Depthwise(PairWeights::new(weights, &product.zeros, store)?.into())
        } else {
            Layout::Dense(Packed::new(weights, &product.zeros, kernels, store)?.into())
        };
        let (stages, form) = Stages::new(step, product, constants);
        Ok((Self { layout, stages: stages.into() }, form))
    }

    pub fn task(&self, site: &Site, product: &QuantizedProduct) -> Box<dyn Task> {
        match (&self.layout, &product.conv) {
            (Layout::Dense(weights), conv) => Box::new(Product::new(site, conv.as_ref(), weights, &self.stages)),
            (Layout::Depthwise(weights), Some(conv)) => Box::new(Depthwise::new(site, conv, weights, &self.stages)),
            (Layout::Depthwise(_), None) => unreachable!("only a convolution has groups"),
        }
    }
}

/// The rows from `row` on, of a tensor whose elements have this many bytes.
fn byte_rows(worker: &Worker, matrix: Matrix, row: usize, size: usize) -> ByteRows {
    let start = worker.address(matrix.buffer, (matrix.offset + row * matrix.pitch) * size);
    ByteRows { start, pitch: matrix.pitch * size }
}

/// A scale and a zero point, which may be computed in the same run.
struct Parameters([Dense; 2]);

impl Parameters {
    /// The step's inputs `first` and the one after.
    fn new(site: &Site, first: usize) -> Self {
        Self([first, first + 1].map(|index| site.dense_input(index)))
    }

    /// # Safety
    /// The worker must have the step's buffers.
    unsafe fn read(&self, worker: &Worker) -> Quantization {
        let [scale, zero] = &self.0;
        // SAFETY: each has one element, of f32 and of 8 bits.
        unsafe { Quantization::new(zero.dtype, *scale.at(worker, 0).cast(), *zero.at(worker, 0)) }
    }
}

/// Per tensor, to 8 bits. Units are runs of elements.
pub(super) struct Quantize {
    kernels: &'static IntegerKernels,
    input: Dense,
    parameters: Parameters,
    output: Dense,
    length: usize,
}

impl Quantize {
    pub fn new(site: &Site) -> Self {
        Self {
            kernels: site.machine.integers,
            input: site.dense_input(0),
            parameters: Parameters::new(site, 1),
            output: site.dense_output(),
            length: site.input_shape(0).iter().product(),
        }
    }
}

impl Task for Quantize {
    fn extent(&self) -> Extent {
        Extent::new(self.length.div_ceil(RUN), RUN)
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        let start = units.start * RUN;
        let length = self.length.min(units.end * RUN) - start;
        // SAFETY: the caller's promise.
        unsafe {
            let from = from_raw_parts(self.input.at(worker, start).cast(), length);
            let to = from_raw_parts_mut(self.output.at(worker, start), length);
            (self.kernels.quantize)(from, &self.parameters.read(worker), to);
        }
    }
}

/// Units are runs of elements.
pub(super) struct Lookup {
    kernels: &'static IntegerKernels,
    /// The table, the input and the output.
    tensors: [Dense; 3],
    length: usize,
}

impl Lookup {
    pub fn new(site: &Site) -> Self {
        let tensors = [site.dense_input(0), site.dense_input(1), site.dense_output()];
        Self { kernels: site.machine.integers, tensors, length: site.input_shape(1).iter().product() }
    }
}

impl Task for Lookup {
    fn extent(&self) -> Extent {
        Extent::new(self.length.div_ceil(RUN), RUN)
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        let (start, end) = (units.start * RUN, self.length.min(units.end * RUN));
        let [table, input, output] = &self.tensors;
        // SAFETY: the caller's promise; inference checked the table's length.
        unsafe {
            let from = from_raw_parts(input.at(worker, start), end - start);
            let to = from_raw_parts_mut(output.at(worker, start), end - start);
            (self.kernels.look_up)(&*table.at(worker, 0).cast(), from, to);
        }
    }
}

/// Units are output lines.
pub(super) struct MaxPool {
    kernels: &'static IntegerKernels,
    geometry: Geometry,
    /// The taps along a line that some output has inside the input. A huge window may have few.
    taps: Vec<Range<usize>>,
    channels: usize,
    flip: u8,
    input: Matrix,
    output: Matrix,
}

impl MaxPool {
    pub fn new(site: &Site, pool: &Pool) -> Self {
        let output = &site.step.output;
        let geometry = Geometry::new(site, [&pool.kernel, &pool.strides, &pool.dilations], &pool.pads);
        let (width, mut taps) = (&geometry.axes[2], Vec::<Range<usize>>::new());
        for own in (0..width.output).rev().map(|x| width.taps_of(x)) {
            match taps.last_mut() {
                Some(last) if own.start <= last.end => last.end = own.end,
                _ => taps.push(own),
            }
        }
        Self {
            kernels: site.machine.integers,
            geometry,
            taps,
            channels: site.sizes.size(output.columns()),
            flip: flip_of(output.dtype),
            input: site.input(0),
            output: Matrix::new(output, site.sizes),
        }
    }
}

impl Task for MaxPool {
    fn extent(&self) -> Extent {
        let taps: usize = self.geometry.axes.iter().map(|axis| axis.kernel.min(axis.input)).product();
        Extent::new(self.geometry.lines(), self.geometry.axes[2].output.saturating_mul(taps * (8 + self.channels / 8)))
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        let width = &self.geometry.axes[2];
        for line in units {
            let output = byte_rows(worker, self.output, line * width.output, 1);
            let [runs, length] = if output.pitch == self.channels { [1, width.output] } else { [width.output, 1] };
            // SAFETY: the pixels lie in this unit's line.
            (0..runs).for_each(|x| unsafe { output.at(x, 0).write_bytes(self.flip, length * self.channels) });
            for (_, row) in self.geometry.lines_under(line) {
                let input = byte_rows(worker, self.input, row, 1);
                for tap in self.taps.iter().cloned().flatten() {
                    let xs = width.outputs_of(tap);
                    let start = input.at(width.position(xs.start, tap) as usize, 0);
                    let from = ByteRows { start, pitch: input.pitch.wrapping_mul(width.stride) };
                    // SAFETY: for these outputs the tap lies inside the input.
                    unsafe {
                        (self.kernels.keep_larger)(from, output.skip(xs.start, 0), [xs.len(), self.channels], self.flip)
                    };
                }
            }
        }
    }
}
