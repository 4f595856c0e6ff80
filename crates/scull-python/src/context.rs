//! `scull.Context`'s native half.

use std::sync::{Arc, PoisonError};

use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::PyDict;
use scull::gpu::{Gpu, Library};
use scull::hosting::{Turns, error};

use crate::bindings::{Loaded, placed};
use crate::gpu::stream_from;
use crate::pending::{Flights, Pending};
use crate::raised;
use crate::signals::interruptibly;
use crate::tensor::shared;

#[pyclass(frozen, module = "scull._native")]
pub struct Context {
    loaded: Arc<Loaded>,
    context: Turns<scull::Context>,
    flights: Flights,
}

impl Context {
    pub fn new(py: Python<'_>, loaded: &Arc<Loaded>) -> PyResult<Self> {
        let context = py.detach(|| loaded.model.context()).map_err(raised)?;
        Ok(Self { loaded: loaded.clone(), context: Turns::new(Some(context)), flights: Flights::default() })
    }

    /// Waits for the thread that is using the context, if one is.
    fn attached<T>(&self, py: Python<'_>, work: impl FnOnce(&mut scull::Context) -> PyResult<T>) -> PyResult<T> {
        let turns = self.context.mutex();
        let mut kept = turns.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner);
        match &mut *kept {
            Some(context) => work(context),
            None => work(kept.insert(py.detach(|| self.loaded.model.context()).map_err(raised)?)),
        }
    }

    fn detached<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut scull::Context) -> scull::Result<T> + Send,
    ) -> PyResult<T> {
        self.attached(py, |context| interruptibly(py, || work(context)))
    }

    fn gpu(&self) -> PyResult<&Gpu> {
        self.loaded.model.gpu().ok_or_else(|| raised(error!(Option, "the model is not on a GPU")))
    }
}

#[pymethods]
impl Context {
    #[pyo3(signature = (inputs, out, tune, on_gpu = None))]
    fn run<'py>(
        &self,
        inputs: &Bound<'py, PyDict>,
        out: Option<&Bound<'py, PyDict>>,
        tune: bool,
        on_gpu: Option<bool>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let py = inputs.py();
        self.attached(py, |context| {
            let mut given = self.loaded.take(inputs, out, context.stream())?;
            let bindings = if tune { given.bindings().tuned() } else { given.bindings() };
            let outputs = interruptibly(py, || context.run_with(placed(bindings, on_gpu)))?;
            self.loaded.results(py, &given, outputs)
        })
    }

    fn submit(&self, inputs: &Bound<'_, PyDict>, out: Option<&Bound<'_, PyDict>>) -> PyResult<Pending> {
        let (py, given) = (inputs.py(), self.loaded.take(inputs, out, None)?);
        self.attached(py, |context| self.flights.submit(py, &self.loaded, given, |bindings| context.submit(bindings)))
    }

    fn set_stream(&self, py: Python<'_>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let stream = stream.map(|stream| stream_from(self.gpu()?, stream)).transpose()?;
        self.detached(py, |context| context.set_stream(stream.as_ref()))
    }

    fn set_context_option(&self, py: Python<'_>, name: &str, value: &str) -> PyResult<()> {
        self.detached(py, |context| context.set_context_option(name, value))
    }

    fn set_fast_memory(&self, py: Python<'_>, buffer: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let buffer = buffer.map(|buffer| shared("the buffer", buffer, None, true)).transpose()?;
        self.detached(py, |context| context.set_fast_memory(buffer.as_ref()))
    }

    fn set_handle(&self, py: Python<'_>, library: &str, handle: Option<usize>) -> PyResult<()> {
        let library = match library {
            "blas" => Library::Blas,
            "dnn" => Library::Dnn,
            "solver" => Library::Solver,
            "sparse" => Library::Sparse,
            _ => {
                return Err(raised(error!(
                    Option,
                    "unknown library '{library}': expected blas, dnn, solver or sparse"
                )));
            }
        };
        // SAFETY: the caller vouches for the handle and its lifetime, as the manual says.
        self.detached(py, |context| unsafe { context.set_handle(library, handle) })
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        self.detached(py, scull::Context::synchronize)
    }

    fn arena_bytes(&self, py: Python<'_>) -> PyResult<usize> {
        self.detached(py, |context| Ok(context.arena_bytes()))
    }

    fn shrink(&self, py: Python<'_>) -> PyResult<usize> {
        self.detached(py, scull::Context::shrink)
    }
}
