// A layer norm of the rows of `a`, applied after their product: scale * (sum - mean * the sum of the column's weights).
//
// The statistics come from the ring, while the tensor cores multiply. Both differences lose bits to a mean that is far above the
// deviation, so such a row is in doubt, and is computed again the plain way.
#if NORMALIZES

struct RowStatistics {
    float mean, scale;
    bool is_in_doubt;
};

struct RowNorm {
    static constexpr int PACKS = Args::depth / 8;
    float sums[2] = {}, squares[2] = {};
    Pack<T, 8> upcoming;

    // Two threads share a row. Starting at different chunks keeps them out of their neighbours' banks.
    DEVICE void see(int slot) {
        UNROLLED for (int i = 0; i < 4; i++) {
            const Pack<T, 8> pack = load<8>(shared_at<T>(slot + threadIdx.x * 64 + (i + threadIdx.x / 2) % 4 * 16));
            UNROLLED for (int j = 0; j < 8; j++) {
                const float value = convert<float>(pack[j]);
                sums[j % 2] += value, squares[j % 2] += value * value;
            }
        }
    }

    DEVICE RowStatistics finish(const Args& p, int first_row) const {
        const int row = first_row + threadIdx.x / 2;
        float mean = sum_across<2>(sums[0] + sums[1]) * (1.0f / p.depth);
        float variance = fmax(sum_across<2>(squares[0] + squares[1]) * (1.0f / p.depth) - mean * mean, 0.0f);
        const bool is_in_doubt = !(mean * mean <= 256 * (variance + p.epsilon) && variance < INFINITE) && row < p.rows;
        if (is_in_doubt) {
            const T* const x = p.x + (i64)row * p.x_stride;
            mean = variance = 0;
            _Pragma("unroll 1") for (int k = 0; k < p.depth; k++) mean += convert<float>(x[k]);
            mean /= p.depth;
            _Pragma("unroll 1") for (int k = 0; k < p.depth; k++) {
                variance += (convert<float>(x[k]) - mean) * (convert<float>(x[k]) - mean) * (1.0f / p.depth);
            }
        }
        return {mean, rsqrt(variance + p.epsilon), is_in_doubt};
    }

    static DEVICE void apply(const Args& p, RowStatistics own, int row, int column, const Pack<float, V>& column_sums,
                             real (&values)[V]) {
        UNROLLED for (int j = 0; j < V; j++) values[j] -= own.mean * column_sums[j];
        if (own.is_in_doubt) {
            UNROLLED for (int j = 0; j < V; j++) values[j] = 0;
            _Pragma("unroll 1") for (int k = 0; k < p.depth; k++) {
                const float centred = convert<float>(p.x[(i64)row * p.x_stride + k]) - own.mean;
                UNROLLED for (int j = 0; j < V; j++) {
                    values[j] += centred * convert<float>(p.weights[(column + j) * p.weights_stride + k]);
                }
            }
        }
        UNROLLED for (int j = 0; j < V; j++) values[j] *= own.scale;
    }

#if KEEPS_NORMAL
    // The blocks of a row of tiles share the writing of the norm's own result. An item is a pack of its rows.
    static DEVICE int first_item(int first_column) { return first_column / TILE_COLUMNS * WORKERS + threadIdx.x; }
    static DEVICE int items(const Args& p, int first_row) { return smaller(TILE_ROWS, p.rows - first_row) * PACKS; }

    DEVICE void fetch(const Args& p, int first_row, int item) {
        if (item < items(p, first_row)) upcoming = load<8>(p.x + (i64)(first_row + item / PACKS) * p.x_stride + item % PACKS * 8);
    }

    template <class Of> DEVICE void keep(const Args& p, int first_row, int item, Of statistics_of) {
        for (; item < items(p, first_row); fetch(p, first_row, item += p.column_tiles.value * WORKERS)) {
            const RowStatistics own = statistics_of(item / PACKS);
            float values[8];
            UNROLLED for (int j = 0; j < 8; j++) values[j] = (convert<float>(upcoming[j]) - own.mean) * own.scale;
            store(p.normal + ((i64)first_row * PACKS + item) * 8, values);
        }
    }
#endif
};
#else
struct RowNorm {
    DEVICE void see(int) {}
};
#define KEEPS_NORMAL 0
#endif
