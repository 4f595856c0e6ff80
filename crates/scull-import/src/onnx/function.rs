//! A model's own functions, which are inlined where they are called.

use std::collections::{HashMap, HashSet};

use scull_ir::{Result, ValueId, ensure};

use super::{Call, Importer, Scope, proto, sparse, standard_opset};
use crate::lower::Builder;

/// Functions by domain, name and overload.
pub struct Functions<'a>(HashMap<[&'a str; 3], &'a proto::Function>);

impl<'a> Functions<'a> {
    pub fn new(model: &'a proto::Model) -> Self {
        Self(model.functions.iter().map(|own| ([&*own.domain, &*own.name, &*own.overload], own)).collect())
    }

    pub fn called_by(&self, node: &'a proto::Node) -> Option<&'a proto::Function> {
        self.0.get(&[&*node.domain, &*node.op_type, &*node.overload]).copied()
    }

    /// The nodes, other than calls, of a graph, of its nested graphs and of every function that they reach.
    pub fn reachable_nodes(&self, graph: &'a proto::Graph) -> Vec<&'a proto::Node> {
        let (mut pending, mut seen, mut found) = (Vec::from_iter(&graph.nodes), HashSet::new(), Vec::new());
        while let Some(node) = pending.pop() {
            pending.extend(node.graphs().flat_map(|graph| &graph.nodes));
            match self.called_by(node) {
                Some(function) if seen.insert(std::ptr::from_ref(function)) => pending.extend(&function.nodes),
                Some(_) => {}
                None => found.push(node),
            }
        }
        found
    }
}

pub(super) fn inline(b: &mut Builder, c: &Call, function: &proto::Function) -> Result<Vec<ValueId>> {
    let (outer, name) = (c.importer, &function.name);
    ensure!(
        !outer.callers.iter().any(|&caller| std::ptr::eq(caller, function)),
        Model,
        "function '{name}' calls itself"
    );
    let (takes, given) = (function.inputs.len(), c.node.inputs.len());
    ensure!(given <= takes, Model, "function '{name}' takes {takes} inputs, found {given}");
    c.ignore(&function.attributes.iter().map(String::as_str).collect::<Vec<_>>());
    c.ignore(&function.defaults.iter().map(|default| &*default.name).collect::<Vec<_>>());

    let (mut scope, mut absent) = (Scope::new(), Vec::new());
    for (index, input) in function.inputs.iter().enumerate() {
        match c.optional(index) {
            Some(value) => drop(scope.insert(input, Ok(value))),
            None => absent.push(input),
        }
    }
    let outputs = function.outputs.iter().take(c.node.outputs.len());
    let outputs = outputs.map(|name| proto::ValueInfo { name: name.clone(), r#type: None }).collect();
    let mut body = proto::Graph { nodes: function.nodes.clone(), outputs, ..Default::default() };
    bind(b, &mut body, &[&c.node.attributes, &function.defaults], &absent)?;
    let importer = Importer {
        opset: standard_opset(&function.opsets)?.unwrap_or(outer.opset),
        callers: [&outer.callers[..], &[function]].concat(),
        sparse: sparse::by_name(&body),
        ..*outer
    };
    b.deeper(|b| importer.lower_graph(b, &body, scope))
}

/// Gives every attribute that refers to one of the function's the first value of that name, and drops it if there is
/// none. Inputs that the caller left out become absent.
fn bind(b: &mut Builder, graph: &mut proto::Graph, values: &[&[proto::Attribute]], absent: &[&String]) -> Result<()> {
    for node in &mut graph.nodes {
        // Branches that are never lowered are copied too, so the copying needs a limit of its own.
        b.count_node()?;
        node.inputs.iter_mut().filter(|name| absent.contains(&&**name)).for_each(String::clear);
        for mut attribute in std::mem::take(&mut node.attributes) {
            if attribute.reference.is_empty() {
                attribute.graph.as_deref_mut().map_or(Ok(()), |nested| bind(b, nested, values, absent))?;
                node.attributes.push(attribute);
            } else if let Some(value) = values.iter().copied().flatten().find(|own| own.name == attribute.reference) {
                // Such a graph would read the caller's names, and could double in size at every call.
                ensure!(value.graph.is_none(), Unsupported, "a graph as a function's attribute is not supported");
                node.attributes.push(proto::Attribute { name: attribute.name, ..value.clone() });
            }
        }
    }
    Ok(())
}
