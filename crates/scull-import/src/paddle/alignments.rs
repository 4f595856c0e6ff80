//! Losses that sum over all alignments of a sequence with its labels.

use scull_ir::{DType, Dim, Op, PadMode, ReduceKind, Result, Unary, ValueId, bail};

use super::{Call, Operator, one};
use crate::lower::{self, Builder, term};

pub const OPERATORS: &[Operator] = &[
    one("warpctc", "warpctc", "Logits Label LogitsLength LabelLength", connectionist).giving("Loss"),
    one("warprnnt", "warprnnt", "input label input_lengths label_lengths", transducer).giving("loss"),
];

/// The i64 labels `[B, U]` with blanks for their padding, and then the numbers `[B, 1]` of steps and of labels.
fn labelling(b: &mut Builder, c: &Call, slots: [&str; 3]) -> Result<[ValueId; 3]> {
    let [labels, steps, counts] = slots.map(|slot| b.cast(c.input(slot)?, DType::I64));
    let (labels, steps, counts) = (labels?, b.as_matrix(steps?, 1)?, b.as_matrix(counts?, 1)?);
    let [_, width] = b.shape(labels)[..] else { bail!(Model, "expected labels of rank 2") };
    let is_label = term(b.counting(DType::I64, width)?).below(counts);
    Ok([b.compute(is_label.select(labels, c.float("blank", 0.0)?))?, steps, counts])
}

/// Moves the columns of a matrix to the right.
fn shifted(b: &mut Builder, x: ValueId, by: i64, filler: f64) -> Result<ValueId> {
    let padded = b.pad(x, &[(Dim::ZERO, Dim::ZERO), (Dim::Fixed(by), Dim::ZERO)], PadMode::Constant(filler))?;
    b.take_range(padded, 1, Dim::ZERO, b.shape(x)[1])
}

/// The logarithms `[B, states]` of the chances of each state after each sequence's own number of steps, from state 0. `advance`
/// takes them, one step's share of each sequence, and the captured values.
fn forward(
    b: &mut Builder,
    (sequences, steps): (&[ValueId], ValueId),
    captured: &[ValueId],
    advance: fn(&mut Builder, ValueId, &[ValueId], &[ValueId]) -> Result<ValueId>,
) -> Result<ValueId> {
    let shape = b.shape(sequences[0]);
    let (states, times) = (b.counting(DType::I64, shape[2])?, b.counting(DType::I64, shape[0])?);
    let start = b.compute(term(states).equals(0.0).cast(DType::F64).apply(Unary::Log))?;
    let (start, sequences) =
        (b.unsqueeze(start, &[0]).and_then(|own| b.expand(own, shape[1..].to_vec()))?, [&[times], sequences].concat());
    let last = b.scan((&[start], 0), &sequences, &[&[steps], captured].concat(), &mut |b, chances, step, outer| {
        let next = advance(b, chances[0], &step[1..], &outer[1..])?;
        Ok(vec![b.compute(term(step[0]).below(outer[0]).select(next, chances[0]))?])
    })?;
    b.reshape(last[0], shape[1..].to_vec())
}

/// CTC, of logits `[T, B, C]`. The states are the labels with a blank around each.
fn connectionist(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (logits, blank) = (c.input("Logits")?, c.float("blank", 0.0)?);
    let [labels, steps, counts] = labelling(b, c, ["Label", "LogitsLength", "LabelLength"])?;
    let [length, batch, _] = b.shape(logits)[..] else { bail!(Model, "expected logits of rank 3") };
    let (none, before, after) = ((Dim::ZERO, Dim::ZERO), (Dim::ONE, Dim::ZERO), (Dim::ZERO, Dim::ONE));
    let pairs =
        b.unsqueeze(labels, &[2]).and_then(|own| b.pad(own, &[none, none, before], PadMode::Constant(blank)))?;
    let states = b.flatten(pairs, 1, 3).and_then(|own| b.pad(own, &[none, after], PadMode::Constant(blank)))?;
    let (classes, width) = (b.log_softmax(logits, 2)?, b.shape(states)[1]);
    let everywhere = b.unsqueeze(states, &[0]).and_then(|own| b.expand(own, vec![length, batch, width]))?;
    let chances =
        b.add(Op::GatherElements { axis: 2 }, &[classes, everywhere]).and_then(|own| b.cast(own, DType::F64))?;
    // Only between different labels may a path skip the blank.
    let repeats = shifted(b, states, 2, blank).and_then(|earlier| b.compute(term(states).equals(earlier)))?;
    let last = forward(b, (&[chances], steps), &[repeats], |b, old, step, repeats| {
        let [near, far] = [1, 2].map(|by| shifted(b, old, by, f64::NEG_INFINITY));
        let far = b.compute(term(repeats[0]).select(f64::NEG_INFINITY, far?))?;
        let sum = b.log_add_exp(old, near?).and_then(|sum| b.log_add_exp(sum, far))?;
        b.compute(term(sum) + step[0])
    })?;
    let ends = shifted(b, last, 1, f64::NEG_INFINITY).and_then(|on_label| b.log_add_exp(last, on_label))?;
    let own = b.affine(counts, 2.0, 0.0).and_then(|end| b.add(Op::GatherElements { axis: 1 }, &[ends, end]))?;
    // Labels that are too many for the steps cost nothing, as in warp-ctc.
    let is_inside = term(b.counting(DType::I64, width)?).below(term(counts) * 2.0);
    let is_label = term(states).equals(blank).apply(Unary::Not);
    let doubled = b.compute((is_inside & is_label & repeats).cast(DType::I64))?;
    let needed = term(b.reduce(ReduceKind::Sum, doubled, &[1], true)?) + counts;
    b.compute(needed.above(steps).select(0.0, term(own).apply(Unary::Neg)).cast(b.dtype(logits)))
}

/// RNN-T, of the logarithms `[B, T, U + 1, C]` of chances. A state is a number of labels given.
fn transducer(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, [labels, steps, counts]) =
        (c.input("input")?, labelling(b, c, ["label", "input_lengths", "label_lengths"])?);
    let [batch, length, width, _] = b.shape(x)[..] else { bail!(Model, "expected an input of rank 4") };
    let by_step = b.move_axis(x, 1, 0)?;
    let labels = b.pad(labels, &[(Dim::ZERO, Dim::ZERO), (Dim::ZERO, Dim::ONE)], PadMode::Constant(0.0))?;
    let labels = b.unsqueeze(labels, &[0, 3]).and_then(|own| b.expand(own, vec![length, batch, width, Dim::ONE]))?;
    let giving = b.add(Op::GatherElements { axis: 3 }, &[by_step, labels]).and_then(|own| b.squeeze(own, &[3]))?;
    let waiting = b.pick(by_step, 3, lower::count(c.int("blank", 0)?)?.into())?;
    let (giving, waiting) = (b.cast(giving, DType::F64)?, b.cast(waiting, DType::F64)?);
    let given = b.cumulative_sum(giving, 2, true, false)?;
    let last = forward(b, (&[given, waiting], steps), &[], |b, old, step, _| {
        let sums = b.compute(term(old) - step[0]).and_then(|own| b.running_log_sum_exp(own, 1))?;
        b.compute(term(sums) + step[0] + step[1])
    })?;
    let own = b.add(Op::GatherElements { axis: 1 }, &[last, counts]).and_then(|own| b.squeeze(own, &[1]))?;
    b.compute(term(own).apply(Unary::Neg).cast(b.dtype(x)))
}
