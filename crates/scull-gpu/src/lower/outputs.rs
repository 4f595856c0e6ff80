//! Lets a model's last steps write f32 themselves, where the schedule converts their results with a copy.

use scull_compile::schedule::{Action, Place, Schedule, View};
use scull_ir::{Dim, Op};

use super::uses;

pub fn write_outputs_directly(schedule: &mut Schedule) {
    for copy in (0..schedule.steps.len()).rev() {
        if let Some(producer) = sole_producer(schedule, copy) {
            let View { buffer, dtype, offset, .. } = schedule.steps.remove(copy).output;
            let output = &mut schedule.steps[producer].output;
            (output.buffer, output.dtype, output.offset) = (buffer, dtype, offset);
        }
    }
}

/// The step whose whole result this one copies to an output, if nothing else touches that result.
fn sole_producer(schedule: &Schedule, copy: usize) -> Option<usize> {
    let step = &schedule.steps[copy];
    let (Action::Copy, [source]) = (&step.action, &step.inputs[..]) else { return None };
    let place = |view: &View| &schedule.buffers[view.buffer.0].place;
    let elements = |view: &View| schedule.buffers[view.buffer.0].elements;
    let is_whole_output = step.output.dense && step.output.offset == Dim::ZERO && uses(schedule, &step.output) == 1;
    let converts_to_output = matches!((place(source), place(&step.output)), (Place::Arena, Place::Output(_)));
    if !(converts_to_output && is_whole_output && source.dense && source.offset == Dim::ZERO) {
        return None;
    }
    let producer = schedule.steps[..copy].iter().position(|earlier| earlier.output.buffer == source.buffer)?;
    let earlier = &schedule.steps[producer];
    let converts = matches!(&earlier.action, Action::Op(op) if op.takes_epilogue() || *op == Op::Softmax);
    let is_whole =
        earlier.output.dense && earlier.output.offset == Dim::ZERO && elements(source) == elements(&step.output);
    (converts && is_whole && uses(schedule, source) == 2).then_some(producer)
}
