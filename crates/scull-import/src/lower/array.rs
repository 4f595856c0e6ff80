//! Tensor arrays, as ordinary tensors that branches and loops can carry.

use scull_ir::{Binary, DType, Dim, Op, PadMode, Range, ReduceKind, Relation, Result, Shape, ValueId, ensure};

use super::Builder;

/// Tensors of one type and rank.
#[derive(Clone, Copy)]
pub struct Array {
    /// `[length, ..]`: the elements, padded to one shape.
    pub data: ValueId,
    /// `[length, rank]` in i64: each element's own shape.
    pub sizes: ValueId,
    /// Bit `i` is set if the elements may differ in their axis `i`. The others need no look at `sizes`.
    pub ragged: u64,
}

impl Array {
    fn is_ragged(self, axis: usize) -> bool {
        self.ragged >> axis & 1 == 1
    }
}

impl Builder {
    pub fn array_length(&self, array: Array) -> Dim {
        self.graph[array.data].shape[0]
    }

    /// Writing past the end lengthens the array.
    pub fn array_write(&mut self, array: Option<Array>, index: Dim, x: ValueId) -> Result<Array> {
        self.graph.require(index, Relation::AtLeast, Dim::ZERO, "an array's index")?;
        let own = self.shape(x);
        let (row, sizes) = (self.unsqueeze(x, &[0])?, self.tensor_of(DType::I64, &[1, own.len()], own.clone())?);
        let array = match array.filter(|&array| self.array_length(array) != Dim::ZERO) {
            Some(array) => array,
            None => self.array_range(Array { data: row, sizes, ragged: 0 }, Dim::ZERO, Dim::ZERO)?,
        };
        let (mut shape, mut ragged) = (self.shape(array.data), array.ragged);
        let alike = shape.len() == own.len() + 1 && self.dtype(array.data) == self.dtype(x);
        ensure!(alike, Unsupported, "an array's elements must have one type and rank");
        for (axis, (size, &own)) in shape[1..].iter_mut().zip(&own).enumerate() {
            ragged |= u64::from(*size != own) << axis;
            *size = self.graph.dims.max(*size, own);
        }
        let data = self.put_row(array.data, index, row, &shape[1..])?;
        Ok(Array { data, sizes: self.put_row(array.sizes, index, sizes, &[own.len().into()])?, ragged })
    }

    fn put_row(&mut self, rows: ValueId, index: Dim, row: ValueId, shape: &[Dim]) -> Result<ValueId> {
        let (count, row) = (self.shape(rows)[0], self.padded_to(row, Dim::ONE, shape)?);
        if index == count {
            let rows = self.padded_to(rows, count, shape)?;
            return self.concat(&[rows, row], 0);
        }
        let needed = self.graph.dims.add(index, Dim::ONE);
        let count = self.graph.dims.max(count, needed);
        let (rows, index) = (self.padded_to(rows, count, shape)?, self.tensor_of(DType::I64, &[1], vec![index])?);
        self.scatter_rows(rows, index, row, None)
    }

    fn padded_to(&mut self, x: ValueId, rows: Dim, row: &[Dim]) -> Result<ValueId> {
        let shape = [&[rows], row].concat();
        if shape == self.shape(x) {
            return Ok(x);
        }
        let pads = shape.iter().zip(self.shape(x)).map(|(&size, own)| (Dim::ZERO, self.graph.dims.sub(size, own)));
        let op = Op::Pad { pads: pads.collect(), mode: PadMode::Constant(0.0) };
        let padded = self.add(op, &[x])?;
        self.reshape(padded, shape)
    }

    /// `index` is an integer of one element, and may count from the end.
    pub fn array_read(&mut self, array: Array, index: ValueId) -> Result<ValueId> {
        let index = self.reshape(index, Shape::new())?;
        let element = self.gather(array.data, index, 0)?;
        if array.ragged == 0 {
            return Ok(element);
        }
        let own = self.gather(array.sizes, index, 0)?;
        let sizes = self.sizes(own)?.into_iter().zip(self.shape(element)).enumerate();
        let ranges = sizes.map(|(axis, (own, padded))| Range::all(if array.is_ragged(axis) { own } else { padded }));
        self.take_ranges(element, ranges.collect())
    }

    pub fn array_range(&mut self, array: Array, start: Dim, length: Dim) -> Result<Array> {
        let (data, sizes) =
            (self.take_range(array.data, 0, start, length)?, self.take_range(array.sizes, 0, start, length)?);
        Ok(Array { data, sizes, ..array })
    }

    /// The elements as `[length, ..]`. They must agree in every axis but `free`, which keeps its padding.
    pub fn array_stack(&mut self, array: Array, free: Option<usize>) -> Result<ValueId> {
        self.graph.require(self.array_length(array), Relation::AtLeast, Dim::ONE, "the length of a joined array")?;
        let mut shape = self.shape(array.data);
        let rank = shape.len() - 1;
        let doubtful: Vec<usize> = (0..rank).filter(|&axis| array.is_ragged(axis) && Some(axis) != free).collect();
        if !doubtful.is_empty() {
            let least = self.reduce(ReduceKind::Min, array.sizes, &[0], false)?;
            let most = self.reduce(ReduceKind::Max, array.sizes, &[0], false)?;
            let both = self.concat(&[least, most], 0)?;
            let both = self.sizes(both)?;
            for axis in doubtful {
                self.graph.require(
                    both[axis],
                    Relation::Equal,
                    both[rank + axis],
                    "the sizes of an array's elements",
                )?;
                shape[axis + 1] = both[axis];
            }
        }
        self.take_ranges(array.data, shape.into_iter().map(Range::all).collect())
    }

    pub fn array_concat(&mut self, array: Array, axis: usize) -> Result<ValueId> {
        let stacked = self.array_stack(array, Some(axis))?;
        let beside = self.move_axis(stacked, 0, axis)?;
        let joined = self.flatten(beside, axis, axis + 2)?;
        if !array.is_ragged(axis) {
            return Ok(joined);
        }
        let positions = self.add(Op::Iota(self.shape(stacked)[axis + 1]), &[])?;
        let own = self.take_one(array.sizes, 1, axis.into())?;
        let real = self.binary(Binary::Less, positions, own)?;
        let kept = self.true_positions(real)?;
        self.gather(joined, kept, axis)
    }
}
