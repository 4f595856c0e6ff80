//! What Scull's own front ends need to look inside a model. Not part of the API: any release may change it.

use scull_compile::{Backend, Execution, Program};
use scull_import::Source;

use crate::model::Engine;
use crate::{Context, Model, Result, Tensor};

pub fn source(model: &Model) -> &Source {
    &model.0.source
}

/// `None` for the reference interpreter.
pub fn compiled(model: &Model) -> Option<(&dyn Backend, &Program)> {
    match &model.0.engine {
        Engine::Reference(_) => None,
        Engine::Compiled { backend, program, .. } => Some((&**backend, program)),
    }
}

/// What served the context's latest run. `None` for the reference interpreter.
pub fn execution(context: &mut Context) -> Option<&mut Execution> {
    context.session.execution()
}

pub fn in_order<'a>(model: &Model, inputs: &[(&str, &'a Tensor)]) -> Result<Vec<&'a scull_ir::Tensor>> {
    crate::context::in_order(&model.0, inputs)
}

pub fn wrap(tensor: scull_ir::Tensor) -> Tensor {
    Tensor(tensor)
}

pub fn unwrap(tensor: Tensor) -> scull_ir::Tensor {
    tensor.0
}
