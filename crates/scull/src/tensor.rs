//! The tensors that callers pass and receive.

use std::fmt;

use crate::{DType, Element, Result};

/// A dense row-major array in host memory. Clones share their data until one is written to.
#[derive(Clone, PartialEq)]
pub struct Tensor(pub(crate) scull_ir::Tensor);

impl Tensor {
    /// Copies `values`, whose count must be the product of `shape`.
    pub fn new<T: Element>(shape: &[usize], values: &[T]) -> Result<Self> {
        scull_ir::Tensor::from_slice(shape, values).map(Self)
    }

    /// A tensor of zeros, to be filled in place through [`Tensor::as_slice_mut`].
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        scull_ir::Tensor::zeros(dtype, shape).map(Self)
    }

    /// Copies little-endian elements of any type.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        scull_ir::Tensor::copy_from_bytes(dtype, shape, bytes).map(Self)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// The elements, or an error if they are not of type `T`. Booleans are read as `u8`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.0.as_slice()
    }

    /// As [`Tensor::as_slice`], for writing. A boolean must stay 0 or 1.
    pub fn as_slice_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        self.0.as_slice_mut()
    }

    /// The elements as little-endian bytes.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
