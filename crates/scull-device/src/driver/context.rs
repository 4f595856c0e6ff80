//! Making a GPU current for the length of a call, and putting the caller's back.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};

use crate::libraries::Loaded;
use crate::sys::Handle;
use crate::sys::driver::{Driver, Own};
use crate::{DeviceInfo, Result};

/// A GPU's primary context, which is the one PyTorch and the CUDA runtime use too. HIP has only a current device.
pub(crate) struct Context {
    pub driver: Arc<Loaded<Driver>>,
    pub device: i32,
    /// The driver takes a fifth of a second to make it, in which a model can be read and compiled.
    making: Mutex<Option<JoinHandle<Result<Handle>>>>,
    handle: OnceLock<Result<Handle>>,
    pub info: DeviceInfo,
}

fn retain(driver: &Driver, device: i32) -> Result<Handle> {
    let mut handle = Handle::NULL;
    if let Own::Cuda(cuda) = &driver.own {
        // SAFETY: the pointer is valid and the driver named this device.
        unsafe { call!(driver => cuda, cuDevicePrimaryCtxRetain(&mut handle, device)) }?;
    }
    Ok(handle)
}

impl Context {
    pub fn new(driver: Arc<Loaded<Driver>>, device: i32, info: DeviceInfo) -> Self {
        let shared = driver.clone();
        let making = thread::Builder::new().name("scull-open".into()).spawn(move || retain(&shared, device));
        Self { driver, device, making: Mutex::new(making.ok()), handle: OnceLock::new(), info }
    }

    /// Waits until it is made. Null under HIP.
    pub fn handle(&self) -> Result<Handle> {
        let made = || self.making.lock().unwrap_or_else(PoisonError::into_inner).take()?.join().ok();
        self.handle.get_or_init(|| made().unwrap_or_else(|| retain(&self.driver, self.device))).clone()
    }

    pub fn has_failed(&self) -> bool {
        self.handle.get().is_some_and(Result::is_err)
    }

    pub fn enter(&self) -> Result<ContextGuard<'_>> {
        let (driver, handle): (&Driver, _) = (&self.driver, self.handle()?);
        let (mut context, mut device) = (Handle::NULL, 0);
        // SAFETY: the pointers are valid, and the context is retained for as long as the guard borrows `self`.
        let switched = unsafe {
            match &driver.own {
                Own::Cuda(cuda) => {
                    call!(driver => cuda, cuCtxGetCurrent(&mut context))?;
                    (context != handle).then(|| call!(driver => cuda, cuCtxPushCurrent_v2(handle)))
                }
                Own::Hip(hip) => {
                    call!(driver, cuCtxGetDevice(&mut device))?;
                    (device != self.device).then(|| call!(driver => hip, hipSetDevice(self.device)))
                }
            }
        };
        Ok(ContextGuard { driver, previous: switched.transpose()?.map(|()| device), same_thread: PhantomData })
    }

    /// Releases an object from a `Drop`, where a failure can only be logged.
    pub fn release(&self, release: impl FnOnce(&Driver) -> Result<()>) {
        if let Err(error) = self.enter().and_then(|_context| release(&self.driver)) {
            tracing::debug!("a GPU object was not released: {error}");
        }
    }

    /// The free and total bytes of device memory.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let _context = self.enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: both pointers are valid.
        unsafe { call!(self.driver, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok((free, total))
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} ({})", self.info.ordinal, self.info.name)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let (Ok(_), Own::Cuda(cuda)) = (self.handle(), &self.driver.own) {
            // SAFETY: balances `retain`; every object made in the context held it and is gone.
            unsafe { (cuda.cuDevicePrimaryCtxRelease_v2)(self.device) };
        }
    }
}

/// Restores the caller's current context or device when dropped.
#[must_use = "the context is current only while the guard lives"]
pub struct ContextGuard<'a> {
    driver: &'a Driver,
    /// Set if there was a switch: HIP's device before it. CUDA keeps a stack of its own.
    previous: Option<i32>,
    same_thread: PhantomData<*const ()>,
}

impl Drop for ContextGuard<'_> {
    fn drop(&mut self) {
        let (Some(device), mut popped) = (self.previous, Handle::NULL) else { return };
        // SAFETY: undoes the switch in `enter`, on the same thread.
        unsafe {
            match &self.driver.own {
                Own::Cuda(cuda) => (cuda.cuCtxPopCurrent_v2)(&mut popped),
                Own::Hip(hip) => (hip.hipSetDevice)(device),
            }
        };
    }
}
