//! ONNX's own attention operators, and what goes with them in a language model.

use scull_ir::Binary::{Add, Mul, Sub};
use scull_ir::{DType, Dim, PadMode, ReduceKind, Result, Unary, ValueId, bail, ensure};

use super::Lowering::{Many, One};
use super::call::unsupported;
use super::{Call, Table};
use crate::lower::{Builder, Layout, Padding, Reach, Scoring, Stage, Window};

pub const OPERATORS: Table = &[
    ("Attention", Many(attention)),
    ("CausalConvWithState", Many(causal_conv)),
    ("LinearAttention", Many(linear_attention)),
    ("RotaryEmbedding", One(rotary_embedding)),
    ("ai.onnx.preview.FlexAttention", One(flex_attention)),
];

/// Puts the cached keys or values `[B, H, P, D]`, if there are any, before the new ones.
pub(super) fn after_cache(b: &mut Builder, past: Option<ValueId>, new: ValueId) -> Result<ValueId> {
    let Some(past) = past else { return Ok(new) };
    // Joined in the cache's layout, which is also that of the result that becomes the next cache.
    let new = b.heads_first(new)?;
    let all = b.concat(&[past, new], 2)?;
    b.heads_first(all)
}

fn attention(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    c.ignore(&["softmax_precision"]);
    let (query, key_heads) = (b.by_head(c.input(0)?, c.optional_int("q_num_heads")?)?, c.optional_int("kv_num_heads")?);
    let (new_key, new_value) = (b.by_head(c.input(1)?, key_heads)?, b.by_head(c.input(2)?, key_heads)?);
    let (key, value) = (after_cache(b, c.optional(4), new_key)?, after_cache(b, c.optional(5), new_value)?);
    let (dtype, queries, keys) = (b.dtype(query), b.shape(query)[1], b.shape(key)[1]);

    let mut mask = c.optional(3).map_or(Ok(None), |given| b.with_mask(None, given, dtype))?;
    if c.opset >= 24 {
        mask = mask.map(|mask| hide_the_rest(b, mask, keys)).transpose()?;
    }
    let cached = b.graph.dims.sub(keys, b.shape(new_key)[1]);
    let mut first = b.number(DType::I64, cached)?;
    if let Some(counts) = c.optional(6) {
        ensure!(c.optional(4).is_none(), Model, "'nonpad_kv_seqlen' cannot be used with past keys");
        let (filled, queries) = (b.keys_below(counts, keys)?, b.number(DType::I64, queries)?);
        (mask, first) = (b.with_mask(mask, filled, dtype)?, b.binary(Sub, counts, queries)?);
    }
    let window = |name| c.int(name, -1).map(|size| (size >= 0).then_some(size));
    let (before, after, causal) =
        (window("left_window_size")?, window("right_window_size")?, c.flag("is_causal", false)?);
    let from_start = causal && b.graph.scalar_value(first) == Some(0.0);
    let reach = Reach { before, after: if causal { (!from_start).then_some(0) } else { after } };
    let mask = b.with_reach(mask, [query, key], first, reach)?;

    let scoring =
        Scoring { scale: c.optional_float("scale")?, cap: c.float("softcap", 0.0)?, mask, causal: from_start };
    let shown = match c.int("qk_matmul_output_mode", 0)? {
        0 => Stage::Scaled,
        1 => Stage::Capped,
        2 => Stage::Masked,
        3 => Stage::Weights,
        other => return Err(unsupported("qk_matmul_output_mode", other)),
    };
    let mut extras = vec![b.heads_first(key)?, b.heads_first(value)?];
    let result = if c.wants(3) {
        b.attend_in_stages([query, key, value], scoring, &mut |_, stage, scores| {
            extras.extend((stage == shown).then_some(scores));
            Ok(scores)
        })?
    } else {
        b.attend([query, key, value], scoring)?
    };
    Ok([vec![b.join_heads(result, b.rank(c.input(0)?))?], extras].concat())
}

/// Extends an additive mask that covers only the first keys.
fn hide_the_rest(b: &mut Builder, mask: ValueId, keys: Dim) -> Result<ValueId> {
    let Some(&covered) = b.shape(mask).last().filter(|&&size| size != Dim::ONE) else { return Ok(mask) };
    let (mut pads, missing) = (vec![(Dim::ZERO, Dim::ZERO); b.rank(mask) - 1], b.graph.dims.sub(keys, covered));
    b.graph.require(missing, scull_ir::Relation::AtLeast, Dim::ZERO, "the number of keys beyond the mask")?;
    pads.push((Dim::ZERO, missing));
    b.pad(mask, &pads, PadMode::Constant(f64::NEG_INFINITY))
}

fn flex_attention(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let dtype = b.dtype(c.input(0)?);
    let precision = c.optional_dtype("softmax_precision")?.unwrap_or(dtype);
    let mut operands = [c.input(0)?, c.input(1)?, c.input(2)?];
    for operand in &mut operands {
        let by_head = b.heads_first(*operand)?;
        *operand = b.cast(by_head, precision)?;
    }
    let (on_scores, on_weights) = (c.optional_graph("score_mod")?, c.optional_graph("prob_mod")?);
    let scoring = Scoring { scale: c.optional_float("scale")?, ..Default::default() };
    let result = b.attend_in_stages(operands, scoring, &mut |b, stage, scores| {
        let ((Stage::Scaled, Some(graph), _) | (Stage::Weights, _, Some(graph))) = (stage, on_scores, on_weights)
        else {
            return Ok(scores);
        };
        let ([input], [_]) = (&graph.inputs[..], &graph.outputs[..]) else {
            bail!(Model, "a modifier must have one input and one output");
        };
        let mut scope = super::control::outer_scope(b, c)?;
        scope.insert(&input.name, Ok(scores));
        let changed = b.deeper(|b| c.importer.lower_graph(b, graph, scope))?[0];
        b.expand(changed, b.shape(scores))
    })?;
    let result = b.cast(result, dtype)?;
    b.heads_first(result)
}

/// Rotates `[B, S, H, D]` by the rows of two tables at `positions [B or 1, S]`.
pub(super) fn rotate_at(
    b: &mut Builder,
    x: ValueId,
    tables: [ValueId; 2],
    positions: ValueId,
    interleaved: bool,
) -> Result<ValueId> {
    ensure!(tables.iter().all(|&table| b.rank(table) == 2), Model, "expected cosines and sines of rank 2");
    let angles = [b.gather(tables[0], positions, 0)?, b.gather(tables[1], positions, 0)?];
    b.rotate_pairs(x, angles, interleaved)
}

/// The columns of a table of angles that `rotary_embedding_dim` uses.
pub(super) fn used_angles(b: &mut Builder, c: &Call, table: ValueId) -> Result<ValueId> {
    match (c.int("rotary_embedding_dim", 0)?, b.rank(table)) {
        (size @ 1.., rank @ 1..) => b.take_range(table, rank - 1, Dim::ZERO, Dim::Fixed(size / 2)),
        _ => Ok(table),
    }
}

fn rotary_embedding(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, interleaved) = (b.by_head(c.input(0)?, c.optional_int("num_heads")?)?, c.flag("interleaved", false)?);
    let tables = [used_angles(b, c, c.input(1)?)?, used_angles(b, c, c.input(2)?)?];
    let rotated = match c.optional(3) {
        Some(positions) => rotate_at(b, x, tables, positions, interleaved)?,
        None => b.rotate_pairs(x, tables, interleaved)?,
    };
    b.join_heads(rotated, b.rank(c.input(0)?))
}

fn causal_conv(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let (x, weight, dilation) = (c.input(0)?, c.input(1)?, c.int("dilation", 1)?);
    let (&[batch, channels, length], &[groups, _, taps]) = (&b.shape(x)[..], &b.filter_sizes(weight)?[..]) else {
        bail!(Model, "expected an input and weights of rank 3");
    };
    let (history, zero) = (b.graph.dims.mul(Dim::Fixed(taps - 1), Dim::Fixed(dilation)), b.scalar(b.dtype(x), 0.0)?);
    let past = b.expand(c.optional(3).unwrap_or(zero), vec![batch, channels, history])?;
    let all = b.concat(&[past, x], 2)?;
    // One more cell gives even an empty input a window. Its result is dropped.
    let padding = Padding::Explicit(vec![(0, 1)]);
    let window = Window { layout: Layout::ChannelsFirst, strides: vec![1], dilations: vec![dilation], padding };
    let y = b.conv(all, weight, &window, groups)?;
    let y = b.take_range(y, 2, Dim::ZERO, length)?;
    let y = b.scale_and_shift(y, 1, [None, c.optional(2)])?;
    let y = match c.text("activation", "none")? {
        "none" => y,
        "silu" | "swish" => b.unary(Unary::Swish, y)?,
        other => return Err(unsupported("activation", other)),
    };
    Ok(vec![y, b.take_range(all, 2, length, history)?])
}

/// A scan over the tokens, whose state is `[B, H, Dk, Dv]`.
fn linear_attention(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    c.ignore(&["chunk_size"]);
    let (query_heads, key_heads) = (c.required_int("q_num_heads")?, c.required_int("kv_num_heads")?);
    let heads = Some(c.int("v_num_heads", 0)?).filter(|&heads| heads != 0).unwrap_or(key_heads);
    let (gated, delta) = match c.text("update_rule", "gated_delta")? {
        "linear" => (false, false),
        "gated" => (true, false),
        "delta" => (false, true),
        "gated_delta" => (true, true),
        other => return Err(unsupported("update_rule", other)),
    };
    let fits = (c.optional(4).is_some(), c.optional(5).is_some()) == (gated, delta);
    ensure!(fits, Model, "'decay' and 'beta' must be given if the update rule uses them, and only then");
    let (query, key) = (b.by_head(c.input(0)?, Some(query_heads))?, b.by_head(c.input(1)?, Some(key_heads))?);
    let (value, output_heads) = (b.by_head(c.input(2)?, Some(heads))?, Dim::Fixed(query_heads.max(heads)));
    let ([batch, _, _, depth], dtype) = (b.image_sizes(key)?, b.dtype(key));
    let query = match c.float("scale", 0.0)? {
        0.0 => b.over_root_of(query, depth)?,
        scale => b.affine(query, scale, 0.0)?,
    };
    let (zero, one) = (b.scalar(dtype, 0.0)?, b.scalar(dtype, 1.0)?);
    let decay = c.optional(4).map_or(Ok(zero), |decay| b.by_head(decay, Some(heads)))?;
    let decay = b.expand(decay, vec![batch, b.shape(key)[1], Dim::Fixed(heads), depth])?;
    let rate = c.optional(5).map_or(Ok(one), |beta| b.unsqueeze(beta, &[-1]))?;
    let (query, key) = (b.share_heads(query, 2, output_heads)?, b.share_heads(key, 2, Dim::Fixed(heads))?);
    let sequences = [query, key, value, b.unary(Unary::Exp, decay)?, b.expand(rate, b.shape(value))?];
    let sequences = sequences.into_iter().map(|x| b.move_axis(x, 1, 0)).collect::<Result<Vec<_>>>()?;
    let state = b.expand(c.optional(3).unwrap_or(zero), vec![batch, Dim::Fixed(heads), depth, b.shape(value)[3]])?;

    let collected = 1 + usize::from(c.wants(2));
    let results = b.scan((&[state], collected), &sequences, &[], &mut |b, states, token, _| {
        let [query, key, decay] = [0, 1, 3].map(|part| b.unsqueeze(token[part], &[3]));
        let (key, [value, rate]) = (key?, [2, 4].map(|part| b.unsqueeze(token[part], &[2])));
        let (decayed, mut update) = (b.binary(Mul, states[0], decay?)?, value?);
        if delta {
            let known = read_state(b, decayed, key)?;
            let news = b.binary(Sub, update, known)?;
            update = b.binary(Mul, news, rate?)?;
        }
        let written = b.binary(Mul, key, update)?;
        let state = b.binary(Add, decayed, written)?;
        let shared = b.share_heads(state, 1, output_heads)?;
        let output = read_state(b, shared, query?)?;
        Ok([state, b.flatten(output, 1, 4)?, state][..=collected].to_vec())
    })?;
    let mut outputs = vec![b.move_axis(results[1], 0, 1)?, results[0]];
    outputs.extend(results.get(2).map(|&states| b.move_axis(states, 0, 1)).transpose()?);
    Ok(outputs)
}

/// The rows of each head's state, weighted by a column and summed.
fn read_state(b: &mut Builder, state: ValueId, column: ValueId) -> Result<ValueId> {
    let terms = b.binary(Mul, state, column)?;
    b.reduce(ReduceKind::Sum, terms, &[2], true)
}
