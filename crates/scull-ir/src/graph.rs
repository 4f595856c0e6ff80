//! The graph: values in single-assignment form, and nodes in the order they run.

use std::collections::HashSet;
use std::ops::Index;
use std::sync::Arc;

use crate::{Body, Chain, Check, DType, Dim, Dims, Guess, Limit, Op, Relation, Result, Shape, Sizes, Tensor};
use crate::{bail, ensure, error};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(pub(crate) u32);

impl ValueId {
    /// A dense index, below [`Graph::value_count`].
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug)]
pub struct Value {
    pub dtype: DType,
    pub shape: Shape,
    pub constant: Option<Tensor>,
    pub label: Option<Label>,
    /// The index of the node that computes it; `None` for inputs and constants.
    pub producer: Option<usize>,
}

/// Which tensor of the model file a value holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Label {
    pub name: Arc<str>,
    /// The transpose that turns the value into that tensor, if their layouts differ.
    pub axes: Option<Vec<usize>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<ValueId>,
    /// Empty, unless fusion gave the node work to do on its result.
    pub epilogue: Chain,
    /// What the epilogue reads. Each has the output's rank and broadcasts to it.
    pub operands: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
    /// The model's node that this came from, for messages.
    pub origin: Arc<str>,
}

impl Node {
    /// The inputs, then the epilogue's operands.
    pub fn reads(&self) -> impl Iterator<Item = ValueId> + '_ {
        self.inputs.iter().chain(&self.operands).copied()
    }
}

/// A named input or output.
#[derive(Clone, Debug)]
pub struct Port {
    pub name: String,
    pub value: ValueId,
}

#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub dims: Dims,
    /// Each input's shape holds fixed sizes and symbols of its own.
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// Given to the nodes, checks and errors that follow, such as `conv2d 'conv2d_3.tmp_0'`.
    pub origin: Arc<str>,
    /// Whether another graph reads some of its large constants too.
    pub shares_weights: bool,
    values: Vec<Value>,
    nodes: Vec<Node>,
}

impl Index<ValueId> for Graph {
    type Output = Value;

    fn index(&self, id: ValueId) -> &Value {
        &self.values[id.index()]
    }
}

impl Graph {
    /// An empty graph that takes this one's sizes and checks over.
    pub fn successor(&mut self) -> Self {
        Self { dims: std::mem::take(&mut self.dims), shares_weights: self.shares_weights, ..Self::default() }
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn value_count(&self) -> usize {
        self.values.len()
    }

    pub fn producer(&self, value: ValueId) -> Option<&Node> {
        self[value].producer.map(|index| &self.nodes[index])
    }

    pub fn rank(&self, value: ValueId) -> usize {
        self[value].shape.len()
    }

    pub fn set_label(&mut self, value: ValueId, label: Label) {
        self.values[value.index()].label = Some(label);
    }

    /// Takes a constant's data out of the graph, once no live node will read it again.
    pub fn release(&mut self, value: ValueId) -> Option<Tensor> {
        self.values[value.index()].constant.take()
    }

    /// The tensor must equal the constant's own.
    pub fn replace_constant(&mut self, value: ValueId, tensor: Tensor) {
        self.values[value.index()].constant = Some(tensor);
    }

    /// The graphs nested in the nodes. What replaces one must have the same ports.
    pub fn bodies_mut(&mut self) -> impl Iterator<Item = &mut Body> {
        self.nodes.iter_mut().flat_map(|node| node.op.bodies_mut())
    }

    /// Takes the graphs nested in a node, with their constants, and leaves empty ones.
    pub fn take_bodies(&mut self, node: usize) -> Vec<Self> {
        let bodies = self.nodes[node].op.bodies_mut().iter_mut();
        bodies.map(|body| Arc::unwrap_or_clone(std::mem::take(&mut body.0))).collect()
    }

    fn push_value(&mut self, dtype: DType, shape: Shape, constant: Option<Tensor>, producer: Option<usize>) -> ValueId {
        self.values.push(Value { dtype, shape, constant, label: None, producer });
        ValueId(self.values.len() as u32 - 1)
    }

    pub fn add_input(&mut self, name: &str, dtype: DType, shape: Shape) -> Result<ValueId> {
        self.check_shape(&shape).map_err(|error| error.at(format_args!("input '{name}'")))?;
        let value = self.push_value(dtype, shape, None, None);
        self.inputs.push(Port { name: name.into(), value });
        Ok(value)
    }

    /// Has an input computed instead, before all else. `build` adds the inputs that take its place and the nodes, and must
    /// bind its symbols and give a value of its type and shape. After a failure the graph is of no use.
    pub fn replace_input(&mut self, index: usize, build: impl FnOnce(&mut Self) -> Result<ValueId>) -> Result<()> {
        let (later_nodes, later_inputs) = (std::mem::take(&mut self.nodes), self.inputs.split_off(index));
        let (old, new) = (later_inputs[0].value, build(self)?);
        let is_alike = (self[old].dtype, &self[old].shape) == (self[new].dtype, &self[new].shape);
        ensure!(is_alike, Model, "{}: its result differs from the input in type or shape", self.origin);
        self.inputs.extend(later_inputs.into_iter().skip(1));
        let rename = |value: &mut ValueId| *value = if *value == old { new } else { *value };
        self.outputs.iter_mut().for_each(|port| rename(&mut port.value));
        for mut node in later_nodes {
            node.inputs.iter_mut().chain(&mut node.operands).for_each(rename);
            node.outputs.iter().for_each(|output| self.values[output.index()].producer = Some(self.nodes.len()));
            self.nodes.push(node);
        }
        Ok(())
    }

    pub fn add_output(&mut self, name: &str, value: ValueId) {
        self.outputs.push(Port { name: name.into(), value });
    }

    pub fn constant(&mut self, tensor: Tensor) -> ValueId {
        let shape = tensor.shape().iter().map(|&size| size.into()).collect();
        self.push_value(tensor.dtype(), shape, Some(tensor), None)
    }

    /// Appends a node that has one output. Its operands are checked and its type is inferred.
    pub fn add(&mut self, op: Op, inputs: &[ValueId]) -> Result<ValueId> {
        match self.add_node(op, inputs, Chain::default(), &[])?[..] {
            [output] => Ok(output),
            _ => bail!(Model, "{}: expected one result", self.origin),
        }
    }

    /// Appends a node with any number of outputs, and perhaps an epilogue.
    pub fn add_node(
        &mut self,
        op: Op,
        inputs: &[ValueId],
        epilogue: Chain,
        operands: &[ValueId],
    ) -> Result<Vec<ValueId>> {
        let (inputs, operands, origin) = (inputs.to_vec(), operands.to_vec(), self.origin.clone());
        let mut node = Node { op, inputs, epilogue, operands, outputs: Vec::new(), origin };
        for (dtype, shape) in self.infer(&node).map_err(|error| error.at(&node.origin))? {
            node.outputs.push(self.push_value(dtype, shape, None, Some(self.nodes.len())));
        }
        let outputs = node.outputs.clone();
        self.nodes.push(node);
        Ok(outputs)
    }

    /// Demands a relation between two sizes: now if both are known, and otherwise when a shape arrives.
    pub fn require(&mut self, left: Dim, relation: Relation, right: Dim, subject: &'static str) -> Result<()> {
        let check = Check { left, relation, right, origin: self.origin.clone(), subject };
        ensure!(!self.dims.is_undefined(left) && !self.dims.is_undefined(right), Model, "{}", check.undefined());
        if let (false, Dim::Fixed(left), Dim::Fixed(right)) = (self.dims.require(check.clone()), left, right) {
            bail!(Model, "{}", check.failure(left, right));
        }
        Ok(())
    }

    pub(crate) fn check_shape(&mut self, shape: &[Dim]) -> Result<()> {
        Limit::Rank.check(shape.len())?;
        for &size in shape {
            self.require(size, Relation::AtLeast, Dim::ZERO, "a size")?;
        }
        let fixed: Vec<usize> = shape.iter().filter_map(|size| size.size()).collect();
        Tensor::byte_size(DType::U8, &fixed).map(drop).map_err(|error| error!(Model, "{error}"))
    }

    /// Checks tensors against the inputs, in order, and binds the inputs' symbols. Call [`Sizes::evaluate`] next.
    pub fn bind_inputs(&self, tensors: &[&Tensor], sizes: &mut Sizes) -> Result<()> {
        let (expected, found) = (self.inputs.len(), tensors.len());
        ensure!(expected == found, Input, "expected {expected} inputs, found {found}");
        for (Port { name, value }, tensor) in self.inputs.iter().zip(tensors) {
            let Value { dtype, shape, .. } = &self[*value];
            ensure!(*dtype == tensor.dtype(), Input, "input '{name}' must be {dtype}, found {}", tensor.dtype());
            let fits = |(dim, &size): (&Dim, &usize)| dim.size().is_none_or(|fixed| fixed == size);
            if shape.len() != tensor.shape().len() || !shape.iter().zip(tensor.shape()).all(fits) {
                let expected: Vec<_> =
                    shape.iter().map(|dim| dim.size().map_or("?".into(), |n| n.to_string())).collect();
                bail!(Input, "input '{name}' must have shape [{}], found {:?}", expected.join(", "), tensor.shape());
            }
            sizes.bind_shape(shape, tensor.shape());
        }
        Ok(())
    }

    /// How many times each value is read. Being an output counts as a read.
    pub fn use_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.values.len()];
        for value in self.nodes.iter().flat_map(Node::reads).chain(self.outputs.iter().map(|port| port.value)) {
            counts[value.index()] += 1;
        }
        counts
    }

    /// Drops the nodes and constant data that no output needs. Value ids stay as they are.
    pub fn remove_dead_nodes(&mut self) {
        self.remove_nodes(None);
    }

    /// Also drops the host steps that bind no size which is needed. Checks on such sizes are then never made.
    pub fn remove_dead_nodes_and_steps(&mut self) {
        let mut sizes = HashSet::new();
        self.dims.reach(self.dims.guessed(), &mut sizes);
        self.remove_nodes(Some(sizes));
    }

    /// Leaves only what decides a guess. Every run then fails there, and so [tells](Sizes::doubts) its true value.
    pub fn stop_at(&mut self, guess: Guess) -> Result<()> {
        if self.dims.stop_at(guess) {
            let nothing = self.scalar(DType::F32, 0.0)?;
            self.outputs.iter_mut().for_each(|port| port.value = nothing);
            self.remove_dead_nodes_and_steps();
        }
        Ok(())
    }

    fn remove_nodes(&mut self, mut sizes: Option<HashSet<Dim>>) {
        let mut needed = vec![false; self.values.len()];
        self.outputs.iter().for_each(|port| needed[port.value.index()] = true);
        let mut kept = Vec::new();
        for node in std::mem::take(&mut self.nodes).into_iter().rev() {
            // A host step may bind symbols that later shapes use, even when nothing reads its outputs.
            let own = || {
                let read = if let Op::ReadSizes(symbols) = &node.op { &symbols[..] } else { &[] };
                node.outputs.iter().flat_map(|&output| &self[output].shape).chain(read).copied()
            };
            let binds = |sizes: &HashSet<Dim>| own().any(|size| sizes.contains(&size));
            if (node.op.is_host_step() && sizes.as_ref().is_none_or(binds))
                || node.outputs.iter().any(|output| needed[output.index()])
            {
                sizes.iter_mut().for_each(|sizes| self.dims.reach(own().chain(node.op.parameters()), sizes));
                node.reads().for_each(|value| needed[value.index()] = true);
                kept.push(node);
            }
        }
        kept.reverse();
        for (value, needed) in self.values.iter_mut().zip(needed) {
            value.producer = None;
            value.constant.take_if(|_| !needed);
        }
        for (index, node) in kept.iter().enumerate() {
            node.outputs.iter().for_each(|output| self.values[output.index()].producer = Some(index));
        }
        self.nodes = kept;
    }

    /// Checks that every value is defined before it is read and has the type that inference gives it.
    pub fn verify(&self) -> Result<()> {
        let mut scratch = self.clone();
        let mut defined: Vec<bool> = self.values.iter().map(|value| value.constant.is_some()).collect();
        self.inputs.iter().for_each(|port| defined[port.value.index()] = true);
        for node in &self.nodes {
            let origin = &node.origin;
            ensure!(node.reads().all(|value| defined[value.index()]), Model, "{origin}: reads an undefined value");
            let recorded: Vec<_> = node.outputs.iter().map(|&id| (self[id].dtype, self[id].shape.clone())).collect();
            ensure!(scratch.infer(node)? == recorded, Model, "{origin}: its results have the wrong type");
            node.outputs.iter().for_each(|output| defined[output.index()] = true);
            node.op.bodies().iter().try_for_each(|body| body.0.verify())?;
        }
        match self.outputs.iter().find(|port| !defined[port.value.index()]) {
            Some(port) => bail!(Model, "output '{}' is undefined", port.name),
            None => Ok(()),
        }
    }
}
