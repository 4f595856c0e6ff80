//! Finds activations that have overflowed f16.
//!
//! An infinity spreads through the layers after it, so it is enough to look where values leave f16. That also covers the
//! libraries' kernels. Where values enter f16, one that is not finite already excuses what comes of it.

use std::collections::HashSet;

use scull_compile::schedule::{Action, Schedule};
use scull_ir::{DType, Op};

use super::Lowering;
use crate::plan::{Address, Home, Kernel};

/// The buffers that are added to scores. They hold huge negative numbers and infinities on purpose.
pub fn masks(schedule: &Schedule) -> HashSet<usize> {
    let masks = schedule.steps.iter().filter_map(|step| match step.action {
        Action::Op(Op::Attention(_)) => step.inputs.get(3),
        Action::Op(Op::Softmax) => step.inputs.first(),
        _ => None,
    });
    masks.map(|view| view.buffer.0).collect()
}

impl Lowering<'_> {
    /// Whether it holds f32 values in the narrow type.
    pub(super) fn is_narrow(&self, address: &Address) -> bool {
        let is_internal = !matches!(self.plan.buffers[address.buffer].home, Home::Input(_) | Home::Output(_));
        address.dtype == self.target.narrow() && address.dtype != DType::F32 && is_internal
    }

    /// Whether a finite value that is too negative for the target must stay finite there.
    pub(super) fn is_mask(&self, target: &Address) -> bool {
        self.masks.contains(&target.buffer) && self.is_narrow(target)
    }

    fn is_watched(&self) -> bool {
        self.target.narrow() == DType::F16 && !self.target.narrows_everything
    }

    /// Whether values enter f16 on their way from `source` to `target`, and must be watched.
    pub(super) fn enters(&self, source: &Address, target: &Address) -> bool {
        self.is_watched() && !self.is_constant(source) && !self.is_narrow(source) && self.is_narrow(target)
    }

    /// The softmax of a row that a mask hides whole is NaN in any precision, and so no overflow.
    pub(super) fn excuse_masked_rows(&self, kernel: &mut Kernel, may_be_masked: bool) {
        let excuses = may_be_masked && self.is_watched();
        kernel.define("EXCUSES_MASKED_ROWS", excuses);
        if excuses {
            self.add_fault_report(kernel);
        }
    }

    /// The type in `math.cuh` that watches the values on their way from `source` to `target`, if any must.
    pub(super) fn watch(&self, kernel: &mut Kernel, source: &Address, target: &Address) -> Option<&'static str> {
        let watch = match (self.is_narrow(source), self.is_narrow(target)) {
            _ if !self.is_watched() || !source.dtype.is_float() || self.is_constant(source) => return None,
            (true, false) => "Leaving",
            (false, true) if self.is_mask(target) => "EnteringMask",
            (false, true) => "Entering",
            _ => return None,
        };
        self.add_fault_report(kernel);
        Some(watch)
    }
}
