//! Non-max suppression. Every image gets a fixed number of places, and the empty ones are removed last of all.

use scull_ir::{DType, Dim, Op, ReduceKind, Relation, Result, Suppress, Tensor, Unary, ValueId, bail, ensure};

use super::boxes::{area, corners, running_offsets};
use super::call::missing;
use super::regions::row_images;
use super::{Call, Operator, Slots, one, several};
use crate::lower::{Builder, term};

const NOTHING: f64 = f64::NEG_INFINITY;

pub const OPERATORS: &[Operator] = &[
    several("multiclass_nms", "", "", "Out LoD", first_multiclass).reading_offsets(),
    several("multiclass_nms2", "", "", "Out Index LoD", |b, c| {
        let [rows, indices, counts] = multiclass(b, c)?;
        Ok(vec![vec![rows], vec![indices], vec![running_offsets(b, counts)?]])
    })
    .reading_offsets(),
    several("multiclass_nms3", "multiclass_nms3", "BBoxes Scores RoisNum", "Out Index NmsRoisNum", |b, c| {
        Ok(multiclass(b, c)?.map(|result| vec![result]).into())
    }),
    several("matrix_nms", "matrix_nms", "BBoxes Scores", "Out Index RoisNum", matrix),
    one("nms", "nms", "Boxes", sorted_boxes).giving("KeepBoxesIdxs"),
];

/// The places of each image and class, `[N, C, K]`.
struct Places {
    /// Rows of the boxes, taken as one matrix, once `image_rows` is added for each image before.
    boxes: ValueId,
    image_rows: Dim,
    /// [`NOTHING`] where a place is empty.
    scores: ValueId,
}

/// The order of an image's detections.
#[derive(PartialEq)]
enum Order {
    Score,
    ClassThenScore,
    ClassThenBox,
}

/// `size`, or the attribute if that is less and not negative.
fn limited(b: &mut Builder, c: &Call, name: &str, size: Dim) -> Result<Dim> {
    let limit = c.int(name, -1)?;
    Ok(if limit < 0 { size } else { b.graph.dims.min(size, Dim::Fixed(limit)) })
}

/// What Paddle adds to widths and heights.
fn margin(c: &Call) -> Result<f64> {
    Ok((!c.flag("normalized", true)?).into())
}

pub fn suppress(b: &mut Builder, inputs: [ValueId; 2], thresholds: [f64; 2], settings: Suppress) -> Result<ValueId> {
    let thresholds = b.constant(Tensor::from_slice(&[2], &thresholds)?)?;
    b.add(Op::Suppress(settings), &[inputs[0], inputs[1], thresholds])
}

/// The positions of the true elements, in row-major order. This is a host step.
pub fn true_positions(b: &mut Builder, mask: ValueId) -> Result<ValueId> {
    let mask = b.flatten(mask, 0, b.rank(mask))?;
    let positions = b.non_zero(mask)?;
    b.squeeze(positions, &[0])
}

/// How many elements are true along the last axis, as i32.
pub fn count_true(b: &mut Builder, mask: ValueId) -> Result<ValueId> {
    let ones = b.cast(mask, DType::I32)?;
    b.reduce(ReduceKind::Sum, ones, &[b.rank(mask) - 1], false)
}

/// The boxes and the scores, of which those of the background class are gone.
fn operands(b: &mut Builder, c: &Call) -> Result<[ValueId; 2]> {
    let (boxes, scores, background) = (c.input("BBoxes")?, c.input("Scores")?, c.int("background_label", 0)?);
    let (&[_, _, width], &[_, classes, ..]) = (&b.shape(boxes)[..], &b.shape(scores)[..]) else {
        bail!(Model, "expected boxes of rank 3, and scores of rank 2 or 3");
    };
    ensure!(width.fixed().is_none_or(|width| width == 4), Unsupported, "polygons are not supported, only boxes");
    if background < 0 {
        return Ok([boxes, scores]);
    }
    let classes = b.positions(DType::I64, classes, 1, b.rank(scores))?;
    let ceilings = term(classes).equals(background as f64).select(NOTHING, f64::INFINITY);
    Ok([boxes, b.compute(term(scores).min(ceilings))?])
}

fn multiclass(b: &mut Builder, c: &Call) -> Result<[ValueId; 3]> {
    let [boxes, scores] = operands(b, c)?;
    let thresholds = [c.float("score_threshold", 0.0)?, c.float("nms_threshold", 0.3)?];
    let settings = |b: &mut Builder, total| {
        let candidates = limited(b, c, "nms_top_k", total)?;
        let (count, decay) = (limited(b, c, "keep_top_k", candidates)?, c.float("nms_eta", 1.0)? as f32);
        Result::Ok(Suppress { candidates, count, margin: margin(c)? as f32, decay, drop_degenerate: true })
    };
    let (kept, (rows, image_rows), values, order) = match b.shape(scores)[..] {
        [_, _, total] => {
            let settings = settings(b, total)?;
            let kept = suppress(b, [boxes, scores], thresholds, settings)?;
            (kept, (kept, total), b.add(Op::GatherElements { axis: 2 }, &[scores, kept])?, Order::ClassThenScore)
        }
        // Each class has boxes of its own, so here the classes are the batch, and the images share their boxes.
        [total, classes] => {
            let Some((images, batch)) = row_images(b, c, "BBoxes")? else { return Err(missing("RoisNum")) };
            let (own_boxes, own_scores) = (b.move_axis(boxes, 1, 0)?, b.move_axis(scores, 1, 0)?);
            let members = term(b.positions(DType::I64, batch, 1, 3)?).equals(images);
            let own_scores = members.select(b.unsqueeze(own_scores, &[1])?, NOTHING);
            let (own_scores, settings) = (b.compute(own_scores)?, settings(b, total)?);
            let kept = suppress(b, [own_boxes, own_scores], thresholds, settings)?;
            let kept = b.move_axis(kept, 1, 0)?;
            let rows = term(kept) * classes + b.positions(DType::I64, classes, 1, 3)?;
            let (rows, all) = (b.compute(rows)?, b.flatten(scores, 0, 2)?);
            (kept, (rows, Dim::ZERO), b.gather(all, rows, 0)?, Order::ClassThenBox)
        }
        _ => bail!(Model, "expected scores of rank 2 or 3"),
    };
    // As floats, the comparison joins the selection in one step.
    let scores = b.compute(term(kept).cast(DType::F32).below(0.0).select(NOTHING, values))?;
    detections(b, c, Places { boxes: rows, image_rows, scores }, order)
}

/// With no detections, the first version gives `[[-1]]` as one sequence.
fn first_multiclass(b: &mut Builder, c: &Call) -> Result<Slots> {
    let [rows, _, counts] = multiclass(b, c)?;
    let (count, sentinel, offsets) = (b.shape(rows)[0], b.scalar(DType::F32, -1.0)?, running_offsets(b, counts)?);
    let (sentinel, batch) = (b.fill(sentinel, vec![Dim::ONE, Dim::Fixed(6)])?, b.shape(counts)[0]);
    let dims = &mut b.graph.dims;
    let (found, height) = (dims.min(count, Dim::ONE), dims.max(count, Dim::ONE));
    let (none, width, sequences) = (dims.sub(Dim::ONE, found), dims.mul(found, Dim::Fixed(6)), dims.mul(found, batch));
    let (width, length) = (dims.add(width, none), dims.add(sequences, none));
    let length = dims.add(length, Dim::ONE);
    let rows = b.concat(&[rows, sentinel], 0)?;
    let rows = b.take_range(rows, 0, Dim::ZERO, height)?;
    let ends = b.constant(Tensor::from_slice(&[1], &[1i64])?)?;
    let (offsets, places) = (b.concat(&[offsets, ends], 0)?, b.positions(DType::I64, length, 0, 1)?);
    let offsets = term(b.take_range(offsets, 0, Dim::ZERO, length)?).max(term(places) * none);
    Ok(vec![vec![b.take_range(rows, 1, Dim::ZERO, width)?], vec![b.compute(offsets)?]])
}

/// The rows `class, score, corners` of each image's best `keep_top_k` places, their boxes' rows, and each image's count.
fn detections(b: &mut Builder, c: &Call, places: Places, order: Order) -> Result<[ValueId; 3]> {
    let (each, all_boxes) = (b.shape(places.scores)[2], b.flatten(c.input("BBoxes")?, 0, 2)?);
    let (scores, boxes) = (b.flatten(places.scores, 1, 3)?, b.flatten(places.boxes, 1, 3)?);
    let count = limited(b, c, "keep_top_k", b.shape(scores)[1])?;
    let take = |b: &mut Builder, values, chosen| b.add(Op::GatherElements { axis: 1 }, &[values, chosen]);
    let mut chosen = b.add(Op::ArgSort { descending: true, count }, &[scores])?;
    let each = b.graph.dims.max(each, Dim::ONE);
    if order != Order::Score {
        let keys = match order {
            Order::ClassThenBox => term(chosen) / each * b.shape(all_boxes)[0] + term(take(b, boxes, chosen)?).max(0.0),
            _ => term(chosen),
        };
        let keys = b.compute(keys)?;
        let sorted = b.add(Op::ArgSort { descending: false, count }, &[keys])?;
        chosen = take(b, chosen, sorted)?;
    }
    let starts = term(b.positions(DType::I64, b.shape(scores)[0], 0, 2)?) * places.image_rows;
    let (scores, boxes) = (take(b, scores, chosen)?, starts + take(b, boxes, chosen)?);
    let boxes = b.compute(boxes)?;
    let (classes, filled) =
        (b.compute((term(chosen) / each).cast(DType::F32))?, b.compute(term(scores).above(NOTHING))?);
    let columns = [b.unsqueeze(classes, &[2])?, b.unsqueeze(scores, &[2])?, b.gather(all_boxes, boxes, 0)?];
    let (rows, indices, counts) = (b.concat(&columns, 2)?, b.cast(boxes, DType::I32)?, count_true(b, filled)?);
    let (rows, indices) = (b.flatten(rows, 0, 2)?, b.as_matrix(indices, 2)?);
    let found = true_positions(b, filled)?;
    Ok([b.gather(rows, found, 0)?, b.gather(indices, found, 0)?, counts])
}

/// Each candidate's score decays by its overlaps with the better ones of its class. The work is the number of
/// candidates times the most that any class has, both of which the host reads.
fn matrix(b: &mut Builder, c: &Call) -> Result<Slots> {
    let [boxes, scores] = operands(b, c)?;
    let [batch, _, total] = b.shape(scores)[..] else { bail!(Model, "expected scores of rank 3") };
    for (found, expected) in b.shape(boxes).into_iter().zip([batch, total]) {
        b.graph.require(found, Relation::Equal, expected, "the sizes of boxes and scores")?;
    }
    let threshold = c.float("score_threshold", 0.0)?;
    let passing = b.compute(term(scores).above(threshold))?;
    let counts = count_true(b, passing)?;
    let most = b.reduce(ReduceKind::Max, counts, &[0, 1], false)?;
    let most = b.size(most)?;
    let most = b.graph.dims.max(most, Dim::ZERO);
    let width = limited(b, c, "nms_top_k", most)?;

    // One row for each image and class, and then one for each candidate.
    let [scores, indices] = b.top_k(scores, 2, width, true)?;
    let rows = term(b.positions(DType::I64, batch, 0, 3)?) * total + indices;
    let (rows, all_boxes, passing) =
        (b.compute(rows)?, b.flatten(boxes, 0, 2)?, b.compute(term(scores).above(threshold))?);
    let (sorted, places) = (b.gather(all_boxes, rows, 0)?, true_positions(b, passing)?);
    let period = b.graph.dims.max(width, Dim::ONE);
    let groups = b.compute(term(places) / period)?;
    let ranks = b.compute(term(places) - term(groups) * period)?;
    let better = term(b.positions(DType::I64, width, 1, 2)?).below(b.align(ranks, 0, 2)?);
    let (better, sorted) = (b.compute(better)?, b.flatten(sorted, 0, 2)?);
    let (own, others) = (b.flatten(sorted, 0, 2)?, b.gather(sorted, groups, 0)?);
    let own = b.gather(own, places, 0)?;
    let own = b.unsqueeze(own, &[1])?;
    let overlaps = overlaps(b, [own, others], margin(c)?)?;
    let overlaps = b.compute((term(better) & term(overlaps).above(0.0)).select(overlaps, 0.0))?;

    let in_places = |b: &mut Builder, values: ValueId, empty: f64| {
        let (empty, shape) = (b.scalar(DType::F32, empty)?, b.shape(scores));
        let count = b.graph.dims.product(&shape);
        let blank = b.fill(empty, vec![count])?;
        let filled = b.scatter_rows(blank, places, values, None)?;
        b.reshape(filled, shape)
    };
    let worst = b.reduce(ReduceKind::Max, overlaps, &[1], false)?;
    let worst = in_places(b, worst, 0.0)?;
    let worst = b.flatten(worst, 0, 2)?;
    let worst = b.gather(worst, groups, 0)?;
    let decays = b.compute(match c.flag("use_gaussian", false)? {
        true => ((term(worst) * worst - term(overlaps) * overlaps) * c.float("gaussian_sigma", 2.0)?).apply(Unary::Exp),
        false => (term(1.0) - overlaps) / (term(1.0) - worst),
    })?;
    let decays = b.compute((term(better) & term(decays).below(1.0)).select(decays, 1.0))?;
    let (decay, all_scores) = (b.reduce(ReduceKind::Min, decays, &[1], false)?, b.flatten(scores, 0, 3)?);
    let decayed = term(b.gather(all_scores, places, 0)?) * decay;
    let decayed = b.compute(decayed)?;
    let decayed = b.compute(term(decayed).above(c.float("post_threshold", 0.0)?).select(decayed, NOTHING))?;
    let places = Places { boxes: rows, image_rows: Dim::ZERO, scores: in_places(b, decayed, NOTHING)? };
    Ok(detections(b, c, places, Order::Score)?.map(|result| vec![result]).into())
}

/// Intersections over unions, of boxes that broadcast.
fn overlaps(b: &mut Builder, [first, second]: [ValueId; 2], margin: f64) -> Result<ValueId> {
    let (p, q) = (corners(b, first)?, corners(b, second)?);
    let mut side = |axis: usize| b.compute(term(p[axis + 2]).min(q[axis + 2]) - term(p[axis]).max(q[axis]) + margin);
    let common = term(side(0)?) * side(1)?;
    let common = b.compute(common)?;
    let apart = |axis: usize| term(q[axis]).above(p[axis + 2]) | term(q[axis + 2]).below(p[axis]);
    b.compute((apart(0) | apart(1)).select(0.0, term(common) / (area(p, margin) + area(q, margin) - common)))
}

/// The boxes come best first, and equal scores keep them so.
fn sorted_boxes(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (boxes, zero) = (b.unsqueeze(c.input("Boxes")?, &[0])?, b.scalar(DType::F32, 0.0)?);
    let [_, count, _] = b.shape(boxes)[..] else { bail!(Model, "expected boxes of rank 2") };
    let scores = b.fill(zero, vec![Dim::ONE, Dim::ONE, count])?;
    let settings = Suppress { candidates: count, count, margin: 0.0, decay: 1.0, drop_degenerate: false };
    let kept = suppress(b, [boxes, scores], [NOTHING, c.float("iou_threshold threshold", 1.0)?], settings)?;
    let (filled, kept) = (b.compute(term(kept).at_least(0.0))?, b.flatten(kept, 0, 3)?);
    let found = true_positions(b, filled)?;
    b.gather(kept, found, 0)
}
