//! Random numbers. They are Scull's own: a seed fixes them, but not to Paddle's.

use scull_ir::{Binary, DType, Dim, Op, Result, Shape, Unary, ValueId, ensure};

use super::{Call, Operator, one};
use crate::lower::{Builder, term};

const SHAPE: &str = "ShapeTensor ShapeTensorList shape";

pub const OPERATORS: &[Operator] = &[
    one("uniform_random", "uniform", "ShapeTensor min max", |b, c| {
        ensure!(c.int("diag_num", 0)? == 0, Unsupported, "diag_num must be 0");
        let dtype = c.dtype("dtype")?.unwrap_or(DType::F32);
        let low = c.scalar(b, "min", dtype)?.map_or_else(|| b.scalar(dtype, -1.0), Ok)?;
        let high = c.scalar(b, "max", dtype)?.map_or_else(|| b.scalar(dtype, 1.0), Ok)?;
        stated(b, c, false, dtype).and_then(|shares| b.compute(term(shares) * (term(high) - low) + low))
    }),
    one("gaussian_random", "gaussian", "ShapeTensor", |b, c| {
        let values = stated(b, c, true, c.dtype("dtype")?.unwrap_or(DType::F32))?;
        b.affine(values, c.float("std", 1.0)?, c.float("mean", 0.0)?)
    }),
    // Two draws, since one has 23 bits.
    one("randint", "randint", "ShapeTensor", |b, c| {
        let (shape, low) = (c.required_sizes(b, SHAPE)?, c.float("low", 0.0)?);
        let draws = noise(b, c, false, [&[Dim::Fixed(2)], &shape[..]].concat(), DType::F64)?;
        let (coarse, fine) = (b.pick(draws, 0, Dim::ZERO)?, b.pick(draws, 0, Dim::ONE)?);
        let share = term(coarse) + (term(fine) - 0.5) * 2f64.powi(-23);
        let whole = (share * (c.float("high", 1.0)? - low)).apply(Unary::Floor) + low;
        b.compute(whole.cast(c.dtype("dtype")?.unwrap_or(DType::I64)))
    }),
    one("randperm", "randperm", "", |b, c| {
        let count = Dim::Fixed(c.int("n", 0)?);
        let keys = noise(b, c, false, vec![count], DType::F32)?;
        let order = b.add(Op::ArgSort { descending: false, count }, &[keys])?;
        b.cast(order, c.dtype("dtype")?.unwrap_or(DType::I64))
    }),
    one("bernoulli", "bernoulli", "X", |b, c| {
        let (x, dtype) = (c.x()?, b.dtype(c.x()?));
        noise(b, c, false, b.shape(x), dtype).and_then(|draws| b.compute(term(draws).below(x).cast(dtype)))
    }),
    one("multinomial", "multinomial", "X num_samples", multinomial),
    one("gumbel_softmax", "gumbel_softmax", "X", |b, c| {
        let (axis, scores) = (c.axis(b, "axis", -1)?, with_luck(b, c, c.x()?)?);
        if !c.flag("hard", false)? {
            return b
                .binary_with(Binary::Div, scores, c.float("temperature", 1.0)?)
                .and_then(|own| b.softmax(own, axis));
        }
        let (best, rank) = (b.arg_reduce(scores, true, axis, true)?, b.rank(scores));
        let classes = b.positions(DType::I64, b.shape(scores)[axis], axis, rank)?;
        b.compute(term(classes).equals(best).cast(b.dtype(scores)))
    }),
];

fn noise(b: &mut Builder, c: &Call, normal: bool, shape: Shape, dtype: DType) -> Result<ValueId> {
    b.noise(Some(c.int("seed", 0)?).filter(|&seed| seed != 0), normal, shape, dtype)
}

fn stated(b: &mut Builder, c: &Call, normal: bool, dtype: DType) -> Result<ValueId> {
    c.required_sizes(b, SHAPE).and_then(|shape| noise(b, c, normal, shape, dtype))
}

/// Adds Gumbel noise, after which each logit is the largest with its own probability.
fn with_luck(b: &mut Builder, c: &Call, logits: ValueId) -> Result<ValueId> {
    let draws = noise(b, c, false, b.shape(logits), b.dtype(logits))?;
    b.compose(&[Unary::Log, Unary::Neg, Unary::Log], draws).and_then(|luck| b.binary(Binary::Sub, logits, luck))
}

fn multinomial(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (count, logits) = (c.size(b, "num_samples")?, b.unary(Unary::Log, c.x()?)?);
    if !c.flag("replacement", false)? {
        return with_luck(b, c, logits).and_then(|scores| b.add(Op::ArgSort { descending: true, count }, &[scores]));
    }
    let rows = b.unsqueeze(logits, &[-2])?;
    let (mut shape, last) = (b.shape(rows), b.rank(logits));
    shape[last - 1] = count;
    let scores = b.expand(rows, shape).and_then(|rows| with_luck(b, c, rows))?;
    b.arg_reduce(scores, true, last, false)
}
