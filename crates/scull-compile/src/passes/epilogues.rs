//! Fuses elementwise f32 work into the epilogue of the operator before it, or else into one `Map`.
//!
//! A group of nodes has one result. A node joins a group if all its readers are in that group and it is as large as the
//! group's result, so nothing is computed twice and no intermediate is needed elsewhere.

use std::collections::{BTreeSet, HashMap};

use scull_ir::{Chain, DType, Dim, Graph, Node, Op, Result, Term, ValueId};

use super::rewriter::{Rewriter, rewrite_nodes};

pub(super) fn fuse_epilogues(graph: Graph) -> Result<Graph> {
    let groups = find_groups(&graph);
    let mut members: HashMap<usize, Vec<(Node, ValueId)>> = HashMap::new();
    let mut indices = 0..;
    // Members are added unfused as well, for the later ones to refer to. Those copies die unread.
    rewrite_nodes(graph, |r, node| {
        let index = indices.next().expect("the range is endless");
        let results = r.graph.add_node(node.op.clone(), &node.inputs, node.epilogue.clone(), &node.operands)?;
        let Some(root) = groups[index] else { return Ok(results) };
        members.entry(root).or_default().push((node, results[0]));
        match members.get(&index) {
            Some(group) => fused(r, group),
            None => Ok(results),
        }
    })
}

/// Whether a chain can compute this node. Booleans are fine inside a chain, but not as its result.
fn is_chainable(graph: &Graph, node: &Node) -> bool {
    let is_plain = |value: ValueId| matches!(graph[value].dtype, DType::F32 | DType::Bool);
    match node.op {
        Op::Cast(dtype) => dtype == DType::F32,
        _ => node.op.is_elementwise() && node.reads().all(is_plain),
    }
}

fn can_anchor(graph: &Graph, node: &Node) -> bool {
    node.op.takes_epilogue() && node.epilogue.is_empty() && graph[node.outputs[0]].dtype == DType::F32
}

fn are_equally_large(graph: &Graph, a: ValueId, b: ValueId) -> bool {
    graph[a].shape.iter().zip(&graph[b].shape).all(|(&a, &b)| (a == Dim::ONE) == (b == Dim::ONE))
}

/// For each node, the latest operator whose epilogue it could be part of.
fn find_anchors(graph: &Graph) -> Vec<Option<usize>> {
    let mut must_be_stored = vec![false; graph.value_count()];
    let other_reads = graph.nodes().iter().filter(|node| !is_chainable(graph, node)).flat_map(Node::reads);
    other_reads.chain(graph.outputs.iter().map(|port| port.value)).for_each(|id| must_be_stored[id.index()] = true);
    let mut anchors: Vec<Option<usize>> = Vec::new();
    for (index, node) in graph.nodes().iter().enumerate() {
        let is_fusible = |&id: &ValueId| !must_be_stored[id.index()] && are_equally_large(graph, id, node.outputs[0]);
        anchors.push(if is_chainable(graph, node) {
            node.reads().filter(is_fusible).filter_map(|input| anchors[graph[input].producer?]).max()
        } else {
            can_anchor(graph, node).then_some(index)
        });
    }
    anchors
}

#[derive(Clone, Copy, PartialEq)]
enum Readers {
    None,
    Group(usize),
    Various,
}

/// What a group's chain would hold so far.
#[derive(Clone, Default)]
struct Budget {
    members: usize,
    reads: BTreeSet<ValueId>,
}

impl Budget {
    fn with(&self, graph: &Graph, node: &Node) -> Option<Self> {
        let mut grown = Self { members: self.members + 1, reads: self.reads.clone() };
        grown.reads.remove(&node.outputs[0]);
        if node.op.is_elementwise() {
            grown.reads.extend(node.reads());
        }
        let operands = grown.reads.iter().filter(|&&value| graph.scalar_value(value).is_none()).count();
        (operands <= Chain::MAX_OPERANDS && grown.members + grown.reads.len() <= Chain::MAX_TERMS).then_some(grown)
    }
}

/// For each node in a group, the group's last node.
fn find_groups(graph: &Graph) -> Vec<Option<usize>> {
    let (nodes, anchors) = (graph.nodes(), find_anchors(graph));
    let mut groups = vec![None; nodes.len()];
    let mut budgets: HashMap<usize, Budget> = HashMap::new();
    let mut readers = vec![Readers::None; graph.value_count()];
    graph.outputs.iter().for_each(|port| readers[port.value.index()] = Readers::Various);
    for (index, node) in nodes.iter().enumerate().rev() {
        let chainable = is_chainable(graph, node);
        if chainable || can_anchor(graph, node) {
            let result = node.outputs[0];
            let joined = match readers[result.index()] {
                // Work that belongs to another operator, such as the bias of a shortcut, stays with that one.
                Readers::Group(root) if anchors[index].is_none() || anchors[index] == anchors[root] => {
                    are_equally_large(graph, result, nodes[root].outputs[0]).then_some(root)
                }
                _ => None,
            };
            let joined = joined.and_then(|root| Some((root, budgets[&root].with(graph, node)?)));
            let can_start = chainable && graph[result].dtype == DType::F32;
            let started = || Budget::default().with(graph, node).filter(|_| can_start).map(|budget| (index, budget));
            if let Some((root, budget)) = joined.or_else(started) {
                groups[index] = Some(root);
                budgets.insert(root, budget);
            }
        }
        let reader = groups[index].filter(|_| chainable).map_or(Readers::Various, Readers::Group);
        for value in node.reads() {
            let known = &mut readers[value.index()];
            *known = if *known == Readers::None || *known == reader { reader } else { Readers::Various };
        }
    }
    groups
}

/// Adds the one node that does a group's work. `group` holds its nodes in order, each with its result.
fn fused(r: &mut Rewriter, group: &[(Node, ValueId)]) -> Result<Vec<ValueId>> {
    let anchor = group.iter().find(|(node, _)| !node.op.is_elementwise());
    let (mut terms, mut operands) = (Vec::new(), Vec::new());
    let mut term_of: HashMap<ValueId, usize> = HashMap::new();
    if let Some(&(_, result)) = anchor {
        terms.push(Term::Result);
        term_of.insert(result, 0);
    }
    for (node, result) in group.iter().filter(|(node, _)| node.op.is_elementwise()) {
        let mut argument = |&value: &ValueId| {
            *term_of.entry(value).or_insert_with(|| {
                terms.push(
                    r.graph.scalar_value(value).map_or(Term::Operand(operands.len()), |x| Term::Scalar(x as f32)),
                );
                operands.extend(matches!(terms.last(), Some(Term::Operand(_))).then_some(value));
                terms.len() - 1
            })
        };
        let arguments: Vec<usize> = node.inputs.iter().map(&mut argument).collect();
        let term = match node.op {
            Op::Unary(function) => Some(Term::Unary(function, arguments[0])),
            Op::Binary(function) => Some(Term::Binary(function, arguments[0], arguments[1])),
            Op::Select => Some(Term::Select(arguments[0], arguments[1], arguments[2])),
            // A cast to f32: reading a value into a chain does that already.
            _ => None,
        };
        terms.extend(term);
        term_of.insert(*result, term.map_or(arguments[0], |_| terms.len() - 1));
    }
    let (op, inputs) = match anchor {
        Some((node, _)) => {
            r.graph.origin = node.origin.clone();
            (node.op.clone(), &node.inputs[..])
        }
        None => (Op::Map(r.shape(group[group.len() - 1].1).to_vec()), &[][..]),
    };
    r.graph.add_node(op, inputs, Chain { terms }, &operands)
}

#[cfg(test)]
mod tests {
    use scull_ir::{Binary, Unary};

    use super::*;
    use crate::passes::testing::Sketch;

    #[test]
    fn each_convolution_of_a_residual_block_keeps_its_own_bias() {
        let s = Sketch::default();
        let x = s.input("x", &[3, 3, 2]);
        let convs = [s.conv(x, 4, 3), s.conv(x, 4, 1)];
        let [main, shortcut] = convs.map(|y| s.add(y, s.constant(&[4])));
        s.expect(
            fuse_epilogues,
            &[s.unary(Unary::Relu, s.add(main, shortcut))],
            &[
                "%0: f32[n, 3, 3, 4] = Conv(x, const[4, 3, 3, 2]) + Add(const[1, 1, 1, 4])",
                "%1: f32[n, 3, 3, 4] = Conv(x, const[4, 1, 1, 2]) + Add.Add.Relu(const[1, 1, 1, 4], %0)",
                "return %1",
            ],
        );
    }

    #[test]
    fn an_intermediate_that_is_an_output_ends_the_chain() {
        let s = Sketch::default();
        let biased = s.linear(s.input("x", &[4]), 3);
        let relu = s.unary(Unary::Relu, biased);
        s.expect(
            fuse_epilogues,
            &[s.mul(relu, s.unary(Unary::Tanh, relu)), biased],
            &[
                "%0: f32[n, 3] = MatMul(x, const[4, 3]) + Add(const[1, 3])",
                "%1: f32[n, 3] = Map() + Relu.Tanh.Mul(%0)",
                "return %1, %0",
            ],
        );
    }

    #[test]
    fn work_on_a_small_operand_is_not_repeated_for_every_element() {
        let s = Sketch::default();
        let y = s.mul(s.input("x", &[4]), s.unary(Unary::Exp, s.input("gate", &[1])));
        s.expect(
            fuse_epilogues,
            &[y],
            &["%0: f32[n, 1] = Map() + Exp(gate)", "%1: f32[n, 4] = Map() + Mul(x, %0)", "return %1"],
        );
    }

    #[test]
    fn a_long_chain_is_cut_at_the_limits() {
        let s = Sketch::default();
        let y = (0..40).fold(s.input("x", &[4]), |y, _| s.binary(Binary::Max, y, s.constant(&[4])));
        let graph = fuse_epilogues(s.finish(&[y])).unwrap();
        graph.verify().unwrap();
        assert_eq!(graph.nodes().len(), 40 / (Chain::MAX_OPERANDS - 1));
    }
}
