//! Non-max suppression. Every image gets a fixed number of places, and the empty ones are removed last of all.

use scull_ir::{DType, Dim, Nms, Op, ReduceKind, Relation, Result, Shape, Tensor, Unary, ValueId, bail, ensure};

use super::boxes::corners;
use super::call::missing;
use super::offsets::running_offsets;
use super::regions::row_images;
use super::{Call, Operator, Slots, one, several};
use crate::lower::{Builder, Term, term};

const NOTHING: f64 = f64::NEG_INFINITY;
/// Keeps a divisor from zero.
const TINY: f64 = 1e-30;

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

pub fn suppress(b: &mut Builder, inputs: [ValueId; 2], thresholds: [f64; 2], settings: Nms) -> Result<ValueId> {
    let thresholds = b.constant(Tensor::from_slice(&[2], &thresholds)?)?;
    b.add(Op::Nms(settings), &[inputs[0], inputs[1], thresholds])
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
    let is_known = |width| matches!(width, 4 | 8 | 16 | 24 | 32);
    ensure!(width.fixed().is_none_or(is_known), Model, "expected boxes of 4, 8, 16, 24 or 32 numbers");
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
        Result::Ok(Nms { candidates, count, margin: margin(c)? as f32, decay, drop_degenerate: true })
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
    let columns = b.shape(rows)[1];
    let (sentinel, batch) = (b.fill(sentinel, vec![Dim::ONE, columns])?, b.shape(counts)[0]);
    let dims = &mut b.graph.dims;
    let (found, height) = (dims.min(count, Dim::ONE), dims.max(count, Dim::ONE));
    let (none, width, sequences) = (dims.sub(Dim::ONE, found), dims.mul(found, columns), dims.mul(found, batch));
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
    let found = b.true_positions(filled)?;
    Ok([b.gather(rows, found, 0)?, b.gather(indices, found, 0)?, counts])
}

/// The scores above the threshold, of `[N, C, K]` that are sorted along the last axis.
struct Candidates {
    shape: Shape,
    /// Each one's position among all the places, and the row of its image and class.
    places: ValueId,
    groups: ValueId,
}

impl Candidates {
    /// Puts a value for each candidate in its place.
    fn spread(&self, b: &mut Builder, values: ValueId, otherwise: f64) -> Result<ValueId> {
        let (otherwise, count) = (b.scalar(DType::F32, otherwise)?, b.graph.dims.product(&self.shape));
        let blank = b.fill(otherwise, vec![count])?;
        let filled = b.scatter_rows(blank, self.places, values, None)?;
        b.reshape(filled, self.shape.clone())
    }

    /// Of a value for each place, each candidate's own.
    fn own(&self, b: &mut Builder, values: ValueId) -> Result<ValueId> {
        let values = b.flatten(values, 0, 3)?;
        b.gather(values, self.places, 0)
    }

    /// Of a value for each place, those of each candidate's class: `[candidates, K]`.
    fn rivals(&self, b: &mut Builder, values: ValueId) -> Result<ValueId> {
        let rows = b.flatten(values, 0, 2)?;
        b.gather(rows, self.groups, 0)
    }
}

/// 1 for a positive number, and otherwise 0. Unlike a comparison, it fuses with the float arithmetic around it.
fn step(x: Term) -> Term {
    x.apply(Unary::Sign).apply(Unary::Relu)
}

/// Each candidate's score decays by its overlaps with the better ones of its class. The work is the number of
/// candidates times the most that any class has, both of which the host reads.
fn matrix(b: &mut Builder, c: &Call) -> Result<Slots> {
    let [boxes, scores] = operands(b, c)?;
    let [batch, _, total] = b.shape(scores)[..] else { bail!(Model, "expected scores of rank 3") };
    for (found, expected) in b.shape(boxes).into_iter().zip([batch, total, Dim::Fixed(4)]) {
        b.graph.require(found, Relation::Equal, expected, "the sizes of boxes and scores")?;
    }
    let threshold = c.float("score_threshold", 0.0)?;
    let passing = b.compute(step(term(scores) - threshold))?;
    let counts = b.reduce(ReduceKind::Sum, passing, &[2], false)?;
    // A count that is stored in bf16 may have been rounded down, and spare places do no harm.
    let most = term(b.reduce(ReduceKind::Max, counts, &[0, 1], false)?).max(0.0) * 1.01;
    let most = b.compute(most).and_then(|most| b.size(most))?;
    let most = b.graph.dims.max(most, Dim::ZERO);
    let most = b.graph.dims.min(most, total);
    let width = limited(b, c, "nms_top_k", most)?;

    let [scores, indices] = b.top_k(scores, 2, width, true)?;
    let rows = term(b.positions(DType::I64, batch, 0, 3)?) * total + indices;
    let (rows, passing) = (b.compute(rows)?, b.compute(term(scores).above(threshold))?);
    let (places, period) = (b.true_positions(passing)?, b.graph.dims.max(width, Dim::ONE));
    let candidates = Candidates { shape: b.shape(scores), places, groups: b.compute(term(places) / period)? };
    let boxes = b.flatten(boxes, 0, 2).and_then(|boxes| b.gather(boxes, rows, 0))?;
    let overlaps = overlaps(b, &candidates, boxes, margin(c)?)?;
    let decayed = decay(b, c, &candidates, overlaps)? * candidates.own(b, scores)?;
    let decayed = b.compute(decayed)?;
    let decayed = b.compute(term(decayed).above(c.float("post_threshold", 0.0)?).select(decayed, NOTHING))?;
    let places = Places { boxes: rows, image_rows: Dim::ZERO, scores: candidates.spread(b, decayed, NOTHING)? };
    Ok(detections(b, c, places, Order::Score)?.map(|result| vec![result]).into())
}

/// Each candidate's intersection over union with its better rivals, and 0 with the rest.
fn overlaps(b: &mut Builder, candidates: &Candidates, boxes: ValueId, margin: f64) -> Result<ValueId> {
    let (mut own, mut rival) = (corners(b, boxes)?, Vec::new());
    for coordinate in &mut own {
        rival.push(candidates.rivals(b, *coordinate)?);
        *coordinate = candidates.own(b, *coordinate).and_then(|values| b.align(values, 0, 2))?;
    }
    let side = |b: &mut Builder, axis: usize| {
        let length = b.compute(term(rival[axis + 2]).min(own[axis + 2]) - term(rival[axis]).max(own[axis]))?;
        // Boxes that are apart get no margin.
        Result::Ok((term(length).apply(Unary::Sign) + 1.0).min(1.0) * (term(length) + margin))
    };
    let common = side(b, 0)? * side(b, 1)?;
    let (common, width) = (b.compute(common)?, candidates.shape[2]);
    let area = |edges: &[ValueId]| (term(edges[2]) - edges[0] + margin) * (term(edges[3]) - edges[1] + margin);
    let ranks = b.compute((term(candidates.places) - term(candidates.groups) * width).cast(DType::F32))?;
    let better = step(term(b.align(ranks, 0, 2)?) - b.positions(DType::F32, width, 1, 2)?);
    b.compute(term(common) / (area(&rival) + area(&own) - common).max(TINY) * better)
}

/// What remains of each candidate's score. A rival counts for less, the more it is itself overlapped.
fn decay(b: &mut Builder, c: &Call, candidates: &Candidates, overlaps: ValueId) -> Result<Term> {
    let (gaussian, sigma) = (c.flag("use_gaussian", false)?, c.float("gaussian_sigma", 2.0)?);
    ensure!(!gaussian || sigma >= 0.0, Model, "gaussian_sigma cannot be negative");
    let worst = b.reduce(ReduceKind::Max, overlaps, &[1], false)?;
    let worst = candidates.spread(b, worst, 0.0).and_then(|worst| candidates.rivals(b, worst))?;
    let losses = b.compute(match gaussian {
        true => term(overlaps) * overlaps - term(worst) * worst,
        false => (term(overlaps) - worst) / (term(1.0) - worst).max(TINY),
    })?;
    let loss = term(b.reduce(ReduceKind::Max, losses, &[1], false)?).max(0.0);
    Ok(if gaussian { (loss * -sigma).apply(Unary::Exp) } else { term(1.0) - loss })
}

/// The boxes come best first, and equal scores keep them so.
fn sorted_boxes(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (boxes, zero) = (b.unsqueeze(c.input("Boxes")?, &[0])?, b.scalar(DType::F32, 0.0)?);
    let [_, count, _] = b.shape(boxes)[..] else { bail!(Model, "expected boxes of rank 2") };
    let scores = b.fill(zero, vec![Dim::ONE, Dim::ONE, count])?;
    let settings = Nms { candidates: count, count, margin: 0.0, decay: 1.0, drop_degenerate: false };
    let kept = suppress(b, [boxes, scores], [NOTHING, c.float("iou_threshold threshold", 1.0)?], settings)?;
    let (filled, kept) = (b.compute(term(kept).at_least(0.0))?, b.flatten(kept, 0, 3)?);
    let found = b.true_positions(filled)?;
    b.gather(kept, found, 0)
}
