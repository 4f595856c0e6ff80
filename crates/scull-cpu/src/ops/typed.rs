//! Operators on integers, booleans and wide floats, an element at a time. In real models these tensors are small.

use std::ops::Range;

use scull_ir::{Dim, Op};

use super::Site;
use super::index::Dense;
use crate::epilogue::Argument;
use crate::number::Number;
use crate::task::{Extent, Task, Worker, segments};

/// Roughly the vector instructions that one element is worth.
const ELEMENT_COST: usize = 30;

/// Units are elements.
pub(super) struct Elementwise {
    op: Op,
    arguments: Vec<Argument>,
    output: Dense,
    rows: usize,
    columns: usize,
}

impl Elementwise {
    pub fn new(site: &Site, op: &Op) -> Self {
        let (view, sizes) = (&site.step.output, site.sizes);
        let arguments = site.step.operands.iter().map(|operand| Argument::new(operand, sizes)).collect();
        let (rows, columns) = (view.rows(sizes), sizes.size(view.columns()));
        Self { op: op.clone(), arguments, output: site.dense_output(), rows, columns }
    }
}

impl Task for Elementwise {
    fn extent(&self) -> Extent {
        Extent::new(self.rows * self.columns, ELEMENT_COST)
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        for (row, columns) in segments(units, self.columns) {
            let mut starts = [std::ptr::null(); 3];
            starts
                .iter_mut()
                .zip(&self.arguments)
                .for_each(|(start, argument)| *start = argument.locate(worker, row).0);
            let output = self.output.at(worker, row * self.columns);
            for column in columns {
                let read = |index: usize| {
                    let Argument { dtype, per_column, .. } = self.arguments[index];
                    // SAFETY: the caller's promise.
                    unsafe { Number::read(dtype, starts[index], if per_column { column } else { 0 }) }
                };
                let result = match self.op {
                    Op::Unary(function) => read(0).unary(function),
                    Op::Binary(function) => read(0).binary(function, read(1)),
                    Op::Select => read(if read(0).is_true() { 1 } else { 2 }),
                    _ => read(0),
                };
                // SAFETY: the caller's promise.
                unsafe { result.write(self.output.dtype, output, column) };
            }
        }
    }
}

/// Searches the middle of `[outer, length, inner]`. Units are results.
pub(super) struct ArgReduce {
    largest: bool,
    sizes: [usize; 3],
    input: Dense,
    output: Dense,
}

impl ArgReduce {
    pub fn new(site: &Site, largest: bool, axis: usize) -> Self {
        let shape = site.input_shape(0);
        let sizes = [0..axis, axis..axis + 1, axis + 1..shape.len()].map(|axes| shape[axes].iter().product());
        Self { largest, sizes, input: site.dense_input(0), output: site.dense_output() }
    }

    /// The first extreme, or the first NaN.
    fn search<T: PartialOrd + Copy>(&self, read: impl Fn(usize) -> T) -> usize {
        let (mut best, mut position) = (read(0), 0);
        for index in 0..self.sizes[1] {
            let value = read(index * self.sizes[2]);
            match value.partial_cmp(&best) {
                None => return index,
                Some(order) if order.is_ne() && order.is_gt() == self.largest => (best, position) = (value, index),
                Some(_) => {}
            }
        }
        position
    }
}

impl Task for ArgReduce {
    fn extent(&self) -> Extent {
        Extent::new(self.sizes[0] * self.sizes[2], 4 * self.sizes[1])
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        let [_, length, inner] = self.sizes;
        for unit in units {
            let start = self.input.at(worker, unit / inner * length * inner + unit % inner);
            // SAFETY: the caller's promise.
            unsafe {
                let position = match self.input.dtype {
                    scull_ir::DType::F32 => self.search(|index| *start.cast::<f32>().add(index)),
                    dtype => self.search(|index| Number::read(dtype, start, index)),
                };
                *self.output.at(worker, unit).cast::<i64>() = position as i64;
            }
        }
    }
}

/// A vector of i64 that is known once the shape is. Units are elements.
pub(super) struct Integers {
    /// `None` counts up from zero.
    values: Option<Vec<i64>>,
    length: usize,
    output: Dense,
}

impl Integers {
    pub fn new(site: &Site, values: Option<&[Dim]>) -> Self {
        let values = values.map(|values| values.iter().map(|&value| site.sizes.get(value)).collect());
        Self { values, length: site.sizes.size(site.step.output.columns()), output: site.dense_output() }
    }
}

impl Task for Integers {
    fn extent(&self) -> Extent {
        Extent::new(self.length, 2)
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        let output = self.output.at(worker, 0).cast::<i64>();
        for unit in units {
            // SAFETY: the caller's promise.
            unsafe { *output.add(unit) = self.values.as_ref().map_or(unit as i64, |values| values[unit]) };
        }
    }
}
