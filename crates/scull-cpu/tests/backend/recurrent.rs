//! Recurrent layers so large that threads share each step.

use scull_cpu::{Guard, InstructionSet};
use scull_ir::{Cell, DType, Graph, Op, Precision, Recurrent, Unary};

use crate::network::uniform;
use crate::{backend, guarded, start};

#[test]
fn threads_share_the_units_of_a_large_state() {
    let mut random = fastrand::Rng::with_seed(0);
    let [before, after] = [false, true].map(|reset_after| Cell::Gru { reset_after });
    for (cell, size) in [
        (Cell::Lstm, 256),
        (Cell::Lstm, 211),
        (Cell::Simple, 403),
        (before, 215),
        (after, 290),
        (after, 256),
        (before, 256),
        (Cell::Lstm, 320),
    ] {
        let (mut graph, [gates, states, vector]) = (Graph::default(), cell.widths().map(|count| count * size));
        let [steps, batch] = ["steps", "batch"].map(|name| graph.dims.symbol(name));
        let mut weights = uniform(&mut random, &[size, gates], 0.1);
        if cell != Cell::Lstm || size > 256 {
            // As if dequantised, with a scale for each column.
            for (index, weight) in weights.as_slice_mut::<f32>().unwrap().iter_mut().enumerate() {
                let level = if index < gates { 1.0 } else { (*weight * 1270.0).round() };
                *weight = level * (0.0004 + (index % gates) as f32 * 1e-7);
            }
        }
        let mut inputs = vec![
            graph.add_input("x", DType::F32, vec![steps, batch, gates.into()]).unwrap(),
            graph.constant(weights),
            graph.add_input("state", DType::F32, vec![batch, states.into()]).unwrap(),
        ];
        inputs.extend((vector > 0).then(|| graph.constant(uniform(&mut random, &[vector], 0.5))));
        let settings = Recurrent { cell, gate: Unary::Sigmoid, candidate: Unary::Tanh, output: Unary::Tanh };
        let output = graph.add(Op::Recurrent(settings), &inputs).unwrap();
        graph.add_output("y", output);
        for [steps, batch] in [[5, 1], [3, 7]] {
            let [x, state] =
                [&[steps, batch, gates][..], &[batch, states]].map(|shape| uniform(&mut random, shape, 1.0));
            let expected = scull_reference::run(&graph, &[&x, &state]).unwrap();
            for set in InstructionSet::available() {
                let backends = [guarded(set, 1, Guard::End), guarded(set, 3, Guard::End), backend(set, 4)];
                let results = backends.map(|backend| start(&graph, &backend).run(&[&x, &state]).unwrap());
                assert_eq!(scull_testing::compare(&expected[0], &results[0][0], Precision::F32), Ok(()), "{cell:?}");
                assert!(results.iter().all(|result| *result == results[0]), "threads changed the result of {cell:?}");
            }
        }
    }
}
