//! Computes attention's queries, keys and values in one matrix product where they share an input.

use scull_ir::{Binary, Dim, Graph, Op, Range, Result, Tensor, ValueId};

use super::rewriter::{Rewriter, rewrite};

pub(super) fn pack_projections(graph: Graph) -> Result<Graph> {
    rewrite(graph, |r, node| {
        let Op::Attention(_) = node.op else { return Ok(None) };
        // Keys and values share an input even in cross-attention.
        let Some(source) = projection(r, node.inputs[2]).map(|projection| projection.source) else { return Ok(None) };
        let packed = (0..3).filter_map(|index| Some((index, projection(r, node.inputs[index])?)));
        let packed: Vec<(usize, Projection)> = packed.filter(|(_, projection)| projection.source == source).collect();
        if packed.len() < 2 {
            return Ok(None);
        }
        let weights = side_by_side(packed.iter().map(|(_, projection)| &projection.weights))?;
        let bias = side_by_side(packed.iter().map(|(_, projection)| &projection.bias))?;
        let (weights, bias) = (r.graph.constant(weights), r.graph.constant(bias));
        let product = r.add(Op::MatMul, &[source, weights])?;
        let product = r.binary(Binary::Add, product, bias)?;
        let (mut inputs, mut start) = (node.inputs.clone(), 0);
        for (index, projection) in packed {
            let mut ranges: Vec<Range> = r.shape(product).iter().map(|&size| Range::all(size)).collect();
            let width = projection.bias.len();
            *ranges.last_mut().expect("a product has axes") =
                Range { start: start.into(), step: 1, length: width.into() };
            start += width;
            let part = r.add(Op::Slice(ranges), &[product])?;
            let heads = r.reshape(part, r.shape(projection.heads).to_vec())?;
            r.release_if_sole(projection.constant);
            inputs[index] = r.add(Op::Expand(r.shape(inputs[index]).to_vec()), &[heads])?;
        }
        r.add(node.op.clone(), &inputs).map(Some)
    })
}

/// `heads = reshape(source . weights + bias)`, with both constants as matrices.
struct Projection {
    heads: ValueId,
    source: ValueId,
    /// Holds `weights`.
    constant: ValueId,
    weights: Tensor,
    bias: Tensor,
}

fn projection(r: &Rewriter, operand: ValueId) -> Option<Projection> {
    let heads = r.expanded(operand).filter(|_| r.is_sole(operand)).unwrap_or(operand);
    let flat = r.reshaped(heads).filter(|&flat| r.is_sole(heads) && r.is_sole(flat) && r.is_f32(flat))?;
    let biased = r.binary_of(flat, Binary::Add);
    let product = biased.map_or(flat, |(product, _)| product);
    let (Op::MatMul, &[source, constant]) = r.made_by(product).filter(|_| r.is_sole(product))? else { return None };
    let is_movable = |own: &Tensor| own.shape().len() == 2 && !own.is_empty() && r.may_rewrite(constant);
    let weights = r.graph[constant].constant.clone().filter(is_movable)?;
    let row = [1, weights.shape()[1]];
    let bias = match biased {
        Some((_, bias)) if r.shape(bias).last() != Some(&Dim::from(row[1])) => return None,
        Some((_, bias)) => r.graph[bias].constant.as_ref()?.reshaped(&row).ok()?,
        None => Tensor::zeros(weights.dtype(), &row).ok()?,
    };
    Some(Projection { heads, source, constant, weights, bias })
}

/// Joins f32 matrices of equal height.
fn side_by_side<'a>(parts: impl Iterator<Item = &'a Tensor> + Clone) -> Result<Tensor> {
    let rows = parts.clone().map(|part| part.shape()[0]).max().unwrap_or(0);
    let width = parts.clone().map(|part| part.shape()[1]).sum();
    let mut joined = Tensor::zeroed_weights(scull_ir::DType::F32, &[rows, width])?;
    let mut start = 0;
    for part in parts {
        let columns = part.shape()[1];
        let targets = joined.as_slice_mut::<f32>()?.chunks_exact_mut(width);
        for (target, row) in targets.zip(part.as_slice::<f32>()?.chunks_exact(columns)) {
            target[start..start + columns].copy_from_slice(row);
        }
        start += columns;
    }
    Ok(joined)
}

#[cfg(test)]
mod tests {
    use scull_ir::{Attention, ZeroedRows};

    use super::*;
    use crate::passes::testing::Sketch;

    #[test]
    fn projections_of_one_input_become_one_product() {
        let s = Sketch::default();
        let (x, memory) = (s.input("x", &[5, 4]), s.input("memory", &[5, 4]));
        let inputs = [x, memory, memory].map(|source| s.reshape(s.linear(source, 6), 1, &[5, 2, 3]));
        let attention = Op::Attention(Attention::new(0.5, false, ZeroedRows::None));
        s.expect(
            pack_projections,
            &[s.op(attention, &inputs)],
            &[
                "%0: f32[n, 5, 6] = MatMul(x, const[4, 6])",
                "%1: f32[n, 5, 6] = Add(%0, const[1, 1, 6])",
                "%2: f32[n, 5, 2, 3] = Reshape(%1)",
                "%3: f32[n, 5, 12] = MatMul(memory, const[4, 12])",
                "%4: f32[n, 5, 12] = Add(%3, const[1, 1, 12])",
                "%5: f32[n, 5, 6] = Slice(%4)",
                "%6: f32[n, 5, 2, 3] = Reshape(%5)",
                "%7: f32[n, 5, 6] = Slice(%4)",
                "%8: f32[n, 5, 2, 3] = Reshape(%7)",
                "%9: f32[n, 5, 2, 3] = Attention[0.5](%2, %6, %8)",
                "return %9",
            ],
        );
    }
}
