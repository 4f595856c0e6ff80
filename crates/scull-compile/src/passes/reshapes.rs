//! Moves reshapes out from between an operator and the elementwise work that could be its epilogue.

use scull_ir::{Dim, Graph, Node, Op, Result, Shape, ValueId};

use super::rewriter::{Rewriter, rewrite};
use crate::axes::{permuted, reshape_groups};

pub(super) fn sink_reshapes(graph: Graph) -> Result<Graph> {
    rewrite(graph, |r, node| match &node.op {
        // A transpose that moves only axes of size 1 moves no element.
        Op::Transpose(axes) if axes.iter().filter(|&&axis| r.shape(node.inputs[0])[axis] != Dim::ONE).is_sorted() => {
            r.reshape(node.inputs[0], permuted(r.shape(node.inputs[0]), axes)).map(Some)
        }
        op if op.is_elementwise() => past_elementwise(r, node),
        _ => Ok(None),
    })
}

fn past_elementwise(r: &mut Rewriter, node: &Node) -> Result<Option<ValueId>> {
    let could_fuse = |&input: &ValueId| {
        let source = r.reshaped(input).filter(|&source| r.is_sole(input) && r.is_sole(source))?;
        let (op, _) = r.made_by(source)?;
        let is_large = node.inputs.iter().all(|&other| r.spans(input, other));
        (is_large && (op.takes_epilogue() || op.is_elementwise())).then_some((source, input))
    };
    // The latest producer is the one that fusion will pick.
    let Some((source, reshaped)) = node.inputs.iter().filter_map(could_fuse).max() else { return Ok(None) };
    let (before, after) = (r.shape(source).to_vec(), r.shape(reshaped).to_vec());
    let groups = reshape_groups(&mut r.graph.dims, &before, &after);
    // An operand can follow if, in every regrouped run of axes, it is broadcast along all or none.
    let operand_shape = |&input: &ValueId| {
        let mut shape = before.clone();
        for (from, to) in &groups {
            let real = || to.clone().filter(|&axis| after[axis] != Dim::ONE);
            match real().filter(|&axis| r.shape(input)[axis] == Dim::ONE).count() {
                0 => {}
                count if count == real().count() => shape[from.clone()].fill(Dim::ONE),
                _ => return None,
            }
        }
        Some(shape)
    };
    let Some(shapes) = node.inputs.iter().map(operand_shape).collect::<Option<Vec<Shape>>>() else { return Ok(None) };
    let inputs = node.inputs.iter().zip(shapes).map(|(&input, shape)| r.reshape(input, shape));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let result = r.add(node.op.clone(), &inputs)?;
    r.reshape(result, after).map(Some)
}

#[cfg(test)]
mod tests {
    use scull_ir::Unary;

    use super::*;
    use crate::passes::testing::Sketch;

    #[test]
    fn a_reshape_of_nothing_may_change_the_last_axis() {
        let s = Sketch::default();
        let y = s.mul(s.reshape(s.unary(Unary::Relu, s.input("x", &[0, 3])), 1, &[0, 8]), s.constant(&[8]));
        let graph = super::super::optimise(s.finish(&[y])).unwrap();
        assert_eq!(graph[graph.outputs[0].value].shape[1..], [Dim::ZERO, Dim::Fixed(8)]);
    }

    #[test]
    fn a_residual_follows_the_reshape_but_a_partial_broadcast_does_not() {
        let s = Sketch::default();
        let x = s.input("x", &[3, 4]);
        let product = s.op(Op::MatMul, &[s.reshape(x, 3, &[4]), s.constant(&[4, 4])]);
        let y = s.unary(Unary::Relu, s.add(s.reshape(product, 1, &[3, 4]), x));
        s.expect(
            sink_reshapes,
            &[s.add(y, s.constant(&[3, 1]))],
            &[
                "%0: f32[3*n, 4] = Reshape(x)",
                "%1: f32[3*n, 4] = MatMul(%0, const[4, 4])",
                "%2: f32[3*n, 4] = Add(%1, %0)",
                "%3: f32[3*n, 4] = Relu(%2)",
                "%4: f32[n, 3, 4] = Reshape(%3)",
                "%5: f32[n, 3, 4] = Add(%4, const[1, 3, 1])",
                "return %5",
            ],
        );
    }
}
