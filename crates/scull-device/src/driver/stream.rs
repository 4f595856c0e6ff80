//! Streams, the copies queued on them, and events.

use crate::sys::Handle;
use crate::sys::cuda::*;
use crate::{Device, Error, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Priority {
    /// The driver's default, which is also its lowest.
    #[default]
    Normal,
    High,
}

/// A queue of work that does not synchronise with the default stream.
#[derive(Debug)]
pub struct Stream {
    device: Device,
    pub(crate) handle: Handle,
}

/// A point in a stream's work.
#[derive(Debug)]
pub struct Event {
    device: Device,
    handle: Handle,
}

impl Device {
    pub fn stream(&self, priority: Priority) -> Result<Stream> {
        let _context = self.enter()?;
        let (mut least, mut greatest, mut handle) = (0, 0, Handle::NULL);
        // SAFETY: all pointers are valid.
        unsafe {
            call!(self.driver(), cuCtxGetStreamPriorityRange(&mut least, &mut greatest))?;
            let priority = if priority == Priority::High { greatest } else { least };
            call!(self.driver(), cuStreamCreateWithPriority(&mut handle, CU_STREAM_NON_BLOCKING as u32, priority))?;
        }
        Ok(Stream { device: self.clone(), handle })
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
        Ok(Event { device: self.clone(), handle })
    }
}

impl Stream {
    pub fn device(&self) -> &Device {
        &self.device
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

    /// Queues a copy within the device.
    ///
    /// # Safety
    /// Both ranges must stay allocated until the copy has run, and must not overlap.
    pub unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: passed on to the caller.
        self.transfer(bytes, |driver| unsafe { call!(driver, cuMemcpyDtoDAsync_v2(to, from, bytes, self.handle)) })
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
    fn transfer(&self, bytes: usize, queue: impl FnOnce(&Functions) -> Result<()>) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let _context = self.device.enter()?;
        queue(self.device.driver())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is destroyed once; the driver lets its queued work finish.
        self.device.release(|driver| unsafe { call!(driver, cuStreamDestroy_v2(self.handle)) });
    }
}

impl Event {
    pub fn synchronize(&self) -> Result<()> {
        let _context = self.device.enter()?;
        // SAFETY: the event is alive.
        unsafe { call!(self.device.driver(), cuEventSynchronize(self.handle)) }
    }

    pub fn is_reached(&self) -> Result<bool> {
        let _context = self.device.enter()?;
        // SAFETY: the event is alive.
        match unsafe { call!(self.device.driver(), cuEventQuery(self.handle)) } {
            Err(Error::Call { status: CUDA_ERROR_NOT_READY, .. }) => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// Waits for this event, then gives the device's time from `start` to it. Both must be timed events.
    pub fn milliseconds_since(&self, start: &Event) -> Result<f32> {
        let _context = self.device.enter()?;
        self.synchronize()?;
        let mut milliseconds = 0.0;
        // SAFETY: the pointer is valid and both events are alive.
        unsafe { call!(self.device.driver(), cuEventElapsedTime(&mut milliseconds, start.handle, self.handle)) }?;
        Ok(milliseconds)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is destroyed once; the driver defers that while a stream needs it.
        self.device.release(|driver| unsafe { call!(driver, cuEventDestroy_v2(self.handle)) });
    }
}
