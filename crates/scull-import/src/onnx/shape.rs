//! Constants, shapes and operators that move elements.

use scull_ir::{Binary, DType, Dim, Op, PadMode, Result, Tensor, ValueId, bail, ensure};

use super::Lowering::{Many, One};
use super::call::{missing, unsupported};
use super::{Call, Table, tensor};
use crate::lower::{self, Bounds, Builder, computed_type};

pub const OPERATORS: Table = &[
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
    ("Unsqueeze", One(|b, c| b.unsqueeze(c.input(0)?, &c.list(b, "axes", 1)?.ok_or_else(|| missing("axes"))?))),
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
    let dtype = c.optional_int("dtype")?.map_or(Ok(b.dtype(x)), tensor::dtype)?;
    let diagonals = b.diagonals(rows, columns)?;
    let ones = b.binary_with(Binary::Equal, diagonals, c.int("k", 0)? as f64)?;
    b.cast(ones, computed_type(dtype))
}

fn flatten(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, axis) = (c.input(0)?, c.int("axis", 1)?);
    b.as_matrix(x, if axis < 0 { lower::axis(axis, b.rank(x))? } else { lower::count(axis)? })
}

fn one_hot(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (indices, depth, values) = (b.cast(c.input(0)?, DType::I64)?, b.size(c.input(1)?)?, c.input(2)?);
    ensure!(b.rank(values) == 1, Model, "'values' must be a vector");
    let (negative, count) = (b.binary_with(Binary::Less, indices, 0.0)?, b.tensor_of(DType::I64, &[], vec![depth])?);
    let from_end = b.binary(Binary::Add, indices, count)?;
    let indices = b.select(negative, from_end, indices)?;
    let hot = b.one_hot(indices, depth, lower::axis(c.int("axis", -1)?, b.rank(indices) + 1)?)?;
    let (off, on) = (b.pick(values, 0, Dim::ZERO)?, b.pick(values, 0, Dim::ONE)?);
    b.select(hot, on, off)
}

fn pad(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = c.input(0)?;
    let (rank, amounts) = (b.rank(x), c.sizes(b, "pads", 1)?.ok_or_else(|| missing("pads"))?);
    let axes = c.list(b, "axes", 3)?.map_or(Ok((0..rank).collect()), |axes| lower::axes(&axes, rank))?;
    ensure!(amounts.len() == 2 * axes.len(), Model, "expected {} pads, found {}", 2 * axes.len(), amounts.len());
    let mut pads = vec![(Dim::ZERO, Dim::ZERO); rank];
    for (index, &axis) in axes.iter().enumerate() {
        pads[axis] = (amounts[index], amounts[index + axes.len()]);
    }
    let value = c.float("value", 0.0)?;
    let mode = match (c.text("mode", "constant")?, c.optional(2)) {
        ("constant", Some(value)) => PadMode::Constant(b.floats(value, "constant_value")?.first().map_or(0.0, |&x| x)),
        ("constant", None) => PadMode::Constant(value),
        ("reflect", _) => PadMode::Reflect,
        ("edge", _) => PadMode::Edge,
        (other, _) => return Err(unsupported("mode", other)),
    };
    b.pad(x, &pads, mode)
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

fn slice(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = c.input(0)?;
    let starts = c.sizes(b, "starts", 1)?.ok_or_else(|| missing("starts"))?;
    let ends = c.sizes(b, "ends", 2)?.ok_or_else(|| missing("ends"))?;
    let axes = c.list(b, "axes", 3)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = c.list(b, "steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    b.slice(x, &Bounds::zip(&lower::axes(&axes, b.rank(x))?, &starts, &ends, &steps)?)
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
    let x = c.input(0)?;
    match c.list(b, "axes", 1)?.filter(|axes| !axes.is_empty()) {
        Some(axes) => b.squeeze(x, &lower::axes(&axes, b.rank(x))?),
        None => b.squeeze_ones(x),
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
