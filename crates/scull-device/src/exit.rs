//! Keeps the end of the process from destroying a library's globals under a thread that still uses them.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};

static COUNT: AtomicUsize = AtomicUsize::new(0);
/// The process whose threads are counted. A forked child has none of them.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Work that `exit` waits for. Windows ends all other threads first, and needs none of this.
pub struct Unfinished(());

impl Unfinished {
    #[expect(clippy::new_without_default, reason = "making one has an effect")]
    pub fn new() -> Self {
        if OWNER.swap(std::process::id(), SeqCst) != std::process::id() {
            COUNT.store(0, SeqCst);
        }
        COUNT.fetch_add(1, SeqCst);
        let unfinished = Self(());
        unfinished.guard_what_exists();
        unfinished
    }

    /// Globals are destroyed in the reverse order of their making, and a library makes some at their first use. This puts the
    /// wait before all that have been made so far.
    pub fn guard_what_exists(&self) {
        #[cfg(unix)]
        {
            extern "C" fn wait() {
                while OWNER.load(SeqCst) == std::process::id() && COUNT.load(SeqCst) > 0 {
                    std::thread::sleep(std::time::Duration::from_millis(2));
                }
            }
            // SAFETY: the function takes no arguments, and cannot unwind.
            unsafe { libc::atexit(wait) };
        }
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        COUNT.fetch_sub(1, SeqCst);
    }
}
