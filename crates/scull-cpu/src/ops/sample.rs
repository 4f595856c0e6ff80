//! Operators that make each pixel from a few input pixels, channel by channel: pooling, and unusual depthwise
//! convolutions. Each is described by a window for every output index along every axis.

use std::ops::Range;
use std::sync::Arc;

use half::bf16;
use scull_ir::{Conv, DType, Pool, PoolKind, Result, Tensor};

use super::Site;
use super::geometry::{Axis, Geometry};
use crate::kernels::Rows;
use crate::kernels::window::{Combine, Tap, WindowRun};
use crate::system::memory::{WeightStore, Weights, try_collect};
use crate::task::epilogue::Output;
use crate::task::{Area, Extent, Lines, Matrix, Scratch, Stored, Task, Worker};

/// The bias, then each tap, with a value per channel.
pub(super) struct Filters(Weights);

impl Filters {
    pub fn new(weights: &Tensor, bias: &[f32], store: &WeightStore) -> Result<Self> {
        let (values, channels) = (weights.as_slice::<f32>()?, weights.shape()[0]);
        let (taps, mut packed) = (values.len() / channels, store.take(channels + values.len())?);
        let (packed_bias, packed_taps) = packed.values_mut().split_at_mut(channels);
        packed_bias.iter_mut().zip(bias).for_each(|(to, from)| *to = *from);
        values
            .iter()
            .enumerate()
            .for_each(|(index, &value)| packed_taps[index % taps * channels + index / taps] = value);
        Ok(Self(packed))
    }
}

/// The inputs `first + i * dilation` for `i` below `count`.
#[derive(Clone, Copy, PartialEq)]
struct Window {
    first: usize,
    count: usize,
    /// The kernel index of the first.
    tap: usize,
    /// What an average divides by.
    counted: usize,
}

impl Window {
    fn sliding(axis: &Axis, output: usize) -> Self {
        let taps = axis.taps_of(output);
        let first = if taps.is_empty() { 0 } else { axis.position(output, taps.start) as usize };
        Self { first, count: taps.len(), tap: taps.start, counted: 1 }
    }

    /// Each input with its kernel index.
    fn inputs(self, dilation: usize) -> impl Iterator<Item = (usize, usize)> {
        (0..self.count).map(move |index| (self.first + index * dilation, self.tap + index))
    }
}

/// Adjacent outputs of a line, whose window moves by `step` each time.
struct Run {
    first: usize,
    count: usize,
    window: Window,
    step: usize,
}

enum Kind {
    Max,
    Average,
    Weigh(Arc<Filters>),
}

/// Units are output lines.
pub(super) struct Sample {
    kind: Kind,
    geometry: Geometry,
    /// Whether the geometry says where windows are, padding included.
    slides: bool,
    /// Along the depth and the height.
    windows: [Vec<Window>; 2],
    runs: Vec<Run>,
    /// With bf16, the matrices and the channels count pairs.
    input: Matrix,
    output: Output,
    channels: usize,
    kernel: unsafe fn(&WindowRun),
    /// The maximum of no values.
    lowest: f32,
    taps: Area,
    extent: Extent,
}

impl Sample {
    pub fn convolution(site: &Site, conv: &Conv, filters: &Arc<Filters>) -> Result<Self> {
        let geometry = Geometry::of_conv(site, conv);
        let window = |axis: usize, index| Window::sliding(&geometry.axes[axis], index);
        Self::new(site, Kind::Weigh(Arc::clone(filters)), geometry, true, &window)
    }

    pub fn pool(site: &Site, pool: &Pool) -> Result<Self> {
        let geometry = Geometry::new(site, [&pool.kernel, &pool.strides, &pool.dilations], &pool.pads);
        let mut padded = geometry.axes;
        for (axis, &(_, after)) in padded.iter_mut().rev().zip(pool.pads.iter().rev()) {
            (axis.input, axis.padding) = (axis.padding as usize + axis.input + site.sizes.size(after), 0);
        }
        let counted = if pool.count_padding { padded } else { geometry.axes };
        let window = |axis: usize, index| Window {
            counted: counted[axis].taps_of(index).len().max(1),
            ..Window::sliding(&geometry.axes[axis], index)
        };
        Self::new(site, pool.kind.into(), geometry, true, &window)
    }

    pub fn adaptive_pool(site: &Site, kind: PoolKind) -> Result<Self> {
        let geometry = Geometry::of_sizes(site);
        let window = |axis: usize, index: usize| {
            let [size, cells, index] =
                [geometry.axes[axis].input, geometry.axes[axis].output, index].map(|n| n as u128);
            let (first, end) = ((index * size / cells) as usize, ((index + 1) * size).div_ceil(cells) as usize);
            Window { first, count: end - first, tap: 0, counted: end - first }
        };
        Self::new(site, kind.into(), geometry, false, &window)
    }

    fn new(
        site: &Site,
        kind: Kind,
        geometry: Geometry,
        slides: bool,
        window: &dyn Fn(usize, usize) -> Window,
    ) -> Result<Self> {
        let along = |axis: usize| try_collect((0..geometry.axes[axis].output).map(|index| window(axis, index)));
        let (windows, across, width) = ([along(0)?, along(1)?], along(2)?, &geometry.axes[2]);
        let widest = [&windows[0], &windows[1], &across].map(|all| all.iter().map(|w| w.count).max().unwrap_or(0));
        let (mut scratch, mut output, lanes) = (Scratch::default(), site.output(), site.kernels().lanes);
        let (mut input, mut channels, mut kernel, mut lowest) =
            (site.input(0), output.columns, site.kernels().window, f32::MIN);
        if let Some(unit) = site.machine.matrix_unit.filter(|_| site.step.output.dtype == DType::BF16) {
            [input, output.matrix] = [input, output.matrix].map(|matrix| Stored::new(matrix, true, unit.lanes).matrix);
            (channels, kernel, lowest) =
                (channels / 2, unit.pool, f32::from_bits(0x1_0001 * u32::from(bf16::MIN.to_bits())));
        }
        let taps = scratch.reserve::<Tap>(&widest);
        let cost = (2 + widest.iter().product::<usize>()) * 2 * channels.div_ceil(lanes) + output.cost(lanes);
        let extent =
            Extent { scratch_bytes: scratch.bytes, ..Extent::new(geometry.lines(), width.output.saturating_mul(cost)) };
        Ok(Self {
            kind,
            geometry,
            slides,
            windows,
            runs: runs(&across),
            input,
            output,
            channels,
            kernel,
            lowest,
            taps,
            extent,
        })
    }

    /// Lists the taps of a run's first output, and gives their number.
    unsafe fn list_taps(&self, worker: &Worker, line: usize, across: Window, taps: *mut Tap) -> usize {
        let ([image, z, y], [depth, height, width]) = (self.geometry.place_of(line), &self.geometry.axes);
        let weights = if let Kind::Weigh(filters) = &self.kind { filters.0.start() } else { std::ptr::null() };
        let (weights, mut count) = (Rows::new(weights, self.output.columns), 0);
        for (z, tap_z) in self.windows[0][z].inputs(depth.dilation) {
            for (y, tap_y) in self.windows[1][y].inputs(height.dilation) {
                let line = worker.rows(self.input, self.geometry.first_row(image, z, y));
                for (x, tap_x) in across.inputs(width.dilation) {
                    let weights = weights.at(1 + (tap_z * height.kernel + tap_y) * width.kernel + tap_x, 0);
                    let tap = Tap { pixel: line.at(x, 0), weights, factor: 1.0 };
                    // SAFETY: the list has room for the widest windows.
                    unsafe { taps.add(count).write(tap) };
                    count += 1;
                }
            }
        }
        count
    }
}

impl From<PoolKind> for Kind {
    fn from(kind: PoolKind) -> Self {
        match kind {
            PoolKind::Max => Self::Max,
            PoolKind::Average => Self::Average,
        }
    }
}

fn runs(windows: &[Window]) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for (x, &window) in windows.iter().enumerate() {
        if let Some(run) = runs.last_mut() {
            let step = if run.count == 1 { window.first.saturating_sub(run.window.first) } else { run.step };
            if window == (Window { first: run.window.first + run.count * step, ..run.window }) {
                (run.count, run.step) = (run.count + 1, step);
                continue;
            }
        }
        runs.push(Run { first: x, count: 1, window, step: 0 });
    }
    runs
}

impl Task for Sample {
    fn extent(&self) -> Extent {
        self.extent
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        let (width, channels, list) = (self.geometry.axes[2].output, self.channels, worker.scratch(self.taps));
        let _mode = self.output.kernel_mode();
        for line in units {
            let (rows, [_, z, y]) = (worker.rows(self.output.matrix, line * width), self.geometry.place_of(line));
            for &Run { first, count, window, step } in &self.runs {
                let (output, step) = (rows.skip(first, 0), step * self.input.pitch);
                let combine = match &self.kind {
                    Kind::Max => Combine::Max,
                    Kind::Average => Combine::Average(
                        (self.windows[0][z].counted * self.windows[1][y].counted * window.counted) as f32,
                    ),
                    Kind::Weigh(filters) => Combine::Weigh { bias: filters.0.start() },
                };
                // SAFETY: the caller's promise; windows hold only pixels inside the input.
                unsafe {
                    match (combine, std::slice::from_raw_parts(list, self.list_taps(worker, line, window, list))) {
                        (Combine::Max, []) => {
                            (0..count).for_each(|x| {
                                std::slice::from_raw_parts_mut(output.at(x, 0), channels).fill(self.lowest)
                            });
                        }
                        (_, taps) => (self.kernel)(&WindowRun { combine, taps, step, channels, output, pixels: count }),
                    }
                }
            }
            // SAFETY: this is the line just stored.
            unsafe { self.output.finish(worker, line * width..(line + 1) * width, 0..channels) };
        }
    }

    fn lines(&self) -> Option<Lines> {
        Some(Lines::of_windows())
    }

    fn reach(&self, line: isize) -> Range<isize> {
        if self.slides {
            return self.geometry.axes[1].reach(line);
        }
        let Ok(line) = usize::try_from(line) else { return line..line + 1 };
        let Window { first, count, .. } = self.windows[1][line.min(self.windows[1].len() - 1)];
        first as isize..(first + count) as isize
    }
}
