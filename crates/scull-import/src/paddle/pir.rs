//! The JSON graphs of Paddle 3. Values are numbered, and operands go by position.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use scull_ir::fork::Lazy;
use scull_ir::{DType, Graph, Result, ValueId, bail, ensure, error};

use super::call::Call;
use super::json::{self, Block, Named, Node};
use super::variable::{Kind, Variable};
use super::{Index, Operator, Parameters, control};
use crate::Survey;
use crate::lower::{self, Builder, refuse_operators};

static OPERATORS: Lazy<Index> = Lazy::new(|| Index::new(|operator| operator.pir));

/// The nodes that give a graph its structure, which this file handles itself.
const STRUCTURE: [&str; 11] = [
    "p",
    "0.combine",
    "0.slice",
    "0.split",
    "1.data",
    "1.feed",
    "1.fetch",
    "1.if",
    "1.select_input",
    "1.while",
    "2.yield",
];

type Scope = HashMap<i64, Variable>;

pub fn operator_names() -> Vec<&'static str> {
    OPERATORS.names().chain(["if", "select_input", "while"]).collect()
}

/// A name that ends in `_` is the same operator, run in place.
fn operator<'a>(node: &'a Node) -> Option<(&'a str, &'static Operator)> {
    let name = node.kind.strip_prefix("1.")?;
    let name = name.strip_suffix('_').unwrap_or(name);
    Some((name, OPERATORS.get(name)?))
}

fn short_name<'a>(node: &'a Node) -> &'a str {
    node.kind.split_once('.').map_or(&node.kind, |(_, name)| name)
}

fn attribute_call<'a>(attributes: &'a [Named]) -> Call<'a> {
    let attributes = attributes.iter().filter_map(|named| Some((&*named.name, named.value()?))).collect();
    Call { attributes, ..Call::default() }
}

fn is_supported(node: &Node) -> bool {
    operator(node).is_some() || STRUCTURE.contains(&&*node.kind)
}

pub fn survey(bytes: &[u8]) -> Result<Survey> {
    let (block, mut survey) = (json::parse_program(bytes)?.0, Survey::default());
    block.visit(&mut |node| {
        if !STRUCTURE.contains(&&*node.kind) || matches!(&*node.kind, "1.if" | "1.select_input" | "1.while") {
            let first = node.results().ok().and_then(|results| results.first().map(|result| result.id));
            survey.add_node(short_name(node), &format!("%{}", first.unwrap_or(0)), is_supported(node));
        }
    });
    for (name, node) in ports(&block, &["1.data", "1.feed"])? {
        survey.add_input(&name, declaration(node).ok().map(|(_, dtype, sizes)| (dtype, sizes)));
    }
    Ok(survey)
}

pub fn import(mut b: Builder, bytes: &[u8], parameters: &Parameters) -> Result<Graph> {
    let (block, version) = json::parse_program(bytes)?;
    let (mut unsupported, mut is_onednn) = (Vec::<String>::new(), false);
    block.visit(&mut |node| {
        is_onednn |= node.kind.starts_with("onednn_op.");
        unsupported.extend((!is_supported(node)).then(|| short_name(node).into()));
    });
    ensure!(!is_onednn, Unsupported, "Paddle saved this model in one processor's layout (oneDNN): use the original");
    let is_packed = unsupported.iter().any(|name| name == "weight_only_linear");
    ensure!(!is_packed, Unsupported, "weight_only_linear has its weights in one GPU's layout: use the original");
    refuse_operators(unsupported)?;
    let outputs = ports(&block, &["1.fetch"])?;
    ensure!(!outputs.is_empty(), Model, "the graph has no outputs: it was not saved for inference");

    let mut scope = load_parameters(&mut b, &block, parameters)?;
    for (name, node) in ports(&block, &["1.data", "1.feed"])? {
        let (id, dtype, sizes) = declaration(node).map_err(|error| error.at(format_args!("input '{name}'")))?;
        scope.insert(id, b.input(&name, dtype, &sizes)?.into());
    }
    let importer = Importer::new(&block, version)?;
    importer.lower_block(&mut b, &block, &mut scope)?;
    for (name, node) in outputs {
        let value = importer.operands(node, &scope)?.pop().unwrap_or_default().tensor();
        let value = value.map_err(|error| error.at(format_args!("output '{name}'")))?;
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
    let (mut stored, mut unset) = (Vec::new(), Vec::new());
    for node in block.ops.iter().filter(|node| node.kind == "p") {
        let name = node.parameter_name()?;
        let declared = declaration(node).map_err(|error| error.at(format_args!("parameter '{name}'")))?;
        match node.is_stored() {
            true => stored.push((name, declared)),
            false => unset.push(Ok((declared.0, Variable::default()))),
        }
    }
    let declared = stored.iter().map(|(name, (_, dtype, sizes))| (name.as_str(), (*dtype, sizes.clone()))).collect();
    let tensors: BTreeMap<_, _> = parameters.load(&declared)?;
    let constant = |(name, (id, ..)): &(String, (i64, DType, Vec<i64>))| {
        Ok((*id, b.node("parameter", name, |b| b.constant(tensors[name.as_str()].clone()))?.into()))
    };
    stored.iter().map(constant).chain(unset).collect()
}

fn look_up(scope: &Scope, id: i64) -> Result<Variable> {
    let undefined = || error!(Model, "value %{id} is undefined, or is a result that only training computes");
    if id == 0 { Ok(Variable::default()) } else { scope.get(&id).cloned().ok_or_else(undefined) }
}

/// The operand that an in-place operator writes.
fn overwritten(node: &Node) -> Option<i64> {
    let position = match short_name(node) {
        // These update their running statistics or their dropout's state, and only in training.
        "batch_norm_" | "sync_batch_norm_" | "rnn_" => return None,
        // Its result shares the operand's memory, and the operand keeps its value.
        "share_data_" => return None,
        "assign_out_" | "where_" => 1,
        name if name == "array_pop" || name.ends_with('_') => 0,
        _ => return None,
    };
    node.operands.get(position).map(|operand| operand.id)
}

struct Importer {
    /// The result of an in-place operator is its operand under another number. Scopes know only the first number.
    aliases: HashMap<i64, i64>,
    version: u64,
}

impl Importer {
    fn new(block: &Block, version: u64) -> Result<Self> {
        let (mut importer, mut nodes) = (Self { aliases: HashMap::new(), version }, Vec::new());
        block.visit(&mut |node| nodes.extend(overwritten(node).map(|id| (node, id))));
        for (node, id) in nodes {
            let first = importer.first(id);
            importer.aliases.extend(node.results()?.first().map(|result| (result.id, first)));
        }
        Ok(importer)
    }

    fn first(&self, id: i64) -> i64 {
        self.aliases.get(&id).copied().unwrap_or(id)
    }

    fn operands(&self, node: &Node, scope: &Scope) -> Result<Vec<Variable>> {
        node.operands.iter().map(|operand| look_up(scope, self.first(operand.id))).collect()
    }

    /// Gives what the block yields.
    fn lower_block(&self, b: &mut Builder, block: &Block, scope: &mut Scope) -> Result<Vec<Variable>> {
        for node in &block.ops {
            match &*node.kind {
                "p" | "1.data" | "1.feed" | "1.fetch" => continue,
                "2.yield" => return self.operands(node, scope),
                _ => {}
            }
            let ids: Vec<i64> = node.results()?.iter().map(|result| result.id).collect();
            let name = format!("%{}", ids.first().unwrap_or(&0));
            let results = b.node(short_name(node), &name, |b| match &*node.kind {
                "1.if" | "1.while" => self.control_flow(b, node, ids.len(), scope),
                _ => lower_node(b, node, self.operands(node, scope)?, self.version),
            })?;
            for (id, variable) in ids.into_iter().zip(results) {
                if let &[value] = variable.tensors() {
                    b.label(value, &format!("%{id}"));
                }
                scope.insert(self.first(id), variable);
            }
        }
        Ok(Vec::new())
    }

    /// The outer values that a node's blocks only read, and those that they write in place.
    fn outer_ids(&self, node: &Node) -> Result<[Vec<i64>; 2]> {
        let (mut nodes, mut defined) = (Vec::new(), BTreeSet::from([0]));
        node.blocks().for_each(|block| block.visit(&mut |inner| nodes.push(inner)));
        for inner in &nodes {
            defined.extend(inner.results()?.iter().map(|result| result.id));
        }
        let blocks = nodes.iter().flat_map(|inner| inner.blocks()).chain(node.blocks());
        defined.extend(blocks.flat_map(|block| &block.args).map(|argument| argument.id));
        let outer = |id| Some(self.first(id)).filter(|id| !defined.contains(id));
        let written: BTreeSet<i64> = nodes.iter().filter_map(|inner| overwritten(inner)).filter_map(outer).collect();
        let read: BTreeSet<i64> =
            nodes.iter().flat_map(|inner| &inner.operands).filter_map(|found| outer(found.id)).collect();
        Ok([read.difference(&written).copied().collect(), written.into_iter().collect()])
    }

    /// What a block writes in place travels after its `count` results, and returns to the scope.
    fn control_flow(&self, b: &mut Builder, node: &Node, count: usize, scope: &mut Scope) -> Result<Vec<Variable>> {
        let operands = self.operands(node, scope)?;
        let [condition, carried @ ..] = &operands[..] else { bail!(Model, "the condition is missing") };
        let ([read, written], condition) = (self.outer_ids(node)?, condition.tensor()?);
        let current = |scope: &Scope, ids: &[i64]| ids.iter().map(|&id| look_up(scope, id)).collect::<Result<Vec<_>>>();
        let lower = |b: &mut Builder, block: &Block, mut scope: Scope, count: usize| {
            let yielded = self.lower_block(b, block, &mut scope)?;
            ensure!(yielded.len() == count, Model, "expected {count} results, found {}", yielded.len());
            Ok([yielded, current(&scope, &written)?].concat())
        };
        let mut results = match (&*node.kind, &node.blocks().collect::<Vec<_>>()[..]) {
            ("1.if", blocks @ [_, _]) => {
                let ids = [&read[..], &written].concat();
                control::branch(b, condition, &current(scope, &ids)?, count + written.len(), &mut |b, index, outer| {
                    lower(b, blocks[index], ids.iter().copied().zip(outer).collect(), count)
                })?
            }
            ("1.while", [body]) => {
                let fits = body.args.len() == count && carried.len() == count;
                ensure!(fits, Model, "the loop and its block must take {count} arguments");
                let ids: Vec<i64> = body.args.iter().map(|argument| argument.id).chain(written.clone()).collect();
                let first = [carried, &current(scope, &written)?].concat();
                let (steady, outer) = (self.steady_arguments(body), current(scope, &read)?);
                let loop_ = Loop { ids, first, steady };
                loop_.lower(b, condition, (&read, outer), &mut |b, scope| lower(b, body, scope, count + 1))?
            }
            (_, blocks) => bail!(Model, "it cannot have {} regions", blocks.len()),
        };
        scope.extend(written.iter().copied().zip(results.split_off(count)));
        Ok(results)
    }

    /// The arguments that a loop's body yields untouched.
    fn steady_arguments(&self, body: &Block) -> BTreeSet<i64> {
        let yielded = body.ops.iter().find(|node| node.kind == "2.yield").map_or(&[][..], |node| &node.operands);
        let pairs = body.args.iter().zip(yielded.iter().skip(1));
        let mut steady: BTreeSet<i64> =
            pairs.filter(|(taken, given)| taken.id == given.id).map(|(taken, _)| taken.id).collect();
        body.visit(&mut |node| _ = overwritten(node).map(|id| steady.remove(&self.first(id))));
        steady
    }
}

/// The values that a loop carries. Those that are `steady` are captured instead, so that a constant stays one.
struct Loop {
    ids: Vec<i64>,
    first: Vec<Variable>,
    steady: BTreeSet<i64>,
}

impl Loop {
    /// `body` gives the condition and then a variable for each id.
    fn lower(
        self,
        b: &mut Builder,
        condition: ValueId,
        (read, outer): (&[i64], Vec<Variable>),
        body: &mut dyn FnMut(&mut Builder, Scope) -> Result<Vec<Variable>>,
    ) -> Result<Vec<Variable>> {
        let all = self.ids.iter().copied().zip(self.first.clone());
        let (steady, changing): (Vec<_>, Vec<_>) = all.partition(|(id, _)| self.steady.contains(id));
        let (carried_ids, carried): (Vec<i64>, Vec<Variable>) = changing.into_iter().unzip();
        let (captured_ids, captured): (Vec<i64>, Vec<Variable>) = read.iter().copied().zip(outer).chain(steady).unzip();
        let results = control::repeat(b, condition, &carried, &captured, &mut |b, own, outer| {
            let scope = carried_ids.iter().copied().zip(own).chain(captured_ids.iter().copied().zip(outer)).collect();
            let results = body(b, scope)?;
            let changed = self.ids.iter().zip(&results[1..]).filter(|(id, _)| !self.steady.contains(id));
            Ok((results[0].tensor()?, changed.map(|(_, variable)| variable.clone()).collect()))
        })?;
        let mut results = results.into_iter();
        let last = |(id, first)| if self.steady.contains(id) { Some(first) } else { results.next() };
        Ok(self.ids.iter().zip(self.first).filter_map(last).collect())
    }
}

fn lower_node(b: &mut Builder, node: &Node, operands: Vec<Variable>, version: u64) -> Result<Vec<Variable>> {
    let attributes = node.attributes()?;
    let mut call = Call { is_since_3_3: version >= 4, ..attribute_call(&attributes) };
    if let Some((name, operator)) = operator(node) {
        if matches!(name, "assign" | "assign_out") && operands.first().is_some_and(Variable::is_unset) {
            return Ok(vec![Variable::default()]);
        }
        let slots = operator.operands.split_whitespace();
        ensure!(operands.len() <= slots.clone().count(), Unsupported, "{} operands are too many", operands.len());
        slots.zip(&operands).for_each(|(slot, operand)| call.add(slot, &[operand]));
        return OPERATORS.for_call(name, &call)?.lower(b, &call);
    }
    if let ("1.select_input", [mask, choices @ ..]) = (&*node.kind, &operands[..]) {
        return Ok(vec![control::select(b, mask.tensor()?, choices)?]);
    }
    ensure!(!operands.iter().any(Variable::is_array), Unsupported, "a list cannot hold a tensor array");
    ensure!(operands.iter().all(|own| own.kind != Kind::Complex), Unsupported, "a list cannot hold complex numbers");
    let tensors = operands.iter().flat_map(Variable::tensors).copied();
    Ok(match &*node.kind {
        "0.combine" => vec![tensors.collect::<Vec<_>>().into()],
        "0.split" => tensors.map(Variable::from).collect(),
        _ => {
            let index = lower::count(call.int("index", 0)?)?;
            vec![tensors.clone().nth(index).ok_or_else(|| error!(Model, "the list has no item {index}"))?.into()]
        }
    })
}
