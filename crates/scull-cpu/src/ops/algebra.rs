//! Linear systems, factors and sparse products.

use std::ops::Range;
use std::sync::Arc;

use scull_ir::error;

use super::Site;
use super::index::Dense;
use crate::task::{Area, Extent, Scratch, Task, Worker};

/// The number of matrices in the step's output, and their rows and columns.
fn matrices(site: &Site) -> [usize; 3] {
    let shape = site.shape(&site.step.output);
    let (batch, sides) = shape.split_at(shape.len() - 2);
    [batch.iter().product(), sides[0], sides[1]]
}

/// Takes `factor` times row `source` from row `target`.
fn subtract_row(matrix: &mut [f64], width: usize, [source, target]: [usize; 2], factor: f64) {
    let rows = [source, target].map(|row| row * width..(row + 1) * width);
    let [source, target] = matrix.get_disjoint_mut(rows).expect("the rows differ");
    target.iter_mut().zip(source).for_each(|(target, source)| *target -= factor * *source);
}

/// Units are systems.
pub(super) struct Solve {
    tensors: [Dense; 3],
    sizes: [usize; 3],
    copy: Area,
    scratch: Scratch,
    origin: Arc<str>,
}

impl Solve {
    pub fn new(site: &Site) -> Self {
        let (sizes, mut scratch) = (matrices(site), Scratch::default());
        let tensors = [site.dense_input(0), site.dense_input(1), site.dense_output()];
        let copy = scratch.reserve::<f64>(&[sizes[1], sizes[1]]);
        Self { tensors, sizes, copy, scratch, origin: Arc::clone(&site.step.origin) }
    }

    /// Eliminates downwards and substitutes upwards, in place. False if the matrix is singular.
    fn solve(&self, a: &mut [f64], x: &mut [f64]) -> bool {
        let [_, size, width] = self.sizes;
        for step in 0..size {
            let magnitude = |row: &usize| a[row * size + step].abs();
            let best = (step..size).min_by(|a, b| magnitude(b).total_cmp(&magnitude(a))).unwrap_or(step);
            for (matrix, width) in [(&mut *a, size), (&mut *x, width)] {
                (0..width).for_each(|column| matrix.swap(step * width + column, best * width + column));
            }
            if a[step * size + step] == 0.0 {
                return false;
            }
            for row in step + 1..size {
                let factor = a[row * size + step] / a[step * size + step];
                subtract_row(a, size, [step, row], factor);
                subtract_row(x, width, [step, row], factor);
            }
        }
        for step in (0..size).rev() {
            x[step * width..][..width].iter_mut().for_each(|value| *value /= a[step * size + step]);
            (0..step).for_each(|row| subtract_row(x, width, [step, row], a[row * size + step]));
        }
        true
    }
}

impl Task for Solve {
    fn extent(&self) -> Extent {
        let [count, size, width] = self.sizes;
        Extent { scratch_bytes: self.scratch.bytes, ..Extent::new(count, (size * size).saturating_mul(size + width)) }
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        let ([a, b, output], [_, size, width]) = (&self.tensors, self.sizes);
        for unit in units {
            // SAFETY: the caller's promise.
            let solved = unsafe {
                let (copy, x) =
                    (worker.scratch_slice(self.copy, size * size), output.run_mut(worker, unit, size * width));
                copy.copy_from_slice(a.run(worker, unit, size * size));
                x.copy_from_slice(b.run(worker, unit, size * width));
                self.solve(copy, x)
            };
            if !solved {
                worker.failure.get_or_init(|| error!(Input, "the matrix is singular").at(&self.origin));
            }
        }
    }
}

/// Units are matrices.
pub(super) struct Cholesky {
    tensors: [Dense; 2],
    count: usize,
    size: usize,
    origin: Arc<str>,
}

impl Cholesky {
    pub fn new(site: &Site) -> Self {
        let [count, size, _] = matrices(site);
        Self { tensors: [site.dense_input(0), site.dense_output()], count, size, origin: Arc::clone(&site.step.origin) }
    }
}

impl Task for Cholesky {
    fn extent(&self) -> Extent {
        Extent::new(self.count, self.size.saturating_pow(3))
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        let ([input, output], size) = (&self.tensors, self.size);
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        for unit in units {
            // SAFETY: the caller's promise.
            let (a, lower) =
                unsafe { (input.run::<f64>(worker, unit, size * size), output.run_mut(worker, unit, size * size)) };
            for (index, given) in a.chunks_exact(size).enumerate() {
                let (done, row) = lower[..(index + 1) * size].split_at_mut(index * size);
                for (column, above) in done.chunks_exact(size).enumerate() {
                    row[column] = (given[column] - dot(&row[..column], above)) / above[column];
                }
                let square = given[index] - dot(&row[..index], row);
                if square <= 0.0 || square.is_nan() {
                    worker
                        .failure
                        .get_or_init(|| error!(Input, "the matrix is not positive definite").at(&self.origin));
                }
                row[index] = square.sqrt();
                row[index + 1..].fill(0.0);
            }
        }
    }
}

/// Units are rows of the output.
pub(super) struct SparseMatMul {
    /// The row starts, the columns, the values and the dense matrix.
    inputs: [Dense; 4],
    output: Dense,
    rows: usize,
    width: usize,
    entries: usize,
}

impl SparseMatMul {
    pub fn new(site: &Site) -> Self {
        let ([_, rows, width], inputs) = (matrices(site), [0, 1, 2, 3].map(|index| site.dense_input(index)));
        Self { inputs, output: site.dense_output(), rows, width, entries: site.input_shape(1)[0] }
    }
}

impl Task for SparseMatMul {
    fn extent(&self) -> Extent {
        Extent::new(self.rows, (1 + self.entries / self.rows) * (8 + self.width / 2))
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        let [starts, columns, values, x] = &self.inputs;
        // SAFETY: the caller's promise; inference checked the indices.
        unsafe {
            let (starts, columns) =
                (starts.run::<i32>(worker, 0, self.rows + 1), columns.run::<i32>(worker, 0, self.entries));
            let values = values.run::<f32>(worker, 0, self.entries);
            for row in units {
                let sums = self.output.run_mut::<f32>(worker, row, self.width);
                sums.fill(0.0);
                for entry in starts[row] as usize..starts[row + 1] as usize {
                    let x = x.run::<f32>(worker, columns[entry] as usize, self.width);
                    sums.iter_mut().zip(x).for_each(|(sum, x)| *sum += values[entry] * x);
                }
            }
        }
    }
}
