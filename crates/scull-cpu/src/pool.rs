//! The thread pool: the caller works too, and workers claim parts, spin briefly, then park.
//!
//! Each thread starts on its own contiguous share of the parts, so that consecutive steps find their rows in the same
//! core's cache, and then helps with the others' shares. The caller never waits for a worker that has not joined.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::denormals::FlushDenormals;

/// How long an idle worker spins. It covers the serial steps within and between runs, since waking is slow.
const SPIN: Duration = Duration::from_millis(1);

/// Called with a part's index and the index of the thread that runs it.
type Work<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// Counts the forks that this process descends from. Threads do not survive one, so a pool starts new ones.
static FORKS: AtomicU64 = AtomicU64::new(0);

pub(crate) struct Pool {
    threads: usize,
    /// Zero when free, else one more than the holder's value of `FORKS`: a holder from before a fork is gone.
    holder: AtomicU64,
    /// Belongs to the holder. Started on first use.
    crew: UnsafeCell<Option<Crew>>,
}

// SAFETY: `crew` is only touched by the thread that set `holder`.
unsafe impl Sync for Pool {}

struct Crew {
    forks: u64,
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

/// Apart from its neighbours' cache lines, and from the adjacent line that some cores fetch along.
#[repr(align(128))]
#[derive(Default)]
struct Padded<T>(T);

/// A range of parts, as `start << 32 | end`. Its owner takes from the front and helpers from the back, so the owner's
/// parts stay consecutive.
#[derive(Default)]
struct Share(AtomicU64);

impl Share {
    fn take(&self, from_front: bool) -> Option<usize> {
        let ends = |range: u64| (range >> 32, range & 0xffff_ffff);
        let shrink =
            |range| (ends(range).0 < ends(range).1).then(|| if from_front { range + (1 << 32) } else { range - 1 });
        let (start, end) = ends(self.0.fetch_update(Relaxed, Relaxed, shrink).ok()?);
        Some(if from_front { start } else { end - 1 } as usize)
    }
}

struct Shared {
    /// Odd while a job is open; grows with every opening and closing.
    epoch: Padded<AtomicU64>,
    /// Workers that may be looking at `work`.
    inside: Padded<AtomicUsize>,
    work: UnsafeCell<Option<Work<'static>>>,
    shares: Vec<Padded<Share>>,
    parked: Vec<AtomicBool>,
    panicked: AtomicBool,
    stop: AtomicBool,
}

// SAFETY: `work` is written only while no job is open and no worker is inside one.
unsafe impl Sync for Shared {}

impl Pool {
    pub fn new(threads: usize) -> Self {
        watch_forks();
        Self { threads, holder: AtomicU64::new(0), crew: UnsafeCell::new(None) }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Calls `work(part, thread)` once for each part. No two calls at one time have the same `thread`, which is below
    /// [`Self::threads`]. While another caller has the workers, this one does all its parts itself.
    pub fn run(&self, parts: usize, work: Work<'_>) {
        let forks = FORKS.load(Relaxed);
        if !(2..1 << 31).contains(&parts) || self.threads < 2 || self.holder.swap(forks + 1, Acquire) == forks + 1 {
            return (0..parts).for_each(|part| work(part, 0));
        }
        // SAFETY: this thread is the holder.
        let slot = unsafe { &mut *self.crew.get() };
        if slot.as_ref().is_some_and(|crew| crew.forks != forks) {
            std::mem::forget(slot.take());
        }
        let finished = slot.get_or_insert_with(|| Crew::start(self.threads, forks)).run(parts, work);
        self.holder.store(0, Release);
        assert!(finished, "a CPU kernel panicked");
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let Some(crew) = self.crew.get_mut().take() else { return };
        if crew.forks != FORKS.load(Relaxed) {
            return std::mem::forget(crew);
        }
        crew.shared.stop.store(true, SeqCst);
        for worker in crew.workers {
            worker.thread().unpark();
            // Workers catch their panics, so there is no failure to pass on.
            let _ = worker.join();
        }
    }
}

impl Crew {
    /// Starts as many workers as the system allows; the others' shares are taken over like any late worker's.
    fn start(threads: usize, forks: u64) -> Self {
        let shared = Arc::new(Shared {
            epoch: Padded::default(),
            inside: Padded::default(),
            work: UnsafeCell::new(None),
            shares: (0..threads).map(|_| Padded::default()).collect(),
            parked: (0..threads).map(|_| AtomicBool::new(false)).collect(),
            panicked: AtomicBool::new(false),
            stop: AtomicBool::new(false),
        });
        let spawn = |index| {
            let shared = Arc::clone(&shared);
            thread::Builder::new().name(format!("scull-cpu-{index}")).spawn(move || shared.serve(index)).ok()
        };
        Self { forks, workers: (1..threads).map_while(spawn).collect(), shared }
    }

    /// Returns whether every part ran without a panic.
    fn run(&self, parts: usize, work: Work<'_>) -> bool {
        let shared = &*self.shared;
        let threads = shared.shares.len();
        let edge = |index: usize| (parts * index).div_ceil(threads) as u64;
        for (index, Padded(share)) in shared.shares.iter().enumerate() {
            share.0.store(edge(index) << 32 | edge(index + 1), Relaxed);
        }
        // SAFETY: no job is open, and the borrow outlives its use: this function waits for all who entered.
        unsafe { *shared.work.get() = Some(std::mem::transmute::<Work<'_>, Work<'static>>(work)) };
        shared.epoch.0.fetch_add(1, SeqCst);
        for (worker, parked) in self.workers.iter().zip(&shared.parked[1..]).take(parts - 1) {
            if parked.load(SeqCst) && parked.swap(false, SeqCst) {
                worker.thread().unpark();
            }
        }
        shared.claim_parts(0, work);
        shared.epoch.0.fetch_add(1, SeqCst);
        let mut spins = 0u32;
        while shared.inside.0.load(SeqCst) != 0 {
            // A long wait means that the worker lost its core, perhaps to this thread.
            spins = spins.saturating_add(1);
            if spins < 4096 { std::hint::spin_loop() } else { thread::yield_now() }
        }
        !shared.panicked.swap(false, AcqRel)
    }
}

impl Shared {
    fn claim_parts(&self, thread: usize, work: Work<'_>) {
        let (before, after) = self.shares.split_at(thread);
        let claim = || {
            for (index, Padded(share)) in after.iter().chain(before).enumerate() {
                while let Some(part) = share.take(index == 0) {
                    work(part, thread);
                }
            }
        };
        if catch_unwind(AssertUnwindSafe(claim)).is_err() {
            self.panicked.store(true, Release);
        }
    }

    fn serve(&self, thread: usize) {
        let _flush = FlushDenormals::new();
        let mut served = 0;
        while let Some(epoch) = self.wait_for_job(thread, served) {
            served = epoch;
            self.inside.0.fetch_add(1, SeqCst);
            // Either the caller sees this worker inside, or this worker sees the job closed.
            if self.epoch.0.load(SeqCst) == epoch {
                // SAFETY: the job is open, and its caller waits until `inside` drops.
                if let Some(work) = unsafe { *self.work.get() } {
                    self.claim_parts(thread, work);
                }
            }
            self.inside.0.fetch_sub(1, SeqCst);
        }
    }

    /// The epoch of an open job other than `served`, or `None` when the pool is dropped.
    fn wait_for_job(&self, thread: usize, served: u64) -> Option<u64> {
        let open = || Some(self.epoch.0.load(SeqCst)).filter(|&epoch| epoch % 2 == 1 && epoch != served);
        let mut idle_since = Instant::now();
        while !self.stop.load(SeqCst) {
            for _ in 0..256 {
                if let Some(epoch) = open() {
                    return Some(epoch);
                }
                std::hint::spin_loop();
            }
            let idle = idle_since.elapsed();
            if idle > SPIN / 16 {
                // On a crowded machine, the thread that everyone waits for may need this core.
                thread::yield_now();
            }
            if idle > SPIN {
                self.parked[thread].store(true, SeqCst);
                if open().is_none() {
                    thread::park();
                }
                self.parked[thread].store(false, SeqCst);
                idle_since = Instant::now();
            }
        }
        None
    }
}

#[cfg(unix)]
fn watch_forks() {
    extern "C" fn count_fork() {
        FORKS.fetch_add(1, Relaxed);
    }
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.swap(true, Relaxed) {
        // SAFETY: the handler only touches an atomic, which is allowed in a forked child.
        unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
    }
}

#[cfg(not(unix))]
fn watch_forks() {}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs_each_part_once(pool: &Pool, parts: usize) -> bool {
        let counts: Vec<_> = (0..parts).map(|_| AtomicUsize::new(0)).collect();
        let busy: Vec<_> = (0..pool.threads()).map(|_| AtomicBool::new(false)).collect();
        pool.run(parts, &|part, thread| {
            assert!(!busy[thread].swap(true, SeqCst));
            counts[part].fetch_add(1, Relaxed);
            busy[thread].store(false, SeqCst);
        });
        counts.iter().all(|count| count.load(Relaxed) == 1)
    }

    /// Whether two parts were in flight together, which takes a live worker.
    fn runs_in_parallel(pool: &Pool) -> bool {
        let (arrived, met) = (AtomicUsize::new(0), AtomicUsize::new(0));
        pool.run(2, &|_, _| {
            arrived.fetch_add(1, SeqCst);
            let start = Instant::now();
            while arrived.load(SeqCst) < 2 && start.elapsed() < Duration::from_secs(20) {
                thread::yield_now();
            }
            met.fetch_add(usize::from(arrived.load(SeqCst) == 2), SeqCst);
        });
        met.into_inner() == 2
    }

    #[test]
    fn callers_share_one_pool() {
        for threads in [1, 2, 5] {
            let pool = Pool::new(threads);
            thread::scope(|scope| {
                for _ in 0..3 {
                    scope.spawn(|| (0..300).for_each(|parts| assert!(runs_each_part_once(&pool, parts % 40))));
                }
            });
        }
    }

    #[test]
    fn idle_workers_park_and_wake() {
        let pool = Pool::new(2);
        assert!(runs_in_parallel(&pool));
        // SAFETY: no other thread uses the pool.
        let shared = &unsafe { &*pool.crew.get() }.as_ref().unwrap().shared;
        let start = Instant::now();
        while !shared.parked[1].load(SeqCst) {
            assert!(start.elapsed() < Duration::from_secs(20), "the worker never parked");
            thread::sleep(SPIN);
        }
        assert!(runs_in_parallel(&pool));
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let pool = Pool::new(3);
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(9, &|part, _| assert_ne!(part, 7)))).is_err());
        assert!(runs_each_part_once(&pool, 9));
    }

    #[test]
    #[cfg(unix)]
    fn a_forked_child_gets_new_workers() {
        let pool = Pool::new(2);
        assert!(runs_in_parallel(&pool));
        // SAFETY: the child only uses the pool and leaves through `_exit`; the parent waits for it.
        unsafe {
            let child = libc::fork();
            assert!(child >= 0);
            if child == 0 {
                let works = runs_in_parallel(&pool);
                drop(pool);
                libc::_exit(i32::from(!works));
            }
            let mut status = -1;
            libc::waitpid(child, &mut status, 0);
            assert_eq!(status, 0);
        }
        assert!(runs_in_parallel(&pool));
    }
}
