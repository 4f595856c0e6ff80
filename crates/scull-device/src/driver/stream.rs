//! Streams, the copies queued on them, and events.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::context::Context;
use crate::sys::Handle;
use crate::sys::cuda::*;
use crate::sys::driver::{Driver, Own};
use crate::sys::hip::hipMemcpyDefault;
use crate::{Device, Error, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Priority {
    /// The driver's default.
    #[default]
    Normal,
    High,
    /// Lower numbers go first. One outside [`Device::priority_range`] counts as the nearest within.
    Level(i32),
}

/// A queue of work. One of our own does not synchronise with the default stream.
#[derive(Debug)]
pub struct Stream {
    device: Device,
    pub(crate) handle: Handle,
    borrowed: bool,
}

/// A point in a stream's work.
#[derive(Debug)]
pub struct Event {
    context: Arc<Context>,
    handle: Handle,
}

/// The end of what had been queued on a stream when this was made. Clones share it.
#[derive(Clone, Debug)]
pub struct Fence(Arc<Recorded>);

#[derive(Debug)]
struct Recorded {
    event: Event,
    stream: Handle,
    /// Saves asking the driver again.
    reached: AtomicBool,
}

/// Handles up to this name the default streams, which every context has.
const LAST_DEFAULT_STREAM: usize = 2;

impl Device {
    pub fn stream(&self, priority: Priority) -> Result<Stream> {
        let _context = self.enter()?;
        let ((least, greatest), mut handle) = (self.priority_range()?, Handle::NULL);
        let level = match priority {
            Priority::Normal => 0,
            Priority::High => greatest,
            Priority::Level(level) => level.min(least).max(greatest),
        };
        // SAFETY: the pointer is valid.
        unsafe { call!(self.driver(), cuStreamCreateWithPriority(&mut handle, CU_STREAM_NON_BLOCKING as u32, level)) }?;
        Ok(Stream { device: self.clone(), handle, borrowed: false })
    }

    /// The caller's `cudaStream_t` or `hipStream_t`, which is never destroyed. 0 and 1 are the legacy default
    /// stream, and 2 is the calling thread's.
    ///
    /// # Safety
    /// The stream must be alive now, and during every call on the result.
    pub unsafe fn borrow_stream(&self, raw: usize) -> Result<Stream> {
        let (driver, own) = (self.driver(), &self.0.context);
        let is_hip = matches!(driver.own, Own::Hip(_));
        // Older HIP does not know the legacy stream as 1.
        let handle = Handle::from_raw(if is_hip && raw == 1 { 0 } else { raw });
        if raw > LAST_DEFAULT_STREAM {
            let _context = self.enter()?;
            let (mut context, mut device) = (own.handle()?, own.device);
            // SAFETY: the pointers are valid, and the rest is passed on to the caller.
            unsafe {
                match &driver.own {
                    Own::Cuda(cuda) => call!(driver => cuda, cuStreamGetCtx(handle, &mut context)),
                    Own::Hip(hip) => call!(driver => hip, hipStreamGetDevice(handle, &mut device)),
                }
            }?;
            if (context, device) != (own.handle()?, own.device) {
                return Err(Error::Invalid(format!(
                    "stream {raw:#x} belongs to another device or context than {self:?}"
                )));
            }
        }
        Ok(Stream { device: self.clone(), handle, borrowed: true })
    }

    /// An event that notes the time at which it is reached.
    pub fn event(&self) -> Result<Event> {
        self.event_with(CU_EVENT_DEFAULT)
    }

    /// A cheaper event that only orders work.
    pub fn untimed_event(&self) -> Result<Event> {
        self.event_with(CU_EVENT_DISABLE_TIMING)
    }

    fn event_with(&self, flags: i32) -> Result<Event> {
        let _context = self.enter()?;
        let mut handle = Handle::NULL;
        // SAFETY: the pointer is valid.
        unsafe { call!(self.driver(), cuEventCreate(&mut handle, flags as u32)) }?;
        Ok(Event { context: self.0.context.clone(), handle })
    }
}

impl Stream {
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The handle, as CUDA's and HIP's runtimes take it.
    pub fn raw(&self) -> usize {
        self.handle.raw()
    }

    pub fn priority(&self) -> Result<i32> {
        let _context = self.device.enter()?;
        let mut priority = 0;
        // SAFETY: the stream is alive and the pointer is valid.
        unsafe { call!(self.device.driver(), cuStreamGetPriority(self.handle, &mut priority)) }.map(|()| priority)
    }

    /// Whether everything queued so far has run.
    pub fn is_idle(&self) -> Result<bool> {
        let (_context, driver) = (self.device.enter()?, self.device.driver());
        // SAFETY: the stream is alive.
        driver.succeeded("cuStreamQuery", unsafe { (driver.cuStreamQuery)(self.handle) }, CUDA_ERROR_NOT_READY)
    }

    /// Whether its work is being recorded into a graph instead of run.
    pub fn is_capturing(&self) -> Result<bool> {
        let _context = self.device.enter()?;
        let mut status = 0;
        // SAFETY: the stream is alive and the pointer is valid.
        unsafe { call!(self.device.driver(), cuStreamIsCapturing(self.handle, &mut status)) }?;
        Ok(status != CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Marks everything queued so far. It must not be made during a capture.
    pub fn fence(&self) -> Result<Fence> {
        let _context = self.device.enter()?;
        let event = self.device.untimed_event()?;
        self.record(&event)?;
        Ok(Fence(Arc::new(Recorded { event, stream: self.handle, reached: false.into() })))
    }

    /// Holds back work queued from now on until `fence` is reached. The host does not wait.
    pub fn wait_for(&self, fence: &Fence) -> Result<()> {
        self.wait(&fence.0.event)
    }

    /// Waits for everything queued so far. A kernel's fault is reported here.
    pub fn synchronize(&self) -> Result<()> {
        let _context = self.device.enter()?;
        // SAFETY: the stream is alive.
        unsafe { call!(self.device.driver(), cuStreamSynchronize(self.handle)) }
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        let _context = self.device.enter()?;
        // SAFETY: both objects are alive.
        unsafe { call!(self.device.driver(), cuEventRecord(event.handle, self.handle)) }
    }

    /// Holds back work queued from now on until `event` is reached. The host does not wait.
    pub fn wait(&self, event: &Event) -> Result<()> {
        let _context = self.device.enter()?;
        // SAFETY: both objects are alive.
        unsafe { call!(self.device.driver(), cuStreamWaitEvent(self.handle, event.handle, 0)) }
    }

    /// Queues a copy to the device.
    ///
    /// # Safety
    /// `to` must have room for `from` until the copy has run. Pinned memory must stay alive and unchanged until
    /// then too; other host memory has been read by the time this returns.
    pub unsafe fn upload(&self, to: u64, from: &[u8]) -> Result<()> {
        // SAFETY: passed on to the caller.
        self.transfer(from.len(), |driver| unsafe {
            call!(driver, cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.handle))
        })
    }

    /// Queues a copy from the device.
    ///
    /// # Safety
    /// `from` must hold `to.len()` bytes, and `to` must stay alive and untouched, until the copy has run.
    pub unsafe fn download(&self, to: &mut [u8], from: u64) -> Result<()> {
        // SAFETY: passed on to the caller.
        self.transfer(to.len(), |driver| unsafe {
            call!(driver, cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), self.handle))
        })
    }

    /// Queues a copy between any two addresses that the driver knows: device, peer, managed or pinned.
    ///
    /// # Safety
    /// Both ranges must stay allocated until the copy has run, and must not overlap.
    pub unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: passed on to the caller.
        self.transfer(bytes, |driver| unsafe {
            match &driver.own {
                Own::Cuda(cuda) => call!(driver => cuda, cuMemcpyAsync(to, from, bytes, self.handle)),
                Own::Hip(hip) => call!(driver => hip, hipMemcpyAsync(to, from, bytes, hipMemcpyDefault, self.handle)),
            }
        })
    }

    /// Queues a copy to this stream's device from another, through the host if they are not linked.
    ///
    /// # Safety
    /// As for [`Stream::copy`].
    pub unsafe fn copy_from_peer(&self, to: u64, source: &Device, from: u64, bytes: usize) -> Result<()> {
        let (own, peer, stream) = (&self.device.0.context, &source.0.context, self.handle);
        let (own_handle, peer_handle) = (own.handle()?, peer.handle()?);
        // SAFETY: passed on to the caller.
        self.transfer(bytes, |driver| unsafe {
            match &driver.own {
                Own::Cuda(cuda) => {
                    call!(driver => cuda, cuMemcpyPeerAsync(to, own_handle, from, peer_handle, bytes, stream))
                }
                Own::Hip(hip) => {
                    call!(driver => hip, hipMemcpyPeerAsync(to, own.device, from, peer.device, bytes, stream))
                }
            }
        })
    }

    /// Queues setting `bytes` bytes to `value`.
    ///
    /// # Safety
    /// The range must stay allocated until the fill has run.
    pub unsafe fn fill(&self, to: u64, value: u8, bytes: usize) -> Result<()> {
        // SAFETY: passed on to the caller.
        self.transfer(bytes, |driver| unsafe { call!(driver, cuMemsetD8Async(to, value, bytes, self.handle)) })
    }

    /// An empty tensor may have no address, so a transfer of nothing never reaches the driver.
    fn transfer(&self, bytes: usize, queue: impl FnOnce(&Driver) -> Result<()>) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let _context = self.device.enter()?;
        queue(self.device.driver())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if !self.borrowed {
            // SAFETY: the stream is ours and destroyed once; the driver lets its queued work finish.
            self.device.release(|driver| unsafe { call!(driver, cuStreamDestroy_v2(self.handle)) });
        }
    }
}

impl Event {
    pub fn synchronize(&self) -> Result<()> {
        let _context = self.context.enter()?;
        // SAFETY: the event is alive.
        unsafe { call!(self.context.driver, cuEventSynchronize(self.handle)) }
    }

    pub fn is_reached(&self) -> Result<bool> {
        let (_context, driver) = (self.context.enter()?, &self.context.driver);
        // SAFETY: the event is alive.
        driver.succeeded("cuEventQuery", unsafe { (driver.cuEventQuery)(self.handle) }, CUDA_ERROR_NOT_READY)
    }

    /// Waits for this event, then gives the device's time from `start` to it. Both must be timed events.
    pub fn milliseconds_since(&self, start: &Event) -> Result<f32> {
        let _context = self.context.enter()?;
        self.synchronize()?;
        let mut milliseconds = 0.0;
        // SAFETY: the pointer is valid and both events are alive.
        unsafe { call!(self.context.driver, cuEventElapsedTime(&mut milliseconds, start.handle, self.handle)) }?;
        Ok(milliseconds)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is destroyed once; the driver defers that while a stream needs it.
        self.context.release(|driver| unsafe { call!(driver, cuEventDestroy_v2(self.handle)) });
    }
}

impl Fence {
    pub fn is_reached(&self) -> Result<bool> {
        let reached = self.0.reached.load(Ordering::Acquire) || self.0.event.is_reached()?;
        self.0.reached.fetch_or(reached, Ordering::Release);
        Ok(reached)
    }

    pub fn synchronize(&self) -> Result<()> {
        self.0.event.synchronize()
    }

    /// Whether it was probably made on `stream`.
    pub(super) fn is_on(&self, stream: &Stream) -> bool {
        self.0.stream == stream.handle
    }
}
