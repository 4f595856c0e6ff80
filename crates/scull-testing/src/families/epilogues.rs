//! Every kind of elementwise tail on every operator that can take one.

use scull_ir::{Binary, DType, Mapping, NormKind, PoolKind, ReduceKind, Sampling, Unary, ValueId};

use super::Recipe;
use crate::builder::{Builder, Fill, fixed};
use crate::layers::Window;

/// Each is given a result and its channel axis.
const TAILS: [fn(&Builder, ValueId, usize) -> ValueId; 7] =
    [residual, learned_affine, per_image, per_row, cyclic, selected, crowded];

pub(super) const RECIPES: &[Recipe] = &[
    ("pointwise", 7, |b| on_image(b, |x| b.pointwise(x, width(b)))),
    ("conv", 7, |b| on_image(b, |x| b.conv(x, width(b), &Window::square(3, b.pick(&[1, 2])), 1))),
    ("wide_conv", 7, wide_conv),
    ("depthwise", 7, |b| on_image(b, |x| b.depthwise(x, &Window::square(b.pick(&[3, 5]), b.pick(&[1, 2]))))),
    ("conv_transpose", 7, |b| on_image(b, |x| b.conv_transpose(x, width(b), &Window::square(b.pick(&[2, 3]), 2), 1))),
    ("pool", 7, |b| {
        on_image(b, |x| b.pool(x, b.pick(&[PoolKind::Max, PoolKind::Average]), &Window::square(3, 2), false))
    }),
    ("resize", 7, |b| {
        on_image(b, |x| b.resize_by(x, &[2.0; 2], b.pick(&[Sampling::Floor, Sampling::Linear]), Mapping::Asymmetric));
    }),
    ("map", 7, |b| on_image(b, |x| x)),
    ("matmul", 7, |b| on_rows(b, |x| b.project(x, width(b)))),
    ("batched_matmul", 7, |b| on_rows(b, |x| computed_product(b, x))),
    ("norm", 7, |b| on_rows(b, |x| b.norm(x, b.pick(&[NormKind::Layer, NormKind::Rms])))),
    ("reduce", 7, |b| on_rows(b, |x| b.reduce(b.pick(&[ReduceKind::Mean, ReduceKind::Max]), x, 1, 2))),
    ("row_reduce", 2, |b| on_rows(b, |x| b.reduce(ReduceKind::Max, x, 3, 4))),
    ("widening", 2, widening),
];

fn width(b: &Builder) -> usize {
    b.pick(&[11, 16, 24, 37])
}

fn on_image(b: &Builder, operator: impl Fn(ValueId) -> ValueId) {
    let y = operator(b.image(width(b), 2, 12));
    b.output(b.in_turn(&TAILS)(b, y, b.channel_axis(y)));
}

fn on_rows(b: &Builder, operator: impl Fn(ValueId) -> ValueId) {
    let y = operator(b.input(&[b.batch, fixed(3), b.varying(1, 24), fixed(width(b))]));
    b.output(b.in_turn(&TAILS)(b, y, 3));
}

fn wide_conv(b: &Builder) {
    let y = b.conv(b.image(64, 4, 13), b.pick(&[32, 43]), &Window::square(3, 1), 1);
    b.output(b.in_turn(&TAILS)(b, y, b.channel_axis(y)));
}

fn computed_product(b: &Builder, x: ValueId) -> ValueId {
    let sizes = [b.batch, fixed(3), b.sizes(x)[3], fixed(width(b))];
    b.matmul(x, b.typed_input(b.float, &sizes, Fill::Uniform(-0.4, 0.4)))
}

fn residual(b: &Builder, y: ValueId, axis: usize) -> ValueId {
    if b.chance(0.5) {
        b.unary(Unary::Relu, b.add(b.shifted(y, axis), b.input_like(y)))
    } else {
        b.add(b.activated(b.shifted(y, axis)), b.input_like(y))
    }
}

/// Scalar scales and shifts on both sides of an activation, as in PP-LCNet.
fn learned_affine(b: &Builder, y: ValueId, axis: usize) -> ValueId {
    let affine =
        |x| b.add(b.mul(x, b.constant(&[1], Fill::Uniform(0.8, 1.5))), b.constant(&[1], Fill::Uniform(-0.3, 0.3)));
    affine(b.activated(affine(b.shifted(y, axis))))
}

fn per_image(b: &Builder, y: ValueId, axis: usize) -> ValueId {
    let gated = b.mul(b.shifted(y, axis), b.input_along(y, |other| other == 0 || other == axis));
    b.binary(Binary::Sub, b.input_along(y, |other| other == 0), gated)
}

fn per_row(b: &Builder, y: ValueId, axis: usize) -> ValueId {
    b.add(b.mul(y, b.input_along(y, |other| other != axis)), b.input(&[]))
}

/// Operands that repeat from image to image, or along some other axis.
fn cyclic(b: &Builder, y: ValueId, _: usize) -> ValueId {
    let (positioned, skipped) = (b.add(y, b.input_along(y, |other| other != 0)), b.between(1..=2));
    b.binary(
        Binary::Max,
        b.add(positioned, b.input_along(y, |other| other == 2)),
        b.input_along(y, |other| other != skipped),
    )
}

/// Operands of other types, and a rectifier with a slope per channel, which is continuous although it compares.
fn selected(b: &Builder, y: ValueId, axis: usize) -> ValueId {
    let rectified = b.select(b.with(Binary::Less, y, 0.0), b.scaled(y, axis), y);
    let [flags, counts] = [DType::Bool, DType::I64].map(|dtype| b.typed_input(dtype, &b.sizes(y), Fill::Whole(-1, 1)));
    b.select(flags, rectified, b.cast(counts, b.float))
}

/// More operands than an epilogue holds, some of which are views.
fn crowded(b: &Builder, y: ValueId, axis: usize) -> ValueId {
    let mut sizes = b.sizes(y);
    sizes.reverse();
    let mut sum = b.add(y, b.transpose(b.input(&sizes), &[3, 2, 1, 0]));
    let wider = b.concat(&[b.input_like(y), b.input_like(y)], axis);
    sum = b.binary(Binary::Min, sum, b.part(wider, axis, 1, b.length(y, axis)));
    for _ in 0..3 {
        sum = b.add(b.unary(Unary::Tanh, b.shifted(sum, axis)), b.input_along(y, |_| b.chance(0.6)));
    }
    b.add(sum, y)
}

/// The tail is larger than the result it reads, so it cannot be that operator's epilogue.
fn widening(b: &Builder) {
    let x = b.image(width(b), 2, 9);
    let small = if b.variant == 0 { b.pointwise(x, 1) } else { b.global_average(x) };
    b.output(b.mul(b.unary(Unary::Sigmoid, small), x));
}
