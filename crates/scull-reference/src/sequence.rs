//! Operators that walk along a sequence.

use scull_ir::{Cell, DType, Recurrent, Result, Tensor};

use crate::elementwise::float_unary;
use crate::number::{load, reserve, zeros};
use crate::position::count;

pub(crate) fn recurrent(inputs: &[&Tensor], recurrent: &Recurrent, shape: &[usize]) -> Result<Tensor> {
    let (x, weights, mut states) = (load::<f64>(inputs[0])?, load::<f64>(inputs[1])?, load::<f64>(inputs[2])?);
    let (size, width) = (inputs[1].shape()[0], inputs[1].shape()[1]);
    let vector = inputs.get(3).map_or_else(|| zeros(3 * size), |vector| load::<f64>(vector))?;
    let [gate, candidate, output] = [recurrent.gate, recurrent.candidate, recurrent.output];
    let product = |h: &[f64], column: usize| (0..size).map(|k| h[k] * weights[k * width + column]).sum::<f64>();
    let mut history = reserve(count(shape))?;
    for (row, x) in x.chunks_exact(width).enumerate() {
        let state = &mut states[row % shape[1] * shape[2]..][..shape[2]];
        let h = state[..size].to_vec();
        let sum = |gate: usize, unit: usize| x[gate * size + unit] + product(&h, gate * size + unit);
        match recurrent.cell {
            Cell::Simple => (0..size).for_each(|unit| state[unit] = float_unary(candidate, sum(0, unit))),
            Cell::Gru { reset_after } => {
                let reset: Vec<f64> = (0..size).map(|unit| float_unary(gate, sum(0, unit))).collect();
                let cleared: Vec<f64> = reset.iter().zip(&h).map(|(reset, h)| reset * h).collect();
                for unit in 0..size {
                    let (column, kept) = (2 * size + unit, float_unary(gate, sum(1, unit)));
                    let recalled = match reset_after {
                        true => reset[unit] * (product(&h, column) + vector[unit]),
                        false => product(&cleared, column) + vector[unit],
                    };
                    state[unit] = kept * h[unit] + (1.0 - kept) * float_unary(candidate, x[column] + recalled);
                }
            }
            Cell::Lstm => {
                for unit in 0..size {
                    let opening = |index: usize, peephole: usize, c: f64| {
                        float_unary(gate, sum(index, unit) + vector[peephole * size + unit] * c)
                    };
                    let c = state[size + unit];
                    let c = opening(1, 1, c) * c + opening(0, 0, c) * float_unary(candidate, sum(2, unit));
                    (state[unit], state[size + unit]) = (opening(3, 2, c) * float_unary(output, c), c);
                }
            }
        }
        history.extend_from_slice(state);
    }
    Tensor::from_f64(DType::F32, shape, &history)
}

pub(crate) fn viterbi(inputs: &[&Tensor], shape: &[usize]) -> Result<Tensor> {
    let (scores, transitions, tags) = (load::<f64>(inputs[0])?, load::<f64>(inputs[1])?, inputs[0].shape()[2]);
    let (mut result, batch) = (Tensor::zeros(DType::I64, shape)?, shape[1]);
    let paths = result.as_slice_mut::<i64>()?;
    let best =
        |total: &dyn Fn(usize) -> f64| (0..tags).fold(0, |best, tag| if total(tag) > total(best) { tag } else { best });
    for (sequence, &length) in inputs[2].as_slice::<i64>()?.iter().enumerate() {
        let length = length.clamp(0, shape[0] as i64) as usize;
        // By step and tag, the score of the best path that ends there.
        let mut totals = zeros::<f64>(length * tags)?;
        for (step, tag) in (0..length * tags).map(|index| (index / tags, index % tags)) {
            let through = |from: usize| totals[(step - 1) * tags + from] + transitions[(from + 2) * tags + tag];
            let arrival = if step == 0 { transitions[tag] } else { through(best(&through)) };
            totals[step * tags + tag] = arrival + scores[(step * batch + sequence) * tags + tag];
        }
        let mut next = None;
        for step in (0..length).rev() {
            let onward = |tag: usize| transitions[next.map_or(tags + tag, |next| (tag + 2) * tags + next)];
            let tag = best(&|tag| totals[step * tags + tag] + onward(tag));
            (paths[step * batch + sequence], next) = (tag as i64, Some(tag));
        }
    }
    Ok(result)
}
