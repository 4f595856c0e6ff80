//! Convolution and attention through cuDNN 9's graph interface.
//!
//! Choosing is separate steps: describe the problem ([`Dnn::convolution`], [`Dnn::attention`]), list engine
//! configurations ([`OperationGraph::configs`]), build one ([`Config::build`]),
//! give it addresses ([`Plan::bind`]) and run it ([`Binding::execute`]). A listed configuration can still fail to
//! build or to run; the caller goes on to the next.

mod attention;
mod convolution;
mod descriptor;
mod engine;
mod graph;
mod plan;

use std::sync::{Arc, MutexGuard};

pub use attention::Attention;
pub use convolution::Convolution;
pub use engine::{Config, EngineChoice, OperationGraph};
pub use graph::Layout;
pub use plan::{Binding, Operands, Plan};

use crate::session::Session;
use crate::sys::Handle;
use crate::sys::cudnn::Functions;
use crate::{Device, Result};

handle_calls!(Functions, Cudnn, cudnnCreate, cudnnDestroy, cudnnGetStream, cudnnSetStream);

/// cuDNN on one device. Clones share it.
///
/// It serves one thread at a time and building a plan can take a second, so a thread that must not wait should run
/// its plans through a `Dnn` on which nothing is being built.
#[derive(Clone)]
pub struct Dnn(Arc<Session<Functions>>);

impl Dnn {
    pub fn new(device: &Device) -> Result<Self> {
        // SAFETY: nothing is borrowed.
        unsafe { Session::open(device, || device.libraries().cudnn(), None) }.map(Arc::new).map(Self)
    }

    /// Uses the caller's `cudnnHandle_t`, which is never destroyed and keeps its stream.
    ///
    /// # Safety
    /// The handle must belong to this device and to the process's cuDNN, outlive all clones and plans, and not be
    /// used by its owner during a call on them.
    pub unsafe fn borrow(device: &Device, raw: usize) -> Result<Self> {
        // SAFETY: passed on to the caller.
        unsafe { Session::open(device, || device.libraries().cudnn(), Some(raw)) }.map(Arc::new).map(Self)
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
        self.0.lock()
    }
}
