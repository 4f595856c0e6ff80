//! Anchors, and decoding boxes from what a network predicts. A box is its corners `left, top, right, bottom`.

use scull_ir::{Binary, DType, Dim, Relation, Result, Tensor, Unary, ValueId, bail, ensure};

use super::call::unsupported;
use super::regions::row_images;
use super::{Call, Operator, Slots, one, several};
use crate::lower::{Builder, Term, term};

/// More anchors in one cell than any model has.
const MAX_ANCHORS: usize = 1 << 16;

pub const OPERATORS: &[Operator] = &[
    several("prior_box", "prior_box", "Input Image", "Boxes Variances", prior_box),
    several("density_prior_box", "", "", "Boxes Variances", density_prior_box),
    several("anchor_generator", "anchor_generator", "Input", "Anchors Variances", anchor_generator),
    several("yolo_box", "yolo_box", "X ImgSize", "Boxes Scores", yolo_box),
    one("box_coder", "box_coder", "PriorBox PriorBoxVar TargetBox", box_coder).giving("OutputBox"),
    one("box_clip", "", "", box_clip).giving("Output").reading_offsets(),
];

/// The points `x, y` of the first and of the second corner.
pub fn halves(b: &mut Builder, boxes: ValueId) -> Result<[ValueId; 2]> {
    b.split_last(boxes, Dim::Fixed(2))
}

/// Each coordinate, without the last axis.
pub fn corners(b: &mut Builder, boxes: ValueId) -> Result<[ValueId; 4]> {
    let mut corners = b.split_last(boxes, Dim::ONE)?;
    for corner in &mut corners {
        *corner = b.squeeze(*corner, &[b.rank(boxes) - 1])?;
    }
    Ok(corners)
}

pub fn join(b: &mut Builder, [first, second]: [Term; 2]) -> Result<ValueId> {
    let points = [b.compute(first)?, b.compute(second)?];
    b.concat(&points, -1)
}

/// A box that is inside out has none.
pub fn area([left, top, right, bottom]: [ValueId; 4], margin: f64) -> Term {
    let inverted = term(right).below(left) | term(bottom).below(top);
    inverted.select(0.0, (term(right) - left + margin) * (term(bottom) - top + margin))
}

/// The sizes `[N, (width, height)]` of images, from rows that begin with a height and a width.
pub fn image_extents(b: &mut Builder, rows: ValueId) -> Result<ValueId> {
    ensure!(b.rank(rows) == 2, Model, "expected image sizes of rank 2, found {}", b.rank(rows));
    let rows = b.cast(rows, DType::F32)?;
    let sides = [b.take_one(rows, 1, Dim::ONE)?, b.take_one(rows, 1, Dim::ZERO)?];
    b.concat(&sides, 1)
}

fn table<const N: usize>(b: &mut Builder, rows: &[[f64; N]]) -> Result<ValueId> {
    b.constant(Tensor::from_f64(DType::F32, &[rows.len(), N], rows.as_flattened())?)
}

/// The width and the height of a feature map.
fn map_sizes(b: &Builder, x: ValueId) -> Result<[Dim; 2]> {
    let [_, _, height, width] = b.shape(x)[..] else { bail!(Model, "expected rank 4, found {}", b.rank(x)) };
    Ok([width, height])
}

fn map_extent(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    b.tensor_of(DType::F32, &[2], map_sizes(b, x)?.into())
}

/// The point `x, y` of each of a feature map's cells, `[H, W, 1, 2]`.
fn cells(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let [width, height] = map_sizes(b, x)?;
    let mut planes = [b.positions(DType::F32, width, 1, 4)?, b.positions(DType::F32, height, 0, 4)?];
    for plane in &mut planes {
        *plane = b.expand(*plane, vec![height, width, Dim::ONE, Dim::ONE])?;
    }
    b.concat(&planes, 3)
}

fn list(c: &Call, name: &str) -> Result<Vec<f64>> {
    Ok(c.floats(name)?.unwrap_or_default())
}

fn check_anchor_count(factors: &[usize]) -> Result<()> {
    let count = factors.iter().fold(1usize, |count, &factor| count.saturating_mul(factor));
    ensure!(count <= MAX_ANCHORS, Unsupported, "a cell may have at most {MAX_ANCHORS} anchors");
    Ok(())
}

fn with_variances(b: &mut Builder, c: &Call, boxes: ValueId) -> Result<Slots> {
    let Ok(variances) = <[f64; 4]>::try_from(list(c, "variances")?) else { bail!(Model, "expected 4 variances") };
    let boxes = if c.flag("clip", false)? { b.unary(Unary::Clip { low: 0.0, high: 1.0 }, boxes)? } else { boxes };
    let variances = table(b, &[variances])?;
    Ok(vec![vec![boxes], vec![b.expand(variances, b.shape(boxes))?]])
}

/// The centres of the cells in the image, the step between them, and the image's extent.
fn prior_grid(b: &mut Builder, c: &Call) -> Result<[ValueId; 3]> {
    let (extent, steps) = (map_extent(b, c.input("Image")?)?, [c.float("step_w", 0.0)?, c.float("step_h", 0.0)?]);
    let step = if steps.contains(&0.0) { term(extent) / map_extent(b, c.x()?)? } else { term(table(b, &[steps])?) };
    let (step, cells) = (b.compute(step)?, cells(b, c.x()?)?);
    Ok([b.compute((term(cells) + c.float("offset", 0.5)?) * step)?, step, extent])
}

fn prior_box(b: &mut Builder, c: &Call) -> Result<Slots> {
    let (least, most, listed) = (list(c, "min_sizes")?, list(c, "max_sizes")?, list(c, "aspect_ratios")?);
    check_anchor_count(&[least.len().max(1), 2, listed.len() + 1])?;
    let (mut ratios, mut reaches) = (vec![1.0], Vec::new());
    for ratio in listed {
        if ratios.iter().all(|known: &f64| (known - ratio).abs() >= 1e-6) {
            ratios.extend([ratio].into_iter().chain(c.flag("flip", true)?.then_some(1.0 / ratio)));
        }
    }
    for (index, size) in least.into_iter().enumerate() {
        let mut own: Vec<_> =
            ratios.iter().map(|ratio| [size * ratio.sqrt() / 2.0, size / ratio.sqrt() / 2.0]).collect();
        if let Some(larger) = most.get(index) {
            let place = if c.flag("min_max_aspect_ratios_order", false)? { 1 } else { own.len() };
            own.insert(place, [(size * larger).sqrt() / 2.0; 2]);
        }
        reaches.extend(own);
    }
    let ([centres, _, extent], reaches) = (prior_grid(b, c)?, table(b, &reaches)?);
    let boxes = join(b, [(term(centres) - reaches) / extent, (term(centres) + reaches) / extent])?;
    with_variances(b, c, boxes)
}

/// Each size is repeated on a small square grid within the cell, a whole number of pixels apart.
fn density_prior_box(b: &mut Builder, c: &Call) -> Result<Slots> {
    let (sizes, ratios, densities) = (list(c, "fixed_sizes")?, list(c, "fixed_ratios")?, list(c, "densities")?);
    ensure!(sizes.len() == densities.len(), Model, "expected a density for each size");
    let (mut reaches, mut places, mut divisors) = (Vec::new(), Vec::new(), Vec::new());
    for (size, density) in sizes.into_iter().zip(densities) {
        let side = density as usize;
        check_anchor_count(&[ratios.len(), side, side])?;
        check_anchor_count(&[reaches.len()])?;
        for (ratio, cell) in ratios.iter().flat_map(|ratio| (0..side * side).map(move |cell| (ratio, cell))) {
            reaches.push([size * ratio.sqrt() / 2.0, size / ratio.sqrt() / 2.0]);
            places.push([(cell % side) as f64 + 0.5, (cell / side) as f64 + 0.5]);
            divisors.push([density]);
        }
    }
    let ([centres, step, extent], reaches) = (prior_grid(b, c)?, table(b, &reaches)?);
    let [across, down] = b.split_last(step, Dim::ONE)?;
    let pitch = b.compute(((term(across) + down) * 0.5).apply(Unary::Floor))?;
    let shifts = (term(pitch) / table(b, &divisors)?).apply(Unary::Floor) * table(b, &places)?;
    let centres = b.compute(term(centres) - term(pitch) * 0.5 + shifts)?;
    let boxes =
        join(b, [((term(centres) - reaches) / extent).max(0.0), ((term(centres) + reaches) / extent).min(1.0)])?;
    let boxes = if c.flag("flatten_to_2d", false)? { b.flatten(boxes, 0, 3)? } else { boxes };
    with_variances(b, c, boxes)
}

fn anchor_generator(b: &mut Builder, c: &Call) -> Result<Slots> {
    let [across, down] = list(c, "stride")?[..] else { bail!(Model, "expected 2 strides") };
    let (sizes, ratios, offset) = (list(c, "anchor_sizes")?, list(c, "aspect_ratios")?, c.float("offset", 0.5)?);
    check_anchor_count(&[sizes.len(), ratios.len()])?;
    let mut reaches = Vec::new();
    for ratio in ratios {
        let width = (across * down / ratio).sqrt().round();
        let height = f64::from((width as f32 * ratio as f32).round());
        reaches.extend(
            sizes.iter().map(|size| [size / across * width, size / down * height].map(|side| (side - 1.0) / 2.0)),
        );
    }
    let (stride, reaches) = (table(b, &[[across, down]])?, table(b, &reaches)?);
    let centres = term(cells(b, c.x()?)?) * stride + (term(stride) - 1.0) * offset;
    let centres = b.compute(centres)?;
    let boxes = join(b, [term(centres) - reaches, term(centres) + reaches])?;
    with_variances(b, c, boxes)
}

/// Each anchor's channels are a centre, a size, a confidence and the classes. Predicted overlaps may come before all.
fn yolo_box(b: &mut Builder, c: &Call) -> Result<Slots> {
    let (x, anchors, aware) = (c.x()?, list(c, "anchors")?, c.flag("iou_aware", false)?);
    let ([width, height], (anchors, [])) = (map_sizes(b, x)?, anchors.as_chunks::<2>()) else {
        bail!(Model, "each anchor needs a width and a height");
    };
    let (batch, count, classes) = (b.shape(x)[0], Dim::from(anchors.len()), Dim::Fixed(c.int("class_num", 1)?));
    let entries = b.graph.dims.add(classes, Dim::Fixed(5));
    let (all, x) = (b.graph.dims.mul(count, entries), b.move_axis(x, 1, 3)?);
    let runs = b.split(x, 3, &[if aware { count } else { Dim::ZERO }, all])?;
    // From here on, the axes are `[N, H, W, anchors, entries]`.
    let predictions = b.reshape(runs[1], vec![batch, height, width, count, entries])?;
    let fields = b.split(predictions, 4, &[Dim::Fixed(2), Dim::Fixed(2), Dim::ONE, classes])?;
    let sigmoid = |x| term(x).apply(Unary::Sigmoid);
    let mut confidence = sigmoid(fields[2]);
    if aware {
        let (overlap, share) = (b.unsqueeze(runs[0], &[4])?, c.float("iou_aware_factor", 0.5)?);
        confidence = confidence.with(Binary::Pow, 1.0 - share) * sigmoid(overlap).with(Binary::Pow, share);
    }
    let confidence = b.compute(confidence)?;
    let rejected = b.compute(term(confidence).below(c.float("conf_thresh", 0.01)?))?;

    let extent = image_extents(b, c.input("ImgSize")?)?;
    let extent = b.reshape(extent, vec![batch, Dim::ONE, Dim::ONE, Dim::ONE, Dim::Fixed(2)])?;
    let (step, scale) = (term(extent) / map_extent(b, c.x()?)?, c.float("scale_x_y", 1.0)?);
    let (step, cells) = (b.compute(step)?, cells(b, c.x()?)?);
    let centres = b.compute((sigmoid(fields[0]) * scale + (1.0 - scale) / 2.0 + cells) * step)?;
    let reaches = term(table(b, anchors)?) / (2.0 * c.float("downsample_ratio", 32.0)?) * step;
    let reaches = b.compute(term(fields[1]).apply(Unary::Exp) * reaches)?;
    let (mut first, mut second) = (term(centres) - reaches, term(centres) + reaches);
    if c.flag("clip_bbox", true)? {
        (first, second) = (first.max(0.0), second.min(term(extent) - 1.0));
    }
    let boxes = join(b, [first, second].map(|corner| term(rejected).select(0.0, corner)))?;
    let scores = b.compute(sigmoid(fields[3]) * term(rejected).select(0.0, confidence))?;
    let by_anchor = |values| b.move_axis(values, 3, 1).and_then(|values| Ok(vec![b.flatten(values, 1, 4)?]));
    [boxes, scores].into_iter().map(by_anchor).collect()
}

/// The centres and the sizes of boxes.
fn centred(b: &mut Builder, boxes: ValueId, margin: f64) -> Result<[ValueId; 2]> {
    let [first, second] = halves(b, boxes)?;
    let sizes = b.compute(term(second) - first + margin)?;
    Ok([b.compute(term(first) + term(sizes) * 0.5)?, sizes])
}

/// Moves and stretches the priors. A stretch is a logarithm, and at most `largest`.
pub fn decode(b: &mut Builder, priors: ValueId, deltas: ValueId, margin: f64, largest: f64) -> Result<[Term; 2]> {
    let ([centres, sizes], [moves, stretches]) = (centred(b, priors, margin)?, halves(b, deltas)?);
    let centres = b.compute(term(moves) * sizes + centres)?;
    let reaches = b.compute(term(stretches).min(largest).apply(Unary::Exp) * sizes * 0.5)?;
    Ok([term(centres) - reaches, term(centres) + reaches - margin])
}

fn box_coder(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (mut priors, targets) = (c.input("PriorBox")?, c.input("TargetBox")?);
    let margin = f64::from(!c.flag("box_normalized", true)?);
    let mut variances = match (c.optional("PriorBoxVar"), &list(c, "variance")?[..]) {
        (Some(variances), _) => variances,
        (None, []) => table(b, &[[1.0; 4]])?,
        (None, &[x, y, width, height]) => table(b, &[[x, y, width, height]])?,
        _ => bail!(Model, "expected 4 variances"),
    };
    match c.text("code_type", "encode_center_size")? {
        "encode_center_size" => {
            let ([centres, sizes], targets) = (centred(b, priors, margin)?, b.unsqueeze(targets, &[1])?);
            let [first, second] = halves(b, targets)?;
            let moves = ((term(first) + second) * 0.5 - centres) / sizes;
            let stretches = ((term(second) - first + margin) / sizes).apply(Unary::Abs).apply(Unary::Log);
            let deltas = join(b, [moves, stretches])?;
            b.binary(Binary::Div, deltas, variances)
        }
        "decode_center_size" => {
            if c.int("axis", 0)? == 1 {
                (priors, variances) = (b.unsqueeze(priors, &[1])?, b.unsqueeze(variances, &[1])?);
            }
            let deltas = b.binary(Binary::Mul, targets, variances)?;
            let corners = decode(b, priors, deltas, margin, f64::INFINITY)?;
            join(b, corners)
        }
        other => Err(unsupported("code_type", other)),
    }
}

/// `ImInfo` holds each image's height, width and scale, and the boxes belong to the image before it was scaled.
fn box_clip(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (boxes, facts) = (c.x()?, c.input("ImInfo")?);
    let (extents, scales) = (image_extents(b, facts)?, b.take_one(facts, 1, Dim::Fixed(2))?);
    let mut limits = b.compute((term(extents) / scales + 0.5).apply(Unary::Floor) - 1.0)?;
    match row_images(b, c, "Input")? {
        Some((images, _)) => limits = b.gather(limits, images, 0)?,
        None if b.rank(boxes) > 2 => {}
        None => b.graph.require(b.shape(facts)[0], Relation::Equal, Dim::ONE, "the batch size, without LoD,")?,
    }
    let shape = b.shape(boxes);
    let [rows, _, ..] = shape[..] else { bail!(Model, "expected boxes of rank 2 or more") };
    let numbers = b.graph.dims.product(&shape[1..]);
    let pairs = b.graph.dims.floor_div(numbers, Dim::Fixed(2));
    let (points, limits) = (b.reshape(boxes, vec![rows, pairs, Dim::Fixed(2)])?, b.unsqueeze(limits, &[1])?);
    let clipped = b.compute(term(points).min(limits).max(0.0))?;
    b.reshape(clipped, shape)
}
