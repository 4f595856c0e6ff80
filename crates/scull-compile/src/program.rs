//! A compiled graph: static segments on a backend, joined by steps that the host runs.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use scull_ir::{DType, Dim, Graph, Node, Result, ValueId};

use crate::backend::{Backend, Executable, Pieces};
use crate::passes::{Optimised, optimise_for};
use crate::schedule::{self, Narrowed, Schedule, Step};
use crate::storage::Storage;

/// Immutable, and cheap to clone.
#[derive(Clone)]
pub struct Program(pub(crate) Arc<Loaded>);

pub(crate) struct Loaded {
    /// As in [`Optimised`].
    pub usual: Arc<Compiled>,
    pub general: Option<Arc<Compiled>>,
    pub executable: Box<dyn Executable>,
    /// As in [`Offer`](crate::backend::Offer), if the items are independent.
    pub pieces: Option<Pieces>,
    summary: Summary,
}

/// One graph: the model's own, or the body of a branch or loop.
pub(crate) struct Compiled {
    /// Holds only the constants that host steps or outputs need.
    pub graph: Graph,
    pub stages: Vec<Stage>,
    /// Per stage, the values that nothing reads afterwards.
    pub expiring: Vec<Vec<ValueId>>,
}

pub(crate) enum Stage {
    Segment(Segment),
    /// Control flow, a size read from data, or a node that the backend refused.
    Host {
        node: usize,
        bodies: Vec<Arc<Compiled>>,
    },
}

pub(crate) struct Segment {
    /// Its place among the schedules that the backend loaded.
    pub index: usize,
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
    /// All that the backend may evaluate.
    pub dims: Vec<Dim>,
    /// The sizes whose values decide those of `dims`.
    pub key: Vec<Dim>,
    /// Every distinct type and shape that a step touches.
    pub shapes: Vec<(DType, Vec<Dim>)>,
    /// Its steps, where [`Pieces`] needs their arithmetic.
    pub steps: Vec<Step>,
}

/// What compilation made of a graph, nested graphs included.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub segments: usize,
    /// The name of every step, in order.
    pub steps: Vec<String>,
    pub fallbacks: Vec<Fallback>,
    pub weight_bytes: usize,
    /// Whether each item of the outputs' first axis depends on that item of the inputs alone.
    pub has_independent_items: bool,
}

/// A node that runs in the reference interpreter.
#[derive(Clone, Debug)]
pub struct Fallback {
    /// The model's node.
    pub origin: String,
    /// Why the device has no kernel for it.
    pub reason: String,
}

impl Program {
    /// Optimises a graph and loads it.
    pub fn compile(graph: Graph, backend: &dyn Backend) -> Result<Self> {
        Self::load(optimise_for(graph, backend)?, backend)
    }

    pub fn load(Optimised { usual, general }: Optimised, backend: &dyn Backend) -> Result<Self> {
        let (schedules, narrowed, summary) = Default::default();
        let mut scheduler = Scheduler { backend, schedules, narrowed, summary };
        tracing::trace!("the optimised graph:\n{usual}");
        let has_independent_items = crate::batch::has_independent_items(&usual);
        let pieces = backend.offer().pieces.filter(|_| has_independent_items);
        let mut usual = scheduler.add_whole(usual)?;
        for stage in usual.stages.iter_mut().filter(|_| pieces.is_some()) {
            if let Stage::Segment(segment) = stage {
                segment.steps.clone_from(&scheduler.schedules[segment.index].steps);
            }
        }
        let summary = std::mem::take(&mut scheduler.summary);
        let general = general.map(|graph| scheduler.add_whole(graph)).transpose()?;
        drop(scheduler.narrowed);
        let executable = backend.load(scheduler.schedules)?;
        let summary = Summary { weight_bytes: executable.weight_bytes(), has_independent_items, ..summary };
        Ok(Self(Arc::new(Loaded {
            usual: Arc::new(usual),
            general: general.map(Arc::new),
            executable,
            pieces,
            summary,
        })))
    }

    /// The sizes that the usual program's outermost segments speak of.
    pub fn dims(&self) -> &scull_ir::Dims {
        &self.0.usual.graph.dims
    }

    pub fn summary(&self) -> &Summary {
        &self.0.summary
    }
}

/// Gathers the schedules of all of a model's graphs, so that the backend sees which weights they share.
struct Scheduler<'a> {
    backend: &'a dyn Backend,
    schedules: Vec<Schedule>,
    narrowed: Narrowed,
    summary: Summary,
}

impl Scheduler<'_> {
    fn add_whole(&mut self, graph: Graph) -> Result<Compiled> {
        let storage = Storage::assign(&graph, self.backend.offer());
        self.add(graph, &storage)
    }

    fn add(&mut self, mut graph: Graph, storage: &Storage) -> Result<Compiled> {
        let runs = partition(&graph, self.backend, &mut self.summary);
        let mut last_stage = vec![0; graph.value_count()];
        for (stage, (nodes, _)) in runs.iter().enumerate() {
            graph.nodes()[nodes.clone()].iter().flat_map(Node::reads).for_each(|id| last_stage[id.index()] = stage);
        }
        graph.outputs.iter().for_each(|port| last_stage[port.value.index()] = usize::MAX);
        let mut kept: HashSet<ValueId> = graph.outputs.iter().map(|port| port.value).collect();
        let (mut stages, mut expiring) = (Vec::new(), Vec::new());
        for (stage, (nodes, on_host)) in runs.into_iter().enumerate() {
            let mut reads: BTreeSet<ValueId> = graph.nodes()[nodes.clone()].iter().flat_map(Node::reads).collect();
            reads.retain(|id| last_stage[id.index()] == stage);
            if on_host {
                let node = &graph.nodes()[nodes.start];
                kept.extend(node.reads());
                self.summary.steps.push(format!("{} on the host", node.op.name()));
                let bodies = graph.take_bodies(nodes.start).into_iter().zip(storage.of_bodies(nodes.start));
                let bodies =
                    bodies.map(|(body, storage)| self.add(body, storage).map(Arc::new)).collect::<Result<_>>()?;
                stages.push(Stage::Host { node: nodes.start, bodies });
            } else {
                let released: Vec<ValueId> = reads.iter().copied().filter(|id| !kept.contains(id)).collect();
                let escapes = |id: &ValueId| last_stage[id.index()] > stage;
                stages.push(Stage::Segment(self.add_segment((&mut graph, storage), nodes, escapes, &released)?));
            }
            expiring.push(reads.into_iter().collect());
        }
        Ok(Compiled { graph, stages, expiring })
    }

    /// `released` lists the values whose constant data the graph may give up, so that the backend holds the only copy.
    fn add_segment(
        &mut self,
        (graph, storage): (&mut Graph, &Storage),
        range: std::ops::Range<usize>,
        escapes: impl Fn(&ValueId) -> bool,
        released: &[ValueId],
    ) -> Result<Segment> {
        let mut table = std::mem::take(&mut graph.dims);
        let nodes = &graph.nodes()[range.clone()];
        let is_outside = |&id: &ValueId| {
            graph[id].constant.is_none() && graph[id].producer.is_none_or(|node| !range.contains(&node))
        };
        let inputs: BTreeSet<ValueId> = nodes.iter().flat_map(Node::reads).filter(is_outside).collect();
        let inputs: Vec<ValueId> = inputs.into_iter().collect();
        let outputs: Vec<ValueId> = nodes.iter().map(|node| node.outputs[0]).filter(escapes).collect();
        let storage = (storage, &mut self.narrowed);
        let schedule = schedule::build(graph, &mut table, nodes, (&inputs, &outputs), storage)?;
        graph.dims = table;
        released.iter().for_each(|&value| drop(graph.release(value)));

        let dims = schedule.dims();
        let key = graph.dims.determinants(&dims);
        let shapes: BTreeSet<_> =
            schedule.steps.iter().flat_map(Step::views).map(|view| (view.dtype, view.shape.clone())).collect();
        self.summary.segments += 1;
        self.summary.steps.extend(schedule.steps.iter().map(Step::name));
        let index = self.schedules.len();
        self.schedules.push(schedule);
        Ok(Segment { steps: Vec::new(), index, inputs, outputs, dims, key, shapes: shapes.into_iter().collect() })
    }
}

/// Cuts the nodes into runs for the backend and single nodes for the host, which are marked true.
fn partition(graph: &Graph, backend: &dyn Backend, summary: &mut Summary) -> Vec<(std::ops::Range<usize>, bool)> {
    let mut runs: Vec<(std::ops::Range<usize>, bool)> = Vec::new();
    for (index, node) in graph.nodes().iter().enumerate() {
        let needs_kernel = !node.op.is_host_step() && !schedule::is_free(&node.op);
        let refusal = needs_kernel.then(|| backend.refusal(graph, node)).flatten();
        let on_host = node.op.is_host_step() || refusal.is_some();
        summary.fallbacks.extend(refusal.map(|reason| Fallback { origin: node.origin.to_string(), reason }));
        match runs.last_mut() {
            Some((nodes, false)) if !on_host => nodes.end = index + 1,
            _ => runs.push((index..index + 1, on_host)),
        }
    }
    runs
}
