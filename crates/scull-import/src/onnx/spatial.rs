//! Convolution, pooling and resizing.

use scull_ir::{Dim, Mapping, PoolKind, Relation, Result, Sampling, ValueId, ensure};

use super::Lowering::One;
use super::call::{missing, unsupported};
use super::{Call, Table};
use crate::lower::Layout::{ChannelsFirst, ChannelsLast};
use crate::lower::{self, Builder, Divisor, Padding, Rounding, TransposedSize, Window};

pub const OPERATORS: Table = &[
    ("AveragePool", One(|b, c| pool(b, c, PoolKind::Average))),
    ("Conv", One(conv)),
    ("ConvTranspose", One(conv_transpose)),
    ("GlobalAveragePool", One(|b, c| b.global_pool(c.input(0)?, PoolKind::Average, ChannelsFirst))),
    ("GlobalMaxPool", One(|b, c| b.global_pool(c.input(0)?, PoolKind::Max, ChannelsFirst))),
    ("GridSample", One(grid_sample)),
    ("MaxPool", One(|b, c| pool(b, c, PoolKind::Max))),
    ("Resize", One(resize)),
    ("Upsample", One(upsample)),
];

fn window(b: &Builder, c: &Call) -> Result<Window> {
    let axes = b.spatial_sizes(c.input(0)?, ChannelsFirst)?.len();
    let pads = c.ints("pads")?.unwrap_or_else(|| vec![0; 2 * axes]);
    ensure!(pads.len() == 2 * axes, Model, "expected {} pads, found {}", 2 * axes, pads.len());
    let padding = match c.text("auto_pad", "NOTSET")? {
        "NOTSET" | "" => Padding::Explicit((0..axes).map(|axis| (pads[axis], pads[axis + axes])).collect()),
        "VALID" => Padding::Explicit(vec![(0, 0); axes]),
        "SAME_UPPER" => Padding::Same { odd_cell_first: false },
        "SAME_LOWER" => Padding::Same { odd_cell_first: true },
        other => return Err(unsupported("auto_pad", other)),
    };
    let ones = |name| c.ints(name).map(|values| values.unwrap_or_else(|| vec![1; axes]));
    Ok(Window { layout: ChannelsFirst, strides: ones("strides")?, dilations: ones("dilations")?, padding })
}

fn weight(b: &Builder, c: &Call) -> Result<ValueId> {
    let weight = c.input(1)?;
    let kernel = b.filter_sizes(weight)?.split_off(2);
    let stated = c.ints("kernel_shape")?.unwrap_or_else(|| kernel.clone());
    ensure!(stated == kernel, Model, "kernel_shape is {stated:?}, but the weights have {kernel:?}");
    Ok(weight)
}

fn conv(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let y = b.conv(c.input(0)?, weight(b, c)?, &window(b, c)?, c.int("group", 1)?)?;
    b.scale_and_shift(y, 1, [None, c.optional(2)])
}

fn conv_transpose(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, window) = (c.input(0)?, window(b, c)?);
    let sizes = b.spatial_sizes(x, ChannelsFirst)?;
    let extra = c.ints("output_padding")?.unwrap_or_else(|| vec![0; sizes.len()]);
    let odd_cell_first = !matches!(window.padding, Padding::Same { odd_cell_first: false });
    let size = match (c.ints("output_shape")?, &window.padding) {
        (Some(shape), _) => {
            // Some exporters list the batch and the channels too.
            let output = lower::fixed(&shape[shape.len().saturating_sub(sizes.len())..]);
            TransposedSize::Cropped { output, extra, odd_cell_first }
        }
        (None, Padding::Same { .. }) => {
            let grown = |(&size, &stride)| b.graph.dims.mul(size, Dim::Fixed(stride));
            TransposedSize::Cropped {
                output: sizes.iter().zip(&window.strides).map(grown).collect(),
                extra,
                odd_cell_first,
            }
        }
        (None, Padding::Explicit(_)) => TransposedSize::Extra(extra),
    };
    let y = b.conv_transpose(x, weight(b, c)?, &window, c.int("group", 1)?, &size)?;
    b.scale_and_shift(y, 1, [None, c.optional(2)])
}

fn pool(b: &mut Builder, c: &Call, kind: PoolKind) -> Result<ValueId> {
    // It orders the indices, an output that is refused if anything reads it.
    c.ignore(&["storage_order"]);
    let (kernel, window) = (c.ints("kernel_shape")?.ok_or_else(|| missing("kernel_shape"))?, window(b, c)?);
    let rounding = if c.flag("ceil_mode", false)? { Rounding::KeepIfInside } else { Rounding::Drop };
    let divisor = if c.flag("count_include_pad", false)? { Divisor::Padded } else { Divisor::Inside };
    b.pool(c.input(0)?, (kind, divisor), &kernel, &window, rounding)
}

fn grid_sample(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (mode, padding) = (c.text("mode", "linear")?, c.text("padding_mode", "zeros")?);
    b.grid_sample(c.input(0)?, c.input(1)?, mode, padding, c.flag("align_corners", false)?)
}

/// `Upsample`, and `Resize` in opset 10.
fn upsample(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = c.input(0)?;
    let scales = c.floats("scales")?.map_or_else(|| b.floats(c.input(1)?, "scales"), Ok)?;
    let targets = scaled_sizes(b, x, &(0..b.rank(x)).collect::<Vec<_>>(), &scales)?;
    let sampling = match c.text("mode", "nearest")? {
        "linear" | "bilinear" => Sampling::Linear,
        "nearest" if scales.iter().all(|&scale| scale >= 1.0) => Sampling::Floor,
        "nearest" if scales.iter().all(|&scale| scale <= 1.0) => Sampling::Ceil,
        "nearest" => return Err(unsupported("scales", format_args!("{scales:?}"))),
        other => return Err(unsupported("mode", other)),
    };
    resize_axes(b, x, (sampling, Mapping::Asymmetric), &targets)
}

fn resize(b: &mut Builder, c: &Call) -> Result<ValueId> {
    if c.opset < 11 {
        return upsample(b, c);
    }
    // These belong to modes that are refused below.
    c.ignore(&["cubic_coeff_a", "exclude_outside", "extrapolation_value"]);
    c.expect_int("antialias", 0)?;
    let sampling = match (c.text("mode", "nearest")?, c.text("nearest_mode", "round_prefer_floor")?) {
        ("linear", _) => Sampling::Linear,
        ("nearest", "round_prefer_floor") => Sampling::RoundDown,
        ("nearest", "round_prefer_ceil") => Sampling::RoundUp,
        ("nearest", "floor") => Sampling::Floor,
        ("nearest", "ceil") => Sampling::Ceil,
        ("nearest", other) => return Err(unsupported("nearest_mode", other)),
        (other, _) => return Err(unsupported("mode", other)),
    };
    let mapping = match c.text("coordinate_transformation_mode", "half_pixel")? {
        "half_pixel" => Mapping::HalfPixel,
        "pytorch_half_pixel" => Mapping::HalfPixelOrZero,
        "asymmetric" => Mapping::Asymmetric,
        "align_corners" => Mapping::AlignCorners,
        other => return Err(unsupported("coordinate_transformation_mode", other)),
    };
    let (x, policy) = (c.input(0)?, c.text("keep_aspect_ratio_policy", "stretch")?);
    let rank = b.rank(x);
    let axes = c.ints("axes")?.map_or(Ok((0..rank).collect()), |axes| lower::axes(&axes, rank))?;
    let targets = match c.optional(3).filter(|&sizes| b.shape(sizes) != [Dim::ZERO]) {
        Some(_) if policy != "stretch" => return Err(unsupported("keep_aspect_ratio_policy", policy)),
        Some(sizes) => {
            let sizes = b.sizes(sizes)?;
            ensure!(sizes.len() == axes.len(), Model, "expected {} sizes, found {}", axes.len(), sizes.len());
            let mut targets: Vec<Target> = b.shape(x).into_iter().map(|size| (size, None)).collect();
            axes.iter().zip(sizes).for_each(|(&axis, size)| targets[axis].0 = size);
            targets
        }
        None => scaled_sizes(b, x, &axes, &b.floats(c.input(2)?, "scales")?)?,
    };
    resize_axes(b, x, (sampling, mapping), &targets)
}

/// An axis's output size, and the scale that gave it.
type Target = (Dim, Option<f32>);

fn scaled_sizes(b: &mut Builder, x: ValueId, axes: &[usize], scales: &[f64]) -> Result<Vec<Target>> {
    ensure!(scales.len() == axes.len(), Model, "expected {} scales, found {}", axes.len(), scales.len());
    let mut targets: Vec<Target> = b.shape(x).into_iter().map(|size| (size, None)).collect();
    for (&axis, &scale) in axes.iter().zip(scales) {
        targets[axis] = b.scaled_size(targets[axis].0, scale)?;
    }
    Ok(targets)
}

/// ONNX may resize any axis, so the batch and the channels are whichever stay as they are.
fn resize_axes(b: &mut Builder, x: ValueId, method: (Sampling, Mapping), targets: &[Target]) -> Result<ValueId> {
    let shape = b.shape(x);
    let rank = shape.len();
    let kept = |axis: usize| targets[axis].0 == shape[axis] && targets[axis].1.is_none_or(|scale| scale == 1.0);
    if rank >= 3 && kept(0) && !kept(1) && kept(rank - 1) {
        return b.resize(x, ChannelsLast, method, &targets[1..rank - 1]);
    }
    if rank < 3 || (rank == 3 && !(kept(0) && kept(1))) {
        let image = b.unsqueeze(x, &[0, -1])?;
        let image = b.resize(image, ChannelsLast, method, targets)?;
        return b.squeeze(image, &[0, rank + 1]);
    }
    for axis in [0, 1].into_iter().filter(|&axis| !kept(axis)) {
        let may_be_kept = targets[axis].1.is_none() && targets[axis].0.fixed().and(shape[axis].fixed()).is_none();
        ensure!(may_be_kept, Unsupported, "resizing the batch or the channels is not supported");
        b.graph.require(shape[axis], Relation::Equal, targets[axis].0, "the batch or channel counts of a resize")?;
    }
    b.resize(x, ChannelsFirst, method, &targets[2..])
}
