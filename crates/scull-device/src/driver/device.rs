//! An open GPU.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::cache::SetAsides;
use super::context::Context;
use super::info::identify;
use super::pool::Pool;
use super::{ContextGuard, DeviceInfo, between_captures};
use crate::sys::cuda::{self, *};
use crate::sys::driver::{Driver, Own};
use crate::{Component, Error, Libraries, Result};

/// A GPU with its context and memory pool. All who open it through one [`Libraries`] share them.
#[derive(Clone)]
pub struct Device(pub(super) Arc<Shared>);

pub(super) struct Shared {
    libraries: Arc<Libraries>,
    pub context: Arc<Context>,
    pub pool: Pool,
    pub set_asides: Mutex<SetAsides>,
}

/// The devices that are open. It keeps none alive.
#[derive(Default)]
pub(crate) struct Opened(Mutex<Vec<Weak<Shared>>>);

impl Device {
    /// The GPUs that the driver shows. No context is made.
    pub fn list(libraries: &Libraries) -> Result<Vec<DeviceInfo>> {
        list(&*libraries.driver()?)
    }

    pub fn count(libraries: &Libraries) -> Result<usize> {
        count(&*libraries.driver()?)
    }

    /// The GPU that is current on this thread, if any.
    pub fn current(libraries: &Libraries) -> Result<Option<usize>> {
        let driver = libraries.driver()?;
        if count(&driver)? == 0 {
            return Ok(None);
        }
        let mut device = 0;
        // SAFETY: the pointer is valid.
        let status = unsafe { (driver.cuCtxGetDevice)(&mut device) };
        Ok(driver.succeeded("cuCtxGetDevice", status, CUDA_ERROR_INVALID_CONTEXT)?.then_some(device as usize))
    }

    pub fn open(libraries: &Arc<Libraries>, ordinal: usize) -> Result<Self> {
        let device = Self::start_opening(libraries, ordinal)?;
        device.0.context.handle().map(|_| device)
    }

    /// As [`Self::open`], but the first call that needs the context waits for it, and fails if there is none.
    pub fn start_opening(libraries: &Arc<Libraries>, ordinal: usize) -> Result<Self> {
        let mut opened = libraries.opened.0.lock().unwrap_or_else(PoisonError::into_inner);
        opened.retain(|device| device.strong_count() > 0);
        let is_wanted = |open: &Arc<Shared>| open.context.info.ordinal == ordinal && !open.context.has_failed();
        if let Some(open) = opened.iter().filter_map(Weak::upgrade).find(is_wanted) {
            return Ok(Self(open));
        }
        let driver = libraries.driver()?;
        let count = count(&driver)?;
        if ordinal >= count {
            return Err(Error::NoSuchDevice { ordinal, count }.noted());
        }
        let (device, info) = identify(&driver, ordinal)?;
        let context = Arc::new(Context::new(driver, device, info));
        tracing::info!("opened {context:?}, {}", context.info.architecture);
        let pool = Pool::new(context.clone());
        let shared = Arc::new(Shared { libraries: libraries.clone(), context, pool, set_asides: Mutex::default() });
        opened.push(Arc::downgrade(&shared));
        Ok(Self(shared))
    }

    pub fn info(&self) -> &DeviceInfo {
        &self.0.context.info
    }

    pub fn libraries(&self) -> &Arc<Libraries> {
        &self.0.libraries
    }

    /// Makes this GPU current on this thread until the guard drops, then restores the caller's.
    ///
    /// Every call in this crate does so itself; a guard around many calls saves each of them the switch.
    pub fn enter(&self) -> Result<ContextGuard<'_>> {
        self.0.context.enter()
    }

    /// Waits for all work on the device, the caller's too.
    pub fn synchronize(&self) -> Result<()> {
        let _context = self.enter()?;
        // SAFETY: the call takes no arguments.
        between_captures(|| unsafe { call!(self.driver(), cuCtxSynchronize()) })
    }

    /// The least and the greatest priority of a stream. Greater priorities are lower numbers.
    pub fn priority_range(&self) -> Result<(i32, i32)> {
        let _context = self.enter()?;
        let (mut least, mut greatest) = (0, 0);
        // SAFETY: both pointers are valid.
        unsafe { call!(self.driver(), cuCtxGetStreamPriorityRange(&mut least, &mut greatest)) }?;
        Ok((least, greatest))
    }

    pub(crate) fn driver(&self) -> &Driver {
        &self.0.context.driver
    }

    /// CUDA's own functions, or an error that says `feature` needs them.
    pub(crate) fn cuda(&self, feature: &str) -> Result<&cuda::Functions> {
        match &self.driver().own {
            Own::Cuda(cuda) => Ok(cuda),
            Own::Hip(_) => Err(Error::Invalid(format!("{feature} needs an NVIDIA GPU, which {self:?} is not"))),
        }
    }

    /// Refuses a library of the other vendor before it is loaded.
    pub(crate) fn expect(&self, component: Component) -> Result<()> {
        match component.vendor() == self.info().vendor {
            true => Ok(()),
            false => Err(Error::Unavailable { component, reason: format!("it does not run on {self:?}") }),
        }
    }

    /// Releases an object from a `Drop`, where a failure can only be logged.
    pub(crate) fn release(&self, release: impl FnOnce(&Driver) -> Result<()>) {
        self.0.context.release(release);
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.context.fmt(f)
    }
}

pub(crate) fn list(driver: &Driver) -> Result<Vec<DeviceInfo>> {
    (0..count(driver)?).map(|ordinal| Ok(identify(driver, ordinal)?.1)).collect()
}

/// Starts the driver, which is free after the first time, and counts its GPUs.
pub(crate) fn count(driver: &Driver) -> Result<usize> {
    let (component, tool, none) = match driver.own {
        Own::Cuda(_) => (Component::Driver, "nvidia-smi", [CUDA_ERROR_NO_DEVICE; 2]),
        Own::Hip(_) => (Component::Hip, "rocminfo", [CUDA_ERROR_NO_DEVICE, CUDA_ERROR_INVALID_DEVICE]),
    };
    // SAFETY: the flags must be zero, and are.
    let status = unsafe { (driver.cuInit)(0) };
    let started = driver.succeeded("cuInit", status, none[usize::from(status == none[1])]);
    let broken = |error| Error::Unavailable { component, reason: format!("{error}; check that `{tool}` works") };
    let mut count = 0;
    if started.map_err(broken)? {
        // SAFETY: the pointer is valid.
        let status = unsafe { (driver.cuDeviceGetCount)(&mut count) };
        driver.succeeded("cuDeviceGetCount", status, CUDA_ERROR_NO_DEVICE)?;
    }
    Ok(count as usize)
}
