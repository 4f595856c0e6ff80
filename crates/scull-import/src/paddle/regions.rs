//! The stages of two-stage detectors: proposing regions, sharing them among a pyramid's levels, and pooling them.

use scull_ir::{DType, Dim, Nms, Op, ReduceKind, RegionPool, Relation, Result, Unary, ValueId, bail, ensure};

use super::boxes::{area, corners, decode, halves, image_extents, join};
use super::offsets::running_offsets;
use super::suppression::{count_true, suppress};
use super::{Call, Operator, Slots, one, several};
use crate::lower::{self, Builder, term};

/// More levels than any pyramid has, since each is a result.
const MAX_LEVELS: i64 = 64;
const PROPOSAL_OPERANDS: &str = "Scores BboxDeltas ImShape Anchors Variances";

pub const OPERATORS: &[Operator] = &[
    several("generate_proposals", "", "", "RpnRois RpnRoiProbs RpnRoisNum LoD", |b, c| {
        let mut results = propose(b, c)?;
        results.push(vec![running_offsets(b, results[2][0])?]);
        Ok(results)
    }),
    several(
        "generate_proposals_v2",
        "generate_proposals",
        PROPOSAL_OPERANDS,
        "RpnRois RpnRoiProbs RpnRoisNum",
        propose,
    ),
    several(
        "distribute_fpn_proposals",
        "distribute_fpn_proposals",
        "FpnRois RoisNum",
        "MultiFpnRois MultiLevelRoIsNum RestoreIndex",
        distribute,
    ),
    several(
        "collect_fpn_proposals",
        "collect_fpn_proposals",
        "MultiLevelRois MultiLevelScores MultiLevelRoIsNum",
        "FpnRois RoisNum",
        collect,
    ),
    one("roi_align", "roi_align", "X ROIs RoisNum", roi_align).reading_offsets(),
    one("roi_pool", "roi_pool", "X ROIs RoisNum", |b, c| pool_whole_pixels(b, c, false)).reading_offsets(),
    one("psroi_pool", "psroi_pool", "X ROIs RoisNum", |b, c| pool_whole_pixels(b, c, true)).reading_offsets(),
];

/// For each of `rows`, the run between two offsets that it belongs to, and the number of runs. There is a
/// run for each image, and so few that every row is compared with them all.
fn owners(b: &mut Builder, offsets: ValueId, rows: Dim) -> Result<(ValueId, Dim)> {
    let batch = b.graph.dims.sub(b.shape(offsets)[0], Dim::ONE);
    let ends = b.take_range(offsets, 0, Dim::ONE, batch)?;
    let passed = term(b.positions(DType::I64, rows, 0, 2)?).at_least(ends).cast(DType::I64);
    let passed = b.compute(passed)?;
    Ok((b.reduce(ReduceKind::Sum, passed, &[1], false)?, batch))
}

fn counted_images(b: &mut Builder, counts: ValueId, rows: ValueId) -> Result<(ValueId, Dim)> {
    ensure!(b.rank(rows) > 0, Model, "expected rows of boxes, found a scalar");
    let offsets = running_offsets(b, counts)?;
    owners(b, offsets, b.shape(rows)[0])
}

/// The image of each of an operand's rows, and the number of images, from `RoisNum` or else the operand's LoD.
pub fn row_images(b: &mut Builder, c: &Call, slot: &str) -> Result<Option<(ValueId, Dim)>> {
    let rows = c.input(slot)?;
    match (c.optional("RoisNum"), c.offsets(slot), b.shape(rows).first()) {
        (Some(counts), ..) => counted_images(b, counts, rows).map(Some),
        (None, Some(offsets), Some(&rows)) => owners(b, offsets, rows).map(Some),
        _ => Ok(None),
    }
}

/// The first version has `ImInfo`, whose third column scales the least size.
fn propose(b: &mut Builder, c: &Call) -> Result<Slots> {
    let (scores, deltas) = (b.move_axis(c.input("Scores")?, 1, 3)?, b.move_axis(c.input("BboxDeltas")?, 1, 3)?);
    let scores = b.as_matrix(scores, 1)?;
    let (batch, total, four) = (b.shape(scores)[0], b.shape(scores)[1], Dim::Fixed(4));
    let limited = |b: &mut Builder, names, size| {
        c.int(names, 0).map(|limit| if limit > 0 { b.graph.dims.min(size, Dim::Fixed(limit)) } else { size })
    };
    let candidates = limited(b, "pre_nms_topN pre_nms_top_n", total)?;
    let [scores, best] = b.top_k(scores, 1, candidates, true)?;
    let rows = term(b.positions(DType::I64, batch, 0, 2)?) * total + best;
    let (rows, all) = (b.compute(rows)?, b.graph.dims.mul(batch, total));
    let mut take =
        |values, count, rows| b.reshape(values, vec![count, four]).and_then(|table| b.gather(table, rows, 0));
    let deltas = term(take(deltas, all, rows)?) * take(c.input("Variances")?, total, best)?;
    let (anchors, margin) = (take(c.input("Anchors")?, total, best)?, f64::from(c.flag("pixel_offset", true)?));
    let (deltas, extents) = (b.compute(deltas)?, image_extents(b, c.input("ImInfo ImShape")?)?);
    let extents = b.unsqueeze(extents, &[1])?;
    let decoded = decode(b, anchors, deltas, margin, (1000.0f64 / 16.0).ln())?;
    let boxes = join(b, decoded.map(|corner| corner.min(term(extents) - margin).max(0.0)))?;

    // Paddle also asks that a centre be inside the image, as it is after clipping.
    let [first, second] = halves(b, boxes)?;
    let mut sides = term(second) - first;
    if let Some(facts) = c.optional("ImInfo") {
        let scales = b.take_one(facts, 1, Dim::Fixed(2))?;
        sides = sides / b.unsqueeze(scales, &[1])?;
    }
    let sides = b.compute(sides + margin)?;
    let large = term(b.reduce(ReduceKind::Min, sides, &[2], false)?).at_least(c.float("min_size", 0.1)?.max(1.0));
    let entrants = b.compute(large.select(scores, f64::NEG_INFINITY))?;
    let (entrants, decay) = (b.unsqueeze(entrants, &[1])?, c.float("eta", 1.0)? as f32);
    let (overlap, count) = match c.float("nms_thresh", 0.5)? {
        ..=0.0 => (f64::INFINITY, candidates),
        overlap => (overlap, limited(b, "post_nms_topN post_nms_top_n", candidates)?),
    };
    let settings = Nms { candidates, count, margin: margin as f32, decay, drop_degenerate: false };
    let kept = suppress(b, [boxes, entrants], [f64::NEG_INFINITY, overlap], settings)?;
    let kept = b.squeeze(kept, &[1])?;

    // An image with no proposal gets one that is all zeros.
    let (columns, empty) = ([boxes, b.unsqueeze(scores, &[2])?], b.compute(term(kept).below(0.0))?);
    let (table, rows) = (b.concat(&columns, 2)?, term(b.positions(DType::I64, batch, 0, 2)?) * candidates + kept);
    let (table, rows) = (b.flatten(table, 0, 2)?, b.compute(rows)?);
    let table = term(b.unsqueeze(empty, &[2])?).select(0.0, b.gather(table, rows, 0)?);
    let filled = term(empty).apply(Unary::Not) | term(b.positions(DType::I64, count, 1, 2)?).equals(0.0);
    let (table, filled) = (b.compute(table)?, b.compute(filled)?);
    let (table, counts, found) = (b.flatten(table, 0, 2)?, count_true(b, filled)?, b.true_positions(filled)?);
    let table = b.gather(table, found, 0)?;
    Ok(b.split(table, 1, &[four, Dim::ONE])?.into_iter().chain([counts]).map(|result| vec![result]).collect())
}

/// A region's level rises by one each time its side doubles.
fn distribute(b: &mut Builder, c: &Call) -> Result<Slots> {
    let (boxes, lowest, highest) = (c.input("FpnRois")?, c.int("min_level", 0)?, c.int("max_level", 0)?);
    let steps = highest.checked_sub(lowest).filter(|steps| (0..MAX_LEVELS).contains(steps));
    let (Some(steps), &[rows, _]) = (steps, &b.shape(boxes)[..]) else {
        bail!(Model, "expected a matrix of boxes, and 1 to {MAX_LEVELS} levels");
    };
    let side = area(corners(b, boxes)?, c.flag("pixel_offset", true)?.into()).apply(Unary::Sqrt);
    let scale = b.compute(side / c.float("refer_scale", 1.0)? + 1e-6)?;
    // Comparing with powers of two, unlike a logarithm, rounds alike on every device.
    let below_reference = c.float("refer_level", 0.0)? - lowest as f64;
    let passed = |step| term(scale).at_least((step as f64 - below_reference).exp2()).cast(DType::I64);
    let levels =
        b.compute((1..=steps).fold(term(scale).below(0.0).cast(DType::I64), |sum, step| sum + passed(step)))?;
    let order = b.add(Op::ArgSort { descending: false, count: rows }, &[levels])?;
    let restore = b.add(Op::ArgSort { descending: false, count: rows }, &[order])?;
    let (restore, sorted) = (b.cast(restore, DType::I32)?, b.gather(boxes, order, 0)?);
    let (members, mut counts) = (b.one_hot(levels, Dim::Fixed(steps + 1), 0)?, Vec::new());
    if let Some((images, batch)) = row_images(b, c, "FpnRois")? {
        let images = b.one_hot(images, batch, 0)?;
        for level in 0..=steps {
            let both = term(b.pick(members, 0, Dim::Fixed(level))?) & images;
            counts.push(b.compute(both).and_then(|both| count_true(b, both))?);
        }
    }
    let totals = count_true(b, members)?;
    let lengths = b.sizes(totals)?;
    Ok(vec![b.split(sorted, 0, &lengths)?, counts, vec![b.unsqueeze(restore, &[1])?]])
}

/// The best regions of the whole batch, ordered by image.
fn collect(b: &mut Builder, c: &Call) -> Result<Slots> {
    let (levels, counts) = (c.list("MultiLevelRois"), c.list("MultiLevelRoIsNum"));
    ensure!(levels.len() == counts.len(), Unsupported, "each level needs its MultiLevelRoIsNum");
    let (boxes, scores) = (b.concat(levels, 0)?, b.concat(c.list("MultiLevelScores"), 0)?);
    let owned = levels.iter().zip(counts).map(|(&rows, &counts)| counted_images(b, counts, rows));
    let (images, batches): (Vec<_>, Vec<_>) = owned.collect::<Result<Vec<_>>>()?.into_iter().unzip();
    let (images, scores) = (b.concat(&images, 0)?, b.reshape(scores, vec![b.shape(boxes)[0]])?);
    let count = b.graph.dims.min(b.shape(boxes)[0], Dim::Fixed(c.int("post_nms_topN post_nms_topn", 0)?));
    let [_, best] = b.top_k(scores, 0, count, true)?;
    let images = b.gather(images, best, 0)?;
    let [images, order] = b.top_k(images, 0, count, false)?;
    let (rows, members) = (b.gather(best, order, 0)?, b.one_hot(images, batches[0], 0)?);
    Ok(vec![vec![b.gather(boxes, rows, 0)?], vec![count_true(b, members)?]])
}

fn region_images(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (images, batch) = match row_images(b, c, "ROIs")? {
        Some(known) => known,
        None => {
            (b.scalar(DType::I64, 0.0).and_then(|zero| b.fill(zero, vec![b.shape(c.input("ROIs")?)[0]]))?, Dim::ONE)
        }
    };
    b.graph.require(b.shape(c.x()?)[0], Relation::Equal, batch, "the numbers of images and of lists of regions")?;
    Ok(images)
}

/// The greatest pixel of each cell, or with `by_position` the mean of channels that are the cell's own. A loop takes one
/// region at a time, and reads only the pixels that it covers.
fn pool_whole_pixels(b: &mut Builder, c: &Call, by_position: bool) -> Result<ValueId> {
    let ([_, _, height, width], scale) = (b.image_sizes(c.x()?)?, c.float("spatial_scale", 1.0)?);
    let ([left, top, right, bottom], images) = (corners(b, c.input("ROIs")?)?, region_images(b, c)?);
    let rounded = |x: ValueId| (term(x).apply(Unary::Abs) + 0.5).apply(Unary::Floor) * term(x).apply(Unary::Sign);
    let (mut sequences, cells) = (vec![images], [c.int("pooled_height", 1)?, c.int("pooled_width", 1)?]);
    for ((ends, size), count) in [([top, bottom], height), ([left, right], width)].into_iter().zip(cells) {
        let [first, last] = ends
            .map(|end| b.align(end, 0, 2).and_then(|end| b.affine(end, if by_position { 1.0 } else { scale }, 0.0)));
        let (first, last) = (b.compute(rounded(first?) * if by_position { scale } else { 1.0 })?, rounded(last?) + 1.0);
        let length = if by_position { (last * scale - first).max(0.1) } else { (last - first).max(1.0) };
        let (step, places) = (b.compute(length / count as f64)?, b.positions(DType::F32, Dim::Fixed(count), 1, 2)?);
        for (offset, rounding) in [(0.0, Unary::Floor), (1.0, Unary::Ceil)] {
            let along = (term(places) + offset) * step;
            let edge = if by_position { (along + first).apply(rounding) } else { along.apply(rounding) + first };
            sequences.push(b.compute(edge.max(0.0).min(size).cast(DType::I64))?);
        }
    }
    let results = b.scan((&[], 1), &sequences, &[c.x()?], &mut |b, _, region, x| {
        let image = b.size(region[0])?;
        let mut y = b.pick(x[0], 0, image)?;
        let (mut shape, mut masks) = (b.shape(y), Vec::new());
        let own = if by_position { lower::fixed(&cells) } else { vec![Dim::ONE; 2] };
        let each = b.graph.dims.product(&own);
        let channels = b.graph.dims.floor_div(shape[0], each);
        shape.splice(..1, [channels, own[0], own[1]]);
        y = b.reshape(y, shape)?;
        for (axis, edges) in region[1..].chunks_exact(2).enumerate() {
            let span =
                [b.reduce(ReduceKind::Min, edges[0], &[0], true)?, b.reduce(ReduceKind::Max, edges[1], &[0], true)?];
            let span = b.concat(&span, 0).and_then(|span| b.sizes(span))?;
            let length = b.graph.dims.sub(span[1], span[0]);
            y = b.take_range(y, 3 + axis, span[0], length)?;
            let pixels = b.positions(DType::I64, length, 3 + axis, 5).and_then(|own| b.compute(term(own) + span[0]))?;
            let (starts, ends) = (b.align(edges[0], 1 + axis, 5)?, b.align(edges[1], 1 + axis, 5)?);
            masks.push((b.compute(term(pixels).at_least(starts) & term(pixels).below(ends))?, term(ends) - starts));
        }
        let (kind, nothing) = if by_position { (ReduceKind::Sum, 0.0) } else { (ReduceKind::Max, f64::NEG_INFINITY) };
        let mut area = term(1.0);
        for (axis, (mask, length)) in masks.into_iter().enumerate() {
            y = b.compute(term(mask).select(y, nothing)).and_then(|y| b.reduce(kind, y, &[3 + axis], true))?;
            area = length.cast(b.dtype(y)) * area;
        }
        let area = b.compute(area)?;
        let y = b.compute(term(area).above(0.0).select(if by_position { term(y) / area } else { term(y) }, 0.0))?;
        Ok(vec![b.squeeze(y, &[3, 4])?])
    })?;
    Ok(results[0])
}

fn roi_align(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, boxes) = (b.move_axis(c.x()?, 1, 3)?, c.input("ROIs")?);
    let scaled = b.affine(boxes, c.float("spatial_scale", 1.0)?, 0.0)?;
    let [first, second] = halves(b, scaled)?;
    let regions = match c.flag("aligned", false)? {
        true => b.affine(scaled, 1.0, -0.5)?,
        false => join(b, [term(first), term(second).max(term(first) + 1.0)])?,
    };
    let images = region_images(b, c)?;
    let (height, width) = (lower::count(c.int("pooled_height", 1)?)?, lower::count(c.int("pooled_width", 1)?)?);
    let samples = lower::count(c.int("sampling_ratio", -1)?.max(0))?;
    let pooled = b.add(Op::RegionPool(RegionPool { height, width, samples }), &[x, regions, images])?;
    b.move_axis(pooled, 3, 1)
}
