//! `nvrtc.h`.

use std::ffi::c_char;

use super::{Handle, text};

functions! {
    fn nvrtcGetErrorString(i32) -> *const c_char;
    fn nvrtcVersion(*mut i32, *mut i32) -> i32;
    fn nvrtcCreateProgram(
        *mut Handle, *const c_char, *const c_char, i32, *const *const c_char, *const *const c_char
    ) -> i32;
    fn nvrtcDestroyProgram(*mut Handle) -> i32;
    fn nvrtcCompileProgram(Handle, i32, *const *const c_char) -> i32;
    fn nvrtcGetProgramLogSize(Handle, *mut usize) -> i32;
    fn nvrtcGetProgramLog(Handle, *mut c_char) -> i32;
    fn nvrtcGetCUBINSize(Handle, *mut usize) -> i32;
    fn nvrtcGetCUBIN(Handle, *mut c_char) -> i32;
}

impl Functions {
    pub fn describe(&self, status: i32) -> String {
        // SAFETY: the call returns a static string for any status.
        unsafe { text((self.nvrtcGetErrorString)(status)) }
    }
}
