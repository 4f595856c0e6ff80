//! Sliding windows over images of up to three axes, and the row pointers that feed them to the micro-kernel.

use std::ops::Range;

use scull_ir::{Conv, Dim};

use super::Site;
use crate::kernels::product::Left;
use crate::task::{Area, Matrix, Scratch, Worker, segments};

/// Output `i` reads inputs `i * stride + tap * dilation - padding`.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub input: usize,
    pub output: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    pub padding: isize,
}

impl Axis {
    pub const SINGLE: Self = Self { input: 1, output: 1, kernel: 1, stride: 1, dilation: 1, padding: 0 };

    /// May lie in the padding.
    pub fn position(&self, output: usize, tap: usize) -> isize {
        (output * self.stride + tap * self.dilation) as isize - self.padding
    }

    pub fn source(&self, output: usize, tap: usize) -> Option<usize> {
        usize::try_from(self.position(output, tap)).ok().filter(|&input| input < self.input)
    }

    /// The steps below `count` at which `start + step * stride` lies inside the input.
    fn inside(&self, start: isize, stride: usize, count: usize) -> Range<usize> {
        let steps_to = |edge: isize| ((edge - start).max(0) as usize).div_ceil(stride).min(count);
        steps_to(0)..steps_to(self.input as isize)
    }

    /// The taps of an output that fall inside the input.
    pub fn taps_of(&self, output: usize) -> Range<usize> {
        self.inside(self.position(output, 0), self.dilation, self.kernel)
    }

    /// The outputs for which a tap falls inside the input.
    pub fn outputs_of(&self, tap: usize) -> Range<usize> {
        self.inside(self.position(0, tap), self.stride, self.output)
    }

    pub fn reach(&self, output: isize) -> Range<isize> {
        let start = output * self.stride as isize - self.padding;
        start..start + ((self.kernel - 1) * self.dilation + 1) as isize
    }
}

/// Depth, height and width; missing axes come first and have size one.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    pub images: usize,
    pub axes: [Axis; 3],
}

impl Geometry {
    /// The window of a step's first input and its output.
    pub fn new(site: &Site, [kernel, strides, dilations]: [&[usize]; 3], pads: &[(Dim, Dim)]) -> Self {
        let (input, output) = (site.input_shape(0), site.shape(&site.step.output));
        let mut axes = [Axis::SINGLE; 3];
        for (index, axis) in axes[3 - kernel.len()..].iter_mut().enumerate() {
            let (input, output, padding) =
                (input[index + 1], output[index + 1], site.sizes.get(pads[index].0) as isize);
            *axis = Axis {
                input,
                output,
                kernel: kernel[index],
                stride: strides[index],
                dilation: dilations[index],
                padding,
            };
        }
        Self { images: input[0], axes }
    }

    pub fn of_conv(site: &Site, conv: &Conv) -> Self {
        let weights = site.input_shape(1);
        Self::new(site, [&weights[1..weights.len() - 1], &conv.strides, &conv.dilations], &conv.pads)
    }

    /// For a step whose windows do not slide.
    pub fn of_sizes(site: &Site) -> Self {
        let axes = site.step.output.shape.len() - 2;
        Self::new(site, [&[1; 3][..axes]; 3], &[(Dim::ZERO, Dim::ZERO); 3])
    }

    pub fn lines(&self) -> usize {
        self.images * self.axes[0].output * self.axes[1].output
    }

    /// The image, plane and line within the plane of an output line.
    pub fn place_of(&self, line: usize) -> [usize; 3] {
        let [depth, height, _] = &self.axes;
        [line / height.output / depth.output, line / height.output % depth.output, line % height.output]
    }

    /// The row at which an input line starts.
    pub fn first_row(&self, image: usize, z: usize, y: usize) -> usize {
        let [depth, height, width] = &self.axes;
        ((image * depth.input + z) * height.input + y) * width.input
    }

    /// The rows of the kernel that fall inside the input at an output line, each with the row at which its line starts.
    pub fn lines_under(&self, line: usize) -> impl Iterator<Item = (usize, usize)> {
        let ([depth, height, _], [image, z, y]) = (&self.axes, self.place_of(line));
        depth.taps_of(z).flat_map(move |tap_z| {
            height.taps_of(y).map(move |tap_y| {
                let (z, y) = (depth.position(z, tap_z) as usize, height.position(y, tap_y) as usize);
                (tap_z * height.kernel + tap_y, self.first_row(image, z, y))
            })
        })
    }

    pub fn is_pointwise(&self) -> bool {
        self.axes
            .iter()
            .all(|axis| axis.kernel == 1 && axis.stride == 1 && axis.padding == 0 && axis.input == axis.output)
    }
}

/// Builds the left side of a convolution, for a block of output pixels at a time.
pub(super) struct Patches {
    pub geometry: Geometry,
    input: Matrix,
    channels: usize,
    table: Area,
    /// Set if a kernel row's pixels are adjacent and count as one long tap, which matters with few channels. Those that
    /// cross the image's edge are then copied here.
    edges: Option<Area>,
}

impl Patches {
    /// `channels` is what one tap reads of a pixel, and `rows` the largest block.
    pub fn new(geometry: Geometry, input: Matrix, channels: usize, rows: usize, scratch: &mut Scratch) -> Self {
        let [depth, height, width] = geometry.axes;
        let joins = width.kernel > 1 && width.dilation == 1 && input.pitch == channels && channels < 32;
        let edges = joins.then(|| scratch.reserve::<f32>(&[rows, depth.kernel, height.kernel, width.kernel, channels]));
        Self { edges, ..Self::by_taps(geometry, input, channels, rows, scratch) }
    }

    /// As [`Self::new`], with a pointer for every tap.
    pub fn by_taps(geometry: Geometry, input: Matrix, channels: usize, rows: usize, scratch: &mut Scratch) -> Self {
        let [depth, height, width] = geometry.axes;
        let table = scratch.reserve::<*const f32>(&[rows, depth.kernel, height.kernel, width.kernel]);
        Self { geometry, input, channels, table, edges: None }
    }

    /// From the first tap that some output finds inside the input to the last, as [`Self::left`] counts them.
    pub fn taps_in_use(&self) -> Option<Range<usize>> {
        let [mut first, mut last] = [0; 2];
        for axis in &self.geometry.axes[..3 - usize::from(self.edges.is_some())] {
            let mut used = (0..axis.kernel).filter(|&tap| !axis.outputs_of(tap).is_empty());
            first = first * axis.kernel + used.clone().next()?;
            last = last * axis.kernel + used.next_back()?;
        }
        Some(first..last + 1)
    }

    /// # Safety
    /// The worker must have this task's input and scratch memory, and `zeros` a kernel row of all channels.
    pub unsafe fn left(&self, worker: &Worker, rows: Range<usize>, zeros: *const f32) -> Left {
        let [depth, height, width] = &self.geometry.axes;
        let across = if self.edges.is_some() { 1 } else { width.kernel };
        let (count, taps) = (rows.len(), depth.kernel * height.kernel * across);
        // SAFETY: the table has room for the largest block, and is this worker's own.
        let table = unsafe { std::slice::from_raw_parts_mut(worker.scratch::<*const f32>(self.table), taps * count) };
        let (mut spare, mut first) = (self.edges.map(|edges| worker.scratch::<f32>(edges)), 0);
        for (line, pixels) in segments(rows, width.output) {
            let [image, z, y] = self.geometry.place_of(line);
            for (kernel_row, lists) in table.chunks_exact_mut(across * count).enumerate() {
                let source =
                    depth.source(z, kernel_row / height.kernel).zip(height.source(y, kernel_row % height.kernel));
                let line = source.map(|(z, y)| worker.rows(self.input, self.geometry.first_row(image, z, y)));
                for (tap, list) in lists.chunks_exact_mut(count).enumerate() {
                    let list = &mut list[first..first + pixels.len()];
                    let Some(line) = line else {
                        list.fill(zeros);
                        continue;
                    };
                    let start = width.position(pixels.start, tap).wrapping_mul(line.pitch as isize);
                    let (start, step) = (line.start.wrapping_offset(start), width.stride.wrapping_mul(line.pitch));
                    list.iter_mut().fold(start, |next, pointer| {
                        *pointer = next;
                        next.wrapping_add(step)
                    });
                    let last_tap = if spare.is_some() { width.kernel - 1 } else { tap };
                    let from = width.outputs_of(tap).start.clamp(pixels.start, pixels.end);
                    let to = width.outputs_of(last_tap).end.clamp(from, pixels.end);
                    for x in (pixels.start..from).chain(to..pixels.end) {
                        let pointer = &mut list[x - pixels.start];
                        // SAFETY: there is room to copy every kernel row of the block.
                        *pointer = spare.as_mut().map_or(zeros, |spare| unsafe { self.copy_edge(*pointer, x, spare) });
                    }
                }
            }
            first += pixels.len();
        }
        Left { table: table.as_ptr(), rows: count, taps, offset: 0 }
    }

    /// Copies a kernel row that starts at `from`, with zeros for the pixels outside the image, and moves `spare` on.
    unsafe fn copy_edge(&self, from: *const f32, x: usize, spare: &mut *mut f32) -> *const f32 {
        let width = &self.geometry.axes[2];
        let (inside, copy, length) = (width.taps_of(x), *spare, width.kernel * self.channels);
        let skipped = inside.start * self.channels;
        // SAFETY: see `left`; only taps inside the line are read.
        unsafe {
            copy.write_bytes(0, length);
            copy.add(skipped).copy_from_nonoverlapping(from.wrapping_add(skipped), inside.len() * self.channels);
        }
        *spare = copy.wrapping_add(length);
        copy
    }
}
