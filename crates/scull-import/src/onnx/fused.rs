//! The operators that ONNX Runtime's optimisers write, but for attention. Each is taken apart again, and the compiler
//! fuses the parts its own way.

use scull_ir::Binary::{Add, Equal, Mul};
use scull_ir::{DType, Dim, NormKind, ReduceKind, Result, Unary, ValueId, bail, ensure};

use super::Lowering::{Many, One};
use super::call::unsupported;
use super::{Call, Table, math, network, sparse, spatial};
use crate::lower::{self, Builder, Layout};

pub const OPERATORS: Table = &[
    ("SimplifiedLayerNormalization", Many(|b, c| network::layer_norm(b, c, NormKind::Rms))),
    ("com.microsoft.BiasAdd", One(|b, c| sum(b, &[Some(c.input(0)?), c.optional(1), c.optional(2)]))),
    ("com.microsoft.BiasGelu", One(|b, c| activate(b, Unary::Gelu, c.input(0)?, c.optional(1)))),
    ("com.microsoft.BiasSplitGelu", One(split_gelu)),
    ("com.microsoft.EmbedLayerNormalization", Many(embed_and_normalise)),
    ("com.microsoft.FastGelu", One(|b, c| activate(b, Unary::GeluTanh, c.input(0)?, c.optional(1)))),
    ("com.microsoft.FusedConv", One(fused_conv)),
    ("com.microsoft.FusedGemm", One(fused_gemm)),
    ("com.microsoft.FusedMatMul", One(fused_matmul)),
    ("com.microsoft.Gelu", One(|b, c| b.unary(Unary::Gelu, c.input(0)?))),
    ("com.microsoft.GemmFastGelu", One(gemm_gelu)),
    ("com.microsoft.GroupNorm", Many(group_norm)),
    ("com.microsoft.Inverse", One(|b, c| b.inverse(c.input(0)?))),
    ("com.microsoft.QuickGelu", One(|b, c| math::swish(b, c.input(0)?, c.float("alpha", 1.702)?))),
    ("com.microsoft.SkipGroupNorm", Many(group_norm)),
    ("com.microsoft.SkipLayerNormalization", Many(|b, c| skip_and_normalise(b, c, NormKind::Layer))),
    ("com.microsoft.SkipSimplifiedLayerNormalization", Many(|b, c| skip_and_normalise(b, c, NormKind::Rms))),
    ("com.microsoft.TransposeMatMul", One(fused_matmul)),
];

/// The default of this domain's layer norms.
const EPSILON: f64 = 1e-12;

/// Adds the terms that are present, of which the first must be.
pub(super) fn sum(b: &mut Builder, terms: &[Option<ValueId>]) -> Result<ValueId> {
    let [Some(first), rest @ ..] = terms else { bail!(Model, "the first operand is missing") };
    rest.iter().flatten().try_fold(*first, |sum, &term| b.binary(Add, sum, term))
}

fn activate(b: &mut Builder, function: Unary, x: ValueId, bias: Option<ValueId>) -> Result<ValueId> {
    let biased = sum(b, &[Some(x), bias])?;
    b.unary(function, biased)
}

fn gemm_gelu(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let product = b.matmul(c.input(0)?, c.input(1)?)?;
    activate(b, Unary::GeluTanh, product, c.optional(2))
}

fn split_gelu(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = b.binary(Add, c.input(0)?, c.input(1)?)?;
    let last = lower::axis(-1, b.rank(x))?;
    let half = b.graph.dims.floor_div(b.shape(x)[last], Dim::Fixed(2));
    let halves = b.split(x, last, &[half; 2])?;
    let gate = b.unary(Unary::Gelu, halves[1])?;
    b.binary(Mul, halves[0], gate)
}

fn fused_conv(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let y = spatial::conv(b, c)?;
    let y = sum(b, &[Some(y), c.optional(3)])?;
    let mut numbers = c.floats("activation_params")?.unwrap_or_default().into_iter();
    named_activation(b, c, y, [numbers.next(), numbers.next()])
}

fn fused_gemm(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let y = network::gemm(b, c)?;
    let (alpha, beta) = (c.optional_float("activation_alpha")?, c.optional_float("activation_beta")?);
    match c.text("activation", "")? {
        "Elu" => b.exponential_relu(y, alpha.unwrap_or(1.0), 1.0),
        "Selu" => math::selu(b, y, alpha, c.optional_float("activation_gamma")?),
        "Softsign" => b.softsign(y),
        "ThresholdedRelu" => b.threshold(y, alpha.unwrap_or(1.0), 0.0),
        _ => named_activation(b, c, y, [alpha, beta]),
    }
}

fn named_activation(b: &mut Builder, c: &Call, x: ValueId, numbers: [Option<f64>; 2]) -> Result<ValueId> {
    match c.text("activation", "")? {
        "" => Ok(x),
        name => b.unary(math::activation(name, numbers).ok_or_else(|| unsupported("activation", name))?, x),
    }
}

fn fused_matmul(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let transposed = [c.flag("transA", false)?, c.flag("transB", false)?];
    let rows_first = [c.flag("transBatchA", false)?, c.flag("transBatchB", false)?];
    let product = if rows_first == [false; 2] {
        sparse::product(b, c, transposed)?
    } else {
        let [left, right] = [0, 1].map(|side| {
            let x = c.input(side)?;
            ensure!(b.rank(x) >= 3, Model, "expected operands with batch axes, found rank {}", b.rank(x));
            let x = if rows_first[side] { b.move_axis(x, 0, b.rank(x) - 2)? } else { x };
            b.matrix_transposed(x, transposed[side])
        });
        b.matmul(left?, right?)?
    };
    b.affine(product, c.float("alpha", 1.0)?, 0.0)
}

/// The inputs are the operand, the skip, the scale, a layer norm's shift, and a bias that comes before the norm.
fn skip_and_normalise(b: &mut Builder, c: &Call, kind: NormKind) -> Result<Vec<ValueId>> {
    let (shift, bias) = if kind == NormKind::Layer { (c.optional(3), c.optional(4)) } else { (None, c.optional(3)) };
    let (x, epsilon) = (sum(b, &[Some(c.input(0)?), bias, Some(c.input(1)?)])?, c.float("epsilon", EPSILON)?);
    let last = lower::axis(-1, b.rank(x))?;
    let normal = b.normalise(kind, x, last, epsilon)?;
    let y = b.scale_and_shift(normal, last, [Some(c.input(2)?), shift])?;
    Ok([&[y][..], &network::statistics(b, kind, x, last, epsilon)?, &[x]].concat())
}

pub(super) fn embed_and_normalise(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    c.ignore(&["mask_index_type"]);
    let ids = c.input(0)?;
    let [batch, length] = b.shape(ids)[..] else { bail!(Model, "expected tokens of rank 2, found {}", b.rank(ids)) };
    let positions = c.optional(8).map_or_else(|| b.counting(DType::I64, length), Ok)?;
    let mut terms = Vec::new();
    for (indices, table) in [(Some(ids), 2), (Some(positions), 3), (c.optional(1), 4)] {
        if let Some(indices) = indices {
            ensure!(b.rank(c.input(table)?) == 2, Model, "input {table} must be a matrix");
            terms.push(Some(b.gather(c.input(table)?, indices, 0)?));
        }
    }
    let x = sum(b, &terms)?;
    let normal = b.normalise(NormKind::Layer, x, 2, c.float("epsilon", EPSILON)?)?;
    let y = b.scale_and_shift(normal, 2, [Some(c.input(5)?), Some(c.input(6)?)])?;
    let zero = b.scalar(DType::I32, 0.0)?;
    let mask = b.expand(c.optional(7).unwrap_or(zero), vec![batch, length])?;
    let seen = b.binary_with(Equal, mask, 1.0)?;
    let seen = b.cast(seen, DType::I32)?;
    Ok(vec![y, b.reduce(ReduceKind::Sum, seen, &[1], false)?, x])
}

fn group_norm(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let layout = if c.flag("channels_last", true)? { Layout::ChannelsLast } else { Layout::ChannelsFirst };
    let channels = layout.channel_axis(4);
    let mut x = b.move_axis(c.input(0)?, channels, 1)?;
    if let Some(skip) = c.optional(3) {
        let skip = if b.rank(skip) == 2 { b.align(skip, 0, 4)? } else { b.move_axis(skip, channels, 1)? };
        let skipped = b.binary(Add, x, skip)?;
        x = b.scale_and_shift(skipped, 1, [None, c.optional(4)])?;
    }
    let normal = b.group_norm(x, Dim::Fixed(c.required_int("groups")?), c.float("epsilon", 1e-5)?)?;
    let y = b.scale_and_shift(normal, 1, [Some(c.input(1)?), Some(c.input(2)?)])?;
    let y = if c.flag("activation", false)? { b.unary(Unary::Swish, y)? } else { y };
    Ok(vec![b.move_axis(y, 1, channels)?, b.move_axis(x, 1, channels)?])
}
