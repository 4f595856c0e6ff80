//! `cuda.h`, limited to what every driver since CUDA 12.0 exports. The functions that HIP shares are in `driver`.

use std::ffi::c_void;

use super::Handle;
use crate::TensorMap;

constants! {
    CUDA_ERROR_INVALID_VALUE = 1,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NO_DEVICE = 100,
    CUDA_ERROR_INVALID_DEVICE = 101,
    CUDA_ERROR_INVALID_CONTEXT = 201,
    CUDA_ERROR_NOT_FOUND = 500,
    CUDA_ERROR_NOT_READY = 600,
    CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 1,
    CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X = 2,
    CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y = 3,
    CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z = 4,
    CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X = 5,
    CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y = 6,
    CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z = 7,
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK = 8,
    CU_DEVICE_ATTRIBUTE_WARP_SIZE = 10,
    CU_DEVICE_ATTRIBUTE_CLOCK_RATE = 13,
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
    CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE = 36,
    CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH = 37,
    CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE = 38,
    CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR = 39,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = 81,
    CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY = 83,
    CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS = 89,
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
    CU_DEVICE_ATTRIBUTE_MAX_PERSISTING_L2_CACHE_SIZE = 108,
    CU_DEVICE_ATTRIBUTE_MAX_ACCESS_POLICY_WINDOW_SIZE = 109,
    CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH = 120,
    CU_LIMIT_PERSISTING_L2_CACHE_SIZE = 6,
    CU_ACCESS_PROPERTY_NORMAL = 0,
    CU_ACCESS_PROPERTY_PERSISTING = 2,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
    CU_POINTER_ATTRIBUTE_IS_MANAGED = 8,
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11,
    CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12,
    CU_MEMORYTYPE_HOST = 1,
    CU_MEMORYTYPE_DEVICE = 2,
    CU_MEM_ATTACH_GLOBAL = 1,
    CU_STREAM_CAPTURE_STATUS_NONE = 0,
    CU_STREAM_NON_BLOCKING = 1,
    CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1,
    CU_EVENT_DEFAULT = 0,
    CU_EVENT_DISABLE_TIMING = 2,
    CU_MEMHOSTALLOC_PORTABLE = 1,
    CU_MEMHOSTREGISTER_PORTABLE = 1,
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
    CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT = 9,
    CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW = 1,
    CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4,
    CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
    CU_TENSOR_MAP_DATA_TYPE_UINT8 = 0,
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

/// `CUaccessPolicyWindow`, padded to the size of the union that holds it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Window {
    pub address: u64,
    pub bytes: usize,
    pub hit_ratio: f32,
    pub hit: i32,
    pub miss: i32,
    pub padding: [u32; 9],
}

/// `CUlaunchAttributeValue`.
#[derive(Clone, Copy)]
#[repr(C)]
pub union AttributeValue {
    pub words: [u32; 16],
    pub window: Window,
}

impl Default for AttributeValue {
    fn default() -> Self {
        Self { words: [0; _] }
    }
}

/// `CUlaunchAttribute`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct LaunchAttribute {
    pub id: i32,
    pub padding: u32,
    pub value: AttributeValue,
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

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
pub struct KernelNode {
    pub function: Handle,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub arguments: *mut *mut c_void,
    pub extra: *mut *mut c_void,
    pub kernel: Handle,
    pub context: Handle,
}

functions! {
    fn cuDevicePrimaryCtxRetain(*mut Handle, i32) -> i32;
    fn cuDevicePrimaryCtxRelease_v2(i32) -> i32;
    fn cuCtxGetCurrent(*mut Handle) -> i32;
    fn cuCtxPushCurrent_v2(Handle) -> i32;
    fn cuCtxPopCurrent_v2(*mut Handle) -> i32;
    fn cuCtxGetLimit(*mut usize, i32) -> i32;
    fn cuCtxSetLimit(i32, usize) -> i32;
    fn cuCtxResetPersistingL2Cache() -> i32;
    fn cuPointerGetAttributes(u32, *mut i32, *mut *mut c_void, u64) -> i32;
    fn cuMemcpyAsync(u64, u64, usize, Handle) -> i32;
    fn cuMemcpyPeerAsync(u64, Handle, u64, Handle, usize, Handle) -> i32;
    fn cuStreamGetCtx(Handle, *mut Handle) -> i32;
    fn cuFuncSetAttribute(Handle, i32, i32) -> i32;
    fn cuOccupancyMaxPotentialClusterSize(*mut i32, Handle, *const Launch) -> i32;
    fn cuLaunchKernelEx(*const Launch, Handle, *mut *mut c_void, *mut *mut c_void) -> i32;
    fn cuGraphGetNodes(Handle, *mut Handle, *mut usize) -> i32;
    fn cuGraphKernelNodeGetParams_v2(Handle, *mut KernelNode) -> i32;
    fn cuGraphExecKernelNodeSetParams_v2(Handle, Handle, *const KernelNode) -> i32;
    fn cuTensorMapEncodeTiled(
        *mut TensorMap, i32, u32, *mut c_void, *const u64, *const u64, *const u32, *const u32, i32, i32, i32, i32
    ) -> i32;
    fn cuTensorMapEncodeIm2col(
        *mut TensorMap, i32, u32, *mut c_void, *const u64, *const u64, *const i32, *const i32, u32, u32, *const u32,
        i32, i32, i32, i32
    ) -> i32;
}
