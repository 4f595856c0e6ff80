//! A device with the options and the compiler that a model's kernels are made with.

use std::sync::Arc;
use std::time::Instant;

use scull_device::{Compiler, Device, Function, Libraries};
use scull_ir::Result;

use crate::plan::{Source, Target};
use crate::{GpuOptions, OnDevice};

pub struct Gpu {
    pub device: Device,
    pub target: Target,
    pub options: GpuOptions,
    /// What its kernels are compiled for.
    pub architecture: String,
    compiler: Compiler,
}

/// A kernel on the device.
#[derive(Clone)]
pub struct Compiled {
    pub function: Function,
    /// The most of its blocks that can form a cluster.
    pub largest_cluster: i64,
}

/// NVRTC's options. Everything in a kernel's file is device code.
pub const COMPILER_OPTIONS: [&str; 2] = ["--std=c++17", "--device-as-default-execution-space"];

impl Gpu {
    pub fn open(libraries: &Arc<Libraries>, options: GpuOptions) -> Result<Self> {
        let device = Device::start_opening(libraries, options.ordinal).on_device()?;
        device.info().check_supported().on_device()?;
        let (architecture, target) = (
            device.info().architecture.clone(),
            Target::new(device.info(), libraries.runtime_version().ok(), &options),
        );
        Ok(Self { device, target, options, architecture, compiler: Compiler::new(libraries) })
    }

    pub fn cached_code(&self, source: &Source) -> Option<Vec<u8>> {
        self.compiler.cached(&source.text(), &self.architecture, &COMPILER_OPTIONS)
    }

    /// Does not call the driver.
    pub fn compile(&self, source: &Source) -> Result<Vec<u8>> {
        let start = Instant::now();
        let code = self.compiler.compile(&source.text(), &self.architecture, &COMPILER_OPTIONS);
        tracing::debug!("compiled a {} kernel in {:.0?}", source.template.name(), start.elapsed());
        of_kernel(source, code)
    }

    pub fn load(&self, source: &Source, code: &[u8]) -> Result<Compiled> {
        let build = || {
            let function = self.device.load_module(code)?.function(source.template.name())?;
            let shared_bytes = self.target.shared_bytes;
            function.set_max_shared_bytes(shared_bytes as u32)?;
            // Kernels that divide on-chip memory differently cannot share a multiprocessor, and so cannot overlap.
            function.set_shared_carveout(100)?;
            // What fits with all the shared memory fits for every shape.
            let allowed = match self.target.has_clusters() && source.forms_clusters() {
                true => function.largest_cluster(source.threads as u32, shared_bytes as u32)?,
                false => 1,
            };
            Ok(Compiled { function, largest_cluster: self.target.largest_cluster.min(allowed.into()) })
        };
        of_kernel(source, build())
    }
}

fn of_kernel<T>(source: &Source, result: scull_device::Result<T>) -> Result<T> {
    result.on_device().map_err(|error| error.at(format_args!("the {} kernel", source.template.name())))
}
