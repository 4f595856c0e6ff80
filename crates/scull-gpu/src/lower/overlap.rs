//! Lets products that share no data run side by side, such as a residual block's two branches, or quantised queries, keys and values.
//!
//! The first of a group lets the next kernel start only once all earlier work has ended. So the others need not wait for anything.

use std::collections::HashSet;

use crate::plan::{Argument, Plan, Size, Task, Variant};

/// Each keeps the buffers of the others alive.
const MOST_TASKS: usize = 4;

fn can_overlap(task: &Task) -> bool {
    let has_switch = |variant: &Variant| variant.kernel.arguments.iter().any(|own| matches!(own, Argument::Overlap(_)));
    task.variants.iter().all(has_switch)
}

/// Needs `touched` and the lifetimes, which it stretches.
pub fn overlap_products(plan: &mut Plan) {
    let (mut first, mut is_open, mut all_run) = (0, false, Size::ONE);
    let (mut touched, mut written) = (HashSet::<usize>::new(), HashSet::new());
    for (index, task) in plan.tasks.iter_mut().enumerate() {
        let writes: Vec<usize> = task.variants.iter().flat_map(|variant| variant.kernel.written.clone()).collect();
        let is_apart = !writes.iter().any(|buffer| touched.contains(buffer))
            && !plan.touched[index].iter().any(|buffer| written.contains(buffer));
        if is_open && is_apart && can_overlap(task) && index - first < MOST_TASKS {
            for argument in task.variants.iter_mut().flat_map(|variant| &mut variant.kernel.arguments) {
                if let Argument::Overlap(size) = argument {
                    size.clone_from(&all_run);
                }
            }
            for &buffer in &touched {
                let lifetime = &mut plan.buffers[buffer].lifetime;
                *lifetime = lifetime.map(|(start, end)| (start, end.max(index)));
            }
        } else {
            (first, is_open, all_run) = (index, can_overlap(task), Size::ONE);
            touched.clear();
            written.clear();
        }
        all_run = all_run.min(&task.outputs);
        touched.extend(plan.touched[index].iter().copied());
        written.extend(writes);
    }
}
