//! Copies between any two strided views of one shape.

use std::cmp::Reverse;
use std::ops::Range;

use super::Site;
use crate::kernels::Rows;
use crate::kernels::transpose::{interleave_three, interleave_three_bytes, transpose};
use crate::task::{Extent, Lines, Task, Worker, blocks, segments};

/// Elements along each side of a block of a transpose, few enough for both sides' cache lines to stay put.
const SIDE: usize = 32;

/// Columns in a slice.
const SLICE: usize = 16384;

#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    from: isize,
    to: isize,
}

/// Planes of `rows` by `columns`. Units are the rows of all planes.
pub(super) struct Copy {
    outer: Vec<Axis>,
    /// In a transpose, the axis along which the source is closest to contiguous.
    rows: Axis,
    /// The axis along which the output is.
    columns: Axis,
    element_bytes: usize,
    /// The buffer and offset of the source, then the output.
    starts: [(usize, isize); 2],
    /// Set if units are the output's own rows, of which a line has this many, and the source is no image in a band.
    width: Option<usize>,
}

impl Copy {
    pub fn new(site: &Site) -> Self {
        let (source, output, get) = (&site.step.inputs[0], &site.step.output, |dim| site.sizes.get(dim) as isize);
        let shape = site.shape(output);
        let axis = |(axis, &size): (usize, &usize)| Axis {
            size,
            from: get(source.strides[axis]),
            to: get(output.strides[axis]),
        };
        let mut axes: Vec<Axis> = shape.iter().enumerate().map(axis).filter(|axis| axis.size > 1).collect();
        axes.sort_by_key(|axis| Reverse(axis.to));
        axes.dedup_by(|inner, outer| {
            let nests = outer.from == inner.from * inner.size as isize && outer.to == inner.to * inner.size as isize;
            if nests {
                *outer = Axis { size: outer.size * inner.size, ..*inner };
            }
            nests
        });
        let single = Axis { size: 1, from: 1, to: 1 };
        let columns = axes.pop().unwrap_or(single);
        let nearest = (0..axes.len()).rev().min_by_key(|&index| axes[index].from.abs()).filter(|_| columns.from != 1);
        let position = nearest.or(axes.len().checked_sub(1));
        let in_order = position.is_some_and(|position| position + 1 == axes.len());
        let rows = position.map_or(single, |position| axes.remove(position));
        let streams = in_order && shape.len() == 4 && columns.size == shape[3] && source.row_stride.is_none();
        let starts = [source, output].map(|view| (view.buffer.0, get(view.offset)));
        Self {
            outer: axes,
            rows,
            columns,
            element_bytes: output.dtype.size(),
            starts,
            width: streams.then(|| shape[2]),
        }
    }

    /// Moves elements as integers of their size, with the longer side in the inner loop.
    unsafe fn strided<T: std::marker::Copy>(&self, from: *const u8, to: *mut u8, rows: usize, columns: usize) {
        let (from, to) = (from.cast::<T>(), to.cast::<T>());
        let (mut outer, mut inner) = (Axis { size: rows, ..self.rows }, Axis { size: columns, ..self.columns });
        if columns < SIDE.min(rows) {
            (outer, inner) = (inner, outer);
        }
        let length = SIDE * SIDE / outer.size.min(SIDE);
        for lines in blocks(0..outer.size, SIDE, 1) {
            for run in blocks(0..inner.size, length, 1) {
                for line in lines.clone().map(|line| line as isize) {
                    for index in run.clone().map(|index| index as isize) {
                        // SAFETY: both positions lie inside their views.
                        unsafe {
                            *to.offset(line * outer.to + index * inner.to) =
                                *from.offset(line * outer.from + index * inner.from);
                        }
                    }
                }
            }
        }
    }

    unsafe fn plane(&self, worker: &Worker, from: *const u8, to: *mut u8, rows: usize, columns: usize) {
        let (bytes, is_contiguous) = (self.element_bytes, self.columns.from == 1 && self.columns.to == 1);
        // SAFETY: the plane lies inside both views, which share no element.
        unsafe {
            match bytes {
                _ if is_contiguous && columns * bytes >= 1024 => {
                    for row in (0..rows as isize).map(|row| row * bytes as isize) {
                        to.offset(row * self.rows.to)
                            .copy_from_nonoverlapping(from.offset(row * self.rows.from), columns * bytes);
                    }
                }
                4 if is_contiguous && self.rows.from >= 0 => {
                    let (from, to) =
                        (Rows::new(from.cast(), self.rows.from as usize), Rows::new(to.cast(), self.rows.to as usize));
                    (worker.kernels.copy_rows)(from, to, rows, columns);
                }
                4 if self.rows.from == 1
                    && self.columns.to == 1
                    && self.columns.from >= 0
                    && columns > 2
                    && rows > 3 =>
                {
                    let from = Rows::new(from.cast(), self.columns.from as usize);
                    match (columns, self.rows.to) {
                        (3, 3) => interleave_three(from, to.cast(), rows),
                        (_, pitch) => transpose(from, Rows::new(to.cast(), pitch as usize), columns, rows),
                    }
                }
                1 if (self.rows.from, self.rows.to, self.columns.to, columns) == (1, 3, 1, 3) => {
                    interleave_three_bytes([0, 1, 2].map(|plane| from.offset(plane * self.columns.from)), to, rows)
                }
                1 => self.strided::<u8>(from, to, rows, columns),
                2 => self.strided::<u16>(from, to, rows, columns),
                4 => self.strided::<u32>(from, to, rows, columns),
                _ => self.strided::<u64>(from, to, rows, columns),
            }
        }
    }
}

impl Task for Copy {
    fn extent(&self) -> Extent {
        let units = self.outer.iter().fold(self.rows.size, |units, axis| units * axis.size);
        let cost = if self.columns.from == 1 { 4 + self.columns.size / 2 } else { 2 * self.columns.size };
        Extent { unit_multiple: 16, slices: self.columns.size.div_ceil(SLICE), ..Extent::new(units, cost) }
    }

    unsafe fn run(&self, units: Range<usize>, slices: Range<usize>, worker: &Worker) {
        let columns = slices.start * SLICE..self.columns.size.min(slices.end * SLICE);
        for (mut plane, rows) in segments(units, self.rows.size) {
            let [(source, mut from), (output, mut to)] = self.starts;
            let mut advance = |axis: &Axis, steps: usize| {
                (from, to) = (from + steps as isize * axis.from, to + steps as isize * axis.to)
            };
            advance(&self.rows, rows.start);
            advance(&self.columns, columns.start);
            for axis in self.outer.iter().rev() {
                advance(axis, plane % axis.size);
                plane /= axis.size;
            }
            let [from, to] = [(source, from), (output, to)]
                .map(|(buffer, at)| worker.address(buffer, at as usize * self.element_bytes));
            // SAFETY: the caller's promise.
            unsafe { self.plane(worker, from, to, rows.len(), columns.len()) };
        }
    }

    fn lines(&self) -> Option<Lines> {
        self.width.map(Lines::of_rows)
    }
}
