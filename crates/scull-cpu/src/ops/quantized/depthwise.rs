//! Depthwise convolution in 8-bit integers, with any window.
//!
//! A strip of columns moves down the image. Each input line under it is paired once, into a ring of the kernel's height.

use std::ops::Range;
use std::sync::Arc;

use scull_ir::Conv;

use super::ending::{Finisher, Stages, Sums};
use super::{Parameters, byte_rows};
use crate::kernels::int8::bytes::{Quantization, flip_of};
use crate::kernels::int8::depthwise::{PairRun, PairTap, PairWeights, Pairing, Pairs};
use crate::kernels::int8::{GROUP, IntegerKernels, PANEL, columns_of};
use crate::ops::Site;
use crate::ops::geometry::Geometry;
use crate::task::{Area, Extent, Matrix, Scratch, Task, Worker, blocks};

/// The pixels across a strip, few enough for the ring and the sums to stay in the first-level cache.
const STRIP: usize = 28;

/// Units are output lines, and slices are groups of channels.
pub(super) struct Depthwise {
    kernels: &'static IntegerKernels,
    weights: Arc<PairWeights>,
    geometry: Geometry,
    input: Matrix,
    flip: u8,
    parameters: Parameters,
    finisher: Finisher,
    /// The entries of a line from one pair of the kernel to the next. Below [`STRIP`], the pairs share them.
    shift: usize,
    /// `[kernel rows][entries][panels]`.
    ring: Area,
    /// For each line of the ring, the input row at which it starts.
    held: Area,
    taps: Area,
    sums: Area,
    scratch: Scratch,
}

/// What is being worked on.
struct Strip {
    group: usize,
    channels: Range<usize>,
    pixels: Range<usize>,
    /// The input's zero point, as a u8.
    zero: u8,
}

impl Depthwise {
    pub fn new(site: &Site, conv: &Conv, weights: &Arc<PairWeights>, stages: &Arc<Stages>) -> Self {
        let (geometry, mut scratch) = (Geometry::of_conv(site, conv), Scratch::default());
        let [depth, height, width] = geometry.axes;
        let (rows, apart) = (depth.kernel * height.kernel, width.dilation.saturating_mul(2));
        let shift = if apart.is_multiple_of(width.stride) { STRIP.min(apart / width.stride) } else { STRIP };
        Self {
            kernels: site.machine.integers,
            weights: Arc::clone(weights),
            geometry,
            input: site.input(0),
            flip: flip_of(site.step.inputs[0].dtype),
            parameters: Parameters::new(site, 2),
            finisher: Finisher::new(site, stages, STRIP, &mut scratch),
            shift,
            ring: scratch.reserve::<Pairs>(&[rows, STRIP + (weights.pairs - 1) * shift, GROUP / PANEL]),
            held: scratch.reserve::<usize>(&[rows]),
            taps: scratch.reserve::<PairTap>(&[rows, weights.pairs]),
            sums: scratch.reserve::<i32>(&[STRIP, GROUP]),
            scratch,
        }
    }

    fn kernel_rows(&self) -> usize {
        self.geometry.axes[0].kernel * self.geometry.axes[1].kernel
    }

    fn entries(&self, strip: &Strip) -> usize {
        strip.pixels.len() + (self.weights.pairs - 1) * self.shift
    }

    /// Pairs the input line that starts at `row`.
    unsafe fn pair(&self, worker: &Worker, strip: &Strip, row: usize, output: *mut Pairs) {
        let (width, channels) = (&self.geometry.axes[2], strip.channels.len());
        let (runs, count) =
            if self.shift < STRIP { (1, self.entries(strip)) } else { (self.weights.pairs, strip.pixels.len()) };
        for run in 0..runs {
            let job = Pairing {
                line: byte_rows(worker, self.input, row, 1).skip(0, strip.channels.start),
                width: width.input,
                channels,
                first: width.position(strip.pixels.start, 2 * run),
                stride: width.stride,
                dilation: width.dilation,
                count,
                flip: self.flip,
                zero: strip.zero,
                output: output.wrapping_add(run * self.shift * channels.div_ceil(PANEL)),
            };
            // SAFETY: the line is one of the input's, and a line of the ring has room for every run.
            unsafe { (self.kernels.pair)(&job) };
        }
    }

    /// Brings the lines under an output line into the ring, and lists their taps. Those in the padding add nothing.
    unsafe fn list_taps(&self, worker: &Worker, strip: &Strip, line: usize, held: &mut [usize]) -> &[PairTap] {
        let [_, height, width] = &self.geometry.axes;
        let (panels, pairs) = (strip.channels.len().div_ceil(PANEL), self.weights.pairs);
        // SAFETY: the list was sized for a whole kernel.
        let (taps, mut count) = (unsafe { worker.scratch_slice(self.taps, self.kernel_rows() * pairs) }, 0);
        for (kernel_row, row) in self.geometry.lines_under(line) {
            // The lines of one plane of the kernel take its slots in turn.
            let turn = row / width.input.max(1) / height.dilation % height.kernel;
            let slot = kernel_row - kernel_row % height.kernel + turn;
            let entries = worker.scratch::<Pairs>(self.ring).wrapping_add(slot * self.entries(strip) * panels);
            if std::mem::replace(&mut held[slot], row) != row {
                // SAFETY: the slot is a line of the ring.
                unsafe { self.pair(worker, strip, row, entries) };
            }
            for pair in 0..pairs {
                let weights = self.weights.of(kernel_row, pair, strip.group);
                taps[count] = PairTap { entries: entries.wrapping_add(pair * self.shift * panels), weights };
                count += 1;
            }
        }
        &taps[..count]
    }
}

impl Task for Depthwise {
    fn extent(&self) -> Extent {
        let (output, width) = (&self.finisher.output, self.geometry.axes[2].output);
        let per_pixel = output.columns.div_ceil(8) * (8 + self.kernel_rows() * self.weights.pairs) + output.cost(8);
        Extent {
            slices: output.columns.div_ceil(GROUP),
            slices_setup: (self.kernel_rows() * output.columns / 4).saturating_mul(width),
            scratch_bytes: self.scratch.bytes,
            ..Extent::new(self.geometry.lines(), per_pixel.saturating_mul(width))
        }
    }

    unsafe fn run(&self, units: Range<usize>, slices: Range<usize>, worker: &Worker) {
        let width = self.geometry.axes[2].output;
        // SAFETY: the caller's promise; the scratch memory was sized for a strip, and any bits are valid in it.
        unsafe {
            let Quantization { scale, zero, .. } = self.parameters.read(worker);
            let held = worker.scratch_slice(self.held, self.kernel_rows());
            for (group, pixels) in slices.flat_map(|group| blocks(0..width, STRIP, 4).map(move |xs| (group, xs))) {
                let channels = columns_of(group, self.finisher.output.columns);
                let (panels, count) = (channels.len().div_ceil(PANEL), pixels.len());
                let strip = Strip { group, channels, pixels, zero: zero ^ self.flip };
                held.fill(usize::MAX);
                for line in units.clone() {
                    let (taps, sums) = (self.list_taps(worker, &strip, line, held), worker.scratch(self.sums));
                    (self.kernels.sum_pairs)(&PairRun { taps, pixels: count, panels, sums });
                    let (sums, row) =
                        (worker.scratch_slice(self.sums, count * GROUP), line * width + strip.pixels.start);
                    self.finisher.finish(worker, Sums::Stored(sums), row..row + count, group..group + 1, scale);
                }
            }
        }
    }

    fn method(&self) -> Option<&'static str> {
        Some(self.kernels.name)
    }
}
