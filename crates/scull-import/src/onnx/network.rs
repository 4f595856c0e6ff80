//! Products, norms and softmax.

use scull_ir::{Binary, DType, Dim, NormKind, ReduceKind, Relation, Result, Unary, ValueId, bail, ensure};

use super::Lowering::{Many, One};
use super::{Call, Table, early, sparse};
use crate::lower::{self, Builder};

pub const OPERATORS: Table = &[
    ("BatchNormalization", One(batch_norm)),
    ("Dropout", Many(dropout)),
    ("Einsum", One(|b, c| b.einsum(c.text("equation", "")?, &c.inputs(0)?))),
    ("Gemm", One(gemm)),
    ("GroupNormalization", One(group_norm)),
    ("GroupedMatMul", One(grouped_matmul)),
    ("Hardmax", One(|b, c| softmax(b, c, hardmax))),
    ("InstanceNormalization", One(instance_norm)),
    ("LRN", One(local_response_norm)),
    ("LayerNormalization", Many(|b, c| layer_norm(b, c, NormKind::Layer))),
    ("LogSoftmax", One(|b, c| softmax(b, c, Builder::log_softmax))),
    ("LpNormalization", One(unit_vectors)),
    (
        "MatMul",
        One(|b, c| super::blocks::dequantized_product(b, c)?.map_or_else(|| sparse::product(b, c, [false; 2]), Ok)),
    ),
    ("MeanVarianceNormalization", One(|b, c| if c.opset < 9 { early::standardise(b, c) } else { standardise(b, c) })),
    ("RMSNormalization", Many(|b, c| layer_norm(b, c, NormKind::Rms))),
    ("Softmax", One(|b, c| softmax(b, c, Builder::softmax))),
];

pub(super) fn gemm(b: &mut Builder, c: &Call) -> Result<ValueId> {
    ensure!(b.rank(c.input(1)?) == 2, Model, "the second operand must be a matrix");
    let (product, beta) =
        (sparse::product(b, c, [c.flag("transA", false)?, c.flag("transB", false)?])?, c.float("beta", 1.0)?);
    let product = b.affine(product, c.float("alpha", 1.0)?, 0.0)?;
    let Some(bias) = c.optional(2).filter(|_| beta != 0.0) else { return Ok(product) };
    let bias = b.affine(bias, beta, 0.0)?;
    b.binary(Binary::Add, product, bias)
}

/// Multiplies every row by every group, in one product, and then picks.
fn grouped_matmul(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, weights) = (c.input(0)?, b.matrix_transposed(c.input(1)?, c.flag("transB", false)?)?);
    let (&[rows, _], &[groups, _, columns]) = (&b.shape(x)[..], &b.shape(weights)[..]) else {
        bail!(Model, "expected an input of rank 2 and weights of rank 3");
    };
    let weights = b.move_axis(weights, 1, 0)?;
    let weights = b.as_matrix(weights, 1)?;
    let products = b.matmul(x, weights)?;
    let products = b.reshape(products, vec![rows, groups, columns])?;
    let (products, chosen) = (b.scale_and_shift(products, 1, [None, c.optional(3)])?, b.unsqueeze(c.input(2)?, &[-1])?);
    b.gather_nd(products, chosen, 1)
}

fn dropout(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    c.ignore(&["ratio", "seed"]);
    if let Some(training) = c.optional(2) {
        let training = b.size(training)?;
        ensure!(training != Dim::ONE, Unsupported, "training mode is not supported");
        b.graph.require(training, Relation::Equal, Dim::ZERO, "'training_mode' and the only mode that is supported")?;
    }
    let x = c.input(0)?;
    let kept = b.scalar(if c.opset < 10 { b.dtype(x) } else { DType::Bool }, 1.0)?;
    Ok(vec![x, b.fill(kept, b.shape(x))?])
}

/// Takes a tensor and an axis.
type Normalise = fn(&mut Builder, ValueId, usize) -> Result<ValueId>;

fn softmax(b: &mut Builder, c: &Call, lower: Normalise) -> Result<ValueId> {
    let x = c.input(0)?;
    if c.opset >= 13 { lower(b, x, c.axis(b, -1)?) } else { over_last_axes(b, x, c.axis(b, 1)?, lower) }
}

/// Before opset 13 the axes from `axis` on count as one.
pub(super) fn over_last_axes(b: &mut Builder, x: ValueId, axis: usize, lower: Normalise) -> Result<ValueId> {
    let shape = b.shape(x);
    let rows = b.flatten(x, axis, shape.len())?;
    let rows = lower(b, rows, axis)?;
    b.reshape(rows, shape)
}

fn hardmax(b: &mut Builder, x: ValueId, axis: usize) -> Result<ValueId> {
    let peaks = b.arg_reduce(x, true, axis, false)?;
    let hot = b.one_hot(peaks, b.shape(x)[axis], axis)?;
    b.cast(hot, b.dtype(x))
}

fn batch_norm(b: &mut Builder, c: &Call) -> Result<ValueId> {
    c.ignore(&["momentum"]);
    c.expect_int("training_mode", 0)?;
    c.expect_int("spatial", 1)?;
    let (x, statistics, affine) = (c.input(0)?, [c.input(3)?, c.input(4)?], [Some(c.input(1)?), Some(c.input(2)?)]);
    b.batch_norm(x, usize::from(b.rank(x) > 1), statistics, affine, c.float("epsilon", 1e-5)?)
}

/// The mean over the axes, and that of the squared distances from it. An RMS norm takes its mean as 0.
pub(super) fn moments(b: &mut Builder, kind: NormKind, x: ValueId, axes: &[usize]) -> Result<[ValueId; 2]> {
    let mean =
        if kind == NormKind::Layer { b.reduce(ReduceKind::Mean, x, axes, true)? } else { b.scalar(b.dtype(x), 0.0)? };
    let centred = b.binary(Binary::Sub, x, mean)?;
    let squares = b.binary(Binary::Mul, centred, centred)?;
    Ok([mean, b.reduce(ReduceKind::Mean, squares, axes, true)?])
}

/// What a norm over the axes from `axis` on subtracts, and what it then multiplies by.
pub(super) fn statistics(
    b: &mut Builder,
    kind: NormKind,
    x: ValueId,
    axis: usize,
    epsilon: f64,
) -> Result<[ValueId; 2]> {
    let [mean, variance] = moments(b, kind, x, &(axis..b.rank(x)).collect::<Vec<_>>())?;
    let variance = b.affine(variance, 1.0, epsilon)?;
    let factor = b.compose(&[Unary::Sqrt, Unary::Reciprocal], variance)?;
    let mean = b.expand(mean, b.shape(factor))?;
    Ok([b.cast(mean, DType::F32)?, b.cast(factor, DType::F32)?])
}

pub(super) fn layer_norm(b: &mut Builder, c: &Call, kind: NormKind) -> Result<Vec<ValueId>> {
    c.ignore(&["stash_type"]);
    let (x, axis, epsilon) = (c.input(0)?, c.axis(b, -1)?, c.float("epsilon", 1e-5)?);
    let normal = b.normalise(kind, x, axis, epsilon)?;
    let normal = b.cast(normal, b.dtype(c.input(1)?))?;
    let scaled = b.binary(Binary::Mul, normal, c.input(1)?)?;
    let mut results = vec![c.optional(2).map_or(Ok(scaled), |bias| b.binary(Binary::Add, scaled, bias))?];
    if c.node.outputs.len() > 1 {
        results.extend(&statistics(b, kind, x, axis, epsilon)?[usize::from(kind == NormKind::Rms)..]);
    }
    Ok(results)
}

fn standardise(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, listed) = (c.input(0)?, c.ints("axes")?.unwrap_or(vec![0, 2, 3]));
    let axes = if listed.is_empty() { (0..b.rank(x)).collect() } else { lower::axes(&listed, b.rank(x))? };
    let [mean, variance] = moments(b, NormKind::Layer, x, &axes)?;
    let (centred, deviation) = (b.binary(Binary::Sub, x, mean)?, b.unary(Unary::Sqrt, variance)?);
    let divisor = b.affine(deviation, 1.0, c.float("epsilon", 1e-9)?)?;
    b.binary(Binary::Div, centred, divisor)
}

fn instance_norm(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let normal = b.normalise(NormKind::Layer, c.input(0)?, 2, c.float("epsilon", 1e-5)?)?;
    b.scale_and_shift(normal, 1, [Some(c.input(1)?), Some(c.input(2)?)])
}

fn group_norm(b: &mut Builder, c: &Call) -> Result<ValueId> {
    c.ignore(&["stash_type"]);
    let groups = Dim::Fixed(c.required_int("num_groups")?);
    let normal = b.group_norm(c.input(0)?, groups, c.float("epsilon", 1e-5)?)?;
    let mut affine = [c.input(1)?, c.input(2)?];
    // Before opset 21 a group's channels share one scale and bias.
    if c.opset < 21 {
        let channels = b.shape(normal)[1];
        let members = b.graph.dims.floor_div(channels, groups);
        for operand in &mut affine {
            *operand = b.repeat_each(*operand, 0, members)?;
        }
    }
    b.scale_and_shift(normal, 1, affine.map(Some))
}

fn local_response_norm(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let numbers = [c.float("alpha", 1e-4)?, c.float("bias", 1.0)?, c.float("beta", 0.75)?];
    b.local_response_norm(c.input(0)?, c.required_int("size")?, numbers)
}

fn unit_vectors(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = c.input(0)?;
    let length = b.vector_norm(x, c.int("p", 2)? as f64, &[c.axis(b, -1)?], true)?;
    let divisor = b.unless_zero(length, 1.0)?;
    b.binary(Binary::Div, x, divisor)
}
