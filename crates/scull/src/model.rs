//! A loaded model.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use scull_compile::{Backend, Program};
use scull_import::Source;
use scull_ir::{Broadcasting, Graph, Port, ensure};

use crate::context::Session;
use crate::{Context, DType, Options, Result, Tensor};

/// A compiled model: immutable, safe to share between threads, and cheap to clone. All its callers and input shapes
/// use one copy of the weights.
#[derive(Clone)]
pub struct Model(pub(crate) Arc<Loaded>);

pub(crate) struct Loaded {
    pub source: Source,
    pub engine: Engine,
    inputs: Vec<TensorInfo>,
    outputs: Vec<TensorInfo>,
    /// What [`Model::run`] lends to its callers: as many as ever ran at once.
    idle: Mutex<Vec<Session>>,
}

pub(crate) enum Engine {
    Reference(Box<Graph>),
    Compiled {
        backend: Box<dyn Backend>,
        program: Program,
        /// Compiled when an input first broadcasts along an axis that `program` took for equal on both sides.
        exact: Mutex<Option<Program>>,
    },
}

/// One of a model's inputs or outputs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The name in the model file.
    pub name: String,
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each axis, or `None` where it varies from run to run.
    pub shape: Vec<Option<usize>>,
}

impl Model {
    /// Loads a `.onnx`, `.pdmodel` or `.json` file, a folder that holds one model, or `hf://OWNER/REPO/PATH`.
    pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        // The device comes first, so that a missing GPU is reported before any download.
        let backend = options.backend()?;
        Self::compile(locate(path.as_ref(), options.params.as_deref())?, backend)
    }

    /// Loads a model from memory. A Paddle model needs its parameters too.
    pub fn from_bytes(graph: Vec<u8>, params: Option<Vec<u8>>, options: &Options) -> Result<Self> {
        ensure!(options.params.is_none(), Option, "a model in memory takes its parameters from memory, not a path");
        Self::compile(Source::from_bytes(graph.into(), params.map(Into::into))?, options.backend()?)
    }

    fn compile(source: Source, backend: Option<Box<dyn Backend>>) -> Result<Self> {
        let graph = source.import(if backend.is_some() { Broadcasting::AssumeEqual } else { Broadcasting::Exact })?;
        let describe = |Port { name, value }: &Port| TensorInfo {
            name: name.clone(),
            dtype: graph[*value].dtype,
            shape: graph[*value].shape.iter().map(|size| size.size()).collect(),
        };
        let (inputs, outputs) =
            (graph.inputs.iter().map(describe).collect(), graph.outputs.iter().map(describe).collect());
        let engine = match backend {
            Some(backend) => {
                let program = Program::compile(graph, &*backend)?;
                for fallback in &program.summary().fallbacks {
                    let origin = fallback.origin.escape_debug();
                    tracing::warn!("{origin} runs in the slow reference interpreter: {}", fallback.reason);
                }
                Engine::Compiled { backend, program, exact: Mutex::new(None) }
            }
            None => Engine::Reference(graph.into()),
        };
        Ok(Self(Arc::new(Loaded { source, engine, inputs, outputs, idle: Mutex::default() })))
    }

    /// The inputs, all of which a run needs.
    pub fn inputs(&self) -> &[TensorInfo] {
        &self.0.inputs
    }

    /// The outputs, in the order that a run gives them.
    pub fn outputs(&self) -> &[TensorInfo] {
        &self.0.outputs
    }

    /// Runs on named inputs, in any order. Any number of threads may call this at once.
    pub fn run(&self, inputs: &[(&str, &Tensor)]) -> Result<Vec<Tensor>> {
        let idle = lock(&self.0.idle).pop();
        let mut session = idle.map_or_else(|| Session::start(&self.0), Ok)?;
        let outputs = session.run(&self.0, inputs, false);
        lock(&self.0.idle).push(session);
        outputs
    }

    /// Working memory for one caller, which is freed when the context is dropped.
    pub fn context(&self) -> Result<Context> {
        Ok(Context { session: Session::start(&self.0)?, model: self.clone() })
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("inputs", &self.inputs()).field("outputs", &self.outputs()).finish()
    }
}

/// Locks data that is whole between statements, and so stays usable after a panic elsewhere.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(feature = "hub")]
fn locate(path: &Path, params: Option<&Path>) -> Result<Source> {
    let params = params.map(|params| hub_address(params).map_or_else(|| Ok(params.into()), crate::download));
    let params = params.transpose()?;
    let local = hub_address(path).map(|address| crate::hub::download_model(address, params.is_none())).transpose()?;
    Source::locate(local.as_deref().unwrap_or(path), params.as_deref())
}

#[cfg(not(feature = "hub"))]
fn locate(path: &Path, params: Option<&Path>) -> Result<Source> {
    ensure!(hub_address(path).is_none(), Option, "hf:// paths need Scull's `hub` feature");
    Source::locate(path, params)
}

fn hub_address(path: &Path) -> Option<&str> {
    path.to_str().filter(|text| text.starts_with("hf://"))
}
