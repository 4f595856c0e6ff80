//! Owned, context-aware forms of the driver's objects.

mod cache;
mod context;
mod device;
mod graph;
mod info;
mod kernel;
mod ledger;
mod memory;
mod pointer;
mod pool;
mod stream;
mod tensor_map;

pub use cache::{AccessWindow, L2SetAside};
pub use context::ContextGuard;
pub use device::Device;
pub(crate) use device::{Opened, count, list};
pub(crate) use graph::between_captures;
pub use graph::{Graph, KernelLaunch};
pub use info::{DeviceInfo, Vendor, parse_selected_gpus};
pub use kernel::{Function, LaunchConfig, Module};
pub use memory::{DeviceBuffer, PinnedBuffer, Registration};
pub use pointer::{MemoryKind, PointerInfo};
pub use pool::MemoryStats;
pub use stream::{Event, Fence, Priority, Stream};
pub use tensor_map::{MappedTensor, Swizzle, TensorMap};
