//! The pool's own source under loom, which tries the interleavings of its threads and the stale values they may see.

mod system {
    pub(super) use loom::cell::UnsafeCell;
    pub(super) use loom::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
    pub(super) use loom::thread;

    pub(super) fn claim_line<T>(_: &T) {}

    pub(super) fn spin_briefly(mut condition: impl FnMut() -> bool) -> bool {
        condition()
    }

    pub(super) fn spin_until(condition: impl Fn() -> bool) {
        while !condition() {
            thread::yield_now();
        }
    }
}

#[expect(clippy::duplicate_mod, reason = "this copy sees the other `system`")]
#[path = "threads.rs"]
mod threads;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use system::{AtomicUsize, UnsafeCell, spin_until, thread};
use threads::Pool;

/// Plain memory, as a task's buffers are. Loom fails any two accesses to a cell that nothing orders.
struct Counts(Vec<UnsafeCell<usize>>);

// SAFETY: that is what loom checks.
unsafe impl Sync for Counts {}

impl Counts {
    fn new(count: usize) -> Self {
        Self((0..count).map(|_| UnsafeCell::new(0)).collect())
    }

    /// Gives the count before.
    fn raise(&self, index: usize) -> usize {
        // SAFETY: see above.
        self.0[index].with_mut(|count| unsafe { count.replace(*count + 1) })
    }
}

/// Each part runs once, between its caller's accesses, and has its thread's scratch memory to itself.
fn run_jobs(pool: &Pool, jobs: usize, parts: usize) {
    let (outputs, scratch) = (Counts::new(parts), Counts::new(pool.threads()));
    for job in 0..jobs {
        pool.run(parts, &|part, thread| {
            scratch.raise(thread);
            outputs.raise(part);
        });
        (0..parts).for_each(|part| assert_eq!(outputs.raise(part), 2 * job + 1));
    }
}

/// `LOOM_MAX_PREEMPTIONS` asks for a deeper search.
fn check(preemptions: usize, scenario: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.check(scenario);
}

#[test]
fn a_late_worker_never_touches_a_closed_job() {
    check(2, || run_jobs(&Pool::new(2, "test", || ()), 2, 2));
}

#[test]
fn two_workers_share_the_parts() {
    check(1, || run_jobs(&Pool::new(3, "test", || ()), 1, 3));
}

#[test]
fn two_callers_share_the_workers() {
    check(2, || {
        let pool = Arc::new(Pool::new(2, "test", || ()));
        let shared = Arc::clone(&pool);
        let other = thread::spawn(move || run_jobs(&shared, 1, 2));
        run_jobs(&pool, 1, 2);
        other.join().unwrap();
    });
}

/// Each part waits for the other, so a worker that slept through the job would hang it.
#[test]
fn no_wake_up_is_lost() {
    check(2, || {
        let (pool, arrived) = (Pool::new(2, "test", || ()), AtomicUsize::new(0));
        for job in 1..=2 {
            pool.run(2, &|_, thread| {
                arrived.fetch_add(1, Relaxed);
                spin_until(|| thread > 0 || arrived.load(Relaxed) == 2 * job);
            });
        }
    });
}
