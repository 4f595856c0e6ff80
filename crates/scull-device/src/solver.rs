//! Solve and Cholesky in f64 through cuSOLVER, one matrix of a batch after another.
//!
//! Problems are row-major and cuSOLVER is column-major, so it sees each matrix transposed.

use std::sync::Arc;

use crate::error::narrow;
use crate::session::Session;
use crate::sys::Handle;
use crate::sys::cublas::CUBLAS_OP_T;
use crate::sys::cusolver::*;
use crate::{Device, Result, Stream};

handle_calls!(Functions, Cusolver, cusolverDnCreate, cusolverDnDestroy, cusolverDnGetStream, cusolverDnSetStream);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// Solves `A X = B` with partial pivoting. The results hold `Bᵀ` before and `Xᵀ` after: `[batch, columns, order]`.
    Solve { columns: usize },
    /// Replaces the lower triangle of each matrix by its factor, and neither reads nor writes the rest.
    Cholesky,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub operation: Operation,
    pub batch: usize,
    pub order: usize,
}

/// The addresses for one run, all of dense arrays.
#[derive(Clone, Copy, Debug)]
pub struct SolverOperands {
    /// `[batch, order, order]`, overwritten by their factors.
    pub matrices: u64,
    /// Ignored by Cholesky.
    pub results: u64,
    /// Gets an i32 for each matrix, which is not zero if it is singular or not positive definite.
    pub status: u64,
    /// Aligned to 256 bytes, with room for [`SolverPlan::workspace_bytes`].
    pub workspace: u64,
}

/// cuSOLVER on one device. Clones share it.
#[derive(Clone)]
pub struct Solver(Arc<Session<Functions>>);

/// The lower triangle of a row-major matrix is the upper one of its transpose.
const TRIANGLE: i32 = CUBLAS_FILL_MODE_UPPER;

impl Solver {
    pub fn new(device: &Device) -> Result<Self> {
        // SAFETY: nothing is borrowed.
        unsafe { Session::open(device, || device.libraries().cusolver(), None) }.map(Arc::new).map(Self)
    }

    /// Uses the caller's `cusolverDnHandle_t`, which is never destroyed and keeps its stream.
    ///
    /// # Safety
    /// The handle must belong to this device and to the process's cuSOLVER, outlive all clones and plans, and not
    /// be used by its owner during a call on them.
    pub unsafe fn borrow(device: &Device, raw: usize) -> Result<Self> {
        // SAFETY: passed on to the caller.
        unsafe { Session::open(device, || device.libraries().cusolver(), Some(raw)) }.map(Arc::new).map(Self)
    }

    pub fn plan(&self, problem: &Problem) -> Result<SolverPlan> {
        let Problem { operation, order, .. } = *problem;
        let columns = if let Operation::Solve { columns } = operation { columns } else { order };
        // These functions index with 32 bits.
        narrow::<i32>(order.saturating_mul(order.max(columns)), "a matrix for cuSOLVER")?;
        let (library, n, mut elements) = (&self.0.library, order as i32, 0);
        if order > 0 {
            let _context = self.0.device.enter()?;
            let handle = self.0.lock();
            // SAFETY: the handle is locked, and no matrix is read to size the workspace.
            unsafe {
                match operation {
                    Operation::Cholesky => {
                        call!(library, cusolverDnDpotrf_bufferSize(*handle, TRIANGLE, n, 0, n, &mut elements))
                    }
                    Operation::Solve { .. } => {
                        call!(library, cusolverDnDgetrf_bufferSize(*handle, n, n, 0, n, &mut elements))
                    }
                }
            }?;
        }
        Ok(SolverPlan { solver: self.clone(), problem: *problem, columns, scratch_elements: elements })
    }
}

/// A [`Problem`] for any addresses.
#[derive(Clone)]
pub struct SolverPlan {
    solver: Solver,
    problem: Problem,
    columns: usize,
    scratch_elements: i32,
}

impl SolverPlan {
    /// The workspace holds the pivots, a status that the second step writes and nobody reads, and then scratch.
    fn scratch_offset(&self) -> usize {
        (size_of::<i32>() * (self.problem.order + 1)).next_multiple_of(256)
    }

    pub fn workspace_bytes(&self) -> usize {
        self.scratch_offset() + self.scratch_elements as usize * size_of::<f64>()
    }

    /// Queues the work. It must not be captured, since cuSOLVER may allocate.
    ///
    /// # Safety
    /// Each operand must cover what the problem describes until the work has run, and none may overlap another.
    pub unsafe fn execute(&self, stream: &Stream, operands: &SolverOperands) -> Result<()> {
        let Problem { batch, order, .. } = self.problem;
        // SAFETY: passed on to the caller.
        unsafe { stream.fill(operands.status, 0, batch * size_of::<i32>()) }?;
        if order == 0 {
            return Ok(());
        }
        self.solver.0.on_stream(stream, |handle| {
            (0..batch).try_for_each(|item| {
                let after = |elements: usize| (item * elements * size_of::<f64>()) as u64;
                let one = SolverOperands {
                    matrices: operands.matrices + after(order * order),
                    results: operands.results + after(order * self.columns),
                    status: operands.status + (item * size_of::<i32>()) as u64,
                    workspace: operands.workspace,
                };
                // SAFETY: the handle is locked, and the rest is passed on to the caller.
                unsafe { self.execute_one(handle, &one) }
            })
        })
    }

    /// # Safety
    /// As for [`SolverPlan::execute`], for one matrix and a handle that is set to the stream.
    unsafe fn execute_one(&self, handle: Handle, operands: &SolverOperands) -> Result<()> {
        let Problem { operation, order, .. } = self.problem;
        let SolverOperands { matrices: a, results: b, status, workspace: pivots } = *operands;
        let (library, n, columns) = (&self.solver.0.library, order as i32, self.columns as i32);
        let (spare, scratch) = (pivots + (order * size_of::<i32>()) as u64, pivots + self.scratch_offset() as u64);
        // SAFETY: passed on to the caller.
        unsafe {
            if operation == Operation::Cholesky {
                return call!(
                    library,
                    cusolverDnDpotrf(handle, TRIANGLE, n, a, n, scratch, self.scratch_elements, status)
                );
            }
            call!(library, cusolverDnDgetrf(handle, n, n, a, n, scratch, pivots, status))?;
            if columns == 0 {
                return Ok(());
            }
            call!(library, cusolverDnDgetrs(handle, CUBLAS_OP_T, n, columns, a, n, pivots, b, n, spare))
        }
    }
}
