//! Sorting, running totals and scattering, along any axis.

use scull_ir::{Binary, DType, Dim, Op, PadMode, Relation, Result, ValueId, bail, ensure};

use super::Builder;

impl Builder {
    /// The first `count` values along an axis in sorted order, and their i64 indices. Ties keep their order.
    pub fn top_k(&mut self, x: ValueId, axis: usize, count: Dim, descending: bool) -> Result<[ValueId; 2]> {
        let last = self.rank(x) - 1;
        let rows = self.move_axis(x, axis, last)?;
        let indices = self.add(Op::ArgSort { descending, count }, &[rows])?;
        let values = self.add(Op::GatherElements { axis: last }, &[rows, indices])?;
        Ok([self.move_axis(values, last, axis)?, self.move_axis(indices, last, axis)?])
    }

    /// Running totals by `Add`, `Mul`, `Min` or `Max`. `exclusive` leaves each element out of its own sum or product.
    pub fn accumulate(
        &mut self,
        function: Binary,
        x: ValueId,
        axis: usize,
        exclusive: bool,
        reverse: bool,
    ) -> Result<ValueId> {
        let (last, length) = (self.rank(x) - 1, self.shape(x)[axis]);
        let flipped: &[usize] = if reverse { &[last] } else { &[] };
        let rows = self.move_axis(x, axis, last)?;
        let mut rows = self.flip(rows, flipped)?;
        if exclusive {
            let mut pads = vec![(Dim::ZERO, Dim::ZERO); last + 1];
            pads[last].0 = Dim::ONE;
            rows = self.add(Op::Pad { pads, mode: PadMode::Constant((function == Binary::Mul).into()) }, &[rows])?;
            rows = self.take_range(rows, last, Dim::ZERO, length)?;
        }
        let totals = self.add(Op::Accumulate(function), &[rows])?;
        let totals = self.flip(totals, flipped)?;
        self.move_axis(totals, last, axis)
    }

    pub fn cumulative_sum(&mut self, x: ValueId, axis: usize, exclusive: bool, reverse: bool) -> Result<ValueId> {
        self.accumulate(Binary::Add, x, axis, exclusive, reverse)
    }

    /// Each trip doubles how far back every element has looked.
    pub fn running_log_sum_exp(&mut self, x: ValueId, axis: usize) -> Result<ValueId> {
        let (one, length) = (self.scalar(DType::I64, 1.0)?, self.number(DType::I64, self.shape(x)[axis])?);
        let first = self.binary(Binary::Less, one, length)?;
        let results = self.repeat(first, &[one, x], &[], &mut |b, carried, _| {
            let (distance, sums, length) = (carried[0], carried[1], b.shape(carried[1])[axis]);
            let (places, length) = (b.counting(DType::I64, length)?, b.number(DType::I64, length)?);
            let (sources, early) =
                (b.binary(Binary::Sub, places, distance)?, b.binary(Binary::Less, places, distance)?);
            let (earlier, early) = (b.gather(sums, sources, axis)?, b.align(early, axis, b.rank(sums))?);
            let (joined, distance) = (b.log_add_exp(sums, earlier)?, b.affine(distance, 2.0, 0.0)?);
            Ok(vec![b.binary(Binary::Less, distance, length)?, distance, b.select(early, sums, joined)?])
        })?;
        self.reshape(results[1], self.shape(x))
    }

    /// The reverse of a `Gather` along axis 0: `updates` broadcasts to the indices' shape and then a row's.
    pub fn scatter_rows(
        &mut self,
        x: ValueId,
        indices: ValueId,
        updates: ValueId,
        function: Option<Binary>,
    ) -> Result<ValueId> {
        ensure!(self.rank(x) > 0, Model, "a scalar has no rows to update");
        let (shape, index_shape) = (self.shape(x), self.shape(indices));
        let updates = self.expand(updates, [&index_shape[..], &shape[1..]].concat())?;
        let [count, columns] = [&index_shape[..], &shape[1..]].map(|sizes| self.graph.dims.product(sizes));
        let indices = self.cast(indices, DType::I64)?;
        let inputs = [
            self.reshape(x, vec![shape[0], columns])?,
            self.reshape(indices, vec![count])?,
            self.reshape(updates, vec![count, columns])?,
        ];
        let result = self.add(Op::Scatter(function), &inputs)?;
        self.reshape(result, shape)
    }

    /// The reverse of a `Gather` of a vector of indices: `updates` broadcasts to what that gives.
    pub fn scatter_along(
        &mut self,
        x: ValueId,
        axis: usize,
        [indices, updates]: [ValueId; 2],
        function: Option<Binary>,
    ) -> Result<ValueId> {
        let (shape, [count]) = (self.shape(x), &self.shape(indices)[..]) else {
            bail!(Model, "expected a vector of indices")
        };
        let updates = self.expand(updates, [&shape[..axis], &[*count], &shape[axis + 1..]].concat())?;
        let outer = self.graph.dims.product(&shape[..axis]);
        let (outer, inner) = (self.positions(DType::I64, outer, 0, 2)?, self.resolved(indices, shape[axis])?);
        let offsets = self.offset(outer, shape[axis], inner)?;
        let [offsets, rows] = [self.flatten(offsets, 0, 2)?, self.flatten(x, 0, axis + 1)?];
        let updates = self.flatten(updates, 0, axis + 1)?;
        let result = self.scatter_rows(rows, offsets, updates, function)?;
        self.reshape(result, shape)
    }

    /// The reverse of [`Self::gather_nd`] with no batch axes.
    pub fn scatter_nd(
        &mut self,
        x: ValueId,
        indices: ValueId,
        updates: ValueId,
        function: Option<Binary>,
    ) -> Result<ValueId> {
        let (offsets, addressed) = self.addressed_rows(x, indices, 0)?;
        let rows = self.flatten(x, 0, addressed)?;
        let result = self.scatter_rows(rows, offsets, updates, function)?;
        self.reshape(result, self.shape(x))
    }

    /// The reverse of `GatherElements`: `updates` broadcasts to the indices' shape.
    pub fn scatter_elements(
        &mut self,
        x: ValueId,
        [indices, updates]: [ValueId; 2],
        axis: usize,
        function: Option<Binary>,
    ) -> Result<ValueId> {
        let (shape, index_shape) = (self.shape(x), self.shape(indices));
        let (rank, found) = (shape.len(), index_shape.len());
        ensure!(rank == found, Model, "expected indices of rank {rank}, found {found}");
        let mut offsets = self.scalar(DType::I64, 0.0)?;
        for (own, (&size, &count)) in shape.iter().zip(&index_shape).enumerate() {
            let positions = if own == axis {
                self.resolved(indices, size)?
            } else {
                self.graph.require(size, Relation::AtLeast, count, "the updated tensor's size")?;
                let positions = self.add(Op::Iota(count), &[])?;
                self.align(positions, own, rank)?
            };
            offsets = if own == 0 { positions } else { self.offset(offsets, size, positions)? };
        }
        let elements = self.flatten(x, 0, rank)?;
        let result = self.scatter_rows(elements, offsets, updates, function)?;
        self.reshape(result, shape)
    }
}
