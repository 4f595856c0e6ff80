//! Runs a [`Program`] for one caller.
//!
//! On a device with memory of its own, a tensor stays there unless the host reads it: as a condition, as sizes, as what
//! a loop collects or a list holds, in a node that the backend refused, or as an output that the caller wants in host memory.

use std::borrow::Cow;
use std::mem::replace;
use std::sync::Arc;
use std::time::Instant;

use scull_ir::{Doubt, Graph, Node, Op, Recycler, Result, Sizes, Tensor, ValueId, ensure, error, interrupt};

use crate::arena::Packing;
use crate::backend::{Call, Executable, Remote, Runner, StepTime, Usage, Work, Workspace};
use crate::bindings::{Targets, download, upload};
use crate::pieces;
use crate::program::{Compiled, Program, Segment, Stage};
use crate::trips::Trips;

/// One caller's state: a runner for every segment, and what they share.
pub struct Execution {
    program: Program,
    /// The usual graph's, and then the general one's once an input has needed it.
    frames: Vec<Frame>,
    /// The frame that served the latest run.
    latest: usize,
    /// The other programs that it ran lately, the oldest first.
    parked: Vec<(Program, Vec<Frame>)>,
    workspace: Arc<dyn Workspace>,
}

const MAX_PARKED: usize = 8;

/// How to run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    /// Finishes all the tuning that these shapes would get by repeating.
    pub tune: bool,
    /// Leaves the outputs that have no target in the device's memory, if it has any, and does not wait for the device.
    pub on_device: bool,
    /// Never runs a batch in pieces.
    pub whole: bool,
}

/// The state of one graph: the program's own, or the body of a branch or loop.
struct Frame {
    compiled: Arc<Compiled>,
    states: Vec<State>,
    values: Values,
    broke_an_assumption: bool,
    doubts: Vec<Doubt>,
}

struct Values {
    sizes: Sizes,
    /// The input sizes that `sizes` holds the results for, unless data decides some of them.
    evaluated_for: Option<Vec<usize>>,
    /// The tensors that pass between stages, by value.
    slots: Vec<Option<Tensor>>,
    /// By value.
    uses: Vec<Use>,
}

/// Where a value comes from, and who reads it.
#[derive(Clone, Copy, Default)]
struct Use {
    input: Option<u32>,
    /// The last of the graph's outputs that it is.
    output: Option<u32>,
    by_host: bool,
    by_segment: bool,
    /// Whether it is an output that the host does not read at once: see [`host_reads_result`].
    is_result: bool,
}

enum State {
    Segment(SegmentState),
    Host { bodies: Vec<Frame> },
}

struct SegmentState {
    runner: Box<dyn Runner>,
    /// The latest key that was validated, with the outputs' shapes for it.
    known: Option<(Vec<i64>, Vec<Vec<usize>>)>,
    /// By output.
    recyclers: Vec<Recycler>,
}

struct Pass<'a, 'b> {
    request: Request,
    remote: Option<&'a dyn Remote>,
    profile: Profile<'a>,
    /// Those of the outermost graph.
    targets: Option<&'a mut Targets<'b>>,
}

/// The repetitions to time, and where the times go.
type Profile<'a> = Option<(usize, &'a mut Vec<StepTime>)>;

impl Program {
    pub fn start(&self) -> Result<Execution> {
        self.start_in(self.0.executable.workspace()?)
    }

    /// As `start`, in a workspace of the same backend with settings of its own.
    pub fn start_in(&self, workspace: Arc<dyn Workspace>) -> Result<Execution> {
        let frames = vec![self.frame(&self.0.usual, &workspace)?];
        Ok(Execution { program: self.clone(), frames, latest: 0, parked: Vec::new(), workspace })
    }

    fn frame(&self, compiled: &Arc<Compiled>, workspace: &Arc<dyn Workspace>) -> Result<Frame> {
        Frame::new(compiled, &*self.0.executable, None, workspace, &Recycler::for_intermediates())
    }
}

impl Execution {
    /// Takes the inputs and gives the outputs in the graph's order. The outputs are in host memory.
    pub fn run(&mut self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        self.run_as(inputs, &mut Vec::new(), Request::default())
    }

    /// Runs, and finishes all the tuning that these shapes would get by repeating.
    pub fn tune(&mut self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        self.run_as(inputs, &mut Vec::new(), Request { tune: true, ..Request::default() })
    }

    /// `targets` is empty, or has for each output the caller's tensor that it is to be written to, if any. They are
    /// taken, unless the run ends in [doubts](Self::take_doubts).
    pub fn run_as(
        &mut self,
        inputs: &[&Tensor],
        targets: &mut Vec<Option<Tensor>>,
        request: Request,
    ) -> Result<Vec<Tensor>> {
        self.execute(inputs, targets, request, None)
    }

    /// The [doubts](Sizes::doubts) after a failed run.
    pub fn take_doubts(&mut self) -> Vec<Doubt> {
        std::mem::take(&mut self.frames[self.latest].doubts)
    }

    /// Goes on with another program of the same backend, in the same workspace.
    pub fn switch_to(&mut self, program: &Program) -> Result<()> {
        let is_it = |own: &Program| Arc::ptr_eq(&own.0, &program.0);
        if is_it(&self.program) {
            return Ok(());
        }
        let frames = match self.parked.iter().position(|(own, _)| is_it(own)) {
            Some(place) => self.parked.remove(place).1,
            None => vec![program.frame(&program.0.usual, &self.workspace)?],
        };
        self.parked.drain(..(self.parked.len() + 1).saturating_sub(MAX_PARKED));
        self.parked.push((replace(&mut self.program, program.clone()), replace(&mut self.frames, frames)));
        self.latest = 0;
        Ok(())
    }

    /// The typical time of each step over `runs` repetitions. A step in a loop has the time of all its trips.
    pub fn profile(&mut self, inputs: &[&Tensor], runs: usize) -> Result<Vec<StepTime>> {
        let mut times = Vec::new();
        self.execute(inputs, &mut Vec::new(), Request::default(), Some((runs, &mut times)))?;
        Ok(times)
    }

    /// See [`Runner::repeat_resident`]. False too if the program is more than one segment.
    pub fn repeat_resident(&mut self) -> Result<bool> {
        match &mut self.frames[self.latest].states[..] {
            [State::Segment(SegmentState { runner, known: Some(_), .. })] => runner.repeat_resident(),
            _ => Ok(false),
        }
    }

    /// See [`Remote::synchronize`].
    pub fn synchronize(&self) -> Result<()> {
        self.workspace.remote().map_or(Ok(()), Remote::synchronize)
    }

    pub fn workspace(&self) -> &Arc<dyn Workspace> {
        &self.workspace
    }

    /// The bytes of arena and scratch memory held now.
    pub fn arena_bytes(&self) -> usize {
        let mut bytes = self.workspace.bytes();
        let frames = self.parked.iter().flat_map(|(_, frames)| frames).chain(&self.frames);
        frames.for_each(|frame| frame.visit_usage(&mut |usage| bytes += usage.own_bytes));
        bytes
    }

    /// The largest arena and the largest live set among the segments' latest shapes.
    pub fn packing(&self) -> Packing {
        let mut most = Packing::default();
        self.frames[self.latest].visit_usage(&mut |Usage { packing, .. }| {
            most.arena_bytes = most.arena_bytes.max(packing.arena_bytes);
            most.live_bytes = most.live_bytes.max(packing.live_bytes);
        });
        most
    }

    fn execute(
        &mut self,
        inputs: &[&Tensor],
        given: &mut Vec<Option<Tensor>>,
        request: Request,
        profile: Profile,
    ) -> Result<Vec<Tensor>> {
        let Self { program, frames, latest, workspace, .. } = self;
        let remote = workspace.remote();
        let may_cut = !(request.whole || request.on_device) && given.is_empty() && profile.is_none();
        let mut targets = Targets::new(std::mem::take(given), &program.0.usual.graph.outputs, inputs, remote)?;
        let on_device = targets.on_device();
        remote.map_or(Ok(()), |remote| remote.begin(inputs, &on_device, !request.on_device))?;
        *latest = 0;
        let in_pieces = remote.zip(program.0.pieces).filter(|_| may_cut).and_then(|(remote, limits)| {
            let pieces = pieces::cut(&program.0.usual, inputs, limits)?;
            let request = Request { on_device: true, ..request };
            let pass = &mut Pass { request, remote: Some(remote), profile: None, targets: None };
            let outputs = pieces::run(remote, inputs, &pieces, |piece| frames[0].run(piece, pass));
            // The whole batch may suit the general program, and otherwise its error has the caller's own sizes.
            outputs.inspect_err(|_| _ = remote.synchronize()).ok()
        });
        let mut pass = Pass { request, remote, profile, targets: Some(&mut targets) };
        let mut outputs = in_pieces.map_or_else(|| frames[0].run(inputs, &mut pass), Ok);
        if let Some(general) = program.0.general.as_ref().filter(|_| frames[0].broke_an_assumption) {
            _ = outputs.inspect_err(|error| tracing::debug!("the run starts again with the general program: {error}"));
            pass.profile.iter_mut().for_each(|(_, times)| times.clear());
            let started = (frames.len() == 1).then(|| program.frame(general, workspace)).transpose();
            outputs = started.and_then(|frame| {
                frames.extend(frame);
                *latest = 1;
                frames[1].run(inputs, &mut pass)
            });
        }
        let outputs = match outputs {
            Ok(outputs) => targets.deliver(outputs, request.on_device),
            Err(error) => {
                *given = targets.unwritten();
                Err(error)
            }
        };
        let Some(remote) = remote else { return outputs };
        let written: Vec<&Tensor> = on_device.iter().chain(outputs.iter().flatten()).collect();
        let finished = remote.finish(inputs, &written);
        outputs.and_then(|outputs| finished.map(|()| outputs))
    }
}

impl Frame {
    /// `parent` is the operator whose body the graph is.
    fn new(
        compiled: &Arc<Compiled>,
        executable: &dyn Executable,
        parent: Option<&Op>,
        workspace: &Arc<dyn Workspace>,
        intermediates: &Recycler,
    ) -> Result<Self> {
        let graph = &compiled.graph;
        let mut uses = vec![Use::default(); graph.value_count()];
        (0..).zip(&graph.inputs).for_each(|(index, port)| uses[port.value.index()].input = Some(index));
        for (index, port) in (0..).zip(&graph.outputs) {
            let value = &mut uses[port.value.index()];
            value.output = Some(index);
            let is_read = parent.is_some_and(|op| host_reads_result(op, index as usize));
            *(if is_read { &mut value.by_host } else { &mut value.is_result }) = true;
        }
        let mut states = Vec::with_capacity(compiled.stages.len());
        for stage in &compiled.stages {
            states.push(match stage {
                Stage::Segment(segment) => {
                    segment.inputs.iter().for_each(|value| uses[value.index()].by_segment = true);
                    let recycler = |value: &ValueId| match parent.is_none() && uses[value.index()].is_result {
                        true => Recycler::for_output(),
                        false => intermediates.clone(),
                    };
                    let recyclers = segment.outputs.iter().map(recycler).collect();
                    let runner = executable.runner(segment.index, workspace)?;
                    State::Segment(SegmentState { runner, known: None, recyclers })
                }
                Stage::Host { node, bodies } => {
                    let node = &graph.nodes()[*node];
                    let bodies =
                        bodies.iter().map(|body| Self::new(body, executable, Some(&node.op), workspace, intermediates));
                    let bodies = bodies.collect::<Result<Vec<_>>>()?;
                    for (index, value) in node.reads().enumerate() {
                        let value = &mut uses[value.index()];
                        value.by_host |= bodies.is_empty() || index == 0;
                        for inner in bodies.iter().filter_map(|body| body.use_of_input(index.checked_sub(1)?)) {
                            value.by_host |= inner.by_host;
                            value.by_segment |= inner.by_segment || inner.is_result;
                        }
                    }
                    State::Host { bodies }
                }
            });
        }
        let (sizes, slots) = (Sizes::new(&graph.dims), vec![None; graph.value_count()]);
        let values = Values { sizes, evaluated_for: None, slots, uses };
        Ok(Self { compiled: compiled.clone(), states, values, broke_an_assumption: false, doubts: Vec::new() })
    }

    fn use_of_input(&self, index: usize) -> Option<Use> {
        self.compiled.graph.inputs.get(index).map(|port| self.values.uses[port.value.index()])
    }

    fn visit_usage(&self, visit: &mut dyn FnMut(Usage)) {
        for state in &self.states {
            match state {
                State::Segment(segment) => visit(segment.runner.usage()),
                State::Host { bodies } => bodies.iter().for_each(|body| body.visit_usage(visit)),
            }
        }
    }

    fn run(&mut self, inputs: &[&Tensor], pass: &mut Pass) -> Result<Vec<Tensor>> {
        self.broke_an_assumption = false;
        self.doubts.clear();
        let outputs = self.run_stages(inputs, pass);
        if outputs.is_err() {
            self.broke_an_assumption |= self.values.sizes.breaks_an_assumption(&self.compiled.graph.dims);
            self.doubts.extend(self.values.sizes.doubts(&self.compiled.graph.dims));
            self.values.evaluated_for = None;
            self.values.slots.fill(None);
        }
        outputs
    }

    fn run_stages(&mut self, inputs: &[&Tensor], pass: &mut Pass) -> Result<Vec<Tensor>> {
        let Self { compiled, states, values, broke_an_assumption, doubts } = self;
        let graph = &compiled.graph;
        interrupt::poll()?;
        values.evaluate_sizes(graph, inputs)?;
        for (index, ((stage, state), expiring)) in
            compiled.stages.iter().zip(states).zip(&compiled.expiring).enumerate()
        {
            let (written, tensors) = match (stage, state) {
                (Stage::Segment(segment), State::Segment(state)) => {
                    let is_last = index + 1 == compiled.stages.len();
                    (&segment.outputs, state.run((graph, segment, is_last), values, inputs, pass)?)
                }
                (Stage::Host { node, .. }, State::Host { bodies }) => {
                    let node = &graph.nodes()[*node];
                    let outputs = values.run_on_host(graph, node, bodies, inputs, pass);
                    *broke_an_assumption |= outputs.is_err() && bodies.iter().any(|body| body.broke_an_assumption);
                    bodies.iter_mut().for_each(|body| doubts.append(&mut body.doubts));
                    (&node.outputs, outputs?)
                }
                _ => unreachable!("states mirror stages"),
            };
            written.iter().zip(tensors).for_each(|(value, tensor)| values.slots[value.index()] = Some(tensor));
            expiring.iter().for_each(|value| values.slots[value.index()] = None);
        }
        let mut outputs = Vec::with_capacity(graph.outputs.len());
        for (index, port) in (0..).zip(&graph.outputs) {
            let value = port.value.index();
            let taken = values.slots[value].take_if(|_| values.uses[value].output == Some(index));
            let copy = || read(graph, (&values.slots, &values.uses), inputs, port.value).cloned();
            outputs.push(taken.map_or_else(copy, Ok)?);
        }
        Ok(outputs)
    }
}

impl SegmentState {
    fn run(
        &mut self,
        (graph, segment, is_last): (&Graph, &Segment, bool),
        Values { sizes, slots, uses, .. }: &Values,
        inputs: &[&Tensor],
        pass: &mut Pass,
    ) -> Result<Vec<Tensor>> {
        let key = || segment.key.iter().map(|&size| sizes.try_get(size));
        let (key, shapes) = match &mut self.known {
            Some(known) if known.0.iter().copied().map(Some).eq(key()) => known,
            known => {
                *known = None;
                validate(segment, sizes)?;
                let shapes = segment.outputs.iter().map(|&id| sizes.shape(&graph[id].shape));
                known.insert((key().flatten().collect(), shapes.collect::<Result<_>>()?))
            }
        };
        let mut reads = Vec::with_capacity(segment.inputs.len());
        for &id in &segment.inputs {
            reads.push(read(graph, (slots, uses), inputs, id)?);
        }
        let mut outputs = Vec::with_capacity(segment.outputs.len());
        for ((&id, shape), recycler) in segment.outputs.iter().zip(&*shapes).zip(&self.recyclers) {
            let Use { by_segment, is_result, output, .. } = uses[id.index()];
            let mut stays = by_segment || (is_result && pass.request.on_device);
            if let Some((targets, index)) = pass.targets.as_mut().zip(output) {
                // A later stage could still send the run to the general program, which would need the target.
                if let Some(target) =
                    is_last.then(|| targets.take(index as usize, graph[id].dtype, shape)).transpose()?.flatten()
                {
                    outputs.push(target);
                    continue;
                }
                stays |= targets.is_on_device(index as usize);
            }
            let (dtype, is_callers) = (graph[id].dtype, is_result && pass.targets.is_some());
            outputs.push(match pass.remote {
                Some(remote) if stays => remote.allocate(dtype, shape)?,
                remote => match remote.filter(|_| is_callers).and_then(|remote| remote.landing(dtype, shape)) {
                    Some(pinned) => pinned,
                    None => Tensor::recycled(dtype, shape, recycler)?,
                },
            });
        }
        let call = Call { sizes, key, inputs: &reads, outputs: &mut outputs, tune: pass.request.tune };
        match &mut pass.profile {
            Some((runs, times)) => times.extend(self.runner.profile(call, *runs)?),
            None => self.runner.run(call)?,
        }
        Ok(outputs)
    }
}

impl Values {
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

    fn run_on_host(
        &mut self,
        graph: &Graph,
        node: &Node,
        bodies: &mut [Frame],
        inputs: &[&Tensor],
        pass: &mut Pass,
    ) -> Result<Vec<Tensor>> {
        let (start, is_loop) = (pass.profile.is_some().then(Instant::now), matches!(node.op, Op::While { .. }));
        let fetch = |(index, id): (usize, ValueId)| {
            let tensor = read(graph, (&self.slots, &self.uses), inputs, id)?;
            let Some(remote) = pass.remote else { return Ok(Cow::Borrowed(tensor)) };
            // What a loop reads on one side only crosses once, and not on every trip.
            let (by_host, by_segment) = match index.checked_sub(1).zip(bodies.first()) {
                None => (true, false),
                Some((argument, body)) => {
                    let inner = body.use_of_input(argument).filter(|_| is_loop).unwrap_or_default();
                    (inner.by_host, inner.by_segment)
                }
            };
            match (tensor.device_memory().is_some(), by_host, by_segment) {
                (true, true, false) => download(remote, tensor).map(Cow::Owned),
                // An empty tensor may carry a list, which a copy would lose.
                (false, false, true) if !tensor.is_empty() => upload(remote, tensor).map(Cow::Owned),
                _ => Ok(Cow::Borrowed(tensor)),
            }
        };
        let fetched = node.reads().enumerate().map(fetch).collect::<Result<Vec<_>>>()?;
        let reads: Vec<&Tensor> = fetched.iter().map(|tensor| &**tensor).collect();
        let mut nested = Trips::default();
        let outputs = if bodies.is_empty() {
            scull_reference::evaluate(graph, node, &reads, &mut self.sizes)?
        } else {
            let (request, remote) = (Request { on_device: true, ..pass.request }, pass.remote);
            let runs = pass.profile.as_ref().map(|&(runs, _)| runs);
            let mut run_body = |body: usize, inputs: &[&Tensor]| {
                let (mut trip, started) = (Vec::new(), runs.map(|_| Instant::now()));
                let profile = runs.map(|runs| (runs, &mut trip));
                let mut results = bodies[body].run(inputs, &mut Pass { request, remote, profile, targets: None })?;
                if let Some(started) = started {
                    nested.add(trip, started.elapsed());
                }
                for (index, result) in results.iter_mut().enumerate() {
                    let is_needed = result.device_memory().is_some() && host_reads_result(&node.op, index);
                    if let Some(remote) = remote.filter(|_| is_needed) {
                        *result = download(remote, result)?;
                    }
                }
                Ok(results)
            };
            scull_reference::control_flow(graph, node, &reads, &mut self.sizes, &mut run_body)?
        };
        if let Some(((_, times), start)) = pass.profile.as_mut().zip(start) {
            let (name, origin) = (format!("{} on the host", node.op.name()), node.origin.to_string());
            let time = start.elapsed().saturating_sub(nested.elapsed);
            times.push(StepTime { name, origin, time, work: Work::default(), trips: 1 });
            times.append(&mut nested.steps);
        }
        if node.op.is_host_step() {
            self.evaluated_for = None;
            self.sizes.evaluate(&graph.dims)?;
        }
        Ok(outputs)
    }
}

/// Whether the host reads this result of an operator's body: a loop's condition, or a value that it collects.
fn host_reads_result(op: &Op, index: usize) -> bool {
    matches!(op, Op::While { outputs, collected, .. } if index == 0 || index > outputs.len() - collected)
}

fn read<'a>(
    graph: &'a Graph,
    (slots, uses): (&'a [Option<Tensor>], &[Use]),
    inputs: &[&'a Tensor],
    value: ValueId,
) -> Result<&'a Tensor> {
    let input = uses[value.index()].input.map(|index| inputs[index as usize]);
    let tensor = input.or(slots[value.index()].as_ref()).or(graph[value].constant.as_ref());
    tensor.ok_or_else(|| error!(Model, "a tensor is read before it is computed"))
}

/// Establishes what [`Call::sizes`] promises.
fn validate(segment: &Segment, sizes: &Sizes) -> Result<()> {
    let defined = segment.dims.iter().all(|&dim| sizes.try_get(dim).is_some());
    ensure!(defined, Input, "the input shapes make a tensor's size undefined or too large");
    segment.shapes.iter().try_for_each(|(dtype, shape)| Tensor::byte_size(*dtype, &sizes.shape(shape)?).map(drop))
}
