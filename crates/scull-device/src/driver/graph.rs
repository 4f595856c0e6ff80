//! Capturing a stream's work as a graph, and replaying it.

use std::cell::Cell;
use std::ptr;
use std::sync::{Mutex, PoisonError, RwLock, RwLockReadGuard};

use crate::sys::Handle;
use crate::sys::cuda::*;
use crate::{Device, Error, Function, LaunchConfig, Result, Stream};

/// Captured work, ready to launch. It holds the addresses, kernels and plans it was captured with, but owns none.
#[derive(Debug)]
pub struct Graph {
    device: Device,
    /// The driver does not allow two threads into one graph at a time.
    executable: Mutex<Handle>,
    /// What it was made from and that one's nodes, if it can be updated. Otherwise null, and none.
    source: Handle,
    nodes: Vec<Handle>,
}

/// A kernel, and the bytes of its only parameter.
pub type KernelLaunch<'a> = (&'a Function, &'a LaunchConfig, &'a [u8]);

/// Read-locked by every thread that is capturing.
static CAPTURES: RwLock<()> = RwLock::new(());

thread_local! {
    static IS_CAPTURING: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn is_thread_capturing() -> bool {
    IS_CAPTURING.get()
}

/// Runs a call that waits for the whole device, which would ruin a capture on any thread, once none is in progress.
pub(crate) fn between_captures<T>(call: impl FnOnce() -> T) -> T {
    // A thread that waited for its own capture would never return.
    let _alone = (!IS_CAPTURING.get()).then(|| CAPTURES.write());
    call()
}

/// Holds [`between_captures`] back. Only a thread's outermost one takes the lock.
struct Capturing(Option<RwLockReadGuard<'static, ()>>);

impl Capturing {
    fn new() -> Self {
        Self((!IS_CAPTURING.replace(true)).then(|| CAPTURES.read().unwrap_or_else(PoisonError::into_inner)))
    }
}

impl Drop for Capturing {
    fn drop(&mut self) {
        IS_CAPTURING.set(self.0.is_none());
    }
}

/// A capture in progress. Dropping it, after an error or a panic too, returns the stream to ordinary use.
struct Capture<'a> {
    stream: &'a Stream,
    ended: bool,
    graph: Handle,
}

impl Capture<'_> {
    fn end(&mut self) -> Result<()> {
        self.ended = true;
        // SAFETY: the stream is alive, the pointer is valid, and this thread began the capture.
        unsafe { call!(self.stream.device().driver(), cuStreamEndCapture(self.stream.handle, &mut self.graph)) }
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        if !self.ended {
            // The error that cut the capture short is the one worth reporting.
            _ = self.end();
        }
        if self.graph != Handle::NULL {
            // SAFETY: the graph is destroyed once, and an executable made from it does not refer to it.
            self.stream.device().release(|driver| unsafe { call!(driver, cuGraphDestroy(self.graph)) });
        }
    }
}

impl Stream {
    /// Records what `queue` puts on this stream instead of running it.
    ///
    /// `queue` must not allocate, free, wait or copy from unpinned memory. Other threads may do all of those.
    pub fn capture<E: From<Error>>(&self, queue: impl FnOnce() -> Result<(), E>) -> Result<Graph, E> {
        self.capture_keeping(false, queue)
    }

    /// A graph for these launches in turn, which needs [`Graph::update`] before it runs.
    ///
    /// # Safety
    /// Each parameter must have its kernel's size.
    pub unsafe fn capture_updatable(&self, launches: &[KernelLaunch]) -> Result<Graph> {
        let (driver, cuda) = (self.device().driver(), self.device().cuda("updating a graph")?);
        // The driver promises no order of the nodes, so each has its number for the height of its grid.
        let mut graph = self.capture_keeping(true, || {
            launches.iter().zip(1..).try_for_each(|(&(function, config, structure), number)| {
                let grid = [config.grid[0], number, 1];
                // SAFETY: a capture runs nothing.
                unsafe { self.launch(function, &LaunchConfig { grid, ..*config }, structure) }
            })
        })?;
        let (_context, mut count) = (self.device().enter()?, launches.len());
        let (mut nodes, mut numbered) = (vec![Handle::NULL; count], Vec::new());
        // SAFETY: there is room for `count` nodes.
        unsafe { call!(driver => cuda, cuGraphGetNodes(graph.source, nodes.as_mut_ptr(), &mut count)) }?;
        for node in nodes {
            // SAFETY: it holds only numbers and pointers.
            let mut parameters: KernelNode = unsafe { std::mem::zeroed() };
            // SAFETY: the pointer is valid. The driver refuses a null node, which an empty grid would have left.
            unsafe { call!(driver => cuda, cuGraphKernelNodeGetParams_v2(node, &mut parameters)) }?;
            numbered.push((parameters.grid[1], node));
        }
        numbered.sort_by_key(|&(number, _)| number);
        graph.nodes = numbered.into_iter().map(|(_, node)| node).collect();
        Ok(graph)
    }

    fn capture_keeping<E: From<Error>>(
        &self,
        keeps_source: bool,
        queue: impl FnOnce() -> Result<(), E>,
    ) -> Result<Graph, E> {
        let _context = self.device().enter()?;
        let driver = self.device().driver();
        let _capturing = Capturing::new();
        // SAFETY: the stream is alive.
        unsafe { call!(driver, cuStreamBeginCapture_v2(self.handle, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)) }?;
        let mut capture = Capture { stream: self, ended: false, graph: Handle::NULL };
        queue()?;
        capture.end()?;
        let mut executable = Handle::NULL;
        // SAFETY: the pointer is valid and the capture produced this graph.
        unsafe { call!(driver, cuGraphInstantiateWithFlags(&mut executable, capture.graph, 0)) }?;
        let source = if keeps_source { std::mem::replace(&mut capture.graph, Handle::NULL) } else { Handle::NULL };
        Ok(Graph { device: self.device().clone(), executable: Mutex::new(executable), source, nodes: Vec::new() })
    }
}

impl Graph {
    /// Gives its later launches these kernels, grids and arguments. Clusters and the other attributes stay as they were captured.
    ///
    /// # Safety
    /// As for [`Stream::capture_updatable`], which must have been given as many.
    pub unsafe fn update(&mut self, launches: &[KernelLaunch]) -> Result<()> {
        let (_context, cuda) = (self.device.enter()?, self.device.cuda("updating a graph")?);
        let executable = *self.executable.get_mut().unwrap_or_else(PoisonError::into_inner);
        for (&node, &(function, config, structure)) in self.nodes.iter().zip(launches) {
            let mut pointers = [structure.as_ptr().cast_mut().cast()];
            let parameters = KernelNode {
                function: function.handle(),
                grid: config.grid,
                block: config.block,
                shared_bytes: config.shared_bytes,
                arguments: pointers.as_mut_ptr(),
                extra: ptr::null_mut(),
                kernel: Handle::NULL,
                context: Handle::NULL,
            };
            // SAFETY: the node is of the graph's source, and the driver copies the arguments before it returns.
            unsafe {
                call!(self.device.driver() => cuda, cuGraphExecKernelNodeSetParams_v2(executable, node, &parameters))
            }?;
        }
        Ok(())
    }

    /// Moves the graph to the device now, so that its first launch does not have to.
    pub fn upload(&self, stream: &Stream) -> Result<()> {
        let _context = self.device.enter()?;
        let executable = self.executable.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: both objects are alive, and nothing is run.
        unsafe { call!(self.device.driver(), cuGraphUpload(*executable, stream.handle)) }
    }

    /// # Safety
    /// All memory, modules and plans used during the capture must stay alive until the graph has run.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        let _context = self.device.enter()?;
        let executable = self.executable.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: passed on to the caller.
        unsafe { call!(self.device.driver(), cuGraphLaunch(*executable, stream.handle)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let executable = *self.executable.get_mut().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the graph is destroyed once; the driver defers that while a launch is in flight.
        self.device.release(|driver| unsafe { call!(driver, cuGraphExecDestroy(executable)) });
        if self.source != Handle::NULL {
            // SAFETY: as above.
            self.device.release(|driver| unsafe { call!(driver, cuGraphDestroy(self.source)) });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capture_holds_back_other_threads_but_not_its_own() {
        let outer = Capturing::new();
        drop(Capturing::new());
        between_captures(|| assert!(CAPTURES.try_write().is_err()));
        let other = std::thread::spawn(|| between_captures(|| CAPTURES.try_read().is_err()));
        drop(outer);
        assert!(other.join().unwrap() && !IS_CAPTURING.get());
    }
}
