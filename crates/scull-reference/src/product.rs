//! Sums of products: matrix products, convolutions and attention.

use scull_ir::{Attention, Conv, Result, Tensor, ZeroedRows};

use crate::number::{Number, load, reserve, zeros};
use crate::position::{broadcast, coordinates, count, offset};
use crate::reduce::softmax_row;

/// Rows are taken this many at a time, so that a large right side is not read from memory once per row.
const ROWS: usize = 16;

/// Independent sums let the compiler use vector registers, which is what makes whole models bearable.
fn dot<T: Number>(a: &[T], b: &[T]) -> T {
    let ((a_chunks, a_rest), (b_chunks, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut sums = [T::ZERO; 8];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        for lane in 0..8 {
            sums[lane] = sums[lane].plus(a[lane].times(b[lane]));
        }
    }
    let rest = a_rest.iter().zip(b_rest).map(|(&a, &b)| a.times(b));
    sums.into_iter().chain(rest).fold(T::ZERO, T::plus)
}

/// Sets `result[i * stride + j]` to the dot product of `left`'s row `i` and `right`'s row `j`.
fn multiply<T: Number>(left: &[T], right: &[T], depth: usize, result: &mut [T], stride: usize) {
    for (rows, result) in left.chunks(ROWS * depth).zip(result.chunks_mut(ROWS * stride)) {
        for (j, column) in right.chunks_exact(depth).enumerate() {
            for (i, row) in rows.chunks_exact(depth).enumerate() {
                result[i * stride + j] = dot(row, column);
            }
        }
    }
}

pub(crate) fn matmul<T: Number>(a: &Tensor, b: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let axes = shape.len() - 2;
    let (batch, rows, depth, columns) = (&shape[..axes], shape[axes], a.shape()[axes + 1], shape[axes + 1]);
    if depth == 0 {
        return Tensor::zeros(a.dtype(), shape);
    }
    let b_batch = if b.shape().len() == 2 { vec![1; axes] } else { b.shape()[..axes].to_vec() };
    let left = load::<T>(a)?;
    let right = load::<T>(&b.reshaped(&[count(&b_batch), depth, columns])?.transposed(&[0, 2, 1])?)?;
    let mut result = zeros::<T>(count(shape))?;
    let pairs = broadcast(&a.shape()[..axes], batch).zip(broadcast(&b_batch, batch));
    for (matrix, (i, j)) in result.chunks_exact_mut(rows * columns).zip(pairs) {
        let (left, right) = (&left[i * rows * depth..][..rows * depth], &right[j * columns * depth..]);
        multiply(left, &right[..columns * depth], depth, matrix, columns);
    }
    T::store(a.dtype(), shape, &result)
}

/// Both kinds of convolution. Each output pixel gathers the input pixel under each tap, or zeros if there is none.
pub(crate) fn conv(
    x: &Tensor,
    weight: &Tensor,
    conv: &Conv,
    pads: &[(i64, i64)],
    transposed: bool,
    shape: &[usize],
) -> Result<Tensor> {
    let last = shape.len() - 1;
    let (kernel, group_channels) = (&weight.shape()[1..last], weight.shape()[last]);
    let (channels, filters, taps) = (x.shape()[last], shape[last], count(kernel));
    let (group_filters, depth) = (filters / conv.groups, taps * group_channels);

    let source_index = |axis: usize, output: usize, tap: usize| {
        let (stride, before) = (conv.strides[axis] as i128, i128::from(pads[axis].0));
        let reach = (tap * conv.dilations[axis]) as i128;
        let index = if transposed {
            let scaled = output as i128 + before - reach;
            (scaled % stride == 0).then_some(scaled / stride)?
        } else {
            output as i128 * stride + reach - before
        };
        usize::try_from(index).ok().filter(|&index| index < x.shape()[axis + 1])
    };
    let source_pixel = |position: &[usize], tap: &[usize]| {
        (0..kernel.len()).try_fold(position[0], |pixel, axis| {
            Some(pixel * x.shape()[axis + 1] + source_index(axis, position[axis + 1], tap[axis])?)
        })
    };

    let (input, weights) = (load::<f64>(x)?, load::<f64>(weight)?);
    let tap_positions: Vec<_> = (0..taps).map(|tap| coordinates(tap, kernel)).collect();
    let mut result = zeros::<f64>(count(shape))?;
    let (mut sources, mut patches) = (reserve(ROWS * taps)?, reserve(ROWS * depth)?);
    for (block, pixels) in result.chunks_mut(ROWS * filters).enumerate() {
        sources.clear();
        for pixel in 0..pixels.len() / filters {
            let position = coordinates(block * ROWS + pixel, &shape[..last]);
            sources.extend(tap_positions.iter().map(|tap| source_pixel(&position, tap)));
        }
        for (group, weights) in weights.chunks_exact(group_filters * depth).enumerate() {
            patches.clear();
            for source in &sources {
                match source {
                    Some(pixel) => {
                        patches.extend(&input[pixel * channels + group * group_channels..][..group_channels])
                    }
                    None => patches.resize(patches.len() + group_channels, 0.0),
                }
            }
            multiply(&patches, weights, depth, &mut pixels[group * group_filters..], filters);
        }
    }
    f64::store(x.dtype(), shape, &result)
}

pub(crate) fn attention(inputs: &[&Tensor], attention: Attention, shape: &[usize]) -> Result<Tensor> {
    let (q, k, v) = (load::<f64>(inputs[0])?, load::<f64>(inputs[1])?, load::<f64>(inputs[2])?);
    let mask = inputs.get(3).map(|mask| load::<f64>(mask).map(|values| (values, mask.shape()))).transpose()?;
    let (heads, width, keys, depth) = (shape[2], shape[3], inputs[1].shape()[1], inputs[1].shape()[3]);
    let mut result = zeros::<f64>(count(shape))?;
    let mut scores = reserve(keys)?;
    let rounded =
        |which: usize, value: f64| attention.rounded[which].map_or(value, |own| own.apply(value as f32).into());
    for (row, target) in result.chunks_exact_mut(width).enumerate() {
        let (image, query, head) = (row / heads / shape[1], row / heads % shape[1], row % heads);
        let key_row = |key: usize| (image * keys + key) * heads + head;
        let bias = |key: usize| {
            let Some((values, mask_shape)) = &mask else { return 0.0 };
            let mut position = [image, head, query, key];
            position.iter_mut().zip(*mask_shape).filter(|(_, size)| **size == 1).for_each(|(index, _)| *index = 0);
            values[offset(&position, mask_shape)]
        };
        let visible = if attention.causal { keys.min(query + 1) } else { keys };
        scores.clear();
        scores.extend((0..visible).map(|key| {
            let product = dot(&q[row * depth..][..depth], &k[key_row(key) * depth..][..depth]);
            rounded(0, product) * f64::from(attention.scale) + bias(key)
        }));
        let is_masked = scores.iter().all(|&score| score == f64::NEG_INFINITY);
        softmax_row(&mut scores);
        if attention.zeroed == ZeroedRows::All || (attention.zeroed == ZeroedRows::Masked && is_masked) {
            scores.iter_mut().filter(|weight| weight.is_nan()).for_each(|weight| *weight = 0.0);
        }
        for (key, weight) in scores.iter().enumerate() {
            target
                .iter_mut()
                .zip(&v[key_row(key) * width..])
                .for_each(|(sum, value)| *sum += rounded(1, *weight) * value);
        }
    }
    f64::store(inputs[0].dtype(), shape, &result)
}
