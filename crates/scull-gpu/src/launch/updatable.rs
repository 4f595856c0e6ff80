//! Graphs that serve shapes at first sight: the host gives a node its kernel, grid and arguments in less time than a launch takes.
//!
//! Tasks are taken in chunks, so that the device runs one while the host updates the next. An update cannot change a cluster, so
//! a chunk has a graph for each combination of clusters that has come up.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use scull_device::{Graph, KernelLaunch, Priority, Stream};
use scull_ir::{Result, error};

use super::graphs::GRAPH_TASKS;
use super::{Binder, Gpu, Launch, NODE_BYTES, Resident, queue_all};
use crate::OnDevice;

const CHUNK_TASKS: usize = 16;
/// Until this run without a shape's own graph, the shapes may be all the same.
const FIRST_RUN: u64 = 4;
/// A graph that so many runs have not used gives way to a new one.
const IDLE_RUNS: u64 = 512;

/// A chunk's place, and the cluster of each launch.
type Key = (usize, Vec<Option<[u32; 3]>>);

type Captured = Vec<(Key, Graph)>;

struct Chunk {
    graph: Graph,
    last_run: u64,
}

pub struct UpdatableGraphs {
    job: Option<JoinHandle<Result<Captured>>>,
    chunks: HashMap<Key, Chunk>,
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
        self.chunks.values().filter(|chunk| chunk.last_run == self.runs).count()
    }

    /// Queues each task's first choice. If it `may_stall` the device, it starts to make the graphs that it lacked.
    ///
    /// # Safety
    /// As for [`Launch::queue`].
    pub unsafe fn queue(&mut self, binder: &Binder, stream: &Stream, may_stall: bool) -> Result<()> {
        self.catch_up();
        self.runs += 1;
        let mut missing = Vec::new();
        for (place, tasks) in binder.resident.plan.tasks.chunks(CHUNK_TASKS).enumerate() {
            let needed = tasks.iter().filter(|task| task.is_needed(binder.scope));
            let launches =
                needed.map(|task| binder.own(task, binder.first_choice(task))).collect::<Result<Vec<_>>>()?;
            let kernels = kernels(&launches);
            let key =
                kernels.as_ref().map(|kernels| (place, kernels.iter().map(|(_, config, _)| config.cluster).collect()));
            if let Some((chunk, kernels)) = key.as_ref().and_then(|key| self.chunks.get_mut(key)).zip(kernels) {
                chunk.last_run = self.runs;
                // SAFETY: passed on to the caller, since the graph then has these very launches.
                unsafe { chunk.graph.update(&kernels).and_then(|()| chunk.graph.launch(stream)) }.on_device()?;
            } else {
                // SAFETY: passed on to the caller.
                unsafe { queue_all(&launches, stream) }?;
                missing.extend(key.map(|key| (key, launches)));
            }
        }
        if may_stall && self.runs >= FIRST_RUN && self.job.is_none() {
            self.start_job(&binder.resident.gpu, missing);
        }
        Ok(())
    }

    fn catch_up(&mut self) {
        let Some(job) = self.job.take_if(|job| job.is_finished()) else { return };
        match job.join().unwrap_or_else(|_| Err(error!(Device, "the capture panicked"))) {
            Ok(graphs) => {
                self.chunks.extend(graphs.into_iter().map(|(key, graph)| (key, Chunk { graph, last_run: self.runs })));
            }
            Err(error) => {
                tracing::warn!("new shapes launch their kernels one by one: {error}");
                self.most_chunks = 0;
            }
        }
    }

    fn start_job(&mut self, gpu: &Arc<Gpu>, mut missing: Vec<(Key, Vec<Launch>)>) {
        if self.chunks.len() + missing.len() > self.most_chunks {
            self.chunks.retain(|_, chunk| self.runs - chunk.last_run < IDLE_RUNS);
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
