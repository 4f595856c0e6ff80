//! Turns a gather whose indices only count through its data into a view. Exporters write `mask[batch, key]` that way, which
//! hides that each item reads its own mask.

use scull_ir::{Binary, DType, Dim, Graph, Op, Range, Relation, Result, ValueId};

use super::rewriter::{Rewriter, rewrite};
use super::simplify::unexpanded;

/// How deep an index's expression may be.
const MAX_STEPS: usize = 10;

pub(super) fn fold_counting_gathers(graph: Graph) -> Result<Graph> {
    rewrite(graph, |r, node| match node.op {
        Op::Gather { axis } => as_view(r, node.inputs[0], node.inputs[1], axis),
        _ => Ok(None),
    })
}

fn as_view(r: &mut Rewriter, data: ValueId, indices: ValueId, axis: usize) -> Result<Option<ValueId>> {
    let Some(strides) = strides_of(r, indices, MAX_STEPS) else { return Ok(None) };
    let (sizes, shape) = (r.shape(indices).to_vec(), r.shape(data).to_vec());
    let mut counted: Vec<Dim> =
        sizes.iter().zip(&strides).map(|(&size, &stride)| if stride == Dim::ZERO { Dim::ONE } else { size }).collect();
    let Some(first) = strides.iter().position(|&stride| stride != Dim::ZERO) else { return Ok(None) };
    let dims = &mut r.graph.dims;
    let is_dense =
        (0..sizes.len()).all(|own| strides[own] == Dim::ZERO || strides[own] == dims.product(&counted[own + 1..]));
    let Some(rows) = dims.exact_div(shape[axis], strides[first]).filter(|_| is_dense) else { return Ok(None) };
    // The indices may stop short of the end. Where they would pass it, the size is unknown or the run must fail on them.
    if rows != sizes[first] && [rows, sizes[first]].iter().any(|size| size.fixed().is_some()) {
        return Ok(None);
    }
    r.graph.require(rows, Relation::AtLeast, sizes[first], "the rows that are indexed")?;
    counted[first] = rows;
    let around = |middle: &[Dim]| [&shape[..axis], middle, &shape[axis + 1..]].concat();
    let whole = r.reshape(data, around(&counted))?;
    counted[first] = sizes[first];
    let part = r.add(Op::Slice(around(&counted).into_iter().map(Range::all).collect()), &[whole])?;
    r.add(Op::Expand(around(&sizes)), &[part]).map(Some)
}

/// If each element is the sum of its positions times some strides: those, with zero for an axis of one.
fn strides_of(r: &mut Rewriter, value: ValueId, steps: usize) -> Option<Vec<Dim>> {
    let (op, inputs) = r
        .made_by(value)
        .filter(|_| r.graph[value].dtype == DType::I64)
        .map(|(op, inputs)| (op.clone(), inputs.to_vec()))?;
    let (steps, shape) = (steps.checked_sub(1)?, r.shape(value).to_vec());
    let spans = |r: &Rewriter, input: ValueId| {
        r.shape(input).iter().zip(&shape).all(|(&own, &size)| own == size || own == Dim::ONE)
    };
    match op {
        Op::Iota(length) => Some(vec![if length == Dim::ONE { Dim::ZERO } else { Dim::ONE }]),
        Op::Expand(_) => strides_of(r, unexpanded(r, value)?, steps),
        Op::Reshape(_) => {
            let strides = strides_of(r, inputs[0], steps)?;
            let mut long = r.shape(inputs[0]).iter().zip(strides).filter(|(size, _)| **size != Dim::ONE);
            let own = |&size: &Dim| {
                if size == Dim::ONE {
                    Some(Dim::ZERO)
                } else {
                    long.next().filter(|(own, _)| **own == size).map(|(_, stride)| stride)
                }
            };
            shape.iter().map(own).collect::<Option<_>>().filter(|_| long.next().is_none())
        }
        Op::Slice(ranges)
            if ranges.iter().all(|range| *range == Range::all(range.length))
                && let Some(strides) = strides_of(r, inputs[0], steps) =>
        {
            Some(
                strides
                    .into_iter()
                    .zip(shape)
                    .map(|(stride, size)| if size == Dim::ONE { Dim::ZERO } else { stride })
                    .collect(),
            )
        }
        // One coordinate of several that were stacked.
        Op::Slice(ranges) => {
            let (&Op::Concat { axis }, parts) = r.made_by(inputs[0])? else { return None };
            let part =
                *parts.get(ranges[axis].start.size()?).filter(|_| parts.iter().all(|&part| r.shape(part) == shape))?;
            let is_whole = |own: usize| own == axis || ranges[own] == Range::all(shape[own]);
            strides_of(r, part, steps).filter(|_| shape[axis] == Dim::ONE && (0..shape.len()).all(is_whole))
        }
        Op::Binary(Binary::Add) if inputs.iter().all(|&input| spans(r, input)) => {
            let (a, b) = (strides_of(r, inputs[0], steps)?, strides_of(r, inputs[1], steps)?);
            Some(a.into_iter().zip(b).map(|(a, b)| r.graph.dims.add(a, b)).collect())
        }
        Op::Binary(Binary::Mul) => {
            let (x, factor) =
                [(0, 1), (1, 0)].into_iter().find_map(|(x, factor)| Some((inputs[x], size_of(r, inputs[factor])?)))?;
            Some(strides_of(r, x, steps)?.into_iter().map(|stride| r.graph.dims.mul(stride, factor)).collect())
        }
        _ => None,
    }
}

/// The one size that a value holds.
fn size_of(r: &Rewriter, value: ValueId) -> Option<Dim> {
    match r.made_by(r.reshaped(value).unwrap_or(value)) {
        Some((Op::Sizes(sizes), _)) => sizes.first().copied().filter(|_| sizes.len() == 1),
        _ => r.graph.scalar_value(value).filter(|size| (1.0..1e9).contains(size)).map(|size| Dim::Fixed(size as i64)),
    }
}

#[cfg(test)]
mod tests {
    use scull_ir::Tensor;

    use super::*;
    use crate::passes::testing::Sketch;

    /// Of `[n, 4]`, the elements at `row * stride + column`.
    fn indexed(s: &Sketch, stride: i64) -> ValueId {
        let x = s.input("x", &[4]);
        let pairs = s.op(Op::Transpose(vec![1, 0]), &[x]);
        let rows = s.op(Op::Reshape(vec![s.batch(), Dim::ONE]), &[s.op(Op::Iota(s.batch()), &[])]);
        let offsets = s.binary(Binary::Mul, rows, s.tensor(Tensor::from_slice(&[1, 1], &[stride]).unwrap()));
        s.op(Op::Gather { axis: 1 }, &[pairs, offsets])
    }

    #[test]
    fn only_indices_that_count_become_a_view() {
        let s = Sketch::default();
        s.expect(
            fold_counting_gathers,
            &[indexed(&s, 1)],
            &["%0: f32[4, n] = Transpose[1, 0](x)", "%1: f32[4, n, 1] = Reshape(%0)", "return %1"],
        );
        let s = Sketch::default();
        let graph = fold_counting_gathers(s.finish(&[indexed(&s, 2)])).unwrap();
        assert!(graph.nodes().iter().any(|node| matches!(node.op, Op::Gather { .. })));
    }
}
