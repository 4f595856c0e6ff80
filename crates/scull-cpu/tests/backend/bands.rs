//! Bands and threads change where and when lines are computed, and must never change a bit of them.

use std::ops::Range;

use scull_cpu::{CpuBackend, CpuOptions, Guard, InstructionSet, MatrixUnit, Target};
use scull_ir::{Binary, Op, PoolKind, Precision, Sampling, Unary, ValueId};

use crate::network::{Network, uniform};
use crate::{options, start};

/// A layer that keeps the image's size.
fn layer(net: &mut Network, x: ValueId, filters: usize) -> ValueId {
    let (channels, kernel) = (net.channels(x), net.pick(&[2, 3, 3, 5, 7]));
    let y = match net.random.usize(..6) {
        0 if channels == 32 => {
            let window = net.pick(&[[5, 1, 1], [3, 1, 2]]);
            net.conv(x, filters, window, 1)
        }
        0 => net.conv(x, filters, [3, 1, 1], 1),
        1 => net.conv(x, filters, [2, 1, 2], 1),
        2 => net.conv(x, filters, [1; 3], 1),
        3 => {
            let kind = net.pick(&[PoolKind::Max, PoolKind::Average]);
            let pooled = net.pool(x, kind);
            net.conv(pooled, filters, [1; 3], 1)
        }
        _ => {
            let filtered = net.conv(x, channels, [kernel, 1, 1], channels);
            let filtered = net.unary(Unary::HardSwish, filtered);
            net.conv(filtered, filters, [1; 3], 1)
        }
    };
    let activation = net.pick(&[Unary::Relu, Unary::HardSwish, Unary::Gelu]);
    net.unary(activation, y)
}

fn block(net: &mut Network, x: ValueId, may_grow: bool) -> ValueId {
    let (channels, filters) = (net.channels(x), net.pick(&[5, 16, 16, 20, 24, 32, 32, 96]));
    match net.random.usize(..8) {
        0 => {
            let inner = layer(net, x, filters);
            let y = layer(net, inner, channels);
            net.binary(Binary::Add, y, x)
        }
        1 => {
            let branches = [layer(net, x, filters), layer(net, x, 8)];
            let joined = net.graph.add(Op::Concat { axis: 3 }, &branches).unwrap();
            layer(net, joined, filters)
        }
        2 => {
            let (groups, sampling) = (net.pick(&[1, channels]), net.pick(&[Sampling::Linear, Sampling::Floor]));
            let small = net.conv(x, channels, [3, 2, 1], groups);
            let large = net.resize_like(small, x, sampling);
            net.binary(Binary::Add, large, x)
        }
        3 => net.squeeze_and_excite(x),
        4 => {
            let kernel = net.pick(&[1, 3]);
            net.conv(x, filters, [kernel, 2, 1], 1)
        }
        5 if may_grow => {
            let (kernel, stride) = net.pick(&[(2, 2), (3, 2), (3, 1), (3, 3)]);
            net.transposed(x, filters, kernel, stride)
        }
        _ => layer(net, x, filters),
    }
}

/// Those write their products straight to the output, which the shared cases are too narrow for.
#[test]
fn transposed_convolutions_of_long_lines_match_the_reference() {
    for (seed, (filters, stride)) in (0..).zip([(24, 2), (32, 3), (48, 1), (16, 4), (24, 2)]) {
        let (mut net, x) = Network::new(seed, 8);
        let inner = net.conv(x, 20, [1; 3], 1);
        let y = net.transposed(inner, filters, stride, stride);
        let activation = net.pick(&[Unary::Relu, Unary::Sigmoid]);
        let y = net.unary(activation, y);
        let y = net.conv(y, 3, [1; 3], 1);
        net.output(y);
        let shape = [net.random.usize(1..=2), net.random.usize(1..7), net.random.usize(100..260), 8];
        let input = uniform(&mut net.random, &shape, 1.0);
        let expected = scull_reference::run(&net.graph, &[&input]).unwrap();
        for set in InstructionSet::available() {
            for (threads, cache_bytes) in [(1, 400 << 10), (3, 1 << 30)] {
                let target = Target { cache_bytes, guard: Some(Guard::End), ..set.into() };
                let found =
                    start(&net.graph, &CpuBackend::for_target(options(threads), target).unwrap()).run(&[&input]);
                assert_eq!(
                    scull_testing::compare(&expected[0], &found.unwrap()[0], Precision::F32),
                    Ok(()),
                    "seed {seed} on {set}"
                );
            }
        }
    }
}

#[test]
fn random_networks_give_the_same_bits_however_they_are_cut() {
    check_networks(0..72, Precision::F32, MatrixUnit::Own);
}

/// What a band keeps by lines is otherwise striped, or written over a residual.
#[test]
fn so_do_those_in_bf16() {
    check_networks(72..96, Precision::Bf16, MatrixUnit::Emulated);
}

fn check_networks(seeds: Range<u64>, precision: Precision, matrix_unit: MatrixUnit) {
    let sets = Vec::from_iter(
        InstructionSet::available().filter(|&set| matrix_unit == MatrixUnit::Own || set == InstructionSet::Portable),
    );
    let (mut banded_steps, least) = ([0; 2], 200 * seeds.clone().count() / 72);
    for seed in seeds {
        let (mut net, mut x) = Network::new(seed, [3, 16, 32][seed as usize / 3 % 3]);
        for index in 0..4 {
            x = block(&mut net, x, index == 2);
            if index == 3 || net.random.usize(..6) == 0 {
                net.output(x);
            }
        }
        let shape = [
            net.random.usize(1..=2),
            net.random.usize(30..120),
            net.random.usize(9..40),
            net.channels(net.graph.inputs[0].value),
        ];
        let (input, set) = (uniform(&mut net.random, &shape, 1.7), sets[seed as usize % sets.len()]);
        let run = |threads, cache_bytes| {
            let guard = (cache_bytes == 64 << 10).then_some([Guard::Start, Guard::End][threads % 2]);
            start(
                &net.graph,
                &CpuBackend::for_target(
                    CpuOptions { precision, ..options(threads) },
                    Target { matrix_unit, cache_bytes, guard, ..set.into() },
                )
                .unwrap(),
            )
        };

        let whole = run(1, 1 << 30).run(&[&input]).unwrap();
        if seed < 9 {
            for (expected, actual) in scull_reference::run(&net.graph, &[&input]).unwrap().iter().zip(&whole) {
                assert_eq!(scull_testing::compare(expected, actual, Precision::F32), Ok(()), "seed {seed}");
            }
        }
        for (threads, cache) in
            [(1, 16 << 10), (1, 64 << 10), (1, 400 << 10), (2, 64 << 10), (3, 32 << 10), (7, 1 << 30)]
        {
            let mut execution = run(threads, cache);
            assert!(execution.run(&[&input]).unwrap() == whole, "seed {seed}, {threads} threads, a cache of {cache}");
            let steps = execution.profile(&[&input], 1).unwrap();
            banded_steps[usize::from(threads > 1)] += steps.iter().filter(|step| step.name.contains("band")).count();
        }
    }
    assert!(banded_steps.iter().all(|&count| count > least), "too few steps ran in bands: {banded_steps:?}");
}
