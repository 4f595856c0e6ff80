//! Products, norms, softmax and attention.

use scull_ir::{Attention, Binary, DType, Dim, NormKind, Op, PoolKind, Result, ValueId, bail, ensure};

use super::Lowering::{Many, One};
use super::call::unsupported;
use super::{Call, Table};
use crate::lower::{Builder, Divisor, Layout, Padding, Rounding, Window};

pub const OPERATORS: Table = &[
    ("Attention", Many(attention)),
    ("BatchNormalization", One(batch_norm)),
    ("Dropout", Many(dropout)),
    ("Einsum", One(|b, c| b.einsum(c.text("equation", "")?, &c.inputs(0)?))),
    ("Gemm", One(gemm)),
    ("GroupNormalization", One(group_norm)),
    ("InstanceNormalization", One(instance_norm)),
    ("LRN", One(local_response_norm)),
    ("LayerNormalization", One(|b, c| layer_norm(b, c, NormKind::Layer))),
    ("LogSoftmax", One(|b, c| softmax(b, c, Builder::log_softmax))),
    ("LpNormalization", One(unit_vectors)),
    ("MatMul", One(|b, c| b.matmul(c.input(0)?, c.input(1)?))),
    ("RMSNormalization", One(|b, c| layer_norm(b, c, NormKind::Rms))),
    ("Softmax", One(|b, c| softmax(b, c, Builder::softmax))),
];

fn gemm(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (left, right, beta) = (c.input(0)?, c.input(1)?, c.float("beta", 1.0)?);
    ensure!(b.rank(right) == 2, Model, "the second operand must be a matrix");
    let left = b.matrix_transposed(left, c.flag("transA", false)?)?;
    let right = b.matrix_transposed(right, c.flag("transB", false)?)?;
    let product = b.matmul(left, right)?;
    let product = b.affine(product, c.float("alpha", 1.0)?, 0.0)?;
    let Some(bias) = c.optional(2).filter(|_| beta != 0.0) else { return Ok(product) };
    let bias = b.affine(bias, beta, 0.0)?;
    b.binary(Binary::Add, product, bias)
}

fn dropout(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    c.ignore(&["ratio", "seed"]);
    if let Some(training) = c.optional(2) {
        ensure!(b.integer(training, "training_mode")? == 0, Unsupported, "training mode is not supported");
    }
    let x = c.input(0)?;
    let kept = b.scalar(if c.opset < 10 { b.dtype(x) } else { DType::Bool }, 1.0)?;
    Ok(vec![x, b.fill(kept, b.shape(x))?])
}

fn softmax(b: &mut Builder, c: &Call, lower: fn(&mut Builder, ValueId, usize) -> Result<ValueId>) -> Result<ValueId> {
    let x = c.input(0)?;
    if c.opset >= 13 {
        return lower(b, x, c.axis(b, -1)?);
    }
    // Before opset 13 the axes from `axis` on count as one.
    let (axis, shape) = (c.axis(b, 1)?, b.shape(x));
    let rows = b.flatten(x, axis, shape.len())?;
    let rows = lower(b, rows, axis)?;
    b.reshape(rows, shape)
}

fn batch_norm(b: &mut Builder, c: &Call) -> Result<ValueId> {
    c.ignore(&["momentum"]);
    c.expect_int("training_mode", 0)?;
    c.expect_int("spatial", 1)?;
    let (x, statistics, affine) = (c.input(0)?, [c.input(3)?, c.input(4)?], [Some(c.input(1)?), Some(c.input(2)?)]);
    b.batch_norm(x, usize::from(b.rank(x) > 1), statistics, affine, c.float("epsilon", 1e-5)?)
}

fn layer_norm(b: &mut Builder, c: &Call, kind: NormKind) -> Result<ValueId> {
    c.ignore(&["stash_type"]);
    let normal = b.normalise(kind, c.input(0)?, c.axis(b, -1)?, c.float("epsilon", 1e-5)?)?;
    let scaled = b.binary(Binary::Mul, normal, c.input(1)?)?;
    c.optional(2).map_or(Ok(scaled), |bias| b.binary(Binary::Add, scaled, bias))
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
            *operand = repeat_each(b, *operand, 0, members)?;
        }
    }
    b.scale_and_shift(normal, 1, affine.map(Some))
}

/// The squares of neighbouring channels are averaged by a pool, in an image whose rows are the channels.
fn local_response_norm(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, size) = (c.input(0)?, c.required_int("size")?.clamp(0, i32::MAX.into()));
    let squares = b.binary(Binary::Mul, x, x)?;
    let rows = b.flatten(squares, 2, b.rank(x))?;
    let padding = Padding::Explicit(vec![((size - 1) / 2, size / 2)]);
    let window = Window { layout: Layout::ChannelsLast, strides: vec![1], dilations: vec![1], padding };
    let means = b.pool(rows, (PoolKind::Average, Divisor::Padded), &[size], &window, Rounding::Drop)?;
    let means = b.reshape(means, b.shape(x))?;
    let base = b.affine(means, c.float("alpha", 1e-4)?, c.float("bias", 1.0)?)?;
    let divisor = b.binary_with(Binary::Pow, base, c.float("beta", 0.75)?)?;
    b.binary(Binary::Div, x, divisor)
}

/// Repeats every element of an axis in place.
fn repeat_each(b: &mut Builder, x: ValueId, axis: usize, count: Dim) -> Result<ValueId> {
    if count == Dim::ONE {
        return Ok(x);
    }
    let spaced = b.unsqueeze(x, &[axis as i64 + 1])?;
    let mut shape = b.shape(spaced);
    shape[axis + 1] = count;
    let repeated = b.expand(spaced, shape)?;
    b.flatten(repeated, axis, axis + 2)
}

fn unit_vectors(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = c.input(0)?;
    let length = b.vector_norm(x, c.int("p", 2)? as f64, &[c.axis(b, -1)?], true)?;
    let (is_zero, one) = (b.binary_with(Binary::Equal, length, 0.0)?, b.scalar(b.dtype(x), 1.0)?);
    let divisor = b.select(is_zero, one, length)?;
    b.binary(Binary::Div, x, divisor)
}

/// Brings `[B, H, S, D]` or `[B, S, H * D]` to `[B, S, H, D]`.
fn by_head(b: &mut Builder, x: ValueId, heads: Option<i64>) -> Result<ValueId> {
    match (&b.shape(x)[..], heads) {
        ([_, _, _, _], _) => b.transpose(x, &[0, 2, 1, 3]),
        (&[batch, length, width], Some(heads @ 1..)) => {
            let size = b.graph.dims.floor_div(width, Dim::Fixed(heads));
            b.reshape(x, vec![batch, length, Dim::Fixed(heads), size])
        }
        _ => bail!(Model, "expected operands of rank 4, or of rank 3 with head counts"),
    }
}

fn attention(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    c.ignore(&["softmax_precision", "qk_matmul_output_mode"]);
    let (softcap, causal) = (c.float("softcap", 0.0)?, c.flag("is_causal", false)?);
    if softcap != 0.0 {
        return Err(unsupported("softcap", softcap));
    }
    ensure!(c.optional(6).is_none(), Unsupported, "'nonpad_kv_seqlen' is not supported");
    ensure!(!causal || c.optional(4).is_none(), Unsupported, "'is_causal' with past keys is not supported");
    let query = by_head(b, c.input(0)?, c.optional_int("q_num_heads")?)?;
    let (mut operands, mut present) = (vec![query], Vec::new());
    let query_shape = b.shape(query);
    for (new, past) in [(1, 4), (2, 5)] {
        let mut all = by_head(b, c.input(new)?, c.optional_int("kv_num_heads")?)?;
        if let Some(past) = c.optional(past) {
            let past = by_head(b, past, None)?;
            all = b.concat(&[past, all], 1)?;
        }
        present.push(b.transpose(all, &[0, 2, 1, 3])?);
        let heads = b.shape(all)[2];
        let sharing = b.graph.dims.floor_div(query_shape[2], heads);
        operands.push(repeat_each(b, all, 2, sharing)?);
    }
    if let Some(mut mask) = c.optional(3) {
        if b.dtype(mask) == DType::Bool {
            let (seen, hidden) = (b.scalar(b.dtype(query), 0.0)?, b.scalar(b.dtype(query), f64::NEG_INFINITY)?);
            mask = b.select(mask, seen, hidden)?;
        }
        operands.push(b.attention_mask(mask, query, operands[1])?);
    }
    let scale = match (c.optional_float("scale")?, query_shape[3]) {
        (Some(scale), _) => scale,
        (None, Dim::Fixed(size)) => 1.0 / (size as f64).sqrt(),
        _ => bail!(Unsupported, "the head size must be fixed"),
    };
    let result = b.add(Op::Attention(Attention { scale: scale as f32, causal, zero_masked_rows: true }), &operands)?;
    let result = if b.rank(c.input(0)?) == 3 { b.flatten(result, 2, 4)? } else { b.transpose(result, &[0, 2, 1, 3])? };
    Ok([vec![result], present].concat())
}
