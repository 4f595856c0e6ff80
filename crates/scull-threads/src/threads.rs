//! How a caller hands a job to the workers and gets it back.
//!
//! Twice, each of two threads writes one variable and then reads the other's: the caller opens a job as a worker goes to
//! sleep, and closes it as a worker enters. A fence on both sides makes at least one of them see the other.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use scull_ir::fork;

use super::system::{self, AtomicBool, AtomicU64, UnsafeCell, fence, thread};

/// Called with a part's index and the index of the thread that runs it.
type Work<'a> = &'a (dyn Fn(usize, usize) + Sync);

pub struct Pool {
    threads: usize,
    name: &'static str,
    prepare: fn(),
    /// Zero when free, else one more than the holder's count of forks: a holder from before a fork is gone.
    holder: AtomicU64,
    /// Belongs to the holder. Started on first use.
    pub(super) crew: UnsafeCell<Option<Crew>>,
}

// SAFETY: `crew` is only touched by the thread that set `holder`.
unsafe impl Sync for Pool {}

pub(super) struct Crew {
    /// Threads do not survive a fork, so a pool starts new ones.
    forks: u64,
    pub shared: Arc<Shared>,
    workers: Vec<thread::JoinHandle<()>>,
}

/// Apart from its neighbours' cache lines, and from the adjacent line that some cores fetch along.
#[repr(align(128))]
#[derive(Default)]
struct Padded<T>(T);

/// A range of parts, as `start << 32 | end`. Its owner takes from the front and helpers from the back, so the owner's
/// parts stay consecutive.
#[derive(Default)]
struct Share(AtomicU64);

/// What others need to know of one thread. With a count of all who are inside, they would enter and leave one by one.
#[derive(Default)]
struct Seat {
    share: Share,
    /// Whether this worker may be looking at `work`.
    is_inside: AtomicBool,
}

/// The parts that one of a pool's threads starts on, in order.
pub fn share(parts: usize, thread: usize, threads: usize) -> Range<usize> {
    (parts * thread).div_ceil(threads)..(parts * (thread + 1)).div_ceil(threads)
}

impl Share {
    fn take(&self, from_front: bool) -> Option<usize> {
        let ends = |range: u64| (range >> 32, range & 0xffff_ffff);
        let shrink =
            |range| (ends(range).0 < ends(range).1).then(|| if from_front { range + (1 << 32) } else { range - 1 });
        let (start, end) = ends(self.0.fetch_update(Relaxed, Relaxed, shrink).ok()?);
        Some(if from_front { start } else { end - 1 } as usize)
    }
}

pub(super) struct Shared {
    /// Odd while a job is open; grows with every opening and closing.
    epoch: Padded<AtomicU64>,
    work: UnsafeCell<Option<Work<'static>>>,
    seats: Vec<Padded<Seat>>,
    pub parked: Vec<AtomicBool>,
    panicked: AtomicBool,
    stop: AtomicBool,
}

// SAFETY: `work` is written only while no job is open and no worker is inside one.
unsafe impl Sync for Shared {}

impl Pool {
    /// `threads` includes the caller. The others are named after `name`, and each calls `prepare` as it starts.
    pub fn new(threads: usize, name: &'static str, prepare: fn()) -> Self {
        Self { threads, name, prepare, holder: AtomicU64::new(0), crew: UnsafeCell::new(None) }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Calls `work(part, thread)` once for each part. No two calls at one time have the same `thread`, which is below
    /// [`Self::threads`]. While another caller has the workers, this one does all its parts itself.
    pub fn run(&self, parts: usize, work: Work<'_>) {
        let forks = fork::generation();
        if !(2..1 << 31).contains(&parts) || self.threads < 2 || self.holder.swap(forks + 1, Acquire) == forks + 1 {
            return (0..parts).for_each(|part| work(part, 0));
        }
        let finished = self.crew.with_mut(|slot| {
            // SAFETY: this thread is the holder.
            let slot = unsafe { &mut *slot };
            let crew = match slot {
                Some(crew) if crew.forks == forks => crew,
                _ => fork::undivided(|| {
                    std::mem::forget(slot.take());
                    slot.insert(Crew::start(self, forks))
                }),
            };
            crew.run(parts, work)
        });
        self.holder.store(0, Release);
        assert!(finished, "a part of the work panicked");
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: nobody else has the pool.
        let Some(crew) = self.crew.with_mut(|slot| unsafe { (*slot).take() }) else { return };
        if crew.forks != fork::generation() {
            return std::mem::forget(crew);
        }
        crew.shared.stop.store(true, Relaxed);
        for worker in crew.workers {
            worker.thread().unpark();
            // In a child, a worker may be stuck on a lock that the standard library takes as threads start and end.
            if crew.forks == 0 {
                // Workers catch their panics, so there is no failure to pass on.
                let _ = worker.join();
            }
        }
    }
}

impl Crew {
    /// Starts as many workers as the system allows; the others' shares are taken over like any late worker's.
    fn start(&Pool { threads, name, prepare, .. }: &Pool, forks: u64) -> Self {
        let shared = Arc::new(Shared {
            epoch: Padded::default(),
            work: UnsafeCell::new(None),
            seats: (0..threads).map(|_| Padded::default()).collect(),
            parked: (0..threads).map(|_| AtomicBool::new(false)).collect(),
            panicked: AtomicBool::new(false),
            stop: AtomicBool::new(false),
        });
        let spawn = |index| {
            let shared = Arc::clone(&shared);
            let serve = move || {
                prepare();
                shared.serve(index);
            };
            thread::Builder::new().name(format!("{name}-{index}")).spawn(serve).ok()
        };
        Self { forks, workers: (1..threads).map_while(spawn).collect(), shared }
    }

    /// Returns whether every part ran without a panic.
    fn run(&self, parts: usize, work: Work<'_>) -> bool {
        let shared = &*self.shared;
        // Stores leave a core in order, and each would wait for its own line.
        shared.seats.iter().for_each(system::claim_line);
        for (thread, Padded(own)) in shared.seats.iter().enumerate() {
            let Range { start, end } = share(parts, thread, shared.seats.len());
            own.share.0.store((start as u64) << 32 | end as u64, Relaxed);
        }
        // SAFETY: no job is open, and the borrow outlives its use: this function waits for all who entered.
        shared.work.with_mut(|slot| unsafe { *slot = Some(std::mem::transmute::<Work<'_>, Work<'static>>(work)) });
        shared.epoch.0.fetch_add(1, Release);
        fence(SeqCst);
        for (worker, parked) in self.workers.iter().zip(&shared.parked[1..]).take(parts - 1) {
            if parked.load(Relaxed) {
                worker.thread().unpark();
            }
        }
        shared.claim_parts(0, work);
        shared.epoch.0.fetch_add(1, Relaxed);
        fence(SeqCst);
        shared.seats[1..].iter().for_each(|Padded(own)| system::spin_until(|| !own.is_inside.load(Acquire)));
        // A needless write would take the line of `work` from all workers.
        !(shared.panicked.load(Relaxed) && shared.panicked.swap(false, Relaxed))
    }
}

impl Shared {
    fn claim_parts(&self, thread: usize, work: Work<'_>) {
        let (before, after) = self.seats.split_at(thread);
        let claim = || {
            for (index, Padded(seat)) in after.iter().chain(before).enumerate() {
                while let Some(part) = seat.share.take(index == 0) {
                    work(part, thread);
                }
            }
        };
        if catch_unwind(AssertUnwindSafe(claim)).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }

    fn serve(&self, thread: usize) {
        let (mut served, is_inside) = (0, &self.seats[thread].0.is_inside);
        while let Some(epoch) = self.wait_for_job(thread, served) {
            served = epoch;
            is_inside.store(true, Relaxed);
            fence(SeqCst);
            if self.epoch.0.load(Acquire) == epoch {
                // SAFETY: the job is open, and its caller waits until this thread has left.
                if let Some(work) = self.work.with(|work| unsafe { *work }) {
                    self.claim_parts(thread, work);
                }
            }
            is_inside.store(false, Release);
        }
    }

    /// The epoch of an open job other than `served`, or `None` when the pool is dropped.
    fn wait_for_job(&self, thread: usize, served: u64) -> Option<u64> {
        let mut epoch = served;
        let mut is_open = || {
            epoch = self.epoch.0.load(Relaxed);
            epoch % 2 == 1 && epoch != served
        };
        while !self.stop.load(Relaxed) {
            if system::spin_briefly(&mut is_open) {
                return Some(epoch);
            }
            self.parked[thread].store(true, Relaxed);
            fence(SeqCst);
            if !is_open() {
                thread::park();
            }
            self.parked[thread].store(false, Relaxed);
        }
        None
    }
}
