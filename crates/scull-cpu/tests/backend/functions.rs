//! The vector forms of transcendental functions, element by element over their whole range.

use scull_compile::Program;
use scull_cpu::InstructionSet;
use scull_ir::{Binary, DType, Graph, Op, Rounding, Tensor, Unary};

use crate::{backend, start};

#[test]
fn transcendental_functions_are_accurate_everywhere() {
    let near = (-12_000..12_000).map(|step| step as f32 / 1000.0);
    let far = (-1000..1000).map(|step| step as f32 * 0.0937);
    let extreme = (-30..38).flat_map(|power| [10f32.powi(power), -10f32.powi(power)]);
    let turns = (0..4000).map(|step| (1.0045f64.powi(step).round() * std::f64::consts::FRAC_PI_2) as f32);
    let values: Vec<f32> = near
        .chain(far)
        .chain(extreme)
        .chain(turns)
        .chain([1e-40, -0.0])
        .chain([f32::NAN, f32::INFINITY, 88.7, -100.0, -103.9])
        .collect();
    let input = Tensor::from_slice(&[values.len()], &values).unwrap();
    // Each is within 8 roundings of its own size, beside a floor. Subnormal results have few bits, and a sigmoid's end early; GELU's sixteenth
    // power magnifies its polynomial's rounding; and its tanh form's exponent carries the rounding of a cube.
    let functions = [
        (Unary::Exp, 2e-45),
        (Unary::Sigmoid, 1e-37),
        (Unary::Swish, 1e-35),
        (Unary::Tanh, 0.0),
        (Unary::Erf, 0.0),
        (Unary::Gelu, 1e-6),
        (Unary::GeluTanh, 1e-7),
        (Unary::Sin, 0.0),
        (Unary::Cos, 0.0),
        (Unary::Log, 0.0),
        (Unary::Atan, 0.0),
        (Unary::Softplus, 2e-45),
    ];
    for (function, floor) in functions {
        let mut graph = Graph::default();
        let x = graph.add_input("x", DType::F32, vec![values.len().into()]).unwrap();
        let y = graph.unary(function, x).unwrap();
        graph.add_output("y", y);
        let expected = scull_reference::run(&graph, &[&input]).unwrap()[0].to_f64();
        for set in InstructionSet::available() {
            let actual = start(&graph, &backend(set, 1)).run(&[&input]).unwrap()[0].to_f64();
            for ((x, expected), actual) in values.iter().zip(&expected).zip(actual) {
                // Near zero, GELU's floor would hide an error that is large beside a tensor of small values.
                let near_zero = function == Unary::Gelu && x.abs() < 0.1;
                let floor = if near_zero { 1e-5 * expected.abs() } else { floor };
                let allowed = floor + expected.abs() * 8.0 / f64::from(1 << 24);
                let is_close = expected.is_finite() && (actual - expected).abs() <= allowed;
                let agrees = is_close || actual == *expected || (actual.is_nan() && expected.is_nan());
                assert!(agrees, "{function:?}({x}) on {set}: expected {expected}, found {actual}");
            }
        }
    }
}

#[test]
fn rounding_is_exact_to_the_sign_of_zero() {
    let near = (0..40).map(|step| step as f32 / 8.0).chain([0.499_999_97, 1e-30, 1e30, f32::INFINITY]);
    let edges =
        [22, 23, 24].into_iter().flat_map(|power| (-4..4).map(move |step| (1 << power) as f32 + step as f32 / 2.0));
    let values: Vec<f32> = near.chain(edges).flat_map(|x| [x, -x]).collect();
    let input = Tensor::from_slice(&[values.len()], &values).unwrap();
    for (function, exact) in
        [(Unary::Round, f32::round_ties_even as fn(_) -> _), (Unary::Floor, f32::floor), (Unary::Ceil, f32::ceil)]
    {
        let mut graph = Graph::default();
        let x = graph.add_input("x", DType::F32, vec![values.len().into()]).unwrap();
        let y = graph.unary(function, x).unwrap();
        graph.add_output("y", y);
        for set in InstructionSet::available() {
            let actual = start(&graph, &backend(set, 1)).run(&[&input]).unwrap();
            for (&x, found) in values.iter().zip(actual[0].as_slice::<f32>().unwrap()) {
                assert_eq!(found.to_bits(), exact(x).to_bits(), "{function:?}({x}) on {set} is {found}");
            }
        }
        let mut graph = Graph::default();
        let x = graph.add_input("x", DType::F64, vec![values.len().into()]).unwrap();
        let y = graph.unary(function, x).unwrap();
        graph.add_output("y", y);
        let program = Program::compile(graph, &backend(InstructionSet::Portable, 1)).unwrap();
        assert!(program.summary().fallbacks.is_empty());
        let wide = Tensor::from_f64(DType::F64, input.shape(), &input.to_f64()).unwrap();
        let expected: Vec<f64> = values.iter().map(|&x| exact(x).into()).collect();
        assert_eq!(program.start().unwrap().run(&[&wide]).unwrap()[0].to_f64(), expected);
    }
}

fn on_every_set(op: Op, values: &[f32], check: impl Fn(&[f32])) {
    let mut graph = Graph::default();
    let x = graph.add_input("x", DType::F32, vec![values.len().into()]).unwrap();
    let y = graph.add(op, &[x]).unwrap();
    graph.add_output("y", y);
    for set in InstructionSet::available() {
        let input = Tensor::from_slice(&[values.len()], values).unwrap();
        check(start(&graph, &backend(set, 1)).run(&[&input]).unwrap()[0].as_slice().unwrap());
    }
}

#[test]
fn functions_reach_their_whole_values() {
    for (function, expected) in [
        (Unary::Exp, [0.0, 1.0, f32::INFINITY]),
        (Unary::Tanh, [-1.0, 0.0, 1.0]),
        (Unary::Erf, [-1.0, 0.0, 1.0]),
        (Unary::Sigmoid, [0.0, 0.5, 1.0]),
        (Unary::Gelu, [0.0, 0.0, 205.0]),
        (Unary::GeluTanh, [0.0, 0.0, 205.0]),
        (Unary::Swish, [0.0, 0.0, 205.0]),
        (Unary::HardSwish, [0.0, 0.0, 205.0]),
    ] {
        on_every_set(Op::Unary(function), &[-205.0, 0.0, 205.0], |found| assert_eq!(found, expected, "{function:?}"));
    }
}

#[test]
fn a_softmax_keeps_its_subnormal_weights() {
    let expected = [1.0, (-95f64).exp() as f32, 0.0, 0.0];
    on_every_set(Op::Softmax, &[5.0, -90.0, -1e4, f32::NEG_INFINITY], |found| assert_eq!(found, expected));
}

#[test]
fn rounding_to_halves_is_exact_at_every_tie() {
    let around = |upper: u32| [0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001].map(|lower| upper << 16 | lower);
    let values: Vec<f32> = (0..=0xffff).flat_map(around).map(f32::from_bits).chain([65519.996, 65520.0]).collect();
    type Exact = fn(f32) -> f32;
    let roundings: [(_, Exact); 2] = [
        (Unary::RoundToF16, |x| half::f16::from_f32(x).into()),
        (Unary::RoundToBf16, |x| half::bf16::from_f32(x).into()),
    ];
    for (function, exact) in roundings {
        on_every_set(Op::Unary(function), &values, |found| {
            for (&x, found) in values.iter().zip(found) {
                assert!(found.to_bits() == exact(x).to_bits() || (x.is_nan() && found.is_nan()), "{function:?}({x:e})");
            }
        });
    }
}

/// The values around every tie, where a quotient that is off in its last bit shows.
#[test]
fn quantising_divides_exactly() {
    let mut random = fastrand::Rng::with_seed(0);
    let odd = [1.0 - f32::EPSILON / 2.0, 1.0 + f32::EPSILON, 0.125, 3.0, 1e-17, 9e17, 1e-30, 1e30];
    for step in odd.into_iter().chain((0..60).map(|_| 10f32.powf(8.0 * random.f32() - 6.0))) {
        let ties = (-130..130).map(|level| ((level as f32 + 0.5) * step).to_bits());
        let near = ties.flat_map(|bits| (bits - 2..=bits + 2).map(f32::from_bits));
        let values = Vec::from_iter(near.chain([0.0, -0.0, 1e-40, f32::MAX, f32::INFINITY, f32::NEG_INFINITY]));
        let (mut graph, rounding) = (Graph::default(), Rounding { step, low: -128.0, high: 127.0 });
        let x = graph.add_input("x", DType::F32, vec![values.len().into()]).unwrap();
        let [scale, zero] = [(DType::F32, step), (DType::I8, 0.0)]
            .map(|(dtype, value)| graph.constant(Tensor::from_f64(dtype, &[1], &[value.into()]).unwrap()));
        let levels = graph.add(Op::Quantize, &[x, scale, zero]).unwrap();
        let quotient = graph.add(Op::Binary(Binary::Div), &[x, scale]).unwrap();
        let clipped = graph.unary(Unary::Clip { low: rounding.low, high: rounding.high }, quotient).unwrap();
        let whole = graph.unary(Unary::Round, clipped).unwrap();
        let rounded = graph.add(Op::Binary(Binary::Mul), &[whole, scale]).unwrap();
        graph.add_output("levels", levels);
        graph.add_output("rounded", rounded);
        let input = Tensor::from_slice(&[values.len()], &values).unwrap();
        let expected = scull_reference::run(&graph, &[&input]).unwrap();
        for set in InstructionSet::available() {
            let actual = start(&graph, &backend(set, 1)).run(&[&input]).unwrap();
            assert!(actual[0] == expected[0], "levels of {step:e} on {set}");
            for (&x, found) in values.iter().zip(actual[1].as_slice::<f32>().unwrap()) {
                assert_eq!(found.to_bits(), rounding.apply(x).to_bits(), "{x:e} to steps of {step:e} on {set}");
            }
        }
    }
}
