//! Reductions, sorting, norms and softmax.

use scull_ir::{Binary, DType, NormKind, ReduceKind, Result, Tensor};

use crate::number::{Number, collect, load, reserve};
use crate::position::count;

/// Combines elements of type `dtype`.
pub(crate) fn combine<T: Number>(kind: ReduceKind, dtype: DType, values: impl ExactSizeIterator<Item = T>) -> T {
    let length = values.len();
    match kind {
        ReduceKind::Sum => values.fold(T::ZERO, T::plus),
        ReduceKind::Mean => values.fold(T::ZERO, T::plus).divided(length),
        ReduceKind::Product => values.fold(T::ONE, T::times),
        ReduceKind::Max => values.fold(T::range(dtype).0, T::larger),
        ReduceKind::Min => values.fold(T::range(dtype).1, T::smaller),
    }
}

/// For each result of reducing the axes `first..end`, the elements that it covers.
fn lanes<T: Copy>(
    values: &[T],
    shape: &[usize],
    first: usize,
    end: usize,
) -> impl Iterator<Item = impl ExactSizeIterator<Item = T>> {
    let (outer, length, inner) = (count(&shape[..first]), count(&shape[first..end]), count(&shape[end..]));
    (0..outer * inner).map(move |lane| {
        let start = lane / inner * length * inner + lane % inner;
        (0..length).map(move |index| values[start + index * inner])
    })
}

pub(crate) fn reduce<T: Number>(
    x: &Tensor,
    kind: ReduceKind,
    first: usize,
    end: usize,
    shape: &[usize],
) -> Result<Tensor> {
    let values = load::<T>(x)?;
    let results = lanes(&values, x.shape(), first, end).map(|lane| combine(kind, x.dtype(), lane));
    T::store(x.dtype(), shape, &collect(count(shape), results)?)
}

/// A NaN beats every number, as it does in `Max` and `Min`.
pub(crate) fn arg_reduce<T: Number>(x: &Tensor, largest: bool, axis: usize, shape: &[usize]) -> Result<Tensor> {
    let values = load::<T>(x)?;
    let beats = |a: T, b: T| (if largest { a > b } else { a < b }) || (a.is_unordered() && !b.is_unordered());
    let results = lanes(&values, x.shape(), axis, axis + 1).map(|lane| {
        let best = lane.enumerate().reduce(|best, next| if beats(next.1, best.1) { next } else { best });
        best.map_or(0, |(index, _)| index as i64)
    });
    Tensor::from_slice(shape, &collect(count(shape), results)?)
}

pub(crate) fn arg_sort<T: Number>(x: &Tensor, descending: bool, shape: &[usize]) -> Result<Tensor> {
    let (values, last) = (load::<T>(x)?, shape.len() - 1);
    let ascending = |a: T, b: T| a.partial_cmp(&b).unwrap_or_else(|| a.is_unordered().cmp(&b.is_unordered()));
    let mut indices = reserve(count(shape))?;
    for row in values.chunks_exact(x.shape()[last]) {
        let mut order = collect(row.len(), 0..row.len())?;
        order.sort_by(|&a, &b| if descending { ascending(row[b], row[a]) } else { ascending(row[a], row[b]) });
        indices.extend(order[..shape[last]].iter().map(|&index| index as i64));
    }
    Tensor::from_slice(shape, &indices)
}

pub(crate) fn accumulate<T: Number>(x: &Tensor, function: Binary) -> Result<Tensor> {
    let mut values = load::<T>(x)?;
    for row in values.chunks_exact_mut(x.shape()[x.shape().len() - 1]) {
        (1..row.len()).for_each(|index| row[index] = row[index - 1].combined(function, row[index]));
    }
    T::store(x.dtype(), x.shape(), &values)
}

pub(crate) fn norm(x: &Tensor, kind: NormKind, epsilon: f32) -> Result<Tensor> {
    by_rows(x, |row| {
        let length = row.len() as f64;
        let centre = match kind {
            NormKind::Layer => row.iter().sum::<f64>() / length,
            NormKind::Rms => 0.0,
        };
        let variance = row.iter().map(|x| (x - centre) * (x - centre)).sum::<f64>() / length;
        let spread = (variance + f64::from(epsilon)).sqrt();
        row.iter_mut().for_each(|x| *x = (*x - centre) / spread);
    })
}

pub(crate) fn softmax(x: &Tensor) -> Result<Tensor> {
    by_rows(x, softmax_row)
}

pub(crate) fn softmax_peak(x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let peak = |row: &mut [f64]| {
        let index = (0..row.len()).fold(0, |best, index| if row[index] > row[best] { index } else { best });
        softmax_row(row);
        [if row[index].is_nan() { 0.0 } else { index as f64 }, row[index]]
    };
    let peaks = Vec::from_iter(load::<f64>(x)?.chunks_exact_mut(x.shape()[shape.len() - 1]).flat_map(peak));
    f64::store(x.dtype(), shape, &peaks)
}

pub(crate) fn softmax_row(row: &mut [f64]) {
    let largest = row.iter().copied().fold(f64::NEG_INFINITY, f64::larger);
    row.iter_mut().for_each(|x| *x = (*x - largest).exp());
    let total: f64 = row.iter().sum();
    row.iter_mut().for_each(|x| *x /= total);
}

fn by_rows(x: &Tensor, change: impl Fn(&mut [f64])) -> Result<Tensor> {
    let mut values = load::<f64>(x)?;
    values.chunks_exact_mut(x.shape()[x.shape().len() - 1]).for_each(change);
    f64::store(x.dtype(), x.shape(), &values)
}
