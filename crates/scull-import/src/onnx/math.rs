//! Elementwise operators and reductions.

use scull_ir::{Binary, DType, Dim, ReduceKind, Result, Unary, ValueId};

use super::Lowering::One;
use super::call::unsupported;
use super::{Call, Table, tensor};
use crate::lower::{self, Builder, computed_type};

pub const OPERATORS: Table = &[
    ("Abs", One(|b, c| unary(b, c, Unary::Abs))),
    ("Add", One(|b, c| binary(b, c, Binary::Add))),
    ("And", One(|b, c| binary(b, c, Binary::And))),
    ("ArgMax", One(|b, c| arg_reduce(b, c, true))),
    ("ArgMin", One(|b, c| arg_reduce(b, c, false))),
    ("Cast", One(|b, c| cast(b, c, computed_type(tensor::dtype(c.required_int("to")?)?)))),
    ("CastLike", One(|b, c| cast(b, c, b.dtype(c.input(1)?)))),
    ("Ceil", One(|b, c| b.round(Unary::Ceil, c.input(0)?))),
    ("Celu", One(|b, c| b.exponential_relu(c.input(0)?, c.float("alpha", 1.0)?, c.float("alpha", 1.0)?))),
    ("Clip", One(clip)),
    ("Cos", One(|b, c| unary(b, c, Unary::Cos))),
    ("CumSum", One(cumulative_sum)),
    ("Div", One(|b, c| binary(b, c, Binary::Div))),
    ("Elu", One(|b, c| b.exponential_relu(c.input(0)?, c.float("alpha", 1.0)?, 1.0))),
    ("Equal", One(|b, c| binary(b, c, Binary::Equal))),
    ("Erf", One(|b, c| unary(b, c, Unary::Erf))),
    ("Exp", One(|b, c| unary(b, c, Unary::Exp))),
    ("Floor", One(|b, c| b.round(Unary::Floor, c.input(0)?))),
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
    ("Log", One(|b, c| unary(b, c, Unary::Log))),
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
    ("ReduceL1", One(|b, c| reduction(b, c, |b, x, axes, keep| b.vector_norm(x, 1.0, axes, keep)))),
    ("ReduceL2", One(|b, c| reduction(b, c, |b, x, axes, keep| b.vector_norm(x, 2.0, axes, keep)))),
    ("ReduceLogSum", One(|b, c| reduce(b, c, ReduceKind::Sum).and_then(|sum| b.unary(Unary::Log, sum)))),
    ("ReduceLogSumExp", One(|b, c| reduction(b, c, Builder::log_sum_exp))),
    ("ReduceMax", One(|b, c| reduce(b, c, ReduceKind::Max))),
    ("ReduceMean", One(|b, c| reduce(b, c, ReduceKind::Mean))),
    ("ReduceMin", One(|b, c| reduce(b, c, ReduceKind::Min))),
    ("ReduceProd", One(|b, c| reduce(b, c, ReduceKind::Product))),
    ("ReduceSum", One(|b, c| reduce(b, c, ReduceKind::Sum))),
    ("ReduceSumSquare", One(|b, c| reduction(b, c, sum_of_squares))),
    ("Relu", One(|b, c| b.relu(c.input(0)?))),
    ("Round", One(|b, c| b.round(Unary::Round, c.input(0)?))),
    ("Selu", One(selu)),
    ("Sigmoid", One(|b, c| unary(b, c, Unary::Sigmoid))),
    ("Sign", One(|b, c| unary(b, c, Unary::Sign))),
    ("Sin", One(|b, c| unary(b, c, Unary::Sin))),
    ("Softplus", One(|b, c| unary(b, c, Unary::Softplus))),
    ("Softsign", One(|b, c| b.softsign(c.input(0)?))),
    ("Sqrt", One(|b, c| unary(b, c, Unary::Sqrt))),
    ("Sub", One(|b, c| binary(b, c, Binary::Sub))),
    ("Sum", One(|b, c| variadic(b, c, Binary::Add))),
    ("Swish", One(swish)),
    ("Tan", One(|b, c| b.tangent(c.input(0)?))),
    ("Tanh", One(|b, c| unary(b, c, Unary::Tanh))),
    ("ThresholdedRelu", One(|b, c| b.threshold(c.input(0)?, c.float("alpha", 1.0)?, 0.0))),
    ("Where", One(|b, c| b.select(c.input(0)?, c.input(1)?, c.input(2)?))),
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

fn cast(b: &mut Builder, c: &Call, dtype: DType) -> Result<ValueId> {
    // Both concern 8-bit floats alone.
    c.ignore(&["saturate", "round_mode"]);
    b.cast(c.input(0)?, dtype)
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

fn selu(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let curve = b.exponential_relu(c.input(0)?, c.float("alpha", 1.673_263_192_176_818_8)?, 1.0)?;
    b.affine(curve, c.float("gamma", 1.050_701_022_148_132_3)?, 0.0)
}

fn swish(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = c.input(0)?;
    let scaled = b.affine(x, c.float("alpha", 1.0)?, 0.0)?;
    let gate = b.unary(Unary::Sigmoid, scaled)?;
    b.binary(Binary::Mul, x, gate)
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

type Reduction = fn(&mut Builder, ValueId, &[usize], bool) -> Result<ValueId>;

/// The reduced axes, and whether they stay.
fn reduced_axes(b: &Builder, c: &Call) -> Result<(Vec<usize>, bool)> {
    let (rank, listed) = (b.rank(c.input(0)?), c.list(b, "axes", 1)?.unwrap_or_default());
    let everything = !c.flag("noop_with_empty_axes", false)? && listed.is_empty();
    Ok((if everything { (0..rank).collect() } else { lower::axes(&listed, rank)? }, c.flag("keepdims", true)?))
}

fn reduction(b: &mut Builder, c: &Call, lower: Reduction) -> Result<ValueId> {
    let (axes, keep) = reduced_axes(b, c)?;
    lower(b, c.input(0)?, &axes, keep)
}

fn reduce(b: &mut Builder, c: &Call, kind: ReduceKind) -> Result<ValueId> {
    let (axes, keep) = reduced_axes(b, c)?;
    b.reduce(kind, c.input(0)?, &axes, keep)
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
    let (from_end, last) = (b.arg_reduce(reversed, largest, axis, keep)?, b.tensor_of(DType::I64, &[], vec![last])?);
    b.binary(Binary::Sub, last, from_end)
}

fn cumulative_sum(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = c.input(0)?;
    let axis = lower::axis(b.integer(c.input(1)?, "axis")?, b.rank(x))?;
    b.cumulative_sum(x, axis, c.flag("exclusive", false)?, c.flag("reverse", false)?)
}
