//! Cropping and resizing of bytes. The pictures are noise, so a pixel that is read from the wrong place shows.

use scull_ir::{Channel, CropResize, DType, Op, ValueId};

use super::Recipe;
use crate::builder::{Builder, Fill, Size, fixed};

pub(super) const RECIPES: &[Recipe] = &[("resize", 4, resize), ("crop", 8, crop)];

fn pictures(b: &Builder, count: Size) -> ValueId {
    let side = b.in_turn(&[40, 3]);
    b.typed_input(DType::U8, &[count, b.varying(1, side), b.varying(1, 60), [3, 4, 3]], Fill::Whole(0, 255))
}

fn finish(b: &Builder, inputs: &[ValueId]) {
    let size = b.shape(b.input(&[b.varying(1, 30), b.varying(1, 70)]));
    let channel = |index| Channel { source: b.between(0..=2), gain: 0.017, offset: index as f32 - 2.1 };
    let channels = (0..b.in_turn(&[3, 1, 4, 2, 3])).map(channel).collect();
    b.output(b.node(Op::CropResize(CropResize { height: size[0], width: size[1], channels }), inputs));
}

fn resize(b: &Builder) {
    finish(b, &[pictures(b, b.batch)]);
}

/// Quads are upright, tilted, of any shape and partly outside the picture, or have no area and no finite corners.
fn crop(b: &Builder) {
    let corners = b.in_turn(&[
        Fill::Pattern(|at, _| [2.0, 1.0, 31.0, 1.0, 31.0, 12.0, 2.0, 12.0][at % 8] + (at / 8) as f64),
        Fill::Pattern(|at, _| [2.3, 1.1, 41.7, 4.9, 40.2, 17.3, 0.9, 15.6][at % 8] * (1.0 + (at / 8) as f64 / 3.0)),
        Fill::Uniform(-10.0, 70.0),
        Fill::Pattern(|at, _| [5.0, 5.0, 5.0, 1e30, f64::NAN, 7.0, 5.0, f64::NEG_INFINITY, 2.0][at * at / 40 % 9]),
    ]);
    let count = b.varying(0, 6);
    let mut inputs = vec![pictures(b, fixed(1)), b.typed_input(DType::F32, &[count, fixed(4), fixed(2)], corners)];
    if b.variant >= 4 {
        inputs.push(b.typed_input(DType::I32, &[count], Fill::Whole(-5, 60)));
    }
    finish(b, &inputs);
}
