//! The arrays and strings that are handed to C, and the functions that release them.

use std::ffi::{CString, c_char};
use std::ptr;

use scull::TensorInfo;

use crate::call::c_string;
use crate::types::{PD_DataType, code_of};

#[repr(C)]
pub struct PD_OneDimArrayInt32 {
    pub size: usize,
    pub data: *mut i32,
}

#[repr(C)]
pub struct PD_OneDimArrayInt64 {
    pub size: usize,
    pub data: *mut i64,
}

#[repr(C)]
pub struct PD_OneDimArraySize {
    pub size: usize,
    pub data: *mut usize,
}

#[repr(C)]
pub struct PD_OneDimArrayCstr {
    pub size: usize,
    pub data: *mut *mut c_char,
}

/// `size` counts the terminating zero. An empty string has a size of 0 and no data.
#[repr(C)]
pub struct PD_Cstr {
    pub size: usize,
    pub data: *mut c_char,
}

#[repr(C)]
pub struct PD_TwoDimArraySize {
    pub size: usize,
    pub data: *mut *mut PD_OneDimArraySize,
}

#[repr(C)]
pub struct PD_IOInfo {
    pub name: *mut PD_Cstr,
    /// -1 for an axis that varies.
    pub shape: *mut PD_OneDimArrayInt64,
    pub dtype: PD_DataType,
}

#[repr(C)]
pub struct PD_IOInfos {
    pub size: usize,
    pub io_info: *mut *mut PD_IOInfo,
}

fn give<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// # Safety
/// `pointer` is null, or comes from [`give`] and is not used again.
unsafe fn take<T>(pointer: *mut T) -> Option<T> {
    // SAFETY: the caller's contract.
    (!pointer.is_null()).then(|| *unsafe { Box::from_raw(pointer) })
}

/// The size and the data of an array. As in Paddle, an empty one has no data.
fn give_items<T>(items: Vec<T>) -> (usize, *mut T) {
    (items.len(), if items.is_empty() { ptr::null_mut() } else { Box::into_raw(items.into_boxed_slice()).cast() })
}

/// # Safety
/// The arguments come from [`give_items`] and are not used again.
unsafe fn take_items<T>(size: usize, data: *mut T) -> Vec<T> {
    // SAFETY: the caller's contract.
    if data.is_null() { Vec::new() } else { unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(data, size)) }.into() }
}

pub fn shape(sizes: Vec<i32>) -> *mut PD_OneDimArrayInt32 {
    let (size, data) = give_items(sizes);
    give(PD_OneDimArrayInt32 { size, data })
}

pub fn string(text: &str) -> *mut PD_Cstr {
    let bytes = if text.is_empty() { Vec::new() } else { c_string(text).into_bytes_with_nul() };
    let (size, data) = give_items(bytes.into_iter().map(|byte| byte as c_char).collect());
    give(PD_Cstr { size, data })
}

pub fn names(tensors: &[TensorInfo]) -> *mut PD_OneDimArrayCstr {
    let (size, data) = give_items(tensors.iter().map(|tensor| c_string(&tensor.name).into_raw()).collect());
    give(PD_OneDimArrayCstr { size, data })
}

pub fn lod(levels: &[Vec<usize>]) -> *mut PD_TwoDimArraySize {
    let level = |offsets: &Vec<usize>| {
        let (size, data) = give_items(offsets.clone());
        give(PD_OneDimArraySize { size, data })
    };
    let (size, data) = give_items(levels.iter().map(level).collect());
    give(PD_TwoDimArraySize { size, data })
}

pub fn infos(tensors: &[TensorInfo]) -> *mut PD_IOInfos {
    let info = |tensor: &TensorInfo| {
        let (size, data) = give_items(tensor.shape.iter().map(|size| size.map_or(-1, |size| size as i64)).collect());
        let shape = give(PD_OneDimArrayInt64 { size, data });
        give(PD_IOInfo { name: string(&tensor.name), shape, dtype: code_of(tensor.dtype) })
    };
    let (size, io_info) = give_items(tensors.iter().map(info).collect());
    give(PD_IOInfos { size, io_info })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PD_OneDimArrayInt32Destroy(array: *mut PD_OneDimArrayInt32) {
    // SAFETY: C hands back, once and unchanged, what this module gave it.
    drop(unsafe { take(array).map(|array| take_items(array.size, array.data)) });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PD_OneDimArrayInt64Destroy(array: *mut PD_OneDimArrayInt64) {
    // SAFETY: C hands back, once and unchanged, what this module gave it.
    drop(unsafe { take(array).map(|array| take_items(array.size, array.data)) });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PD_OneDimArraySizeDestroy(array: *mut PD_OneDimArraySize) {
    // SAFETY: C hands back, once and unchanged, what this module gave it.
    drop(unsafe { take(array).map(|array| take_items(array.size, array.data)) });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PD_CstrDestroy(array: *mut PD_Cstr) {
    // SAFETY: C hands back, once and unchanged, what this module gave it.
    drop(unsafe { take(array).map(|array| take_items(array.size, array.data)) });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PD_OneDimArrayCstrDestroy(array: *mut PD_OneDimArrayCstr) {
    // SAFETY: C hands back, once and unchanged, what this module gave it.
    unsafe {
        for name in take(array).into_iter().flat_map(|array| take_items(array.size, array.data)) {
            drop(CString::from_raw(name));
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PD_TwoDimArraySizeDestroy(array: *mut PD_TwoDimArraySize) {
    // SAFETY: C hands back, once and unchanged, what this module gave it.
    unsafe {
        for level in take(array).into_iter().flat_map(|array| take_items(array.size, array.data)) {
            PD_OneDimArraySizeDestroy(level);
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PD_IOInfosDestroy(array: *mut PD_IOInfos) {
    // SAFETY: C hands back, once and unchanged, what this module gave it.
    unsafe {
        for info in take(array).into_iter().flat_map(|array| take_items(array.size, array.io_info)) {
            PD_IOInfoDestroy(info);
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PD_IOInfoDestroy(info: *mut PD_IOInfo) {
    // SAFETY: C hands back, once and unchanged, what this module gave it.
    unsafe {
        if let Some(info) = take(info) {
            PD_CstrDestroy(info.name);
            PD_OneDimArrayInt64Destroy(info.shape);
        }
    }
}
