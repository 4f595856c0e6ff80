//! Elementwise functions that the IR lacks, spelled so that they keep their digits near zero.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, PI};

use scull_ir::Unary::{Abs, Atan, Erf, Exp, Log, Neg, Sign, Sqrt};
use scull_ir::{Binary, DType, Dim, Result, ValueId, ensure};

use super::{Builder, Term, fixed, term};

/// Below this magnitude a series stands in for `exp(x) - 1` and `log(1 + x)`.
const SMALL: f64 = 0.25;

/// Above this `log(2 x)` stands in for the inverse hyperbolic functions, which would square `x`.
const HUGE: f64 = 1e9;

/// Above this the lesser exponential of a hyperbolic function has no effect, and the greater is about to overflow an f32.
const STEEP: f64 = 80.0;

fn by_magnitude(x: ValueId, bound: f64, small: impl Into<Term>, large: Term) -> Term {
    term(x).apply(Abs).below(bound).select(small, large)
}

impl Builder {
    /// `coefficient(0) + coefficient(1) * x + ..`, with as many terms as the type's digits need: `[f32, f64]`.
    fn series(&self, x: ValueId, terms: [u32; 2], coefficient: fn(u32) -> f64) -> Term {
        let last = terms[usize::from(self.dtype(x) == DType::F64)] - 1;
        (0..last).rev().fold(term(coefficient(last)), |sum, power| sum * x + coefficient(power))
    }

    pub fn exp_minus_one(&mut self, x: ValueId) -> Result<ValueId> {
        let sum = self.series(x, [7, 12], |power| 1.0 / (1..=power + 1).map(f64::from).product::<f64>());
        self.compute(by_magnitude(x, SMALL, sum * x, term(x).apply(Exp) - 1.0))
    }

    /// Near zero it is `2 atanh(x / (2 + x))`, whose series is the shorter.
    pub fn log_one_plus(&mut self, x: ValueId) -> Result<ValueId> {
        let ratio = self.compute(term(x) / (term(x) + 2.0))?;
        let square = self.compute(term(ratio) * ratio)?;
        let sum = self.series(square, [4, 10], |power| 2.0 / f64::from(2 * power + 1));
        // Multiplying by the ratio would lose the smallest numbers, which have no half.
        self.compute(by_magnitude(x, SMALL, sum / (term(x) + 2.0) * x, (term(x) + 1.0).apply(Log)))
    }

    /// `log(exp(a) + exp(b))`.
    pub fn log_add_exp(&mut self, a: ValueId, b: ValueId) -> Result<ValueId> {
        // The difference of equal infinities would be NaN.
        let share = self.compute(term(a).equals(b).select(1.0, (term(a) - b).apply(Abs).apply(Neg).apply(Exp)))?;
        let excess = self.log_one_plus(share)?;
        self.compute(term(a).max(b) + excess)
    }

    /// `(f(x) - f(-x)) / 2`: sinh for `exp_minus_one`, and atanh for `log_one_plus`.
    pub fn odd_part(&mut self, f: fn(&mut Self, ValueId) -> Result<ValueId>, x: ValueId) -> Result<ValueId> {
        let negated = self.unary(Neg, x)?;
        let (forwards, backwards) = (f(self, x)?, f(self, negated)?);
        self.compute((term(forwards) - backwards) * 0.5)
    }

    pub fn hyperbolic_sine(&mut self, x: ValueId) -> Result<ValueId> {
        let (near, far) = (self.odd_part(Self::exp_minus_one, x)?, self.half_exponential(x)?);
        self.compute(by_magnitude(x, STEEP, near, term(x).apply(Sign) * far))
    }

    pub fn hyperbolic_cosine(&mut self, x: ValueId) -> Result<ValueId> {
        let (near, far) = ((term(x).apply(Exp) + term(x).apply(Neg).apply(Exp)) * 0.5, self.half_exponential(x)?);
        self.compute(by_magnitude(x, STEEP, near, term(far)))
    }

    /// `exp(|x|) / 2`, which is finite a little further than `exp(|x|)`.
    fn half_exponential(&mut self, x: ValueId) -> Result<ValueId> {
        let root = self.compute((term(x).apply(Abs) * 0.5).apply(Exp))?;
        self.compute(term(root) * 0.5 * root)
    }

    pub fn arc_sine(&mut self, x: ValueId) -> Result<ValueId> {
        let cosine = ((term(1.0) - x) * (term(1.0) + x)).apply(Sqrt);
        self.compute((term(x) / cosine).apply(Atan))
    }

    pub fn arc_cosine(&mut self, x: ValueId) -> Result<ValueId> {
        self.compute(((term(1.0) - x) / (term(1.0) + x)).apply(Sqrt).apply(Atan) * 2.0)
    }

    pub fn area_sine(&mut self, x: ValueId) -> Result<ValueId> {
        let (magnitude, square) = (self.unary(Abs, x)?, self.compute(term(x) * x)?);
        let excess = self.compute(term(square) / ((term(square) + 1.0).apply(Sqrt) + 1.0) + magnitude)?;
        let near = self.log_one_plus(excess)?;
        self.compute(by_magnitude(x, HUGE, near, term(magnitude).apply(Log) + LN_2) * term(x).apply(Sign))
    }

    pub fn area_cosine(&mut self, x: ValueId) -> Result<ValueId> {
        let below = self.compute(term(x) - 1.0)?;
        let excess = self.compute(term(below).apply(Sqrt) * (term(x) + 1.0).apply(Sqrt) + below)?;
        let near = self.log_one_plus(excess)?;
        self.compute(by_magnitude(x, HUGE, near, term(x).apply(Log) + LN_2))
    }

    /// Winitzki's estimate, which is within 0.2%, and then Newton's steps in f64.
    pub fn inverse_erf(&mut self, x: ValueId) -> Result<ValueId> {
        const SHAPE: f64 = 0.147;
        let level = self.compute(term(x).cast(DType::F64).apply(Abs))?;
        let logarithm = self.compute(((term(1.0) - level) * (term(1.0) + level)).apply(Log))?;
        let middle = self.compute(term(logarithm) * 0.5 + 2.0 / (PI * SHAPE))?;
        let square = (term(middle) * middle - term(logarithm) / SHAPE).apply(Sqrt) - middle;
        let mut y = self.compute(square.apply(Abs).apply(Sqrt))?;
        for _ in 0..4 {
            let excess = term(y).apply(Erf) - level;
            y = self.compute(term(y) - excess * (term(y) * y).apply(Exp) / FRAC_2_SQRT_PI)?;
        }
        self.compute(term(level).equals(1.0).select(f64::INFINITY, y).cast(self.dtype(x)) * term(x).apply(Sign))
    }

    pub fn complement(&mut self, x: ValueId) -> Result<ValueId> {
        ensure!(self.dtype(x).is_integer(), Model, "expected integers, found {}", self.dtype(x));
        self.compute(term(Dim::Fixed(-1)) - x)
    }

    /// The bits that either has, but for those that both have if `exclusive`. Integers wrap, so the sum does no harm.
    pub fn either_bits(&mut self, a: ValueId, b: ValueId, exclusive: bool) -> Result<ValueId> {
        let both = self.binary(Binary::BitAnd, a, b)?;
        let either = term(a) + b - both;
        self.compute(if exclusive { either - both } else { either })
    }

    /// A shift to the right keeps the sign. One that is negative or past the type's width moves every bit out.
    pub fn shift_bits(&mut self, x: ValueId, amounts: ValueId, left: bool) -> Result<ValueId> {
        let (inverted, dtype) = (self.complement(x)?, self.dtype(x));
        let (bits, amounts) = (8 * dtype.size(), self.cast(amounts, DType::I64)?);
        let powers: Vec<i64> = (0..bits).map(|bit| 1 << bit).chain([0]).collect();
        let (powers, width) = (self.tensor_of(dtype, &[bits + 1], fixed(&powers))?, Dim::from(bits));
        let amounts = self.compute(term(amounts).below(0.0).select(width, term(amounts).min(width)))?;
        let factors = self.gather(powers, amounts, 0)?;
        if left {
            return self.compute(term(x) * factors);
        }
        // Division rounds towards zero, so a negative number is shifted as its complement.
        let shifted = self.compute(term(inverted) / factors)?;
        let rounded_down = self.complement(shifted)?;
        self.compute(term(x).below(0.0).select(rounded_down, term(x) / factors))
    }
}
