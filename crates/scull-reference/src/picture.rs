//! Crops, resizes and normalises pictures of bytes.

use scull_ir::{Channel, CropResize, DType, Result, Tensor};

use crate::number::collect;
use crate::position::{coordinates, count};

type Point = [f32; 2];

fn minus(a: Point, b: Point) -> Point {
    [a[0] - b[0], a[1] - b[1]]
}

/// The width and the height.
fn crop_size([p0, p1, p2, p3]: [Point; 4]) -> [i64; 2] {
    let length = |[x, y]: Point| ((x * x + y * y).sqrt() as i64).clamp(1, CropResize::MAX_SIDE as i64);
    [[minus(p1, p0), minus(p2, p3)], [minus(p3, p0), minus(p2, p1)]].map(|[a, b]| length(a).max(length(b)))
}

fn project([p0, p1, p2, p3]: [Point; 4], [u, v]: Point) -> Point {
    let cross = |a: Point, b: Point| a[0] * b[1] - b[0] * a[1];
    let (s, d, e) = ([0, 1].map(|axis| minus(p0, p1)[axis] + minus(p2, p3)[axis]), minus(p1, p2), minus(p3, p2));
    let (g, h) = (cross(s, e) / cross(d, e), cross(d, s) / cross(d, e));
    let along = |axis: usize| minus(p1, p0)[axis] * (1.0 + g) * u + minus(p3, p0)[axis] * (1.0 + h) * v;
    [0, 1].map(|axis| p0[axis] + along(axis) / (g * u + h * v + 1.0))
}

/// Four pixels of an axis, each with its weight.
fn cubic(place: f32, size: i64) -> [(i64, i64); 4] {
    let place = if place.is_nan() { -2.0 } else { place.clamp(-2.0, size as f32 + 1.0) };
    let place = f64::from((place * 32.0).round_ties_even()) / 32.0;
    let keys =
        |t: f64| if t <= 1.0 { (1.25 * t - 2.25) * t * t + 1.0 } else { ((-0.75 * t + 3.75) * t - 6.0) * t + 3.0 };
    let mut taps = [-1.0, 0.0, 1.0, 2.0].map(|step| {
        let pixel = place.floor() + step;
        ((pixel as i64).clamp(0, size - 1), (keys((pixel - place).abs()) * 2048.0 + 0.5).floor() as i64)
    });
    taps[1].1 = 2048 - taps[0].1 - taps[2].1 - taps[3].1;
    taps
}

fn linear(index: usize, from: i64, to: i64) -> [(i64, i64); 2] {
    let place = (((2 * index as i64 + 1) * from - to) as f64 / (2 * to) as f64) as f32;
    let (pixel, weight) =
        (place.floor() as i64, ((f64::from(place) - f64::from(place.floor())) * 2048.0).round_ties_even() as i64);
    [(pixel.clamp(0, from - 1), 2048 - weight), ((pixel + 1).clamp(0, from - 1), weight)]
}

pub(crate) fn crop_resize(inputs: &[&Tensor], channels: &[Channel], shape: &[usize]) -> Result<Tensor> {
    let (bytes, [rows, columns, depth]) = (inputs[0].bytes(), [1, 2, 3].map(|axis| inputs[0].shape()[axis] as i64));
    let quads = inputs.get(1).map(|quads| quads.as_slice::<f32>()).transpose()?;
    let widths = inputs.get(2).map(|widths| widths.as_slice::<i32>()).transpose()?;
    let element = |offset: usize| {
        let position = coordinates(offset, shape);
        let (item, Channel { source, gain, offset }) = (position[0], channels[position[3]]);
        let quad = quads.map(|all| [0, 2, 4, 6].map(|at| [all[8 * item + at], all[8 * item + at + 1]]));
        let size = quad.map_or([columns, rows], crop_size);
        let byte =
            |picture: i64, x, y| i64::from(bytes[(((picture * rows + y) * columns + x) * depth) as usize + source]);
        let pixel = |x: i64, y: i64| {
            let Some(quad) = quad else { return byte(item as i64, x, y) };
            let [x, y] = project(quad, [x as f32 / size[0] as f32, y as f32 / size[1] as f32]);
            let row = |y| cubic(x, columns).iter().map(|&(x, weight)| weight * byte(0, x, y)).sum::<i64>();
            let sum: i64 = cubic(y, rows).iter().map(|&(y, weight)| weight * row(y)).sum();
            ((sum + (1 << 21)) >> 22).clamp(0, 255)
        };
        let filled = widths.map_or(shape[2] as i64, |widths| i64::from(widths[item]).clamp(0, shape[2] as i64));
        if position[2] as i64 >= filled {
            return 0.0;
        }
        let across = linear(position[2], size[0], filled);
        let row = |y| across.iter().map(|&(x, weight)| weight * pixel(x, y)).sum::<i64>() >> 4;
        let sum: i64 = linear(position[1], size[1], shape[1] as i64).iter().map(|&(y, w)| (w * row(y)) >> 16).sum();
        f64::from(((sum + 2) >> 2) as f32 * gain + offset)
    };
    Tensor::from_f64(DType::F32, shape, &collect(count(shape), (0..count(shape)).map(element))?)
}
