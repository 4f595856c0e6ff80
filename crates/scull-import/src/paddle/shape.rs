//! Constants, shapes and operators that move elements.

use scull_ir::{DType, Dim, PadMode, ReduceKind, Result, Tensor, ValueId, bail, ensure, error};

use super::call::{Attribute, missing, unsupported};
use super::offsets::{run_numbers, running_offsets};
use super::{Call, Operator, list, one};
use crate::files;
use crate::lower::{self, Builder, Layout, term};

/// More parts than any model splits into, since each is a node.
const MAX_PARTS: usize = 1 << 16;

pub const OPERATORS: &[Operator] = &[
    one("assign share_data memcpy", "assign assign_out share_data memcpy", "X Output", |_, c| c.x()),
    one("assign_value", "assign_value", "Output", |b, c| stored_values(b, c, result_type(c)?)),
    one("", "full_int_array", "", integer_array),
    // Their elements are undefined, so zeros will do.
    one("empty", "empty", "ShapeTensor", full),
    one("", "empty_like", "X", full_like),
    one("fill_constant", "full full_with_tensor", "ValueTensor ShapeTensor", full),
    one("fill_any_like fill_zeros_like fill_any", "full_like fill", "X ValueTensor", full_like),
    one("fill_constant_batch_size_like", "full_batch_size_like", "Input", full_with_batch),
    one("range", "arange", "Start End Step", arange),
    one("", "range_v2", "Start End Step", closed_range),
    one("linspace", "linspace", "Start Stop Num", |b, c| linspace(b, c, result_type(c)?)),
    one("logspace", "logspace", "Start Stop Num Base", logspace),
    one("is_empty", "is_empty", "X", |b, c| {
        b.element_count(c.x()?).and_then(|count| b.compute(term(count).equals(0.0)))
    }),
    one("shape", "shape", "Input", |b, c| b.shape_tensor(&b.shape(c.x()?), DType::I32)),
    one("", "shape64", "Input", |b, c| b.shape_tensor(&b.shape(c.x()?), DType::I64)),
    one("size", "numel", "Input", |b, c| b.element_count(c.x()?)),
    one("reshape reshape2", "reshape", "X Shape", reshape),
    one("squeeze squeeze2", "squeeze", "X axes", squeeze),
    one("unsqueeze unsqueeze2", "unsqueeze", "X axes", unsqueeze),
    one("flatten_contiguous_range", "flatten", "X", flatten),
    one("flatten flatten2", "", "", |b, c| b.as_matrix(c.x()?, lower::count(c.int("axis", 1)?)?)),
    one("transpose transpose2", "transpose", "X", transpose),
    one("expand_v2", "expand", "X Shape", expand),
    one("expand_as_v2", "expand_as", "X Y", expand_as),
    one("tile expand", "tile", "X RepeatTimes", tile),
    one("repeat_interleave", "repeat_interleave repeat_interleave_with_tensor_index", "X RepeatsTensor", repeat_each),
    list("broadcast_tensors", "broadcast_tensors", "X", |b, c| b.expand_together(c.list("X"))),
    one("concat", "concat", "X axis", concat),
    one("stack", "stack", "X", stack).giving("Y"),
    list("split", "split", "X sections axis", split),
    list("", "split_with_num", "X axis", split),
    list("unstack", "unstack", "X", unstack).giving("Y"),
    list("unbind", "unbind", "X", unstack),
    list("meshgrid", "meshgrid", "X", meshgrid),
    one("flip reverse", "flip", "X", flip),
    one("roll", "roll", "X ShiftsTensor", roll),
    one("channel_shuffle shuffle_channel", "channel_shuffle shuffle_channel", "X", channel_shuffle),
    one("temporal_shift", "temporal_shift", "X", temporal_shift),
    one("maxout", "maxout", "X", max_out),
    one("pad", "pad", "X pad_value", pad),
    one("pad2d", "", "", pad_image),
    one("pad3d", "pad3d", "X Paddings", pad_volume),
    one("pixel_shuffle", "pixel_shuffle", "X", |b, c| shuffle(b, c, "upscale_factor", Builder::depth_to_space)),
    one("pixel_unshuffle", "pixel_unshuffle", "X", |b, c| shuffle(b, c, "downscale_factor", Builder::space_to_depth)),
];

fn result_type(c: &Call) -> Result<DType> {
    Ok(c.dtype("dtype")?.unwrap_or(DType::F32))
}

fn tensor_from(attribute: &Attribute, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    match attribute {
        Attribute::Ints(values) => Tensor::from_i64(dtype, shape, values),
        Attribute::Floats(values) => Tensor::from_f64(dtype, shape, values),
        Attribute::Text(text) => {
            let number = text.parse().map(|whole| Attribute::Ints(vec![whole]));
            let number = number.or_else(|_| text.parse().map(|real| Attribute::Floats(vec![real])));
            tensor_from(&number.map_err(|_| error!(Model, "'{text}' is not a number"))?, dtype, shape)
        }
    }
}

/// The first of the attributes that is not empty. Old graphs carry all of them.
fn filled<'a>(c: &'a Call, names: &str) -> Option<&'a Attribute<'a>> {
    names.split(' ').filter_map(|name| c.attribute(name)).find(|attribute| match attribute {
        Attribute::Ints(values) => !values.is_empty(),
        Attribute::Floats(values) => !values.is_empty(),
        Attribute::Text(text) => !text.is_empty(),
    })
}

/// The constant that a node holds in its attributes.
pub fn stored_values(b: &mut Builder, c: &Call, dtype: DType) -> Result<ValueId> {
    let shape = files::stored_shape(&c.ints("shape")?.ok_or_else(|| missing("shape"))?)?;
    let values = filled(c, "values fp16_values fp32_values fp64_values int32_values int64_values bool_values");
    b.constant(tensor_from(values.unwrap_or(&Attribute::Ints(Vec::new())), dtype, &shape)?)
}

fn integer_array(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let values = c.ints("value")?.ok_or_else(|| missing("value"))?;
    b.constant(Tensor::from_i64(c.dtype("dtype")?.unwrap_or(DType::I64), &[values.len()], &values)?)
}

fn fill(b: &mut Builder, c: &Call, dtype: DType, shape: Vec<Dim>) -> Result<ValueId> {
    let value = match (c.optional("ValueTensor"), filled(c, "str_value value")) {
        (Some(value), _) => b.cast(value, dtype)?,
        (None, Some(number)) => b.constant(tensor_from(number, dtype, &[])?)?,
        (None, None) => b.scalar(dtype, 0.0)?,
    };
    b.fill(value, shape)
}

fn full(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let shape = c.required_sizes(b, "ShapeTensor ShapeTensorList shape")?;
    fill(b, c, result_type(c)?, shape)
}

fn full_like(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = c.x()?;
    fill(b, c, c.dtype("dtype")?.unwrap_or(b.dtype(x)), b.shape(x))
}

fn full_with_batch(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let mut shape = c.required_sizes(b, "shape")?;
    let axis = lower::axis(c.int("output_dim_idx", 0)?, shape.len())?;
    shape[axis] = b.shape(c.x()?)[c.axis(b, "input_dim_idx", 0)?];
    fill(b, c, result_type(c)?, shape)
}

fn arange(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let start = c.input("Start")?;
    let dtype = c.dtype("dtype")?.unwrap_or(b.dtype(start));
    let (start, end, step) = (b.cast(start, dtype)?, b.cast(c.input("End")?, dtype)?, b.cast(c.input("Step")?, dtype)?);
    b.arange(start, end, step)
}

/// It includes its end.
fn closed_range(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let dtype = c.dtype("dtype")?.unwrap_or(DType::F32);
    let [start, end, step] =
        ["Start", "End", "Step"].map(|slot| b.reshape(c.input(slot)?, Vec::new()).and_then(|own| b.cast(own, dtype)));
    let (start, end, step) = (start?, end?, step?);
    let count = b.compute(((lower::term(end) - start) / step + 1.0).cast(DType::I64)).and_then(|own| b.size(own))?;
    b.counting(dtype, count).and_then(|index| b.compute(lower::term(index) * step + start))
}

fn logspace(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (exponents, base) = (linspace(b, c, DType::F64)?, b.cast(c.input("Base")?, DType::F64)?);
    b.compute(term(base).with(scull_ir::Binary::Pow, exponents).cast(result_type(c)?))
}

fn linspace(b: &mut Builder, c: &Call, dtype: DType) -> Result<ValueId> {
    let count = c.size(b, "Num")?;
    let wide = if dtype.is_float() { dtype } else { DType::F64 };
    let mut end = |slot| b.cast(c.input(slot)?, dtype).and_then(|end| b.cast(end, wide));
    let (start, stop, steps) = (end("Start")?, end("Stop")?, b.counting(wide, count)?);
    let gaps = b.graph.dims.sub(count, Dim::ONE);
    let step = (term(stop) - start) / b.graph.dims.max(gaps, Dim::ONE);
    let step = b.compute(step)?;
    // Each half counts from its own end, so that both ends are exact.
    let (rising, falling) = (term(steps) * step + start, (term(steps) - gaps) * step + stop);
    b.compute((term(steps) * 2.0).below(count).select(rising, falling).cast(dtype))
}

fn reshape(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let target = c.required_sizes(b, "ShapeTensor Shape shape")?;
    b.reshape_inferring(c.x()?, &target, true)
}

/// A listed axis stays if its size is known not to be 1. Paddle plans the rest of the graph on the same rule.
fn squeeze(b: &mut Builder, c: &Call) -> Result<ValueId> {
    if let Some(listed) = c.computed(b, "axes")? {
        return if listed.is_empty() { b.squeeze_ones(c.x()?) } else { b.squeeze_listed(c.x()?, &listed) };
    }
    let (x, listed) = (c.x()?, c.constants(b, "axes")?);
    let shape = b.shape(x);
    if listed.is_empty() || shape.is_empty() {
        return b.squeeze_ones(x);
    }
    let mut axes = listed.iter().map(|&axis| lower::axis(axis, shape.len())).collect::<Result<Vec<_>>>()?;
    axes.retain(|&axis| shape[axis].fixed().is_none_or(|size| size == 1));
    b.squeeze(x, &axes)
}

/// Each position counts in the result of the insertions before it.
fn unsqueeze(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (names, mut shape) = ("AxesTensorList AxesTensor axes", b.shape(c.x()?));
    if let Some(listed) = c.computed(b, names)? {
        return listed.into_iter().try_fold(c.x()?, |x, position| b.unsqueeze_listed(x, &[position]));
    }
    for position in c.constants(b, names)?.into_iter().take(scull_ir::Limit::Rank.get() + 1) {
        shape.insert(lower::axis(position, shape.len() + 1)?, Dim::ONE);
    }
    b.reshape(c.x()?, shape)
}

fn flatten(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = b.raise_rank(c.x()?, 1)?;
    let (first, last) = (c.int("start_axis", 1)?, c.int("stop_axis", 1)?);
    b.flatten(x, lower::axis(first, b.rank(x))?, lower::axis(last, b.rank(x))? + 1)
}

fn transpose(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let order = c.constants(b, "perm axis")?;
    b.transpose(c.x()?, &lower::axes(&order, b.rank(c.x()?))?)
}

/// A size of -1 keeps the input's.
fn expand(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let target = c.required_sizes(b, "Shape expand_shapes_tensor shape")?;
    let x = b.raise_rank(c.x()?, target.len())?;
    let shape = target.into_iter().zip(b.shape(x)).map(|(size, own)| b.unless_negative(size, own)).collect();
    b.expand(x, shape)
}

fn expand_as(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let shape = c.optional("Y").map(|like| b.shape(like)).map_or_else(|| c.required_sizes(b, "target_shape"), Ok)?;
    b.expand(c.x()?, shape)
}

fn tile(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let repeats = c.required_sizes(
        b,
        "RepeatTimes repeat_times_tensor ExpandTimes expand_times_tensor repeat_times expand_times",
    )?;
    let x = b.raise_rank(c.x()?, repeats.len())?;
    b.tile(x, &[vec![Dim::ONE; b.rank(x) - repeats.len()], repeats].concat())
}

fn repeat_each(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, axis) = (c.x()?, c.axis(b, "dim axis", 0)?);
    let Some(repeats) = c.optional("RepeatsTensor") else {
        return c.size(b, "Repeats repeats").and_then(|count| b.repeat_each(x, axis, count));
    };
    let size = b.shape(x)[axis];
    let repeats = b.expand(repeats, vec![size])?;
    let offsets = running_offsets(b, repeats)?;
    let (ends, total) = (b.take_range(offsets, 0, Dim::ONE, size)?, b.pick(offsets, 0, size)?);
    let total = b.size(total)?;
    let sources = run_numbers(b, ends, total)?;
    b.gather(x, sources, axis)
}

fn concat(b: &mut Builder, c: &Call) -> Result<ValueId> {
    // Old graphs were written when scalars were vectors of one element.
    let parts = c.list("X").iter().map(|&part| b.raise_rank(part, 1)).collect::<Result<Vec<_>>>()?;
    c.constant(b, "AxisTensor axis", 0).and_then(|own| b.concat(&parts, own))
}

fn stack(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (axis, rank) = (c.int("axis", 0)?, c.list("X").iter().map(|&part| b.rank(part)).max().unwrap_or(0));
    // As in `concat`, a scalar may stand beside vectors of one element.
    let part = |&part: &ValueId| b.raise_rank(part, rank).and_then(|part| b.unsqueeze(part, &[axis]));
    let parts = c.list("X").iter().map(part).collect::<Result<Vec<_>>>()?;
    b.concat(&parts, axis)
}

fn part_count(count: Option<usize>) -> Result<usize> {
    let count = count.filter(|&count| count <= MAX_PARTS);
    count.ok_or_else(|| error!(Unsupported, "the number of parts must be fixed and at most {MAX_PARTS}"))
}

fn split(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let (x, axis) = (c.x()?, c.axis(b, "AxisTensor axis", 0)?);
    let (size, count) = (b.shape(x)[axis], part_count(Dim::Fixed(c.int("num", 0)?).size())?);
    if count > 0 {
        let length = b.graph.dims.floor_div(size, count.into());
        return b.split(x, axis, &vec![length; count]);
    }
    // One section may be -1, and takes what the others leave.
    let sections = c.required_sizes(b, "SectionsTensorList sections")?;
    let rest = sections.iter().fold(size, |rest, &section| {
        let taken = b.unless_negative(section, Dim::ZERO);
        b.graph.dims.sub(rest, taken)
    });
    let lengths: Vec<Dim> = sections.into_iter().map(|section| b.unless_negative(section, rest)).collect();
    b.split(x, axis, &lengths)
}

fn unstack(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let (x, axis) = (c.x()?, c.axis(b, "axis", 0)?);
    let stated = Dim::Fixed(c.int("num", 0)?).size().filter(|&count| count > 0);
    let parts = b.split(x, axis, &vec![Dim::ONE; part_count(stated.or(b.shape(x)[axis].size()))?])?;
    parts.into_iter().map(|part| b.squeeze(part, &[axis])).collect()
}

fn meshgrid(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let lines = c.list("X").iter().map(|&line| b.flatten(line, 0, b.rank(line))).collect::<Result<Vec<_>>>()?;
    let shape: Vec<Dim> = lines.iter().map(|&line| b.shape(line)[0]).collect();
    let grid = |(axis, line)| b.align(line, axis, shape.len()).and_then(|line| b.expand(line, shape.clone()));
    lines.into_iter().enumerate().map(grid).collect()
}

fn flip(b: &mut Builder, c: &Call) -> Result<ValueId> {
    c.constants(b, "axis").and_then(|own| b.flip(c.x()?, &lower::axes(&own, b.rank(c.x()?))?))
}

/// With no axes, the elements roll in row-major order.
fn roll(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, shifts) = (c.x()?, c.required_sizes(b, "ShiftsTensor shifts")?);
    let (mut y, axes) = match c.constants(b, "axis")? {
        axes if axes.is_empty() => (b.flatten(x, 0, b.rank(x))?, vec![0]),
        axes => (x, axes),
    };
    ensure!(shifts.len() == axes.len(), Model, "expected {} shifts, found {}", axes.len(), shifts.len());
    for (axis, shift) in axes.into_iter().zip(shifts) {
        let axis = lower::axis(axis, b.rank(y))?;
        let (size, dims) = (b.shape(y)[axis], &mut b.graph.dims);
        let period = dims.max(size, Dim::ONE);
        let turns = dims.floor_div(shift, period);
        let whole = dims.mul(turns, period);
        let moved = dims.sub(shift, whole);
        let lengths = [dims.sub(size, moved), moved];
        let parts = b.split(y, axis, &lengths)?;
        y = b.concat(&[parts[1], parts[0]], axis as i64)?;
    }
    b.reshape(y, b.shape(x))
}

fn channel_shuffle(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, groups) = (c.x()?, Dim::Fixed(c.int("groups group", 1)?));
    let mut shape = b.shape(x);
    let axis = lower::axis(c.layout()?.channel_axis(shape.len()) as i64, shape.len())?;
    shape[axis] = b.graph.dims.floor_div(shape[axis], groups);
    shape.insert(axis, groups);
    let grouped = b.reshape(x, shape)?;
    let dealt = b.move_axis(grouped, axis, axis + 1)?;
    b.reshape(dealt, b.shape(x))
}

/// The batch is clips of `seg_num` frames. Some channels come from the frame before, and as many from the frame after.
fn temporal_shift(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, frames, share) = (c.x()?, c.size(b, "seg_num")?, c.float("shift_ratio", 0.25)? as f32);
    let (shape, axis) = (b.shape(x), c.layout()?.channel_axis(4));
    ensure!(shape.len() == 4 && (0.0..=0.5).contains(&share), Model, "expected rank 4, and a ratio of at most 0.5");
    let dims = &mut b.graph.dims;
    let (early, moved) = (dims.scale(shape[axis], share), dims.scale(shape[axis], 2.0 * share));
    let (lengths, clips) =
        ([early, dims.sub(moved, early), dims.sub(shape[axis], moved)], dims.floor_div(shape[0], frames));
    let x = b.reshape(x, [&[clips, frames], &shape[1..]].concat())?;
    let mut runs = b.split(x, axis + 1, &lengths)?;
    for (run, delay) in runs.iter_mut().zip([1, -1]) {
        let mut amounts = [(Dim::ZERO, Dim::ZERO); 5];
        amounts[1] = (Dim::Fixed(delay), Dim::Fixed(-delay));
        *run = b.pad(*run, &amounts, PadMode::Constant(0.0))?;
    }
    let y = b.concat(&runs, axis as i64 + 1)?;
    b.reshape(y, shape)
}

fn max_out(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (axis, members, mut shape) = (c.axis(b, "axis", 1)?, c.size(b, "groups")?, b.shape(c.x()?));
    shape[axis] = b.graph.dims.floor_div(shape[axis], members);
    shape.insert(axis + 1, members);
    let grouped = b.reshape(c.x()?, shape)?;
    b.reduce(ReduceKind::Max, grouped, &[axis + 1], false)
}

fn pad_value(b: &mut Builder, c: &Call) -> Result<PadMode> {
    let Some(value) = c.scalar(b, "pad_value value", DType::F64)? else { return Ok(PadMode::Constant(0.0)) };
    Ok(PadMode::Constant(b.floats(value)?[0]))
}

fn pad(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (amounts, mode) = (c.required_sizes(b, "paddings")?, pad_value(b, c)?);
    b.pad(c.x()?, &amounts.chunks_exact(2).map(|two| (two[0], two[1])).collect::<Vec<_>>(), mode)
}

fn pad_image(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let [top, bottom, left, right] = c.required_sizes(b, "Paddings paddings")?[..] else {
        bail!(Model, "expected 4 paddings");
    };
    pad_spatial_axes(b, c, &[(top, bottom), (left, right)])
}

fn pad_volume(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let [left, right, top, bottom, front, back] = c.required_sizes(b, "Paddings paddings")?[..] else {
        bail!(Model, "expected 6 paddings");
    };
    pad_spatial_axes(b, c, &[(front, back), (top, bottom), (left, right)])
}

fn pad_spatial_axes(b: &mut Builder, c: &Call, spatial: &[(Dim, Dim)]) -> Result<ValueId> {
    let mut amounts = [&[(Dim::ZERO, Dim::ZERO)], spatial].concat();
    amounts.insert(c.layout()?.channel_axis(spatial.len() + 2), (Dim::ZERO, Dim::ZERO));
    let mode = match c.text("mode", "constant")? {
        "constant" => pad_value(b, c)?,
        "reflect" => PadMode::Reflect,
        "replicate" | "edge" => PadMode::Edge,
        "circular" => return b.pad_around(c.x()?, &amounts),
        other => return Err(unsupported("mode", other)),
    };
    b.pad(c.x()?, &amounts, mode)
}

type Shuffle = fn(&mut Builder, ValueId, i64, bool) -> Result<ValueId>;

fn shuffle(b: &mut Builder, c: &Call, factor: &str, rearrange: Shuffle) -> Result<ValueId> {
    let channels = if c.layout()? == Layout::ChannelsFirst { 1 } else { 3 };
    let x = b.move_axis(c.x()?, channels, 1)?;
    let y = rearrange(b, x, c.int(factor, 1)?, true)?;
    b.move_axis(y, 1, channels)
}
