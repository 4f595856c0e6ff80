//! Keeping one range of addresses in L2, on NVIDIA GPUs of compute capability 8.0 and later.
//!
//! Two settings work together: the context sets part of L2 aside, and a launch, a stream or a graph's node names the
//! window of addresses that may stay there. Both belong to the caller too, so each is put back.

use std::sync::PoisonError;

use super::between_captures;
use crate::sys::Handle;
use crate::sys::cuda::*;
use crate::{Device, Error, Result, Stream};

/// The context has one limit, which must suit everyone who asked.
#[derive(Default)]
pub(super) struct SetAsides {
    /// The limit before the first request.
    callers: usize,
    requests: Vec<usize>,
}

/// A part of L2 that is kept for persisting accesses while this lives.
#[derive(Debug)]
pub struct L2SetAside {
    device: Device,
    bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AccessWindow {
    address: u64,
    bytes: usize,
    /// No more than is set aside, or the window's lines would evict each other.
    persisting: usize,
}

/// Gives a stream its earlier window back when dropped.
#[must_use = "the window applies only while the guard lives"]
pub struct WindowGuard<'a> {
    stream: &'a Stream,
    previous: AttributeValue,
}

impl Device {
    /// Sets aside `bytes`, or as much as the device allows. It may wait for the device, so it is not for every run.
    pub fn set_aside_l2(&self, bytes: usize) -> Result<L2SetAside> {
        let cuda = self.cuda("persisting L2")?;
        let most = self.info().persisting_l2_bytes as usize;
        if most == 0 {
            return Err(Error::Invalid(format!(
                "{self:?} cannot set L2 aside: that needs compute capability 8.0 and no MIG"
            )));
        }
        let _context = self.enter()?;
        let mut all = self.0.set_asides.lock().unwrap_or_else(PoisonError::into_inner);
        if all.requests.is_empty() {
            // SAFETY: the pointer is valid.
            unsafe {
                call!(self.driver() => cuda, cuCtxGetLimit(&mut all.callers, CU_LIMIT_PERSISTING_L2_CACHE_SIZE))
            }?;
        }
        let (bytes, before) = (bytes.min(most), all.limit());
        if bytes > before {
            self.limit_l2(bytes)?;
        }
        all.requests.push(bytes);
        Ok(L2SetAside { device: self.clone(), bytes })
    }

    fn limit_l2(&self, bytes: usize) -> Result<()> {
        let (driver, cuda) = (self.driver(), self.cuda("persisting L2")?);
        // SAFETY: the call takes only numbers.
        between_captures(|| unsafe { call!(driver => cuda, cuCtxSetLimit(CU_LIMIT_PERSISTING_L2_CACHE_SIZE, bytes)) })
    }

    /// Sets the window of every kernel in a graph, those of libraries too.
    pub(super) fn set_graph_window(&self, graph: Handle, window: &AccessWindow) -> Result<()> {
        let (driver, cuda) = (self.driver(), self.cuda("persisting L2")?);
        let (mut count, value) = (0, window.value());
        // SAFETY: the graph is alive, and the list has room for the count that it gave.
        unsafe {
            call!(driver => cuda, cuGraphGetNodes(graph, std::ptr::null_mut(), &mut count))?;
            let mut nodes = vec![Handle::NULL; count];
            if count > 0 {
                call!(driver => cuda, cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count))?;
            }
            for node in nodes {
                let (mut kind, attribute) = (0, CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW);
                call!(driver => cuda, cuGraphNodeGetType(node, &mut kind))?;
                if kind == CU_GRAPH_NODE_TYPE_KERNEL {
                    call!(driver => cuda, cuGraphKernelNodeSetAttribute(node, attribute, &value))?;
                }
            }
        }
        Ok(())
    }
}

impl SetAsides {
    fn limit(&self) -> usize {
        self.requests.iter().copied().fold(self.callers, usize::max)
    }
}

impl L2SetAside {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// A window over a range, cut to the longest that the device takes.
    pub fn window(&self, address: u64, bytes: usize) -> AccessWindow {
        let bytes = bytes.min(self.device.info().access_window_bytes as usize);
        AccessWindow { address, bytes, persisting: bytes.min(self.bytes) }
    }
}

impl Drop for L2SetAside {
    fn drop(&mut self) {
        let device = &self.device;
        let mut all = device.0.set_asides.lock().unwrap_or_else(PoisonError::into_inner);
        let before = all.limit();
        if let Some(index) = all.requests.iter().position(|&bytes| bytes == self.bytes) {
            all.requests.swap_remove(index);
        }
        device.release(|driver| {
            if all.requests.is_empty() {
                let cuda = device.cuda("persisting L2")?;
                // SAFETY: the call takes no arguments.
                between_captures(|| unsafe { call!(driver => cuda, cuCtxResetPersistingL2Cache()) })?;
            }
            if all.limit() < before { device.limit_l2(all.limit()) } else { Ok(()) }
        });
    }
}

impl AccessWindow {
    pub(super) fn value(&self) -> AttributeValue {
        AttributeValue {
            window: Window {
                address: self.address,
                bytes: self.bytes,
                hit_ratio: (self.persisting as f64 / self.bytes.max(1) as f64) as f32,
                hit: CU_ACCESS_PROPERTY_PERSISTING,
                miss: CU_ACCESS_PROPERTY_NORMAL,
                padding: [0; _],
            },
        }
    }
}

impl Stream {
    /// Applies a window to the kernels queued while the guard lives, those of libraries too.
    pub fn with_window(&self, window: &AccessWindow) -> Result<WindowGuard<'_>> {
        let (device, mut previous) = (self.device(), AttributeValue::default());
        let (cuda, attribute) = (device.cuda("persisting L2")?, CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW);
        let _context = device.enter()?;
        // SAFETY: the stream is alive and the value has the union's size.
        unsafe { call!(device.driver() => cuda, cuStreamGetAttribute(self.handle, attribute, &mut previous)) }?;
        self.set_window(&window.value())?;
        Ok(WindowGuard { stream: self, previous })
    }

    fn set_window(&self, value: &AttributeValue) -> Result<()> {
        let (device, attribute) = (self.device(), CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW);
        let cuda = device.cuda("persisting L2")?;
        // SAFETY: the stream is alive, and the window's addresses are only recorded.
        unsafe { call!(device.driver() => cuda, cuStreamSetAttribute(self.handle, attribute, value)) }
    }
}

impl Drop for WindowGuard<'_> {
    fn drop(&mut self) {
        self.stream.device().release(|_| self.stream.set_window(&self.previous));
    }
}
