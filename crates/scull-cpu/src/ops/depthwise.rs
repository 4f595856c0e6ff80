//! Depthwise convolution with a kernel 3, 5 or 7 wide.

use std::ops::Range;
use std::sync::Arc;

use scull_ir::{Conv, Result, Tensor};

use super::Site;
use super::geometry::{Axis, Geometry};
use crate::kernels::depthwise::{DepthwiseLine, PIXELS};
use crate::kernels::{DepthwiseKernel, Kernels};
use crate::system::memory::{WeightStore, Weights};
use crate::task::epilogue::Output;
use crate::task::{Extent, Lines, Matrix, Task, Worker};

const MAX_HEIGHT: usize = 16;

/// The kernel for a depthwise convolution with weights of this shape, if there is one.
pub(super) fn kernel(kernels: &Kernels, conv: &Conv, weights: &[usize]) -> Option<DepthwiseKernel> {
    let (&[channels, height @ ..=MAX_HEIGHT, width @ (3 | 5 | 7), _], &[_, stride @ (1 | 2)], &[_, 1]) =
        (weights, &conv.strides[..], &conv.dilations[..])
    else {
        return None;
    };
    (channels >= kernels.lanes && height > 0).then(|| kernels.depthwise[width / 2 - 1][stride - 1])
}

/// Laid out as [`DepthwiseLine::weights`].
pub(super) struct Filters {
    packed: Weights,
    pitch: usize,
}

impl Filters {
    pub fn new(weights: &Tensor, bias: &[f32], kernels: &Kernels, store: &WeightStore) -> Result<Self> {
        let (values, channels, lanes) = (weights.as_slice::<f32>()?, weights.shape()[0], kernels.lanes);
        let taps = values.len() / channels;
        let pitch = (1 + taps) * lanes;
        let mut packed = store.take(channels.div_ceil(lanes) * pitch)?;
        for (vector, packed) in packed.values_mut().chunks_exact_mut(pitch).enumerate() {
            for (lane, channel) in ((vector * lanes).min(channels - lanes)..).take(lanes).enumerate() {
                packed[lane] = bias.get(channel).copied().unwrap_or(0.0);
                (0..taps).for_each(|tap| packed[(1 + tap) * lanes + lane] = values[channel * taps + tap]);
            }
        }
        Ok(Self { packed, pitch })
    }
}

/// Units are output lines, and slices are blocks of pixels.
pub(super) struct Depthwise {
    filters: Arc<Filters>,
    kernel: DepthwiseKernel,
    /// For two neighbouring lines.
    pair: Option<DepthwiseKernel>,
    geometry: Geometry,
    input: Matrix,
    output: Output,
    lanes: usize,
}

impl Depthwise {
    pub fn new(site: &Site, conv: &Conv, filters: &Arc<Filters>) -> Self {
        let is_dense = conv.strides == [1, 1] && conv.dilations == [1, 1] && site.input_shape(1)[1] > 1;
        Self {
            pair: site
                .kernels()
                .depthwise_pairs
                .filter(|_| is_dense)
                .map(|pairs| pairs[site.input_shape(1)[2] / 2 - 1]),
            filters: Arc::clone(filters),
            kernel: kernel(site.kernels(), conv, &site.input_shape(1)).expect("the filters were packed for a kernel"),
            geometry: Geometry::of_conv(site, conv),
            input: site.input(0),
            output: site.output(),
            lanes: site.kernels().lanes,
        }
    }
}

impl Task for Depthwise {
    fn extent(&self) -> Extent {
        let per_pixel = self.filters.packed.bytes() / 2 / self.lanes + self.output.cost(self.lanes);
        let (slices, unit_setup) = (self.output.width.div_ceil(PIXELS), self.geometry.axes[2].kernel * per_pixel / 2);
        Extent { slices, unit_setup, ..Extent::new(self.geometry.lines(), self.output.width * per_pixel) }
    }

    unsafe fn run(&self, units: Range<usize>, slices: Range<usize>, worker: &Worker) {
        let [_, height, width] = &self.geometry.axes;
        let pixels = slices.start * PIXELS..width.output.min(slices.end * PIXELS);
        let _mode = self.output.kernel_mode();
        let mut next = units.start;
        while next < units.end {
            let (image, y, row) = (next / height.output, next % height.output, next * width.output);
            let pair = self.pair.filter(|_| next + 1 < units.end && y + 1 < height.output);
            let count = 1 + usize::from(pair.is_some());
            let taps = Axis { kernel: height.kernel + count - 1, ..*height }.taps_of(y);
            let mut lines = [std::ptr::null(); MAX_HEIGHT + 1];
            for (pointer, tap) in lines.iter_mut().zip(taps.clone()) {
                let first_row = self.geometry.first_row(image, 0, height.position(y, tap) as usize);
                *pointer = worker.rows(self.input, first_row).start.cast_const();
            }
            let rows = [row, row + (count - 1) * width.output];
            let first = self.output.destination(worker, row);
            let line = DepthwiseLine {
                lines: &lines[..taps.len()],
                first_kernel_row: taps.start,
                kernel_rows: height.kernel,
                input_pitch: self.input.pitch,
                input_width: width.input,
                padding: width.padding as usize,
                channels: self.output.columns,
                weights: self.filters.packed.start(),
                weights_pitch: self.filters.pitch,
                destinations: &[first, pair.map_or(first, |_| self.output.destination(worker, rows[1]))],
                pixels: pixels.clone(),
            };
            // SAFETY: the caller's promise; only lines inside the image are listed.
            unsafe {
                pair.unwrap_or(self.kernel)(&line);
                for row in &rows[..count] {
                    self.output.finish(worker, row + pixels.start..row + pixels.end, 0..self.output.columns);
                }
            }
            next += count;
        }
    }

    fn lines(&self) -> Option<Lines> {
        Some(Lines { least_units: 1 + usize::from(self.pair.is_some()), ..Lines::of_windows() })
    }

    fn reach(&self, line: isize) -> Range<isize> {
        self.geometry.axes[1].reach(line)
    }
}
