//! Operators on integers, booleans and wide floats. The common types and functions have loops of their own.

use std::ops::Range;

use scull_ir::{Binary, DType, Dim, Op, Unary};

use super::Site;
use super::peak::first_extreme;
use crate::task::epilogue::Argument;
use crate::task::{Dense, Extent, Task, Worker};
use crate::vector::number::{Number, specialise};

/// Roughly the vector instructions that one element is worth.
const ELEMENT_COST: usize = 4;

/// Columns in a slice.
const SLICE: usize = 4096;

/// Units are rows.
pub(super) struct Elementwise {
    op: Op,
    arguments: Vec<Argument>,
    output: Dense,
    rows: usize,
    columns: usize,
}

/// An argument's first element in a block, and the elements from one row and from one column to the next.
#[derive(Clone, Copy)]
struct Source {
    start: *const u8,
    strides: [usize; 2],
}

/// Rows over which every argument is evenly spaced.
struct Block {
    sources: [Source; 3],
    output: *mut u8,
    pitch: usize,
    rows: usize,
    columns: Range<usize>,
}

/// Stores `$result` as a `$dtype` for each element of a block. `$read!(index, dtype)` gives an argument there.
macro_rules! each {
    ($block:expr, $dtype:expr, |$read:ident| $result:expr) => {{
        let Block { sources, output, pitch, rows, ref columns } = *$block;
        for row in 0..rows {
            for column in columns.clone() {
                macro_rules! $read {
                    ($index:expr, $own:expr) => {{
                        let Source { start, strides } = sources[$index];
                        Number::read($own, start, row * strides[0] + column * strides[1])
                    }};
                }
                // SAFETY: the block lies inside every argument and the output.
                unsafe { $result.write($dtype, output, row * pitch + column) };
            }
        }
    }};
}

/// As [`specialise`], for the types of masks, indices and activations.
macro_rules! by_type {
    ($name:ident, $body:expr) => {
        specialise!($name, [DType::F32, DType::I64, DType::I32, DType::Bool], $body)
    };
}

impl Block {
    unsafe fn unary(&self, function: Unary, from: DType, to: DType) {
        match (function, from) {
            (Unary::Not, DType::Bool) => each!(self, DType::Bool, |read| read!(0, DType::Bool).unary(Unary::Not)),
            _ => by_type!(from, each!(self, to, |read| read!(0, from).unary(function))),
        }
    }

    unsafe fn binary(&self, function: Binary, dtype: DType) {
        use Binary::{Add, And, Div, Equal, Less, LessOrEqual, Max, Min, Mul, Or, Rem, Sub};
        by_type!(
            dtype,
            specialise!(function, [Add, Sub, Mul, Div, Rem, Min, Max, Equal, Less, LessOrEqual, And, Or], {
                let to = if function.gives_boolean() { DType::Bool } else { dtype };
                each!(self, to, |read| read!(0, dtype).binary(function, read!(1, dtype)))
            })
        );
    }

    unsafe fn select(&self, dtype: DType) {
        by_type!(
            dtype,
            each!(self, dtype, |read| {
                std::hint::select_unpredictable(read!(0, DType::Bool).is_true(), read!(1, dtype), read!(2, dtype))
            })
        );
    }

    unsafe fn cast(&self, from: DType, to: DType) {
        by_type!(from, by_type!(to, each!(self, to, |read| read!(0, from))));
    }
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
        Extent { slices: self.columns.div_ceil(SLICE), ..Extent::new(self.rows, ELEMENT_COST * self.columns) }
    }

    unsafe fn run(&self, mut units: Range<usize>, slices: Range<usize>, worker: &Worker) {
        let (from, to) = (self.arguments[0].dtype, self.output.dtype);
        while !units.is_empty() {
            let mut block = Block {
                sources: [Source { start: std::ptr::null(), strides: [0; 2] }; 3],
                output: self.output.at(worker, units.start * self.columns),
                pitch: self.columns,
                rows: units.len(),
                columns: slices.start * SLICE..self.columns.min(slices.end * SLICE),
            };
            for (source, argument) in block.sources.iter_mut().zip(&self.arguments) {
                let (start, pitch, rows) = argument.locate(worker, units.start);
                *source = Source { start, strides: [pitch, argument.per_column.into()] };
                block.rows = block.rows.min(rows);
            }
            // SAFETY: the caller's promise.
            unsafe {
                match self.op {
                    Op::Unary(function) => block.unary(function, from, to),
                    Op::Binary(function) => block.binary(function, from),
                    Op::Select => block.select(to),
                    _ => block.cast(from, to),
                }
            }
            units.start += block.rows;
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
                    DType::F32 if inner == 1 => {
                        first_extreme(std::slice::from_raw_parts(start.cast(), length), self.largest)
                    }
                    DType::F32 => self.search(|index| *start.cast::<f32>().add(index)),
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
