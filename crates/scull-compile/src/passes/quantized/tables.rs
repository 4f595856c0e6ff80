//! Turns a function from one 8-bit tensor to another into a table.

use scull_ir::{DType, Graph, Node, Op, Result, Tensor, error};

use super::{Conversion, has_conversions};
use crate::passes::rewriter::rewrite;

/// Runs once elementwise work is fused. A quantised activation is then a `Map` of one operand, and its `Quantize`.
pub(in crate::passes) fn tabulate(graph: Graph) -> Result<Graph> {
    if !has_conversions(&graph) {
        return Ok(graph);
    }
    rewrite(graph, |r, node| {
        if node.op != Op::Quantize {
            return Ok(None);
        }
        let conversion = Conversion::of(node);
        let (Some(map @ Node { op: Op::Map(shape), .. }), Some(numbers)) =
            (r.graph.producer(conversion.x), conversion.numbers(r))
        else {
            return Ok(None);
        };
        let &[x] = &map.operands[..] else { return Ok(None) };
        let types = [x, conversion.zero].map(|value| r.graph[value].dtype);
        if !types.into_iter().all(DType::is_byte) || r.shape(x) != &shape[..] {
            return Ok(None);
        }
        let table = table(map, types, numbers)?;
        let table = r.graph.constant(table);
        r.add(Op::Lookup, &[table, x]).map(Some)
    })
}

/// The quantised result of a `Map` for each byte of its operand.
fn table(map: &Node, [from, to]: [DType; 2], (scale, zero): (f64, f64)) -> Result<Tensor> {
    let (mut graph, mut bytes) = (Graph::default(), Tensor::zeros(from, &[256])?);
    bytes.bytes_mut().iter_mut().zip(0..=u8::MAX).for_each(|(to, byte)| *to = byte);
    let [bytes, scale, zero] =
        [bytes, Tensor::from_f64(DType::F32, &[1], &[scale])?, Tensor::from_f64(to, &[1], &[zero])?]
            .map(|tensor| graph.constant(tensor));
    let values = graph.add_node(Op::Map(vec![256.into()]), &[], map.epilogue.clone(), &[bytes])?[0];
    let levels = graph.add(Op::Quantize, &[values, scale, zero])?;
    graph.add_output("table", levels);
    scull_reference::run(&graph, &[])?.pop().ok_or_else(|| error!(Model, "a table has no values"))
}
