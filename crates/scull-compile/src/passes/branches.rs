//! Makes one product of two pointwise convolutions whose results are added, as a residual block's last and its shortcut are.
//!
//! That saves storing one of the results and reading it back. Their inputs are made side by side, which mostly costs nothing.

use scull_ir::{Binary, Dim, Graph, Op, Result, ValueId};

use super::rewriter::{Rewriter, rewrite};

pub(super) fn join_branches(graph: Graph) -> Result<Graph> {
    rewrite(graph, |r, node| {
        let (Op::Binary(Binary::Add), &[a, b], false) = (&node.op, &node.inputs[..], r.is_sensitive) else {
            return Ok(None);
        };
        let Some((a, b)) = branch(r, a).zip(branch(r, b)) else { return Ok(None) };
        let axis = r.graph.rank(a.input) - 1;
        let ([filters, one], [others, other]) = (a.size, b.size);
        // Even if both inputs have to be copied, that is less than was stored.
        if r.shape(a.input)[..axis] != r.shape(b.input)[..axis] || filters != others || 2 * (one + other) > filters {
            return Ok(None);
        }
        let input = r.add(Op::Concat { axis }, &[a.input, b.input])?;
        let weights = r.add(Op::Concat { axis }, &[a.weights, b.weights])?;
        [a.weights, b.weights].into_iter().for_each(|weights| r.release_if_sole(weights));
        let sum = r.add(a.op, &[input, weights])?;
        match (a.bias, b.bias) {
            (Some(a), Some(b)) => {
                r.binary(Binary::Add, a, b).and_then(|bias| r.binary(Binary::Add, sum, bias)).map(Some)
            }
            (Some(bias), None) | (None, Some(bias)) => r.binary(Binary::Add, sum, bias).map(Some),
            (None, None) => Ok(Some(sum)),
        }
    })
}

struct Branch {
    op: Op,
    input: ValueId,
    weights: ValueId,
    /// The filters and the channels.
    size: [usize; 2],
    bias: Option<ValueId>,
}

fn branch(r: &Rewriter, value: ValueId) -> Option<Branch> {
    let biased = r.binary_of(value, Binary::Add).filter(|&(_, bias)| {
        r.graph[bias].constant.is_some() && r.shape(bias).iter().rev().skip(1).all(|&size| size == Dim::ONE)
    });
    let product = biased.map_or(value, |(product, _)| product);
    let (op @ Op::Conv(conv), inputs @ &[input, weights]) = r.made_by(product)? else { return None };
    let [filters, ref kernel @ .., channels] = *r.graph[weights].constant.as_ref()?.shape() else { return None };
    let is_pointwise = kernel.iter().chain(&conv.strides).all(|&size| size == 1)
        && conv.pads.iter().all(|&pad| pad == (Dim::ZERO, Dim::ZERO));
    // Each input must start on a whole vector.
    let suits = is_pointwise && conv.groups == 1 && channels % 16 == 0 && r.is_f32(input);
    (suits && r.is_sole(value) && r.is_sole(product) && r.may_rewrite(weights) && r.has_trained_weights(op, inputs))
        .then(|| Branch {
            op: op.clone(),
            input,
            weights,
            size: [filters, channels],
            bias: biased.map(|(_, bias)| bias),
        })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::passes::testing::Sketch;

    #[test]
    fn a_shortcut_joins_the_last_convolution_unless_another_reads_it() {
        let s = Sketch::default();
        let x = s.input("x", &[3, 3, 16]);
        let [main, shortcut] = [s.input("y", &[3, 3, 32]), x].map(|x| s.add(s.conv(x, 96, 1), s.constant(&[96])));
        let sum = s.add(main, shortcut);
        s.expect(
            join_branches,
            &[sum],
            &[
                "%0: f32[n, 3, 3, 48] = Concat[3](y, x)",
                "%1: f32[n, 3, 3, 96] = Conv(%0, const[96, 1, 1, 48])",
                "%2: f32[n, 3, 3, 96] = Add(%1, const[1, 1, 1, 96])",
                "return %2",
            ],
        );
        assert!(!join_branches(s.finish(&[sum, shortcut])).unwrap().to_string().contains("Concat"));
    }
}
