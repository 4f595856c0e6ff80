//! A model's GPU backend, and the workspaces that its contexts ask for.

use std::sync::{Arc, Mutex, Weak};

use scull_compile::backend::own_workspace;
use scull_compile::{Backend, Execution, Program};
use scull_gpu::{GpuBackend, GpuOptions, GpuWorkspace, PinnedPool};

use super::fork::libraries;
use super::{Flags, Gpu, Settings, Stream};
use crate::loaded::{Compiled, Loaded};
use crate::model::lock;
use crate::{DType, Result};

pub(crate) struct OnGpu {
    gpu: Gpu,
    options: GpuOptions,
    pinned: Arc<PinnedPool>,
    /// The model compiled again, for contexts that switch TF32 or tensor cores.
    variants: Mutex<Vec<(GpuOptions, Arc<Compiled>)>>,
}

/// How copies are made on the host of a model on a GPU: by several threads, and by default into no pinned memory.
#[derive(Clone, Default)]
pub(crate) struct HostMemory(Arc<Weak<PinnedPool>>);

impl HostMemory {
    pub fn take(&self, dtype: DType, shape: &[usize]) -> Option<scull_ir::Tensor> {
        self.0.upgrade()?.take(Arc::as_ptr(&self.0).addr(), dtype, shape)
    }

    pub fn fill(&self, target: &mut [u8], write: &(dyn Fn(usize, &mut [u8]) + Sync)) {
        scull_gpu::fill_on_host(target, write);
    }
}

pub(super) fn backend(options: &GpuOptions) -> Result<GpuBackend> {
    libraries().and_then(|_| GpuBackend::new(options.clone()))
}

impl OnGpu {
    pub fn open(flags: Flags) -> Result<(Box<dyn Backend>, Self)> {
        flags.check_selected(flags.gpu.ordinal)?;
        let backend = backend(&flags.gpu)?;
        let gpu = Gpu(backend.device().clone());
        flags.prepare_pool(&gpu);
        Ok((
            Box::new(backend),
            Self { pinned: PinnedPool::of(&gpu.0), gpu, options: flags.gpu, variants: Mutex::default() },
        ))
    }

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    pub fn host_memory(&self) -> HostMemory {
        HostMemory(Arc::new(Arc::downgrade(&self.pinned)))
    }

    pub fn start(&self, program: &Program, settings: &Settings) -> Result<Execution> {
        let execution = program.start_in(GpuWorkspace::new(&self.gpu.0, &settings.workspace)?)?;
        use_stream(&execution, settings.stream.as_ref()).map(|()| execution)
    }

    pub fn compiled_for(&self, model: &Loaded, usual: &Arc<Compiled>, settings: &Settings) -> Result<Arc<Compiled>> {
        let options = settings.applied_to(&self.options);
        if options == self.options {
            return Ok(usual.clone());
        }
        let mut variants = lock(&self.variants);
        if let Some((_, known)) = variants.iter().find(|(known, _)| *known == options) {
            return Ok(known.clone());
        }
        let backend = Box::new(GpuBackend::new(options.clone())?);
        let compiled =
            Compiled::new(model.import_again("compiling the model for other tensor-core settings")?, backend)?;
        variants.push((options, compiled.clone()));
        Ok(compiled)
    }
}

pub(super) fn use_stream(execution: &Execution, stream: Option<&Stream>) -> Result<()> {
    let workspace = own_workspace::<GpuWorkspace>(execution.workspace())?;
    workspace.set_stream(stream.map(|stream| stream.0.clone()));
    Ok(())
}
