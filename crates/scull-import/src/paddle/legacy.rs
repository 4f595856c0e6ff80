//! The protobuf graphs of Paddle 1.x and 2.x. A name may be written many times, and means its latest value.

use std::collections::HashMap;
use std::sync::LazyLock;

use prost::Message;
use scull_ir::{Broadcasting, DType, Graph, Result, ValueId, bail, ensure, error};

use super::call::{Attribute, Call, dtype_of_code};
use super::parameters::Declarations;
use super::{Index, Parameters, proto};
use crate::lower::{Builder, refuse_operators};

static OPERATORS: LazyLock<Index> = LazyLock::new(|| super::index(|operator| operator.legacy));

type Scope<'a> = HashMap<&'a str, ValueId>;

pub fn operator_names() -> Vec<&'static str> {
    OPERATORS.keys().copied().collect()
}

pub fn import(bytes: &[u8], parameters: &Parameters, broadcasting: Broadcasting) -> Result<Graph> {
    let program = proto::Program::decode(bytes).map_err(|cause| crate::sniff::damaged("Paddle graph", cause))?;
    let Some(block) = program.blocks.first() else { bail!(Model, "the Paddle graph is empty") };
    let is_port = |node: &proto::Node| matches!(&*node.operator, "feed" | "fetch");
    let nodes = program.blocks.iter().flat_map(|block| &block.nodes);
    let unsupported = nodes.filter(|node| !is_port(node) && !OPERATORS.contains_key(&*node.operator));
    refuse_operators(unsupported.map(|node| node.operator.clone()).collect())?;

    let variables = block.variables.iter().filter_map(|variable| Some((&*variable.name, variable.tensor_type()?)));
    let types: HashMap<&str, &proto::TensorType> = variables.collect();
    let declared = |name: &str| -> Result<(DType, Vec<i64>)> {
        let declared = types.get(name).ok_or_else(|| error!(Model, "'{name}' is not declared as a tensor"))?;
        Ok((dtype_of_code(declared.dtype.into())?, declared.dims.clone()))
    };
    let outputs = ports(block, "fetch");
    ensure!(!outputs.is_empty(), Model, "the graph has no outputs: it was not saved for inference");

    let (mut b, mut scope) = (Builder::new(broadcasting), Scope::new());
    let stored = block.variables.iter().filter(|variable| variable.persistable && variable.tensor_type().is_some());
    let stored: Declarations =
        stored.map(|variable| Ok((&*variable.name, declared(&variable.name)?))).collect::<Result<_>>()?;
    for (name, tensor) in parameters.load(&stored)? {
        scope.insert(name, b.node("parameter", name, |b| b.constant(tensor))?);
    }
    for name in ports(block, "feed") {
        let (dtype, sizes) = declared(name)?;
        scope.insert(name, b.input(name, dtype, &sizes)?);
    }
    for node in block.nodes.iter().filter(|node| !is_port(node)) {
        lower_node(&mut b, node, &mut scope)?;
    }
    for name in outputs {
        b.output(name, look_up(&scope, name)?, declared(name).ok().map(|(dtype, _)| dtype))?;
    }
    Ok(b.finish())
}

/// The variables that are fed or fetched, in the order of their `col`, which the file's order need not follow.
fn ports<'a>(block: &'a proto::Block, operator: &str) -> Vec<&'a str> {
    let port = |node: &'a proto::Node| {
        let column = node.attributes.iter().find(|attribute| attribute.name == "col").map_or(0, |found| found.int);
        let slots = if operator == "feed" { &node.outputs } else { &node.inputs };
        Some((column, slots.first()?.variables.first()?.as_str()))
    };
    let mut ports: Vec<_> = block.nodes.iter().filter(|node| node.operator == operator).filter_map(port).collect();
    ports.sort_by_key(|&(column, _)| column);
    ports.into_iter().map(|(_, name)| name).collect()
}

fn look_up(scope: &Scope, name: &str) -> Result<ValueId> {
    let undefined = || error!(Model, "'{name}' is undefined, or is a result that only training computes");
    scope.get(name).copied().ok_or_else(undefined)
}

fn lower_node<'a>(b: &mut Builder, node: &'a proto::Node, scope: &mut Scope<'a>) -> Result<()> {
    let operator = OPERATORS[&*node.operator];
    let slot = |name| node.outputs.iter().find(|slot| slot.name == name).map_or(&[][..], |slot| &slot.variables);
    let names: Vec<&[String]> = operator.results.split(' ').map(slot).collect();
    let results = b.node(&node.operator, names[0].first().map_or("", String::as_str), |b| {
        let mut call = Call::default();
        let values = |names: &[String]| names.iter().map(|name| look_up(scope, name)).collect::<Result<Vec<_>>>();
        for slot in &node.inputs {
            call.operands.push((&slot.name, values(&slot.variables)?));
        }
        for stored in &node.attributes {
            // An attribute that names variables is an operand.
            for names in [&stored.variable, &stored.variables].into_iter().filter(|names| !names.is_empty()) {
                call.operands.push((&stored.name, values(names)?));
            }
            call.attributes.extend(attribute(stored).map(|value| (&*stored.name, value)));
        }
        let results = operator.lower(b, &call)?;
        let (expected, found) = (results[0].len(), names[0].len());
        ensure!(expected == found, Model, "expected {expected} results, found {found}");
        Ok(results)
    })?;
    for (name, value) in names.iter().zip(results).flat_map(|(names, values)| names.iter().zip(values)) {
        b.label(value, name);
        scope.insert(name, value);
    }
    Ok(())
}

fn attribute(stored: &proto::Attribute) -> Option<Attribute<'_>> {
    Some(match stored.kind {
        0 => Attribute::Ints(vec![stored.int.into()]),
        1 => Attribute::Floats(vec![stored.float.into()]),
        2 => Attribute::Text(str::from_utf8(&stored.text).ok()?),
        3 => Attribute::Ints(stored.ints.iter().map(|&x| x.into()).collect()),
        4 => Attribute::Floats(stored.floats.iter().map(|&x| x.into()).collect()),
        6 => Attribute::Ints(vec![stored.flag.into()]),
        7 => Attribute::Ints(stored.flags.iter().map(|&x| x.into()).collect()),
        9 => Attribute::Ints(vec![stored.long]),
        11 => Attribute::Ints(stored.longs.clone()),
        12 => Attribute::Floats(stored.doubles.clone()),
        15 => Attribute::Floats(vec![stored.double]),
        16 => scalars(stored.scalar.as_slice()),
        17 => scalars(&stored.scalars),
        _ => return None,
    })
}

/// A scalar's unused fields are zero.
fn scalars(values: &[proto::Scalar]) -> Attribute<'static> {
    let whole = |scalar: &proto::Scalar| scalar.long | i64::from(scalar.flag);
    if values.iter().all(|scalar| scalar.kind < 3) {
        return Attribute::Ints(values.iter().map(whole).collect());
    }
    Attribute::Floats(values.iter().map(|scalar| scalar.double + whole(scalar) as f64).collect())
}
