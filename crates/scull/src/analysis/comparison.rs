//! A model's results beside the reference interpreter's.

use std::collections::HashMap;
use std::sync::Arc;

use scull_compile::{Backend, Program};
use scull_ir::{Graph, Label, Tensor};

use crate::{Bindings, Model, Result};

/// How far a run is from the reference interpreter's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Comparison {
    /// For each output, the largest difference as a fraction of its largest magnitude. Infinite for unequal integers.
    pub differences: Vec<f64>,
    /// Looked for only if an output is past the tolerance.
    pub first_divergence: Option<Divergence>,
}

/// A tensor that is past the tolerance.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Divergence {
    /// Its name in the model.
    pub tensor: String,
    /// The node whose step computed it.
    pub origin: String,
    /// As in [`Comparison::differences`].
    pub difference: f64,
}

impl Model {
    /// Runs on its device and in the reference interpreter, which is slow.
    pub fn compare(&self, inputs: &[(&str, &crate::Tensor)], tolerance: f64) -> Result<Comparison> {
        let actual = self.run(inputs)?;
        let bound = Bindings::of(inputs).bind(&self.loaded)?;
        let (inputs, (graph, expected)) =
            (Vec::from_iter(&bound.inputs), self.loaded.interpret(&bound, "checking the model")?);
        let differences: Vec<f64> = expected.iter().zip(&actual).map(|(a, b)| difference(a, &b.0)).collect();
        let compiled = self.loaded.compiled().filter(|_| differences.iter().any(|&it| it > tolerance));
        let found = compiled.map(|compiled| first_difference(&*compiled.backend, &graph, &inputs, tolerance));
        Ok(Comparison { differences, first_divergence: found.transpose()?.flatten() })
    }
}

/// The largest difference as a fraction of the largest expected magnitude. Integers must be equal.
fn difference(expected: &Tensor, actual: &Tensor) -> f64 {
    if !expected.dtype().is_float() || expected.shape() != actual.shape() {
        return if expected == actual { 0.0 } else { f64::INFINITY };
    }
    let (expected, actual) = (expected.to_f64(), actual.to_f64());
    let scale = expected.iter().filter(|x| x.is_finite()).fold(f64::MIN_POSITIVE, |scale, x| scale.max(x.abs()));
    let gap = |(a, b): (&f64, &f64)| match (a - b).abs() {
        _ if a == b || (a.is_nan() && b.is_nan()) => 0.0,
        gap if gap.is_nan() => f64::INFINITY,
        gap => gap,
    };
    expected.iter().zip(&actual).map(gap).fold(0.0, f64::max) / scale
}

/// Runs the optimised graph with every named tensor that survived fusion as an output, and compares each in turn.
fn first_difference(
    backend: &dyn Backend,
    reference: &Graph,
    inputs: &[&Tensor],
    tolerance: f64,
) -> Result<Option<Divergence>> {
    let optimised = scull_compile::passes::optimise_for(reference.clone(), backend)?;
    let mut graph = optimised.general.unwrap_or(optimised.usual);
    let results = graph.nodes().iter().flat_map(|node| node.outputs.iter().map(|&value| (value, node.origin.clone())));
    let named: Vec<_> =
        results.filter_map(|(value, origin)| Some((value, graph[value].label.clone()?, origin))).collect();
    graph.outputs.clear();
    named.iter().for_each(|(value, label, _)| graph.add_output(&label.name, *value));
    let actual = Program::load(graph.into(), backend)?.start()?.run(inputs)?;

    // Legacy Paddle graphs write some names more than once, so a tensor need only match one of its namesakes.
    let mut expected: HashMap<Arc<str>, Vec<Tensor>> =
        named.iter().map(|(_, label, _)| (label.name.clone(), vec![])).collect();
    scull_reference::run_observed(reference, inputs, &mut |value, tensor| {
        if let Some(namesakes) = reference[value].label.as_ref().and_then(|label| expected.get_mut(&label.name)) {
            namesakes.push(tensor.clone());
        }
    })?;
    for ((_, Label { name, axes }, origin), actual) in named.into_iter().zip(actual) {
        let actual = axes.map_or(Ok(actual.clone()), |axes| actual.transposed(&axes))?;
        let closest = expected[&name].iter().map(|expected| difference(expected, &actual)).reduce(f64::min);
        if let Some(difference) = closest.filter(|&difference| difference > tolerance) {
            return Ok(Some(Divergence { tensor: name.to_string(), origin: origin.to_string(), difference }));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn differences_are_relative_and_nan_never_passes_for_a_number() {
        let of = |a: [f32; 2], b: [f32; 2]| {
            difference(&Tensor::from_slice(&[2], &a).unwrap(), &Tensor::from_slice(&[2], &b).unwrap())
        };
        assert_eq!(of([-8.0, 1.0], [-8.0, 2.0]), 0.125);
        assert_eq!(of([f32::NAN, f32::INFINITY], [f32::NAN, f32::INFINITY]), 0.0);
        assert_eq!(of([1.0, 1.0], [f32::NAN, 1.0]), f64::INFINITY);
    }
}
