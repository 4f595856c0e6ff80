//! What a model's handles, contexts and runs in flight share, and the one way in which a run is carried out.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use scull_compile::bindings::Targets;
use scull_compile::{Backend, Execution, Program};
use scull_cpu::Subnormals;
use scull_import::{Header, Imported, Notes, Source, Variant};
use scull_ir::fork::Brief;
use scull_ir::{Doubt, ErrorKind, Graph, Port, Tensor, ensure, error};
use tempfile::TempDir;

use crate::bindings::Bound;
use crate::gpu::{Gpu, OnGpu, Settings};
use crate::options::Opened;
use crate::processing::Processing;
use crate::variants::{Kept, Variants};
use crate::{Result, TensorInfo, Value};

pub(crate) struct Loaded {
    /// No run reads it.
    pub source: Source,
    processing: Processing,
    pub digest: u128,
    pub metadata: BTreeMap<String, String>,
    pub header: Header,
    engine: Engine,
    gpu: Option<OnGpu>,
    pub inputs: Vec<TensorInfo>,
    /// Each input's index, by its name. The optional ones count on from the others.
    pub positions: HashMap<String, usize>,
    pub optional_inputs: Vec<TensorInfo>,
    pub variants: Option<Variants>,
    pub outputs: Vec<TensorInfo>,
    /// The file's own inputs and outputs, if they differ.
    pub unprocessed: Option<[Vec<TensorInfo>; 2]>,
    /// The working memory of runs without a context: as many as ever ran at once.
    pub idle: Brief<Vec<Execution>>,
    /// Where the files lie, if they were downloaded and the cache could not take them.
    _downloads: Vec<TempDir>,
}

enum Engine {
    Reference(Arc<Graph>, Kept<Arc<Graph>>),
    Compiled(Arc<Compiled>),
}

pub(crate) struct Compiled {
    pub backend: Box<dyn Backend>,
    pub program: Program,
    variants: Kept<Program>,
}

/// Whether a run whose outputs stay on a device returns only once they are computed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Until {
    Queued,
    Computed,
}

/// The inputs and the outputs.
fn describe(graph: &Graph) -> [Vec<TensorInfo>; 2] {
    let info = |Port { name, value }: &Port| TensorInfo {
        name: name.clone(),
        dtype: graph[*value].dtype,
        shape: graph[*value].shape.iter().map(|size| size.size()).collect(),
        axis_names: vec![None; graph.rank(*value)],
        has_any_rank: false,
        declared_shape: None,
        has_default: false,
    };
    [&graph.inputs, &graph.outputs].map(|ports| ports.iter().map(info).collect())
}

fn with_advice(error: crate::Error) -> crate::Error {
    const ADVICE: &str =
        "`scull inspect` lists every node at fault; export the model without them, or unfused and unoptimised";
    let has_its_own = error.to_string().contains(": use the ");
    if error.kind() == ErrorKind::Unsupported && !has_its_own {
        error!(Unsupported, "{error} ({ADVICE})")
    } else {
        error
    }
}

impl Loaded {
    pub fn new(source: Source, Opened { backend, gpu, processing }: Opened, _downloads: Vec<TempDir>) -> Result<Self> {
        let _mode = Subnormals::kept();
        let imported = source.import_whole().map_err(with_advice)?;
        let variants = Variants::of(&source, &imported)?;
        let Imported { mut graph, digest, notes: Notes { metadata, axes, header }, variant, .. } = imported;
        let mut own = describe(&graph);
        processing.apply(&mut graph)?;
        let mut ports = describe(&graph);
        // A prepared input keeps its name, and has other axes.
        let prepared = processing.prepared(&own[0]);
        let mut optional_inputs = variants.as_ref().map(Variants::optional_inputs).unwrap_or_default();
        let kept = ports.iter_mut().flatten().filter(|port| !prepared.contains(&port.name));
        for port in kept.chain(own.iter_mut().flatten()).chain(&mut optional_inputs) {
            let Some(declared) = axes.get(&port.name) else { continue };
            port.declared_shape = Some(declared.iter().map(|axis| axis.size).collect());
            if declared.len() == port.shape.len() {
                port.axis_names = declared.iter().map(|axis| axis.name.clone()).collect();
            }
        }
        let ([mut inputs, mut outputs], unprocessed) = (ports, (!processing.is_empty()).then_some(own));
        inputs.retain(|input| !variant.given.contains(&input.name));
        // Nothing is known of the outputs' shapes while an input's rank is a mere trial.
        let unranked = inputs
            .iter_mut()
            .filter(|input| variant.ranks.contains_key(&input.name) && !prepared.contains(&input.name));
        for port in unranked.chain(outputs.iter_mut().filter(|_| !variant.ranks.is_empty())) {
            (port.shape, port.axis_names, port.has_any_rank) = (Vec::new(), Vec::new(), true);
        }
        let names = inputs.iter().chain(&optional_inputs).map(|input| input.name.clone());
        let positions = names.zip(0..).collect();
        let engine = match backend {
            Some(backend) => Engine::Compiled(Compiled::new(graph, backend)?),
            None => Engine::Reference(graph.into(), Kept::new()),
        };
        let idle = Brief::default();
        Ok(Self {
            source,
            processing,
            digest,
            metadata,
            header,
            engine,
            gpu,
            inputs,
            positions,
            optional_inputs,
            variants,
            outputs,
            unprocessed,
            idle,
            _downloads,
        })
    }

    pub fn on_gpu(&self) -> Option<&OnGpu> {
        self.gpu.as_ref()
    }

    pub fn gpu(&self) -> Option<&Gpu> {
        self.gpu.as_ref().map(OnGpu::gpu)
    }

    /// `None` for the reference interpreter.
    pub fn compiled(&self) -> Option<&Arc<Compiled>> {
        let Engine::Compiled(compiled) = &self.engine else { return None };
        Some(compiled)
    }

    /// The graph as it was at load, read again for the sake of `purpose`.
    pub fn import_again(&self, purpose: &str) -> Result<Graph> {
        let Imported { mut graph, digest, .. } = self.source.import_whole().map_err(|error| error.at(purpose))?;
        ensure!(digest == self.digest, Model, "{purpose}: its files have changed since it was loaded");
        self.processing.apply(&mut graph).map(|()| graph)
    }

    /// The reference interpreter's outputs, and the graph that gave them.
    pub fn interpret(&self, bound: &Bound, purpose: &str) -> Result<(Graph, Vec<Tensor>)> {
        let inputs = Vec::from_iter(&bound.inputs);
        let run = |graph: Graph, doubts: &mut Vec<Doubt>| {
            scull_reference::run_guessed(&graph, &inputs, doubts).map(|outputs| (graph, outputs))
        };
        match &self.variants {
            Some(all) => all.search(&bound.variant, &mut |own, doubts| run(all.graph(own, &self.processing)?, doubts)),
            None => run(self.import_again(purpose)?, &mut Vec::new()),
        }
    }

    /// Working memory for one run at a time. The reference interpreter needs none.
    pub fn start(&self, settings: &Settings) -> Result<Option<Execution>> {
        let start = |usual| match &self.gpu {
            Some(on_gpu) => on_gpu.start(&self.compiled_for(usual, settings)?.program, settings),
            None => usual.program.start(),
        };
        self.compiled().map(start).transpose()
    }

    fn compiled_for(&self, usual: &Arc<Compiled>, settings: &Settings) -> Result<Arc<Compiled>> {
        self.gpu.as_ref().map_or(Ok(usual.clone()), |on_gpu| on_gpu.compiled_for(self, usual, settings))
    }

    /// Runs in `kept`, which is started if it is empty.
    pub fn execute(
        &self,
        kept: &mut Option<Execution>,
        settings: &Settings,
        Bound { mut inputs, mut targets, request, variant }: Bound,
        until: Until,
    ) -> Result<Vec<Value>> {
        if let Some(gpu) = self.gpu().filter(|_| request.on_device) {
            settings.upload_ahead(gpu, &mut inputs)?;
        }
        let inputs = Vec::from_iter(&inputs);
        // It is out of its place meanwhile, so that a panic discards it.
        let outputs = match (kept.take().map_or_else(|| self.start(settings), |kept| Ok(Some(kept)))?, &self.engine) {
            (Some(mut execution), Engine::Compiled(usual)) => {
                let outputs = match &self.variants {
                    None => execution.run_as(&inputs, &mut targets, request),
                    Some(all) => all.search(&variant, &mut |own, doubts| {
                        execution.switch_to(&self.compiled_for(usual, settings)?.program_of(
                            all,
                            own,
                            &self.processing,
                        )?)?;
                        execution
                            .run_as(&inputs, &mut targets, request)
                            .inspect_err(|_| *doubts = execution.take_doubts())
                    }),
                };
                let waited =
                    if request.on_device && until == Until::Computed { execution.synchronize() } else { Ok(()) };
                *kept = Some(execution);
                outputs.and_then(|outputs| waited.map(|()| outputs))?
            }
            (_, Engine::Reference(usual, others)) => {
                let targets = Targets::new(targets, &usual.outputs, &inputs, None)?;
                let outputs = match &self.variants {
                    None => scull_reference::run(usual, &inputs),
                    Some(all) => all.search(&variant, &mut |own, doubts| {
                        let graph = others.get(own, || all.graph(own, &self.processing).map(Arc::new))?;
                        scull_reference::run_guessed(&graph, &inputs, doubts)
                    }),
                };
                targets.deliver(outputs?, false)?
            }
            (None, Engine::Compiled(_)) => unreachable!("a compiled model has working memory"),
        };
        Ok(outputs.into_iter().map(Value::wrap).collect())
    }

    /// Runs in working memory that no other run is using.
    pub fn execute_anywhere(&self, bound: Bound) -> Result<Vec<Value>> {
        let mut kept = self.idle.lock().pop();
        let outputs = self.execute(&mut kept, &Settings::default(), bound, Until::Computed);
        self.idle.lock().extend(kept);
        outputs
    }

    /// Frees working memory, and has the allocators return it. Gives the bytes that left the process.
    pub fn give_back(&self, executions: impl IntoIterator<Item = Execution>) -> Result<usize> {
        let arena_bytes = executions.into_iter().map(|execution| execution.arena_bytes()).sum();
        scull_device::trim_heap();
        self.gpu().map_or(Ok(arena_bytes), Gpu::shrink)
    }
}

impl Compiled {
    pub fn new(graph: Graph, backend: Box<dyn Backend>) -> Result<Arc<Self>> {
        let program = Program::compile(graph, &*backend)?;
        // Compiling a large model leaves megabytes free in the heap, which its arena would come on top of.
        if program.summary().weight_bytes > 32 << 20 {
            scull_device::trim_heap();
        }
        for fallback in &program.summary().fallbacks {
            let origin = scull_ir::printable(&fallback.origin);
            tracing::warn!("{origin} runs in the slow reference interpreter: {}", fallback.reason);
        }
        Ok(Arc::new(Self { backend, program, variants: Kept::new() }))
    }

    fn program_of(&self, all: &Variants, variant: &Variant, processing: &Processing) -> Result<Program> {
        if *variant == all.usual {
            return Ok(self.program.clone());
        }
        self.variants.get(variant, || {
            let _mode = Subnormals::kept();
            Program::compile(all.graph(variant, processing)?, &*self.backend)
        })
    }
}
