//! Products that run side by side, and graphs for new shapes.

use std::sync::{Arc, Mutex};

use scull_compile::Program;
use scull_ir::{Binary, Conv, DType, Dim, Op, Precision, Tensor, Unary, ValueId};
use scull_testing::Case;

use super::candidates::Sample;
use super::lowering::{plans, target};
use super::operators::filled;
use super::{mixed, options};
use crate::plan::Argument;

fn dense(sample: &mut Sample, x: ValueId, [depth, columns]: [usize; 2], activation: Unary) -> ValueId {
    let weights = sample.weights(&[depth, columns], depth);
    let y = sample.graph.add(Op::MatMul, &[x, weights]).unwrap();
    sample.biased(y, columns, activation)
}

/// Blocks of two branches, whose sizes are open.
fn branches(blocks: usize) -> Case {
    let mut sample = Sample::new();
    let shape = vec![Dim::ONE, sample.graph.dims.symbol("height"), sample.graph.dims.symbol("width"), 64.into()];
    let mut x = sample.graph.add_input("x", DType::F32, shape).unwrap();
    for _ in 0..blocks {
        let [near, far] = [1, 3].map(|taps| {
            let (weights, pad) = (sample.weights(&[64, taps, taps, 64], 64 * taps * taps), Dim::from(taps / 2));
            let conv = Conv { strides: vec![1; 2], dilations: vec![1; 2], pads: vec![(pad, pad); 2], groups: 1 };
            let y = sample.graph.add(Op::Conv(conv), &[x, weights]).unwrap();
            sample.biased(y, 64, Unary::Tanh)
        });
        let both = [near, far].map(|own| dense(&mut sample, own, [64, 64], Unary::Tanh));
        x = sample.graph.binary(Binary::Sub, both[0], both[1]).unwrap();
    }
    sample.finish(x)
}

#[test]
fn only_products_that_share_no_data_overlap_and_keep_their_buffers_apart() {
    let plan = plans(&branches(2), target(90, Precision::F16)).remove(0);
    let overlaps = |own: &Argument| matches!(own, Argument::Overlap(size) if size.fixed() != Some(0));
    let followers =
        (0..plan.tasks.len()).filter(|&task| plan.tasks[task].variants[0].kernel.arguments.iter().any(overlaps));
    assert!(followers.clone().count() >= 2);
    for task in followers {
        let [before, own] = [task - 1, task].map(|task| &plan.tasks[task].variants[0].kernel);
        assert!(!own.buffers().any(|buffer| before.written.contains(&buffer)));
        assert!(!before.buffers().any(|buffer| own.written.contains(&buffer)));
        assert!(before.buffers().all(|buffer| plan.buffers[buffer].lifetime.unwrap().1 >= task));
    }
}

#[test]
#[ignore = "needs an H100"]
fn new_shapes_run_in_updated_graphs() {
    let (case, used) = (branches(6), Arc::new(Mutex::new(Vec::new())));
    let (backend, log) = (mixed(options(Precision::F16)), used.clone());
    let watched =
        super::candidates::watched(&backend, move |runner| log.lock().unwrap().push(runner.updatable().settle()));
    let program = Program::compile(case.graph.clone(), &watched).unwrap();
    let mut execution = program.start().unwrap();
    for [height, width] in [[14, 9], [1, 2], [2, 2], [3, 2], [1, 5], [4, 4], [9, 8], [2, 7], [7, 6], [1, 1], [3, 3]] {
        let x: Tensor = filled(DType::F32, &[1, height, width, 64], |at| (at as f64 * 0.7 + height as f64).sin());
        let (expected, actual) = (scull_reference::run(&case.graph, &[&x]).unwrap(), execution.run(&[&x]).unwrap());
        case.strictness.compare(&expected[0], &actual[0], Precision::F16).unwrap();
    }
    let used = used.lock().unwrap();
    assert!(used[..2] == [0; 2] && used[5..].iter().sum::<usize>() >= 6, "{used:?}");
}
