//! Convolution, pooling and sampling.

use scull_ir::{Binary, DType, Dim, PoolKind, ReduceKind, Result, Unary, ValueId, ensure};

use super::Lowering::{Many, One};
use super::call::{missing, unsupported};
use super::{Call, Table};
use crate::lower::Layout::ChannelsFirst;
use crate::lower::{self, Builder, Divisor, Padding, Rounding, TransposedSize, Window};

pub const OPERATORS: Table = &[
    ("AffineGrid", One(affine_grid)),
    ("AveragePool", One(|b, c| pool(b, c, PoolKind::Average))),
    ("Col2Im", One(add_windows)),
    ("Conv", One(conv)),
    ("ConvTranspose", One(conv_transpose)),
    ("DeformConv", One(deformable_conv)),
    ("GlobalAveragePool", One(|b, c| b.global_pool(c.input(0)?, PoolKind::Average, ChannelsFirst))),
    ("GlobalLpPool", One(global_norm_pool)),
    ("GlobalMaxPool", One(|b, c| b.global_pool(c.input(0)?, PoolKind::Max, ChannelsFirst))),
    ("GridSample", One(grid_sample)),
    ("LpPool", One(norm_pool)),
    ("MaxPool", Many(max_pool)),
    ("MaxUnpool", One(unpool)),
];

fn window(b: &Builder, c: &Call) -> Result<Window> {
    window_over(c, b.spatial_sizes(c.input(0)?, ChannelsFirst)?.len())
}

fn window_over(c: &Call, axes: usize) -> Result<Window> {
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
    let Some(kernel) = b.shape(weight).get(2..).and_then(crate::lower::known) else {
        return c.ints("kernel_shape").map(|_| weight);
    };
    let stated = c.ints("kernel_shape")?.unwrap_or_else(|| kernel.clone());
    ensure!(stated == kernel, Model, "kernel_shape is {stated:?}, but the weights have {kernel:?}");
    Ok(weight)
}

pub(super) fn conv(b: &mut Builder, c: &Call) -> Result<ValueId> {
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

fn pool_window(b: &Builder, c: &Call) -> Result<(Vec<i64>, Window, Rounding)> {
    let rounding = if c.flag("ceil_mode", false)? { Rounding::KeepIfInside } else { Rounding::Drop };
    Ok((c.ints("kernel_shape")?.ok_or_else(|| missing("kernel_shape"))?, window(b, c)?, rounding))
}

pub(super) fn pool(b: &mut Builder, c: &Call, kind: PoolKind) -> Result<ValueId> {
    let (kernel, window, rounding) = pool_window(b, c)?;
    // The standard divides by all of a window. PyTorch and ONNX Runtime leave out what hangs over the padding, and
    // exported models rely on that. No exporter has dilated averages, so those follow the standard.
    let divisor = match c.flag("count_include_pad", false)? {
        true if rounding != Rounding::Drop && window.dilations.iter().any(|&gap| gap != 1) => Divisor::Whole,
        true => Divisor::Padded,
        false => Divisor::Inside,
    };
    b.pool(c.input(0)?, (kind, divisor), &kernel, &window, rounding)
}

fn max_pool(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let (x, peaks, by_column) = (c.input(0)?, pool(b, c, PoolKind::Max)?, c.flag("storage_order", false)?);
    if !c.wants(1) {
        return Ok(vec![peaks]);
    }
    let ((kernel, window, _), shape) = (pool_window(b, c)?, b.shape(x));
    let (mut positions, area) = (b.peak_positions(x, peaks, &kernel, &window)?, b.graph.dims.product(&shape[2..]));
    if by_column {
        let (cells, axes) = (b.counting(DType::I64, area)?, (0..kernel.len()).rev().collect::<Vec<_>>());
        let cells = b.reshape(cells, shape[2..].iter().rev().copied().collect())?;
        let cells = b.transpose(cells, &axes)?;
        let cells = b.flatten(cells, 0, axes.len())?;
        positions = b.gather(cells, positions, 0)?;
    }
    let planes = b.graph.dims.product(&shape[..2]);
    let planes = b.counting(DType::I64, planes)?;
    let planes = b.reshape(planes, shape[..2].to_vec())?;
    let planes = b.align(planes, 0, shape.len())?;
    Ok(vec![peaks, b.offset(planes, area, positions)?])
}

fn unpool(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, (kernel, window, _)) = (c.input(0)?, pool_window(b, c)?);
    let shape = match c.optional(2) {
        Some(shape) => b.sizes(shape)?,
        None => b.unpooled_shape(x, &kernel, &window)?,
    };
    let (zero, count) = (b.scalar(b.dtype(x), 0.0)?, b.graph.dims.product(&shape));
    let zeros = b.fill(zero, vec![count])?;
    let elements = b.scatter_rows(zeros, c.input(1)?, x, None)?;
    b.reshape(elements, shape)
}

/// The `p`-th root of what `sum` makes of the `p`-th powers of the magnitudes.
fn root_of_powers(
    b: &mut Builder,
    c: &Call,
    sum: &dyn Fn(&mut Builder, ValueId) -> Result<ValueId>,
) -> Result<ValueId> {
    let (order, magnitudes) = (c.int("p", 2)? as f64, b.unary(Unary::Abs, c.input(0)?)?);
    let powers = b.binary_with(Binary::Pow, magnitudes, order)?;
    let sums = sum(b, powers)?;
    b.binary_with(Binary::Pow, sums, 1.0 / order)
}

fn norm_pool(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (kernel, window, rounding) = pool_window(b, c)?;
    root_of_powers(b, c, &|b, powers| {
        let means = b.pool(powers, (PoolKind::Average, Divisor::Whole), &kernel, &window, rounding)?;
        b.affine(means, kernel.iter().map(|&taps| taps as f64).product(), 0.0)
    })
}

fn global_norm_pool(b: &mut Builder, c: &Call) -> Result<ValueId> {
    root_of_powers(b, c, &|b, powers| b.reduce(ReduceKind::Sum, powers, &(2..b.rank(powers)).collect::<Vec<_>>(), true))
}

fn add_windows(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (sizes, kernel) = (b.sizes(c.input(1)?)?, b.sizes(c.input(2)?)?);
    b.add_windows(c.input(0)?, &sizes, &kernel, &window_over(c, sizes.len())?)
}

fn affine_grid(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let shape = b.sizes(c.input(1)?)?;
    b.affine_grid(c.input(0)?, shape.get(2..).unwrap_or_default(), c.flag("align_corners", false)?)
}

fn deformable_conv(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (operands, groups) = ([c.input(0)?, weight(b, c)?, c.input(2)?], c.int("group", 1)?);
    let y = b.deformable_conv(operands, c.optional(4), &window(b, c)?, groups, c.int("offset_group", 1)?)?;
    b.scale_and_shift(y, 1, [None, c.optional(3)])
}

fn grid_sample(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (mode, padding) = (c.text("mode", "linear")?, c.text("padding_mode", "zeros")?);
    b.grid_sample(c.input(0)?, c.input(1)?, mode, padding, c.flag("align_corners", false)?)
}
