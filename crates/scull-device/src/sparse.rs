//! A sparse matrix times a dense one, through cuSPARSE.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use crate::error::narrow;
use crate::session::{Owned, Session};
use crate::sys::Handle;
use crate::sys::cublas::{CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F, CUDA_R_64F};
use crate::sys::cusparse::*;
use crate::{Device, Element, Error, Result, Stream, Version};

handle_calls!(Functions, Cusparse, cusparseCreate, cusparseDestroy, cusparseGetStream, cusparseSetStream);

/// `output[rows, columns] = sparse[rows, depth] dense[depth, columns]`, all of one element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub element: Element,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    pub nonzeros: usize,
    /// `dense` is stored as `[columns, depth]` and `output` as `[columns, rows]`.
    pub transposed: bool,
    /// From one stored row to the next, in elements.
    pub dense_leading: usize,
    pub output_leading: usize,
    /// Every run gives the same bits. Only for f32 and f64.
    pub deterministic: bool,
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
    algorithm: i32,
    workspace_bytes: usize,
    sparse: Sparse,
}

impl Product {
    fn check(&self) -> Result<()> {
        let (dense_row, output_row) =
            if self.transposed { (self.depth, self.rows) } else { (self.columns, self.columns) };
        let problem = if [self.rows, self.depth, self.columns, self.nonzeros].contains(&0) {
            "it is empty"
        } else if self.dense_leading < dense_row || self.output_leading < output_row {
            "a leading dimension is shorter than its row"
        } else if self.deterministic && self.element.bytes() < 4 {
            "only f32 and f64 have a deterministic algorithm"
        } else {
            return Ok(());
        };
        Err(Error::Invalid(format!("cuSPARSE cannot take this product, as {problem}: {self:?}")))
    }

    fn describe(&self, library: &Functions, at: &SparseOperands) -> Result<[Owned; 3]> {
        self.check()?;
        let size = |value| narrow::<i32>(value, "a size for cuSPARSE").map(i64::from);
        let [rows, depth, columns, nonzeros] = [self.rows, self.depth, self.columns, self.nonzeros].map(size);
        let (rows, depth, columns, nonzeros) = (rows?, depth?, columns?, nonzeros?);
        let stored = match self.element {
            Element::F16 => CUDA_R_16F,
            Element::Bf16 => CUDA_R_16BF,
            Element::Tf32 | Element::F32 => CUDA_R_32F,
            Element::F64 => CUDA_R_64F,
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
        let order = if self.transposed { CUSPARSE_ORDER_COL } else { CUSPARSE_ORDER_ROW };
        let dense = |rows, leading, address| {
            let leading = size(leading)?;
            // SAFETY: as above.
            Owned::new(library.cusparseDestroyDnMat, |handle| unsafe {
                call!(library, cusparseCreateDnMat(handle, rows, columns, leading, address, stored, order))
            })
        };
        Ok([sparse, dense(depth, self.dense_leading, at.dense)?, dense(rows, self.output_leading, at.output)?])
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

    pub fn version(&self) -> Version {
        self.0.library.version
    }

    pub fn plan(&self, product: &Product, operands: &SparseOperands) -> Result<SparsePlan> {
        let library = &self.0.library;
        let _context = self.0.device.enter()?;
        let algorithm = match (product.deterministic, product.transposed) {
            (true, _) => CUSPARSE_SPMM_CSR_ALG3,
            (false, true) => CUSPARSE_SPMM_CSR_ALG1,
            (false, false) => CUSPARSE_SPMM_CSR_ALG2,
        };
        let (matrices, is_double) = (product.describe(library, operands)?, product.element == Element::F64);
        let plan = SparsePlan { matrices, is_double, algorithm, workspace_bytes: 0, sparse: self.clone() };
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
                    algorithm,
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
                    cusparseSpMM(handle, plain, plain, one, a, b, zero, c, sums, self.algorithm, workspace)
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
