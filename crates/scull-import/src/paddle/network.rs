//! Convolution, pooling, sampling and norms.

use scull_ir::{Binary, DType, Dim, NormKind, PadMode, PoolKind, Result, ValueId, bail};

use super::call::{fused, missing, unsupported};
use super::{Call, Operator, Slots, one, several};
use crate::lower::{self, Builder, Divisor, Layout, Padding, Rounding, TransposedSize, Window, term};

pub const OPERATORS: &[Operator] = &[
    one("conv2d conv3d depthwise_conv2d", "conv2d conv3d depthwise_conv2d", "Input Filter", conv).giving("Output"),
    one("", "depthwise_conv2d_bias depthwise_conv3d_bias", "Input Filter bias", |b, c| {
        let y = conv(b, c)?;
        b.scale_and_shift(y, c.layout()?.channel_axis(b.rank(y)), [None, c.optional("bias")])
    }),
    one(
        "conv2d_transpose conv3d_transpose depthwise_conv2d_transpose",
        "conv2d_transpose conv3d_transpose depthwise_conv2d_transpose",
        "Input Filter output_size",
        conv_transpose,
    )
    .giving("Output"),
    one("pool2d pool3d", "pool2d pool3d", "X ksize", pool),
    one("", "lp_pool2d", "X", norm_pool),
    several(
        "max_pool2d_with_index max_pool3d_with_index",
        "max_pool2d_with_index max_pool3d_with_index",
        "X",
        "Out Mask",
        pool_with_indices,
    ),
    several(
        "fractional_max_pool2d fractional_max_pool3d",
        "fractional_max_pool2d fractional_max_pool3d",
        "x",
        "out mask",
        fractional_pool,
    ),
    one("unpool unpool3d", "unpool unpool3d", "X Indices output_size", unpool),
    one("spectral_norm", "spectral_norm", "Weight U V", spectral_norm),
    one("deformable_conv deformable_conv_v1", "deformable_conv", "Input Offset Filter Mask", deformable_conv)
        .giving("Output"),
    one("unfold", "unfold", "X", unfold).giving("Y"),
    one("fold", "fold", "X", fold).giving("Y"),
    one("grid_sampler", "grid_sample", "X Grid", grid_sample).giving("Output"),
    one("affine_grid", "affine_grid", "Theta OutputShape", affine_grid).giving("Output"),
    one("affine_channel", "affine_channel", "X Scale Bias", |b, c| {
        b.scale_and_shift(c.x()?, c.layout()?.channel_axis(b.rank(c.x()?)), affine_operands(c))
    }),
    one("lrn", "lrn", "X", local_response_norm),
    one("batch_norm sync_batch_norm", "batch_norm sync_batch_norm", "X Mean Variance Scale Bias", batch_norm)
        .giving("Y"),
    one("layer_norm", "layer_norm", "X Scale Bias", layer_norm).giving("Y"),
    one("instance_norm", "instance_norm", "X Scale Bias", instance_norm).giving("Y"),
    one("group_norm", "group_norm", "X Scale Bias", group_norm).giving("Y"),
    one("softmax", "softmax", "X", |b, c| c.axis(b, "axis", -1).and_then(|own| b.softmax(c.x()?, own)))
        .taking_scalars(),
    one("log_softmax", "log_softmax", "X", |b, c| c.axis(b, "axis", -1).and_then(|own| b.log_softmax(c.x()?, own)))
        .taking_scalars(),
    one("print", "print", "In", |_, c| c.input("In")),
    one("dropout", "dropout", "X Seed dropout_prob", dropout),
];

fn window(b: &Builder, c: &Call) -> Result<Window> {
    let layout = c.layout()?;
    let axes = b.spatial_sizes(c.x()?, layout)?.len();
    let ones = |name| c.ints(name).map(|values| values.unwrap_or_else(|| vec![1; axes]));
    let (strides, mut dilations) = (ones("strides")?, ones("dilations")?);
    let pads = c.ints("paddings")?.unwrap_or_else(|| vec![0; axes]);
    let padding = match c.text("padding_algorithm", "EXPLICIT")? {
        "EXPLICIT" if pads.len() == 2 * axes => Padding::Explicit(pads.chunks(2).map(|two| (two[0], two[1])).collect()),
        "EXPLICIT" => Padding::Explicit(pads.iter().map(|&both| (both, both)).collect()),
        "VALID" => Padding::Explicit(vec![(0, 0); axes]),
        "SAME" => {
            dilations.fill(1);
            Padding::Same { odd_cell_first: false }
        }
        other => return Err(unsupported("padding_algorithm", other)),
    };
    Ok(Window { layout, strides, dilations, padding })
}

/// The bias of an exported convolution is a node of its own, and only Paddle's optimisers put it here.
fn refuse_addends(c: &Call) -> Result<()> {
    if c.list("Bias ResidualData").is_empty() { Ok(()) } else { Err(fused("bias or residual")) }
}

fn conv(b: &mut Builder, c: &Call) -> Result<ValueId> {
    refuse_addends(c)?;
    b.conv(c.x()?, c.input("Filter")?, &window(b, c)?, c.int("groups", 1)?)
}

fn conv_transpose(b: &mut Builder, c: &Call) -> Result<ValueId> {
    refuse_addends(c)?;
    let window = window(b, c)?;
    let size = match c.sizes(b, "output_size")?.filter(|sizes| !sizes.is_empty()) {
        Some(output) => TransposedSize::Extended(output),
        None => {
            let extra = c.ints("output_padding")?.filter(|extra| !extra.is_empty());
            TransposedSize::Extra(extra.unwrap_or_else(|| vec![0; window.strides.len()]))
        }
    };
    b.conv_transpose(c.x()?, c.input("Filter")?, &window, c.int("groups", 1)?, &size)
}

fn pool(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let kind = match c.text("pooling_type", "max")? {
        "max" => PoolKind::Max,
        "avg" => PoolKind::Average,
        other => return Err(unsupported("pooling_type", other)),
    };
    if c.flag("global_pooling", false)? {
        return b.global_pool(c.x()?, kind, c.layout()?);
    }
    if c.flag("adaptive", false)? {
        let output = c.required_sizes(b, "ksize kernel_size")?;
        return b.adaptive_pool(c.x()?, kind, c.layout()?, output);
    }
    let rounding = if c.flag("ceil_mode", false)? { Rounding::Keep } else { Rounding::Drop };
    let kernel = c.constants(b, "ksize kernel_size")?;
    let inside = c.flag("exclusive", true)? || kind == PoolKind::Max;
    let divisor = if inside { Divisor::Inside } else { Divisor::PaddedAsAtStart };
    b.pool(c.x()?, (kind, divisor), &kernel, &window(b, c)?, rounding)
}

/// Unlike ONNX's, it takes the powers of the elements, not of their magnitudes.
fn norm_pool(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (kernel, order) = (c.constants(b, "kernel_size")?, c.float("norm_type", 2.0)?);
    let rounding = if c.flag("ceil_mode", false)? { Rounding::Keep } else { Rounding::Drop };
    let (powers, window) = (b.binary_with(Binary::Pow, c.x()?, order)?, window(b, c)?);
    let means = b.pool(powers, (PoolKind::Average, Divisor::Whole), &kernel, &window, rounding)?;
    let sums = b.affine(means, kernel.iter().map(|&taps| taps as f64).product(), 0.0)?;
    b.binary_with(Binary::Pow, sums, 1.0 / order)
}

fn pool_with_indices(b: &mut Builder, c: &Call) -> Result<Slots> {
    let peaks = pool(b, c)?;
    let positions = if c.flag("adaptive", false)? || c.flag("global_pooling", false)? {
        b.adaptive_peak_positions(c.x()?, peaks)?
    } else {
        c.constants(b, "ksize kernel_size").and_then(|own| b.peak_positions(c.x()?, peaks, &own, &window(b, c)?))?
    };
    Ok(vec![vec![peaks], vec![b.cast(positions, DType::I32)?]])
}

fn fractional_pool(b: &mut Builder, c: &Call) -> Result<Slots> {
    let (counts, kernel, given) =
        (c.constants(b, "output_size")?, c.constants(b, "kernel_size")?, c.float("random_u", 0.0)?);
    let draw = if given == 0.0 { b.noise(None, false, Vec::new(), DType::F32)? } else { b.scalar(DType::F32, given)? };
    let [peaks, positions] = b.fractional_pool(c.input("x")?, &counts, &kernel, draw)?;
    Ok(vec![vec![peaks], vec![b.cast(positions, DType::I32)?]])
}

fn unpool(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, indices) = (c.x()?, c.input("Indices")?);
    let (shape, sizes, rank) = (b.shape(x), c.required_sizes(b, "output_size")?, b.rank(x));
    let (&[batch, channels, ..], Some(skipped)) = (&shape[..], (sizes.len() + 2).checked_sub(rank)) else {
        bail!(Model, "expected an image, and an output size");
    };
    let (area, zero) = (b.graph.dims.product(&sizes[skipped..]), b.scalar(b.dtype(x), 0.0)?);
    let (blank, updates) =
        (b.fill(zero, vec![batch, channels, area])?, [b.flatten(indices, 2, rank)?, b.flatten(x, 2, rank)?]);
    let planes = b.scatter_elements(blank, updates, 2, None)?;
    b.reshape(planes, [&[batch, channels], &sizes[skipped..]].concat())
}

/// Divides weights by their largest singular value, as a few steps of the power method estimate it.
fn spectral_norm(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (weights, mut u, mut v) = (c.input("Weight")?, c.input("U")?, c.input("V")?);
    let matrix = b.move_axis(weights, lower::axis(c.int("dim", 0)?, b.rank(weights))?, 0)?;
    let (matrix, epsilon) = (b.as_matrix(matrix, 1)?, c.float("eps", 1e-12)?);
    let direction = |b: &mut Builder, left, right| {
        let x = b.matmul(left, right)?;
        b.vector_norm(x, 2.0, &[0], false).and_then(|length| b.compute(term(x) / (term(length) + epsilon)))
    };
    for _ in 0..c.int("power_iters", 1)? {
        b.count_node()?;
        v = direction(b, u, matrix)?;
        u = direction(b, matrix, v)?;
    }
    let largest = b.matmul(matrix, v).and_then(|image| b.matmul(u, image))?;
    b.binary(Binary::Div, weights, largest)
}

fn deformable_conv(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let operands = [c.x()?, c.input("Filter")?, c.input("Offset")?];
    b.deformable_conv(operands, c.optional("Mask"), &window(b, c)?, c.int("groups", 1)?, c.int("deformable_groups", 1)?)
}

/// The window of `fold` and `unfold`, whose paddings are top, left, bottom, right.
fn column_window(b: &mut Builder, c: &Call) -> Result<(Vec<i64>, Window)> {
    let [top, left, bottom, right] = c.constants(b, "paddings")?[..] else { bail!(Model, "expected 4 paddings") };
    let (strides, dilations) = (c.constants(b, "strides")?, c.constants(b, "dilations")?);
    let padding = Padding::Explicit(vec![(top, bottom), (left, right)]);
    Ok((c.constants(b, "kernel_sizes")?, Window { layout: Layout::ChannelsFirst, strides, dilations, padding }))
}

/// Each window becomes a column of `[N, C * taps, windows]`.
fn unfold(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (kernel, window) = column_window(b, c)?;
    // A pool checks the window and counts its positions. Nothing reads it.
    let pooled = b.pool(c.x()?, (PoolKind::Max, Divisor::Inside), &kernel, &window, Rounding::Drop)?;
    let (&[_, _, rows, columns], Padding::Explicit(pads)) = (&b.shape(pooled)[..], &window.padding) else {
        bail!(Model, "expected an image of rank 4");
    };
    let amounts = [(0, 0), (0, 0), pads[0], pads[1]].map(|(before, after)| (Dim::Fixed(before), Dim::Fixed(after)));
    let mut y = b.pad(c.x()?, &amounts, PadMode::Constant(0.0))?;
    for (axis, count) in [(1, columns), (0, rows)] {
        let steps = [window.dilations[axis], window.strides[axis]].map(Dim::Fixed);
        let cells = b.window_cells([Dim::Fixed(kernel[axis]), count], steps, Dim::ZERO)?;
        y = b.gather(y, cells, axis + 2)?;
    }
    let y = b.move_axis(y, 3, 4)?;
    let y = b.flatten(y, 4, 6)?;
    b.flatten(y, 1, 4)
}

fn fold(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let ((kernel, window), sizes) = (column_window(b, c)?, c.required_sizes(b, "output_sizes")?);
    b.add_windows(c.x()?, &sizes, &lower::fixed(&kernel), &window)
}

fn affine_grid(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (theta, shape) = (c.input("Theta")?, c.required_sizes(b, "OutputShape output_shape")?);
    let [_, _, ref sizes @ ..] = shape[..] else { bail!(Model, "expected the shape of an image") };
    b.affine_grid(theta, sizes, c.flag("align_corners", true)?)
}

fn grid_sample(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (mode, padding) = (c.text("mode", "bilinear")?, c.text("padding_mode", "zeros")?);
    b.grid_sample(c.x()?, c.input("Grid")?, mode, padding, c.flag("align_corners", true)?)
}

fn affine_operands(c: &Call) -> [Option<ValueId>; 2] {
    [c.optional("Scale"), c.optional("Bias")]
}

fn batch_norm(b: &mut Builder, c: &Call) -> Result<ValueId> {
    if c.flag("trainable_statistics", false)? && !c.flag("use_global_stats", false)? {
        return Err(unsupported("trainable_statistics", true));
    }
    let (x, statistics) = (c.x()?, [c.input("Mean")?, c.input("Variance")?]);
    b.batch_norm(x, c.layout()?.channel_axis(b.rank(x)), statistics, affine_operands(c), c.float("epsilon", 1e-5)?)
}

fn layer_norm(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, axis) = (c.x()?, c.axis(b, "begin_norm_axis", 1)?);
    let normal = b.normalise(NormKind::Layer, x, axis, c.float("epsilon", 1e-5)?)?;
    // The scale and bias are stored flat.
    let mut operands = affine_operands(c);
    for operand in operands.iter_mut().flatten() {
        *operand = b.reshape(*operand, b.shape(x).split_off(axis))?;
    }
    b.scale_and_shift(normal, axis, operands)
}

fn instance_norm(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let normal = b.normalise(NormKind::Layer, c.x()?, 2, c.float("epsilon", 1e-5)?)?;
    b.scale_and_shift(normal, 1, affine_operands(c))
}

fn group_norm(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let channels = c.layout()?.channel_axis(b.rank(c.x()?));
    let x = b.move_axis(c.x()?, channels, 1)?;
    let normal = b.group_norm(x, Dim::Fixed(c.int("groups", 1)?), c.float("epsilon", 1e-5)?)?;
    let normal = b.move_axis(normal, 1, channels)?;
    b.scale_and_shift(normal, channels, affine_operands(c))
}

/// Its `alpha` scales the sum of the squares, not their mean.
fn local_response_norm(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (channels, size) = (c.layout()?.channel_axis(b.rank(c.x()?)), c.int("n", 5)?);
    let numbers = [c.float("alpha", 1e-4)? * size as f64, c.float("k", 2.0)?, c.float("beta", 0.75)?];
    let x = b.move_axis(c.x()?, channels, 1)?;
    let y = b.local_response_norm(x, size, numbers)?;
    b.move_axis(y, 1, channels)
}

fn dropout(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = c.x()?;
    if c.text("dropout_implementation mode", "downgrade_in_infer")? == "upscale_in_train" {
        return Ok(x);
    }
    let dropped = c.scalar(b, "dropout_prob p", b.dtype(x))?.ok_or_else(|| missing("dropout_prob"))?;
    let kept = b.affine(dropped, -1.0, 1.0)?;
    b.binary(Binary::Mul, x, kept)
}
