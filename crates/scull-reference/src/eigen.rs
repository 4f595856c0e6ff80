//! The eigenvalues and eigenvectors of a general matrix, from its complex Schur form.

use num_complex::Complex64 as Complex;
use scull_ir::{Result, ensure};

/// Steps for one eigenvalue. Every tenth has an arbitrary shift, which breaks cycles.
const MAX_STEPS: usize = 300;

/// The matrix is `z t z*` throughout. Both are lists of rows.
struct Schur {
    t: Vec<Vec<Complex>>,
    z: Vec<Vec<Complex>>,
}

impl Schur {
    /// Turns axes `first` and `first + 1`, so that `[x, y]` along them would become `[r, 0]`.
    fn rotate(&mut self, first: usize, [x, y]: [Complex; 2]) {
        if y == Complex::ZERO {
            return;
        }
        let radius = x.norm().hypot(y.norm());
        let (c, s) = (x / radius, y / radius);
        let [upper, lower] = self.t.get_disjoint_mut([first, first + 1]).expect("the rows differ");
        for (x, y) in upper.iter_mut().zip(lower) {
            (*x, *y) = (c.conj() * *x + s.conj() * *y, c * *y - s * *x);
        }
        for row in self.t.iter_mut().chain(&mut self.z) {
            let (x, y) = (row[first], row[first + 1]);
            (row[first], row[first + 1]) = (x * c + y * s, y * c.conj() - x * s.conj());
        }
    }

    fn clear(&mut self, row: usize, column: usize) {
        self.rotate(row - 1, [self.t[row - 1][column], self.t[row][column]]);
        self.t[row][column] = Complex::ZERO;
    }

    /// Wilkinson's: the eigenvalue of the last two rows that is nearer to the corner.
    fn shift(&self, last: usize) -> Complex {
        let (corner, product) = (self.t[last][last], self.t[last][last - 1] * self.t[last - 1][last]);
        let half = (self.t[last - 1][last - 1] - corner) / 2.0;
        let root = (half * half + product).sqrt();
        corner + if (half + root).norm() < (half - root).norm() { half + root } else { half - root }
    }

    fn triangulate(&mut self, negligible: f64) -> Result<()> {
        let size = self.t.len();
        for column in 0..size {
            (column + 2..size).rev().for_each(|row| self.clear(row, column));
        }
        for last in (1..size).rev() {
            for step in 1.. {
                let first = (1..=last).rfind(|&row| self.t[row][row - 1].norm() <= negligible).unwrap_or(0);
                if first > 0 {
                    self.t[first][first - 1] = Complex::ZERO;
                }
                if first == last {
                    break;
                }
                ensure!(step < MAX_STEPS, Input, "the eigenvalues did not converge");
                let nudge = if step % 10 == 0 { 0.75 * self.t[last][last - 1].norm() } else { 0.0 };
                let shift = self.shift(last) + nudge;
                self.rotate(first, [self.t[first][first] - shift, self.t[first + 1][first]]);
                (first + 2..=last).for_each(|row| self.clear(row, row - 2));
            }
        }
        Ok(())
    }

    /// Of length 1, and with its largest element real.
    fn vector(&self, index: usize, negligible: f64) -> Vec<Complex> {
        let dot = |a: &[Complex], b: &[Complex]| a.iter().zip(b).map(|(a, b)| a * b).sum::<Complex>();
        let largest =
            |x: &[Complex]| x.iter().copied().max_by(|a, b| a.norm().total_cmp(&b.norm())).unwrap_or_default();
        let mut x = vec![Complex::ONE; index + 1];
        for row in (0..index).rev() {
            let gap = self.t[index][index] - self.t[row][row];
            x[row] = dot(&self.t[row][row + 1..], &x[row + 1..])
                / if gap.norm() > negligible { gap } else { negligible.into() };
            let scale = x[row].norm().max(1.0);
            x[row..].iter_mut().for_each(|value| *value /= scale);
        }
        let x: Vec<Complex> = self.z.iter().map(|row| dot(row, &x)).collect();
        let length = x.iter().map(Complex::norm_sqr).sum::<f64>().sqrt();
        let divisor = Complex::from_polar(length, largest(&x).arg());
        x.iter().map(|value| value / divisor).collect()
    }
}

/// Takes the rows of a matrix whose largest magnitude is 1 or 0. Gives the values, and the vectors as columns, in pairs of parts.
pub(crate) fn decompose(rows: &[Vec<f64>]) -> Result<[Vec<f64>; 2]> {
    let (size, negligible) = (rows.len(), f64::EPSILON * rows.len() as f64);
    let mut schur = Schur {
        t: rows.iter().map(|row| row.iter().map(Complex::from).collect()).collect(),
        z: (0..size).map(|row| (0..size).map(|column| f64::from(row == column).into()).collect()).collect(),
    };
    schur.triangulate(negligible)?;
    let vectors: Vec<_> = (0..size).map(|index| schur.vector(index, negligible)).collect();
    // What is real should come out real, where complex shifts have left it rounding errors.
    let parts = |value: Complex| [value.re, if value.im.abs() > 16.0 * negligible { value.im } else { 0.0 }];
    Ok([
        (0..size).flat_map(|index| parts(schur.t[index][index])).collect(),
        (0..size).flat_map(|row| vectors.iter().flat_map(move |vector| parts(vector[row]))).collect(),
    ])
}
