// A matrix in compressed rows times a dense one. A thread makes one item.

KERNEL(THREADS, 1) sparse(const Args p) {
    const int item = blockIdx.x * THREADS + threadIdx.x;
    int row = item;
    const int column = p.width.take(row);
    await_inputs();
    if (item >= p.items) return;
    float sum = 0;
    _Pragma("unroll 4") for (int entry = p.starts[row], end = p.starts[row + 1]; entry < end; entry++) {
        sum += convert<float>(p.values[entry]) * convert<float>(p.x[p.columns[entry] * p.width.value + column]);
    }
    p.out[item] = convert<Out>(sum);
}
