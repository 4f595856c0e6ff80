// The first largest element of each row, and its softmax, in one pass. LANES threads share a row, in packs of V.

constexpr int AHEAD = 8;

// Exponentials are taken about the largest so far, or about zero while there is none.
DEVICE float shift_for(float peak) { return peak == -INFINITE ? 0 : peak; }

KERNEL(THREADS, 1) softmax_peak(const Args p) {
    // Spare threads repeat the last row, so that every lane reaches the shuffles, and store nothing.
    const int wanted = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES, lane = threadIdx.x % LANES;
    const float* const row = p.x + (i64)smaller(wanted, p.rows - 1) * p.columns;
    float peak = -INFINITE, total = 0;
    int index = 0;

    await_inputs();
    for (int first = lane * V; first < p.columns; first += AHEAD * LANES * V) {
        float values[AHEAD * V];
        const float before = peak;
        UNROLLED for (int i = 0; i < AHEAD; i++) {
            const int column = first + i * LANES * V;
            const Pack<float, V> pack = load<V>(row + smaller(column, p.columns - V));
            UNROLLED for (int j = 0; j < V; j++) values[i * V + j] = column < p.columns ? pack[j] : -INFINITE;
        }
        UNROLLED for (int k = 0; k < AHEAD * V; k++) {
            if (values[k] > peak) peak = values[k], index = first + k / V * LANES * V + k % V;
        }
        total *= op_exp(before - shift_for(peak));
        UNROLLED for (int k = 0; k < AHEAD * V; k++) total += op_exp(values[k] - shift_for(peak));
    }
    const float top = max_across<LANES>(peak);
    const float share = 1 / sum_across<LANES>(total * op_exp(peak - top));
    index = across_lanes<LANES>(peak == top ? index : 0x7fffffff, [](int a, int b) { return smaller(a, b); });
    if (lane == 0 && wanted < p.rows) p.out[2 * wanted] = share != share ? 0 : index, p.out[2 * wanted + 1] = share;
}
