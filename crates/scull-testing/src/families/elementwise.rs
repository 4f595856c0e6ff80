//! Elementwise functions, broadcasting and casts.

use scull_ir::{Binary, DType, Unary, ValueId};

use super::Recipe;
use crate::builder::{Builder, Fill, Size, fixed};
use crate::layers::ACTIVATIONS;

const ARITHMETIC: [Binary; 5] = [Binary::Add, Binary::Sub, Binary::Mul, Binary::Min, Binary::Max];
const COMPARISONS: [Binary; 3] = [Binary::Equal, Binary::Less, Binary::LessOrEqual];

pub(super) const RECIPES: &[Recipe] = &[
    ("smooth", 1, smooth),
    ("saturated", 1, saturated),
    ("positive", 1, positive),
    ("jumps", 1, jumps),
    ("powers", 1, powers),
    ("not_finite", 1, not_finite),
    ("broadcasts", 16, broadcasts),
    ("ranks", 4, ranks),
    ("large", 1, large),
    ("long_chain", 2, long_chain),
    ("logic", 2, logic),
    ("integers", 5, integers),
    ("casts", 4, casts),
    ("integer_round_trip", 1, integer_round_trip),
    ("spelled", 4, spelled),
];

fn matrix(b: &Builder) -> [Size; 2] {
    [b.varying(1, 9), b.varying(33, 70)]
}

fn each_unary(b: &Builder, fill: Fill, functions: &[Unary]) {
    let x = b.typed_input(b.float, &matrix(b), fill);
    functions.iter().for_each(|&function| b.output(b.unary(function, x)));
}

fn smooth(b: &Builder) {
    let others = [Unary::Neg, Unary::Abs, Unary::Exp, Unary::Sin, Unary::Cos, Unary::Atan, Unary::Erf, Unary::Softplus];
    let shapes = [Unary::Clip { low: -0.5, high: 1.25 }, Unary::LeakyRelu { slope: 1.5 }];
    each_unary(b, Fill::Uniform(-4.0, 4.0), &[&ACTIVATIONS[..], &others, &shapes].concat());
}

/// Far past where a plain `exp` overflows.
fn saturated(b: &Builder) {
    each_unary(b, Fill::Whole(-200, 200), &[&ACTIVATIONS[..], &[Unary::Erf, Unary::Softplus, Unary::Sin]].concat());
}

fn positive(b: &Builder) {
    each_unary(b, Fill::Uniform(0.05, 9.0), &[Unary::Sqrt, Unary::Reciprocal, Unary::Log]);
}

fn jumps(b: &Builder) {
    each_unary(b, Fill::Eighths(-4.0, 4.0), &[Unary::Sign, Unary::Floor, Unary::Ceil, Unary::Round]);
    let sizes = matrix(b);
    let x = b.typed_input(b.float, &sizes, Fill::Eighths(-9.0, 9.0));
    for divisors in [Fill::Eighths(0.5, 3.0), Fill::Eighths(-3.0, -0.5)] {
        let y = b.typed_input(b.float, &sizes, divisors);
        [Binary::Rem, Binary::Div].into_iter().for_each(|function| b.output(b.binary(function, x, y)));
    }
}

fn powers(b: &Builder) {
    let sizes = matrix(b);
    let (signed, positive) = (b.input(&sizes), b.typed_input(b.float, &sizes, Fill::Uniform(0.3, 3.0)));
    [0.0, 1.0, 2.0, 3.0].into_iter().for_each(|exponent| b.output(b.with(Binary::Pow, signed, exponent)));
    [0.5, -0.5, -1.0, 1.7].into_iter().for_each(|exponent| b.output(b.with(Binary::Pow, positive, exponent)));
    b.output(b.binary(Binary::Pow, positive, signed));
    b.output(b.binary(Binary::Pow, b.scalar(b.float, 2.0), signed));
}

fn not_finite(b: &Builder) {
    let fill = Fill::Pattern(|offset, _| [1.5, f64::NAN, f64::INFINITY, -2.0, f64::NEG_INFINITY, 0.0, 1.0][offset % 7]);
    let x = b.typed_input(b.float, &matrix(b), fill);
    let is_nan = b.unary(Unary::IsNan, x);
    b.output(is_nan);
    b.output(b.select(is_nan, b.scalar(b.float, 0.0), x));
    b.output(b.binary(Binary::Equal, x, x));
    b.output(b.with(Binary::LessOrEqual, x, 1.0));
    b.output(b.binary(Binary::Sub, x, x));
    b.output(b.with(Binary::Mul, x, 0.0));
    [Unary::Reciprocal, Unary::Sqrt, Unary::Log].into_iter().for_each(|function| b.output(b.unary(function, x)));
}

/// The variant's bits say which axes the second operand spans.
pub(super) fn broadcasts(b: &Builder) {
    let x = b.input(&[b.batch, b.varying(2, 7), b.varying(2, 9), fixed(b.pick(&[3, 16, 21]))]);
    let spans = |axis: usize| b.variant >> axis & 1 == 0;
    let (y, z) = (b.input_along(x, spans), b.input_along(x, |axis| !spans(axis)));
    b.output(b.binary(b.pick(&ARITHMETIC), x, y));
    b.output(b.binary(Binary::Sub, y, x));
    b.output(b.binary(b.pick(&ARITHMETIC), y, z));
}

fn ranks(b: &Builder) {
    let x = b.input(&(0..b.in_turn(&[0, 1, 5, 7])).map(|_| b.varying(1, 4)).collect::<Vec<_>>());
    let y = b.input_along(x, |axis| axis % 2 == 0);
    b.output(b.activated(b.binary(Binary::Sub, b.mul(x, y), b.input(&[]))));
}

fn large(b: &Builder) {
    let x = b.input(&[b.varying(100, 300), b.varying(300, 700)]);
    b.output(b.unary(Unary::Relu, b.add(x, b.input_along(x, |axis| axis == 1))));
}

/// More terms and operands than one epilogue holds, with values that are used again much later.
fn long_chain(b: &Builder) {
    let mut values = vec![b.input(&matrix(b))];
    for step in 0..20 {
        let last = values[step];
        let other = if step % 2 == 0 { b.input_along(last, |_| b.chance(0.7)) } else { b.pick(&values) };
        let mixed = b.binary(b.pick(&[Binary::Add, Binary::Sub, Binary::Max]), last, other);
        values.push(b.unary(b.pick(&[Unary::Tanh, Unary::Sin]), b.with(Binary::Mul, mixed, 0.5)));
    }
    b.output(values[20]);
    if b.variant == 1 {
        b.output(values[9]);
    }
}

fn logic(b: &Builder) {
    let (dtype, [rows, columns]) = (b.in_turn(&[b.float, DType::I64]), matrix(b));
    let [x, y] = [rows, fixed(1)].map(|rows| b.typed_input(dtype, &[rows, columns], Fill::Whole(-2, 2)));
    let flags = b.typed_input(DType::Bool, &[rows, fixed(1)], Fill::Whole(0, 1));
    let tests = COMPARISONS.map(|function| b.binary(function, x, y));
    tests.into_iter().for_each(|test| b.output(test));
    let mixed = b.binary(Binary::Or, b.binary(Binary::And, tests[1], flags), b.unary(Unary::Not, tests[2]));
    b.output(b.binary(Binary::Equal, mixed, flags));
    b.output(b.select(mixed, x, y));
    b.output(b.select(flags, b.scalar(dtype, 7.0), x));
    b.output(b.mul(b.cast(tests[2], dtype), x));
}

/// The values fill their type, so they wrap and do not survive a trip through floats.
fn integers(b: &Builder) {
    let (dtype, sizes) = (b.in_turn(&[DType::I64, DType::I32, DType::U8, DType::I16, DType::U64]), matrix(b));
    let input = |low, high| b.typed_input(dtype, &sizes, Fill::Whole(low, high));
    let (x, y, small) = (input(i64::MIN, i64::MAX), input(i64::MIN, i64::MAX), input(-5, 5));
    ARITHMETIC.into_iter().chain(COMPARISONS).for_each(|function| b.output(b.binary(function, x, y)));
    [Binary::Div, Binary::Rem, Binary::BitAnd].into_iter().for_each(|function| b.output(b.binary(function, x, small)));
    [Unary::Neg, Unary::Abs, Unary::Sign].into_iter().for_each(|function| b.output(b.unary(function, small)));
    b.output(b.binary(Binary::Pow, small, input(0, 6)));
}

fn casts(b: &Builder) {
    let (from, fill) = b.in_turn(&[
        (b.float, Fill::Eighths(-9.0, 9.0)),
        (DType::I64, Fill::Whole(-300, 300)),
        (DType::U8, Fill::Whole(0, 255)),
        (DType::Bool, Fill::Whole(0, 1)),
    ]);
    let x: ValueId = b.typed_input(from, &matrix(b), fill);
    let targets = [DType::F32, DType::F16, DType::I8, DType::I32, DType::I64, DType::Bool];
    targets.into_iter().filter(|&to| to != from).for_each(|to| b.output(b.cast(x, to)));
}

/// Casts there and back are not the identity.
fn integer_round_trip(b: &Builder) {
    let x = b.typed_input(b.float, &matrix(b), Fill::Eighths(-3.0, 3.0));
    [DType::I32, DType::Bool].into_iter().for_each(|via| b.output(b.add(b.cast(b.cast(x, via), b.float), x)));
}

fn spelled(b: &Builder) {
    let spell = b.in_turn::<fn(&Builder, ValueId) -> ValueId>(&[
        Builder::spelled_hard_swish,
        Builder::spelled_swish,
        Builder::spelled_gelu,
        Builder::spelled_gelu_tanh,
    ]);
    for spoiling in [0.0, 0.2, 0.2, 0.2] {
        b.spoiling.set(spoiling);
        b.output(spell(b, b.typed_input(b.float, &matrix(b), Fill::Uniform(-4.0, 4.0))));
    }
}
