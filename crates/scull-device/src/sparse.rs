//! A sparse matrix times a dense one, through cuSPARSE.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use crate::error::narrow;
use crate::session::{Owned, Session};
use crate::sys::Handle;
use crate::sys::cublas::{CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F, CUDA_R_64F};
use crate::sys::cusparse::*;
use crate::{Device, Element, Error, Result, Stream};

handle_calls!(Functions, Cusparse, cusparseCreate, cusparseDestroy, cusparseGetStream, cusparseSetStream);

/// The one that suits row-major matrices.
const ALGORITHM: i32 = CUSPARSE_SPMM_CSR_ALG2;

/// `output[rows, columns] = sparse[rows, depth] dense[depth, columns]`, all of one element type. The dense
/// matrices have no gaps. The order of the sums may vary from run to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub element: Element,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    pub nonzeros: usize,
}

/// Device addresses. The sparse matrix is in CSR form, with i32 indices from zero that rise within a row.
#[derive(Clone, Copy, Debug)]
pub struct SparseOperands {
    pub row_offsets: u64,
    pub column_indices: u64,
    pub values: u64,
    pub dense: u64,
    pub output: u64,
}

/// cuSPARSE on one device. Clones share it.
#[derive(Clone)]
pub struct Sparse(Arc<Session<Functions>>);

/// A [`Product`] with its addresses.
pub struct SparsePlan {
    /// The sparse matrix, the dense one and the output.
    matrices: [Owned; 3],
    is_double: bool,
    workspace_bytes: usize,
    sparse: Sparse,
}

impl Product {
    fn describe(&self, library: &Functions, at: &SparseOperands) -> Result<[Owned; 3]> {
        if [self.rows, self.depth, self.columns, self.nonzeros].contains(&0) {
            return Err(Error::Invalid(format!("cuSPARSE cannot take an empty product: {self:?}")));
        }
        let size = |value| narrow::<i32>(value, "a size for cuSPARSE").map(i64::from);
        let [rows, depth, columns, nonzeros] = [self.rows, self.depth, self.columns, self.nonzeros].map(size);
        let (rows, depth, columns, nonzeros) = (rows?, depth?, columns?, nonzeros?);
        let stored = match self.element {
            Element::F16 => CUDA_R_16F,
            Element::Bf16 => CUDA_R_16BF,
            Element::Tf32 | Element::F32 => CUDA_R_32F,
            Element::F64 => CUDA_R_64F,
            Element::Byte => return Err(crate::Error::Invalid("a sparse product needs floats".into())),
        };
        let (offsets, indices, index, base) =
            (at.row_offsets, at.column_indices, CUSPARSE_INDEX_32I, CUSPARSE_INDEX_BASE_ZERO);
        // SAFETY: the pointer is valid, and the addresses are only recorded.
        let sparse = Owned::new(library.cusparseDestroySpMat, |handle| unsafe {
            call!(
                library,
                cusparseCreateCsr(
                    handle, rows, depth, nonzeros, offsets, indices, at.values, index, index, base, stored
                )
            )
        })?;
        let dense = |rows, address| {
            // SAFETY: as above.
            Owned::new(library.cusparseDestroyDnMat, |handle| unsafe {
                call!(library, cusparseCreateDnMat(handle, rows, columns, columns, address, stored, CUSPARSE_ORDER_ROW))
            })
        };
        Ok([sparse, dense(depth, at.dense)?, dense(rows, at.output)?])
    }
}

impl Sparse {
    pub fn new(device: &Device) -> Result<Self> {
        // SAFETY: nothing is borrowed.
        unsafe { Session::open(device, || device.libraries().cusparse(), None) }.map(Arc::new).map(Self)
    }

    /// Uses the caller's `cusparseHandle_t`, which is never destroyed and keeps its stream and pointer mode.
    ///
    /// # Safety
    /// The handle must belong to this device and to the process's cuSPARSE, outlive all clones and plans, and not
    /// be used by its owner during a call on them.
    pub unsafe fn borrow(device: &Device, raw: usize) -> Result<Self> {
        // SAFETY: passed on to the caller.
        unsafe { Session::open(device, || device.libraries().cusparse(), Some(raw)) }.map(Arc::new).map(Self)
    }

    pub fn plan(&self, product: &Product, operands: &SparseOperands) -> Result<SparsePlan> {
        let library = &self.0.library;
        let _context = self.0.device.enter()?;
        let (matrices, is_double) = (product.describe(library, operands)?, product.element == Element::F64);
        let plan = SparsePlan { matrices, is_double, workspace_bytes: 0, sparse: self.clone() };
        let (handle, mut workspace_bytes) = (self.0.lock(), 0);
        // SAFETY: the handle is locked, the descriptors are alive and the pointer is valid.
        plan.with_arguments(*handle, |[a, b, c], [one, zero], sums| unsafe {
            let plain = CUSPARSE_OPERATION_NON_TRANSPOSE;
            call!(
                library,
                cusparseSpMM_bufferSize(
                    *handle,
                    plain,
                    plain,
                    one,
                    a,
                    b,
                    zero,
                    c,
                    sums,
                    ALGORITHM,
                    &mut workspace_bytes
                )
            )
        })?;
        Ok(SparsePlan { workspace_bytes, ..plan })
    }
}

impl SparsePlan {
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// Queues the product. It allocates nothing and may be captured.
    ///
    /// # Safety
    /// The operands, and a workspace aligned to 256 bytes, must cover what the product describes until it has run.
    pub unsafe fn execute(&self, stream: &Stream, workspace: u64) -> Result<()> {
        let (session, plain) = (&self.sparse.0, CUSPARSE_OPERATION_NON_TRANSPOSE);
        session.on_stream(stream, |handle| {
            // SAFETY: the handle is locked and the descriptors are alive. The rest is the caller's.
            self.with_arguments(handle, |[a, b, c], [one, zero], sums| unsafe {
                call!(
                    session.library,
                    cusparseSpMM(handle, plain, plain, one, a, b, zero, c, sums, ALGORITHM, workspace)
                )
            })
        })
    }

    /// Calls `work` with the matrices, the two scales and the type of the sums, while the locked `handle` reads
    /// scales from the host.
    fn with_arguments(
        &self,
        handle: Handle,
        work: impl FnOnce([Handle; 3], [*const c_void; 2], i32) -> Result<()>,
    ) -> Result<()> {
        let (library, mut mode) = (&self.sparse.0.library, 0);
        let (wide, single) = ([1f64, 0.0], [1f32, 0.0]);
        let (scales, sums) = match self.is_double {
            true => (wide.each_ref().map(|scale| ptr::from_ref(scale).cast()), CUDA_R_64F),
            false => (single.each_ref().map(|scale| ptr::from_ref(scale).cast()), CUDA_R_32F),
        };
        // SAFETY: the handle is alive and locked, and the pointer is valid.
        unsafe {
            call!(library, cusparseGetPointerMode(handle, &mut mode))?;
            call!(library, cusparseSetPointerMode(handle, CUSPARSE_POINTER_MODE_HOST))?;
            let outcome = work(self.matrices.each_ref().map(|matrix| matrix.handle), scales, sums);
            outcome.and(call!(library, cusparseSetPointerMode(handle, mode)))
        }
    }
}
