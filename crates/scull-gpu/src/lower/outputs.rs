//! Lets a model's last steps write f32 themselves, where the schedule converts their results with a copy.

use scull_compile::schedule::{Action, Place, Schedule, View};
use scull_ir::{Dim, Op};

use super::count_uses;

pub fn write_outputs_directly(schedule: &mut Schedule) {
    let (uses, mut writers) = (count_uses(schedule), vec![None; schedule.buffers.len()]);
    let mut is_needed = Vec::with_capacity(schedule.steps.len());
    for index in 0..schedule.steps.len() {
        let View { buffer, dtype, offset, .. } = schedule.steps[index].output;
        let producer = sole_producer(schedule, index, &uses, &writers);
        if let Some(producer) = producer {
            let output = &mut schedule.steps[producer].output;
            (output.buffer, output.dtype, output.offset) = (buffer, dtype, offset);
        }
        writers[buffer.0] = Some(index);
        is_needed.push(producer.is_none());
    }
    let mut is_needed = is_needed.into_iter();
    schedule.steps.retain(|_| is_needed.next() == Some(true));
}

/// The step whose whole result this one copies to an output, if nothing else touches that result. `uses` and the
/// `writers` so far are by buffer.
fn sole_producer(schedule: &Schedule, copy: usize, uses: &[usize], writers: &[Option<usize>]) -> Option<usize> {
    let step = &schedule.steps[copy];
    let (Action::Copy, [source]) = (&step.action, &step.inputs[..]) else { return None };
    let place = |view: &View| &schedule.buffers[view.buffer.0].place;
    let elements = |view: &View| schedule.buffers[view.buffer.0].elements;
    let is_whole_output = step.output.dense && step.output.offset == Dim::ZERO && uses[step.output.buffer.0] == 1;
    let converts_to_output = matches!((place(source), place(&step.output)), (Place::Arena, Place::Output(_)));
    if !(converts_to_output && is_whole_output && source.dense && source.offset == Dim::ZERO) {
        return None;
    }
    let producer = writers[source.buffer.0]?;
    let earlier = &schedule.steps[producer];
    let converts = matches!(&earlier.action, Action::Op(op) if op.takes_epilogue() || *op == Op::Softmax);
    let is_whole =
        earlier.output.dense && earlier.output.offset == Dim::ZERO && elements(source) == elements(&step.output);
    (converts && is_whole && uses[source.buffer.0] == 2).then_some(producer)
}
