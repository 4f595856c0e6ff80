//! Running extremes, runs of equal elements, medians and counts.

use scull_ir::{Binary, DType, Dim, Op, PadMode, ReduceKind, Relation, Result, Unary, ValueId, ensure};

use super::index::compared_slices;
use super::math::along_axis;
use super::{Call, Operator, Slots, one, several};
use crate::lower::{self, Builder, term};

pub const OPERATORS: &[Operator] = &[
    several("cummax", "cummax", "X", "out indices", |b, c| running_extreme(b, c, Binary::Max)).taking_scalars(),
    several("cummin", "cummin", "X", "out indices", |b, c| running_extreme(b, c, Binary::Min)).taking_scalars(),
    one("logcumsumexp", "logcumsumexp", "X", running_log_sum_exp).taking_scalars(),
    several("mode", "mode", "X", "Out Indices", mode).taking_scalars(),
    several("unique_consecutive", "unique_consecutive", "X", "Out Index Counts", unique_consecutive),
    one("bincount", "bincount", "X Weights minlength", count_values),
    one("histogram", "histogram", "X Weight", histogram),
    several("", "median", "X", "Out MedianIndex", |b, c| median(b, c, false)),
    several("", "nanmedian", "X", "Out MedianIndex", |b, c| median(b, c, true)),
    one("renorm", "renorm", "X", |b, c| {
        let (x, axis, most) = (c.x()?, c.axis(b, "axis", 0)?, c.float("max_norm", 1.0)?);
        let others: Vec<usize> = (0..b.rank(x)).filter(|&other| other != axis).collect();
        let norms = super::math::norm_of(b, x, c.float("p", 2.0)?, &others, true)?;
        b.compute(term(norms).above(most).select(term(x) * (term(most) / norms), x))
    }),
    one("", "reduce_as", "X Target", |b, c| {
        let (x, target) = (c.x()?, b.shape(c.input("Target")?));
        let extra = b.rank(x).saturating_sub(target.len());
        let axes: Vec<usize> =
            (0..b.rank(x)).filter(|&axis| axis < extra || target[axis - extra] == Dim::ONE).collect();
        b.reduce(ReduceKind::Sum, x, &axes, true).and_then(|sums| b.reshape(sums, target))
    }),
];

/// Of equal elements, the index is the last one's.
fn running_extreme(b: &mut Builder, c: &Call, function: Binary) -> Result<Slots> {
    let x = c.input("X x")?;
    let axis = lower::axis(c.int("axis", -1)?, b.rank(x))?;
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

/// Bounds of zero stand for the least and the greatest element.
fn histogram(b: &mut Builder, c: &Call) -> Result<ValueId> {
    ensure!(!c.flag("density", false)?, Unsupported, "density must be false");
    let (bins, stated) = (c.int("bins", 100)?, [c.float("min", 0.0)?, c.float("max", 0.0)?]);
    let x = b.flatten(c.x()?, 0, b.rank(c.x()?))?;
    let x = if b.dtype(x).is_float() { x } else { b.cast(x, DType::F64)? };
    let mut bound = |kind, number| {
        if stated[0] == stated[1] { b.reduce(kind, x, &[0], false) } else { b.scalar(b.dtype(x), number) }
    };
    let (low, high) = (bound(ReduceKind::Min, stated[0])?, bound(ReduceKind::Max, stated[1])?);
    let spare = b.compute(term(low).equals(high).cast(b.dtype(x)))?;
    let (low, high) = (b.binary(Binary::Sub, low, spare)?, b.binary(Binary::Add, high, spare)?);
    let is_inside = b.compute(term(x).at_least(low) & term(high).at_least(x))?;
    let bin = ((term(x) - low) * bins as f64 / (term(high) - low)).min(bins as f64 - 1.0);
    let bin = b.compute(term(is_inside).select(bin, 0.0).cast(DType::I64))?;
    let weights = match c.optional("Weight") {
        Some(weights) => term(b.flatten(weights, 0, b.rank(weights))?).cast(DType::F32),
        None => term(1.0).cast(DType::I64),
    };
    let weights = b.compute(term(is_inside).select(weights, 0.0))?;
    let zeros = b.scalar(b.dtype(weights), 0.0).and_then(|zero| b.fill(zero, vec![Dim::Fixed(bins)]))?;
    b.scatter_rows(zeros, bin, weights, Some(Binary::Add))
}

/// The index is that of the lower middle element, or of the first NaN that is not skipped.
fn median(b: &mut Builder, c: &Call, skips_nan: bool) -> Result<Slots> {
    let (shape, listed, keeps) = (b.shape(c.x()?), c.constants(b, "axis")?, c.flag("keepdim", false)?);
    let axes = if listed.is_empty() { Vec::from_iter(0..shape.len()) } else { lower::axes(&listed, shape.len())? };
    let others: Vec<usize> = (0..shape.len()).filter(|axis| !axes.contains(axis)).collect();
    let rows = b.transpose(c.x()?, &[&others[..], &axes].concat()).and_then(|x| b.as_matrix(x, others.len()))?;
    let (length, is_nan) = (b.shape(rows)[1], b.not_equal(rows, rows)?);
    let [sorted, indices] = b.top_k(rows, 1, length, false)?;
    let present = b.compute(term(is_nan).apply(Unary::Not).cast(DType::I64))?;
    let count = b.reduce(ReduceKind::Sum, present, &[1], true)?;
    let places = [(term(count) - 1.0).max(0.0) / 2.0, term(count) / 2.0].map(|middle| match skips_nan {
        true => b.compute(middle),
        false => b.compute(term(count).below(length).select(count, middle)),
    });
    let take =
        |b: &mut Builder, from, place: &Result<ValueId>| b.add(Op::GatherElements { axis: 1 }, &[from, place.clone()?]);
    let (mut middle, index) = (take(b, sorted, &places[0])?, take(b, indices, &places[0])?);
    if c.text("mode", "avg")? == "avg" {
        middle = take(b, sorted, &places[1]).and_then(|upper| b.compute((term(middle) + upper) / 2.0))?;
    }
    let size = |(axis, &size): (usize, &Dim)| if axes.contains(&axis) { keeps.then_some(Dim::ONE) } else { Some(size) };
    let shape: Vec<Dim> = shape.iter().enumerate().filter_map(size).collect();
    Ok(vec![vec![b.reshape(middle, shape.clone())?], vec![b.reshape(index, shape)?]])
}
