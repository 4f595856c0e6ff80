//! Convolution and attention through cuDNN 9's graph interface.
//!
//! Choosing is separate steps: describe the problem ([`Dnn::convolution`], [`Dnn::attention`]), list engine
//! configurations ([`OperationGraph::configs`]), filter them ([`Config::passes`]), build one ([`Config::build`]),
//! give it addresses ([`Plan::bind`]) and run it ([`Binding::execute`]). A listed configuration can still fail to
//! build or to run; the caller goes on to the next.

mod attention;
mod convolution;
mod descriptor;
mod engine;
mod graph;
mod plan;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use attention::Attention;
pub use convolution::Convolution;
pub use engine::{Config, EngineChoice, Filter, OperationGraph};
pub use graph::Layout;
pub use plan::{Binding, Operands, Plan};

use crate::driver::between_captures;
use crate::sys::Handle;
use crate::{Device, Result, Version};
use descriptor::Library;

/// cuDNN on one device. Clones share it.
///
/// It serves one thread at a time and building a plan can take a second, so a thread that must not wait should run
/// its plans through a `Dnn` on which nothing is being built.
#[derive(Clone)]
pub struct Dnn(Arc<Session>);

struct Session {
    device: Device,
    library: Library,
    handle: Mutex<Handle>,
}

impl Dnn {
    pub fn new(device: &Device) -> Result<Self> {
        let library = device.libraries().cudnn()?;
        let _context = device.enter()?;
        let mut handle = Handle::NULL;
        // SAFETY: the pointer is valid.
        unsafe { call!(library, cudnnCreate(&mut handle)) }?;
        Ok(Self(Arc::new(Session { device: device.clone(), library, handle: Mutex::new(handle) })))
    }

    pub fn version(&self) -> Version {
        self.0.library.version
    }

    pub fn convolution(&self, problem: &Convolution) -> Result<OperationGraph> {
        let _context = self.0.device.enter()?;
        OperationGraph::new(self, problem.describe(&self.0.library)?)
    }

    /// Needs cuDNN 9.13.1 and compute capability 8.0.
    pub fn attention(&self, problem: &Attention) -> Result<OperationGraph> {
        let _context = self.0.device.enter()?;
        OperationGraph::new(self, problem.describe(&self.0.library)?)
    }

    fn lock(&self) -> MutexGuard<'_, Handle> {
        self.0.handle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let handle = *self.handle.get_mut().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the handle is destroyed once, after every graph and plan made with it.
        self.device.release(|_| between_captures(|| unsafe { call!(self.library, cudnnDestroy(handle)) }));
    }
}
