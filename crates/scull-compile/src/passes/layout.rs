//! Assigns the channels-last layout.
//!
//! Importers wrap each spatial operator in transposes. This pass moves every transpose down past the operators that do
//! not care about order, until it meets its inverse and both vanish.

use scull_ir::{Dim, Graph, Node, Op, Result, ValueId};

use super::rewriter::{Rewriter, rewrite};
use crate::axes::{inverse, permuted, reshape_groups};

pub(super) fn sink_transposes(graph: Graph) -> Result<Graph> {
    rewrite(graph, |r, node| {
        let Some(axes) = leading_transpose(r, node) else { return Ok(None) };
        if let Op::Reshape(shape) = &node.op {
            return past_reshape(r, node.inputs[0], &axes, shape);
        }
        let Some(op) = before_transpose(&node.op, &axes) else { return Ok(None) };
        let undo = inverse(&axes);
        let inputs = node.inputs.iter().map(|&input| r.transpose(input, &undo)).collect::<Result<Vec<_>>>()?;
        let result = r.add(op, &inputs)?;
        r.transpose(result, &axes).map(Some)
    })
}

/// The transpose to move past this node: that of an input which is as large as any other.
fn leading_transpose(r: &Rewriter, node: &Node) -> Option<Vec<usize>> {
    let is_large = |&input: &ValueId| !node.op.is_elementwise() || node.inputs.iter().all(|&o| r.spans(input, o));
    let (_, axes) = node.inputs.iter().copied().filter(is_large).find_map(|input| r.transposed(input))?;
    if let Op::Concat { .. } = node.op {
        let is_free = |&&input: &&ValueId| {
            r.graph[input].constant.is_some() || r.transposed(input).is_some_and(|(_, other)| other == axes)
        };
        // Copying parts into place turns them at no cost while rows stay whole, as when a key is added to a cache.
        let share = if axes.last() == Some(&(axes.len() - 1)) { 1 } else { 2 };
        return (share * node.inputs.iter().filter(is_free).count() >= node.inputs.len()).then_some(axes);
    }
    Some(axes)
}

/// The operator that does the same work on the inputs as they were before a transpose by `axes`.
fn before_transpose(op: &Op, axes: &[usize]) -> Option<Op> {
    let undo = inverse(axes);
    Some(match op {
        _ if op.is_elementwise() => op.clone(),
        Op::Softmax | Op::Norm { .. } if axes.last() == Some(&(axes.len() - 1)) => op.clone(),
        Op::Concat { axis } => Op::Concat { axis: axes[*axis] },
        Op::ArgReduce { largest, axis } => Op::ArgReduce { largest: *largest, axis: axes[*axis] },
        Op::Slice(ranges) => Op::Slice(permuted(ranges, &undo)),
        Op::Expand(shape) => Op::Expand(permuted(shape, &undo)),
        Op::Pad { pads, mode } => Op::Pad { pads: permuted(pads, &undo), mode: *mode },
        Op::Reduce { kind, first, end } => {
            let reduced = &axes[*first..*end];
            let (first, end) = (*reduced.iter().min()?, reduced.iter().max()? + 1);
            (end - first == reduced.len()).then_some(Op::Reduce { kind: *kind, first, end })?
        }
        _ => return None,
    })
}

/// Reshapes before transposing, if every run of axes that the reshape regroups was a run before the transpose too.
fn past_reshape(r: &mut Rewriter, input: ValueId, axes: &[usize], shape: &[Dim]) -> Result<Option<ValueId>> {
    let source = r.transpose(input, &inverse(axes))?;
    let (source_shape, input_shape) = (r.shape(source).to_vec(), r.shape(input).to_vec());
    // Each source axis' place among those that are not of size 1.
    let place = |axis: usize| source_shape[..axis].iter().filter(|&&size| size != Dim::ONE).count();
    // Axes of size 1 go before the next real one, or before the innermost, so that channels stay last.
    let mut next_place = place(axes.len()).saturating_sub(1);
    let mut places = vec![0; shape.len()];
    for (from, to) in reshape_groups(&mut r.graph.dims, &input_shape, shape).into_iter().rev() {
        let run: Vec<usize> =
            from.filter(|&axis| input_shape[axis] != Dim::ONE).map(|axis| place(axes[axis])).collect();
        if run.windows(2).any(|pair| pair[0] + 1 != pair[1]) {
            return Ok(None);
        }
        next_place = run.first().copied().unwrap_or(next_place);
        places[to].fill(2 * next_place + usize::from(!run.is_empty()));
    }
    let mut order: Vec<usize> = (0..shape.len()).collect();
    order.sort_by_key(|&axis| places[axis]);
    let reshaped = r.reshape(source, permuted(shape, &order))?;
    r.transpose(reshaped, &inverse(&order)).map(Some)
}

#[cfg(test)]
mod tests {
    use scull_ir::Unary;

    use super::*;
    use crate::passes::testing::Sketch;

    fn channels_first_conv(s: &Sketch, x: ValueId) -> ValueId {
        s.transpose(s.conv(s.transpose(x, &[0, 2, 3, 1]), 4, 1), &[0, 3, 1, 2])
    }

    #[test]
    fn one_conversion_remains_at_each_end() {
        let s = Sketch::default();
        let a = s.add(channels_first_conv(&s, s.input("x", &[3, 5, 6])), s.constant(&[4, 1, 1]));
        let gated = s.mul(a, s.unary(Unary::Sigmoid, s.mean(a, 2, 4)));
        s.expect(
            sink_transposes,
            &[channels_first_conv(&s, s.op(Op::Concat { axis: 1 }, &[a, gated]))],
            &[
                "%0: f32[n, 5, 6, 3] = Transpose[0, 2, 3, 1](x)",
                "%1: f32[n, 5, 6, 4] = Conv(%0, const[4, 1, 1, 3])",
                "%2: f32[n, 5, 6, 4] = Add(%1, const[1, 1, 1, 4])",
                "%3: f32[n, 1, 1, 4] = Reduce[Mean](%2)",
                "%4: f32[n, 1, 1, 4] = Sigmoid(%3)",
                "%5: f32[n, 5, 6, 4] = Mul(%2, %4)",
                "%6: f32[n, 5, 6, 8] = Concat[3](%2, %5)",
                "%7: f32[n, 5, 6, 4] = Conv(%6, const[4, 1, 1, 8])",
                "%8: f32[n, 4, 5, 6] = Transpose[0, 3, 1, 2](%7)",
                "return %8",
            ],
        );
    }

    #[test]
    fn a_cache_keeps_its_order() {
        let s = Sketch::default();
        let (past, new) = (s.input("past", &[3, 5, 4]), s.transpose(s.input("new", &[2, 3, 4]), &[0, 2, 1, 3]));
        s.expect(
            sink_transposes,
            &[s.op(Op::Concat { axis: 2 }, &[past, new])],
            &[
                "%0: f32[n, 3, 2, 4] = Transpose[0, 2, 1, 3](new)",
                "%1: f32[n, 3, 7, 4] = Concat[2](past, %0)",
                "return %1",
            ],
        );
    }

    #[test]
    fn flattening_pixels_into_a_sequence_costs_nothing() {
        let s = Sketch::default();
        let image = channels_first_conv(&s, s.input("x", &[3, 5, 6]));
        let sequence = s.transpose(s.reshape(image, 1, &[4, 30]), &[0, 2, 1]);
        s.expect(
            sink_transposes,
            &[sequence, s.reshape(image, 1, &[120])],
            &[
                "%0: f32[n, 5, 6, 3] = Transpose[0, 2, 3, 1](x)",
                "%1: f32[n, 5, 6, 4] = Conv(%0, const[4, 1, 1, 3])",
                "%2: f32[n, 4, 5, 6] = Transpose[0, 3, 1, 2](%1)",
                "%3: f32[n, 30, 4] = Reshape(%1)",
                "%4: f32[n, 120] = Reshape(%2)",
                "return %3, %4",
            ],
        );
    }
}
