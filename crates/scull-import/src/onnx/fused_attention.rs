//! The attention operators of ONNX Runtime's `com.microsoft` domain, as its CPU kernels compute them.

use scull_ir::Binary::{Add, And, Less, LessOrEqual, Sub};
use scull_ir::{DType, Dim, NormKind, PadMode, Relation, Result, Unary, ValueId, bail, ensure};

use super::Lowering::{Many, One};
use super::attention::{after_cache, rotate_at, used_angles};
use super::call::unsupported;
use super::fused::sum;
use super::{Call, Table};
use crate::lower::{self, Builder, Reach, Scoring, term};

pub const OPERATORS: Table = &[
    ("com.microsoft.Attention", Many(self_attention)),
    ("com.microsoft.GroupQueryAttention", Many(group_query_attention)),
    ("com.microsoft.MultiHeadAttention", Many(multi_head_attention)),
    ("com.microsoft.RotaryEmbedding", One(rotary_embedding)),
];

/// Projects its input too. Its cache is one tensor `[2, B, H, P, D]`.
pub(super) fn self_attention(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    c.expect_int("do_rotary", 0)?;
    c.expect_int("past_present_share_buffer", 0)?;
    c.ignore(&["rotary_embedding_dim"]);
    c.refuse_inputs(6, &["past_sequence_length"])?;
    let product = b.matmul(c.input(0)?, c.input(1)?)?;
    let (packed, heads) = (sum(b, &[Some(product), c.optional(2)])?, c.optional_int("num_heads")?);
    let [_, _, width] = b.shape(packed)[..] else { bail!(Model, "expected an input of rank 3") };
    let third = b.graph.dims.floor_div(width, Dim::Fixed(3));
    let widths = c.ints("qkv_hidden_sizes")?.map_or(vec![third; 3], |widths| lower::fixed(&widths));
    let [query, key, value] = b.split(packed, 2, &widths)?[..] else { bail!(Model, "expected 3 hidden sizes") };
    let mut past = [None; 2];
    if let Some(both) = c.optional(4) {
        ensure!(b.rank(both) == 5, Model, "expected a cache of rank 5, found {}", b.rank(both));
        past = [Some(b.pick(both, 0, Dim::ZERO)?), Some(b.pick(both, 0, Dim::ONE)?)];
    }
    let operands = [b.by_head(query, heads)?, b.by_head(key, heads)?, b.by_head(value, heads)?];
    let [y, key, value] = attend_with_padding(b, c, operands, past, [c.optional(3), c.optional(5)])?;
    if !c.wants(1) {
        return Ok(vec![y]);
    }
    let halves = [b.unsqueeze(key, &[0])?, b.unsqueeze(value, &[0])?];
    Ok(vec![y, b.concat(&halves, 0)?])
}

fn multi_head_attention(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    c.refuse_inputs(8, &["past_sequence_length", "cache_indirection"])?;
    let (first, heads) = (c.input(0)?, c.optional_int("num_heads")?);
    // Keys and values of rank 4 come from a cache, and have their bias already.
    let cached = c.optional(1).is_some_and(|key| b.rank(key) == 4);
    let mut operands = match (c.optional(1), c.optional(2)) {
        (Some(key), Some(value)) => [b.by_head(first, heads)?, b.by_head(key, heads)?, b.by_head(value, heads)?],
        (Some(both), None) => [b.by_head(first, heads)?, unpacked(b, both, 0)?, unpacked(b, both, 1)?],
        _ => [unpacked(b, first, 0)?, unpacked(b, first, 1)?, unpacked(b, first, 2)?],
    };
    if let Some(biases) = c.optional(3) {
        ensure!(b.rank(biases) == 1, Model, "the bias must be a vector");
        let shapes = operands.map(|operand| b.shape(operand).split_off(2));
        let widths = shapes.each_ref().map(|shape| b.graph.dims.product(shape));
        for (part, bias) in b.split(biases, 0, &widths)?.into_iter().enumerate().take(if cached { 1 } else { 3 }) {
            let bias = b.reshape(bias, shapes[part].clone())?;
            operands[part] = b.binary(Add, operands[part], bias)?;
        }
    }
    let (past, masks) = ([c.optional(6), c.optional(7)], [c.optional(4), c.optional(5)]);
    attend_with_padding(b, c, operands, past, masks).map(Vec::from)
}

/// One of the operands in `[B, S, H, parts, D]`.
fn unpacked(b: &mut Builder, packed: ValueId, part: usize) -> Result<ValueId> {
    ensure!(b.rank(packed) == 5, Model, "expected packed operands of rank 5, found {}", b.rank(packed));
    b.pick(packed, 3, part.into())
}

/// Gives the result `[B, S, H * D]`, and all keys and values as `[B, H, S, D]`.
fn attend_with_padding(
    b: &mut Builder,
    c: &Call,
    [query, new_key, new_value]: [ValueId; 3],
    past: [Option<ValueId>; 2],
    [padding, mut mask]: [Option<ValueId>; 2],
) -> Result<[ValueId; 3]> {
    let (key, value) = (after_cache(b, past[0], new_key)?, after_cache(b, past[1], new_value)?);
    let ([batch, queries, _, _], keys, dtype) = (b.image_sizes(query)?, b.shape(key)[1], b.dtype(query));
    let (seen, hidden) = (b.scalar(dtype, 0.0)?, b.scalar(dtype, c.float("mask_filter_value", -10000.0)?)?);
    if let Some(padding) = padding {
        let real = real_keys(b, padding, batch, keys)?;
        let penalties = b.select(real, seen, hidden)?;
        mask = b.with_mask(mask, penalties, dtype)?;
    }
    let unidirectional = c.flag("unidirectional", false)?;
    let causal = unidirectional && queries == keys && past[0].is_none();
    if unidirectional && !causal {
        // The last query sees every key, however many are new.
        let (cached, last) = (b.graph.dims.sub(keys, b.shape(new_key)[1]), b.graph.dims.sub(queries, Dim::ONE));
        let (rows, columns) = (b.positions(DType::I64, queries, 0, 2)?, b.positions(DType::I64, keys, 1, 2)?);
        let seen = b.compute((term(rows) + cached).at_least(columns) | term(rows).equals(last))?;
        mask = b.with_mask(mask, seen, dtype)?;
    }
    let y = b.attend([query, key, value], Scoring { scale: scale(c)?, mask, causal, cap: 0.0 })?;
    Ok([b.join_heads(y, 3)?, b.heads_first(key)?, b.heads_first(value)?])
}

fn scale(c: &Call) -> Result<Option<f64>> {
    Ok(c.optional_float("scale")?.filter(|&scale| scale != 0.0))
}

/// Booleans that fit the scores, from flags `[B, keys]` or `[B, queries, keys]`, or from a vector of each sequence's
/// end and then perhaps each one's start.
fn real_keys(b: &mut Builder, padding: ValueId, batch: Dim, keys: Dim) -> Result<ValueId> {
    let flags = match b.shape(padding)[..] {
        [length] => {
            let ends = b.take_range(padding, 0, Dim::ZERO, batch)?;
            let (before_end, rest) = (b.keys_below(ends, keys)?, b.graph.dims.sub(length, batch));
            let missing = b.graph.dims.sub(batch, rest);
            let stray = b.graph.dims.mul(rest, missing);
            b.graph.require(stray, Relation::Equal, Dim::ZERO, "the numbers of a mask's ends and starts")?;
            let starts = b.take_range(padding, 0, batch, rest)?;
            let starts = b.pad(starts, &[(Dim::ZERO, missing)], PadMode::Constant(0.0))?;
            let early = b.keys_below(starts, keys)?;
            let started = b.unary(Unary::Not, early)?;
            return b.binary(And, before_end, started);
        }
        [_, _] => b.unsqueeze(padding, &[1, 2])?,
        [_, _, _] => b.unsqueeze(padding, &[1])?,
        ref other => bail!(Unsupported, "a padding mask of rank {} is not supported", other.len()),
    };
    let zero = b.scalar(b.dtype(flags), 0.0)?;
    b.binary(Less, zero, flags)
}

fn rotary_embedding(b: &mut Builder, c: &Call) -> Result<ValueId> {
    c.expect_int("is_packed_batching", 0)?;
    if let Some(scale) = c.optional_float("scale")?.filter(|&scale| scale != 1.0) {
        return Err(unsupported("scale", scale));
    }
    let (input, tables) = (c.input(0)?, [used_angles(b, c, c.input(2)?)?, used_angles(b, c, c.input(3)?)?]);
    let x = match (&b.shape(input)[..], &b.shape(tables[0])[..], c.int("num_heads", 0)?) {
        (&[batch, length, width], &[_, half], 0) => {
            let size = b.graph.dims.mul(half, Dim::Fixed(2));
            let heads = b.graph.dims.floor_div(width, size);
            b.reshape(input, vec![batch, length, heads, size])?
        }
        (_, _, heads) => b.by_head(input, Some(heads))?,
    };
    // A single position is that of the first token.
    let (mut positions, length) = (b.cast(c.input(1)?, DType::I64)?, b.shape(x)[1]);
    if b.rank(positions) < 2 || b.shape(positions) == [Dim::ONE; 2] {
        let (first, steps) = (b.reshape(positions, vec![Dim::ONE; 2])?, b.counting(DType::I64, length)?);
        positions = b.binary(Add, first, steps)?;
    }
    let rotated = rotate_at(b, x, tables, positions, c.flag("interleaved", false)?)?;
    b.join_heads(rotated, b.rank(input))
}

/// Each sequence has its own length, so its new keys go to its own place in the cache.
fn group_query_attention(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    c.refuse_inputs(12, &["k_scale", "v_scale"])?;
    c.refuse_inputs(16, &["query_seqlens"])?;
    c.expect_int("qk_output", 0)?;
    c.expect_int("sliding_window_cache", 0)?;
    let [mut query, mut key, value] = grouped_operands(b, c)?;
    let ([batch, length, heads, _], dtype) = (b.image_sizes(query)?, b.dtype(query));
    let (total, last) = (b.size(c.input(6)?)?, b.cast(c.input(5)?, DType::I64)?);
    let last = b.reshape(last, vec![batch])?;
    // The first prompt starts at 0, and may be padded at its end.
    let (counts, prompt) = (b.affine(last, 1.0, 1.0)?, b.is_equal(total, length));
    let (new, prompt, zero) =
        (b.number(DType::I64, length)?, b.number(DType::Bool, prompt)?, b.scalar(DType::I64, 0.0)?);
    let first = b.binary(Sub, counts, new)?;
    let first = b.select(prompt, zero, first)?;

    let interleaved = c.flag("rotary_interleaved", false)?;
    if c.flag("do_rotary", false)? {
        let (steps, starts) = (b.counting(DType::I64, length)?, b.align(first, 0, 2)?);
        let positions = c.optional(9).map_or_else(|| b.binary(Add, starts, steps), Ok)?;
        for operand in [&mut query, &mut key] {
            *operand = rotate_at(b, *operand, [c.input(7)?, c.input(8)?], positions, interleaved)?;
        }
    }
    let present =
        [cache_with(b, c.optional(3), key, first, total)?, cache_with(b, c.optional(4), value, first, total)?];
    let [key, value] = present.map(|cache| b.take_range(cache, 2, Dim::ZERO, total));
    let mut operands = [query, b.heads_first(key?)?, b.heads_first(value?)?];

    let filled = b.keys_below(counts, total)?;
    let mask = b.with_mask(c.optional(10), filled, dtype)?;
    let before = Some(c.int("local_window_size", -1)?).filter(|&size| size >= 0).map(|size| size - 1);
    let reach = Reach { before, after: c.flag("causal", true)?.then_some(0) };
    let mut mask = b.with_reach(mask, [query, operands[1]], first, reach)?;
    // A sink is one more key, whose score comes from the mask alone and whose value is zero.
    let smooth = (c.int("smooth_softmax", 0)? == 1).then(|| b.scalar(dtype, 0.0)).transpose()?;
    if let (Some(sinks), Some(others)) = (c.optional(11).or(smooth), mask) {
        let sinks = b.align(sinks, 1, 4)?;
        let parts = [
            b.expand(others, vec![batch, heads, length, total])?,
            b.expand(sinks, vec![batch, heads, length, Dim::ONE])?,
        ];
        mask = Some(b.concat(&parts, 3)?);
        operands = [query, with_blank(b, operands[1], 1)?, with_blank(b, operands[2], 1)?];
    }
    let y = b.attend(operands, Scoring { scale: scale(c)?, cap: c.float("softcap", 0.0)?, mask, causal: false })?;
    Ok(vec![b.join_heads(y, 3)?, present[0], present[1]])
}

/// The queries, new keys and new values by head, with the first two normalised if they have weights for that.
fn grouped_operands(b: &mut Builder, c: &Call) -> Result<[ValueId; 3]> {
    let (first, heads, shared) = (c.input(0)?, c.required_int("num_heads")?, c.required_int("kv_num_heads")?);
    let mut operands = if let Some(key) = c.optional(1) {
        vec![b.by_head(first, Some(heads))?, b.by_head(key, Some(shared))?, b.by_head(c.input(2)?, Some(shared))?]
    } else {
        let packed = b.by_head(first, Some(heads.saturating_add(shared.saturating_mul(2))))?;
        b.split(packed, 2, &lower::fixed(&[heads, shared, shared]))?
    };
    let epsilon = c.float("qk_norm_epsilon", 1e-6)?;
    for (part, name) in ["q_norm_epsilon", "k_norm_epsilon"].into_iter().enumerate() {
        if let (Some(weight), epsilon) = (c.optional(14 + part), c.float(name, epsilon)?) {
            let normal = b.normalise(NormKind::Rms, operands[part], 3, epsilon)?;
            operands[part] = b.scale_and_shift(normal, 3, [Some(weight), None])?;
        }
    }
    Ok([operands[0], operands[1], operands[2]])
}

/// Appends zeros to one of the four axes.
fn with_blank(b: &mut Builder, x: ValueId, axis: usize) -> Result<ValueId> {
    let mut pads = [(Dim::ZERO, Dim::ZERO); 4];
    pads[axis].1 = Dim::ONE;
    b.pad(x, &pads, PadMode::Constant(0.0))
}

/// A cache `[B, H, P, D]` of at least `total` positions: the past up to each sequence's `first`, the new, and zeros.
fn cache_with(b: &mut Builder, past: Option<ValueId>, new: ValueId, first: ValueId, total: Dim) -> Result<ValueId> {
    let all = after_cache(b, past, new)?;
    let ([batch, joined, heads, _], length) = (b.image_sizes(all)?, b.shape(new)[1]);
    let held = b.graph.dims.sub(joined, length);
    let capacity = b.graph.dims.max(held, total);
    let (slots, first) = (b.counting(DType::I64, capacity)?, b.align(first, 0, 4)?);
    let (slots, held, blank) = (b.align(slots, 2, 4)?, b.number(DType::I64, held)?, b.number(DType::I64, joined)?);
    let (is_new, ahead) = (b.binary(LessOrEqual, first, slots)?, b.binary(Sub, slots, first)?);
    let moved = b.binary(Add, ahead, held)?;
    let moved = b.binary(scull_ir::Binary::Min, moved, blank)?;
    let sources = b.select(is_new, moved, slots)?;
    let (sources, all) = (b.expand(sources, vec![batch, heads, capacity, Dim::ONE])?, b.heads_first(all)?);
    let all = with_blank(b, all, 2)?;
    b.gather_nd(all, sources, 2)
}
