//! Products large enough for every tile, for several passes over the depth, and for Winograd's and Strassen's blocks.

use scull_cpu::{CpuBackend, Guard, InstructionSet, MatrixUnit, Target};
use scull_ir::{Binary, Conv, DType, Dim, Graph, Op, Precision, Tensor, Unary};
use scull_testing::Strictness;

use crate::network::{Network, uniform};
use crate::{backend, guarded, options, start};

/// A convolution with a bias, a residual and a rectifier, on each of these image sizes.
fn check(channels: usize, filters: usize, window: [usize; 3], images: &[[usize; 3]]) -> Vec<String> {
    check_on(4, [channels, filters], window, images)
}

fn check_on(threads: usize, [channels, filters]: [usize; 2], window: [usize; 3], images: &[[usize; 3]]) -> Vec<String> {
    let (mut net, x) = Network::new(0, channels);
    let (y, shortcut) = (net.conv(x, filters, window, 1), net.conv(x, filters, [1, window[1], 1], 1));
    let sum = net.binary(Binary::Add, y, shortcut);
    // The rectifier runs in registers, and the product in the epilogue's program.
    let rectified = net.unary(Unary::Relu, sum);
    let result = net.binary(Binary::Mul, rectified, shortcut);
    net.output(result);
    let backends = InstructionSet::available().flat_map(|set| [guarded(set, 1, Guard::End), backend(set, threads)]);
    let mut executions: Vec<_> = backends.map(|backend| start(&net.graph, &backend)).collect();
    let mut names = Vec::new();
    for &[count, height, width] in images {
        let input = uniform(&mut net.random, &[count, height, width, channels], 1.7);
        let expected = scull_reference::run(&net.graph, &[&input]).unwrap();
        let results: Vec<_> = executions.iter_mut().map(|execution| execution.run(&[&input]).unwrap()).collect();
        for pair in results.chunks(2) {
            let outcome = scull_testing::compare(&expected[0], &pair[0][0], Precision::F32);
            assert_eq!(outcome, Ok(()), "{channels} to {filters} channels on {:?}", input.shape());
            assert!(pair[0] == pair[1], "the thread count changed the result on {:?}", input.shape());
        }
        let steps = executions.iter_mut().flat_map(|execution| execution.profile(&[&input], 1).unwrap());
        names.extend(steps.map(|step| step.name));
    }
    names
}

#[test]
fn every_tile_shape() {
    let rows: Vec<_> = (1..=17).map(|rows| [1, 1, rows]).collect();
    for filters in [1, 4, 7, 8, 12, 15, 16, 23, 32, 41, 48, 61, 64, 100] {
        check(7, filters, [1; 3], &rows);
    }
}

#[test]
fn one_row_streams_several_panels() {
    for filters in [63, 64, 72, 200, 450] {
        check(37, filters, [1; 3], &[[1, 1, 1]]);
        check(5, filters, [3, 2, 1], &[[1, 2, 2]]);
    }
}

#[test]
fn depthwise_lines_are_swept_a_few_vectors_at_a_time() {
    for (channels, window) in [(65, [3, 1, 1]), (81, [5, 1, 1]), (128, [5, 2, 1]), (150, [7, 1, 1]), (203, [3, 2, 1])] {
        let (mut net, x) = Network::new(0, channels);
        let y = net.conv(x, channels, window, channels);
        let y = if window[1] == 1 { net.binary(Binary::Add, y, x) } else { y };
        net.output(y);
        let input = uniform(&mut net.random, &[2, 5, 37, channels], 1.0);
        let expected = scull_reference::run(&net.graph, &[&input]).unwrap();
        for backend in
            InstructionSet::available().flat_map(|set| [guarded(set, 1, Guard::End), guarded(set, 3, Guard::Start)])
        {
            let found = start(&net.graph, &backend).run(&[&input]).unwrap();
            assert_eq!(scull_testing::compare(&expected[0], &found[0], Precision::F32), Ok(()), "{channels} channels");
        }
    }
}

fn has_strassen() -> bool {
    InstructionSet::available().any(|set| set == InstructionSet::Avx2)
}

#[test]
fn strassen_on_whole_and_partial_pairs() {
    let layers = [(64, 96, [1; 3]), (80, 112, [1; 3]), (96, 128, [1, 2, 1]), (16, 272, [3, 2, 1]), (48, 96, [2, 1, 2])];
    for (channels, filters, window) in layers {
        let names = check(channels, filters, window, &[[1, 1, 1], [3, 2, 2], [1, 5, 7], [2, 9, 16], [1, 1, 301]]);
        assert_eq!(names.iter().any(|name| name.contains("strassen")), has_strassen(), "{names:?}");
    }
}

/// Folded norms leave channels of very different sizes, and pruning leaves dead ones. Each filter is judged by itself.
#[test]
fn large_channels_do_not_drown_small_ones() {
    let ((mut net, x), [channels, filters, pixels]) = (Network::new(0, 64), [64, 96, 40]);
    let mut sizes = |count| (0..count).map(|_| 10f32.powi(net.random.i32(-6..=6))).collect::<Vec<_>>();
    let (by_channel, mut by_filter) = (sizes(channels), sizes(filters));
    by_filter[5] = 0.0;
    let mut scaled = |shape: &[usize], factor: &dyn Fn(usize) -> f32| {
        let mut tensor = uniform(&mut net.random, shape, 1.0);
        tensor.as_slice_mut::<f32>().unwrap().iter_mut().enumerate().for_each(|(index, x)| *x *= factor(index));
        tensor
    };
    let input = scaled(&[1, 1, pixels, channels], &|index| by_channel[index % channels]);
    let weights =
        scaled(&[filters, 1, 1, channels], &|index| by_filter[index / channels] / by_channel[index % channels]);
    let conv = Conv { strides: vec![1; 2], dilations: vec![1; 2], pads: vec![(Dim::ZERO, Dim::ZERO); 2], groups: 1 };
    let weights = net.graph.constant(weights);
    let y = net.graph.add(Op::Conv(conv), &[x, weights]).unwrap();
    net.output(y);
    let of_filter = |tensor: &Tensor, filter: usize| {
        let values: Vec<f32> = tensor.as_slice().unwrap()[filter..].iter().step_by(filters).copied().collect();
        Tensor::from_slice(&[pixels], &values).unwrap()
    };
    let expected = scull_reference::run(&net.graph, &[&input]).unwrap();
    for set in InstructionSet::available() {
        let actual = start(&net.graph, &backend(set, 1)).run(&[&input]).unwrap();
        for filter in 0..filters {
            let [expected, actual] = [&expected[0], &actual[0]].map(|tensor| of_filter(tensor, filter));
            assert_eq!(scull_testing::compare(&expected, &actual, Precision::F32), Ok(()), "filter {filter} on {set}");
        }
    }
}

#[test]
fn transposed_keys_are_read_where_they_lie() {
    let (mut graph, mut random) = (Graph::default(), fastrand::Rng::with_seed(0));
    let rows = graph.dims.symbol("rows");
    let [queries, keys] = [("q", rows), ("k", 203.into())]
        .map(|(name, count)| graph.add_input(name, DType::F32, vec![2.into(), count, 37.into()]).unwrap());
    let keys = graph.add(Op::Transpose(vec![0, 2, 1]), &[keys]).unwrap();
    let scores = graph.add(Op::MatMul, &[queries, keys]).unwrap();
    graph.add_output("y", scores);
    for (set, rows) in InstructionSet::available().flat_map(|set| [1, 3, 50].map(|rows| (set, rows))) {
        let [queries, keys] = [rows, 203].map(|count| uniform(&mut random, &[2, count, 37], 1.0));
        let expected = scull_reference::run(&graph, &[&queries, &keys]).unwrap();
        let mut execution = start(&graph, &guarded(set, 2, Guard::End));
        let found = execution.run(&[&queries, &keys]).unwrap();
        assert_eq!(scull_testing::compare(&expected[0], &found[0], Precision::F32), Ok(()));
        let steps = execution.profile(&[&queries, &keys], 1).unwrap();
        assert_eq!(Vec::from_iter(steps.iter().map(|step| &step.name[..])), ["MatMul"]);
    }
}

#[test]
fn deep_products_take_several_passes() {
    check(4500, 37, [1; 3], &[[1, 1, 5], [1, 3, 11]]);
    check(300, 300, [3, 2, 1], &[[1, 7, 9]]);
    check(2100, 20, [2, 1, 1], &[[1, 4, 5]]);
    check(130, 530, [1; 3], &[[2, 15, 14]]);
}

#[test]
fn images_smaller_than_the_kernel() {
    for (channels, filters, window) in
        [(3, 20, [5, 1, 1]), (40, 200, [3, 2, 1]), (700, 130, [3, 1, 1]), (33, 9, [3, 1, 4])]
    {
        check(channels, filters, window, &[[1, 1, 1], [1, 2, 2], [3, 1, 9], [2, 5, 1]]);
    }
}

#[test]
fn winograd_on_whole_and_partial_tiles() {
    for (channels, filters) in [(16, 16), (19, 23), (96, 24), (40, 150), (256, 256)] {
        let large = if channels < 100 { [2, 27, 30] } else { [1, 14, 14] };
        let names = check(channels, filters, [3, 1, 1], &[[1, 1, 1], [3, 4, 8], [1, 5, 7], large]);
        assert!(names.iter().any(|name| name.contains("winograd")), "{names:?}");
    }
}

#[test]
fn winograd_waits_for_a_large_image_where_they_are_usually_small() {
    let (mut net, x) = Network::new(0, 2);
    let small = net.conv(x, 70, [1, 17, 1], 1);
    let y = net.conv(small, 65, [3, 1, 1], 1);
    net.output(y);
    let backends = InstructionSet::available().map(|instruction_set| {
        let target = Target { matrix_unit: MatrixUnit::Unused, guard: Some(Guard::End), ..instruction_set.into() };
        CpuBackend::for_target(options(2), target).unwrap()
    });
    let mut executions = Vec::from_iter(backends.map(|backend| start(&net.graph, &backend)));
    for (side, is_large) in [(170, false), (200, true), (100, false), (230, true)] {
        let input = uniform(&mut net.random, &[2, side, side, 2], 1.7);
        let expected = scull_reference::run(&net.graph, &[&input]).unwrap();
        for execution in &mut executions {
            assert_eq!(
                scull_testing::compare(&expected[0], &execution.run(&[&input]).unwrap()[0], Precision::F32),
                Ok(())
            );
            assert_eq!(execution.profile(&[&input], 1).unwrap()[1].name.contains("winograd"), is_large);
        }
    }
}

#[test]
fn winograd_in_stages_for_many_threads() {
    for (sizes, window) in [([128, 128], [3, 1, 1]), ([101, 90], [3, 1, 2]), ([45, 70], [5, 1, 1])] {
        let names = check_on(40, sizes, window, &[[1, 14, 14], [2, 5, 7], [1, 9, 27]]);
        assert!(names.iter().any(|name| name.contains("winograd in stages")), "{names:?}");
    }
}

#[test]
fn winograd_on_larger_and_dilated_kernels() {
    for (channels, filters, window) in
        [(32, 32, [5, 1, 1]), (35, 33, [7, 1, 1]), (32, 40, [3, 1, 2]), (33, 32, [5, 1, 3])]
    {
        let names = check(channels, filters, window, &[[1, 1, 1], [2, 5, 7], [1, 14, 27]]);
        assert!(names.iter().any(|name| name.contains("winograd")), "{names:?}");
    }
}

/// Each row is judged alone, so a NaN, an outlier or a silence must not show in outputs that do not read it.
#[test]
fn winograd_along_one_line() {
    let mut random = fastrand::Rng::with_seed(0);
    for (round, (taps, dilation)) in [(3, 1), (5, 2), (7, 5), (11, 1), (3, 16), (9, 3)].into_iter().enumerate() {
        let (channels, filters, lines) = (random.usize(48..66), random.usize(48..86), &[3, 1][..round % 2]);
        let mut graph = Graph::default();
        let shape =
            [&[2.into()], &vec![Dim::Fixed(3); lines.len()][..], &[graph.dims.symbol("length"), channels.into()]]
                .concat();
        let x = graph.add_input("x", DType::F32, shape).unwrap();
        let weights = graph.constant(uniform(
            &mut random,
            &[&[filters], &vec![1; lines.len()][..], &[taps, channels]].concat(),
            0.2,
        ));
        let (axes, reach) = (lines.len() + 1, Dim::from(taps / 2 * dilation));
        let (dilations, pads) =
            ([1, dilation][2 - axes..].into(), [(Dim::ZERO, Dim::ZERO), (reach, reach)][2 - axes..].into());
        let y =
            graph.add(Op::Conv(Conv { strides: vec![1; axes], dilations, pads, groups: 1 }), &[x, weights]).unwrap();
        graph.add_output("y", y);
        for (length, outlier) in [(1, 1.0), (37, f32::NAN), (150, -9999.0), (450, 0.0), (203, f32::INFINITY)] {
            let mut input = uniform(&mut random, &[&[2], lines, &[length, channels]].concat(), 1.7);
            let spoilt = if outlier == 0.0 { 200 * channels } else { 1 };
            input.as_slice_mut().unwrap()[length / 3 * channels..][..spoilt].fill(outlier);
            let expected = scull_reference::run(&graph, &[&input]).unwrap();
            for backend in InstructionSet::available().flat_map(|set| [guarded(set, 1, Guard::End), backend(set, 3)]) {
                let mut execution = start(&graph, &backend);
                let outcome =
                    Strictness::Row.compare(&expected[0], &execution.run(&[&input]).unwrap()[0], Precision::F32);
                assert_eq!(outcome, Ok(()), "{taps} taps on {:?}", input.shape());
                let name = execution.profile(&[&input], 1).unwrap().remove(0).name;
                assert!(length == 1 || name.contains("winograd") || name.contains("digits"), "{name}");
            }
        }
    }
}
