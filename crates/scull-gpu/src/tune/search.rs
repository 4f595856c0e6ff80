//! Times a shape's candidates against each other, and remembers the winner of each problem.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::{Mutex, MutexGuard, OnceLock, TryLockError};
use std::time::Duration;

use scull_compile::tuning::{Entry, Key, Settings, Store};
use scull_device::blas::Blas;
use scull_device::dnn::Dnn;
use scull_device::miopen::Miopen;
use scull_device::{Component, DeviceBuffer, Priority, Stream};
use scull_ir::{Result, error};

use super::trial::Contest;
use crate::launch::{Binder, Gpu, Launch, Method, Named, Pick, Vendor, capture, queue_all};
use crate::plan::{Choice, Family, Task, Tunable};
use crate::{GpuOptions, OnDevice};

/// Changes whenever a stored choice could mean another kernel than it did.
const KERNELS_VERSION: u32 = 1;
/// Level 1 leaves the libraries out when our kernel needs less than this, since theirs cannot overlap with the last.
const SHORT_MICROSECONDS: f32 = 8.0;
/// Where our kernels use warpgroups, the libraries win only on products of at least this many operations. Loading them takes
/// half a gigabyte, so level 1 waits for such a product.
const HEAVY_FLOPS: f64 = 2e10;
/// Our candidates cost little to try, so level 1 takes this many for each that it takes from a library.
const OWN_SHARE: usize = 3;

pub struct Tuner {
    convolution: Store,
    matmul: Store,
    vendor: OnceLock<Vendor>,
    /// Two searches at once would disturb each other's times.
    searching: Mutex<()>,
}

impl Tuner {
    pub fn new(options: &GpuOptions) -> Self {
        let open = |settings: &Settings| {
            let level = if options.exhaustive_search { settings.level.max(2) } else { settings.level };
            Store::open(Settings { level, ..settings.clone() })
        };
        let (convolution, matmul) = (open(&options.conv_tuning), open(&options.matmul_tuning));
        Self { convolution, matmul, vendor: OnceLock::new(), searching: Mutex::new(()) }
    }

    /// Whether a search or a file could replace any first choice.
    pub fn has_work(&self, options: &GpuOptions) -> bool {
        let has_work = |store: &Store| store.settings().level > 0 || store.settings().path.is_some();
        !options.deterministic && (has_work(&self.convolution) || has_work(&self.matmul))
    }

    pub fn save(&self) -> Result<()> {
        self.convolution.save().and(self.matmul.save()).map_err(|message| error!(Option, "{message}"))
    }

    /// Waits until no other search runs. `None` if cancelled first, so that dropping a caller never waits for another's.
    fn take_turn(&self, cancelled: &dyn Fn() -> bool) -> Option<MutexGuard<'_, ()>> {
        while !cancelled() {
            match self.searching.try_lock() {
                Ok(turn) => return Some(turn),
                Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(5)),
            }
        }
        None
    }

    fn vendor(&self, gpu: &Gpu) -> &Vendor {
        fn optional<T>(library: scull_device::Result<T>) -> Option<T> {
            library.inspect_err(|error| tracing::info!("tuning goes on without a library: {error}")).ok()
        }
        let allows = |component| gpu.tuned_libraries().contains(&component);
        self.vendor.get_or_init(|| Vendor {
            blas: allows(Component::CublasLt).then(|| optional(Blas::new(&gpu.device))).flatten(),
            dnn: allows(Component::Cudnn).then(|| optional(Dnn::new(&gpu.device))).flatten(),
            miopen: allows(Component::Miopen).then(|| optional(Miopen::new(&gpu.device))).flatten(),
        })
    }

    fn store(&self, family: Family) -> &Store {
        match family {
            Family::Convolution => &self.convolution,
            Family::Matmul => &self.matmul,
        }
    }
}

impl Gpu {
    /// Those that may offer candidates. None can be kept off the tensor cores.
    fn tuned_libraries(&self) -> &'static [Component] {
        match (self.device.info().vendor, self.options.cudnn_frontend) {
            _ if !self.target.tensor_cores => &[],
            (scull_device::Vendor::Nvidia, true) => &[Component::CublasLt, Component::Cudnn],
            (scull_device::Vendor::Nvidia, false) => &[Component::CublasLt],
            (scull_device::Vendor::Amd, true) => &[Component::Miopen],
            (scull_device::Vendor::Amd, false) => &[],
        }
    }

    /// What a stored choice is valid for.
    fn versions(&self) -> String {
        let mut text = format!("kernels {KERNELS_VERSION}");
        if !self.target.tensor_cores {
            text += ", no tensor cores";
        }
        for &component in self.tuned_libraries() {
            if let Ok(version) = self.device.libraries().version(component) {
                _ = write!(text, ", {component} {version}");
            }
        }
        text
    }
}

/// The typical time of one repetition in microseconds, when many follow each other in a graph.
///
/// # Safety
/// As for [`Launch::queue`].
pub unsafe fn time(stream: &Stream, launches: &[Launch], samples: usize) -> Result<f32> {
    let [start, end] = [stream.device().event().on_device()?, stream.device().event().on_device()?];
    let timed = |queue: &dyn Fn() -> Result<()>| {
        let queued =
            stream.record(&start).on_device().and_then(|()| queue()).and_then(|()| stream.record(&end).on_device());
        queued.and(stream.synchronize().on_device())?;
        Ok::<_, scull_ir::Error>(end.milliseconds_since(&start).on_device()? * 1e3)
    };
    // SAFETY: passed on to the caller, here and below. `timed` waits for all that it queues.
    let once = || unsafe { queue_all(launches, stream) };
    timed(&once)?;
    let repeats = (600.0 / timed(&once)?).clamp(2.0, 32.0) as usize;
    let graph = capture(stream, || (0..repeats).try_for_each(|_| once()))?;
    // SAFETY: as above.
    let replay = || unsafe { graph.launch(stream) }.on_device();
    let mut times = (0..samples.max(1)).map(|_| timed(&replay)).collect::<Result<Vec<_>>>()?;
    times.sort_by(f32::total_cmp);
    Ok(times[times.len() / 4] / repeats as f32)
}

/// One shape's search. Candidates run in an arena of their own, so that requests go on meanwhile.
pub struct Search<'a> {
    pub(super) binder: Binder<'a>,
    tuner: &'a Tuner,
    pub(super) stream: Stream,
    workspace_limit: usize,
    /// Not from the pool, which would keep the room of the hungriest loser.
    workspace: Option<DeviceBuffer>,
    pub(super) cancelled: &'a (dyn Fn() -> bool + Sync),
    /// Library plans that were restored, for their problem's other tasks.
    built: HashMap<String, Method>,
}

impl<'a> Search<'a> {
    /// # Safety
    /// The binder's arena and counters must be the search's alone, and outlive it.
    pub unsafe fn new(binder: Binder<'a>, tuner: &'a Tuner, cancelled: &'a (dyn Fn() -> bool + Sync)) -> Result<Self> {
        let Gpu { device, options, .. } = &*binder.resident.gpu;
        let workspace_limit = match usize::try_from(options.workspace_limit_mib) {
            Ok(limit) => limit.saturating_mul(1 << 20),
            Err(_) => device.memory().on_device()?.0 / 100 * 95,
        };
        Ok(Self {
            binder,
            tuner,
            stream: device.stream(Priority::Normal).on_device()?,
            workspace_limit,
            workspace: None,
            cancelled,
            built: HashMap::new(),
        })
    }

    /// The winner for each task that has one, by the task's index. Candidates compile on up to `threads` cores.
    pub fn run(&mut self, threads: usize) -> Result<HashMap<usize, Named>> {
        let (binder, tuner, gpu) = (self.binder, self.tuner, &*self.binder.resident.gpu);
        let Some(_alone) = tuner.take_turn(self.cancelled) else { return Ok(HashMap::new()) };
        // Asking a library for its version loads it, and only a file outlives a version.
        let has_file = [&tuner.convolution, &tuner.matmul].iter().any(|store| store.settings().path.is_some());
        let (device, library) = (gpu.device.info().name.clone(), if has_file { gpu.versions() } else { String::new() });
        let mut problems = Vec::new();
        let mut sources = Vec::new();
        for (index, task, tunable) in
            binder.tasks().filter_map(|(index, task)| Some((index, task, task.tunable.as_ref()?)))
        {
            let sizes: Vec<String> = tunable.sizes.iter().map(|size| binder.scope.get(size).to_string()).collect();
            let key = Key {
                problem: format!("{} {}", tunable.description, sizes.join(",")),
                device: device.clone(),
                library: library.clone(),
            };
            let store = tuner.store(tunable.family);
            let choices = match store.get(&key) {
                Some(entry) => Vec::from_iter(self.own_named(task, &entry.choice)),
                None => self.own_choices(task, store.settings()),
            };
            sources.extend(choices.iter().map(|choice| task.variants[choice.variant].source));
            problems.push((index, task, tunable, key));
        }
        // A kernel that does not compile loses when its turn comes.
        _ = binder.resident.compile(sources, threads, self.cancelled);

        let (mut picks, mut contests) = (HashMap::new(), Vec::<Contest>::new());
        let cancelled = self.cancelled;
        for (index, task, tunable, key) in problems.into_iter().take_while(|_| !cancelled()) {
            let store = tuner.store(tunable.family);
            let stored = store.get(&key).and_then(|entry| self.restore(task, entry.choice, &key));
            let winner = stored.or_else(|| {
                let (named, field) = self.fastest(task, tunable, store.settings(), &key)?;
                store.insert(key.clone(), field[0].clone());
                contests.push(Contest { store, key: key.clone(), field, tasks: Vec::new() });
                Some(named)
            });
            contests.iter_mut().filter(|contest| contest.key == key).for_each(|contest| contest.tasks.push(index));
            picks.extend(winner.map(|winner| (index, winner)));
        }
        if let Err(error) = self.settle_in_whole_runs(contests, &mut picks) {
            tracing::debug!("kernels were timed only alone: {error}");
        }
        // The store has already warned of a failure.
        _ = tuner.save();
        Ok(picks)
    }

    fn vendor(&self) -> Vendor {
        self.binder.handles.vendor(self.tuner.vendor(&self.binder.resident.gpu))
    }

    fn own_choices(&self, task: &Task, settings: &Settings) -> Vec<Choice> {
        let mut choices = self.binder.choices(task);
        choices.truncate(settings.candidates_to_time().saturating_mul(OWN_SHARE));
        let first = self.binder.first_choice(task);
        choices.extend((settings.level > 0 && !choices.contains(&first)).then_some(first));
        choices
    }

    fn own_named(&self, task: &Task, name: &str) -> Option<Choice> {
        self.binder.choices(task).into_iter().find(|&choice| task.name_of(choice) == name)
    }

    /// A stored choice, if it is valid here and runs.
    pub(super) fn restore(&mut self, task: &Task, name: String, key: &Key) -> Option<Named> {
        let tunable = task.tunable.as_ref()?;
        let pick = match name.split_once(' ') {
            None => Pick::Own(self.own_named(task, &name)?),
            Some((library, text)) => {
                let index = tunable.libraries.iter().position(|problem| problem.name(&self.vendor()) == library)?;
                let problem = &tunable.libraries[index];
                let identity = format!("{} {name} {}", key.problem, problem.layout(&self.binder));
                if !self.built.contains_key(&identity) {
                    let described = problem.describe(&self.binder, &self.vendor())?.ok()?;
                    self.built.insert(identity.clone(), described.restore(text, self.workspace_limit).ok()?);
                }
                Pick::Library(index, self.built[&identity].clone())
            }
        };
        self.rehearse(task, &pick).ok().map(|()| (name, pick))
    }

    /// Runs a pick once. A library may load kernels at a plan's first run, which it cannot do inside a capture.
    pub fn rehearse(&mut self, task: &Task, pick: &Pick) -> Result<()> {
        let launches = self.launches(task, pick)?;
        // SAFETY: the arena and the workspace are the search's own, and the wait follows at once.
        unsafe { queue_all(&launches, &self.stream) }.and(self.stream.synchronize().on_device())
    }

    /// The libraries' candidates: the best `count` of each problem.
    pub fn library_picks(&self, tunable: &Tunable, count: usize, every_form: bool) -> Vec<Named> {
        let mut picks = Vec::new();
        let mut served = Vec::new();
        for (index, problem) in tunable.libraries.iter().enumerate() {
            // Short of a full search, an operation that a library fuses is not also tried bare.
            let operation = std::mem::discriminant(&problem.operation);
            if !every_form && served.contains(&operation) {
                continue;
            }
            let Some(described) = problem.describe(&self.binder, &self.vendor()) else { continue };
            let methods =
                described.and_then(|described| described.methods(self.workspace_limit, count, self.cancelled));
            let methods = methods
                .inspect_err(|error| tracing::debug!("{}: {error}", problem.name(&self.vendor())))
                .unwrap_or_default();
            served.extend((!methods.is_empty()).then_some(operation));
            picks.extend(methods.into_iter().map(|(text, method)| {
                (format!("{} {text}", problem.name(&self.vendor())), Pick::Library(index, method))
            }));
        }
        picks
    }

    /// The winner, and all that were timed with the winner first. `None` if there are none or the search was cancelled.
    fn fastest(
        &mut self,
        task: &Task,
        tunable: &Tunable,
        settings: &Settings,
        key: &Key,
    ) -> Option<(Named, Vec<Entry>)> {
        let own = self.own_choices(task, settings).into_iter().map(|choice| (task.name_of(choice), Pick::Own(choice)));
        let mut field = Vec::new();
        let mut best = self.race(task, own.collect(), None, key, &mut field);
        let is_heavy =
            tunable.flops.iter().map(|size| self.binder.scope.get(size) as f64).product::<f64>() >= HEAVY_FLOPS;
        let may_load =
            is_heavy || !self.binder.resident.gpu.target.has_warpgroups() || self.tuner.vendor.get().is_some();
        if settings.level > 1
            || (may_load && best.as_ref().is_some_and(|(_, microseconds)| *microseconds > SHORT_MICROSECONDS))
        {
            best = self.race(
                task,
                self.library_picks(tunable, settings.candidates_to_time(), settings.level > 1),
                best,
                key,
                &mut field,
            );
        }
        let (winner, _) = best.filter(|_| !(self.cancelled)())?;
        field.sort_by_key(|entry| (entry.choice != winner.0, entry.microseconds.to_bits()));
        Some((winner, field))
    }

    fn race(
        &mut self,
        task: &Task,
        candidates: Vec<Named>,
        mut best: Option<(Named, f32)>,
        key: &Key,
        field: &mut Vec<Entry>,
    ) -> Option<(Named, f32)> {
        let cancelled = self.cancelled;
        for named in candidates.into_iter().take_while(|_| !cancelled()) {
            // SAFETY: the arena and the workspace are the search's own, and `time` waits for what it queues.
            let timed = self.launches(task, &named.1).and_then(|launches| unsafe { time(&self.stream, &launches, 5) });
            tracing::debug!("{}: {} takes {timed:?} us", key.problem, named.0);
            field.extend(timed.iter().map(|&microseconds| Entry { choice: named.0.clone(), microseconds }));
            // A later candidate needs a clear lead. A library needs a greater one, since a time taken alone does not
            // show what our kernels gain from their neighbours.
            let lead = if matches!((&best, &named.1), (Some(((_, Pick::Own(_)), _)), Pick::Library(..))) {
                0.96
            } else {
                0.99
            };
            if let Some(microseconds) =
                timed.ok().filter(|time| best.as_ref().is_none_or(|(_, best)| *time < lead * best))
            {
                best = Some((named, microseconds));
            }
        }
        best
    }

    fn launches(&mut self, task: &Task, pick: &Pick) -> Result<Vec<Launch>> {
        let workspace = self.workspace_of(pick.workspace_bytes())?;
        pick.launches(&self.binder, task, workspace)
    }

    /// The address of at least so many bytes. An earlier one may no longer be valid.
    pub(super) fn workspace_of(&mut self, bytes: usize) -> Result<u64> {
        if bytes > self.workspace.as_ref().map_or(0, DeviceBuffer::bytes) {
            self.workspace = None;
            self.workspace = Some(self.stream.device().alloc_unpooled(bytes).on_device()?);
        }
        Ok(self.workspace.as_ref().map_or(0, DeviceBuffer::address))
    }
}
