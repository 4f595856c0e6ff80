//! Gathers a block of an integer product's left side: for each output row, all the bytes that it multiplies.

use std::ops::Range;

use super::byte_rows;
use crate::kernels::int8::IntegerKernels;
use crate::kernels::int8::bytes::ByteRows;
use crate::ops::geometry::Geometry;
use crate::task::{Matrix, Worker, segments};

pub(super) struct Patches {
    pub kernels: &'static IntegerKernels,
    /// `None` if each output row reads the same input row.
    pub geometry: Option<Geometry>,
    pub input: Matrix,
    pub channels: usize,
    /// What makes the input u8.
    pub flip: u8,
}

impl Patches {
    /// Padding is filled with `zero`.
    ///
    /// # Safety
    /// The worker must have the input, and `block` room for these rows.
    pub unsafe fn gather(&self, worker: &Worker, rows: Range<usize>, zero: u8, mut block: ByteRows) {
        let Some(geometry) = &self.geometry else {
            let input = byte_rows(worker, self.input, rows.start, 1);
            // SAFETY: the caller's promise.
            return unsafe { (self.kernels.copy_rows)(input, block, [rows.len(), self.channels], self.flip) };
        };
        let [depth, height, width] = &geometry.axes;
        for (line, pixels) in segments(rows, width.output) {
            let [image, z, y] = geometry.place_of(line);
            for kernel_row in 0..depth.kernel * height.kernel {
                let source =
                    depth.source(z, kernel_row / height.kernel).zip(height.source(y, kernel_row % height.kernel));
                let line = source.map(|(z, y)| byte_rows(worker, self.input, geometry.first_row(image, z, y), 1));
                let to = block.skip(0, kernel_row * width.kernel * self.channels);
                // SAFETY: the caller's promise.
                unsafe { self.kernel_row(geometry, line, pixels.clone(), zero, to) };
            }
            block = block.skip(pixels.len(), 0);
        }
    }

    /// One row of the kernel, for some pixels of an output line. `line` is `None` in the padding.
    unsafe fn kernel_row(
        &self,
        geometry: &Geometry,
        line: Option<ByteRows>,
        pixels: Range<usize>,
        zero: u8,
        to: ByteRows,
    ) {
        let (width, channels) = (&geometry.axes[2], self.channels);
        // Where the taps are adjacent and all inside the image, they move as one.
        let taps = if width.dilation == 1 && self.input.pitch == channels { width.kernel } else { 1 };
        for first in (0..width.kernel).step_by(taps) {
            let to = |x: usize| to.skip(x - pixels.start, first * channels);
            let from = |line: ByteRows, x: usize, tap: usize| ByteRows {
                start: line.at(width.position(x, tap) as usize, 0),
                pitch: line.pitch.wrapping_mul(width.stride),
            };
            let start = width.outputs_of(first).start.clamp(pixels.start, pixels.end);
            let end = line.map_or(start, |_| width.outputs_of(first + taps - 1).end.clamp(start, pixels.end));
            // SAFETY: only taps inside the line are read, and the block has room for every tap.
            unsafe {
                if let Some(line) = line {
                    (self.kernels.copy_rows)(
                        from(line, start, first),
                        to(start),
                        [end - start, taps * channels],
                        self.flip,
                    );
                }
                for x in (pixels.start..start).chain(end..pixels.end) {
                    to(x).start.write_bytes(zero, taps * channels);
                    if let Some(line) = line.filter(|_| taps > 1) {
                        let inside = width.taps_of(x);
                        let to = to(x).skip(0, inside.start * channels);
                        (self.kernels.copy_rows)(
                            from(line, x, inside.start),
                            to,
                            [1, inside.len() * channels],
                            self.flip,
                        );
                    }
                }
            }
        }
    }
}
