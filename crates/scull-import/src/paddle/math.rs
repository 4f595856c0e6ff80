//! Elementwise operators and reductions.

use std::f64::consts::PI;

use scull_ir::{Binary, DType, Dim, Op, ReduceKind, Result, Unary, ValueId};

use super::call::{missing, unsupported};
use super::{Call, Operator, one};
use crate::lower::{self, Builder, Term, term};

/// The usual threshold of a softplus, past which the curve and the line are the same f32.
const STRAIGHT: f64 = 20.0;

pub const OPERATORS: &[Operator] = &[
    one("abs", "abs", "X", |b, c| b.unary(Unary::Abs, c.x()?)),
    one("acos", "acos", "X", |b, c| b.arc_cosine(c.x()?)),
    one("acosh", "acosh", "X", |b, c| b.area_cosine(c.x()?)),
    one("asinh", "asinh", "X", |b, c| b.area_sine(c.x()?)),
    one("atanh", "atanh", "X", |b, c| b.odd_part(Builder::log_one_plus, c.x()?)),
    one("erfinv", "erfinv", "X", |b, c| b.inverse_erf(c.x()?)),
    one("asin", "asin", "X", |b, c| b.arc_sine(c.x()?)),
    one("atan", "atan", "X", |b, c| b.unary(Unary::Atan, c.x()?)),
    one("ceil", "ceil", "X", |b, c| b.round(Unary::Ceil, c.x()?)),
    one("cos", "cos", "X", |b, c| b.unary(Unary::Cos, c.x()?)),
    one("cosh", "cosh", "X", |b, c| b.hyperbolic_cosine(c.x()?)),
    one("erf", "erf", "X", |b, c| b.unary(Unary::Erf, c.x()?)),
    one("exp", "exp", "X", |b, c| b.unary(Unary::Exp, c.x()?)),
    one("expm1", "expm1", "X", |b, c| b.exp_minus_one(c.x()?)),
    one("floor", "floor", "X", |b, c| b.round(Unary::Floor, c.x()?)),
    one("isfinite_v2", "isfinite", "X", |b, c| b.compute(magnitude(b, c.x()?).below(f64::INFINITY))),
    one("isinf_v2", "isinf", "X", |b, c| b.compute(magnitude(b, c.x()?).equals(f64::INFINITY))),
    one("isnan_v2", "isnan", "X", |b, c| b.unary(Unary::IsNan, c.x()?)),
    one("log", "log", "X", |b, c| b.unary(Unary::Log, c.x()?)),
    one("log10", "log10", "X", |b, c| logarithm(b, c, 10.0)),
    one("log1p", "log1p", "X", |b, c| b.log_one_plus(c.x()?)),
    one("log2", "log2", "X", |b, c| logarithm(b, c, 2.0)),
    one("logit", "logit", "X", logit),
    one("round", "round", "X", round),
    one("sinh", "sinh", "X", |b, c| b.hyperbolic_sine(c.x()?)),
    one("trunc", "trunc", "X", |b, c| whole_part(b, c.x()?, 0.0)),
    one("reciprocal", "reciprocal", "X", |b, c| b.unary(Unary::Reciprocal, c.x()?)),
    one("rsqrt", "rsqrt", "X", |b, c| b.compose(&[Unary::Sqrt, Unary::Reciprocal], c.x()?)),
    one("sign", "sign", "X", |b, c| b.unary(Unary::Sign, c.x()?)),
    one("sin", "sin", "X", |b, c| b.unary(Unary::Sin, c.x()?)),
    one("sqrt", "sqrt", "X", |b, c| b.unary(Unary::Sqrt, c.x()?)),
    one("square", "square", "X", |b, c| b.gated(&[], c.x()?)),
    one("tan", "tan", "X", |b, c| b.tangent(c.x()?)),
    one("cast", "cast", "X", |b, c| {
        b.cast_as_declared(c.x()?, c.declared_type("out_dtype dtype")?.ok_or_else(|| missing("dtype"))?)
    }),
    one("clip", "clip", "X Min Max", clip),
    one("pow", "pow", "X FactorTensor", power),
    one("scale", "scale", "X ScaleTensor", scale),
    one("increment", "increment", "X", |b, c| b.affine(c.x()?, 1.0, c.float("step value", 1.0)?)),
    // Activations. The old attributes of `hard_swish`, `relu6` and `swish` have no effect, as in Paddle 2.6 and 3.
    one("brelu", "hardtanh", "X", |b, c| clamp(b, c, c.float("t_min", 0.0)?, c.float("t_max", 24.0)?)),
    one("celu", "celu", "X", |b, c| b.exponential_relu(c.x()?, c.float("alpha", 1.0)?, c.float("alpha", 1.0)?)),
    one("elu", "elu", "X", |b, c| b.exponential_relu(c.x()?, c.float("alpha", 1.0)?, 1.0)),
    one("gelu", "gelu", "X", gelu),
    one("hard_shrink", "hardshrink", "X", |b, c| {
        b.compute(magnitude(b, c.x()?).above(c.float("threshold", 0.5)?).select(c.x()?, 0.0))
    }),
    one("hard_sigmoid", "hardsigmoid", "X", hard_sigmoid),
    one("hard_swish", "hardswish", "X", |b, c| b.unary(Unary::HardSwish, c.x()?)),
    one("leaky_relu", "leaky_relu", "X", leaky_relu),
    one("logsigmoid", "logsigmoid", "X", |b, c| b.compose(&[Unary::Neg, Unary::Softplus, Unary::Neg], c.x()?)),
    one("mish", "mish", "X", mish),
    one("prelu", "prelu", "X Alpha", parametric_relu),
    one("relu", "relu", "X", |b, c| b.relu(c.x()?)),
    one("relu6", "relu6", "X", |b, c| clamp(b, c, 0.0, 6.0)),
    one("rrelu", "rrelu", "X", randomised_relu),
    one("selu", "selu", "X", selu),
    one("sigmoid", "sigmoid", "X", |b, c| b.unary(Unary::Sigmoid, c.x()?)),
    one("softplus", "softplus", "X", softplus),
    one("softshrink", "softshrink", "X", |b, c| {
        let width = c.float("lambda threshold", 0.5)?;
        b.compute(term(c.x()?) - term(c.x()?).max(-width).min(width))
    }),
    one("stanh", "stanh", "X", |b, c| {
        b.compute((term(c.x()?) * c.float("scale_a", 0.67)?).apply(Unary::Tanh) * c.float("scale_b", 1.7159)?)
    }),
    one("tanh_shrink", "tanh_shrink", "X", |b, c| b.compute(term(c.x()?) - term(c.x()?).apply(Unary::Tanh))),
    one("softsign", "softsign", "X", |b, c| b.softsign(c.x()?)),
    one("swish silu", "swish silu", "X", |b, c| b.unary(Unary::Swish, c.x()?)),
    one("tanh", "tanh", "X", |b, c| b.unary(Unary::Tanh, c.x()?)),
    one("thresholded_relu", "thresholded_relu", "X", thresholded_relu),
    // Two operands or more.
    one("elementwise_add", "add", "X Y", |b, c| binary(b, c, Binary::Add)),
    one("elementwise_sub", "subtract", "X Y", |b, c| binary(b, c, Binary::Sub)),
    one("elementwise_mul", "multiply", "X Y", |b, c| binary(b, c, Binary::Mul)),
    one("elementwise_div", "divide", "X Y", |b, c| binary(b, c, Binary::Div)),
    one("elementwise_max", "maximum", "X Y", |b, c| binary(b, c, Binary::Max)),
    one("elementwise_min", "minimum", "X Y", |b, c| binary(b, c, Binary::Min)),
    one("elementwise_pow", "elementwise_pow", "X Y", |b, c| pair(b, c).and_then(|(x, y)| b.power(x, y))),
    one("elementwise_mod", "remainder", "X Y", |b, c| pair(b, c).and_then(|(x, y)| b.floor_mod(x, y))),
    one("elementwise_floordiv", "floor_divide", "X Y", |b, c| pair(b, c).and_then(|(x, y)| b.floor_div(x, y))),
    one("elementwise_fmax", "fmax", "X Y", |b, c| ignoring_nan(b, c, Binary::Max)),
    one("elementwise_fmin", "fmin", "X Y", |b, c| ignoring_nan(b, c, Binary::Min)),
    one("elementwise_heaviside", "heaviside", "X Y", |b, c| {
        let (x, y) = pair(b, c)?;
        b.compute(term(x).equals(0.0).select(y, term(x).above(0.0).cast(b.dtype(x))))
    }),
    one("isclose", "isclose", "Input Other Rtol Atol", is_close),
    one("allclose", "allclose", "Input Other Rtol Atol", |b, c| {
        is_close(b, c).and_then(|x| reduce(b, c, ReduceKind::Min, x))
    }),
    one("", "bitwise_left_shift", "X Y", |b, c| b.shift_bits(c.x()?, c.input("Y")?, true)),
    one("", "bitwise_right_shift", "X Y", shift_right),
    one("atan2", "atan2", "X1 X2", |b, c| angle(b, c.input("X1")?, c.input("X2")?)),
    one("angle", "angle", "X", |b, c| b.scalar(b.dtype(c.x()?), 0.0).and_then(|zero| angle(b, zero, c.x()?))),
    one("", "trunc_divide", "X Y", |b, c| {
        let quotient = binary(b, c, Binary::Div)?;
        let (up, down) = (b.round(Unary::Ceil, quotient)?, b.round(Unary::Floor, quotient)?);
        b.compute(term(quotient).below(0.0).select(up, down))
    }),
    // The reciprocal tells the sign of a zero.
    one("", "copysign", "X Y", |b, c| {
        let (size, y) = (b.unary(Unary::Abs, c.x()?)?, c.input("Y")?);
        let is_negative = term(y).below(0.0) | term(y).apply(Unary::Reciprocal).below(0.0);
        b.compute(is_negative.select(term(size).apply(Unary::Neg), size))
    }),
    one("lerp", "lerp", "X Y Weight", |b, c| b.compute((term(c.input("Y")?) - c.x()?) * c.input("Weight")? + c.x()?)),
    one("equal", "equal", "X Y", |b, c| binary(b, c, Binary::Equal)),
    one("not_equal", "not_equal", "X Y", |b, c| pair(b, c).and_then(|(x, y)| b.not_equal(x, y))),
    one("less_than", "less_than", "X Y", |b, c| binary(b, c, Binary::Less)),
    one("less_equal", "less_equal", "X Y", |b, c| binary(b, c, Binary::LessOrEqual)),
    one("greater_than", "greater_than", "X Y", |b, c| mirrored(b, c, Binary::Less)),
    one("greater_equal", "greater_equal", "X Y", |b, c| mirrored(b, c, Binary::LessOrEqual)),
    one("logical_and", "logical_and", "X Y", |b, c| truths(b, c).and_then(|(x, y)| b.binary(Binary::And, x, y))),
    one("logical_or", "logical_or", "X Y", |b, c| truths(b, c).and_then(|(x, y)| b.binary(Binary::Or, x, y))),
    one("logical_xor", "logical_xor", "X Y", |b, c| truths(b, c).and_then(|(x, y)| b.not_equal(x, y))),
    one("logical_not", "logical_not", "X", |b, c| b.cast(c.x()?, DType::Bool).and_then(|x| b.unary(Unary::Not, x))),
    one("bitwise_and", "bitwise_and", "X Y", |b, c| {
        binary(b, c, if is_boolean(b, c)? { Binary::And } else { Binary::BitAnd })
    }),
    one("bitwise_or", "bitwise_or", "X Y", |b, c| either(b, c, false)),
    one("bitwise_xor", "bitwise_xor", "X Y", |b, c| either(b, c, true)),
    one("bitwise_not", "bitwise_not", "X", |b, c| match is_boolean(b, c)? {
        true => b.unary(Unary::Not, c.x()?),
        false => b.complement(c.x()?),
    }),
    one("sum", "add_n", "X", |b, c| c.list("X").iter().skip(1).try_fold(c.x()?, |x, &y| b.binary(Binary::Add, x, y))),
    one("where", "where", "Condition X Y", |b, c| b.select(c.input("Condition")?, c.x()?, c.input("Y")?)),
    // Reductions.
    one("reduce_sum", "sum", "X dim", sum),
    one("reduce_mean mean", "mean mean_all", "X dim", |b, c| reduce(b, c, ReduceKind::Mean, c.x()?)),
    one("reduce_prod", "prod", "X dim", |b, c| reduce(b, c, ReduceKind::Product, c.x()?)),
    one("reduce_max reduce_amax", "max amax", "X dim", |b, c| reduce(b, c, ReduceKind::Max, c.x()?)),
    one("reduce_min reduce_amin", "min amin", "X dim", |b, c| reduce(b, c, ReduceKind::Min, c.x()?)),
    one("reduce_any", "any", "X", |b, c| b.cast(c.x()?, DType::Bool).and_then(|x| reduce(b, c, ReduceKind::Max, x))),
    one("reduce_all", "all", "X", |b, c| b.cast(c.x()?, DType::Bool).and_then(|x| reduce(b, c, ReduceKind::Min, x))),
    one("logsumexp", "logsumexp", "X", |b, c| {
        reduced_axes(b, c).and_then(|own| b.log_sum_exp(c.x()?, &own, keeps_axes(c)?))
    }),
    one("equal_all", "equal_all", "X Y", |b, c| {
        binary(b, c, Binary::Equal).and_then(|x| reduce(b, c, ReduceKind::Min, x))
    }),
    one("p_norm frobenius_norm", "p_norm frobenius_norm", "X dim", |b, c| {
        reduced_axes(b, c).and_then(|axes| norm_of(b, c.x()?, c.float("porder", 2.0)?, &axes, keeps_axes(c)?))
    }),
    one("dist", "dist", "X Y", |b, c| {
        let differences = binary(b, c, Binary::Sub)?;
        norm_of(b, differences, c.float("p", 2.0)?, &(0..b.rank(differences)).collect::<Vec<_>>(), false)
    }),
    one("norm", "norm", "X", |b, c| {
        let squares = b.binary(Binary::Mul, c.x()?, c.x()?)?;
        let axis = c.axis(b, "axis", 1)?;
        let sums = term(b.reduce(ReduceKind::Sum, squares, &[axis], true)?);
        b.compute(term(c.x()?) / (sums + c.float("epsilon", 1e-10)?).apply(Unary::Sqrt))
    }),
    one("arg_max", "argmax", "X axis", |b, c| arg_reduce(b, c, true)).taking_scalars(),
    one("arg_min", "argmin", "X axis", |b, c| arg_reduce(b, c, false)).taking_scalars(),
    one("cumsum", "cumsum", "X axis", cumulative_sum).taking_scalars(),
    one("cumprod", "cumprod", "X", |b, c| {
        c.axis(b, "dim", -1).and_then(|own| {
            b.accumulate(Binary::Mul, c.x()?, own, c.flag("exclusive", false)?, c.flag("reverse", false)?)
        })
    })
    .taking_scalars(),
];

/// As a float.
fn magnitude(b: &Builder, x: ValueId) -> Term {
    let own = b.dtype(x);
    term(x).cast(if own.is_float() { own } else { DType::F32 }).apply(Unary::Abs)
}

/// Exact at powers of the base, where models round it down to choose a pyramid's level.
fn logarithm(b: &mut Builder, c: &Call, base: f64) -> Result<ValueId> {
    // In f32 the division could carry a result across a whole number.
    let x = b.cast(c.x()?, DType::F64)?;
    let estimate = b.compute(term(x).apply(Unary::Log) / base.ln())?;
    let whole = b.unary(Unary::Round, estimate)?;
    let result = b.compute(term(base).with(Binary::Pow, whole).equals(x).select(whole, estimate))?;
    b.cast(result, if b.dtype(c.x()?) == DType::F64 { DType::F64 } else { DType::F32 })
}

fn logit(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let margin = c.float("eps", 1e-6)?;
    let p = if margin == 0.0 { c.x()? } else { b.compute(term(c.x()?).max(margin).min(1.0 - margin))? };
    b.compute((term(p) / (term(1.0) - p)).apply(Unary::Log))
}

/// Adds `extra` to the magnitude, and then rounds towards zero.
fn whole_part(b: &mut Builder, x: ValueId, extra: f64) -> Result<ValueId> {
    if !b.dtype(x).is_float() {
        return Ok(x);
    }
    b.compute((term(x).apply(Unary::Abs) + extra).apply(Unary::Floor) * term(x).apply(Unary::Sign))
}

/// Paddle 2, whose nodes lack `decimals`, takes ties away from zero, and Paddle 3 to even.
fn round(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = c.x()?;
    if c.attribute("decimals").is_none() {
        // A half would itself round up, when added to the number just below it.
        return whole_part(b, x, if b.dtype(x) == DType::F64 { 0.5f64.next_down() } else { 0.5f32.next_down().into() });
    }
    match c.float("decimals", 0.0)? {
        0.0 => b.round(Unary::Round, x),
        decimals => b.compute((term(x) * 10f64.powf(decimals)).apply(Unary::Round) / 10f64.powf(decimals)),
    }
}

fn ignoring_nan(b: &mut Builder, c: &Call, function: Binary) -> Result<ValueId> {
    let (x, y) = pair(b, c)?;
    let unless_nan = |x, otherwise| term(x).equals(x).select(x, otherwise);
    b.compute(unless_nan(x, y).with(function, unless_nan(y, x)))
}

/// The angle of the point `x, y`, which is 0 at the origin.
pub fn angle(b: &mut Builder, y: ValueId, x: ValueId) -> Result<ValueId> {
    let slope = term(y).equals(0.0).select(0.0, term(y) / term(x).apply(Unary::Abs));
    let near = b.compute(slope.apply(Unary::Atan))?;
    let far = term(y).below(0.0).select(term(-PI) - near, term(PI) - near);
    b.compute(term(x).below(0.0).select(far, near))
}

fn is_boolean(b: &Builder, c: &Call) -> Result<bool> {
    Ok(b.dtype(c.x()?) == DType::Bool)
}

fn either(b: &mut Builder, c: &Call, exclusive: bool) -> Result<ValueId> {
    let (x, y) = pair(b, c)?;
    match is_boolean(b, c)? {
        true if exclusive => b.not_equal(x, y),
        true => b.binary(Binary::Or, x, y),
        false => b.either_bits(x, y, exclusive),
    }
}

fn clamp(b: &mut Builder, c: &Call, low: f64, high: f64) -> Result<ValueId> {
    b.unary(Unary::Clip { low: low as f32, high: high as f32 }, c.x()?)
}

fn clip(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let dtype = b.dtype(c.x()?);
    let (low, high) = (c.scalar(b, "Min min", dtype)?, c.scalar(b, "Max max", dtype)?);
    b.clip(c.x()?, low, high)
}

fn power(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let exponent = c.scalar(b, "FactorTensor factor y", b.dtype(c.x()?))?.ok_or_else(|| missing("factor"))?;
    b.power(c.x()?, exponent)
}

fn scale(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, bias) = (c.x()?, c.float("bias", 0.0)?);
    let (before, after) = if c.flag("bias_after_scale", true)? { (0.0, bias) } else { (bias, 0.0) };
    let mut y = b.affine(x, 1.0, before)?;
    let factor = c.scalar(b, "ScaleTensor scale", b.dtype(x))?;
    if let Some(factor) = factor.filter(|&factor| b.graph.scalar_value(factor) != Some(1.0)) {
        y = b.binary(Binary::Mul, y, factor)?;
    }
    b.affine(y, 1.0, after)
}

fn gelu(b: &mut Builder, c: &Call) -> Result<ValueId> {
    b.unary(if c.flag("approximate", false)? { Unary::GeluTanh } else { Unary::Gelu }, c.x()?)
}

fn hard_sigmoid(b: &mut Builder, c: &Call) -> Result<ValueId> {
    b.unary(Unary::HardSigmoid { slope: c.float("slope", 0.2)? as f32, offset: c.float("offset", 0.5)? as f32 }, c.x()?)
}

fn leaky_relu(b: &mut Builder, c: &Call) -> Result<ValueId> {
    b.unary(Unary::LeakyRelu { slope: c.float("alpha negative_slope", 0.02)? as f32 }, c.x()?)
}

fn mish(b: &mut Builder, c: &Call) -> Result<ValueId> {
    match c.float("threshold lambda", STRAIGHT)? {
        STRAIGHT.. => b.gated(&[Unary::Softplus, Unary::Tanh], c.x()?),
        other => Err(unsupported("threshold", other)),
    }
}

fn parametric_relu(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, slope) = (c.x()?, c.input("Alpha")?);
    let rank = b.rank(x);
    let slope = match c.text("mode", "all")? {
        "all" => b.reshape(slope, Vec::new())?,
        "channel" => {
            let slope = b.flatten(slope, 0, b.rank(slope))?;
            b.align(slope, c.layout()?.channel_axis(rank), rank)?
        }
        "element" => slope,
        other => return Err(unsupported("mode", other)),
    };
    b.parametric_relu(x, slope)
}

fn selu(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let curve = b.exponential_relu(c.x()?, c.float("alpha", 1.673_263_242_354_377_2)?, 1.0)?;
    b.affine(curve, c.float("scale", 1.050_700_987_355_480_5)?, 0.0)
}

fn softplus(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, beta, threshold) = (c.x()?, c.float("beta", 1.0)?, c.float("threshold", STRAIGHT)?);
    let scaled = b.affine(x, beta, 0.0)?;
    let curve = b.unary(Unary::Softplus, scaled)?;
    let curve = b.binary_with(Binary::Div, curve, beta)?;
    if threshold >= STRAIGHT {
        return Ok(curve);
    }
    let curved = b.binary_with(Binary::LessOrEqual, scaled, threshold)?;
    b.select(curved, curve, x)
}

fn thresholded_relu(b: &mut Builder, c: &Call) -> Result<ValueId> {
    b.threshold(c.x()?, c.float("threshold", 1.0)?, c.float("value", 0.0)?)
}

/// Both operands, with the one of lower rank lined up from the legacy attribute `axis`.
fn pair(b: &mut Builder, c: &Call) -> Result<(ValueId, ValueId)> {
    let (x, y, axis) = (c.x()?, c.input("Y")?, c.int("axis", -1)?);
    let rank = b.rank(x).max(b.rank(y));
    let mut line_up = |operand| match b.rank(operand) < rank && axis != -1 {
        true => b.align(operand, lower::count(axis)?, rank),
        false => Ok(operand),
    };
    Ok((line_up(x)?, line_up(y)?))
}

fn binary(b: &mut Builder, c: &Call, function: Binary) -> Result<ValueId> {
    let (x, y) = pair(b, c)?;
    apply(b, function, x, y)
}

fn mirrored(b: &mut Builder, c: &Call, function: Binary) -> Result<ValueId> {
    let (x, y) = pair(b, c)?;
    apply(b, function, y, x)
}

/// Masks count as 0 and 1, and a result that is not 0 is true.
fn apply(b: &mut Builder, function: Binary, x: ValueId, y: ValueId) -> Result<ValueId> {
    match function {
        _ if b.dtype(x) != DType::Bool => b.binary(function, x, y),
        Binary::Add | Binary::Max => b.binary(Binary::Or, x, y),
        Binary::Mul | Binary::Min => b.binary(Binary::And, x, y),
        Binary::Equal | Binary::And => b.binary(function, x, y),
        _ => b.compute(term(x).cast(DType::I32).with(function, term(y).cast(DType::I32)).cast(DType::Bool)),
    }
}

/// The legacy format keeps the tolerances as text.
fn is_close(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let [relative, absolute] = [("Rtol rtol", "1e-5"), ("Atol atol", "1e-8")].map(|(names, default)| {
        if c.optional(names).is_some() {
            return c.scalar(b, names, DType::F64)?.ok_or_else(|| missing(names));
        }
        let text = c.text(names, default)?;
        b.scalar(DType::F64, text.parse().map_err(|_| unsupported(names, text))?)
    });
    let (x, y) = (b.cast(c.x()?, DType::F64)?, b.cast(c.input("Other")?, DType::F64)?);
    let bound = term(y).apply(Unary::Abs) * relative? + absolute?;
    let close = term(x).equals(y) | bound.at_least((term(x) - y).apply(Unary::Abs));
    let both_nan = term(x).apply(Unary::IsNan) & term(y).apply(Unary::IsNan);
    b.compute(if c.flag("equal_nan", false)? { close | both_nan } else { close })
}

/// A logical shift fills with zeros, as that of an unsigned number does.
fn shift_right(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, amounts) = (c.x()?, c.input("Y")?);
    let mut unsigned = [DType::U8, DType::U16, DType::U32, DType::U64].into_iter();
    let (dtype, is_arithmetic) = (b.dtype(x), c.flag("is_arithmetic", true)?);
    match unsigned.find(|own| own.size() == dtype.size()).filter(|&own| own != dtype && !is_arithmetic) {
        Some(unsigned) if dtype.is_integer() => {
            let bits = b.add(Op::BitCast(unsigned), &[x])?;
            let shifted = b.shift_bits(bits, amounts, false)?;
            b.add(Op::BitCast(dtype), &[shifted])
        }
        _ => b.shift_bits(x, amounts, false),
    }
}

/// Outside training, the slope is the middle of its range.
fn randomised_relu(b: &mut Builder, c: &Call) -> Result<ValueId> {
    if !c.flag("is_test", false)? {
        return Err(unsupported("is_test", false));
    }
    let slope = (c.float("lower", 0.125)? + c.float("upper", 1.0 / 3.0)?) / 2.0;
    b.unary(Unary::LeakyRelu { slope: slope as f32 }, c.x()?)
}

fn truths(b: &mut Builder, c: &Call) -> Result<(ValueId, ValueId)> {
    Ok((b.cast(c.x()?, DType::Bool)?, b.cast(c.input("Y")?, DType::Bool)?))
}

fn keeps_axes(c: &Call) -> Result<bool> {
    c.flag("keep_dim keepdim keepdims", false)
}

fn reduced_axes(b: &mut Builder, c: &Call) -> Result<Vec<usize>> {
    let (rank, listed) = (b.rank(c.x()?), c.constants(b, "dim axis")?);
    let everything = listed.is_empty() || rank == 0 || c.flag("reduce_all asvector", false)?;
    if everything { Ok((0..rank).collect()) } else { lower::axes(&listed, rank) }
}

fn reduce(b: &mut Builder, c: &Call, kind: ReduceKind, x: ValueId) -> Result<ValueId> {
    match c.computed(b, "dim axis")? {
        Some(listed) if (1..b.rank(x)).contains(&listed.len()) => {
            b.reduce_listed(x, &listed, keeps_axes(c)?, &|b, x, axes| b.reduce(kind, x, axes, true))
        }
        Some(_) => b.reduce(kind, x, &(0..b.rank(x)).collect::<Vec<_>>(), keeps_axes(c)?),
        None => reduced_axes(b, c).and_then(|own| b.reduce(kind, x, &own, keeps_axes(c)?)),
    }
}

fn sum(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let own = b.dtype(c.x()?);
    let widened = if matches!(own, DType::Bool | DType::I32) { DType::I64 } else { own };
    let x = b.cast(c.x()?, c.dtype("out_dtype dtype")?.unwrap_or(widened))?;
    reduce(b, c, ReduceKind::Sum, x)
}

pub fn norm_of(b: &mut Builder, x: ValueId, order: f64, axes: &[usize], keep: bool) -> Result<ValueId> {
    let magnitude = magnitude(b, x);
    let (kind, terms, order) = match order {
        1.0 | 2.0 => return b.vector_norm(x, order, axes, keep),
        f64::INFINITY => (ReduceKind::Max, magnitude, 1.0),
        f64::NEG_INFINITY => (ReduceKind::Min, magnitude, 1.0),
        0.0 => (ReduceKind::Sum, magnitude.apply(Unary::Sign), 1.0),
        _ => (ReduceKind::Sum, magnitude.with(Binary::Pow, order), order),
    };
    let terms = b.compute(terms)?;
    let total = b.reduce(kind, terms, axes, keep)?;
    if order == 1.0 { Ok(total) } else { b.binary_with(Binary::Pow, total, 1.0 / order) }
}

/// The operand and the axis, after the flattening that the node may ask for.
pub(super) fn along_axis(b: &mut Builder, c: &Call) -> Result<(ValueId, usize)> {
    let x = c.x()?;
    if c.flag("flatten", false)? { Ok((b.flatten(x, 0, b.rank(x))?, 0)) } else { Ok((x, c.axis(b, "axis", -1)?)) }
}

/// The operand as `[before, along, after]`, and the axis, if the axis is data.
fn around_computed(b: &mut Builder, c: &Call) -> Result<Option<(ValueId, Dim)>> {
    let (Some(&[axis]), false) = (c.computed(b, "axis")?.as_deref(), c.flag("flatten", false)?) else {
        return Ok(None);
    };
    let sizes = b.around_listed(&b.shape(c.x()?), axis)?;
    Ok(Some((b.reshape(c.x()?, sizes.to_vec())?, axis)))
}

fn arg_reduce(b: &mut Builder, c: &Call, largest: bool) -> Result<ValueId> {
    let (shape, keep) = (b.shape(c.x()?), keeps_axes(c)?);
    let index = if let Some((x, axis)) = around_computed(b, c)? {
        let (index, named) =
            (b.arg_reduce(x, largest, 1, true)?, b.per_axis(&[axis], &[Dim::ONE], shape.len(), Dim::ZERO)?);
        let kept = named.into_iter().zip(shape).map(|(named, size)| b.choose(named, Dim::ONE, size)).collect();
        let index = b.reshape(index, kept)?;
        if keep { index } else { b.squeeze_listed(index, &[axis])? }
    } else {
        let (x, axis) = along_axis(b, c)?;
        let index = b.arg_reduce(x, largest, axis, keep)?;
        if keep { b.raise_rank(index, shape.len())? } else { index }
    };
    b.cast(index, c.dtype("dtype")?.unwrap_or(DType::I64))
}

fn cumulative_sum(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (exclusive, reverse) = (c.flag("exclusive", false)?, c.flag("reverse", false)?);
    if let Some((x, _)) = around_computed(b, c)? {
        let sums = b.cumulative_sum(x, 1, exclusive, reverse)?;
        return b.reshape(sums, b.shape(c.x()?));
    }
    let (x, axis) = along_axis(b, c)?;
    b.cumulative_sum(x, axis, exclusive, reverse)
}
