//! `If`, `Loop` and `Scan`.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};

use scull_ir::{Binary, DType, Dim, Result, Shape, ValueId, bail, ensure};

use super::Lowering::Many;
use super::order::free_names;
use super::sequence::built;
use super::{Call, Scope, Table, look_up, proto};
use crate::lower::{self, Builder};

pub const OPERATORS: Table = &[("If", Many(branch)), ("Loop", Many(repeat)), ("Scan", Many(scan))];

/// The outer names and values that a node's graphs read.
pub(super) fn captures<'a>(b: &mut Builder, c: &Call<'a>) -> Result<(Vec<&'a str>, Vec<ValueId>)> {
    let names: BTreeSet<&str> = c.node.graphs().flat_map(free_names).collect();
    let values = names.iter().map(|name| built(b, look_up(c.scope, name)?)).collect::<Result<_>>()?;
    Ok((names.into_iter().collect(), values))
}

pub(super) fn scope_of<'a>(names: &[&'a str], values: &[ValueId]) -> Scope<'a> {
    names.iter().copied().zip(values.iter().copied().map(Ok)).collect()
}

/// What a node's graphs see, if they are lowered into the node's own graph.
pub(super) fn outer_scope<'a>(b: &mut Builder, c: &Call<'a>) -> Result<Scope<'a>> {
    captures(b, c).map(|(names, values)| scope_of(&names, &values))
}

/// PyTorch writes `squeeze` of an open size as a branch on whether it is 1, which it nearly always is.
fn may_squeeze(graphs: [&proto::Graph; 2]) -> bool {
    let only = |graph: &proto::Graph, operator: &str| {
        graph.nodes.iter().map(|node| &*node.op_type).filter(|&name| name != "Constant").eq([operator])
    };
    only(graphs[0], "Squeeze") && only(graphs[1], "Identity")
}

fn branch(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let (graphs, (names, captured)) = ([c.graph("then_branch")?, c.graph("else_branch")?], captures(b, c)?);
    // A rank is fixed, so only one branch can be in the graph.
    let guessed = |b: &mut Builder| {
        let truth = b.size(c.input(0)?)?;
        let graph = graphs[usize::from(b.guess(truth, [1, 0], "its result's rank")? == 0)];
        b.deeper(|b| c.importer.lower_graph(b, graph, scope_of(&names, &captured)))
    };
    if may_squeeze(graphs) && b.elements(c.input(0)?).is_some() {
        return guessed(b);
    }
    let forms = RefCell::new([None, None]);
    // The greatest rank of each result that is one element in both branches.
    let (mut ranks, is_raised) = (HashMap::new(), Cell::new(false));
    let attempt = |b: &mut Builder, ranks: &mut HashMap<usize, Option<usize>>| {
        b.branch(c.input(0)?, &captured, &mut |b, index, captured| {
            let mut results = c.importer.lower_graph(b, graphs[index], scope_of(&names, captured))?;
            for (position, result) in results.iter_mut().enumerate() {
                let own = b.shape(*result).iter().all(|&size| size == Dim::ONE).then(|| b.rank(*result));
                let rank = ranks.entry(position).or_insert(own);
                let raised = rank.zip(own).map(|(other, own)| other.max(own));
                is_raised.set(is_raised.get() || raised > *rank);
                *rank = raised;
                *result = b.raise_rank(*result, raised.unwrap_or(0))?;
            }
            let form = |&result: &ValueId| (!b.is_absent(result)).then(|| b.rank(result));
            forms.borrow_mut()[index] = Some(results.iter().map(form).collect::<Vec<_>>());
            Ok(results)
        })
    };
    // The first branch could not know that the second has the greater rank.
    let results =
        attempt(b, &mut ranks).or_else(|error| if is_raised.get() { attempt(b, &mut ranks) } else { Err(error) });
    results.or_else(|error| match forms.take() {
        [Some(first), Some(second)] if first.len() == second.len() && first != second => guessed(b),
        [Some(first), _] if first.contains(&None) => guessed(b),
        _ => Err(error),
    })
}

/// The trip count joins the carried values, and its limit the captured ones.
fn repeat(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let (body, state, (mut names, mut captured)) = (c.graph("body")?, c.inputs(2)?, captures(b, c)?);
    ensure!(body.inputs.len() == state.len() + 2, Model, "the body must take {} inputs", state.len() + 2);
    let state = state.into_iter().map(|value| built(b, value)).collect::<Result<Vec<_>>>()?;
    let collected = body.outputs.len().saturating_sub(state.len() + 1);
    // TensorFlow's converter carries weights through a loop. Captured instead, they are constants inside it too.
    let is_kept = |index: usize| b.graph[state[index]].constant.is_some() && is_returned(body, index + 2, index + 1);
    let (kept, varying): (Vec<usize>, Vec<usize>) = (0..state.len()).partition(|&index| is_kept(index));
    let (kept, state) = (
        Vec::from_iter(kept.iter().map(|&index| (index, state[index]))),
        Vec::from_iter(varying.iter().map(|&index| state[index])),
    );
    names.extend(kept.iter().map(|&(index, _)| &*body.inputs[index + 2].name));
    captured.extend(kept.iter().map(|&(_, value)| value));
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
    let attempt = |b: &mut Builder, state: &[ValueId], next: &mut Vec<(DType, Shape)>| {
        let carried = [&[trips], state].concat();
        b.repeat_collecting(first, (&carried, collected), &captured, &mut |b, carried, captured| {
            let mut scope = scope_of(&names, captured);
            let arguments = [&[carried[0], b.scalar(DType::Bool, 1.0)?], &carried[1..]].concat();
            let inputs = [0, 1].into_iter().chain(varying.iter().map(|index| index + 2));
            scope.extend(inputs.map(|index| &*body.inputs[index].name).zip(arguments.into_iter().map(Ok)));
            let mut results = c.importer.lower_graph(b, body, scope)?;
            kept.iter().rev().for_each(|(index, _)| _ = results.remove(index + 1));
            let [condition, ref state @ ..] = results[..] else { bail!(Model, "the body gives no condition") };
            *next = state.iter().map(|&value| (b.dtype(value), b.shape(value))).collect();
            let trips = b.binary_with(Binary::Add, carried[0], 1.0)?;
            // A loop that was given no condition ignores its body's.
            let proceeds = proceeds(b, trips, captured[names.len()], c.optional(1).map(|_| condition))?;
            Ok([&[proceeds, trips], state].concat())
        })
    };
    let mut results = repeat_fitted(b, &state, &attempt)?[1..].to_vec();
    kept.into_iter().for_each(|(index, value)| results.insert(index, value));
    Ok(results)
}

/// Whether an output of a graph is one of its inputs, or a copy of it.
fn is_returned(graph: &proto::Graph, input: usize, output: usize) -> bool {
    let Some((input, output)) = graph.inputs.get(input).zip(graph.outputs.get(output)) else { return false };
    let copies = |node: &proto::Node| {
        node.op_type == "Identity" && node.inputs == [&*input.name] && node.outputs == [&*output.name]
    };
    input.name == output.name || graph.nodes.iter().any(copies)
}

/// Lowers a loop from its first state, and notes the type and shape that a trip gives each part of that.
type Attempt<'a> = &'a dyn Fn(&mut Builder, &[ValueId], &mut Vec<(DType, Shape)>) -> Result<Vec<ValueId>>;

pub(super) fn repeat_fitted(b: &mut Builder, state: &[ValueId], attempt: Attempt) -> Result<Vec<ValueId>> {
    let mut next = Vec::new();
    attempt(b, state, &mut next).or_else(|error| {
        let fitted = state.iter().zip(&next).map(|(&value, next)| at_rank_of(b, value, next));
        let fitted = fitted.collect::<Result<Vec<_>>>()?;
        if fitted.len() < state.len() || fitted == state { Err(error) } else { attempt(b, &fitted, &mut next) }
    })
}

/// A loop's first state at the rank that a trip gives it, if it is one element or an empty sequence.
fn at_rank_of(b: &mut Builder, first: ValueId, (dtype, next): &(DType, Shape)) -> Result<ValueId> {
    let own = b.shape(first);
    if own.iter().all(|&size| size == Dim::ONE) {
        return b.reshape(first, vec![Dim::ONE; next.len()]);
    }
    let ([Dim::ZERO, Dim::ZERO], [_, Dim::ZERO, element @ ..]) = (&own[..], &next[..]) else { return Ok(first) };
    b.empty_array(*dtype, element)
}

fn scan(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let (names, captured) = captures(b, c)?;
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
