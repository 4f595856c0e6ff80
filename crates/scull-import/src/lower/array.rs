//! Tensor arrays, as the IR's lists. Each step on one is the host's, and takes a time that hardly grows with its length.

use scull_ir::{DType, Dim, ListOp, Op, Result, Shape, Tensor, ValueId, ensure};

use super::Builder;
use super::control::outline;

/// What a stand-in for a list holds.
#[derive(Clone)]
pub enum Contents {
    Items(Vec<ValueId>),
    /// A tensor cut along an axis, in pieces of one size or else in single elements.
    Pieces {
        whole: ValueId,
        axis: usize,
        size: Option<i64>,
        count: Dim,
    },
    List(ValueId),
    /// An optional that is empty.
    Absent,
}

impl Builder {
    pub fn absent(&mut self) -> Result<ValueId> {
        let value = self.empty_array(DType::F32, &[])?;
        self.contents.insert(value, Contents::Absent);
        Ok(value)
    }

    pub fn is_absent(&self, value: ValueId) -> bool {
        matches!(self.contents.get(&value), Some(Contents::Absent))
    }

    pub fn array_length(&self, array: ValueId) -> Dim {
        self.graph[array].shape[0]
    }

    /// The sizes that all elements have, with a fresh symbol for each that they may not share.
    fn element_shape(&mut self, array: ValueId) -> Shape {
        self.shape_from(&outline(&self.graph[array].shape[2..]), "element")
    }

    /// For elements of this shape.
    pub fn empty_array(&mut self, dtype: DType, element: &[Dim]) -> Result<ValueId> {
        let sizes: Vec<usize> = [0, 0].into_iter().chain(element.iter().map(|size| size.size().unwrap_or(0))).collect();
        Ok(self.graph.constant(Tensor::zeros(dtype, &sizes)?))
    }

    /// Writing past the end lengthens the array.
    pub fn array_write(&mut self, array: Option<ValueId>, index: Dim, x: ValueId) -> Result<ValueId> {
        let own = self.shape(x);
        let array = match array.filter(|&array| self.array_length(array) != Dim::ZERO) {
            Some(array) => array,
            None => self.empty_array(self.dtype(x), &own)?,
        };
        ensure!(self.rank(array) == own.len() + 2, Unsupported, "an array's elements must have one type and rank");
        let shared = self.graph[array].shape[2..].iter().zip(&own).map(|(all, own)| own.fixed().filter(|_| all == own));
        let element = self.shape_from(&shared.collect(), "element");
        self.list_step(ListOp::Write { index, element }, &[array, x])
    }

    /// `index` may count from the end.
    pub fn array_read(&mut self, array: ValueId, index: Dim) -> Result<ValueId> {
        let (index, element) = (self.position(index, self.array_length(array)), self.element_shape(array));
        self.list_step(ListOp::Read { index, element }, &[array])
    }

    pub fn array_range(&mut self, array: ValueId, start: Dim, length: Dim) -> Result<ValueId> {
        self.list_step(ListOp::Range { start, length }, &[array])
    }

    /// The elements joined along an axis or else stacked along a new first one, and their i32 shapes `[length, rank]`.
    pub fn array_join(&mut self, array: ValueId, axis: Option<usize>) -> Result<[ValueId; 2]> {
        let (length, mut output) = (self.array_length(array), self.element_shape(array));
        match axis {
            Some(axis) if output[axis].fixed().is_some() => output[axis] = self.graph.dims.mul(output[axis], length),
            Some(_) => {}
            None => output.insert(0, length),
        }
        let results =
            self.graph.add_node(Op::List(ListOp::Join { axis, output }), &[array], Default::default(), &[])?;
        Ok([results[0], self.cast(results[1], DType::I32)?])
    }

    fn list_step(&mut self, step: ListOp, inputs: &[ValueId]) -> Result<ValueId> {
        self.count_node()?;
        self.graph.add(Op::List(step), inputs)
    }
}
