//! Graph optimisation. Every pass rebuilds the graph through a [`Rewriter`](rewriter::Rewriter), which also folds
//! constants and simplifies each node as it is added.

mod activations;
mod affine;
mod attention;
mod epilogues;
mod gating;
mod hoisting;
mod layout;
mod lookups;
mod norms;
mod projections;
mod quantized;
mod reshapes;
mod rewriter;
mod simplify;
#[cfg(test)]
pub(crate) mod testing;

use scull_ir::{Graph, Result};

use crate::Backend;

type Pass = fn(Graph) -> Result<Graph>;

/// Patterns are recognised first, while they still look as exporters wrote them. Fusion comes last, because the passes
/// before it do not understand epilogues.
const PASSES: &[(&str, Pass)] = &[
    ("hoisting", hoisting::hoist_invariants),
    ("sums", quantized::scale_operands),
    ("dequantized", quantized::fold_dequantized),
    ("simplify", simplify::simplify),
    ("lookups", lookups::fold_lookups),
    ("activations", activations::recognise_activations),
    ("norms", norms::recognise_norms),
    ("attention", attention::recognise_attention),
    ("layout", layout::sink_transposes),
    ("reshapes", reshapes::sink_reshapes),
    ("affine", affine::fold_affine),
    ("gating", gating::cheapen_gating),
    ("projections", projections::pack_projections),
    ("tables", quantized::tabulate),
    ("conversions", quantized::expand_conversions),
    ("epilogues", epilogues::fuse_epilogues),
    ("requantization", quantized::fuse_requantization),
];

/// As [`optimise`], with integer products if the backend has them.
pub fn optimise_for(graph: Graph, backend: &dyn Backend) -> Result<Graph> {
    optimise(if backend.multiplies_integers() { quantized::form_integer_products(graph)? } else { graph })
}

/// Optimises a graph that has no epilogues yet, and the graphs nested in it.
pub fn optimise(mut graph: Graph) -> Result<Graph> {
    graph.remove_dead_nodes();
    for (name, pass) in PASSES {
        graph = pass(graph)?;
        if cfg!(debug_assertions) {
            graph.verify().map_err(|error| error.at(format_args!("after the pass '{name}'")))?;
        }
        tracing::debug!("pass {name}: {} nodes", graph.nodes().len());
    }
    Ok(graph)
}
