use std::cell::Cell;

use crate::Component;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Every variant prints as one line.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// `reason` says where the library was looked for and how to get it.
    #[error("{component} is not available: {reason}")]
    Unavailable { component: Component, reason: String },
    #[error("there is no GPU {ordinal}: the driver shows {count} (CUDA_VISIBLE_DEVICES can hide some)")]
    NoSuchDevice { ordinal: usize, count: usize },
    #[error("{function} failed with status {status}: {message}")]
    Call { function: &'static str, status: i32, message: String },
    #[error("GPU {ordinal} is out of memory: {requested} bytes were asked for, and {free} of {total} are free")]
    OutOfMemory { ordinal: usize, requested: usize, free: usize, total: usize },
    #[error(
        "GPU {ordinal} is out of memory: {requested} bytes were asked for, and {reserved} are held already under a \
         limit of {limit} (FLAGS_gpu_memory_limit_mb)"
    )]
    OverLimit { ordinal: usize, requested: usize, reserved: usize, limit: usize },
    #[error("out of pinned host memory: {requested} bytes were asked for")]
    OutOfPinnedMemory { requested: usize },
    /// `log` is the compiler's whole output.
    #[error("{} could not compile for {architecture}: {}", compiler_for(architecture), first_error(log))]
    Compile { architecture: String, log: String },
    /// A request that was refused before it reached a library.
    #[error("{0}")]
    Invalid(String),
}

thread_local! {
    static LAST_ERROR: Cell<Option<String>> = const { Cell::new(None) };
}

/// The last failure that a driver or library reported on this thread, which is then forgotten.
pub fn take_last_error() -> Option<String> {
    LAST_ERROR.take()
}

impl Error {
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::OutOfMemory { .. } | Self::OverLimit { .. } | Self::OutOfPinnedMemory { .. })
    }

    /// Makes this the thread's last error.
    pub(crate) fn noted(self) -> Self {
        // Objects are also released while a thread's variables are being destroyed.
        _ = LAST_ERROR.try_with(|last| last.set(Some(self.to_string())));
        self
    }
}

/// The compiler for an architecture's name.
pub(crate) fn compiler_for(architecture: &str) -> Component {
    if architecture.starts_with("gfx") { Component::Hiprtc } else { Component::Nvrtc }
}

fn first_error(log: &str) -> &str {
    log.lines().find(|line| line.contains("error")).or(log.lines().next()).unwrap_or("it gave no reason").trim()
}

/// Converts a size to the integer type a library takes.
pub(crate) fn narrow<T: TryFrom<usize>>(value: usize, what: &str) -> Result<T> {
    T::try_from(value).map_err(|_| Error::Invalid(format!("{what} is too large: {value}")))
}
