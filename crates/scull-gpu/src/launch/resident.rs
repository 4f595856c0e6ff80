//! A plan on the device: its compiled kernels, and where its constants lie.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use scull_device::DeviceBuffer;
use scull_ir::Result;

use super::backlog::{Backlog, Slot, in_parallel, longest_first};
use super::constants;
use super::gpu::{Compiled, Gpu};
use crate::OnDevice;
use crate::plan::{Choice, Cost, Home, Plan, Scope, Source, Task, Variant};

pub struct Resident {
    pub plan: Plan,
    /// By buffer: where each constant lies, and zero for the others.
    pub constants: Vec<u64>,
    /// The input and output buffers, in order.
    pub ports: Vec<usize>,
    /// By source. Plans with the same source share the kernel.
    functions: Vec<Arc<Slot>>,
    backlog: Arc<Backlog>,
    /// Whether all kernels that serve at first sight are on the device.
    is_complete: AtomicBool,
    _constants: Arc<DeviceBuffer>,
    pub gpu: Arc<Gpu>,
}

impl Resident {
    /// Loads the plans of one model, and also gives the bytes of their constants.
    pub fn all(gpu: &Arc<Gpu>, plans: Vec<Plan>) -> Result<(Vec<Arc<Self>>, usize)> {
        let (places, bytes) = constants::place(&plans)?;
        let mut by_source: HashMap<&Source, Arc<Slot>> = HashMap::new();
        let functions = plans.iter().map(|plan| {
            plan.sources.iter().map(|source| by_source.entry(source).or_default().clone()).collect::<Vec<_>>()
        });
        let functions: Vec<_> = functions.collect();
        let backlog = Arc::new(start_backlog(gpu, &plans, &functions)?);
        let (memory, mut residents) = (Arc::new(gpu.device.alloc(bytes).on_device()?), Vec::new());
        for ((plan, places), functions) in plans.into_iter().zip(&places).zip(functions) {
            let constants =
                places.iter().map(|place| place.map_or(0, |place| memory.address() + place.offset)).collect();
            let is_port = |&buffer: &usize| matches!(plan.buffers[buffer].home, Home::Input(_) | Home::Output(_));
            let ports = (0..plan.buffers.len()).filter(is_port).collect();
            let (_constants, gpu) = (memory.clone(), gpu.clone());
            let (backlog, is_complete) = (backlog.clone(), AtomicBool::new(false));
            residents.push(Resident { plan, constants, ports, functions, backlog, is_complete, _constants, gpu });
        }
        residents.iter_mut().try_for_each(Resident::fit_clusters)?;
        constants::upload(gpu, &memory, &residents, &places)?;
        for buffer in residents.iter_mut().flat_map(|resident| &mut resident.plan.buffers) {
            if let Home::Constant(tensor) = &mut buffer.home {
                *tensor = None;
            }
        }
        Ok((residents.into_iter().map(Arc::new).collect(), memory.bytes()))
    }

    /// Compiles the kernel unless that has been done.
    pub fn compiled(&self, source: usize) -> Result<&Compiled> {
        self.functions[source].finish(&self.gpu, &self.plan.sources[source])
    }

    pub fn first_choice(&self, task: &Task, scope: Scope) -> Choice {
        task.first_choice(scope, &self.gpu.target, |choice| self.can_launch(task, choice))
    }

    /// Puts on the device the first choices for a shape, or without one for every shape, and all else that is ready.
    pub fn await_kernels(&self, scope: Option<Scope>) -> Result<()> {
        if self.is_complete.load(Ordering::Relaxed) {
            return Ok(());
        }
        let is_missing = |source: &usize| self.functions[*source].get().is_none();
        let eager = || self.plan.tasks.iter().flat_map(Task::eager_sources).filter(is_missing);
        // A kernel that is loaded may turn out not to allow its cluster, which changes the choice.
        loop {
            let needed: BTreeSet<usize> = match scope {
                Some(scope) => {
                    let tasks = self.plan.tasks.iter().filter(|task| task.is_needed(scope));
                    tasks
                        .map(|task| task.variants[self.first_choice(task, scope).variant].source)
                        .filter(is_missing)
                        .collect()
                }
                None => eager().collect(),
            };
            if needed.is_empty() {
                break;
            }
            self.backlog.hurry(&Vec::from_iter(needed.iter().map(|&source| &self.functions[source])));
            needed.into_iter().try_for_each(|source| self.compiled(source).map(drop))?;
        }
        eager().filter(|&source| self.functions[source].has_code()).for_each(|source| _ = self.compiled(source));
        self.is_complete.store(eager().next().is_none(), Ordering::Relaxed);
        Ok(())
    }

    /// False if the choice's kernel is compiled, and the driver allows it no cluster that large.
    pub fn can_launch(&self, task: &Task, choice: Choice) -> bool {
        let kernel = || self.functions[task.variants[choice.variant].source].get()?.as_ref().ok();
        choice.split == 1 || kernel().is_none_or(|kernel| choice.split <= kernel.largest_cluster)
    }

    /// Of a task's kernels that are each compiled for one size of cluster, keeps the first that the driver allows.
    fn fit_clusters(&mut self) -> Result<()> {
        for task in 0..self.plan.tasks.len() {
            while let [Variant { cost: Cost::Clusters(blocks), source, .. }, ..] = self.plan.tasks[task].variants[..] {
                let fits = blocks <= self.compiled(source)?.largest_cluster;
                let variants = &mut self.plan.tasks[task].variants;
                if fits {
                    variants.truncate(1);
                    variants[0].eager = true;
                    break;
                }
                variants.remove(0);
            }
        }
        Ok(())
    }

    /// Compiles kernels on up to `threads` cores, and gives the first failure. Stops early once `cancelled` says so.
    pub fn compile(&self, sources: Vec<usize>, threads: usize, cancelled: &(dyn Fn() -> bool + Sync)) -> Result<()> {
        let mut sources = Vec::from_iter(BTreeSet::from_iter(sources));
        sources.retain(|&source| self.functions[source].get().is_none());
        sources.sort_by_key(|&source| longest_first(&self.plan.sources[source]));
        in_parallel(&sources, threads, |&source| _ = (!cancelled()).then(|| self.compiled(source)));
        sources.iter().find_map(|&source| self.functions[source].get()?.clone().err()).map_or(Ok(()), Err)
    }
}

/// Loads the kernels that are cached, and starts on the others in the order of need: for packing, and then by their place among
/// their tasks' variants, of which the earlier serve smaller shapes.
fn start_backlog(gpu: &Arc<Gpu>, plans: &[Plan], functions: &[Vec<Arc<Slot>>]) -> Result<Backlog> {
    let mut kernels = Vec::new();
    for (plan, functions) in plans.iter().zip(functions) {
        let mut add = |need: usize, source: usize| kernels.push((need, &functions[source], &plan.sources[source]));
        plan.packing.iter().for_each(|variant| add(0, variant.source));
        for task in &plan.tasks {
            (1..).zip(task.eager_sources()).for_each(|(need, source)| add(need, source));
        }
    }
    kernels.sort_by_key(|&(need, _, source)| (need, longest_first(source)));
    let mut seen = BTreeSet::new();
    kernels.retain(|(_, slot, _)| seen.insert(Arc::as_ptr(slot)));
    in_parallel(&kernels, usize::MAX, |(_, slot, source)| slot.load_if_cached(gpu, source));
    kernels.iter().find_map(|(_, slot, _)| slot.get()?.clone().err()).map_or(Ok(()), Err)?;
    kernels.retain(|(_, slot, _)| slot.get().is_none());
    let backlog =
        Backlog::start(gpu, kernels.iter().map(|&(_, slot, source)| (slot.clone(), source.clone())).collect());
    // A compiler that is missing or broken fails the load.
    kernels.first().map(|(_, slot, source)| slot.finish(gpu, source)).transpose()?;
    Ok(backlog)
}
