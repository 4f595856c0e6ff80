//! Makes a CUDA graph for a shape that repeats, with or without tuning, on a thread of its own.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use scull_device::{DeviceBuffer, Graph, Priority, Stream};
use scull_ir::{Result, Sizes, error};

use crate::OnDevice;
use crate::executable::{COMPILER_STACK, Loaded};
use crate::launch::{Binder, Launch, Layout, queue_all};
use crate::size::Scope;
use crate::tuner::{Named, Pick, Search};

/// One shape in one caller's arena.
pub struct Placement {
    pub loaded: Loaded,
    pub sizes: Sizes,
    pub layout: Layout,
    pub addresses: Vec<u64>,
    pub counters: u64,
    pub fault: u64,
}

/// A task's launches, and the name of what was picked for it.
pub struct Bound {
    pub task: usize,
    pub name: String,
    pub launches: Vec<Launch>,
}

pub struct Promoted {
    pub graph: Graph,
    /// Keeps the graph's library plans alive.
    pub tasks: Vec<Bound>,
    pub workspace: Option<DeviceBuffer>,
}

pub fn capture(stream: &Stream, queue: impl FnOnce() -> Result<()>) -> Result<Graph> {
    let mut queued = Ok(());
    let graph = stream.capture(|| {
        queued = queue();
        Ok(())
    });
    queued.and(graph.on_device())
}

impl Placement {
    pub fn binder(&self) -> Binder<'_> {
        let Self { loaded, sizes, addresses, counters, fault, .. } = self;
        Binder { resident: loaded, scope: Scope::new(sizes), addresses, counters: *counters, fault: *fault }
    }

    /// Touches none of the caller's memory, which may even be freed meanwhile.
    pub fn promote(&self, tune: bool, cancelled: &(dyn Fn() -> bool + Sync)) -> Result<Promoted> {
        let picks = if tune { self.with_search(cancelled, |search| search.run())? } else { HashMap::new() };
        self.promote_with(picks)
    }

    pub fn with_search<T>(
        &self,
        cancelled: &(dyn Fn() -> bool + Sync),
        work: impl FnOnce(&mut Search) -> Result<T>,
    ) -> Result<T> {
        let device = &self.loaded.gpu.device;
        let (arena, stream) =
            (device.alloc(self.layout.bytes).on_device()?, device.stream(Priority::Normal).on_device()?);
        // SAFETY: the arena outlives the wait. This byte makes a small, normal number in every float type.
        unsafe { stream.fill(arena.address(), 0x2b, arena.bytes()) }.and(stream.synchronize()).on_device()?;
        let addresses = self.layout.addresses(&self.loaded, arena.address());
        // SAFETY: the arena is private and outlives the search. No tunable task uses the counters or the fault report.
        work(&mut unsafe { Search::new(Binder { addresses: &addresses, ..self.binder() }, cancelled) }?)
    }

    /// Tasks without a pick get their first choice.
    pub fn promote_with(&self, mut picks: HashMap<usize, Named>) -> Result<Promoted> {
        let (binder, device) = (self.binder(), &self.loaded.gpu.device);
        let workspace_bytes = picks.values().map(|(_, pick)| pick.workspace_bytes()).max().filter(|&bytes| bytes > 0);
        let workspace = workspace_bytes.map(|bytes| device.alloc(bytes)).transpose().on_device()?;
        let mut tasks = Vec::new();
        for (index, task) in binder.tasks() {
            let first = binder.first_choice(task);
            let (name, pick) = picks.remove(&index).unwrap_or_else(|| (task.name_of(first), Pick::Own(first)));
            let launches = pick.launches(&binder, task, workspace.as_ref().map_or(0, DeviceBuffer::address))?;
            tasks.push(Bound { task: index, name, launches });
        }
        let stream = device.stream(Priority::Normal).on_device()?;
        // SAFETY: a capture runs nothing.
        let graph =
            capture(&stream, || tasks.iter().try_for_each(|bound| unsafe { queue_all(&bound.launches, &stream) }))?;
        graph.upload(&stream).and(stream.synchronize()).on_device()?;
        Ok(Promoted { graph, tasks, workspace })
    }
}

/// A promotion in progress. Dropping it cancels it and waits, so that no thread is in the driver when a process ends.
pub struct Job {
    pub placement: Arc<Placement>,
    cancelled: Arc<AtomicBool>,
    thread: Option<JoinHandle<Result<Promoted>>>,
}

impl Job {
    pub fn start(placement: &Arc<Placement>, tune: bool) -> Result<Self> {
        let cancelled = Arc::new(AtomicBool::new(false));
        let (shared, flag) = (placement.clone(), cancelled.clone());
        let builder = thread::Builder::new().name("scull-promote".into()).stack_size(COMPILER_STACK);
        let thread = builder.spawn(move || shared.promote(tune, &|| flag.load(Ordering::Relaxed)));
        let thread = thread.map_err(|error| error!(Memory, "no thread could be started: {error}"))?;
        Ok(Self { placement: placement.clone(), cancelled, thread: Some(thread) })
    }

    /// Asks the job to end soon, without waiting for it.
    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    pub fn is_finished(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    pub fn join(mut self) -> Result<Promoted> {
        self.thread
            .take()
            .and_then(|thread| thread.join().ok())
            .unwrap_or_else(|| Err(error!(Device, "the promotion panicked")))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.cancel();
        _ = self.thread.take().map(JoinHandle::join);
    }
}
