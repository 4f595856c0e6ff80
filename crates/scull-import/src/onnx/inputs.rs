//! The main graph's inputs: those that a run needs, and those that it may give.

use std::collections::HashSet;

use scull_ir::{DType, Result, bail, error};

use super::{Scope, proto, tensor};
use crate::lower::Builder;
use crate::{Openings, OptionalInput, Variant};

/// Earlier files had to list their weights among the inputs, so there that does not make them defaults.
const FIRST_WITH_DEFAULTS: i64 = 4;

/// Those that have no initializer.
pub fn fed_inputs(graph: &proto::Graph) -> impl Iterator<Item = &proto::ValueInfo> {
    let weights: HashSet<&str> = graph.weight_names().collect();
    graph.inputs.iter().filter(move |input| !weights.contains(&*input.name))
}

/// The type and the sizes, with -1 for those that are open.
pub fn declaration(input: &proto::ValueInfo) -> Result<(DType, Option<Vec<i64>>)> {
    let name = &input.name;
    let Some(declared) = input.tensor_type() else { bail!(Unsupported, "input '{name}' is not a tensor") };
    let dtype = tensor::dtype(declared.element.into()).map_err(|error| error.at(format_args!("input '{name}'")))?;
    Ok((dtype, declared.shape.as_ref().map(|shape| shape.sizes.iter().map(|size| size.value.unwrap_or(-1)).collect())))
}

pub fn add<'a>(
    b: &mut Builder,
    model: &proto::Model,
    graph: &'a proto::Graph,
    variant: &Variant,
    open: &mut Openings,
) -> Result<Scope<'a>> {
    let (empty, needed): (Vec<_>, Vec<_>) = fed_inputs(graph).partition(|input| input.is_optional());
    let stored: HashSet<&str> = graph.initializers.iter().map(|tensor| &*tensor.name).collect();
    let has_default = |input: &&proto::ValueInfo| stored.contains(&*input.name) && declaration(input).is_ok();
    let defaults = graph.inputs.iter().filter(has_default).filter(|_| model.ir_version >= FIRST_WITH_DEFAULTS);
    let mut declared = Vec::new();
    for (index, input) in needed.iter().chain(&empty).copied().chain(defaults).enumerate() {
        let (name, (dtype, sizes), is_needed) = (&input.name, declaration(input)?, index < needed.len());
        open.unranked.extend(sizes.is_none().then(|| name.clone()));
        let has_default = index >= needed.len() + empty.len();
        let optional = || OptionalInput { name: name.clone(), dtype, sizes: sizes.clone(), has_default };
        open.optional.extend((!is_needed).then(optional));
        declared.extend((is_needed || variant.given.contains(name)).then_some((name, dtype, sizes)));
    }
    let mut scope = Scope::new();
    for input in empty {
        scope.insert(&input.name, Ok(b.absent()?));
    }
    for (name, dtype, sizes) in declared {
        let sizes = sizes.or_else(|| variant.ranks.get(name).map(|&rank| vec![-1; rank]));
        let sizes = sizes.ok_or_else(|| error!(Unsupported, "input '{name}' has no declared rank"))?;
        scope.insert(name, Ok(b.input(name, dtype, &sizes)?));
    }
    Ok(scope)
}
