//! Sorting, gathering and scattering.

use scull_ir::{Binary, DType, Dim, Op, ReduceKind, Relation, Result, Shape, ValueId, ensure};

use super::call::unsupported;
use super::{Call, Operator, Slots, one, several};
use crate::lower::{self, Builder, Distinct, term};

pub const OPERATORS: &[Operator] = &[
    several("top_k top_k_v2", "topk", "X K", "Out Indices", |b, c| {
        let (count, largest) = (c.size(b, "K k")?, c.flag("largest", true)?);
        sorted(b, c, Some(count), largest)
    })
    .taking_scalars(),
    several("argsort", "argsort", "X", "Out Indices", |b, c| sorted(b, c, None, c.flag("descending", false)?))
        .taking_scalars(),
    several("kthvalue", "kthvalue", "X", "Out Indices", kth_value).taking_scalars(),
    several("unique", "", "", "Out Indices Index Counts", |b, c| match c.flag("is_sorted", false)? {
        true => unique(b, c),
        false => Err(unsupported("is_sorted", false)),
    }),
    several("", "unique", "X", "Out Indices Index Counts", unique),
    one("searchsorted", "searchsorted", "SortedSequence Values", search_sorted),
    // Gathers.
    one("gather index_select", "gather index_select", "X Index axis", |b, c| {
        let index = index_vector(b, c.input("Index")?)?;
        c.axis(b, "Axis axis dim", 0).and_then(|own| b.gather(c.x()?, index, own))
    }),
    one("gather_nd", "gather_nd", "X Index", |b, c| b.gather_nd(c.x()?, c.input("Index")?, 0)),
    one("index_sample", "index_sample", "X Index", |b, c| gather_elements(b, c, 1)),
    one("take_along_axis", "take_along_axis", "Input Index", |b, c| gather_elements(b, c, 0)).giving("Result"),
    one("masked_select", "masked_select", "X Mask", masked_select).giving("Y"),
    one("lookup_table_v2", "embedding embedding_with_scaled_gradient", "Ids W", embedding),
    one("multiplex", "multiplex", "X Ids", |b, c| {
        let layers = c.list("X").iter().map(|&x| b.unsqueeze(x, &[1])).collect::<Result<Vec<_>>>()?;
        b.concat(&layers, 1).and_then(|layers| b.gather_nd(layers, c.input("Ids")?, 1))
    }),
    one("shard_index", "shard_index", "X", |b, c| {
        let size = (c.float("index_num", 1.0)? / c.float("nshards", 1.0)?).ceil();
        let own = b.affine(c.x()?, 1.0, -size * c.float("shard_id", 0.0)?)?;
        b.compute((term(own).at_least(0.0) & term(own).below(size)).select(own, c.float("ignore_value", -1.0)?))
    }),
    // Paddle 1.x takes a column of ids.
    one("lookup_table", "", "", |b, c| {
        let (rows, column) = (embedding(b, c)?, lower::axis(-1, b.rank(c.input("Ids")?))?);
        b.squeeze(rows, &[column])
    }),
    one("one_hot_v2", "one_hot", "X depth", one_hot),
    one("where_index", "nonzero", "Condition", |b, c| coordinates(b, c.input("Condition")?)),
    // Scatters.
    one("scatter", "scatter", "X Ids Updates", scatter),
    one("scatter_nd_add", "scatter_nd_add", "X Index Updates", |b, c| {
        b.scatter_nd(c.x()?, c.input("Index")?, c.input("Updates")?, Some(Binary::Add))
    }),
    one("index_add", "index_add", "X Index AddValue", |b, c| {
        c.axis(b, "axis", 0)
            .and_then(|own| b.scatter_along(c.x()?, own, [c.input("Index")?, c.input("AddValue")?], Some(Binary::Add)))
    }),
    one("put_along_axis", "put_along_axis", "Input Index Value", put_along_axis).giving("Result"),
    one("index_put", "index_put", "x indices value", index_put).giving("out"),
    one("", "masked_fill", "X Mask Value", |b, c| {
        b.compute(term(c.input("Mask")?).select(term(c.input("Value")?).cast(b.dtype(c.x()?)), c.x()?))
    }),
];

fn sorted(b: &mut Builder, c: &Call, count: Option<Dim>, descending: bool) -> Result<Slots> {
    let axis = c.axis(b, "axis", -1)?;
    let count = count.unwrap_or(b.shape(c.x()?)[axis]);
    Ok(b.top_k(c.x()?, axis, count, descending)?.map(|result| vec![result]).into())
}

fn kth_value(b: &mut Builder, c: &Call) -> Result<Slots> {
    let (axis, count) = (c.axis(b, "axis", -1)?, c.size(b, "k")?);
    let (least, dropped) = (b.top_k(c.x()?, axis, count, false)?, (!c.flag("keepdim", false)?).then_some(axis));
    let last = |values| b.take_one(values, axis, Dim::Fixed(-1)).and_then(|last| b.squeeze(last, dropped.as_slice()));
    least.into_iter().map(last).map(|last| Ok(vec![last?])).collect()
}

/// The operand and the axis whose slices are compared. Without an axis they are its elements.
pub(super) fn compared_slices(b: &mut Builder, c: &Call) -> Result<(ValueId, usize)> {
    let (x, is_flat) = (c.x()?, c.constants(b, "axis")?.is_empty());
    Ok(if is_flat { (b.flatten(x, 0, b.rank(x))?, 0) } else { (x, c.axis(b, "axis", 0)?) })
}

/// The distinct values in order, where each first occurs, which one each element is, and how often each occurs.
fn unique(b: &mut Builder, c: &Call) -> Result<Slots> {
    let ((x, axis), dtype) = (compared_slices(b, c)?, c.dtype("dtype")?.unwrap_or(DType::I64));
    let Distinct { firsts, inverse, counts } = b.distinct(x, axis)?;
    let mut results = vec![vec![b.gather(x, firsts, axis)?]];
    for integers in [firsts, inverse, counts] {
        results.push(vec![b.cast(integers, dtype)?]);
    }
    Ok(results)
}

/// Counts the edges before each value, which suits the short lists that models use.
fn search_sorted(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (edges, values) = (b.unsqueeze(c.input("SortedSequence")?, &[-2])?, b.unsqueeze(c.input("Values")?, &[-1])?);
    let values = term(values).cast(b.dtype(edges));
    let passed = if c.flag("right", false)? { values.at_least(edges) } else { values.above(edges) };
    let passed = b.compute(passed.cast(if c.flag("out_int32", false)? { DType::I32 } else { DType::I64 }))?;
    b.reduce(ReduceKind::Sum, passed, &[b.rank(passed) - 1], false)
}

/// A column of indices counts as a vector.
fn index_vector(b: &mut Builder, index: ValueId) -> Result<ValueId> {
    if b.rank(index) == 2 { b.squeeze(index, &[1]) } else { Ok(index) }
}

fn gather_elements(b: &mut Builder, c: &Call, default_axis: i64) -> Result<ValueId> {
    c.axis(b, "Axis axis", default_axis)
        .and_then(|own| b.add(Op::GatherElements { axis: own }, &[c.x()?, c.input("Index")?]))
}

fn masked_select(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let both = b.expand_together(&[c.x()?, c.input("Mask")?])?;
    let (elements, found) = (b.flatten(both[0], 0, b.rank(both[0]))?, b.true_positions(both[1])?);
    b.gather(elements, found, 0)
}

fn embedding(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (ids, table, padding) = (c.input("Ids")?, c.input("W")?, c.int("padding_idx", -1)?);
    ensure!(b.rank(table) == 2, Model, "the table must be a matrix");
    let rows = b.gather(table, ids, 0)?;
    if padding == -1 {
        return Ok(rows);
    }
    let ids = b.unsqueeze(ids, &[-1])?;
    b.compute(term(ids).equals(padding as f64).select(0.0, rows))
}

fn one_hot(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let depth = c.size(b, "depth_tensor depth")?;
    let hot = b.one_hot(c.x()?, depth, b.rank(c.x()?))?;
    b.cast(hot, c.dtype("dtype")?.unwrap_or(DType::F32))
}

/// One row for each non-zero element.
fn coordinates(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let coordinates = b.non_zero(x)?;
    b.transpose(coordinates, &[1, 0])
}

/// Unless it overwrites, a row becomes the sum of its updates alone.
fn scatter(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, index, mut updates) = (c.x()?, index_vector(b, c.input("Ids")?)?, c.input("Updates")?);
    if let (&[count], Some(&rows)) = (&b.shape(index)[..], b.shape(updates).first()) {
        // Updates beyond the indices are left out.
        b.graph.require(rows, Relation::AtLeast, count, "the number of updates")?;
        updates = b.take_range(updates, 0, Dim::ZERO, count)?;
    }
    if c.flag("overwrite", true)? {
        return b.scatter_rows(x, index, updates, None);
    }
    let zero = b.scalar(b.dtype(x), 0.0)?;
    let cleared = b.scatter_rows(x, index, zero, None)?;
    b.scatter_rows(cleared, index, updates, Some(Binary::Add))
}

fn put_along_axis(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, index, axis) = (c.x()?, c.input("Index")?, c.axis(b, "Axis axis", 0)?);
    let (mut values, reduction) = (c.input("Value")?, c.text("Reduce reduce", "assign")?);
    // Values beyond the indices are left out.
    for (own, (size, wanted)) in b.shape(values).into_iter().zip(b.shape(index)).enumerate() {
        let length = b.graph.dims.min(size, wanted);
        values = b.take_range(values, own, Dim::ZERO, length)?;
    }
    let put = |b: &mut Builder, x, values, function| b.scatter_elements(x, [index, values], axis, function);
    let (function, neutral) = match reduction {
        "assign" => return put(b, x, values, None),
        "add" | "mean" => (Binary::Add, b.scalar(b.dtype(x), 0.0)?),
        "mul" | "multiply" => (Binary::Mul, b.scalar(b.dtype(x), 1.0)?),
        "amin" => (Binary::Min, values),
        "amax" => (Binary::Max, values),
        other => return Err(unsupported("reduce", other)),
    };
    let with_own = c.flag("Include_self include_self", true)?;
    let start = if with_own { x } else { put(b, x, neutral, None)? };
    let combined = put(b, start, values, Some(function))?;
    if reduction != "mean" {
        return Ok(combined);
    }
    let (own, one) = (b.scalar(b.dtype(x), with_own.into())?, b.scalar(b.dtype(x), 1.0)?);
    let counts = b.fill(own, b.shape(x))?;
    let counts = put(b, counts, one, Some(Binary::Add))?;
    b.compute(term(combined) / term(counts).max(1.0))
}

/// The rows of coordinates that NumPy's subscripts `x[a, b, ..]` stand for. A mask covers as many axes as it has.
fn subscript_rows(b: &mut Builder, subscripts: &[ValueId]) -> Result<ValueId> {
    let mut columns = Vec::new();
    for &subscript in subscripts {
        let rows = if b.dtype(subscript) == DType::Bool { Some(b.non_zero(subscript)?) } else { None };
        match rows {
            Some(rows) => {
                (0..b.rank(subscript)).try_for_each(|axis| b.pick(rows, 0, axis.into()).map(|row| columns.push(row)))?
            }
            None => columns.push(b.cast(subscript, DType::I64)?),
        }
    }
    let columns = b.expand_together(&columns)?.into_iter().map(|column| b.unsqueeze(column, &[-1]));
    let columns = columns.collect::<Result<Vec<_>>>()?;
    b.concat(&columns, -1)
}

fn index_put(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, value, adds) = (c.input("x")?, c.input("value")?, c.flag("accumulate", false)?);
    // One number under a mask needs no count of the mask's elements.
    if let (&[mask], true) = (c.list("indices"), b.shape(value).iter().all(|&size| size == Dim::ONE))
        && b.dtype(mask) == DType::Bool
    {
        let (mask, value) = (b.align(mask, 0, b.rank(x))?, b.reshape(value, Shape::new())?);
        return b.compute(term(mask).select(if adds { term(x) + value } else { term(value) }, x));
    }
    let rows = subscript_rows(b, c.list("indices"))?;
    b.scatter_nd(x, rows, value, adds.then_some(Binary::Add))
}
