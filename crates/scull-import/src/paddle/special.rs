//! The gamma and Bessel functions, computed in f64 to the accuracy of f32.

use std::f64::consts::{PI, TAU};

use scull_ir::{Binary, DType, Result, Unary, ValueId};

use super::{Call, Operator, one};
use crate::lower::{Builder, Term, term};

pub const OPERATORS: &[Operator] = &[
    one("lgamma", "lgamma gammaln", "X", |b, c| wide(b, c, log_gamma)),
    one("digamma", "digamma", "X", |b, c| wide(b, c, digamma)),
    one("", "i0", "X", |b, c| wide(b, c, |b, x| Ok(scaled_bessel(b, x, 0)? * growth(x)))),
    one("", "i1", "X", |b, c| wide(b, c, |b, x| Ok(scaled_bessel(b, x, 1)? * growth(x)))),
    one("", "i0e", "X", |b, c| wide(b, c, |b, x| scaled_bessel(b, x, 0))),
    one("", "i1e", "X", |b, c| wide(b, c, |b, x| scaled_bessel(b, x, 1))),
];

/// Stirling's series is used this far above the argument, and the recurrence leads back.
const SHIFT: u8 = 8;

fn wide(b: &mut Builder, c: &Call, function: fn(&mut Builder, ValueId) -> Result<Term>) -> Result<ValueId> {
    let (x, dtype) = (b.cast(c.x()?, DType::F64)?, Some(b.dtype(c.x()?)).filter(|own| own.is_float()));
    function(b, x).and_then(|y| b.compute(y.cast(dtype.unwrap_or(DType::F32))))
}

/// The constant coefficient comes first.
fn polynomial(x: ValueId, coefficients: &[f64]) -> Term {
    coefficients.iter().rev().map(|&own| term(own)).reduce(|higher, own| term(x) * higher + own).unwrap_or(term(0.0))
}

/// `x` or `1 - x`, whichever is at least a half; that plus [`SHIFT`]; its inverse square; and pi times the way to the nearest
/// whole number.
fn reflected(b: &mut Builder, x: ValueId) -> Result<[ValueId; 4]> {
    let near = b.compute(term(x).max(term(1.0) - x))?;
    let far = b.binary_with(Binary::Add, near, SHIFT.into())?;
    Ok([near, far, b.compute(term(1.0) / (term(far) * far))?, b.compute((term(x) - term(x).apply(Unary::Round)) * PI)?])
}

fn log_gamma(b: &mut Builder, x: ValueId) -> Result<Term> {
    let [near, far, small, angle] = reflected(b, x)?;
    let series = polynomial(small, &[1.0 / 12.0, -1.0 / 360.0, 1.0 / 1260.0, -1.0 / 1680.0]) / far;
    let stirling = (term(far) - 0.5) * term(far).apply(Unary::Log) - far + TAU.ln() / 2.0 + series;
    let steps = (1..SHIFT).fold(term(near), |product, step| product * (term(near) + f64::from(step)));
    let right = b.compute(stirling - steps.apply(Unary::Log))?;
    let left = term(PI.ln()) - term(angle).apply(Unary::Sin).apply(Unary::Abs).apply(Unary::Log) - right;
    Ok(term(near).equals(f64::INFINITY).select(near, term(x).below(0.5).select(left, right)))
}

fn digamma(b: &mut Builder, x: ValueId) -> Result<Term> {
    let [near, far, small, angle] = reflected(b, x)?;
    let series = polynomial(small, &[0.0, 1.0 / 12.0, -1.0 / 120.0, 1.0 / 252.0, -1.0 / 240.0]);
    let stirling = term(far).apply(Unary::Log) - term(0.5) / far - series;
    let right = b.compute((0..SHIFT).fold(stirling, |sum, step| sum - term(1.0) / (term(near) + f64::from(step))))?;
    let left = term(right) - term(angle).apply(Unary::Cos) * PI / term(angle).apply(Unary::Sin);
    Ok(term(x).below(0.5).select(left, right))
}

fn growth(x: ValueId) -> Term {
    term(x).apply(Unary::Abs).apply(Unary::Exp)
}

/// The modified function of the first kind over its [`growth`]: a power series up to 15, and then an asymptotic one.
fn scaled_bessel(b: &mut Builder, x: ValueId, order: u8) -> Result<Term> {
    let (size, order) = (b.unary(Unary::Abs, x)?, f64::from(order));
    let coefficients = |count: u8, ratio: &dyn Fn(f64) -> f64| -> Vec<f64> {
        (1..=count).scan(1.0, |own, k| Some(std::mem::replace(own, *own * ratio(k.into())))).collect()
    };
    let (quarter, inverse) = (b.compute(term(x) * x * 0.25)?, b.unary(Unary::Reciprocal, size)?);
    let near = polynomial(quarter, &coefficients(28, &|k| 1.0 / (k * (k + order)))) / growth(x);
    let far = polynomial(inverse, &coefficients(9, &|k| ((2.0 * k - 1.0).powi(2) - 4.0 * order) / (8.0 * k)));
    let far = far / (term(size) * TAU).apply(Unary::Sqrt);
    let (near, far) = if order == 0.0 { (near, far) } else { (near * x * 0.5, far * term(x).apply(Unary::Sign)) };
    Ok(term(size).below(15.0).select(near, far))
}
