//! Local identities and normal forms, applied to every node that any pass adds.
//!
//! Afterwards a constant is the second operand of `Add` and `Mul`, floats never have a constant subtracted, and no view
//! is followed by another of its kind.

use scull_ir::{Binary, Dim, Graph, Op, PadMode, Range, Result, Tensor, Unary, ValueId};

use super::rewriter::{Rewriter, rewrite};
use crate::axes::{permuted, reshape_groups};

pub(super) fn simplify(graph: Graph) -> Result<Graph> {
    rewrite(graph, |_, _| Ok(None))
}

pub(super) fn simplified(r: &mut Rewriter, op: &Op, inputs: &[ValueId]) -> Result<Option<ValueId>> {
    let x = inputs[0];
    if is_identity(r, op, inputs) {
        return Ok(Some(x));
    }
    if op.is_elementwise()
        && let Some(value) = without_expand(r, op, inputs)?
    {
        return Ok(Some(value));
    }
    match op {
        Op::Transpose(outer) => r.transposed(x).map(|(x, inner)| r.transpose(x, &permuted(&inner, outer))).transpose(),
        Op::Expand(shape) => r.expanded(x).map(|x| r.add(Op::Expand(shape.clone()), &[x])).transpose(),
        Op::Reshape(shape) => {
            let source = if let Some(source) = r.reshaped(x) { Some(source) } else { transpose_of_unmerged(r, x)? };
            source.map(|source| r.reshape(source, shape.clone())).transpose()
        }
        Op::Binary(function) if r.graph[x].dtype.is_float() => normal_arithmetic(r, *function, x, inputs[1]),
        Op::Attention(_) if inputs.len() == 4 => {
            let mask = unexpanded(r, inputs[3]).unwrap_or(inputs[3]);
            let kept = if r.graph.scalar_value(mask) == Some(0.0) { &[][..] } else { &[mask] };
            (*kept != inputs[3..]).then(|| r.add(op.clone(), &[&inputs[..3], kept].concat())).transpose()
        }
        Op::Pad { pads, mode: PadMode::Constant(value) } if r.shape(x).contains(&Dim::ZERO) => {
            let sizes = r.shape(x).to_vec();
            let padded = |(size, &(before, after)): (Dim, &(Dim, Dim))| {
                [before, after].into_iter().fold(size, |size, pad| r.graph.dims.add(size, pad))
            };
            let shape: Vec<Dim> = sizes.into_iter().zip(pads).map(padded).collect();
            let filler = r.graph.constant(Tensor::from_f64(r.graph[x].dtype, &vec![1; shape.len()], &[*value])?);
            r.add(Op::Expand(shape), &[filler]).map(Some)
        }
        Op::Conv(conv) => {
            let Some((Op::Pad { pads, mode: PadMode::Constant(0.0) }, &[unpadded])) = r.made_by(x) else {
                return Ok(None);
            };
            let [(Dim::ZERO, Dim::ZERO), ref spatial @ .., (Dim::ZERO, Dim::ZERO)] = pads.clone()[..] else {
                return Ok(None);
            };
            let mut conv = conv.clone();
            for (own, extra) in conv.pads.iter_mut().zip(spatial) {
                *own = (r.graph.dims.add(own.0, extra.0), r.graph.dims.add(own.1, extra.1));
            }
            r.add(Op::Conv(conv), &[unpadded, inputs[1]]).map(Some)
        }
        _ => Ok(None),
    }
}

fn is_identity(r: &Rewriter, op: &Op, inputs: &[ValueId]) -> bool {
    let input = &r.graph[inputs[0]];
    match op {
        Op::Reshape(shape) | Op::Expand(shape) => *shape == input.shape,
        Op::Transpose(axes) => axes.is_sorted(),
        Op::Slice(ranges) => ranges.iter().zip(&input.shape).all(|(range, &size)| *range == Range::all(size)),
        Op::Pad { pads, .. } => pads.iter().all(|&pad| pad == (Dim::ZERO, Dim::ZERO)),
        Op::Concat { .. } => inputs.len() == 1,
        Op::Cast(dtype) => *dtype == input.dtype,
        Op::Resize(resize) => resize.output == input.shape[1..input.shape.len() - 1],
        // Adding zero turns -0 into 0, which shows at a pole.
        Op::Binary(Binary::Add | Binary::Sub) => {
            r.graph.scalar_value(inputs[1]) == Some(0.0) && !(r.is_sensitive && input.dtype.is_float())
        }
        Op::Binary(Binary::Mul | Binary::Div | Binary::Pow) => r.graph.scalar_value(inputs[1]) == Some(1.0),
        _ => false,
    }
}

fn normal_arithmetic(r: &mut Rewriter, function: Binary, a: ValueId, b: ValueId) -> Result<Option<ValueId>> {
    let constant = r.graph[b].constant.as_ref();
    let value = match (function, r.graph.scalar_value(b)) {
        (Binary::Add | Binary::Mul, _) if r.graph[a].constant.is_some() => r.binary(function, b, a)?,
        (Binary::Sub, _) if constant.is_some() => {
            let negated = r.unary(Unary::Neg, b)?;
            r.binary(Binary::Add, a, negated)?
        }
        (Binary::Div, Some(divisor)) if has_exact_reciprocal(divisor) => {
            let reciprocal = r.unary(Unary::Reciprocal, b)?;
            r.binary(Binary::Mul, a, reciprocal)?
        }
        (Binary::Pow, Some(2.0)) => r.binary(Binary::Mul, a, a)?,
        (Binary::Pow, Some(3.0)) if !r.is_sensitive => {
            let square = r.binary(Binary::Mul, a, a)?;
            r.binary(Binary::Mul, square, a)?
        }
        _ => return Ok(None),
    };
    Ok(Some(value))
}

fn has_exact_reciprocal(number: f64) -> bool {
    (1e-30..1e30).contains(&number.abs()) && number.to_bits().trailing_zeros() >= f64::MANTISSA_DIGITS - 1
}

/// What an `Expand` repeats, if it repeats only along axes that are known to have size 1.
pub(super) fn unexpanded(r: &Rewriter, value: ValueId) -> Option<ValueId> {
    let (Op::Expand(shape), &[source]) = r.made_by(value)? else { return None };
    r.shape(source).iter().zip(shape).all(|(&from, &to)| from == to || from == Dim::ONE).then_some(source)
}

/// Does elementwise work before an `Expand`, and leaves the repeating to broadcasting where that is enough.
fn without_expand(r: &mut Rewriter, op: &Op, inputs: &[ValueId]) -> Result<Option<ValueId>> {
    let sources: Vec<ValueId> = inputs.iter().map(|&input| unexpanded(r, input).unwrap_or(input)).collect();
    if sources == inputs {
        return Ok(None);
    }
    let size = |axis: usize| inputs.iter().map(|&input| r.shape(input)[axis]).filter(|&size| size != Dim::ONE).min();
    let shape = (0..r.graph.rank(inputs[0])).map(|axis| size(axis).unwrap_or(Dim::ONE)).collect();
    let small = r.add(op.clone(), &sources)?;
    r.add(Op::Expand(shape), &[small]).map(Some)
}

/// For a transpose of a reshape that only merges axes, the same elements as a transpose of the unmerged tensor.
/// Exporters transpose attention's keys this way.
fn transpose_of_unmerged(r: &mut Rewriter, value: ValueId) -> Result<Option<ValueId>> {
    let Some((merged, axes)) = r.transposed(value) else { return Ok(None) };
    let Some(source) = r.reshaped(merged) else { return Ok(None) };
    let (from, to) = (r.shape(source).to_vec(), r.shape(merged).to_vec());
    let groups = reshape_groups(&mut r.graph.dims, &from, &to);
    if groups.iter().any(|(from, to)| from.is_empty() || to.len() != 1) {
        return Ok(None);
    }
    let axes: Vec<usize> = axes.iter().flat_map(|&axis| groups[axis].0.clone()).collect();
    r.transpose(source, &axes).map(Some)
}

#[cfg(test)]
mod tests {
    use scull_ir::{Pool, PoolKind};

    use super::*;
    use crate::passes::testing::Sketch;

    #[test]
    fn views_merge_constants_fold_and_repeats_are_shared() {
        let s = Sketch::default();
        let x = s.input("x", &[3, 4]);
        let back = s.transpose(s.transpose(x, &[1, 2, 0]), &[2, 0, 1]);
        let four = s.with(Binary::Add, s.scalar(0, 1.0), 3.0);
        let [a, b] = [x, back].map(|x| s.binary(Binary::Div, s.with(Binary::Mul, x, 1.0), four));
        s.expect(
            simplify,
            &[s.reshape(s.reshape(s.add(a, b), 1, &[12]), 2, &[6])],
            &[
                "%0: f32[n, 3, 4] = Mul(x, 0.25)",
                "%1: f32[n, 3, 4] = Add(%0, %0)",
                "%2: f32[2*n, 6] = Reshape(%1)",
                "return %2",
            ],
        );
    }

    #[test]
    fn a_table_of_a_row_and_a_column_is_made_once() {
        let s = Sketch::default();
        let x = s.input("x", &[300, 400]);
        let table = s.unary(Unary::Sin, s.add(s.constant(&[1, 300, 1]), s.constant(&[1, 1, 400])));
        s.expect(simplify, &[s.add(x, table)], &["%0: f32[n, 300, 400] = Add(x, const[1, 300, 400])", "return %0"]);
    }

    #[test]
    fn arithmetic_is_rewritten_only_where_every_bit_stays() {
        let s = Sketch::default();
        let x = s.input("x", &[4]);
        let unsigned_zero = s.unary(Unary::Reciprocal, s.with(Binary::Add, x, 0.0));
        s.expect(
            simplify,
            &[s.with(Binary::Div, x, 41.0), s.with(Binary::Div, x, -0.5), unsigned_zero],
            &[
                "%0: f32[n, 4] = Add(x, 0)",
                "%1: f32[n, 4] = Reciprocal(%0)",
                "%2: f32[n, 4] = Div(x, 41)",
                "%3: f32[n, 4] = Mul(x, -2)",
                "return %2, %3, %1",
            ],
        );
    }

    #[test]
    fn zero_padding_joins_a_convolution_but_not_a_max_pool() {
        let s = Sketch::default();
        let pads = [0, 1, 1, 0].map(|pad| (Dim::Fixed(pad), Dim::Fixed(pad))).into();
        let padded = s.op(Op::Pad { pads, mode: PadMode::Constant(0.0) }, &[s.input("x", &[2, 2, 3])]);
        let scull_ir::Conv { strides, dilations, pads, .. } = Sketch::window(0, 1);
        let (kernel, output) = (vec![2, 2], vec![Dim::Fixed(3); 2]);
        let pool = Pool { kind: PoolKind::Max, kernel, strides, dilations, pads, count_padding: false, output };
        s.expect(
            simplify,
            &[s.conv(padded, 5, 3), s.op(Op::Pool(pool), &[padded])],
            &[
                "%0: f32[n, 4, 4, 3] = Pad(x)",
                "%1: f32[n, 4, 4, 5] = Conv(x, const[5, 3, 3, 3])",
                "%2: f32[n, 3, 3, 3] = Pool[Max](%0)",
                "return %1, %2",
            ],
        );
    }

    #[test]
    fn only_a_transpose_that_keeps_the_order_vanishes_before_a_product() {
        let s = Sketch::default();
        let (x, weights) = (s.input("x", &[4, 4]), s.input("w", &[4, 4]));
        let products = [[0, 1, 2], [0, 2, 1]].map(|axes| s.op(Op::MatMul, &[x, s.transpose(weights, &axes)]));
        let printed = [
            "%0: f32[n, 4, 4] = MatMul(x, w)",
            "%1: f32[n, 4, 4] = Transpose[0, 2, 1](w)",
            "%2: f32[n, 4, 4] = MatMul(x, %1)",
            "return %0, %2",
        ];
        s.expect(simplify, &products, &printed);
    }

    #[test]
    fn a_transpose_between_a_merge_and_a_split_moves_nothing_twice() {
        let s = Sketch::default();
        let merged = s.reshape(s.input("k", &[3, 5, 4]), 3, &[5, 4]);
        s.expect(
            simplify,
            &[s.reshape(s.transpose(merged, &[0, 2, 1]), 1, &[3, 4, 5])],
            &["%0: f32[n, 3, 4, 5] = Transpose[0, 1, 3, 2](k)", "return %0"],
        );
    }
}
