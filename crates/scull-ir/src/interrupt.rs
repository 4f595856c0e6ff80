//! Lets the thread that started a long run stop it, as Python must after Ctrl-C.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::{Result, bail};

/// Asking may be slow, since Python must take its lock for it.
const INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
enum Watch {
    Off,
    /// The clock is first read at the first poll.
    On(fn() -> bool, Option<Instant>),
    Interrupted,
}

thread_local! {
    static WATCH: Cell<Watch> = const { Cell::new(Watch::Off) };
}

/// Runs `work`, in which [`poll`] fails from the moment that `is_interrupted` has said so.
pub fn watching<T>(is_interrupted: fn() -> bool, work: impl FnOnce() -> T) -> T {
    struct Restore(Watch);
    impl Drop for Restore {
        fn drop(&mut self) {
            WATCH.set(self.0);
        }
    }
    let _outer = Restore(WATCH.replace(Watch::On(is_interrupted, None)));
    work()
}

/// To be called wherever a run can stop and leave its context usable.
pub fn poll() -> Result<()> {
    match WATCH.get() {
        Watch::Off => return Ok(()),
        Watch::On(_, Some(asked)) if asked.elapsed() < INTERVAL => return Ok(()),
        Watch::On(is_interrupted, asked) if asked.is_none() || !is_interrupted() => {
            WATCH.set(Watch::On(is_interrupted, Some(Instant::now())));
            return Ok(());
        }
        Watch::On(..) | Watch::Interrupted => WATCH.set(Watch::Interrupted),
    }
    bail!(Input, "the run was interrupted")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interruption_lasts_until_the_watch_ends() {
        let polls = || {
            let first = poll();
            std::thread::sleep(INTERVAL);
            [first, poll(), poll()].map(|result| result.is_ok())
        };
        assert_eq!(watching(|| true, polls), [true, false, false]);
        assert!(poll().is_ok());
    }
}
