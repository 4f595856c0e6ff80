//! A plan on the device: its compiled kernels and the one copy of its constants.

use std::any::Any;
use std::collections::BTreeSet;
use std::num::NonZero;
use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;

use scull_compile::backend::{Executable, Runner, Workspace};
use scull_device::{DeviceBuffer, Function, Priority};
use scull_ir::{Result, ensure, error};

use crate::OnDevice;
use crate::backend::Gpu;
use crate::faults::Reporting;
use crate::handles::{Borrowed, Handles};
use crate::launch::{ALIGNMENT, Binder, MOST_ELEMENTS};
use crate::plan::{Home, Plan, Variant};
use crate::runner::GpuRunner;
use crate::size::Scope;
use crate::workspace::{GpuWorkspace, WorkspaceOptions};

#[derive(Clone)]
pub struct Loaded(Arc<Resident>);

pub struct Resident {
    pub plan: Plan,
    /// By buffer: where each constant lies, and zero for the others.
    pub constants: Vec<u64>,
    /// The input and output buffers, in order.
    pub ports: Vec<usize>,
    /// By task: the buffers that it may touch, each once.
    pub touched: Vec<Vec<usize>>,
    /// By source.
    functions: Vec<OnceLock<Result<Function>>>,
    weights: DeviceBuffer,
    pub gpu: Arc<Gpu>,
}

impl Deref for Loaded {
    type Target = Resident;

    fn deref(&self) -> &Resident {
        &self.0
    }
}

impl Loaded {
    pub fn new(gpu: &Arc<Gpu>, plan: Plan) -> Result<Self> {
        let (mut offsets, mut bytes) = (Vec::new(), 0);
        for buffer in &plan.buffers {
            let elements = buffer.elements.fixed().filter(|_| buffer.is_constant());
            ensure!(
                elements.is_none_or(|count| count <= MOST_ELEMENTS),
                Unsupported,
                "a constant is too large for the GPU"
            );
            // A constant that is only packed, and never read by a task, needs no room of its own.
            let is_kept = buffer.lifetime.is_some() || matches!(buffer.home, Home::Packed);
            let elements = elements.filter(|_| is_kept);
            offsets.push(elements.map(|_| bytes as u64));
            bytes += (elements.unwrap_or(0) as usize * buffer.dtype.size()).next_multiple_of(ALIGNMENT);
        }
        let weights = gpu.device.alloc(bytes).on_device()?;
        let constants = offsets.iter().map(|offset| offset.map_or(0, |offset| weights.address() + offset)).collect();
        let functions = plan.sources.iter().map(|_| OnceLock::new()).collect();
        let is_port = |&buffer: &usize| matches!(plan.buffers[buffer].home, Home::Input(_) | Home::Output(_));
        let ports = (0..plan.buffers.len()).filter(is_port).collect();
        let touched = plan.tasks.iter().map(|task| Vec::from_iter(task.buffers().collect::<BTreeSet<_>>())).collect();
        let mut resident = Resident { plan, constants, ports, touched, functions, weights, gpu: gpu.clone() };

        let variants = resident.plan.tasks.iter().flat_map(|task| &task.variants).chain(&resident.plan.packing);
        let eager = variants.filter(|variant| variant.eager).map(|variant| variant.source).collect();
        resident.compile(eager, usize::MAX, &|| false)?;
        resident.upload_constants()?;
        for buffer in &mut resident.plan.buffers {
            if let Home::Constant(tensor) = &mut buffer.home {
                *tensor = None;
            }
        }
        Ok(Self(Arc::new(resident)))
    }
}

impl Resident {
    /// Compiles the kernel unless that has been done.
    pub fn function(&self, source: usize) -> Result<&Function> {
        self.functions[source]
            .get_or_init(|| self.gpu.compile(&self.plan.sources[source]))
            .as_ref()
            .map_err(Clone::clone)
    }

    /// Compiles kernels on up to `threads` cores, and gives the first failure. Stops early once `cancelled` says so.
    pub fn compile(
        &self,
        mut sources: Vec<usize>,
        threads: usize,
        cancelled: &(dyn Fn() -> bool + Sync),
    ) -> Result<()> {
        sources.retain(|&source| self.functions[source].get().is_none());
        // Products have the longest generated parts and take the longest, so they start first.
        sources.sort_by_key(|&source| (std::cmp::Reverse(self.plan.sources[source].generated.len()), source));
        sources.dedup();
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(&source) = sources.get(next.fetch_add(1, Ordering::Relaxed)).filter(|_| !cancelled()) {
                _ = self.function(source);
            }
        };
        let threads = thread::available_parallelism().map_or(1, NonZero::get).min(threads).min(sources.len());
        thread::scope(|scope| {
            for _ in 1..threads {
                // Whatever a thread that cannot start would have done is left to the others.
                _ = thread::Builder::new().stack_size(COMPILER_STACK).spawn_scoped(scope, work);
            }
            work();
        });
        if threads > 1 {
            scull_device::trim_heap();
        }
        sources.iter().filter_map(|&source| self.functions[source].get()?.clone().err()).next().map_or(Ok(()), Err)
    }

    /// Uploads the constants that tasks read, and packs the others on the device as they pass through one buffer.
    fn upload_constants(&self) -> Result<()> {
        let tensor = |buffer: usize| match &self.plan.buffers[buffer].home {
            Home::Constant(tensor) => tensor.as_ref(),
            _ => None,
        };
        let source_of = |packing: &Variant| {
            let found = packing.kernel.buffers().find_map(|buffer| Some((buffer, tensor(buffer)?.bytes())));
            found.ok_or_else(|| error!(Device, "a packed constant has no source"))
        };
        let sources = self.plan.packing.iter().map(source_of).collect::<Result<Vec<_>>>()?;
        let largest = sources.iter().map(|(_, bytes)| bytes.len()).max().unwrap_or(0);
        let passage = self.gpu.device.alloc_unpooled(largest).on_device()?;
        let handles = Handles::new(&self.gpu.device, Borrowed::default());
        let stream = self.gpu.device.stream(Priority::Normal).on_device()?;
        let queue = || {
            // SAFETY: every range lies in `weights` or `passage`, which outlive the wait below, and the kernels'
            // arguments come from the plan that sized both.
            unsafe {
                stream.fill(self.weights.address(), 0, self.weights.bytes()).on_device()?;
                for (buffer, &address) in self.constants.iter().enumerate().filter(|(_, address)| **address != 0) {
                    stream.upload(address, tensor(buffer).map_or(&[], |tensor| tensor.bytes())).on_device()?;
                }
                let mut addresses = self.constants.clone();
                for (packing, &(buffer, bytes)) in self.plan.packing.iter().zip(&sources) {
                    addresses[buffer] = passage.address();
                    stream.upload(passage.address(), bytes).on_device()?;
                    let binder = Binder {
                        resident: self,
                        scope: Scope::new(&[]),
                        addresses: &addresses,
                        counters: 0,
                        fault: Reporting::default(),
                        handles: &handles,
                        window: None,
                    };
                    binder.launch(packing, 1)?.alone().queue(&stream)?;
                }
            }
            Ok(())
        };
        queue().and(stream.synchronize().on_device())
    }
}

/// NVRTC recurses deeply, and expects a main thread's stack.
pub const COMPILER_STACK: usize = 16 << 20;

impl Executable for Loaded {
    fn start(&self) -> Result<Box<dyn Runner>> {
        Ok(Box::new(GpuRunner::new(self.clone())?))
    }

    fn start_sharing(&self, shared: &mut Option<Arc<dyn Workspace>>) -> Result<Box<dyn Runner>> {
        let workspace: Arc<dyn Any + Send + Sync> = match shared {
            Some(workspace) => workspace.clone(),
            None => shared.insert(GpuWorkspace::new(&self.gpu.device, &WorkspaceOptions::default())?).clone(),
        };
        let workspace = workspace.downcast().map_err(|_| error!(Device, "the workspace belongs to another backend"))?;
        Ok(Box::new(GpuRunner::sharing(self.clone(), workspace)))
    }

    fn weight_bytes(&self) -> usize {
        self.weights.bytes()
    }
}
