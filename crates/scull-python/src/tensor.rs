//! `scull.gpu.Tensor`. `_native.pyi` documents it.

use numpy::PyArrayDescr;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyTuple};
use scull::gpu::{self, Memory, Stream};
use scull::hosting::error;

use crate::arrays::{carrier, name_of, to_array};
use crate::gpu::{Gpu, MEMORIES, stream_from};
use crate::{dlpack, raised};

#[pyclass(frozen, module = "scull.gpu")]
pub struct Tensor(pub gpu::Tensor);

/// Any library's tensor on a GPU, ready for `stream`, or by default for the default stream.
pub fn shared(
    what: &str,
    value: &Bound<'_, PyAny>,
    stream: Option<&Bound<'_, PyAny>>,
    writes: bool,
) -> PyResult<gpu::Tensor> {
    if let Ok(tensor) = value.cast::<Tensor>() {
        return Ok(tensor.get().0.clone());
    }
    let ordinal = dlpack::gpu_of(value)?.ok_or_else(|| raised(error!(Input, "{what} is not a tensor on a GPU")))?;
    let gpu = gpu::Gpu::open(ordinal).map_err(raised)?;
    let stream = stream_or_default(&gpu, stream)?;
    let tensor = dlpack::import(what, value, &gpu, &stream, writes)?;
    tensor.follow(&stream).map_err(raised)?;
    Ok(tensor)
}

fn stream_or_default(gpu: &gpu::Gpu, stream: Option<&Bound<'_, PyAny>>) -> PyResult<Stream> {
    // SAFETY: the default stream always exists.
    stream.map_or_else(|| unsafe { gpu.borrow_stream(0) }.map_err(raised), |stream| stream_from(gpu, stream))
}

#[pyfunction]
#[pyo3(signature = (tensor, stream = None))]
pub fn from_dlpack(tensor: &Bound<'_, PyAny>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<Tensor> {
    shared("the argument", tensor, stream, true).map(Tensor)
}

impl Tensor {
    /// Queues work on `stream`, or does it on a stream of its own and waits.
    fn queue(
        &self,
        py: Python<'_>,
        stream: Option<&Bound<'_, PyAny>>,
        work: impl FnOnce(&Stream) -> scull::Result<()> + Send,
    ) -> PyResult<()> {
        let gpu = self.0.gpu();
        let stream = stream.map(|stream| stream_from(&gpu, stream)).transpose()?;
        let outcome = py.detach(|| match stream {
            Some(stream) => work(&stream),
            None => gpu.stream(0).and_then(|stream| work(&stream).and(stream.synchronize())),
        });
        outcome.map_err(raised)
    }
}

#[pymethods]
impl Tensor {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        name_of(self.0.dtype())
    }

    #[getter]
    fn gpu(&self) -> Gpu {
        Gpu(self.0.gpu())
    }

    #[getter]
    fn memory(&self) -> &'static str {
        MEMORIES.into_iter().find(|&(_, memory)| memory == self.0.memory()).map_or("device", |(name, _)| name)
    }

    #[getter]
    fn _address(&self) -> u64 {
        self.0.raw_address()
    }

    fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let copy = py.detach(|| self.0.to_host()).map_err(raised)?;
        to_array(copy, &PyArrayDescr::new(py, carrier(self.0.dtype()))?)
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.synchronize()).map_err(raised)
    }

    #[pyo3(signature = (source, stream = None))]
    fn copy_from(&self, source: &Bound<'_, PyAny>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        // A stream belongs to one GPU, and the source may be on another.
        let is_near = dlpack::gpu_of(source)? == Some(self.0.gpu().ordinal());
        let from = shared("the source", source, stream.filter(|_| is_near), false)?;
        self.queue(source.py(), stream, |stream| self.0.copy_from(&from, stream))
    }

    #[pyo3(signature = (byte, stream = None))]
    fn fill(&self, py: Python<'_>, byte: u8, stream: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        self.queue(py, stream, |stream| self.0.fill(byte, stream))
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        dlpack::device_of(&self.0)
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (gpu, memory, usual) = (self.0.gpu(), self.0.memory(), dlpack::device_of(&self.0));
        let device = dl_device.unwrap_or(usual);
        let is_for_host = device.0 == dlpack::CPU;
        if is_for_host && memory == Memory::Device && copy != Some(false) {
            let keywords = max_version.map(|version| [("max_version", version)].into_py_dict(py)).transpose()?;
            return self.numpy(py)?.call_method("__dlpack__", (), keywords.as_ref());
        }
        if device != usual && !(memory == Memory::Managed && (is_for_host || device == dlpack::own_memory(&gpu))) {
            return Err(PyBufferError::new_err(format!("the tensor cannot be offered on DLPack's device {device:?}")));
        }
        let mut tensor = self.0.clone();
        if copy == Some(true) {
            tensor = py.detach(|| gpu::Tensor::zeros(&gpu, memory, tensor.dtype(), tensor.shape())).map_err(raised)?;
            Self(tensor.clone()).queue(py, None, |stream| tensor.copy_from(&self.0, stream))?;
        }
        if !is_for_host && !stream.is_some_and(|stream| stream.eq(-1).unwrap_or(false)) {
            tensor.address(&stream_or_default(&gpu, stream)?).map_err(raised)?;
        }
        // NumPy reads managed memory, and names no stream.
        if is_for_host || (memory == Memory::Managed && stream.is_none()) {
            py.detach(|| tensor.synchronize()).map_err(raised)?;
        }
        dlpack::export(py, tensor, device, max_version.is_some_and(|(major, _)| major >= 1))
    }

    fn __repr__(&self) -> String {
        format!("<scull.gpu.Tensor {:?}>", self.0)
    }
}
