//! Building a configuration into a plan, and running it.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::descriptor::{Descriptor, Value};
use super::graph::Role;
use super::{Config, OperationGraph};
use crate::sys::cudnn::*;
use crate::{Error, Result, Stream};

/// The device addresses for one run. Those of operands that the problem lacks are ignored.
#[derive(Clone, Copy, Debug)]
pub enum Operands {
    Convolution { input: u64, weights: u64, residual: u64, bias: u64, output: u64 },
    Attention { query: u64, key: u64, value: u64, mask: u64, output: u64, scale: f32 },
}

/// A built configuration, for any addresses. Clones share it.
#[derive(Clone)]
pub struct Plan(Arc<Built>);

struct Built {
    /// Dropped by hand, to unload its kernels while the context is current.
    descriptor: ManuallyDrop<Descriptor>,
    workspace_bytes: usize,
    graph: OperationGraph,
}

/// A number that cuDNN reads from the host at each run, with the alignment its tensor declares.
#[repr(align(16))]
struct HostScalar(f32);

static HIDDEN: HostScalar = HostScalar(f32::NEG_INFINITY);

/// A plan with its addresses.
pub struct Binding {
    addresses: Descriptor,
    _scale: Box<HostScalar>,
    plan: Plan,
}

impl Config {
    /// Fails if the configuration is less precise than the problem's element, or needs more workspace than the limit.
    pub fn build(&self, workspace_limit: usize) -> Result<Plan> {
        let refused = |reason| Error::Invalid(format!("cuDNN engine {} is ruled out: {reason}", self.choice()));
        if let Some(reason) = self.refusal(workspace_limit) {
            return Err(refused(reason));
        }
        let dnn = &self.graph.dnn;
        let _context = dnn.0.device.enter()?;
        let handle = dnn.lock();
        let attributes = [
            (CUDNN_ATTR_EXECUTION_PLAN_HANDLE, Value::Session(*handle)),
            (CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, Value::Child(&self.descriptor)),
        ];
        let descriptor = Descriptor::new(&dnn.0.library, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &attributes)?;
        let workspace = usize::try_from(descriptor.integer(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)?).ok();
        let workspace_bytes = workspace
            .filter(|&bytes| bytes <= workspace_limit)
            .ok_or_else(|| refused("its workspace is over the limit"))?;
        Ok(Plan(Arc::new(Built {
            descriptor: ManuallyDrop::new(descriptor),
            workspace_bytes,
            graph: self.graph.clone(),
        })))
    }
}

impl Drop for Built {
    fn drop(&mut self) {
        let _context = self.graph.dnn.0.device.enter();
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.descriptor) };
    }
}

impl Plan {
    pub fn workspace_bytes(&self) -> usize {
        self.0.workspace_bytes
    }

    /// `workspace` must be aligned to 256 bytes and have room for [`Plan::workspace_bytes`].
    pub fn bind(&self, operands: &Operands, workspace: u64) -> Result<Binding> {
        let OperationGraph { roles, dnn, .. } = &self.0.graph;
        let scale = Box::new(HostScalar(match *operands {
            Operands::Attention { scale, .. } => scale,
            Operands::Convolution { .. } => 1.0,
        }));
        let address = |&role: &Role| match (role, *operands) {
            (Role::Input, Operands::Convolution { input: address, .. })
            | (Role::Weights, Operands::Convolution { weights: address, .. })
            | (Role::Residual, Operands::Convolution { residual: address, .. })
            | (Role::Bias, Operands::Convolution { bias: address, .. })
            | (Role::Query, Operands::Attention { query: address, .. })
            | (Role::Key, Operands::Attention { key: address, .. })
            | (Role::Mask, Operands::Attention { mask: address, .. })
            | (Role::Value, Operands::Attention { value: address, .. })
            | (
                Role::Output,
                Operands::Convolution { output: address, .. } | Operands::Attention { output: address, .. },
            ) if address != 0 => Ok(address),
            (Role::Scale, Operands::Attention { .. }) => Ok((&raw const scale.0).expose_provenance() as u64),
            (Role::Hidden, _) => Ok((&raw const HIDDEN.0).expose_provenance() as u64),
            _ => Err(Error::Invalid(format!("a cuDNN plan needs its {role:?}, which {operands:?} lacks"))),
        };
        let addresses = roles.iter().map(address).collect::<Result<Vec<_>>>()?;
        let ids: Vec<_> = roles.iter().map(|&role| role as i64).collect();
        let attributes = [
            (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Value::Integers(&ids)),
            (CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, Value::Addresses(&addresses)),
            (CUDNN_ATTR_VARIANT_PACK_WORKSPACE, Value::Addresses(&[workspace])),
        ];
        let addresses = Descriptor::new(&dnn.0.library, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &attributes)?;
        Ok(Binding { addresses, _scale: scale, plan: self.clone() })
    }
}

impl Binding {
    /// Queues the plan. After one ordinary run it may be captured.
    ///
    /// # Safety
    /// Each bound address must cover what the problem describes, at its alignment, and this binding must stay
    /// alive, until the plan has run. Nothing else may use the workspace meanwhile.
    pub unsafe fn execute(&self, stream: &Stream) -> Result<()> {
        let Built { descriptor, graph, .. } = &*self.plan.0;
        let session = &graph.dnn.0;
        // SAFETY: the handle is locked and all objects are alive. The addresses are the caller's concern.
        session.on_stream(stream, |handle| unsafe {
            call!(session.library, cudnnBackendExecute(handle, descriptor.handle(), self.addresses.handle()))
        })
    }
}
