//! What kernels report about bad data, such as an index out of range.

use std::sync::{Arc, Mutex};

use scull_compile::schedule::Step;
use scull_device::{Device, PinnedBuffer};
use scull_ir::Result;

use crate::plan::{Plan, fault};
use crate::{OnDevice, lock};

/// The records of one caller's segments. Its outputs share them, since a run that does not wait cannot report a fault.
#[derive(Default)]
pub struct Faults(Mutex<Vec<Record>>);

struct Record {
    /// Three i64s that kernels write: the task's index plus one, the bad index and the size of its axis.
    fields: PinnedBuffer,
    /// By task.
    steps: Vec<Arc<Step>>,
}

impl Record {
    fn field(&self, index: usize) -> i64 {
        // SAFETY: the field lies in the buffer and is aligned. A kernel may be writing it, hence the volatile read.
        unsafe { self.fields.as_ptr().cast::<i64>().add(index).read_volatile() }
    }
}

impl Faults {
    /// The address of a new record for a plan's kernels.
    pub fn add(&self, device: &Device, plan: &Plan) -> Result<u64> {
        let mut fields = device.alloc_pinned(24).on_device()?;
        let address = fields.as_mut_ptr() as u64;
        lock(&self.0).push(Record { fields, steps: plan.tasks.iter().map(|task| task.step.clone()).collect() });
        Ok(address)
    }

    pub fn any(&self) -> bool {
        lock(&self.0).iter().any(|record| record.field(0) != 0)
    }

    /// Reports a fault once, and clears all. The work that might write one should have ended.
    pub fn take(&self) -> Result<()> {
        let mut outcome = Ok(());
        for record in lock(&self.0).iter_mut() {
            let [task, index, size] = [0, 1, 2].map(|field| record.field(field));
            if let Some(step) = (task as usize).checked_sub(1).and_then(|task| record.steps.get(task)) {
                outcome = outcome.and(Err(fault(step, index, size)));
                record.fields.fill(0);
            }
        }
        outcome
    }
}
