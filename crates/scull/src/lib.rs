//! Runs Paddle and ONNX models on a CPU or a GPU. A model is compiled once and takes any input shape.
//!
#![doc = include_str!("../../../docs/rust.md")]
#![deny(unsafe_code)]
#![warn(missing_docs)]

pub mod analysis;
mod bindings;
mod context;
pub mod gpu;
pub mod hosting;
#[cfg(feature = "hub")]
mod hub;
mod loaded;
mod logging;
mod model;
mod options;
mod processing;
mod queue;
mod tensor;
mod threads;
mod variants;

pub use bindings::{Bindings, OFFSETS_SUFFIX, Value};
pub use context::Context;
#[cfg(feature = "hub")]
pub use hub::{download, download_model};
pub use model::{Model, TensorInfo};
pub use options::{Device, Options};
pub use processing::{Preparation, Reduction, Selector};
pub use queue::{MAX_IN_FLIGHT, Pending};
pub use scull_import::Header;
pub use scull_ir::{DType, Element, Error, ErrorKind, Precision, Result};
pub use tensor::{Tensor, TensorPool};
pub use threads::ThreadPool;
