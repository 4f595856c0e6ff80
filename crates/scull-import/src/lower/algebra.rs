//! Linear systems, factors and sparse products.

use scull_ir::{Binary, DType, Dim, Op, Relation, Result, Shape, Tensor, ValueId, bail, ensure};

use super::Builder;

/// Bounds the memory that a sparse matrix's row starts take, however few entries the file holds.
const MAX_SPARSE_ROWS: usize = 1 << 26;

impl Builder {
    /// The `x` of `a x = b`, for matrices whose leading axes broadcast. It is computed in f64 at every precision.
    pub fn solve(&mut self, a: ValueId, b: ValueId) -> Result<ValueId> {
        ensure!(self.rank(a).min(self.rank(b)) >= 2, Model, "a linear system needs operands of rank 2 or more");
        let (dtype, mut sides) = (self.dtype(a), self.broadcast(&[a, b], 2)?);
        let [left, right] = [0, 1].map(|side| self.shape(sides[side]));
        let sizes = left.iter().zip(&right).take(left.len() - 2);
        let batch = sizes.map(|(&a, &b)| self.broadcast_size(a, b)).collect::<Result<Shape>>()?;
        for (side, shape) in sides.iter_mut().zip([left, right]) {
            let wide = self.cast(*side, DType::F64)?;
            *side = self.expand(wide, [&batch[..], &shape[batch.len()..]].concat())?;
        }
        let x = self.add(Op::Solve, &sides)?;
        self.cast(x, dtype)
    }

    pub fn inverse(&mut self, a: ValueId) -> Result<ValueId> {
        let [.., rows, columns] = self.shape(a)[..] else { bail!(Model, "only matrices have an inverse") };
        let diagonals = self.diagonals(rows, columns)?;
        let identity = self.binary_with(Binary::Equal, diagonals, 0.0)?;
        self.solve(a, identity)
    }

    /// The lower triangular factor, from the lower triangle. It is computed in f64 at every precision.
    pub fn cholesky(&mut self, a: ValueId) -> Result<ValueId> {
        let wide = self.cast(a, DType::F64)?;
        let factor = self.add(Op::Cholesky, &[wide])?;
        self.cast(factor, self.dtype(a))
    }

    /// A constant matrix, given as entries `(row, column, value)` in any order, times the f32 `x [.., K, N]`.
    pub fn sparse_matmul(
        &mut self,
        [rows, columns]: [usize; 2],
        mut entries: Vec<(usize, usize, f32)>,
        x: ValueId,
    ) -> Result<ValueId> {
        let small = rows <= MAX_SPARSE_ROWS && i32::try_from(columns.max(entries.len())).is_ok();
        ensure!(small, Unsupported, "a sparse matrix of {rows} by {columns} is too large");
        let inside = entries.iter().all(|&(row, column, _)| row < rows && column < columns);
        ensure!(inside, Model, "a sparse matrix has an entry outside its {rows} by {columns}");
        ensure!(self.rank(x) >= 2, Model, "a sparse product needs an operand of rank 2 or more");
        entries.sort_by_key(|&(row, column, _)| (row, column));
        let starts: Vec<i32> = (0..=rows).map(|row| entries.partition_point(|entry| entry.0 < row) as i32).collect();
        let (indices, values): (Vec<i32>, Vec<f32>) = entries.iter().map(|entry| (entry.1 as i32, entry.2)).unzip();
        let depth = self.rank(x) - 2;
        let x = self.move_axis(x, depth, 0)?;
        let mut shape = self.shape(x);
        self.graph.require(shape[0], Relation::Equal, columns.into(), "the inner sizes of a matrix product")?;
        let inputs = [
            self.constant(Tensor::from_slice(&[rows + 1], &starts)?)?,
            self.constant(Tensor::from_slice(&[entries.len()], &indices)?)?,
            self.constant(Tensor::from_slice(&[entries.len()], &values)?)?,
            self.as_matrix(x, 1)?,
        ];
        let product = self.add(Op::SparseMatMul, &inputs)?;
        shape[0] = Dim::from(rows);
        let product = self.reshape(product, shape)?;
        self.move_axis(product, 0, depth)
    }
}
