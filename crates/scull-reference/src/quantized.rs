//! Quantising, dequantising, and products of quantised tensors.

use scull_ir::{Blocks, DType, Float8, QuantizedProduct, Result, Store, Tensor};

use crate::number::{Number, collect, load};
use crate::position::{broadcast, count};
use crate::product;

/// `function(x, scale, zero)` for each element, in a tensor of this type and shape.
fn converted(
    inputs: [&Tensor; 3],
    dtype: DType,
    shape: &[usize],
    function: impl Fn(f64, f64, f64) -> f64,
) -> Result<Tensor> {
    let [x, scale, zero] = inputs.map(load::<f64>);
    let (x, scale, zero) = (x?, scale?, zero?);
    let [xs, scales, zeros] = inputs.map(|input| broadcast(input.shape(), shape));
    let values = xs.zip(scales.zip(zeros)).map(|(i, (j, k))| function(x[i], scale[j], zero[k]));
    f64::store(dtype, shape, &collect(count(shape), values)?)
}

pub(crate) fn quantize(inputs: [&Tensor; 3], shape: &[usize]) -> Result<Tensor> {
    let dtype = inputs[2].dtype();
    let (low, high) = i128::range(dtype);
    converted(inputs, dtype, shape, |x, scale, zero| {
        (f64::from((x / scale) as f32).round_ties_even() + zero).clamp(low as f64, high as f64)
    })
}

pub(crate) fn dequantize(inputs: [&Tensor; 3], shape: &[usize]) -> Result<Tensor> {
    let ([x, scale, zero], function) = (inputs, |x: f64, scale: f64, zero: f64| (x - zero) * scale);
    if !(x.dtype().is_byte() && scale.dtype() == DType::F32) {
        return converted(inputs, scale.dtype(), shape, function);
    }
    // Weights come this way at load, where copies in f64 would take five times the result's memory.
    let level = |byte: u8| if x.dtype() == DType::I8 { byte.cast_signed().into() } else { f64::from(byte) };
    let (mut result, scale, zero) = (Tensor::zeros(DType::F32, shape)?, scale.to_f64(), zero.to_f64());
    let [xs, scales, zeros] = inputs.map(|input| broadcast(input.shape(), shape));
    for (to, (i, (j, k))) in result.as_slice_mut::<f32>()?.iter_mut().zip(xs.zip(scales.zip(zeros))) {
        *to = function(level(x.bytes()[i]), scale[j], zero[k]) as f32;
    }
    Ok(result)
}

/// The result before any epilogue. The sums are whole numbers far below 2^53, so f64 holds them exactly.
pub(crate) fn product(
    inputs: &[&Tensor],
    settings: &QuantizedProduct,
    pads: &[(i64, i64)],
    shape: &[usize],
) -> Result<Tensor> {
    let centred = |tensor: &Tensor, zeros: &[f64]| {
        let (values, run) = (load::<f64>(tensor)?, tensor.len() / zeros.len());
        let decoded = |value: f64| if settings.is_float8 { Float8::E4M3.decode(value as u8).into() } else { value };
        let values = values.iter().enumerate().map(|(index, &value)| decoded(value) - zeros[index / run]);
        f64::store(DType::F64, tensor.shape(), &collect(tensor.len(), values)?)
    };
    let zeros: Vec<f64> = settings.zeros.iter().map(|&zero| zero.into()).collect();
    let (x, weights) = (centred(inputs[0], &inputs[3].to_f64())?, centred(inputs[1], &zeros)?);
    let sums = match &settings.conv {
        Some(conv) => product::conv(&x, &weights, conv, pads, false, shape)?,
        None => {
            let rows = count(&shape[..shape.len() - 1]);
            let x = x.reshaped(&[rows, weights.shape()[1]])?;
            product::matmul::<f64>(&x, &weights.transposed(&[1, 0])?, &[rows, zeros.len()])?
        }
    };
    let mut values = load::<f64>(&sums)?;
    if settings.store == Store::Sums {
        return f64::store(DType::I32, shape, &values);
    }
    let scale = inputs[2].to_f64()[0];
    values.iter_mut().zip(settings.scales.iter().cycle()).for_each(|(sum, &own)| *sum *= scale * f64::from(own));
    f64::store(DType::F32, shape, &values)
}

pub(crate) fn block_product(x: &Tensor, weights: &Tensor, blocks: &Blocks, shape: &[usize]) -> Result<Tensor> {
    let (columns, rows) = (weights.shape()[0], x.len() / blocks.depth);
    let weight = |index: usize| {
        let (row, k) = (&weights.bytes()[index % columns * blocks.row_bytes()..], index / columns);
        let level = (row[k * blocks.bits / 8] >> (k * blocks.bits % 8)) & (u8::MAX >> (8 - blocks.bits));
        let [scale, zero] = blocks.parameters(row, k / blocks.size);
        f64::from((f32::from(level) - zero) * scale)
    };
    let count = blocks.depth * columns;
    let weights = f64::store(DType::F32, &[blocks.depth, columns], &collect(count, (0..count).map(weight))?)?;
    product::matmul::<f64>(&x.reshaped(&[rows, blocks.depth])?, &weights, &[rows, columns])?.reshaped(shape)
}

/// What a product stores of its epilogue's result.
pub(crate) fn stored(result: Tensor, store: Store) -> Result<Tensor> {
    let Store::Quantized { dtype, scale, zero } = store else { return Ok(result) };
    let ones = vec![1; result.shape().len()];
    let (scale, zero) = (Tensor::from_slice(&ones, &[scale])?, Tensor::from_i64(dtype, &ones, &[zero.into()])?);
    quantize([&result, &scale, &zero], result.shape())
}

pub(crate) fn encode(x: &Tensor, scale: f32) -> Result<Tensor> {
    let mut codes = Tensor::zeros(DType::U8, x.shape())?;
    codes
        .bytes_mut()
        .iter_mut()
        .zip(x.as_slice::<f32>()?)
        .for_each(|(to, &value)| *to = Float8::E4M3.encode(value / scale));
    Ok(codes)
}

pub(crate) fn look_up(table: &Tensor, x: &Tensor) -> Result<Tensor> {
    let mut found = Tensor::zeros(table.dtype(), x.shape())?;
    found.bytes_mut().iter_mut().zip(x.bytes()).for_each(|(to, &byte)| *to = table.bytes()[usize::from(byte)]);
    Ok(found)
}
