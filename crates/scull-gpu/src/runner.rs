//! One caller's stream, arena and recent shapes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use scull_compile::backend::{Call, Runner, StepTime, Work};
use scull_device::{DeviceBuffer, PinnedBuffer, Priority, Stream};
use scull_ir::{Result, bail};

use crate::OnDevice;
use crate::executable::Loaded;
use crate::launch::{Launch, Layout, queue_all};
use crate::lower::MOST_COUNTERS;
use crate::plan::Home;
use crate::promotion::{Job, Placement, Promoted};
use crate::transfer::Staging;
use crate::tuner;

/// The run at which a shape gets a graph, and the one at which it is worth seconds of tuning.
const CAPTURE_AT: u64 = 2;
const TUNE_AT: u64 = 16;
/// What recent shapes may hold, on the host and the device together. The one in use is kept whatever its size.
const CACHE_BYTES: usize = 64 << 20;
/// Generous estimates of what a launch and a graph's node hold.
const LAUNCH_BYTES: usize = 1 << 10;
const NODE_BYTES: usize = 12 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    Launches,
    Graph,
    Tuned,
}

struct Shape {
    placement: Arc<Placement>,
    /// Kept from the second run on. Most shapes never have one, and binding into fresh memory would slow their first.
    launches: Vec<Launch>,
    promoted: Option<Promoted>,
    /// The highest that has been started, whether or not it succeeded.
    tier: Tier,
    runs: u64,
    last_used: u64,
}

impl Shape {
    fn bytes(&self) -> usize {
        let (tasks, workspace) =
            (self.placement.loaded.plan.tasks.len() + 1, self.promoted.as_ref().and_then(|p| p.workspace.as_ref()));
        tasks * (LAUNCH_BYTES + if self.tier > Tier::Launches { NODE_BYTES } else { 0 })
            + workspace.map_or(0, DeviceBuffer::bytes)
    }
}

/// Every method waits for the stream before it returns, so nothing here is freed while the device uses it.
pub struct GpuRunner {
    /// At most one for each of the two upper tiers. They come first, to end before the rest is dropped.
    jobs: Vec<(Tier, Vec<i64>, Job)>,
    shapes: HashMap<Vec<i64>, Shape>,
    latest: Vec<i64>,
    clock: u64,
    arena: Option<DeviceBuffer>,
    counters: DeviceBuffer,
    /// Three i64s that kernels write: the task's index plus one, the bad index and the size of its axis.
    fault: PinnedBuffer,
    staging: Staging,
    stream: Stream,
    loaded: Loaded,
}

impl GpuRunner {
    pub fn new(loaded: Loaded) -> Result<Self> {
        let device = &loaded.gpu.device;
        // Requests go ahead of the timing of candidates.
        let stream = device.stream(Priority::High).on_device()?;
        let counters = device.alloc(4 * MOST_COUNTERS as usize).on_device()?;
        // SAFETY: the buffer outlives the wait.
        unsafe { stream.fill(counters.address(), 0, counters.bytes()) }.and(stream.synchronize()).on_device()?;
        let (fault, staging) = (device.alloc_pinned(24).on_device()?, Staging::new(device).on_device()?);
        let (jobs, shapes, latest) = Default::default();
        Ok(Self { jobs, shapes, latest, clock: 0, arena: None, counters, fault, staging, stream, loaded })
    }

    /// Makes the call's shape the latest, placing it in the arena if it is new.
    pub(crate) fn select(&mut self, call: &Call) -> Result<Arc<Placement>> {
        self.collect_jobs();
        if !self.shapes.contains_key(call.key) {
            let layout = Layout::new(&self.loaded, call.sizes)?;
            let addresses = layout.addresses(&self.loaded.clone(), self.reserve(layout.bytes)?);
            let (counters, fault) = (self.counters.address(), self.fault.as_mut_ptr() as u64);
            let placement = Placement {
                loaded: self.loaded.clone(),
                sizes: call.sizes.clone(),
                layout,
                addresses,
                counters,
                fault,
            };
            let (placement, launches) = (Arc::new(placement), Vec::new());
            let shape =
                Shape { placement, launches, promoted: None, tier: Tier::Launches, runs: 0, last_used: u64::MAX };
            self.shapes.insert(call.key.to_vec(), shape);
            self.evict();
        }
        call.key.clone_into(&mut self.latest);
        self.clock += 1;
        let clock = self.clock;
        let shape = self.shape();
        (shape.runs, shape.last_used) = (shape.runs + 1, clock);
        Ok(shape.placement.clone())
    }

    fn shape(&mut self) -> &mut Shape {
        self.shapes.get_mut(&self.latest).expect("a shape is selected before it is used")
    }

    /// The arena's address. Growing it forgets every shape, whose launches hold the old addresses.
    fn reserve(&mut self, bytes: usize) -> Result<u64> {
        if let Some(arena) = self.arena.as_ref().filter(|arena| arena.bytes() >= bytes) {
            return Ok(arena.address());
        }
        self.jobs.iter().for_each(|(.., job)| job.cancel());
        self.shapes.clear();
        self.arena = None;
        // Headroom keeps growing rare among shapes of similar size.
        let roomy = bytes.next_power_of_two().min(bytes.saturating_add((bytes / 8).max(64 << 20)));
        let device = &self.loaded.gpu.device;
        Ok(self.arena.insert(device.alloc(roomy).or_else(|_| device.alloc(bytes)).on_device()?).address())
    }

    fn evict(&mut self) {
        let mut bytes: usize = self.shapes.values().map(Shape::bytes).sum();
        while bytes > CACHE_BYTES && self.shapes.len() > 1 {
            // Shapes that never came back go before any that has been promoted.
            let is_spare = |shape: &&Shape| shape.last_used < self.clock;
            let spare = self.shapes.iter().filter(|(_, shape)| is_spare(shape));
            let oldest =
                spare.min_by_key(|(_, shape)| (shape.runs > 1 && shape.last_used + 4096 > self.clock, shape.last_used));
            let Some(key) = oldest.map(|(key, _)| key.clone()) else { return };
            bytes -= self.shapes.remove(&key).map_or(0, |shape| shape.bytes());
        }
    }

    fn collect_jobs(&mut self) {
        while let Some(index) = self.jobs.iter().position(|(.., job)| job.is_finished()) {
            let (tier, key, job) = self.jobs.swap_remove(index);
            let shape = self.shapes.get_mut(&key).filter(|shape| Arc::ptr_eq(&shape.placement, &job.placement));
            match (shape, job.join()) {
                (Some(shape), Ok(promoted)) if tier == Tier::Tuned || shape.promoted.is_none() => {
                    shape.promoted = Some(promoted)
                }
                (Some(_), Err(error)) => tracing::warn!("a repeated shape keeps its first kernels: {error}"),
                _ => {}
            }
            self.evict();
        }
    }

    /// Starts the latest shape's next promotion, if it is due and no other of its kind is running.
    fn start_job(&mut self) {
        let tunes = self.loaded.gpu.tuner.has_work(&self.loaded.gpu.options);
        let Some(shape) = self.shapes.get_mut(&self.latest) else { return };
        let tier = match shape.tier {
            Tier::Launches if shape.runs >= CAPTURE_AT => Tier::Graph,
            Tier::Graph if shape.runs >= TUNE_AT && tunes => Tier::Tuned,
            _ => return,
        };
        if self.jobs.iter().all(|(running, ..)| *running != tier) {
            shape.tier = tier;
            match Job::start(&shape.placement, tier == Tier::Tuned) {
                Ok(job) => self.jobs.push((tier, self.latest.clone(), job)),
                Err(error) => tracing::warn!("a repeated shape keeps its first kernels: {error}"),
            }
        }
    }

    /// Takes the latest shape as far as it would ever be promoted, and waits for that.
    fn promote_now(&mut self, placement: &Placement) -> Result<()> {
        let was_running = self.jobs.extract_if(.., |(_, key, _)| *key == self.latest).count() > 0;
        if was_running || self.shape().tier < Tier::Tuned || self.shape().promoted.is_none() {
            let promoted = placement.promote(self.loaded.gpu.tuner.has_work(&self.loaded.gpu.options), &|| false)?;
            self.install(promoted);
        }
        Ok(())
    }

    pub(crate) fn install(&mut self, promoted: Promoted) {
        let shape = self.shape();
        (shape.promoted, shape.tier) = (Some(promoted), Tier::Tuned);
        self.evict();
    }

    /// Fills the arena with NaNs, so that a result which is never written cannot pass for the previous run's.
    #[cfg(test)]
    pub(crate) fn scribble(&self) {
        let arena = self.arena.as_ref().unwrap();
        // SAFETY: the range is the arena, which outlives the wait.
        unsafe { self.stream.fill(arena.address(), 0xff, arena.bytes()) }.and(self.stream.synchronize()).unwrap();
    }

    /// Queues the latest shape's kernels. The caller must wait for the stream, after a failure too.
    fn queue_kernels(&mut self) -> Result<()> {
        let (stream, Some(shape)) = (&self.stream, self.shapes.get_mut(&self.latest)) else { return Ok(()) };
        // SAFETY: everything was bound to this runner's arena, which only this stream uses, and the caller waits.
        unsafe {
            if let Some(promoted) = &shape.promoted {
                return promoted.graph.launch(stream).on_device();
            } else if !shape.launches.is_empty() {
                return queue_all(&shape.launches, stream);
            }
            let binder = shape.placement.binder();
            // Each kernel is bound just before its launch, while the device runs the ones before it.
            let mut kept = Vec::new();
            for (_, task) in binder.tasks() {
                let launch = binder.own(task, binder.first_choice(task))?;
                launch.queue(stream)?;
                kept.extend((shape.runs > 1).then_some(launch));
            }
            shape.launches = kept;
        }
        Ok(())
    }

    pub(crate) fn execute(&mut self, placement: &Placement, call: &mut Call) -> Result<()> {
        let _context = placement.loaded.gpu.device.enter().on_device()?;
        let homes = || placement.loaded.plan.buffers.iter().map(|buffer| &buffer.home).zip(&placement.addresses);
        let mut queue = || {
            for (home, &address) in homes() {
                let Home::Input(index) = home else { continue };
                // SAFETY: the layout gave the input room for its shape, and the wait follows.
                unsafe { self.staging.upload(&self.stream, address, call.inputs[*index].bytes()) }.on_device()?;
            }
            self.queue_kernels()?;
            self.start_job();
            let address = |wanted| homes().find(|(home, _)| matches!(home, Home::Output(index) if *index == wanted));
            let targets = call
                .outputs
                .iter_mut()
                .enumerate()
                .filter_map(|(index, output)| Some((output.bytes_mut(), *address(index)?.1)));
            // SAFETY: as for the inputs.
            unsafe { self.staging.download(&self.stream, targets.collect()) }.on_device()
        };
        queue().and(self.stream.synchronize().on_device())?;
        self.take_fault()
    }

    fn take_fault(&mut self) -> Result<()> {
        let [task, index, size] = std::array::from_fn(|field| i64::from_le_bytes(self.fault.as_chunks().0[field]));
        if task != 0 {
            self.fault.fill(0);
            let origin = &self.loaded.plan.tasks[task as usize - 1].step.origin;
            bail!(Input, "{origin}: index {index} is out of range for an axis of size {size}");
        }
        Ok(())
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
        let mut times = Vec::new();
        for bound in self.shapes[&self.latest].promoted.iter().flat_map(|promoted| &promoted.tasks) {
            // SAFETY: the launches were bound to this runner's arena, and `time` waits for them.
            let microseconds = unsafe { tuner::time(&self.stream, &bound.launches, runs) }?;
            let task = &self.loaded.plan.tasks[bound.task];
            let (name, work) = match task.is_staging {
                true => (format!("Copy for {}", task.step.name()), Work::default()),
                false => (task.step.name(), task.step.work(call.sizes)),
            };
            let name = format!("{name} [{}]", bound.name.split(' ').next().unwrap_or_default());
            let time = Duration::from_secs_f64(f64::from(microseconds) * 1e-6);
            times.push(StepTime { name, origin: task.step.origin.to_string(), time, work });
        }
        // Repeated out of order, a gather reads whatever later steps left in place of its indices.
        self.fault.fill(0);
        Ok(times)
    }

    fn arena_bytes(&self) -> usize {
        let workspaces = self.shapes.values().filter_map(|shape| shape.promoted.as_ref()?.workspace.as_ref());
        self.arena.iter().chain(workspaces).map(DeviceBuffer::bytes).sum()
    }

    fn repeat_resident(&mut self) -> Result<bool> {
        if !self.shapes.contains_key(&self.latest) {
            return Ok(false);
        }
        self.collect_jobs();
        self.shape().runs += 1;
        self.queue_kernels().and(self.stream.synchronize().on_device())?;
        self.take_fault().map(|()| true)
    }
}
