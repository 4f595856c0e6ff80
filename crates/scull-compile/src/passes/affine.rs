//! Folds per-channel scales and shifts into the trained weights of the product before or after them.
//!
//! They then become terms of a sum that rounds anyway. Anywhere else they stay as they are: merging two of them could lose
//! a small one, or turn a whole number into one just below it.

use scull_ir::{Binary, Dim, Graph, Node, Op, Result, Tensor, Unary, ValueId, error};

use super::rewriter::{Rewriter, rewrite};

/// Scales and shifts stay below this, and so does the reciprocal of the largest scale. Folding then overflows nothing.
const MODERATE: f32 = 1e6;

pub(super) fn fold_affine(graph: Graph) -> Result<Graph> {
    rewrite(graph, |r, node| match node.op {
        _ if r.is_sensitive => Ok(None),
        Op::Binary(function) if is_foldable(r, function, node.inputs[0], node.inputs[1]) => {
            absorbed(r, function, node.inputs[0], node.inputs[1])
        }
        Op::Conv(_) | Op::MatMul => from_input(r, node),
        _ => Ok(None),
    })
}

/// Whether `function(x, constant)` is a moderate scale or shift, by a scalar or by a vector along `x`'s last axis.
fn is_foldable(r: &Rewriter, function: Binary, x: ValueId, constant: ValueId) -> bool {
    let Some(Ok(values)) = r.graph[constant].constant.as_ref().map(Tensor::as_slice::<f32>) else { return false };
    let sizes = values.iter().map(|value| if function == Binary::Div { 1.0 / value.abs() } else { value.abs() });
    let is_vector = r.shape(constant).iter().rev().skip(1).all(|&size| size == Dim::ONE);
    let least = match function {
        Binary::Add => 0.0,
        Binary::Mul | Binary::Div => 1.0 / MODERATE,
        _ => return false,
    };
    is_vector
        && r.spans(x, constant)
        && sizes.clone().all(|size| size < MODERATE)
        && sizes.clone().any(|size| size >= least)
}

/// `(x, constant)` if the value is a foldable `function(x, constant)`, and has no other reader.
fn peeled(r: &Rewriter, value: ValueId, function: Binary) -> Option<(ValueId, ValueId)> {
    r.binary_of(value, function).filter(|&(x, constant)| r.is_sole(value) && is_foldable(r, function, x, constant))
}

fn can_be_scaled(r: &Rewriter, op: &Op, inputs: &[ValueId]) -> bool {
    let has_room = |values: &[f32]| values.iter().fold(true, |fits, weight| fits & (weight.abs() < 1e30));
    r.has_trained_weights(op, inputs)
        && r.may_rewrite(inputs[1])
        && r.graph[inputs[1]].constant.as_ref().is_some_and(|weights| weights.as_slice().is_ok_and(has_room))
}

/// `function(x, constant)` at no extra cost, if `x` is a product that can take the constant in.
fn absorbed(r: &mut Rewriter, function: Binary, x: ValueId, constant: ValueId) -> Result<Option<ValueId>> {
    let (sum, bias) = peeled(r, x, Binary::Add).map_or((x, None), |(sum, bias)| (sum, Some(bias)));
    let Some(product) = r.graph.producer(sum).cloned() else { return Ok(None) };
    let sum = match function {
        Binary::Add if bias.is_some() && r.has_trained_weights(&product.op, &product.inputs) => sum,
        Binary::Mul | Binary::Div if r.is_sole(sum) && can_be_scaled(r, &product.op, &product.inputs) => {
            let scales = scales(r, function, constant, r.shape(sum))?;
            with_scaled_filters(r, product, &scales)?
        }
        _ => return Ok(None),
    };
    let Some(bias) = bias else { return Ok(Some(sum)) };
    let bias = r.binary(function, bias, constant)?;
    r.binary(Binary::Add, sum, bias).map(Some)
}

fn with_scaled_filters(r: &mut Rewriter, Node { op, inputs, origin, .. }: Node, scales: &[f32]) -> Result<ValueId> {
    let mut weights = take(r, inputs[1])?;
    let values = weights.as_slice_mut::<f32>()?;
    if op == Op::MatMul {
        values.chunks_exact_mut(scales.len()).for_each(|row| scale_each(row, scales));
    } else {
        let filters = values.chunks_exact_mut(values.len() / scales.len());
        filters.zip(scales).for_each(|(filter, scale)| filter.iter_mut().for_each(|weight| *weight *= scale));
    }
    let weights = r.graph.constant(weights);
    r.graph.origin = origin;
    r.add(op, &[inputs[0], weights])
}

/// Whether a value is a norm or a trained product, perhaps activated, and so has been rounded at its own size. Any other may
/// be exact and cancel a shift exactly, as a year does its mean, or a mask its one.
fn is_rounded(r: &Rewriter, value: ValueId) -> bool {
    let activated = match r.made_by(value) {
        Some((Op::Unary(Unary::Relu | Unary::HardSwish | Unary::Swish | Unary::Gelu | Unary::GeluTanh), &[x])) => x,
        _ => value,
    };
    let biased = r.binary_of(activated, Binary::Add).filter(|&(_, bias)| r.graph[bias].constant.is_some());
    r.made_by(biased.map_or(activated, |(sum, _)| sum))
        .is_some_and(|(op, inputs)| matches!(op, Op::Norm { .. }) || r.has_trained_weights(op, inputs))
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
    let by = |function| peeled(r, unshifted, function).map(|(x, constant)| (x, function, constant));
    let Some((x, function, constant)) = by(Binary::Mul).or_else(|| by(Binary::Div)) else { return Ok(None) };
    let has_channels = r.shape(x).last().is_some_and(|channels| channels.size().is_some());
    if !has_channels || (shifted.is_some() && !is_rounded(r, x)) || !can_be_scaled(r, &node.op, &node.inputs) {
        return Ok(None);
    }
    let scales = scales(r, function, constant, r.shape(x))?;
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

/// What `Mul` or `Div` by a constant multiplies each channel by.
fn scales(r: &Rewriter, function: Binary, constant: ValueId, shape: &[Dim]) -> Result<Vec<f32>> {
    let numbers = per_channel(r, constant, shape)?.into_iter();
    Ok(numbers.map(|number| if function == Binary::Div { 1.0 / number } else { number }).collect())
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
        let normalised = |x| affine(&s, s.op(Op::Norm { kind: scull_ir::NormKind::Rms, epsilon: 0.5 }, &[x]), 4);
        let x = normalised(s.input("x", &[3, 3, 4]));
        let grouped = s.op(Op::Conv(Sketch::window(0, 2)), &[x, s.constant(&[6, 2, 2, 2])]);
        let product = s.linear(s.with(Binary::Div, s.input("z", &[4]), 255.0), 6);
        s.expect(
            fold_affine,
            &[affine(&s, affine(&s, grouped, 6), 1), s.with(Binary::Div, affine(&s, product, 6), 3.0)],
            &[
                "%0: f32[n, 3, 3, 4] = Norm[Rms](x)",
                "%1: f32[n, 2, 2, 6] = Conv(%0, const[6, 2, 2, 2])",
                "%2: f32[n, 2, 2, 6] = Add(%1, const[1, 1, 1, 6])",
                "%3: f32[n, 6] = MatMul(z, const[4, 6])",
                "%4: f32[n, 6] = Add(%3, const[1, 6])",
                "return %2, %4",
            ],
        );
    }

    #[test]
    fn nothing_is_folded_where_a_result_could_be_exact() {
        let s = Sketch::default();
        let x = s.input("x", &[4]);
        let guarded = |x| s.with(Binary::Add, s.with(Binary::Sub, x, 1.0), 1e-9);
        let ones = s.tensor(Tensor::from_slice(&[4, 2], &[1f32; 8]).unwrap());
        let trained = |x| s.op(Op::MatMul, &[x, s.constant(&[4, 4])]);
        let outputs = [
            guarded(x),
            s.with(Binary::Div, s.op(Op::MatMul, &[x, ones]), 41.0),
            s.unary(Unary::Sign, guarded(trained(x))),
            trained(s.with(Binary::Sub, s.with(Binary::Mul, x, 2.0), 2.0)),
        ];
        let before = super::super::simplify::simplify(s.finish(&outputs)).unwrap();
        assert_eq!(fold_affine(before.clone()).unwrap().to_string(), before.to_string());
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
