//! Memory for the copies that Paddle's handles make.

use numpy::PyArrayDescr;
use pyo3::prelude::*;
use scull::{DType, internal};
use scull_ir::Recycler;

use crate::arrays::{carrier, to_array};
use crate::raised;
use crate::tensor::Tensor;

/// Gives each array the memory of the last one that was dropped. NumPy's own large arrays, when their sizes vary, raise
/// glibc's thresholds and then stay in its heap.
#[pyclass(frozen, module = "scull._native")]
pub struct Copies(Recycler);

#[pymethods]
impl Copies {
    #[new]
    fn new() -> Self {
        Self(Recycler::for_output())
    }

    /// That many bytes, for the caller to overwrite.
    fn take<'py>(&self, py: Python<'py>, bytes: usize) -> PyResult<Bound<'py, PyAny>> {
        let memory = scull_ir::Tensor::recycled(DType::U8, &[bytes], &self.0).map_err(raised)?;
        to_array(internal::wrap(memory), &numpy::dtype::<u8>(py))
    }

    /// As `Tensor.numpy`.
    fn download<'py>(&self, py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
        let (dtype, shape) = (tensor.0.dtype(), tensor.0.shape());
        let mut copy = scull_ir::Tensor::recycled(dtype, shape, &self.0).map_err(raised)?;
        py.detach(|| internal::read_into(&tensor.0, copy.bytes_mut())).map_err(raised)?;
        to_array(internal::wrap(copy), &PyArrayDescr::new(py, carrier(dtype))?)
    }
}
