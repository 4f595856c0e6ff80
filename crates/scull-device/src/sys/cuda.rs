//! `cuda.h`, limited to what every driver since CUDA 12.0 exports.

use std::ffi::{c_char, c_void};
use std::ptr;

use super::{Handle, text};
use crate::TensorMap;

constants! {
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NO_DEVICE = 100,
    CUDA_ERROR_NOT_FOUND = 500,
    CUDA_ERROR_NOT_READY = 600,
    CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 1,
    CU_DEVICE_ATTRIBUTE_CLOCK_RATE = 13,
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
    CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE = 36,
    CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH = 37,
    CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE = 38,
    CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR = 39,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = 81,
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
    CU_STREAM_NON_BLOCKING = 1,
    CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1,
    CU_EVENT_DEFAULT = 0,
    CU_EVENT_DISABLE_TIMING = 2,
    CU_MEMHOSTALLOC_PORTABLE = 1,
    CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES = 3,
    CU_FUNC_ATTRIBUTE_NUM_REGS = 4,
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
    CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT = 9,
    CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4,
    CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
    CU_TENSOR_MAP_DATA_TYPE_FLOAT16 = 6,
    CU_TENSOR_MAP_DATA_TYPE_FLOAT32 = 7,
    CU_TENSOR_MAP_DATA_TYPE_FLOAT64 = 8,
    CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 = 9,
    CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 = 11,
    CU_TENSOR_MAP_INTERLEAVE_NONE = 0,
    CU_TENSOR_MAP_SWIZZLE_NONE = 0,
    CU_TENSOR_MAP_SWIZZLE_32B = 1,
    CU_TENSOR_MAP_SWIZZLE_64B = 2,
    CU_TENSOR_MAP_SWIZZLE_128B = 3,
    CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2,
    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0,
}

/// `CUlaunchAttribute`. The value is a 64-byte union, of which only members made of 32-bit integers are used.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct LaunchAttribute {
    pub id: i32,
    pub padding: u32,
    pub value: [u32; 16],
}

/// `CUlaunchConfig`.
#[repr(C)]
pub struct Launch {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: Handle,
    pub attributes: *mut LaunchAttribute,
    pub attribute_count: u32,
}

functions! {
    fn cuGetErrorName(i32, *mut *const c_char) -> i32;
    fn cuGetErrorString(i32, *mut *const c_char) -> i32;
    fn cuDriverGetVersion(*mut i32) -> i32;
    fn cuInit(u32) -> i32;
    fn cuDeviceGetCount(*mut i32) -> i32;
    fn cuDeviceGet(*mut i32, i32) -> i32;
    fn cuDeviceGetName(*mut c_char, i32, i32) -> i32;
    fn cuDeviceGetAttribute(*mut i32, i32, i32) -> i32;
    fn cuDeviceTotalMem_v2(*mut usize, i32) -> i32;
    fn cuDevicePrimaryCtxRetain(*mut Handle, i32) -> i32;
    fn cuDevicePrimaryCtxRelease_v2(i32) -> i32;
    fn cuCtxGetCurrent(*mut Handle) -> i32;
    fn cuCtxPushCurrent_v2(Handle) -> i32;
    fn cuCtxPopCurrent_v2(*mut Handle) -> i32;
    fn cuCtxGetStreamPriorityRange(*mut i32, *mut i32) -> i32;
    fn cuMemGetInfo_v2(*mut usize, *mut usize) -> i32;
    fn cuMemAlloc_v2(*mut u64, usize) -> i32;
    fn cuMemFree_v2(u64) -> i32;
    fn cuMemHostAlloc(*mut *mut c_void, usize, u32) -> i32;
    fn cuMemFreeHost(*mut c_void) -> i32;
    fn cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, Handle) -> i32;
    fn cuMemcpyDtoHAsync_v2(*mut c_void, u64, usize, Handle) -> i32;
    fn cuMemcpyDtoDAsync_v2(u64, u64, usize, Handle) -> i32;
    fn cuMemsetD8Async(u64, u8, usize, Handle) -> i32;
    fn cuStreamCreateWithPriority(*mut Handle, u32, i32) -> i32;
    fn cuStreamDestroy_v2(Handle) -> i32;
    fn cuStreamSynchronize(Handle) -> i32;
    fn cuStreamWaitEvent(Handle, Handle, u32) -> i32;
    fn cuStreamBeginCapture_v2(Handle, i32) -> i32;
    fn cuStreamEndCapture(Handle, *mut Handle) -> i32;
    fn cuEventCreate(*mut Handle, u32) -> i32;
    fn cuEventDestroy_v2(Handle) -> i32;
    fn cuEventRecord(Handle, Handle) -> i32;
    fn cuEventQuery(Handle) -> i32;
    fn cuEventSynchronize(Handle) -> i32;
    fn cuEventElapsedTime(*mut f32, Handle, Handle) -> i32;
    fn cuModuleLoadData(*mut Handle, *const c_void) -> i32;
    fn cuModuleUnload(Handle) -> i32;
    fn cuModuleGetFunction(*mut Handle, Handle, *const c_char) -> i32;
    fn cuFuncGetAttribute(*mut i32, i32, Handle) -> i32;
    fn cuFuncSetAttribute(Handle, i32, i32) -> i32;
    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(*mut i32, Handle, i32, usize) -> i32;
    fn cuLaunchKernelEx(*const Launch, Handle, *mut *mut c_void, *mut *mut c_void) -> i32;
    fn cuGraphInstantiateWithFlags(*mut Handle, Handle, u64) -> i32;
    fn cuGraphDestroy(Handle) -> i32;
    fn cuGraphExecDestroy(Handle) -> i32;
    fn cuGraphUpload(Handle, Handle) -> i32;
    fn cuGraphLaunch(Handle, Handle) -> i32;
    fn cuTensorMapEncodeTiled(
        *mut TensorMap, i32, u32, *mut c_void, *const u64, *const u64, *const u32, *const u32, i32, i32, i32, i32
    ) -> i32;
    fn cuTensorMapEncodeIm2col(
        *mut TensorMap, i32, u32, *mut c_void, *const u64, *const u64, *const i32, *const i32, u32, u32, *const u32,
        i32, i32, i32, i32
    ) -> i32;
}

impl Functions {
    pub fn describe(&self, status: i32) -> String {
        let (mut name, mut meaning) = (ptr::null(), ptr::null());
        // SAFETY: both calls store a static string, or null for a status they do not know.
        unsafe {
            (self.cuGetErrorName)(status, &mut name);
            (self.cuGetErrorString)(status, &mut meaning);
            format!("{} ({})", text(meaning), text(name))
        }
    }
}
