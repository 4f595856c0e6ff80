//! Internal to Scull, with no stable API: the GPU backend.
//!
//! A schedule is lowered once to a `plan` of kernels that take sizes as arguments, so any shape runs at first sight.
//! A shape that repeats is promoted in the background: first to a CUDA graph, then to a graph of the fastest candidates
//! among our own kernels, cuBLASLt and cuDNN.

mod backend;
mod executable;
mod kernel;
mod launch;
mod library;
mod lower;
mod options;
mod peaks;
mod plan;
mod promotion;
mod runner;
mod size;
#[cfg(test)]
mod tests;
mod transfer;
mod tuner;

pub use backend::GpuBackend;
pub use options::GpuOptions;

use scull_ir::{Error, ErrorKind};

/// Turns the device layer's errors into Scull's.
trait OnDevice<T> {
    fn on_device(self) -> Result<T, Error>;
}

impl<T> OnDevice<T> for scull_device::Result<T> {
    fn on_device(self) -> Result<T, Error> {
        self.map_err(|error| {
            use scull_device::Error::{Compile, OutOfMemory, OutOfPinnedMemory};
            if let Compile { log, .. } = &error {
                tracing::debug!("NVRTC's log: {log}");
            }
            let is_memory = matches!(error, OutOfMemory { .. } | OutOfPinnedMemory { .. });
            Error::new(if is_memory { ErrorKind::Memory } else { ErrorKind::Device }, error)
        })
    }
}
