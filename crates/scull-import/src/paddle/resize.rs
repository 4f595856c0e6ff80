//! Resizing. Paddle 3.3 changed its arithmetic, so a file gets that of the release that wrote it.

use scull_ir::{DType, Dim, Mapping, Relation, Result, Sampling, Unary, ValueId, ensure};

use super::call::unsupported;
use super::{Call, Operator, one};
use crate::lower::{Builder, Filter, Layout, Placement, Resampling, term};

const OPERANDS: &str = "X OutSize SizeTensor Scale";

pub const OPERATORS: &[Operator] = &[
    one("nearest_interp_v2", "nearest_interp", OPERANDS, |b, c| nearest(b, c, true)),
    one(
        "linear_interp_v2 bilinear_interp_v2 trilinear_interp_v2",
        "linear_interp bilinear_interp trilinear_interp",
        OPERANDS,
        |b, c| linear(b, c, true),
    ),
    one("bicubic_interp_v2", "bicubic_interp", OPERANDS, |b, c| cubic(b, c, true)),
    one("", "interp_antialias", OPERANDS, antialiased),
    one("nearest_interp", "", "", |b, c| nearest(b, c, false)),
    one("linear_interp bilinear_interp trilinear_interp", "", "", |b, c| linear(b, c, false)),
    one("bicubic_interp", "", "", |b, c| cubic(b, c, false)),
];

/// An axis's output size, and the step between source positions if a scale gives it.
type Target = (Dim, Option<f32>);

/// The same, with the step as an f64 scalar.
type Computed = (Dim, Option<ValueId>);

/// The mapping of each spatial axis.
type Mappings<'a> = &'a dyn Fn(usize) -> Mapping;

/// The first version of these operators takes positions from the rounded size even when it has a scale, and so lacks
/// `scale_places`.
fn targets(b: &mut Builder, c: &Call, scale_places: bool) -> Result<Vec<Target>> {
    let (input, given) = (b.spatial_sizes(c.x()?, c.layout()?)?, c.sizes(b, "SizeTensor OutSize")?);
    let scales = match c.optional("Scale") {
        _ if c.optional("SizeTensor").is_some() => None,
        Some(scales) if given.is_none() || b.graph[scales].constant.is_some() => Some(b.floats(scales)?),
        _ => c.floats("scale")?,
    };
    let mut targets = Vec::new();
    if let Some(scales) = scales.filter(|scales| scales.iter().any(|&scale| scale > 0.0)) {
        ensure!([1, input.len()].contains(&scales.len()), Model, "expected {} scales", input.len());
        let has_steps = scale_places && !c.flag("align_corners", true)?;
        for (&size, &scale) in input.iter().zip(scales.iter().cycle()) {
            let (scale, dtype) =
                if c.is_since_3_3 { (scale, DType::F64) } else { (f64::from(scale as f32), DType::F32) };
            targets.push((b.scaled_size(size, scale, dtype)?, has_steps.then_some((1.0 / scale) as f32)));
        }
    } else {
        for name in ["out_d", "out_h", "out_w"].into_iter().skip(3usize.saturating_sub(input.len())) {
            targets.push((Dim::Fixed(c.int(name, -1)?), None));
        }
    }
    let found = given.as_ref().map_or(targets.len(), Vec::len);
    ensure!([found, targets.len()] == [input.len(); 2], Model, "expected {} output sizes, found {found}", input.len());
    // `OutSize` replaces the sizes that a scale gives, but not its steps.
    targets.iter_mut().zip(given.into_iter().flatten()).for_each(|(target, size)| target.0 = size);
    Ok(targets)
}

/// Paddle's kernels go by `interp_method`, whatever the operator's name.
fn require_method(c: &Call, ending: &'static str) -> Result<()> {
    let method = c.text("interp_method", ending)?;
    if method.ends_with(ending) { Ok(()) } else { Err(unsupported("interp_method", method)) }
}

/// `None` unless the scales are data.
fn computed_targets(b: &mut Builder, c: &Call, scale_places: bool) -> Result<Option<Vec<Computed>>> {
    let is_data = |&scales: &ValueId| b.graph[scales].constant.is_none() && c.list("SizeTensor OutSize").is_empty();
    let Some(scales) = c.optional("Scale").filter(is_data) else { return Ok(None) };
    let (input, scales) = (b.spatial_sizes(c.x()?, c.layout()?)?, b.cast(scales, DType::F64)?);
    let scales = b.flatten(scales, 0, b.rank(scales)).and_then(|all| b.expand(all, vec![input.len().into()]))?;
    let exact = term(b.tensor_of(DType::F64, &[input.len()], input.clone())?) * scales;
    let scaled = if c.is_since_3_3 { b.compute(exact)? } else { b.as_single(exact)? };
    let (sizes, steps) = (b.unary(Unary::Floor, scaled)?, b.as_single(term(1.0) / scales)?);
    let (sizes, has_steps) = (b.sizes(sizes)?, scale_places && !c.flag("align_corners", true)?);
    let target = |(axis, size): (usize, Dim)| {
        b.graph.require(size, Relation::AtLeast, Dim::ONE, "a scaled size")?;
        Ok((size, has_steps.then(|| b.pick(steps, 0, axis.into())).transpose()?))
    };
    sizes.into_iter().enumerate().map(target).collect::<Result<_>>().map(Some)
}

/// By the IR's operator, unless the scales are data.
fn resize(b: &mut Builder, c: &Call, scale_places: bool, sampling: Sampling, mapping: Mappings) -> Result<ValueId> {
    if let Some(targets) = computed_targets(b, c, scale_places)? {
        let filter = Filter { sampling, cubic: None, antialias: false, exclude_outside: false };
        return resample_computed(b, c, &targets, mapping, filter);
    }
    let targets = targets(b, c, scale_places)?;
    b.resize(c.x()?, c.layout()?, (sampling, (0..targets.len()).map(mapping).collect()), &targets)
}

fn nearest(b: &mut Builder, c: &Call, scale_places: bool) -> Result<ValueId> {
    require_method(c, "nearest")?;
    let (sampling, mapping) = match c.flag("align_corners", true)? {
        true => (Sampling::Round, Mapping::CornerSteps),
        false => (Sampling::Floor, Mapping::Steps),
    };
    resize(b, c, scale_places, sampling, &|_| mapping)
}

fn linear(b: &mut Builder, c: &Call, scale_places: bool) -> Result<ValueId> {
    require_method(c, "linear")?;
    let axes = b.spatial_sizes(c.x()?, c.layout()?)?.len();
    let (corners, is_centred) = (c.flag("align_corners", true)?, c.int("align_mode", 1)? == 0);
    resize(b, c, scale_places, Sampling::Linear, &|axis| match (corners, is_centred) {
        (true, _) => Mapping::CornerSteps,
        (_, false) => Mapping::Steps,
        _ if c.is_since_3_3 => Mapping::HalfSteps { fused: axis == 0 && axes < 3, or_zero: axes == 2 },
        _ => Mapping::HalfSteps { fused: false, or_zero: true },
    })
}

fn cubic(b: &mut Builder, c: &Call, scale_places: bool) -> Result<ValueId> {
    require_method(c, "cubic")?;
    let filter = Filter { sampling: Sampling::Linear, cubic: Some(-0.75), antialias: false, exclude_outside: false };
    let centred = Mapping::HalfSteps { fused: true, or_zero: false };
    resample(b, c, scale_places, if c.flag("align_corners", true)? { Mapping::Steps } else { centred }, filter)
}

/// `align_corners` changes its steps, but they still start half a step in.
fn antialiased(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let cubic = match c.text("interp_method", "bilinear")? {
        "bilinear" => None,
        "bicubic" => Some(-0.5),
        other => return Err(unsupported("interp_method", other)),
    };
    let filter = Filter { sampling: Sampling::Linear, cubic, antialias: true, exclude_outside: true };
    resample(b, c, true, Mapping::HalfSteps { fused: false, or_zero: false }, filter)
}

fn resample(b: &mut Builder, c: &Call, scale_places: bool, mapping: Mapping, filter: Filter) -> Result<ValueId> {
    let targets = match computed_targets(b, c, scale_places)? {
        Some(targets) => targets,
        None => {
            let known = targets(b, c, scale_places)?;
            let target =
                |(size, step): Target| Ok((size, step.map(|step| b.scalar(DType::F64, step.into())).transpose()?));
            known.into_iter().map(target).collect::<Result<_>>()?
        }
    };
    resample_computed(b, c, &targets, &|_| mapping, filter)
}

fn resample_computed(
    b: &mut Builder,
    c: &Call,
    targets: &[Computed],
    mapping: Mappings,
    filter: Filter,
) -> Result<ValueId> {
    let (mut y, first) = (c.x()?, if c.layout()? == Layout::ChannelsFirst { 2 } else { 1 });
    let is_possible = b.dtype(y).is_float() || filter.sampling != Sampling::Linear;
    ensure!(is_possible, Unsupported, "this filter is not supported on {}", b.dtype(y));
    let (input, corners) = (b.spatial_sizes(y, c.layout()?)?, c.flag("align_corners", true)?);
    let copied = b.are_equal(&input, &targets.iter().map(|target| target.0).collect::<Vec<_>>());
    for (axis, (&size, &(output, step))) in (first..).zip(input.iter().zip(targets)) {
        let [from, to] = [size, output].map(|cells| b.graph.dims.sub(cells, usize::from(corners).into()));
        let to = b.graph.dims.max(to, Dim::ONE);
        let mut factor = match step {
            Some(step) => step,
            None => b.single_ratio(from, to)?,
        };
        if corners || !filter.antialias {
            // A lone output makes no step.
            factor = b.compute(term(output).cast(DType::F64).equals(1.0).select(0.0, factor))?;
        }
        y = b.resample(
            y,
            Resampling {
                axis,
                output,
                factor,
                copied,
                all_copied: copied,
                placement: Placement::Mapped(mapping(axis - first)),
            },
            filter,
        )?;
    }
    Ok(y)
}
