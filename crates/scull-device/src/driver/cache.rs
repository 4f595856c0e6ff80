//! Keeping one range of addresses in L2, on NVIDIA GPUs of compute capability 8.0 and later.
//!
//! The context sets part of L2 aside, which is the caller's setting too and so is put back. Each launch names the
//! window of addresses that may stay there; a capture keeps it on the kernel's node, and no stream is changed.

use std::sync::PoisonError;

use super::between_captures;
use crate::sys::cuda::*;
use crate::{Device, Error, Result};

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
