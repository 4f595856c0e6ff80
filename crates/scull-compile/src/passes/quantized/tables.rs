//! Turns elementwise functions from one 8-bit tensor to another into tables, however often they round on the way.

use std::collections::HashMap;

use scull_ir::{Graph, Node, Op, Result, Tensor, ValueId, error};

use super::has_integer_products;
use crate::passes::rewriter::{Rewriter, rewrite};

/// A value that depends on nothing but the same element of `source`.
#[derive(Clone)]
struct Function {
    source: ValueId,
    /// The value for each of the 256 patterns of bits.
    table: Tensor,
}

/// Runs once the layout is settled, since transposes do not move through a `Lookup`.
pub(in crate::passes) fn tabulate(graph: Graph) -> Result<Graph> {
    if !has_integer_products(&graph) {
        return Ok(graph);
    }
    let mut functions = HashMap::new();
    rewrite(graph, |r, node| {
        let Some(function) = function_of(r, node, &functions)? else { return Ok(None) };
        let value = if node.op == Op::Quantize && function.table.dtype().is_byte() {
            let table = r.graph.constant(function.table.clone());
            r.add(Op::Lookup, &[table, function.source])?
        } else {
            r.add(node.op.clone(), &node.inputs)?
        };
        functions.insert(value, function);
        Ok(Some(value))
    })
}

/// Evaluates an elementwise node on its inputs' tables, if those that are not single numbers have one source.
fn function_of(r: &Rewriter, node: &Node, functions: &HashMap<ValueId, Function>) -> Result<Option<Function>> {
    if !node.op.is_elementwise() {
        return Ok(None);
    }
    let (mut graph, mut inputs, mut source) = (Graph::default(), Vec::new(), None);
    for &input in &node.inputs {
        let (own, table) = match (&r.graph[input].constant, functions.get(&input)) {
            (Some(number), _) if number.len() == 1 => (None, number.clone().reshaped(&[1])?),
            (None, Some(Function { source, table })) => (Some(*source), table.clone()),
            (None, None) if r.graph[input].dtype.is_byte() => {
                let mut table = Tensor::zeros(r.graph[input].dtype, &[256])?;
                table.bytes_mut().iter_mut().zip(0..=u8::MAX).for_each(|(to, byte)| *to = byte);
                (Some(input), table)
            }
            _ => return Ok(None),
        };
        if own.is_some_and(|own| own != *source.get_or_insert(own)) {
            return Ok(None);
        }
        inputs.push(graph.constant(table));
    }
    let Some(source) = source else { return Ok(None) };
    let result = graph.add(node.op.clone(), &inputs)?;
    graph.add_output("table", result);
    let table = scull_reference::run(&graph, &[])?.pop().ok_or_else(|| error!(Model, "a table has no values"))?;
    Ok(Some(Function { source, table }))
}
