// What the emulated driver and the kernels compiled for it both see.
#pragma once

struct EmulatedIndex {
    unsigned x;
};

// The running thread. The driver switches it together with the stack.
struct EmulatedThread {
    EmulatedIndex thread, block, grid;
    unsigned char* shared;
    int shared_bytes;
};

// The contents of a CUtensorMap. `lower` and `upper` are set for im2col maps only.
struct EmulatedMap {
    const char* address;
    long long strides[5];
    int dims[5];
    short box[5], lower[2], upper[2], steps[2], rank, item_bytes, rounds_to_tf32;
};

enum EmulatedScope { WARP, BLOCK, CLUSTER };

extern "C" {
extern EmulatedThread* emulated;
// Those of a warp, or of an AMD card's wavefront.
extern const int emulated_lanes;
void emulated_yield();
void emulated_arrive(EmulatedScope scope);
int emulated_wait(EmulatedScope scope);
void emulated_vote(int value);
// Publishes up to 32 bytes to the warp, and gives every lane's once all have arrived.
const unsigned (*emulated_exchange(const void* own, int bytes))[8];
unsigned char* emulated_cluster_memory(int rank);
// The target holds NaNs until the copy's group is awaited, so that a missing wait or barrier shows.
void emulated_copy(int offset, const void* source, int bytes, bool valid);
void emulated_commit();
void emulated_await(int pending);
// Gives the bytes that it has copied.
int emulated_copy_box(int offset, const EmulatedMap* map, const int* at, int dx, int dy, bool windows);
unsigned emulated_e4m3(float value);
// One thread's share of a warp or warpgroup product. `kind` is 0 for f16, 1 for bf16 and 2 for tf32. With 3 and 4,
// `a` is i8 and u8, `b` is i8 and the sums hold the bits of integers. With 5 both are e4m3.
void emulated_mma(int kind, float* d, const unsigned* a, unsigned b0, unsigned b1);
void emulated_wgmma_held(float* d, int columns, const unsigned* a, int b, bool accumulate);
void emulated_wgmma_transposed(int kind, float* d, int columns, const unsigned* a, int b, int panel_bytes);
void emulated_wgmma(int kind, float* d, int columns, int a, int b, bool accumulate);
}
