//! `cusolverDn.h`. Matrices are device addresses.

use super::Handle;

constants! {
    CUBLAS_FILL_MODE_UPPER = 1,
}

functions! {
    fn cusolverGetProperty(i32, *mut i32) -> i32;
    fn cusolverDnCreate(*mut Handle) -> i32;
    fn cusolverDnDestroy(Handle) -> i32;
    fn cusolverDnGetStream(Handle, *mut Handle) -> i32;
    fn cusolverDnSetStream(Handle, Handle) -> i32;
    fn cusolverDnDgetrf_bufferSize(Handle, i32, i32, u64, i32, *mut i32) -> i32;
    fn cusolverDnDgetrf(Handle, i32, i32, u64, i32, u64, u64, u64) -> i32;
    fn cusolverDnDgetrs(Handle, i32, i32, i32, u64, i32, u64, u64, i32, u64) -> i32;
    fn cusolverDnDpotrf_bufferSize(Handle, i32, i32, u64, i32, *mut i32) -> i32;
    fn cusolverDnDpotrf(Handle, i32, i32, u64, i32, u64, i32, u64) -> i32;
}

/// By status. The library has no function that names one.
pub const STATUSES: [&str; 10] = [
    "CUSOLVER_STATUS_SUCCESS",
    "CUSOLVER_STATUS_NOT_INITIALIZED",
    "CUSOLVER_STATUS_ALLOC_FAILED",
    "CUSOLVER_STATUS_INVALID_VALUE",
    "CUSOLVER_STATUS_ARCH_MISMATCH",
    "CUSOLVER_STATUS_MAPPING_ERROR",
    "CUSOLVER_STATUS_EXECUTION_FAILED",
    "CUSOLVER_STATUS_INTERNAL_ERROR",
    "CUSOLVER_STATUS_MATRIX_TYPE_NOT_SUPPORTED",
    "CUSOLVER_STATUS_NOT_SUPPORTED",
];

impl Functions {
    pub fn describe(&self, status: i32) -> String {
        STATUSES.get(status as usize).copied().unwrap_or("unknown status").to_owned()
    }
}
