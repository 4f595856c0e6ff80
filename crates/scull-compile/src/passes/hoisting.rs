//! Moves the work that is the same on every trip out of a loop, whose body then takes the results as arguments.

use std::collections::HashMap;
use std::sync::Arc;

use scull_ir::{Body, Dim, Graph, Node, Op, Result, ValueId};

use super::rewriter::{Rewriter, rewrite, rewrite_nodes};
use crate::schedule::is_free;
use crate::weights::are_trained;

pub(super) fn hoist_invariants(graph: Graph) -> Result<Graph> {
    if !graph.nodes().iter().any(|node| matches!(node.op, Op::While { .. })) {
        return Ok(graph);
    }
    rewrite_nodes(graph, |r, mut node| {
        if let Op::While { body, outputs, collected } = &mut node.op {
            let carried = outputs.len() - *collected;
            let inner = multiply_before_gathering(Graph::clone(&body.0), carried)?;
            let outside = copy_invariants(r, &inner, carried, &node.inputs[1..]);
            *body = Body(Arc::new(without_invariants(&inner, &outside, &mut node.inputs)?));
            r.graph.origin = node.origin.clone();
        }
        r.keep(node)
    })
}

/// Where each trip multiplies one step of a sequence by weights, as a cell written as a loop does, the whole sequence is
/// multiplied first. That is the same on every trip, and reads the weights once.
fn multiply_before_gathering(body: Graph, carried: usize) -> Result<Graph> {
    rewrite(body, |r, node| {
        let (Op::MatMul, &[step, weights]) = (&node.op, &node.inputs[..]) else { return Ok(None) };
        let Some((Op::Gather { axis: 0 }, &[sequence, index])) = r.made_by(step) else { return Ok(None) };
        let is_argument = r.graph.inputs[carried..].iter().any(|port| port.value == sequence);
        let is_layer = r.graph[weights].constant.as_ref().is_some_and(|own| are_trained(&node.op, own));
        if !(is_argument && is_layer && r.graph.rank(sequence) > 2 && r.graph.rank(index) == 0) {
            return Ok(None);
        }
        let products = r.add(Op::MatMul, &[sequence, weights])?;
        r.add(Op::Gather { axis: 0 }, &[products, index]).map(Some)
    })
}

/// Repeats in the outer graph each node of the body that reads nothing carried. Gives the outer value by inner one.
fn copy_invariants(r: &mut Rewriter, body: &Graph, carried: usize, arguments: &[ValueId]) -> HashMap<ValueId, ValueId> {
    let inputs = body.inputs.iter().map(|port| port.value).zip(arguments.iter().copied()).skip(carried);
    let mut outside: HashMap<ValueId, ValueId> = inputs.clone().collect();
    let mut sizes: HashMap<Dim, Dim> =
        inputs.flat_map(|(inner, outer)| body[inner].shape.clone().into_iter().zip(r.shape(outer).to_vec())).collect();
    for node in body.nodes() {
        let is_invariant = node.reads().all(|value| outside.contains_key(&value) || body[value].constant.is_some());
        let Some(op) = movable(&node.op, &sizes).filter(|_| is_invariant) else { continue };
        let outer = |&value: &ValueId| match &body[value].constant {
            Some(tensor) => r.graph.constant(tensor.clone()),
            None => outside[&value],
        };
        let inputs: Vec<ValueId> = node.inputs.iter().map(outer).collect();
        r.graph.origin = node.origin.clone();
        // A node that is wrong for the outer sizes stays, and fails only if the loop makes a trip.
        if let Ok(result) = r.graph.add(op, &inputs) {
            sizes.extend(body[node.outputs[0]].shape.iter().copied().zip(r.shape(result).iter().copied()));
            outside.insert(node.outputs[0], result);
        }
    }
    outside
}

/// The operator in terms of the outer graph's sizes. Those that can fail on their data stay, as there may be no trip.
fn movable(op: &Op, sizes: &HashMap<Dim, Dim>) -> Option<Op> {
    let outer = |size: &Dim| size.fixed().map(Dim::Fixed).or_else(|| sizes.get(size).copied());
    match op {
        Op::Reshape(shape) => shape.iter().map(outer).collect::<Option<_>>().map(Op::Reshape),
        Op::MatMul | Op::Transpose(_) | Op::Norm { .. } | Op::Softmax | Op::Reduce { .. } => Some(op.clone()),
        Op::Conv(_) if op.parameters().iter().all(|pad| pad.fixed().is_some()) => Some(op.clone()),
        _ => op.is_elementwise().then(|| op.clone()),
    }
}

/// The body with new inputs, appended to `arguments` too, for the moved results that it still reads. Views of those
/// stay inside, where they cost nothing and patterns can see them.
fn without_invariants(
    body: &Graph,
    outside: &HashMap<ValueId, ValueId>,
    arguments: &mut Vec<ValueId>,
) -> Result<Graph> {
    let is_moved = |node: &Node| !is_free(&node.op) && node.outputs.iter().any(|output| outside.contains_key(output));
    let mut needed = vec![false; body.value_count()];
    body.outputs.iter().for_each(|port| needed[port.value.index()] = true);
    for node in body.nodes().iter().rev().filter(|node| !is_moved(node)) {
        if node.op.is_host_step() || needed[node.outputs[0].index()] {
            node.reads().for_each(|value| needed[value.index()] = true);
        }
    }
    rewrite_nodes(body.clone(), |r, node| {
        let Some(&old) = node.outputs.first().filter(|old| is_moved(&node) && needed[old.index()]) else {
            return r.keep(node);
        };
        let name = format!("argument{}", r.graph.inputs.len());
        let shape =
            body[old].shape.iter().map(|&size| size.fixed().map_or_else(|| r.graph.dims.symbol(&name), Dim::Fixed));
        let shape = shape.collect();
        let input = r.graph.add_input(&name, body[old].dtype, shape)?;
        arguments.push(outside[&old]);
        Ok(vec![r.reshape(input, body[old].shape.clone())?])
    })
}

#[cfg(test)]
mod tests {
    use scull_ir::{Binary, ReduceKind, Unary};

    use super::*;
    use crate::passes::testing::Sketch;

    #[test]
    fn a_projection_of_an_invariant_leaves_the_loop() {
        let below = |s: &Sketch, x, limit| {
            s.with(Binary::Less, s.op(Op::Reduce { kind: ReduceKind::Max, first: 0, end: 2 }, &[x]), limit)
        };
        let inner = Sketch::default();
        let (total, features) = (inner.input("total", &[3]), inner.input("features", &[4]));
        let next = inner.add(total, inner.unary(Unary::Sigmoid, inner.linear(features, 3)));
        let body = Body(Arc::new(inner.finish(&[below(&inner, next, 3.0), next])));

        let s = Sketch::default();
        let (total, features) = (s.input("total", &[3]), s.input("features", &[4]));
        let op = Op::While { body, outputs: vec![vec![s.batch(), 3.into()]], collected: 0 };
        s.expect_directly(
            hoist_invariants,
            &[s.op(op, &[below(&s, total, 3.0), total, features])],
            &[
                "%0: f32[1, 1] = Reduce[Max](total)",
                "%1: bool[1, 1] = Less(%0, 3)",
                "%2: f32[n, 3] = MatMul(features, const[4, 3])",
                "%3: f32[n, 3] = Add(%2, const[1, 3])",
                "%4: f32[n, 3] = Sigmoid(%3)",
                "%5: f32[n, 3] = While(%1, total, features, %4)",
                "    %0: f32[n, 3] = Reshape(argument2)",
                "    %1: f32[n, 3] = Add(total, %0)",
                "    %2: f32[1, 1] = Reduce[Max](%1)",
                "    %3: bool[1, 1] = Less(%2, 3)",
                "    return %3, %1",
                "return %5",
            ],
        );
    }

    #[test]
    fn a_sequence_is_multiplied_whole_unless_the_loop_changes_it() {
        let s = Sketch::default();
        let index = s.tensor(scull_ir::Tensor::from_slice(&[], &[1i64]).unwrap());
        let sequences = ["carried", "fixed"].map(|name| s.input(name, &[5, 4]));
        let weights = s.constant(&[4, 3]);
        s.expect_directly(
            |body| multiply_before_gathering(body, 1),
            &sequences.map(|own| s.op(Op::MatMul, &[s.op(Op::Gather { axis: 0 }, &[own, index]), weights])),
            &[
                "%0: f32[5, 4] = Gather[0](carried, 1)",
                "%1: f32[5, 3] = MatMul(%0, const[4, 3])",
                "%2: f32[n, 5, 3] = MatMul(fixed, const[4, 3])",
                "%3: f32[5, 3] = Gather[0](%2, 1)",
                "return %1, %3",
            ],
        );
    }
}
