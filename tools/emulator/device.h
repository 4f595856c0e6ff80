// CUDA's own built-ins and kernels/intrinsics.cuh, for a kernel that runs as host C++.
#include "builtins.h"

#define DEVICE inline
#define KERNEL(threads, blocks) static void
#define GRID_CONSTANT
#define shared_memory emulated->shared

template <class T> T __shfl_xor_sync(unsigned, T value, int mask) {
    __builtin_memcpy(&value, emulated_exchange(&value, sizeof value)[threadIdx.x % 32 ^ mask], sizeof value);
    return value;
}

inline float quick_exp2(float x) { return __builtin_exp2f(x); }
inline float quick_reciprocal(float x) { return 1 / x; }
inline void await_inputs() {}
inline void admit_next() {}
template <class T> T* opaque(T* pointer) { return pointer; }
inline int warp_uniform(int value) { return value; }
inline bool warp_any(bool holds) {
    const int own = holds;
    const auto all = emulated_exchange(&own, sizeof own);
    for (int lane = 0; lane < 32; lane++) holds |= all[lane][0];
    return holds;
}
inline void prefetch_to_l2(const void* address, int bytes) { (void)((const volatile char*)address)[bytes - 1]; }
template <int BYTES> void copy_async(int offset, const void* source, bool valid) {
    emulated_copy(offset, source, BYTES, valid);
}
inline void commit_copies() { emulated_commit(); }
template <int PENDING> void await_copies() { emulated_await(PENDING); }

inline void load_matrices(unsigned (&r)[4], int offset) {
    const auto offsets = emulated_exchange(&offset, 4);
    const int lane = threadIdx.x % 32;
    for (int i = 0; i < 4; i++) r[i] = ((unsigned*)(shared_memory + offsets[i * 8 + lane / 4][0]))[lane % 4];
}
inline void load_matrices_transposed(unsigned (&r)[4], int offset) {
    const auto offsets = emulated_exchange(&offset, 4);
    const int lane = threadIdx.x % 32;
    auto item = [&](int row) -> unsigned { return ((unsigned short*)(shared_memory + offsets[row][0]))[lane / 4]; };
    for (int i = 0; i < 4; i++) r[i] = item(i * 8 + lane % 4 * 2) | item(i * 8 + lane % 4 * 2 + 1) << 16;
}
inline void mma_f16(float* d, const unsigned (&a)[4], unsigned b0, unsigned b1) { emulated_mma(0, d, a, b0, b1); }
inline void mma_bf16(float* d, const unsigned (&a)[4], unsigned b0, unsigned b1) { emulated_mma(1, d, a, b0, b1); }
inline void mma_tf32(float* d, const unsigned (&a)[4], unsigned b0, unsigned b1) { emulated_mma(2, d, a, b0, b1); }
inline void mma_e4m3(float* d, const unsigned (&a)[4], unsigned b0, unsigned b1) { emulated_mma(5, d, a, b0, b1); }
inline unsigned floats_to_e4m3(float low, float high) { return emulated_e4m3(low) | emulated_e4m3(high) << 8; }
inline void mma_s8(int* d, const unsigned (&a)[4], unsigned b0, unsigned b1) { emulated_mma(3, (float*)d, a, b0, b1); }
inline void mma_u8(int* d, const unsigned (&a)[4], unsigned b0, unsigned b1) { emulated_mma(4, (float*)d, a, b0, b1); }

inline void cluster_meet() { emulated_arrive(CLUSTER), emulated_wait(CLUSTER); }
inline void cluster_share() { cluster_meet(); }
inline unsigned char* cluster_memory(int rank) { return emulated_cluster_memory(rank); }
inline void fence_async_proxy() {}
inline void warpgroup_fence() {}
inline void warpgroup_commit() { __syncwarp(); }
template <int PENDING> void warpgroup_await() {}
template <class T> void pin_register(T&) {}
inline unsigned long long tile_descriptor(int offset) { return offset >> 4; }
struct f16;
template <class T, int N>
void warpgroup_multiply(float (&d)[N], unsigned long long a, unsigned long long b, bool accumulate) {
    emulated_wgmma(sizeof(T) == 1 ? 5 : sizeof(T) == 4 ? 2 : !__is_same(T, f16), d, N * 2, a << 4, b << 4, accumulate);
}
template <class T, int N>
void warpgroup_multiply(int (&d)[N], unsigned long long a, unsigned long long b, bool accumulate) {
    emulated_wgmma(__is_same(T, signed char) ? 3 : 4, (float*)d, N * 2, a << 4, b << 4, accumulate);
}
template <int N> void warpgroup_multiply_held(float (&d)[N], const unsigned (&a)[4], unsigned long long b, bool accumulate) {
    emulated_wgmma_held(d, N * 2, a, b << 4, accumulate);
}
inline unsigned long long transposed_descriptor(int offset, int panel_bytes) { return (offset >> 4) + (panel_bytes << 12); }
template <class T, int N> void warpgroup_multiply_transposed(float (&d)[N], const unsigned (&a)[4], unsigned long long b, bool) {
    emulated_wgmma_transposed(!__is_same(T, f16), d, N * 2, a, (b & 0xffff) << 4, b >> 16 << 4);
}
template <int COUNT> void give_up_registers() {}
template <int COUNT> void claim_registers() {}

// Bulk copies finish at once, so a barrier's expected bytes can be counted as arrivals still to come.
struct EmulatedBarrier {
    int pending;
    short count, parity;
};
inline void barrier_count(int barrier, int arrivals, unsigned char* memory = shared_memory) {
    EmulatedBarrier& state = *(EmulatedBarrier*)(memory + barrier);
    if ((state.pending -= arrivals) == 0) state.pending = state.count, state.parity ^= 1;
}
inline void barrier_init(int barrier, int count) {
    *(EmulatedBarrier*)(shared_memory + barrier) = {count, (short)count, 0};
}
inline void barrier_arrive(int barrier) { barrier_count(barrier, 1); }
inline void barrier_arrive_in(int rank, int barrier) { barrier_count(barrier, 1, cluster_memory(rank)); }
inline void share_barriers() {}
inline void barrier_arrive_expecting(int barrier, int bytes) { barrier_count(barrier, 1 - bytes); }
inline void barrier_await(int barrier, int parity) {
    while (((EmulatedBarrier*)(shared_memory + barrier))->parity == parity) emulated_yield();
}
inline void prefetch_map(const void*) {}
inline void copy_box(int offset, const void* map, int barrier, int k, int x, int y = 0, int z = 0, int w = 0) {
    const int at[] = {k, x, y, z, w};
    barrier_count(barrier, emulated_copy_box(offset, (const EmulatedMap*)map, at, 0, 0, false));
}
inline void copy_box_to_pair(int offset, const void* map, int barrier, int k, int row, int group = 0) {
    const int at[] = {k, row, 0, 0, group}, bytes = emulated_copy_box(offset, (const EmulatedMap*)map, at, 0, 0, false);
    for (int rank = 0; rank < 2; rank++) {
        __builtin_memmove(cluster_memory(rank) + offset, shared_memory + offset, bytes);
        barrier_count(barrier, bytes, cluster_memory(rank));
    }
}
template <bool TO_PAIR> void copy_groups(int offset, const void* map, int barrier, int k, int group) {
    TO_PAIR ? copy_box_to_pair(offset, map, barrier, k, 0, group) : copy_box(offset, map, barrier, k, 0, 0, 0, group);
}
inline void copy_windows(int offset, const void* map, int barrier, int channel, int x, int y, int image, int dx,
                         int dy) {
    const int at[] = {channel, x, y, image};
    barrier_count(barrier, emulated_copy_box(offset, (const EmulatedMap*)map, at, dx, dy, true));
}
