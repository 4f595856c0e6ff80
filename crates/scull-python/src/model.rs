//! A loaded model and its pool of contexts.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{mem, process};

use numpy::PyArrayDescr;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyBytes, PyDict, PyString};
use scull::{Context, DType, Device, Options, TensorInfo, internal};
use scull_ir::error;

use crate::arrays::{carrier, to_array, to_tensor};
use crate::{options, raised};

/// Some programs shrink after every run. Without their last context they would plan, allocate and capture afresh on
/// every call.
const KEPT_ARENA_BYTES: usize = 128 << 20;

/// Device, precision, threads and flags.
type Settings = (String, String, Option<usize>, Vec<(String, String)>);

/// Name, element type and shape.
type Port = (String, &'static str, Vec<Option<usize>>);

#[pyclass(frozen, module = "scull._native")]
pub struct Model {
    model: scull::Model,
    outputs: Vec<(Py<PyString>, Py<PyArrayDescr>)>,
    /// Locked only under the GIL, so never at the moment of a fork.
    idle: Mutex<Vec<Context>>,
    /// The process that opened the GPU, if the model is on one.
    gpu_process: Option<u32>,
}

#[pymethods]
impl Model {
    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf, params: Option<PathBuf>, settings: Settings) -> PyResult<Self> {
        Self::new(
            py,
            settings,
            Box::new(|options| scull::Model::load(path, &params.into_iter().fold(options, Options::params))),
        )
    }

    #[staticmethod]
    fn from_bytes(graph: &Bound<'_, PyBytes>, params: Option<&[u8]>, settings: Settings) -> PyResult<Self> {
        let bytes = graph.as_bytes();
        let load = |options| scull::Model::from_bytes(bytes.to_vec(), params.map(<[u8]>::to_vec), &options);
        Self::new(graph.py(), settings, Box::new(load))
    }

    fn inputs(&self) -> Vec<Port> {
        self.model.inputs().iter().map(port).collect()
    }

    fn outputs(&self) -> Vec<Port> {
        self.model.outputs().iter().map(port).collect()
    }

    fn run<'py>(&self, inputs: &Bound<'py, PyDict>) -> PyResult<Bound<'py, PyDict>> {
        let py = inputs.py();
        if self.has_lost_its_gpu() {
            return Err(raised(error!(Device, "a GPU cannot be used after fork: start workers with 'spawn'")));
        }
        let mut tensors = Vec::with_capacity(inputs.len());
        // A conversion may run Python code, during which another thread could change the caller's dict.
        for (name, value) in inputs.iter().collect::<Vec<_>>() {
            let name: PyBackedStr = name.extract()?;
            let expected = self.model.inputs().iter().find(|input| input.name == *name).map(|input| input.dtype);
            tensors.push((to_tensor(&name, &value, expected)?, name));
        }
        let named: Vec<_> = tensors.iter().map(|(tensor, name)| (&**name, tensor)).collect();
        let mut context = self.idle().pop();
        let outputs = py.detach(|| match &mut context {
            Some(context) => context.run(&named),
            None => context.insert(self.model.context()?).run(&named),
        });
        self.idle().extend(context);
        let arrays = PyDict::new(py);
        for ((name, descriptor), tensor) in self.outputs.iter().zip(outputs.map_err(raised)?) {
            arrays.set_item(name, to_array(tensor, descriptor.bind(py))?)?;
        }
        Ok(arrays)
    }

    /// Frees the contexts that no run is using, but for one that is small, and gives the bytes that their arenas held.
    fn shrink(&self, py: Python<'_>) -> usize {
        if self.has_lost_its_gpu() {
            return 0;
        }
        let mut contexts = mem::take(&mut *self.idle());
        if contexts.last_mut().is_some_and(|latest| arena_bytes(latest) <= KEPT_ARENA_BYTES) {
            self.idle().extend(contexts.pop());
        }
        py.detach(|| contexts.into_iter().map(|mut context| arena_bytes(&mut context)).sum())
    }
}

type Loader<'a> = Box<dyn FnOnce(Options) -> scull::Result<scull::Model> + Send + 'a>;

impl Model {
    fn new(py: Python<'_>, (device, precision, threads, flags): Settings, load: Loader<'_>) -> PyResult<Self> {
        scull_cli::log_to_stderr(0);
        let model = py.detach(|| {
            let options = options(&device, &flags)?.precision(precision.parse()?);
            load(threads.into_iter().fold(options, Options::threads))
        });
        let model = model.map_err(raised)?;
        let describe = |output: &TensorInfo| {
            Ok((PyString::new(py, &output.name).unbind(), PyArrayDescr::new(py, carrier(output.dtype))?.unbind()))
        };
        let outputs = model.outputs().iter().map(describe).collect::<PyResult<_>>()?;
        let gpu_process = matches!(device.parse(), Ok(Device::Gpu(_))).then(process::id);
        Ok(Self { model, outputs, idle: Mutex::default(), gpu_process })
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Context>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn has_lost_its_gpu(&self) -> bool {
        self.gpu_process.is_some_and(|owner| owner != process::id())
    }
}

impl Drop for Model {
    /// In a forked child, the GPU's handles and tuning threads belong to the parent.
    fn drop(&mut self) {
        if self.has_lost_its_gpu() {
            mem::forget((self.model.clone(), mem::take(&mut self.idle)));
        }
    }
}

fn port(info: &TensorInfo) -> Port {
    let dtype = if info.dtype == DType::BF16 { "bfloat16" } else { carrier(info.dtype) };
    (info.name.clone(), dtype, info.shape.clone())
}

fn arena_bytes(context: &mut Context) -> usize {
    internal::execution(context).map_or(0, |execution| execution.arena_bytes())
}
