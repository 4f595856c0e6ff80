//! Products in bf16, on every unit that this CPU has for them. The portable emulation is always one.

use scull_compile::Backend;
use scull_cpu::MatrixUnit::{Emulated, Own, Unused};
use scull_cpu::{CpuBackend, CpuOptions, Guard, InstructionSet, Target};
use scull_ir::{Binary, Conv, DType, Dim, Graph, Op, Pool, PoolKind, Precision, Tensor, Unary};

use crate::network::{Network, uniform};
use crate::start;

fn backends(threads: usize) -> Vec<CpuBackend> {
    let options = CpuOptions { threads: Some(threads), precision: Precision::Bf16 };
    let guard = Some(if threads == 3 { Guard::Start } else { Guard::End });
    // The smaller cache makes bands of small images.
    let cache_bytes = if threads == 2 { 1 << 20 } else { 200 << 10 };
    let targets = InstructionSet::available().flat_map(|set| {
        [Unused, Own, Emulated].map(|matrix_unit| Target { matrix_unit, guard, cache_bytes, ..set.into() })
    });
    let mut backends: Vec<_> = targets.filter_map(|target| CpuBackend::for_target(options, target).ok()).collect();
    backends.dedup_by_key(|backend| backend.description());
    assert!(!backends.is_empty());
    backends
}

/// Zeros, of which one in `rarity` is drawn anew from -1, 0 and 1 times `unit`.
fn signs(random: &mut fastrand::Rng, shape: &[usize], rarity: usize, unit: f32) -> Tensor {
    let values = (0..shape.iter().product())
        .map(|_| if random.usize(..rarity) == 0 { unit * f32::from(random.i8(-1..=1)) } else { 0.0 });
    Tensor::from_slice::<f32>(shape, &values.collect::<Vec<_>>()).unwrap()
}

#[test]
fn the_shared_cases_pass() {
    for backend in backends(2) {
        println!("{}", backend.description());
        for family in ["conv", "matmul", "attention", "epilogues", "blocks", "empty"] {
            scull_testing::check_family(family, 0..1, &backend, Precision::Bf16, &[]);
        }
    }
}

/// With both sides rounded beforehand, only the order of the f32 sums is left to differ. So f32's tolerance applies,
/// which a product that did not round, or rounded otherwise, would miss by far.
#[test]
fn operands_are_rounded_to_nearest_and_summed_in_f32() {
    let mut random = fastrand::Rng::with_seed(0);
    let rounded = |tensor: &Tensor| {
        Tensor::from_f64(DType::F32, tensor.shape(), &tensor.narrowed(DType::BF16).unwrap().to_f64()).unwrap()
    };
    for (depth, columns) in [(32, 1), (33, 16), (64, 47), (129, 100), (1301, 90), (5001, 33)] {
        let (weights, bias) = (uniform(&mut random, &[depth, columns], 1.0), uniform(&mut random, &[columns], 1.0));
        let graph = |weights: Tensor| {
            let mut graph = Graph::default();
            let rows = graph.dims.symbol("rows");
            let [x, residual] = [("x", depth), ("r", columns)]
                .map(|(name, width)| graph.add_input(name, DType::F32, vec![rows, width.into()]).unwrap());
            let [weights, bias] = [weights, bias.clone()].map(|tensor| graph.constant(tensor));
            let product = graph.add(Op::MatMul, &[x, weights]).unwrap();
            let sum =
                [bias, residual].into_iter().fold(product, |sum, term| graph.binary(Binary::Add, sum, term).unwrap());
            let y = graph.unary(Unary::HardSwish, sum).unwrap();
            graph.add_output("y", y);
            graph
        };
        let mut executions: Vec<_> = [1, 3]
            .into_iter()
            .flat_map(backends)
            .map(|backend| (start(&graph(weights.clone()), &backend), backend))
            .collect();
        for rows in [1, 2, 3, 5, 7, 11, 16, 17, 35, 250] {
            let (x, residual) =
                (uniform(&mut random, &[rows, depth], 1.0), uniform(&mut random, &[rows, columns], 1.0));
            let expected = scull_reference::run(&graph(rounded(&weights)), &[&rounded(&x), &residual]).unwrap();
            for (execution, backend) in &mut executions {
                let outcome =
                    scull_testing::compare(&expected[0], &execution.run(&[&x, &residual]).unwrap()[0], Precision::F32);
                assert_eq!(outcome, Ok(()), "{rows} x {depth} x {columns} on {}", backend.description());
            }
        }
    }
}

/// Whole numbers this small are exact in bf16, so nothing may differ, whatever is stored narrow between the layers.
#[test]
fn chains_of_any_windows_are_exact_on_small_whole_numbers() {
    let (mut random, backends) = (fastrand::Rng::with_seed(0), [1, 2, 3].map(backends));
    for round in 0..60 {
        let (axes, width) = ([2, 1, 2, 3][round % 4], [32, 64, 24][round % 3]);
        let (mut graph, mut channels) = (Graph::default(), [3, 32, 40, 8, 1][round % 5]);
        let most = [300, 45, 9][axes - 1];
        let shape =
            [vec![random.usize(1..4)], (0..axes).map(|_| random.usize(1..most)).collect(), vec![channels]].concat();
        // With a last bit more, weights pass for trained ones, whose epilogues run in registers.
        let unit = if round / 4 % 2 == 0 { 1f32.next_up() } else { 1.0 };
        let whole = |random: &mut fastrand::Rng, shape: &[usize], rarity| signs(random, shape, rarity, unit);
        let feed = whole(&mut random, &shape, 1);
        let mut x = graph.add_input("x", DType::F32, shape.iter().map(|&size| size.into()).collect()).unwrap();
        for layer in 0..4 {
            let mut draw = |most: usize| Vec::from_iter((0..axes).map(|_| random.usize(1..=most)));
            let [kernel, strides, dilations] =
                [if axes == 3 { 3 } else { 4 }, if layer % 2 == 1 { 1 } else { 2 }, if round % 7 == 0 { 9 } else { 2 }]
                    .map(&mut draw);
            let reaches = kernel.iter().zip(&dilations).map(|(taps, dilation)| (taps - 1) * dilation);
            let pads = reaches.map(|reach| (Dim::from(reach / 2), Dim::from(reach.div_ceil(2)))).collect();
            let depth = kernel.iter().product::<usize>() * channels;
            let weights = graph.constant(whole(
                &mut random,
                &[&[width], &kernel[..], &[channels]].concat(),
                depth.div_ceil(8).min(16),
            ));
            let mut y = graph.add(Op::Conv(Conv { strides, dilations, pads, groups: 1 }), &[x, weights]).unwrap();
            if layer % 2 == 1 {
                y = graph.binary(Binary::Add, y, x).unwrap();
            }
            (x, channels) = (graph.unary(Unary::Clip { low: -3.0, high: 3.0 }, y).unwrap(), width);
            if random.usize(..4) == 0 {
                let (kernel, ones, pads) = (vec![2; axes], vec![1; axes], vec![(Dim::ONE, Dim::ZERO); axes]);
                let (kind, output) = (PoolKind::Max, graph[x].shape[1..=axes].to_vec());
                let pool =
                    Pool { kind, kernel, strides: ones.clone(), dilations: ones, pads, count_padding: false, output };
                x = graph.add(Op::Pool(pool), &[x]).unwrap();
            }
        }
        graph.add_output("y", x);
        let expected = scull_reference::run(&graph, &[&feed]).unwrap();
        for backend in backends.iter().flatten() {
            let found = start(&graph, backend).run(&[&feed]).unwrap();
            assert_eq!(
                scull_testing::compare(&expected[0], &found[0], Precision::F32),
                Ok(()),
                "{} on\n{graph}",
                backend.description()
            );
        }
    }
}

/// Each has a loop of its own. The sums are small whole numbers, so only a curve's result is ever rounded.
#[test]
fn every_ending_is_right_with_each_kind_of_residual_and_output() {
    let (mut random, backends) = (fastrand::Rng::with_seed(0), [1, 3].map(backends));
    let exact = [None, Some(Unary::Relu), Some(Unary::Clip { low: -2.0, high: 3.0 })];
    let curves = [Unary::HardSwish, Unary::Gelu, Unary::GeluTanh, Unary::Swish].map(Some);
    for (function, kinds) in exact.into_iter().chain(curves).flat_map(|own| (0..6).map(move |kinds| (own, kinds))) {
        let (mut graph, rows, width) = (Graph::default(), random.usize(1..150), 32 * random.usize(1..5));
        let mut whole = |shape: &[usize], rarity| signs(&mut random, shape, rarity, 1f32.next_up());
        let (feed, bias) = (whole(&[rows, width], 1), graph.constant(whole(&[width], 1)));
        let x = graph.add_input("x", DType::F32, vec![rows.into(), width.into()]).unwrap();
        let [first, second, third] = [(); 3].map(|()| graph.constant(whole(&[width, width], width / 8)));
        let inner = graph.add(Op::MatMul, &[x, first]).unwrap();
        let inner = graph.unary(Unary::Relu, inner).unwrap();
        let mut y = graph.add(Op::MatMul, &[inner, second]).unwrap();
        // The input is wide, and what only products read is narrow.
        for term in [Some(bias), [None, Some(x), Some(inner)][kinds / 2]].into_iter().flatten() {
            y = graph.binary(Binary::Add, y, term).unwrap();
        }
        y = function.map_or(y, |function| graph.unary(function, y).unwrap());
        let is_narrow = kinds % 2 == 1;
        if is_narrow {
            y = graph.add(Op::MatMul, &[y, third]).unwrap();
        }
        graph.add_output("y", y);
        let expected = scull_reference::run(&graph, &[&feed]).unwrap();
        let precision = if is_narrow && curves.contains(&function) { Precision::Bf16 } else { Precision::F32 };
        for backend in backends.iter().flatten() {
            let outcome =
                scull_testing::compare(&expected[0], &start(&graph, backend).run(&[&feed]).unwrap()[0], precision);
            assert_eq!(outcome, Ok(()), "{} on\n{graph}", backend.description());
        }
    }
}

/// Inputs of -1, 0 and 1 by weights of a few bits leave nothing to round before the function.
#[test]
fn smooth_activations_are_as_accurate_as_in_f32() {
    let mut random = fastrand::Rng::with_seed(0);
    let functions = [Unary::Gelu, Unary::GeluTanh, Unary::Swish];
    for (function, depth) in functions.into_iter().flat_map(|function| [(function, 40), (function, 4700)]) {
        let (rows, columns) = (random.usize(1..70), random.usize(30..90));
        let mut levels = |shape: [usize; 2], most: i8, unit: f32| {
            let values = Vec::from_iter((0..shape[0] * shape[1]).map(|_| f32::from(random.i8(-most..=most)) * unit));
            Tensor::from_slice(&shape, &values).unwrap()
        };
        let (x, weights) = (levels([rows, depth], 1, 1.0), levels([depth, columns], 99, (1f32 / 256.0).next_up()));
        let mut graph = Graph::default();
        let operands =
            [graph.add_input("x", DType::F32, vec![rows.into(), depth.into()]).unwrap(), graph.constant(weights)];
        let y = graph.add(Op::MatMul, &operands).unwrap();
        let y = graph.unary(function, y).unwrap();
        graph.add_output("y", y);
        let expected = scull_reference::run(&graph, &[&x]).unwrap();
        for backend in backends(2) {
            let found = start(&graph, &backend).run(&[&x]).unwrap();
            let outcome = scull_testing::compare(&expected[0], &found[0], Precision::F32);
            assert_eq!(outcome, Ok(()), "{function:?} at a depth of {depth} on {}", backend.description());
        }
    }
}

#[test]
fn every_unit_stores_narrow_and_only_dot_products_give_way_to_winograd() {
    let (mut net, x) = Network::new(0, 32);
    let y = [[3, 2, 1], [1; 3], [1; 3], [3, 1, 1]].into_iter().fold(x, |x, window| net.conv(x, 32, window, 1));
    net.output(y);
    let input = uniform(&mut net.random, &[1, 30, 30, 32], 1.0);
    for backend in backends(1) {
        let (steps, unit) = (start(&net.graph, &backend).profile(&[&input], 1).unwrap(), backend.description());
        let has = |method: &str| steps.iter().any(|step| step.name.contains(method));
        assert!(has("into bf16"), "{unit}");
        assert_eq!(has("winograd"), !unit.contains("amx") && !unit.contains("tiles"), "{unit}");
    }
}

#[test]
fn max_pooling_leaves_both_its_sides_narrow_or_neither() {
    for is_read_wide in [false, true] {
        let (mut net, x) = Network::new(0, 32);
        let y = net.conv(x, 64, [1; 3], 1);
        let pooled = (0..2).fold(y, |y, _| net.pool(y, PoolKind::Max));
        let z = net.conv(pooled, 32, [1; 3], 1);
        net.output(z);
        if is_read_wide {
            let mean = net.pool(pooled, PoolKind::Average);
            net.output(mean);
        }
        let input = uniform(&mut net.random, &[2, 41, 23, 32], 1.0);
        let expected = scull_reference::run(&net.graph, &[&input]).unwrap();
        for backend in [1, 3].into_iter().flat_map(backends) {
            let mut execution = start(&net.graph, &backend);
            assert_eq!(execution.profile(&[&input], 1).unwrap()[0].name.contains("into bf16"), !is_read_wide);
            for (expected, found) in expected.iter().zip(execution.run(&[&input]).unwrap()) {
                assert_eq!(scull_testing::compare(expected, &found, Precision::Bf16), Ok(()));
            }
        }
    }
}

#[test]
fn a_large_dilation_takes_no_more_memory() {
    let bytes = [1, 30].map(|dilation| {
        let (mut net, x) = Network::new(0, 32);
        let y = net.conv(x, 8, [3, 1, dilation], 1);
        net.output(y);
        let options = CpuOptions { threads: Some(1), precision: Precision::Bf16 };
        let target = Target { matrix_unit: Emulated, ..InstructionSet::Portable.into() };
        let mut execution = start(&net.graph, &CpuBackend::for_target(options, target).unwrap());
        execution.run(&[&uniform(&mut net.random, &[1, 65, 65, 32], 1.0)]).unwrap();
        execution.arena_bytes()
    });
    assert!(bytes[1] < 2 * bytes[0], "{bytes:?}");
}
