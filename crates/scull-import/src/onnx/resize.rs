//! `Resize` and `Upsample`. The common cases are the IR's operator, and the rest go one axis at a time.

use scull_ir::{DType, Dim, Mapping, Relation, Result, Sampling, Unary, ValueId, ensure};

use super::Lowering::One;
use super::call::unsupported;
use super::{Call, Table};
use crate::lower::Layout::{ChannelsFirst, ChannelsLast};
use crate::lower::{self, Builder, Filter, Placement, Resampling, term};

pub const OPERATORS: Table = &[("Resize", One(resize)), ("Upsample", One(upsample))];

/// An axis's output size, and the scale that gave it.
type Target = (Dim, Option<f32>);

/// What decides the output's sizes, with one entry for each resized axis.
enum Request {
    Sizes(Vec<Dim>),
    Scales(Vec<f64>),
    /// Sizes and f64 scalars, where the scales are not known at load.
    Computed(Vec<(Dim, ValueId)>),
}

/// `Upsample`, and `Resize` in opset 10.
fn upsample(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = c.input(0)?;
    let axes: Vec<usize> = (0..b.rank(x)).collect();
    let request =
        c.floats("scales")?.map_or_else(|| by_scales(b, x, &axes, c.input(1)?), |own| Ok(Request::Scales(own)))?;
    let sampling = match (c.text("mode", "nearest")?, &request) {
        ("linear" | "bilinear", _) => Sampling::Linear,
        ("nearest", _) if c.node.op_type == "Upsample" => Sampling::Floor,
        ("nearest", Request::Scales(scales)) if scales.iter().all(|&scale| scale >= 1.0) => Sampling::Floor,
        ("nearest", Request::Scales(scales)) if scales.iter().all(|&scale| scale <= 1.0) => Sampling::Ceil,
        ("nearest", _) => return Err(unsupported("scales", "anything but constants that all enlarge or all shrink")),
        (other, _) => return Err(unsupported("mode", other)),
    };
    let filter = Filter { sampling, cubic: None, antialias: false, exclude_outside: false };
    resize_axes(b, x, &axes, request, filter, &mut |_, _| Ok(Placement::Mapped(Mapping::Asymmetric)))
}

fn resize(b: &mut Builder, c: &Call) -> Result<ValueId> {
    if c.opset < 11 {
        return upsample(b, c);
    }
    let (x, policy) = (c.input(0)?, c.text("keep_aspect_ratio_policy", "stretch")?);
    let axes = c.ints("axes")?.map_or(Ok((0..b.rank(x)).collect()), |axes| lower::axes(&axes, b.rank(x)))?;
    let request = match c.optional(3).filter(|&sizes| b.shape(sizes) != [Dim::ZERO]) {
        Some(sizes) => by_sizes(b, x, &axes, sizes, policy)?,
        None => by_scales(b, x, &axes, c.input(2)?)?,
    };
    let (mode, outside) =
        (c.text("coordinate_transformation_mode", "half_pixel")?, c.float("extrapolation_value", 0.0)?);
    resize_axes(b, x, &axes, request, filter(c)?, &mut |b, index| {
        Ok(match mode {
            "half_pixel" => Placement::Mapped(Mapping::HalfPixel),
            "pytorch_half_pixel" => Placement::Mapped(Mapping::HalfPixelOrZero),
            "asymmetric" => Placement::Mapped(Mapping::Asymmetric),
            "align_corners" => Placement::Mapped(Mapping::AlignCorners),
            "half_pixel_symmetric" => Placement::Symmetric,
            "tf_half_pixel_for_nn" => Placement::Centres,
            "tf_crop_and_resize" => {
                let region = b.reshape(c.input(1)?, vec![(2 * axes.len()).into()])?;
                let region = b.cast(region, DType::F64)?;
                let (start, end) = (b.pick(region, 0, index.into())?, b.pick(region, 0, (index + axes.len()).into())?);
                Placement::Cropped { start, end, outside }
            }
            other => return Err(unsupported("coordinate_transformation_mode", other)),
        })
    })
}

fn filter(c: &Call) -> Result<Filter> {
    let (mode, coefficient) = (c.text("mode", "nearest")?, c.float("cubic_coeff_a", -0.75)?);
    let sampling = match (mode, c.text("nearest_mode", "round_prefer_floor")?) {
        ("linear" | "cubic", _) => Sampling::Linear,
        ("nearest", "round_prefer_floor") => Sampling::RoundDown,
        ("nearest", "round_prefer_ceil") => Sampling::RoundUp,
        ("nearest", "floor") => Sampling::Floor,
        ("nearest", "ceil") => Sampling::Ceil,
        ("nearest", other) => return Err(unsupported("nearest_mode", other)),
        (other, _) => return Err(unsupported("mode", other)),
    };
    let (antialias, exclude_outside) = (c.flag("antialias", false)?, c.flag("exclude_outside", false)?);
    Ok(Filter { sampling, cubic: (mode == "cubic").then_some(coefficient), antialias, exclude_outside })
}

fn by_scales(b: &mut Builder, x: ValueId, axes: &[usize], scales: ValueId) -> Result<Request> {
    if b.graph[scales].constant.is_some() {
        return b.floats(scales).map(Request::Scales);
    }
    let scales = b.reshape(scales, vec![axes.len().into()])?;
    let scales = b.cast(scales, DType::F64)?;
    computed(b, x, axes, scales, 0.0)
}

fn by_sizes(b: &mut Builder, x: ValueId, axes: &[usize], sizes: ValueId, policy: &str) -> Result<Request> {
    let kind = match policy {
        "stretch" => return b.sizes(sizes).map(Request::Sizes),
        "not_larger" => scull_ir::ReduceKind::Min,
        "not_smaller" => scull_ir::ReduceKind::Max,
        other => return Err(unsupported("keep_aspect_ratio_policy", other)),
    };
    let (own, wanted) = (lengths(b, x, axes)?, b.reshape(sizes, vec![axes.len().into()])?);
    let ratios = b.as_single(term(wanted).cast(DType::F64) / own)?;
    let scale = b.reduce(kind, ratios, &[0], true)?;
    let scales = b.expand(scale, b.shape(own))?;
    computed(b, x, axes, scales, 0.5)
}

fn lengths(b: &mut Builder, x: ValueId, axes: &[usize]) -> Result<ValueId> {
    b.tensor_of(DType::F64, &[axes.len()], axes.iter().map(|&axis| b.shape(x)[axis]).collect())
}

/// The sizes are `floor(size * scale + rounding)`, of which the product is an f32's.
fn computed(b: &mut Builder, x: ValueId, axes: &[usize], scales: ValueId, rounding: f64) -> Result<Request> {
    let own = lengths(b, x, axes)?;
    let scaled = b.as_single(term(own) * scales)?;
    let sizes = b.compute((term(scaled) + rounding).apply(Unary::Floor))?;
    let targets =
        b.sizes(sizes)?.into_iter().enumerate().map(|(index, size)| Ok((size, b.pick(scales, 0, index.into())?)));
    targets.collect::<Result<_>>().map(Request::Computed)
}

/// `placement` takes an index into `axes`.
fn resize_axes(
    b: &mut Builder,
    x: ValueId,
    axes: &[usize],
    request: Request,
    filter: Filter,
    placement: &mut dyn FnMut(&mut Builder, usize) -> Result<Placement>,
) -> Result<ValueId> {
    let (shape, dtype) = (b.shape(x), b.dtype(x));
    let (listed, scales): (Vec<Target>, Vec<Option<ValueId>>) = match request {
        Request::Sizes(sizes) => sizes.into_iter().map(|size| ((size, None), None)).unzip(),
        Request::Computed(both) => both.into_iter().map(|(size, scale)| ((size, None), Some(scale))).unzip(),
        Request::Scales(scales) => {
            ensure!(scales.len() == axes.len(), Model, "expected {} scales, found {}", axes.len(), scales.len());
            let target = |(&axis, scale)| {
                let size = b.scaled_size(shape[axis], scale, DType::F32)?;
                Ok(((size, Some(scale as f32)), Some(b.scalar(DType::F64, scale)?)))
            };
            axes.iter().zip(scales).map(target).collect::<Result<_>>()?
        }
    };
    ensure!(listed.len() == axes.len(), Model, "expected {} sizes, found {}", axes.len(), listed.len());
    let mut targets: Vec<Target> = shape.iter().map(|&size| (size, None)).collect();
    axes.iter().zip(&listed).for_each(|(&axis, &target)| targets[axis] = target);
    let known = listed.iter().zip(&scales).all(|(target, scale)| target.1.is_some() == scale.is_some());
    if let (Placement::Mapped(mapping), true) = (placement(b, 0)?, known && filter.cubic.is_none() && !filter.antialias)
        && let Some(y) = resize_image(b, x, (filter.sampling, mapping), &targets)?
    {
        return Ok(y);
    }
    let widened = !dtype.is_float() && filter.sampling == Sampling::Linear;
    let mut y = if widened { b.cast(x, DType::F64)? } else { x };
    let unchanged = b.are_equal(&shape, &targets.iter().map(|target| target.0).collect::<Vec<_>>());
    for (index, (&axis, scale)) in axes.iter().zip(scales).enumerate() {
        let (size, output, placement) = (shape[axis], targets[axis].0, placement(b, index)?);
        // As in ONNX Runtime, even a crop leaves an axis alone if its scale is 1.
        if output != size || scale.is_some_and(|scale| b.graph.scalar_value(scale) != Some(1.0)) {
            let factor = scale.map_or_else(|| b.single_ratio(output, size), Ok)?;
            let copied = if filter.antialias { b.is_equal(output, size) } else { unchanged };
            y = b.resample(y, Resampling { axis, output, factor, copied, all_copied: unchanged, placement }, filter)?;
        }
    }
    if widened && (filter.antialias || filter.cubic.is_some()) {
        nearest_integers(b, y, dtype)
    } else {
        b.cast(y, dtype)
    }
}

/// Rounds, and keeps a cubic's overshoot inside the range of bytes.
fn nearest_integers(b: &mut Builder, x: ValueId, dtype: DType) -> Result<ValueId> {
    let whole = term(x).apply(Unary::Round);
    let whole = b.compute(match dtype {
        DType::U8 => whole.max(0.0).min(255.0),
        DType::I8 => whole.max(-128.0).min(127.0),
        _ => whole,
    })?;
    b.cast(whole, dtype)
}

/// The IR's operator, if it can be used. ONNX may resize any axis, so the batch and the channels are whichever stay.
fn resize_image(
    b: &mut Builder,
    x: ValueId,
    (sampling, mapping): (Sampling, Mapping),
    targets: &[Target],
) -> Result<Option<ValueId>> {
    let shape = b.shape(x);
    let (rank, method) = (shape.len(), |axes| (sampling, vec![mapping; axes]));
    let kept = |axis: usize| targets[axis].0 == shape[axis] && targets[axis].1.is_none_or(|scale| scale == 1.0);
    if rank >= 3 && kept(0) && !kept(1) && kept(rank - 1) {
        return b.resize(x, ChannelsLast, method(rank - 2), &targets[1..rank - 1]).map(Some);
    }
    if rank < 3 || (rank == 3 && !(kept(0) && kept(1))) {
        let image = b.unsqueeze(x, &[0, -1])?;
        let image = b.resize(image, ChannelsLast, method(rank), targets)?;
        return b.squeeze(image, &[0, rank + 1]).map(Some);
    }
    let may_be_kept =
        |axis: usize| targets[axis].1.is_none() && targets[axis].0.fixed().and(shape[axis].fixed()).is_none();
    // Sizes that are data do not show where the channels are. A model fixes their number, if it fixes any.
    let may_be_channels_last =
        !kept(1) && may_be_kept(rank - 1) && (shape[1].fixed().is_none() || shape[rank - 1].fixed().is_some());
    if may_be_channels_last || ![0, 1].into_iter().all(|axis| kept(axis) || may_be_kept(axis)) {
        return Ok(None);
    }
    for axis in [0, 1] {
        b.graph.require(shape[axis], Relation::Equal, targets[axis].0, "the batch or channel counts of a resize")?;
    }
    b.resize(x, ChannelsFirst, method(rank - 2), &targets[2..]).map(Some)
}
