//! A repeated shape's launches and graphs.
//!
//! A graph freezes addresses, while tensors that are read or written in place may lie anywhere. So the tasks that touch
//! those stay *loose*: they are bound and queued one by one, between graphs of the others. A set of addresses that
//! keeps coming back, as in a loop, gets one graph of all the tasks.

use std::ops::Range;

use scull_device::{DeviceBuffer, Graph, Stream};
use scull_ir::Result;

use super::{Binder, Launch, Pick, queue_all};
use crate::OnDevice;
use crate::memory::Queue;

/// What the driver holds on the host for a node, as measured.
pub const NODE_BYTES: usize = 6 << 10;
/// Fewer tasks than this are queued as quickly without a graph.
pub(super) const GRAPH_TASKS: usize = 3;
/// The sets of addresses that a shape remembers, and the run at which one is worth a capture on the caller's thread.
const ADDRESS_SETS: usize = 6;
const CAPTURE_AT: u32 = 8;

/// A task, what was picked for it, and its launches.
pub struct Bound {
    pub task: usize,
    pub name: String,
    pub pick: Pick,
    pub is_loose: bool,
    /// Empty until it is bound.
    pub launches: Vec<Launch>,
}

pub struct Promoted {
    /// Keeps the graphs' library plans alive.
    pub tasks: Vec<Bound>,
    pub workspace: Option<DeviceBuffer>,
    /// Each with the positions in `tasks` that it covers.
    graphs: Vec<(Range<usize>, Graph)>,
    /// Whether sets of addresses may get graphs.
    captures: bool,
    /// The most recent first, to which the loose tasks are bound if `is_bound`.
    address_sets: Vec<AddressSet>,
    is_bound: bool,
    is_all_own: bool,
}

struct AddressSet {
    addresses: Vec<u64>,
    runs: u32,
    graph: Option<Graph>,
}

pub fn capture(stream: &Stream, queue: impl FnOnce() -> Result<()>) -> Result<Graph> {
    let mut queued = Ok(());
    let graph = stream.capture(|| {
        queued = queue();
        Ok(())
    });
    queued.and(graph.on_device())
}

impl Promoted {
    /// With no graphs, and nothing bound yet.
    pub fn new(tasks: Vec<Bound>, workspace: Option<DeviceBuffer>) -> Self {
        let is_all_own = tasks.iter().all(|bound| matches!(bound.pick, Pick::Own(_)));
        Self {
            is_all_own,
            tasks,
            workspace,
            graphs: Vec::new(),
            captures: false,
            address_sets: Vec::new(),
            is_bound: false,
        }
    }

    /// The most graphs that any one task is in.
    pub fn graph_count(&self) -> usize {
        usize::from(!self.graphs.is_empty()) + self.address_sets.iter().filter(|set| set.graph.is_some()).count()
    }

    /// Makes graphs of the tasks that are not loose.
    pub fn capture(&mut self, binder: &Binder, stream: &Stream) -> Result<()> {
        let runs = self.tasks.chunk_by(|a, b| a.is_loose == b.is_loose);
        let lengths: Vec<_> = runs.map(|run| (run.len(), run[0].is_loose)).collect();
        let mut end = 0;
        for (length, is_loose) in lengths {
            let range = end..end + length;
            end = range.end;
            if !is_loose && length >= GRAPH_TASKS.min(self.tasks.len()) {
                let graph = self.graph_of(range.clone(), binder, stream)?;
                graph.upload(stream).on_device()?;
                self.graphs.push((range, graph));
            }
        }
        let tasks = &binder.resident.plan.tasks;
        self.captures = self.tasks.len() > 1 && self.tasks.iter().all(|bound| !tasks[bound.task].needs_handle());
        stream.synchronize().on_device()
    }

    fn graph_of(&mut self, range: Range<usize>, binder: &Binder, stream: &Stream) -> Result<Graph> {
        range.clone().try_for_each(|position| self.bind(position, binder).map(drop))?;
        // SAFETY: a capture runs nothing.
        let queue = |bound: &Bound| unsafe { queue_all(&bound.launches, stream) };
        capture(stream, || self.tasks[range].iter().try_for_each(queue))
    }

    pub fn bind(&mut self, position: usize, binder: &Binder) -> Result<&[Launch]> {
        let (bound, binder) = (&mut self.tasks[position], &Binder { is_in_order: self.is_all_own, ..*binder });
        if bound.launches.is_empty() {
            let workspace = self.workspace.as_ref().map_or(0, DeviceBuffer::address);
            bound.launches = bound.pick.launches(binder, &binder.resident.plan.tasks[bound.task], workspace)?;
        }
        Ok(&bound.launches)
    }

    /// Brings a set of addresses to the front.
    fn turn_to(&mut self, addresses: &[u64]) -> &mut AddressSet {
        let position = self.address_sets.iter().position(|set| set.addresses == addresses);
        self.is_bound &= position == Some(0);
        match position {
            Some(position) => self.address_sets[..=position].rotate_right(1),
            None => {
                self.address_sets.truncate(ADDRESS_SETS - 1);
                self.address_sets.insert(0, AddressSet { addresses: addresses.to_vec(), runs: 0, graph: None });
            }
        }
        &mut self.address_sets[0]
    }

    /// Queues every task. `in_place` has those of the binder's addresses that vary, and `private` is a stream to
    /// capture on.
    ///
    /// # Safety
    /// As for [`Launch::queue`], which holds for `self` too.
    pub unsafe fn queue(
        &mut self,
        (binder, in_place): (&Binder, &[u64]),
        queue: &mut Queue,
        private: &Stream,
    ) -> Result<()> {
        let set = self.turn_to(in_place);
        set.runs = set.runs.saturating_add(1);
        let is_due = set.runs == CAPTURE_AT && !in_place.is_empty();
        if set.graph.is_none() && !std::mem::replace(&mut self.is_bound, true) {
            for bound in self.tasks.iter_mut().filter(|bound| bound.is_loose) {
                let launches = std::mem::take(&mut bound.launches);
                // A kernel's arguments are copied when it is queued, but a library's call may own memory.
                if binder.resident.plan.tasks[bound.task].needs_handle() {
                    queue.retire(launches);
                }
            }
        }
        if is_due && self.captures {
            let graph = self.graph_of(0..self.tasks.len(), binder, private);
            let graph = graph.inspect_err(|error| tracing::warn!("a repeated shape keeps its launches: {error}"));
            self.address_sets[0].graph = graph.ok();
        }
        let stream = &*queue.stream;
        // SAFETY: passed on to the caller, here and below.
        let launch = |graph: &Graph| unsafe { graph.launch(stream) }.on_device();
        if let Some(graph) = &self.address_sets[0].graph {
            return launch(graph);
        }
        let (mut position, mut graphs) = (0, 0);
        while position < self.tasks.len() {
            if let Some((range, graph)) = self.graphs.get(graphs).filter(|(range, _)| range.start == position) {
                launch(graph)?;
                (position, graphs) = (range.end, graphs + 1);
                continue;
            }
            // SAFETY: as above.
            unsafe { queue_all(self.bind(position, binder)?, stream) }?;
            position += 1;
        }
        Ok(())
    }
}
