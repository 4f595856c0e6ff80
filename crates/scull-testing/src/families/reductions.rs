//! Norms, softmax and reductions.

use scull_ir::{DType, NormKind, Op, ReduceKind};

use super::Recipe;
use crate::builder::{Builder, Fill, fixed};

pub(super) const NORM: &[Recipe] = &[
    ("rows", 8, norm),
    ("large_mean", 2, large_mean),
    ("flat_rows", 1, flat_rows),
    ("groups", 2, group_norm),
    ("residual", 2, residual_norm),
    ("spelled", 4, spelled_norm),
];

pub(super) const SOFTMAX: &[Recipe] = &[
    ("rows", 7, softmax),
    ("peak", 7, softmax_peak),
    ("symbolic", 1, symbolic_softmax),
    ("inner_axis", 2, inner_softmax),
    ("extreme", 3, extreme),
];

pub(super) const REDUCE: &[Recipe] = &[
    ("axes", 10, reduce),
    ("long", 3, long),
    ("image", 3, image),
    ("product", 1, product),
    ("integers", 3, integers),
    ("arg", 4, arg),
];

pub(super) fn norm(b: &Builder) {
    let x = b.sequence(20, b.in_turn(&[120, 384, 9, 33, 768, 16, 1031, 5000]));
    let y = b.norm(x, if b.variant % 3 == 2 { NormKind::Rms } else { NormKind::Layer });
    b.output(if b.chance(0.7) { b.shifted(b.scaled(y, 2), 2) } else { y });
}

/// Whole numbers below 256 are exact in every precision, yet their mean square swamps their variance in f32.
fn large_mean(b: &Builder) {
    let x = b.typed_input(b.float, &[b.batch, b.varying(1, 9), fixed(b.in_turn(&[120, 777]))], Fill::Whole(196, 204));
    b.output(b.norm(x, NormKind::Layer));
}

/// With no variance, only epsilon keeps the result finite.
fn flat_rows(b: &Builder) {
    let fill = Fill::Pattern(|offset, width| if offset / width % 2 == 0 { (offset % 5) as f64 } else { 0.0 });
    let x = b.typed_input(b.float, &[b.varying(2, 9), fixed(64)], fill);
    b.output(b.node(Op::Norm { kind: NormKind::Layer, epsilon: 1e-5 }, &[x]));
}

/// Group and instance normalisation, whose rows have a symbolic length.
fn group_norm(b: &Builder) {
    let x = b.input(&[b.batch, fixed(12), b.varying(3, 20), b.varying(3, 20)]);
    let rows = b.merged(b.split(x, 1, b.in_turn(&[4, 12])), 2, 5);
    b.output(b.shifted(b.scaled(b.reshape(b.norm(rows, NormKind::Layer), &b.shape(x)), 1), 1));
}

fn residual_norm(b: &Builder) {
    let x = b.sequence(30, b.in_turn(&[128, 50]));
    let sum = b.add(x, b.input_like(x));
    b.output(b.layer_norm(sum));
    if b.variant == 1 {
        b.output(sum);
    }
}

fn spelled_norm(b: &Builder) {
    let (x, axis) = (b.input(&[b.batch, fixed(24), b.varying(1, 9), fixed(40)]), b.in_turn(&[3, 1]));
    b.output(b.scaled(if b.variant < 2 { b.spelled_norm(x, axis) } else { b.spelled_rms_norm(x, axis) }, axis));
}

pub(super) fn softmax(b: &Builder) {
    b.output(b.softmax(b.sequence(16, b.in_turn(&[37, 1, 2, 16, 128, 1000, 6625])), 2));
}

/// Eighths tie often. In the last cases, rows hold infinities and NaNs.
fn softmax_peak(b: &Builder) {
    let odd = Fill::Pattern(|at, columns| match (at / columns % 5, at % columns) {
        (0, _) | (1, 0..30) => f64::NEG_INFINITY,
        (2, 7) => f64::INFINITY,
        (3, 9) => f64::NAN,
        (_, column) => (column % 11) as f64,
    });
    let (columns, fill) =
        (b.in_turn(&[37, 1, 2, 1000, 6626, 44, 2100]), if b.variant < 5 { Fill::Eighths(-9.0, 9.0) } else { odd });
    let peaks =
        b.node(Op::SoftmaxPeak, &[b.typed_input(DType::F32, &[b.batch, b.varying(5, 12), fixed(columns)], fill)]);
    b.output(b.cast(b.part(peaks, 2, 0, 1), DType::I64));
    b.output(b.part(peaks, 2, 1, 1));
}

fn symbolic_softmax(b: &Builder) {
    b.output(b.softmax(b.input(&[b.varying(1, 70), b.varying(1, 300)]), 1));
}

fn inner_softmax(b: &Builder) {
    b.output(b.softmax(b.input(&[b.batch, fixed(19), b.varying(2, 14), b.varying(1, 14)]), b.in_turn(&[1, 2])));
}

/// Scores whose exponentials overflow or vanish unless the row's maximum is taken out.
fn extreme(b: &Builder) {
    let hidden = Fill::Pattern(|offset, _| if offset % 5 < 3 { f64::NEG_INFINITY } else { (offset % 7) as f64 });
    let fill = b.in_turn(&[Fill::Whole(-200, 200), Fill::Whole(-250, -240), hidden]);
    b.output(b.softmax(b.typed_input(b.float, &[b.varying(1, 12), fixed(45)], fill), 1));
}

/// Values lie on one side of zero, so a maximum or a minimum that starts from zero is wrong.
pub(super) fn reduce(b: &Builder) {
    let (first, end) = b.in_turn(&[(1, 3), (0, 1), (3, 4), (1, 2), (2, 3), (2, 4), (0, 4), (0, 2), (1, 4), (0, 3)]);
    let sizes = [b.batch, b.varying(1, 12), b.varying(1, 9), fixed(b.pick(&[3, 16, 21]))];
    let x = b.typed_input(b.float, &sizes, b.pick(&[Fill::Uniform(-2.0, -0.1), Fill::Uniform(0.1, 2.0)]));
    for kind in [ReduceKind::Sum, ReduceKind::Mean, ReduceKind::Max, ReduceKind::Min] {
        b.output(b.reduce(kind, x, first, end));
    }
}

/// Long enough to be split between workers, and for a sum kept in half precision to stall.
fn long(b: &Builder) {
    let (outer, inner) = b.in_turn(&[(1, 1), (3, 1), (1, 5)]);
    let x = b.typed_input(b.float, &[fixed(outer), b.varying(3000, 20000), fixed(inner)], Fill::Uniform(-0.5, 1.5));
    b.output(b.reduce(ReduceKind::Mean, x, 1, 2));
    b.output(b.reduce(ReduceKind::Max, x, 1, 2));
}

fn image(b: &Builder) {
    let (channels, largest) = b.in_turn(&[(96, 40), (520, 8), (7, 60)]);
    b.output(b.global_average(b.image_of(channels, &[b.varying(1, largest); 2], Fill::Uniform(-0.5, 1.5))));
}

fn product(b: &Builder) {
    let x = b.typed_input(b.float, &[b.varying(1, 6), b.varying(1, 6), fixed(7)], Fill::Uniform(0.7, 1.3));
    (0..3).for_each(|axis| b.output(b.reduce(ReduceKind::Product, x, axis, axis + 1)));
}

fn integers(b: &Builder) {
    let (dtype, bound) = b.in_turn(&[(DType::I64, 1 << 55), (DType::I32, 1 << 26), (DType::Bool, 1)]);
    let x = b.typed_input(dtype, &[b.varying(1, 6), b.varying(1, 9), fixed(5)], Fill::Whole(-bound, bound));
    let kinds = [ReduceKind::Max, ReduceKind::Min, ReduceKind::Sum, ReduceKind::Product, ReduceKind::Mean];
    for &kind in &kinds[..if dtype == DType::Bool { 2 } else { 5 }] {
        let axis = b.between(0..=2);
        b.output(b.reduce(kind, x, axis, axis + 1));
    }
}

/// The values are few, so ties are common.
fn arg(b: &Builder) {
    let (dtype, axis, width) = b.in_turn(&[(b.float, 2, 700), (b.float, 1, 9), (b.float, 2, 5), (DType::I64, 0, 6)]);
    let x = b.typed_input(dtype, &[b.varying(1, 4), b.varying(1, 20), fixed(width)], Fill::Eighths(-9.0, 9.0));
    [true, false].into_iter().for_each(|largest| b.output(b.node(Op::ArgReduce { largest, axis }, &[x])));
}
