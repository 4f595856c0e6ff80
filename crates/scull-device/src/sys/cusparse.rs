//! `cusparse.h`. Arrays are device addresses.

use std::ffi::{c_char, c_void};

use super::{Handle, text};

constants! {
    MAJOR_VERSION = 0,
    MINOR_VERSION = 1,
    PATCH_LEVEL = 2,
    CUSPARSE_POINTER_MODE_HOST = 0,
    CUSPARSE_OPERATION_NON_TRANSPOSE = 0,
    CUSPARSE_INDEX_BASE_ZERO = 0,
    CUSPARSE_INDEX_32I = 2,
    CUSPARSE_ORDER_ROW = 2,
    CUSPARSE_SPMM_CSR_ALG2 = 6,
}

functions! {
    fn cusparseGetErrorString(i32) -> *const c_char;
    fn cusparseGetProperty(i32, *mut i32) -> i32;
    fn cusparseCreate(*mut Handle) -> i32;
    fn cusparseDestroy(Handle) -> i32;
    fn cusparseGetStream(Handle, *mut Handle) -> i32;
    fn cusparseSetStream(Handle, Handle) -> i32;
    fn cusparseGetPointerMode(Handle, *mut i32) -> i32;
    fn cusparseSetPointerMode(Handle, i32) -> i32;
    fn cusparseCreateCsr(*mut Handle, i64, i64, i64, u64, u64, u64, i32, i32, i32, i32) -> i32;
    fn cusparseDestroySpMat(Handle) -> i32;
    fn cusparseCreateDnMat(*mut Handle, i64, i64, i64, u64, i32, i32) -> i32;
    fn cusparseDestroyDnMat(Handle) -> i32;
    fn cusparseSpMM_bufferSize(
        Handle, i32, i32, *const c_void, Handle, Handle, *const c_void, Handle, i32, i32, *mut usize
    ) -> i32;
    fn cusparseSpMM(Handle, i32, i32, *const c_void, Handle, Handle, *const c_void, Handle, i32, i32, u64) -> i32;
}

impl Functions {
    pub fn describe(&self, status: i32) -> String {
        // SAFETY: the call returns a static string for any status.
        unsafe { text((self.cusparseGetErrorString)(status)) }
    }
}
