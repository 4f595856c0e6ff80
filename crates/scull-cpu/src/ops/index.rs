//! Operators that pick elements of any type by index: gathering and padding.

use std::ops::Range;
use std::sync::Arc;

use scull_compile::schedule::View;
use scull_ir::{DType, Dim, PadMode, Result, Tensor, dense_strides, error};

use super::{Site, offset_of};
use crate::number::Number;
use crate::task::{Extent, Matrix, Task, Worker};

/// A dense tensor of any type.
#[derive(Clone, Copy)]
pub(super) struct Dense {
    pub dtype: DType,
    place: Matrix,
}

impl Dense {
    pub fn new(site: &Site, view: &View) -> Self {
        Self { dtype: view.dtype, place: Matrix::new(view, site.sizes) }
    }

    pub fn at(&self, worker: &Worker, index: usize) -> *mut u8 {
        worker.address(self.place.buffer, (self.place.offset + index) * self.dtype.size())
    }

    /// Run number `run` of `length` elements.
    ///
    /// # Safety
    /// It must lie in the tensor, have the type `T`, and not be written while it is borrowed.
    pub unsafe fn run<'a, T>(&self, worker: &Worker, run: usize, length: usize) -> &'a [T] {
        // An empty buffer may have no address.
        if length == 0 {
            &[]
        } else {
            // SAFETY: the caller's promise.
            unsafe { std::slice::from_raw_parts(self.at(worker, run * length).cast(), length) }
        }
    }

    /// # Safety
    /// As [`Self::run`], and nothing else may read it. `length` is not zero.
    pub unsafe fn run_mut<'a, T>(&self, worker: &Worker, run: usize, length: usize) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.at(worker, run * length).cast(), length) }
    }
}

/// An index that may count from the end of an axis. One that is out of range fails the run.
pub(super) fn checked_index(index: i128, size: usize, worker: &Worker, origin: &str) -> Option<usize> {
    let position = usize::try_from(if index < 0 { index + size as i128 } else { index }).ok().filter(|&at| at < size);
    if position.is_none() {
        worker
            .failure
            .get_or_init(|| error!(Input, "index {index} is out of range for an axis of size {size}").at(origin));
    }
    position
}

/// Units are runs of `inner` elements of the output.
pub(super) struct Gather {
    /// The data, the indices and the output.
    tensors: [Dense; 3],
    /// The units as a shape, with the strides that find each one's data, before its index is added.
    shape: Vec<usize>,
    strides: Vec<usize>,
    index_count: usize,
    axis_size: usize,
    axis_stride: usize,
    inner: usize,
    origin: Arc<str>,
}

impl Gather {
    pub fn slices(site: &Site, axis: usize) -> Self {
        let (whole, data) = (Self::elements(site, axis), site.input_shape(0));
        let shape = vec![data[..axis].iter().product(), whole.index_count];
        Self { shape, strides: vec![whole.axis_size * whole.axis_stride, 0], inner: whole.axis_stride, ..whole }
    }

    pub fn elements(site: &Site, axis: usize) -> Self {
        let (data, shape) = (site.input_shape(0), site.input_shape(1));
        let mut strides: Vec<usize> = (1..=data.len()).map(|axis| data[axis..].iter().product()).collect();
        Self {
            tensors: [site.dense_input(0), site.dense_input(1), site.dense_output()],
            index_count: shape.iter().product(),
            shape,
            axis_size: data[axis],
            axis_stride: std::mem::take(&mut strides[axis]),
            strides,
            inner: 1,
            origin: Arc::clone(&site.step.origin),
        }
    }
}

impl Task for Gather {
    fn extent(&self) -> Extent {
        Extent::new(self.shape.iter().product(), 60 + self.inner / 2)
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        let [data, indices, output] = &self.tensors;
        for unit in units {
            // SAFETY: the caller's promise.
            let index = match unsafe { Number::read(indices.dtype, indices.at(worker, unit % self.index_count), 0) } {
                Number::Integer(index) => index,
                Number::Float(_) => unreachable!("indices are integers"),
            };
            let Some(index) = checked_index(index, self.axis_size, worker, &self.origin) else { return };
            let from = data.at(worker, offset_of(unit, &self.shape, &self.strides) + index * self.axis_stride);
            // SAFETY: the index was just checked.
            unsafe {
                output.at(worker, unit * self.inner).copy_from_nonoverlapping(from, self.inner * data.dtype.size())
            };
        }
    }
}

#[derive(Clone, Copy)]
struct PaddedAxis {
    before: usize,
    input: usize,
    output: usize,
    stride: usize,
}

/// Units are runs along the last padded axis, whose steps are blocks of `stride` elements.
pub(super) struct Pad {
    input: Dense,
    output: Dense,
    outer: Vec<PaddedAxis>,
    last: PaddedAxis,
    mode: PadMode,
    filler: Tensor,
}

impl Pad {
    pub fn new(site: &Site, pads: &[(Dim, Dim)], mode: PadMode) -> Result<Self> {
        let (input, output) = (site.input_shape(0), site.shape(&site.step.output));
        // The output is not empty, so unpadded axes are not either, and these strides hold for the last padded one.
        let strides = dense_strides(&input.iter().map(|&size| size.max(1)).collect::<Vec<_>>());
        let padded =
            (0..input.len()).rfind(|&axis| input[axis] != output[axis]).map_or(input.len().min(1), |axis| axis + 1);
        let axis = |axis: usize| PaddedAxis {
            before: site.sizes.size(pads[axis].0),
            input: input[axis],
            output: output[axis],
            stride: strides[axis] as usize,
        };
        let mut outer: Vec<_> = (0..padded).map(axis).collect();
        let last = outer.pop().unwrap_or(PaddedAxis { before: 0, input: 1, output: 1, stride: 1 });
        let value = if let PadMode::Constant(value) = mode { value } else { 0.0 };
        let (input, output) = (site.dense_input(0), site.dense_output());
        Ok(Self { input, output, outer, last, mode, filler: Tensor::from_f64(output.dtype, &[], &[value])? })
    }

    /// The input offset of an output index, or `None` for the constant.
    fn source(&self, axis: &PaddedAxis, index: usize) -> Option<usize> {
        let (index, last) = (index as isize - axis.before as isize, axis.input as isize - 1);
        let index = match self.mode {
            PadMode::Constant(_) => (0..=last).contains(&index).then_some(index)?,
            PadMode::Edge => index.clamp(0, last),
            PadMode::Reflect => last - (last - index.abs()).abs(),
        };
        Some(index as usize * axis.stride)
    }
}

impl Task for Pad {
    fn extent(&self) -> Extent {
        Extent::new(self.outer.iter().map(|axis| axis.output).product(), 60 + self.last.output * self.last.stride / 2)
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        let (PaddedAxis { before, input, output, stride }, filler) = (self.last, self.filler.bytes());
        for unit in units {
            let (mut rest, mut start) = (unit, Some(0));
            for axis in self.outer.iter().rev() {
                start = start.zip(self.source(axis, rest % axis.output)).map(|(start, offset)| start + offset);
                rest /= axis.output;
            }
            let mut index = 0;
            while index < output {
                let steps = if index == before { input.max(1) } else { 1 };
                let (to, bytes) =
                    (self.output.at(worker, (unit * output + index) * stride), steps * stride * filler.len());
                // SAFETY: the caller's promise; sources lie inside the input.
                unsafe {
                    match start.zip(self.source(&self.last, index)) {
                        Some((start, offset)) => {
                            to.copy_from_nonoverlapping(self.input.at(worker, start + offset), bytes)
                        }
                        None if filler.iter().all(|&byte| byte == 0) => to.write_bytes(0, bytes),
                        None => {
                            let elements = std::slice::from_raw_parts_mut(to, bytes).chunks_exact_mut(filler.len());
                            elements.for_each(|element| element.copy_from_slice(filler));
                        }
                    }
                }
                index += steps;
            }
        }
    }
}
