//! Losses, which a model may keep to score its inputs.

use scull_ir::{Binary, DType, Op, ReduceKind, Result, Unary, ValueId, ensure};

use super::{Call, Operator, Slots, one, several};
use crate::lower::{self, Builder, Term, term};

pub const OPERATORS: &[Operator] = &[
    one("bce_loss", "bce_loss", "X Label", |b, c| {
        let logarithms = [term(c.x()?), term(1.0) - c.x()?].map(|share| share.apply(Unary::Log).max(-100.0));
        binary_entropy(b, c.input("Label")?, logarithms)
    }),
    one("log_loss", "log_loss", "Predicted Labels", |b, c| {
        let (x, epsilon) = (c.input("Predicted")?, c.float("epsilon", 1e-4)?);
        binary_entropy(b, c.input("Labels")?, [term(x), term(1.0) - x].map(|share| (share + epsilon).apply(Unary::Log)))
    })
    .giving("Loss"),
    one("sigmoid_cross_entropy_with_logits", "sigmoid_cross_entropy_with_logits", "X Label pos_weight", with_logits),
    one("huber_loss", "huber_loss", "X Y", |b, c| {
        let (gap, delta) = (b.compute((term(c.input("Y")?) - c.x()?).apply(Unary::Abs))?, c.float("delta", 1.0)?);
        b.compute(term(gap).above(delta).select((term(gap) - delta / 2.0) * delta, term(gap) * gap * 0.5))
    }),
    one("kldiv_loss", "kldiv_loss", "X Target", divergence).giving("Loss"),
    one("label_smooth", "label_smooth", "X PriorDist", |b, c| {
        let (epsilon, classes) = (c.float("epsilon", 0.0)?, b.shape(c.x()?)[lower::axis(-1, b.rank(c.x()?))?]);
        let prior = match c.optional("PriorDist") {
            Some(prior) => term(b.flatten(prior, 0, b.rank(prior))?),
            None => term(classes).cast(b.dtype(c.x()?)).apply(Unary::Reciprocal),
        };
        b.compute(term(c.x()?) * (1.0 - epsilon) + prior * epsilon)
    }),
    several("softmax_with_cross_entropy", "cross_entropy_with_softmax", "Logits Label", "Softmax Loss", cross_entropy),
    one("nll_loss", "nll_loss", "X Label Weight", likelihood),
];

fn binary_entropy(b: &mut Builder, label: ValueId, [of_one, of_zero]: [Term; 2]) -> Result<ValueId> {
    b.compute((term(label) - 1.0) * of_zero - term(label) * of_one)
}

fn total(b: &mut Builder, kind: ReduceKind, x: ValueId) -> Result<ValueId> {
    b.reduce(kind, x, &Vec::from_iter(0..b.rank(x)), false)
}

fn with_logits(b: &mut Builder, c: &Call) -> Result<ValueId> {
    ensure!(c.optional("pos_weight").is_none(), Unsupported, "input 'pos_weight' is not supported");
    let (x, label) = (c.x()?, c.input("Label")?);
    let is_ignored = b.compute(term(label).cast(DType::I32).equals(c.float("ignore_index", -100.0)?))?;
    let loss = b.compute(term(is_ignored).select(0.0, term(x).apply(Unary::Softplus) - term(x) * label))?;
    if !c.flag("normalize", false)? {
        return Ok(loss);
    }
    let counted = b.compute(term(is_ignored).apply(Unary::Not).cast(b.dtype(x)))?;
    let count = total(b, ReduceKind::Sum, counted)?;
    b.compute(term(loss) / term(count).max(1e-5))
}

fn divergence(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, target) = (c.x()?, c.input("Target")?);
    let loss = b.compute(match c.flag("log_target", false)? {
        true => term(target).apply(Unary::Exp) * (term(target) - x),
        false => term(target).above(0.0).select(term(target) * (term(target).apply(Unary::Log) - x), 0.0),
    })?;
    match (c.text("reduction", "mean")?, b.shape(x).first().copied()) {
        ("none", _) => Ok(loss),
        ("mean", _) => total(b, ReduceKind::Mean, loss),
        ("batchmean", Some(batch)) => total(b, ReduceKind::Sum, loss).and_then(|sum| b.compute(term(sum) / batch)),
        _ => total(b, ReduceKind::Sum, loss),
    }
}

/// The labels with 0 for those that are ignored, and which those are.
fn heeded(b: &mut Builder, c: &Call) -> Result<[ValueId; 2]> {
    let labels = b.cast(c.input("Label")?, DType::I64)?;
    let is_ignored = b.binary_with(Binary::Equal, labels, c.float("ignore_index", -100.0)?)?;
    Ok([b.compute(term(is_ignored).select(0.0, labels))?, is_ignored])
}

fn cross_entropy(b: &mut Builder, c: &Call) -> Result<Slots> {
    let x = c.input("Logits")?;
    let axis = lower::axis(c.int("axis", -1)?, b.rank(x))?;
    let (shares, logarithms) = match c.flag("use_softmax", true)? {
        true => (b.softmax(x, axis)?, b.log_softmax(x, axis)?),
        false => (x, b.unary(Unary::Log, x)?),
    };
    let surprises = b.unary(Unary::Neg, logarithms)?;
    let loss = if c.flag("soft_label", false)? {
        b.binary(Binary::Mul, surprises, c.input("Label")?)
            .and_then(|all| b.reduce(ReduceKind::Sum, all, &[axis], true))?
    } else {
        let [labels, is_ignored] = heeded(b, c)?;
        let own = b.add(Op::GatherElements { axis }, &[surprises, labels])?;
        b.compute(term(is_ignored).select(0.0, own))?
    };
    Ok(vec![vec![shares], vec![loss]])
}

fn likelihood(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let ([labels, is_ignored], x) = (heeded(b, c)?, c.x()?);
    let weights = c.optional("Weight").map_or(Ok(None), |weights| b.gather(weights, labels, 0).map(Some))?;
    let weights = weights.map_or_else(|| b.scalar(b.dtype(x), 1.0), Ok)?;
    let (weights, labels) = (b.compute(term(is_ignored).select(0.0, weights))?, b.unsqueeze(labels, &[1])?);
    let own = b.add(Op::GatherElements { axis: 1 }, &[x, labels]).and_then(|own| b.squeeze(own, &[1]))?;
    let loss = b.compute(term(is_ignored).select(0.0, term(own).apply(Unary::Neg) * weights))?;
    let (sum, weight) = (total(b, ReduceKind::Sum, loss)?, total(b, ReduceKind::Sum, weights)?);
    match c.text("reduction", "mean")? {
        "none" => Ok(loss),
        "sum" => Ok(sum),
        _ => b.unless_zero(weight, 1.0).and_then(|weight| b.binary(Binary::Div, sum, weight)),
    }
}
