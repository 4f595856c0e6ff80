//! Operators that move elements. All but `Scatter` work on bytes, so that every bit pattern survives.

use scull_ir::{Binary, PadMode, Result, Tensor, ensure};

use crate::number::{Number, collect, load};
use crate::position::{coordinates, count, offset};

/// Maps `(axis, output index)` to an index along the same axis of the input, or to `None` for outside it.
pub(crate) type Source<'a> = &'a dyn Fn(usize, usize) -> Option<usize>;

/// A tensor whose elements come from `x`, each axis mapped on its own. Elements from outside `x` are `fill`.
pub(crate) fn pick(x: &Tensor, shape: &[usize], fill: f64, source: Source) -> Result<Tensor> {
    fn walk(axis: usize, from: &[u8], from_shape: &[usize], to: &mut [u8], to_shape: &[usize], source: Source) {
        if axis == to_shape.len() {
            return to.copy_from_slice(from);
        }
        let slab = from.len() / from_shape[axis];
        for (index, part) in to.chunks_exact_mut(to.len() / to_shape[axis]).enumerate() {
            if let Some(index) = source(axis, index) {
                walk(axis + 1, &from[index * slab..][..slab], from_shape, part, to_shape, source);
            }
        }
    }
    let mut result = Tensor::zeros(x.dtype(), shape)?;
    if fill.to_bits() != 0 {
        let fill = Tensor::from_f64(x.dtype(), &[], &[fill])?;
        result.bytes_mut().chunks_exact_mut(x.dtype().size()).for_each(|part| part.copy_from_slice(fill.bytes()));
    }
    if !x.is_empty() {
        walk(0, x.bytes(), x.shape(), result.bytes_mut(), shape, source);
    }
    Ok(result)
}

/// `ranges` holds each axis's start and step.
pub(crate) fn slice(x: &Tensor, ranges: &[(i64, i64)], shape: &[usize]) -> Result<Tensor> {
    pick(x, shape, 0.0, &|axis, index| {
        let (start, step) = ranges[axis];
        Some((start + index as i64 * step) as usize)
    })
}

pub(crate) fn expand(x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    pick(x, shape, 0.0, &|axis, index| Some(if x.shape()[axis] == 1 { 0 } else { index }))
}

pub(crate) fn pad(x: &Tensor, pads: &[(i64, i64)], mode: PadMode, shape: &[usize]) -> Result<Tensor> {
    let fill = if let PadMode::Constant(value) = mode { value } else { 0.0 };
    pick(x, shape, fill, &|axis, index| {
        let (position, last) = (index as i64 - pads[axis].0, x.shape()[axis] as i64 - 1);
        let source = match mode {
            PadMode::Constant(_) => position,
            PadMode::Edge => position.clamp(0, last),
            PadMode::Reflect => last - (last - position.abs()).abs(),
        };
        (0..=last).contains(&source).then_some(source as usize)
    })
}

pub(crate) fn concat(parts: &[&Tensor], axis: usize, shape: &[usize]) -> Result<Tensor> {
    let mut result = Tensor::zeros(parts[0].dtype(), shape)?;
    let (rows, target) = (count(&shape[..axis]), result.bytes_mut());
    let mut written = 0;
    for row in 0..rows {
        for part in parts {
            let length = part.bytes().len() / rows;
            target[written..][..length].copy_from_slice(&part.bytes()[row * length..][..length]);
            written += length;
        }
    }
    Ok(result)
}

pub(crate) fn gather(data: &Tensor, indices: &Tensor, axis: usize, shape: &[usize]) -> Result<Tensor> {
    let size = data.shape()[axis];
    let indices = checked_indices(indices, size)?;
    let mut result = Tensor::zeros(data.dtype(), shape)?;
    let slab = count(&data.shape()[axis + 1..]) * data.dtype().size();
    for (number, target) in result.bytes_mut().chunks_exact_mut(slab).enumerate() {
        let (row, index) = (number / indices.len(), indices[number % indices.len()]);
        target.copy_from_slice(&data.bytes()[(row * size + index) * slab..][..slab]);
    }
    Ok(result)
}

pub(crate) fn gather_elements(data: &Tensor, indices: &Tensor, axis: usize) -> Result<Tensor> {
    let (shape, width) = (indices.shape(), data.dtype().size());
    let indices = checked_indices(indices, data.shape()[axis])?;
    let mut result = Tensor::zeros(data.dtype(), shape)?;
    for (number, target) in result.bytes_mut().chunks_exact_mut(width).enumerate() {
        let mut position = coordinates(number, shape);
        position[axis] = indices[number];
        target.copy_from_slice(&data.bytes()[offset(&position, data.shape()) * width..][..width]);
    }
    Ok(result)
}

pub(crate) fn scatter<T: Number>(
    data: &Tensor,
    indices: &Tensor,
    updates: &Tensor,
    function: Option<Binary>,
) -> Result<Tensor> {
    let (mut values, updates, columns) = (load::<T>(data)?, load::<T>(updates)?, data.shape()[1]);
    for (row, update) in checked_indices(indices, data.shape()[0])?.into_iter().zip(updates.chunks_exact(columns)) {
        for (value, &update) in values[row * columns..].iter_mut().zip(update) {
            *value = function.map_or(update, |function| value.combined(function, update));
        }
    }
    T::store(data.dtype(), data.shape(), &values)
}

/// Indices into an axis of this size, with the negative ones counted from its end.
pub(crate) fn checked_indices(indices: &Tensor, size: usize) -> Result<Vec<usize>> {
    let (indices, size) = (load::<i128>(indices)?, size as i128);
    for index in &indices {
        ensure!((-size..size).contains(index), Input, "index {index} is out of range for an axis of size {size}");
    }
    collect(indices.len(), indices.iter().map(|index| index.rem_euclid(size) as usize))
}
