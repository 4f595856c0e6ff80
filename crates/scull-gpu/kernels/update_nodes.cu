// Gives nodes of graphs their grids and arguments for a new shape, a block for each. The records lie in the host's memory.

#ifdef SCULL_EMULATED
#define FROM_DRIVER extern "C"
#define __trap __builtin_trap
#else
#define FROM_DRIVER extern "C" __device__
#endif
struct Grid {
    unsigned x, y, z;
};
FROM_DRIVER int cudaGraphKernelNodeSetParam(void* node, u64 offset, const void* value, u64 bytes);
FROM_DRIVER int cudaGraphKernelNodeSetGridDim(void* node, Grid grid);

struct Header {
    void* node;
    unsigned blocks, bytes;
};

KERNEL(THREADS, 1) update_nodes(const Args p) {
    Pack<unsigned, 4>* const record = SharedRecord::as<Pack<unsigned, 4>>();
    record[threadIdx.x] = ((const Pack<unsigned, 4>*)p.records)[blockIdx.x * THREADS + threadIdx.x];
    __syncthreads();
    if (threadIdx.x > 0) return;
    const Header header = *(const Header*)record;
    // To go on would run a kernel with another shape's addresses.
    if (cudaGraphKernelNodeSetParam(header.node, 0, record + 1, header.bytes) != 0) __trap();
    if (cudaGraphKernelNodeSetGridDim(header.node, Grid{header.blocks, 1, 1}) != 0) __trap();
}
