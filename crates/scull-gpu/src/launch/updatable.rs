//! Graphs that serve shapes at first sight, so that the host need not launch each kernel.
//!
//! A kernel on a second stream gives their nodes the new grids and arguments. It cannot change a node's function, cluster or
//! shared memory, so tasks are taken in chunks, and a chunk has a graph for each combination of those that has come up.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use scull_device::{Event, Function, Graph, LaunchConfig, PinnedBuffer, Priority, Stream};
use scull_ir::{Result, error};

use super::{Binder, COMPILER_STACK, Gpu, Launch, NODE_BYTES, Resident, queue_all};
use crate::OnDevice;
use crate::plan::{Argument, Kernel, SharedMemory, Source, Template};

const CHUNK_TASKS: usize = 8;
/// A record is a header and a kernel's arguments. Each thread of `update_nodes.cu` fetches as much as the header.
const HEADER_BYTES: usize = 16;
const RECORD_BYTES: usize = 1024;
/// Until this run without a shape's own graph, the shapes may be all the same.
const FIRST_RUN: u64 = 4;
/// A graph that so many runs have not used gives way to a new one.
const IDLE_RUNS: u64 = 512;

/// A chunk's place, and what cannot be updated in each of its launches.
type Key = (usize, Vec<(usize, u32, Option<[u32; 3]>)>);

struct Chunk {
    graph: Graph,
    nodes: Vec<u64>,
    last_run: u64,
}

/// What sends the updates.
struct Courier {
    function: Function,
    stream: Stream,
    records: PinnedBuffer,
    updated: Event,
    /// Reached when the latest run has no more use for the nodes.
    released: Event,
}

type Made = (Option<Courier>, Vec<(Key, Chunk)>);

#[derive(Default)]
pub struct UpdatableGraphs {
    job: Option<JoinHandle<Result<Made>>>,
    chunks: HashMap<Key, Chunk>,
    courier: Option<Courier>,
    runs: u64,
    /// How many nodes it may hold. None where it cannot work.
    most_nodes: usize,
}

pub fn update_source() -> Source {
    let mut kernel = Kernel::new(Template::UpdateNodes, (RECORD_BYTES / HEADER_BYTES) as i64);
    kernel.shared_memory(SharedMemory::default().region("Record", HEADER_BYTES as i64, kernel.threads));
    kernel.field("records", Argument::Long(0.into())).take_source(false)
}

fn parts(launch: &Launch) -> Option<(&Function, &LaunchConfig, &[u8])> {
    let Launch::Kernel { function, config, arguments } = launch else { return None };
    let fits = HEADER_BYTES + arguments.len() <= RECORD_BYTES && config.grid[0] > 0 && config.window.is_none();
    fits.then_some((function, config, arguments))
}

fn key(place: usize, launches: &[Launch]) -> Option<Key> {
    let fixed =
        |launch| parts(launch).map(|(function, config, _)| (function.identity(), config.shared_bytes, config.cluster));
    Some((place, launches.iter().map(fixed).collect::<Option<_>>()?)).filter(|_| launches.len() > 2)
}

impl UpdatableGraphs {
    pub fn new(Resident { gpu, plan, .. }: &Resident) -> Self {
        // Before kernels overlap, launches keep up with them.
        let works = gpu.target.overlaps_kernels() && gpu.target.has_cuda_12_4 && gpu.device.has_updatable_nodes();
        let suits = plan.tasks.len() > 2 * CHUNK_TASKS && !plan.tasks.iter().any(|task| task.needs_handle());
        let bytes = if works && suits && cfg!(target_os = "linux") { gpu.options.shape_cache_mib } else { 0 };
        let (job, chunks, courier) = Default::default();
        Self { job, chunks, courier, runs: 0, most_nodes: bytes.saturating_mul(1 << 20) / NODE_BYTES }
    }

    pub fn can_serve(&self) -> bool {
        self.most_nodes > 0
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
    /// As for [`Launch::queue`], which holds for `self` too.
    pub unsafe fn queue(&mut self, binder: &Binder, stream: &Stream, may_stall: bool) -> Result<()> {
        self.runs += 1;
        self.catch_up();
        let is_free = self.courier.as_ref().map(|courier| courier.released.is_reached()).transpose().on_device()?;
        let mut missing = Vec::new();
        // SAFETY: passed on to the caller.
        let queued = unsafe { self.queue_stages(binder, (stream, is_free == Some(true)), &mut missing) };
        if let Some(courier) = &self.courier {
            // After a failure, an update may have been sent that nothing waits for.
            queued.as_ref().err().inspect(|_| _ = courier.stream.synchronize());
            stream.record(&courier.released).on_device()?;
        }
        if may_stall && self.runs >= FIRST_RUN && self.job.is_none() && is_free != Some(false) {
            self.start_job(binder.resident, missing);
        }
        queued
    }

    /// Each stage has twice the chunks of the one before, which runs while it is bound.
    unsafe fn queue_stages(
        &mut self,
        binder: &Binder,
        (stream, is_free): (&Stream, bool),
        missing: &mut Vec<(Key, Vec<Launch>)>,
    ) -> Result<()> {
        let tasks = &binder.resident.plan.tasks;
        let (mut chunks, mut count, mut sent) = (tasks.chunks(CHUNK_TASKS).enumerate().peekable(), 1, 0);
        while chunks.peek().is_some() {
            let (mut stage, first) = (Vec::new(), sent);
            for (place, tasks) in chunks.by_ref().take(count) {
                let needed = tasks.iter().filter(|task| task.is_needed(binder.scope));
                let launches =
                    needed.map(|task| binder.own(task, binder.first_choice(task))).collect::<Result<Vec<_>>>()?;
                let key = key(place, &launches);
                let known = key.as_ref().and_then(|key| self.chunks.get_mut(key)).zip(self.courier.as_mut());
                if let Some((chunk, courier)) = known.filter(|_| is_free) {
                    chunk.last_run = self.runs;
                    courier.write(sent, &chunk.nodes, &launches);
                    sent += launches.len();
                }
                stage.push((key, launches));
            }
            if let Some(courier) = self.courier.as_ref().filter(|_| sent > first) {
                // SAFETY: the records name nodes that no queued work uses, and are left alone until `released` is reached.
                unsafe { courier.send(first..sent, stream) }.on_device()?;
                count *= 2;
            }
            for (key, launches) in stage {
                match key.as_ref().and_then(|key| self.chunks.get(key)).filter(|_| is_free) {
                    // SAFETY: passed on to the caller. A graph now has these very launches.
                    Some(chunk) => unsafe { chunk.graph.launch(stream) }.on_device()?,
                    // SAFETY: as above.
                    None => unsafe { queue_all(&launches, stream) }
                        .map(|()| missing.extend(key.map(|key| (key, launches))))?,
                }
            }
        }
        Ok(())
    }

    fn catch_up(&mut self) {
        let Some(job) = self.job.take_if(|job| job.is_finished()) else { return };
        match job.join().unwrap_or_else(|_| Err(error!(Device, "the capture panicked"))) {
            Ok((courier, chunks)) => {
                self.courier = self.courier.take().or(courier);
                self.chunks.extend(chunks);
            }
            Err(error) => {
                tracing::warn!("new shapes launch their kernels one by one: {error}");
                self.most_nodes = 0;
            }
        }
    }

    fn start_job(&mut self, resident: &Resident, mut missing: Vec<(Key, Vec<Launch>)>) {
        let room = (self.most_nodes / CHUNK_TASKS).max(self.chunks.len());
        if self.chunks.len() + missing.len() > room {
            self.chunks.retain(|_, chunk| self.runs - chunk.last_run < IDLE_RUNS);
        }
        missing.truncate(room - self.chunks.len());
        if !missing.is_empty() {
            let (gpu, run) = (resident.gpu.clone(), self.runs);
            let records = self.courier.is_none().then_some(resident.plan.tasks.len());
            let builder = thread::Builder::new().name("scull-capture".into()).stack_size(COMPILER_STACK);
            self.job = builder.spawn(move || make(&gpu, records, missing, run)).ok();
        }
    }
}

impl Drop for UpdatableGraphs {
    fn drop(&mut self) {
        _ = self.job.take().map(JoinHandle::join);
    }
}

fn make(gpu: &Arc<Gpu>, records: Option<usize>, missing: Vec<(Key, Vec<Launch>)>, last_run: u64) -> Result<Made> {
    let (courier, mut chunks) = (records.map(|records| Courier::new(gpu, records)).transpose()?, Vec::new());
    let stream = gpu.device.stream(Priority::Normal).on_device()?;
    for (key, launches) in missing {
        let mut nodes = Vec::new();
        let graph = stream.capture_keeping(true, || {
            for (function, config, arguments) in launches.iter().filter_map(parts) {
                // SAFETY: a capture runs nothing.
                let node =
                    unsafe { stream.launch_node(function, &LaunchConfig { updatable: true, ..*config }, arguments) };
                nodes.push(node?);
            }
            scull_device::Result::Ok(())
        });
        let graph = graph.on_device()?;
        graph.upload(&stream).on_device()?;
        chunks.push((key, Chunk { graph, nodes, last_run }));
    }
    stream.synchronize().on_device().map(|()| (courier, chunks))
}

impl Courier {
    fn new(gpu: &Gpu, records: usize) -> Result<Self> {
        let (source, device) = (update_source(), &gpu.device);
        Ok(Self {
            function: gpu.load(&source, &gpu.compile(&source)?)?.function,
            stream: device.stream(Priority::High).on_device()?,
            records: device.alloc_pinned(records * RECORD_BYTES).on_device()?,
            updated: device.untimed_event().on_device()?,
            released: device.untimed_event().on_device()?,
        })
    }

    fn write(&mut self, first: usize, nodes: &[u64], launches: &[Launch]) {
        let records = self.records.chunks_exact_mut(RECORD_BYTES).skip(first);
        for ((record, node), (_, config, arguments)) in records.zip(nodes).zip(launches.iter().filter_map(parts)) {
            let header = [*node, u64::from(config.grid[0]) | (arguments.len() as u64) << 32];
            record[..HEADER_BYTES].copy_from_slice(header.map(u64::to_le_bytes).as_flattened());
            record[HEADER_BYTES..][..arguments.len()].copy_from_slice(arguments);
        }
    }

    /// Has the records applied before the later work of `waiting`.
    ///
    /// # Safety
    /// Until then, they must not change, and their nodes must be alive and not run.
    unsafe fn send(&self, records: std::ops::Range<usize>, waiting: &Stream) -> scull_device::Result<()> {
        let (blocks, threads) = (records.len() as u32, (RECORD_BYTES / HEADER_BYTES) as u32);
        let config =
            LaunchConfig { shared_bytes: RECORD_BYTES as u32, ..LaunchConfig::new([blocks, 1, 1], [threads, 1, 1]) };
        let address = self.records[records.start * RECORD_BYTES..].as_ptr().addr() as u64;
        // SAFETY: pinned memory has the same address on the device; the rest is passed on to the caller.
        unsafe { self.stream.launch(&self.function, &config, &address.to_le_bytes()) }?;
        self.stream.record(&self.updated).and_then(|()| waiting.wait(&self.updated))
    }
}
