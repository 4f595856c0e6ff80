//! One caller's state: an arena for all shapes, scratch memory for each thread, and the plans of recent shapes.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use scull_compile::arena::Packing;
use scull_compile::backend::{Call, Remote, Runner, StepTime, Usage, Workspace};
use scull_compile::interrupt;
use scull_compile::schedule::Place;
use scull_ir::{Result, error};

use super::solo::Choice;
use crate::kernels::lookahead::Lookahead;
use crate::plan::Loaded;
use crate::plan::{Location, Phase, Plan};
use crate::system::memory::Pages;
use crate::system::subnormals::Subnormals;
use crate::task::epilogue::REGISTER_BYTES;
use crate::task::{Fenced, Part, Private, Slot, Worker};

/// A plan is a few hundred bytes a step and takes well under a millisecond to make, so few are worth keeping.
const CACHED_PLANS: usize = 8;

pub(crate) struct CpuRunner {
    loaded: Arc<Loaded>,
    /// The most recently used first.
    plans: Vec<(Vec<i64>, Plan)>,
    memory: Arc<Memory>,
    /// By thread.
    private: Vec<Private>,
    slots: Vec<Slot>,
    /// By thread.
    progress: Vec<Progress>,
    /// Counts those that have run.
    phases: Cell<usize>,
    /// For light plans, by the logarithm of their cost.
    choices: Vec<Choice>,
    /// Whether this run leaves the workers out.
    is_solo: bool,
}

/// What a thread's own memory is ready for in the current phase: a band's next part, or a task's units. It has a cache line to
/// itself, and stays there from phase to phase.
#[repr(align(128))]
#[derive(Default)]
struct Progress([AtomicUsize; 2]);

impl Progress {
    /// Tells whether the thread was ready for `now`.
    fn advance(&self, phase: usize, now: usize, next: usize) -> bool {
        let before = self.0.each_ref().map(|own| own.load(Relaxed));
        self.0.iter().zip([phase, next]).for_each(|(own, value)| own.store(value, Relaxed));
        before == [phase, now]
    }
}

/// What a caller's segments share. A run holds the lock, which nobody else wants then.
#[derive(Default)]
pub(crate) struct Memory(Mutex<Regions>);

#[derive(Default)]
struct Regions {
    arena: Growing,
    /// For each thread: registers, rings, then the task's scratch memory.
    private: Growing,
}

impl Memory {
    fn lock(&self) -> MutexGuard<'_, Regions> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Workspace for Memory {
    fn bytes(&self) -> usize {
        let regions = self.lock();
        regions.arena.used + regions.private.used
    }

    fn remote(&self) -> Option<&dyn Remote> {
        None
    }
}

/// Memory that keeps the largest size asked of it.
#[derive(Default)]
struct Growing {
    pages: Option<Pages>,
    used: usize,
}

impl Growing {
    fn reserve(&mut self, bytes: usize) -> Result<*mut u8> {
        let pages = match self.pages.take().filter(|pages| pages.bytes() >= bytes) {
            Some(pages) => pages,
            None => {
                // Untouched pages cost nothing, and they let a larger shape keep those that are already faulted in.
                // Little memory that has not grown yet gets no such room, which would round it up to huge pages.
                let factor = if std::mem::take(&mut self.used) == 0 && bytes < 8 << 20 { 1 } else { 4 };
                let roomy = Pages::new(bytes.saturating_mul(factor)).or_else(|| Pages::new(bytes));
                roomy.ok_or_else(|| error!(Memory, "cannot allocate {bytes} bytes for these input shapes"))?
            }
        };
        self.used = self.used.max(bytes);
        Ok(self.pages.insert(pages).start())
    }
}

impl CpuRunner {
    pub fn new(loaded: Arc<Loaded>, memory: Arc<Memory>) -> Self {
        let progress = (0..loaded.machine.pool.threads()).map(|_| Progress::default()).collect();
        Self {
            loaded,
            plans: Vec::new(),
            memory,
            private: Vec::new(),
            slots: Vec::new(),
            progress,
            phases: Cell::new(0),
            choices: Vec::new(),
            is_solo: false,
        }
    }

    /// Brings the call's plan to the front, and points the slots at its buffers.
    fn bind(&mut self, call: &mut Call<'_>, regions: &mut Regions) -> Result<()> {
        match self.plans.iter().position(|(key, _)| key == call.key) {
            Some(position) => self.plans[..=position].rotate_right(1),
            None => {
                self.plans.truncate(CACHED_PLANS - 1);
                self.plans.insert(0, (call.key.to_vec(), Plan::new(&self.loaded, call.sizes)?));
            }
        }
        let plan = &self.plans[0].1;
        let arena = regions.arena.reserve(plan.packing.arena_bytes)?;
        let (bytes, threads) =
            ((REGISTER_BYTES + plan.ring_bytes).saturating_add(plan.scratch_bytes), self.progress.len());
        let start = regions.private.reserve(bytes.saturating_mul(threads))?;
        self.private.clear();
        self.private.extend((0..threads).map(|thread| {
            let at = |offset| start.wrapping_add(thread * bytes + offset);
            Private { registers: at(0), rings: at(REGISTER_BYTES), scratch: at(REGISTER_BYTES + plan.ring_bytes) }
        }));
        // Taken once each, since a second mutable borrow of an output would invalidate the first one's address.
        let slot = |(buffer, &location): (usize, &Location)| match location {
            Location::Arena { offset } => Slot::Whole(arena.wrapping_add(offset)),
            Location::Ring { offset, bytes } => Slot::Ring { offset, bytes },
            Location::Outside => Slot::Whole(match self.loaded.schedule.buffers.get(buffer).map(|b| &b.place) {
                Some(Place::Input(index)) => call.inputs[*index].bytes().as_ptr().cast_mut(),
                Some(Place::Output(index)) => call.outputs[*index].bytes_mut().as_mut_ptr(),
                Some(Place::Constant(tensor)) => tensor.bytes().as_ptr().cast_mut(),
                Some(Place::Arena) | None => arena,
            }),
        };
        self.is_solo = false;
        self.slots.clear();
        self.slots.extend(plan.locations.iter().enumerate().map(slot));
        Ok(())
    }

    /// Runs one phase of the bound plan. `fenced` is empty unless there are guards. In a band, `clocks` gets the
    /// nanoseconds that threads spend in each job.
    fn run_phase(&self, phase: &Phase, slots: &[Slot], fenced: &[Fenced], clocks: Option<&[AtomicU64]>) -> Result<()> {
        interrupt::poll()?;
        let (pool, plan, failure) = (&self.loaded.machine.pool, &self.plans[0].1, OnceLock::new());
        let (number, kernels) = (self.phases.get().wrapping_add(1), self.loaded.machine.kernels);
        let (private, progress) = (&self.private[..], &self.progress[..]);
        self.phases.set(number);
        let worker = |thread: usize, has_units: bool| {
            let (Private { registers, rings, scratch }, fenced) = (private[thread], fenced.get(thread));
            Worker {
                kernels,
                slots,
                registers: fenced.map_or(registers, |fenced| fenced.start(Part::Registers, REGISTER_BYTES)).cast(),
                scratch,
                rings,
                fenced,
                in_band: matches!(phase, Phase::Band(_)),
                has_units,
                next: &|| None,
                lookahead: Lookahead::new(),
                claim: Cell::new(None),
                failure: &failure,
            }
        };
        match phase {
            Phase::Split(split) if self.is_solo => {
                let (units, slices) = split.whole();
                // SAFETY: `bind` placed every buffer.
                unsafe { plan.jobs[split.job].task.run(units, slices, &worker(0, false)) };
            }
            // SAFETY: as above, and the parts come in order.
            Phase::Band(band) if self.is_solo => (0..band.parts).for_each(|part| unsafe {
                band.run(&plan.jobs, part, true, &worker(0, false), clocks);
            }),
            Phase::Split(split) => pool.run(split.parts(), &|part, thread| {
                let (units, slices) = split.part(part);
                let has_units = split.keeps_units() && progress[thread].advance(number, units.start, units.start);
                let next =
                    &|| plan.next_weights(split, part, |parts| scull_threads::share(parts, thread, pool.threads()));
                // SAFETY: `bind` placed every buffer, parts are disjoint, and the pool gives a thread one at a time.
                unsafe { plan.jobs[split.job].task.run(units, slices, &Worker { next, ..worker(thread, has_units) }) };
            }),
            Phase::Band(band) => pool.run(band.parts, &|part, thread| {
                let continues = progress[thread].advance(number, part, part + 1);
                // SAFETY: as above.
                unsafe { band.run(&plan.jobs, part, continues, &worker(thread, false), clocks) };
            }),
        }
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Runs once, and gives each step's time. A band's time is shared out by where its threads spent theirs.
    fn time_steps(&self) -> Result<Vec<Duration>> {
        let plan = &self.plans[0].1;
        let clocks: Vec<_> = plan.jobs.iter().map(|_| AtomicU64::new(1)).collect();
        let mut times = vec![Duration::ZERO; self.loaded.schedule.steps.len()];
        for phase in &plan.phases {
            let start = Instant::now();
            self.run_phase(phase, &self.slots, &[], Some(&clocks))?;
            let elapsed = start.elapsed();
            let spent = |job: usize| clocks[job].load(Relaxed) as f64;
            let total: f64 = phase.jobs().map(spent).sum();
            phase.jobs().for_each(|job| times[plan.jobs[job].step] += elapsed.mul_f64(spent(job) / total));
        }
        Ok(times)
    }

    /// The step's name, with its algorithm and band.
    fn describe(&self, step: usize) -> String {
        let plan = &self.plans[0].1;
        let mut notes = Vec::new();
        if let Some(job) = plan.jobs.iter().position(|job| job.step == step) {
            let mut bands = plan.phases.iter().filter_map(|phase| match phase {
                Phase::Band(band) => Some(band),
                Phase::Split(_) => None,
            });
            notes.extend(plan.jobs[job].task.method().map(String::from));
            notes.extend(bands.position(|band| band.jobs.contains(&job)).map(|band| format!("band {}", band + 1)));
        }
        let name = self.loaded.schedule.steps[step].name();
        if notes.is_empty() { name } else { format!("{name} ({})", notes.join(", ")) }
    }
}

impl Runner for CpuRunner {
    fn run(&mut self, mut call: Call<'_>) -> Result<()> {
        let memory = Arc::clone(&self.memory);
        let mut regions = memory.lock();
        self.bind(&mut call, &mut regions)?;
        let _mode = Subnormals::kept();
        let plan = &self.plans[0].1;
        let timed = plan.light_cost.map(|cost| (cost.ilog2() as usize, cost as f32, Instant::now()));
        if let Some((size, ..)) = timed {
            self.choices.resize(self.choices.len().max(size + 1), Choice::FIRST);
            self.is_solo = self.choices[size].is_solo();
        }
        let run_phase = |phase: &Phase, slots: &[Slot], fenced: &[Fenced]| self.run_phase(phase, slots, fenced, None);
        match self.loaded.machine.guard {
            None => plan.phases.iter().try_for_each(|phase| run_phase(phase, &self.slots, &[]))?,
            Some(guard) => super::guarded::run((&self.loaded, plan), &mut call, guard, run_phase)?,
        }
        if let Some((size, cost, start)) = timed {
            self.choices[size].record(start.elapsed().as_secs_f32() / cost);
        }
        Ok(())
    }

    fn profile(&mut self, mut call: Call<'_>, runs: usize) -> Result<Vec<StepTime>> {
        let memory = Arc::clone(&self.memory);
        let mut regions = memory.lock();
        self.bind(&mut call, &mut regions)?;
        let _mode = Subnormals::kept();
        let samples = (0..runs.max(1)).map(|_| self.time_steps()).collect::<Result<Vec<_>>>()?;
        let report = |(index, step): (usize, &scull_compile::schedule::Step)| {
            let mut times: Vec<Duration> = samples.iter().map(|sample| sample[index]).collect();
            times.sort();
            let (name, origin) = (self.describe(index), step.origin.to_string());
            StepTime { name, origin, time: times[(times.len() - 1) / 2], work: step.work(call.sizes), trips: 1 }
        };
        Ok(self.loaded.schedule.steps.iter().enumerate().map(report).collect())
    }

    fn repeat_resident(&mut self) -> Result<bool> {
        Ok(false)
    }

    fn usage(&self) -> Usage {
        Usage { own_bytes: 0, packing: self.plans.first().map_or_else(Packing::default, |(_, plan)| plan.packing) }
    }
}
