//! Running extremes, runs of equal elements, and counts.

use scull_ir::{Binary, DType, Dim, Op, PadMode, ReduceKind, Relation, Result, ValueId, ensure};

use super::index::compared_slices;
use super::math::along_axis;
use super::{Call, Operator, Slots, one, several};
use crate::lower::{Builder, term};

pub const OPERATORS: &[Operator] = &[
    several("cummax", "cummax", "X", "out indices", |b, c| running_extreme(b, c, Binary::Max)).taking_scalars(),
    several("cummin", "cummin", "X", "out indices", |b, c| running_extreme(b, c, Binary::Min)).taking_scalars(),
    one("logcumsumexp", "logcumsumexp", "X", running_log_sum_exp).taking_scalars(),
    several("mode", "mode", "X", "Out Indices", mode).taking_scalars(),
    several("unique_consecutive", "unique_consecutive", "X", "Out Index Counts", unique_consecutive),
    one("bincount", "bincount", "X Weights minlength", count_values),
];

/// Of equal elements, the index is the last one's.
fn running_extreme(b: &mut Builder, c: &Call, function: Binary) -> Result<Slots> {
    let x = c.input("X x")?;
    let axis = crate::lower::axis(c.int("axis", -1)?, b.rank(x))?;
    let extremes = b.accumulate(function, x, axis, false, false)?;
    let is_extreme = term(x).equals(extremes) | b.not_equal(x, x)?;
    let is_extreme = b.compute(is_extreme)?;
    let indices = last_marked(b, is_extreme, axis)?;
    Ok(vec![vec![extremes], vec![b.cast(indices, c.dtype("dtype")?.unwrap_or(DType::I64))?]])
}

/// For each element, the last position up to its own that is marked, or else 0.
fn last_marked(b: &mut Builder, marks: ValueId, axis: usize) -> Result<ValueId> {
    let places = b.positions(DType::I64, b.shape(marks)[axis], axis, b.rank(marks))?;
    let marked = b.compute(term(marks).select(places, 0.0))?;
    b.accumulate(Binary::Max, marked, axis, false, false)
}

/// Moves the elements one place on along an axis.
fn delayed(b: &mut Builder, x: ValueId, axis: usize, first: f64) -> Result<ValueId> {
    let mut amounts = vec![(Dim::ZERO, Dim::ZERO); b.rank(x)];
    amounts[axis] = (Dim::ONE, Dim::Fixed(-1));
    b.pad(x, &amounts, PadMode::Constant(first))
}

fn running_log_sum_exp(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, axis) = along_axis(b, c)?;
    let flipped = c.flag("reverse", false)?.then_some(axis);
    let x = b.flip(x, flipped.as_slice())?;
    let mut totals = b.running_log_sum_exp(x, axis)?;
    if c.flag("exclusive", false)? {
        totals = delayed(b, totals, axis, if b.dtype(x) == DType::F64 { f64::MIN } else { f32::MIN.into() })?;
    }
    b.flip(totals, flipped.as_slice())
}

/// The least of the most frequent values, and where it last occurs.
fn mode(b: &mut Builder, c: &Call) -> Result<Slots> {
    let (x, axis) = (c.x()?, c.axis(b, "axis", -1)?);
    let [values, indices] = b.top_k(x, axis, b.shape(x)[axis], false)?;
    let previous = delayed(b, values, axis, 0.0)?;
    let begins = b.not_equal(values, previous)?;
    let (starts, places) = (last_marked(b, begins, axis)?, b.positions(DType::I64, b.shape(x)[axis], axis, b.rank(x))?);
    let lengths = b.binary(Binary::Sub, places, starts)?;
    let (end, dropped) = (b.arg_reduce(lengths, true, axis, true)?, (!c.flag("keepdim", false)?).then_some(axis));
    let at_end =
        |sorted| b.add(Op::GatherElements { axis }, &[sorted, end]).and_then(|y| b.squeeze(y, dropped.as_slice()));
    [values, indices].into_iter().map(at_end).map(|result| Ok(vec![result?])).collect()
}

/// The first slice of each run, which run each slice is in, and each run's length.
fn unique_consecutive(b: &mut Builder, c: &Call) -> Result<Slots> {
    let ((x, axis), dtype) = (compared_slices(b, c)?, c.dtype("dtype")?.unwrap_or(DType::I64));
    let rows = b.move_axis(x, axis, 0)?;
    let rows = b.as_matrix(rows, 1)?;
    let previous = delayed(b, rows, 0, 0.0)?;
    let differs = b.not_equal(rows, previous)?;
    let runs = b.runs(differs)?;
    Ok(vec![
        vec![b.gather(x, runs.firsts, axis)?],
        vec![b.cast(runs.inverse, dtype)?],
        vec![b.cast(runs.counts, dtype)?],
    ])
}

/// Weights other than f32 are summed as f64.
fn count_values(b: &mut Builder, c: &Call) -> Result<ValueId> {
    ensure!(b.rank(c.x()?) == 1, Model, "expected a vector, found rank {}", b.rank(c.x()?));
    let x = b.cast(c.x()?, DType::I64)?;
    let (least, greatest) = (b.reduce(ReduceKind::Min, x, &[0], true)?, b.reduce(ReduceKind::Max, x, &[0], true)?);
    let bounds = [b.compute(term(least).min(0.0))?, b.compute(term(greatest).max(-1.0) + 1.0)?];
    let bounds = b.concat(&bounds, 0)?;
    let (bounds, wanted) = (b.sizes(bounds)?, c.sizes(b, "minlength")?.unwrap_or_default());
    b.graph.require(bounds[0], Relation::AtLeast, Dim::ZERO, "the least of the counted values")?;
    let length = b.graph.dims.max(bounds[1], wanted.first().copied().unwrap_or(Dim::ZERO));
    let weights = match c.optional("Weights") {
        Some(weights) if b.dtype(weights) == DType::F32 => weights,
        Some(weights) => b.cast(weights, DType::F64)?,
        None => b.scalar(DType::I64, 1.0)?,
    };
    let zero = b.scalar(b.dtype(weights), 0.0)?;
    let zeros = b.fill(zero, vec![length])?;
    b.scatter_rows(zeros, x, weights, Some(Binary::Add))
}
