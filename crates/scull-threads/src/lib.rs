//! The thread pool. Internal to Scull, with no stable API.
//!
//! The caller works too, and workers claim parts, spin briefly, then park.
//!
//! Each thread starts on its own contiguous share of the parts, so that consecutive steps find their rows in the same
//! core's cache, and then helps with the others' shares. The caller never waits for a worker that has not joined.

#[cfg(test)]
mod model;
mod system;
mod threads;

pub use threads::{Pool, share};

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::{Relaxed, SeqCst};
    use std::time::{Duration, Instant};

    use super::system::{AtomicBool, SPIN, thread};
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
            let pool = Pool::new(threads, "test", || ());
            thread::scope(|scope| {
                for _ in 0..3 {
                    scope.spawn(|| (0..300).for_each(|parts| assert!(runs_each_part_once(&pool, parts % 40))));
                }
            });
        }
    }

    #[test]
    fn idle_workers_park_and_wake() {
        let pool = Pool::new(2, "test", || ());
        assert!(runs_in_parallel(&pool));
        // SAFETY: no other thread uses the pool.
        let shared = pool.crew.with(|crew| &unsafe { &*crew }.as_ref().unwrap().shared);
        let start = Instant::now();
        while !shared.parked[1].load(SeqCst) {
            assert!(start.elapsed() < Duration::from_secs(20), "the worker never parked");
            thread::sleep(SPIN);
        }
        assert!(runs_in_parallel(&pool));
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let pool = Pool::new(3, "test", || ());
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(9, &|part, _| assert_ne!(part, 7)))).is_err());
        assert!(runs_each_part_once(&pool, 9));
    }

    #[test]
    #[cfg(unix)]
    fn a_forked_child_gets_new_workers() {
        let pool = Pool::new(2, "test", || ());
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
