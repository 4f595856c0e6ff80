//! Makes CUDA graphs for a shape that repeats, with or without tuning, on a thread of its own.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use scull_compile::arena::{Packing, Replanner};
use scull_device::{AccessWindow, Priority};
use scull_ir::{Result, error};

use super::search::{Search, Tuner};
use crate::OnDevice;
use crate::launch::{Binder, Borrowed, Bound, COMPILER_STACK, Handles, Named, Pick, Promoted, Resident};
use crate::memory::{Faults, Layout, Reporting};
use crate::plan::{Home, MOST_COUNTERS, Scope};

/// Each compilation takes a core and much memory from a process that is serving requests.
const BACKGROUND_THREADS: usize = 2;

/// One shape in one caller's arena.
#[derive(Clone)]
pub struct Placement {
    pub loaded: Arc<Resident>,
    pub tuner: Arc<Tuner>,
    /// The values of the plan's table.
    pub table: Vec<i64>,
    /// How many of the plan's tasks have results.
    pub launches: usize,
    pub packing: Packing,
    /// By buffer. Those in place have the arena's, which is aligned as theirs will be.
    pub addresses: Vec<u64>,
    /// The inputs and outputs whose addresses each call gives, in order.
    pub in_place: Vec<usize>,
    pub window: Option<AccessWindow>,
    pub counters: u64,
    pub fault: Reporting,
    pub handles: Arc<Handles>,
}

impl Placement {
    pub fn binder(&self) -> Binder<'_> {
        let Self { ref loaded, ref table, ref addresses, ref handles, counters, fault, window, .. } = *self;
        Binder {
            resident: loaded,
            scope: Scope::new(table),
            addresses,
            counters,
            fault,
            handles,
            window,
            is_in_order: false,
        }
    }

    /// Touches none of the caller's memory, which may even be freed meanwhile. Tuning compiles on up to `threads` cores.
    pub fn promote(&self, tune: bool, threads: usize, cancelled: &(dyn Fn() -> bool + Sync)) -> Result<Promoted> {
        if !tune {
            return self.promote_with(HashMap::new());
        }
        let picks = self.with_search(cancelled, |search| search.run(threads));
        scull_device::trim_heap();
        self.promote_with(picks?)
    }

    pub fn with_search<T>(
        &self,
        cancelled: &(dyn Fn() -> bool + Sync),
        work: impl FnOnce(&mut Search) -> Result<T>,
    ) -> Result<T> {
        let layout = Layout::new(&self.loaded.plan, self.binder().scope, &[], 0, (&mut Replanner::default(), 0))?;
        let device = &self.loaded.gpu.device;
        let arena = device.alloc_unpooled(layout.packing.arena_bytes).on_device()?;
        let stream = device.stream(Priority::Normal).on_device()?;
        let (counters, plan) = (device.alloc(4 * MOST_COUNTERS as usize).on_device()?, &self.loaded.plan);
        let addresses = layout.addresses(&self.loaded.constants, arena.address(), 0);
        // SAFETY: each range lies in one of the two buffers, which outlive the wait.
        let fill = || unsafe {
            // This byte makes a small, normal number in every float type.
            stream.fill(arena.address(), 0x2b, arena.bytes())?;
            // Ones are valid as tokens, masks and lengths.
            for (buffer, &address) in plan.buffers.iter().zip(&addresses) {
                if matches!(buffer.home, Home::Input(_)) && !buffer.dtype.is_float() {
                    let one = &1u64.to_le_bytes()[..buffer.dtype.size()];
                    stream.upload(address, &one.repeat(self.binder().scope.count(&buffer.elements)))?;
                }
            }
            stream.fill(counters.address(), 0, counters.bytes())
        };
        fill().and(stream.synchronize()).on_device()?;
        // What the candidates make of such data is no fault of the caller's.
        let faults = Faults::new(device)?;
        let (counters, fault) = (counters.address(), faults.add(plan));
        let binder = Binder { addresses: &addresses, window: None, counters, fault, ..self.binder() };
        // SAFETY: the arena, the counters and the fault record are private, and outlive the search.
        work(&mut unsafe { Search::new(binder, &self.tuner, cancelled) }?)
    }

    /// Tasks without a pick get their first choice.
    pub fn unbound(&self, mut picks: HashMap<usize, Named>) -> Result<Promoted> {
        let binder = self.binder();
        let workspace_bytes = picks.values().map(|(_, pick)| pick.workspace_bytes()).max().filter(|&bytes| bytes > 0);
        let workspace = workspace_bytes.map(|bytes| self.loaded.gpu.device.alloc(bytes)).transpose().on_device()?;
        let mut tasks = Vec::new();
        for (index, task) in binder.tasks() {
            let first = binder.first_choice(task);
            let (name, pick) = picks.remove(&index).unwrap_or_else(|| (task.name_of(first), Pick::Own(first)));
            let varies = |buffer| self.in_place.binary_search(buffer).is_ok();
            let is_loose = task.needs_handle() || self.loaded.plan.touched[index].iter().any(varies);
            tasks.push(Bound { task: index, name, pick, is_loose, launches: Vec::new() });
        }
        Ok(Promoted::new(tasks, workspace))
    }

    /// As `unbound`, with graphs.
    pub fn promote_with(&self, picks: HashMap<usize, Named>) -> Result<Promoted> {
        let (mut promoted, stream) = (self.unbound(picks)?, self.loaded.gpu.device.stream(Priority::Normal));
        promoted.capture(&self.binder(), &stream.on_device()?)?;
        Ok(promoted)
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
        // The caller may be using the handles that it lent.
        let handles = Arc::new(Handles::new(&placement.loaded.gpu.device, Borrowed::default()));
        let (shared, flag) = (Placement { handles, ..Placement::clone(placement) }, cancelled.clone());
        let builder = thread::Builder::new().name("scull-promote".into()).stack_size(COMPILER_STACK);
        let thread = builder.spawn(move || shared.promote(tune, BACKGROUND_THREADS, &|| flag.load(Ordering::Relaxed)));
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
