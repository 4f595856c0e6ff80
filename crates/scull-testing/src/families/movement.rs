//! Operators that move data, and the views and shared buffers that stand in for them.

use scull_ir::{Binary, DType, Dim, Op, PadMode, Range, ReduceKind, Unary, ValueId};

use super::Recipe;
use crate::builder::{Builder, Fill, fixed};
use crate::layers::Window;

pub(super) const RECIPES: &[Recipe] = &[
    ("transpose", 5, transpose),
    ("large_transpose", 2, large_transpose),
    ("slice", 5, slice),
    ("expand", 3, expand),
    ("concat_of_inputs", 4, concat_of_inputs),
    ("concat_of_producers", 6, concat_of_producers),
    ("nested_concat", 2, nested_concat),
    ("split", 2, split),
    ("pad", 6, pad),
    ("gather", 5, gather),
    ("embedding", 1, embedding),
    ("gather_elements", 3, gather_elements),
    ("iota_and_sizes", 1, iota_and_sizes),
    ("plain_outputs", 1, plain_outputs),
    ("shared_outputs", 1, shared_outputs),
    ("chain", 10, chain),
];

/// A tensor of small symbolic sizes, in element types of every width in turn.
fn data(b: &Builder, rank: usize, least: usize) -> ValueId {
    let (dtype, fill) = b.in_turn(&[
        (b.float, Fill::UNIT),
        (DType::I64, Fill::Whole(i64::MIN, i64::MAX)),
        (b.float, Fill::UNIT),
        (DType::U8, Fill::Whole(0, 255)),
        (DType::I32, Fill::Whole(i64::MIN, i64::MAX)),
    ]);
    b.typed_input(dtype, &(0..rank).map(|_| b.varying(least, least + 6)).collect::<Vec<_>>(), fill)
}

/// Every `step`th index of an axis, from whichever end `step` leads away from, after skipping `skip` if they exist.
fn stepping(b: &Builder, size: Dim, step: i64, skip: usize) -> Range {
    b.dims(|dims| {
        let skip = dims.min(size, skip.into());
        let rest = dims.sub(size, skip);
        let start = if step > 0 { skip } else { dims.sub(rest, Dim::ONE) };
        Range { start, step, length: dims.ceil_div(rest, Dim::Fixed(step.abs())) }
    })
}

fn transpose(b: &Builder) {
    let rank = b.in_turn(&[4, 3, 5, 2, 4]);
    let x = data(b, rank, 1);
    b.output(b.transpose(x, &b.permutation(rank)));
    b.output(b.transpose(b.transpose(x, &b.permutation(rank)), &b.permutation(rank)));
}

fn large_transpose(b: &Builder) {
    let x = b.input(&[b.batch, b.varying(30, 140), b.in_turn(&[b.varying(30, 140), fixed(3)])]);
    b.output(b.transpose(x, &[0, 2, 1]));
}

fn slice(b: &Builder) {
    let x = data(b, 3, 2);
    for _ in 0..3 {
        let range = |size| stepping(b, size, b.pick(&[1, 1, 2, 3, -1, -2]), b.between(0..=2));
        b.output(b.node(Op::Slice(b.shape(x).into_iter().map(range).collect()), &[x]));
    }
    b.output(b.slice(x, 2, stepping(b, b.shape(x)[2], -1, 0)));
}

/// The second axis is symbolic, and is repeated only in the feeds where it turns out to be 1.
fn expand(b: &Builder) {
    let model = b.input(&[b.varying(2, 5), [4, 7, 3], fixed(5), b.varying(1, 20)]);
    let (dtype, last) = (b.in_turn(&[b.float, DType::I64]), b.in_turn(&[fixed(1), b.sizes(model)[3], fixed(1)]));
    let x = b.typed_input(dtype, &[fixed(1), [1, 7, 1], fixed(5), last], Fill::Whole(-99, 99));
    let expanded = b.node(Op::Expand(b.shape(model)), &[x]);
    b.output(if b.variant == 2 { b.add(expanded, model) } else { expanded });
}

fn concat_of_inputs(b: &Builder) {
    let (x, axis) = (data(b, 3, 1), b.in_turn(&[2, 0, 1]));
    let mut sizes = b.sizes(x);
    sizes[axis] = [3, 0, 5];
    let y = b.typed_input(b.dtype(x), &sizes, Fill::Whole(0, 99));
    b.output(b.concat(&[x, y, x], axis));
    b.output(b.concat(&[y], axis));
}

pub(super) fn concat_of_producers(b: &Builder) {
    let x = b.image(b.pick(&[5, 16]), 1, 12);
    let axis = if b.variant < 4 { b.channel_axis(x) } else { b.in_turn(&[0, 2]) };
    let width = || if axis == b.channel_axis(x) { b.pick(&[3, 8, 16, 21]) } else { b.channels(x) };
    let parts = [
        b.finished(b.pointwise(x, width())),
        b.activated(x),
        b.finished(b.conv(x, width(), &Window::square(3, 1), 1)),
        b.depthwise(x, &Window::square(3, 1)),
        x,
    ];
    let joined = b.concat(&b.permutation(5).into_iter().map(|index| parts[index]).collect::<Vec<_>>(), axis);
    b.output(if b.chance(0.5) { joined } else { b.pointwise(joined, 8) });
    // A part that is read again must be found inside the joined buffer, and left intact.
    b.output(b.conv(b.pick(&parts), 4, &Window::square(3, 2), 1));
    if b.chance(0.4) {
        b.output(b.pick(&parts));
    }
}

/// As in a dense block, each value is part of several joins.
fn nested_concat(b: &Builder) {
    let mut x = b.pointwise(b.image(4, 1, 9), 8);
    let (first, axis) = (x, b.channel_axis(x));
    for _ in 0..3 {
        x = b.concat(&[x, b.pointwise(b.activated(x), b.in_turn(&[8, 5]))], axis);
    }
    b.output(x);
    b.output(b.concat(&[first, first], axis));
}

/// A channel split and shuffle.
fn split(b: &Builder) {
    let half = b.in_turn(&[16, 7]);
    let x = b.pointwise(b.image(6, 1, 10), 2 * half);
    let axis = b.channel_axis(x);
    let worked = b.finished(b.depthwise(b.pointwise(b.part(x, axis, half, half), half), &Window::square(3, 1)));
    let groups = b.split(b.concat(&[b.part(x, axis, 0, half), worked], axis), axis, 2);
    let mut axes: Vec<usize> = (0..5).collect();
    axes.swap(axis, axis + 1);
    b.output(b.merged(b.transpose(groups, &axes), axis, axis + 2));
}

fn pad(b: &Builder) {
    let x = data(b, b.pick(&[2, 3, 4]), 3);
    let amount = || Dim::from(b.pick(&[0, 0, 1, 2]));
    let mut pads: Vec<_> = b.shape(x).iter().map(|_| (amount(), amount())).collect();
    pads[1].1 = Dim::ONE;
    let rows = b.shape(x)[0];
    pads[0].0 = if b.chance(0.5) { b.dims(|dims| dims.floor_div(rows, Dim::Fixed(2))) } else { pads[0].0 };
    for mode in [PadMode::Constant(b.pick(&[0.0, 3.0])), PadMode::Reflect, PadMode::Edge] {
        b.output(b.node(Op::Pad { pads: pads.clone(), mode }, &[x]));
    }
}

fn gather(b: &Builder) {
    let (x, axis, index_type) = (data(b, 3, 3), b.in_turn(&[0, 1, 2]), b.pick(&[DType::I32, DType::I64]));
    let sizes: Vec<_> = (0..b.between(0..=2)).map(|_| b.varying(1, 5)).collect();
    b.output(b.node(Op::Gather { axis }, &[x, b.typed_input(index_type, &sizes, Fill::Whole(-3, 2))]));
    for shape in [&[][..], &[4]] {
        b.output(b.node(Op::Gather { axis }, &[x, b.typed_constant(index_type, shape, Fill::Whole(-3, 2))]));
    }
}

fn embedding(b: &Builder) {
    let tokens = b.typed_input(DType::I64, &[b.batch, b.varying(1, 30)], Fill::Whole(0, 299));
    let words = b.node(Op::Gather { axis: 0 }, &[b.constant(&[300, 48], Fill::UNIT), tokens]);
    let positions = b.node(Op::Iota(b.shape(tokens)[1]), &[]);
    b.output(
        b.layer_norm(b.add(words, b.node(Op::Gather { axis: 0 }, &[b.constant(&[30, 48], Fill::UNIT), positions]))),
    );
}

/// The indices are smaller than the data along the other axes.
fn gather_elements(b: &Builder) {
    let (x, axis) = (data(b, 3, 3), b.in_turn(&[2, 0, 1]));
    let mut sizes: Vec<_> = b.sizes(x).into_iter().map(|size| b.pick(&[size, size.map(|size| size - 1)])).collect();
    sizes[axis] = b.varying(1, 12);
    let indices = b.typed_input(b.pick(&[DType::I32, DType::I64]), &sizes, Fill::Whole(-3, 2));
    b.output(b.node(Op::GatherElements { axis }, &[x, indices]));
}

fn iota_and_sizes(b: &Builder) {
    let x = b.input(&[b.varying(1, 6), b.varying(1, 50)]);
    let shape = b.shape(x);
    let iota = b.node(Op::Iota(shape[1]), &[]);
    b.output(iota);
    b.output(b.add(x, b.with(Binary::Mul, b.cast(iota, b.float), 0.03125)));
    b.output(b.node(Op::Sizes(vec![shape[1], Dim::Fixed(-7), b.dims(|dims| dims.product(&shape))]), &[]));
    b.output(b.binary(Binary::Div, x, b.cast(b.node(Op::Sizes(vec![shape[0]]), &[]), b.float)));
    b.output(b.node(Op::Expand(shape), &[b.constant(&[1, 1], Fill::UNIT)]));
}

/// Outputs that no kernel computes, beside an input that nothing reads.
fn plain_outputs(b: &Builder) {
    let x = b.input(&[b.varying(1, 6), fixed(10)]);
    b.input_like(x);
    let constant = b.constant(&[3, 4], Fill::UNIT);
    [x, constant, x, b.merged(x, 0, 2), b.unary(Unary::Exp, constant)].into_iter().for_each(|value| b.output(value));
}

/// One result leaves under several names and views, and is also the last read of an operator that could run in place.
fn shared_outputs(b: &Builder) {
    let y = b.linear(b.input(&[b.varying(1, 6), fixed(10)]), 12);
    for value in [y, y, b.split(y, 1, 3), b.part(y, 1, 2, 5), b.transpose(y, &[1, 0]), b.unary(Unary::Relu, y)] {
        b.output(value);
    }
    let square = b.unary(Unary::Tanh, b.input(&[b.varying(2, 40); 2]));
    b.output(b.add(square, b.transpose(square, &[1, 0])));
}

/// Views of views, some of which can be composed and some of which need a copy.
pub(super) fn chain(b: &Builder) {
    let mut x = b.input(&[b.batch, b.varying(2, 7), fixed(6), b.varying(2, 9)]);
    for _ in 0..7 {
        let (shape, axis) = (b.shape(x), b.between(0..=b.rank(x) - 1));
        x = match b.between(0..=7) {
            0 | 1 => b.transpose(x, &b.permutation(shape.len())),
            2 => b.slice(x, axis, stepping(b, shape[axis], b.pick(&[1, 2, -1]), b.between(0..=1))),
            3 if axis > 0 => b.merged(x, axis - 1, axis + 1),
            4 if shape[axis].size().is_some_and(|size| size > 0 && size % 2 == 0) => b.split(x, axis, 2),
            5 => {
                let inserted = |size: usize| [&shape[..axis], &[size.into()], &shape[axis..]].concat();
                b.node(Op::Expand(inserted(2)), &[b.reshape(x, &inserted(1))])
            }
            6 => b.concat(&[x, b.unary(Unary::Neg, x)], axis),
            _ => b.unary(Unary::Sin, x),
        };
    }
    b.output(x);
}

/// Results that have elements although an operand has none.
pub(super) fn empty_axes(b: &Builder) {
    let depth = [0, 5, 0];
    let (x, y) = (b.input(&[b.varying(1, 6), depth]), b.input(&[depth, fixed(7)]));
    b.output(b.shifted(b.matmul(x, y), 1));
    [ReduceKind::Sum, ReduceKind::Product, ReduceKind::Max]
        .into_iter()
        .for_each(|kind| b.output(b.reduce(kind, x, 1, 2)));
    b.output(b.node(Op::Pad { pads: vec![(Dim::ONE, Dim::ONE); 2], mode: PadMode::Constant(2.0) }, &[x]));
    b.output(b.concat(&[y, b.constant(&[2, 7], Fill::UNIT)], 0));
    b.output(b.softmax(x, 1));
}
