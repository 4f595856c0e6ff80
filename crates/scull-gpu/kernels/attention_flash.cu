// Attention on tensor cores, with a running softmax: no score leaves the registers. In f32, each operand is the sum of two
// TF32 parts, and three products of these keep f32's accuracy and range.
//
// A block takes QUERIES queries of one head. Its warps form a grid: QUERY_WARPS down the queries, each with FRAGMENTS
// times sixteen of them, and KEY_WARPS across the keys, each with KEYS per round. Splitting the keys is what fills the
// chip for short sequences. HEAD is the head size rounded up to 16; the rest is zeros.
//
// With ROUNDS_WEIGHTS and more than one round, a first pass over the keys only finds each row's peak and total.

// A slot holds a ROUND of keys, and then their values.
constexpr int ROW = SharedQueries::ITEM, SLOTS = SharedSlots::at(0), SLOT = SharedSlots::ITEM;

constexpr bool WIDE = same_type<T, float>;
constexpr int WIDTH = ALIGNED ? 16 / sizeof(T) : 1, LANES = HEAD / WIDTH;

// e^x, where in 16 bits x has been multiplied by log2(e).
DEVICE float power(float x) { return WIDE ? exp(x) : quick_exp2(x); }

// Tensor cores ignore a float's low bits, so it serves as its own high part. That is cheap, and unbiased as long as the other
// operand's is ROUNDED.
template <int N, bool ROUNDED> struct Tf32Parts {
    unsigned high[N], low[N];

    DEVICE void set(int i, float value) {
        high[i] = __float_as_uint(ROUNDED ? round_to_tf32(value) : value);
        low[i] = __float_as_uint(value - __uint_as_float(ROUNDED ? high[i] : high[i] & ~0x1fff));
    }

    DEVICE void load(int offset) {
        unsigned items[4];
        load_matrices(items, offset);
        UNROLLED for (int i = 0; i < 4; i++) set(i, __uint_as_float(items[i]));
    }
};

// Tensor cores truncate their sums, so the small products have a sum of their own. Beside an infinity it is NaN, and left out.
struct Tf32Sums {
    float large[4] = {}, small[4] = {};

    DEVICE void add(const Tf32Parts<4, true>& a, const unsigned* high, const unsigned* low) {
        mma_tf32(small, a.low, high[0], high[1]), mma_tf32(small, a.high, low[0], low[1]);
        mma_tf32(large, a.high, high[0], high[1]);
    }

    DEVICE float operator[](int i) const { return large[i] + (small[i] == small[i] ? small[i] : 0); }
};

template <int ROWS> DEVICE void load_rows(const Args& p, int offset, const T* rows, int stride, int first, int count) {
    _Pragma("unroll 8") for (int pass = 0; pass < divide_up(ROWS * LANES, THREADS); pass++) {
        const int i = threadIdx.x + pass * THREADS, row = i / LANES, column = i % LANES * WIDTH;
        if (ROWS * LANES % THREADS != 0 && row >= ROWS) break;
        const bool valid = first + row < count && column < p.head;
        const T* source = rows + ((first + row) * stride + column);
        if (ALIGNED) copy_async<16>(offset + row * ROW + column * sizeof(T), source, valid);
        else *shared_at<T>(offset + row * ROW + column * sizeof(T)) = valid ? *source : T{0};
    }
}

// What one warp knows of its queries. Index [f][h] is row lane / 4 + 8 h of fragment f.
struct Warp {
    const int lane = threadIdx.x % 32, key_warp = threadIdx.x / 32 / QUERY_WARPS;
    const int first_row = threadIdx.x / 32 % QUERY_WARPS * FRAGMENTS * 16;
    unsigned queries[FRAGMENTS][HEAD / 16][4];
    float scores[FRAGMENTS][KEYS / 2], sums[FRAGMENTS][HEAD / 2] = {};
    float peak[FRAGMENTS][2], total[FRAGMENTS][2] = {}, inverse[FRAGMENTS][2];

    DEVICE int row_of(int f, int h) const { return first_row + f * 16 + h * 8 + lane / 4; }
    DEVICE int key_of(int i) const { return i / 4 * 8 + lane % 4 * 2 + i % 2; }

    DEVICE void load_queries() {
        if constexpr (WIDE) return;
        UNROLLED for (int f = 0; f < FRAGMENTS; f++) {
            UNROLLED for (int d = 0; d < HEAD / 16; d++) {
                load_matrices(queries[f][d], SharedQueries::at(first_row + f * 16 + lane % 16) + d * 32 + lane / 16 * 16);
            }
        }
    }

    DEVICE void score_wide(int keys) {
        Tf32Sums parts[FRAGMENTS][KEYS / 8];
        _Pragma("unroll 2") for (int d = 0; d < HEAD / 8; d++) {
            Tf32Parts<4, true> a[FRAGMENTS];
            Tf32Parts<4, false> b;
            UNROLLED for (int f = 0; f < FRAGMENTS; f++) {
                a[f].load(SharedQueries::at(first_row + f * 16 + lane % 16) + d * 32 + lane / 16 * 16);
            }
            UNROLLED for (int j = 0; j < KEYS / 8; j += 2) {
                b.load(keys + (j * 8 + lane / 16 * 8 + lane % 8) * ROW + d * 32 + lane / 8 % 2 * 16);
                UNROLLED for (int f = 0; f < FRAGMENTS; f++) {
                    parts[f][j].add(a[f], b.high, b.low), parts[f][j + 1].add(a[f], b.high + 2, b.low + 2);
                }
            }
        }
        UNROLLED for (int f = 0; f < FRAGMENTS; f++) {
            UNROLLED for (int i = 0; i < KEYS / 2; i++) scores[f][i] = parts[f][i / 4][i % 4];
        }
    }

    // A lane holds the weights of two adjacent keys, and so takes those keys' values.
    DEVICE void gather_wide(int values) {
        Tf32Parts<4, true> weights[FRAGMENTS][KEYS / 8];
        UNROLLED for (int f = 0; f < FRAGMENTS; f++) {
            UNROLLED for (int i = 0; i < KEYS / 2; i++) weights[f][i / 4].set(i % 2 * 2 + i / 2 % 2, scores[f][i]);
        }
        UNROLLED for (int d = 0; d < HEAD / 8; d++) {
            Tf32Sums parts[FRAGMENTS];
            UNROLLED for (int j = 0; j < KEYS / 8; j++) {
                Tf32Parts<2, false> b;
                UNROLLED for (int i = 0; i < 2; i++) {
                    b.set(i, shared_at<float>(values + (j * 8 + lane % 4 * 2 + i) * ROW)[d * 8 + lane / 4]);
                }
                UNROLLED for (int f = 0; f < FRAGMENTS; f++) parts[f].add(weights[f][j], b.high, b.low);
            }
            UNROLLED for (int f = 0; f < FRAGMENTS; f++) {
                UNROLLED for (int i = 0; i < 4; i++) sums[f][d * 4 + i] += parts[f][i];
            }
        }
    }

    DEVICE void score(int keys) {
        if constexpr (WIDE) return score_wide(keys);
        UNROLLED for (int f = 0; f < FRAGMENTS; f++) { UNROLLED for (int i = 0; i < KEYS / 2; i++) scores[f][i] = 0; }
        UNROLLED for (int d = 0; d < HEAD / 16; d++) {
            UNROLLED for (int j = 0; j < KEYS / 16; j++) {
                unsigned b[4];
                load_matrices(b, keys + (j * 16 + lane / 16 * 8 + lane % 8) * ROW + d * 32 + lane / 8 % 2 * 16);
                UNROLLED for (int f = 0; f < FRAGMENTS; f++) {
                    mma<T>(scores[f] + j * 8, queries[f][d], b[0], b[1]);
                    mma<T>(scores[f] + j * 8 + 4, queries[f][d], b[2], b[3]);
                }
            }
        }
    }

    // Turns scores into weights exp(unit * (score - peak)), and rescales what earlier rounds have summed.
    DEVICE void weigh(float unit) {
        UNROLLED for (int f = 0; f < FRAGMENTS; f++) {
            UNROLLED for (int h = 0; h < 2; h++) {
                float top = peak[f][h];
                UNROLLED for (int i = h * 2; i < KEYS / 2; i += 4) {
                    top = fmaxf(top, fmaxf(scores[f][i], scores[f][i + 1]));
                }
                top = max_across<4>(top);
                const float base = top == -INFINITE ? 0 : top, decay = power((peak[f][h] - base) * unit);
                peak[f][h] = top, total[f][h] *= decay;
                UNROLLED for (int i = h * 2; i < HEAD / 2; i += 4) sums[f][i] *= decay, sums[f][i + 1] *= decay;
                UNROLLED for (int i = 0; i < KEYS / 4; i++) {
                    float& score = scores[f][i / 2 * 4 + h * 2 + i % 2];
                    // A mask may hold the most negative float, which must not be scaled before the subtraction.
                    score = power(MASKED || WIDE ? (score - base) * unit : score * unit - base * unit);
                    total[f][h] += score;
                }
            }
        }
    }

    DEVICE void settle_totals(const Args& p, int first_query) {
        UNROLLED for (int f = 0; f < FRAGMENTS; f++) {
            UNROLLED for (int h = 0; h < 2; h++) {
                const float all = sum_across<4>(total[f][h]);
                inverse[f][h] = first_query + row_of(f, h) < p.queries ? inverse_total(p, all) : 0;
            }
        }
    }

    DEVICE void round_weights(const Args& p) {
        UNROLLED for (int f = 0; f < FRAGMENTS; f++) {
            UNROLLED for (int i = 0; i < KEYS / 2; i++) {
                const float factor = inverse[f][i / 2 % 2] * p.weights_rounding[1];
                scores[f][i] = op_add(fminf(scores[f][i] * factor + SHIFTER, SHIFTER + p.weights_rounding[3]), -SHIFTER);
            }
        }
    }

    DEVICE void gather(int values) {
        if constexpr (WIDE) return gather_wide(values);
        UNROLLED for (int j = 0; j < KEYS / 16; j++) {
            unsigned weights[FRAGMENTS][4], b[4];
            UNROLLED for (int f = 0; f < FRAGMENTS; f++) {
                UNROLLED for (int i = 0; i < 4; i++) {
                    weights[f][i] = narrow_pair<T>(scores[f][j * 8 + i * 2], scores[f][j * 8 + i * 2 + 1]);
                }
            }
            UNROLLED for (int d = 0; d < HEAD / 16; d++) {
                load_matrices_transposed(b, values + (j * 16 + lane % 16) * ROW + d * 32 + lane / 16 * 16);
                UNROLLED for (int f = 0; f < FRAGMENTS; f++) {
                    mma<T>(sums[f] + d * 8, weights[f], b[0], b[1]);
                    mma<T>(sums[f] + d * 8 + 4, weights[f], b[2], b[3]);
                }
            }
        }
    }

    // A partial result is a row of HEAD sums followed by its peak and its total.
    static DEVICE float* partial(int key_warp, int row) {
        return shared_at<float>(SharedPartials::at(key_warp * QUERIES + row));
    }

    DEVICE void spill() {
        UNROLLED for (int f = 0; f < FRAGMENTS; f++) {
            UNROLLED for (int h = 0; h < 2; h++) {
                float* row = partial(key_warp, row_of(f, h));
                UNROLLED for (int d = 0; d < HEAD / 8; d++) {
                    const float pair[2] = {sums[f][d * 4 + h * 2], sums[f][d * 4 + h * 2 + 1]};
                    store(row + d * 8 + lane % 4 * 2, pair);
                }
                const float pair[2] = {peak[f][h], sum_across<4>(total[f][h])};
                if (lane % 4 == 0) store(row + HEAD, pair);
            }
        }
    }
};

DEVICE void merge_and_write(const Args& p, const T* v, i64 first, int first_query, float unit) {
    for (int i = threadIdx.x; i < QUERIES * LANES; i += THREADS) {
        const int row = i / LANES, column = i % LANES * WIDTH;
        if (first_query + row >= p.queries || column >= p.head) continue;
        float top = -INFINITE, total = 0, values[WIDTH] = {};
        UNROLLED for (int w = 0; w < KEY_WARPS; w++) top = fmaxf(top, Warp::partial(w, row)[HEAD]);
        UNROLLED for (int w = 0; w < KEY_WARPS; w++) {
            const float* part = Warp::partial(w, row);
            const float weight = KEY_WARPS == 1 ? 1 : power((part[HEAD] - (top == -INFINITE ? 0 : top)) * unit);
            const Pack<float, WIDTH> sums = load<WIDTH>(part + column);
            total += weight * part[HEAD + 1];
            UNROLLED for (int j = 0; j < WIDTH; j++) values[j] += weight * sums[j];
        }
        const float scale = ROUNDS_WEIGHTS && total > 0 ? p.weights_rounding[0] : inverse_total(p, total);
        UNROLLED for (int j = 0; j < WIDTH; j++) values[j] *= scale;
        if (IS(ZEROED, All) && total != total) {
            const int keys = CAUSAL ? smaller(p.keys, first_query + row + 1) : p.keys;
            UNROLLED for (int j = 0; j < WIDTH; j++) values[j] = unweighted<float>(p, v + column + j, keys);
        }
        WATCH watch;
        UNROLLED for (int j = 0; j < WIDTH; j++) watch.see(values[j]);
        watch.report(p);
        STORE_RESULTS(p.out + first + ((first_query + row) * p.out_row + column), values);
    }
}

KERNEL(THREADS, BLOCKS) attention_flash(const Args p) {
    int batch = blockIdx.x;
    // Under a causal order the last queries see the most keys, so they start first.
    const int first_query = (p.query_tiles.value - 1 - p.query_tiles.take(batch)) * QUERIES, head = p.heads.take(batch);
    const T* keys = p.k + (i64)batch * p.k_batch + (i64)head * p.k_head;
    const T* values = p.v + (i64)batch * p.v_batch + (i64)head * p.v_head;
    const int key_count = CAUSAL ? smaller(p.keys, first_query + QUERIES) : p.keys;
    const float scale = p.scale * (ROUNDS_PRODUCTS ? p.products_rounding[0] : 1), unit = (MASKED ? 1 : scale) * (WIDE ? 1 : LOG2_E);
    // The rounds of the first pass count up to zero.
    const int start = ROUNDS_WEIGHTS && key_count > ROUND ? -divide_up(key_count, ROUND) * ROUND : 0;
    auto load_round = [&](int round, int slot) {
        if (round < key_count) {
            load_rows<ROUND>(p, SLOTS + slot, keys, p.k_row, round < 0 ? round - start : round, key_count);
            if (!ROUNDS_WEIGHTS || round >= 0) load_rows<ROUND>(p, SLOTS + slot + ROUND * ROW, values, p.v_row, round, key_count);
        }
        commit_copies();
    };
    Warp warp;
    UNROLLED for (int f = 0; f < FRAGMENTS; f++) warp.peak[f][0] = warp.peak[f][1] = -INFINITE;

    await_inputs();
    load_rows<QUERIES>(p, SharedQueries::at(0), p.q + (i64)batch * p.q_batch + (i64)head * p.q_head, p.q_row, first_query, p.queries);
    load_round(start, 0);
    _Pragma("unroll 1") for (int round = start, slot = 0; round < key_count; round += ROUND, slot = SLOT - slot) {
        const int first_key = (round < 0 ? round - start : round) + warp.key_warp * KEYS;
        // The second slot is free from the start; later ones only once every warp has passed the barrier.
        if (round == start) load_round(start + ROUND, SLOT);
#if MASKED
        T bias[MASK_PER_QUERY ? FRAGMENTS : 1][KEYS / 2];
        const T* mask = p.mask + (i64)batch * p.mask_batch + (i64)head * p.mask_head;
        UNROLLED for (int f = 0; f < (MASK_PER_QUERY ? FRAGMENTS : 1); f++) {
            UNROLLED for (int i = 0; i < KEYS / 2; i++) {
                const int query = MASK_PER_QUERY ? smaller(first_query + warp.row_of(f, i / 2 % 2), p.queries - 1) : 0;
                bias[f][i] = mask[query * p.mask_row + smaller(first_key + warp.key_of(i), p.keys - 1) * p.mask_key];
            }
        }
#endif
        if (round == start) await_copies<1>();
        else await_copies<0>();
        __syncthreads();
        if (round == start) warp.load_queries();
        else load_round(round + ROUND, SLOT - slot);
        if (first_key >= key_count || first_query + warp.first_row >= p.queries) continue;

        warp.score(SLOTS + slot + warp.key_warp * KEYS * ROW);
        UNROLLED for (int f = 0; f < FRAGMENTS * ROUNDS_PRODUCTS; f++) {
            UNROLLED for (int i = 0; i < KEYS / 2; i++) warp.scores[f][i] = level_in(p.products_rounding, warp.scores[f][i]);
        }
#if MASKED
        UNROLLED for (int f = 0; f < FRAGMENTS; f++) {
            UNROLLED for (int i = 0; i < KEYS / 2; i++) {
                warp.scores[f][i] = warp.scores[f][i] * scale + convert<float>(bias[MASK_PER_QUERY ? f : 0][i]);
            }
        }
#endif
        if (first_key + KEYS > (CAUSAL ? smaller(p.keys, first_query + warp.first_row + 1) : p.keys)) {
            UNROLLED for (int f = 0; f < FRAGMENTS; f++) {
                UNROLLED for (int i = 0; i < KEYS / 2; i++) {
                    const int key = first_key + warp.key_of(i), query = first_query + warp.row_of(f, i / 2 % 2);
                    if (key >= p.keys || (CAUSAL && key > query)) warp.scores[f][i] = -INFINITE;
                }
            }
        }
        warp.weigh(unit);
        if constexpr (ROUNDS_WEIGHTS) {
            if (round == (start < 0 ? -ROUND : 0)) warp.settle_totals(p, first_query);
            if (round < 0) continue;
            warp.round_weights(p);
        }
        warp.gather(SLOTS + slot + (ROUND + warp.key_warp * KEYS) * ROW);
    }

    await_copies<0>();
    __syncthreads();
    warp.spill();
    __syncthreads();
    merge_and_write(p, values, (i64)batch * p.out_batch + (i64)head * p.out_head, first_query, unit);
}
