//! Products in f32 on a matrix unit: the CPU's own if it has one, and the portable emulation.

use fastrand::Rng;
use scull_compile::Backend;
use scull_cpu::MatrixUnit::{Emulated, Own};
use scull_cpu::{CpuBackend, Guard, InstructionSet, Target};
use scull_ir::{Binary, DType, Graph, Op, Precision, ReduceKind, Tensor, Unary};
use scull_testing::Strictness;

use crate::network::{Network, uniform};
use crate::{options, start};

fn backends(threads: usize) -> Vec<CpuBackend> {
    let guard = [Some(Guard::End), Some(Guard::Start), None][threads.min(3) - 1];
    // The smaller cache makes bands of small images.
    let cache_bytes = if threads == 1 { 1 << 20 } else { 200 << 10 };
    let targets = InstructionSet::available()
        .flat_map(|set| [Own, Emulated].map(|matrix_unit| Target { matrix_unit, guard, cache_bytes, ..set.into() }));
    let all = targets.map(|target| CpuBackend::for_target(options(threads), target).unwrap());
    let mut backends = Vec::from_iter(all.filter(|backend| backend.description().contains(" with ")));
    backends.dedup_by_key(|backend| backend.description());
    assert!(!backends.is_empty());
    backends
}

/// Each backend's result, and whether it took digits.
fn run(graph: &Graph, x: &Tensor, threads: usize) -> Vec<(Tensor, bool)> {
    let on = |backend: CpuBackend| {
        let mut execution = start(graph, &backend);
        let steps = execution.profile(&[x], 1).unwrap();
        (execution.run(&[x]).unwrap().remove(0), steps.iter().any(|step| step.name.contains("digits")))
    };
    backends(threads).into_iter().map(on).collect()
}

fn product(weights: &Tensor) -> Graph {
    let mut graph = Graph::default();
    let shape = vec![graph.dims.symbol("rows"), weights.shape()[0].into()];
    let operands = [graph.add_input("x", DType::F32, shape).unwrap(), graph.constant(weights.clone())];
    let y = graph.add(Op::MatMul, &operands).unwrap();
    graph.add_output("y", y);
    graph
}

/// `value` gets the row, the column and a bell-shaped number.
fn matrix(random: &mut Rng, [rows, columns]: [usize; 2], value: impl Fn(usize, usize, f32) -> f32) -> Tensor {
    let mut bell = || (0..6).map(|_| random.f32() - 0.5).sum::<f32>();
    let values = Vec::from_iter((0..rows * columns).map(|at| value(at / columns, at % columns, bell())));
    Tensor::from_slice(&[rows, columns], &values).unwrap()
}

/// For each output: its value in f64, that by plain f32, and the sum of its terms' sizes.
fn sums(x: &Tensor, weights: &Tensor) -> Vec<[f64; 3]> {
    let (&[depth, columns], values) = (weights.shape(), weights.as_slice::<f32>().unwrap()) else { unreachable!() };
    let of = |row: &[f32], column: usize| {
        row.iter().zip(values[column..].iter().step_by(columns)).fold([0.0; 3], |[exact, plain, size], (&a, &b)| {
            let term = f64::from(a) * f64::from(b);
            [exact + term, f64::from((plain + term) as f32), size + term.abs()]
        })
    };
    x.as_slice().unwrap().chunks(depth).flat_map(|row| (0..columns).map(move |column| of(row, column))).collect()
}

/// Every output must be near beside its own terms, with the same infinities and NaNs. Tells whether all backends took digits.
#[track_caller]
fn check_each_output(x: &Tensor, weights: &Tensor) -> bool {
    let (expected, results) = (sums(x, weights), run(&product(weights), x, 2));
    for (result, _) in &results {
        for (at, (&[exact, plain, size], found)) in expected.iter().zip(result.to_f64()).enumerate() {
            let is_same = found == plain || (found.is_nan() && plain.is_nan());
            let is_near = plain.is_finite() && (found - exact).abs() <= 1e-5 * size;
            assert!(is_same || is_near, "output {at} is {found}, not {exact}");
        }
    }
    results.iter().all(|&(_, in_digits)| in_digits)
}

#[test]
fn the_shared_cases_pass() {
    for backend in backends(2) {
        println!("{}", backend.description());
        for family in ["conv", "matmul", "epilogues", "blocks", "empty", "exact", "outliers"] {
            scull_testing::check_family(family, 0..1, &backend, Precision::F32, &[]);
        }
    }
}

#[test]
fn random_layers_with_outliers_are_right_on_any_number_of_threads() {
    let mut random = Rng::with_seed(0);
    for seed in 0..18 {
        let window = [[1; 3], [3, 2, 1], [1, 2, 1], [2, 1, 2], [1; 3]][seed % 5];
        let channels =
            if window[0] == 1 { random.usize(170..420) } else { random.usize(21..70) + 40 * (3 - window[0]) };
        let (mut net, x) = Network::new(seed as u64, channels);
        let filters = random.usize(110..300);
        let y = net.conv(x, filters, window, 1);
        let clip = Unary::Clip { low: -1.0, high: 6.0 };
        let y = net.unary(if seed < 16 { [Unary::Relu, Unary::HardSwish, Unary::Gelu][seed % 3] } else { clip }, y);
        let z = net.conv(y, filters, [1; 3], 1);
        let z = net.binary(Binary::Add, z, y);
        let z = if seed < 14 { z } else { net.unary([Unary::Relu, clip][seed % 2], z) };
        net.output(z);
        let most = [2, 8, 19][seed % 3];
        let mut x = uniform(&mut random, &[1 + seed % 2, most, most - seed / 3 % 2, channels], 1.7);
        let values = x.as_slice_mut::<f32>().unwrap();
        [f32::NAN, -9999.0, 1e30][..seed % 4].iter().for_each(|&own| values[random.usize(..values.len())] = own);
        let expected = scull_reference::run(&net.graph, &[&x]).unwrap();
        let bits = |tensor: &Tensor| Vec::from_iter(tensor.to_f64().into_iter().map(|x| (!x.is_nan()).then_some(x)));
        for ((alone, in_digits), (shared, _)) in run(&net.graph, &x, 1).iter().zip(run(&net.graph, &x, 2 + seed % 7)) {
            assert_eq!(Strictness::Row.compare(&expected[0], alone, Precision::F32), Ok(()), "{}", net.graph);
            assert!(*in_digits && bits(alone) == bits(&shared), "{}", net.graph);
        }
    }
}

/// The deeper of these take the plain product several passes, for their rows in doubt.
#[test]
fn a_product_writes_over_its_residual_unless_that_is_read_again() {
    let mut random = Rng::with_seed(0);
    for (depth, is_read_again) in [(200, false), (200, true), (4500, false)] {
        let (rows, columns) = (random.usize(20..50), random.usize(130..200));
        let mut graph = product(&matrix(&mut random, [depth, columns], |_, _, x| x));
        let (x, residual) = (graph.inputs[0].value, graph.outputs.remove(0).value);
        let residual = graph.unary(Unary::Relu, residual).unwrap();
        let weights = graph.constant(matrix(&mut random, [depth, columns], |_, _, x| x));
        let y = graph.add(Op::MatMul, &[x, weights]).unwrap();
        let y = graph.binary(Binary::Add, y, residual).unwrap();
        for value in [y, residual].into_iter().take(1 + usize::from(is_read_again)) {
            let z = graph.add(Op::Reduce { kind: ReduceKind::Max, first: 1, end: 2 }, &[value]).unwrap();
            graph.add_output(&format!("y{}", graph.outputs.len()), z);
        }
        let x = matrix(&mut random, [rows, depth], |row, k, x| if row % 3 == 0 && k == row { 1e5 * x } else { x });
        let expected = scull_reference::run(&graph, &[&x]).unwrap();
        for backend in [1, 3].into_iter().flat_map(backends) {
            let mut execution = start(&graph, &backend);
            for (expected, found) in expected.iter().zip(execution.run(&[&x]).unwrap()) {
                assert_eq!(Strictness::Row.compare(expected, &found, Precision::F32), Ok(()), "{graph}");
            }
            assert_eq!(execution.packing().arena_bytes >= 8 * rows * columns, is_read_again);
        }
    }
}

#[test]
fn the_error_is_at_most_four_times_that_of_plain_f32() {
    let inputs: [fn(usize, usize, f32) -> f32; 4] =
        [|_, _, x| x, |_, _, x| x.max(0.0), |_, _, x| x * x * x, |row, k, x| if k % 61 == row { 40.0 * x } else { x }];
    let mut random = Rng::with_seed(0);
    for (depth, input) in [128, 240, 3000].into_iter().flat_map(|depth| inputs.map(|input| (depth, input))) {
        let weights = matrix(&mut random, [depth, 256], |_, _, x| x * (1.0 + x.abs()));
        let x = matrix(&mut random, [20, depth], input);
        let expected = sums(&x, &weights);
        let plain: f64 = expected.iter().map(|[exact, plain, _]| (plain - exact).powi(2)).sum();
        for (result, in_digits) in run(&product(&weights), &x, 3) {
            let error: f64 = expected.iter().zip(result.to_f64()).map(|(own, found)| (found - own[0]).powi(2)).sum();
            assert!(in_digits && error <= 16.0 * plain, "{} times at a depth of {depth}", (error / plain).sqrt());
        }
    }
}

/// Each such value meets weights of every size, down to those that have no digits at all.
#[test]
fn rows_in_doubt_keep_every_weight() {
    let mut random = Rng::with_seed(0);
    let tiny = |k: usize, column: usize| if k == 7 && column < 36 { 0.1f32.powi(column as i32) } else { 1.0 };
    let weights = matrix(&mut random, [200, 210], |k, column, x| x * tiny(k, column));
    let specials = [f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 1e4, -1e30, f32::MAX];
    let x = matrix(&mut random, [40, 200], |row, k, x| match (row / 2, k) {
        (0..6, 7) if row % 2 == 0 => specials[row / 2],
        (6, _) => f32::from(k == 7),
        (7, _) => 0.0,
        (8.., _) => x * 10f32.powi(3 * row as i32 - 81),
        _ => x,
    });
    assert!(check_each_output(&x, &weights));
}

#[test]
fn large_channels_do_not_drown_small_ones() {
    let mut random = Rng::with_seed(0);
    let size = |index: usize| 10f32.powi((index * 7 % 13) as i32 - 6);
    let x = matrix(&mut random, [20, 192], |_, k, x| x * size(k));
    let weights = matrix(&mut random, [192, 200], |k, column, x| x * size(column) / size(k) / 100.0);
    assert!(check_each_output(&x, &weights));

    // A dead filter's weights are noise, which takes no account of the channels' sizes.
    let x = matrix(&mut random, [20, 192], |row, k, x| if k < row { 1e6 * x } else { x });
    let weights = matrix(&mut random, [192, 200], |k, column, x| match (k, column) {
        (_, 5) => 1e-20 * x,
        (..12, _) => 1e-6 * x,
        _ => x,
    });
    assert!(check_each_output(&x, &weights));
}

/// Some outputs pass over the large inputs, and rest on the small ones alone. With many such, the layer takes no digits.
#[test]
fn large_inputs_do_not_reach_outputs_that_pass_over_them() {
    let mut random = Rng::with_seed(0);
    for (large, faint, outputs) in
        [(2, 0.0, 9), (3, 1e-5, 2), (9, 1e-5, 9), (30, 1e-4, 1), (191, 1e-7, 20), (9, 0.0, 40), (96, 1e-7, 100)]
    {
        let x = matrix(&mut random, [20, 192], |_, k, x| if k < large { 1e6 * x } else { x });
        let is_faint = |k: usize, column: usize| k < large && column * 7 % 200 < outputs;
        let weights = matrix(&mut random, [192, 200], |k, column, x| if is_faint(k, column) { faint * x } else { x });
        assert_eq!(check_each_output(&x, &weights), outputs <= 20);
    }
}

#[test]
fn a_column_that_copies_an_input_gets_the_whole_epilogue() {
    let mut random = Rng::with_seed(0);
    let mut graph = product(&matrix(&mut random, [190, 190], |k, column, x| match column % 30 {
        7 => f32::from(k == column),
        _ => x / 8.0,
    }));
    let terms = [graph.constant(uniform(&mut random, &[190], 1.0)), graph.inputs[0].value];
    let y = graph.outputs.remove(0).value;
    let y = terms.into_iter().fold(y, |sum, term| graph.binary(Binary::Add, sum, term).unwrap());
    let y = graph.unary(Unary::HardSwish, y).unwrap();
    graph.add_output("y", y);
    let x = uniform(&mut random, &[70, 190], 2.0);
    let expected = scull_reference::run(&graph, &[&x]).unwrap();
    for (result, in_digits) in [1, 5].into_iter().flat_map(|threads| run(&graph, &x, threads)) {
        assert_eq!((Strictness::Row.compare(&expected[0], &result, Precision::F32), in_digits), (Ok(()), true));
    }
}
