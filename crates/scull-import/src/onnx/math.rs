//! Elementwise operators and reductions.

use scull_ir::{Binary, DType, Dim, Op, ReduceKind, Result, Unary, ValueId, bail};

use super::Lowering::One;
use super::call::unsupported;
use super::{Call, Table, float8, tensor};
use crate::lower::{self, Builder, computed_type};

pub const OPERATORS: Table = &[
    ("Abs", One(|b, c| unary(b, c, Unary::Abs))),
    ("Acos", One(|b, c| b.arc_cosine(c.input(0)?))),
    ("Acosh", One(|b, c| b.area_cosine(c.input(0)?))),
    ("Add", One(|b, c| binary(b, c, Binary::Add))),
    ("And", One(|b, c| binary(b, c, Binary::And))),
    ("ArgMax", One(|b, c| arg_reduce(b, c, true))),
    ("ArgMin", One(|b, c| arg_reduce(b, c, false))),
    ("Asin", One(|b, c| b.arc_sine(c.input(0)?))),
    ("Asinh", One(|b, c| b.area_sine(c.input(0)?))),
    ("Atan", One(|b, c| unary(b, c, Unary::Atan))),
    ("Atanh", One(|b, c| b.odd_part(Builder::log_one_plus, c.input(0)?))),
    ("BitCast", One(bit_cast)),
    ("BitShift", One(shift_bits)),
    ("BitwiseAnd", One(|b, c| binary(b, c, Binary::BitAnd))),
    ("BitwiseNot", One(|b, c| b.complement(c.input(0)?))),
    ("BitwiseOr", One(|b, c| b.either_bits(c.input(0)?, c.input(1)?, false))),
    ("BitwiseXor", One(|b, c| b.either_bits(c.input(0)?, c.input(1)?, true))),
    ("Cast", One(cast_to)),
    ("CastLike", One(cast_like)),
    ("Ceil", One(|b, c| b.round(Unary::Ceil, c.input(0)?))),
    ("Celu", One(|b, c| b.exponential_relu(c.input(0)?, c.float("alpha", 1.0)?, c.float("alpha", 1.0)?))),
    ("Clip", One(clip)),
    ("Cos", One(|b, c| unary(b, c, Unary::Cos))),
    ("Cosh", One(|b, c| b.hyperbolic_cosine(c.input(0)?))),
    ("CumProd", One(|b, c| accumulate(b, c, Binary::Mul))),
    ("CumSum", One(|b, c| accumulate(b, c, Binary::Add))),
    ("Det", One(|b, c| b.determinant(c.input(0)?))),
    ("Div", One(|b, c| binary(b, c, Binary::Div))),
    ("Elu", One(|b, c| b.exponential_relu(c.input(0)?, c.float("alpha", 1.0)?, 1.0))),
    ("Equal", One(|b, c| binary(b, c, Binary::Equal))),
    ("Erf", One(|b, c| unary(b, c, Unary::Erf))),
    ("Exp", One(|b, c| unary(b, c, Unary::Exp))),
    ("Expm1", One(|b, c| b.exp_minus_one(c.input(0)?))),
    ("Floor", One(|b, c| b.round(Unary::Floor, c.input(0)?))),
    ("GeGLU", One(|b, c| gelu(b, c).and_then(|gate| b.binary(Binary::Mul, gate, c.input(1)?)))),
    ("Gelu", One(gelu)),
    ("Greater", One(|b, c| b.binary(Binary::Less, c.input(1)?, c.input(0)?))),
    ("GreaterOrEqual", One(|b, c| b.binary(Binary::LessOrEqual, c.input(1)?, c.input(0)?))),
    ("HardSigmoid", One(hard_sigmoid)),
    ("HardSwish", One(|b, c| unary(b, c, Unary::HardSwish))),
    ("IsInf", One(is_infinite)),
    ("IsNaN", One(|b, c| unary(b, c, Unary::IsNan))),
    ("LeakyRelu", One(|b, c| unary(b, c, Unary::LeakyRelu { slope: c.float("alpha", 0.01)? as f32 }))),
    ("Less", One(|b, c| binary(b, c, Binary::Less))),
    ("LessOrEqual", One(|b, c| binary(b, c, Binary::LessOrEqual))),
    ("Log", One(|b, c| b.logarithm(c.input(0)?))),
    ("Log1p", One(|b, c| b.log_one_plus(c.input(0)?))),
    ("LogCumSumExp", One(|b, c| b.running_log_sum_exp(c.input(0)?, c.axis(b, 0)?))),
    ("Max", One(|b, c| variadic(b, c, Binary::Max))),
    ("Mean", One(mean)),
    ("Min", One(|b, c| variadic(b, c, Binary::Min))),
    ("Mish", One(|b, c| b.gated(&[Unary::Softplus, Unary::Tanh], c.input(0)?))),
    ("Mod", One(modulo)),
    ("Mul", One(|b, c| binary(b, c, Binary::Mul))),
    ("Neg", One(|b, c| unary(b, c, Unary::Neg))),
    ("Not", One(|b, c| unary(b, c, Unary::Not))),
    ("Or", One(|b, c| binary(b, c, Binary::Or))),
    ("PRelu", One(|b, c| b.parametric_relu(c.input(0)?, c.input(1)?))),
    ("Pow", One(|b, c| b.power(c.input(0)?, c.input(1)?))),
    ("Reciprocal", One(|b, c| unary(b, c, Unary::Reciprocal))),
    ("ReduceL1", One(|b, c| reduction(b, c, &|b, x, axes, keep| b.vector_norm(x, 1.0, axes, keep)))),
    ("ReduceL2", One(|b, c| reduction(b, c, &|b, x, axes, keep| b.vector_norm(x, 2.0, axes, keep)))),
    ("ReduceLogSum", One(|b, c| reduce(b, c, ReduceKind::Sum).and_then(|sum| b.unary(Unary::Log, sum)))),
    ("ReduceLogSumExp", One(|b, c| reduction(b, c, &Builder::log_sum_exp))),
    ("ReduceMax", One(|b, c| reduce(b, c, ReduceKind::Max))),
    ("ReduceMean", One(|b, c| reduce(b, c, ReduceKind::Mean))),
    ("ReduceMin", One(|b, c| reduce(b, c, ReduceKind::Min))),
    ("ReduceProd", One(|b, c| reduce(b, c, ReduceKind::Product))),
    ("ReduceSum", One(|b, c| reduce(b, c, ReduceKind::Sum))),
    ("ReduceSumSquare", One(|b, c| reduction(b, c, &sum_of_squares))),
    ("Relu", One(|b, c| b.relu(c.input(0)?))),
    ("Round", One(|b, c| b.round(Unary::Round, c.input(0)?))),
    ("Selu", One(|b, c| selu(b, c.input(0)?, c.optional_float("alpha")?, c.optional_float("gamma")?))),
    ("Shrink", One(shrink)),
    ("Sigmoid", One(|b, c| unary(b, c, Unary::Sigmoid))),
    ("Sign", One(|b, c| unary(b, c, Unary::Sign))),
    ("Sin", One(|b, c| unary(b, c, Unary::Sin))),
    ("Sinh", One(|b, c| b.hyperbolic_sine(c.input(0)?))),
    ("Softplus", One(|b, c| unary(b, c, Unary::Softplus))),
    ("Softsign", One(|b, c| b.softsign(c.input(0)?))),
    ("Sqrt", One(|b, c| unary(b, c, Unary::Sqrt))),
    ("Sub", One(|b, c| binary(b, c, Binary::Sub))),
    ("Sum", One(|b, c| variadic(b, c, Binary::Add))),
    ("SwiGLU", One(swish_gate)),
    ("Swish", One(|b, c| swish(b, c.input(0)?, c.float("alpha", 1.0)?))),
    ("Tan", One(|b, c| b.tangent(c.input(0)?))),
    ("Tanh", One(|b, c| unary(b, c, Unary::Tanh))),
    ("ThresholdedRelu", One(|b, c| b.threshold(c.input(0)?, c.float("alpha", 1.0)?, 0.0))),
    (
        "Where",
        One(|b, c| {
            let operands = [c.input(0)?, c.input(1)?, c.input(2)?];
            super::signal::phase(b, operands).unwrap_or_else(|| b.select(operands[0], operands[1], operands[2]))
        }),
    ),
    ("Xor", One(|b, c| b.not_equal(c.input(0)?, c.input(1)?))),
];

fn unary(b: &mut Builder, c: &Call, function: Unary) -> Result<ValueId> {
    b.unary(function, c.input(0)?)
}

fn binary(b: &mut Builder, c: &Call, function: Binary) -> Result<ValueId> {
    b.binary(function, c.input(0)?, c.input(1)?)
}

fn variadic(b: &mut Builder, c: &Call, function: Binary) -> Result<ValueId> {
    c.inputs(1)?.into_iter().try_fold(c.input(0)?, |result, operand| b.binary(function, result, operand))
}

fn mean(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let sum = variadic(b, c, Binary::Add)?;
    b.binary_with(Binary::Div, sum, c.node.inputs.len() as f64)
}

fn cast_to(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let code = c.required_int("to")?;
    match float8::format(code) {
        Some(format) => float8::cast(b, c, c.input(0)?, format),
        None => cast(b, c, tensor::dtype(code)?),
    }
}

fn cast_like(b: &mut Builder, c: &Call) -> Result<ValueId> {
    match float8::of_input(b, c, 1) {
        Some(format) => float8::cast(b, c, c.input(0)?, format),
        None => cast(b, c, b.declared_type(c.input(1)?)),
    }
}

fn cast(b: &mut Builder, c: &Call, dtype: DType) -> Result<ValueId> {
    // Both concern 8-bit floats alone.
    c.ignore(&["saturate", "round_mode"]);
    b.cast_as_declared(c.input(0)?, dtype)
}

fn clip(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let mut bound = |name, index| match c.optional_float(name)? {
        Some(number) => b.scalar(DType::F32, number).map(Some),
        None => Ok(c.optional(index)),
    };
    let (low, high) = (bound("min", 1)?, bound("max", 2)?);
    b.clip(c.input(0)?, low, high)
}

fn gelu(b: &mut Builder, c: &Call) -> Result<ValueId> {
    match c.text("approximate", "none")? {
        "none" => unary(b, c, Unary::Gelu),
        "tanh" => unary(b, c, Unary::GeluTanh),
        other => Err(unsupported("approximate", other)),
    }
}

fn hard_sigmoid(b: &mut Builder, c: &Call) -> Result<ValueId> {
    unary(b, c, Unary::HardSigmoid { slope: c.float("alpha", 0.2)? as f32, offset: c.float("beta", 0.5)? as f32 })
}

/// The function of this name, with its optional numbers, as recurrent and fused operators state one.
pub(super) fn activation(name: &str, [alpha, beta]: [Option<f64>; 2]) -> Option<Unary> {
    Some(match &*name.to_ascii_lowercase() {
        "clip" => Unary::Clip { low: alpha? as f32, high: beta? as f32 },
        "hardsigmoid" => Unary::HardSigmoid { slope: alpha.unwrap_or(0.2) as f32, offset: beta.unwrap_or(0.5) as f32 },
        "hardswish" => Unary::HardSwish,
        "leakyrelu" => Unary::LeakyRelu { slope: alpha.unwrap_or(0.01) as f32 },
        "relu" => Unary::Relu,
        "sigmoid" => Unary::Sigmoid,
        "softplus" => Unary::Softplus,
        "tanh" => Unary::Tanh,
        _ => return None,
    })
}

pub(super) fn selu(b: &mut Builder, x: ValueId, alpha: Option<f64>, gamma: Option<f64>) -> Result<ValueId> {
    let curve = b.exponential_relu(x, alpha.unwrap_or(1.673_263_192_176_818_8), 1.0)?;
    b.affine(curve, gamma.unwrap_or(1.050_701_022_148_132_3), 0.0)
}

pub(super) fn swish(b: &mut Builder, x: ValueId, alpha: f64) -> Result<ValueId> {
    let scaled = b.affine(x, alpha, 0.0)?;
    let gate = b.unary(Unary::Sigmoid, scaled)?;
    b.binary(Binary::Mul, x, gate)
}

fn swish_gate(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let gate = swish(b, c.input(0)?, c.float("alpha", 1.0)?)?;
    b.binary(Binary::Mul, gate, c.input(1)?)
}

fn shrink(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (dtype, bias) = (b.dtype(c.input(0)?), c.float("bias", 0.0)?);
    let x = b.cast(c.input(0)?, if dtype.is_float() { dtype } else { DType::F64 })?;
    let (sign, magnitude, zero) = (b.unary(Unary::Sign, x)?, b.unary(Unary::Abs, x)?, b.scalar(b.dtype(x), 0.0)?);
    let (small, shift) =
        (b.binary_with(Binary::LessOrEqual, magnitude, c.float("lambd", 0.5)?)?, b.affine(sign, bias, 0.0)?);
    let moved = b.binary(Binary::Sub, x, shift)?;
    let y = b.select(small, zero, moved)?;
    b.cast(y, dtype)
}

fn shift_bits(b: &mut Builder, c: &Call) -> Result<ValueId> {
    match c.text("direction", "")? {
        direction @ ("LEFT" | "RIGHT") => b.shift_bits(c.input(0)?, c.input(1)?, direction == "LEFT"),
        other => Err(unsupported("direction", other)),
    }
}

fn bit_cast(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (mut x, to) = (c.input(0)?, tensor::dtype(c.required_int("to")?)?);
    // Halves are computed in f32, so only one that was just widened still has bits of its own.
    if b.dtype(x) == DType::F32 && to.size() == 2 {
        let widening = b.graph.producer(x).filter(|node| node.op == Op::Cast(DType::F32)).map(|node| node.inputs[0]);
        let Some(half) = widening.filter(|&half| b.dtype(half).is_float()) else {
            bail!(Unsupported, "the bits of a computed f16 or bf16 cannot be read");
        };
        x = half;
    }
    let [from, through] = [b.dtype(x), to].map(|dtype| if dtype == DType::Bool { DType::U8 } else { dtype });
    let bits = b.cast(x, from)?;
    let bits = if from == through { bits } else { b.add(Op::BitCast(through), &[bits])? };
    b.cast(bits, computed_type(to))
}

fn modulo(b: &mut Builder, c: &Call) -> Result<ValueId> {
    if c.flag("fmod", false)? { binary(b, c, Binary::Rem) } else { b.floor_mod(c.input(0)?, c.input(1)?) }
}

fn is_infinite(b: &mut Builder, c: &Call) -> Result<ValueId> {
    // Nothing equals NaN, which switches a side off.
    let mut side = |name, infinity| {
        b.binary_with(Binary::Equal, c.input(0)?, if c.flag(name, true)? { infinity } else { f64::NAN })
    };
    let (negative, positive) = (side("detect_negative", f64::NEG_INFINITY)?, side("detect_positive", f64::INFINITY)?);
    b.binary(Binary::Or, negative, positive)
}

/// Takes the reduced axes, and whether they stay.
type Reduction<'a> = &'a dyn Fn(&mut Builder, ValueId, &[usize], bool) -> Result<ValueId>;

fn reduction(b: &mut Builder, c: &Call, lower: Reduction) -> Result<ValueId> {
    let (x, listed, keep) = (c.input(0)?, c.sizes(b, "axes", 1)?.unwrap_or_default(), c.flag("keepdims", true)?);
    let everything = !c.flag("noop_with_empty_axes", false)? && listed.is_empty();
    match lower::known(&listed) {
        _ if everything => lower(b, x, &(0..b.rank(x)).collect::<Vec<_>>(), keep),
        Some(axes) => lower(b, x, &lower::axes(&axes, b.rank(x))?, keep),
        None => b.reduce_listed(x, &listed, keep, &|b, x, axes| lower(b, x, axes, true)),
    }
}

fn reduce(b: &mut Builder, c: &Call, kind: ReduceKind) -> Result<ValueId> {
    reduction(b, c, &|b, x, axes, keep| b.reduce(kind, x, axes, keep))
}

fn sum_of_squares(b: &mut Builder, x: ValueId, axes: &[usize], keep: bool) -> Result<ValueId> {
    let squares = b.binary(Binary::Mul, x, x)?;
    b.reduce(ReduceKind::Sum, squares, axes, keep)
}

fn arg_reduce(b: &mut Builder, c: &Call, largest: bool) -> Result<ValueId> {
    let (x, axis, keep) = (c.input(0)?, c.axis(b, 0)?, c.flag("keepdims", true)?);
    if !c.flag("select_last_index", false)? {
        return b.arg_reduce(x, largest, axis, keep);
    }
    let (reversed, size) = (b.flip(x, &[axis])?, b.shape(x)[axis]);
    let last = b.graph.dims.sub(size, Dim::ONE);
    let (from_end, last) = (b.arg_reduce(reversed, largest, axis, keep)?, b.number(DType::I64, last)?);
    b.binary(Binary::Sub, last, from_end)
}

fn accumulate(b: &mut Builder, c: &Call, function: Binary) -> Result<ValueId> {
    let (x, exclusive, reverse) = (c.input(0)?, c.flag("exclusive", false)?, c.flag("reverse", false)?);
    let axis = b.size(c.input(1)?)?;
    if let Dim::Fixed(axis) = axis {
        return b.accumulate(function, x, lower::axis(axis, b.rank(x))?, exclusive, reverse);
    }
    let sizes = b.around_listed(&b.shape(x), axis)?;
    let columns = b.reshape(x, sizes.to_vec())?;
    let totals = b.accumulate(function, columns, 1, exclusive, reverse)?;
    b.reshape(totals, b.shape(x))
}
