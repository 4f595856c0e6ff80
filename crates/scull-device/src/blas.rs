//! Matrix products through cuBLASLt.
//!
//! Problems are row-major and cuBLASLt's epilogues need column-major, so it is given `Dᵀ = Bᵀ Aᵀ`: the same memory,
//! with the two factors swapped.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::driver::between_captures;
use crate::error::narrow;
use crate::libraries::Loaded;
use crate::session::{Owned, borrowed_handle};
use crate::sys::Handle;
use crate::sys::cublas::*;
use crate::{Component, Device, Element, Error, Result, Stream};

/// `output[m, n] = a[m, k] b[n, k]ᵀ + residual[m, n] + bias[n]`, all of one element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matmul {
    pub element: Element,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// From one row to the next, in elements.
    pub a_stride: usize,
    pub b_stride: usize,
    pub output_stride: usize,
    pub residual_stride: Option<usize>,
    pub bias: bool,
    /// A power of two, in bytes, that divides every operand's address.
    pub alignment: usize,
}

impl Matmul {
    /// A product of dense matrices at 16-byte aligned addresses, with no epilogue.
    pub fn dense(element: Element, m: usize, n: usize, k: usize) -> Self {
        let (a_stride, b_stride, output_stride, residual_stride) = (k, k, n, None);
        Self { element, m, n, k, a_stride, b_stride, output_stride, residual_stride, bias: false, alignment: 16 }
    }

    /// Each matrix's stride, rows and columns, in the order cuBLASLt takes them.
    fn matrices(&self) -> [(usize, usize, usize); 4] {
        let Self { m, n, k, a_stride, b_stride, output_stride, .. } = *self;
        [
            (b_stride, n, k),
            (a_stride, m, k),
            (self.residual_stride.unwrap_or(output_stride), m, n),
            (output_stride, m, n),
        ]
    }

    fn check(&self) -> Result<()> {
        let problem = if [self.m, self.n, self.k].contains(&0) {
            "it is empty"
        } else if self.matrices().iter().any(|(stride, _, columns)| stride < columns) {
            "a stride is shorter than its row"
        } else if !self.alignment.is_power_of_two() || self.alignment < self.element.bytes() {
            "the alignment is not a power of two that holds an element"
        } else {
            return Ok(());
        };
        Err(Error::Invalid(format!("cuBLASLt cannot take this matmul, as {problem}: {self:?}")))
    }

    /// The alignment of every row of a matrix, up to the 256 bytes that cuBLASLt asks about.
    fn alignment_of(&self, stride: usize) -> u32 {
        1 << (stride.wrapping_mul(self.element.bytes()) | self.alignment | 256).trailing_zeros()
    }

    fn epilogue(&self) -> i32 {
        if self.bias { CUBLASLT_EPILOGUE_BIAS } else { CUBLASLT_EPILOGUE_DEFAULT }
    }
}

/// The addresses for one run. Those of operands that the problem lacks are ignored.
#[derive(Clone, Copy, Debug)]
pub struct MatmulOperands {
    pub a: u64,
    pub b: u64,
    pub output: u64,
    /// May be `output` itself.
    pub residual: u64,
    pub bias: u64,
    /// Aligned to 256 bytes, with room for [`Algorithm::workspace_bytes`].
    pub workspace: u64,
}

/// One way to run a [`MatmulPlan`]. It sums in full precision and gives the same bits on every run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Algorithm {
    data: AlgorithmData,
    workspace_bytes: usize,
}

impl Algorithm {
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// Text for [`MatmulPlan::restore`], valid for the same problem, GPU model and library version.
    pub fn identity(&self) -> String {
        self.data.map(|word| format!("{word:x}")).join(".")
    }
}

/// Sets an attribute to a value, which must have the type that the header gives for it.
macro_rules! set {
    ($library:expr, $setter:ident, $object:expr, $attribute:expr, $value:expr) => {{
        let (handle, attribute, value) = ($object.handle, $attribute, $value);
        // SAFETY: the object is alive, and the library checks the value's size and copies it.
        unsafe { call!($library, $setter(handle, attribute, ptr::from_ref(&value).cast(), size_of_val(&value))) }
    }};
}

/// cuBLASLt on one device. Clones share it, and any number of threads may use it.
#[derive(Clone)]
pub struct Blas(Arc<Session>);

struct Session {
    device: Device,
    library: Arc<Loaded<Functions>>,
    handle: Handle,
    borrowed: bool,
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.borrowed {
            return;
        }
        // SAFETY: the handle is destroyed once, after its last plan.
        self.device.release(|_| between_captures(|| unsafe { call!(self.library, cublasLtDestroy(self.handle)) }));
    }
}

impl Blas {
    pub fn new(device: &Device) -> Result<Self> {
        device.expect(Component::CublasLt)?;
        let library = device.libraries().cublas()?;
        let _context = device.enter()?;
        let mut handle = Handle::NULL;
        // SAFETY: the pointer is valid.
        unsafe { call!(library, cublasLtCreate(&mut handle)) }?;
        Ok(Self(Arc::new(Session { device: device.clone(), library, handle, borrowed: false })))
    }

    /// Uses the caller's `cublasLtHandle_t`, or `cublasHandle_t`, which holds one. It is never destroyed, and since
    /// the stream and all modes are arguments of each call, never changed.
    ///
    /// # Safety
    /// The handle must belong to this device and to the process's cuBLAS, and outlive all clones and plans.
    pub unsafe fn borrow(device: &Device, raw: usize) -> Result<Self> {
        device.expect(Component::CublasLt)?;
        let (library, handle) = (device.libraries().cublas()?, borrowed_handle(Component::CublasLt, raw)?);
        Ok(Self(Arc::new(Session { device: device.clone(), library, handle, borrowed: true })))
    }

    pub fn plan(&self, problem: &Matmul) -> Result<MatmulPlan> {
        let (operation, layouts) = describe(&self.0.library, problem)?;
        Ok(MatmulPlan { problem: *problem, operation: Mutex::new(operation), layouts, session: self.0.clone() })
    }
}

/// The library's descriptors of the operation and of its four matrices.
fn describe(library: &Functions, problem: &Matmul) -> Result<(Owned, [Owned; 4])> {
    problem.check()?;
    let (stored, compute, scale) = match problem.element {
        Element::F16 => (CUDA_R_16F, CUBLAS_COMPUTE_32F, CUDA_R_32F),
        Element::Bf16 => (CUDA_R_16BF, CUBLAS_COMPUTE_32F, CUDA_R_32F),
        Element::Tf32 => (CUDA_R_32F, CUBLAS_COMPUTE_32F_FAST_TF32, CUDA_R_32F),
        Element::F32 => (CUDA_R_32F, CUBLAS_COMPUTE_32F, CUDA_R_32F),
        Element::F64 => (CUDA_R_64F, CUBLAS_COMPUTE_64F, CUDA_R_64F),
        Element::Byte => return Err(crate::Error::Invalid("a library's product needs floats".into())),
    };
    // SAFETY: the pointer is valid.
    let operation = Owned::new(library.cublasLtMatmulDescDestroy, |handle| unsafe {
        call!(library, cublasLtMatmulDescCreate(handle, compute, scale))
    })?;
    for (attribute, value) in [
        (CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T),
        (CUBLASLT_MATMUL_DESC_TRANSB, CUBLAS_OP_N),
        (CUBLASLT_MATMUL_DESC_EPILOGUE, problem.epilogue()),
    ] {
        set!(library, cublasLtMatmulDescSetAttribute, operation, attribute, value)?;
    }

    let [first, second, residual, output] = problem.matrices().map(|(stride, rows, columns)| {
        let stride: i64 = narrow(stride, "a matrix's stride")?;
        // SAFETY: the pointer is valid.
        Owned::new(library.cublasLtMatrixLayoutDestroy, |handle| unsafe {
            call!(library, cublasLtMatrixLayoutCreate(handle, stored, columns as u64, rows as u64, stride))
        })
    });
    Ok((operation, [first?, second?, residual?, output?]))
}

fn preference(library: &Functions, problem: &Matmul, workspace_limit: usize) -> Result<Owned> {
    // SAFETY: the pointer is valid.
    let preference = Owned::new(library.cublasLtMatmulPreferenceDestroy, |handle| unsafe {
        call!(library, cublasLtMatmulPreferenceCreate(handle))
    })?;
    let limit = workspace_limit as u64;
    set!(library, cublasLtMatmulPreferenceSetAttribute, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, limit)?;
    let [first, second, residual, output] = problem.matrices().map(|(stride, ..)| problem.alignment_of(stride));
    for (attribute, value) in [
        // The other schemes for a split K round partial sums to the output's type.
        (CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, first),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, second),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, residual),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, output),
    ] {
        set!(library, cublasLtMatmulPreferenceSetAttribute, preference, attribute, value)?;
    }
    Ok(preference)
}

/// A [`Matmul`] described to the library, for any addresses.
pub struct MatmulPlan {
    problem: Matmul,
    /// Locked because the bias's address is one of its attributes.
    operation: Mutex<Owned>,
    layouts: [Owned; 4],
    session: Arc<Session>,
}

impl MatmulPlan {
    /// Up to `count` algorithms within the workspace limit, best guess first. None means the problem is unsupported.
    pub fn algorithms(&self, workspace_limit: usize, count: usize) -> Result<Vec<Algorithm>> {
        /// More than the heuristics ever offer.
        const MOST: usize = 256;
        let Session { device, library, handle, .. } = &*self.session;
        let _context = device.enter()?;
        let preference = preference(library, &self.problem, workspace_limit)?;
        let operation = self.operation_for_choosing()?;
        let [a, b, c, d] = self.layout_handles();
        let mut results = vec![HeuristicResult::default(); count.clamp(1, MOST)];
        let (room, list, mut found) = (results.len() as i32, results.as_mut_ptr(), 0);
        // SAFETY: all descriptors are alive, and the list has room for the number asked for.
        match unsafe {
            let (operation, wishes) = (operation.handle, preference.handle);
            call!(
                library,
                cublasLtMatmulAlgoGetHeuristic(*handle, operation, a, b, c, d, wishes, room, list, &mut found)
            )
        } {
            Err(Error::Call { status: CUBLAS_STATUS_NOT_SUPPORTED, .. }) => return Ok(Vec::new()),
            result => result?,
        }
        results.truncate(count.min(found as usize));
        results.retain(|result| result.status == 0 && result.workspace_bytes <= workspace_limit);
        Ok(results.iter().map(|r| Algorithm { data: r.algorithm, workspace_bytes: r.workspace_bytes }).collect())
    }

    /// The algorithm with a stored [`Algorithm::identity`], if the library accepts it for this problem.
    pub fn restore(&self, identity: &str) -> Result<Algorithm> {
        let words: Option<Vec<_>> = identity.split('.').map(|word| u64::from_str_radix(word, 16).ok()).collect();
        let data: AlgorithmData = words
            .and_then(|words| words.try_into().ok())
            .ok_or_else(|| Error::Invalid(format!("{identity:?} does not name a cuBLASLt algorithm")))?;
        let Session { device, library, handle, .. } = &*self.session;
        let _context = device.enter()?;
        let operation = self.operation_for_choosing()?;
        let [a, b, c, d] = self.layout_handles();
        let mut result = HeuristicResult::default();
        // SAFETY: all descriptors are alive and both pointers are valid.
        unsafe { call!(library, cublasLtMatmulAlgoCheck(*handle, operation.handle, a, b, c, d, &data, &mut result)) }?;
        Ok(Algorithm { data, workspace_bytes: result.workspace_bytes })
    }

    /// Queues the product. It allocates nothing and may be captured.
    ///
    /// # Safety
    /// `algorithm` must come from a plan for this problem. Each operand must cover what the problem describes, at
    /// its alignment, until the product has run; nothing else may use the workspace meanwhile.
    pub unsafe fn execute(&self, stream: &Stream, algorithm: &Algorithm, operands: &MatmulOperands) -> Result<()> {
        let Session { device, library, handle, .. } = &*self.session;
        let _context = device.enter()?;
        let operation = self.operation_with_bias(operands.bias)?;
        let (beta, residual) =
            if self.problem.residual_stride.is_some() { (1.0, operands.residual) } else { (0.0, operands.output) };
        let (wide, single) = ([1.0, beta], [1.0, beta as f32]);
        let [alpha, beta]: [*const c_void; 2] = match self.problem.element {
            Element::F64 => wide.each_ref().map(|scale| ptr::from_ref(scale).cast()),
            _ => single.each_ref().map(|scale| ptr::from_ref(scale).cast()),
        };
        let workspace = if algorithm.workspace_bytes == 0 { 0 } else { operands.workspace };
        let [a, b, c, d] = self.layout_handles();
        // SAFETY: the descriptors are alive and the scales have the descriptor's type. The rest is the caller's.
        unsafe {
            call!(
                library,
                cublasLtMatmul(
                    *handle,
                    operation.handle,
                    alpha,
                    operands.b as *const c_void,
                    a,
                    operands.a as *const c_void,
                    b,
                    beta,
                    residual as *const c_void,
                    c,
                    operands.output as *mut c_void,
                    d,
                    &algorithm.data,
                    workspace as *mut c_void,
                    algorithm.workspace_bytes,
                    stream.handle,
                )
            )
        }
    }

    fn layout_handles(&self) -> [Handle; 4] {
        self.layouts.each_ref().map(|layout| layout.handle)
    }

    /// Choosing reads only the alignment of the bias's address, so it gets the worst address that a run may bring.
    fn operation_for_choosing(&self) -> Result<MutexGuard<'_, Owned>> {
        self.operation_with_bias(self.problem.alignment as u64)
    }

    fn operation_with_bias(&self, address: u64) -> Result<MutexGuard<'_, Owned>> {
        let operation = self.operation.lock().unwrap_or_else(PoisonError::into_inner);
        if self.problem.bias {
            let library = &self.session.library;
            set!(library, cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, address)?;
        }
        Ok(operation)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Libraries;

    #[test]
    fn impossible_problems_are_refused_with_the_reason() {
        let good = Matmul::dense(Element::F32, 3, 5, 7);
        good.check().unwrap();
        for (problem, reason) in [
            (Matmul { k: 0, ..good }, "empty"),
            (Matmul { b_stride: 6, ..good }, "a stride"),
            (Matmul { alignment: 24, ..good }, "the alignment"),
            (Matmul { alignment: 2, ..good }, "the alignment"),
        ] {
            assert!(problem.check().unwrap_err().to_string().contains(reason), "{problem:?}");
        }
    }

    #[test]
    fn odd_strides_lower_the_declared_alignment() {
        let problem = Matmul { alignment: 1024, ..Matmul::dense(Element::F16, 1, 1, 1) };
        assert_eq!(problem.alignment_of(512), 256);
        assert_eq!(problem.alignment_of(12), 8);
    }

    #[test]
    #[ignore = "needs cuBLASLt"]
    fn the_library_accepts_the_size_of_every_attribute() {
        let library = Libraries::shared().cublas().unwrap();
        for element in [Element::F16, Element::Bf16, Element::Tf32, Element::F32, Element::F64] {
            let problem = Matmul { bias: true, ..Matmul::dense(element, 3, 5, 7) };
            let (operation, _) = describe(&library, &problem).unwrap();
            preference(&library, &problem, 1 << 20).unwrap();
            let pointer = CUBLASLT_MATMUL_DESC_BIAS_POINTER;
            set!(library, cublasLtMatmulDescSetAttribute, operation, pointer, 16u64).unwrap();
            assert!(set!(library, cublasLtMatmulDescSetAttribute, operation, pointer, 16u32).is_err());
        }
    }
}
