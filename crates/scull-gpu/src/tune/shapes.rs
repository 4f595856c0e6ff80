//! One caller's recent shapes of one segment, and their promotions.

use std::collections::HashMap;
use std::sync::Arc;

use scull_device::DeviceBuffer;

use super::promotion::{Job, Placement};
use super::retention::{Budget, History, Holding};
use crate::launch::{NODE_BYTES, Promoted};
use crate::memory::Queue;

/// What the host holds for a launch.
const LAUNCH_BYTES: usize = 640;
/// A caller who waits for tuning expects its shapes to stay tuned, and so gets this many times the budget.
const TOLD_TO_TUNE_FACTOR: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    Launches,
    Graph,
    Tuned,
}

pub struct Shape {
    pub placement: Arc<Placement>,
    /// Kept from the second run on. Most shapes never have one, and binding into fresh memory would slow their first.
    pub promoted: Option<Promoted>,
    pub history: History,
    /// The highest that has been started, whether or not it succeeded, and the one that `promoted` is from.
    tier: Tier,
    reached: Tier,
}

impl Shape {
    pub fn is_tuned(&self) -> bool {
        self.reached == Tier::Tuned
    }

    fn host_bytes(&self, graphs: usize) -> usize {
        let Placement { launches, addresses, table, .. } = &*self.placement;
        let launch_bytes = if self.history.has_repeated() || graphs > 0 { LAUNCH_BYTES } else { 0 };
        size_of::<(Self, Placement)>()
            + size_of_val(&table[..])
            + size_of_val(&addresses[..])
            + (launches + 1) * (launch_bytes + graphs * NODE_BYTES)
    }

    fn holding(&self) -> Holding<'_> {
        let (has_graphs, promoted) = (self.tier > Tier::Launches, self.promoted.as_ref());
        let graphs = promoted.map_or(0, Promoted::graph_count).max(usize::from(has_graphs));
        let workspace_bytes = promoted.and_then(|promoted| promoted.workspace.as_ref()).map_or(0, DeviceBuffer::bytes);
        Holding { history: &self.history, host_bytes: self.host_bytes(graphs), workspace_bytes, has_graphs }
    }
}

/// Whatever queued work may still need is retired to the queue, and not dropped.
#[derive(Default)]
pub struct Shapes {
    /// At most one for each of the two upper tiers. They come first, to end before the rest is dropped.
    jobs: Vec<(Tier, Vec<i64>, Job)>,
    by_key: HashMap<Vec<i64>, Shape>,
    /// The key of the shape in use: a call's key, followed by the buffers that it has in place.
    pub key: Vec<i64>,
    clock: u64,
    /// Of the arena that the shapes are placed in.
    generation: u64,
    budget_bytes: usize,
    was_told_to_tune: bool,
    inserted: u64,
}

impl Shapes {
    pub fn new(budget_mib: usize) -> Self {
        Self { budget_bytes: budget_mib.saturating_mul(1 << 20), ..Self::default() }
    }

    pub fn latest(&self) -> Option<&Shape> {
        self.by_key.get(&self.key)
    }

    pub fn latest_mut(&mut self) -> &mut Shape {
        self.by_key.get_mut(&self.key).expect("a shape is selected before it is used")
    }

    pub fn have_varied(&self) -> bool {
        self.inserted > 1
    }

    /// Adds the shape in use.
    pub fn insert(&mut self, placement: Placement) {
        self.inserted += 1;
        let (placement, history, tier) = (Arc::new(placement), History::default(), Tier::Launches);
        self.by_key.insert(self.key.clone(), Shape { placement, promoted: None, history, tier, reached: tier });
    }

    /// Notes a run of the shape in use, and makes room for what it will hold.
    pub fn count_run(&mut self, queue: &mut Queue) -> Arc<Placement> {
        self.clock += 1;
        let (clock, Shape { placement, promoted, history, .. }) = (self.clock, self.latest_mut());
        history.note(clock);
        let placement = placement.clone();
        if promoted.is_none() {
            self.evict(queue);
        }
        placement
    }

    /// Takes in the promotions that have finished. If the arena has moved, it forgets every shape instead, since
    /// their launches hold the old addresses.
    pub fn catch_up(&mut self, queue: &mut Queue) {
        if std::mem::replace(&mut self.generation, queue.generation) != queue.generation {
            self.jobs.iter().for_each(|(.., job)| job.cancel());
            queue.retire(std::mem::take(&mut self.by_key));
        }
        while let Some(index) = self.jobs.iter().position(|(.., job)| job.is_finished()) {
            let (tier, key, job) = self.jobs.swap_remove(index);
            let shape = self.by_key.get_mut(&key).filter(|shape| Arc::ptr_eq(&shape.placement, &job.placement));
            match (shape, job.join()) {
                (Some(shape), Ok(promoted)) if tier > shape.reached => {
                    shape.reached = tier;
                    queue.retire(shape.promoted.replace(promoted));
                }
                (Some(_), Err(error)) => tracing::warn!("a repeated shape keeps its first kernels: {error}"),
                _ => {}
            }
            self.evict(queue);
        }
    }

    /// Starts the next promotion of the shape in use, if it is due and no other of its kind is running.
    pub fn start_job(&mut self, may_tune: bool) {
        let Some(shape) = self.latest() else { return };
        let holdings = self.by_key.values().map(Shape::holding);
        let tier = match shape.tier {
            Tier::Launches if self.budget().grants_graphs(&shape.history, shape.host_bytes(1), holdings) => Tier::Graph,
            Tier::Graph if may_tune && shape.history.deserves_tuning() => Tier::Tuned,
            _ => return,
        };
        if self.jobs.iter().all(|(running, ..)| *running != tier) {
            match Job::start(&shape.placement, tier == Tier::Tuned) {
                Ok(job) => self.jobs.push((tier, self.key.clone(), job)),
                Err(error) => tracing::warn!("a repeated shape keeps its first kernels: {error}"),
            }
            self.latest_mut().tier = tier;
        }
    }

    /// Ends the jobs for the shape in use, which its caller is about to tune.
    pub fn end_jobs(&mut self) {
        self.jobs.retain(|(_, key, _)| *key != self.key);
    }

    /// Gives the shape in use what its caller has tuned.
    pub fn install(&mut self, promoted: Promoted, queue: &mut Queue) {
        self.was_told_to_tune = true;
        let shape = self.latest_mut();
        (shape.tier, shape.reached) = (Tier::Tuned, Tier::Tuned);
        queue.retire(shape.promoted.replace(promoted));
        self.evict(queue);
    }

    /// What the libraries' plans hold on the device.
    pub fn workspace_bytes(&self) -> usize {
        self.by_key.values().map(|shape| shape.holding().workspace_bytes).sum()
    }

    fn budget(&self) -> Budget {
        Budget(self.budget_bytes.saturating_mul(if self.was_told_to_tune { TOLD_TO_TUNE_FACTOR } else { 1 }))
    }

    fn evict(&mut self, queue: &mut Queue) {
        while let Some(time) = self.budget().surplus(self.by_key.values().map(Shape::holding), self.clock) {
            for (key, shape) in self.by_key.extract_if(|_, shape| shape.history.latest() == time) {
                self.jobs.iter().filter(|(_, promoted, _)| *promoted == key).for_each(|(.., job)| job.cancel());
                queue.retire(shape);
            }
        }
    }
}
