//! `scull.Model`'s native half.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyDict;
use scull::{Options, TensorInfo};

use crate::arrays::name_of;
use crate::bindings::{Loaded, placed};
use crate::gpu::Gpu;
use crate::pending::{Flights, Pending};
use crate::processing::Processing;
use crate::signals::interruptibly;
use crate::{begin_use, context, raised};

/// Device, precision, threads and flags.
pub type Settings<'py> = (String, String, Option<Threads<'py>>, Vec<(String, String)>);

#[derive(FromPyObject)]
pub enum Threads<'py> {
    Count(usize),
    Pool(Bound<'py, ThreadPool>),
}

type Declaration = (String, Option<Vec<Option<usize>>>, bool);

#[pyclass(frozen, module = "scull._native")]
pub struct ThreadPool(scull::ThreadPool);

#[pymethods]
impl ThreadPool {
    #[new]
    fn new(threads: usize) -> PyResult<Self> {
        scull::ThreadPool::new(threads).map(Self).map_err(raised)
    }
}

/// Name, element type and shape.
pub type Port = (String, &'static str, Vec<Option<usize>>);

#[pyclass(frozen, module = "scull._native")]
pub struct Model {
    loaded: Arc<Loaded>,
    flights: Flights,
}

#[pymethods]
impl Model {
    #[staticmethod]
    fn load(
        py: Python<'_>,
        path: PathBuf,
        params: Option<PathBuf>,
        settings: Settings,
        processing: Processing,
    ) -> PyResult<Self> {
        Self::new(py, processing.added_to(options(settings)?), |options| {
            scull::Model::load(path, &params.into_iter().fold(options, Options::params))
        })
    }

    #[staticmethod]
    fn from_bytes(
        py: Python<'_>,
        graph: PyBackedBytes,
        params: Option<PyBackedBytes>,
        settings: Settings,
        processing: Processing,
    ) -> PyResult<Self> {
        // Python keeps the bytes for pickling, so a copy would hold the file twice.
        let (graph, params) = (Bytes::from_owner(graph), params.map(Bytes::from_owner));
        // They outlive the call, since letting go of them without the GIL takes a lock that a fork does not wait for.
        Self::new(py, processing.added_to(options(settings)?), |options| {
            scull::Model::from_shared_bytes(graph.clone(), params.clone(), &options)
        })
    }

    fn inputs(&self) -> Vec<Port> {
        self.loaded.model.inputs().iter().map(port).collect()
    }

    fn optional_inputs(&self) -> Vec<Port> {
        self.loaded.model.optional_inputs().iter().map(port).collect()
    }

    fn unranked(&self) -> Vec<String> {
        let model = &self.loaded.model;
        let ports = model.inputs().iter().chain(model.optional_inputs()).chain(model.outputs());
        ports.filter(|port| port.has_any_rank).map(|port| port.name.clone()).collect()
    }

    fn outputs(&self) -> Vec<Port> {
        self.loaded.model.outputs().iter().map(port).collect()
    }

    fn axis_names(&self) -> Vec<(String, Vec<Option<String>>)> {
        let ports = self.loaded.model.inputs().iter().chain(self.loaded.model.outputs());
        ports.map(|port| (port.name.clone(), port.axis_names.clone())).collect()
    }

    /// The name of each input and output, with the sizes that the file claims and whether it has a default.
    fn declarations(&self) -> Vec<Declaration> {
        let model = &self.loaded.model;
        let ports = model.outputs().iter().chain(model.inputs()).chain(model.optional_inputs());
        ports.map(|port| (port.name.clone(), port.declared_shape.clone(), port.has_default)).collect()
    }

    fn header(&self) -> ([String; 5], i64, Option<&'static str>) {
        let own = self.loaded.model.header().clone();
        let texts = [own.producer_name, own.graph_name, own.domain, own.description, own.graph_description];
        (texts, own.version, own.stored_as.map(name_of))
    }

    fn digest(&self) -> u128 {
        self.loaded.model.digest()
    }

    fn gpu(&self) -> Option<Gpu> {
        self.loaded.model.gpu().cloned().map(Gpu)
    }

    fn metadata(&self) -> BTreeMap<String, String> {
        self.loaded.model.metadata().clone()
    }

    #[pyo3(signature = (inputs, out, on_gpu = None))]
    fn run<'py>(
        &self,
        inputs: &Bound<'py, PyDict>,
        out: Option<&Bound<'py, PyDict>>,
        on_gpu: Option<bool>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let mut given = self.loaded.take(inputs, out, None)?;
        let bindings = placed(given.bindings(), on_gpu);
        let outputs = interruptibly(inputs.py(), || self.loaded.model.run_with(bindings))?;
        self.loaded.results(inputs.py(), &given, outputs)
    }

    fn submit(&self, inputs: &Bound<'_, PyDict>, out: Option<&Bound<'_, PyDict>>) -> PyResult<Pending> {
        let given = self.loaded.take(inputs, out, None)?;
        self.flights.submit(inputs.py(), &self.loaded, given, |bindings| self.loaded.model.submit(bindings))
    }

    fn context(&self, py: Python<'_>) -> PyResult<context::Context> {
        context::Context::new(py, &self.loaded)
    }

    fn shrink(&self, py: Python<'_>) -> PyResult<usize> {
        py.detach(|| self.loaded.model.shrink()).map_err(raised)
    }
}

impl Model {
    fn new(
        py: Python<'_>,
        options: Options,
        load: impl FnOnce(Options) -> scull::Result<scull::Model> + Send,
    ) -> PyResult<Self> {
        let model = interruptibly(py, || load(options))?;
        Ok(Self { loaded: Arc::new(Loaded::new(py, model)?), flights: Flights::default() })
    }
}

pub fn port(info: &TensorInfo) -> Port {
    (info.name.clone(), name_of(info.dtype), info.shape.clone())
}

pub fn options((device, precision, threads, flags): Settings) -> PyResult<Options> {
    begin_use();
    let options = flags.iter().fold(Options::new(), |options, (name, value)| options.flag(name, value));
    let is_bare = ["gpu", "cuda"].iter().any(|name| device.eq_ignore_ascii_case(name));
    let device = if is_bare { options.first_gpu().map(scull::Device::Gpu) } else { device.parse() };
    let options = options.device(device.map_err(raised)?).precision(precision.parse().map_err(raised)?);
    Ok(match threads {
        Some(Threads::Count(threads)) => options.threads(threads),
        Some(Threads::Pool(pool)) => options.thread_pool(&pool.get().0),
        None => options,
    })
}

#[pyfunction]
pub fn default_threads() -> usize {
    Options::new().thread_count()
}
