//! The transforms of Winograd's F(4x4, 3x3), which needs 36 products where a direct convolution needs 144, and of F(4, 3)
//! along one line, which needs 6 for 12.
//!
//! The points are 0, ±A, ±B and infinity. With `A * B = 1` the transforms stay balanced, and round a few times less
//! than with the usual ±1 and ±2.

#![expect(clippy::needless_range_loop, reason = "the second axis of a transform runs down the columns")]

use std::f32::consts::{FRAC_1_SQRT_2 as A, SQRT_2 as B};

use super::{Activation, Rows};
use crate::vector::Vector;

/// Transforms one tile of input pixels, of six lines or one, writing position `p` to row `p` of `output`.
///
/// # Safety
/// Each pixel must hold `channels` values, and each output row that many rounded up to whole vectors.
#[inline(always)]
pub(crate) unsafe fn transform_input<V: Vector>(pixels: &[[*const f32; 6]], channels: usize, output: Rows) {
    let whole = channels - channels % V::LANES;
    // SAFETY: the caller's promise.
    unsafe {
        let Some(pixels) = pixels.first_chunk() else {
            for channel in (0..channels).step_by(V::LANES) {
                let mut values = [V::zero(); 6];
                for (value, pixel) in values.iter_mut().zip(pixels[0]) {
                    *value = V::load_up_to(pixel.add(channel), channels - channel);
                }
                for (x, value) in input_axis(values).iter().enumerate() {
                    value.store(output.at(x, channel));
                }
            }
            return;
        };
        for channel in (0..whole).step_by(V::LANES) {
            input_vector::<V>(pixels, channel, V::LANES, output);
        }
        if whole < channels {
            input_vector::<V>(pixels, whole, channels - whole, output);
        }
    }
}

#[inline(always)]
unsafe fn input_vector<V: Vector>(pixels: &[[*const f32; 6]; 6], channel: usize, lanes: usize, output: Rows) {
    let mut half = [[V::zero(); 6]; 6];
    // SAFETY: see `transform_input`.
    unsafe {
        for (y, line) in pixels.iter().enumerate() {
            let mut values = [V::zero(); 6];
            for (value, pixel) in values.iter_mut().zip(line) {
                *value = V::load_up_to(pixel.add(channel), lanes);
            }
            half[y] = input_axis(values);
        }
        for x in 0..6 {
            let values = input_axis([half[0][x], half[1][x], half[2][x], half[3][x], half[4][x], half[5][x]]);
            for (y, value) in values.iter().enumerate() {
                value.store(output.at(x * 6 + y, channel));
            }
        }
    }
}

#[inline(always)]
fn input_axis<V: Vector>(d: [V; 6]) -> [V; 6] {
    let (even_a, odd_a) = (d[2].mul_add(V::splat(-2.0), d[4]), d[1].mul_add(V::splat(-2.0), d[3]));
    let (even_b, odd_b) = (d[2].mul_add(V::splat(-0.5), d[4]), d[1].mul_add(V::splat(-0.5), d[3]));
    [
        d[2].mul_add(V::splat(-2.5), d[0] + d[4]),
        odd_a.mul_add(V::splat(A), even_a),
        odd_a.mul_add(V::splat(-A), even_a),
        odd_b.mul_add(V::splat(B), even_b),
        odd_b.mul_add(V::splat(-B), even_b),
        d[3].mul_add(V::splat(-2.5), d[1] + d[5]),
    ]
}

/// Transforms `count` sets of 3x3 weights, one per column, from rows `y * 3 + x` to rows `x * 6 + y`. With
/// `is_line` there is only the first `y`, and row `x` goes to row `x`.
///
/// # Safety
/// Rows must hold `count` values, a multiple of the vector length.
#[inline(always)]
pub(crate) unsafe fn transform_weights<V: Vector>(weights: Rows, count: usize, is_line: bool, output: Rows) {
    for column in (0..count).step_by(V::LANES) {
        let mut half = [[V::zero(); 6]; 3];
        // SAFETY: the caller's promise.
        unsafe {
            if is_line {
                let taps =
                    [V::load(weights.at(0, column)), V::load(weights.at(1, column)), V::load(weights.at(2, column))];
                for (x, value) in weight_axis(taps).iter().enumerate() {
                    value.store(output.at(x, column));
                }
                continue;
            }
            for (y, half) in half.iter_mut().enumerate() {
                let row = weights.skip(y * 3, column);
                *half = weight_axis([V::load(row.at(0, 0)), V::load(row.at(1, 0)), V::load(row.at(2, 0))]);
            }
            for x in 0..6 {
                for (y, value) in weight_axis([half[0][x], half[1][x], half[2][x]]).iter().enumerate() {
                    value.store(output.at(x * 6 + y, column));
                }
            }
        }
    }
}

/// The kernel as a polynomial at each point, over the product of that point's distances to the others.
#[inline(always)]
fn weight_axis<V: Vector>(g: [V; 3]) -> [V; 6] {
    let (even_a, odd_a) = (g[2].mul_add(V::splat(0.5), g[0]), g[1] * V::splat(A));
    let (even_b, odd_b) = (g[2].mul_add(V::splat(2.0), g[0]), g[1] * V::splat(B));
    let (at_a, at_b) = (V::splat(-1.0 / 1.5), V::splat(1.0 / 6.0));
    [g[0], (even_a + odd_a) * at_a, (even_a - odd_a) * at_a, (even_b + odd_b) * at_b, (even_b - odd_b) * at_b, g[2]]
}

/// Where one tile of outputs goes.
pub(crate) struct OutputTile {
    /// Whether it is 1x4, and not 4x4.
    pub is_line: bool,
    /// Row `p` holds position `p`, in whole vectors.
    pub products: Rows,
    pub channels: usize,
    /// In whole vectors.
    pub bias: *const f32,
    pub residual: Option<[Rows; 4]>,
    pub activation: Activation,
    pub lines: [Rows; 4],
    /// The part of the tile that lies inside the image.
    pub height: usize,
    pub width: usize,
}

/// # Safety
/// Everything that `tile` describes must be valid.
#[inline(always)]
pub(crate) unsafe fn transform_output<V: Vector>(tile: &OutputTile) {
    for channel in (0..tile.channels).step_by(V::LANES) {
        // SAFETY: the caller's promise.
        unsafe {
            if tile.is_line {
                finish_line::<V>(tile, 0, channel, output_axis(load_six(tile.products.skip(0, channel))));
                continue;
            }
            let mut half = [[V::zero(); 4]; 6];
            for (x, half) in half.iter_mut().enumerate() {
                *half = output_axis(load_six(tile.products.skip(x * 6, channel)));
            }
            for y in 0..tile.height.min(4) {
                finish_line(
                    tile,
                    y,
                    channel,
                    output_axis([half[0][y], half[1][y], half[2][y], half[3][y], half[4][y], half[5][y]]),
                );
            }
        }
    }
}

#[inline(always)]
unsafe fn load_six<V: Vector>(rows: Rows) -> [V; 6] {
    let mut values = [V::zero(); 6];
    for (row, value) in values.iter_mut().enumerate() {
        // SAFETY: see `transform_output`.
        *value = unsafe { V::load(rows.at(row, 0)) };
    }
    values
}

#[inline(always)]
unsafe fn finish_line<V: Vector>(tile: &OutputTile, y: usize, channel: usize, sums: [V; 4]) {
    let (mut line, lanes) = ([sums], tile.channels - channel);
    // SAFETY: see `transform_output`.
    unsafe {
        let bias = V::load(tile.bias.add(channel));
        for (x, value) in line[0].iter_mut().enumerate() {
            *value = *value + bias;
            if let Some(residual) = &tile.residual {
                *value = *value + V::load_up_to(residual[y].at(x.min(tile.width - 1), channel), lanes);
            }
        }
        tile.activation.apply(&mut line);
        for (x, value) in line[0].iter().enumerate() {
            if x < tile.width {
                value.store_up_to(tile.lines[y].at(x, channel), lanes);
            }
        }
    }
}

#[inline(always)]
fn output_axis<V: Vector>(m: [V; 6]) -> [V; 4] {
    let (even_a, odd_a, even_b, odd_b) = (m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]);
    [
        m[0] + even_a + even_b,
        odd_a.mul_add(V::splat(A), odd_b * V::splat(B)),
        even_a.mul_add(V::splat(0.5), even_b + even_b),
        odd_a.mul_add(V::splat(0.5 * A), odd_b.mul_add(V::splat(2.0 * B), m[5])),
    ]
}
