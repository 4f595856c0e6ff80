//! The distinct slices of a tensor, found by sorting them and comparing neighbours.

use scull_ir::{Binary, DType, Dim, Op, PadMode, ReduceKind, Relation, Result, ValueId};

use super::{Builder, term};

/// Vectors of i64, in which the distinct slices count in ascending order.
pub struct Distinct {
    /// Where each first occurs.
    pub firsts: ValueId,
    /// Which of them each of the tensor's slices is.
    pub inverse: ValueId,
    /// How often each occurs.
    pub counts: ValueId,
}

impl Builder {
    /// Of the slices along an axis. NaN equals itself here.
    pub fn distinct(&mut self, x: ValueId, axis: usize) -> Result<Distinct> {
        let rows = self.move_axis(x, axis, 0)?;
        let rows = self.as_matrix(rows, 1)?;
        let rows = if self.dtype(rows) == DType::Bool { self.cast(rows, DType::U8)? } else { rows };
        let order = self.row_order(rows)?;
        let (sorted, shift) = (self.gather(rows, order, 0)?, [(Dim::ONE, Dim::Fixed(-1)), (Dim::ZERO, Dim::ZERO)]);
        let previous = self.pad(sorted, &shift, PadMode::Constant(0.0))?;
        let differs = term(self.not_equal(sorted, previous)?) & term(previous).equals(previous);
        let differs = self.compute(differs)?;
        let Distinct { firsts, inverse, counts } = self.runs(differs)?;
        let (firsts, inverse) = (self.gather(order, firsts, 0)?, self.scatter_rows(inverse, order, inverse, None)?);
        Ok(Distinct { firsts, inverse, counts })
    }

    /// The runs of equal rows in a matrix, from whether each element differs from the one above it.
    pub fn runs(&mut self, differs: ValueId) -> Result<Distinct> {
        let places = self.counting(DType::I64, self.shape(differs)[0])?;
        let begins = term(self.reduce(ReduceKind::Max, differs, &[1], false)?) | term(places).equals(0.0);
        let begins = self.compute(begins)?;
        let (steps, firsts) = (self.cast(begins, DType::I64)?, self.true_positions(begins)?);
        let ends = self.cumulative_sum(steps, 0, false, false)?;
        let inverse = self.affine(ends, 1.0, -1.0)?;
        let (zeros, one) = (self.binary_with(Binary::Mul, firsts, 0.0)?, self.scalar(DType::I64, 1.0)?);
        Ok(Distinct { firsts, inverse, counts: self.scatter_rows(zeros, inverse, one, Some(Binary::Add))? })
    }

    /// The positions of a vector's elements, least first. Ties keep their order.
    pub fn sorting_order(&mut self, keys: ValueId) -> Result<ValueId> {
        self.add(Op::ArgSort { descending: false, count: self.shape(keys)[0] }, &[keys])
    }

    /// The order of a matrix's rows, found by a stable sort on each column from the last to the first.
    fn row_order(&mut self, rows: ValueId) -> Result<ValueId> {
        let [count, width] = [0, 1].map(|axis| self.shape(rows)[axis]);
        if width == Dim::ONE {
            let keys = self.squeeze(rows, &[1])?;
            return self.sorting_order(keys);
        }
        let (columns, order) = (self.transpose(rows, &[1, 0])?, self.counting(DType::I64, count)?);
        let columns = self.flip(columns, &[0])?;
        let order = self.scan((&[order], 0), &[columns], &[], &mut |b, order, column, _| {
            let keys = b.gather(column[0], order[0], 0)?;
            let moves = b.sorting_order(keys)?;
            Ok(vec![b.gather(order[0], moves, 0)?])
        })?[0];
        self.graph.require(self.shape(order)[0], Relation::Equal, count, "the numbers of rows")?;
        self.reshape(order, vec![count])
    }
}
