//! Runs Paddle and ONNX models on a CPU or an NVIDIA GPU. A model is compiled once and takes any input shape.
//!
//! ```no_run
//! use scull::{Device, Model, Options, Precision, Tensor};
//!
//! let options = Options::new().device(Device::Gpu(0)).precision(Precision::F16);
//! let model = Model::load("resnet50/inference.json", &options)?;
//! let image = Tensor::new(&[1, 3, 224, 224], &vec![0.5f32; 3 * 224 * 224])?;
//! let outputs = model.run(&[("x", &image)])?;
//! let scores: &[f32] = outputs[0].as_slice()?;
//! # Ok::<(), scull::Error>(())
//! ```

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod context;
mod flags;
#[cfg(feature = "hub")]
mod hub;
#[doc(hidden)]
pub mod internal;
mod model;
mod options;
mod tensor;

pub use context::Context;
#[cfg(feature = "hub")]
pub use hub::download;
pub use model::{Model, TensorInfo};
pub use options::{Device, Options};
pub use scull_ir::{DType, Element, Error, ErrorKind, Precision, Result};
pub use tensor::Tensor;
