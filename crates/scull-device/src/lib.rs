//! The GPU vendors' drivers, compilers and libraries, found and loaded at run time.
//!
//! Nothing is linked, so one binary serves machines with and without a GPU. [`Libraries`] loads each library at its
//! first use. Every handle is released on drop, keeps its [`Device`] alive, and makes that device's context current
//! for the length of a call. Device addresses are plain `u64`s, so whatever reads or writes through one is `unsafe`.

#[macro_use]
mod sys;
#[macro_use]
mod session;

pub mod blas;
mod cards;
mod compiler;
mod component;
mod cubin_cache;
pub mod dnn;
mod driver;
mod element;
mod error;
mod exit;
mod heap;
mod libraries;
mod logging;
pub mod miopen;
mod opening;
mod report;
mod search;
pub mod solver;
pub mod sparse;
mod system;

pub use cards::OLDEST_CAPABILITY;
pub use compiler::Compiler;
pub use component::Component;
pub use cubin_cache::{CubinCache, cache_folder};
pub use driver::{
    AccessWindow, ContextGuard, Device, DeviceBuffer, DeviceInfo, Event, Fence, Function, Graph, KernelLaunch,
    L2SetAside, LaunchConfig, MappedTensor, MemoryKind, MemoryStats, Module, PinnedBuffer, PointerInfo, Priority,
    Registration, Stream, Swizzle, TensorMap, Vendor, parse_selected_gpus,
};
pub use element::Element;
pub use error::{Error, Result, take_last_error};
pub use exit::Unfinished;
pub use heap::trim_heap;
pub use libraries::{Libraries, Version};
pub use logging::log_level;
pub use report::{Attempt, DeviceReport, LibraryReport, Report};
pub use search::{Origin, Search, set_site_packages};
