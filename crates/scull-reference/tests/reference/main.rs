//! The oracle's own tests. Numbers in strings were printed by ONNX Runtime, or by NumPy where a test says so; the rest
//! are worked out by hand.

mod elementwise;
mod graphs;
mod movement;
mod spatial;
mod sums;

use scull_ir::{DType, Dim, Graph, Op, Result, Shape, Tensor};

fn floats(shape: &[usize], values: &[f64]) -> Tensor {
    Tensor::from_f64(DType::F32, shape, values).unwrap()
}

fn integers(dtype: DType, shape: &[usize], values: &[i64]) -> Tensor {
    Tensor::from_i64(dtype, shape, values).unwrap()
}

/// Irregular whole numbers in -8..=8: element `i` is `(7 n^2 + 3 n) % 17 - 8` for `n = i + phase`.
fn wave(shape: &[usize], phase: usize) -> Tensor {
    let value = |n: usize| ((7 * n * n + 3 * n) % 17) as f64 - 8.0;
    floats(shape, &(phase..).take(shape.iter().product()).map(value).collect::<Vec<_>>())
}

fn dims(sizes: &[usize]) -> Shape {
    sizes.iter().map(|&size| size.into()).collect()
}

fn pads(amounts: &[(i64, i64)]) -> Vec<(Dim, Dim)> {
    amounts.iter().map(|&(before, after)| (Dim::Fixed(before), Dim::Fixed(after))).collect()
}

/// Runs a graph of one node.
fn try_apply(op: Op, inputs: &[&Tensor]) -> Result<Tensor> {
    let mut graph = Graph::default();
    graph.origin = "the node".into();
    let values: Vec<_> = inputs.iter().map(|x| graph.add_input("x", x.dtype(), dims(x.shape())).unwrap()).collect();
    let result = graph.add(op, &values).unwrap();
    graph.add_output("y", result);
    Ok(scull_reference::run(&graph, inputs)?.remove(0))
}

fn apply(op: Op, inputs: &[&Tensor]) -> Tensor {
    try_apply(op, inputs).unwrap()
}

/// The tolerance covers printing to six digits, and the peer's f32 arithmetic on operands below 10.
#[track_caller]
fn assert_close(actual: &Tensor, shape: &[usize], expected: &str) {
    let expected: Vec<f64> = expected.split_whitespace().map(|number| number.parse().unwrap()).collect();
    let close = |(&a, &b): (&f64, &f64)| {
        if b.is_finite() { (a - b).abs() <= 6e-6 * b.abs() + 1e-6 } else { a == b || (a.is_nan() && b.is_nan()) }
    };
    assert_eq!((actual.shape(), actual.len()), (shape, expected.len()));
    assert!(actual.to_f64().iter().zip(&expected).all(close), "expected {expected:?}, found {:?}", actual.to_f64());
}
