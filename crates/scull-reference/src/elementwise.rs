//! Elementwise operators and epilogues.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use scull_ir::{Binary, Chain, DType, Result, Tensor, Term, Unary};

use crate::number::{Number, collect, load, reserve};
use crate::position::{broadcast, count};

pub(crate) fn unary(function: Unary, x: &Tensor, dtype: DType) -> Result<Tensor> {
    if x.dtype().is_integer() {
        let mut values = load::<i128>(x)?;
        values.iter_mut().for_each(|value| *value = integer_unary(function, *value));
        return i128::store(dtype, x.shape(), &values);
    }
    let mut values = load::<f64>(x)?;
    values.iter_mut().for_each(|value| *value = float_unary(function, *value));
    f64::store(dtype, x.shape(), &values)
}

pub(crate) fn binary(function: Binary, a: &Tensor, b: &Tensor, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    fn pairwise<T: Number>(a: &Tensor, b: &Tensor, shape: &[usize], apply: impl Fn(T, T) -> T) -> Result<Vec<T>> {
        let (left, right) = (load::<T>(a)?, load::<T>(b)?);
        let pairs = broadcast(a.shape(), shape).zip(broadcast(b.shape(), shape));
        collect(count(shape), pairs.map(|(i, j)| apply(left[i], right[j])))
    }
    if a.dtype().is_integer() {
        i128::store(dtype, shape, &pairwise(a, b, shape, |a, b| integer_binary(function, a, b))?)
    } else {
        f64::store(dtype, shape, &pairwise(a, b, shape, |a, b| float_binary(function, a, b))?)
    }
}

pub(crate) fn select(condition: &Tensor, a: &Tensor, b: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let mut result = Tensor::zeros(a.dtype(), shape)?;
    let width = a.dtype().size();
    let [tests, left, right] = [condition, a, b].map(|tensor| broadcast(tensor.shape(), shape));
    let (condition, a, b) = (condition.bytes(), a.bytes(), b.bytes());
    for (target, (test, (i, j))) in result.bytes_mut().chunks_exact_mut(width).zip(tests.zip(left.zip(right))) {
        let source = if condition[test] != 0 { &a[i * width..] } else { &b[j * width..] };
        target.copy_from_slice(&source[..width]);
    }
    Ok(result)
}

pub(crate) fn cast(x: &Tensor, dtype: DType) -> Result<Tensor> {
    if x.dtype() == dtype {
        Ok(x.clone())
    } else if x.dtype().is_float() {
        f64::store(dtype, x.shape(), &load(x)?)
    } else {
        i128::store(dtype, x.shape(), &load(x)?)
    }
}

/// Runs a chain on an operator's f32 result. Every term is rounded to f32, so that a fused graph gives the same bits
/// here as the graph it came from.
pub(crate) fn epilogue(chain: &Chain, mut result: Tensor, operands: &[&Tensor]) -> Result<Tensor> {
    let mut streams = reserve(operands.len())?;
    for operand in operands {
        let values = load::<f64>(&cast(operand, DType::F32)?)?;
        streams.push(broadcast(operand.shape(), result.shape()).map(move |offset| values[offset]));
    }
    let mut operands = [0.0; Chain::MAX_OPERANDS];
    let mut terms = [0.0; Chain::MAX_TERMS];
    for element in result.as_slice_mut::<f32>()? {
        for (operand, value) in operands.iter_mut().zip(streams.iter_mut().filter_map(Iterator::next)) {
            *operand = value;
        }
        for (index, term) in chain.terms.iter().enumerate() {
            let exact = match *term {
                Term::Result => f64::from(*element),
                Term::Operand(operand) => operands[operand],
                Term::Scalar(value) => value.into(),
                Term::Unary(function, x) => float_unary(function, terms[x]),
                Term::Binary(function, a, b) => float_binary(function, terms[a], terms[b]),
                Term::Select(condition, a, b) => terms[if terms[condition] != 0.0 { a } else { b }],
            };
            terms[index] = f64::from(exact as f32);
        }
        *element = terms[chain.terms.len() - 1] as f32;
    }
    Ok(result)
}

/// Booleans are 0 or 1, here and below.
pub(crate) fn float_unary(function: Unary, x: f64) -> f64 {
    let clip = |x: f64, low: f64, high: f64| x.larger(low).smaller(high);
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    match function {
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Sign if x == 0.0 => 0.0,
        Unary::Sign => x.signum(),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Round => x.round_ties_even(),
        Unary::Sqrt => x.sqrt(),
        Unary::Reciprocal => 1.0 / x,
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Atan => x.atan(),
        Unary::Tanh => x.tanh(),
        Unary::Erf => libm::erf(x),
        Unary::Sigmoid => sigmoid(x),
        // In this form `exp` cannot overflow.
        Unary::Softplus => x.larger(0.0) + (-x.abs()).exp().ln_1p(),
        Unary::Relu => x.larger(0.0),
        Unary::LeakyRelu { slope } if x < 0.0 => x * f64::from(slope),
        Unary::LeakyRelu { .. } => x,
        Unary::Clip { low, high } => clip(x, low.into(), high.into()),
        Unary::HardSigmoid { slope, offset } => clip(f64::from(slope) * x + f64::from(offset), 0.0, 1.0),
        Unary::HardSwish => x * clip(x / 6.0 + 0.5, 0.0, 1.0),
        Unary::Swish => x * sigmoid(x),
        Unary::Gelu => x / 2.0 * libm::erfc(-x * FRAC_1_SQRT_2),
        Unary::GeluTanh => x / 2.0 * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x * x * x)).tanh()),
        Unary::RoundToF16 => half::f16::from_f32(x as f32).into(),
        Unary::RoundToF8(format) => format.round(x as f32).into(),
        Unary::RoundToBf16 => half::bf16::from_f32(x as f32).into(),
        Unary::IsNan => x.is_nan().into(),
        Unary::Not => (x == 0.0).into(),
    }
}

fn integer_unary(function: Unary, x: i128) -> i128 {
    match function {
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Sign => x.signum(),
        _ => unreachable!("inference admits no {function:?} of integers"),
    }
}

fn float_binary(function: Binary, a: f64, b: f64) -> f64 {
    match function {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Rem => a % b,
        Binary::Pow => a.powf(b),
        Binary::Min => a.smaller(b),
        Binary::Max => a.larger(b),
        Binary::BitAnd => unreachable!("inference admits no BitAnd of floats"),
        Binary::Equal => (a == b).into(),
        Binary::Less => (a < b).into(),
        Binary::LessOrEqual => (a <= b).into(),
        Binary::And => (a != 0.0 && b != 0.0).into(),
        Binary::Or => (a != 0.0 || b != 0.0).into(),
    }
}

fn integer_binary(function: Binary, a: i128, b: i128) -> i128 {
    match function {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a.wrapping_mul(b),
        Binary::Div => a.checked_div(b).unwrap_or(0),
        Binary::Rem => a.checked_rem(b).unwrap_or(0),
        Binary::Pow => integer_power(a, b),
        Binary::Min => a.min(b),
        Binary::Max => a.max(b),
        Binary::BitAnd => a & b,
        Binary::Equal => (a == b).into(),
        Binary::Less => (a < b).into(),
        Binary::LessOrEqual => (a <= b).into(),
        Binary::And => (a != 0 && b != 0).into(),
        Binary::Or => (a != 0 || b != 0).into(),
    }
}

/// A negative exponent divides as `Div` does, so it gives 0 unless the base is 1 or -1.
fn integer_power(mut base: i128, exponent: i128) -> i128 {
    if exponent < 0 && base.abs() != 1 {
        return 0;
    }
    let (mut power, mut bits) = (1i128, exponent.unsigned_abs());
    while bits != 0 {
        if bits % 2 == 1 {
            power = power.wrapping_mul(base);
        }
        (base, bits) = (base.wrapping_mul(base), bits / 2);
    }
    power
}
