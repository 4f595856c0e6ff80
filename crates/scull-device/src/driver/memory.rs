//! Device memory and page-locked host memory.

use std::ops::{Deref, DerefMut};
use std::{ptr, slice};

use crate::sys::cuda::*;
use crate::{Device, Error, Result};

/// Uninitialised device memory, aligned to 256 bytes. Dropping it may wait for the whole device, so it must not
/// happen on a thread that is capturing.
#[derive(Debug)]
pub struct DeviceBuffer {
    device: Device,
    address: u64,
    bytes: usize,
}

/// Page-locked host memory, which copies reach without the host waiting. It starts zeroed, and is aligned for any element.
#[derive(Debug)]
pub struct PinnedBuffer {
    device: Device,
    start: *mut u8,
    bytes: usize,
}

// SAFETY: the buffer owns its memory as a `Box<[u8]>` would.
unsafe impl Send for PinnedBuffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for PinnedBuffer {}

impl Device {
    /// The free and total bytes of device memory.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let _context = self.enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: both pointers are valid.
        unsafe { call!(self.driver(), cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok((free, total))
    }

    pub fn alloc(&self, bytes: usize) -> Result<DeviceBuffer> {
        let _context = self.enter()?;
        let mut address = 0;
        // SAFETY: the pointer is valid. The driver refuses a size of zero.
        match unsafe { call!(self.driver(), cuMemAlloc_v2(&mut address, bytes.max(1))) } {
            Ok(()) => Ok(DeviceBuffer { device: self.clone(), address, bytes }),
            Err(Error::Call { status: CUDA_ERROR_OUT_OF_MEMORY, .. }) => {
                let (free, total) = self.memory()?;
                Err(Error::OutOfMemory { ordinal: self.info().ordinal, requested: bytes, free, total })
            }
            Err(error) => Err(error),
        }
    }

    pub fn alloc_pinned(&self, bytes: usize) -> Result<PinnedBuffer> {
        let _context = self.enter()?;
        let mut start = ptr::null_mut();
        let flags = CU_MEMHOSTALLOC_PORTABLE as u32;
        // SAFETY: the pointer is valid.
        match unsafe { call!(self.driver(), cuMemHostAlloc(&mut start, bytes.max(1), flags)) } {
            Err(Error::Call { status: CUDA_ERROR_OUT_OF_MEMORY, .. }) => {
                return Err(Error::OutOfPinnedMemory { requested: bytes });
            }
            result => result?,
        }
        let start = start.cast::<u8>();
        // SAFETY: the allocation has at least `bytes` bytes.
        unsafe { start.write_bytes(0, bytes) };
        Ok(PinnedBuffer { device: self.clone(), start, bytes })
    }
}

impl DeviceBuffer {
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        // SAFETY: the address came from `cuMemAlloc` and is freed once.
        self.device.release(|driver| unsafe { call!(driver, cuMemFree_v2(self.address)) });
    }
}

impl Deref for PinnedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the memory is owned, initialised and `bytes` long.
        unsafe { slice::from_raw_parts(self.start, self.bytes) }
    }
}

impl DerefMut for PinnedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.start, self.bytes) }
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `cuMemHostAlloc` and is freed once.
        self.device.release(|driver| unsafe { call!(driver, cuMemFreeHost(self.start.cast())) });
    }
}
