// Large matrix products and 2-D convolutions on Hopper: one block per multiprocessor walks over the tiles.
//
// One thread feeds the ring through TMA. Two warpgroups take whole tiles in turns, so that one runs its
// epilogue while the other keeps the tensor cores busy. Under F16X3 a group has registers for half a tile only. Both then
// work on each tile, and one takes its rows apart while the other multiplies.
//
// PAIRED blocks form clusters of two, whose tiles have the same columns. A slot is free once both have read it.

constexpr int HALVES = F16X3 ? 1 : TILE_ROWS / 64, STRIPS = TILE_COLUMNS / 64;
static_assert(THREADS == 3 * 128 && SharedPatches::COUNT == 8 * !DIRECT && SharedPatches::ITEM == 16 * 64 * sizeof(float));

// Gives a tile's number across, and leaves its number down.
DEVICE int take_column(const Args& p, int& tile) {
    int pair = tile >> PAIRED;
    const int column = p.column_tiles.take(pair);
    tile = PAIRED ? 2 * pair + tile % 2 : pair;
    return column;
}

DEVICE void produce(const Args& p) {
    Ring ring{SharedBarriers::at(0)};
    for (int tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
        int row = tile;
        const int column = take_column(p, row);
        TmaLoader(p, row_of_tile(p, row), column * TILE_COLUMNS).stream(p, 0, p.steps, ring);
    }
}

#if DIRECT
// The rows of `b` were loaded in an order that gives each lane eight adjacent columns in every 32, for two rows of each half.
struct Finisher {
    static constexpr int COUNT = TILE_COLUMNS / 32, ROWS = 2 * HALVES;
    // The runs of columns whose operands are fetched behind the product, in the registers that the sums leave.
    static constexpr int AHEAD = larger(smaller<int>(COUNT, (is_byte<T> ? 128 : 256) / ROWS / sizeof(Epilogue::Row)), 1);
    int first_row, first_column;
    Epilogue::Row operands[COUNT][ROWS];
    Epilogue epilogues[COUNT];

    DEVICE int row_of(int i) const { return first_row + i / 2 * 64 + i % 2 * 8; }
    DEVICE int column_of(const Args& p, int run) const { return smaller(first_column + run * 32, p.columns - 8); }

    DEVICE void fetch(const Args& p, int run) {
        UNROLLED for (int i = 0; i < ROWS; i++) {
            operands[run][i] = Epilogue::load_row(p, smaller(row_of(i), p.rows - 1), column_of(p, run));
        }
    }

    DEVICE Finisher(const Args& p, int tile) {
        first_column = take_column(p, tile) * TILE_COLUMNS + threadIdx.x % 4 * 8;
        first_row = row_of_tile(p, tile) + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
        epilogues[0].load_columns(p, column_of(p, 0));
        UNROLLED for (int run = 0; run < AHEAD; run++) fetch(p, run);
    }

    DEVICE void finish(const Args& p, Sum (&sums)[HALVES][TILE_COLUMNS / 2]) {
        UNROLLED for (int run = 0; run < COUNT; run++) {
            if (run + 1 < COUNT) epilogues[run + 1].load_columns(p, column_of(p, run + 1));
            real values[ROWS][8];
            UNROLLED for (int i = 0; i < ROWS; i++) {
                Sum own[8];
                UNROLLED for (int j = 0; j < 8; j++) own[j] = sums[i / 2][run * 16 + j / 2 * 4 + i % 2 * 2 + j % 2];
                to_real(p, epilogues[run], row_of(i), column_of(p, run), own, values[i]);
                epilogues[run].apply(p, operands[run][i], values[i]);
            }
            if (run + AHEAD < COUNT) fetch(p, run + AHEAD);
            UNROLLED for (int i = 0; i < ROWS; i++) {
                if (row_of(i) < p.rows && first_column + run * 32 < p.columns) Epilogue::write(p, row_of(i), column_of(p, run), values[i]);
            }
        }
    }
};
#else
// A patch's 16-byte chunks are swizzled so that neither its fragments nor its rows meet bank conflicts.
DEVICE int patch_offset(int row, int column) { return row * 256 + (column * 4 ^ (row & 3) << 5 ^ (column >> 5) << 4); }

// One warp's part of a tile: sixteen rows of each half, finished patch by patch. Lanes form 4 rows of 8 columns.
struct Finisher {
    static constexpr int COUNT = HALVES * STRIPS, AHEAD = smaller(COUNT, 2);
    const int lane = threadIdx.x % 32, patch = SharedPatches::at(threadIdx.x / 32 - 4);
    int first_row, first_column;
    Epilogue::Row operands[COUNT][4];

    DEVICE int row_of(int index, int i) const { return first_row + index % HALVES * 64 + i * 4; }
    DEVICE int column_of(int index) const { return first_column + index / HALVES * 64; }

    DEVICE void fetch(const Args& p, int index) {
        UNROLLED for (int i = 0; i < 4; i++) {
            operands[index][i] =
                Epilogue::load_row(p, smaller(row_of(index, i), p.rows - 1), smaller(column_of(index), p.columns - 8));
        }
    }

    DEVICE Finisher(const Args& p, int tile) {
        first_column = take_column(p, tile) * TILE_COLUMNS + lane % 8 * 8;
        first_row = row_of_tile(p, tile) + (F16X3 ? threadIdx.x / 32 - 4 : threadIdx.x / 32 % 4) * 16 + lane / 8;
        UNROLLED for (int index = 0; index < AHEAD; index++) fetch(p, index);
    }

    DEVICE void finish(const Args& p, Sum (&sums)[HALVES][TILE_COLUMNS / 2]) {
        Epilogue epilogue;
        UNROLLED for (int index = 0; index < COUNT; index++) {
            const int column = column_of(index);
            if (index % HALVES == 0) epilogue.load_columns(p, smaller(column, p.columns - 8));
            __syncwarp();
            UNROLLED for (int j = 0; j < 16; j++) {
                const Sum* from = sums[index % HALVES] + index / HALVES * 32 + j * 2;
                const Sum pair[2] = {from[0], from[1]};
                store(shared_at<Sum>(patch + patch_offset(j % 2 * 8 + lane / 4, j / 2 * 8 + lane % 4 * 2)), pair);
            }
            if (index + AHEAD < COUNT) fetch(p, index + AHEAD);
            __syncwarp();
            UNROLLED for (int i = 0; i < 4; i++) {
                Sum own[8];
                UNROLLED for (int j = 0; j < 8; j += 4) {
                    const Pack<Sum, 4> piece =
                        load<4>(shared_at<Sum>(patch + patch_offset(i * 4 + lane / 8, lane % 8 * 8 + j)));
                    UNROLLED for (int k = 0; k < 4; k++) own[j + k] = piece[k];
                }
                real values[8];
                to_real(p, epilogue, row_of(index, i), smaller(column, p.columns - 8), own, values);
                epilogue.apply(p, operands[index][i], values);
                if (row_of(index, i) < p.rows && column < p.columns)
                    Epilogue::write(p, row_of(index, i), column, values);
            }
        }
    }
};
#endif

#if F16X3
static_assert(TILE_ROWS == 128);

DEVICE void consume(const Args& p, int) {
    Ring ring{SharedBarriers::at(0)};
    for (int tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
        int row = tile;
        const int column = take_column(p, row) * TILE_COLUMNS;
        const F16x3::Scales scales(p, 0, column);
        F16x3 product(threadIdx.x / 32 - 4);
        product.multiply(ring, p.steps);
        product.finish(p, scales, 0, row_of_tile(p, row), column, 0, p.plain_depth);
        Finisher finisher(p, tile);
        float sums[1][TILE_COLUMNS / 2];
        UNROLLED for (int i = 0; i < TILE_COLUMNS / 2; i++) sums[0][i] = product.sums[i];
        finisher.finish(p, sums);
    }
}
#else
DEVICE void release(int barrier) {
    if (threadIdx.x % 32 == 0) barrier_arrive(barrier);
    if (PAIRED && threadIdx.x % 32 == 1) barrier_arrive_in(blockIdx.x % 2 ^ 1, barrier);
}

DEVICE void consume(const Args& p, int group) {
    const bool leader = threadIdx.x % 32 == 0;
    const u64 descriptor = tile_descriptor(0);
    Ring ring{SharedBarriers::at(0)};
    ring.skip(group * p.steps);
    int turn = group ^ 1;
    for (int tile = blockIdx.x + group * gridDim.x; tile < p.tiles; tile += 2 * gridDim.x, turn ^= 1) {
        Finisher finisher(p, tile);
        Sum sums[HALVES][TILE_COLUMNS / 2];
        // Taking turns also keeps a group from mistaking an earlier phase of a slot for its own.
        barrier_await(SharedTurns::at(group), turn);
        int previous = 0;
        _Pragma("unroll 1") for (int step = 0; step < p.steps; step++, ring.next()) {
            barrier_await(ring.full(), ring.parity);
            const u64 a = descriptor + (ring.bytes() >> 4), b = a + (A_SLOT >> 4);
            warpgroup_fence();
            UNROLLED for (int chunk = 0; chunk < 8; chunk += 2) {
                UNROLLED for (int half = 0; half < HALVES; half++) {
                    warpgroup_multiply<T>(sums[half], a + half * 512 + chunk, b + chunk, step > 0 || chunk > 0);
                }
            }
            warpgroup_commit();
            warpgroup_await<1>();
            if (step > 0) release(previous);
            previous = ring.empty();
        }
        if (leader) barrier_arrive(SharedTurns::at(group ^ 1));
        warpgroup_await<0>();
        release(previous);
        UNROLLED for (int half = 0; half < HALVES; half++) {
            UNROLLED for (int i = 0; i < TILE_COLUMNS / 2; i++) pin_register(sums[half][i]);
        }
        ring.skip(p.steps);
        finisher.finish(p, sums);
    }
}
#endif

KERNEL(THREADS, 1) gemm_persistent(const GRID_CONSTANT Args p) {
    if (threadIdx.x == 0) {
        barrier_init(SharedTurns::at(0), 4), barrier_init(SharedTurns::at(1), 4);
        Ring{SharedBarriers::at(0)}.init(p, F16X3 || PAIRED ? 8 : 4);
        if (PAIRED) share_barriers();
    }
    __syncthreads();
    if (PAIRED) cluster_share();
    await_inputs(p);
    if (threadIdx.x < 128) {
        give_up_registers<24>();
        if (threadIdx.x == 0) produce(p), await_overlapped(p);
    } else {
        claim_registers<240>();
        consume(p, warp_uniform(threadIdx.x / 128 - 1));
    }
    // No block may leave while the other still reaches its barriers.
    if (PAIRED) __syncwarp(), cluster_meet();
}
