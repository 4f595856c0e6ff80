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
