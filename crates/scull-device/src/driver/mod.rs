//! Owned, context-aware forms of the driver's objects.

mod device;
mod graph;
mod kernel;
mod memory;
mod stream;
mod tensor_map;

pub use device::{ContextGuard, Device, DeviceInfo};
pub use graph::Graph;
pub(crate) use graph::between_captures;
pub use kernel::{Arguments, Function, LaunchConfig, Module};
pub use memory::{DeviceBuffer, PinnedBuffer};
pub use stream::{Event, Priority, Stream};
pub use tensor_map::{MappedTensor, Swizzle, TensorMap};
