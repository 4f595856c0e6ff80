//! The vector forms of transcendental functions, element by element over their whole range.

use scull_compile::Program;
use scull_cpu::InstructionSet;
use scull_ir::{DType, Graph, Tensor, Unary};

use crate::{backend, start};

#[test]
fn transcendental_functions_are_accurate_everywhere() {
    let near = (-12_000..12_000).map(|step| step as f32 / 1000.0);
    let far = (-1000..1000).map(|step| step as f32 * 0.0937);
    let extreme = (-30..38).flat_map(|power| [10f32.powi(power), -10f32.powi(power)]);
    let values: Vec<f32> = near.chain(far).chain(extreme).chain([f32::NAN, f32::INFINITY, 88.7]).collect();
    let input = Tensor::from_slice(&[values.len()], &values).unwrap();
    // Each is within 8 roundings of its own size, beside a floor. Results near denormal flush to zero; GELU's sixteenth
    // power magnifies its polynomial's rounding; and its tanh form's exponent carries the rounding of a cube.
    let functions = [
        (Unary::Exp, 1e-37),
        (Unary::Sigmoid, 1e-37),
        (Unary::Swish, 1e-35),
        (Unary::Tanh, 0.0),
        (Unary::Erf, 0.0),
        (Unary::Gelu, 1e-6),
        (Unary::GeluTanh, 1e-7),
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
