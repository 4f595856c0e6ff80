//! What `hip_runtime_api.h` of ROCm 6 and 7 does differently from `cuda.h`.
#![allow(non_upper_case_globals)]

use std::ffi::c_void;

use super::Handle;

constants! {
    hipDeviceAttributeClockRate = 5,
    hipDeviceAttributeConcurrentManagedAccess = 9,
    hipDeviceAttributeL2CacheSize = 19,
    hipDeviceAttributeComputeCapabilityMajor = 23,
    hipDeviceAttributeManagedMemory = 24,
    hipDeviceAttributeMaxBlockDimX = 26,
    hipDeviceAttributeMaxBlockDimY = 27,
    hipDeviceAttributeMaxBlockDimZ = 28,
    hipDeviceAttributeMaxGridDimX = 29,
    hipDeviceAttributeMaxGridDimY = 30,
    hipDeviceAttributeMaxGridDimZ = 31,
    hipDeviceAttributeMaxThreadsPerBlock = 56,
    hipDeviceAttributeMaxThreadsPerMultiProcessor = 57,
    hipDeviceAttributeMemoryBusWidth = 59,
    hipDeviceAttributeMemoryClockRate = 60,
    hipDeviceAttributeComputeCapabilityMinor = 61,
    hipDeviceAttributeMultiprocessorCount = 63,
    hipDeviceAttributeMaxSharedMemoryPerBlock = 74,
    hipDeviceAttributeWarpSize = 87,
    hipDeviceAttributeMaxSharedMemoryPerMultiprocessor = 10002,
    hipMemoryTypeHost = 1,
    hipMemoryTypeDevice = 2,
    hipMemoryTypeManaged = 3,
    hipMemcpyDefault = 4,
}

/// `hipDeviceProp_tR0600`, of which only `gcnArchName` is read.
#[repr(C, align(8))]
pub struct Properties {
    pub before: [u8; 1160],
    pub architecture: [u8; 256],
    pub after: [u8; 56],
}

/// `hipPointerAttribute_t`.
#[derive(Default)]
#[repr(C)]
pub struct PointerAttributes {
    pub kind: i32,
    pub device: i32,
    pub addresses: [u64; 2],
    pub is_managed: i32,
    pub flags: u32,
}

functions! {
    fn hipGetLastError() -> i32;
    fn hipSetDevice(i32) -> i32;
    fn hipGetDevicePropertiesR0600(*mut Properties, i32) -> i32;
    fn hipPointerGetAttributes(*mut PointerAttributes, *const c_void) -> i32;
    fn hipMemGetAddressRange(*mut u64, *mut usize, u64) -> i32;
    fn hipMemcpyAsync(u64, u64, usize, i32, Handle) -> i32;
    fn hipMemcpyPeerAsync(u64, i32, u64, i32, usize, Handle) -> i32;
    fn hipStreamGetDevice(Handle, *mut i32) -> i32;
    fn hipModuleLaunchKernel(
        Handle, u32, u32, u32, u32, u32, u32, u32, Handle, *mut *mut c_void, *mut *mut c_void
    ) -> i32;
}
