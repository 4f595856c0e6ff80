//! CPU threads that several models share.

use crate::Result;

/// CPU threads for [`Options::thread_pool`](crate::Options::thread_pool). Clones share them.
///
/// One run at a time has the workers for a step. Meanwhile other runs do theirs on their callers' threads.
#[derive(Clone, Debug)]
pub struct ThreadPool(pub(crate) scull_cpu::ThreadPool);

impl ThreadPool {
    /// `threads` includes the caller of a run.
    pub fn new(threads: usize) -> Result<Self> {
        scull_cpu::ThreadPool::new(threads).map(Self)
    }

    /// As given to [`ThreadPool::new`].
    pub fn threads(&self) -> usize {
        self.0.threads()
    }
}
