//! Kernels that stand for several steps at small shapes, products that run side by side, and graphs for new shapes.

use std::sync::{Arc, Mutex};

use scull_compile::Program;
use scull_ir::{Binary, Conv, DType, Dim, NormKind, Op, Precision, ReduceKind, Tensor, Unary, ValueId};
use scull_testing::Case;

use super::candidates::{Sample, check_candidates, has};
use super::lowering::{plans, target};
use super::operators::{check, filled};
use super::{mixed, native, options};
use crate::plan::{Argument, Scope};

fn dense(sample: &mut Sample, x: ValueId, [depth, columns]: [usize; 2], activation: Unary) -> ValueId {
    let weights = sample.weights(&[depth, columns], depth);
    let y = sample.graph.add(Op::MatMul, &[x, weights]).unwrap();
    sample.biased(y, columns, activation)
}

/// A transformer's second half. With a residual, others read the norm too.
pub fn feed_forward([rows, depth, columns]: [usize; 3], has_residual: bool) -> Case {
    let mut sample = Sample::new();
    let x = sample.input(&[2, rows, depth]);
    let x = sample.graph.unary(Unary::Neg, x).unwrap();
    let normal = sample.graph.add(Op::Norm { kind: NormKind::Layer, epsilon: 1e-12 }, &[x]).unwrap();
    let y = dense(&mut sample, normal, [depth, columns], Unary::Gelu);
    let y = dense(&mut sample, y, [columns, depth], Unary::Tanh);
    let y = if has_residual { sample.graph.binary(Binary::Add, y, normal).unwrap() } else { y };
    sample.finish(y)
}

pub fn excitation(shape: [usize; 4], hidden: usize, applies: bool) -> Case {
    let (mut sample, channels) = (Sample::new(), shape[3]);
    let x = sample.input(&shape);
    let x = sample.graph.unary(Unary::Abs, x).unwrap();
    let mean = sample.graph.add(Op::Reduce { kind: ReduceKind::Mean, first: 1, end: 3 }, &[x]).unwrap();
    let squeezed = dense(&mut sample, mean, [channels, hidden], Unary::Swish);
    let gate = dense(&mut sample, squeezed, [hidden, channels], Unary::Sigmoid);
    let y = if applies { sample.graph.binary(Binary::Mul, x, gate).unwrap() } else { gate };
    sample.finish(y)
}

#[test]
#[ignore = "needs an H100"]
fn norms_inside_products() {
    let mut random = fastrand::Rng::with_seed(0);
    for (round, precision) in [Precision::F16, Precision::F16, Precision::Bf16].into_iter().enumerate() {
        let sizes = [random.usize(33..90), 8 * random.usize(5..30), [200, 44, 96][round]];
        let mut case = feed_forward(sizes, round != 1);
        let backend = native(options(precision));
        let plan = plans(&case, backend.gpu.target).remove(0);
        let runs =
            |name: &str| plan.tasks.iter().any(|task| task.step.name() == name && task.is_needed(Scope::new(&[])));
        assert!(!runs("Norm"));
        check_candidates(&case, &backend);

        // Rows whose mean is far above their deviation, or which have none, in numbers that 16 bits hold exactly.
        let value =
            |at: usize| [100.0, 0.0, 200.0][at / sizes[1] % 3] + [at * at % 3, at % 5, 0][at / sizes[1] % 3] as f64;
        case.feeds = vec![vec![filled(DType::F32, &[2, sizes[0], sizes[1]], value)]];
        check(&case, &backend);
    }
}

#[test]
#[ignore = "needs an H100"]
fn squeeze_and_excite_in_one_kernel() {
    let mut random = fastrand::Rng::with_seed(0);
    let blocks = [(72, 24, true), (960, 240, true), (8, 3, false), (1152, 50, true)];
    for (round, (channels, hidden, applies)) in blocks.into_iter().enumerate() {
        let shape = [random.usize(1..4), random.usize(1..12), random.usize(2..12), channels];
        let precision = if round < 2 { Precision::F16 } else { Precision::F32 };
        let picked = check_candidates(&excitation(shape, hidden, applies), &native(options(precision)));
        assert!(has(&picked, "excite-8") && has(&picked, "excite-1"), "{picked:?}");
    }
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
    let (case, used) = (branches(5), Arc::new(Mutex::new(Vec::new())));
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
    assert!(used[..3] == [0; 3] && used[5..].iter().sum::<usize>() >= 6, "{used:?}");
}
