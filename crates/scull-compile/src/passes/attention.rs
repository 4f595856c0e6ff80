//! Recognises `softmax(q . k * scale + mask) . v`, wherever the scale is and with or without a guard against NaN.
//! A quantised model may round the product and the weights.

use scull_ir::{Attention, Binary, Dim, Graph, Node, Op, Result, Unary, ValueId, ZeroedRows};

use super::quantized::rounding_of;
use super::rewriter::{Rewriter, rewrite};

pub(super) fn recognise_attention(graph: Graph) -> Result<Graph> {
    rewrite(graph, |r, node| {
        let Some(Found { q, transposed_k, v, mask, attention }) = find(r, node) else { return Ok(None) };
        // Whatever size turns out to be 1 on the way is repeated beforehand, which is a view.
        let (mut shape, leading) = (r.shape(node.inputs[0]).to_vec(), batch_and_heads(r, v));
        let [q, transposed_k] = [(q, 1), (transposed_k, 2)].map(|(value, from_end)| {
            let (mut full, depth) = (shape.clone(), shape.len() - from_end);
            full[depth] = r.shape(value)[depth];
            r.add(Op::Expand(full), &[value])
        });
        let mut inputs = Vec::new();
        for (value, axes) in [(q?, [0, 2, 1, 3]), (transposed_k?, [0, 3, 1, 2]), (v, [0, 2, 1, 3])] {
            let value = with_head_axis(r, value, leading)?;
            inputs.push(r.transpose(value, &axes)?);
        }
        if let Some(mask) = mask {
            let full = r.shape(mask).iter().zip(&shape).map(|(&own, &full)| if own == Dim::ONE { own } else { full });
            let mask = r.add(Op::Expand(full.collect()), &[mask])?;
            inputs.push(with_head_axis(r, mask, leading)?);
        }
        let result = r.add(Op::Attention(attention), &inputs)?;
        let result = r.transpose(result, &[0, 2, 1, 3])?;
        *shape.last_mut().expect("queries have axes") = r.shape(result)[3];
        r.reshape(result, shape).map(Some)
    })
}

/// Operands as the two products take them: `[B, H, S, D]`, or `[B * H, S, D]`.
struct Found {
    q: ValueId,
    transposed_k: ValueId,
    v: ValueId,
    mask: Option<ValueId>,
    attention: Attention,
}

fn find(r: &Rewriter, node: &Node) -> Option<Found> {
    let (Op::MatMul, &[weights, v]) = (&node.op, &node.inputs[..]) else { return None };
    let (full, (weights, of_weights)) = (weights, rounding_of(r, unstretched(r, weights)));
    let guarded = nan_guarded(r, weights);
    let (Op::Softmax, &[logits]) = r.made_by(guarded.unwrap_or(weights))? else { return None };
    if !r.is_f32(v) || !r.is_sole(weights) || !r.is_sole(logits) {
        return None;
    }
    let choices = match r.binary_of(logits, Binary::Add) {
        Some((a, b)) => vec![(a, Some(b)), (b, Some(a))],
        None => vec![(logits, None)],
    };
    choices.into_iter().find_map(|(scores, mask)| {
        let mut scale = 1.0;
        let (product, of_product) = rounding_of(r, unscaled(r, unstretched(r, scores), &mut scale));
        let (Op::MatMul, &[q, transposed_k]) = r.made_by(product)? else { return None };
        let [q, transposed_k] = [q, transposed_k].map(|operand| {
            // Without a tiny factor, the product might overflow.
            let mut own = 1.0;
            let inner = unscaled(r, unstretched(r, operand), &mut own);
            let is_moderate = (1.0 / 64.0..=64.0).contains(&own) && of_product.is_none();
            scale *= if is_moderate { own } else { 1.0 };
            if is_moderate { inner } else { operand }
        });
        let rank = r.graph.rank(q);
        let same_batch = |value: ValueId| {
            let is_one = |value: ValueId| r.shape(value)[..rank - 2].iter().map(|&size| size == Dim::ONE);
            r.graph.rank(value) == rank && is_one(value).eq(is_one(q))
        };
        let fits = (rank == 3 || rank == 4) && same_batch(transposed_k) && same_batch(v) && r.spans(product, full);
        let zeroed = if guarded.is_some() { ZeroedRows::All } else { ZeroedRows::None };
        let attention = Attention { rounded: [of_product, of_weights], ..Attention::new(scale as f32, false, zeroed) };
        // Kernels subtract the largest score before scaling, which needs a positive scale.
        let fits = fits && r.is_sole(product) && attention.scale.is_normal() && scale > 0.0;
        fits.then_some(Found { q, transposed_k, v, mask, attention })
    })
}

/// What an `Expand` with one reader repeats, along axes that may or may not have size 1. Any other value is given back.
fn unstretched(r: &Rewriter, value: ValueId) -> ValueId {
    r.expanded(value).filter(|&source| r.is_sole(value) && r.spans(source, value)).unwrap_or(value)
}

/// `p` if the value is `select(is_nan(p), 0, p)` and nothing else reads `p`.
fn nan_guarded(r: &Rewriter, value: ValueId) -> Option<ValueId> {
    let (Op::Select, &[is_nan, zero, p]) = r.made_by(value)? else { return None };
    (r.unary_of(is_nan, Unary::IsNan)? == p && r.graph.scalar_value(zero)? == 0.0 && r.uses(p) == 2).then_some(p)
}

/// Moves constant factors out of a value and into `scale`.
fn unscaled(r: &Rewriter, mut value: ValueId, scale: &mut f64) -> ValueId {
    while let Some((inner, factor)) = r.scaled(value).filter(|_| r.is_sole(value)) {
        (value, *scale) = (inner, *scale * factor);
    }
    value
}

/// The two axes that a reshape merged into the first of three, if it did. Splitting them again cancels that reshape,
/// which would be a copy.
fn batch_and_heads(r: &mut Rewriter, value: ValueId) -> Option<[Dim; 2]> {
    let &[batch, heads, ..] = r.reshaped(value).map(|source| r.shape(source)).filter(|shape| shape.len() == 4)? else {
        return None;
    };
    (r.graph.dims.mul(batch, heads) == r.shape(value)[0]).then_some([batch, heads])
}

fn with_head_axis(r: &mut Rewriter, value: ValueId, leading: Option<[Dim; 2]>) -> Result<ValueId> {
    let &[merged, rows, columns] = r.shape(value) else { return Ok(value) };
    let [batch, heads] = leading.filter(|_| merged != Dim::ONE).unwrap_or([merged, Dim::ONE]);
    r.reshape(value, vec![batch, heads, rows, columns])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::passes::testing::Sketch;

    /// The attention weights, and the values to apply them to.
    fn weights(s: &Sketch) -> (ValueId, ValueId) {
        let [q, k, v] = ["q", "k", "v"].map(|name| s.input(name, &[5, 3, 4]));
        let q = s.with(Binary::Mul, s.transpose(q, &[0, 2, 1, 3]), 0.5);
        let scores = s.with(Binary::Div, s.op(Op::MatMul, &[q, s.transpose(k, &[0, 2, 3, 1])]), 4.0);
        (s.op(Op::Softmax, &[s.add(s.input("mask", &[1, 1, 5]), scores)]), s.transpose(v, &[0, 2, 1, 3]))
    }

    #[test]
    fn scales_mask_and_guard_become_one_node() {
        let s = Sketch::default();
        let (p, v) = weights(&s);
        let guarded = s.op(Op::Select, &[s.unary(Unary::IsNan, p), s.scalar(4, 0.0), p]);
        let y = s.transpose(s.op(Op::MatMul, &[guarded, v]), &[0, 2, 1, 3]);
        s.expect(recognise_attention, &[y], &["%0: f32[n, 5, 3, 4] = Attention[0.125](q, k, v, mask)", "return %0"]);
        let graph = super::super::optimise(s.finish(&[y])).unwrap();
        assert!(matches!(graph.nodes()[0].op, Op::Attention(Attention { zeroed: ZeroedRows::All, .. })));
    }

    #[test]
    fn heads_that_were_merged_with_the_batch_need_no_copy() {
        let s = Sketch::default();
        let merged = |name| s.reshape(s.transpose(s.input(name, &[5, 3, 4]), &[0, 2, 1, 3]), 3, &[5, 4]);
        let [q, k, v] = ["q", "k", "v"].map(merged);
        let weights = s.op(Op::Softmax, &[s.op(Op::MatMul, &[q, s.transpose(k, &[0, 2, 1])])]);
        let y = s.transpose(s.reshape(s.op(Op::MatMul, &[weights, v]), 1, &[3, 5, 4]), &[0, 2, 1, 3]);
        s.expect(recognise_attention, &[y], &["%0: f32[n, 5, 3, 4] = Attention[1](q, k, v)", "return %0"]);
    }

    #[test]
    fn weights_that_are_an_output_stay() {
        let s = Sketch::default();
        let (p, v) = weights(&s);
        let graph = super::super::optimise(s.finish(&[s.op(Op::MatMul, &[p, v]), p])).unwrap();
        assert!(graph.to_string().contains("Softmax") && !graph.to_string().contains("Attention"));
    }
}
