//! `If`, `Loop` and `Scan`.

use std::collections::{BTreeSet, HashSet};

use scull_ir::{Binary, DType, Dim, Relation, Result, Shape, ValueId, bail, ensure};

use super::Lowering::Many;
use super::{Call, Scope, Table, look_up, proto};
use crate::lower::{self, Builder};

pub const OPERATORS: Table = &[("If", Many(branch)), ("Loop", Many(repeat)), ("Scan", Many(scan))];

/// The names that a graph reads and does not define.
fn free_names(graph: &proto::Graph) -> BTreeSet<&str> {
    let mut defined: HashSet<&str> = graph.inputs.iter().map(|input| &*input.name).collect();
    defined.extend(graph.weight_names().chain([""]));
    let mut free = BTreeSet::new();
    for node in &graph.nodes {
        let reads = node.inputs.iter().map(String::as_str).chain(node.graphs().flat_map(free_names));
        free.extend(reads.filter(|name| !defined.contains(name)));
        defined.extend(node.outputs.iter().map(String::as_str));
    }
    free.extend(graph.outputs.iter().map(|output| &*output.name).filter(|name| !defined.contains(name)));
    free
}

/// The outer names and values that a node's graphs read.
fn captures<'a>(c: &Call<'a>) -> Result<(Vec<&'a str>, Vec<ValueId>)> {
    let names: BTreeSet<&str> = c.node.graphs().flat_map(free_names).collect();
    let values = names.iter().map(|name| look_up(c.scope, name)).collect::<Result<_>>()?;
    Ok((names.into_iter().collect(), values))
}

fn scope_of<'a>(names: &[&'a str], values: &[ValueId]) -> Scope<'a> {
    names.iter().copied().zip(values.iter().copied().map(Ok)).collect()
}

/// What a node's graphs see, if they are lowered into the node's own graph.
pub(super) fn outer_scope<'a>(c: &Call<'a>) -> Result<Scope<'a>> {
    captures(c).map(|(names, values)| scope_of(&names, &values))
}

/// PyTorch writes `squeeze` of an open size as a branch on whether it is 1. A rank cannot change, so it must be.
fn may_squeeze(graphs: [&proto::Graph; 2]) -> bool {
    let only = |graph: &proto::Graph, operator: &str| {
        graph.nodes.iter().map(|node| &*node.op_type).filter(|&name| name != "Constant").eq([operator])
    };
    only(graphs[0], "Squeeze") && only(graphs[1], "Identity")
}

fn branch(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let (graphs, (names, captured)) = ([c.graph("then_branch")?, c.graph("else_branch")?], captures(c)?);
    if let (true, Some(&[truth @ Dim::Expr(_)])) = (may_squeeze(graphs), b.elements(c.input(0)?).as_deref()) {
        b.graph.require(truth, Relation::Equal, Dim::ONE, "the condition of a squeeze and the only one supported")?;
        return b.deeper(|b| c.importer.lower_graph(b, graphs[0], scope_of(&names, &captured)));
    }
    b.branch(c.input(0)?, &captured, &mut |b, index, captured| {
        c.importer.lower_graph(b, graphs[index], scope_of(&names, captured))
    })
}

/// The trip count joins the carried values, and its limit the captured ones.
fn repeat(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let (body, state, (names, mut captured)) = (c.graph("body")?, c.inputs(2)?, captures(c)?);
    ensure!(body.inputs.len() == state.len() + 2, Model, "the body must take {} inputs", state.len() + 2);
    let collected = body.outputs.len().saturating_sub(state.len() + 1);
    let limit = match c.optional(0) {
        Some(limit) => b.reshape(limit, Shape::new())?,
        None => b.scalar(DType::I64, i64::MAX as f64)?,
    };
    captured.push(limit);
    let proceeds = |b: &mut Builder, trips, limit, condition: Option<ValueId>| {
        let below = b.binary(Binary::Less, trips, limit)?;
        let Some(condition) = condition else { return Ok(below) };
        let condition = b.reshape(condition, Shape::new())?;
        b.binary(Binary::And, below, condition)
    };
    let trips = b.scalar(DType::I64, 0.0)?;
    let first = proceeds(b, trips, limit, c.optional(1))?;
    let carried = [&[trips], &state[..]].concat();
    let results = b.repeat_collecting(first, (&carried, collected), &captured, &mut |b, carried, captured| {
        let mut scope = scope_of(&names, captured);
        let arguments = [&[carried[0], b.scalar(DType::Bool, 1.0)?], &carried[1..]].concat();
        scope.extend(body.inputs.iter().map(|input| &*input.name).zip(arguments.into_iter().map(Ok)));
        let [condition, ref state @ ..] = c.importer.lower_graph(b, body, scope)?[..] else {
            bail!(Model, "the body gives no condition");
        };
        let trips = b.binary_with(Binary::Add, carried[0], 1.0)?;
        // A loop that was given no condition ignores its body's.
        let next = proceeds(b, trips, captured[names.len()], c.optional(1).map(|_| condition))?;
        Ok([&[next, trips], state].concat())
    })?;
    Ok(results[1..].to_vec())
}

fn scan(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let (names, captured) = captures(c)?;
    if c.opset >= 9 {
        return scan_one(b, c, &c.inputs(0)?, (&names, &captured));
    }
    // The first version has a batch axis on every input and output.
    c.refuse_inputs(0, &["sequence_lens"])?;
    b.scan((&[], c.graph("body")?.outputs.len()), &c.inputs(1)?, &captured, &mut |b, _, inputs, captured| {
        scan_one(b, c, inputs, (&names, captured))
    })
}

/// `inputs` are the states and then the sequences.
fn scan_one(
    b: &mut Builder,
    c: &Call,
    inputs: &[ValueId],
    (names, captured): (&[&str], &[ValueId]),
) -> Result<Vec<ValueId>> {
    let (body, scanned) = (c.graph("body")?, lower::count(c.required_int("num_scan_inputs")?)?);
    ensure!(body.inputs.len() == inputs.len(), Model, "the body must take {} inputs", inputs.len());
    let carried = inputs.len().checked_sub(scanned).filter(|&carried| carried <= body.outputs.len());
    let Some(carried) = carried else { bail!(Model, "the body does not fit {scanned} scanned inputs") };
    let collected = body.outputs.len() - carried;
    let list = |name, count| match c.ints(name)? {
        Some(values) if values.len() != count => bail!(Model, "'{name}' must have {count} entries"),
        values => Ok(values.unwrap_or_else(|| vec![0; count])),
    };
    let flipped = |direction: i64| if direction == 0 { &[][..] } else { &[0] };
    let directions = list(if c.opset < 9 { "directions" } else { "scan_input_directions" }, scanned)?;
    let mut sequences = Vec::new();
    for ((&input, axis), direction) in inputs[carried..].iter().zip(list("scan_input_axes", scanned)?).zip(directions) {
        let sequence = b.move_axis(input, lower::axis(axis, b.rank(input))?, 0)?;
        sequences.push(b.flip(sequence, flipped(direction))?);
    }
    let mut results =
        b.scan((&inputs[..carried], collected), &sequences, captured, &mut |b, states, elements, captured| {
            let mut scope = scope_of(names, captured);
            scope.extend(
                body.inputs.iter().map(|input| &*input.name).zip(states.iter().chain(elements).copied().map(Ok)),
            );
            c.importer.lower_graph(b, body, scope)
        })?;
    let placements = list("scan_output_axes", collected)?.into_iter().zip(list("scan_output_directions", collected)?);
    for (result, (axis, direction)) in results[carried..].iter_mut().zip(placements) {
        let ordered = b.flip(*result, flipped(direction))?;
        *result = b.move_axis(ordered, 0, lower::axis(axis, b.rank(ordered))?)?;
    }
    Ok(results)
}
