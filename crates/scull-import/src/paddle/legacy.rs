//! The protobuf graphs of Paddle 1.x and 2.x. A name may be written many times, and means its latest value.

use std::collections::HashMap;

use prost::Message;
use scull_ir::fork::Lazy;
use scull_ir::{DType, Graph, Result, bail, ensure, error};

use super::blocks::{self, CONTROL, Effects};
use super::call::{Attribute, Call, dtype_of_code, missing};
use super::offsets::{self, Offsets};
use super::parameters::Declarations;
use super::variable::{Kind, Variable};
use super::{Index, Operator, Parameters, control, proto};
use crate::Survey;
use crate::lower::{Builder, refuse_operators};

static OPERATORS: Lazy<Index> = Lazy::new(|| Index::new(|operator| operator.legacy));

const SELECT: &str = "select_input";

type Scope<'a> = HashMap<&'a str, Variable>;

struct Importer<'a> {
    blocks: &'a [proto::Block],
    effects: Vec<Effects<'a>>,
    /// The tensors of every block. Paddle gives each a name of its own.
    declared: HashMap<&'a str, &'a proto::Dense>,
}

pub fn operator_names() -> Vec<&'static str> {
    OPERATORS.names().chain(CONTROL).chain([SELECT]).collect()
}

fn is_port(node: &proto::Node) -> bool {
    matches!(&*node.operator, "feed" | "fetch")
}

pub fn survey(bytes: &[u8]) -> Result<Survey> {
    let program = proto::Program::decode(bytes).map_err(|cause| crate::sniff::damaged("Paddle graph", cause))?;
    let mut survey = Survey::default();
    for node in program.blocks.iter().flat_map(|block| &block.nodes).filter(|node| !is_port(node)) {
        let (name, operator) = (&*node.operator, OPERATORS.get(&node.operator));
        let first = node.outputs.iter().flat_map(|slot| &slot.variables).next().map_or("", String::as_str);
        survey.add_node(name, first, operator.is_some() || name == SELECT || CONTROL.contains(&name));
    }
    if let Some(block) = program.blocks.first() {
        let declared = block.variables.iter().filter_map(|own| Some((&*own.name, own.dense()?))).collect();
        let importer = Importer { blocks: &[], effects: Vec::new(), declared };
        ports(block, "feed").into_iter().for_each(|name| survey.add_input(name, importer.declared(name).ok()));
    }
    Ok(survey)
}

pub fn import(mut b: Builder, bytes: &[u8], parameters: &Parameters) -> Result<Graph> {
    let program = proto::Program::decode(bytes).map_err(|cause| crate::sniff::damaged("Paddle graph", cause))?;
    let Some(block) = program.blocks.first() else { bail!(Model, "the Paddle graph is empty") };
    let nodes = program.blocks.iter().flat_map(|block| &block.nodes).filter(|node| !is_port(node));
    let operators = nodes.map(|node| &*node.operator).filter(|name| *name != SELECT && !CONTROL.contains(name));
    let is_onednn = |name: &str| {
        matches!(name, "fused_conv2d" | "fused_conv3d" | "fused_matmul" | "fused_softplus" | "fused_transpose")
            || name.starts_with("fused_elementwise_")
    };
    ensure!(
        !operators.clone().any(is_onednn),
        Unsupported,
        "Paddle saved this model for one processor (oneDNN): use the original"
    );
    refuse_operators(operators.clone().filter(|name| OPERATORS.get(name).is_none()).map(Into::into).collect())?;
    let has_sequences = operators.filter_map(|name| OPERATORS.get(name)).any(|operator| operator.reads_offsets);

    let variables = program.blocks.iter().rev().flat_map(|block| &block.variables);
    let declared = variables.filter_map(|variable| Some((&*variable.name, variable.dense()?))).collect();
    let importer = Importer { blocks: &program.blocks, effects: blocks::effects(&program)?, declared };
    let outputs = ports(block, "fetch");
    ensure!(!outputs.is_empty(), Model, "the graph has no outputs: it was not saved for inference");

    let mut scope = Scope::new();
    let stored: Declarations = stored(block).map(|name| Ok((name, importer.declared(name)?))).collect::<Result<_>>()?;
    for (name, tensor) in parameters.load(&stored)? {
        scope.insert(name, b.node("parameter", name, |b| b.constant(tensor))?.into());
    }
    importer.add_inputs(&mut b, &ports(block, "feed"), has_sequences, &mut scope)?;
    importer.lower_block(&mut b, 0, &mut scope)?;
    importer.add_outputs(&mut b, &outputs, &scope)?;
    Ok(b.finish())
}

pub fn parameter_names(bytes: &[u8]) -> Vec<String> {
    let program = proto::Program::decode(bytes).unwrap_or_default();
    program.blocks.iter().take(1).flat_map(stored).map(String::from).collect()
}

fn stored(block: &proto::Block) -> impl Iterator<Item = &str> {
    let stored = block.variables.iter().filter(|variable| variable.persistable && variable.dense().is_some());
    stored.map(|variable| &*variable.name)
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

fn look_up<'s>(scope: &'s Scope, name: &str) -> Result<&'s Variable> {
    let undefined = || error!(Model, "'{name}' is undefined, or is a result that only training computes");
    scope.get(name).filter(|variable| !variable.is_unset()).ok_or_else(undefined)
}

/// The variables as they stand, written or not.
fn current(scope: &Scope, names: &[&str]) -> Vec<Variable> {
    names.iter().map(|name| scope.get(name).cloned().unwrap_or_default()).collect()
}

fn only<'a>(node: &'a proto::Node, slot: &str) -> Result<&'a str> {
    match node.input(slot) {
        [] => Err(missing(slot)),
        [name] => Ok(name),
        names => bail!(Unsupported, "'{slot}' must be one tensor, found {}", names.len()),
    }
}

impl<'a> Importer<'a> {
    fn declared(&self, name: &str) -> Result<(DType, Vec<i64>)> {
        let declared = self.declared.get(name).and_then(|dense| dense.tensor.as_ref());
        let declared = declared.ok_or_else(|| error!(Model, "'{name}' is not declared as a tensor"))?;
        Ok((dtype_of_code(declared.dtype.into())?, declared.dims.clone()))
    }

    fn offset_levels(&self, name: &str) -> i32 {
        self.declared.get(name).map_or(0, |dense| dense.offset_levels)
    }

    /// The offsets follow the model's own inputs. A graph in which no operator reads them takes none.
    fn add_inputs(&self, b: &mut Builder, names: &[&'a str], has_sequences: bool, scope: &mut Scope<'a>) -> Result<()> {
        for name in names {
            let (dtype, sizes) = self.declared(name)?;
            scope.insert(name, b.input(name, dtype, &sizes)?.into());
        }
        for name in names.iter().filter(|name| has_sequences && self.offset_levels(name) > 0) {
            let (rows, port) = (scope[name].tensor()?, format!("{name}{}", offsets::SUFFIX));
            let given = b.input(&port, DType::I64, &[-1])?;
            let checked = b.node("input", &port, |b| {
                ensure!(self.offset_levels(name) == 1, Unsupported, "only one level of sequence offsets is supported");
                Offsets::checked(b, given, Some(offsets::row_count(b, rows)?))
            })?;
            scope.insert(name, checked.attach(rows));
        }
        Ok(())
    }

    fn add_outputs(&self, b: &mut Builder, names: &[&str], scope: &Scope) -> Result<()> {
        for name in names {
            let value = look_up(scope, name)?.tensor().map_err(|error| error.at(format_args!("output '{name}'")))?;
            b.output(name, value, self.declared(name).ok().map(|(dtype, _)| dtype))?;
        }
        for name in names {
            if let Some(offsets) = scope[name].offsets() {
                b.output(&format!("{name}{}", offsets::SUFFIX), offsets, None)?;
            }
        }
        Ok(())
    }

    fn lower_block(&self, b: &mut Builder, index: usize, scope: &mut Scope<'a>) -> Result<()> {
        let block = &self.blocks[index];
        for variable in block.variables.iter().filter(|variable| variable.is_array()) {
            scope.entry(&variable.name).or_insert(Variable::EMPTY_ARRAY);
        }
        for node in block.nodes.iter().filter(|node| !is_port(node)) {
            let slot = OPERATORS.get(&node.operator).and_then(|operator| operator.results.split(' ').next());
            let name = node.output(slot.unwrap_or("Out")).first().map_or("", String::as_str);
            let results = b.node(&node.operator, name, |b| match blocks::nested_block(node) {
                Some(nested) if node.operator == "while" => self.repeat(b, node, nested, scope),
                Some(nested) => self.branch(b, node, nested, scope),
                None if node.operator == SELECT => {
                    let choices = current(scope, &node.input("X").iter().map(String::as_str).collect::<Vec<_>>());
                    Ok(vec![(name, control::select(b, look_up(scope, only(node, "Mask")?)?.tensor()?, &choices)?)])
                }
                None if node.operator == "assign" && scope.get(only(node, "X")?).is_some_and(Variable::is_unset) => {
                    Ok(vec![(name, Variable::default())])
                }
                None => self.lower_node(b, node, scope),
            })?;
            for (name, variable) in results {
                variable.tensors().iter().for_each(|&value| b.label(value, name));
                scope.insert(name, variable);
            }
        }
        Ok(())
    }

    fn lower_node(&self, b: &mut Builder, node: &'a proto::Node, scope: &Scope) -> Result<Vec<(&'a str, Variable)>> {
        let call = call(node, scope)?;
        let operator = OPERATORS.for_call(&node.operator, &call)?;
        let mut results = Vec::new();
        for (position, (slot, result)) in operator.results.split(' ').zip(operator.lower(b, &call)?).enumerate() {
            let names = node.output(slot);
            let parts = match result.kind {
                Kind::Tensors => result.values.into_iter().map(Variable::from).collect(),
                _ => vec![result],
            };
            let (expected, found) = (parts.len(), names.len());
            ensure!(position > 0 || expected == found, Model, "expected {expected} results, found {found}");
            for (name, part) in names.iter().zip(parts) {
                results.push((name.as_str(), self.with_inherited_offsets(b, (operator, &call), name, part)));
            }
        }
        Ok(results)
    }

    /// An operator that knows nothing of sequences passes them on, if it keeps their rows.
    fn with_inherited_offsets(
        &self,
        b: &Builder,
        (operator, c): (&Operator, &Call),
        name: &str,
        result: Variable,
    ) -> Variable {
        let source = ["X", "Input", "Ids", "Y"].into_iter().find(|slot| c.offsets(slot).is_some());
        let (Some(source), Kind::Tensors, false) =
            (source.and_then(|slot| c.variable(slot)), result.kind, operator.reads_offsets)
        else {
            return result;
        };
        let [own, given] = [&result, source].map(|variable| b.shape(variable.values[0]).first().copied());
        let keeps_rows = own.is_some() && (own == given || self.offset_levels(name) > 0);
        if keeps_rows { source.with_rows(result.values[0]) } else { result }
    }

    fn repeat(
        &self,
        b: &mut Builder,
        node: &'a proto::Node,
        nested: usize,
        scope: &Scope,
    ) -> Result<Vec<(&'a str, Variable)>> {
        let (Effects { reads, writes, .. }, condition) = (&self.effects[nested], only(node, "Condition")?);
        let carried: Vec<&str> = writes.iter().copied().collect();
        let captured: Vec<&str> =
            reads.iter().copied().chain([condition]).filter(|name| !writes.contains(name)).collect();
        let first = look_up(scope, condition)?.tensor()?;
        let trip = &mut |b: &mut Builder, own: Vec<Variable>, outer: Vec<Variable>| {
            let mut scope: Scope =
                carried.iter().copied().zip(own).chain(captured.iter().copied().zip(outer)).collect();
            self.lower_block(b, nested, &mut scope)?;
            Ok((look_up(&scope, condition)?.tensor()?, current(&scope, &carried)))
        };
        let results = control::repeat(b, first, &current(scope, &carried), &current(scope, &captured), trip)?;
        Ok(carried.into_iter().zip(results).collect())
    }

    /// A block that does not run leaves its variables as they were.
    fn branch(
        &self,
        b: &mut Builder,
        node: &'a proto::Node,
        nested: usize,
        scope: &Scope,
    ) -> Result<Vec<(&'a str, Variable)>> {
        let is_scalar = node.attributes.iter().any(|found| found.name == "is_scalar_condition" && found.flag);
        let condition = look_up(scope, only(node, "Cond")?)?.tensor()?;
        let condition = if is_scalar { condition } else { b.element_count(condition)? };
        let Effects { reads, writes, .. } = &self.effects[nested];
        let (captured, written): (Vec<&str>, Vec<&str>) =
            (reads.union(writes).copied().collect(), writes.iter().copied().collect());
        let results =
            control::branch(b, condition, &current(scope, &captured), written.len(), &mut |b, index, outer| {
                let mut scope: Scope = captured.iter().copied().zip(outer).collect();
                if index == 0 {
                    self.lower_block(b, nested, &mut scope)?;
                }
                Ok(current(&scope, &written))
            })?;
        Ok(written.into_iter().zip(results).collect())
    }
}

fn call<'a>(node: &'a proto::Node, scope: &Scope) -> Result<Call<'a>> {
    let mut call = Call::default();
    let mut add = |slot: &'a str, names: &[String]| {
        names.iter().map(|name| look_up(scope, name)).collect::<Result<Vec<_>>>().map(|found| call.add(slot, &found))
    };
    for slot in &node.inputs {
        add(&slot.name, &slot.variables)?;
    }
    if node.operator == "write_to_array" {
        add("Out", node.output("Out"))?;
    }
    for stored in &node.attributes {
        // An attribute that names variables is an operand.
        for names in [&stored.variable, &stored.variables].into_iter().filter(|names| !names.is_empty()) {
            add(&stored.name, names)?;
        }
    }
    call.attributes = node.attributes.iter().filter_map(|stored| Some((&*stored.name, attribute(stored)?))).collect();
    Ok(call)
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
