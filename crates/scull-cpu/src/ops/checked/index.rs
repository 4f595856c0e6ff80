//! Operators that pick elements of any type by index: gathering and padding.

use std::ops::Range;

use scull_ir::{DType, Dim, PadMode, Result, Tensor, dense_strides, error};

use super::Site;
use crate::ops::offset_of;
use crate::task::checked::{Checked, Share};
use crate::task::{Extent, segments};
use crate::vector::number::Number;

/// An index that may count from the end of an axis.
pub(super) fn checked_index(index: i128, size: usize) -> Result<usize> {
    let position = usize::try_from(if index < 0 { index + size as i128 } else { index }).ok().filter(|&at| at < size);
    position.ok_or_else(|| error!(Input, "index {index} is out of range for an axis of size {size}"))
}

/// Units are runs of `inner` elements of the output.
pub(super) struct Gather {
    /// The units as a shape, with the strides that find each one's data, before its index is added.
    shape: Vec<usize>,
    strides: Vec<usize>,
    index_count: usize,
    axis_size: usize,
    axis_stride: usize,
    inner: usize,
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
            index_count: shape.iter().product(),
            shape,
            axis_size: data[axis],
            axis_stride: std::mem::take(&mut strides[axis]),
            strides,
            inner: 1,
        }
    }
}

impl Gather {
    /// Copies runs of `bytes`, which is a constant wherever runs are short.
    #[inline(always)]
    fn copy(&self, units: Range<usize>, share: Share<'_>, bytes: usize) -> Result<()> {
        let Share { inputs: [data, indices, ..], mut output, .. } = share;
        let (item, last) = (data.dtype().size(), self.shape.len() - 1);
        let (data, mut runs) = (data.all::<u8>(), output.all_mut::<u8>().chunks_exact_mut(bytes));
        let wide = (indices.dtype() == DType::I64).then(|| indices.all::<i64>());
        for (row, columns) in segments(units, self.shape[last]) {
            let start = offset_of(row, &self.shape[..last], &self.strides[..last]);
            let first = row * self.shape[last] % self.index_count;
            for (column, to) in columns.zip(&mut runs) {
                let index = match wide
                    .map_or_else(|| indices.get(first + column), |wide| Number::Integer(wide[first + column].into()))
                {
                    Number::Integer(index) => checked_index(index, self.axis_size)?,
                    _ => unreachable!("indices are integers"),
                };
                to.copy_from_slice(
                    &data[(start + column * self.strides[last] + index * self.axis_stride) * item..][..bytes],
                );
            }
        }
        Ok(())
    }
}

impl Checked for Gather {
    fn extent(&self) -> Extent {
        Extent::new(self.shape.iter().product(), 8 + self.inner / 2)
    }

    fn run(&self, units: Range<usize>, share: Share<'_>) -> Result<()> {
        match self.inner * share.output.dtype().size() {
            4 => self.copy(units, share, 4),
            8 => self.copy(units, share, 8),
            bytes => self.copy(units, share, bytes),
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
        Ok(Self { outer, last, mode, filler: Tensor::from_f64(site.step.output.dtype, &[], &[value])? })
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

impl Checked for Pad {
    fn extent(&self) -> Extent {
        Extent::new(self.outer.iter().map(|axis| axis.output).product(), 60 + self.last.output * self.last.stride / 2)
    }

    fn run(&self, units: Range<usize>, mut share: Share<'_>) -> Result<()> {
        let (PaddedAxis { before, input, output, stride }, filler) = (self.last, self.filler.bytes());
        let (source, step_bytes) = (share.inputs[0].all::<u8>(), stride * filler.len());
        for (unit, run) in units.zip(share.output.all_mut::<u8>().chunks_exact_mut(output * step_bytes)) {
            let (mut rest, mut start) = (unit, Some(0));
            for axis in self.outer.iter().rev() {
                start = start.zip(self.source(axis, rest % axis.output)).map(|(start, offset)| start + offset);
                rest /= axis.output;
            }
            let mut index = 0;
            while index < output {
                let steps = if index == before { input.max(1) } else { 1 };
                let to = &mut run[index * step_bytes..][..steps * step_bytes];
                match start.zip(self.source(&self.last, index)) {
                    Some((start, offset)) => to.copy_from_slice(&source[(start + offset) * filler.len()..][..to.len()]),
                    None if filler.iter().all(|&byte| byte == 0) => to.fill(0),
                    None => to.chunks_exact_mut(filler.len()).for_each(|element| element.copy_from_slice(filler)),
                }
                index += steps;
            }
        }
        Ok(())
    }
}
