//! Quantised models. Scales are powers of two and values are small multiples of them, so all arithmetic is exact in f32
//! and no rounding can go the other way, ties included.

use scull_ir::{Binary, DType, Float8, Op, PoolKind, ReduceKind, Unary, ValueId};

use super::Recipe;
use crate::builder::{Builder, Fill, fixed};
use crate::layers::Window;

pub(super) const RECIPES: &[Recipe] = &[
    ("conversions", 8, conversions),
    ("conv", 12, conv),
    ("stem", 4, stem),
    ("float8", 8, float8),
    ("matmul", 8, matmul),
    ("extremes", 4, extremes),
    ("residual", 6, residual),
    ("separable", 2, separable),
    ("depthwise", 10, depthwise),
    ("gated", 3, gated),
    ("pooled", 4, pooled),
    ("joined", 2, joined),
    ("computed_scale", 3, computed_scale),
    ("attention", 6, attention),
];

const BYTES: [DType; 2] = [DType::U8, DType::I8];

/// Below, at and just past the widths of quads, panels and groups.
const CHANNELS: [usize; 9] = [1, 3, 4, 7, 16, 17, 40, 64, 70];

/// How a tensor is quantised.
#[derive(Clone, Copy)]
struct Grid {
    dtype: DType,
    scale: f64,
    zero: i64,
}

fn all_levels(dtype: DType) -> Fill {
    let (low, high) = dtype.levels().unwrap();
    Fill::Whole(low.into(), high.into())
}

impl Grid {
    fn random(b: &Builder, scale: f64) -> Self {
        let dtype = b.pick(&BYTES);
        Self { dtype, scale, zero: i64::from(dtype.levels().unwrap().0) + b.pick(&[0, 77, 128, 131]) }
    }

    fn convert(self, b: &Builder, op: Op, x: ValueId) -> ValueId {
        let ones = vec![1; b.rank(x)];
        let scale = b.constant(&ones, Fill::Uniform(self.scale, self.scale));
        b.node(op, &[x, scale, b.typed_constant(self.dtype, &ones, Fill::Whole(self.zero, self.zero))])
    }

    fn quantize(self, b: &Builder, x: ValueId) -> ValueId {
        self.convert(b, Op::Quantize, x)
    }

    fn dequantize(self, b: &Builder, x: ValueId) -> ValueId {
        self.convert(b, Op::Dequantize, x)
    }

    fn round(self, b: &Builder, x: ValueId) -> ValueId {
        self.dequantize(b, self.quantize(b, x))
    }
}

/// Dequantised weights, with parameters for all or for each index of `axis`. Sums of `depth` products stay near 1.
fn weights(b: &Builder, shape: &[usize], axis: usize, depth: usize) -> ValueId {
    let (dtype, mut along) = (b.pick(&BYTES), vec![1; shape.len()]);
    along[axis] = b.pick(&[1, shape[axis]]);
    let scales = b.constant(&along, Fill::Pattern(|offset, _| [1.0, 0.5, 2.0][offset % 3]));
    let scales = b.with(Binary::Mul, scales, 0.5f64.powi(7 + depth.ilog2() as i32 / 2));
    let (middle, spread) = (if dtype == DType::U8 { 128 } else { 0 }, b.pick(&[0, 9]));
    let zeros = b.typed_constant(dtype, &along, Fill::Whole(middle - spread, middle + spread));
    b.node(Op::Dequantize, &[b.typed_constant(dtype, shape, all_levels(dtype)), scales, zeros])
}

fn convolved(b: &Builder, x: ValueId, filters: usize, window: &Window, groups: usize) -> ValueId {
    let shape = b.filter_shape(filters, window, b.channels(x) / groups);
    let weights = weights(b, &shape, 0, shape[1..].iter().product());
    let y = b.spatial_node(Op::Conv(window.conv(b, x, groups)), &[x, weights]);
    b.add(y, b.along(y, b.channel_axis(y), Fill::Eighths(-1.0, 1.0)))
}

fn image(b: &Builder, channels: usize, window: &Window) -> ValueId {
    Grid::random(b, 1.0 / 32.0).round(b, b.image_of(channels, &window.sizes(b, 9), Fill::Eighths(-5.0, 5.0)))
}

/// Nothing, what fits the integer kernels' own stages, and what does not.
fn activated(b: &Builder, y: ValueId) -> ValueId {
    match b.between(0..=4) {
        0 => y,
        1 => b.unary(Unary::Relu, y),
        2 => b.with(Binary::Add, b.unary(Unary::Clip { low: -1.0, high: 1.5 }, b.with(Binary::Mul, y, -0.5)), 0.25),
        3 => b.unary(Unary::LeakyRelu { slope: 0.25 }, Grid::random(b, 1.0 / 16.0).round(b, y)),
        _ => b.binary(Binary::Max, y, b.input_along(y, |_| false)),
    }
}

/// As floats or as levels, in turn.
fn output(b: &Builder, y: ValueId) {
    let grid = Grid::random(b, 1.0 / 32.0);
    b.output(if b.variant % 3 == 2 { y } else { grid.quantize(b, y) });
}

fn conversions(b: &Builder) {
    let dtype = b.in_turn(&[DType::U8, DType::I8, DType::U16, DType::I16]);
    let sizes = [b.varying(1, 5), fixed(3), b.varying(1, 40)];
    let along = [1, if b.variant < 4 { 1 } else { 3 }, 1];
    let scales = b.typed_input(DType::F32, &along.map(fixed), Fill::Pattern(|offset, _| [0.25, 0.125, 1.0][offset]));
    let zeros = b.typed_input(dtype, &along.map(fixed), Fill::Whole(0, 127));
    b.output(b.node(Op::Quantize, &[b.typed_input(DType::F32, &sizes, Fill::Eighths(-31.0, 31.0)), scales, zeros]));
    b.output(b.node(Op::Dequantize, &[b.typed_input(dtype, &sizes, all_levels(dtype)), scales, zeros]));
}

fn conv(b: &Builder) {
    let window = match b.variant % 6 {
        0 => Window::square(1, b.pick(&[1, 2])),
        // Not wide with a stride of 1, where floats may take Winograd's inexact route.
        1 => Window::square(3, 2),
        2 => Window::square(7, 2),
        axes => Window::random(b, axes - 2),
    };
    let x = image(b, b.pick(&CHANNELS[..if window.kernel.iter().product::<usize>() > 9 { 4 } else { 7 }]), &window);
    output(b, activated(b, convolved(b, x, b.pick(&CHANNELS), &window, 1)));
}

/// A network's first convolution, with the symmetric weights that a GPU multiplies as bytes.
fn stem(b: &Builder) {
    let (window, channels) =
        (Window::square(b.in_turn(&[7, 3, 4, 5]), b.in_turn(&[2, 2, 4, 3])), b.in_turn(&[3, 1, 3, 4]));
    let levels = b.typed_constant(DType::I8, &b.filter_shape(24, &window, channels), all_levels(DType::I8));
    let weights = Grid { dtype: DType::I8, scale: 0.5f64.powi(10), zero: 0 }.dequantize(b, levels);
    let x = image(b, channels, &window);
    output(b, b.spatial_node(Op::Conv(window.conv(b, x, 1)), &[x, weights]));
}

/// Two layers in 8-bit floats. Their sums are short and of small numbers, which even Hopper's narrow accumulators hold.
fn float8(b: &Builder) {
    let format = if b.variant == 7 { Float8::E5M2 } else { Float8::E4M3 };
    let number = |x, value| b.constant(&vec![1; b.rank(x)], Fill::Uniform(value, value));
    let round = |x, scale| {
        let steps = b.unary(Unary::RoundToF8(format), b.with(Binary::Div, x, scale));
        b.node(Op::Dequantize, &[steps, number(x, scale), number(x, 0.0)])
    };
    let weights = |shape: &[usize], axis: usize| {
        let (levels, mut along) = (b.constant(shape, Fill::Whole(-2, 2)), vec![1; shape.len()]);
        along[axis] = shape[axis];
        let scales = b.constant(&along, Fill::Pattern(|offset, _| [0.25, 0.125][offset % 2]));
        b.node(Op::Dequantize, &[levels, scales, number(levels, 0.0)])
    };
    let (depth, columns) = (b.in_turn(&[3, 64, 20, 40]), b.pick(&[5, 32, 64]));
    let y = if b.variant.is_multiple_of(2) {
        let window = Window::square(3, 2);
        let x = round(b.image_of(depth, &window.sizes(b, 9), Fill::Eighths(-4.0, 4.0)), 0.5);
        b.spatial_node(Op::Conv(window.conv(b, x, 1)), &[x, weights(&b.filter_shape(columns, &window, depth), 0)])
    } else {
        let x = b.typed_input(DType::F32, &[b.batch, b.varying(1, 90), fixed(depth)], Fill::Eighths(-4.0, 4.0));
        let hidden = b.unary(Unary::Relu, b.matmul(round(x, 0.25), weights(&[depth, columns], 1)));
        b.matmul(round(hidden, 0.125), weights(&[columns, 24], 1))
    };
    b.output(y);
    // From the subnormal numbers to beyond the largest.
    let spread =
        b.constant(&[1, 5], Fill::Pattern(|offset, _| [1.0 / 65536.0, 1.0 / 256.0, 1.0, 128.0, 16384.0][offset]));
    let x = b.typed_input(DType::F32, &[b.varying(1, 40), fixed(5)], Fill::Eighths(-9.0, 9.0));
    b.output(b.binary(Binary::Div, round(b.mul(x, spread), 1.0), spread));
}

fn matmul(b: &Builder) {
    let (depth, columns) = (b.in_turn(&[1, 30, 64, 520]), b.pick(&[5, 48, 64, 150]));
    let grid = Grid::random(b, 1.0 / 64.0);
    let sizes = [b.varying(1, 3), b.varying(1, 90), fixed(depth + 3)];
    let x = grid.dequantize(b, b.part(b.typed_input(grid.dtype, &sizes, all_levels(grid.dtype)), 2, 2, depth));
    let weights = if b.chance(0.5) {
        weights(b, &[depth, columns], 1, depth)
    } else {
        b.transpose(weights(b, &[columns, depth], 0, depth), &[1, 0])
    };
    let y = b.matmul(x, weights);
    output(b, activated(b, b.add(y, b.typed_input(DType::F32, &b.sizes(y), Fill::Eighths(-2.0, 2.0)))));
}

/// The pairs of products that do not fit 16 bits.
fn extremes(b: &Builder) {
    let (weight, depth) = (b.in_turn(&[127, -128]), 256);
    let fill = if b.variant < 2 {
        Fill::Whole(255, 255)
    } else {
        Fill::Pattern(|at, _| if at % 97 < 2 { 255.0 } else { 3.0 })
    };
    let x = b.typed_input(DType::U8, &[b.varying(1, 20), fixed(depth)], fill);
    let weights = b.typed_constant(DType::I8, &[depth, 20], Fill::Whole(weight, weight));
    let [x, weights] =
        [x, weights].map(|side| Grid { dtype: b.dtype(side), scale: 1.0 / 256.0, zero: 0 }.dequantize(b, side));
    b.output(b.matmul(x, weights));
}

fn residual(b: &Builder) {
    let (channels, window) = (b.pick(&CHANNELS[3..]), Window::square(b.pick(&[1, 3]), 1));
    let x = image(b, channels, &window);
    let rounded = |y: ValueId| Grid::random(b, b.pick(&[1.0 / 16.0, 1.0 / 32.0])).round(b, y);
    let shortcut = if b.chance(0.5) { x } else { rounded(convolved(b, x, channels, &Window::square(1, 1), 1)) };
    let narrow = rounded(b.unary(Unary::Relu, convolved(b, x, 8, &window, 1)));
    let main = convolved(b, narrow, channels, &Window::square(1, 1), 1);
    output(b, b.unary(Unary::Relu, b.add(if b.variant.is_multiple_of(2) { rounded(main) } else { main }, shortcut)));
}

/// A depthwise convolution, or a grouped one in floats, between integer products.
fn separable(b: &Builder) {
    let (window, rounded) = (Window::square(3, 1), |y| Grid::random(b, 1.0 / 16.0).round(b, y));
    let wide = rounded(convolved(b, image(b, 5, &window), 24, &Window::square(1, 1), 1));
    let mixed = rounded(convolved(b, wide, 24, &window, b.in_turn(&[24, 2])));
    output(b, convolved(b, mixed, 9, &Window::square(1, 1), 1));
}

fn depthwise(b: &Builder) {
    let window = match b.variant % 5 {
        0 => Window::square(3, b.pick(&[1, 2])),
        1 => Window::square(5, b.pick(&[1, 2])),
        axes => Window::random(b, axes - 1),
    };
    // Lines of one axis are long enough for several strips.
    let (channels, longest) = (b.pick(&[3, 16, 24, 45, 64, 75]), if window.kernel.len() == 1 { 150 } else { 9 });
    let x = b.image_of(channels, &window.sizes(b, longest), Fill::Eighths(-5.0, 5.0));
    let x = Grid::random(b, 1.0 / 32.0).round(b, x);
    output(b, activated(b, convolved(b, x, channels, &window, channels)));
}

/// Hard-swish as quantisers leave it, a function of one 8-bit tensor. In turn, a second tensor joins in.
fn gated(b: &Builder) {
    let (window, rounded) = (Window::square(1, 1), |y, scale| Grid::random(b, scale).round(b, y));
    let y = rounded(convolved(b, image(b, 7, &window), b.pick(&CHANNELS), &window, 1), 1.0 / 32.0);
    let gate = rounded(b.unary(Unary::HardSigmoid { slope: 0.25, offset: 0.5 }, y), 1.0 / 128.0);
    let swish = rounded(b.mul(y, gate), 1.0 / 32.0);
    let other = if b.variant == 0 { rounded(b.input_like(y), 1.0 / 8.0) } else { gate };
    b.output(Grid::random(b, 1.0 / 16.0).quantize(b, b.add(b.with(Binary::Mul, swish, -1.5), other)));
    b.output(swish);
}

fn pooled(b: &Builder) {
    let (window, grid) = (Window::random(b, b.in_turn(&[2, 1, 3, 2])), Grid::random(b, 1.0 / 32.0));
    let x = image(b, 4, &window);
    let ones = vec![1; window.kernel.len()];
    let pointwise = Window { kernel: ones.clone(), strides: ones, ..window.clone() }.unpadded();
    let y = grid.round(b, convolved(b, x, b.pick(&CHANNELS), &pointwise, 1));
    b.output(grid.quantize(b, b.pool(y, PoolKind::Max, &window, b.chance(0.5))));
}

fn joined(b: &Builder) {
    let (window, grid) = (Window::square(3, 1), Grid::random(b, 1.0 / 16.0));
    let x = image(b, 6, &window);
    let parts = [convolved(b, x, 5, &window, 1), x, convolved(b, x, 19, &window, 1)];
    output(b, convolved(b, grid.round(b, b.concat(&parts, b.channel_axis(x))), 7, &window, 1));
}

/// Exact sums that are scaled afterwards, by a scale and a zero point that depend on the input.
fn computed_scale(b: &Builder) {
    let (depth, columns) = (b.pick(&[24, 100]), b.pick(&CHANNELS));
    let x = b.typed_input(DType::F32, &[b.varying(1, 30), fixed(depth)], Fill::Eighths(-4.0, 4.0));
    let ranges =
        b.typed_input(DType::F32, &[b.varying(1, 4), fixed(1)], Fill::Pattern(|at, _| f64::from(1 << at) / 64.0));
    let scale = b.reduce(ReduceKind::Max, ranges, 0, 2);
    let zero = b.typed_input(DType::U8, &[fixed(1); 2], Fill::Whole(90, 160));
    let one = b.typed_constant(DType::F64, &[1, 1], Fill::Whole(1, 1));
    let left = b.node(Op::Dequantize, &[b.node(Op::Quantize, &[x, scale, zero]), one, zero]);
    let [weights, zeros] =
        [[depth, columns], [1, 1]].map(|shape| b.typed_constant(DType::I8, &shape, all_levels(DType::I8)));
    let sums = b.cast(b.matmul(left, b.node(Op::Dequantize, &[weights, one, zeros])), DType::I32);
    let own = b.constant(&[1, b.pick(&[1, columns])], Fill::Uniform(0.001, 0.002));
    b.output(if b.variant == 0 { sums } else { b.mul(b.cast(sums, DType::F32), b.mul(scale, own)) });
}

/// Attention whose product, weights or both are rounded. A weight may lie near a tie, but with these seeds none does.
fn attention(b: &Builder) {
    let (head, keys) = (b.in_turn(&[16, 64, 136]), b.varying(1, 150));
    let operand = |length| {
        let x = b.typed_input(DType::F32, &[b.batch, fixed(2), length, fixed(head)], Fill::Eighths(-2.0, 2.0));
        Grid::random(b, 1.0 / 8.0).round(b, x)
    };
    let ([q, k, v], is_rounded) = ([b.varying(1, 20), keys, keys].map(operand), |part| b.variant / 2 != part);
    let mut scores = b.matmul(q, b.transpose(k, &[0, 1, 3, 2]));
    scores = b.with(Binary::Mul, if is_rounded(0) { Grid::random(b, 0.5).round(b, scores) } else { scores }, 0.125);
    if b.variant % 2 == 1 {
        scores =
            b.add(scores, b.typed_input(DType::F32, &[b.batch, fixed(1), fixed(1), keys], Fill::Uniform(-3.0, 0.0)));
    }
    let (weights, grid) = (b.softmax(scores, 3), Grid { dtype: DType::U8, scale: 0.0031, zero: 0 });
    b.output(b.matmul(if is_rounded(1) { grid.round(b, weights) } else { weights }, v));
}
