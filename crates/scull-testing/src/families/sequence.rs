//! Recurrent cells and Viterbi decoding.

use scull_ir::{Cell, DType, Op, Recurrent, Unary};

use super::Recipe;
use crate::builder::{Builder, Fill, fixed};

pub(super) const RECIPES: &[Recipe] = &[("recurrent", 16, recurrent), ("viterbi", 3, viterbi)];

/// Each cell with and without its vector, and with constant and computed weights.
fn recurrent(b: &Builder) {
    let cell =
        b.in_turn(&[Cell::Simple, Cell::Gru { reset_after: false }, Cell::Gru { reset_after: true }, Cell::Lstm]);
    let (size, batch) = b.pick(&[(1, b.batch), (5, b.varying(40, 110)), (19, b.batch), (48, b.batch), (130, b.batch)]);
    let [gates, state, vector] = cell.widths().map(|count| count * size);
    let bound = (size as f64).sqrt().recip();
    let weights = match b.variant / 8 {
        0 => b.constant(&[size, gates], Fill::Uniform(-bound, bound)),
        _ => b.typed_input(DType::F32, &[fixed(size), fixed(gates)], Fill::Uniform(-bound, bound)),
    };
    let mut inputs = vec![b.input(&[b.varying(1, 12), batch, fixed(gates)]), weights, b.input(&[batch, fixed(state)])];
    inputs.extend((b.variant / 4 % 2 == 1 && vector > 0).then(|| b.constant(&[vector], Fill::Uniform(-0.5, 0.5))));
    let (gate, candidate) = match b.chance(0.7) {
        true => (Unary::Sigmoid, Unary::Tanh),
        false => (Unary::HardSigmoid { slope: 0.2, offset: 0.5 }, Unary::Relu),
    };
    b.output(b.node(Op::Recurrent(Recurrent { cell, gate, candidate, output: Unary::Tanh }), &inputs));
}

/// Sums of eighths are exact, so that ties are true ties on every device.
fn viterbi(b: &Builder) {
    let (tags, fill) = (b.in_turn(&[1, 7, 57]), Fill::Eighths(-4.0, 4.0));
    let scores = b.typed_input(DType::F32, &[b.varying(1, 30), b.batch, fixed(tags)], fill);
    let lengths = b.typed_input(DType::I64, &[b.batch], Fill::Whole(-1, 30));
    b.output(b.node(Op::Viterbi, &[scores, b.constant(&[tags + 2, tags], fill), lengths]));
}
