//! LU, QR and singular value factors. Pivots and Householder's signs are LAPACK's, which models' results depend on and Rust's
//! small libraries do not keep.

use scull_ir::{DType, Factorization, Result, Tensor, ensure};

use crate::eigen;
use crate::number::zeros;
use crate::position::count;

/// A list of columns.
type Matrix = Vec<Vec<f64>>;

/// Jacobi's method converges quadratically, and needs about ten.
const MAX_SWEEPS: usize = 100;

pub(crate) fn factor(kind: Factorization, a: &Tensor, types: Vec<(DType, Vec<usize>)>) -> Result<Vec<Tensor>> {
    let (batch, &[rows, columns]) = a.shape().split_last_chunk().expect("inference has checked the rank");
    let mut results = types.iter().map(|(_, shape)| zeros::<f64>(count(shape))).collect::<Result<Vec<_>>>()?;
    let matrices = if results.iter().all(Vec::is_empty) { 0 } else { count(batch) };
    for index in 0..matrices {
        let elements = &a.as_slice::<f64>()?[index * rows * columns..][..rows * columns];
        for (result, part) in results.iter_mut().zip(factor_one(kind, elements, [rows, columns])?) {
            result[index * part.len()..][..part.len()].copy_from_slice(&part);
        }
    }
    types.iter().zip(results).map(|((dtype, shape), values)| Tensor::from_f64(*dtype, shape, &values)).collect()
}

fn factor_one(kind: Factorization, elements: &[f64], [rows, columns]: [usize; 2]) -> Result<Vec<Vec<f64>>> {
    let (least, at) = (rows.min(columns), |row: usize, column: usize| elements[row * columns + column]);
    Ok(match kind {
        Factorization::Lu { pivoting } => lu(elements.to_vec(), [rows, columns], pivoting),
        Factorization::Qr { complete } => {
            let inner = if complete { rows } else { least };
            let [q, r] = qr(matrix(rows, columns, at), rows, inner);
            vec![by_rows(&q, rows), by_rows(&r, inner)]
        }
        Factorization::Singular { complete } => {
            let (long, is_tall) = (rows.max(columns), rows >= columns);
            let mut tall = matrix(long, least, |row, column| if is_tall { at(row, column) } else { at(column, row) });
            let scale = normalise(&mut tall)?;
            let (values, [u, v]) = singular(tall, long, if complete { long } else { least });
            let [u, v] = if is_tall { [u, v] } else { [v, u] };
            vec![by_rows(&u, rows), values.iter().map(|value| value * scale).collect(), v.concat()]
        }
        // With a shift that leaves no eigenvalue negative, they are the singular values.
        Factorization::SymmetricEigen => {
            let mut a = matrix(rows, rows, |row, column| at(row.max(column), row.min(column)));
            let (scale, original) = (normalise(&mut a)?, a.clone());
            let shift = length(&a.concat());
            a.iter_mut().enumerate().for_each(|(index, column)| column[index] += shift);
            let (_, [_, vectors]) = singular(a, rows, 0);
            let value = |x: &[f64]| original.iter().zip(x).map(|(column, weight)| dot(column, x) * weight).sum::<f64>();
            let (values, vectors) = sorted(vectors.iter().map(|x| value(x) * scale).collect(), vectors);
            vec![values, by_rows(&vectors, rows)]
        }
        Factorization::Eigen => {
            let mut by_row = matrix(rows, rows, |row, column| at(column, row));
            let scale = normalise(&mut by_row)?;
            let [values, vectors] = eigen::decompose(&by_row)?;
            vec![values.iter().map(|value| value * scale).collect(), vectors]
        }
    })
}

fn matrix(rows: usize, columns: usize, at: impl Fn(usize, usize) -> f64) -> Matrix {
    (0..columns).map(|column| (0..rows).map(|row| at(row, column)).collect()).collect()
}

fn identity(rows: usize, columns: usize) -> Matrix {
    matrix(rows, columns, |row, column| f64::from(row == column))
}

fn by_rows(a: &Matrix, rows: usize) -> Vec<f64> {
    (0..rows).flat_map(|row| a.iter().map(move |column| column[row])).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn length(x: &[f64]) -> f64 {
    x.iter().fold(0.0, |length, &value| length.hypot(value))
}

/// Divides by the largest magnitude and gives it, so that no square overflows.
fn normalise(a: &mut Matrix) -> Result<f64> {
    ensure!(a.iter().flatten().all(|value| value.is_finite()), Input, "the matrix holds an infinity or a NaN");
    let scale = a.iter().flatten().fold(f64::MIN_POSITIVE, |largest, value| value.abs().max(largest));
    a.iter_mut().flatten().for_each(|value| *value /= scale);
    Ok(scale)
}

/// By rising keys.
fn sorted<T>(keys: Vec<f64>, items: Vec<T>) -> (Vec<f64>, Vec<T>) {
    let mut pairs: Vec<_> = keys.into_iter().zip(items).collect();
    pairs.sort_by(|a, b| a.0.total_cmp(&b.0));
    pairs.into_iter().unzip()
}

fn lu(mut a: Vec<f64>, [rows, columns]: [usize; 2], pivoting: bool) -> Vec<Vec<f64>> {
    let (mut pivots, mut first_zero) = (Vec::new(), None);
    for step in 0..rows.min(columns) {
        let larger =
            |best: usize, row: usize| pivoting && a[row * columns + step].abs() > a[best * columns + step].abs();
        let best = (step..rows).fold(step, |best, row| if larger(best, row) { row } else { best });
        (0..columns).for_each(|column| a.swap(step * columns + column, best * columns + column));
        pivots.push(best as f64 + 1.0);
        let (done, rest) = a.split_at_mut((step + 1) * columns);
        let (&pivot, others) = done[step * columns + step..].split_first().expect("the step is within the row");
        if pivot == 0.0 {
            first_zero.get_or_insert(step as f64 + 1.0);
            continue;
        }
        for row in rest.chunks_exact_mut(columns) {
            let factor = row[step] / pivot;
            row[step] = factor;
            row[step + 1..].iter_mut().zip(others).for_each(|(value, above)| *value -= factor * above);
        }
    }
    vec![a, pivots, vec![first_zero.unwrap_or(0.0)]]
}

/// The first `inner` columns of `Q`, and `R`.
fn qr(mut a: Matrix, rows: usize, inner: usize) -> [Matrix; 2] {
    let reflect = |columns: &mut [Vec<f64>], (step, weight, normal): &(usize, f64, Vec<f64>)| {
        for x in columns.iter_mut().map(|column| &mut column[*step..]) {
            let amount = weight * dot(normal, x);
            x.iter_mut().zip(normal).for_each(|(value, along)| *value -= amount * along);
        }
    };
    let mut reflections = Vec::new();
    for step in 0..rows.min(a.len()) {
        let (first, below) = (a[step][step], &a[step][step + 1..]);
        if length(below) == 0.0 {
            continue;
        }
        let diagonal = -first.hypot(length(below)).copysign(first);
        let normal = [1.0].into_iter().chain(below.iter().map(|value| value / (first - diagonal))).collect();
        let reflection = (step, (diagonal - first) / diagonal, normal);
        reflect(&mut a[step + 1..], &reflection);
        a[step][step] = diagonal;
        a[step][step + 1..].fill(0.0);
        reflections.push(reflection);
    }
    let mut q = identity(rows, inner);
    reflections.iter().rev().for_each(|reflection| reflect(&mut q, reflection));
    [q, a]
}

/// Of a matrix that is no wider than tall: the values, `inner` columns of `U`, and `V`. Rotations make the columns orthogonal,
/// after Hestenes, and their QR factors then give a direction to those of length 0 too.
fn singular(mut a: Matrix, rows: usize, inner: usize) -> (Vec<f64>, [Matrix; 2]) {
    let (columns, tolerance) = (a.len(), f64::EPSILON * (rows as f64).sqrt());
    let mut v = identity(columns, columns);
    for _ in 0..MAX_SWEEPS {
        let mut has_rotated = false;
        for (p, q) in (0..columns).flat_map(|p| (p + 1..columns).map(move |q| (p, q))) {
            let [first, second, shared] = [(p, p), (q, q), (p, q)].map(|(one, other)| dot(&a[one], &a[other]));
            if shared.abs() <= (tolerance * first.sqrt() * second.sqrt()).max(1e-150) {
                continue;
            }
            has_rotated = true;
            let ratio = (second - first) / (2.0 * shared);
            let (sine, cosine) = (ratio.signum() / (ratio.abs() + ratio.hypot(1.0))).atan().sin_cos();
            for turned in [&mut a, &mut v] {
                let [one, other] = turned.get_disjoint_mut([p, q]).expect("the columns differ");
                for (x, y) in one.iter_mut().zip(other) {
                    (*x, *y) = (cosine * *x - sine * *y, sine * *x + cosine * *y);
                }
            }
        }
        if !has_rotated {
            break;
        }
    }
    let (negated, pairs) = sorted(a.iter().map(|column| -length(column)).collect(), a.into_iter().zip(v).collect());
    let (a, v) = pairs.into_iter().unzip();
    let [mut u, r] = qr(a, rows, inner);
    for (index, (direction, column)) in u.iter_mut().zip(r).enumerate() {
        direction.iter_mut().for_each(|value| *value *= column[index].signum());
    }
    (negated.iter().map(|value| -value).collect(), [u, v])
}

#[cfg(test)]
mod tests {
    use num_complex::Complex64 as Complex;

    use super::*;

    /// Full, of rank 1, nilpotent, a cycle and zero, at sizes whose squares would overflow or vanish.
    fn awkward(rows: usize, columns: usize) -> impl Iterator<Item = (Vec<f64>, f64)> {
        let patterns: [fn(usize, usize, usize) -> f64; 5] = [
            |row, column, _| ((row * 31 + column * column * 7 + row * column) as f64).sin(),
            |row, column, _| ((row + 1) * (column + 2)) as f64 / 50.0,
            |row, column, _| f64::from(row + 1 == column),
            |row, column, size| f64::from((row + 1) % size == column),
            |_, _, _| 0.0,
        ];
        let each = move |at: fn(usize, usize, usize) -> f64| {
            [1.0, 1e200, 1e-200]
                .map(|scale| (by_rows(&matrix(rows, columns, |i, j| at(i, j, rows) * scale), rows), scale))
        };
        patterns.into_iter().flat_map(each)
    }

    #[test]
    fn singular_vectors_are_orthonormal_and_give_the_matrix_back() {
        for [rows, columns] in [[1, 1], [7, 3], [3, 7], [12, 12]] {
            for (a, scale) in awkward(rows, columns) {
                let parts = factor_one(Factorization::Singular { complete: true }, &a, [rows, columns]).unwrap();
                let (u, values, v) = (&parts[0], &parts[1], &parts[2]);
                assert!(values.is_sorted_by(|a, b| a >= b));
                for (at, element) in a.iter().enumerate() {
                    let term =
                        |(k, value): (usize, &f64)| u[at / columns * rows + k] * value * v[k * columns + at % columns];
                    assert!((values.iter().enumerate().map(term).sum::<f64>() - element).abs() <= 1e-13 * scale);
                }
                for (square, size) in [(u, rows), (v, columns)] {
                    let row = |index: usize| &square[index * size..][..size];
                    let error = |at: usize| dot(row(at / size), row(at % size)) - f64::from(at / size == at % size);
                    assert!((0..size * size).all(|at| error(at).abs() < 1e-13));
                }
            }
        }
    }

    #[test]
    fn eigenvectors_are_only_scaled() {
        for size in [1, 2, 5, 12] {
            for ((a, scale), is_symmetric) in awkward(size, size).flat_map(|a| [(a.clone(), false), (a, true)]) {
                let kind = if is_symmetric { Factorization::SymmetricEigen } else { Factorization::Eigen };
                let number = |parts: &[f64]| Complex::new(parts[0], parts.get(1).copied().unwrap_or(0.0));
                let numbers = |own: &Vec<f64>| Vec::from_iter(own.chunks(2 - usize::from(is_symmetric)).map(number));
                let parts = Vec::from_iter(factor_one(kind, &a, [size; 2]).unwrap().iter().map(numbers));
                let at = |i: usize, j: usize| a[if is_symmetric { i.max(j) * size + i.min(j) } else { i * size + j }];
                for (column, value) in parts[0].iter().enumerate() {
                    let x = |row: usize| parts[1][row * size + column];
                    assert!(((0..size).map(|row| x(row).norm_sqr()).sum::<f64>() - 1.0).abs() < 1e-13);
                    let error = |row| (0..size).map(|k| x(k) * at(row, k)).sum::<Complex>() - x(row) * value;
                    assert!((0..size).all(|row| error(row).norm() <= 1e-12 * scale), "{kind:?} of {a:?}");
                }
            }
        }
        assert!(factor_one(Factorization::Eigen, &[f64::NAN], [1, 1]).is_err());
    }
}
