//! Linear systems, factors and sparse products.

use scull_ir::{DType, Result, Tensor, ensure};

use crate::number::{load, zeros};
use crate::position::count;

/// Gauss-Jordan elimination.
pub(crate) fn solve(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let [size, width] = [2, 1].map(|back| b.shape()[b.shape().len() - back]);
    let (mut left, mut right) = (load::<f64>(a)?, load::<f64>(b)?);
    for (a, b) in left.chunks_exact_mut(size * size).zip(right.chunks_exact_mut(size * width)) {
        for step in 0..size {
            let larger = |best: usize, row: usize| a[row * size + step].abs() > a[best * size + step].abs();
            let best = (step..size).fold(step, |best, row| if larger(best, row) { row } else { best });
            (0..size).for_each(|column| a.swap(step * size + column, best * size + column));
            (0..width).for_each(|column| b.swap(step * width + column, best * width + column));
            let pivot = a[step * size + step];
            ensure!(pivot != 0.0, Input, "the matrix is singular");
            for row in (0..size).filter(|&row| row != step) {
                let factor = a[row * size + step] / pivot;
                (step..size).for_each(|column| a[row * size + column] -= factor * a[step * size + column]);
                (0..width).for_each(|column| b[row * width + column] -= factor * b[step * width + column]);
            }
        }
        b.iter_mut().enumerate().for_each(|(index, value)| *value /= a[index / width * (size + 1)]);
    }
    Tensor::from_slice(b.shape(), &right)
}

pub(crate) fn cholesky(a: &Tensor) -> Result<Tensor> {
    let (size, mut factors) = (a.shape()[a.shape().len() - 1], zeros::<f64>(a.len())?);
    for (a, lower) in a.as_slice::<f64>()?.chunks_exact(size * size).zip(factors.chunks_exact_mut(size * size)) {
        for (row, column) in (0..size).flat_map(|row| (0..=row).map(move |column| (row, column))) {
            let known: f64 = (0..column).map(|k| lower[row * size + k] * lower[column * size + k]).sum();
            let rest = a[row * size + column] - known;
            ensure!(row != column || rest > 0.0, Input, "the matrix is not positive definite");
            lower[row * size + column] = if row == column { rest.sqrt() } else { rest / lower[column * (size + 1)] };
        }
    }
    Tensor::from_slice(a.shape(), &factors)
}

pub(crate) fn sparse_matmul(inputs: &[&Tensor], shape: &[usize]) -> Result<Tensor> {
    let (starts, columns) = (inputs[0].as_slice::<i32>()?, inputs[1].as_slice::<i32>()?);
    let (values, x, width) = (load::<f64>(inputs[2])?, load::<f64>(inputs[3])?, shape[1]);
    let mut sums = zeros::<f64>(count(shape))?;
    for (index, sum) in sums.iter_mut().enumerate() {
        let entries = starts[index / width] as usize..starts[index / width + 1] as usize;
        *sum = entries.map(|entry| values[entry] * x[columns[entry] as usize * width + index % width]).sum();
    }
    Tensor::from_f64(DType::F32, shape, &sums)
}
