//! What a caller can choose for one context.

use scull_gpu::{GpuOptions, WorkspaceOptions};
use scull_ir::{bail, error};

use crate::gpu::Stream;
use crate::{Precision, Result, flags};

const NAMES: &str = "fast_memory_bytes, initial_arena_bytes, stream_priority, tensor_cores, tf32";

#[derive(Clone, Default)]
pub(crate) struct Settings {
    pub stream: Option<Stream>,
    pub workspace: WorkspaceOptions,
    tf32: Option<bool>,
    tensor_cores: Option<bool>,
}

impl Settings {
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let invalid = |expected| error!(Option, "the context option {name} must be {expected}, found '{value}'");
        let bytes = || value.trim().parse::<usize>().map_err(|_| invalid("a number of bytes"));
        let switch = || flags::boolean(value.trim()).ok_or_else(|| invalid("true, false, 1 or 0"));
        match name {
            "fast_memory_bytes" => self.workspace.fast_bytes = bytes()?,
            "initial_arena_bytes" => self.workspace.initial_arena_bytes = bytes()?,
            "stream_priority" => {
                self.workspace.priority = Some(value.trim().parse().map_err(|_| invalid("a whole number"))?)
            }
            "tensor_cores" => self.tensor_cores = Some(switch()?),
            "tf32" => self.tf32 = Some(switch()?),
            _ => bail!(Option, "unknown context option '{name}': the options are {NAMES}"),
        }
        Ok(())
    }

    /// The options that a model's kernels must be compiled with, for this context.
    pub fn applied_to(&self, model: &GpuOptions) -> GpuOptions {
        let precision = match (model.precision, self.tf32) {
            (Precision::F32, Some(true)) => Precision::Tf32,
            (Precision::Tf32, Some(false)) => Precision::F32,
            (precision, _) => precision,
        };
        GpuOptions { precision, tensor_cores: self.tensor_cores.unwrap_or(model.tensor_cores), ..model.clone() }
    }
}
