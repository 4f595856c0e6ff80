//! Constants, shapes and operators that move elements.

use scull_ir::{Binary, DType, Dim, Op, PadMode, Result, Tensor, ValueId, bail, ensure};

use super::Lowering::{Many, One};
use super::call::{missing, unsupported};
use super::{Call, Table};
use crate::lower::{self, Bounds, Builder};

pub const OPERATORS: Table = &[
    ("CenterCropPad", One(centre)),
    ("Concat", One(|b, c| b.concat(&c.inputs(0)?, c.required_int("axis")?))),
    ("Constant", One(constant)),
    ("ConstantOfShape", One(constant_of_shape)),
    ("DepthToSpace", One(|b, c| b.depth_to_space(c.input(0)?, c.required_int("blocksize")?, channel_first(c)?))),
    ("Expand", One(expand)),
    ("EyeLike", One(eye_like)),
    ("Flatten", One(flatten)),
    ("Gather", One(|b, c| b.gather(c.input(0)?, c.input(1)?, c.axis(b, 0)?))),
    ("GatherElements", One(|b, c| b.add(Op::GatherElements { axis: c.axis(b, 0)? }, &c.inputs(0)?))),
    ("GatherND", One(|b, c| b.gather_nd(c.input(0)?, c.input(1)?, lower::count(c.int("batch_dims", 0)?)?))),
    ("Identity", One(|_, c| c.input(0))),
    ("NonZero", One(|b, c| b.non_zero(c.input(0)?))),
    ("OneHot", One(one_hot)),
    ("Optional", One(optional)),
    ("OptionalGetElement", One(element)),
    ("OptionalHasElement", One(|b, c| b.scalar(DType::Bool, c.optional(0).is_some_and(|x| !b.is_absent(x)).into()))),
    ("Pad", One(pad)),
    ("Range", One(range)),
    ("Reshape", One(reshape)),
    ("Shape", One(shape)),
    ("Size", One(|b, c| b.element_count(c.input(0)?))),
    ("Slice", One(slice)),
    ("SpaceToDepth", One(|b, c| b.space_to_depth(c.input(0)?, c.required_int("blocksize")?, channel_first(c)?))),
    ("Split", Many(split)),
    ("Squeeze", One(squeeze)),
    ("Tile", One(|b, c| b.sizes(c.input(1)?).and_then(|repeats| b.tile(c.input(0)?, &repeats)))),
    ("Transpose", One(transpose)),
    ("Trilu", One(triangle)),
    ("Unsqueeze", One(unsqueeze)),
];

fn constant(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let tensor = if let Some(tensor) = c.tensor("value")? {
        tensor
    } else if let Some(number) = c.optional_float("value_float")? {
        Tensor::from_f64(DType::F32, &[], &[number])?
    } else if let Some(numbers) = c.floats("value_floats")? {
        Tensor::from_f64(DType::F32, &[numbers.len()], &numbers)?
    } else if let Some(number) = c.optional_int("value_int")? {
        Tensor::from_slice(&[], &[number])?
    } else if let Some(numbers) = c.ints("value_ints")? {
        Tensor::from_slice(&[numbers.len()], &numbers)?
    } else if let Some(stored) = c.sparse("sparse_value")? {
        return stored.dense(b, c.importer.files);
    } else {
        c.refuse_unread_attributes()?;
        return Err(missing("value"));
    };
    b.constant(tensor)
}

fn constant_of_shape(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let value = c.tensor("value")?.map_or_else(|| Tensor::zeros(DType::F32, &[]), Ok)?;
    let (value, shape) = (b.constant(value)?, b.sizes(c.input(0)?)?);
    b.fill(value, shape)
}

fn optional(b: &mut Builder, c: &Call) -> Result<ValueId> {
    c.ignore(&["type"]);
    c.optional(0).map_or_else(|| b.absent(), Ok)
}

fn element(b: &mut Builder, c: &Call) -> Result<ValueId> {
    c.optional(0).filter(|&x| !b.is_absent(x)).ok_or_else(|| scull_ir::error!(Model, "the optional is empty"))
}

fn range(b: &mut Builder, c: &Call) -> Result<ValueId> {
    c.ignore(&["stash_type"]);
    b.arange(c.input(0)?, c.input(1)?, c.input(2)?)
}

fn channel_first(c: &Call) -> Result<bool> {
    match c.text("mode", "DCR")? {
        "DCR" => Ok(false),
        "CRD" => Ok(true),
        other => Err(unsupported("mode", other)),
    }
}

/// The input and the shape broadcast to each other.
fn expand(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let target = b.sizes(c.input(1)?)?;
    let x = b.raise_rank(c.input(0)?, target.len())?;
    let mut shape = b.shape(x);
    for (size, &to) in shape.iter_mut().rev().zip(target.iter().rev()) {
        *size = if matches!(to, Dim::Fixed(2..)) { to } else { b.broadcast_size(*size, to)? };
    }
    b.expand(x, shape)
}

fn eye_like(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = c.input(0)?;
    let [rows, columns] = b.shape(x)[..] else { bail!(Model, "expected rank 2, found {}", b.rank(x)) };
    let dtype = c.optional_dtype("dtype")?.unwrap_or(b.dtype(x));
    let diagonals = b.diagonals(rows, columns)?;
    let ones = b.binary_with(Binary::Equal, diagonals, c.int("k", 0)? as f64)?;
    b.cast(ones, dtype)
}

fn flatten(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, axis) = (c.input(0)?, c.int("axis", 1)?);
    b.as_matrix(x, if axis < 0 { lower::axis(axis, b.rank(x))? } else { lower::count(axis)? })
}

fn one_hot(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (indices, depth, values) = (b.cast(c.input(0)?, DType::I64)?, b.size(c.input(1)?)?, c.input(2)?);
    ensure!(b.rank(values) == 1, Model, "'values' must be a vector");
    let (negative, count) = (b.binary_with(Binary::Less, indices, 0.0)?, b.number(DType::I64, depth)?);
    let from_end = b.binary(Binary::Add, indices, count)?;
    let indices = b.select(negative, from_end, indices)?;
    let hot = b.one_hot(indices, depth, lower::axis(c.int("axis", -1)?, b.rank(indices) + 1)?)?;
    let (off, on) = (b.pick(values, 0, Dim::ZERO)?, b.pick(values, 0, Dim::ONE)?);
    b.select(hot, on, off)
}

/// The amounts before and after every axis.
fn pad_amounts(b: &mut Builder, c: &Call) -> Result<Vec<(Dim, Dim)>> {
    let (rank, amounts) = (b.rank(c.input(0)?), c.sizes(b, "pads", 1)?.ok_or_else(|| missing("pads"))?);
    let axes = c.sizes(b, "axes", 3)?.unwrap_or_else(|| (0..rank).map(Dim::from).collect());
    ensure!(amounts.len() == 2 * axes.len(), Model, "expected {} pads, found {}", 2 * axes.len(), amounts.len());
    let (before, after) = amounts.split_at(axes.len());
    Ok(b.per_axis(&axes, before, rank, Dim::ZERO)?
        .into_iter()
        .zip(b.per_axis(&axes, after, rank, Dim::ZERO)?)
        .collect())
}

fn pad(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, pads, default) = (c.input(0)?, pad_amounts(b, c)?, c.float("value", 0.0)?);
    let mode = match (c.text("mode", "constant")?, c.optional(2).filter(|&value| b.shape(value) != [Dim::ZERO])) {
        ("constant", Some(value)) => match b.graph.scalar_value(value) {
            Some(number) => PadMode::Constant(number),
            None => return pad_with(b, x, &pads, value),
        },
        ("constant", None) => PadMode::Constant(default),
        ("reflect", _) => PadMode::Reflect,
        ("edge", _) => PadMode::Edge,
        ("wrap", _) => return b.pad_around(x, &pads),
        (other, _) => return Err(unsupported("mode", other)),
    };
    b.pad(x, &pads, mode)
}

/// Pads with a value that is data.
fn pad_with(b: &mut Builder, x: ValueId, pads: &[(Dim, Dim)], value: ValueId) -> Result<ValueId> {
    let (yes, value) = (b.scalar(DType::Bool, 1.0)?, b.reshape(value, Vec::new())?);
    let own = b.fill(yes, b.shape(x))?;
    let [own, padded] = [own, x].map(|tensor| b.pad(tensor, pads, PadMode::Constant(0.0)));
    b.select(own?, padded?, value)
}

/// Crops or pads each axis at both ends, with the odd cell at its end.
fn centre(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, targets) = (c.input(0)?, b.sizes(c.input(1)?)?);
    let shape = b.shape(x);
    let axes = c.ints("axes")?.map_or(Ok((0..shape.len()).collect()), |axes| lower::axes(&axes, shape.len()))?;
    ensure!(targets.len() == axes.len(), Model, "expected {} sizes, found {}", axes.len(), targets.len());
    let mut pads = vec![(Dim::ZERO, Dim::ZERO); shape.len()];
    for (axis, target) in axes.into_iter().zip(targets) {
        let change = b.graph.dims.sub(target, shape[axis]);
        let before = b.truncating_quotient(change, Dim::Fixed(2))?;
        pads[axis] = (before, b.graph.dims.sub(change, before));
    }
    b.pad(x, &pads, PadMode::Constant(0.0))
}

fn reshape(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let target = b.sizes(c.input(1)?)?;
    b.reshape_inferring(c.input(0)?, &target, !c.flag("allowzero", false)?)
}

fn shape(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let sizes = b.shape(c.input(0)?);
    let rank = sizes.len() as i64;
    let clamp = |index: i64| if index < 0 { index + rank } else { index }.clamp(0, rank) as usize;
    let (start, end) = (clamp(c.int("start", 0)?), clamp(c.int("end", rank)?));
    b.shape_tensor(&sizes[start..end.max(start)], DType::I64)
}

pub(super) fn slice(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = c.input(0)?;
    let starts = c.sizes(b, "starts", 1)?.ok_or_else(|| missing("starts"))?;
    let ends = c.sizes(b, "ends", 2)?.ok_or_else(|| missing("ends"))?;
    let axes = c.sizes(b, "axes", 3)?.unwrap_or_else(|| (0..starts.len()).map(Dim::from).collect());
    let steps = c.sizes(b, "steps", 4)?.unwrap_or_else(|| vec![Dim::ONE; starts.len()]);
    match lower::known(&axes).zip(lower::known(&steps)) {
        Some((axes, steps)) => b.slice(x, &Bounds::zip(&lower::axes(&axes, b.rank(x))?, &starts, &ends, &steps)?),
        None => b.slice_listed(x, &axes, [&starts, &ends, &steps]),
    }
}

fn split(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let (x, axis, count) = (c.input(0)?, c.axis(b, 0)?, c.node.outputs.len());
    ensure!(count > 0 && c.int("num_outputs", count as i64)? == count as i64, Model, "expected {count} parts");
    let size = b.shape(x)[axis];
    let lengths = c.sizes(b, "split", 1)?.unwrap_or_else(|| {
        // If the size does not divide, the last part is the shorter one.
        let length = b.graph.dims.ceil_div(size, count.into());
        let taken = b.graph.dims.mul(length, (count - 1).into());
        [vec![length; count - 1], vec![b.graph.dims.sub(size, taken)]].concat()
    });
    ensure!(lengths.len() == count, Model, "expected {count} parts, found {}", lengths.len());
    b.split(x, axis, &lengths)
}

fn squeeze(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, listed) = (c.input(0)?, c.sizes(b, "axes", 1)?.unwrap_or_default());
    match lower::known(&listed) {
        _ if listed.is_empty() => b.squeeze_ones(x),
        Some(axes) => b.squeeze(x, &lower::axes(&axes, b.rank(x))?),
        None => b.squeeze_listed(x, &listed),
    }
}

fn unsqueeze(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, listed) = (c.input(0)?, c.sizes(b, "axes", 1)?.ok_or_else(|| missing("axes"))?);
    match lower::known(&listed) {
        Some(axes) => b.unsqueeze(x, &axes),
        None => b.unsqueeze_listed(x, &listed),
    }
}

fn transpose(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = c.input(0)?;
    let order = c.ints("perm")?.unwrap_or_else(|| (0..b.rank(x) as i64).rev().collect());
    b.transpose(x, &lower::axes(&order, b.rank(x))?)
}

fn triangle(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let diagonal = c.optional(1).map_or_else(|| b.scalar(DType::I64, 0.0), Ok)?;
    b.triangle(c.input(0)?, diagonal, c.flag("upper", true)?)
}
