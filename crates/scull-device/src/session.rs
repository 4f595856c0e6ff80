//! What the libraries' handles have in common: they are ours or the caller's, and each has a current stream.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::driver::between_captures;
use crate::sys::Handle;
use crate::{Component, Device, Error, Result, Stream};

/// The calls that every library has for its handle.
pub(crate) trait HandleCalls {
    const COMPONENT: Component;

    fn create(&self) -> Result<Handle>;

    /// # Safety
    /// `handle` must be alive, and is not afterwards.
    unsafe fn destroy(&self, handle: Handle) -> Result<()>;

    /// # Safety
    /// `handle` must be alive and used by no other thread.
    unsafe fn stream(&self, handle: Handle) -> Result<Handle>;

    /// # Safety
    /// As for `stream`.
    unsafe fn set_stream(&self, handle: Handle, stream: Handle) -> Result<()>;
}

macro_rules! handle_calls {
    ($table:ty, $component:ident, $create:ident, $destroy:ident, $get:ident, $set:ident) => {
        impl $crate::session::HandleCalls for $table {
            const COMPONENT: $crate::Component = $crate::Component::$component;

            fn create(&self) -> $crate::Result<$crate::sys::Handle> {
                let mut handle = $crate::sys::Handle::NULL;
                // SAFETY: the pointer is valid.
                unsafe { call!(self, $create(&mut handle)) }.map(|()| handle)
            }

            unsafe fn destroy(&self, handle: $crate::sys::Handle) -> $crate::Result<()> {
                // SAFETY: passed on to the caller.
                unsafe { call!(self, $destroy(handle)) }
            }

            unsafe fn stream(&self, handle: $crate::sys::Handle) -> $crate::Result<$crate::sys::Handle> {
                let mut stream = $crate::sys::Handle::NULL;
                // SAFETY: passed on to the caller.
                unsafe { call!(self, $get(handle, &mut stream)) }.map(|()| stream)
            }

            unsafe fn set_stream(
                &self,
                handle: $crate::sys::Handle,
                stream: $crate::sys::Handle,
            ) -> $crate::Result<()> {
                // SAFETY: passed on to the caller.
                unsafe { call!(self, $set(handle, stream)) }
            }
        }
    };
}

pub(crate) type Library<F> = std::sync::Arc<crate::libraries::Loaded<F>>;

/// A library's handle on one device. It serves one thread at a time.
pub(crate) struct Session<F: HandleCalls> {
    pub device: Device,
    pub library: Library<F>,
    handle: Mutex<Handle>,
    borrowed: bool,
}

impl<F: HandleCalls> Session<F> {
    /// Makes a handle, or takes the caller's.
    ///
    /// # Safety
    /// `borrowed` must be a handle of the library that `load` gives, made on this device, and outlive the session.
    pub unsafe fn open(
        device: &Device,
        load: impl FnOnce() -> Result<Library<F>>,
        borrowed: Option<usize>,
    ) -> Result<Self> {
        device.expect(F::COMPONENT)?;
        let library = load()?;
        let _context = device.enter()?;
        let handle = borrowed.map_or_else(|| library.create(), |raw| borrowed_handle(F::COMPONENT, raw))?;
        Ok(Self { device: device.clone(), library, handle: Mutex::new(handle), borrowed: borrowed.is_some() })
    }

    pub fn lock(&self) -> MutexGuard<'_, Handle> {
        self.handle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `work` with the handle locked and set to `stream`. The caller's handle gets its own stream back.
    pub fn on_stream(&self, stream: &Stream, work: impl FnOnce(Handle) -> Result<()>) -> Result<()> {
        let _context = self.device.enter()?;
        let handle = self.lock();
        // SAFETY: the handle is alive and locked.
        unsafe {
            let previous = self.borrowed.then(|| self.library.stream(*handle)).transpose()?;
            self.library.set_stream(*handle, stream.handle)?;
            work(*handle).and(previous.map_or(Ok(()), |previous| self.library.set_stream(*handle, previous)))
        }
    }
}

impl<F: HandleCalls> Drop for Session<F> {
    fn drop(&mut self) {
        if !self.borrowed {
            // SAFETY: the handle is destroyed once, after every plan made with it.
            self.device.release(|_| between_captures(|| unsafe { self.library.destroy(*self.lock()) }));
        }
    }
}

pub(crate) fn borrowed_handle(component: Component, raw: usize) -> Result<Handle> {
    match raw {
        0 => Err(Error::Invalid(format!("the handle given for {component} is null"))),
        _ => Ok(Handle::from_raw(raw)),
    }
}

/// An object of a library, with the function that destroys it.
pub(crate) struct Owned {
    pub handle: Handle,
    destroy: unsafe extern "C" fn(Handle) -> i32,
}

impl Owned {
    pub fn new(
        destroy: unsafe extern "C" fn(Handle) -> i32,
        create: impl FnOnce(&mut Handle) -> Result<()>,
    ) -> Result<Self> {
        let mut handle = Handle::NULL;
        create(&mut handle).map(|()| Self { handle, destroy })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the object is destroyed once, by its own kind's function, and libraries are never unloaded.
        unsafe { (self.destroy)(self.handle) };
    }
}
