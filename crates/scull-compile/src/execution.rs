//! Runs a [`Program`] for one caller.

use std::time::Instant;

use scull_ir::{DType, Graph, Node, Op, Recycler, Result, Sizes, Tensor, ValueId, ensure, error};

use crate::backend::{Call, Runner, StepTime, Work};
use crate::program::{Program, Segment, Stage};

/// One caller's state: a runner for every segment, and the sizes of the latest run.
pub struct Execution {
    program: Program,
    states: Vec<State>,
    sizes: Sizes,
    /// The input sizes that `sizes` holds the results for, unless data decides some of them.
    evaluated_for: Option<Vec<usize>>,
    /// The tensors that pass between stages, by value.
    slots: Vec<Option<Tensor>>,
    needs_exact_broadcasting: bool,
}

enum State {
    Segment { runner: Box<dyn Runner>, validated_key: Option<Vec<i64>>, recyclers: Vec<Recycler> },
    Host { bodies: Vec<Execution> },
}

enum Mode<'a> {
    Run,
    Tune,
    Profile { runs: usize, times: &'a mut Vec<StepTime> },
}

impl Program {
    pub fn start(&self) -> Result<Execution> {
        let state = |stage: &Stage| match stage {
            Stage::Segment(segment) => Ok(State::Segment {
                runner: segment.executable.start()?,
                validated_key: None,
                recyclers: segment.outputs.iter().map(|_| Recycler::default()).collect(),
            }),
            Stage::Host { bodies, .. } => {
                Ok(State::Host { bodies: bodies.iter().map(Self::start).collect::<Result<_>>()? })
            }
        };
        Ok(Execution {
            program: self.clone(),
            states: self.0.stages.iter().map(state).collect::<Result<_>>()?,
            sizes: Sizes::new(&self.graph().dims),
            evaluated_for: None,
            slots: vec![None; self.graph().value_count()],
            needs_exact_broadcasting: false,
        })
    }
}

impl Execution {
    /// Takes the inputs and gives the outputs in the graph's order.
    pub fn run(&mut self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        self.execute(inputs, &mut Mode::Run)
    }

    /// Runs, and finishes all the tuning that these shapes would get by repeating.
    pub fn tune(&mut self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        self.execute(inputs, &mut Mode::Tune)
    }

    /// The typical time of each step over `runs` repetitions. A host step, with all that it nests, is one step.
    pub fn profile(&mut self, inputs: &[&Tensor], runs: usize) -> Result<Vec<StepTime>> {
        let mut times = Vec::new();
        self.execute(inputs, &mut Mode::Profile { runs, times: &mut times })?;
        Ok(times)
    }

    /// See [`Runner::repeat_resident`]. False too if the program is more than one segment.
    pub fn repeat_resident(&mut self) -> Result<bool> {
        match &mut self.states[..] {
            [State::Segment { runner, validated_key: Some(_), .. }] => runner.repeat_resident(),
            _ => Ok(false),
        }
    }

    pub fn arena_bytes(&self) -> usize {
        let bytes = |state: &State| match state {
            State::Segment { runner, .. } => runner.arena_bytes(),
            State::Host { bodies } => bodies.iter().map(Self::arena_bytes).sum(),
        };
        self.states.iter().map(bytes).sum()
    }

    /// Whether the latest run failed on inputs that the graph would take if built with exact broadcasting.
    pub fn needs_exact_broadcasting(&self) -> bool {
        self.needs_exact_broadcasting
    }

    fn execute(&mut self, inputs: &[&Tensor], mode: &mut Mode<'_>) -> Result<Vec<Tensor>> {
        self.needs_exact_broadcasting = false;
        let program = self.program.clone();
        let outputs = self.run_stages(&program, inputs, mode);
        if outputs.is_err() {
            self.needs_exact_broadcasting |= self.sizes.needs_exact_broadcasting(&program.graph().dims);
            self.evaluated_for = None;
            self.slots.fill(None);
        }
        outputs
    }

    fn run_stages(&mut self, program: &Program, inputs: &[&Tensor], mode: &mut Mode<'_>) -> Result<Vec<Tensor>> {
        let graph = program.graph();
        self.evaluate_sizes(graph, inputs)?;
        graph.inputs.iter().zip(inputs).for_each(|(port, &input)| self.slots[port.value.index()] = Some(input.clone()));
        for (index, stage) in program.0.stages.iter().enumerate() {
            let (values, tensors) = match stage {
                Stage::Segment(segment) => (&segment.outputs, self.run_segment(graph, index, segment, mode)?),
                Stage::Host { node, .. } => {
                    let node = &graph.nodes()[*node];
                    (&node.outputs, self.run_on_host(graph, index, node, mode)?)
                }
            };
            values.iter().zip(tensors).for_each(|(value, tensor)| self.slots[value.index()] = Some(tensor));
            program.0.expiring[index].iter().for_each(|value| self.slots[value.index()] = None);
        }
        let outputs = graph.outputs.iter().map(|port| read(graph, &self.slots, port.value).cloned()).collect();
        graph.inputs.iter().chain(&graph.outputs).for_each(|port| self.slots[port.value.index()] = None);
        outputs
    }

    fn evaluate_sizes(&mut self, graph: &Graph, inputs: &[&Tensor]) -> Result<()> {
        let given = || inputs.iter().flat_map(|input| input.shape());
        let is_repeat = self.evaluated_for.as_ref().is_some_and(|sizes| sizes.iter().eq(given()));
        if !is_repeat {
            self.sizes.clear();
        }
        graph.bind_inputs(inputs, &mut self.sizes)?;
        if !is_repeat {
            self.sizes.evaluate(&graph.dims)?;
            self.evaluated_for = Some(given().copied().collect());
        }
        Ok(())
    }

    fn run_segment(&mut self, graph: &Graph, index: usize, segment: &Segment, mode: &mut Mode) -> Result<Vec<Tensor>> {
        let State::Segment { runner, validated_key, recyclers } = &mut self.states[index] else {
            unreachable!("states mirror stages");
        };
        let sizes = &self.sizes;
        let key = || segment.symbols.iter().map(|&symbol| sizes.try_get(symbol));
        if !validated_key.as_ref().is_some_and(|known| known.iter().copied().map(Some).eq(key())) {
            *validated_key = None;
            validate(segment, sizes)?;
        }
        let key = validated_key.get_or_insert_with(|| key().flatten().collect());
        let inputs = segment.inputs.iter().map(|&id| read(graph, &self.slots, id)).collect::<Result<Vec<_>>>()?;
        let allocate = |(&id, recycler): (&ValueId, _)| {
            Tensor::recycled(graph[id].dtype, &sizes.shape(&graph[id].shape)?, recycler)
        };
        let mut outputs = segment.outputs.iter().zip(&*recyclers).map(allocate).collect::<Result<Vec<_>>>()?;
        let call = Call { sizes, key, inputs: &inputs, outputs: &mut outputs };
        match mode {
            Mode::Run => runner.run(call)?,
            Mode::Tune => runner.tune(call)?,
            Mode::Profile { runs, times } => times.extend(runner.profile(call, *runs)?),
        }
        Ok(outputs)
    }

    fn run_on_host(&mut self, graph: &Graph, index: usize, node: &Node, mode: &mut Mode) -> Result<Vec<Tensor>> {
        let State::Host { bodies } = &mut self.states[index] else { unreachable!("states mirror stages") };
        let reads = node.reads().map(|id| read(graph, &self.slots, id)).collect::<Result<Vec<_>>>()?;
        let start = Instant::now();
        let outputs = if let Op::If { .. } | Op::While { .. } = node.op {
            let needs_exact_broadcasting = &mut self.needs_exact_broadcasting;
            let mut run_body = |body: usize, inputs: &[&Tensor]| {
                let body = &mut bodies[body];
                let outputs = if let Mode::Tune = mode { body.tune(inputs) } else { body.run(inputs) };
                *needs_exact_broadcasting |= body.needs_exact_broadcasting;
                outputs
            };
            scull_reference::control_flow(graph, node, &reads, &mut self.sizes, &mut run_body)?
        } else {
            scull_reference::evaluate(graph, node, &reads, &mut self.sizes)?
        };
        if let Mode::Profile { times, .. } = mode {
            let (name, origin) = (format!("{} on the host", node.op.name()), node.origin.to_string());
            times.push(StepTime { name, origin, time: start.elapsed(), work: Work::default() });
        }
        if node.op.is_host_step() {
            self.evaluated_for = None;
            self.sizes.evaluate(&graph.dims)?;
        }
        Ok(outputs)
    }
}

fn read<'a>(graph: &'a Graph, slots: &'a [Option<Tensor>], value: ValueId) -> Result<&'a Tensor> {
    let tensor = slots[value.index()].as_ref().or(graph[value].constant.as_ref());
    tensor.ok_or_else(|| error!(Model, "a tensor is read before it is computed"))
}

/// Establishes what [`Call::sizes`] promises.
fn validate(segment: &Segment, sizes: &Sizes) -> Result<()> {
    let defined = segment.dims.iter().all(|&dim| sizes.try_get(dim).is_some());
    ensure!(defined, Input, "the input shapes make a tensor's size undefined or too large");
    segment.shapes.iter().try_for_each(|shape| Tensor::byte_size(DType::F64, &sizes.shape(shape)?).map(drop))
}
