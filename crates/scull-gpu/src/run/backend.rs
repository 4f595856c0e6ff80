//! The backend's face.

use std::sync::Arc;

use scull_compile::backend::{Backend, Executable, Offer, Peaks, Runner, Workspace, own_workspace};
use scull_compile::schedule::Schedule;
use scull_device::{Device, Libraries};
use scull_ir::{Graph, Node, Result, ensure};

use super::{GpuRunner, GpuWorkspace, WorkspaceOptions};
use crate::launch::{Gpu, Resident};
use crate::tune::Tuner;
use crate::{GpuOptions, lower};

pub struct GpuBackend {
    pub(crate) gpu: Arc<Gpu>,
    tuner: Arc<Tuner>,
}

pub(crate) struct GpuExecutable {
    gpu: Arc<Gpu>,
    tuner: Arc<Tuner>,
    segments: Vec<Arc<Resident>>,
    weight_bytes: usize,
}

impl GpuBackend {
    /// Fails if the GPU cannot be used, saying what is missing. cuBLASLt and cuDNN are optional and loaded later.
    pub fn new(options: GpuOptions) -> Result<Self> {
        Self::with_libraries(&Libraries::shared(), options)
    }

    pub(crate) fn with_libraries(libraries: &Arc<Libraries>, options: GpuOptions) -> Result<Self> {
        ensure!(
            !(options.deterministic && options.exhaustive_search),
            Option,
            "cudnn_deterministic and cudnn_exhaustive_search cannot both be set: timing does not always pick one winner"
        );
        let gpu = Gpu::open(libraries, options)?;
        Ok(Self { tuner: Arc::new(Tuner::new(&gpu.options)), gpu: Arc::new(gpu) })
    }

    pub(crate) fn executable(&self, schedules: Vec<Schedule>) -> Result<GpuExecutable> {
        let plans = schedules.into_iter().map(|schedule| lower::lower(schedule, &self.gpu.target));
        let (segments, weight_bytes) = Resident::all(&self.gpu, plans.collect::<Result<_>>()?)?;
        Ok(GpuExecutable { gpu: self.gpu.clone(), tuner: self.tuner.clone(), segments, weight_bytes })
    }

    pub fn device(&self) -> &Device {
        &self.gpu.device
    }

    /// What `flash_attn_available` reports: whether the device has the kernel and it is not turned off.
    pub fn flash_attention_available(&self) -> bool {
        self.gpu.target.flash_attention
    }

    /// What `mem_efficient_attn_available` reports.
    pub fn memory_efficient_attention_available(&self) -> bool {
        self.gpu.target.efficient_attention
    }
}

impl Backend for GpuBackend {
    fn description(&self) -> String {
        let info = self.gpu.device.info();
        format!("gpu:{} ({})", info.ordinal, info.name)
    }

    fn offer(&self) -> Offer {
        self.gpu.target.offer()
    }

    fn refusal(&self, graph: &Graph, node: &Node) -> Option<String> {
        lower::refusal(&self.gpu.target, graph, node)
    }

    fn load(&self, schedules: Vec<Schedule>) -> Result<Box<dyn Executable>> {
        Ok(Box::new(self.executable(schedules)?))
    }

    fn peaks(&self) -> Result<Peaks> {
        super::peaks::measure(self)
    }
}

impl GpuExecutable {
    pub fn own_runner(&self, segment: usize, workspace: &Arc<dyn Workspace>) -> Result<GpuRunner> {
        Ok(GpuRunner::new(self.segments[segment].clone(), self.tuner.clone(), own_workspace(workspace)?))
    }
}

impl Executable for GpuExecutable {
    fn weight_bytes(&self) -> usize {
        self.weight_bytes
    }

    fn workspace(&self) -> Result<Arc<dyn Workspace>> {
        Ok(GpuWorkspace::new(&self.gpu.device, &WorkspaceOptions::default())?)
    }

    fn runner(&self, segment: usize, workspace: &Arc<dyn Workspace>) -> Result<Box<dyn Runner>> {
        Ok(Box::new(self.own_runner(segment, workspace)?))
    }
}
