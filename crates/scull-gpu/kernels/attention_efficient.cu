// Attention in any float type and for any head size, with a running softmax and plain arithmetic.
//
// A block takes sixteen queries of one head, four per warp, and 32 * SPANS columns of the result. Keys come in rounds
// of 32. For the scores a lane stands for a key, and for the weighted sum it stands for a column.
// With ROUNDS_WEIGHTS, a first pass over the keys only finds each row's peak and total.

constexpr int PER_WARP = QUERIES / (THREADS / 32);

template <class Room> using Tile = real[Room::COUNT][Room::ITEM / sizeof(real)];
template <class Room> DEVICE Tile<Room>& tile_in() { return *shared_at<Tile<Room>>(Room::at(0)); }

struct Tiles {
    Tile<SharedQueries>& queries = tile_in<SharedQueries>();
    Tile<SharedKeys>& keys = tile_in<SharedKeys>();
    Tile<SharedValues>& values = tile_in<SharedValues>();
    Tile<SharedWeights>& weights = tile_in<SharedWeights>();
};

template <int ROWS, int PITCH, class From>
DEVICE void load_tile(real (&tile)[ROWS][PITCH], const From* from, int stride, int rows, int columns) {
    _Pragma("unroll 8") for (int i = threadIdx.x; i < ROWS * WIDTH; i += THREADS) {
        const int row = i / WIDTH, column = i % WIDTH;
        tile[row][column] = row < rows && column < columns ? convert<real>(from[(i64)row * stride + column]) : 0;
    }
}

KERNEL(THREADS, 1) attention_efficient(const Args p) {
    const Tiles tiles;
    int batch = blockIdx.x;
    const int first_column = p.column_tiles.take(batch) * WIDTH, first_query = p.query_tiles.take(batch) * QUERIES;
    const int head = p.heads.take(batch), lane = threadIdx.x % 32, first_row = threadIdx.x / 32 * PER_WARP;
    const auto* queries = p.q + (i64)batch * p.q_batch + (i64)head * p.q_head + (i64)first_query * p.q_row;
    const auto* keys = p.k + (i64)batch * p.k_batch + (i64)head * p.k_head;
    const auto* values = p.v + (i64)batch * p.v_batch + (i64)head * p.v_head + first_column;
    const int key_count = CAUSAL ? smaller(p.keys, first_query + QUERIES) : p.keys;
    real peak[PER_WARP], total[PER_WARP] = {}, sums[PER_WARP][SPANS] = {};
    UNROLLED for (int i = 0; i < PER_WARP; i++) peak[i] = -INFINITE;

    await_inputs();
    real inverse[PER_WARP] = {};
    const int start = ROUNDS_WEIGHTS ? -divide_up(key_count, 32) * 32 : 0;
    for (int round = start; round < key_count; round += 32) {
        const int first_key = round < 0 ? round - start : round;
        real scores[PER_WARP] = {};
        for (int d = 0; d == 0 || d < p.head; d += WIDTH) {
            __syncthreads();
            if (first_key == 0 || p.head > WIDTH)
                load_tile(tiles.queries, queries + d, p.q_row, p.queries - first_query, p.head - d);
            load_tile(tiles.keys, keys + (i64)first_key * p.k_row + d, p.k_row, key_count - first_key, p.head - d);
            if (d == 0)
                load_tile(tiles.values, values + (i64)first_key * p.v_row, p.v_row, key_count - first_key,
                          p.value_head - first_column);
            __syncthreads();
            for (int j = 0; j < smaller(WIDTH, p.head - d); j += 4) {
                const Pack<real, 4> key = load<4>(&tiles.keys[lane][j]);
                UNROLLED for (int i = 0; i < PER_WARP; i++) {
                    const Pack<real, 4> query = load<4>(&tiles.queries[first_row + i][j]);
                    UNROLLED for (int k = 0; k < 4; k++) scores[i] += query[k] * key[k];
                }
            }
        }
        UNROLLED for (int i = 0; i < PER_WARP; i++) {
            const int query = first_query + first_row + i, key = first_key + lane;
            const bool visible = query < p.queries && key < p.keys && (!CAUSAL || key <= query);
            if (ROUNDS_PRODUCTS) scores[i] = level_in(p.products_rounding, scores[i]) * p.products_rounding[0];
            real score = visible ? scores[i] * p.scale : -INFINITE;
#if MASKED
            const i64 at =
                (i64)batch * p.mask_batch + (i64)head * p.mask_head + (i64)query * p.mask_row + (i64)key * p.mask_key;
            if (visible) score += convert<real>(p.mask[at]);
#endif
            const real top = fmax(peak[i], max_across<32>(score)), base = top == -INFINITE ? 0 : top;
            const real decay = exp(peak[i] - base), weight = exp(score - base);
            if (ROUNDS_WEIGHTS && round == 0) {
                const real all = sum_across<32>(total[i]);
                if (query < p.queries) inverse[i] = inverse_total(p, all);
            }
            peak[i] = top, total[i] = total[i] * decay + weight, scores[i] = weight;
            if (ROUNDS_WEIGHTS) scores[i] = level_in(p.weights_rounding, weight * inverse[i]);
            UNROLLED for (int span = 0; span < SPANS; span++) sums[i][span] *= decay;
        }
        if (round < 0) continue;
        store(&tiles.weights[lane][first_row], scores);
        __syncwarp();
        _Pragma("unroll 8") for (int key = 0; key < 32; key++) {
            const Pack<real, PER_WARP> weights = load<PER_WARP>(&tiles.weights[key][first_row]);
            UNROLLED for (int span = 0; span < SPANS; span++) {
                const real value = tiles.values[key][span * 32 + lane];
                UNROLLED for (int i = 0; i < PER_WARP; i++) sums[i][span] += weights[i] * value;
            }
        }
    }

    UNROLLED for (int i = 0; i < PER_WARP; i++) {
        const int query = first_query + first_row + i;
        const real all = sum_across<32>(total[i]);
        const real scale = ROUNDS_WEIGHTS && all > 0 ? p.weights_rounding[0] : inverse_total(p, all);
        auto* row = p.out + (i64)batch * p.out_batch + (i64)head * p.out_head + (i64)query * p.out_row;
        UNROLLED for (int span = 0; span < SPANS; span++) {
            const int column = first_column + span * 32 + lane;
            if (query >= p.queries || column >= p.value_head) continue;
            real value[1] = {sums[i][span] * scale};
            if (IS(ZEROED, All) && all != all)
                value[0] = unweighted<real>(p, values + span * 32 + lane, CAUSAL ? smaller(p.keys, query + 1) : p.keys);
            WATCH watch;
            watch.see(value[0]), watch.report(p);
            STORE_RESULTS(row + column, value);
        }
    }
}
