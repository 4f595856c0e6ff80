//! Turns a run of nodes into a schedule.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use scull_ir::{Chain, DType, Dim, Dims, Graph, Node, Op, Range, Result, Tensor, TensorId, Term, ValueId, error};

use super::{Action, Buffer, BufferId, Operand, Place, Schedule, Step, View};
use crate::storage::Storage;

/// Whether an operator needs no kernel: it becomes a view, or at worst copies.
pub(crate) fn is_free(op: &Op) -> bool {
    matches!(op, Op::Reshape(_) | Op::Transpose(_) | Op::Slice(_) | Op::Expand(_) | Op::Concat { .. })
}

/// Each constant that was converted to the narrow type, with its copy. Schedules that share the one share the other.
pub(crate) type Narrowed = HashMap<TensorId, [Tensor; 2]>;

/// Schedules `nodes`, which read only `inputs`, constants and each other. New sizes go into `dims`.
pub(crate) fn build(
    graph: &Graph,
    dims: &mut Dims,
    nodes: &[Node],
    (inputs, outputs): (&[ValueId], &[ValueId]),
    (storage, narrowed): (&Storage, &mut Narrowed),
) -> Result<Schedule> {
    let (schedule, views, homes, copies, origin) = Default::default();
    let mut builder = Builder { graph, dims, storage, narrowed, schedule, views, homes, copies, origin };
    for (index, &value) in inputs.iter().enumerate() {
        let view = builder.buffer(graph[value].dtype, &graph[value].shape, Place::Input(index));
        builder.views.insert(value, view);
    }
    let mut targets = Vec::new();
    for (index, &value) in outputs.iter().enumerate() {
        let view = builder.buffer(graph[value].dtype, &graph[value].shape, Place::Output(index));
        if view.dtype == builder.stored(value) {
            builder.homes.insert(value, view.clone());
        }
        targets.push(view);
    }
    nodes.iter().rev().for_each(|node| builder.pass_home_upstream(node));
    for node in nodes {
        builder.origin = node.origin.clone();
        let view = builder.add(node)?;
        builder.views.insert(node.outputs[0], view);
    }
    for (value, target) in outputs.iter().zip(targets) {
        builder.copy(builder.views[value].clone(), target);
    }
    attend_to_inputs(&mut builder.schedule);
    overwrite_dying_operands(&mut builder.schedule);
    let mut schedule = builder.schedule;
    schedule.known_factors = schedule.dims().into_iter().map(|dim| (dim, dims.known_factor(dim))).collect();
    Ok(schedule)
}

/// The layouts that steps accept, from the table in the parent module.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Dense,
    Rows,
    UnitColumns,
    UnitRows,
    Mask,
}

fn input_form(op: &Op, index: usize, ranks: &[usize]) -> Form {
    match op {
        Op::Conv(_) | Op::ConvTranspose(_) | Op::QuantizedProduct(_) | Op::BlockMatMul(_) if index == 0 => Form::Rows,
        Op::MatMul if ranks[1] == 2 => Form::Rows,
        Op::Attention(_) if index == 3 => Form::Mask,
        Op::MatMul | Op::Attention(_) => Form::UnitColumns,
        Op::Pool(_) | Op::Resize(_) | Op::Norm { .. } | Op::Softmax => Form::Rows,
        Op::Reduce { first, end, .. } if *first + 1 == ranks[0] || *end + 1 == ranks[0] => Form::Rows,
        _ => Form::Dense,
    }
}

fn output_form(op: &Op) -> Form {
    let writes_rows = *op == Op::Softmax || (op.takes_epilogue() && !matches!(op, Op::Reduce { .. }));
    match op {
        Op::Attention(_) => Form::UnitColumns,
        _ if writes_rows => Form::Rows,
        _ => Form::Dense,
    }
}

struct Builder<'a> {
    graph: &'a Graph,
    dims: &'a mut Dims,
    storage: &'a Storage,
    narrowed: &'a mut Narrowed,
    schedule: Schedule,
    views: HashMap<ValueId, View>,
    /// Where a value should be written to save a copy later: an output, or its part of a concat.
    homes: HashMap<ValueId, View>,
    /// Dense copies of values whose own view suits not every reader.
    copies: HashMap<(ValueId, DType), View>,
    origin: Arc<str>,
}

impl Builder<'_> {
    fn stored(&self, value: ValueId) -> DType {
        self.storage.of(self.graph, value)
    }

    fn buffer(&mut self, dtype: DType, shape: &[Dim], place: Place) -> View {
        let elements = self.dims.product(shape);
        self.schedule.buffers.push(Buffer { dtype, elements, place });
        View::dense(self.dims, BufferId(self.schedule.buffers.len() - 1), dtype, Dim::ZERO, shape)
    }

    fn arena_buffer(&mut self, value: ValueId) -> View {
        self.buffer(self.stored(value), &self.graph[value].shape, Place::Arena)
    }

    fn constant_buffer(&mut self, value: ValueId, tensor: Tensor) -> View {
        self.buffer(tensor.dtype(), &self.graph[value].shape, Place::Constant(tensor))
    }

    fn fits(&self, view: &View, form: Form) -> bool {
        let forwards = || view.strides.iter().all(|&stride| self.dims.is_nonnegative(stride));
        match form {
            _ if view.dense => true,
            Form::Dense => false,
            Form::Rows => view.row_stride.is_some(),
            Form::UnitColumns => view.has_unit_columns() && forwards(),
            Form::UnitRows => view.has_unit_rows() && forwards(),
            Form::Mask => (view.has_unit_columns() || view.strides.last() == Some(&Dim::ZERO)) && forwards(),
        }
    }

    fn pass_home_upstream(&mut self, node: &Node) {
        let output = node.outputs[0];
        match node.op {
            Op::Reshape(_) => {
                let shape = &self.graph[node.inputs[0]].shape;
                let home = self.homes.get(&output).filter(|home| home.dtype == self.stored(node.inputs[0]));
                if let Some(home) = home.and_then(|home| home.reshaped(self.dims, shape)) {
                    self.homes.entry(node.inputs[0]).or_insert(home);
                }
            }
            Op::Transpose(_) | Op::Cast(_) if self.is_attended(node.inputs[0]) => {
                let Some(mut home) =
                    self.homes.get(&output).filter(|home| home.dtype == self.stored(node.inputs[0])).cloned()
                else {
                    return;
                };
                if let Op::Transpose(axes) = &node.op {
                    home = home.transposed(self.dims, &crate::axes::inverse(axes));
                }
                if self.fits(&home, Form::UnitColumns) {
                    self.homes.entry(node.inputs[0]).or_insert(home);
                }
            }
            Op::Concat { axis } => {
                if !self.homes.contains_key(&output) {
                    let home = self.arena_buffer(output);
                    self.homes.insert(output, home);
                }
                for (&input, part) in node.inputs.iter().zip(self.concat_parts(node, axis)) {
                    if part.row_stride.is_some() && part.dtype == self.stored(input) {
                        self.homes.entry(input).or_insert(part);
                    }
                }
            }
            _ => {}
        }
    }

    /// Whether a value is attention's result, which can be written with any strides, in another order or type.
    fn is_attended(&self, value: ValueId) -> bool {
        self.graph.producer(value).is_some_and(|node| match node.op {
            Op::Transpose(_) => self.is_attended(node.inputs[0]),
            Op::Cast(dtype) => dtype == self.stored(node.inputs[0]) && self.is_attended(node.inputs[0]),
            _ => matches!(node.op, Op::Attention(_)),
        })
    }

    fn concat_parts(&mut self, node: &Node, axis: usize) -> Vec<View> {
        let mut start = Dim::ZERO;
        let part = |&input: &ValueId| {
            let whole = &self.homes[&node.outputs[0]];
            let mut ranges: Vec<Range> = whole.shape.iter().map(|&size| Range::all(size)).collect();
            ranges[axis] = Range { start, step: 1, length: self.graph[input].shape[axis] };
            start = self.dims.add(start, ranges[axis].length);
            whole.sliced(self.dims, &ranges)
        };
        node.inputs.iter().map(part).collect()
    }

    fn view(&mut self, value: ValueId) -> Result<View> {
        if !self.views.contains_key(&value) {
            let tensor = self.graph[value].constant.clone();
            let tensor = tensor.ok_or_else(|| error!(Model, "{}: reads an undefined value", self.origin))?;
            let view = self.constant_buffer(value, tensor);
            self.views.insert(value, view);
        }
        Ok(self.views[&value].clone())
    }

    fn copy(&mut self, source: View, output: View) {
        if !source.has_same_elements(&output) {
            let (epilogue, origin) = (Chain::default(), self.origin.clone());
            let (action, inputs, operands) = (Action::Copy, vec![source], Vec::new());
            self.schedule.steps.push(Step {
                action,
                inputs,
                epilogue,
                operands,
                output,
                may_round: false,
                may_narrow: false,
                origin,
            });
        }
    }

    fn dense_copy(&mut self, value: ValueId, dtype: DType) -> Result<View> {
        if let Some(copy) = self.copies.get(&(value, dtype)) {
            return Ok(copy.clone());
        }
        let copy = match &self.graph[value].constant {
            Some(tensor) if tensor.dtype() == dtype => self.view(value)?,
            Some(tensor) => {
                if let Entry::Vacant(entry) = self.narrowed.entry(tensor.identity()) {
                    entry.insert([tensor.clone(), tensor.narrowed(dtype)?]);
                }
                self.constant_buffer(value, self.narrowed[&tensor.identity()][1].clone())
            }
            None => {
                let (source, copy) = (self.view(value)?, self.buffer(dtype, &self.graph[value].shape, Place::Arena));
                self.copy(source, copy.clone());
                copy
            }
        };
        self.copies.insert((value, dtype), copy.clone());
        Ok(copy)
    }

    fn add(&mut self, node: &Node) -> Result<View> {
        if let Op::Cast(dtype) = node.op
            && self.is_attended(node.outputs[0])
            && let Some(view) = self.views.get(&node.inputs[0]).filter(|view| view.dtype == dtype)
        {
            return Ok(view.clone());
        }
        if !is_free(&node.op) {
            return self.add_step(node);
        }
        let source = self.view(node.inputs[0])?;
        Ok(match &node.op {
            Op::Transpose(axes) => source.transposed(self.dims, axes),
            Op::Slice(ranges) => source.sliced(self.dims, ranges),
            Op::Expand(shape) => source.expanded(self.dims, shape),
            Op::Concat { axis } => {
                for (&input, part) in node.inputs.iter().zip(self.concat_parts(node, *axis)) {
                    let source = self.view(input)?;
                    self.copy(source, part);
                }
                self.homes[&node.outputs[0]].clone()
            }
            _ => {
                let shape = &self.graph[node.outputs[0]].shape;
                match source.reshaped(self.dims, shape) {
                    Some(view) => view,
                    None => {
                        let copy = self.dense_copy(node.inputs[0], self.stored(node.outputs[0]))?;
                        View::dense(self.dims, copy.buffer, copy.dtype, copy.offset, shape)
                    }
                }
            }
        })
    }

    fn add_step(&mut self, node: &Node) -> Result<View> {
        let (op, shape) = (&node.op, &self.graph[node.outputs[0]].shape);
        let reads_operands = op.is_elementwise() && *op != Op::Quantize;
        let (inputs, operands) =
            if reads_operands { (&[][..], &node.inputs) } else { (&node.inputs[..], &node.operands) };
        let inputs = (0..inputs.len()).map(|index| self.input(node, index)).collect::<Result<_>>()?;
        let operands = operands.iter().map(|&value| self.operand(value, shape)).collect::<Result<_>>()?;
        let home = self.homes.get(&node.outputs[0]).filter(|home| self.fits(home, output_form(op))).cloned();
        let output = home.unwrap_or_else(|| self.arena_buffer(node.outputs[0]));
        let (action, epilogue, origin) = (Action::Op(op.clone()), node.epilogue.clone(), node.origin.clone());
        let may_round = self.storage.may_round(node);
        self.schedule.steps.push(Step {
            action,
            inputs,
            epilogue,
            operands,
            output: output.clone(),
            may_round,
            may_narrow: self.storage.may_narrow(node.outputs[0]),
            origin,
        });
        Ok(output)
    }

    fn input(&mut self, node: &Node, index: usize) -> Result<View> {
        let value = node.inputs[index];
        let view = self.view(value)?;
        let is_weight =
            matches!((&node.op, index), (Op::Conv(_) | Op::ConvTranspose(_) | Op::MatMul, 1) | (Op::Gather { .. }, 0));
        let ranks: Vec<usize> = node.inputs.iter().map(|&input| self.graph.rank(input)).collect();
        let wanted = self.storage.read_by(self.graph, node, index);
        let has_type =
            wanted.is_none_or(|dtype| dtype == view.dtype) || (is_weight && self.graph[value].constant.is_some());
        let may_be_transposed = self.storage.offer.reads_transposed
            && matches!((&node.op, index, ranks[index], view.dtype), (Op::MatMul, 1, 3.., DType::F32));
        let fits = self.fits(&view, input_form(&node.op, index, &ranks))
            || (may_be_transposed && self.fits(&view, Form::UnitRows));
        if has_type && fits { Ok(view) } else { self.dense_copy(value, wanted.unwrap_or(self.stored(value))) }
    }

    fn operand(&mut self, value: ValueId, output: &[Dim]) -> Result<Operand> {
        let view = self.view(value)?;
        if let Some(operand) = view.operand(self.dims, output) {
            return Ok(operand);
        }
        // Either the strides are unsuitable, or it is broadcast between two axes along which it varies.
        let leading = output.len().saturating_sub(1);
        let mut shape = view.shape.clone();
        if crate::axes::varying_run(&output[..leading], |axis| shape[axis] != Dim::ONE).is_none() {
            (0..leading).filter(|&axis| view.shape[axis] == Dim::ONE).for_each(|axis| shape[axis] = output[axis]);
        }
        let (source, copy) = (view.expanded(self.dims, &shape), self.buffer(view.dtype, &shape, Place::Arena));
        self.copy(source, copy.clone());
        copy.operand(self.dims, output).ok_or_else(|| error!(Unsupported, "{}: sizes too intricate", self.origin))
    }
}

/// Lets attention read inputs that already have its narrow type where they lie.
fn attend_to_inputs(Schedule { steps, buffers, .. }: &mut Schedule) {
    let mut other_uses = vec![0; buffers.len()];
    for step in &*steps {
        let attended = if matches!(step.action, Action::Op(Op::Attention(_))) { 3 } else { 0 };
        let others = step.inputs[attended..].iter().chain(step.operands.iter().map(|operand| &operand.view));
        others.chain([&step.output]).for_each(|view| other_uses[view.buffer.0] += 1);
    }
    let mut renamed = HashMap::new();
    steps.retain_mut(|Step { action, inputs, epilogue, operands, output, .. }| {
        inputs.iter_mut().for_each(|view| view.buffer = *renamed.get(&view.buffer).unwrap_or(&view.buffer));
        let (Action::Op(Op::Map(_)), [Term::Operand(0)], [Operand { view, .. }]) =
            (action, &epilogue.terms[..], &operands[..])
        else {
            return true;
        };
        let is_needless =
            matches!((&buffers[view.buffer.0].place, &buffers[output.buffer.0].place), (Place::Input(_), Place::Arena))
                && other_uses[output.buffer.0] == 1
                && *view == View { buffer: view.buffer, ..output.clone() };
        renamed.extend(is_needless.then_some((output.buffer, view.buffer)));
        !is_needless
    });
}

/// The in-place rule: a `Map` writes over an operand of its own size that nothing reads afterwards.
fn overwrite_dying_operands(schedule: &mut Schedule) {
    let lifetimes = schedule.lifetimes();
    let mut last_use: Vec<usize> = lifetimes.iter().map(|lifetime| lifetime.map_or(0, |(_, last)| last)).collect();
    let mut renamed: Vec<BufferId> = (0..schedule.buffers.len()).map(BufferId).collect();
    let buffers = &schedule.buffers;
    for (index, step) in schedule.steps.iter_mut().enumerate() {
        let operands = step.operands.iter_mut().map(|operand| &mut operand.view);
        for view in step.inputs.iter_mut().chain(operands).chain([&mut step.output]) {
            view.buffer = renamed[view.buffer.0];
        }
        let output = step.output.buffer;
        let is_first_write = lifetimes[output.0].is_some_and(|(first, _)| first == index);
        if !matches!((&step.action, &buffers[output.0].place), (Action::Op(Op::Map(_)), Place::Arena))
            || !is_first_write
        {
            continue;
        }
        let can_be_overwritten = |&buffer: &BufferId| {
            let same_elements = |view: &View| *view == View { buffer, ..step.output.clone() };
            matches!(buffers[buffer.0].place, Place::Arena)
                && last_use[buffer.0] == index
                && buffers[buffer.0].elements == buffers[output.0].elements
                && step.reads().filter(|view| view.buffer == buffer).all(same_elements)
        };
        let dying = step.reads().map(|view| view.buffer).find(can_be_overwritten);
        if let Some(buffer) = dying {
            (renamed[output.0], step.output.buffer, last_use[buffer.0]) = (buffer, buffer, last_use[output.0]);
        }
    }
}

#[cfg(test)]
mod tests {
    use scull_ir::Unary;

    use super::*;
    use crate::backend::Offer;
    use crate::passes::testing::Sketch;

    /// Each step's name, and the buffers that it reads and writes.
    fn steps(sketch: &Sketch, outputs: &[ValueId], narrow: DType) -> Vec<String> {
        let graph = crate::passes::optimise(sketch.finish(outputs)).unwrap();
        let [inputs, outputs] =
            [&graph.inputs, &graph.outputs].map(|ports| ports.iter().map(|port| port.value).collect::<Vec<_>>());
        let storage = (&Storage::assign(&graph, Offer { narrow, ..Offer::PLAIN }), &mut Narrowed::new());
        let schedule = build(&graph, &mut graph.dims.clone(), graph.nodes(), (&inputs, &outputs), storage).unwrap();
        let name = |view: &View| match schedule.buffers[view.buffer.0].place {
            Place::Input(_) => "input".into(),
            Place::Output(_) => "output".into(),
            Place::Constant(_) => "constant".into(),
            Place::Arena => format!("{}#{}", view.dtype, view.buffer.0),
        };
        let line = |step: &Step| format!("{}: {}", step.name(), step.views().map(name).collect::<Vec<_>>().join(" "));
        schedule.steps.iter().map(line).collect()
    }

    #[test]
    fn slices_reshapes_and_concats_copy_nothing() {
        let s = Sketch::default();
        let x = s.input("x", &[3, 3, 8]);
        let mut ranges: Vec<Range> = s.finish(&[])[x].shape.iter().map(|&size| Range::all(size)).collect();
        ranges[3] = Range { start: Dim::Fixed(2), step: 1, length: Dim::Fixed(4) };
        let parts = [s.conv(s.op(Op::Slice(ranges), &[x]), 4, 1), s.conv(x, 2, 3)];
        let y = s.reshape(s.op(Op::Concat { axis: 3 }, &parts), 9, &[6]);
        assert_eq!(steps(&s, &[y], DType::F32), ["Conv 1x1: input constant output", "Conv 3x3: input constant output"]);
    }

    #[test]
    fn half_precision_converts_once_at_each_end() {
        let s = Sketch::default();
        let y = s.transpose(s.conv(s.transpose(s.input("x", &[3, 4, 5]), &[0, 2, 3, 1]), 8, 1), &[0, 3, 1, 2]);
        let expected = ["Copy: input f16#2", "Conv 1x1: f16#2 constant f32#4", "Copy: f32#4 output"];
        assert_eq!(steps(&s, &[y], DType::F16), expected);
    }

    #[test]
    fn attention_reads_and_writes_a_models_halves_in_place() {
        let s = Sketch::default();
        let heads = |x| s.transpose(x, &[0, 2, 1, 3]);
        let inputs = ["q", "k", "v"]
            .map(|name| heads(s.op(Op::Cast(DType::F32), &[s.typed_input(name, DType::F16, &[2, 9, 16])])));
        let y = heads(s.op(Op::Attention(scull_ir::Attention::new(0.25, false, scull_ir::ZeroedRows::None)), &inputs));
        assert_eq!(steps(&s, &[s.op(Op::Cast(DType::F16), &[y])], DType::F16), ["Attention: input input input output"]);
    }

    #[test]
    fn a_map_overwrites_only_an_operand_that_is_not_needed_again() {
        let s = Sketch::default();
        let softmax = |x| s.op(Op::Softmax, &[x]);
        let kept = softmax(s.input("x", &[4]));
        let dying = softmax(s.unary(Unary::Exp, kept));
        let found = steps(&s, &[softmax(s.unary(Unary::Tanh, dying)), softmax(kept)], DType::F32);
        assert_eq!([&found[1], &found[3]], ["Map + Exp: f32#3 f32#4", "Map + Tanh: f32#5 f32#5"]);
    }
}
