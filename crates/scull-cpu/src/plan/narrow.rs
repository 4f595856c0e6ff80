//! Stores as bf16 what only the matrix unit writes and reads, which halves the traffic between its steps.

use scull_compile::schedule::{Buffer, Place, Schedule, Step};
use scull_ir::{DType, Dim};

use crate::ops::Tiling;
use crate::task::Machine;

pub(super) fn narrow_between_tiles(machine: &Machine, schedule: &mut Schedule) {
    let is_private = |buffer: &Buffer| matches!(buffer.place, Place::Arena) && buffer.dtype == DType::F32;
    let mut is_narrow: Vec<bool> = schedule.buffers.iter().map(is_private).collect();
    for step in &schedule.steps {
        let tiling = step.inputs.get(1).and_then(|weights| Tiling::of(machine, step, schedule.constant(weights)?));
        for view in step.views() {
            let is_in_strips = |width: usize| {
                let sizes = [view.offset, view.columns(), view.row_stride.unwrap_or(Dim::ONE)];
                sizes.into_iter().all(|size| schedule.is_multiple_of(size, width as u64))
            };
            is_narrow[view.buffer.0] &= tiling.as_ref().is_some_and(|tiling| is_in_strips(tiling.width()));
        }
        is_narrow[step.output.buffer.0] &= step.may_narrow && tiling.is_some_and(|tiling| tiling.has_one_pass());
    }
    for Step { inputs, operands, output, .. } in &mut schedule.steps {
        let views = inputs.iter_mut().chain(operands.iter_mut().map(|operand| &mut operand.view)).chain([output]);
        for view in views.filter(|view| is_narrow[view.buffer.0]) {
            (view.dtype, schedule.buffers[view.buffer.0].dtype) = (DType::BF16, DType::BF16);
        }
    }
}
