//! What all the segments of one caller share: a stream, an arena, library handles and the tensors between segments.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use scull_compile::backend::{Conveyor, Remote, Workspace};
use scull_device::{AccessWindow, Device, DeviceBuffer, L2SetAside, MemoryKind, Priority, Stream};
use scull_ir::{DType, Result, Tensor, ensure};

use super::conveyor::CopyStream;
use crate::launch::{Borrowed, Handles};
use crate::memory::{Faults, GpuMemory, Queue, Spares, deferred};
use crate::plan::{ALIGNMENT, MOST_COUNTERS};
use crate::{OnDevice, lock};

/// What is fixed for the life of a workspace.
#[derive(Clone, Default)]
pub struct WorkspaceOptions {
    /// Of its own stream. The default is the highest, so that requests go ahead of the timing of candidates.
    pub priority: Option<i32>,
    pub handles: Borrowed,
    pub initial_arena_bytes: usize,
    /// The budget for the intermediates that should stay in the L2 cache. Zero means all of `fast_buffer`, if any.
    pub fast_bytes: usize,
    /// Where those intermediates lie, in place of the arena's start.
    pub fast_buffer: Option<Tensor>,
}

pub struct GpuWorkspace {
    pub(crate) device: Device,
    pub(crate) handles: Arc<Handles>,
    pub(crate) counters: DeviceBuffer,
    pub(crate) faults: Arc<Faults>,
    pub(crate) fast: Option<FastMemory>,
    /// The only stream on which its runners capture.
    pub(crate) own: Arc<Stream>,
    /// Made for the first batch that runs in pieces.
    pub(super) copies: OnceLock<Stream>,
    spares: Arc<Spares>,
    /// The current run's outputs, until `finish` notes their use. One that the run copies and drops would go back to the pool too soon.
    detached: Mutex<Vec<Tensor>>,
    queue: Mutex<Queue>,
}

pub(crate) struct FastMemory {
    pub budget: usize,
    pub buffer: Option<Tensor>,
    /// Absent on a GPU that cannot keep data in its cache.
    set_aside: Option<L2SetAside>,
}

impl FastMemory {
    fn new(device: &Device, WorkspaceOptions { fast_bytes, fast_buffer, .. }: &WorkspaceOptions) -> Result<Self> {
        let mut budget = *fast_bytes;
        if let Some(buffer) = fast_buffer {
            let memory = GpuMemory::of(buffer).filter(|memory| memory.device() == device);
            let suits = |memory: &GpuMemory| {
                memory.kind() == MemoryKind::Device && memory.address().is_multiple_of(ALIGNMENT as u64)
            };
            let needs = "be in the memory of the model's GPU, aligned to 256 bytes";
            ensure!(memory.is_some_and(suits), Option, "a buffer for fast memory must {needs}");
            budget = if budget == 0 { buffer.byte_len() } else { budget.min(buffer.byte_len()) };
        }
        let set_aside = device.set_aside_l2(budget);
        let set_aside = set_aside.inspect_err(|error| tracing::warn!("fast memory is ordinary memory here: {error}"));
        let set_aside = set_aside.ok();
        budget = set_aside.as_ref().map_or(budget, |set_aside| budget.min(set_aside.bytes()));
        Ok(Self { budget, buffer: fast_buffer.clone(), set_aside })
    }

    pub fn window(&self, address: u64, bytes: usize) -> Option<AccessWindow> {
        self.set_aside.as_ref().filter(|_| bytes > 0).map(|set_aside| set_aside.window(address, bytes))
    }
}

impl GpuWorkspace {
    pub fn new(device: &Device, options: &WorkspaceOptions) -> Result<Arc<Self>> {
        let own = Arc::new(device.stream(options.priority.map_or(Priority::High, Priority::Level)).on_device()?);
        let wants_fast = options.fast_bytes > 0 || options.fast_buffer.is_some();
        let fast = wants_fast.then(|| FastMemory::new(device, options)).transpose()?;
        let faults = Arc::new(Faults::new(device)?);
        let counters = device.alloc(4 * MOST_COUNTERS as usize).on_device()?;
        // SAFETY: the workspace keeps the buffer until its queue has been waited for, and so does a failure here.
        unsafe { own.fill(counters.address(), 0, counters.bytes()) }.on_device()?;
        let queue = Queue::new(own.clone(), options.initial_arena_bytes).inspect_err(|_| _ = own.synchronize())?;
        let (device, handles) = (device.clone(), Arc::new(Handles::new(device, options.handles.clone())));
        Ok(Arc::new(Self {
            device,
            handles,
            counters,
            faults,
            fast,
            own,
            copies: OnceLock::new(),
            spares: Arc::default(),
            detached: Mutex::default(),
            queue: Mutex::new(queue),
        }))
    }

    pub(crate) fn queue(&self) -> MutexGuard<'_, Queue> {
        lock(&self.queue)
    }

    /// The stream of the next run.
    pub fn stream(&self) -> Arc<Stream> {
        self.queue().stream.clone()
    }

    /// For the runs from now on, which follow the earlier ones. `None` is the workspace's own.
    pub fn set_stream(&self, stream: Option<Arc<Stream>>) {
        self.queue().stream = stream.unwrap_or_else(|| self.own.clone());
    }

    fn fast_buffer(&self) -> Option<&GpuMemory> {
        GpuMemory::of(self.fast.as_ref()?.buffer.as_ref()?)
    }
}

impl Workspace for GpuWorkspace {
    fn bytes(&self) -> usize {
        let arena = self.queue().arena().map_or(0, DeviceBuffer::bytes);
        arena + lock(&self.spares).iter().map(DeviceBuffer::bytes).sum::<usize>()
    }

    fn remote(&self) -> Option<&dyn Remote> {
        Some(self)
    }
}

impl Remote for GpuWorkspace {
    fn begin(&self, inputs: &[&Tensor], targets: &[Tensor], waits: bool) -> Result<()> {
        let _context = self.device.enter().on_device()?;
        let mut queue = self.queue();
        let is_captured = !Arc::ptr_eq(&queue.stream, &self.own) && queue.stream.is_capturing().on_device()?;
        ensure!(!is_captured, Device, "the stream is being captured into a graph, which a run cannot be part of");
        if self.faults.any() {
            queue.wait().and(self.faults.take()).map_err(|error| error.at("an earlier run failed"))?;
        }
        if queue.begin(waits)? {
            self.faults.forget_excuses();
        }
        let used = inputs.iter().map(|&input| (input, false)).chain(targets.iter().map(|target| (target, true)));
        for (memory, writes) in used.filter_map(|(tensor, writes)| Some((GpuMemory::of(tensor)?, writes))) {
            let (theirs, ours) = (memory.device().info().ordinal, self.device.info().ordinal);
            let (is_near, what) =
                (theirs == ours || memory.kind() != MemoryKind::Device, if writes { "output" } else { "input" });
            ensure!(is_near, Input, "an {what} is on GPU {theirs}, and the model on GPU {ours}");
            memory.order(&queue.stream, writes)?;
        }
        self.fast_buffer().map_or(Ok(()), |buffer| buffer.order(&queue.stream, true))
    }

    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let (bytes, mut queue) = (Tensor::byte_size(dtype, shape)?, self.queue());
        let mut spares = lock(&self.spares);
        // A fixed order makes the addresses in a loop recur, which lets its body become a graph.
        spares.sort_unstable_by_key(|spare| (spare.bytes(), spare.address()));
        let position = spares.partition_point(|spare| spare.bytes() < bytes);
        let buffer = if spares.get(position).is_some_and(|spare| spare.bytes() / 4 <= bytes.max(ALIGNMENT)) {
            spares.remove(position)
        } else {
            // The new buffer takes the place of one that is too small, so that their number stays bounded.
            position.checked_sub(1).map_or(Ok(()), |outgrown| queue.release(spares.remove(outgrown)))?;
            let roomy = if bytes < 1 << 20 { bytes.next_power_of_two().max(ALIGNMENT) } else { bytes };
            queue.stream.alloc(roomy).on_device()?
        };
        drop(spares);
        GpuMemory::intermediate(&self.device, buffer, &self.spares, dtype, shape)
    }

    fn landing(&self, dtype: DType, shape: &[usize]) -> Option<Tensor> {
        self.queue().staging.pool.take(std::ptr::from_ref(self).addr(), dtype, shape)
    }

    fn conveyor(&self) -> Result<Box<dyn Conveyor + '_>> {
        Ok(Box::new(CopyStream::new(self)?))
    }

    fn copy(&self, source: &Tensor, target: &mut Tensor) -> Result<()> {
        let mut queue = self.queue();
        let Queue { stream, staging, is_busy, blocks, .. } = &mut *queue;
        *is_busy = true;
        let [from, to] = [source, target].map(|tensor| GpuMemory::of(tensor).map(GpuMemory::address));
        // SAFETY: both have this size. One on the device is an intermediate, which only this workspace's later work reuses, or
        // the caller's, which `finish` tells of the use. A pinned one on the host is the caller's too, and any
        // other is not used after this returns.
        unsafe {
            match (from, to) {
                (Some(from), Some(to)) => stream.copy(to, from, source.byte_len()).on_device(),
                (None, _) => staging.upload(stream, self.address(target)?, source.bytes(), *blocks).on_device(),
                (Some(from), None) => {
                    let copied = staging.download(stream, vec![(target.bytes_mut(), from)]);
                    copied.on_device().and(queue.wait()).and(self.faults.take())
                }
            }
        }
    }

    fn can_write_in_place(&self, target: &Tensor) -> bool {
        super::runner::address_in_place(target).is_some()
    }

    fn address(&self, tensor: &Tensor) -> Result<u64> {
        GpuMemory::expect(tensor).map(GpuMemory::address)
    }

    fn detach(&self, output: Tensor) -> Result<Tensor> {
        let is_alone = output.device_memory().is_some_and(|memory| Arc::strong_count(memory) == 1);
        if is_alone && GpuMemory::of(&output).is_some_and(GpuMemory::leave_home) {
            lock(&self.detached).push(output.clone());
            return Ok(output);
        }
        let mut copy = self.allocate(output.dtype(), output.shape())?;
        self.copy(&output, &mut copy).and_then(|()| self.detach(copy))
    }

    fn finish(&self, read: &[&Tensor], written: &[&Tensor]) -> Result<()> {
        let (mut queue, detached) = (self.queue(), std::mem::take(&mut *lock(&self.detached)));
        let outcome = queue.finish().and_then(|fence| {
            let Some(fence) = fence else { return self.faults.take() };
            read.iter()
                .filter_map(|tensor| GpuMemory::of(tensor))
                .for_each(|memory| memory.note(&queue.stream, &fence, false));
            for memory in written.iter().copied().chain(&detached).filter_map(GpuMemory::of) {
                memory.note(&queue.stream, &fence, true);
                memory.answer_for(&self.faults);
            }
            self.fast_buffer().inspect(|memory| memory.note(&queue.stream, &fence, true));
            Ok(())
        });
        drop((queue, detached));
        deferred::collect(1);
        outcome
    }

    fn synchronize(&self) -> Result<()> {
        let waited = self.queue().wait();
        deferred::collect(usize::MAX);
        waited.and(self.faults.take())
    }
}

impl Drop for GpuWorkspace {
    fn drop(&mut self) {
        // A device that has failed runs nothing more.
        _ = self.queue().wait();
        deferred::collect(usize::MAX);
    }
}
