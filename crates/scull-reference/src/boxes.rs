//! The operators of object detection.

use scull_ir::{DType, Nms, RegionPool, Result, Tensor};

use crate::movement::checked_indices;
use crate::number::{collect, load, reserve};
use crate::position::{coordinates, count};

pub(crate) fn suppress(inputs: &[&Tensor], suppress: &Nms, candidates: usize, shape: &[usize]) -> Result<Tensor> {
    let (boxes, scores, thresholds) = (load::<f64>(inputs[0])?, load::<f64>(inputs[1])?, inputs[2].as_slice::<f64>()?);
    let [length, width] = [1, 2].map(|axis| inputs[0].shape()[axis]);
    let mut indices = reserve(count(shape))?;
    for row in 0..shape[0] * shape[1] {
        let scores = &scores[row * length..][..length];
        let corners = |index: usize| &boxes[(row / shape[1] * length + index) * width..][..width];
        let mut order = collect(length, (0..length).filter(|&index| scores[index] > thresholds[0]))?;
        order.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
        let (mut kept, mut threshold) = (Vec::new(), thresholds[1]);
        for index in order.into_iter().take(candidates) {
            let mut overlaps =
                kept.iter().map(|&other| overlap(corners(index), corners(other), suppress.margin.into()));
            if !overlaps.any(|overlap| overlap > threshold || (overlap.is_nan() && suppress.drop_degenerate)) {
                kept.push(index);
                threshold *= if threshold > 0.5 { suppress.decay.into() } else { 1.0 };
            }
        }
        indices.extend((0..shape[2]).map(|place| kept.get(place).map_or(-1, |&index| index as i64)));
    }
    Tensor::from_slice(shape, &indices)
}

/// Above or below zero, by the direction of the corners.
fn signed_area(corners: &[[f64; 2]]) -> f64 {
    corners.iter().zip(corners.iter().cycle().skip(1)).map(|(p, q)| p[0] * q[1] - q[0] * p[1]).sum::<f64>() / 2.0
}

/// `b` is a signed sum of triangles, and `a` is clipped to each of them.
fn polygon_overlap(a: &[[f64; 2]], b: &[[f64; 2]]) -> f64 {
    let clipped = |edge: &[[f64; 2]]| {
        let (triangle, mut left) = ([b[0], edge[0], edge[1]], a.to_vec());
        let sign = signed_area(&triangle).signum() * f64::from(signed_area(&triangle) != 0.0);
        for (&from, &to) in triangle.iter().zip(triangle.iter().cycle().skip(1)) {
            let corners = std::mem::take(&mut left);
            for (&p, &q) in corners.iter().zip(corners.iter().cycle().skip(1)) {
                let [here, there] = [p, q].map(|corner| sign * signed_area(&[from, to, corner]));
                left.extend((here >= 0.0).then_some(p));
                let crossing = [0, 1].map(|axis| p[axis] + (q[axis] - p[axis]) * here / (here - there));
                left.extend(((here < 0.0) != (there < 0.0)).then_some(crossing));
            }
        }
        sign * signed_area(&left)
    };
    let (common, areas) = (b[1..].windows(2).map(clipped).sum::<f64>().abs(), [a, b].map(|own| signed_area(own).abs()));
    if areas.contains(&0.0) { 0.0 } else { common / (areas[0] + areas[1] - common) }
}

fn overlap(a: &[f64], b: &[f64], margin: f64) -> f64 {
    if a.len() > 4 {
        return polygon_overlap(a.as_chunks().0, b.as_chunks().0);
    }
    let area = |corners: &[f64]| (corners[2] - corners[0] + margin) * (corners[3] - corners[1] + margin);
    let common = [a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])];
    if common[2] < common[0] || common[3] < common[1] {
        return 0.0;
    }
    area(&common) / (area(a) + area(b) - area(&common))
}

pub(crate) fn region_pool(inputs: &[&Tensor], samples: usize, shape: &[usize]) -> Result<Tensor> {
    let (x, regions, sizes) = (load::<f64>(inputs[0])?, load::<f64>(inputs[1])?, inputs[0].shape());
    let images = checked_indices(inputs[2], sizes[0])?;
    let mean = |offset: usize| {
        let position = coordinates(offset, shape);
        // Along one axis, the pixels that the cell's samples touch, and their weights.
        let taps = |axis: usize| {
            let (corners, last) = (&regions[position[0] * 4 + 2 - axis..], sizes[axis] as f64 - 1.0);
            let cell = (corners[2] - corners[0]) / shape[axis] as f64;
            let count = if samples > 0 { samples } else { (cell.ceil() as usize).min(RegionPool::MAX_SAMPLES) };
            let place =
                |sample: usize| corners[0] + cell * (position[axis] as f64 + (sample as f64 + 0.5) / count as f64);
            let inside = (0..count).map(place).filter(|place| (-1.0..=last + 1.0).contains(place));
            let pairs = inside.map(|place| place.clamp(0.0, last)).flat_map(|place| {
                [(place.floor(), 1.0 - place.fract()), (last.min(place.floor() + 1.0), place.fract())]
            });
            pairs.map(|(pixel, weight)| (pixel as usize, weight / count as f64)).collect::<Vec<_>>()
        };
        let (rows, columns, mut sum) = (taps(1), taps(2), 0.0);
        for ((row, a), (column, b)) in rows.iter().flat_map(|row| columns.iter().map(move |column| (row, column))) {
            sum += a * b * x[((images[position[0]] * sizes[1] + row) * sizes[2] + column) * sizes[3] + position[3]];
        }
        sum
    };
    Tensor::from_f64(DType::F32, shape, &collect(count(shape), (0..count(shape)).map(mean))?)
}
