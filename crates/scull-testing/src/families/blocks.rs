//! The blocks of real models. In every other case, some intermediate results are outputs too.

use scull_ir::{Dim, PoolKind, Range, Unary, ValueId};

use super::Recipe;
use crate::builder::{Builder, Fill};
use crate::layers::Window;

pub(super) const RECIPES: &[Recipe] = &[
    ("inverted_residual", 6, inverted_residual),
    ("separable_stack", 4, separable_stack),
    ("squeeze_and_excite", 4, squeeze_and_excite),
    ("pyramid", 2, pyramid),
    ("detection_head", 2, detection_head),
    ("bottleneck", 4, bottleneck),
    ("widening_bottleneck", 4, widening_bottleneck),
    ("transformer", 4, transformer),
    ("one_token", 4, one_token),
    ("recognition_head", 2, recognition_head),
    ("classifier", 2, classifier),
];

fn tapped(b: &Builder, x: ValueId) -> ValueId {
    if b.variant % 2 == 1 && b.chance(0.4) {
        b.output(x);
    }
    x
}

fn normalised(b: &Builder, x: ValueId, activation: Unary) -> ValueId {
    tapped(b, b.unary(activation, tapped(b, b.batch_norm(x))))
}

fn inverted_residual(b: &Builder) {
    let (channels, kernel, stride) = b.in_turn(&[(16, 3, 1), (24, 5, 2), (10, 5, 1)]);
    let (x, activation) = (b.image(channels, 2, 26), b.pick(&[Unary::Relu, Unary::HardSwish, Unary::Swish]));
    let expanded = normalised(b, b.pointwise(x, 3 * channels), activation);
    let mut filtered = normalised(b, b.depthwise(expanded, &Window::square(kernel, stride)), activation);
    if b.chance(0.4) {
        filtered = b.squeeze_and_excite(filtered);
    }
    let y = b.batch_norm(b.pointwise(filtered, channels));
    b.output(if stride == 1 { b.add(x, y) } else { y });
}

/// Tall enough for a backend that runs several layers by bands of rows to need many bands.
fn separable_stack(b: &Builder) {
    let mut x = normalised(b, b.conv(b.image(3, 9, 110), 16, &Window::square(3, 2), 1), Unary::HardSwish);
    for filters in [32, b.pick(&[24, 48, 21])] {
        let window = Window::square(b.pick(&[3, 5]), b.pick(&[1, 1, 2]));
        x = tapped(b, b.batch_norm(b.spelled_hard_swish(b.biased(b.depthwise(x, &window)))));
        x = tapped(b, b.batch_norm(b.spelled_hard_swish(b.biased(b.pointwise(x, filters)))));
    }
    b.output(x);
}

fn squeeze_and_excite(b: &Builder) {
    let x = b.pointwise(b.image(12, 1, 20), b.in_turn(&[96, 24, 19]));
    let x = tapped(b, if b.variant < 2 { x } else { b.finished(x) });
    let gated = b.squeeze_and_excite(x);
    b.output(if b.variant.is_multiple_of(3) { b.add(x, gated) } else { b.pointwise(gated, 16) });
}

/// The levels are separate inputs, so their sizes agree only at run time.
fn pyramid(b: &Builder) {
    let (height, width) = (b.varying(1, 4), b.varying(1, 6));
    let (mut above, mut levels) = (None, Vec::new());
    for (factor, channels) in [(1, 40), (2, 18), (4, 12)] {
        let sizes = [height, width].map(|size| size.map(|size| size * factor));
        let lateral = b.pointwise(b.image_of(channels, &sizes, Fill::UNIT), 32);
        let lateral = b.add(lateral, b.squeeze_and_excite(lateral));
        let merged = tapped(b, above.map_or(lateral, |above| b.add(lateral, b.upsample(above, 2.0))));
        let level = tapped(b, b.conv(merged, 8, &Window::square(3, 1), 1));
        levels.push(if factor == 4 { level } else { b.upsample(level, (4 / factor) as f32) });
        above = Some(merged);
    }
    b.output(b.concat(&levels, b.channel_axis(levels[0])));
}

fn detection_head(b: &Builder) {
    let doubling = Window::square(2, 2).unpadded();
    let x = normalised(b, b.conv(b.image(32, 1, 16), 24, &Window::square(3, 1), 1), Unary::Relu);
    let x = normalised(b, b.biased(b.conv_transpose(x, 24, &doubling, 1)), Unary::Relu);
    b.output(b.unary(Unary::Sigmoid, b.biased(b.conv_transpose(x, 1, &doubling, 1))));
}

fn bottleneck(b: &Builder) {
    let (x, stride) = (b.unary(Unary::Relu, b.image(64, 1, 15)), 1 + b.variant / 2);
    let y = normalised(b, b.pointwise(x, 32), Unary::Relu);
    let y = normalised(b, b.conv(y, 32, &Window::square(3, stride), 1), Unary::Relu);
    let shortcut = if stride == 1 { x } else { b.batch_norm(b.conv(x, 64, &Window::square(1, 2), 1)) };
    b.output(b.unary(Unary::Relu, b.add(tapped(b, b.batch_norm(b.pointwise(y, 64))), shortcut)));
}

/// The shortcut is a product too.
fn widening_bottleneck(b: &Builder) {
    let (x, filters) = (b.unary(Unary::Relu, b.image(b.in_turn(&[16, 32]), 1, 15)), b.pick(&[96, 104, 128]));
    let y = normalised(b, b.conv(x, 16, &Window::square(3, 1), 1), Unary::Relu);
    let [y, shortcut] = [y, x].map(|x| b.batch_norm(b.pointwise(x, filters)));
    b.output(b.unary(Unary::Relu, b.add(tapped(b, y), shortcut)));
}

fn transformer_layer(b: &Builder, x: ValueId, heads: usize, norm_first: bool) -> ValueId {
    let width = b.length(x, 2);
    let sublayer = |x, layer: &dyn Fn(ValueId) -> ValueId| {
        tapped(b, if norm_first { b.add(x, layer(b.layer_norm(x))) } else { b.layer_norm(b.add(x, layer(x))) })
    };
    let x = sublayer(x, &|x| b.self_attention(x, heads, width / heads));
    sublayer(x, &|x| b.linear(b.spelled_activation(tapped(b, b.linear(x, 2 * width))), width))
}

fn transformer(b: &Builder) {
    let (heads, size) = b.in_turn(&[(2, 32), (4, 15), (1, 64)]);
    b.output(transformer_layer(b, b.sequence(40, heads * size), heads, b.variant < 2));
}

fn one_token(b: &Builder) {
    let (heads, size) = b.in_turn(&[(2, 32), (4, 15), (1, 64)]);
    let y = transformer_layer(b, b.sequence(40, heads * size), heads, b.variant < 2);
    let start = if b.chance(0.5) {
        Dim::ZERO
    } else {
        {
            let length = b.shape(y)[1];
            b.dims(|dims| dims.sub(length, Dim::ONE))
        }
    };
    b.output(b.linear(b.slice(y, 1, Range { start, step: 1, length: Dim::ONE }), 10));
}

/// An image one pixel high becomes a sequence, and then a distribution over characters.
fn recognition_head(b: &Builder) {
    let x = b.image_of(16, &[[2; 3], b.varying(4, 60)], Fill::UNIT);
    let x = b.pool(x, PoolKind::Average, &Window::square(2, 2).unpadded(), false);
    let x = normalised(b, b.pointwise(x, 30), Unary::Swish);
    let tokens = if b.planar { b.transpose(b.merged(x, 2, 4), &[0, 2, 1]) } else { b.merged(x, 1, 3) };
    b.output(b.softmax(tapped(b, b.linear(b.layer_norm(transformer_layer(b, tokens, 2, true)), 97)), 2));
}

pub(super) fn classifier(b: &Builder) {
    let x = normalised(b, b.conv(b.image(3, 5, 24), 16, &Window::square(3, 2), 1), Unary::Relu);
    let x = b.global_average(b.pool(x, PoolKind::Max, &Window::square(3, 2), false));
    let scores = b.linear(b.reshape(x, &[b.shape(x)[0], Dim::from(16)]), 10);
    b.output(b.concat(&[b.softmax(scores, 1), scores], 1));
}
