//! Operators that sort, select or write elements by position.

use scull_ir::Binary::{Add, Less, Max, Min, Mul, Sub};
use scull_ir::{Binary, DType, Dim, Op, Result, ValueId, ensure};

use super::Lowering::{Many, One};
use super::call::{missing, unsupported};
use super::{Call, Table};
use crate::lower::{self, Builder, Distinct};

pub const OPERATORS: Table = &[
    ("Compress", One(compress)),
    ("ReverseSequence", One(reverse_sequence)),
    ("Scatter", One(scatter_elements)),
    ("ScatterElements", One(scatter_elements)),
    ("ScatterND", One(|b, c| scatter(b, c, &|b, x, new, function| b.scatter_nd(x, c.input(1)?, new, function)))),
    ("TensorScatter", One(update_cache)),
    ("TopK", Many(top_k)),
    ("Unique", Many(unique)),
];

fn top_k(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    c.ignore(&["sorted"]);
    let count = match c.optional(1) {
        Some(count) => b.size(count)?,
        None => Dim::Fixed(c.optional_int("k")?.ok_or_else(|| missing("k"))?),
    };
    b.top_k(c.input(0)?, c.axis(b, -1)?, count, c.flag("largest", true)?).map(Vec::from)
}

fn scatter_elements(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let axis = c.axis(b, 0)?;
    scatter(b, c, &|b, x, new, function| b.scatter_elements(x, [c.input(1)?, new], axis, function))
}

/// Takes the data, the updates and how to combine them.
type Write<'a> = &'a dyn Fn(&mut Builder, ValueId, ValueId, Option<Binary>) -> Result<ValueId>;

fn scatter(b: &mut Builder, c: &Call, write: Write) -> Result<ValueId> {
    let (x, updates) = (c.input(0)?, c.input(2)?);
    let function = match c.text("reduction", "none")? {
        "none" => return write(b, x, updates, None),
        "add" => Add,
        "mul" => Mul,
        "max" => Max,
        "min" => Min,
        "mean" => {
            // A sum may overflow the type that its mean fits.
            let wide = if b.dtype(x).is_float() { DType::F64 } else { DType::I64 };
            let (own, updates, one) = (b.cast(x, wide)?, b.cast(updates, wide)?, b.scalar(wide, 1.0)?);
            let ones = b.fill(one, b.shape(x))?;
            let (sums, counts) = (write(b, own, updates, Some(Add))?, write(b, ones, one, Some(Add))?);
            let means = if wide.is_float() { b.binary(Binary::Div, sums, counts)? } else { b.floor_div(sums, counts)? };
            return b.cast(means, b.dtype(x));
        }
        other => return Err(unsupported("reduction", other)),
    };
    if b.dtype(x) != DType::Bool {
        return write(b, x, updates, Some(function));
    }
    let (x, updates) = (b.cast(x, DType::U8)?, b.cast(updates, DType::U8)?);
    let combined = write(b, x, updates, Some(if matches!(function, Add | Max) { Max } else { Min }))?;
    b.cast(combined, DType::Bool)
}

fn update_cache(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (cache, updates, axis) = (c.input(0)?, c.input(1)?, c.axis(b, -2)?);
    ensure!(axis > 0, Model, "the batch cannot be the sequence axis");
    let (cache, updates) = (b.move_axis(cache, axis, 1)?, b.move_axis(updates, axis, 1)?);
    let (shape, zero) = (b.shape(cache), b.scalar(DType::I64, 0.0)?);
    let (starts, steps) = (b.align(c.optional(2).unwrap_or(zero), 0, 2)?, b.counting(DType::I64, b.shape(updates)[1])?);
    let (slots, capacity) = (b.binary(Add, starts, steps)?, b.number(DType::I64, shape[1])?);
    let slots = match c.text("mode", "linear")? {
        "linear" => b.resolved(slots, shape[1])?,
        "circular" => b.floor_mod(slots, capacity)?,
        other => return Err(unsupported("mode", other)),
    };
    let sequences = b.counting(DType::I64, shape[0])?;
    let sequences = b.align(sequences, 0, 2)?;
    let (rows, indices) = (b.flatten(cache, 0, 2)?, b.offset(sequences, shape[1], slots)?);
    let rows = b.scatter_rows(rows, indices, updates, None)?;
    let cache = b.reshape(rows, shape)?;
    b.move_axis(cache, 1, axis)
}

/// The input and its axis, or without the attribute, all its elements as a vector.
fn along_or_flat(b: &mut Builder, c: &Call) -> Result<(ValueId, usize)> {
    let x = c.input(0)?;
    match c.optional_int("axis")? {
        Some(axis) => Ok((x, lower::axis(axis, b.rank(x))?)),
        None => Ok((b.flatten(x, 0, b.rank(x))?, 0)),
    }
}

fn compress(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let ((x, axis), kept) = (along_or_flat(b, c)?, b.true_positions(c.input(1)?)?);
    b.gather(x, kept, axis)
}

fn reverse_sequence(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, batch, time) = (c.input(0)?, c.int("batch_axis", 1)?, c.int("time_axis", 0)?);
    let fits = matches!((batch, time), (0, 1) | (1, 0)) && b.rank(x) >= 2;
    ensure!(fits, Model, "the batch and the time must be the first two axes");
    let (shape, time) = (b.shape(x), time as usize);
    let (times, lengths) = (b.counting(DType::I64, shape[time])?, b.align(c.input(1)?, 1 - time, shape.len())?);
    let (times, ends) = (b.align(times, time, shape.len())?, b.affine(lengths, 1.0, -1.0)?);
    let (inside, mirrored) = (b.binary(Less, times, lengths)?, b.binary(Sub, ends, times)?);
    let sources = b.select(inside, mirrored, times)?;
    let sources = b.expand(sources, shape)?;
    b.add(Op::GatherElements { axis: time }, &[x, sources])
}

fn unique(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let (x, axis) = along_or_flat(b, c)?;
    let Distinct { mut firsts, mut inverse, mut counts } = b.distinct(x, axis)?;
    if !c.flag("sorted", true)? {
        let by_arrival = b.sorting_order(firsts)?;
        let ranks = b.sorting_order(by_arrival)?;
        (firsts, counts) = (b.gather(firsts, by_arrival, 0)?, b.gather(counts, by_arrival, 0)?);
        inverse = b.gather(ranks, inverse, 0)?;
    }
    Ok(vec![b.gather(x, firsts, axis)?, firsts, inverse, counts])
}
