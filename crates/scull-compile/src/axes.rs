//! Reasoning about axes that passes and the scheduler share.

use std::ops::Range;

use scull_ir::{Dim, Dims};

/// Splits a reshape into the smallest runs of axes that can be shown to hold the same number of elements on both sides.
/// Whatever cannot be matched forms one last pair.
pub(crate) fn reshape_groups(dims: &mut Dims, from: &[Dim], to: &[Dim]) -> Vec<(Range<usize>, Range<usize>)> {
    let (mut groups, mut i, mut j) = (Vec::new(), 0, 0);
    while i < from.len() && j < to.len() {
        let mut ends = (i + 1..=from.len()).flat_map(|i_end| (j + 1..=to.len()).map(move |j_end| (i_end, j_end)));
        // A run that may be empty tells nothing about the runs after it, but then the whole tensor is empty.
        let matches = |&(i_end, j_end): &(usize, usize)| dims.product(&from[i..i_end]) == dims.product(&to[j..j_end]);
        let (i_end, j_end) = match (from[i], to[j]) {
            (a, b) if a == b => (i + 1, j + 1),
            (Dim::ONE, _) => (i + 1, j),
            (_, Dim::ONE) => (i, j + 1),
            _ => ends.find(matches).unwrap_or((from.len(), to.len())),
        };
        groups.push((i..i_end, j..j_end));
        (i, j) = (i_end, j_end);
    }
    if i < from.len() || j < to.len() {
        groups.push((i..from.len(), j..to.len()));
    }
    // Only in an empty tensor can the last pair differ, and then no run need match another.
    let mut count = |axes: &[Dim]| dims.product(axes).fixed();
    let counts = groups.last().and_then(|(i, j)| count(&from[i.clone()]).zip(count(&to[j.clone()])));
    if counts.is_some_and(|(a, b)| a != b) || from.contains(&Dim::ZERO) {
        return vec![(0..from.len(), 0..to.len())];
    }
    groups
}

/// The run of axes along which an operand varies, if it is broadcast along none inside that run.
pub(crate) fn varying_run(output: &[Dim], varies: impl Fn(usize) -> bool) -> Option<Range<usize>> {
    let Some(first) = (0..output.len()).find(|&axis| varies(axis)) else { return Some(0..0) };
    let end = (0..output.len()).rfind(|&axis| varies(axis))? + 1;
    (first..end).all(|axis| varies(axis) || output[axis] == Dim::ONE).then_some(first..end)
}

/// The transpose that undoes `axes`.
pub(crate) fn inverse(axes: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; axes.len()];
    axes.iter().enumerate().for_each(|(position, &axis)| inverse[axis] = position);
    inverse
}

/// `items` in the order that a transpose by `axes` gives.
pub(crate) fn permuted<T: Clone>(items: &[T], axes: &[usize]) -> Vec<T> {
    axes.iter().map(|&axis| items[axis].clone()).collect()
}
