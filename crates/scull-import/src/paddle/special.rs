//! The gamma and Bessel functions, computed in f64 to the accuracy of f32, and the next float.

use std::f64::consts::{PI, TAU};

use scull_ir::{Binary, DType, Op, ReduceKind, Result, Unary, ValueId, ensure};

use super::{Call, Operator, one};
use crate::lower::{Builder, Term, term};

pub const OPERATORS: &[Operator] = &[
    one("lgamma", "lgamma gammaln", "X", |b, c| wide(b, c, log_gamma)),
    one("digamma", "digamma", "X", |b, c| wide(b, c, digamma)),
    one("polygamma", "polygamma", "x", polygamma).giving("out"),
    one("", "gammaincc", "x y", upper_gamma).giving("out"),
    one("nextafter", "nextafter", "x y", next_after).giving("out"),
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

pub(super) fn log_gamma(b: &mut Builder, x: ValueId) -> Result<Term> {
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

/// The sum of `(x + k)^-power` over all k from 0, for a positive `x`, by Euler and Maclaurin.
fn hurwitz_zeta(b: &mut Builder, x: ValueId, power: f64) -> Result<ValueId> {
    let far = b.binary_with(Binary::Add, x, (2 * SHIFT).into())?;
    let rising = |count: u8| (0..count).map(|k| power + f64::from(k)).product::<f64>();
    let small = b.compute(term(1.0) / (term(far) * far))?;
    let series = polynomial(small, &[rising(1) / 12.0, -rising(3) / 720.0, rising(5) / 30240.0]) / far;
    let tail =
        (series + 0.5) * term(far).with(Binary::Pow, -power) + term(far).with(Binary::Pow, 1.0 - power) / (power - 1.0);
    b.compute((0..2 * SHIFT).fold(tail, |sum, k| sum + (term(x) + f64::from(k)).with(Binary::Pow, -power)))
}

fn polygamma(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (given, order) = (c.input("x")?, c.int("n", 1)?);
    ensure!((1..=170).contains(&order), Unsupported, "n = {order} is not supported");
    let (x, power, sign) = (b.cast(given, DType::F64)?, order as f64 + 1.0, if order % 2 == 1 { 1.0 } else { -1.0 });
    // Below zero, the negative terms are those of one sum less another.
    let fraction = b.compute(term(x) - term(x).apply(Unary::Floor))?;
    let starts = [term(x).above(0.0).select(x, fraction), term(1.0) - fraction, term(1.0) + term(x).apply(Unary::Abs)];
    let [positive, near, far] = starts.map(|start| b.compute(start).and_then(|start| hurwitz_zeta(b, start, power)));
    let sum = term(x).below(0.0).select((term(near?) - far?) * sign, 0.0) + positive?;
    b.compute((sum * (sign * (1..=order).map(|k| k as f64).product::<f64>())).cast(b.dtype(given)))
}

/// The regularised upper incomplete gamma function. Below 1 it is a series. Above, the density is integrated over the logarithm
/// of its argument, from `y` away from the peak, by the double exponential rule.
fn upper_gamma(b: &mut Builder, c: &Call) -> Result<ValueId> {
    const STEP: f64 = 0.125;
    let [a, y] = ["x", "y"].map(|slot| b.cast(c.input(slot)?, DType::F64));
    let both = b.expand_together(&[a?, y?])?;
    let (a, y, last) = (both[0], both[1], b.rank(both[0]));
    let density = (term(a) * term(y).apply(Unary::Log) - y - log_gamma(b, a)?).apply(Unary::Exp);
    let series = (1..=16).rev().fold(term(1.0), |sum, k| sum * y / (term(a) + f64::from(k)) + 1.0) / a;
    let width = term(1.0) - term(y).below(a).cast(DType::F64) * 2.0;
    let width = b.compute(width / (term(y) - a).apply(Unary::Abs).max(term(y).apply(Unary::Sqrt)))?;
    let nodes = b.counting(DType::F64, 64.into()).and_then(|index| b.affine(index, STEP, -3.25))?;
    let fading = b.compute(term(nodes).apply(Unary::Neg).apply(Unary::Exp))?;
    let [each_a, each_y, each_width] = [a, y, width].map(|own| b.unsqueeze(own, &[-1]));
    let offsets = b.compute((term(nodes) - fading).apply(Unary::Exp) * each_width?)?;
    let falls = (term(offsets) * each_a? - (term(offsets).apply(Unary::Exp) - 1.0) * each_y?).apply(Unary::Exp);
    let parts = b.compute(falls * offsets * (term(fading) + 1.0) * STEP)?;
    let (integral, density) = (b.reduce(ReduceKind::Sum, parts, &[last], false)?, b.compute(density)?);
    let far = term(y).below(a).cast(DType::F64) + term(integral) * density;
    let share = term(y).below(1.0).select(term(1.0) - series * density, term(y).equals(f64::INFINITY).select(0.0, far));
    b.compute(term(0.0).at_least(term(a).min(y)).select(1.0, share).cast(b.dtype(c.input("x")?)))
}

fn next_after(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, dtype) = (c.input("x")?, b.dtype(c.input("x")?));
    ensure!(matches!(dtype, DType::F32 | DType::F64), Unsupported, "{dtype} is not supported");
    let (y, integer) = (b.cast(c.input("y")?, dtype)?, if dtype == DType::F32 { DType::I32 } else { DType::I64 });
    // A zero takes the sign of the way to go.
    let start = b.compute(term(x).equals(0.0).select(term(y).apply(Unary::Sign) * 0.0, x))?;
    let shrinks = (term(x).above(0.0) & term(y).below(x)).with(Binary::Or, term(x).below(0.0) & term(y).above(x));
    let bits = b.add(Op::BitCast(integer), &[start])?;
    let next = b.compute(shrinks.select(term(bits) - 1.0, term(bits) + 1.0))?;
    let (next, differ) = (b.add(Op::BitCast(dtype), &[next])?, term(x).below(y).with(Binary::Or, term(x).above(y)));
    b.compute(differ.select(next, term(x).apply(Unary::IsNan).select(x, y)))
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
