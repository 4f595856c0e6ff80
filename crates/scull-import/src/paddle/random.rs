//! Random numbers. They are Scull's own: a seed fixes them, but not to Paddle's.

use scull_ir::{Binary, DType, Dim, Op, Result, Shape, Unary, ValueId, ensure};

use super::special::log_gamma;
use super::{Call, Operator, one};
use crate::lower::{Builder, Term, term};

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
    one("randint", "randint", "ShapeTensor", |b, c| {
        let (shape, range) = (c.required_sizes(b, SHAPE)?, [c.float("low", 0.0)?, c.float("high", 1.0)?]);
        whole_numbers(b, c, shape, range, c.dtype("dtype")?.unwrap_or(DType::I64))
    }),
    one("", "random", "X", |b, c| {
        whole_numbers(b, c, b.shape(c.x()?), [c.float("from", 0.0)?, c.float("to", 1.0)?], b.dtype(c.x()?))
    }),
    one("exponential", "exponential", "X", |b, c| {
        let (draws, rate) = (noise(b, c, false, b.shape(c.x()?), b.dtype(c.x()?))?, c.float("lambda lam", 1.0)?);
        b.compute(term(draws).apply(Unary::Log) / -rate)
    }),
    one("poisson", "poisson", "X", poisson),
    one("", "binomial", "count prob", binomial),
    one("", "standard_gamma", "X", gamma),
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

/// Takes two draws for each, since one has 23 bits.
fn whole_numbers(b: &mut Builder, c: &Call, shape: Shape, [low, end]: [f64; 2], dtype: DType) -> Result<ValueId> {
    let draws = noise(b, c, false, [&[Dim::Fixed(2)], &shape[..]].concat(), DType::F64)?;
    let (coarse, fine) = (b.pick(draws, 0, Dim::ZERO)?, b.pick(draws, 0, Dim::ONE)?);
    let share = term(coarse) + (term(fine) - 0.5) * 2f64.powi(-23);
    b.compute(((share * (end - low)).apply(Unary::Floor) + low).cast(dtype))
}

/// `count` draws for each element of a parameter, along a new first axis.
fn trials(b: &mut Builder, parameter: ValueId, count: i64, normal: bool) -> Result<ValueId> {
    b.noise(None, normal, [&[Dim::Fixed(count)], &b.shape(parameter)[..]].concat(), DType::F64)
}

/// Rejection sampling with all trials at once. They are so many that under one sample in a billion falls back on the `usual` value.
fn first_accepted(b: &mut Builder, is_accepted: Term, candidates: ValueId, usual: ValueId) -> Result<ValueId> {
    let is_accepted = b.compute(is_accepted)?;
    let first = b.cast(is_accepted, DType::I32).and_then(|own| b.arg_reduce(own, true, 0, true))?;
    let values = b.compute(term(is_accepted).select(candidates, usual))?;
    b.add(Op::GatherElements { axis: 0 }, &[values, first]).and_then(|own| b.squeeze(own, &[0]))
}

/// Devroye's method, for whole numbers from 0 whose `log_chance` is concave.
fn log_concave(
    b: &mut Builder,
    mode: ValueId,
    log_chance: &dyn Fn(&mut Builder, ValueId) -> Result<Term>,
) -> Result<ValueId> {
    let [part, place, side, luck] = [(); 4].map(|()| trials(b, mode, 96, false));
    let (place, peak) = (place?, log_chance(b, mode).and_then(|own| b.compute(own.apply(Unary::Exp)))?);
    let flat = b.compute(term(peak) * 0.5 + 1.0)?;
    let is_near = term(part?).below(term(flat) / (term(flat) + 1.0));
    let reach = b.compute(is_near.select(term(place) * flat, term(flat) - term(place).apply(Unary::Log)))?;
    let candidates =
        b.compute((term(reach) / peak).apply(Unary::Round) * (term(side?) - 0.5).apply(Unary::Sign) + mode)?;
    let bound = (term(flat) - reach).min(0.0) + (term(luck?) * peak).apply(Unary::Log);
    let is_accepted = term(candidates).at_least(0.0) & log_chance(b, candidates)?.above(bound);
    first_accepted(b, is_accepted, candidates, mode)
}

/// The logarithm of `chance^count / count!`.
fn log_share(b: &mut Builder, chance: Term, count: Term) -> Result<Term> {
    let count = b.compute(count)?;
    let factorial = b.binary_with(Binary::Add, count, 1.0).and_then(|own| log_gamma(b, own))?;
    Ok(term(count).equals(0.0).select(0.0, chance.apply(Unary::Log) * count) - factorial)
}

fn poisson(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let mean = b.cast(c.x()?, DType::F64)?;
    let mode = b.unary(Unary::Floor, mean)?;
    let counts = log_concave(b, mode, &|b, count| Ok(log_share(b, term(mean), term(count))? - mean))?;
    b.cast(counts, b.dtype(c.x()?))
}

fn binomial(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (all, chance) = (b.cast(c.input("count")?, DType::F64)?, b.cast(c.input("prob")?, DType::F64)?);
    let mode = b.compute(((term(all) + 1.0) * chance).apply(Unary::Floor).min(all))?;
    let counts = log_concave(b, mode, &|b, count| {
        let ways = log_share(b, term(chance), term(count))? + log_share(b, term(1.0) - chance, term(all) - count)?;
        let factorial = b.binary_with(Binary::Add, all, 1.0).and_then(|own| log_gamma(b, own))?;
        Ok(term(count).above(all).select(f64::NEG_INFINITY, ways + factorial))
    })?;
    b.cast(counts, DType::I64)
}

/// Marsaglia and Tsang's method for a shape that is larger by 1, and then a factor that leads back.
fn gamma(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let shape = b.cast(c.x()?, DType::F64)?;
    let (normal, luck, centre) =
        (trials(b, shape, 8, true)?, trials(b, shape, 8, false)?, b.affine(shape, 1.0, 2.0 / 3.0)?);
    let root = b.compute(term(normal) / (term(centre) * 9.0).apply(Unary::Sqrt) + 1.0)?;
    let candidates = b.compute(term(root) * root * root * centre)?;
    let bound = term(normal) * normal * 0.5 + centre - candidates + term(root).apply(Unary::Log) * centre * 3.0;
    let larger = first_accepted(b, term(luck).apply(Unary::Log).below(bound), candidates, centre)?;
    let factor = (term(b.noise(None, false, b.shape(shape), DType::F64)?).apply(Unary::Log) / shape).apply(Unary::Exp);
    b.compute((factor * larger).cast(b.dtype(c.x()?)))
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
