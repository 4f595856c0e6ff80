//! The CPU as tasks see it.

use std::sync::Arc;

use scull_threads::Pool;

use crate::kernels::Kernels;
use crate::kernels::digits::DigitKernels;
use crate::kernels::int8::IntegerKernels;
use crate::kernels::matrix_unit::MatrixKernels;
use crate::system::memory::Guard;

/// What every executable and runner of one backend shares.
pub(crate) struct Machine {
    pub kernels: &'static Kernels,
    pub integers: &'static IntegerKernels,
    /// Set if the precision is bf16.
    pub matrix_unit: Option<&'static MatrixKernels>,
    /// For f32, if the CPU has such a unit.
    pub digits: Option<&'static DigitKernels>,
    pub pool: Arc<Pool>,
    /// One core's second-level cache.
    pub cache_bytes: usize,
    pub guard: Option<Guard>,
}
