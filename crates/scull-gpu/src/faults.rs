//! What kernels report about bad data, such as an index out of range.

use std::sync::{Arc, Mutex};

use scull_compile::schedule::{Action, Step};
use scull_device::{Device, PinnedBuffer};
use scull_ir::{Op, Result, bail};

use crate::plan::Plan;
use crate::{OnDevice, lock};

/// The record of all one caller's segments. Its outputs share it, since a run that does not wait cannot report a fault.
pub struct Faults(Mutex<Record>);

struct Record {
    /// Three i64s that kernels write: the task's number plus one, the bad index and the size of its axis.
    fields: PinnedBuffer,
    /// By task's number.
    steps: Vec<Arc<Step>>,
}

/// How one plan's kernels report.
#[derive(Clone, Copy, Default)]
pub struct Reporting {
    pub address: u64,
    /// The number of the plan's first task.
    pub first_task: i64,
}

impl Record {
    fn field(&self, index: usize) -> i64 {
        // SAFETY: the field lies in the buffer and is aligned. A kernel may be writing it, hence the volatile read.
        unsafe { self.fields.as_ptr().cast::<i64>().add(index).read_volatile() }
    }
}

impl Faults {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self(Mutex::new(Record { fields: device.alloc_pinned(24).on_device()?, steps: Vec::new() })))
    }

    /// Gives a plan's tasks their numbers.
    pub fn add(&self, plan: &Plan) -> Reporting {
        let mut record = lock(&self.0);
        let reporting = Reporting { address: record.fields.as_mut_ptr() as u64, first_task: record.steps.len() as i64 };
        record.steps.extend(plan.tasks.iter().map(|task| task.step.clone()));
        reporting
    }

    pub fn any(&self) -> bool {
        lock(&self.0).field(0) != 0
    }

    /// Reports a fault once. The work that might write one should have ended.
    pub fn take(&self) -> Result<()> {
        let mut record = lock(&self.0);
        let [task, index, size] = [0, 1, 2].map(|field| record.field(field));
        let Some(step) = (task as usize).checked_sub(1).and_then(|task| record.steps.get(task).cloned()) else {
            return Ok(());
        };
        record.fields.fill(0);
        let origin = &step.origin;
        match step.action {
            Action::Op(Op::Solve) => bail!(Input, "{origin}: the matrix is singular"),
            Action::Op(Op::Cholesky) => bail!(Input, "{origin}: the matrix is not positive definite"),
            _ => bail!(Input, "{origin}: index {index} is out of range for an axis of size {size}"),
        }
    }
}
