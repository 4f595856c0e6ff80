// Every line of inline PTX that the kernels share. hip.cuh and the host emulator each replace this file,
// with the help of portable.cuh.
#if !defined(SCULL_EMULATED) && !defined(__HIP__)

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, blocks) extern "C" __global__ __launch_bounds__(threads, blocks) void
// Only tensor maps need it, and cards before Volta do not have it.
#if __CUDA_ARCH__ >= 700
#define GRID_CONSTANT __grid_constant__
#else
#define GRID_CONSTANT
#endif

extern __shared__ __align__(1024) unsigned char shared_memory[];

DEVICE float half_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Both pair conversions put `low` in the low sixteen bits.
DEVICE unsigned floats_to_halves(float low, float high) {
    unsigned pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
    asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(pair)
        : "f"(low), "f"(high));
#endif
    return pair;
}

DEVICE unsigned floats_to_bfloats(float low, float high) {
#if __CUDA_ARCH__ >= 800
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    auto narrow = [](float value) {
        const unsigned bits = __float_as_uint(value);
        return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    };
    return narrow(low) | narrow(high) << 16;
#endif
}

// Saturates. Needs compute capability 8.9, as does `mma_e4m3`.
DEVICE unsigned floats_to_e4m3(float low, float high) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE unsigned low_bytes(unsigned a, unsigned b, unsigned c, unsigned d) {
    return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
}

// `word` with its lowest byte replaced by byte `index` of `bytes`.
DEVICE unsigned with_low_byte(unsigned word, unsigned bytes, int index) { return __byte_perm(bytes, word, 0x7650 + index); }

constexpr bool PACKS_BYTES = __CUDA_ARCH__ >= 860;

// Rounds, with ties to even, and saturates to unsigned bytes. NaN gives 0. Each two take one instruction.
// Keep to whole quads: the assembler of CUDA 13.0 can crash on a lone value that is packed under a constant.
DEVICE unsigned floats_to_bytes(const float (&values)[4]) {
    unsigned quad;
#if __CUDA_ARCH__ >= 860
    asm("{ .reg .s32 a, b, c, d; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;"
        "cvt.pack.sat.u8.s32.b32 c, d, c, 0; cvt.pack.sat.u8.s32.b32 %0, b, a, c; }"
        : "=r"(quad)
        : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
#else
    auto level = [&](int i) { return __float_as_uint(fminf(fmaxf(values[i], 0), 255) + 0x1p23f); };
    quad = low_bytes(level(0), level(1), level(2), level(3));
#endif
    return quad;
}

// The larger of each unsigned half.
DEVICE unsigned larger_halves(unsigned a, unsigned b) { return __vmaxu2(a, b); }

// Unlike fmaxf and fminf, these pass NaN on.
DEVICE float strict_max(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a > b || a != a ? a : b;
#endif
}

DEVICE float strict_min(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a < b || a != a ? a : b;
#endif
}

DEVICE float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float quick_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// A kernel may start before the previous one has finished. Until it has called this it may read constants only, and
// write nothing. The next kernel is let in afterwards, so that at most two share the chip.
DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// In place of `await_inputs`, if the kernel shares no data with the one before it. It must then call that before it ends, so
// that the next need wait only for this one.
DEVICE void admit_next() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Hides how a pointer was computed, or the compiler would redo that sum in 64 bits at every use.
template <class T> DEVICE T* opaque(T* pointer) {
    asm("" : "+l"(pointer));
    return pointer;
}

// Tells the compiler that the whole warp has this value.
DEVICE int warp_uniform(int value) { return __shfl_sync(0xffffffffu, value, 0); }

DEVICE bool warp_any(bool holds) { return __any_sync(0xffffffffu, holds); }

// Both are multiples of 16.
DEVICE void prefetch_to_l2(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// The rest serves kernels that work on tiles. The others are spared the time to parse it.
#if TILED

// Shared memory is addressed by byte offsets from the start of the block's dynamic allocation.
DEVICE unsigned shared_address(int offset) { return (unsigned)__cvta_generic_to_shared(shared_memory) + offset; }

// Copies BYTES (4, 8 or 16) to shared memory, or zeros when `valid` is false, in which case `source` is not read.
template <int BYTES> DEVICE void copy_async(int offset, const void* source, bool valid) {
#if __CUDA_ARCH__ >= 800
    if constexpr (BYTES == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(offset)), "l"(source),
                     "r"(valid ? 16 : 0)
                     : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(offset)), "l"(source),
                     "n"(BYTES), "r"(valid ? BYTES : 0)
                     : "memory");
    }
#else
    struct alignas(BYTES) Words {
        unsigned words[BYTES / 4];
    };
    *(Words*)(shared_memory + offset) = valid ? *(const Words*)source : Words{};
#endif
}

DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING> DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// Four 8x8 matrices of 16-bit items; lane i gives the address of row i % 8 of matrix i / 8.
DEVICE void load_matrices(unsigned (&r)[4], int offset) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(offset))
                 : "memory");
}

DEVICE void load_matrices_transposed(unsigned (&r)[4], int offset) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(offset))
                 : "memory");
}

// d[16 x 8] += a[16 x 32 bytes] * b[8 x 32 bytes], by one warp.
#define DEFINE_MMA(name, Sum, in, form)                                                                 \
    DEVICE void name(Sum* d, const unsigned(&a)[4], unsigned b0, unsigned b1) {                         \
        asm("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
            : in(d[0]), in(d[1]), in(d[2]), in(d[3])                                                    \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                            \
    }
DEFINE_MMA(mma_bf16, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
DEFINE_MMA(mma_e4m3, float, "+f", "m16n8k32.row.col.f32.e4m3.e4m3.f32")
DEFINE_MMA(mma_tf32, float, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32")
#if __CUDA_ARCH__ >= 800
DEFINE_MMA(mma_f16, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
DEFINE_MMA(mma_s8, int, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
DEFINE_MMA(mma_u8, int, "+r", "m16n8k32.row.col.s32.u8.s8.s32")
#else
// Turing's take half the depth, and for bytes half the rows.
DEVICE void mma_f16(float* d, const unsigned (&a)[4], unsigned b0, unsigned b1) {
    _Pragma("unroll") for (int k = 0; k < 2; k++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
    }
}
#define DEFINE_BYTE_MMA(name, type)                                                                       \
    DEVICE void name(int* d, const unsigned(&a)[4], unsigned b0, unsigned b1) {                           \
        _Pragma("unroll") for (int i = 0; i < 4; i++) {                                                   \
            asm("mma.sync.aligned.m8n8k16.row.col.s32." type ".s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"    \
                : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1])                                              \
                : "r"(a[i]), "r"(i < 2 ? b0 : b1));                                                       \
        }                                                                                                 \
    }
DEFINE_BYTE_MMA(mma_s8, "s8")
DEFINE_BYTE_MMA(mma_u8, "u8")
#endif

#if __CUDA_ARCH__ >= 900
// A barrier of the cluster that orders no memory, and so does not wait for earlier stores.
DEVICE void cluster_meet() {
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// A barrier of the cluster after which each block sees the others' shared memory.
DEVICE void cluster_share() {
#if __CUDACC_VER_MAJOR__ >= 13
    // A plain release would wait for the whole memory system.
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    cluster_meet();
#else
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

// The shared memory of block `rank` of this cluster.
DEVICE unsigned char* cluster_memory(int rank) {
    unsigned char* mapped;
    asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(shared_memory), "r"(rank));
    return mapped;
}

// Makes this thread's writes to shared memory visible to warpgroup products.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void warpgroup_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void warpgroup_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void warpgroup_await() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of an accumulator across a wait.
DEVICE void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin_register(int& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void pin_register(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }

// Describes rows of 128 bytes whose 16-byte chunks are swizzled by the row number, in groups of eight rows.
DEVICE unsigned long long tile_descriptor(int offset) {
    return (shared_address(offset) & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

// The same rows as a right side whose depth runs down them. Its columns go on in panels, `panel_bytes` apart.
DEVICE unsigned long long transposed_descriptor(int offset, int panel_bytes) {
    return tile_descriptor(offset) + (((panel_bytes >> 4) - 1ull) << 16);
}

template <int COUNT> DEVICE void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> DEVICE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Barriers in shared memory. A phase ends when `count` threads have arrived and all expected bytes have landed.
DEVICE void barrier_init(int barrier, int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(count) : "memory");
}

DEVICE void barrier_arrive(int barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// At the barrier of block `rank` of this cluster.
DEVICE void barrier_arrive_in(int rank, int barrier) {
    asm volatile("{ .reg .u32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }" ::"r"(
                     shared_address(barrier)),
                 "r"(rank)
                 : "memory");
}

// Between `barrier_init` and the cluster's barrier after which other blocks use it.
DEVICE void share_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void barrier_arrive_expecting(int barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
                 : "memory");
}

// Waits for the end of the phase with this parity. A fresh barrier counts as having ended an odd one.
DEVICE void barrier_await(int barrier, int parity) {
    asm volatile(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }" ::
            "r"(shared_address(barrier)),
        "r"(parity)
        : "memory");
}

DEVICE void prefetch_map(const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

// Bulk copies of one box of a tensor map to shared memory. What lies outside the tensor arrives as zeros.
DEVICE void copy_box(int offset, const void* map, int barrier, int k, int row) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];" ::"r"(
            shared_address(offset)),
        "l"(map), "r"(shared_address(barrier)), "r"(k), "r"(row)
        : "memory");
}

// To the same place and barrier in both blocks of a cluster of two.
DEVICE void copy_box_to_pair(int offset, const void* map, int barrier, int k, int row) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(shared_address(offset)),
                 "l"(map), "r"(shared_address(barrier)), "r"(k), "r"(row), "h"((unsigned short)3)
                 : "memory");
}

DEVICE void copy_box(int offset, const void* map, int barrier, int k, int x, int y, int z) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2];" ::
            "r"(shared_address(offset)),
        "l"(map), "r"(shared_address(barrier)), "r"(k), "r"(x), "r"(y), "r"(z)
        : "memory");
}

// A box that is whole along the three axes in the middle.
template <bool TO_PAIR> DEVICE void copy_groups(int offset, const void* map, int barrier, int k, int group) {
    if constexpr (TO_PAIR) {
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                     " [%0], [%1, {%3, 0, 0, 0, %4}], [%2], %5;" ::"r"(shared_address(offset)),
                     "l"(map), "r"(shared_address(barrier)), "r"(k), "r"(group), "h"((unsigned short)3)
                     : "memory");
    } else {
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%3, 0, 0, 0, %4}], [%2];" ::"r"(shared_address(offset)),
                     "l"(map), "r"(shared_address(barrier)), "r"(k), "r"(group)
                     : "memory");
    }
}

DEVICE void copy_windows(int offset, const void* map, int barrier, int channel, int x, int y, int image, int dx,
                         int dy) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(shared_address(offset)),
        "l"(map), "r"(shared_address(barrier)), "r"(channel), "r"(x), "r"(y), "r"(image), "h"((unsigned short)dx),
        "h"((unsigned short)dy)
        : "memory");
}
#endif

#endif
#endif
