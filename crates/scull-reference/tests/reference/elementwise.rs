use scull_ir::DType::{BF16, Bool, F16, F32, F64, I8, I32, I64, U8, U64};
use scull_ir::{Binary, Chain, Graph, Op, Tensor, Term, Unary};

use crate::{apply, assert_close, dims, floats, integers};

#[test]
fn float_functions() {
    let x = floats(&[5], &[-3.5, -0.5, 0.0, 1.5, 2.5]);
    for (function, expected) in [
        (Unary::Neg, "3.5 0.5 0 -1.5 -2.5"),
        (Unary::Abs, "3.5 0.5 0 1.5 2.5"),
        (Unary::Sign, "-1 -1 0 1 1"),
        (Unary::Floor, "-4 -1 0 1 2"),
        (Unary::Ceil, "-3 0 0 2 3"),
        (Unary::Round, "-4 0 0 2 2"),
        (Unary::Sqrt, "nan nan 0 1.22474 1.58114"),
        (Unary::Reciprocal, "-0.285714 -2 inf 0.666667 0.4"),
        (Unary::Exp, "0.0301974 0.606531 1 4.48169 12.1825"),
        (Unary::Log, "nan nan -inf 0.405465 0.916291"),
        (Unary::Sin, "0.350783 -0.479426 0 0.997495 0.598472"),
        (Unary::Cos, "-0.936457 0.877583 1 0.0707372 -0.801144"),
        (Unary::Tanh, "-0.998178 -0.462117 0 0.905148 0.986614"),
        (Unary::Erf, "-0.999999 -0.5205 0 0.966105 0.999593"),
        (Unary::Sigmoid, "0.0293122 0.377541 0.5 0.817574 0.924142"),
        (Unary::Softplus, "0.0297504 0.474077 0.693147 1.70141 2.57889"),
        (Unary::Relu, "0 0 0 1.5 2.5"),
        (Unary::LeakyRelu { slope: 0.1 }, "-0.35 -0.05 0 1.5 2.5"),
        (Unary::HardSigmoid { slope: 0.2, offset: 0.6 }, "0 0.5 0.6 0.9 1"),
        (Unary::HardSwish, "0 -0.208333 0 1.125 2.29167"),
        (Unary::Gelu, "-0.000814229 -0.154269 0 1.39979 2.48448"),
        (Unary::GeluTanh, "-0.000616148 -0.154286 0 1.39957 2.48492"),
    ] {
        assert_close(&apply(Op::Unary(function), &[&x]), &[5], expected);
    }
    // The arguments times their sigmoids above.
    assert_close(&apply(Op::Unary(Unary::Swish), &[&x]), &[5], "-0.102593 -0.18877 0 1.22636 2.31035");
}

#[test]
fn extreme_arguments() {
    let x = floats(&[3], &[-1000.0, 1000.0, f64::NAN]);
    for (function, expected) in [
        (Unary::Softplus, [0.0, 1000.0]),
        (Unary::Sigmoid, [0.0, 1.0]),
        (Unary::Swish, [0.0, 1000.0]),
        (Unary::Relu, [0.0, 1000.0]),
        (Unary::Clip { low: -1.0, high: 6.0 }, [-1.0, 6.0]),
        (Unary::Clip { low: 2.0, high: 1.0 }, [1.0, 1.0]),
    ] {
        let y = apply(Op::Unary(function), &[&x]).to_f64();
        assert!(y[..2] == expected && y[2].is_nan(), "{function:?} gave {y:?}");
    }
    assert_eq!(apply(Op::Unary(Unary::IsNan), &[&x]), integers(Bool, &[3], &[0, 0, 1]));
}

#[test]
fn both_float_operands_broadcast_in_every_type() {
    for dtype in [F32, F64, F16, BF16] {
        let tensor = |shape: &[usize], values: &[f64]| Tensor::from_f64(dtype, shape, values).unwrap();
        let (a, b) = (tensor(&[2, 1], &[-4.0, 2.0]), tensor(&[1, 2], &[2.0, -1.0]));
        for (function, expected) in [
            (Binary::Add, [-2.0, -5.0, 4.0, 1.0]),
            (Binary::Sub, [-6.0, -3.0, 0.0, 3.0]),
            (Binary::Mul, [-8.0, 4.0, 4.0, -2.0]),
            (Binary::Div, [-2.0, 4.0, 1.0, -2.0]),
            (Binary::Pow, [16.0, -0.25, 4.0, 0.5]),
            (Binary::Min, [-4.0, -4.0, 2.0, -1.0]),
            (Binary::Max, [2.0, -1.0, 2.0, 2.0]),
        ] {
            assert_eq!(apply(Op::Binary(function), &[&a, &b]), tensor(&[2, 2], &expected), "{function:?}");
        }
        for (function, expected) in
            [(Binary::Equal, [0, 0, 1, 0]), (Binary::Less, [1, 1, 0, 0]), (Binary::LessOrEqual, [1, 1, 1, 0])]
        {
            assert_eq!(apply(Op::Binary(function), &[&a, &b]), integers(Bool, &[2, 2], &expected), "{function:?}");
        }
        let remainder = apply(Op::Binary(Binary::Rem), &[&tensor(&[2], &[-5.5, 5.5]), &tensor(&[2], &[2.0, -2.0])]);
        assert_eq!(remainder.to_f64(), [-1.5, 1.5]);
    }
}

#[test]
fn integers_wrap_truncate_and_keep_their_sign() {
    for (dtype, function, a, b, expected) in [
        (I8, Binary::Add, 127, 1, -128),
        (U8, Binary::Sub, 1, 2, 255),
        (I64, Binary::Mul, i64::MAX, 2, -2),
        (I64, Binary::Add, 1 << 60, 1, (1 << 60) + 1),
        (I32, Binary::Div, -7, 2, -3),
        (I32, Binary::Rem, -7, 2, -1),
        (I32, Binary::Div, 7, 0, 0),
        (I32, Binary::Rem, 7, 0, 0),
        (I64, Binary::Div, i64::MIN, -1, i64::MIN),
        (U64, Binary::Div, -1, 2, i64::MAX),
        (U64, Binary::Mul, -1, -1, 1),
        (U64, Binary::Max, -1, 2, -1),
        (U64, Binary::Less, 2, -1, 1),
        (I64, Binary::Pow, 3, 39, 4_052_555_153_018_976_267),
        (I64, Binary::Pow, 2, 1 << 40, 0),
        (I32, Binary::Pow, 2, -1, 0),
        (I32, Binary::Pow, -1, -3, -1),
        (Bool, Binary::And, 1, 0, 0),
        (Bool, Binary::Or, 1, 0, 1),
        (Bool, Binary::Equal, 0, 0, 1),
    ] {
        let result = apply(Op::Binary(function), &[&integers(dtype, &[], &[a]), &integers(dtype, &[], &[b])]);
        assert_eq!(result.to_i64(), [expected], "{function:?} of {dtype} {a} and {b}");
    }
    let x = integers(I8, &[3], &[-128, 0, 5]);
    assert_eq!(apply(Op::Unary(Unary::Neg), &[&x]).to_i64(), [-128, 0, -5]);
    assert_eq!(apply(Op::Unary(Unary::Abs), &[&x]).to_i64(), [-128, 0, 5]);
    assert_eq!(apply(Op::Unary(Unary::Sign), &[&x]).to_i64(), [-1, 0, 1]);
    assert_eq!(apply(Op::Unary(Unary::Not), &[&integers(Bool, &[2], &[0, 1])]).to_i64(), [1, 0]);
}

#[test]
fn casts() {
    let x = floats(&[4], &[-2.7, 0.0, 0.4, 300.9]);
    assert_eq!(apply(Op::Cast(I32), &[&x]), integers(I32, &[4], &[-2, 0, 0, 300]));
    assert_eq!(apply(Op::Cast(Bool), &[&x]), integers(Bool, &[4], &[1, 0, 1, 1]));
    let x = integers(I64, &[2], &[256, -1]);
    assert_eq!(apply(Op::Cast(U8), &[&x]).to_i64(), [0, 255]);
    assert_eq!(apply(Op::Cast(Bool), &[&x]).to_i64(), [1, 1]);
    assert_eq!(apply(Op::Cast(F32), &[&integers(U64, &[], &[-1])]).to_f64(), [2f64.powi(64)]);
    // Just above a tie between two f32 values. Rounding to f64 first would lose the last bit and go down.
    let above_tie = integers(I64, &[], &[(1 << 60) + (1 << 36) + 1]);
    assert_eq!(apply(Op::Cast(F32), &[&above_tie]).to_i64(), [(1 << 60) + (1 << 37)]);
}

#[test]
fn select_broadcasts_all_three_operands() {
    let (condition, a) = (integers(Bool, &[2, 1], &[1, 0]), integers(I64, &[1, 2], &[i64::MAX, 2]));
    let result = apply(Op::Select, &[&condition, &a, &integers(I64, &[1, 1], &[7])]);
    assert_eq!(result, integers(I64, &[2, 2], &[i64::MAX, 2, 7, 7]));
}

#[test]
fn epilogues_read_operands_of_any_type() {
    let mut graph = Graph::default();
    let a = graph.constant(floats(&[2, 1], &[1.0, -2.0]));
    let b = graph.constant(floats(&[1, 2], &[3.0, 4.0]));
    let bias = graph.constant(integers(I64, &[1, 2], &[1, 10]));
    let flags = graph.constant(integers(Bool, &[2, 1], &[0, 1]));
    let terms = vec![
        Term::Result,
        Term::Operand(0),
        Term::Binary(Binary::Add, 0, 1),
        Term::Unary(Unary::Relu, 2),
        Term::Operand(1),
        Term::Select(4, 3, 0),
    ];
    let fused = graph.add_node(Op::MatMul, &[a, b], Chain { terms }, &[bias, flags]).unwrap()[0];
    // Each term is an f32, in which 2^24 + 1 is 2^24.
    let terms = vec![
        Term::Operand(0),
        Term::Scalar(16_777_216.0),
        Term::Binary(Binary::Add, 0, 1),
        Term::Binary(Binary::Sub, 2, 1),
    ];
    let mapped = graph.add_node(Op::Map(dims(&[2, 2])), &[], Chain { terms }, &[bias]).unwrap()[0];
    graph.add_output("fused", fused);
    graph.add_output("mapped", mapped);
    let expected = [floats(&[2, 2], &[3.0, 4.0, 0.0, 2.0]), floats(&[2, 2], &[0.0, 10.0, 0.0, 10.0])];
    assert_eq!(scull_reference::run(&graph, &[]).unwrap(), expected);
}
