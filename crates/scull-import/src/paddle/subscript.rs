//! Python's subscripts: reading `x[i, a:b]`, and assigning to it.

use scull_ir::{DType, Dim, Relation, Result, ValueId, ensure};

use super::shape::stored_values;
use super::{Call, Operator, one};
use crate::lower::{self, Bounds, Builder};

const STARTS: &str = "StartsTensor StartsTensorList starts";
const ENDS: &str = "EndsTensor EndsTensorList ends";
const DROPPED: &str = "decrease_axis decrease_axes";

pub const OPERATORS: &[Operator] = &[
    one("slice", "slice strided_slice", "Input starts ends strides", |b, c| slice(b, c, false)),
    one("strided_slice", "", "", |b, c| slice(b, c, true)),
    one("crop_tensor", "crop", "X Shape Offsets", crop),
    one("set_value", "", "", |b, c| set_value(b, c, true)),
    one("", "set_value", "Input starts ends steps", |b, c| set_value(b, c, false)),
    one("", "set_value_with_tensor", "Input ValueTensor starts ends steps", |b, c| set_value(b, c, false)),
];

/// What is taken from one axis.
#[derive(Clone, Copy)]
enum Subscript {
    Range(Bounds),
    /// `x[i]`. The node's end, `i + 1`, means nothing when `i` is -1.
    Index(usize, Dim),
    /// `x[i]` with a vector of one element. It stays a tensor, so that a loop's body is planned once for every `i`.
    Data(usize, ValueId),
}

/// Each of a list's integers as a vector of one element, if the list is an operand.
fn entries(b: &mut Builder, c: &Call, names: &str, count: usize) -> Result<Option<Vec<ValueId>>> {
    match *c.list(names) {
        [] => Ok(None),
        [whole] => {
            let whole = b.reshape(whole, vec![count.into()])?;
            b.split(whole, 0, &vec![Dim::ONE; count]).map(Some)
        }
        ref parts => {
            ensure!(parts.len() == count, Model, "expected {count} bounds, found {}", parts.len());
            parts.iter().map(|&part| b.reshape(part, vec![Dim::ONE])).collect::<Result<_>>().map(Some)
        }
    }
}

/// A list's integers as sizes, with 0 for those that are not wanted. The host reads all that are data at once.
fn wanted_sizes(b: &mut Builder, c: &Call, names: &str, wanted: &[bool]) -> Result<Vec<Dim>> {
    let Some(entries) = entries(b, c, names, wanted.len())? else { return c.required_sizes(b, names) };
    let size = |(entry, &wanted)| if wanted { b.elements(entry).map(|sizes| sizes[0]) } else { Some(Dim::ZERO) };
    let known: Option<Vec<Dim>> = entries.into_iter().zip(wanted).map(size).collect();
    known.map_or_else(|| c.required_sizes(b, names), Ok)
}

/// Paddle 2 writes `x[::-1]` with an end of -1, which then means before the first element and not the last one.
fn subscripts(b: &mut Builder, c: &Call, paddle_2: bool) -> Result<Vec<Subscript>> {
    let rank = b.rank(c.x()?);
    let (axes, dropped) = (lower::axes(&c.constants(b, "axes")?, rank)?, lower::axes(&c.constants(b, DROPPED)?, rank)?);
    let ranged: Vec<bool> = axes.iter().map(|axis| !dropped.contains(axis)).collect();
    let mut data = vec![None; axes.len()];
    for (position, entry) in entries(b, c, STARTS, axes.len())?.into_iter().flatten().enumerate() {
        data[position] = Some(entry).filter(|&entry| !ranged[position] && b.elements(entry).is_none());
    }
    let starts = wanted_sizes(b, c, STARTS, &data.iter().map(Option::is_none).collect::<Vec<_>>())?;
    let ends = wanted_sizes(b, c, ENDS, &ranged)?;
    let steps = c.constants(b, "StridesTensor StridesTensorList StepsTensorList strides steps")?;
    let steps = if steps.is_empty() { vec![1; axes.len()] } else { steps };
    let subscript = |(position, bounds): (usize, Bounds)| match data[position] {
        Some(index) => Subscript::Data(bounds.axis, index),
        None if ranged[position] && paddle_2 && bounds.step < 0 && bounds.end == Dim::Fixed(-1) => {
            Subscript::Range(Bounds { end: Dim::Fixed(i64::MIN), ..bounds })
        }
        None if ranged[position] => Subscript::Range(bounds),
        None => Subscript::Index(bounds.axis, bounds.start),
    };
    Ok(Bounds::zip(&axes, &starts, &ends, &steps)?.into_iter().enumerate().map(subscript).collect())
}

/// The axis stays.
fn take(b: &mut Builder, x: ValueId, subscript: Subscript) -> Result<ValueId> {
    match subscript {
        Subscript::Range(bounds) => b.slice(x, &[bounds]),
        Subscript::Index(axis, index) => b.take_one(x, axis, index),
        Subscript::Data(axis, index) => b.gather(x, index, axis),
    }
}

fn slice(b: &mut Builder, c: &Call, paddle_2: bool) -> Result<ValueId> {
    let (mut y, mut ranges) = (c.x()?, Vec::new());
    for subscript in subscripts(b, c, paddle_2)? {
        match subscript {
            Subscript::Range(bounds) => ranges.push(bounds),
            _ => y = take(b, y, subscript)?,
        }
    }
    let y = b.slice(y, &ranges)?;
    c.constants(b, DROPPED).and_then(|own| b.squeeze(y, &lower::axes(&own, b.rank(y))?))
}

/// A size of -1 takes the rest of the axis.
fn crop(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (mut y, lengths) = (c.x()?, c.required_sizes(b, "ShapeTensor Shape shape")?);
    let (shape, starts) = (b.shape(y), c.required_sizes(b, "OffsetsTensor Offsets offsets")?);
    ensure!([lengths.len(), starts.len()] == [shape.len(); 2], Model, "expected a size and an offset for each axis");
    for (axis, size) in shape.into_iter().enumerate() {
        let rest = b.graph.dims.sub(size, starts[axis]);
        let length = b.unless_negative(lengths[axis], rest);
        b.graph.require(starts[axis], Relation::AtLeast, Dim::ZERO, "a crop's offset")?;
        b.graph.require(rest, Relation::AtLeast, length, "what a crop's offset leaves")?;
        y = b.take_range(y, axis, starts[axis], length)?;
    }
    Ok(y)
}

fn set_value(b: &mut Builder, c: &Call, paddle_2: bool) -> Result<ValueId> {
    let (x, subscripts) = (c.x()?, subscripts(b, c, paddle_2)?);
    let value = match c.optional("ValueTensor") {
        Some(value) => b.cast(value, b.dtype(x))?,
        None => stored_values(b, c, b.dtype(x))?,
    };
    // The value's last axes line up with those of `x[..]`, which lacks the dropped axes and has new ones for `None`.
    let (rank, added) = (b.rank(x), c.constants(b, "none_axes")?);
    let (dropped, mut sizes) = (lower::axes(&c.constants(b, DROPPED)?, rank)?, b.shape(value));
    let mut shape = vec![Dim::ONE; rank];
    for axis in (0..rank).rev() {
        let after = added.iter().filter(|&&position| position.min(rank as i64) == axis as i64 + 1).count();
        sizes.truncate(sizes.len().saturating_sub(after));
        if !dropped.contains(&axis) {
            shape[axis] = sizes.pop().unwrap_or(Dim::ONE);
        }
    }
    let value = b.reshape(value, shape)?;
    replace(b, x, &subscripts, value)
}

fn replace(b: &mut Builder, x: ValueId, subscripts: &[Subscript], value: ValueId) -> Result<ValueId> {
    let [subscript, ref rest @ ..] = *subscripts else { return b.expand(value, b.shape(x)) };
    let part = take(b, x, subscript)?;
    let part = replace(b, part, rest, value)?;
    let (axis, start) = match subscript {
        Subscript::Index(axis, start) | Subscript::Range(Bounds { axis, start, step: 1, .. }) => (axis, start),
        Subscript::Data(axis, index) => return b.scatter_along(x, axis, [index, part], None),
        Subscript::Range(bounds @ Bounds { axis, .. }) => {
            let positions = b.positions(DType::I64, b.shape(x)[axis], 0, 1)?;
            let positions = b.slice(positions, &[Bounds { axis: 0, ..bounds }])?;
            return b.scatter_along(x, axis, [positions, part], None);
        }
    };
    let before = b.slice(x, &[Bounds { axis, start: Dim::ZERO, end: start, step: 1 }])?;
    let [size, skipped, replaced] = [x, before, part].map(|tensor| b.shape(tensor)[axis]);
    let end = b.graph.dims.add(skipped, replaced);
    let left = b.graph.dims.sub(size, end);
    let after = b.take_range(x, axis, end, left)?;
    let joined = b.concat(&[before, part, after], axis as i64)?;
    b.reshape(joined, b.shape(x))
}
