//! What `scull inspect`, `check`, `profile` and `bench` show, as plain data. The names of operators and steps are for
//! people, and change as the compiler does. Calls that need the graph read the model's files again.

mod comparison;

use std::path::Path;

pub use comparison::{Comparison, Divergence};
use scull_compile::Execution;
pub use scull_compile::arena::Packing;
pub use scull_compile::backend::{Peaks, StepTime, Work};
use scull_compile::passes::optimise_for;
pub use scull_compile::{Fallback, Summary};
pub use scull_import::Survey;
use scull_ir::error;

use crate::loaded::Until;
use crate::{Bindings, Context, Error, Model, Options, Result};

/// A model before and after compilation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspection {
    /// The kind of file.
    pub format: &'static str,
    /// What the file holds, under its own names.
    pub survey: Survey,
    /// The name of each operator as it was imported, in order.
    pub operators: Vec<String>,
    /// `None` for the reference interpreter.
    pub compiled: Option<Summary>,
}

/// Reads a model's graph without loading it, and so works on one that is refused.
pub fn survey(path: impl AsRef<Path>, options: &Options) -> Result<Survey> {
    let mut downloads = Vec::new();
    crate::model::locate(path.as_ref(), options.params.as_deref(), &mut downloads)?.survey_faults()
}

const INSPECTING: &str = "inspecting the model";

fn no_steps() -> Error {
    error!(Option, "the reference interpreter has no steps to profile")
}

impl Model {
    /// The device and how it is driven, such as `cpu (avx2, 2 threads)`.
    pub fn device_description(&self) -> String {
        self.loaded.compiled().map_or("reference".into(), |compiled| compiled.backend.description())
    }

    /// Its operators, and the steps that they became.
    pub fn inspect(&self) -> Result<Inspection> {
        Ok(Inspection {
            format: self.loaded.source.format(),
            operators: self.loaded.import_again(INSPECTING)?.nodes().iter().map(|node| node.op.name()).collect(),
            survey: self.loaded.source.survey()?,
            compiled: self.loaded.compiled().map(|compiled| compiled.program.summary().clone()),
        })
    }

    /// The graph after optimisation, a node to a line.
    pub fn graph_text(&self) -> Result<String> {
        self.check_process()?;
        let graph = self.loaded.import_again(INSPECTING)?;
        Ok(match self.loaded.compiled() {
            Some(compiled) => optimise_for(graph, &*compiled.backend)?.usual.to_string(),
            None => graph.to_string(),
        })
    }

    /// Measures what the device can do at the model's precision. Takes a fraction of a second.
    pub fn peaks(&self) -> Result<Peaks> {
        self.check_process()?;
        self.loaded.compiled().ok_or_else(no_steps)?.backend.peaks()
    }
}

impl Context {
    /// Tunes for these inputs, and gives each step's typical time over `runs` repetitions. A step in a loop has
    /// the time of all its trips.
    pub fn profile(&mut self, inputs: Bindings, runs: usize) -> Result<Vec<StepTime>> {
        let loaded = &self.model.loaded;
        self.when_idle(|execution| {
            loaded.compiled().ok_or_else(no_steps)?;
            let bound = inputs.tuned().whole().outputs_on_host().bind(loaded)?;
            let inputs = bound.inputs.clone();
            loaded.execute(execution, &self.settings, bound, Until::Computed)?;
            execution.as_mut().ok_or_else(no_steps)?.profile(&Vec::from_iter(&inputs), runs.max(1))
        })
    }

    /// How tightly the arena of the latest run was packed. `None` for the reference interpreter.
    pub fn packing(&mut self) -> Result<Option<Packing>> {
        self.when_idle(|execution| Ok(execution.as_ref().map(Execution::packing)))
    }

    /// Repeats the latest run without its copies to and from the device, to time the kernels alone. Gives false, and
    /// does nothing, on a CPU, if the host has a part in the model, or if that run was not
    /// [whole](Bindings::whole).
    pub fn repeat_resident(&mut self) -> Result<bool> {
        self.when_idle(|execution| execution.as_mut().map_or(Ok(false), Execution::repeat_resident))
    }
}
