//! One caller's working state.

use std::fmt;

use scull_compile::{Execution, Program};
use scull_ir::{Broadcasting, bail, ensure, error};

use crate::model::{Engine, Loaded, lock};
use crate::{Model, Result, Tensor};

/// A model with the working memory of one caller: its arena, its stream and its plans for recent shapes.
pub struct Context {
    pub(crate) session: Session,
    pub(crate) model: Model,
}

impl Context {
    /// Runs on named inputs, in any order, and gives the outputs in the model's order.
    pub fn run(&mut self, inputs: &[(&str, &Tensor)]) -> Result<Vec<Tensor>> {
        self.session.run(&self.model.0, inputs, false)
    }

    /// Runs, and waits for the tuning that a GPU otherwise does in the background once these shapes repeat. On other
    /// devices it is a plain run.
    pub fn tune(&mut self, inputs: &[(&str, &Tensor)]) -> Result<Vec<Tensor>> {
        self.session.run(&self.model.0, inputs, true)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("model", &self.model).finish_non_exhaustive()
    }
}

/// A context without its model, so that the model can keep a pool of them.
pub(crate) struct Session {
    /// The usual program's execution, then perhaps the exactly broadcasting one's. Empty for the reference.
    executions: Vec<Execution>,
    latest: usize,
}

impl Session {
    pub fn start(model: &Loaded) -> Result<Self> {
        let executions = match &model.engine {
            Engine::Reference(_) => Vec::new(),
            Engine::Compiled { program, .. } => vec![program.start()?],
        };
        Ok(Self { executions, latest: 0 })
    }

    /// The execution that served the latest run.
    pub fn execution(&mut self) -> Option<&mut Execution> {
        self.executions.get_mut(self.latest)
    }

    pub fn run(&mut self, model: &Loaded, inputs: &[(&str, &Tensor)], tune: bool) -> Result<Vec<Tensor>> {
        let inputs = in_order(model, inputs)?;
        let run = if tune { Execution::tune } else { Execution::run };
        let outputs = match &model.engine {
            Engine::Reference(graph) => scull_reference::run(graph, &inputs),
            Engine::Compiled { backend, exact, .. } => {
                self.latest = 0;
                match run(&mut self.executions[0], &inputs) {
                    Err(_) if self.executions[0].needs_exact_broadcasting() => {
                        if self.executions.len() == 1 {
                            let mut exact = lock(exact);
                            let compile = || Program::compile(model.source.import(Broadcasting::Exact)?, &**backend);
                            let program = exact.take().map_or_else(compile, Ok)?;
                            self.executions.push(exact.insert(program).start()?);
                        }
                        self.latest = 1;
                        run(&mut self.executions[1], &inputs)
                    }
                    outputs => outputs,
                }
            }
        };
        Ok(outputs?.into_iter().map(Tensor).collect())
    }
}

/// Named inputs in the model's order.
pub(crate) fn in_order<'a>(model: &Loaded, inputs: &[(&str, &'a Tensor)]) -> Result<Vec<&'a scull_ir::Tensor>> {
    let ports = match &model.engine {
        Engine::Reference(graph) => &graph.inputs,
        Engine::Compiled { program, .. } => &program.graph().inputs,
    };
    let names = || ports.iter().map(|port| format!("'{}'", port.name)).collect::<Vec<_>>().join(", ");
    let mut ordered = vec![None; ports.len()];
    for &(name, tensor) in inputs {
        let Some(index) = ports.iter().position(|port| port.name == name) else {
            bail!(Input, "the model has no input '{name}': it takes {}", names());
        };
        ensure!(ordered[index].replace(&tensor.0).is_none(), Input, "input '{name}' is given twice");
    }
    let missing = |name| error!(Input, "input '{name}' is missing: the model takes {}", names());
    ordered.into_iter().zip(ports).map(|(tensor, port)| tensor.ok_or_else(|| missing(&port.name))).collect()
}
