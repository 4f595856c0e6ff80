//! Sorting, running totals and scattering. Values that decide an order are exact at every precision, and often tie.

use scull_ir::{Binary, DType, Dim, Op};

use super::Recipe;
use crate::builder::{Builder, Fill, fixed};

pub(super) const RECIPES: &[Recipe] = &[
    ("sort", 5, sort),
    ("top", 4, top),
    ("special", 2, special_values),
    ("accumulate", 8, accumulate),
    ("scatter", 10, scatter),
];

fn exact(dtype: DType) -> Fill {
    if dtype.is_float() { Fill::Eighths(-20.0, 20.0) } else { Fill::Whole(-100, 100) }
}

fn sort(b: &Builder) {
    let dtype = b.in_turn(&[DType::F32, DType::I64, DType::I32, DType::F64, DType::U8]);
    let x = b.typed_input(dtype, &[b.batch, fixed(2), b.varying(0, b.pick(&[12, 300, 2500]))], exact(dtype));
    b.output(b.node(Op::ArgSort { descending: b.chance(0.5), count: b.shape(x)[2] }, &[x]));
}

fn top(b: &Builder) {
    let (count, longest) = b.in_turn(&[(1, 50), (5, 3000), (100, 40_000), (1000, 9000)]);
    let x = b.typed_input(DType::F32, &[b.batch, b.varying(count, longest)], exact(DType::F32));
    for descending in [false, true] {
        b.output(b.node(Op::ArgSort { descending, count: count.into() }, &[x]));
    }
}

fn special_values(b: &Builder) {
    let fill = Fill::Pattern(|at, _| {
        [0.0, f64::NAN, -0.0, f64::INFINITY, -1.0, f64::NEG_INFINITY, 2.0][(at * 3 + at / 7) % 7]
    });
    let x = b.typed_input(DType::F32, &[b.batch, b.varying(9, 40)], fill);
    b.output(b.node(Op::ArgSort { descending: b.in_turn(&[false, true]), count: Dim::Fixed(9) }, &[x]));
}

fn accumulate(b: &Builder) {
    let function = b.in_turn(&[Binary::Add, Binary::Mul, Binary::Min, Binary::Max]);
    let dtype = if b.variant < 4 { DType::F32 } else { b.pick(&[DType::I64, DType::I32, DType::F64]) };
    let (fill, longest) = match function {
        Binary::Mul if dtype.is_float() => (Fill::Eighths(0.75, 1.25), 20),
        _ => (exact(dtype), b.pick(&[20, 1500])),
    };
    b.output(
        b.node(Op::Accumulate(function), &[b.typed_input(dtype, &[b.batch, fixed(3), b.varying(1, longest)], fill)]),
    );
}

/// Rows are hit several times over, or not at all.
fn scatter(b: &Builder) {
    let function = b.in_turn(&[None, Some(Binary::Add), Some(Binary::Mul), Some(Binary::Min), Some(Binary::Max)]);
    let others = [DType::I64, DType::I32, if function.is_none() { DType::Bool } else { DType::F64 }];
    let dtype = if b.variant < 5 { DType::F32 } else { b.pick(&others) };
    let fill = if dtype.is_float() { Fill::Eighths(-1.25, 1.25) } else { Fill::Whole(0, 1) };
    let (rows, columns) = (b.pick(&[7, 2000]), fixed(b.pick(&[1, 3, 64])));
    let count = b.varying(0, 3 * rows);
    let indices = b.typed_input(DType::I64, &[count], Fill::Whole(-(rows as i64), rows as i64 - 1));
    let [data, updates] = [b.varying(rows, rows + 9), count].map(|rows| b.typed_input(dtype, &[rows, columns], fill));
    b.output(b.node(Op::Scatter(function), &[data, indices, updates]));
}
