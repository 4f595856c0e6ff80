//! Computes only the rows that a slice keeps, such as a transformer's class token or its last one.

use std::collections::{BTreeMap, HashMap};

use scull_ir::{Dim, Graph, Node, Op, Range, Result, ValueId};

use super::rewriter::{Rewriter, rewrite};

pub(super) fn slice_early(graph: Graph) -> Result<Graph> {
    rewrite(graph, |r, node| {
        let (Op::Slice(ranges), &[x]) = (&node.op, &node.inputs[..]) else { return Ok(None) };
        let mut cuts =
            ranges.iter().zip(r.shape(x)).enumerate().filter(|&(_, (&range, &size))| range != Range::all(size));
        let (Some((axis, (&range, size))), None) = (cuts.next(), cuts.next()) else { return Ok(None) };
        // The rows may have to be copied together, so they must be few.
        if range.length.size().is_none_or(|length| length == 0 || size.size().is_some_and(|size| size < 4 * length)) {
            return Ok(None);
        }
        let region = region(r, x, axis);
        if !region.iter().any(|member| is_product(&member.node.op)) {
            return Ok(None);
        }
        let mut sliced = HashMap::new();
        for Member { node, axis, input_axes } in region.into_iter().rev() {
            let (mut op, mut inputs) = (node.op, node.inputs);
            r.graph.origin = node.origin;
            for (input, axis) in inputs.iter_mut().zip(input_axes).filter_map(|(input, axis)| Some((input, axis?))) {
                *input = sliced.get(input).copied().map_or_else(|| slice(r, *input, axis, range), Ok)?;
            }
            if let Op::Reshape(shape) | Op::Expand(shape) = &mut op {
                shape[axis] = range.length;
            }
            sliced.insert(node.outputs[0], r.add(op, &inputs)?);
        }
        Ok(sliced.get(&x).copied())
    })
}

fn slice(r: &mut Rewriter, x: ValueId, axis: usize, range: Range) -> Result<ValueId> {
    let mut ranges: Vec<Range> = r.shape(x).iter().map(|&size| Range::all(size)).collect();
    ranges[axis] = range;
    r.add(Op::Slice(ranges), &[x])
}

fn is_product(op: &Op) -> bool {
    matches!(op, Op::MatMul | Op::BlockMatMul(_) | Op::QuantizedProduct(_) | Op::Attention(_))
}

/// A node of whose result only the slice along `axis` is needed.
struct Member {
    node: Node,
    axis: usize,
    /// For the inputs of which only the slice is needed in turn.
    input_axes: Vec<Option<usize>>,
}

/// The nodes that serve nothing but the slice of `x`, the last first.
fn region(r: &Rewriter, x: ValueId, axis: usize) -> Vec<Member> {
    // By producer: the axis, unless its readers disagree, and how many of them want only the slice.
    let mut wanted = BTreeMap::from_iter(r.graph[x].producer.map(|index| (index, (Some(axis), 1))));
    let mut members = Vec::new();
    while let Some((index, (axis, readers))) = wanted.pop_last() {
        let node = &r.graph.nodes()[index];
        let Some(axis) = axis.filter(|_| node.outputs.len() == 1 && r.uses(node.outputs[0]) == readers) else {
            continue;
        };
        let Some(input_axes) = input_axes(r, node, axis) else { continue };
        for (&input, &own) in node.inputs.iter().zip(&input_axes).filter(|(_, own)| own.is_some()) {
            if let Some(producer) = r.graph[input].producer {
                let (axis, readers) = wanted.entry(producer).or_insert((own, 0));
                (*axis, *readers) = (own.filter(|_| own == *axis), *readers + 1);
            }
        }
        members.push(Member { node: node.clone(), axis, input_axes });
    }
    members
}

/// `None` unless the node treats each position along this axis of its result by itself.
fn input_axes(r: &Rewriter, node: &Node, axis: usize) -> Option<Vec<Option<usize>>> {
    let (shape, mut axes) = (r.shape(node.outputs[0]), vec![None; node.inputs.len()]);
    let unless_repeated = |input: usize, axis: usize| (r.shape(node.inputs[input])[axis] != Dim::ONE).then_some(axis);
    let is_row = axis + 1 < shape.len();
    match &node.op {
        op if op.is_elementwise() => axes = (0..axes.len()).map(|input| unless_repeated(input, axis)).collect(),
        Op::Expand(_) if [Dim::ONE, shape[axis]].contains(&r.shape(node.inputs[0])[axis]) => {
            axes[0] = unless_repeated(0, axis);
        }
        Op::Reshape(_) if r.shape(node.inputs[0]).starts_with(&shape[..=axis]) => axes[0] = Some(axis),
        Op::Transpose(order) => axes[0] = Some(order[axis]),
        Op::Norm { .. } | Op::BlockMatMul(_) if is_row => axes[0] = Some(axis),
        Op::MatMul if is_row && r.graph.rank(node.inputs[1]) == 2 => axes[0] = Some(axis),
        Op::QuantizedProduct(product) if is_row && product.conv.is_none() => axes[0] = Some(axis),
        Op::Attention(attention) if axis == 1 && !attention.causal => {
            axes[0] = Some(axis);
            axes.iter_mut().skip(3).for_each(|mask| *mask = unless_repeated(3, 2));
        }
        _ => return None,
    }
    Some(axes)
}

#[cfg(test)]
mod tests {
    use scull_ir::{Attention, NormKind, ZeroedRows};

    use super::*;
    use crate::passes::testing::Sketch;

    /// A transformer's layer, and its second token.
    fn layer(s: &Sketch, is_causal: bool) -> [ValueId; 2] {
        let (x, mask) = (s.input("x", &[5, 4]), s.input("mask", &[1, 5, 5]));
        let heads = s.reshape(x, 1, &[5, 2, 2]);
        let mixed = s.op(Op::Attention(Attention::new(0.5, is_causal, ZeroedRows::None)), &[heads, heads, heads, mask]);
        let sum = s.add(x, s.reshape(mixed, 1, &[5, 4]));
        let normed = s.op(Op::Norm { kind: NormKind::Rms, epsilon: 1e-3 }, &[sum]);
        let y = s.add(sum, s.op(Op::MatMul, &[normed, s.constant(&[4, 4])]));
        let token = Range { start: Dim::ONE, step: 1, length: Dim::ONE };
        [normed, s.op(Op::Slice(vec![Range::all(s.batch()), token, Range::all(4.into())]), &[y])]
    }

    #[test]
    fn the_last_layer_computes_one_token() {
        let s = Sketch::default();
        s.expect(
            slice_early,
            &layer(&s, false)[1..],
            &[
                "%0: f32[n, 5, 2, 2] = Reshape(x)",
                "%1: f32[n, 1, 2, 2] = Slice(%0)",
                "%2: f32[n, 1, 1, 5] = Slice(mask)",
                "%3: f32[n, 1, 2, 2] = Attention[0.5](%1, %0, %0, %2)",
                "%4: f32[n, 1, 4] = Reshape(%3)",
                "%5: f32[n, 1, 4] = Slice(x)",
                "%6: f32[n, 1, 4] = Add(%5, %4)",
                "%7: f32[n, 1, 4] = Norm[Rms](%6)",
                "%8: f32[n, 1, 4] = MatMul(%7, const[4, 4])",
                "%9: f32[n, 1, 4] = Add(%6, %8)",
                "return %9",
            ],
        );
    }

    #[test]
    fn causal_attention_and_what_others_read_stay_whole() {
        for (is_causal, first, whole) in [(true, 1, "f32[n, 5, 2, 2] = Attention"), (false, 0, "f32[n, 5, 4] = Norm")] {
            let s = Sketch::default();
            let printed = slice_early(s.finish(&layer(&s, is_causal)[first..])).unwrap().to_string();
            assert!(printed.contains(whole) && printed.contains("f32[n, 1, 4] = MatMul"), "{printed}");
        }
    }
}
