//! Products large enough for every tile, for several passes over the depth, and for Winograd's blocks.

use scull_cpu::InstructionSet;
use scull_ir::{Binary, Precision, Unary};

use crate::network::{Network, uniform};
use crate::{backend, start};

/// A convolution with a bias, a residual and a rectifier, on each of these image sizes.
fn check(channels: usize, filters: usize, window: [usize; 3], images: &[[usize; 3]]) -> Vec<String> {
    let (mut net, x) = Network::new(0, channels);
    let (y, shortcut) = (net.conv(x, filters, window, 1), net.conv(x, filters, [1, window[1], 1], 1));
    let sum = net.binary(Binary::Add, y, shortcut);
    let result = net.unary(Unary::Relu, sum);
    net.output(result);
    let backends = InstructionSet::available().flat_map(|set| [backend(set, 1), backend(set, 4)]);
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
        names.extend(executions[0].profile(&[&input], 1).unwrap().into_iter().map(|step| step.name));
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
fn deep_products_take_several_passes() {
    check(4500, 37, [1; 3], &[[1, 1, 5], [1, 3, 11]]);
    check(300, 300, [3, 2, 1], &[[1, 7, 9]]);
    check(2100, 20, [2, 1, 1], &[[1, 4, 5]]);
    check(130, 530, [1; 3], &[[2, 15, 14]]);
}

#[test]
fn winograd_on_whole_and_partial_tiles() {
    for (channels, filters) in [(16, 16), (19, 23), (96, 24), (40, 150), (256, 256)] {
        let large = if channels < 100 { [2, 27, 30] } else { [1, 14, 14] };
        let names = check(channels, filters, [3, 1, 1], &[[1, 1, 1], [3, 4, 8], [1, 5, 7], large]);
        assert!(names.iter().any(|name| name.contains("winograd")), "{names:?}");
    }
}
