//! Random numbers. They are Scull's own: a seed fixes them, but not to any other runtime's.

use scull_ir::{Binary, DType, Dim, Result, Shape, Unary, ValueId, bail};

use super::Lowering::One;
use super::call::missing;
use super::{Call, Table};
use crate::lower::{self, Builder};

pub const OPERATORS: Table = &[
    ("Bernoulli", One(bernoulli)),
    ("Multinomial", One(multinomial)),
    ("RandomNormal", One(|b, c| draw(b, c, true, stated(c)?))),
    ("RandomNormalLike", One(|b, c| draw(b, c, true, like(b, c)?))),
    ("RandomUniform", One(|b, c| draw(b, c, false, stated(c)?))),
    ("RandomUniformLike", One(|b, c| draw(b, c, false, like(b, c)?))),
];

fn stated(c: &Call) -> Result<(DType, Shape)> {
    Ok((DType::F32, lower::fixed(&c.ints("shape")?.ok_or_else(|| missing("shape"))?)))
}

fn like(b: &Builder, c: &Call) -> Result<(DType, Shape)> {
    c.input(0).map(|x| (b.dtype(x), b.shape(x)))
}

fn noise(b: &mut Builder, c: &Call, normal: bool, shape: Shape, dtype: DType) -> Result<ValueId> {
    b.noise(c.optional_float("seed")?.map(|seed| seed.to_bits() as i64), normal, shape, dtype)
}

fn draw(b: &mut Builder, c: &Call, normal: bool, (dtype, shape): (DType, Shape)) -> Result<ValueId> {
    let values = noise(b, c, normal, shape, c.optional_dtype("dtype")?.unwrap_or(dtype))?;
    if normal {
        return b.affine(values, c.float("scale", 1.0)?, c.float("mean", 0.0)?);
    }
    let low = c.float("low", 0.0)?;
    b.affine(values, c.float("high", 1.0)? - low, low)
}

fn bernoulli(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (dtype, shape) = like(b, c)?;
    let values = noise(b, c, false, shape, dtype)?;
    let hits = b.binary(Binary::Less, values, c.input(0)?)?;
    b.cast(hits, c.optional_dtype("dtype")?.unwrap_or(dtype))
}

/// The class whose logit is largest once Gumbel noise is added.
fn multinomial(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (dtype, shape) = like(b, c)?;
    let [batch, classes] = shape[..] else { bail!(Model, "expected logits of rank 2, found {}", shape.len()) };
    let values = noise(b, c, false, vec![batch, Dim::Fixed(c.int("sample_size", 1)?), classes], dtype)?;
    let (logits, luck) = (b.unsqueeze(c.input(0)?, &[1])?, b.compose(&[Unary::Log, Unary::Neg, Unary::Log], values)?);
    let scores = b.binary(Binary::Sub, logits, luck)?;
    let chosen = b.arg_reduce(scores, true, 2, false)?;
    b.cast(chosen, c.optional_dtype("dtype")?.unwrap_or(DType::I32))
}
