// Writes a vector of integers: the host's LISTED values, or else 0, 1, 2 and so on.

KERNEL(THREADS, 1) sequence(const Args p) {
    const int i = blockIdx.x * THREADS + threadIdx.x;
    await_inputs();
    if (i >= p.items) return;
#if LISTED
    p.out[i] = p.values[i];
#else
    p.out[i] = i;
#endif
}
