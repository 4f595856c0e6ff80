// Squeeze-and-excite: each channel's mean over an image, two small layers, and if APPLIES the step that uses their gate.
//
// The RANKS blocks of a cluster share an image's channels. Each adds its share of the first layer's sums, which is all that
// they exchange.

constexpr int N = 16 / sizeof(T), PACKS = Args::channels / N, OWN = divide_up(PACKS, RANKS), DOWN = THREADS / OWN;

// How many threads share each of so many sums.
DEVICE constexpr int lanes_for(int rows, int lanes = 32) {
    return lanes > 1 && rows * lanes > THREADS ? lanes_for(rows, lanes / 2) : lanes;
}

// ROWS rows of DEPTH packs of weights, of which fewer may exist. A few are read before the inputs are ready.
template <int ROWS, int DEPTH> struct Layer {
    static constexpr int LANES = lanes_for(ROWS), ITEMS = divide_up(DEPTH, LANES);
    static constexpr bool IS_HELD = ROWS <= THREADS && ITEMS <= 10;
    const T* weights;
    int stride, rows, depth;
    Pack<T, N> held[IS_HELD ? ITEMS : 1];

    DEVICE Layer(const T* weights, int stride, int rows, int depth) : weights(weights), stride(stride), rows(rows), depth(depth) {
        if constexpr (IS_HELD) {
            UNROLLED for (int i = 0; i < ITEMS; i++) held[i] = read(threadIdx.x / LANES, i);
        }
    }

    DEVICE Pack<T, N> read(int row, int item) const {
        const int pack = item * LANES + threadIdx.x % LANES;
        return row < rows && pack < depth ? load<N>(weights + row * stride + pack * N) : Pack<T, N>{};
    }

    // Calls `finish(row, sum)` on one thread for each row.
    template <class Finish> DEVICE void multiply(const float* vector, Finish finish) const {
        for (int first = 0; first < ROWS; first += THREADS / LANES) {
            const int row = first + threadIdx.x / LANES;
            float sums[2] = {};
            auto add = [&](int item, const Pack<T, N>& own) {
                const int pack = item * LANES + threadIdx.x % LANES;
                if (pack >= depth) return;
                const Pack<float, N> values = load<N>(vector + pack * N);
                UNROLLED for (int j = 0; j < N; j++) sums[j % 2] += values[j] * convert<float>(own[j]);
            };
            if constexpr (IS_HELD) {
                UNROLLED for (int i = 0; i < ITEMS; i++) add(i, held[i]);
            } else {
                _Pragma("unroll 4") for (int i = 0; i < ITEMS; i++) add(i, read(row, i));
            }
            const float sum = sum_across<LANES>(sums[0] + sums[1]);
            if (row < rows && threadIdx.x % LANES == 0) finish(row, sum);
        }
    }
};

KERNEL(THREADS, 1) excite(const Args p) {
    const int image = blockIdx.x / RANKS, first = blockIdx.x % RANKS * OWN, own = larger(smaller(OWN, PACKS - first), 0);
    const int slot = threadIdx.x % OWN, down = threadIdx.x / OWN, column = (first + slot) * N;
    const int end = down < DOWN && slot < own ? p.pixels : 0;
    float *const sums = shared_at<float>(SharedSums::at(0)), *const means = shared_at<float>(SharedMeans::at(0));
    float *const shares = shared_at<float>(SharedShares::at(0)), *const hidden = shared_at<float>(SharedHidden::at(0));
    const Layer<Args::hidden, OWN> squeezing(p.squeezing + first * N, p.squeezing_stride, p.hidden, own);
    constexpr int HIDDEN_PACKS = divide_up(Args::hidden, N);
    const Layer<OWN * N, HIDDEN_PACKS> exciting(p.exciting + first * N * p.exciting_stride, p.exciting_stride, own * N, HIDDEN_PACKS);
    squeeze_part::Epilogue squeeze;
    gate_part::Epilogue gate;
    squeeze.load_columns(p.squeeze, smaller<int>(threadIdx.x, p.hidden - 1));
    if (threadIdx.x / exciting.LANES < own * N) gate.load_columns(p.gate, first * N + threadIdx.x / exciting.LANES);

    await_inputs();
    float totals[N] = {};
    for (int pixel = down; pixel < end; pixel += 4 * DOWN) {
        Pack<T, N> packs[4] = {};
        UNROLLED for (int i = 0; i < 4; i++) {
            if (pixel + i * DOWN < end) packs[i] = load<N>(p.x + (image * p.pixels + pixel + i * DOWN) * p.x_stride + column);
        }
        UNROLLED for (int i = 0; i < 4 * N; i++) totals[i % N] += convert<float>(packs[i / N][i % N]);
    }
    // An odd stride spreads the channels over the banks.
    constexpr int STRIDE = DOWN | 1, LANES = lanes_for(OWN * N);
    UNROLLED for (int j = 0; j < N && down < DOWN; j++) sums[(slot * N + j) * STRIDE + down] = totals[j];
    __syncthreads();
    for (int start = 0; start < OWN * N; start += THREADS / LANES) {
        const int channel = smaller<int>(start + threadIdx.x / LANES, OWN * N - 1);
        float sum = 0;
        UNROLLED for (int i = 0; i < DOWN; i += LANES) {
            if (i + threadIdx.x % LANES < DOWN) sum += sums[channel * STRIDE + i + threadIdx.x % LANES];
        }
        sum = sum_across<LANES>(sum);
        if (threadIdx.x % LANES == 0 && start + threadIdx.x / LANES == channel) means[channel] = sum / p.pixels;
    }
    __syncthreads();
    squeezing.multiply(means, [&](int row, float sum) { shares[row] = sum; });

#if RANKS > 1
    cluster_share();
#else
    __syncthreads();
#endif
    float value[1] = {};
    if (threadIdx.x < p.hidden) {
#if RANKS > 1
        UNROLLED for (int rank = 0; rank < RANKS; rank++) value[0] += ((const float*)(cluster_memory(rank) + SharedShares::at(0)))[threadIdx.x];
#else
        value[0] = shares[threadIdx.x];
#endif
        squeeze.apply(p.squeeze, squeeze.load_row(p.squeeze, image, threadIdx.x), value);
    }
    if (threadIdx.x < HIDDEN_PACKS * N) hidden[threadIdx.x] = value[0];
    __syncthreads();
    exciting.multiply(hidden, [&](int row, float sum) {
        float value[1] = {sum};
        if (OWN * N > THREADS) gate.load_columns(p.gate, first * N + row);
        gate.apply(p.gate, gate.load_row(p.gate, image, first * N + row), value);
        gate.write(p.gate, image, first * N + row, value);
    });

#if APPLIES
    map_part::Epilogue map;
    if (end > 0) map.load_columns(p.map, column);
    __syncthreads();
    for (int pixel = down; pixel < end; pixel += 4 * DOWN) {
        map_part::Epilogue::Row operands[4];
        UNROLLED for (int i = 0; i < 4; i++) {
            if (pixel + i * DOWN < end) operands[i] = map.load_row(p.map, image * p.pixels + pixel + i * DOWN, column);
        }
        UNROLLED for (int i = 0; i < 4 && pixel + i * DOWN < end; i++) {
            float values[N] = {};
            map.apply(p.map, operands[i], values);
            map.write(p.map, image * p.pixels + pixel + i * DOWN, column, values);
        }
    }
#endif
#if RANKS > 1
    // No block may leave while another still reads its shares.
    cluster_meet();
#endif
}
