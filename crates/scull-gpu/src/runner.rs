//! One caller's recent shapes of one segment.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use scull_compile::arena::Packing;
use scull_compile::backend::{Call, Runner, StepTime, Work};
use scull_compile::interrupt;
use scull_device::{DeviceBuffer, MemoryKind};
use scull_ir::{Result, Tensor};

use crate::executable::Loaded;
use crate::launch::{Binder, Launch, queue_all};
use crate::layout::Layout;
use crate::memory::GpuMemory;
use crate::plan::Home;
use crate::promotion::{Job, Placement};
use crate::replay::Promoted;
use crate::retention::{Budget, History, Holding};
use crate::workspace::{GpuWorkspace, Queue, WorkspaceOptions};
use crate::{OnDevice, tuner};

/// What the host holds for a shape's buffer with its sizes, a launch and a graph's node. The last is the driver's, as measured.
const PLACED_BYTES: usize = 32;
const LAUNCH_BYTES: usize = 640;
const NODE_BYTES: usize = 5 << 10;
/// A caller who waits for tuning expects its shapes to stay tuned, and so gets this many times the budget.
const TOLD_TO_TUNE_FACTOR: usize = 16;
/// What kernels assume of a buffer's address. A tensor that is aligned to less is copied into the arena.
const LEAST_ALIGNMENT: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    Launches,
    Graph,
    Tuned,
}

struct Shape {
    placement: Arc<Placement>,
    /// Kept from the second run on. Most shapes never have one, and binding into fresh memory would slow their first.
    promoted: Option<Promoted>,
    /// The highest that has been started, whether or not it succeeded, and the one that `promoted` is from.
    tier: Tier,
    reached: Tier,
    history: History,
}

impl Shape {
    fn host_bytes(&self, graphs: usize) -> usize {
        let Placement { loaded, addresses, .. } = &*self.placement;
        let launch_bytes = if self.promoted.is_some() { LAUNCH_BYTES } else { 0 };
        size_of::<(Self, Placement)>()
            + addresses.len() * PLACED_BYTES
            + (loaded.plan.tasks.len() + 1) * (launch_bytes + graphs * NODE_BYTES)
    }

    fn holding(&self) -> Holding<'_> {
        let (has_graphs, promoted) = (self.tier > Tier::Launches, self.promoted.as_ref());
        let graphs = promoted.map_or(0, Promoted::graph_count).max(usize::from(has_graphs));
        let workspace_bytes = promoted.and_then(|promoted| promoted.workspace.as_ref()).map_or(0, DeviceBuffer::bytes);
        Holding { history: &self.history, host_bytes: self.host_bytes(graphs), workspace_bytes, has_graphs }
    }
}

/// A run waits only for the outputs that go to the host. Whatever queued work may still need is retired to the
/// workspace, and not dropped.
pub struct GpuRunner {
    /// At most one for each of the two upper tiers. They come first, to end before the rest is dropped.
    jobs: Vec<(Tier, Vec<i64>, Job)>,
    /// By a call's key, followed by the buffers that it has in place.
    shapes: HashMap<Vec<i64>, Shape>,
    latest: Vec<i64>,
    /// The addresses of the latest call's buffers in place, and then those of all buffers if there are any.
    in_place: Vec<u64>,
    addresses: Vec<u64>,
    clock: u64,
    was_told_to_tune: bool,
    /// Of the arena that the shapes are placed in.
    generation: u64,
    fault: u64,
    workspace: Arc<GpuWorkspace>,
    loaded: Loaded,
}

/// The tensor of an input or output buffer.
fn tensor_of<'a>(home: &Home, call: &'a Call) -> Option<&'a Tensor> {
    match home {
        Home::Input(index) => Some(call.inputs[*index]),
        Home::Output(index) => Some(&call.outputs[*index]),
        _ => None,
    }
}

/// Where kernels can use a tensor as it lies. They could reach pinned memory, but only slowly.
fn address_in_place(tensor: &Tensor) -> Option<u64> {
    let memory = GpuMemory::of(tensor).filter(|memory| memory.kind() != MemoryKind::Pinned && !tensor.is_empty())?;
    Some(memory.address()).filter(|address| address.is_multiple_of(LEAST_ALIGNMENT))
}

impl GpuRunner {
    /// With a workspace of its own.
    pub fn new(loaded: Loaded) -> Result<Self> {
        let workspace = GpuWorkspace::new(&loaded.gpu.device, &WorkspaceOptions::default())?;
        Self::sharing(loaded, workspace)
    }

    pub fn sharing(loaded: Loaded, workspace: Arc<GpuWorkspace>) -> Result<Self> {
        let fault = workspace.faults.add(&workspace.device, &loaded.plan)?;
        let (jobs, shapes, latest, in_place, addresses, clock, was_told_to_tune, generation) = Default::default();
        Ok(Self {
            jobs,
            shapes,
            latest,
            in_place,
            addresses,
            clock,
            was_told_to_tune,
            generation,
            fault,
            workspace,
            loaded,
        })
    }

    /// Makes the call's shape the latest, placing it in the arena if it is new.
    pub(crate) fn select(&mut self, call: &Call) -> Result<Arc<Placement>> {
        self.collect_jobs();
        self.follow_arena();
        call.key.clone_into(&mut self.latest);
        self.in_place.clear();
        for &buffer in &self.loaded.ports {
            if let Some(address) = tensor_of(&self.loaded.plan.buffers[buffer].home, call).and_then(address_in_place) {
                self.latest.push(buffer as i64);
                self.in_place.push(address);
            }
        }
        if !self.shapes.contains_key(&self.latest) {
            let (placement, tier) = (Arc::new(self.place(call)?), Tier::Launches);
            let shape = Shape { placement, promoted: None, tier, reached: tier, history: History::default() };
            self.shapes.insert(self.latest.clone(), shape);
        }
        self.count_run();
        let Shape { placement, promoted, .. } = self.shape();
        let (placement, grows) = (placement.clone(), promoted.is_none());
        if grows {
            self.evict();
        }
        if !self.in_place.is_empty() {
            self.addresses.clone_from(&placement.addresses);
            placement.in_place.iter().zip(&self.in_place).for_each(|(&buffer, &at)| self.addresses[buffer] = at);
        }
        Ok(placement)
    }

    fn place(&mut self, call: &Call) -> Result<Placement> {
        let (workspace, loaded) = (self.workspace.clone(), self.loaded.clone());
        let in_place: Vec<usize> = self.latest[call.key.len()..].iter().map(|&buffer| buffer as usize).collect();
        let fast = workspace.fast.as_ref();
        let layout = Layout::new(&loaded, call.sizes, &in_place, fast.map_or(0, |fast| fast.budget))?;
        let lent = fast.and_then(|fast| GpuMemory::of(fast.buffer.as_ref()?)).map(GpuMemory::address);
        let fast_in_arena = if lent.is_some() { 0 } else { layout.fast_bytes };
        let arena = workspace.queue().reserve(fast_in_arena + layout.packing.arena_bytes);
        self.follow_arena();
        let arena = arena?;
        Ok(Placement {
            addresses: layout.addresses(&loaded, arena + fast_in_arena as u64, lent.unwrap_or(arena)),
            window: fast.and_then(|fast| fast.window(lent.unwrap_or(arena), layout.fast_bytes)),
            packing: layout.packing,
            sizes: call.sizes.clone(),
            in_place,
            counters: workspace.counters.address(),
            fault: self.fault,
            handles: workspace.handles.clone(),
            loaded,
        })
    }

    fn shape(&mut self) -> &mut Shape {
        self.shapes.get_mut(&self.latest).expect("a shape is selected before it is used")
    }

    /// Forgets every shape if the arena has moved, since their launches hold the old addresses.
    fn follow_arena(&mut self) {
        let mut queue = self.workspace.queue();
        if std::mem::replace(&mut self.generation, queue.generation) != queue.generation {
            self.jobs.iter().for_each(|(.., job)| job.cancel());
            queue.retire(std::mem::take(&mut self.shapes));
        }
    }

    fn count_run(&mut self) {
        self.clock += 1;
        let clock = self.clock;
        self.shape().history.note(clock);
    }

    fn budget(&self) -> Budget {
        let factor = if self.was_told_to_tune { TOLD_TO_TUNE_FACTOR } else { 1 };
        Budget(self.loaded.gpu.options.shape_cache_mib.saturating_mul(factor << 20))
    }

    fn evict(&mut self) {
        while let Some(time) = self.budget().surplus(self.shapes.values().map(Shape::holding), self.clock) {
            for (key, shape) in self.shapes.extract_if(|_, shape| shape.history.latest() == time) {
                self.jobs.iter().filter(|(_, promoted, _)| *promoted == key).for_each(|(.., job)| job.cancel());
                self.workspace.queue().retire(shape);
            }
        }
    }

    fn collect_jobs(&mut self) {
        while let Some(index) = self.jobs.iter().position(|(.., job)| job.is_finished()) {
            let (tier, key, job) = self.jobs.swap_remove(index);
            let shape = self.shapes.get_mut(&key).filter(|shape| Arc::ptr_eq(&shape.placement, &job.placement));
            match (shape, job.join()) {
                (Some(shape), Ok(promoted)) if tier > shape.reached => {
                    shape.reached = tier;
                    self.workspace.queue().retire(shape.promoted.replace(promoted));
                }
                (Some(_), Err(error)) => tracing::warn!("a repeated shape keeps its first kernels: {error}"),
                _ => {}
            }
            self.evict();
        }
    }

    /// Starts the latest shape's next promotion, if it is due and no other of its kind is running.
    fn start_job(&mut self, queue: &Queue) {
        // Tuning loads kernels and frees memory. For both the driver waits until the device is idle, and meanwhile
        // holds up the launches of every thread.
        let may_stall = queue.blocks || Arc::ptr_eq(&queue.stream, &self.workspace.own);
        let tunes = may_stall && self.loaded.gpu.tuner.has_work(&self.loaded.gpu.options);
        let Some(shape) = self.shapes.get(&self.latest) else { return };
        let holdings = self.shapes.values().map(Shape::holding);
        let tier = match shape.tier {
            Tier::Launches if self.budget().grants_graphs(&shape.history, shape.host_bytes(1), holdings) => Tier::Graph,
            Tier::Graph if tunes && shape.history.deserves_tuning() => Tier::Tuned,
            _ => return,
        };
        if self.jobs.iter().all(|(running, ..)| *running != tier) {
            match Job::start(&shape.placement, tier == Tier::Tuned) {
                Ok(job) => self.jobs.push((tier, self.latest.clone(), job)),
                Err(error) => tracing::warn!("a repeated shape keeps its first kernels: {error}"),
            }
            self.shape().tier = tier;
        }
    }

    /// Takes the latest shape as far as it would ever be promoted, and waits for that.
    fn promote_now(&mut self, placement: &Placement) -> Result<()> {
        self.was_told_to_tune = true;
        if self.shape().reached < Tier::Tuned {
            self.jobs.retain(|(_, key, _)| *key != self.latest);
            // Only this thread hears of an interruption, and it tells those that compile for it.
            let heard = AtomicBool::new(false);
            let cancelled = || heard.fetch_or(interrupt::poll().is_err(), Relaxed);
            let tune = self.loaded.gpu.tuner.has_work(&self.loaded.gpu.options);
            let promoted = placement.promote(tune, usize::MAX, &cancelled)?;
            interrupt::poll()?;
            self.install(promoted);
        }
        Ok(())
    }

    pub(crate) fn install(&mut self, promoted: Promoted) {
        let shape = self.shape();
        (shape.tier, shape.reached) = (Tier::Tuned, Tier::Tuned);
        let replaced = shape.promoted.replace(promoted);
        self.workspace.queue().retire(replaced);
        self.evict();
    }

    /// Fills the arena with NaNs, so that a result which is never written cannot pass for the previous run's.
    #[cfg(test)]
    pub(crate) fn scribble(&self) {
        let queue = self.workspace.queue();
        let (stream, arena) = (&queue.stream, queue.arena().unwrap());
        // SAFETY: the range is the arena, which outlives the wait.
        unsafe { stream.fill(arena.address(), 0xff, arena.bytes()) }.and(stream.synchronize()).unwrap();
    }

    /// Queues the latest shape's kernels.
    fn queue_kernels(&mut self, queue: &mut Queue) -> Result<()> {
        let Some(Shape { placement, promoted, history, .. }) = self.shapes.get_mut(&self.latest) else { return Ok(()) };
        let addresses = if self.in_place.is_empty() { &placement.addresses } else { &self.addresses };
        let binder = Binder { addresses, ..placement.binder() };
        queue.is_busy = true;
        if promoted.is_none() && history.has_repeated() {
            *promoted = Some(placement.unbound(HashMap::new())?);
        }
        if let Some(promoted) = promoted {
            // SAFETY: everything is bound to the workspace's arena and this call's tensors, which outlive the work.
            return unsafe { promoted.queue((&binder, &self.in_place), queue, &self.workspace.own) };
        }
        let stream = queue.stream.clone();
        // Each kernel is bound just before its launch, while the device runs the ones before it.
        for (_, task) in binder.tasks() {
            let launch = binder.own(task, binder.first_choice(task))?;
            // SAFETY: as above.
            let queued = unsafe { launch.queue(&stream) };
            if task.needs_handle() {
                queue.retire(launch);
            }
            queued?;
        }
        Ok(())
    }

    fn queue_call(&mut self, placement: &Placement, call: &mut Call, queue: &mut Queue) -> Result<()> {
        let (loaded, mut outputs) = (&placement.loaded, vec![None; call.outputs.len()]);
        queue.is_busy = true;
        for &buffer in loaded.ports.iter().filter(|buffer| placement.in_place.binary_search(buffer).is_err()) {
            let address = placement.addresses[buffer];
            match loaded.plan.buffers[buffer].home {
                // SAFETY: the layout gave the input room for its shape, and the workspace outlives its work.
                Home::Input(index) => unsafe {
                    let input = call.inputs[index];
                    match GpuMemory::of(input) {
                        Some(memory) => queue.stream.copy(address, memory.address(), input.byte_len()),
                        None => queue.staging.upload(&queue.stream, address, input.bytes()),
                    }
                    .on_device()?
                },
                // An output on the device is in place unless it is empty.
                Home::Output(index) if call.outputs[index].device_memory().is_none() => outputs[index] = Some(address),
                _ => {}
            }
        }
        self.queue_kernels(queue)?;
        self.start_job(queue);
        let targets = call.outputs.iter_mut().zip(outputs);
        let targets: Vec<_> = targets.filter_map(|(output, at)| at.map(|at| (output.bytes_mut(), at))).collect();
        if targets.is_empty() {
            return Ok(());
        }
        // SAFETY: as for the inputs.
        unsafe { queue.staging.download(&queue.stream, targets) }.on_device()
    }

    pub(crate) fn execute(&mut self, placement: &Placement, call: &mut Call) -> Result<()> {
        let _context = placement.loaded.gpu.device.enter().on_device()?;
        let workspace = self.workspace.clone();
        let mut queue = workspace.queue();
        let queued = self.queue_call(placement, call, &mut queue);
        if call.outputs.iter().all(|output| output.device_memory().is_some()) {
            return queued;
        }
        queued.and(queue.wait()).and(workspace.faults.take())
    }

    /// The typical time of a task in microseconds.
    ///
    /// # Safety
    /// As for [`Launch::queue`].
    unsafe fn time(workspace: &GpuWorkspace, launches: &[Launch], is_capturable: bool, runs: usize) -> Result<f32> {
        let stream = &workspace.own;
        if is_capturable {
            // SAFETY: passed on to the caller.
            return unsafe { tuner::time(stream, launches, runs) };
        }
        let start = Instant::now();
        // SAFETY: passed on to the caller.
        let queued = (0..runs.max(1)).try_for_each(|_| unsafe { queue_all(launches, stream) });
        queued.and(stream.synchronize().on_device())?;
        Ok(start.elapsed().as_secs_f32() * 1e6 / runs.max(1) as f32)
    }
}

impl Runner for GpuRunner {
    fn run(&mut self, mut call: Call<'_>) -> Result<()> {
        let placement = self.select(&call)?;
        if self.loaded.gpu.options.exhaustive_search {
            self.promote_now(&placement)?;
        }
        self.execute(&placement, &mut call)
    }

    fn tune(&mut self, mut call: Call<'_>) -> Result<()> {
        let placement = self.select(&call)?;
        self.promote_now(&placement)?;
        self.execute(&placement, &mut call)
    }

    fn profile(&mut self, mut call: Call<'_>, runs: usize) -> Result<Vec<StepTime>> {
        let placement = self.select(&call)?;
        self.promote_now(&placement)?;
        self.execute(&placement, &mut call)?;
        self.workspace.synchronize()?;
        let addresses = if self.in_place.is_empty() { &placement.addresses } else { &self.addresses };
        let (binder, mut times) = (Binder { addresses, ..placement.binder() }, Vec::new());
        let promoted = self.shapes[&self.latest].promoted.as_ref();
        let scratch = promoted.and_then(|promoted| promoted.workspace.as_ref()).map_or(0, DeviceBuffer::address);
        for bound in promoted.iter().flat_map(|promoted| &promoted.tasks) {
            let task = &self.loaded.plan.tasks[bound.task];
            let launches = bound.pick.launches(&binder, task, scratch)?;
            // SAFETY: the launches are bound to the idle arena and this call's tensors, and `time` waits for them.
            let microseconds = unsafe { Self::time(&self.workspace, &launches, !task.needs_handle(), runs) }?;
            let (name, work) = match task.is_staging {
                true => (format!("For {}", task.step.name()), Work::default()),
                false => (task.step.name(), task.step.work(call.sizes)),
            };
            let kernel = launches[0].taken_by().or(bound.name.split(' ').next());
            let name = format!("{name} [{}]", kernel.unwrap_or_default());
            let time = Duration::from_secs_f64(f64::from(microseconds) * 1e-6);
            times.push(StepTime { name, origin: task.step.origin.to_string(), time, work });
        }
        // Repeated out of order, a gather reads whatever later steps left in place of its indices, and the outputs
        // that later segments read are spoilt.
        _ = self.workspace.faults.take();
        self.execute(&placement, &mut call).map(|()| times)
    }

    fn arena_bytes(&self) -> usize {
        self.shapes.values().map(|shape| shape.holding().workspace_bytes).sum()
    }

    fn packing(&self) -> Packing {
        self.shapes.get(&self.latest).map(|shape| shape.placement.packing).unwrap_or_default()
    }

    fn repeat_resident(&mut self) -> Result<bool> {
        self.collect_jobs();
        self.follow_arena();
        // Tensors that were in place may be gone.
        if !self.shapes.contains_key(&self.latest) || !self.in_place.is_empty() {
            return Ok(false);
        }
        self.count_run();
        let workspace = self.workspace.clone();
        let mut queue = workspace.queue();
        self.queue_kernels(&mut queue).and(queue.wait()).and(workspace.faults.take()).map(|()| true)
    }
}

impl Drop for GpuRunner {
    fn drop(&mut self) {
        // A device that has failed runs nothing more.
        _ = self.workspace.queue().wait();
    }
}
