//! Tells whether the items of a model's first axis are independent, so that a batch may be split and requests joined.

use scull_ir::{Dim, Dims, Graph, Node, Op, Range};

/// False wherever it cannot be shown. The inputs must share their first size.
pub(crate) fn has_independent_items(graph: &Graph) -> bool {
    let counts: Option<Vec<Dim>> = graph.inputs.iter().map(|port| graph[port.value].shape.first().copied()).collect();
    let Some(counts) = counts.filter(|counts| !counts.is_empty() && counts.iter().all(|count| count.fixed().is_none()))
    else {
        return false;
    };
    let (mut dims, varies) = (graph.dims.clone(), graph.dims.dependence_on(&counts));
    // By value: the axis along which it holds each item's part in turn. Others are the same for every batch.
    let mut axes: Vec<Option<usize>> = vec![None; graph.value_count()];
    graph.inputs.iter().for_each(|port| axes[port.value.index()] = Some(0));
    for node in graph.nodes() {
        let mixes = || {
            tracing::debug!("items may affect one another at {}, a {}", node.origin, node.op.name());
            false
        };
        let is_touched = node.reads().any(|value| axes[value.index()].is_some());
        if node.op.is_host_step() {
            if is_touched || matches!(node.op, Op::Seed) {
                return mixes();
            }
            continue;
        }
        let shape = &graph[node.outputs[0]].shape;
        let varying: Vec<usize> = (0..shape.len()).filter(|&axis| varies(shape[axis])).collect();
        if node.op.parameters().into_iter().any(&varies) {
            return mixes();
        }
        match varying[..] {
            [] if !is_touched => {}
            [axis]
                if counts.iter().any(|&count| {
                    dims.exact_div(shape[axis], count).is_some_and(|part| !varies_now(&dims, &counts, part))
                }) =>
            {
                let inputs: Vec<Option<usize>> = node.inputs.iter().map(|value| axes[value.index()]).collect();
                let aligned = node.operands.iter().all(|value| axes[value.index()].is_none_or(|own| own == axis));
                if !(aligned && keeps_items_apart(graph, (&mut dims, &counts), node, &inputs, axis)) {
                    return mixes();
                }
                axes[node.outputs[0].index()] = Some(axis);
            }
            _ => return mixes(),
        }
    }
    let is_batch = |value: scull_ir::ValueId| axes[value.index()] == Some(0) && counts.contains(&graph[value].shape[0]);
    graph.outputs.iter().all(|port| is_batch(port.value))
}

/// As [`Dims::dependence_on`], for a size that may be new. One that lies too far from its symbols to tell counts as varying.
fn varies_now(dims: &Dims, counts: &[Dim], size: Dim) -> bool {
    let symbols = dims.determinants(&[size]);
    symbols.iter().any(|symbol| counts.contains(symbol)) || (symbols == [size] && dims.dependence_on(counts)(size))
}

/// `inputs` has each input's axis of items, and `axis` is the result's.
fn keeps_items_apart(
    graph: &Graph,
    (dims, counts): (&mut Dims, &[Dim]),
    node: &Node,
    inputs: &[Option<usize>],
    axis: usize,
) -> bool {
    let shape = |input: usize| &graph[node.inputs[input]].shape;
    let (result, is_aligned) = (&graph[node.outputs[0]].shape, inputs.iter().flatten().all(|&own| own == axis));
    let only_first = inputs.first() == Some(&Some(axis)) && inputs[1..].iter().all(Option::is_none);
    match &node.op {
        op if op.is_elementwise() => is_aligned,
        Op::Map(_) | Op::Expand(_) | Op::BitCast(_) | Op::EncodeF8 { .. } => is_aligned,
        Op::Lookup => inputs[0].is_none(),
        Op::Conv(_) | Op::ConvTranspose(_) | Op::Pool(_) | Op::AdaptivePool { .. } | Op::Resize(_) => {
            only_first && axis == 0
        }
        Op::QuantizedProduct(_) => only_first && axis == 0 && result.len() > 1,
        Op::MatMul | Op::BlockMatMul(_) if shape(1).len() == 2 => only_first && axis + 1 < result.len(),
        Op::MatMul => is_aligned && (axis + 2 < result.len() || (only_first && axis + 2 == result.len())),
        Op::Attention(_) => is_aligned && axis == 0,
        Op::Norm { .. } | Op::Softmax | Op::SoftmaxPeak | Op::ArgSort { .. } | Op::Accumulate(_) => {
            only_first && axis + 1 < result.len()
        }
        Op::Fourier(_) | Op::CropResize(_) => only_first && axis == 0,
        Op::Reduce { .. } | Op::ArgReduce { .. } => only_first,
        Op::Recurrent(_) => {
            axis == 1 && inputs[..3] == [Some(1), None, Some(0)] && inputs[3..].iter().all(Option::is_none)
        }
        Op::Transpose(order) => inputs[0] == Some(order[axis]),
        Op::Slice(ranges) => {
            let sizes = [shape(0)[axis], result[axis]];
            only_first
                && ranges[axis] == Range::all(sizes[1])
                && (sizes[0] == sizes[1] || sizes.iter().all(|size| counts.contains(size)))
        }
        Op::Concat { axis: joined } => is_aligned && *joined != axis,
        Op::Pad { pads, .. } => only_first && pads[axis] == (Dim::ZERO, Dim::ZERO),
        Op::Reshape(_) => inputs[0].is_some_and(|own| dims.product(&shape(0)[..own]) == dims.product(&result[..axis])),
        Op::Gather { axis: picked } => match inputs {
            [None, Some(own)] => picked + own == axis,
            [Some(own), None] if own < picked => *own == axis,
            [Some(own), None] if own > picked => own + shape(1).len() == axis + 1,
            _ => false,
        },
        Op::GatherElements { axis: picked } => is_aligned && *picked != axis,
        _ => false,
    }
}
