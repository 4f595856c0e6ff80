// The AMD dialect: what intrinsics.cuh and CUDA's built-ins give a kernel, under hipRTC.
//
// A warp is 32 lanes everywhere, so a wavefront of 64 holds two, and no shuffle leaves its half. There are no
// asynchronous copies, clusters or overlapping launches, and no kernel that needs matrix instructions is chosen.
#ifdef __HIP__

// As under NVRTC, a function without attributes is device code.
#pragma clang force_cuda_host_device begin

#define DEVICE __device__ __forceinline__
// HIP's second bound counts wavefronts on a SIMD, not blocks on a multiprocessor.
#define KERNEL(threads, blocks) extern "C" __global__ __launch_bounds__(threads) void
#define GRID_CONSTANT

extern __shared__ __attribute__((aligned(16))) unsigned char shared_memory[];

#define __shfl_xor_sync(lanes, value, mask) __shfl_xor(value, mask, 32)
#define __syncwarp meet_warp
#define __fmul_rn unfused_product
#define __fadd_rn unfused_sum

// Lanes run in step, so only the order of their memory accesses must be kept.
DEVICE void meet_warp() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// HIP's own forms are plain operators, which the compiler may fuse into one rounding.
DEVICE float unfused_product(float a, float b) {
    float product = a * b;
    asm("" : "+v"(product));
    return product;
}

DEVICE float unfused_sum(float a, float b) {
    asm("" : "+v"(a), "+v"(b));
    return a + b;
}

DEVICE float quick_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float quick_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
DEVICE void await_inputs() {}
DEVICE void admit_next() {}
DEVICE void prefetch_to_l2(const void*, int) {}
// Hiding a pointer's origin would hide its address space too.
template <class T> DEVICE T* opaque(T* pointer) { return pointer; }
DEVICE int warp_uniform(int value) { return value; }

template <int BYTES> DEVICE void copy_async(int offset, const void* source, bool valid) {
    struct alignas(BYTES) Words {
        unsigned words[BYTES / 4];
    };
    Words words = {};
    if (valid) words = *(const Words*)source;
    *(Words*)(shared_memory + offset) = words;
}

DEVICE void commit_copies() {}
template <int PENDING> DEVICE void await_copies() {}

// A kernel that called one of these would fail to link.
__device__ void mma_f16(float*, const unsigned (&)[4], unsigned, unsigned);
__device__ void mma_bf16(float*, const unsigned (&)[4], unsigned, unsigned);
__device__ void mma_tf32(float*, const unsigned (&)[4], unsigned, unsigned);
__device__ void mma_e4m3(float*, const unsigned (&)[4], unsigned, unsigned);
__device__ unsigned floats_to_e4m3(float, float);
__device__ void mma_s8(int*, const unsigned (&)[4], unsigned, unsigned);
__device__ void mma_u8(int*, const unsigned (&)[4], unsigned, unsigned);

#endif
