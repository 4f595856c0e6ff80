//! Keeps one copy of the weights that several graphs read, as both branches of a merged decoder do.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use scull_ir::{Body, DType, Graph, Node, Result, Tensor, TensorId, ValueId};

/// A smaller constant is not worth sharing.
pub(super) const LEAST_BYTES: usize = 64 << 10;

fn weights(graph: &Graph) -> impl Iterator<Item = (ValueId, &Tensor)> {
    let constants =
        graph.nodes().iter().flat_map(Node::reads).filter_map(|value| Some((value, graph[value].constant.as_ref()?)));
    constants.filter(|(_, tensor)| tensor.byte_len() >= LEAST_BYTES)
}

/// Runs a pass on each nested graph. One that reads another's weights may not rewrite them, and where they are only rearranged
/// the equal results become one.
pub(super) fn in_bodies(mut graph: Graph, pass: fn(Graph) -> Result<Graph>) -> Result<Graph> {
    let mut readers = HashMap::<TensorId, usize>::new();
    let bodies = graph.nodes().iter().flat_map(|node| node.op.bodies()).map(|Body(body)| &**body);
    for own in bodies.chain([&graph]) {
        let identities: HashSet<TensorId> = weights(own).map(|(_, tensor)| tensor.identity()).collect();
        identities.into_iter().for_each(|identity| *readers.entry(identity).or_default() += 1);
    }
    let (mut known, is_inherited) = (HashMap::<(DType, Vec<usize>, Vec<u8>), Tensor>::new(), graph.shares_weights);
    for Body(body) in graph.bodies_mut() {
        let mut inner = Arc::unwrap_or_clone(std::mem::take(body));
        let is_shared = weights(&inner).any(|(_, tensor)| readers.get(&tensor.identity()) > Some(&1));
        inner.shares_weights |= is_inherited || is_shared;
        inner = pass(inner)?;
        for (value, tensor) in weights(&inner).map(|(value, tensor)| (value, tensor.clone())).collect::<Vec<_>>() {
            let sample = tensor.bytes().iter().step_by((tensor.byte_len() / 64) | 1).copied().collect();
            let first =
                known.entry((tensor.dtype(), tensor.shape().to_vec(), sample)).or_insert_with(|| tensor.clone());
            if first.identity() != tensor.identity() && *first == tensor {
                inner.replace_constant(value, first.clone());
            }
        }
        *body = Arc::new(inner);
    }
    Ok(graph)
}

#[cfg(test)]
mod tests {
    use scull_ir::{Binary, Op};

    use super::*;
    use crate::passes::testing::Sketch;

    #[test]
    fn branches_and_repeated_layers_keep_one_copy() {
        let values: Vec<f32> = (0..200 * 200).map(|index| (index as f32).sin()).collect();
        let stored = Tensor::from_slice(&[200, 200], &values).unwrap();
        let branch = |scale: f32| {
            let s = Sketch::default();
            let turned = s.transpose(s.tensor(stored.clone()), &[1, 0]);
            let layer = |x, scale| s.with(Binary::Mul, s.op(Op::MatMul, &[x, turned]), scale);
            s.finish(&[layer(layer(s.input("x", &[200]), scale), 3.0)])
        };
        let copies = |graphs: &[&Graph]| {
            graphs.iter().flat_map(|graph| weights(graph)).map(|(_, own)| own.identity()).collect::<HashSet<_>>().len()
        };
        assert_eq!(copies(&[&crate::passes::optimise(branch(2.0)).unwrap()]), 1);

        let mut graph = Graph::default();
        let [rows, results] = ["rows", "results"].map(|name| vec![graph.dims.symbol(name), 200.into()]);
        let inputs =
            [graph.add_input("c", DType::Bool, vec![]).unwrap(), graph.add_input("x", DType::F32, rows).unwrap()];
        let branches = [2.0, 5.0].map(|scale| Body(Arc::new(branch(scale))));
        let y = graph.add(Op::If { branches, outputs: vec![results] }, &inputs).unwrap();
        graph.add_output("y", y);
        let graph = crate::passes::optimise(graph).unwrap();
        assert_eq!(copies(&graph.nodes()[0].op.bodies().iter().map(|body| &*body.0).collect::<Vec<_>>()), 1);
    }
}
