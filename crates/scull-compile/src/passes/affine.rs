//! Folds per-channel scales and shifts into each other, and into the weights of the product before or after them.

use scull_ir::{Binary, Dim, Graph, Node, Op, Result, Tensor, ValueId, error};

use super::rewriter::{Rewriter, rewrite};

pub(super) fn fold_affine(graph: Graph) -> Result<Graph> {
    rewrite(graph, |r, node| match node.op {
        Op::Binary(function @ (Binary::Add | Binary::Mul)) if is_per_channel(r, node.inputs[0], node.inputs[1]) => {
            absorbed(r, function, node.inputs[0], node.inputs[1])
        }
        Op::Conv(_) | Op::MatMul if has_weights(r, &node.op, &node.inputs) => from_input(r, node),
        _ => Ok(None),
    })
}

/// Whether `constant` is a scalar or a vector along the last axis that does not enlarge `x`. Huge values, as in masks,
/// are left alone: reordering would overflow them or let them swallow the others.
fn is_per_channel(r: &Rewriter, x: ValueId, constant: ValueId) -> bool {
    let Some(Ok(values)) = r.graph[constant].constant.as_ref().map(Tensor::as_slice::<f32>) else { return false };
    let is_vector = r.shape(constant).iter().rev().skip(1).all(|&size| size == Dim::ONE);
    is_vector && r.spans(x, constant) && !values.is_empty() && values.iter().all(|value| value.abs() < 1e6)
}

/// `(x, constant)` if the value is `function(x, constant)` per channel, and has no other reader.
fn peeled(r: &Rewriter, value: ValueId, function: Binary) -> Option<(ValueId, ValueId)> {
    r.binary_of(value, function).filter(|&(x, constant)| r.is_sole(value) && is_per_channel(r, x, constant))
}

fn has_weights(r: &Rewriter, op: &Op, inputs: &[ValueId]) -> bool {
    let is_product =
        matches!(op, Op::Conv(_) | Op::ConvTranspose(_)) || (*op == Op::MatMul && r.graph.rank(inputs[1]) == 2);
    is_product && r.is_f32(inputs[1]) && r.graph[inputs[1]].constant.as_ref().is_some_and(|weights| !weights.is_empty())
}

/// `function(x, constant)` at no extra cost, if what computed `x` can take the constant in.
fn absorbed(r: &mut Rewriter, function: Binary, x: ValueId, constant: ValueId) -> Result<Option<ValueId>> {
    if let Some((inner, earlier)) = peeled(r, x, function) {
        let merged = r.binary(function, earlier, constant)?;
        return r.binary(function, inner, merged).map(Some);
    }
    if function == Binary::Add {
        return Ok(None);
    }
    if let Some((inner, shift)) = peeled(r, x, Binary::Add) {
        let Some(scaled) = absorbed(r, Binary::Mul, inner, constant)? else { return Ok(None) };
        let shift = r.binary(Binary::Mul, shift, constant)?;
        return r.binary(Binary::Add, scaled, shift).map(Some);
    }
    let product = r.graph.producer(x).filter(|node| r.is_sole(x) && has_weights(r, &node.op, &node.inputs));
    let Some(Node { op, inputs, origin, .. }) = product.cloned() else { return Ok(None) };
    let scales = per_channel(r, constant, r.shape(x))?;
    let mut weights = take(r, inputs[1])?;
    let values = weights.as_slice_mut::<f32>()?;
    if op == Op::MatMul {
        values.chunks_exact_mut(scales.len()).for_each(|row| scale_each(row, &scales));
    } else {
        let filters = values.chunks_exact_mut(values.len() / scales.len());
        filters.zip(&scales).for_each(|(filter, scale)| filter.iter_mut().for_each(|weight| *weight *= scale));
    }
    let weights = r.graph.constant(weights);
    r.graph.origin = origin;
    r.add(op, &[inputs[0], weights]).map(Some)
}

/// Takes the scale and shift of a product's input into its weights and a bias.
fn from_input(r: &mut Rewriter, node: &Node) -> Result<Option<ValueId>> {
    // Padding is not shifted, so a shift can pass only through a convolution that has none.
    let (groups, is_padded) = match &node.op {
        Op::Conv(conv) => (conv.groups, conv.pads.iter().any(|&pad| pad != (Dim::ZERO, Dim::ZERO))),
        _ => (1, false),
    };
    let shifted = peeled(r, node.inputs[0], Binary::Add).filter(|_| !is_padded);
    let unshifted = shifted.map_or(node.inputs[0], |(x, _)| x);
    // A lone shift is a bias of the product before, where it costs no more than here.
    let Some((x, scale)) = peeled(r, unshifted, Binary::Mul) else { return Ok(None) };
    if r.shape(x).last().is_none_or(|channels| channels.size().is_none()) {
        return Ok(None);
    }
    let scales = per_channel(r, scale, r.shape(x))?;
    let shifts = shifted.map(|(_, shift)| per_channel(r, shift, r.shape(x))).transpose()?;
    let shifts = shifts.unwrap_or_else(|| vec![0.0; scales.len()]);
    let mut weights = take(r, node.inputs[1])?;
    let outputs = weights.shape()[usize::from(node.op == Op::MatMul)];
    let values = weights.as_slice_mut::<f32>()?;
    let mut bias = vec![0f64; outputs];
    if node.op == Op::MatMul {
        for ((row, &scale), &shift) in values.chunks_exact_mut(outputs).zip(&scales).zip(&shifts) {
            bias.iter_mut().zip(&*row).for_each(|(sum, &weight)| *sum += f64::from(weight * shift));
            row.iter_mut().for_each(|weight| *weight *= scale);
        }
    } else {
        let channels = scales.len() / groups;
        for (output, filter) in values.chunks_exact_mut(values.len() / outputs).enumerate() {
            let first = output / (outputs / groups) * channels;
            for tap in filter.chunks_exact_mut(channels) {
                bias[output] += tap.iter().zip(&shifts[first..]).map(|(w, shift)| f64::from(w * shift)).sum::<f64>();
                scale_each(tap, &scales[first..]);
            }
        }
    }
    let weights = r.graph.constant(weights);
    let product = r.add(node.op.clone(), &[x, weights])?;
    if shifted.is_none() {
        return Ok(Some(product));
    }
    let bias = r.graph.constant(Tensor::from_f64(scull_ir::DType::F32, &[outputs], &bias)?);
    r.binary(Binary::Add, product, bias).map(Some)
}

fn scale_each(weights: &mut [f32], scales: &[f32]) {
    weights.iter_mut().zip(scales).for_each(|(weight, scale)| *weight *= scale);
}

/// A per-channel constant as one number for each channel of `shape`.
fn per_channel(r: &Rewriter, constant: ValueId, shape: &[Dim]) -> Result<Vec<f32>> {
    let channels = shape.last().and_then(|channels| channels.size());
    let (channels, tensor) = channels.zip(r.graph[constant].constant.as_ref()).ok_or_else(not_constant)?;
    Ok(tensor.as_slice::<f32>()?.iter().copied().cycle().take(channels).collect())
}

/// Weights to change. If no other node reads them, they leave the graph and are changed without a copy.
fn take(r: &mut Rewriter, weights: ValueId) -> Result<Tensor> {
    let tensor = if r.is_sole(weights) { r.graph.release(weights) } else { r.graph[weights].constant.clone() };
    tensor.ok_or_else(not_constant)
}

fn not_constant() -> scull_ir::Error {
    error!(Model, "expected a constant of fixed size")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::passes::testing::Sketch;

    fn affine(s: &Sketch, x: ValueId, channels: usize) -> ValueId {
        s.add(s.mul(x, s.constant(&[channels])), s.constant(&[channels]))
    }

    #[test]
    fn chains_on_both_sides_fold_into_weights_and_one_bias() {
        let s = Sketch::default();
        let x = affine(&s, s.input("x", &[3, 3, 4]), 4);
        let grouped = s.op(Op::Conv(Sketch::window(0, 2)), &[x, s.constant(&[6, 2, 2, 2])]);
        let product = s.linear(affine(&s, s.input("z", &[4]), 4), 6);
        s.expect(
            fold_affine,
            &[affine(&s, affine(&s, grouped, 6), 1), affine(&s, product, 6)],
            &[
                "%0: f32[n, 2, 2, 6] = Conv(x, const[6, 2, 2, 2])",
                "%1: f32[n, 2, 2, 6] = Add(%0, const[1, 1, 1, 6])",
                "%2: f32[n, 6] = MatMul(z, const[4, 6])",
                "%3: f32[n, 6] = Add(%2, const[1, 6])",
                "return %1, %3",
            ],
        );
    }

    #[test]
    fn a_transposed_convolution_is_scaled_by_output_channel() {
        let s = Sketch::default();
        let y = s.op(Op::ConvTranspose(Sketch::window(0, 2)), &[s.input("x", &[3, 3, 4]), s.constant(&[4, 2, 2, 2])]);
        s.expect(
            fold_affine,
            &[affine(&s, y, 4)],
            &[
                "%0: f32[n, 4, 4, 4] = ConvTranspose(x, const[4, 2, 2, 2])",
                "%1: f32[n, 4, 4, 4] = Add(%0, const[1, 1, 1, 4])",
                "return %1",
            ],
        );
    }

    #[test]
    fn a_shift_does_not_pass_through_padding() {
        let s = Sketch::default();
        s.expect(
            fold_affine,
            &[s.conv(affine(&s, s.input("x", &[3, 3, 4]), 4), 5, 3)],
            &[
                "%0: f32[n, 3, 3, 4] = Mul(x, const[1, 1, 1, 4])",
                "%1: f32[n, 3, 3, 4] = Add(%0, const[1, 1, 1, 4])",
                "%2: f32[n, 3, 3, 5] = Conv(%1, const[5, 3, 3, 4])",
                "return %2",
            ],
        );
    }

    #[test]
    fn shared_weights_and_results_are_not_changed() {
        let s = Sketch::default();
        let weights = s.constant(&[4, 4]);
        let first = s.op(Op::MatMul, &[s.input("x", &[4]), weights]);
        let second = s.op(Op::MatMul, &[first, weights]);
        let [a, b] = [first, second].map(|y| s.with(Binary::Mul, y, 3.0));
        s.expect(
            fold_affine,
            &[b, a, s.op(Op::MatMul, &[b, weights])],
            &[
                "%0: f32[n, 4] = MatMul(x, const[4, 4])",
                "%1: f32[n, 4] = Mul(%0, 3)",
                "%2: f32[n, 4] = MatMul(%0, const[4, 4])",
                "%3: f32[n, 4] = MatMul(%2, const[4, 4])",
                "return %2, %1, %3",
            ],
        );
    }
}
