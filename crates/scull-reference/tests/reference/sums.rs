use scull_ir::DType::{Bool, I8, I32, I64, U64};
use scull_ir::{Attention, NormKind, Op, ReduceKind, ZeroedRows};

use crate::{apply, assert_close, floats, integers, wave};

#[test]
fn matrix_products() {
    // From NumPy.
    let y = apply(Op::MatMul, &[&wave(&[2, 1, 1, 11], 0), &wave(&[1, 2, 11, 2], 1)]);
    assert_close(&y, &[2, 2, 1, 2], "-105 -130 -22 91 -17 14 118 -14");

    let rows: Vec<i64> = (0..40).collect();
    let y = apply(Op::MatMul, &[&integers(I32, &[2, 20, 1], &rows), &integers(I32, &[1, 2], &[1, 1 << 31])]);
    let wrapped: Vec<i64> = rows.iter().flat_map(|row| [*row, row % 2 * i64::from(i32::MIN)]).collect();
    assert_eq!(y, integers(I32, &[2, 20, 2], &wrapped));

    assert_eq!(apply(Op::MatMul, &[&floats(&[2, 0], &[]), &floats(&[0, 1], &[])]), floats(&[2, 1], &[0.0; 2]));
}

#[test]
fn sums_are_rounded_once() {
    let (x, ones) = (floats(&[1, 3], &[1e9, 1.0, -1e9]), floats(&[3, 1], &[1.0; 3]));
    assert_eq!(apply(Op::MatMul, &[&x, &ones]).to_f64(), [1.0]);
    assert_eq!(apply(Op::Reduce { kind: ReduceKind::Sum, first: 1, end: 2 }, &[&x]).to_f64(), [1.0]);
}

/// From NumPy.
#[test]
fn attention_with_a_mask_per_head() {
    let inputs = [wave(&[1, 3, 2, 2], 0), wave(&[1, 4, 2, 2], 1), wave(&[1, 4, 2, 1], 2), wave(&[1, 2, 1, 4], 3)];
    for (causal, expected) in
        [(false, "4.39158 7.89625 4.9985 -0.694003 5.00767 -1.0001"), (true, "-8 -4 -7.5745 -4.9989 6.28223 -1.06363")]
    {
        let op = Op::Attention(Attention::new(0.0625, causal, ZeroedRows::None));
        assert_close(&apply(op, &inputs.each_ref()), &[1, 3, 2, 1], expected);
    }
}

#[test]
fn a_fully_masked_row_is_zero_or_nan() {
    let (zeros, v) = (floats(&[2, 2, 1, 1], &[0.0; 4]), floats(&[2, 2, 1, 1], &[2.0, 4.0, 6.0, 10.0]));
    let mask = floats(&[1, 1, 2, 1], &[f64::NEG_INFINITY, 0.0]);
    let attend = |zeroed| apply(Op::Attention(Attention::new(1.0, false, zeroed)), &[&zeros, &zeros, &v, &mask]);
    assert_eq!(attend(ZeroedRows::Masked).to_f64(), [0.0, 3.0, 0.0, 8.0]);
    assert_eq!(
        attend(ZeroedRows::None).to_f64().into_iter().map(f64::is_nan).collect::<Vec<_>>(),
        [true, false, true, false]
    );
}

#[test]
fn norms_and_softmax() {
    for (op, expected) in [
        (Op::Norm { kind: NormKind::Layer, epsilon: 0.5 }, "-0.699284 1.39857 -0.699284 0 0.92582 -0.92582"),
        (Op::Norm { kind: NormKind::Rms, epsilon: 0.5 }, "-1.19925 0.299813 -1.19925 -0.965422 -0.724066 -1.20678"),
        (Op::Softmax, "4.53958e-05 0.999909 4.53958e-05 0.244728 0.665241 0.0900306"),
    ] {
        assert_close(&apply(op, &[&wave(&[2, 3], 0)]), &[2, 3], expected);
    }
    let large = floats(&[2], &[1e7, 1e7 + 2.0]);
    assert_eq!(apply(Op::Norm { kind: NormKind::Layer, epsilon: 0.0 }, &[&large]).to_f64(), [-1.0, 1.0]);
    assert_eq!(apply(Op::Softmax, &[&floats(&[3], &[1e7, f64::NEG_INFINITY, 1e7])]).to_f64(), [0.5, 0.0, 0.5]);
}

#[test]
fn reductions_of_a_middle_axis_and_of_nothing() {
    let x = integers(I32, &[2, 2, 2], &[1, -2, 4, -5, 0, 7, 3, 7]);
    for (kind, expected, of_no_floats, of_no_integers) in [
        (ReduceKind::Sum, [5, -7, 3, 14], 0.0, 0),
        (ReduceKind::Mean, [2, -3, 1, 7], f64::NAN, 0),
        (ReduceKind::Product, [4, 10, 0, 49], 1.0, 1),
        (ReduceKind::Max, [4, -2, 3, 7], f64::NEG_INFINITY, -128),
        (ReduceKind::Min, [1, -5, 0, 7], f64::INFINITY, 127),
    ] {
        let reduced = |x| apply(Op::Reduce { kind, first: 1, end: 2 }, &[&x]);
        assert_eq!(reduced(x.clone()), integers(I32, &[2, 1, 2], &expected));
        assert_close(&reduced(floats(&[1, 0], &[])), &[1, 1], &of_no_floats.to_string());
        assert_eq!(reduced(integers(I8, &[1, 0], &[])).to_i64(), [of_no_integers]);
    }
    let all = |kind, x| apply(Op::Reduce { kind, first: 0, end: 2 }, &[&x]).to_i64();
    assert_eq!(all(ReduceKind::Max, integers(U64, &[1, 2], &[-1, 5])), [-1]);
    assert_eq!(all(ReduceKind::Min, integers(Bool, &[2, 1], &[1, 0])), [0]);
}

#[test]
fn the_first_of_equal_extremes_wins() {
    let x = floats(&[3, 2], &[1.0, 5.0, 4.0, 2.0, 4.0, 2.0]);
    assert_eq!(apply(Op::ArgReduce { largest: true, axis: 0 }, &[&x]), integers(I64, &[1, 2], &[1, 0]));
    assert_eq!(apply(Op::ArgReduce { largest: false, axis: 0 }, &[&x]), integers(I64, &[1, 2], &[0, 1]));
}
