//! Opsets before 7, and the experimental operators of that time, which ONNX Runtime still runs.

use scull_ir::{Dim, NormKind, Result, Unary, ValueId, bail, ensure};

use super::Lowering::One;
use super::call::missing;
use super::{Call, Table, network, shape};
use crate::lower::{self, Builder, term};

pub const OPERATORS: Table = &[
    ("Affine", One(|b, c| b.affine(c.input(0)?, c.float("alpha", 1.0)?, c.float("beta", 0.0)?))),
    ("Crop", One(crop)),
    ("DynamicSlice", One(shape::slice)),
    ("ImageScaler", One(scale_image)),
    ("ParametricSoftplus", One(|b, c| stretched(b, c, Unary::Softplus))),
    ("Scale", One(|b, c| b.affine(c.input(0)?, c.float("scale", 1.0)?, 0.0))),
    ("ScaledTanh", One(|b, c| stretched(b, c, Unary::Tanh))),
];

/// The first opset that broadcasts as NumPy does.
const MODERN: i64 = 7;

/// The call that a later opset would make.
pub(super) fn modernised<'a>(b: &mut Builder, c: Call<'a>) -> Result<Call<'a>> {
    if c.opset >= MODERN || !super::is_standard(&c.node.domain) {
        return Ok(c);
    }
    c.ignore(&["broadcast", "consumed_inputs", "is_test", "output_sequence"]);
    let second = match &*c.node.op_type {
        "Add" | "And" | "Div" | "Equal" | "Greater" | "Less" | "Mul" | "Or" | "Pow" | "Sub" | "Xor" => {
            let Some(axis) = c.optional_int("axis")? else { return Ok(c) };
            let rank = b.rank(c.input(0)?);
            b.align(c.input(1)?, lower::axis(axis, rank)?, rank)?
        }
        // A vector has one slope for each channel.
        "PRelu" if b.rank(c.input(1)?) == 1 && b.rank(c.input(0)?) > 1 => {
            b.align(c.input(1)?, 1, b.rank(c.input(0)?))?
        }
        "Reshape" if c.opset < 5 => {
            let sizes = c.ints("shape")?.ok_or_else(|| missing("shape"))?;
            b.shape_tensor(&lower::fixed(&sizes), scull_ir::DType::I64)?
        }
        "Tile" if c.opset < 6 => bail!(Unsupported, "it is supported from opset 6 on"),
        _ => return Ok(c),
    };
    Ok(c.with_inputs(vec![c.optional(0), Some(second)]))
}

/// `alpha * function(beta * x)`.
fn stretched(b: &mut Builder, c: &Call, function: Unary) -> Result<ValueId> {
    let [alpha, beta] = ["alpha", "beta"].map(|name| c.optional_float(name)?.ok_or_else(|| missing(name)));
    b.compute((term(c.input(0)?) * beta?).apply(function) * alpha?)
}

fn scale_image(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, biases) = (c.input(0)?, c.floats("bias")?.unwrap_or(vec![0.0]));
    let biases = b.constant(scull_ir::Tensor::from_f64(b.dtype(x), &[biases.len()], &biases)?)?;
    let scaled = b.affine(x, c.float("scale", 1.0)?, 0.0)?;
    b.scale_and_shift(scaled, 1, [None, Some(biases)])
}

/// The borders are left, top, right and bottom. `scale` is the height and width that stay.
fn crop(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (mut x, [_, _, height, width]) = (c.input(0)?, b.image_sizes(c.input(0)?)?);
    let (borders, kept) = (c.ints("border")?.unwrap_or_default(), c.ints("scale")?.unwrap_or_default());
    let [left, top, right, bottom] = lower::fixed(&borders)[..] else { bail!(Model, "expected 4 borders") };
    ensure!(matches!(kept.len(), 0 | 2), Model, "expected 2 sizes, found {}", kept.len());
    for (index, [size, before, after]) in [[height, top, bottom], [width, left, right]].into_iter().enumerate() {
        let cut = b.graph.dims.add(before, after);
        let length = kept.get(index).map_or_else(|| b.graph.dims.sub(size, cut), |&length| Dim::Fixed(length));
        x = b.take_range(x, 2 + index, before, length)?;
    }
    Ok(x)
}

/// `MeanVarianceNormalization` before opset 9, which keeps the items of a batch together.
pub(super) fn standardise(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, across) = (c.input(0)?, c.flag("across_channels", false)?);
    let axes: Vec<usize> = (0..b.rank(x)).filter(|&axis| across || axis != 1).collect();
    let [mean, variance] = network::moments(b, NormKind::Layer, x, &axes)?;
    let centred = term(x) - mean;
    b.compute(if c.flag("normalize_variance", true)? { centred / term(variance).apply(Unary::Sqrt) } else { centred })
}
