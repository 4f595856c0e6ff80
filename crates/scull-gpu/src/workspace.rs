//! What all the segments of one caller share: a stream, an arena, library handles and the tensors between segments.

use std::sync::{Arc, Mutex, MutexGuard};

use scull_compile::backend::{Remote, Workspace};
use scull_device::{AccessWindow, Device, DeviceBuffer, Fence, L2SetAside, MemoryKind, Priority, Stream};
use scull_ir::{DType, Result, Tensor, ensure, error};

use crate::faults::Faults;
use crate::handles::{Borrowed, Handles};
use crate::launch::ALIGNMENT;
use crate::lower::MOST_COUNTERS;
use crate::memory::{GpuMemory, Spares};
use crate::transfer::Staging;
use crate::{OnDevice, graveyard, lock};

/// An outgrown arena of this size is worth waiting for the device to give it back.
const LARGE_ARENA: usize = 64 << 20;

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
    spares: Arc<Spares>,
    queue: Mutex<Queue>,
}

pub(crate) struct FastMemory {
    pub budget: usize,
    pub buffer: Option<Tensor>,
    /// Absent on a GPU that cannot keep data in its cache.
    set_aside: Option<L2SetAside>,
}

pub(crate) struct Queue {
    pub stream: Arc<Stream>,
    pub staging: Staging,
    arena: Option<DeviceBuffer>,
    /// Changes whenever the arena moves.
    pub generation: u64,
    /// Whether the current run waits at its end.
    pub blocks: bool,
    /// Whether an earlier run has used the arena.
    has_run: bool,
    /// Whether `stream` may have work of this run.
    pub is_busy: bool,
    /// The end of the earlier work that was not waited for, and the handle of its stream, which may be gone.
    pending: Option<(usize, Fence)>,
    /// Dropped once the work queued so far is done.
    retired: Vec<Box<dyn Send>>,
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
        let arena = (options.initial_arena_bytes > 0).then(|| device.alloc(options.initial_arena_bytes));
        let (arena, staging) = (arena.transpose().on_device()?, Staging::new(device).on_device()?);
        let faults = Arc::new(Faults::new(device)?);
        let counters = device.alloc(4 * MOST_COUNTERS as usize).on_device()?;
        // SAFETY: the workspace keeps the buffer until the fence is reached.
        let cleared = unsafe { own.fill(counters.address(), 0, counters.bytes()) }.and_then(|()| own.fence());
        let queue = Queue {
            stream: own.clone(),
            staging,
            arena,
            generation: 0,
            blocks: true,
            has_run: false,
            is_busy: false,
            pending: Some((own.raw(), cleared.on_device()?)),
            retired: Vec::new(),
        };
        let (device, handles) = (device.clone(), Arc::new(Handles::new(device, options.handles.clone())));
        Ok(Arc::new(Self {
            device,
            handles,
            counters,
            faults,
            fast,
            own,
            spares: Arc::default(),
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

    /// Waits for every run so far, and reports a fault in any.
    pub fn synchronize(&self) -> Result<()> {
        let waited = self.queue().wait();
        graveyard::collect(usize::MAX);
        waited.and(self.faults.take())
    }

    fn fast_buffer(&self) -> Option<&GpuMemory> {
        GpuMemory::of(self.fast.as_ref()?.buffer.as_ref()?)
    }
}

impl Queue {
    pub fn wait(&mut self) -> Result<()> {
        if let Some((_, fence)) = self.pending.take() {
            fence.synchronize().on_device()?;
        }
        if std::mem::take(&mut self.is_busy) {
            self.stream.synchronize().on_device()?;
        }
        self.retired.clear();
        Ok(())
    }

    pub fn retire(&mut self, remains: impl Send + 'static) {
        if self.is_busy || self.pending.is_some() {
            self.retired.push(Box::new(remains));
        }
    }

    /// Lets later work on this stream reuse a buffer at once, and other work once this stream is done with it.
    fn release(&mut self, buffer: DeviceBuffer) -> Result<()> {
        if self.is_busy || self.pending.is_some() {
            buffer.hold_until(&self.stream.fence().on_device()?);
        }
        Ok(())
    }

    pub fn arena(&self) -> Option<&DeviceBuffer> {
        self.arena.as_ref()
    }

    /// The arena's address.
    pub fn reserve(&mut self, bytes: usize) -> Result<u64> {
        if let Some(arena) = self.arena.as_ref().filter(|arena| arena.bytes() >= bytes) {
            return Ok(arena.address());
        }
        self.generation += 1;
        let outgrown = self.arena.as_ref().map_or(0, DeviceBuffer::bytes);
        self.arena.take().map_or(Ok(()), |arena| self.release(arena))?;
        if self.blocks && outgrown >= LARGE_ARENA {
            self.stream.device().shrink().on_device()?;
        }
        // Once shapes are seen to vary, headroom keeps growing rare. Where outgrown arenas stay in the pool, it must
        // also keep their sum small.
        let headroom = if self.blocks { bytes / 8 } else { bytes / 2 };
        let roomy = bytes.next_power_of_two().min(bytes.saturating_add(headroom.max(LARGE_ARENA)));
        let arena = self.stream.alloc(if self.has_run { roomy } else { bytes }).or_else(|_| self.stream.alloc(bytes));
        Ok(self.arena.insert(arena.on_device()?).address())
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

fn address(tensor: &Tensor) -> Result<u64> {
    GpuMemory::of(tensor).map(GpuMemory::address).ok_or_else(|| error!(Input, "a tensor is on another kind of device"))
}

impl Remote for GpuWorkspace {
    fn begin(&self, inputs: &[&Tensor], on_device: bool) -> Result<()> {
        let _context = self.device.enter().on_device()?;
        let mut queue = self.queue();
        let is_captured = !Arc::ptr_eq(&queue.stream, &self.own) && queue.stream.is_capturing().on_device()?;
        ensure!(!is_captured, Device, "the stream is being captured into a graph, which a run cannot be part of");
        if self.faults.any() {
            queue.wait().and(self.faults.take()).map_err(|error| error.at("an earlier run failed"))?;
        }
        if let Some((_, fence)) = queue.pending.as_ref().filter(|(stream, _)| *stream != queue.stream.raw()) {
            queue.stream.wait_for(fence).on_device()?;
        }
        for memory in inputs.iter().filter_map(|input| GpuMemory::of(input)) {
            let (theirs, ours) = (memory.device().info().ordinal, self.device.info().ordinal);
            let is_near = theirs == ours || memory.kind() != MemoryKind::Device;
            ensure!(is_near, Input, "an input is on GPU {theirs}, and the model on GPU {ours}");
            memory.order(&queue.stream, false)?;
        }
        self.fast_buffer().map_or(Ok(()), |buffer| buffer.order(&queue.stream, true))?;
        queue.blocks = !on_device;
        Ok(())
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
            // A run that fails drops the outputs that it has detached, which nothing may still be writing.
            queue.stream.alloc(roomy).on_device().inspect_err(|_| _ = queue.wait())?
        };
        drop(spares);
        GpuMemory::intermediate(&self.device, buffer, &self.spares, dtype, shape)
    }

    fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        let copy = self.allocate(tensor.dtype(), tensor.shape())?;
        let Queue { stream, staging, is_busy, .. } = &mut *self.queue();
        *is_busy = true;
        // SAFETY: the copy has room, and its buffer is reused only by this workspace's later work.
        unsafe { staging.upload(stream, address(&copy)?, tensor.bytes()) }.on_device()?;
        Ok(copy)
    }

    fn download(&self, tensor: &Tensor) -> Result<Tensor> {
        let (mut copy, mut queue) = (Tensor::zeros(tensor.dtype(), tensor.shape())?, self.queue());
        let Queue { stream, staging, is_busy, .. } = &mut *queue;
        *is_busy = true;
        // SAFETY: the tensor holds that many bytes, and the wait follows.
        let copied = unsafe { staging.download(stream, vec![(copy.bytes_mut(), address(tensor)?)]) };
        copied.on_device().and(queue.wait()).and(self.faults.take()).map(|()| copy)
    }

    fn detach(&self, output: Tensor) -> Result<Tensor> {
        let is_alone = output.device_memory().is_some_and(|memory| Arc::strong_count(memory) == 1);
        if is_alone && GpuMemory::of(&output).is_some_and(|memory| memory.leave_home(&self.faults)) {
            return Ok(output);
        }
        let copy = self.allocate(output.dtype(), output.shape())?;
        self.queue().is_busy = true;
        // SAFETY: both have this size. The source is an intermediate, or an input that `finish` tells of the use.
        unsafe { self.stream().copy(address(&copy)?, address(&output)?, copy.byte_len()) }.on_device()?;
        self.detach(copy)
    }

    fn finish(&self, inputs: &[&Tensor], outputs: &[Tensor]) -> Result<()> {
        let mut queue = self.queue();
        queue.has_run = true;
        let outcome = if queue.blocks {
            queue.wait().and(self.faults.take())
        } else {
            let fence = queue.stream.fence().on_device()?;
            let inputs = inputs.iter().filter_map(|input| Some((GpuMemory::of(input)?, false)));
            let written = outputs.iter().filter_map(GpuMemory::of).chain(self.fast_buffer());
            for (memory, writes) in inputs.chain(written.map(|memory| (memory, true))) {
                memory.note(&queue.stream, &fence, writes);
            }
            if !queue.retired.is_empty() {
                graveyard::bury(vec![fence.clone()], Box::new(std::mem::take(&mut queue.retired)));
            }
            (queue.pending, queue.is_busy) = (Some((queue.stream.raw(), fence)), false);
            Ok(())
        };
        drop(queue);
        graveyard::collect(1);
        outcome
    }
}

impl Drop for GpuWorkspace {
    fn drop(&mut self) {
        // A device that has failed runs nothing more.
        _ = self.queue().wait();
        graveyard::collect(usize::MAX);
    }
}
