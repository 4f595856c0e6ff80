//! Determinants, by a loop of Gaussian elimination with partial pivoting.

use scull_ir::Binary::{Div, Equal, Less, Mul, Rem, Sub};
use scull_ir::{DType, Op, ReduceKind, Relation, Result, Unary, ValueId, bail};

use super::Builder;

impl Builder {
    pub fn determinant(&mut self, x: ValueId) -> Result<ValueId> {
        let shape = self.shape(x);
        let [ref batch @ .., rows, columns] = shape[..] else { bail!(Model, "only matrices have a determinant") };
        self.graph.require(rows, Relation::Equal, columns, "the sides of a square matrix")?;
        let (matrices, one) = (self.flatten(x, 0, batch.len())?, self.scalar(DType::F64, 1.0)?);
        let (matrices, count) = (self.cast(matrices, DType::F64)?, self.shape(matrices)[0]);
        let states = [matrices, self.fill(one, vec![count, rows])?, self.fill(one, vec![count])?];
        let steps = self.counting(DType::I64, rows)?;
        let results = self.scan((&states, 0), &[steps], &[], &mut |b, states, step, _| b.eliminate(states, step[0]))?;
        let products = self.reshape(results[2], batch.to_vec())?;
        self.cast(products, self.dtype(x))
    }

    /// The states are the matrices, a 1 for each row that has not been a pivot yet, and the products so far. Rows are
    /// never swapped: a pivot's sign changes once for each free row above it.
    fn eliminate(&mut self, states: &[ValueId], step: ValueId) -> Result<Vec<ValueId>> {
        let (matrices, free, shape) = (states[0], states[1], self.shape(states[0]));
        let (column, zero) = (self.gather(matrices, step, 2)?, self.scalar(DType::F64, 0.0)?);
        let magnitudes = self.unary(Unary::Abs, column)?;
        let (eligible, never) = (self.cast(free, DType::Bool)?, self.scalar(DType::F64, -1.0)?);
        let merits = self.select(eligible, magnitudes, never)?;
        let (chosen, rows) = (self.arg_reduce(merits, true, 1, true)?, self.counting(DType::I64, shape[1])?);
        let (above, taken) = (self.binary(Less, rows, chosen)?, self.binary(Equal, rows, chosen)?);
        let passed = self.select(above, free, zero)?;
        let swaps = self.reduce(ReduceKind::Sum, passed, &[1], true)?;
        let parity = self.binary_with(Rem, swaps, 2.0)?;
        let (sign, pivot) =
            (self.affine(parity, -2.0, 1.0)?, self.add(Op::GatherElements { axis: 1 }, &[column, chosen])?);
        let factor = self.binary(Mul, pivot, sign)?;
        let (factor, divisor) = (self.squeeze(factor, &[1])?, self.unless_zero(pivot, 1.0)?);
        let (ratios, row) = (self.binary(Div, column, divisor)?, self.gather_nd(matrices, chosen, 1)?);
        let (ratios, row) = (self.align(ratios, 0, 3)?, self.unsqueeze(row, &[1])?);
        let removed = self.binary(Mul, ratios, row)?;
        Ok(vec![
            self.binary(Sub, matrices, removed)?,
            self.select(taken, zero, free)?,
            self.binary(Mul, states[2], factor)?,
        ])
    }
}
