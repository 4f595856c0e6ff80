// Attention in 16 bits on Hopper. One block per multiprocessor walks over tiles of 64 queries for each of GROUPS warpgroups.
//
// One thread feeds a ring through TMA, KEYS keys and values a round. While one group takes its exponentials, the tensor
// cores work for the others. Weights are taken against the peak of an earlier round for as long as they stay small, so
// most rounds look for no maximum and rescale nothing.
//
// Rows lie in PANELS of 64 items, swizzled as in product.cuh. TMA fills in zeros beyond the head and the last row.

constexpr int QUERIES = 64 * GROUPS, QUERY_PANEL = QUERIES * 128, KEY_PANEL = KEYS * 128, VALUES = PANELS * KEY_PANEL;
// What one lane's weights of a round may add up to. It is far inside the range of f16.
constexpr float MOST_WEIGHT = 4096;

// A place in a ring. Each slot has a barrier that says it is full, and one that says it is empty again.
template <class Slots, class Barriers> struct Ring {
    int slot = 0, parity = 0;

    DEVICE int bytes() const { return Slots::at(slot); }
    DEVICE int full() const { return Barriers::at(slot); }
    DEVICE int empty() const { return full() + 8; }

    DEVICE void next() {
        if (++slot == Slots::COUNT) slot = 0, parity ^= 1;
    }

    static DEVICE void init() {
        for (int i = 0; i < Slots::COUNT; i++) barrier_init(Barriers::at(i), 1), barrier_init(Barriers::at(i) + 8, 4 * GROUPS);
    }

    DEVICE void claim() const { barrier_await(empty(), parity ^ 1), barrier_arrive_expecting(full(), Slots::ITEM); }
    DEVICE void await() const { barrier_await(full(), parity); }

    DEVICE void release() {
        if (threadIdx.x % 32 == 0) barrier_arrive(empty());
        next();
    }
};
typedef Ring<SharedQueries, SharedQueryBarriers> QueryRing;
typedef Ring<SharedSlots, SharedSlotBarriers> KeyRing;

struct Work {
    int batch, head, first_query, key_count;

    // Under a causal order the last queries see the most keys, so they start first.
    DEVICE Work(const Args& p, int tile) {
        const int within = CAUSAL ? 0 : p.query_tiles.take(tile);
        head = p.heads.take(tile), batch = p.batches.take(tile);
        first_query = (CAUSAL ? p.query_tiles.value - 1 - tile : within) * QUERIES;
        key_count = CAUSAL ? smaller(p.keys, first_query + QUERIES) : p.keys;
    }
};

DEVICE void produce(const Args& p) {
    QueryRing queries;
    KeyRing keys;
    for (int tile = blockIdx.x; tile < p.tiles; tile += gridDim.x, queries.next()) {
        const Work work(p, tile);
        auto load = [&](int offset, int panel_bytes, const TensorMap& map, int barrier, int row) {
            UNROLLED for (int i = 0; i < PANELS; i++) {
                copy_box(offset + i * panel_bytes, &map, barrier, 64 * i, row, work.head, work.batch);
            }
        };
        queries.claim();
        load(queries.bytes(), QUERY_PANEL, p.q_map, queries.full(), work.first_query);
        _Pragma("unroll 1") for (int first = 0; first < work.key_count; first += KEYS, keys.next()) {
            keys.claim();
            load(keys.bytes(), KEY_PANEL, p.k_map, keys.full(), first);
            load(keys.bytes() + VALUES, KEY_PANEL, p.v_map, keys.full(), first);
        }
    }
}

// Two groups take the tensor cores in turn, which keeps their exponentials apart. More of them fill the gaps unaided.
constexpr bool TURNS = GROUPS == 2;

struct Turn {
    int group, parity = group == 0;

    DEVICE void await() {
        if (TURNS) barrier_await(SharedTurns::at(group), parity), parity ^= 1;
        warpgroup_fence();
    }

    DEVICE void pass() const {
        if (TURNS && threadIdx.x % 32 == 0) barrier_arrive(SharedTurns::at(group + 1 == GROUPS ? 0 : group + 1));
    }
};

// What one warp knows of its sixteen queries. Index h stands for row lane / 4 + 8 h.
struct Warp {
    float scores[KEYS / 2], sums[32 * PANELS] = {};
    unsigned weights[KEYS / 16][4];
    float peak[2] = {-INFINITE, -INFINITE}, total[2] = {};

    static DEVICE int row_of(int h) { return (threadIdx.x / 32 - 4) * 16 + h * 8 + threadIdx.x % 32 / 4; }
    static DEVICE int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

    DEVICE void score(int queries, int keys) {
        const u64 a = tile_descriptor(queries), b = tile_descriptor(keys);
        UNROLLED for (int d = 0; d < HEAD / 16; d++) {
            const int chunk = d % 4 * 2;
            warpgroup_multiply<T>(scores, a + d / 4 * (QUERY_PANEL >> 4) + chunk, b + d / 4 * (KEY_PANEL >> 4) + chunk, d > 0);
        }
    }

    DEVICE void gather(int values) {
        const u64 b = transposed_descriptor(values, KEY_PANEL);
        UNROLLED for (int j = 0; j < KEYS / 16; j++) warpgroup_multiply_transposed<T>(sums, weights[j], b + j * 128, true);
    }

    DEVICE void await(Turn& turn) {
        warpgroup_commit(), turn.pass(), warpgroup_await<0>();
        UNROLLED for (int i = 0; i < KEYS / 2; i++) pin_register(scores[i]);
        UNROLLED for (int i = 0; i < 32 * PANELS; i++) pin_register(sums[i]);
    }

    DEVICE void hide(const Args& p, const Work& work, int first_key) {
#if MASKED
        UNROLLED for (int h = 0; h < 2; h++) {
            const int query = MASK_PER_QUERY ? smaller(work.first_query + row_of(h), p.queries - 1) : 0;
            const T* mask = p.mask + (i64)work.batch * p.mask_batch + (i64)work.head * p.mask_head + query * p.mask_row;
            UNROLLED for (int j = 0; j < KEYS / 4; j++) {
                const int i = j / 2 * 4 + h * 2 + j % 2, key = smaller(first_key + column_of(i), p.keys - 1);
                scores[i] = scores[i] * p.scale + convert<float>(mask[key * p.mask_key]);
            }
        }
#endif
        if (first_key + KEYS <= (CAUSAL ? smaller(p.keys, work.first_query + 1) : p.keys)) return;
        UNROLLED for (int h = 0; h < 2; h++) {
            const int end = (CAUSAL ? smaller(p.keys, work.first_query + row_of(h) + 1) : p.keys) - first_key - column_of(0);
            UNROLLED for (int j = 0; j < KEYS / 4; j++) {
                if (j / 2 * 8 + j % 2 >= end) scores[j / 2 * 4 + h * 2 + j % 2] = -INFINITE;
            }
        }
    }

    DEVICE float base(int h) const { return peak[h] == -INFINITE ? 0 : peak[h]; }

    DEVICE void raise_peaks(float unit) {
        UNROLLED for (int h = 0; h < 2; h++) {
            const float before = peak[h];
            UNROLLED for (int i = h * 2; i < KEYS / 2; i += 4) peak[h] = fmaxf(peak[h], fmaxf(scores[i], scores[i + 1]));
            peak[h] = max_across<4>(peak[h]);
            const float decay = quick_exp2((before - base(h)) * unit);
            total[h] *= decay;
            UNROLLED for (int i = h * 2; i < 32 * PANELS; i += 4) sums[i] *= decay, sums[i + 1] *= decay;
        }
    }

    DEVICE void take_powers(float unit, float (&own)[2]) {
        UNROLLED for (int i = 0; i < KEYS / 4; i++) {
            float pair[2];
            UNROLLED for (int j = 0; j < 2; j++) {
                const float score = scores[2 * i + j], shift = base(i % 2);
                // A mask may hold the most negative number, which must not be scaled before the subtraction.
                pair[j] = quick_exp2(MASKED ? (score - shift) * unit : __fmaf_rn(score, unit, -shift * unit));
            }
            own[i % 2] = i < 2 ? pair[0] + pair[1] : own[i % 2] + (pair[0] + pair[1]);
            weights[i / 4][i % 4] = narrow_pair<T>(pair[0], pair[1]);
        }
    }

    DEVICE void weigh(float unit) {
        float own[2];
        bool is_stale = warp_any(peak[0] == -INFINITE || peak[1] == -INFINITE);
        if (!is_stale) take_powers(unit, own), is_stale = warp_any(!(own[0] + own[1] <= MOST_WEIGHT));
        if (is_stale) raise_peaks(unit), take_powers(unit, own);
        total[0] += own[0], total[1] += own[1];
    }

    DEVICE void write(const Args& p, const Work& work) {
        WATCH watch;
        UNROLLED for (int h = 0; h < 2; h++) {
            const int query = work.first_query + row_of(h);
            const float all = sum_across<4>(total[h]);
            if (query >= p.queries) continue;
            const float scale = inverse_total(p, all);
            auto* const out = p.out + (i64)work.batch * p.out_batch + (i64)work.head * p.out_head + query * p.out_row;
            if (IS(ZEROED, All) && all != all) {
                const T* values = p.v + (i64)work.batch * p.v_batch + (i64)work.head * p.v_head;
                _Pragma("unroll 1") for (int column = threadIdx.x % 4; column < p.head; column += 4) {
                    const float value[1] = {unweighted<float>(p, values + column, CAUSAL ? smaller(p.keys, query + 1) : p.keys)};
                    watch.see(value[0]), STORE_RESULTS(out + column, value);
                }
                continue;
            }
            UNROLLED for (int i = h * 2; i < p.head / 2; i += 4) {
                const float pair[2] = {sums[i] * scale, sums[i + 1] * scale};
                watch.see(pair[0]), watch.see(pair[1]), STORE_RESULTS(out + column_of(i), pair);
            }
        }
        watch.report(p);
    }
};

DEVICE void consume(const Args& p, int group) {
    const float unit = (MASKED ? 1 : p.scale) * LOG2_E;
    QueryRing queries;
    // `keys` is a round ahead.
    KeyRing keys, values;
    Turn turn{group};
    for (int tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
        const Work work(p, tile);
        const int own = queries.bytes() + group * 64 * 128;
        Warp warp;
        queries.await(), keys.await();
        turn.await(), warp.score(own, keys.bytes()), warp.await(turn);
        _Pragma("unroll 1") for (int first = 0;; first += KEYS) {
            warp.hide(p, work, first), warp.weigh(unit), keys.next();
            if (first + KEYS >= work.key_count) break;
            keys.await();
            turn.await(), warp.gather(values.bytes() + VALUES), warp.score(own, keys.bytes()), warp.await(turn);
            values.release();
        }
        queries.release();
        turn.await(), warp.gather(values.bytes() + VALUES), warp.await(turn);
        values.release();
        warp.write(p, work);
    }
}

KERNEL(THREADS, 1) attention_warpgroup(const GRID_CONSTANT Args p) {
    if (threadIdx.x == 0) {
        prefetch_map(&p.q_map), prefetch_map(&p.k_map), prefetch_map(&p.v_map);
        for (int group = 0; group < GROUPS; group++) barrier_init(SharedTurns::at(group), 4);
        QueryRing::init(), KeyRing::init(), fence_async_proxy();
    }
    __syncthreads();
    await_inputs();
    if (threadIdx.x < 128) {
        give_up_registers<GROUPS == 3 ? 32 : 24>();
        if (threadIdx.x == 0) produce(p);
    } else {
        claim_registers<GROUPS == 2 ? 240 : GROUPS == 3 ? 160 : 112>();
        consume(p, warp_uniform(threadIdx.x / 128 - 1));
    }
}
