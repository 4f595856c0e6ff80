//! Box suppression and region pooling. Coordinates and scores are exact at every precision.

use scull_ir::{Binary, DType, Nms, Op, RegionPool, Tensor, Unary, ValueId};

use super::Recipe;
use crate::builder::{Builder, Fill, Size, fixed};

pub(super) const RECIPES: &[Recipe] =
    &[("suppress", 8, suppress), ("polygons", 3, polygons), ("region_pool", 4, region_pool)];

/// Boxes along a new last axis, of which some have no area or are inside out.
fn boxes(b: &Builder, sizes: &[Size], corners: Fill, extents: Fill) -> ValueId {
    let [start, extent] =
        [corners, extents].map(|fill| b.typed_input(DType::F32, &[sizes, &[fixed(2)]].concat(), fill));
    b.concat(&[start, b.binary(Binary::Add, start, extent)], sizes.len())
}

/// No ratio of small whole areas is within rounding of these overlap thresholds, however they decay.
fn suppress(b: &Builder) {
    let (length, classes) = (b.varying(0, b.in_turn(&[30, 1500])), fixed(b.pick(&[1, 5])));
    let corners = boxes(b, &[b.batch, length], Fill::Whole(0, b.pick(&[4, 20])), Fill::Whole(-1, 8));
    let scores = b.typed_input(DType::F32, &[b.batch, classes, length], Fill::Eighths(-4.0, 28.0));
    let pair = [Fill::Pattern(|at, _| [-9.0, 0.3127][at]), Fill::Pattern(|at, _| [12.0, 0.7319][at])];
    let all = b.shape(scores)[2];
    let suppress = Nms {
        candidates: b.pick(&[all, 10.into(), 400.into()]),
        count: b.pick(&[all, 7.into(), 100.into()]),
        margin: b.pick(&[0.0, 1.0]),
        decay: b.pick(&[1.0, 0.875]),
        drop_degenerate: b.variant % 4 < 2,
    };
    b.output(b.node(Op::Nms(suppress), &[corners, scores, b.typed_constant(DType::F64, &[2], b.pick(&pair))]));
}

/// Each corner stays in its own part of the turn, so no edges cross. Some polygons are not convex, and half are mirrored.
fn polygons(b: &Builder) {
    let outlines: [&[f32]; 3] = [
        &[0., 0., 6., 0., 6., 6., 0., 6.],
        &[0., 0., 9., 0., 0., 9.],
        &[0., 0., 5., 3., 10., 0., 7., 5., 10., 10., 5., 7., 0., 10., 3., 5.],
    ];
    let (outline, length) = (b.in_turn(&outlines), b.varying(0, 300));
    let corners = outline.len() / 2;
    let part =
        |sizes: [usize; 2], fill| b.typed_input(DType::F32, &[b.batch, length, fixed(sizes[0]), fixed(sizes[1])], fill);
    let outline = b.given(Tensor::from_slice(&[1, 1, corners, 2], outline).unwrap());
    let shaken = b.binary(Binary::Add, part([corners, 2], Fill::Eighths(0.0, 1.0)), outline);
    let mirrors = b.unary(Unary::Sign, b.with(Binary::Sub, part([1, 2], Fill::Whole(0, 1)), 0.5));
    let placed = b.binary(Binary::Add, b.binary(Binary::Mul, shaken, mirrors), part([1, 2], Fill::Whole(-15, 15)));
    let scores = b.typed_input(DType::F32, &[b.batch, fixed(2), length], Fill::Eighths(-4.0, 28.0));
    let all = b.shape(scores)[2];
    let suppress = Nms { candidates: all, count: all, margin: 1.0, decay: 1.0, drop_degenerate: true };
    let thresholds = b.given(Tensor::from_slice(&[2], &[0f64, 0.212_71]).unwrap());
    b.output(b.node(Op::Nms(suppress), &[b.merged(placed, 2, 4), scores, thresholds]));
}

/// Regions reach outside the image. They start on odd eighths and have whole extents, which keeps samples off the
/// edges, where the result jumps.
fn region_pool(b: &Builder) {
    let x = b.input(&[fixed(2), b.varying(1, 14), b.varying(1, 14), fixed(b.pick(&[1, 6, 40]))]);
    let count = b.varying(0, 12);
    let regions = b.with(Binary::Add, boxes(b, &[count], Fill::Whole(-4, 10), Fill::Whole(0, 12)), 0.125);
    let images = b.typed_input(DType::I64, &[count], Fill::Whole(-2, 1));
    let pool = RegionPool { height: b.pick(&[1, 3, 7]), width: b.pick(&[1, 3, 7]), samples: b.in_turn(&[0, 1, 0, 2]) };
    b.output(b.node(Op::RegionPool(pool), &[x, regions, images]));
}
