//! Depthwise convolution of an output line, for the common kernel widths and strides.
//!
//! Eight output pixels of one vector of channels stay in registers, and each input vector is loaded once per kernel
//! row and used for every output that it touches. With 32 registers two neighbouring lines can share those loads.

use std::ops::Range;

use super::Rows;
use super::product::Destination;
use super::tile::LINE;
use crate::vector::{Vector, prefetch_soon};

pub(crate) const PIXELS: usize = 8;

/// With vectors as long as a cache line, so many of them go along the whole line before the next do. What neighbouring blocks
/// share is then still in the first-level cache.
const SWEPT_VECTORS: usize = 4;

pub(crate) struct DepthwiseLine<'a> {
    /// The input lines under the kernel, without those in the padding.
    pub lines: &'a [*const f32],
    /// The kernel row of `lines[0]` for the first output line, and the kernel's rows. The second line's lie one lower.
    pub first_kernel_row: usize,
    pub kernel_rows: usize,
    pub input_pitch: usize,
    pub input_width: usize,
    pub padding: usize,
    /// At least one vector's worth. The last vector ends with the last channel, so it may overlap the one before.
    pub channels: usize,
    /// For each vector of channels: the bias, then a vector per tap. `weights_pitch` values in all.
    pub weights: *const f32,
    pub weights_pitch: usize,
    /// For each output line.
    pub destinations: &'a [Destination],
    /// The outputs to compute.
    pub pixels: Range<usize>,
}

/// # Safety
/// Everything that `line` describes must be valid, and the output must overlap nothing else.
#[inline(always)]
pub(crate) unsafe fn depthwise<V: Vector, const WIDTH: usize, const STRIDE: usize, const LINES: usize>(
    line: &DepthwiseLine,
) {
    let span = (PIXELS - 1) * STRIDE + WIDTH;
    let count = line.channels.div_ceil(V::LANES);
    let swept = if V::LANES == LINE { SWEPT_VECTORS } else { count };
    for vectors in (0..count).step_by(swept).map(|first| first..count.min(first + swept)) {
        for x in line.pixels.clone().step_by(PIXELS) {
            // The block reads padded columns `x * STRIDE ..+ span`, of which `first..end` exist.
            let first = line.padding.saturating_sub(x * STRIDE).min(span);
            let end = (line.padding + line.input_width).saturating_sub(x * STRIDE).min(span);
            let present = (1u32 << end) - (1 << first.min(end));
            // SAFETY: the caller's promise; `present` keeps reads inside the lines.
            unsafe {
                if first == 0 && end == span && x + PIXELS <= line.pixels.end {
                    block::<V, WIDTH, STRIDE, LINES>(line, vectors.clone(), x, u32::MAX, PIXELS);
                } else {
                    block::<V, WIDTH, STRIDE, LINES>(line, vectors.clone(), x, present, line.pixels.end - x);
                }
            }
        }
    }
}

/// Repeats `body` with `index` set to each input column that a block can read. A loop this long would not be unrolled,
/// and the sums would leave their registers.
macro_rules! for_each_column {
    ($index:ident, $body:block) => {
        for_each_column!($index, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20)
    };
    ($index:ident, $body:block, $($value:literal)*) => {
        $({
            const $index: usize = $value;
            $body
        })*
    };
}

#[inline(always)]
unsafe fn block<V: Vector, const WIDTH: usize, const STRIDE: usize, const LINES: usize>(
    line: &DepthwiseLine,
    vectors: Range<usize>,
    x: usize,
    present: u32,
    pixels: usize,
) {
    const { assert!((PIXELS - 1) * STRIDE + WIDTH <= 21) };
    let (pitch, destinations) = (line.input_pitch, &line.destinations[..LINES]);
    let start = (x * STRIDE).wrapping_sub(line.padding).wrapping_mul(pitch);
    for vector in vectors.clone() {
        let channel = (vector * V::LANES).min(line.channels - V::LANES);
        // The block reads too many streams for the hardware to follow. Where a cache line holds two vectors, they take
        // turns to ask for the next line of every other pixel. Otherwise each asks for the vector after next.
        let ahead = match V::LANES == LINE {
            true if vector + 2 < vectors.end => 2 * LINE,
            true => (PIXELS * STRIDE * pitch + 2 * LINE).wrapping_sub(vectors.len() * LINE),
            false => LINE + vector % 2 * pitch,
        };
        // SAFETY: the caller's promise.
        unsafe {
            let bias = line.weights.add(vector * line.weights_pitch);
            let mut sums = [[V::load(bias); PIXELS]; LINES];
            for (row, &input) in (line.first_kernel_row..).zip(line.lines) {
                let (input, weights) =
                    (input.wrapping_add(start.wrapping_add(channel)), bias.wrapping_add((1 + row * WIDTH) * V::LANES));
                let input = (Rows::new(input, pitch), present, ahead);
                if LINES == 1 || row == 0 {
                    add_line::<V, WIDTH, STRIDE, 1>(std::array::from_mut(&mut sums[0]), input, weights);
                } else if row == line.kernel_rows {
                    add_line::<V, WIDTH, STRIDE, 1>(
                        std::array::from_mut(&mut sums[LINES - 1]),
                        input,
                        weights.sub(WIDTH * V::LANES),
                    );
                } else {
                    add_line::<V, WIDTH, STRIDE, LINES>(&mut sums, input, weights);
                }
            }
            for (sums, to) in sums.iter_mut().zip(destinations) {
                if let Some(residual) = to.residual {
                    for (pixel, sum) in sums.iter_mut().enumerate() {
                        *sum = *sum + V::load(residual.at(x + pixel.min(pixels - 1), channel));
                    }
                }
            }
            destinations[0].activation.apply(&mut sums);
            for (sums, to) in sums.iter().zip(destinations) {
                let output = to.output.skip(x, channel);
                for (pixel, sum) in sums.iter().enumerate() {
                    if pixel < pixels {
                        sum.store(output.at(pixel, 0));
                    }
                }
            }
        }
    }
}

/// Adds the `present` pixels of an input line to some output lines. `weights` are the first line's kernel row.
#[inline(always)]
unsafe fn add_line<V: Vector, const WIDTH: usize, const STRIDE: usize, const LINES: usize>(
    sums: &mut [[V; PIXELS]; LINES],
    (input, present, ahead): (Rows, u32, usize),
    weights: *const f32,
) {
    let mut taps = [[V::zero(); WIDTH]; LINES];
    // SAFETY: see `block`.
    unsafe {
        for (line, taps) in taps.iter_mut().enumerate() {
            for (index, tap) in taps.iter_mut().enumerate() {
                *tap = V::load(weights.sub(line * WIDTH * V::LANES).add(index * V::LANES));
            }
        }
        for_each_column!(COLUMN, {
            if const { COLUMN < (PIXELS - 1) * STRIDE + WIDTH } && present & (1 << COLUMN) != 0 {
                let pixel = input.start.wrapping_byte_add(COLUMN.wrapping_mul(input.pitch * 4));
                let value = V::load(pixel);
                if const { 2 * V::LANES == LINE && COLUMN.is_multiple_of(2) }
                    || const { V::LANES == LINE && WIDTH < 7 && COLUMN + STRIDE >= WIDTH }
                {
                    prefetch_soon(pixel.wrapping_add(ahead).cast());
                }
                spread::<V, WIDTH, STRIDE>(&mut sums[0], value, &taps[0], COLUMN);
                if const { LINES > 1 } {
                    spread::<V, WIDTH, STRIDE>(&mut sums[LINES - 1], value, &taps[LINES - 1], COLUMN);
                }
            }
        });
    }
}

/// Adds one input column to every output whose window holds it.
#[inline(always)]
fn spread<V: Vector, const WIDTH: usize, const STRIDE: usize>(
    sums: &mut [V; PIXELS],
    value: V,
    taps: &[V; WIDTH],
    column: usize,
) {
    for (pixel, sum) in sums.iter_mut().enumerate() {
        let tap = column.wrapping_sub(pixel * STRIDE);
        if tap < WIDTH {
            *sum = value.accumulate(taps[tap], *sum);
        }
    }
}
