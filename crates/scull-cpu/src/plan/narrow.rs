//! Stores as bf16 what only the matrix unit and max pooling write and read, which halves the traffic between their steps.
//! For a shape, most of that is then [striped](crate::task::Striped).

use scull_compile::schedule::{Action, Buffer, Place, Schedule, Step};
use scull_ir::{DType, Dim, Op, Pool, PoolKind};

use crate::ops::Tiling;
use crate::task::{Job, Machine};

pub(super) fn narrow_between_tiles(machine: &Machine, schedule: &mut Schedule) {
    let Some(width) = machine.matrix_unit.map(|unit| 2 * unit.lanes as u64) else { return };
    let is_private = |buffer: &Buffer| matches!(buffer.place, Place::Arena) && buffer.dtype == DType::F32;
    let mut is_narrow: Vec<bool> = schedule.buffers.iter().map(is_private).collect();
    // A maximum is the same before and after rounding. Both its sides are narrow, or neither.
    let mut tied = vec![Vec::new(); is_narrow.len()];
    for step in &schedule.steps {
        let tiling = step.inputs.get(1).and_then(|weights| Tiling::of(machine, step, schedule.constant(weights)?));
        let is_maximum =
            matches!(step.action, Action::Op(Op::Pool(Pool { kind: PoolKind::Max, .. }))) && step.epilogue.is_empty();
        for view in step.views() {
            let sizes = [view.offset, view.columns(), view.row_stride.unwrap_or(Dim::ONE)];
            let is_in_strips = || sizes.into_iter().all(|size| schedule.is_multiple_of(size, width));
            is_narrow[view.buffer.0] &= (tiling.is_some() || is_maximum) && is_in_strips();
        }
        is_narrow[step.output.buffer.0] &= step.may_narrow && tiling.is_none_or(|tiling| tiling.has_one_pass());
        if is_maximum {
            let [input, output] = [&step.inputs[0], &step.output].map(|view| view.buffer.0);
            tied[input].push(output);
            tied[output].push(input);
        }
    }
    let mut wide = Vec::from_iter((0..is_narrow.len()).filter(|&buffer| !is_narrow[buffer]));
    while let Some(buffer) = wide.pop() {
        wide.extend(tied[buffer].iter().filter(|&&other| std::mem::take(&mut is_narrow[other])));
    }
    for Step { inputs, operands, output, .. } in &mut schedule.steps {
        let views = inputs.iter_mut().chain(operands.iter_mut().map(|operand| &mut operand.view)).chain([output]);
        for view in views.filter(|view| is_narrow[view.buffer.0]) {
            (view.dtype, schedule.buffers[view.buffer.0].dtype) = (DType::BF16, DType::BF16);
        }
    }
}

/// Stripes each buffer that all its jobs can take so. Those in a band go by lines, and cannot.
pub(super) fn stripe(jobs: &mut [Job], is_in_band: impl Fn(usize) -> bool, buffer_bytes: &mut [usize]) {
    // For each buffer, the first offer and the accesses that have made no like one.
    let mut offers = vec![(None, 0); buffer_bytes.len()];
    for (index, job) in jobs.iter().enumerate() {
        job.reads.iter().chain([&job.write]).for_each(|access| offers[access.buffer].1 += 1);
        for own in job.task.striped().into_iter().flatten().filter(|_| !is_in_band(index)) {
            let (first, others) = &mut offers[own.buffer];
            *others -= usize::from(*first.get_or_insert(own) == own);
        }
    }
    for job in jobs {
        let chosen = job.task.striped().map(|own| own.filter(|own| offers[own.buffer].1 == 0));
        chosen.iter().flatten().for_each(|own| buffer_bytes[own.buffer] = own.bytes());
        job.task.stripe(chosen.map(|own| own.is_some()));
    }
}
