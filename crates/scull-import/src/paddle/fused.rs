//! The operators that Paddle's optimiser and its `incubate` functions make of several others.

use scull_ir::{Binary, DType, Dim, NormKind, ReduceKind, Relation, Result, Unary, ValueId, bail, ensure};

use super::call::{Attribute, missing, unsupported};
use super::variable::Variable;
use super::{Call, Operator, Slots, lower_as, one, several, tensor_as, whole};
use crate::lower::{self, Builder, Reach, Scoring, term};

pub const OPERATORS: &[Operator] = &[
    one("conv2d_fusion fused_conv2d_add_act", "fused_conv2d_add_act", "Input Filter Bias ResidualData", conv)
        .giving("Output"),
    one("", "gemm_epilogue", "Input W Bias", |b, c| {
        let y = b.matmul(c.x()?, c.input("W")?).and_then(|y| plus(b, y, c.optional("Bias")))?;
        activated(b, c, y, c.text("activation_type", "")?)
    }),
    one("", "fused_gemm_epilogue", "X Y Bias", |b, c| {
        let [x, y] = [("X", "trans_x"), ("Y", "trans_y")]
            .map(|(slot, flag)| b.matrix_transposed(c.input(slot)?, c.flag(flag, false)?));
        let y = b.matmul(x?, y?).and_then(|y| plus(b, y, c.optional("Bias")))?;
        activated(b, c, y, c.text("activation", "none")?)
    }),
    one("fusion_repeated_fc_relu", "", "", |b, c| {
        ensure!(c.list("W").len() == c.list("Bias").len(), Model, "expected as many biases as weights");
        c.list("W").iter().zip(c.list("Bias")).try_fold(c.x()?, |x, (&weights, &bias)| {
            b.matmul(x, weights).and_then(|y| plus(b, y, Some(bias))).and_then(|y| b.relu(y))
        })
    }),
    one("fusion_squared_mat_sub", "", "", |b, c| {
        let (x, y) = (c.x()?, c.input("Y")?);
        let (product, squares) = (b.matmul(x, y)?, [b.binary(Binary::Mul, x, x)?, b.binary(Binary::Mul, y, y)?]);
        let of_squares = b.matmul(squares[0], squares[1])?;
        b.compute((term(product) * product - of_squares) * c.float("scalar", 1.0)?)
    }),
    one("fusion_transpose_flatten_concat", "fusion_transpose_flatten_concat", "X", |b, c| {
        let (order, split) = (c.constants(b, "trans_axis")?, lower::count(c.int("flatten_axis", 1)?)?);
        let order = lower::axes(&order, b.rank(c.x()?))?;
        let parts = c.list("X").iter().map(|&x| b.transpose(x, &order).and_then(|x| b.as_matrix(x, split)));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        b.concat(&parts, c.int("concat_axis", 0)?)
    }),
    one("transfer_layout", "", "", transfer_layout),
    one("", "swiglu", "X Y", |b, c| {
        let [gate, x] = c.optional("Y").map_or_else(|| halves(b, c.x()?), |y| Ok([c.x()?, y]))?;
        b.compute(term(gate).apply(Unary::Swish) * x)
    }),
    whole("fusion_gru", "", "", "Hidden", |b, c| recurrent(b, c, "gru")).reading_offsets(),
    whole("fusion_lstm", "", "", "Hidden Cell", |b, c| recurrent(b, c, "lstm")).reading_offsets(),
    whole("fusion_seqconv_eltadd_relu", "", "", "Out", |b, c| {
        let sums = lower_as(b, c, "sequence_conv")?.remove(0);
        Ok(vec![sums.with_rows(plus(b, sums.tensor()?, c.optional("Bias")).and_then(|y| b.relu(y))?)])
    })
    .reading_offsets(),
    one("skip_layernorm", "skip_layernorm", "X Y Scale Bias", |b, c| {
        let sum = plus(b, c.x()?, c.optional("Y"))?;
        normalised(b, c, NormKind::Layer, (sum, -1), ["Scale", "Bias"])
    }),
    one("fused_fc_elementwise_layernorm", "fused_fc_elementwise_layernorm", "X W Y Bias0 Scale Bias1", |b, c| {
        let mut call = c.with(&[("Bias", c.input("Bias0").or_else(|_| b.scalar(b.dtype(c.x()?), 0.0))?)]);
        call.attributes.push(("in_num_col_dims", Attribute::Ints(vec![c.int("x_num_col_dims", 1)?])));
        let sum = tensor_as(b, &call, "fc").and_then(|y| plus(b, y, c.optional("Y")))?;
        normalised(b, c, NormKind::Layer, (sum, c.int("begin_norm_axis", 1)?), ["Scale", "Bias1"])
    }),
    one("fused_embedding_eltwise_layernorm", "fused_embedding_eltwise_layernorm", "Ids Embs Bias Scale", embeddings),
    several("", "fused_bias_residual_layernorm", "X Bias Residual Scale Shift", "Out Sum", |b, c| {
        residual_norm(b, c, NormKind::Layer)
    }),
    several("", "rms_norm fused_rms_norm_quant", "X Bias Residual Scale Shift", "Out Sum", rms_norm),
    several("", "add_group_norm_silu", "X Residual Scale Bias", "Y Sum", |b, c| {
        let sum = plus(b, c.x()?, c.optional("Residual"))?;
        let y = tensor_as(b, &c.with(&[("X", sum)]), "group_norm")?;
        Ok(vec![vec![activated(b, c, y, c.text("activation", "")?)?], vec![sum]])
    }),
    one("multihead_matmul", "multihead_matmul", "Input W Bias BiasQK", projected_attention),
    one("flash_attn", "flash_attn", "q k v fixed_seed_offset attn_mask", attention).giving("out"),
    one("", "flash_attn_qkvpacked", "qkv fixed_seed_offset attn_mask", packed_attention),
    one(
        "",
        "flash_attn_unpadded",
        "q k v cu_seqlens_q cu_seqlens_k fixed_seed_offset attn_mask max_seqlen_q max_seqlen_k",
        ragged_attention,
    ),
    several(
        "fused_rotary_position_embedding",
        "fused_rotary_position_embedding",
        "q k v sin cos position_ids",
        "out_q out_k out_v",
        rotary,
    ),
];

fn plus(b: &mut Builder, x: ValueId, y: Option<ValueId>) -> Result<ValueId> {
    y.map_or(Ok(x), |y| b.binary(Binary::Add, x, y))
}

fn halves(b: &mut Builder, x: ValueId) -> Result<[ValueId; 2]> {
    let half = b.graph.dims.floor_div(b.shape(x)[lower::axis(-1, b.rank(x))?], Dim::Fixed(2));
    b.split_last(x, half)
}

fn activated(b: &mut Builder, c: &Call, x: ValueId, name: &str) -> Result<ValueId> {
    let function = match name {
        "" | "none" | "identity" => return Ok(x),
        "relu" => Unary::Relu,
        "tanh" => Unary::Tanh,
        "sigmoid" => Unary::Sigmoid,
        "silu" | "swish" => Unary::Swish,
        "gelu" => Unary::GeluTanh,
        "leaky_relu" => Unary::LeakyRelu { slope: c.float("fuse_alpha", 0.0)? as f32 },
        other => return Err(unsupported("activation", other)),
    };
    b.unary(function, x)
}

fn conv(b: &mut Builder, c: &Call) -> Result<ValueId> {
    ensure!(c.ints("split_channels")?.is_none_or(|own| own.is_empty()), Unsupported, "split_channels is not supported");
    let mut plain = c.clone();
    plain.operands.retain(|(slot, _)| matches!(*slot, "Input" | "Filter"));
    let y = tensor_as(b, &plain, "conv2d")?;
    let bias = c.optional("Bias").map(|bias| b.flatten(bias, 0, b.rank(bias))).transpose()?;
    let y = b.scale_and_shift(y, c.layout()?.channel_axis(b.rank(y)), [None, bias])?;
    let y = plus(b, y, c.optional("ResidualData"))?;
    activated(b, c, y, c.text("activation", "relu")?)
}

/// Layout 1 is NHWC, and 2 is NCHW.
fn transfer_layout(b: &mut Builder, c: &Call) -> Result<ValueId> {
    match (c.int("src_layout", -1)?, c.int("dst_layout", -1)?) {
        (1, 2) => b.transpose(c.x()?, &[0, 3, 1, 2]),
        (2, 1) => b.transpose(c.x()?, &[0, 2, 3, 1]),
        (from, to) => bail!(Unsupported, "layout {from} cannot become layout {to}"),
    }
}

fn recurrent(b: &mut Builder, c: &Call, cell: &str) -> Result<Vec<Variable>> {
    let rows = c.variable("X").ok_or_else(|| missing("X"))?;
    let (gates, mut call) = (b.matmul(c.x()?, c.input("WeightX")?)?, c.with(&[("Weight", c.input("WeightH")?)]));
    call.add("Input", &[&rows.with_rows(gates)]);
    lower_as(b, &call, cell)
}

/// Over the axes from the given one on, with the scale and the shift in these slots.
fn normalised(
    b: &mut Builder,
    c: &Call,
    kind: NormKind,
    (x, axis): (ValueId, i64),
    slots: [&str; 2],
) -> Result<ValueId> {
    let axis = lower::axis(axis, b.rank(x))?;
    let y = b.normalise(kind, x, axis, c.float("epsilon", 1e-5)?)?;
    let [scale, shift] = slots.map(|slot| c.optional(slot).map(|own| b.reshape(own, b.shape(x).split_off(axis))));
    b.scale_and_shift(y, axis, [scale.transpose()?, shift.transpose()?])
}

fn embeddings(b: &mut Builder, c: &Call) -> Result<ValueId> {
    ensure!(c.list("Ids").len() == c.list("Embs").len(), Model, "expected as many tables as lists of ids");
    let mut sum = None;
    for (&ids, &table) in c.list("Ids").iter().zip(c.list("Embs")) {
        let ids = b.reshape(ids, b.shape(ids).into_iter().take(2).collect())?;
        sum = Some(b.gather(table, ids, 0).and_then(|rows| plus(b, rows, sum))?);
    }
    normalised(b, c, NormKind::Layer, (sum.ok_or_else(|| missing("Ids"))?, -1), ["Scale", "Bias"])
}

/// Gives the norm, or with neither scale nor shift only the sum, and then the sum.
fn residual_norm(b: &mut Builder, c: &Call, kind: NormKind) -> Result<Slots> {
    ensure!(c.float("quant_scale", 0.0)? <= 0.0, Unsupported, "quant_scale is not supported");
    let residual = c.optional("Residual").map(|own| b.affine(own, c.float("residual_alpha", 1.0)?, 0.0)).transpose()?;
    let sum = plus(b, c.x()?, c.optional("Bias")).and_then(|sum| plus(b, sum, residual))?;
    let y = match c.optional("Scale Shift") {
        Some(_) => normalised(b, c, kind, (sum, c.int("begin_norm_axis", 1)?), ["Scale", "Shift"])?,
        None => sum,
    };
    Ok(vec![vec![y], vec![sum]])
}

/// Paddle 3.3 gave the name to a plain norm, whose second operand is the scale.
fn rms_norm(b: &mut Builder, c: &Call) -> Result<Slots> {
    let Some(sizes) = c.ints("normalized_shape")? else { return residual_norm(b, c, NormKind::Rms) };
    let axis = -(sizes.len().max(1) as i64);
    Ok(vec![vec![normalised(b, c, NormKind::Rms, (c.x()?, axis), ["Bias", "Shift"])?]])
}

/// The weights are `[C, 3, H * D]`.
fn projected_attention(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (weights, bias, heads) = (b.as_matrix(c.input("W")?, 1)?, c.input("Bias")?, c.int("head_number", 1)?);
    let (bias, width) = (b.flatten(bias, 0, b.rank(bias))?, b.graph.dims.floor_div(b.shape(weights)[1], Dim::Fixed(3)));
    let all = b.matmul(c.x()?, weights).and_then(|all| plus(b, all, Some(bias)))?;
    let [query, key, value] = b.split_last(all, width)?.map(|part| b.by_head(part, Some(heads)));
    let scoring = Scoring { scale: Some(c.float("alpha", 1.0)?), mask: c.optional("BiasQK"), ..Scoring::default() };
    b.attend([query?, key?, value?], scoring).and_then(|y| b.join_heads(y, 3))
}

fn refuse_dropout(c: &Call) -> Result<()> {
    ensure!(c.float("dropout", 0.0)? == 0.0 || c.flag("is_test", false)?, Unsupported, "dropout is for training");
    Ok(())
}

/// In causal order, the last query sees the last key.
fn attention(b: &mut Builder, c: &Call) -> Result<ValueId> {
    refuse_dropout(c)?;
    let [query, key, value] = [c.input("q")?, c.input("k")?, c.input("v")?];
    let ([_, queries, ..], [_, keys, ..]) = (b.image_sizes(query)?, b.image_sizes(key)?);
    b.image_sizes(value)?;
    let mut scoring = Scoring { causal: c.flag("causal", false)?, ..Scoring::default() };
    scoring.mask = c.optional("attn_mask").map_or(Ok(None), |mask| b.with_mask(None, mask, b.dtype(query)))?;
    if scoring.causal && queries != keys {
        let first = b.graph.dims.sub(keys, queries);
        let (first, reach) = (b.number(DType::I64, first)?, Reach { before: None, after: Some(0) });
        (scoring.mask, scoring.causal) = (b.with_reach(scoring.mask, [query, key], first, reach)?, false);
    }
    b.attend([query, key, value], scoring)
}

/// Of `[batch, length, groups + 2, heads, size]`, whose last two groups are the keys and the values.
fn packed_attention(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let all = c.input("qkv")?;
    let [_, _, parts, _, _] = b.shape(all)[..] else { bail!(Model, "expected rank 5") };
    b.graph.require(parts, Relation::AtLeast, Dim::Fixed(3), "the parts of packed queries, keys and values")?;
    let [keys, values] = [2, 1].map(|back| b.graph.dims.sub(parts, Dim::Fixed(back)));
    let query = b.take_range(all, 2, Dim::ZERO, keys).and_then(|own| b.flatten(own, 2, 4))?;
    let (key, value) = (b.pick(all, 2, keys)?, b.pick(all, 2, values)?);
    attention(b, &c.with(&[("q", query), ("k", key), ("v", value)]))
}

/// Of sequences `[tokens, heads, size]` that lie end to end.
fn ragged_attention(b: &mut Builder, c: &Call) -> Result<ValueId> {
    refuse_dropout(c)?;
    ensure!(c.optional("attn_mask").is_none(), Unsupported, "attn_mask is not supported");
    let [query, key, value] = ["q", "k", "v"].map(|slot| b.unsqueeze(c.input(slot)?, &[0]));
    let operands = [query?, key?, value?];
    ensure!(operands.iter().all(|&own| b.rank(own) == 4), Model, "expected operands of rank 3");
    // For each token, the number of its sequence, and its place from that sequence's end.
    let mut places = |axis: usize, slot| -> Result<[ValueId; 2]> {
        let (tokens, bounds) =
            (b.positions(DType::I64, b.shape(operands[axis])[1], axis, 3)?, b.cast(c.input(slot)?, DType::I64)?);
        let passed = b.compute(term(tokens).at_least(bounds).cast(DType::I64))?;
        let ahead = b.compute(term(tokens).below(bounds).select(term(bounds) - tokens, f64::from(i32::MAX)))?;
        Ok([b.reduce(ReduceKind::Sum, passed, &[2], false)?, b.reduce(ReduceKind::Min, ahead, &[2], false)?])
    };
    let ([row, row_left], [column, column_left]) = (places(0, "cu_seqlens_q")?, places(1, "cu_seqlens_k")?);
    let is_own = term(row).equals(column);
    let sees =
        b.compute(if c.flag("causal", false)? { is_own & term(column_left).at_least(row_left) } else { is_own })?;
    let mask = b.with_mask(None, sees, b.dtype(operands[0]))?;
    b.attend(operands, Scoring { mask, scale: Some(c.float("scale", 1.0)?), ..Scoring::default() })
        .and_then(|own| b.squeeze(own, &[0]))
}

/// What Paddle calls NeoX's style pairs neighbours. The tables have an angle for every element.
fn rotary(b: &mut Builder, c: &Call) -> Result<Slots> {
    ensure!(!c.flag("time_major", false)?, Unsupported, "time_major is not supported");
    let ([_, length, _, size], neighbours) = (b.image_sizes(c.input("q")?)?, c.flag("use_neox_rotary_style", true)?);
    let positions = c.optional("position_ids").map_or_else(|| b.positions(DType::I64, length, 1, 2), Ok)?;
    let [cosines, sines] = ["cos", "sin"].map(|slot| {
        let rows = b.reshape_inferring(c.input(slot)?, &[Dim::Fixed(-1), size], false)?;
        b.gather(rows, positions, 0).and_then(|rows| b.unsqueeze(rows, &[2]))
    });
    let (cosines, sines, half) = (cosines?, sines?, b.graph.dims.floor_div(size, Dim::Fixed(2)));
    let [gap, columns] =
        [b.number(DType::I64, if neighbours { Dim::ONE } else { half })?, b.counting(DType::I64, size)?];
    let is_first = b.compute((term(columns) / gap).with(Binary::Rem, 2.0).equals(0.0))?;
    let partners = b.compute(term(is_first).select(term(columns) + gap, term(columns) - gap))?;
    let sines = b.compute(term(is_first).select(term(sines).apply(Unary::Neg), sines))?;
    let mut turn = |x| b.gather(x, partners, 3).and_then(|across| b.compute(term(x) * cosines + term(across) * sines));
    ["q", "k", "v"].into_iter().map(|slot| c.list(slot).iter().map(|&x| turn(x)).collect()).collect()
}
