//! The classes and functions of `scull.gpu`, but for its tensor. `_native.pyi` documents them.

use std::cell::RefCell;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyInt, PyTuple};
use scull::Options;
use scull::gpu::{self, Guard, Memory};
use scull::hosting::error;

use crate::arrays::{name_of, to_tensor};
use crate::tensor::Tensor;
use crate::{begin_use, dlpack, raised};

#[pyclass(frozen, eq, module = "scull.gpu")]
#[derive(PartialEq)]
pub struct Gpu(pub gpu::Gpu);

thread_local! {
    /// The `with` blocks that this thread is in. Each guard comes before the GPU that it borrows, to drop first.
    static ENTERED: RefCell<Vec<(Guard<'static>, Box<gpu::Gpu>)>> = const { RefCell::new(Vec::new()) };
}

#[pymethods]
impl Gpu {
    #[new]
    #[pyo3(signature = (ordinal = None))]
    fn new(py: Python<'_>, ordinal: Option<usize>) -> PyResult<Self> {
        begin_use();
        let first = || Options::new().first_gpu();
        py.detach(|| gpu::Gpu::open(ordinal.map_or_else(first, Ok)?)).map(Self).map_err(raised)
    }

    #[getter]
    fn ordinal(&self) -> usize {
        self.0.ordinal()
    }

    fn info<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let info = py.detach(|| self.0.info()).map_err(raised)?;
        let fields = PyDict::new(py);
        fields.set_item("name", info.name)?;
        fields.set_item("architecture", info.architecture)?;
        fields.set_item("compute_capability", info.compute_capability)?;
        fields.set_item("tensor_cores", info.tensor_cores)?;
        fields.set_item("multiprocessors", info.multiprocessors)?;
        fields.set_item("threads_per_block", info.threads_per_block)?;
        fields.set_item("threads_per_multiprocessor", info.threads_per_multiprocessor)?;
        fields.set_item("grid_limits", PyTuple::new(py, info.grid_limits)?)?;
        fields.set_item("stream_priorities", info.stream_priorities.into_inner())?;
        fields.set_item("memory_bytes", info.memory_bytes)?;
        fields.set_item("managed_memory", info.managed_memory)?;
        fields.set_item("oversubscription", info.oversubscription)?;
        fields.set_item("fast_memory_bytes", info.fast_memory_bytes)?;
        fields.set_item("driver_version", info.driver_version)?;
        fields.set_item("runtime_version", info.runtime_version)?;
        fields.set_item("cudnn_version", info.cudnn_version)?;
        py.import("scull.gpu")?.call_method("Info", (), Some(&fields))
    }

    fn memory<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let memory = py.detach(|| self.0.memory()).map_err(raised)?;
        let fields = PyDict::new(py);
        fields.set_item("used", memory.used)?;
        fields.set_item("peak", memory.peak)?;
        fields.set_item("reserved", memory.reserved)?;
        fields.set_item("available", memory.available)?;
        fields.set_item("smallest_chunk", memory.smallest_chunk)?;
        fields.set_item("limit", memory.limit)?;
        fields.set_item("free", memory.free)?;
        fields.set_item("pinned", memory.pinned)?;
        py.import("scull.gpu")?.call_method("MemoryStats", (), Some(&fields))
    }

    fn shrink(&self, py: Python<'_>) -> PyResult<usize> {
        py.detach(|| self.0.shrink()).map_err(raised)
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.synchronize()).map_err(raised)
    }

    #[pyo3(signature = (priority = 0))]
    fn stream(&self, priority: i32) -> PyResult<Stream> {
        self.0.stream(priority).map(Stream).map_err(raised)
    }

    #[pyo3(signature = (shape, dtype = "float32", memory = "device"))]
    fn zeros(&self, py: Python<'_>, shape: Vec<usize>, dtype: &str, memory: &str) -> PyResult<Tensor> {
        let (dtype, memory) = (dtype_named(dtype)?, memory_named(memory)?);
        py.detach(|| gpu::Tensor::zeros(&self.0, memory, dtype, &shape)).map(Tensor).map_err(raised)
    }

    #[pyo3(signature = (array, memory = "device"))]
    #[allow(clippy::wrong_self_convention, reason = "it is the Python name")]
    fn from_host(&self, array: &Bound<'_, PyAny>, memory: &str) -> PyResult<Tensor> {
        let (source, memory) = (to_tensor("array", array, None)?, memory_named(memory)?);
        array.py().detach(|| gpu::Tensor::from_host(&self.0, memory, &source)).map(Tensor).map_err(raised)
    }

    fn _borrow(&self, address: u64, shape: Vec<usize>, dtype: &str) -> PyResult<Tensor> {
        // SAFETY: the caller vouches for the memory, as ONNX Runtime's `bind_input` asks too.
        unsafe { gpu::Tensor::from_raw(&self.0, address, dtype_named(dtype)?, &shape, ()) }.map(Tensor).map_err(raised)
    }

    fn __enter__(this: PyRef<'_, Self>) -> PyResult<PyRef<'_, Self>> {
        let gpu = Box::new(this.0.clone());
        // SAFETY: the box does not move its contents, and is dropped after the guard.
        let guard = unsafe { &*std::ptr::from_ref(&*gpu) }.enter().map_err(raised)?;
        ENTERED.with_borrow_mut(|entered| entered.push((guard, gpu)));
        Ok(this)
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        ENTERED.with_borrow_mut(Vec::pop);
    }

    fn __hash__(&self) -> usize {
        self.0.ordinal()
    }

    fn __repr__(&self) -> String {
        format!("scull.gpu.Gpu({})", self.0.ordinal())
    }
}

pub const MEMORIES: [(&str, Memory); 3] =
    [("device", Memory::Device), ("pinned", Memory::Pinned), ("managed", Memory::Managed)];

fn dtype_named(name: &str) -> PyResult<scull::DType> {
    let known = dlpack::dtypes().find(|&known| name_of(known) == name);
    known.ok_or_else(|| raised(error!(Input, "unknown element type '{name}'")))
}

fn memory_named(name: &str) -> PyResult<Memory> {
    let found = MEMORIES.into_iter().find(|&(known, _)| known == name).map(|(_, memory)| memory);
    found.ok_or_else(|| raised(error!(Option, "unknown memory '{name}': expected device, pinned or managed")))
}

#[pyclass(frozen, module = "scull.gpu")]
pub struct Stream(gpu::Stream);

#[pymethods]
impl Stream {
    #[getter]
    fn handle(&self) -> usize {
        self.0.handle()
    }

    #[getter]
    fn priority(&self) -> PyResult<i32> {
        self.0.priority().map_err(raised)
    }

    fn is_idle(&self) -> PyResult<bool> {
        self.0.is_idle().map_err(raised)
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.synchronize()).map_err(raised)
    }

    fn __cuda_stream__(&self) -> (u8, usize) {
        (0, self.0.handle())
    }
}

/// One of Scull's streams, a handle, or the stream object of PyTorch, CuPy, Paddle or CUDA Python.
pub fn stream_from(gpu: &gpu::Gpu, value: &Bound<'_, PyAny>) -> PyResult<gpu::Stream> {
    if let Ok(stream) = value.cast::<Stream>() {
        return Ok(stream.get().0.clone());
    }
    let handle = if value.is_instance_of::<PyInt>() && !value.is_instance_of::<PyBool>() {
        value.clone()
    } else if let Some(method) = value.getattr_opt("__cuda_stream__")? {
        method.call0()?.get_item(1)?
    } else {
        let inner = value.getattr_opt("stream_base")?.unwrap_or_else(|| value.clone());
        let found = inner.getattr_opt("cuda_stream")?.or(inner.getattr_opt("ptr")?);
        found.ok_or_else(|| PyTypeError::new_err(format!("expected a stream or its handle, found {value:?}")))?
    };
    let handle = handle.extract().map_err(|_| raised(error!(Option, "{handle} is not a stream's handle")))?;
    // SAFETY: the caller vouches for the handle and its lifetime, as the manual says.
    unsafe { gpu.borrow_stream(handle) }.map_err(raised)
}

#[pyfunction]
pub fn devices(py: Python<'_>) -> PyResult<Vec<Gpu>> {
    begin_use();
    Ok(py.detach(gpu::devices).map_err(raised)?.into_iter().map(Gpu).collect())
}

#[pyfunction]
pub fn current_device() -> PyResult<Option<usize>> {
    gpu::current_device().map_err(raised)
}

#[pyfunction]
pub fn last_error() -> Option<String> {
    gpu::last_error()
}
