//! Recognises `softmax(q . k * scale + mask) . v`, wherever the scale is and with or without a guard against NaN.

use scull_ir::{Attention, Binary, Dim, Graph, Node, Op, Result, Unary, ValueId};

use super::rewriter::{Rewriter, rewrite};
use super::simplify::unexpanded;

pub(super) fn recognise_attention(graph: Graph) -> Result<Graph> {
    rewrite(graph, |r, node| {
        let Some(Found { q, transposed_k, v, mask, attention }) = find(r, node) else { return Ok(None) };
        let (leading, mut shape) = (batch_and_heads(r, v), r.shape(q).to_vec());
        let mut inputs = Vec::new();
        for (value, axes) in [(q, [0, 2, 1, 3]), (transposed_k, [0, 3, 1, 2]), (v, [0, 2, 1, 3])] {
            let value = with_head_axis(r, value, leading)?;
            inputs.push(r.transpose(value, &axes)?);
        }
        if let Some(mask) = mask {
            inputs.push(with_head_axis(r, unexpanded(r, mask).unwrap_or(mask), leading)?);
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
        let product = unscaled(r, scores, &mut scale);
        let (Op::MatMul, &[q, transposed_k]) = r.made_by(product)? else { return None };
        let (q, transposed_k) = (unscaled(r, q, &mut scale), unscaled(r, transposed_k, &mut scale));
        let rank = r.graph.rank(q);
        let same_batch = |value: ValueId| {
            let is_one = |value: ValueId| r.shape(value)[..rank - 2].iter().map(|&size| size == Dim::ONE);
            r.graph.rank(value) == rank && is_one(value).eq(is_one(q))
        };
        let fits = (rank == 3 || rank == 4) && same_batch(transposed_k) && same_batch(v) && r.spans(product, logits);
        let attention = Attention { scale: scale as f32, causal: false, zero_masked_rows: guarded.is_some() };
        // Kernels subtract the largest score before scaling, which needs a positive scale.
        let fits = fits && r.is_sole(product) && attention.scale.is_normal() && scale > 0.0;
        fits.then_some(Found { q, transposed_k, v, mask, attention })
    })
}

/// `p` if the value is `select(is_nan(p), 0, p)` and nothing else reads `p`.
fn nan_guarded(r: &Rewriter, value: ValueId) -> Option<ValueId> {
    let (Op::Select, &[is_nan, zero, p]) = r.made_by(value)? else { return None };
    (r.unary_of(is_nan, Unary::IsNan)? == p && r.graph.scalar_value(zero)? == 0.0 && r.uses(p) == 2).then_some(p)
}

/// Moves constant factors out of a value and into `scale`.
fn unscaled(r: &Rewriter, mut value: ValueId, scale: &mut f64) -> ValueId {
    while let Some((inner, factor)) = r.with_scalar(value, Binary::Mul).filter(|_| r.is_sole(value)) {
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
        assert!(matches!(graph.nodes()[0].op, Op::Attention(Attention { zero_masked_rows: true, .. })));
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
