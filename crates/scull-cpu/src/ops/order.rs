//! Operators whose result depends on the order of elements of any type: sorting, running totals and scattering.

use std::ops::Range;
use std::sync::Arc;

use scull_ir::{Binary, DType};

use super::Site;
use super::index::{Dense, checked_index};
use crate::number::Number;
use crate::task::{Area, Extent, Scratch, Task, Worker};

/// An integer that sorts as the float does, with both zeros equal and NaN last.
pub(super) fn float_key(value: f64) -> u64 {
    let bits = (value + 0.0).to_bits();
    if value.is_nan() { u64::MAX } else { bits ^ ((bits as i64 >> 63) as u64 | 1 << 63) }
}

/// The entries `[key, index]` with the `count` least keys, in order. Indices must rise, and `room` must be longer than
/// `count` or hold every entry. With twice the room the work is linear, and most entries cost one comparison.
pub(super) fn least(entries: impl Iterator<Item = [u64; 2]>, count: usize, room: &mut [[u64; 2]]) -> &[[u64; 2]] {
    let order = |&[key, index]: &[u64; 2]| u128::from(key) << 64 | u128::from(index);
    let (mut filled, mut bar) = (0, None);
    for entry in entries {
        if bar.is_some_and(|bar| entry[0] >= bar) {
            continue;
        }
        if filled == room.len() {
            (bar, filled) = (Some(room.select_nth_unstable_by_key(count, order).1[0]), count);
        }
        room[filled] = entry;
        filled += 1;
    }
    room[..filled].sort_unstable_by_key(order);
    &room[..filled.min(count)]
}

/// Units are rows.
pub(super) struct ArgSort {
    tensors: [Dense; 2],
    descending: bool,
    rows: usize,
    length: usize,
    count: usize,
    room: Area,
    scratch: Scratch,
}

impl ArgSort {
    pub fn new(site: &Site, descending: bool) -> Self {
        let [length, count] = [&site.step.inputs[0], &site.step.output].map(|view| site.sizes.size(view.columns()));
        let mut scratch = Scratch::default();
        let room = scratch.reserve::<[u64; 2]>(&[length.min(2 * count)]);
        let (tensors, rows) = ([site.dense_input(0), site.dense_output()], site.step.output.rows(site.sizes));
        Self { tensors, descending, rows, length, count, room, scratch }
    }
}

impl Task for ArgSort {
    fn extent(&self) -> Extent {
        Extent { scratch_bytes: self.scratch.bytes, ..Extent::new(self.rows, 6 * self.length + 200 * self.count) }
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        let ([input, output], flip) = (&self.tensors, if self.descending { u64::MAX } else { 0 });
        let entry = |index: usize, key: u64| [key ^ flip, index as u64];
        for row in units {
            // SAFETY: the caller's promise.
            unsafe {
                let room = worker.scratch_slice(self.room, self.length.min(2 * self.count));
                let key = |index| match Number::read(input.dtype, input.at(worker, row * self.length), index) {
                    Number::Float(value) => float_key(value),
                    Number::Integer(value) if input.dtype == DType::U64 => value as u64,
                    Number::Integer(value) => value as u64 ^ 1 << 63,
                };
                let sorted = if input.dtype == DType::F32 {
                    let values = input.run::<f32>(worker, row, self.length).iter().enumerate();
                    least(values.map(|(index, &value)| entry(index, float_key(value.into()))), self.count, room)
                } else {
                    least((0..self.length).map(|index| entry(index, key(index))), self.count, room)
                };
                output
                    .run_mut::<u64>(worker, row, self.count)
                    .iter_mut()
                    .zip(sorted)
                    .for_each(|(to, from)| *to = from[1]);
            }
        }
    }
}

/// Units are rows.
pub(super) struct Accumulate {
    tensors: [Dense; 2],
    function: Binary,
    rows: usize,
    length: usize,
}

impl Accumulate {
    pub fn new(site: &Site, function: Binary) -> Self {
        let (rows, length) = (site.step.output.rows(site.sizes), site.sizes.size(site.step.output.columns()));
        Self { tensors: [site.dense_input(0), site.dense_output()], function, rows, length }
    }
}

impl Task for Accumulate {
    fn extent(&self) -> Extent {
        Extent::new(self.rows, 30 * self.length)
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        let dtype = self.tensors[0].dtype;
        for row in units {
            let ([from, to], mut total) = (self.tensors.map(|tensor| tensor.at(worker, row * self.length)), None);
            for index in 0..self.length {
                // SAFETY: the caller's promise.
                unsafe {
                    let value = Number::read(dtype, from, index);
                    let next = total.map_or(value, |total: Number| total.binary(self.function, value));
                    total.insert(next).write(dtype, to, index);
                }
            }
        }
    }
}

/// Units are rows of the output. Each thread reads all the indices, and applies the updates of its own rows.
pub(super) struct Scatter {
    /// The data, the indices, the updates and the output.
    tensors: [Dense; 4],
    function: Option<Binary>,
    rows: usize,
    columns: usize,
    updates: usize,
    origin: Arc<str>,
}

impl Scatter {
    pub fn new(site: &Site, function: Option<Binary>) -> Self {
        let (shape, updates) = (site.input_shape(0), site.input_shape(1)[0]);
        let tensors = [site.dense_input(0), site.dense_input(1), site.dense_input(2), site.dense_output()];
        Self { tensors, function, rows: shape[0], columns: shape[1], updates, origin: Arc::clone(&site.step.origin) }
    }
}

impl Task for Scatter {
    fn extent(&self) -> Extent {
        let cost = self.columns.div_ceil(4) * (1 + self.updates / self.rows);
        Extent { slices_setup: 8 * self.updates, ..Extent::new(self.rows, cost) }
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        let [data, indices, updates, output] = &self.tensors;
        let (dtype, row_bytes) = (data.dtype, self.columns * data.dtype.size());
        let row = |tensor: &Dense, row: usize| tensor.at(worker, row * self.columns);
        // SAFETY: the caller's promise; indices are checked, and only this call's rows are written.
        unsafe {
            row(output, units.start).copy_from_nonoverlapping(row(data, units.start), units.len() * row_bytes);
            for (update, &index) in indices.run::<i64>(worker, 0, self.updates).iter().enumerate() {
                let Some(index) = checked_index(index.into(), self.rows, worker, &self.origin) else { return };
                let (from, to) = (row(updates, update), row(output, index));
                match self.function {
                    _ if !units.contains(&index) => {}
                    None => to.copy_from_nonoverlapping(from, row_bytes),
                    Some(function) => (0..self.columns).for_each(|at| {
                        Number::read(dtype, to, at)
                            .binary(function, Number::read(dtype, from, at))
                            .write(dtype, to, at);
                    }),
                }
            }
        }
    }
}
