// Sums each column of packed weights, a warp for each: see row_norm.cuh.

KERNEL(THREADS, 1) column_sums(const Args p) {
    const int column = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
    if (column >= p.columns) return;
    float sum = 0;
    for (int k = threadIdx.x % 32; k < p.depth; k += 32) sum += convert<float>(p.weights[(i64)column * p.weights_stride + k]);
    sum = sum_across<32>(sum);
    if (threadIdx.x % 32 == 0) p.sums[column] = sum;
}
