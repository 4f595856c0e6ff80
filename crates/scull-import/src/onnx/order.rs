//! What a graph's nodes read, and an order to lower them in. Converters append nodes wherever it suits them.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::proto::{Graph, Node};

/// A node's inputs, and the outer names that its graphs read.
fn reads(node: &Node) -> impl Iterator<Item = &str> {
    node.inputs.iter().map(String::as_str).chain(node.graphs().flat_map(free_names))
}

/// The names that a graph reads and does not define.
pub fn free_names(graph: &Graph) -> BTreeSet<&str> {
    let results = graph.nodes.iter().flat_map(|node| &node.outputs).map(String::as_str);
    let given = graph.inputs.iter().map(|input| &*input.name).chain(graph.weight_names()).chain([""]);
    let defined: HashSet<&str> = given.chain(results).collect();
    let read = graph.nodes.iter().flat_map(reads).chain(graph.outputs.iter().map(|output| &*output.name));
    read.filter(|name| !defined.contains(name)).collect()
}

/// Each node after those that it reads, and otherwise in the file's order. Of a cycle, one node comes too early.
pub fn sorted(graph: &Graph) -> Vec<&Node> {
    let mut producers = HashMap::new();
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        producers.extend(node.outputs.iter().filter(|name| !name.is_empty()).map(|name| (name.as_str(), index)));
    }
    let (mut order, mut seen) = (Vec::new(), vec![false; graph.nodes.len()]);
    // Each entry says whether the node's producers have had their turn.
    let mut pending: Vec<(usize, bool)> = (0..graph.nodes.len()).rev().map(|index| (index, false)).collect();
    while let Some((index, is_ready)) = pending.pop() {
        let node = &graph.nodes[index];
        if is_ready {
            order.push(node);
        } else if !std::mem::replace(&mut seen[index], true) {
            pending.push((index, true));
            pending.extend(reads(node).filter_map(|name| producers.get(name)).map(|&producer| (producer, false)));
        }
    }
    order
}
