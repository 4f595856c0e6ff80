//! The losses, which some models compute to score their input.

use scull_ir::{Binary, DType, Op, ReduceKind, Result, ValueId, ensure};

use super::Lowering::{Many, One};
use super::call::unsupported;
use super::{Call, Table};
use crate::lower::{self, Builder};

pub const OPERATORS: Table = &[
    ("NegativeLogLikelihoodLoss", One(|b, c| loss(b, c, c.input(0)?))),
    ("SoftmaxCrossEntropyLoss", Many(cross_entropy)),
];

fn cross_entropy(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let logarithms = b.log_softmax(c.input(0)?, lower::axis(1, b.rank(c.input(0)?))?)?;
    Ok(vec![loss(b, c, logarithms)?, logarithms])
}

/// `logarithms` is `[N, classes, ..]`, and the targets are `[N, ..]`.
fn loss(b: &mut Builder, c: &Call, logarithms: ValueId) -> Result<ValueId> {
    let (targets, dtype) = (b.cast(c.input(1)?, DType::I64)?, b.dtype(logarithms));
    let (zero, one, class_zero) = (b.scalar(dtype, 0.0)?, b.scalar(dtype, 1.0)?, b.scalar(DType::I64, 0.0)?);
    let ignored = match c.optional_int("ignore_index")? {
        Some(class) => b.binary_with(Binary::Equal, targets, class as f64)?,
        None => b.scalar(DType::Bool, 0.0)?,
    };
    let targets = b.select(ignored, class_zero, targets)?;
    let indices = b.unsqueeze(targets, &[1])?;
    let chosen = b.add(Op::GatherElements { axis: 1 }, &[logarithms, indices])?;
    let chosen = b.squeeze(chosen, &[1])?;
    ensure!(c.optional(2).is_none_or(|weights| b.rank(weights) == 1), Model, "the weights must be a vector");
    let weights = c.optional(2).map_or(Ok(one), |weights| b.gather(weights, targets, 0))?;
    let weights = b.expand(weights, b.shape(chosen))?;
    let gains = b.binary(Binary::Mul, chosen, weights)?;
    let losses = b.affine(gains, -1.0, 0.0)?;
    let (losses, weights) = (b.select(ignored, zero, losses)?, b.select(ignored, zero, weights)?);
    let axes: Vec<usize> = (0..b.rank(losses)).collect();
    let [total, count] = [losses, weights].map(|x| b.reduce(ReduceKind::Sum, x, &axes, false));
    match c.text("reduction", "mean")? {
        "none" => Ok(losses),
        "sum" => total,
        "mean" => b.binary(Binary::Div, total?, count?),
        other => Err(unsupported("reduction", other)),
    }
}
