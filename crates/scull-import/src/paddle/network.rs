//! Convolution, pooling, resizing, products and norms.

use scull_ir::{Binary, Dim, Mapping, NormKind, PoolKind, Result, Sampling, ValueId, ensure};

use super::call::{missing, unsupported};
use super::{Call, Operator, one};
use crate::lower::{self, Builder, Divisor, Padding, Rounding, TransposedSize, Window};

const RESIZE_OPERANDS: &str = "X OutSize SizeTensor Scale";

pub const OPERATORS: &[Operator] = &[
    one("conv2d conv3d depthwise_conv2d", "conv2d conv3d depthwise_conv2d", "Input Filter", conv).giving("Output"),
    one(
        "conv2d_transpose conv3d_transpose depthwise_conv2d_transpose",
        "conv2d_transpose conv3d_transpose depthwise_conv2d_transpose",
        "Input Filter output_size",
        conv_transpose,
    )
    .giving("Output"),
    one("pool2d pool3d", "pool2d pool3d", "X ksize", pool),
    one("max_pool2d_with_index", "max_pool2d_with_index", "X", pool),
    one("nearest_interp_v2", "nearest_interp", RESIZE_OPERANDS, |b, c| resize(b, c, false, true)),
    one(
        "linear_interp_v2 bilinear_interp_v2 trilinear_interp_v2",
        "linear_interp bilinear_interp trilinear_interp",
        RESIZE_OPERANDS,
        |b, c| resize(b, c, true, true),
    ),
    one("nearest_interp", "", "", |b, c| resize(b, c, false, false)),
    one("bilinear_interp", "", "", |b, c| resize(b, c, true, false)),
    one("grid_sampler", "grid_sample", "X Grid", grid_sample).giving("Output"),
    one("matmul matmul_v2 bmm", "matmul bmm", "X Y", matmul),
    one("einsum", "einsum", "Operands", |b, c| b.einsum(c.text("equation", "")?, c.list("Operands"))),
    one("mul", "", "", flattening_matmul),
    one("batch_norm sync_batch_norm", "batch_norm sync_batch_norm", "X Mean Variance Scale Bias", batch_norm)
        .giving("Y"),
    one("layer_norm", "layer_norm", "X Scale Bias", layer_norm).giving("Y"),
    one("instance_norm", "instance_norm", "X Scale Bias", instance_norm).giving("Y"),
    one("group_norm", "group_norm", "X Scale Bias", group_norm).giving("Y"),
    one("softmax", "softmax", "X", |b, c| b.softmax(c.x()?, c.axis(b, "axis", -1)?)),
    one("log_softmax", "log_softmax", "X", |b, c| b.log_softmax(c.x()?, c.axis(b, "axis", -1)?)),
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

/// Graphs that Paddle's oneDNN passes have rewritten fold more into a convolution.
fn refuse_fusion(c: &Call) -> Result<()> {
    let plain = c.list("Bias ResidualData").is_empty() && c.text("fuse_activation", "")?.is_empty();
    ensure!(plain, Unsupported, "a fused bias, residual or activation is not supported: use the model as exported");
    Ok(())
}

fn conv(b: &mut Builder, c: &Call) -> Result<ValueId> {
    refuse_fusion(c)?;
    b.conv(c.x()?, c.input("Filter")?, &window(b, c)?, c.int("groups", 1)?)
}

fn conv_transpose(b: &mut Builder, c: &Call) -> Result<ValueId> {
    refuse_fusion(c)?;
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

/// The first version of these operators takes positions from the rounded output size even when it has a scale.
fn resize(b: &mut Builder, c: &Call, linear: bool, scale_places: bool) -> Result<ValueId> {
    let (x, layout) = (c.x()?, c.layout()?);
    let input = b.spatial_sizes(x, layout)?;
    let scales = c.optional("Scale").map_or_else(|| c.floats("scale"), |scales| b.floats(scales, "Scale").map(Some));
    let mut targets = Vec::new();
    if let Some(sizes) = c.sizes(b, "SizeTensor OutSize")? {
        targets.extend(sizes.into_iter().map(|size| (size, None)));
    } else if let Some(scales) = scales?.filter(|scales| scales.iter().any(|&scale| scale > 0.0)) {
        ensure!([1, input.len()].contains(&scales.len()), Model, "expected {} scales", input.len());
        for (&size, &scale) in input.iter().zip(scales.iter().cycle()) {
            let (output, scale) = b.scaled_size(size, scale)?;
            targets.push((output, scale.filter(|_| scale_places)));
        }
    } else {
        for name in ["out_d", "out_h", "out_w"].into_iter().skip(3usize.saturating_sub(input.len())) {
            targets.push((Dim::Fixed(c.int(name, -1)?), None));
        }
    }
    let method = match (linear, c.flag("align_corners", true)?) {
        (true, true) => (Sampling::Linear, Mapping::AlignCorners),
        (true, false) if c.int("align_mode", 1)? == 0 => (Sampling::Linear, Mapping::HalfPixelOrZero),
        (true, false) => (Sampling::Linear, Mapping::Asymmetric),
        (false, true) => (Sampling::RoundUp, Mapping::AlignCorners),
        (false, false) => (Sampling::Floor, Mapping::Asymmetric),
    };
    b.resize(x, layout, method, &targets)
}

fn grid_sample(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (mode, padding) = (c.text("mode", "bilinear")?, c.text("padding_mode", "zeros")?);
    b.grid_sample(c.x()?, c.input("Grid")?, mode, padding, c.flag("align_corners", true)?)
}

fn matmul(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = b.matrix_transposed(c.x()?, c.flag("trans_x transpose_x transpose_X", false)?)?;
    let y = b.matrix_transposed(c.input("Y")?, c.flag("trans_y transpose_y transpose_Y", false)?)?;
    let product = b.matmul(x, y)?;
    b.affine(product, c.float("alpha", 1.0)?, 0.0)
}

fn flattening_matmul(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, y) = (c.x()?, c.input("Y")?);
    let (x_split, y_split) = (lower::count(c.int("x_num_col_dims", 1)?)?, lower::count(c.int("y_num_col_dims", 1)?)?);
    let (left, right) = (b.as_matrix(x, x_split)?, b.as_matrix(y, y_split)?);
    let product = b.matmul(left, right)?;
    b.reshape(product, [&b.shape(x)[..x_split], &b.shape(y)[y_split..]].concat())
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

fn dropout(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = c.x()?;
    if c.text("dropout_implementation mode", "downgrade_in_infer")? == "upscale_in_train" {
        return Ok(x);
    }
    let dropped = c.scalar(b, "dropout_prob p", b.dtype(x))?.ok_or_else(|| missing("dropout_prob"))?;
    let kept = b.affine(dropped, -1.0, 1.0)?;
    b.binary(Binary::Mul, x, kept)
}
