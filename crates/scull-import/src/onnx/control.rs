//! `If` and `Loop`.

use std::collections::{BTreeSet, HashSet};

use scull_ir::{Binary, DType, Result, Shape, ValueId, bail, ensure};

use super::Lowering::Many;
use super::{Call, Scope, Table, look_up, proto};
use crate::lower::Builder;

pub const OPERATORS: Table = &[("If", Many(branch)), ("Loop", Many(repeat))];

/// The names that a graph reads and does not define.
fn free_names(graph: &proto::Graph) -> BTreeSet<&str> {
    let mut defined: HashSet<&str> = graph.inputs.iter().map(|input| &*input.name).collect();
    defined.extend(graph.initializers.iter().map(|tensor| &*tensor.name).chain([""]));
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

fn branch(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let (graphs, (names, captured)) = ([c.graph("then_branch")?, c.graph("else_branch")?], captures(c)?);
    b.branch(c.input(0)?, &captured, &mut |b, index, captured| {
        c.importer.lower_graph(b, graphs[index], scope_of(&names, captured))
    })
}

/// The trip count joins the carried values, and its limit the captured ones.
fn repeat(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let (body, state, (names, mut captured)) = (c.graph("body")?, c.inputs(2)?, captures(c)?);
    ensure!(body.inputs.len() == state.len() + 2, Model, "the body must take {} inputs", state.len() + 2);
    ensure!(body.outputs.len() <= state.len() + 1, Unsupported, "scan outputs are not supported");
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
    let results = b.repeat(first, &[&[trips], &state[..]].concat(), &captured, &mut |b, carried, captured| {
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
