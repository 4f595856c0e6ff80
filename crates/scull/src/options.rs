//! How and where a model is to run.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use scull_compile::Backend;
use scull_cpu::{CpuBackend, CpuOptions};
use scull_ir::{ensure, error};

use crate::gpu::{Flags, OnGpu};
use crate::processing::Processing;
use crate::{Error, Precision, Preparation, Reduction, Result, Selector, ThreadPool};

/// Where a model runs. Written `cpu`, `gpu`, `gpu:N` or `reference`. A bare `gpu` is the first that
/// `FLAGS_selected_gpus` names, or else GPU 0. `cuda` is read as `gpu`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The host's processor.
    #[default]
    Cpu,
    /// The GPU with this ordinal. If it cannot be used, loading fails: nothing falls back to the CPU.
    Gpu(usize),
    /// The slow, unoptimised interpreter that the other devices are tested against.
    Reference,
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().replacen("cuda", "gpu", 1).as_str() {
            "cpu" => Some(Self::Cpu),
            "gpu" => Some(Self::Gpu(Options::new().first_gpu()?)),
            "reference" => Some(Self::Reference),
            other => other.strip_prefix("gpu:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Gpu),
        }
        .ok_or_else(|| error!(Option, "unknown device '{text}': expected cpu, gpu, gpu:N or reference"))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Gpu(ordinal) => write!(f, "gpu:{ordinal}"),
            Self::Reference => f.write_str("reference"),
        }
    }
}

/// Settings for [`Model::load`](crate::Model::load). The defaults are the CPU, f32 and every core the process may use.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    pub(crate) device: Device,
    pub(crate) precision: Precision,
    threads: Option<usize>,
    thread_pool: Option<ThreadPool>,
    pub(crate) params: Option<PathBuf>,
    pub(crate) flags: Vec<(String, String)>,
    processing: Processing,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Where the model runs.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// How f32 arithmetic is carried out. Loading fails if the device does not have this precision.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// The number of CPU threads, the caller's included. It has no effect on other devices.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), thread_pool: None, ..self }
    }

    /// CPU threads to share with other models, in place of [`Options::threads`].
    pub fn thread_pool(self, pool: &ThreadPool) -> Self {
        Self { threads: None, thread_pool: Some(pool.clone()), ..self }
    }

    /// A Paddle model's parameters file, if it is not beside the graph under the same name.
    pub fn params(self, path: impl Into<PathBuf>) -> Self {
        Self { params: Some(path.into()), ..self }
    }

    /// Sets a flag such as `cudnn_deterministic`, overriding its `FLAGS_*` variable. The prefix is optional here.
    /// Loading fails on an unknown name or a bad value.
    pub fn flag(mut self, name: &str, value: impl ToString) -> Self {
        self.flags.push((name.into(), value.to_string()));
        self
    }

    /// As [`Options::flag`], unless the flag has been set, here or by its variable.
    pub fn flag_default(mut self, name: &str, value: impl ToString) -> Self {
        let variable = format!("FLAGS_{}", name.strip_prefix("FLAGS_").unwrap_or(name));
        if std::env::var_os(variable).is_none_or(|value| value.is_empty()) {
            self.flags.insert(0, (name.into(), value.to_string()));
        }
        self
    }

    /// Has all the models that are loaded with these options share their CPU threads.
    pub fn sharing_threads(self) -> Result<Self> {
        ensure!(self.threads != Some(0), Option, "the number of threads must be at least 1");
        let is_needed = self.device == Device::Cpu && self.thread_pool.is_none();
        let pool = is_needed.then(|| ThreadPool::new(self.thread_count())).transpose()?;
        Ok(pool.iter().fold(self, Self::thread_pool))
    }

    /// The number of CPU threads that was chosen, or else the default.
    pub fn thread_count(&self) -> usize {
        self.thread_pool.as_ref().map(ThreadPool::threads).or(self.threads).unwrap_or_else(scull_cpu::default_threads)
    }

    /// Has the model make one of its inputs of pictures, on its device. What that adds to the inputs follows this one.
    pub fn prepare(mut self, input: impl Into<Selector>, preparation: Preparation) -> Self {
        self.processing.preparations.push((input.into(), preparation));
        self
    }

    /// Has the model give these outputs alone, in this order, and skip the work that only others need. A name may also be
    /// that of a float tensor on the way to an output.
    pub fn outputs(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.processing.outputs = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Has the model reduce one of its outputs, on its device.
    pub fn reduce(mut self, output: impl Into<Selector>, reduction: Reduction) -> Self {
        self.processing.reductions.push((output.into(), reduction));
        self
    }

    /// The value that a flag would have under these options and the current environment. `flash_attn_available` and
    /// `mem_efficient_attn_available` tell whether that kernel can run on the chosen device and is not turned off.
    pub fn flag_value(&self, name: &str) -> Result<String> {
        self.flags()?.value_on(self.device, name)
    }

    /// The first GPU that `selected_gpus` names under these options and the current environment, or else 0.
    pub fn first_gpu(&self) -> Result<usize> {
        self.flags().map(|flags| flags.first_gpu())
    }

    /// The GPUs that `selected_gpus` names, or else all. With no GPU it is 0, which then fails to open.
    pub fn selected_gpus(&self) -> Result<Vec<usize>> {
        let named = self.flags()?.selected_gpus;
        Ok(if named.is_empty() { (0..crate::gpu::report::list().len().max(1)).collect() } else { named })
    }

    /// The device as a model would drive it, such as `cpu (avx2, 2 threads)`. Fails as loading would if it cannot be used.
    pub fn device_description(&self) -> Result<String> {
        Ok(self.open()?.backend.map_or_else(|| self.device.to_string(), |backend| backend.description()))
    }

    fn flags(&self) -> Result<Flags> {
        Ok(Flags::from_environment(&self.flags)?.aimed_at(self.device, self.precision))
    }

    pub(crate) fn open(&self) -> Result<Opened> {
        ensure!(self.threads != Some(0), Option, "the number of threads must be at least 1");
        let Self { precision, threads, .. } = *self;
        let flags = self.flags()?;
        let (backend, gpu) = match self.device {
            Device::Cpu => {
                let backend = match &self.thread_pool {
                    Some(pool) => CpuBackend::with_pool(precision, &pool.0)?,
                    None => CpuBackend::new(CpuOptions { threads, precision })?,
                };
                (Some(Box::new(backend) as Box<dyn Backend>), None)
            }
            Device::Gpu(_) => {
                let (backend, gpu) = OnGpu::open(flags)?;
                (Some(backend), Some(gpu))
            }
            Device::Reference => {
                ensure!(precision == Precision::F32, Option, "the reference interpreter does not run in {precision}");
                (None, None)
            }
        };
        Ok(Opened { backend, gpu, processing: self.processing.clone() })
    }
}

/// A device that is ready for a model. The reference interpreter needs no backend.
pub(crate) struct Opened {
    pub backend: Option<Box<dyn Backend>>,
    pub gpu: Option<OnGpu>,
    pub processing: Processing,
}
