//! A loaded model.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use scull_import::{Header, Source};
use scull_ir::ensure;
use tempfile::TempDir;

use crate::bindings::on_host;
use crate::gpu::{Gpu, HostMemory, OnGpu};
use crate::loaded::Loaded;
use crate::options::Opened;
use crate::queue::Queue;
use crate::{Bindings, Context, DType, Options, Pending, Result, Tensor, TensorPool, Value};

/// A compiled model: immutable, safe to share between threads, and cheap to clone. All its callers and input shapes
/// use one copy of the weights.
#[derive(Clone)]
pub struct Model {
    /// Comes first, so that its runs end before the last handle lets go of the weights.
    queue: Arc<Queue>,
    pub(crate) loaded: Arc<Loaded>,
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
    /// What an ONNX file calls each axis, such as `batch`.
    pub axis_names: Vec<Option<String>>,
    /// Whether even the number of axes is unknown, so that `shape` is empty.
    pub has_any_rank: bool,
    /// The sizes that an ONNX file claims, if it claims any. For an output they may say more than `shape`, or be wrong.
    pub declared_shape: Option<Vec<Option<usize>>>,
    /// Whether it is an optional input that overrides an initializer.
    pub has_default: bool,
}

impl Model {
    /// Loads a `.onnx`, `.pdmodel` or `.json` file, a folder that holds one model, or `hf://OWNER/REPO/PATH`.
    pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        // The device comes first, so that a missing GPU is reported before any download.
        let opened = options.open()?;
        let mut downloads = Vec::new();
        let source = locate(path.as_ref(), options.params.as_deref(), &mut downloads)?;
        Self::compile(source, opened, downloads)
    }

    /// Loads a model from memory. A Paddle model needs its parameters too.
    pub fn from_bytes(graph: Vec<u8>, params: Option<Vec<u8>>, options: &Options) -> Result<Self> {
        Self::from_shared_bytes(graph.into(), params.map(Into::into), options)
    }

    /// As [`Model::from_bytes`], on memory that the caller goes on sharing.
    pub fn from_shared_bytes(graph: Bytes, params: Option<Bytes>, options: &Options) -> Result<Self> {
        ensure!(options.params.is_none(), Option, "a model in memory takes its parameters from memory, not a path");
        Self::compile(Source::from_bytes(graph, params)?, options.open()?, Vec::new())
    }

    fn compile(source: Source, opened: Opened, downloads: Vec<TempDir>) -> Result<Self> {
        let lanes = opened.backend.as_ref().map_or(1, |backend| backend.offer().overlapping_runs);
        Ok(Self { queue: Arc::new(Queue::new(lanes)), loaded: Arc::new(Loaded::new(source, opened, downloads)?) })
    }

    /// The inputs, all of which a run needs.
    pub fn inputs(&self) -> &[TensorInfo] {
        &self.loaded.inputs
    }

    /// Those that a run may give too: ONNX's inputs of an optional type, and those with an initializer as their default.
    pub fn optional_inputs(&self) -> &[TensorInfo] {
        &self.loaded.optional_inputs
    }

    /// The outputs, in the order that a run gives them.
    pub fn outputs(&self) -> &[TensorInfo] {
        &self.loaded.outputs
    }

    /// The file's own inputs, before any [preparation](Options::prepare).
    pub fn unprepared_inputs(&self) -> &[TensorInfo] {
        self.loaded.unprocessed.as_ref().map_or(self.inputs(), |[inputs, _]| inputs)
    }

    /// The file's own outputs, before any [reduction](Options::reduce).
    pub fn unreduced_outputs(&self) -> &[TensorInfo] {
        self.loaded.unprocessed.as_ref().map_or(self.outputs(), |[_, outputs]| outputs)
    }

    /// The text that an ONNX file carries as `metadata_props`. Paddle's formats have none.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.loaded.metadata
    }

    /// What an ONNX file says of its origin.
    pub fn header(&self) -> &Header {
        &self.loaded.header
    }

    /// A hash of the graph and the weights as they were read. Loading unchanged files again gives the same.
    pub fn digest(&self) -> u128 {
        self.loaded.digest
    }

    /// Whether the compiler has shown that each item of the outputs' first axis depends on that item of the inputs
    /// alone, so that batches may be split or joined.
    pub fn has_independent_items(&self) -> bool {
        // A rank may depend on the number of items.
        let is_plain =
            self.loaded.variants.as_ref().is_none_or(|all| all.open.guesses.is_empty() && all.open.unranked.is_empty());
        is_plain && self.loaded.compiled().is_some_and(|compiled| compiled.program.summary().has_independent_items)
    }

    /// Queues a run and returns at once, unless [`MAX_IN_FLIGHT`](crate::MAX_IN_FLIGHT) are unfinished: then it waits
    /// for one to end. Runs start in order. On a GPU several overlap, so that one's copies hide behind another's kernels.
    pub fn submit(&self, bindings: Bindings) -> Result<Pending> {
        self.check_process()?;
        // The runs around it hide its copies.
        let (bound, loaded) = (bindings.whole().bind(&self.loaded)?, self.loaded.clone());
        self.queue.submit(Box::new(move || loaded.execute_anywhere(bound)))
    }

    /// As [`Model::submit`] and then [`Pending::wait`], but on the caller's thread, which passes the queue. Any number
    /// of threads may call this at once.
    pub fn run_with(&self, bindings: Bindings) -> Result<Vec<Value>> {
        self.check_process()?;
        self.loaded.execute_anywhere(bindings.bind(&self.loaded)?)
    }

    /// [`Model::run_with`], from named inputs on the host to outputs on the host.
    pub fn run(&self, inputs: &[(&str, &Tensor)]) -> Result<Vec<Tensor>> {
        on_host(self.run_with(Bindings::of(inputs))?)
    }

    /// Working memory for one caller, which is freed when the context is dropped.
    pub fn context(&self) -> Result<Context> {
        Context::new(self.clone())
    }

    /// For inputs that are copied before a run. On a GPU they lie in pinned memory, which saves the run a copy.
    pub fn input_pool(&self) -> TensorPool {
        TensorPool::beside(self.loaded.on_gpu().map(OnGpu::host_memory))
    }

    /// For copies of its outputs.
    pub fn output_pool(&self) -> TensorPool {
        TensorPool::beside(self.gpu().map(|_| HostMemory::default()))
    }

    /// The GPU that it runs on, if any.
    pub fn gpu(&self) -> Option<&Gpu> {
        self.loaded.gpu()
    }

    /// The bytes of working memory that it keeps between runs, apart from its contexts'.
    pub fn arena_bytes(&self) -> usize {
        if self.has_lost_its_gpu() {
            return 0;
        }
        self.loaded.idle.lock().iter().map(|execution| execution.arena_bytes()).sum()
    }

    /// Gives back to the system the working memory that it keeps between runs, and returns the bytes freed. On a GPU it
    /// shrinks the pool too.
    pub fn shrink(&self) -> Result<usize> {
        if self.has_lost_its_gpu() {
            return Ok(0);
        }
        let idle = std::mem::take(&mut *self.loaded.idle.lock());
        self.loaded.give_back(idle)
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
pub(crate) fn locate(path: &Path, params: Option<&Path>, downloads: &mut Vec<TempDir>) -> Result<Source> {
    let (local, params) = crate::hub::localise(path, params, downloads)?;
    Source::locate(&local, params.as_deref()).map(|source| if local == path { source } else { source.shown_as(path) })
}

#[cfg(not(feature = "hub"))]
pub(crate) fn locate(path: &Path, params: Option<&Path>, _: &mut Vec<TempDir>) -> Result<Source> {
    let is_remote = hub_address(path).or(params.and_then(hub_address)).is_some();
    ensure!(!is_remote, Option, "hf:// paths need Scull's `hub` feature");
    Source::locate(path, params)
}

pub(crate) fn hub_address(path: &Path) -> Option<&str> {
    path.to_str().filter(|text| text.starts_with("hf://"))
}
