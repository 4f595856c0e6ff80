//! Sums the profiles of a loop's trips.

use std::collections::HashMap;
use std::time::Duration;

use crate::backend::StepTime;

#[derive(Default)]
pub(crate) struct Trips {
    pub steps: Vec<StepTime>,
    /// By name, node and the number of such steps before it in a trip. Trips may take different branches.
    places: HashMap<(String, String, usize), usize>,
    /// Of the profiling itself, which repeats each step.
    pub elapsed: Duration,
}

impl Trips {
    pub fn add(&mut self, trip: Vec<StepTime>, elapsed: Duration) {
        self.elapsed += elapsed;
        let mut counts = HashMap::new();
        for step in trip {
            let count =
                counts.entry((step.name.clone(), step.origin.clone())).and_modify(|count| *count += 1).or_insert(0);
            let place =
                *self.places.entry((step.name.clone(), step.origin.clone(), *count)).or_insert(self.steps.len());
            let Some(sum) = self.steps.get_mut(place) else {
                self.steps.push(step);
                continue;
            };
            (sum.time, sum.trips) = (sum.time + step.time, sum.trips + step.trips);
            (sum.work.flops, sum.work.bytes) = (sum.work.flops + step.work.flops, sum.work.bytes + step.work.bytes);
        }
    }
}
