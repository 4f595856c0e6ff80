//! Rebuilds a graph node by node, letting a rule replace each one.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use scull_ir::{Binary, DType, Dim, Graph, Label, Node, Op, Result, Shape, Tensor, Unary, ValueId, error};

use super::sensitivity::find_sensitive;
use super::sharing::LEAST_BYTES;
use crate::weights::are_trained;

/// The graph under construction. Rules look backwards from the node in hand, through what was already rebuilt.
#[derive(Default)]
pub(super) struct Rewriter {
    pub graph: Graph,
    /// Whether the node in hand must keep its result to the last bit: see [`find_sensitive`].
    pub is_sensitive: bool,
    /// By new value, the reads of all the old values that it stands for.
    uses: Vec<usize>,
    /// The latest result for each hash of a node's inputs, so that no work is done twice. The tables own no
    /// allocations, since freeing those in hash order scatters the heap and slows every later pass on a large graph.
    computed: HashMap<u64, ValueId>,
    /// By new value, the result before it that has the same hash.
    siblings: Vec<Option<ValueId>>,
    /// One constant per type, rank and bits for elementwise operators, so that equal work has equal inputs.
    scalars: HashMap<(DType, usize, [u8; 8]), ValueId>,
    /// Large constants that were made from others, by those others.
    derived: HashMap<Vec<ValueId>, (Op, ValueId)>,
}

/// Calls `rule` on each node in order. The node's reads are already the new graph's, while its outputs are still the
/// old graph's. The rule gives a value equal to the node's result, or `None` to keep the node.
pub(super) fn rewrite(
    old: Graph,
    mut rule: impl FnMut(&mut Rewriter, &Node) -> Result<Option<ValueId>>,
) -> Result<Graph> {
    rewrite_nodes(old, |rewriter, node| {
        let replacement = if node.op.is_host_step() { None } else { rule(rewriter, &node)? };
        replacement.map_or_else(|| rewriter.keep(node), |value| Ok(vec![value]))
    })
}

/// As [`rewrite`], for a rule that adds every node itself. It may give no values for a node that nothing will read.
pub(super) fn rewrite_nodes(
    mut old: Graph,
    mut rule: impl FnMut(&mut Rewriter, Node) -> Result<Vec<ValueId>>,
) -> Result<Graph> {
    let (old_uses, sensitive) = (old.use_counts(), find_sensitive(&old));
    let mut rewriter = Rewriter { graph: old.successor(), ..Rewriter::default() };
    let mut renamed: Vec<Option<ValueId>> = vec![None; old.value_count()];
    for port in &old.inputs {
        let value = rewriter.graph.add_input(&port.name, old[port.value].dtype, old[port.value].shape.clone())?;
        rewriter.count_uses(value, old_uses[port.value.index()]);
        renamed[port.value.index()] = Some(value);
    }
    let reads: Vec<ValueId> =
        old.nodes().iter().flat_map(Node::reads).chain(old.outputs.iter().map(|o| o.value)).collect();
    for value in reads {
        if let Some(tensor) = old.release(value) {
            let constant = rewriter.graph.constant(tensor);
            rewriter.count_uses(constant, old_uses[value.index()]);
            renamed[value.index()] = Some(constant);
        }
    }
    let rename = |renamed: &[Option<ValueId>], value: ValueId| {
        renamed[value.index()].ok_or_else(|| error!(Model, "a tensor is read before it is computed"))
    };
    for original in old.nodes() {
        let mut node = original.clone();
        for value in node.inputs.iter_mut().chain(&mut node.operands) {
            *value = rename(&renamed, *value)?;
        }
        rewriter.graph.origin = node.origin.clone();
        rewriter.is_sensitive = node.outputs.iter().any(|output| sensitive[output.index()]);
        for (&before, after) in original.outputs.iter().zip(rule(&mut rewriter, node)?) {
            rewriter.count_uses(after, old_uses[before.index()]);
            old[before].label.iter().for_each(|label| rewriter.label(after, label));
            renamed[before.index()] = Some(after);
        }
        let result = original.outputs.first().and_then(|value| renamed[value.index()]);
        if let Some(result) = result.filter(|&result| rewriter.graph[result].constant.is_some()) {
            for value in original.reads().filter_map(|value| renamed[value.index()]).filter(|&value| value != result) {
                rewriter.release_if_sole(value);
            }
        }
    }
    for port in &old.outputs {
        rewriter.graph.add_output(&port.name, rename(&renamed, port.value)?);
    }
    rewriter.graph.remove_dead_nodes();
    Ok(rewriter.graph)
}

impl Rewriter {
    fn count_uses(&mut self, value: ValueId, count: usize) {
        self.uses.resize(self.graph.value_count(), 0);
        self.uses[value.index()] += count;
    }

    /// Labels a value, and the value that it is a transpose of, which may be all that survives.
    fn label(&mut self, value: ValueId, label: &Label) {
        if let Some((source, axes)) = self.transposed(value) {
            let axes = label.axes.as_ref().map_or(axes.clone(), |outer| crate::axes::permuted(&axes, outer));
            self.graph.set_label(source, Label { name: label.name.clone(), axes: Some(axes) });
        }
        self.graph.set_label(value, label.clone());
    }

    /// Adds a node as it is, but for simplification.
    pub fn keep(&mut self, node: Node) -> Result<Vec<ValueId>> {
        if node.op.is_host_step() || !node.epilogue.is_empty() {
            return self.graph.add_node(node.op, &node.inputs, node.epilogue, &node.operands);
        }
        Ok(vec![self.add(node.op, &node.inputs)?])
    }

    /// Gives the result of an operator: a constant, a value that exists, or a new node's.
    pub fn add(&mut self, op: Op, inputs: &[ValueId]) -> Result<ValueId> {
        if inputs.iter().all(|&input| self.graph[input].constant.is_some()) {
            let fold = |r: &mut Self| r.graph.add(op.clone(), inputs).and_then(|value| r.folded(value));
            if let Some(value) = self.derive(&op, inputs, fold)? {
                return Ok(value);
            }
        } else if let Some(value) = super::simplify::simplified(self, &op, inputs)? {
            return Ok(value);
        }
        let shared = |&input: &ValueId| if op.is_elementwise() { self.shared_scalar(input) } else { input };
        let inputs: &[ValueId] = &inputs.iter().map(shared).collect::<Vec<_>>();
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(inputs);
        let earlier = std::iter::successors(self.computed.get(&hash).copied(), |value| self.siblings[value.index()]);
        let is_same = |&value: &ValueId| self.made_by(value) == Some((&op, inputs));
        if let Some(value) = earlier.take(MAX_SIBLINGS).find(is_same) {
            return Ok(value);
        }
        let value = self.graph.add(op, inputs)?;
        self.siblings.resize(self.graph.value_count(), None);
        self.siblings[value.index()] = self.computed.insert(hash, value);
        Ok(value)
    }

    /// The constant that `make` gives, which `op` and `sources` must decide. Layers that share weights get one copy of a large one.
    pub fn derive(
        &mut self,
        op: &Op,
        sources: &[ValueId],
        make: impl FnOnce(&mut Self) -> Result<Option<Tensor>>,
    ) -> Result<Option<ValueId>> {
        let known = self.derived.get(sources).filter(|(own, value)| own == op && self.graph[*value].constant.is_some());
        if let Some(&(_, value)) = known {
            self.count_uses(value, 2);
            return Ok(Some(value));
        }
        let Some(tensor) = make(self)? else { return Ok(None) };
        let (is_large, value) = (tensor.byte_len() >= LEAST_BYTES, self.graph.constant(tensor));
        self.derived.extend(is_large.then(|| (sources.to_vec(), (op.clone(), value))));
        Ok(Some(value))
    }

    fn shared_scalar(&mut self, value: ValueId) -> ValueId {
        let Some(tensor) = self.graph[value].constant.as_ref().filter(|tensor| tensor.len() == 1).cloned() else {
            return value;
        };
        let mut bits = [0; 8];
        bits[..tensor.byte_len()].copy_from_slice(tensor.bytes());
        let key = (tensor.dtype(), tensor.shape().len(), bits);
        *self.scalars.entry(key).or_insert_with(|| self.graph.constant(tensor))
    }

    fn folded(&self, value: ValueId) -> Result<Option<Tensor>> {
        let Some(node) = self.graph.producer(value) else { return Ok(None) };
        let count = |value: ValueId| self.graph[value].shape.iter().map(|size| size.size()).product::<Option<usize>>();
        let read: usize = node.reads().filter_map(count).sum();
        let limit = if matches!(node.op, Op::Binary(_)) { MAX_TABLE } else { MAX_GROWN_CONSTANT };
        if count(value).is_none_or(|written| written > read.max(limit)) {
            return Ok(None);
        }
        scull_reference::fold(&self.graph, node)
    }

    pub fn unary(&mut self, function: Unary, x: ValueId) -> Result<ValueId> {
        self.add(Op::Unary(function), &[x])
    }

    /// Raises the second operand's rank if need be.
    pub fn binary(&mut self, function: Binary, a: ValueId, b: ValueId) -> Result<ValueId> {
        let b = self.graph.raise_rank(b, self.graph.rank(a))?;
        self.add(Op::Binary(function), &[a, b])
    }

    pub fn binary_with(&mut self, function: Binary, x: ValueId, number: f64) -> Result<ValueId> {
        let number = self.graph.scalar(self.graph[x].dtype, number)?;
        self.binary(function, x, number)
    }

    pub fn reshape(&mut self, x: ValueId, shape: Shape) -> Result<ValueId> {
        self.add(Op::Reshape(shape), &[x])
    }

    pub fn transpose(&mut self, x: ValueId, axes: &[usize]) -> Result<ValueId> {
        self.add(Op::Transpose(axes.to_vec()), &[x])
    }

    pub fn shape(&self, value: ValueId) -> &[Dim] {
        &self.graph[value].shape
    }

    pub fn is_f32(&self, value: ValueId) -> bool {
        self.graph[value].dtype == DType::F32
    }

    pub fn uses(&self, value: ValueId) -> usize {
        self.uses.get(value.index()).copied().unwrap_or(0)
    }

    /// Whether the one reader that the caller came through is the only one.
    pub fn is_sole(&self, value: ValueId) -> bool {
        self.uses(value) <= 1
    }

    /// Frees a large constant whose one reader has been replaced, so that a pass never holds the model twice.
    pub fn release_if_sole(&mut self, value: ValueId) {
        if self.is_sole(value) && self.graph[value].constant.as_ref().is_some_and(|own| own.byte_len() >= LEAST_BYTES) {
            self.graph.release(value);
        }
    }

    /// Whether a constant may be replaced by another without a large one being held twice.
    pub fn may_rewrite(&self, weights: ValueId) -> bool {
        let is_small = self.graph[weights].constant.as_ref().is_some_and(|own| own.byte_len() < LEAST_BYTES);
        is_small || (self.is_sole(weights) && !self.graph.shares_weights)
    }

    /// Whether every axis that `value` broadcasts along has size 1 in `other` too.
    pub fn spans(&self, value: ValueId, other: ValueId) -> bool {
        self.shape(value).iter().zip(self.shape(other)).all(|(&own, &other)| own != Dim::ONE || other == Dim::ONE)
    }

    /// The operator and inputs that computed a value.
    pub fn made_by(&self, value: ValueId) -> Option<(&Op, &[ValueId])> {
        self.graph.producer(value).map(|node| (&node.op, node.inputs.as_slice()))
    }

    pub fn unary_of(&self, value: ValueId, function: Unary) -> Option<ValueId> {
        self.made_by(value).filter(|(op, _)| **op == Op::Unary(function)).map(|(_, inputs)| inputs[0])
    }

    pub fn binary_of(&self, value: ValueId, function: Binary) -> Option<(ValueId, ValueId)> {
        self.made_by(value).filter(|(op, _)| **op == Op::Binary(function)).map(|(_, inputs)| (inputs[0], inputs[1]))
    }

    /// `(x, number)` if the value is `function(x, number)`. Simplification puts constants second.
    pub fn with_scalar(&self, value: ValueId, function: Binary) -> Option<(ValueId, f64)> {
        self.binary_of(value, function).and_then(|(x, number)| Some((x, self.graph.scalar_value(number)?)))
    }

    /// `(x, factor)` if the value is `x` times or over a number.
    pub fn scaled(&self, value: ValueId) -> Option<(ValueId, f64)> {
        let quotient = || self.with_scalar(value, Binary::Div).map(|(x, divisor)| (x, 1.0 / divisor));
        self.with_scalar(value, Binary::Mul).or_else(quotient)
    }

    /// Whether this is a product with weights that [`are_trained`].
    pub fn has_trained_weights(&self, op: &Op, inputs: &[ValueId]) -> bool {
        inputs.get(1).and_then(|&weights| self.graph[weights].constant.as_ref()).is_some_and(|w| are_trained(op, w))
    }

    /// `x` if the value is an `Expand` of `x`.
    pub fn expanded(&self, value: ValueId) -> Option<ValueId> {
        self.made_by(value).filter(|(op, _)| matches!(op, Op::Expand(_))).map(|(_, inputs)| inputs[0])
    }

    /// `(x, axes)` if the value is a transpose of `x`.
    pub fn transposed(&self, value: ValueId) -> Option<(ValueId, Vec<usize>)> {
        match self.made_by(value)? {
            (Op::Transpose(axes), inputs) => Some((inputs[0], axes.clone())),
            _ => None,
        }
    }

    /// `x` if the value is a reshape of `x`.
    pub fn reshaped(&self, value: ValueId) -> Option<ValueId> {
        self.made_by(value).filter(|(op, _)| matches!(op, Op::Reshape(_))).map(|(_, inputs)| inputs[0])
    }
}

/// Folding may make a constant of this many elements from smaller ones, and no larger.
const MAX_GROWN_CONSTANT: usize = 1 << 16;

/// The same for arithmetic between a row and a column. That begins a table, such as a filter, which each run would rebuild.
const MAX_TABLE: usize = 1 << 20;

/// How many earlier nodes on the same inputs are searched for a repeat, which keeps a huge split linear.
const MAX_SIBLINGS: usize = 16;
