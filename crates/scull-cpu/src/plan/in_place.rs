//! Which steps overwrite what they read.

use scull_compile::schedule::{Action, BufferId, Place, Schedule, View};
use scull_ir::Op;

use crate::task::Job;

/// Gives a step that overwrites its operand a buffer of its own. Bands compute some lines twice, which is only sound if
/// every element has one value, and they save more memory than working in place does.
pub(super) fn separate_overwritten_operands(schedule: &mut Schedule) {
    let mut renamed: Vec<BufferId> = (0..schedule.buffers.len()).map(BufferId).collect();
    for step in &mut schedule.steps {
        let overwrites = step.reads().any(|view| *view == step.output);
        for view in step.inputs.iter_mut().chain(step.operands.iter_mut().map(|operand| &mut operand.view)) {
            view.buffer = renamed[view.buffer.0];
        }
        let original = step.output.buffer.0;
        if overwrites {
            renamed[original] = BufferId(schedule.buffers.len());
            schedule.buffers.push(schedule.buffers[original].clone());
        }
        step.output.buffer = renamed[original];
    }
}

/// Has the scores that only a softmax reads written where its result goes. Over a vocabulary they are a model's largest tensor.
/// Images are left to the bands.
pub(super) fn overwrite_scores(schedule: &mut Schedule) {
    let (lifetimes, mut readers) = (schedule.lifetimes(), vec![0; schedule.buffers.len()]);
    schedule.steps.iter().flat_map(|step| step.reads()).for_each(|view| readers[view.buffer.0] += 1);
    let mut renamed: Vec<BufferId> = (0..schedule.buffers.len()).map(BufferId).collect();
    // Backwards, so that a chain of them ends in one buffer.
    for (index, step) in
        schedule.steps.iter().enumerate().rev().filter(|(_, step)| step.action == Action::Op(Op::Softmax))
    {
        let (scores, result) = (&step.inputs[0], &step.output);
        let [from, to] = [scores, result].map(|view| &schedule.buffers[view.buffer.0]);
        let spans = [scores, result].map(|view| lifetimes[view.buffer.0].unwrap_or_default());
        let is_private = matches!(from.place, Place::Arena) && readers[scores.buffer.0] == 1;
        let is_alike = *scores == View { buffer: scores.buffer, ..result.clone() } && from.elements == to.elements;
        if is_private && is_alike && scores.shape.len() != 4 && spans[0].1 == index && spans[1].0 == index {
            renamed[scores.buffer.0] = renamed[result.buffer.0];
        }
    }
    for step in &mut schedule.steps {
        step.inputs.iter_mut().chain([&mut step.output]).for_each(|view| view.buffer = renamed[view.buffer.0]);
    }
}

/// Has products write over the residuals that they read last, whose cache lines are then at hand. Gives the buffer whose
/// memory each uses, and leaves a lifetime only to those that have their own.
pub(super) fn overwrite_residuals(
    (jobs, phase_of): (&[Job], &[usize]),
    buffer_bytes: &[usize],
    lifetimes: &mut [Option<(usize, usize)>],
) -> Vec<usize> {
    let mut homes: Vec<usize> = (0..buffer_bytes.len()).collect();
    for (index, job) in jobs.iter().enumerate() {
        let (Some(twin), output) = (job.task.twin(), job.write.buffer) else { continue };
        let (Some((first, last)), Some((written, end))) = (lifetimes[homes[twin]], lifetimes[output]) else { continue };
        // In a band, other jobs may still be on lines that this one has passed.
        let together = (0..=index).rev().take_while(|&other| phase_of[other] == phase_of[index]);
        let touched = together.flat_map(|other| jobs[other].reads.iter().chain([&jobs[other].write]));
        let is_alone = touched.filter(|access| homes[access.buffer] == homes[twin]).count() == 1;
        // The sizes also differ if only one is striped.
        if is_alone && last == index && written == index && buffer_bytes[twin] == buffer_bytes[output] {
            (lifetimes[homes[twin]], lifetimes[output], homes[output]) = (Some((first, end)), None, homes[twin]);
        }
    }
    homes
}
