//! Dense, depthwise and transposed convolutions.

use scull_ir::{Binary, Dim, Op, ValueId};

use super::Recipe;
use crate::builder::{Builder, Fill, fixed};
use crate::layers::Window;

/// Below, at and just past the widths of vectors and tiles.
const CHANNELS: [usize; 12] = [1, 3, 5, 8, 13, 16, 17, 24, 32, 40, 64, 67];

pub(super) const DENSE: &[Recipe] = &[
    ("pointwise", 5, pointwise),
    ("pointwise_deep", 2, pointwise_deep),
    ("pointwise_strided", 2, pointwise_strided),
    ("narrow", 4, narrow),
    ("wide", 4, wide),
    ("stem", 3, stem),
    ("large_image", 1, large_image),
    ("general", 9, general),
    ("same_padding", 3, same_padding),
    ("wide_padding", 2, wide_padding),
    ("grouped", 4, grouped),
    ("computed_weights", 2, |b| computed_weights(b, false, b.in_turn(&[1, 2]))),
];

pub(super) const DEPTHWISE: &[Recipe] = &[
    ("square", 10, depthwise_square),
    ("one_axis_strided", 2, depthwise_one_axis_strided),
    ("general", 6, depthwise_general),
    ("multiplier", 2, depthwise_multiplier),
    ("computed_weights", 1, |b| computed_weights(b, false, 12)),
];

pub(super) const TRANSPOSED: &[Recipe] = &[
    ("doubling", 4, transposed_doubling),
    ("overlapping", 3, transposed_overlapping),
    ("general", 9, transposed_general),
    ("computed_weights", 1, |b| computed_weights(b, true, 1)),
];

fn pointwise(b: &Builder) {
    let x = b.image(b.pick(&CHANNELS), 1, 24);
    b.output(b.finished(b.pointwise(x, b.in_turn(&[1, 16, 37, 64, 136]))));
}

fn pointwise_deep(b: &Builder) {
    let x = b.image(b.in_turn(&[512, 1099]), 1, 9);
    b.output(b.finished(b.pointwise(x, b.in_turn(&[272, 70]))));
}

fn pointwise_strided(b: &Builder) {
    let x = b.image(b.in_turn(&[64, 19]), 1, 20);
    b.output(b.finished(b.conv(x, b.pick(&CHANNELS), &Window::square(1, 2), 1)));
}

fn narrow(b: &Builder) {
    let x = b.image(b.pick(&CHANNELS[..8]), 1, 26);
    b.output(b.finished(b.conv(x, b.pick(&CHANNELS[..9]), &Window::square(3, b.in_turn(&[1, 2])), 1)));
}

fn wide(b: &Builder) {
    let (channels, filters, stride, largest) =
        b.in_turn(&[(64, 64, 1, 22), (96, 24, 1, 26), (131, 75, 1, 13), (128, 144, 2, 15)]);
    let window = Window::square(3, stride);
    let window = if b.chance(0.25) { window.unpadded() } else { window };
    b.output(b.finished(b.conv(b.image(channels, 3, largest), filters, &window, 1)));
}

fn stem(b: &Builder) {
    let (filters, window) =
        [(16, Window::square(3, 2)), (64, Window::square(7, 2)), (40, Window::square(4, 4).unpadded())][b.variant]
            .clone();
    b.output(b.finished(b.conv(b.image(3, 4, 48), filters, &window, 1)));
}

/// Enough pixels to be split between threads and into bands.
fn large_image(b: &Builder) {
    let x = b.image_of(8, &[b.varying(20, 70), b.varying(60, 150)], Fill::UNIT);
    b.output(b.finished(b.conv(x, 16, &Window::square(3, 1), 1)));
}

/// A random window over two, one or three axes, and an image that holds it.
fn windowed_image(b: &Builder, channels: usize) -> (ValueId, Window) {
    let (axes, room) = b.in_turn(&[(2, 12), (1, 70), (3, 4)]);
    let window = Window::random(b, axes);
    (b.image_of(channels, &window.sizes(b, room), Fill::UNIT), window)
}

pub(super) fn general(b: &Builder) {
    let (x, window) = windowed_image(b, b.pick(&CHANNELS[..9]));
    b.output(b.finished(b.conv(x, b.pick(&CHANNELS[..10]), &window, 1)));
}

fn same_padding(b: &Builder) {
    let window = Window { pads: None, ..Window::square(b.in_turn(&[3, 4, 5]), b.in_turn(&[2, 2, 3])) };
    b.output(b.finished(b.conv(b.image(b.pick(&CHANNELS[..8]), 1, 21), b.pick(&CHANNELS), &window, 1)));
}

/// Some windows hold nothing but padding.
fn wide_padding(b: &Builder) {
    let window = Window { pads: Some(vec![(3, 1), (1, 4)]), ..Window::square(b.in_turn(&[1, 3]), 1) };
    b.output(b.biased(b.conv(b.image(16, 1, 9), b.pick(&CHANNELS), &window, 1)));
}

fn grouped(b: &Builder) {
    let (groups, channels, filters) = b.in_turn(&[(2, 16, 32), (3, 5, 7), (8, 4, 4), (4, 6, 1)]);
    let window = Window::square(b.pick(&[1, 3, 3]), b.pick(&[1, 2]));
    b.output(b.finished(b.conv(b.image(groups * channels, 1, 16), groups * filters, &window, groups)));
}

fn computed_weights(b: &Builder, transposed: bool, groups: usize) {
    let (x, window) = (b.image(12, 2, 14), Window::square(3, b.pick(&[1, 2])));
    let sizes: Vec<_> = b.filter_shape(12, &window, 12 / groups).into_iter().map(fixed).collect();
    let (weights, conv) = (b.with(Binary::Mul, b.input(&sizes), 0.125), window.conv(b, x, groups));
    b.output(
        b.finished(b.spatial_node(if transposed { Op::ConvTranspose(conv) } else { Op::Conv(conv) }, &[x, weights])),
    );
}

fn depthwise_square(b: &Builder) {
    let (kernel, stride) = b.in_turn(&[(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)]);
    let channels = if b.variant < 5 { b.pick(&[16, 32, 48, 96]) } else { b.pick(&[2, 7, 8, 20, 35, 67]) };
    b.output(b.finished(b.depthwise(b.image(channels, 1, 27), &Window::square(kernel, stride))));
}

/// As in text recognisers, which shrink the height and keep the width.
fn depthwise_one_axis_strided(b: &Builder) {
    let strides = b.in_turn(&[[2, 1], [1, 2]]).to_vec();
    let x = b.image_of(b.pick(&[24, 64]), &[b.varying(2, 8), b.varying(5, 90)], Fill::UNIT);
    b.output(b.finished(b.depthwise(x, &Window { strides, ..Window::square(b.pick(&[3, 5]), 1) })));
}

pub(super) fn depthwise_general(b: &Builder) {
    let (x, window) = windowed_image(b, b.pick(&CHANNELS[1..]));
    let window = if b.chance(0.3) { Window { pads: None, ..window } } else { window };
    b.output(b.finished(b.depthwise(x, &window)));
}

fn depthwise_multiplier(b: &Builder) {
    let (channels, multiplier) = b.in_turn(&[(16, 2), (7, 3)]);
    let window = Window::square(3, b.pick(&[1, 2]));
    b.output(b.finished(b.conv(b.image(channels, 1, 18), channels * multiplier, &window, channels)));
}

fn transposed_doubling(b: &Builder) {
    let (channels, filters, groups) = b.in_turn(&[(24, 24, 1), (24, 1, 1), (13, 7, 1), (16, 12, 2)]);
    let y = b.conv_transpose(b.image(channels, 1, 20), filters, &Window::square(2, 2).unpadded(), groups);
    b.output(b.activated(b.batch_norm(b.biased(y))));
}

fn transposed_overlapping(b: &Builder) {
    let (kernel, pads, groups) = b.in_turn(&[(4, (1, 1), 1), (3, (1, 0), 1), (4, (1, 1), 16)]);
    let window = Window { pads: Some(vec![pads; 2]), ..Window::square(kernel, 2) };
    b.output(b.finished(b.conv_transpose(b.image(16, 1, 12), 16, &window, groups)));
}

/// Output padding makes some pads negative, and strides beyond the kernel leave gaps.
pub(super) fn transposed_general(b: &Builder) {
    let groups = b.pick(&[1, 1, 2, 3]);
    let (channels, filters) = (b.pick(&CHANNELS[..4]), groups * b.pick(&CHANNELS[..5]));
    let (x, window) = windowed_image(b, groups * channels);
    let mut conv = window.conv(b, x, groups);
    for ((_, after), &stride) in conv.pads.iter_mut().zip(&window.strides) {
        *after = b.dims(|dims| dims.sub(*after, Dim::from(b.between(0..=stride - 1))));
    }
    b.output(b.finished(b.spatial_node(Op::ConvTranspose(conv), &[x, b.filters(filters, &window, channels)])));
}
