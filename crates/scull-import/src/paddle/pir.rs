//! The JSON graphs of Paddle 3. Values are numbered, and operands go by position.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::LazyLock;

use scull_ir::{Broadcasting, DType, Graph, Result, ValueId, bail, ensure, error};

use super::call::Call;
use super::json::{self, Block, Named, Node};
use super::{Index, Operator, Parameters};
use crate::lower::{self, Builder, refuse_operators};

static OPERATORS: LazyLock<Index> = LazyLock::new(|| super::index(|operator| operator.pir));

/// The nodes that give a graph its structure, which this file handles itself.
const STRUCTURE: [&str; 10] =
    ["p", "0.combine", "0.slice", "0.split", "1.data", "1.feed", "1.fetch", "1.if", "1.while", "2.yield"];

/// A value is a tensor or a list of them.
type Scope = HashMap<i64, Vec<ValueId>>;

pub fn operator_names() -> Vec<&'static str> {
    OPERATORS.keys().copied().chain(["if", "while"]).collect()
}

/// A name that ends in `_` is the same operator, run in place.
fn operator(node: &Node) -> Option<&'static Operator> {
    let name = node.kind.strip_prefix("1.")?;
    OPERATORS.get(name.strip_suffix('_').unwrap_or(name)).copied()
}

fn short_name<'a>(node: &'a Node) -> &'a str {
    node.kind.split_once('.').map_or(&node.kind, |(_, name)| name)
}

fn attribute_call<'a>(attributes: &'a [Named]) -> Call<'a> {
    let attributes = attributes.iter().filter_map(|named| Some((&*named.name, named.value()?))).collect();
    Call { attributes, ..Call::default() }
}

pub fn import(bytes: &[u8], parameters: &Parameters, broadcasting: Broadcasting) -> Result<Graph> {
    let block = json::parse_program(bytes)?;
    let mut unsupported = Vec::new();
    block.visit(&mut |node| {
        if operator(node).is_none() && !STRUCTURE.contains(&&*node.kind) {
            unsupported.push(short_name(node).into());
        }
    });
    refuse_operators(unsupported)?;
    let outputs = ports(&block, &["1.fetch"])?;
    ensure!(!outputs.is_empty(), Model, "the graph has no outputs: it was not saved for inference");

    let mut b = Builder::new(broadcasting);
    let mut scope = load_parameters(&mut b, &block, parameters)?;
    for (name, node) in ports(&block, &["1.data", "1.feed"])? {
        let (id, dtype, sizes) = declaration(node).map_err(|error| error.at(format_args!("input '{name}'")))?;
        scope.insert(id, vec![b.input(&name, dtype, &sizes)?]);
    }
    lower_block(&mut b, &block, &mut scope, &BTreeSet::new())?;
    for (name, node) in outputs {
        let [value] = operands(node, &scope)?[..] else { bail!(Unsupported, "output '{name}' is not one tensor") };
        b.output(&name, value, declaration(node).ok().map(|(_, dtype, _)| dtype))?;
    }
    Ok(b.finish())
}

/// The id, type and sizes of a node's first result.
fn declaration(node: &Node) -> Result<(i64, DType, Vec<i64>)> {
    let [result, ..] = &node.results()?[..] else { bail!(Model, "it has no result") };
    result.tensor_type().map(|(dtype, sizes)| (result.id, dtype, sizes))
}

/// The nodes of some kinds with their names, ordered by `col` where they have one.
fn ports<'a>(block: &'a Block, kinds: &[&str]) -> Result<Vec<(String, &'a Node<'a>)>> {
    let mut ports = Vec::new();
    for node in block.ops.iter().filter(|node| kinds.contains(&&*node.kind)) {
        let attributes = node.attributes()?;
        let call = attribute_call(&attributes);
        ports.push((call.int("col", 0)?, call.text("name", "")?.to_string(), node));
    }
    ports.sort_by_key(|&(column, ..)| column);
    Ok(ports.into_iter().map(|(_, name, node)| (name, node)).collect())
}

fn load_parameters(b: &mut Builder, block: &Block, parameters: &Parameters) -> Result<Scope> {
    let mut stored = Vec::new();
    for node in block.ops.iter().filter(|node| node.kind == "p") {
        let name = node.parameter_name()?;
        let declared = declaration(node).map_err(|error| error.at(format_args!("parameter '{name}'")))?;
        stored.push((name, declared));
    }
    let declared = stored.iter().map(|(name, (_, dtype, sizes))| (name.as_str(), (*dtype, sizes.clone()))).collect();
    let tensors: BTreeMap<_, _> = parameters.load(&declared)?;
    let constant = |(name, (id, ..)): &(String, (i64, DType, Vec<i64>))| {
        Ok((*id, vec![b.node("parameter", name, |b| b.constant(tensors[name.as_str()].clone()))?]))
    };
    stored.iter().map(constant).collect()
}

fn look_up(scope: &Scope, id: i64) -> Result<Vec<ValueId>> {
    let undefined = || error!(Model, "value %{id} is undefined, or is a result that only training computes");
    if id == 0 { Ok(Vec::new()) } else { scope.get(&id).cloned().ok_or_else(undefined) }
}

/// All of a node's operands, with lists flattened.
fn operands(node: &Node, scope: &Scope) -> Result<Vec<ValueId>> {
    Ok(node.operands.iter().map(|operand| look_up(scope, operand.id)).collect::<Result<Vec<_>>>()?.concat())
}

/// Gives what the block yields. `outer` holds the ids that belong to the blocks around it.
fn lower_block(b: &mut Builder, block: &Block, scope: &mut Scope, outer: &BTreeSet<i64>) -> Result<Vec<ValueId>> {
    for node in &block.ops {
        match &*node.kind {
            "p" | "1.data" | "1.feed" | "1.fetch" => continue,
            "2.yield" => return operands(node, scope),
            _ => {}
        }
        let ids: Vec<i64> = node.results()?.iter().map(|result| result.id).collect();
        let name = format!("%{}", ids.first().unwrap_or(&0));
        let results = b.node(short_name(node), &name, |b| {
            let results = lower_node(b, node, scope)?;
            if let Some((id, result)) = overwritten(node).zip(results.first()) {
                ensure!(!outer.contains(&id), Unsupported, "writing in place to an outer value is not supported");
                scope.insert(id, result.clone());
            }
            Ok(results)
        })?;
        for (id, values) in ids.into_iter().zip(results) {
            if let [value] = values[..] {
                b.label(value, &format!("%{id}"));
            }
            scope.insert(id, values);
        }
    }
    Ok(Vec::new())
}

/// The operand that holds an in-place operator's result from then on.
fn overwritten(node: &Node) -> Option<i64> {
    let position = match short_name(node) {
        // These update their running statistics, and only in training.
        "batch_norm_" | "sync_batch_norm_" => return None,
        "assign_out_" | "where_" => 1,
        name if name.ends_with('_') => 0,
        _ => return None,
    };
    node.operands.get(position).map(|operand| operand.id)
}

fn lower_node(b: &mut Builder, node: &Node, scope: &Scope) -> Result<Vec<Vec<ValueId>>> {
    let attributes = node.attributes()?;
    let mut call = attribute_call(&attributes);
    if let Some(operator) = operator(node) {
        let slots = operator.operands.split_whitespace();
        ensure!(
            node.operands.len() <= slots.clone().count(),
            Unsupported,
            "{} operands are too many",
            node.operands.len()
        );
        for (slot, operand) in slots.zip(&node.operands) {
            call.operands.push((slot, look_up(scope, operand.id)?));
        }
        let results = operator.lower(b, &call)?.into_iter().zip(operator.results.split(' '));
        return Ok(results.filter(|(_, slot)| *slot != "LoD").map(|(values, _)| values).collect());
    }
    let operands = operands(node, scope)?;
    let tensors = match &*node.kind {
        "0.combine" => return Ok(vec![operands]),
        "0.split" => operands,
        "0.slice" => {
            let index = lower::count(call.int("index", 0)?)?;
            vec![*operands.get(index).ok_or_else(|| error!(Model, "the list has no item {index}"))?]
        }
        _ => control_flow(b, node, scope, &operands)?,
    };
    Ok(tensors.into_iter().map(|tensor| vec![tensor]).collect())
}

/// The ids that a node's blocks read and do not define.
fn free_ids(node: &Node) -> Result<BTreeSet<i64>> {
    let (mut nodes, mut defined) = (Vec::new(), BTreeSet::from([0]));
    node.blocks().for_each(|block| block.visit(&mut |inner| nodes.push(inner)));
    for inner in &nodes {
        defined.extend(inner.results()?.iter().map(|result| result.id));
    }
    let blocks = nodes.iter().flat_map(|inner| inner.blocks()).chain(node.blocks());
    defined.extend(blocks.flat_map(|block| &block.args).map(|argument| argument.id));
    let reads = nodes.iter().flat_map(|inner| &inner.operands).map(|operand| operand.id);
    Ok(reads.filter(|id| !defined.contains(id)).collect())
}

fn control_flow(b: &mut Builder, node: &Node, scope: &Scope, operands: &[ValueId]) -> Result<Vec<ValueId>> {
    let [condition, ref carried @ ..] = *operands else { bail!(Model, "the condition is missing") };
    let outer = free_ids(node)?;
    let lists = outer.iter().map(|&id| look_up(scope, id)).collect::<Result<Vec<_>>>()?;
    let lower = |b: &mut Builder, block: &Block, arguments: &[ValueId], captured: &[ValueId]| {
        ensure!(block.args.len() == arguments.len(), Model, "the block must take {} arguments", arguments.len());
        let mut scope: Scope =
            block.args.iter().zip(arguments).map(|(argument, &value)| (argument.id, vec![value])).collect();
        let mut captured = captured.iter().copied();
        scope.extend(outer.iter().zip(&lists).map(|(&id, list)| (id, captured.by_ref().take(list.len()).collect())));
        lower_block(b, block, &mut scope, &outer)
    };
    match (&*node.kind, &node.blocks().collect::<Vec<_>>()[..]) {
        ("1.if", blocks @ [_, _]) => {
            b.branch(condition, &lists.concat(), &mut |b, index, captured| lower(b, blocks[index], &[], captured))
        }
        ("1.while", [body]) => {
            b.repeat(condition, carried, &lists.concat(), &mut |b, carried, captured| lower(b, body, carried, captured))
        }
        (_, blocks) => bail!(Model, "it cannot have {} regions", blocks.len()),
    }
}
