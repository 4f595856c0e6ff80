//! Graph optimisation. Every pass rebuilds the graph through a [`Rewriter`](rewriter::Rewriter), which also folds
//! constants and simplifies each node as it is added.
//!
//! A pass may move the last bits of a sum with [trained weights](crate::weights), of a norm and of an activation, unless
//! the result is [sensitive](sensitivity). All other arithmetic keeps every bit.

mod activations;
mod affine;
mod attention;
mod branches;
mod epilogues;
mod equalities;
mod gating;
mod hoisting;
mod layout;
mod lookups;
mod norms;
mod positions;
mod projections;
mod quantized;
mod reshapes;
mod rewriter;
mod sensitivity;
mod sharing;
mod simplify;
mod slices;
#[cfg(test)]
pub(crate) mod testing;

use scull_ir::{Graph, Result};
use sharing::in_bodies;

use crate::Backend;
use crate::backend::Integers;

type Pass = fn(Graph) -> Result<Graph>;

/// Patterns are recognised first, while they still look as exporters wrote them. All that changes weights is here.
/// With `SHARED`, another graph keeps the same weights.
fn rewritten<const SHARED: bool>(graph: Graph) -> Result<Graph> {
    let passes: &[(&str, Pass)] = &[
        ("hoisting", hoisting::hoist_invariants),
        ("nested", |graph| in_bodies(graph, rewritten::<SHARED>)),
        ("sums", quantized::scale_operands),
        ("dequantized", quantized::fold_dequantized),
        ("simplify", simplify::simplify),
        ("positions", positions::fold_counting_gathers),
        ("lookups", lookups::fold_lookups),
        ("activations", activations::recognise_activations),
        ("norms", norms::recognise_norms),
        ("attention", attention::recognise_attention),
        ("layout", layout::sink_transposes),
        ("reshapes", reshapes::sink_reshapes),
        // A scale costs an epilogue next to nothing, so it is not worth a second copy of a large weight.
        ("affine", if SHARED { |graph| sparing_weights(graph, affine::fold_affine) } else { affine::fold_affine }),
        ("gating", gating::cheapen_gating),
        ("branches", branches::join_branches),
        ("slices", slices::slice_early),
        ("projections", projections::pack_projections),
    ];
    run(passes, graph)
}

fn sparing_weights(mut graph: Graph, pass: Pass) -> Result<Graph> {
    let before = std::mem::replace(&mut graph.shares_weights, true);
    let mut graph = pass(graph)?;
    graph.shares_weights = before;
    Ok(graph)
}

/// A graph made ready for a backend.
pub struct Optimised {
    /// Takes open sizes that meet in a broadcast to be equal.
    pub usual: Graph,
    /// For inputs that break that assumption, if `usual` makes it. The two share their weights.
    pub general: Option<Graph>,
}

impl From<Graph> for Optimised {
    fn from(usual: Graph) -> Self {
        Self { usual, general: None }
    }
}

/// Optimises a graph that has no epilogues yet, with integer products if the backend has them.
pub fn optimise_for(graph: Graph, backend: &dyn Backend) -> Result<Optimised> {
    let integers = backend.offer().integers;
    let general = rewritten::<false>(quantized::form_integer_products(graph, integers)?)?;
    let fused = if integers == Integers::All { fused::<true> } else { fused::<false> };
    // An assumption that makes the graph invalid could never have held.
    let usual =
        equalities::expects_equalities(&general).then(|| with_equal_sizes(general.clone()).and_then(rewritten::<true>));
    Ok(match usual {
        Some(Ok(usual)) => Optimised { usual: fused(usual)?, general: Some(fused(general)?) },
        _ => fused(general)?.into(),
    })
}

/// Optimises for all inputs alike, in floats.
pub fn optimise(graph: Graph) -> Result<Graph> {
    fused::<true>(rewritten::<false>(graph)?)
}

/// These come last, because the passes before them do not understand epilogues.
fn fused<const HAS_LOOKUP: bool>(graph: Graph) -> Result<Graph> {
    let passes: &[(&str, Pass)] = &[
        ("nested", |graph| in_bodies(graph, fused::<HAS_LOOKUP>)),
        ("tables", if HAS_LOOKUP { quantized::tabulate } else { Ok }),
        ("conversions", quantized::expand_conversions),
        ("epilogues", epilogues::fuse_epilogues),
        ("requantization", quantized::fuse_requantization),
    ];
    run(passes, graph)
}

fn with_equal_sizes(graph: Graph) -> Result<Graph> {
    equalities::assume_equal_sizes(in_bodies(graph, with_equal_sizes)?)
}

fn run(passes: &[(&str, Pass)], mut graph: Graph) -> Result<Graph> {
    graph.remove_dead_nodes();
    for (name, pass) in passes {
        graph = pass(graph)?;
        if cfg!(debug_assertions) {
            graph.verify().map_err(|error| error.at(format_args!("after the pass '{name}'")))?;
        }
        tracing::debug!("pass {name}: {} nodes", graph.nodes().len());
    }
    Ok(graph)
}
