//! Compiles a model's kernels on all cores, while its load and its first runs go on.
//!
//! A shape needs about half of the kernels that serve at first sight. Those move to the front, and its run waits for no
//! others. These threads never call the driver: whoever needs a kernel loads it.

use std::collections::VecDeque;
use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use scull_device::Unfinished;
use scull_ir::Result;

use super::gpu::{Compiled, Gpu};
use crate::lock;
use crate::plan::Source;

/// NVRTC recurses deeply, and expects a main thread's stack.
pub const COMPILER_STACK: usize = 16 << 20;

/// NVRTC parses one kernel at a time, and takes a little longer than this.
const PARSING_TURN: Duration = Duration::from_millis(15);

/// A kernel on its way to the device.
#[derive(Default)]
pub struct Slot {
    /// Locked while it is being compiled, and taken when it is loaded.
    code: Mutex<Option<Result<Vec<u8>>>>,
    compiled: OnceLock<Result<Compiled>>,
}

impl Slot {
    pub fn get(&self) -> Option<&Result<Compiled>> {
        self.compiled.get()
    }

    /// Does whatever is left to do.
    pub fn finish(&self, gpu: &Gpu, source: &Source) -> Result<&Compiled> {
        if self.get().is_none() {
            let mut code = lock(&self.code);
            self.compiled.get_or_init(|| gpu.load(source, &code.take().unwrap_or_else(|| gpu.compile(source))?));
        }
        self.compiled.wait().as_ref().map_err(Clone::clone)
    }

    pub fn load_if_cached(&self, gpu: &Gpu, source: &Source) {
        gpu.cached_code(source).inspect(|code| _ = self.compiled.set(gpu.load(source, code)));
    }

    pub fn has_code(&self) -> bool {
        self.code.try_lock().is_ok_and(|code| code.is_some())
    }

    fn compile(&self, gpu: &Gpu, source: &Source) {
        if let Ok(mut code) = self.code.try_lock()
            && self.get().is_none()
        {
            *code = Some(gpu.compile(source));
        }
    }
}

type Waiting = Mutex<VecDeque<(Arc<Slot>, Source)>>;

/// Dropping it waits, and so does the end of the process. So one load always fills the cache on disk.
pub struct Backlog {
    waiting: Arc<Waiting>,
    threads: Vec<JoinHandle<()>>,
}

impl Backlog {
    pub fn start(gpu: &Arc<Gpu>, kernels: VecDeque<(Arc<Slot>, Source)>) -> Self {
        let (count, waiting) = (cores().min(kernels.len()), Arc::new(Mutex::new(kernels)));
        let working = Arc::new(AtomicUsize::new(count));
        // Whatever a thread that cannot start would have done is left to those who need it.
        let start = |place| {
            let (gpu, waiting, working, unfinished) =
                (gpu.clone(), waiting.clone(), working.clone(), Unfinished::new());
            let work = move || {
                // A thread that waited inside NVRTC would hold on to a kernel that the first shape may not need.
                (0..place).take_while(|_| !lock(&waiting).is_empty()).for_each(|_| thread::sleep(PARSING_TURN));
                let next = || lock(&waiting).pop_front();
                while let Some((slot, source)) = next() {
                    slot.compile(&gpu, &source);
                    unfinished.guard_what_exists();
                }
                if working.fetch_sub(1, Ordering::Relaxed) == 1 {
                    scull_device::trim_heap();
                }
            };
            thread::Builder::new().name("scull-compile".into()).stack_size(COMPILER_STACK).spawn(work).ok()
        };
        Self { threads: (0..count).filter_map(start).collect(), waiting }
    }

    pub fn hurry(&self, slots: &[&Arc<Slot>]) {
        let urgency = |(own, source): &(Arc<Slot>, Source)| {
            let is_needed = slots.iter().any(|slot| Arc::ptr_eq(own, slot));
            (!is_needed, is_needed.then(|| longest_first(source)))
        };
        lock(&self.waiting).make_contiguous().sort_by_cached_key(urgency);
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

pub fn longest_first(source: &Source) -> impl Ord + use<> {
    std::cmp::Reverse(source.own_length())
}

fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

/// Visits the items on up to `threads` cores, the caller's included.
pub fn in_parallel<T: Sync>(items: &[T], threads: usize, visit: impl Fn(&T) + Sync) {
    let (next, threads) = (AtomicUsize::new(0), cores().min(threads).min(items.len()));
    let work = || std::iter::from_fn(|| items.get(next.fetch_add(1, Ordering::Relaxed))).for_each(&visit);
    thread::scope(|scope| {
        for _ in 1..threads {
            // Whatever a thread that cannot start would have done is left to the others.
            _ = thread::Builder::new().stack_size(COMPILER_STACK).spawn_scoped(scope, work);
        }
        work();
    });
    if threads > 1 {
        scull_device::trim_heap();
    }
}
