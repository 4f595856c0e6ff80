// SplitMix64 can start anywhere in its sequence, so a thread makes its own number.

KERNEL(THREADS, 1) noise(const Args p) {
    const int item = blockIdx.x * THREADS + threadIdx.x;
    await_inputs();
    if (item >= p.items) return;
    u64 bits = p.seed[0] + (item + 1ull) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    bits ^= bits >> 31;
    auto uniform = [&](int first) { return ((unsigned)(bits >> first & 0x7fffff) + 0.5f) / 0x800000; };
    const float u = uniform(41);
    p.out[item] = convert<Out>(NORMAL ? sqrt(-2 * log(u)) * cos(6.2831853f * uniform(9)) : u);
}
