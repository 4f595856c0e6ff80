//! Graphs that serve shapes at first sight: the host gives a node its kernel, grid and arguments in less time than a launch takes.
//!
//! Tasks are taken in chunks, which a few threads bind and update while the caller sends the inputs and launches the earlier ones.
//! An update cannot change a cluster, so a chunk has a graph for each combination of clusters that has come up.

use std::collections::HashMap;
use std::num::NonZero;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};

use scull_device::{Graph, KernelLaunch, Priority, Stream};
use scull_ir::fork::Lazy;
use scull_ir::{Result, error};
use scull_threads::Pool;

use super::graphs::GRAPH_TASKS;
use super::{Binder, Gpu, Launch, NODE_BYTES, Resident, queue_all};
use crate::{OnDevice, lock};

const CHUNK_TASKS: usize = 12;
/// A graph that so many runs have not used gives way to a new one.
const IDLE_RUNS: u64 = 512;

/// The caller is one of its threads.
static BINDERS: Lazy<Pool> = Lazy::new(|| {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    Pool::new((cores / 4).clamp(1, 4), "scull-bind", || ())
});

/// A chunk's place, and the cluster of each launch.
type Key = (usize, Vec<Option<[u32; 3]>>);

type Captured = Vec<(Key, Graph)>;

struct Chunk {
    graph: Graph,
    last_run: u64,
}

/// A chunk's launches for one shape.
enum Prepared<'a> {
    Updated(&'a Mutex<Chunk>),
    /// With a key if a graph could serve them.
    Loose(Vec<Launch>, Option<Key>),
}

pub struct UpdatableGraphs {
    job: Option<JoinHandle<Result<Captured>>>,
    chunks: HashMap<Key, Mutex<Chunk>>,
    runs: u64,
    /// Zero where it does not suit.
    most_chunks: usize,
}

fn kernels(launches: &[Launch]) -> Option<Vec<KernelLaunch<'_>>> {
    fn parts(launch: &Launch) -> Option<KernelLaunch<'_>> {
        let Launch::Kernel { function, config, arguments } = launch else { return None };
        (config.grid[0] > 0 && config.window.is_none()).then_some((function, config, arguments))
    }
    launches.iter().map(parts).collect::<Option<_>>().filter(|_| launches.len() >= GRAPH_TASKS)
}

impl UpdatableGraphs {
    pub fn new(Resident { gpu, plan, .. }: &Resident) -> Self {
        // Before kernels overlap, launches keep up with them.
        let suits = gpu.target.overlaps_kernels()
            && plan.tasks.len() > CHUNK_TASKS
            && !plan.tasks.iter().any(|task| task.needs_handle());
        let bytes = if suits { gpu.options.shape_cache_mib.saturating_mul(1 << 20) } else { 0 };
        Self { job: None, chunks: HashMap::new(), runs: 0, most_chunks: bytes / (NODE_BYTES * CHUNK_TASKS) }
    }

    pub fn can_serve(&self) -> bool {
        self.most_chunks > 0
    }

    /// Waits for the graphs that are being made, and counts those that the latest run used.
    #[cfg(test)]
    pub fn settle(&self) -> usize {
        while self.job.as_ref().is_some_and(|job| !job.is_finished()) {
            thread::yield_now();
        }
        self.chunks.values().filter(|chunk| lock(chunk).last_run == self.runs).count()
    }

    /// Calls `upload`, and then queues each task's first choice. If it `may_capture`, which stalls the device, it starts to make the graphs that
    /// it lacked.
    ///
    /// # Safety
    /// As for [`Launch::queue`].
    pub unsafe fn queue(
        &mut self,
        (binder, stream): (&Binder, &Stream),
        upload: &mut (dyn FnMut() -> Result<()> + Send),
        may_capture: bool,
    ) -> Result<()> {
        self.catch_up();
        self.runs += 1;
        let slots = Vec::from_iter(binder.resident.plan.tasks.chunks(CHUNK_TASKS).map(|_| OnceLock::new()));
        let (next, upload, outcome) = (AtomicUsize::new(0), Mutex::new(upload), OnceLock::new());
        let prepare_next = || {
            let place = next.fetch_add(1, Relaxed);
            let prepare = || catch_unwind(AssertUnwindSafe(|| self.prepare(binder, place)));
            slots
                .get(place)
                .map(|slot| slot.get_or_init(|| prepare().unwrap_or_else(|_| Err(error!(Device, "binding panicked")))))
        };
        let launch_all = || {
            lock(&upload)()?;
            slots.iter().try_for_each(|slot| {
                while slot.get().is_none() {
                    _ = prepare_next().ok_or_else(std::hint::spin_loop);
                }
                // SAFETY: passed on to the caller, since a graph then has these very launches.
                unsafe {
                    match slot.wait().as_ref().map_err(Clone::clone)? {
                        Prepared::Updated(chunk) => lock(chunk).graph.launch(stream).on_device(),
                        Prepared::Loose(launches, _) => queue_all(launches, stream),
                    }
                }
            })
        };
        BINDERS.run(BINDERS.threads(), &|_, thread| {
            let _context = binder.resident.gpu.device.enter();
            if thread == 0 { _ = outcome.get_or_init(launch_all) } else { while prepare_next().is_some() {} }
        });
        // The others may have taken the caller's part too.
        outcome.get_or_init(launch_all).clone()?;
        let missing = slots.into_iter().filter_map(|slot| match slot.into_inner()? {
            Ok(Prepared::Loose(launches, key)) => Some((key?, launches)),
            _ => None,
        });
        let missing = missing.collect();
        if may_capture && self.job.is_none() {
            self.start_job(&binder.resident.gpu, missing);
        }
        Ok(())
    }

    fn prepare(&self, binder: &Binder, place: usize) -> Result<Prepared<'_>> {
        let tasks = binder.resident.plan.tasks[place * CHUNK_TASKS..].iter().take(CHUNK_TASKS);
        let needed = tasks.filter(|task| task.is_needed(binder.scope));
        let launches = needed.map(|task| binder.own(task, binder.first_choice(task))).collect::<Result<Vec<_>>>()?;
        let Some(kernels) = kernels(&launches) else { return Ok(Prepared::Loose(launches, None)) };
        let key = (place, kernels.iter().map(|(_, config, _)| config.cluster).collect());
        let Some(shared) = self.chunks.get(&key) else { return Ok(Prepared::Loose(launches, Some(key))) };
        let mut chunk = lock(shared);
        chunk.last_run = self.runs;
        // SAFETY: the binder laid out each kernel's parameter, and the key has one entry for each node.
        unsafe { chunk.graph.update(&kernels) }.on_device().map(|()| Prepared::Updated(shared))
    }

    fn catch_up(&mut self) {
        let Some(job) = self.job.take_if(|job| job.is_finished()) else { return };
        match job.join().unwrap_or_else(|_| Err(error!(Device, "the capture panicked"))) {
            Ok(graphs) => {
                self.chunks
                    .extend(graphs.into_iter().map(|(key, graph)| (key, Chunk { graph, last_run: self.runs }.into())));
            }
            Err(error) => {
                tracing::warn!("new shapes launch their kernels one by one: {error}");
                self.most_chunks = 0;
            }
        }
    }

    fn start_job(&mut self, gpu: &Arc<Gpu>, mut missing: Vec<(Key, Vec<Launch>)>) {
        if self.chunks.len() + missing.len() > self.most_chunks {
            self.chunks.retain(|_, chunk| self.runs - lock(chunk).last_run < IDLE_RUNS);
        }
        missing.truncate(self.most_chunks.saturating_sub(self.chunks.len()));
        if !missing.is_empty() {
            let gpu = gpu.clone();
            self.job = thread::Builder::new().name("scull-capture".into()).spawn(move || capture(&gpu, missing)).ok();
        }
    }
}

impl Drop for UpdatableGraphs {
    fn drop(&mut self) {
        _ = self.job.take().map(JoinHandle::join);
    }
}

fn capture(gpu: &Gpu, missing: Vec<(Key, Vec<Launch>)>) -> Result<Captured> {
    let (stream, mut graphs) = (gpu.device.stream(Priority::Normal).on_device()?, Vec::new());
    for (key, launches) in missing {
        // SAFETY: the binder laid out each kernel's parameter.
        let graph = unsafe { stream.capture_updatable(&kernels(&launches).unwrap_or_default()) }.on_device()?;
        graph.upload(&stream).on_device()?;
        graphs.push((key, graph));
    }
    stream.synchronize().on_device().map(|()| graphs)
}
