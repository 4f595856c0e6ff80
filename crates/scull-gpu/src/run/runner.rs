//! Runs one segment for one caller.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use scull_compile::arena::Replanner;
use scull_compile::backend::{Call, Remote, Runner, StepTime, Usage, Work};
use scull_compile::interrupt;
use scull_device::{DeviceBuffer, MemoryKind};
use scull_ir::{Result, Tensor};

use super::GpuWorkspace;
use crate::OnDevice;
use crate::launch::{Binder, Launch, Promoted, Resident, UpdatableGraphs, queue_all};
use crate::memory::{GpuMemory, Layout, Queue, Reporting};
use crate::plan::{Home, Scope};
use crate::tune::{self, Placement, Shape, Shapes, Tuner};

/// What kernels assume of a buffer's address. A tensor that is aligned to less is copied into the arena.
const LEAST_ALIGNMENT: u64 = 16;

/// A run waits only for the outputs that go to the host. Whatever queued work may still need is retired to the
/// workspace, and not dropped.
pub struct GpuRunner {
    /// First, so that its jobs end before the rest is dropped.
    shapes: Shapes,
    updatable: UpdatableGraphs,
    /// The addresses of the latest call's buffers in place, and then those of all buffers if there are any.
    in_place: Vec<u64>,
    addresses: Vec<u64>,
    replanner: Replanner,
    fault: Reporting,
    workspace: Arc<GpuWorkspace>,
    loaded: Arc<Resident>,
    tuner: Arc<Tuner>,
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
pub(super) fn address_in_place(tensor: &Tensor) -> Option<u64> {
    let memory = GpuMemory::of(tensor).filter(|memory| memory.kind() != MemoryKind::Pinned && !tensor.is_empty())?;
    Some(memory.address()).filter(|address| address.is_multiple_of(LEAST_ALIGNMENT))
}

impl GpuRunner {
    pub fn new(loaded: Arc<Resident>, tuner: Arc<Tuner>, workspace: Arc<GpuWorkspace>) -> Self {
        let (shapes, fault) = (Shapes::new(loaded.gpu.options.shape_cache_mib), workspace.faults.add(&loaded.plan));
        let (in_place, addresses, replanner) = Default::default();
        Self {
            shapes,
            updatable: UpdatableGraphs::new(&loaded),
            in_place,
            addresses,
            replanner,
            fault,
            workspace,
            loaded,
            tuner,
        }
    }

    /// Makes the call's shape the latest, placing it in the arena if it is new.
    pub(crate) fn select(&mut self, call: &Call) -> Result<Arc<Placement>> {
        let workspace = self.workspace.clone();
        let mut queue = workspace.queue();
        self.shapes.catch_up(&mut queue);
        call.key.clone_into(&mut self.shapes.key);
        self.in_place.clear();
        for &buffer in &self.loaded.ports {
            if let Some(address) = tensor_of(&self.loaded.plan.buffers[buffer].home, call).and_then(address_in_place) {
                self.shapes.key.push(buffer as i64);
                self.in_place.push(address);
            }
        }
        if self.shapes.latest().is_none() {
            let placement = self.place(call, &mut queue);
            self.shapes.catch_up(&mut queue);
            self.shapes.insert(placement?);
        }
        let placement = self.shapes.count_run(&mut queue);
        if !self.in_place.is_empty() {
            self.addresses.clone_from(&placement.addresses);
            placement.in_place.iter().zip(&self.in_place).for_each(|(&buffer, &at)| self.addresses[buffer] = at);
        }
        Ok(placement)
    }

    fn place(&mut self, call: &Call, queue: &mut Queue) -> Result<Placement> {
        let (workspace, loaded) = (&self.workspace, self.loaded.clone());
        let in_place: Vec<usize> = self.shapes.key[call.key.len()..].iter().map(|&buffer| buffer as usize).collect();
        let fast = workspace.fast.as_ref();
        let table = loaded.plan.table.evaluate(call.sizes);
        let (budget, room) = (fast.map_or(0, |fast| fast.budget), queue.arena().map_or(0, DeviceBuffer::bytes));
        let layout = Layout::new(&loaded.plan, Scope::new(&table), &in_place, budget, (&mut self.replanner, room))?;
        // Loading a kernel waits for the device, which a run that is only queued should do once at most.
        loaded.await_kernels(Some(Scope::new(&table)).filter(|_| queue.blocks))?;
        let lent = fast.and_then(|fast| GpuMemory::of(fast.buffer.as_ref()?)).map(GpuMemory::address);
        let fast_in_arena = if lent.is_some() { 0 } else { layout.fast_bytes };
        let arena = queue.reserve(fast_in_arena + layout.packing.arena_bytes)?;
        Ok(Placement {
            addresses: layout.addresses(&loaded.constants, arena + fast_in_arena as u64, lent.unwrap_or(arena)),
            window: fast.and_then(|fast| fast.window(lent.unwrap_or(arena), layout.fast_bytes)),
            packing: layout.packing,
            launches: loaded.plan.tasks.iter().filter(|task| task.is_needed(Scope::new(&table))).count(),
            table,
            in_place,
            counters: workspace.counters.address(),
            fault: self.fault,
            handles: workspace.handles.clone(),
            tuner: self.tuner.clone(),
            loaded,
        })
    }

    /// Work in the background loads kernels and frees memory. For both the driver waits until the device is idle, and meanwhile
    /// holds up the launches of every thread.
    fn may_stall(&self, queue: &Queue) -> bool {
        queue.blocks || Arc::ptr_eq(&queue.stream, &self.workspace.own)
    }

    /// Takes the latest shape as far as it would ever be promoted, and waits for that.
    fn promote_now(&mut self, placement: &Placement) -> Result<()> {
        if !self.shapes.latest_mut().is_tuned() {
            self.shapes.end_jobs();
            // Only this thread hears of an interruption, and it tells those that compile for it.
            let heard = AtomicBool::new(false);
            let cancelled = || heard.fetch_or(interrupt::poll().is_err(), Relaxed);
            let tune = self.tuner.has_work(&self.loaded.gpu.options);
            let promoted = placement.promote(tune, usize::MAX, &cancelled)?;
            interrupt::poll()?;
            self.install(promoted);
        }
        Ok(())
    }

    pub(crate) fn install(&mut self, promoted: Promoted) {
        self.shapes.install(promoted, &mut self.workspace.queue());
    }

    #[cfg(test)]
    pub(crate) fn updatable(&self) -> &UpdatableGraphs {
        &self.updatable
    }

    /// Fills the arena with NaNs, so that a result which is never written cannot pass for the previous run's.
    #[cfg(test)]
    pub(crate) fn scribble(&self) {
        let queue = self.workspace.queue();
        let (stream, arena) = (&queue.stream, queue.arena().unwrap());
        // SAFETY: the range is the arena, which outlives the wait.
        unsafe { stream.fill(arena.address(), 0xff, arena.bytes()) }.and(stream.synchronize()).unwrap();
    }

    /// Queues the copies of these inputs to their addresses, which have room for them, and then the latest shape's kernels.
    fn queue_kernels(&mut self, inputs: &[(&Tensor, u64)], queue: &mut Queue) -> Result<()> {
        let may_capture = self.may_stall(queue) && self.shapes.have_varied();
        let Shape { placement, promoted, history, .. } = self.shapes.latest_mut();
        let addresses = if self.in_place.is_empty() { &placement.addresses } else { &self.addresses };
        let binder = Binder { addresses, is_in_order: true, ..placement.binder() };
        queue.is_busy = true;
        let Queue { stream, staging, blocks, .. } = &mut *queue;
        let mut upload = || {
            // SAFETY: the address has room for the input, and the workspace outlives its work.
            let copy = |&(input, address): &(&Tensor, u64)| unsafe {
                match GpuMemory::of(input) {
                    Some(memory) => stream.copy(address, memory.address(), input.byte_len()),
                    None => staging.upload(stream, address, input.bytes(), *blocks),
                }
            };
            inputs.iter().try_for_each(copy).on_device()
        };
        if promoted.is_none() && self.updatable.can_serve() {
            // SAFETY: as below.
            return unsafe { self.updatable.queue((&binder, stream), &mut upload, may_capture) };
        }
        upload()?;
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
        let mut inputs = Vec::new();
        for &buffer in loaded.ports.iter().filter(|buffer| placement.in_place.binary_search(buffer).is_err()) {
            let address = placement.addresses[buffer];
            match loaded.plan.buffers[buffer].home {
                Home::Input(index) => inputs.push((call.inputs[index], address)),
                // An output on the device is in place unless it is empty.
                Home::Output(index) if call.outputs[index].device_memory().is_none() => outputs[index] = Some(address),
                _ => {}
            }
        }
        self.queue_kernels(&inputs, queue)?;
        self.shapes.start_job(self.may_stall(queue) && self.tuner.has_work(&self.loaded.gpu.options));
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
            return unsafe { tune::time(stream, launches, runs) };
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
        if call.tune || self.loaded.gpu.options.exhaustive_search {
            self.promote_now(&placement)?;
        }
        self.execute(&placement, &mut call)
    }

    fn profile(&mut self, mut call: Call<'_>, runs: usize) -> Result<Vec<StepTime>> {
        let placement = self.select(&call)?;
        self.promote_now(&placement)?;
        self.execute(&placement, &mut call)?;
        self.workspace.synchronize()?;
        let addresses = if self.in_place.is_empty() { &placement.addresses } else { &self.addresses };
        let (binder, mut times) = (Binder { addresses, ..placement.binder() }, Vec::new());
        let promoted = self.shapes.latest().and_then(|shape| shape.promoted.as_ref());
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
            times.push(StepTime { name, origin: task.step.origin.to_string(), time, work, trips: 1 });
        }
        // Repeated out of order, a gather reads whatever later steps left in place of its indices, and the outputs
        // that later segments read are spoilt.
        _ = self.workspace.faults.take();
        self.workspace.faults.forget_excuses();
        self.execute(&placement, &mut call).map(|()| times)
    }

    fn usage(&self) -> Usage {
        let packing = self.shapes.latest().map(|shape| shape.placement.packing).unwrap_or_default();
        Usage { own_bytes: self.shapes.workspace_bytes(), packing }
    }

    fn repeat_resident(&mut self) -> Result<bool> {
        let workspace = self.workspace.clone();
        let mut queue = workspace.queue();
        self.shapes.catch_up(&mut queue);
        // Tensors that were in place may be gone.
        if self.shapes.latest().is_none() || !self.in_place.is_empty() {
            return Ok(false);
        }
        self.shapes.count_run(&mut queue);
        self.queue_kernels(&[], &mut queue).and(queue.wait()).and(workspace.faults.take()).map(|()| true)
    }
}

impl Drop for GpuRunner {
    fn drop(&mut self) {
        // A device that has failed runs nothing more.
        _ = self.workspace.queue().wait();
    }
}
