//! NVIDIA's driver, NVRTC, cuBLASLt and cuDNN, found and loaded at run time.
//!
//! Nothing is linked, so one binary serves machines with and without a GPU. [`Libraries`] loads each library at its
//! first use. Every handle is released on drop, keeps its [`Device`] alive, and makes that device's context current
//! for the length of a call. Device addresses are plain `u64`s, so whatever reads or writes through one is `unsafe`.

#[macro_use]
mod sys;

pub mod blas;
mod compiler;
mod cubin_cache;
pub mod dnn;
mod driver;
mod element;
mod error;
mod libraries;
mod report;
mod search;

pub use compiler::Compiler;
pub use cubin_cache::{CubinCache, cache_folder};
pub use driver::{
    Arguments, ContextGuard, Device, DeviceBuffer, DeviceInfo, Event, Function, Graph, LaunchConfig, MappedTensor,
    Module, PinnedBuffer, Priority, Stream, Swizzle, TensorMap,
};
pub use element::Element;
pub use error::{Error, Result};
pub use libraries::{Libraries, Version};
pub use report::{Attempt, LibraryReport, Report};
pub use search::{Component, Origin, Search, set_site_packages};
