//! Takes open sizes that meet in a broadcast to be equal, as they nearly always are. The `Expand` between them goes, and so a
//! residual or a mask can fuse.

use scull_ir::{Dim, Graph, Op, Result, ValueId};

use super::rewriter::{Rewriter, rewrite_nodes};

pub(super) fn expects_equalities(graph: &Graph) -> bool {
    let bodies = graph.nodes().iter().flat_map(|node| node.op.bodies());
    graph.dims.expects_equalities() || bodies.into_iter().any(|body| expects_equalities(&body.0))
}

pub(super) fn assume_equal_sizes(mut graph: Graph) -> Result<Graph> {
    let symbols: Vec<Dim> = graph.inputs.iter().flat_map(|port| graph[port.value].shape.clone()).collect();
    let counts =
        graph.nodes().iter().filter_map(|node| if let Op::NonZero { count } = node.op { Some(count) } else { None });
    let counts: Vec<Dim> = counts.collect();
    let equalities = graph.dims.assume_equal(&symbols, &counts);
    let first_shapes = graph.nodes().iter().map(|node| node.inputs.first().map(|&input| graph[input].shape.clone()));
    let mut first_shapes = first_shapes.collect::<Vec<_>>().into_iter();
    let unified = |r: &mut Rewriter, value: ValueId| match &r.graph[value] {
        known if known.producer.is_some() || known.constant.is_some() => Ok(value),
        input => r.reshape(value, input.shape.iter().map(|&size| equalities.substituted(size)).collect()),
    };
    rewrite_nodes(graph, |r, mut node| {
        for input in &mut node.inputs {
            *input = unified(r, *input)?;
        }
        // Where a size of a view is that of one of its input's axes, the expressions must be the same too.
        let (before, is_expand) = (first_shapes.next().flatten().unwrap_or_default(), matches!(node.op, Op::Expand(_)));
        let after = if is_expand || matches!(node.op, Op::Reshape(_)) { r.shape(node.inputs[0]) } else { &[] };
        for (own_axis, size) in node.op.sizes_mut().into_iter().enumerate() {
            let mut axes = if is_expand { own_axis..own_axis + 1 } else { 0..after.len() };
            let same = axes.find(|&axis| equalities.are_equal(before[axis], *size)).map(|axis| after[axis]);
            *size = same.filter(|_| is_expand || size.fixed().is_none()).unwrap_or(equalities.substituted(*size));
        }
        r.keep(node)
    })
}

#[cfg(test)]
mod tests {
    use scull_ir::{Binary, DType, Tensor};

    use super::*;

    #[test]
    fn a_batch_of_one_may_meet_a_count_of_non_zeros() {
        let mut graph = Graph::default();
        let [batch, count] = ["batch", "count"].map(|name| graph.dims.symbol(name));
        let [rows, flags] = [("rows", DType::I64, vec![1.into(), batch]), ("flags", DType::F32, vec![5.into()])]
            .map(|(name, dtype, shape)| graph.add_input(name, dtype, shape).unwrap());
        let places = graph.add(Op::NonZero { count }, &[flags]).unwrap();
        let places = graph.reshape(places, vec![1.into(), count]).unwrap();
        let sum = graph.binary(Binary::Add, rows, places).unwrap();
        graph.add_output("y", sum);
        let inputs = [Tensor::from_slice(&[1, 1], &[10i64]), Tensor::from_slice(&[5], &[1f32, 0., 1., 1., 0.])]
            .map(Result::unwrap);
        let found = scull_reference::run(&assume_equal_sizes(graph).unwrap(), &inputs.each_ref()).unwrap();
        assert_eq!(found[0].to_i64(), [10, 12, 13]);
    }

    #[test]
    fn inputs_share_their_sizes_and_nothing_is_repeated() {
        let mut graph = Graph::default();
        let [a, b] = ["a", "b"].map(|name| {
            let rows = graph.dims.symbol(name);
            graph.add_input(name, DType::F32, vec![rows, 4.into()]).unwrap()
        });
        let sum = graph.binary(Binary::Add, a, b).unwrap();
        let count = graph.dims.product(&graph[b].shape.clone());
        let flat = graph.reshape(sum, vec![count]).unwrap();
        graph.add_output("y", flat);
        assert!(expects_equalities(&graph));
        let assumed = assume_equal_sizes(graph).unwrap();
        let printed = "%0: f32[a, 4] = Reshape(b)\n%1: f32[a, 4] = Add(a, %0)\n%2: f32[4*a] = Reshape(%1)\nreturn %2\n";
        assert_eq!(assumed.to_string(), printed);
        let [one, three] = [1, 3].map(|rows| Tensor::zeros(DType::F32, &[rows, 4]).unwrap());
        assert!(scull_reference::run(&assumed, &[&three, &three]).is_ok());
        assert!(scull_reference::run(&assumed, &[&one, &three]).is_err());
    }
}
