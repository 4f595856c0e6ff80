//! A GPU and its primary context.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use serde::Serialize;

use crate::libraries::Loaded;
use crate::sys::cuda::*;
use crate::sys::{Handle, buffer_text};
use crate::{Component, Error, Libraries, Result};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct DeviceInfo {
    pub ordinal: usize,
    pub name: String,
    pub compute_capability: (u32, u32),
    pub multiprocessors: u32,
    pub memory_bytes: usize,
    pub l2_bytes: u32,
    /// The most a block can have, after [`crate::Function::set_max_shared_bytes`].
    pub shared_bytes_per_block: u32,
    pub shared_bytes_per_multiprocessor: u32,
    pub threads_per_block: u32,
    pub threads_per_multiprocessor: u32,
    pub clock_khz: u32,
    pub memory_clock_khz: u32,
    pub memory_bus_bits: u32,
}

/// A GPU's primary context, which is the one PyTorch and the CUDA runtime use too. Clones share it.
#[derive(Clone)]
pub struct Device(Arc<Context>);

struct Context {
    libraries: Arc<Libraries>,
    driver: Arc<Loaded<Functions>>,
    device: i32,
    handle: Handle,
    info: DeviceInfo,
}

impl Device {
    /// The GPUs that the driver shows. No context is made.
    pub fn list(libraries: &Libraries) -> Result<Vec<DeviceInfo>> {
        let driver = libraries.driver()?;
        (0..count(&driver)?).map(|ordinal| Ok(identify(&driver, ordinal)?.1)).collect()
    }

    pub fn open(libraries: &Arc<Libraries>, ordinal: usize) -> Result<Self> {
        let driver = libraries.driver()?;
        let count = count(&driver)?;
        if ordinal >= count {
            return Err(Error::NoSuchDevice { ordinal, count });
        }
        let (device, info) = identify(&driver, ordinal)?;
        let mut handle = Handle::NULL;
        // SAFETY: the pointer is valid and the driver named this device.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut handle, device)) }?;
        Ok(Self(Arc::new(Context { libraries: libraries.clone(), driver, device, handle, info })))
    }

    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    pub fn libraries(&self) -> &Arc<Libraries> {
        &self.0.libraries
    }

    /// Makes the context current on this thread until the guard drops, then restores the caller's.
    ///
    /// Every call in this crate does so itself; a guard around many calls saves each of them the switch.
    pub fn enter(&self) -> Result<ContextGuard<'_>> {
        let driver = self.driver();
        let mut current = Handle::NULL;
        // SAFETY: the pointer is valid.
        unsafe { call!(driver, cuCtxGetCurrent(&mut current)) }?;
        let pushed = current != self.0.handle;
        if pushed {
            // SAFETY: the context is retained for as long as the guard borrows `self`.
            unsafe { call!(driver, cuCtxPushCurrent_v2(self.0.handle)) }?;
        }
        Ok(ContextGuard { driver, pushed, same_thread: PhantomData })
    }

    pub(crate) fn driver(&self) -> &Functions {
        &self.0.driver
    }

    /// Releases an object from a `Drop`, where a failure can only be logged.
    pub(crate) fn release(&self, release: impl FnOnce(&Functions) -> Result<()>) {
        if let Err(error) = self.enter().and_then(|_context| release(self.driver())) {
            tracing::debug!("a GPU object was not released: {error}");
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} ({})", self.info().ordinal, self.info().name)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: balances the retain in `open`; every object made in the context held a `Device` and is gone.
        unsafe { (self.driver.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}

#[must_use = "the context is current only while the guard lives"]
pub struct ContextGuard<'a> {
    driver: &'a Functions,
    pushed: bool,
    same_thread: PhantomData<*const ()>,
}

impl Drop for ContextGuard<'_> {
    fn drop(&mut self) {
        if self.pushed {
            let mut popped = Handle::NULL;
            // SAFETY: balances the push in `enter`, on the same thread.
            unsafe { (self.driver.cuCtxPopCurrent_v2)(&mut popped) };
        }
    }
}

/// Starts the driver, which is free after the first time, and counts its GPUs.
fn count(driver: &Functions) -> Result<usize> {
    // SAFETY: the flags must be zero, and are.
    match unsafe { call!(driver, cuInit(0)) } {
        Ok(()) => {}
        Err(Error::Call { status: CUDA_ERROR_NO_DEVICE, .. }) => return Ok(0),
        Err(error) => {
            let reason = format!("{error}; check that `nvidia-smi` works");
            return Err(Error::Unavailable { component: Component::Driver, reason });
        }
    }
    let mut count = 0;
    // SAFETY: the pointer is valid.
    unsafe { call!(driver, cuDeviceGetCount(&mut count)) }?;
    Ok(count as usize)
}

fn identify(driver: &Functions, ordinal: usize) -> Result<(i32, DeviceInfo)> {
    let (mut device, mut memory_bytes, mut name) = (0, 0, [0u8; 256]);
    // SAFETY: the pointers are valid, and the name's length is passed with it.
    unsafe {
        call!(driver, cuDeviceGet(&mut device, ordinal as i32))?;
        call!(driver, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
        call!(driver, cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
    }
    let attribute = |which| {
        let mut value = 0;
        // SAFETY: the pointer is valid.
        unsafe { call!(driver, cuDeviceGetAttribute(&mut value, which, device)) }.map(|()| value as u32)
    };
    let info = DeviceInfo {
        ordinal,
        name: buffer_text(&name),
        compute_capability: (
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ),
        multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        memory_bytes,
        l2_bytes: attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
        shared_bytes_per_block: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        shared_bytes_per_multiprocessor: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?,
        threads_per_block: attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
        threads_per_multiprocessor: attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?,
        clock_khz: attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?,
        memory_clock_khz: attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?,
        memory_bus_bits: attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?,
    };
    Ok((device, info))
}
