// What both product kernels share. Each streams `a` and `b` through a ring of STAGES slots in shared memory, 128 bytes
// of k per step. A slot holds the tile's rows of `a`, then those of `b`. The 16-byte chunks of a row are swizzled by
// the row's number: the one layout that TMA writes and every engine reads without bank conflicts.

constexpr int STEP = 128 / sizeof(T);
constexpr int A_SLOT = TILE_ROWS * 128, SLOT = SharedRing::ITEM;
static_assert(SharedRing::at(0) == 0 && SLOT == A_SLOT + TILE_COLUMNS * 128, "offsets in the ring count from its start");

DEVICE int swizzled(int row, int byte) { return row * 128 + (byte ^ (row & 7) << 4); }

// See `overlap.rs`.
DEVICE void await_inputs(const Args& p) { p.overlaps ? admit_next() : await_inputs(); }

DEVICE void await_overlapped(const Args& p) {
    if (p.overlaps && threadIdx.x == 0) await_inputs();
}

// Every other product walks its rows backwards, and so starts with those that the last one has left in L2.
DEVICE int row_of_tile(const Args& p, int index) {
    return (p.backwards ? p.row_tiles.value - 1 - index : index) * TILE_ROWS;
}

// TMA starts each tap of a window on a step of its own.
DEVICE int first_k(const Args& p, int step) {
#if TMA && !IS(ROWS, Matrix)
    const int channel = p.steps_per_tap.take(step) * STEP;
    return step * p.channels + channel;
#else
    return step * STEP;
#endif
}

#if INTEGERS
typedef int Sum;

// Gives back what the zero point was thought to add for the taps that lie in the padding.
DEVICE void mend_edges(const Args& p, int row, int column, int (&sums)[V]) {
#if PADDED_AXES
    // The taps inside the input are a box. `excesses` goes on with the sums over every box that starts at the first tap.
    int ends[3][2] = {};
    bool is_whole = true;
    UNROLLED for (int axis = 2; axis >= 3 - PADDED_AXES; axis--) {
        const int first = p.window_outputs[axis].take(row) * p.window_strides[axis] - p.window_before[axis];
        const Divisor& dilation = p.window_dilations[axis];
        UNROLLED for (int side = 0; side < 2; side++) {
            const int distance = larger(side * p.window_inputs[axis] - first, 0);
            ends[axis][side] = smaller(dilation.quotient(distance + dilation.value - 1), p.window_taps[axis]);
        }
        is_whole &= (ends[axis][0] == 0) & (ends[axis][1] == p.window_taps[axis]);
    }
    if (is_whole) return;
    const Pack<int, V> whole = load<V>(p.excesses + column);
    UNROLLED for (int j = 0; j < V; j++) sums[j] += whole[j];
    UNROLLED for (int corner = 0; corner < 1 << PADDED_AXES; corner++) {
        int box = 0, sign = 1;
        UNROLLED for (int axis = 3 - PADDED_AXES; axis < 3; axis++) {
            const bool is_far = corner >> (2 - axis) & 1;
            box = box * (p.window_taps[axis] + 1) + ends[axis][is_far], sign = is_far ? sign : -sign;
        }
        const Pack<int, V> excess = load<V>(p.excesses + (1 + box) * p.columns + column);
        UNROLLED for (int j = 0; j < V; j++) sums[j] -= sign * excess[j];
    }
#endif
}

DEVICE void to_real(const Args& p, const Epilogue& epilogue, int row, int column, Sum (&sums)[V], real (&values)[V]) {
    mend_edges(p, row, column, sums);
    UNROLLED for (int j = 0; j < V; j++) values[j] = epilogue.scaled(sums, j);
}
#else
typedef real Sum;

DEVICE void to_real(const Args&, const Epilogue& epilogue, int, int, Sum (&sums)[V], real (&values)[V]) {
#if FLOAT8
    UNROLLED for (int j = 0; j < V; j++) values[j] = epilogue.scaled(sums, j);
#else
    UNROLLED for (int j = 0; j < V; j++) values[j] = sums[j];
#endif
}
#endif

#if TMA
// A place in the ring. Each slot has a barrier that says it is full, and one that says it is empty again.
struct Ring {
    int barriers, slot = 0, parity = 0;

    DEVICE int bytes() const { return slot * SLOT; }
    DEVICE int full() const { return barriers + SharedBarriers::ITEM * slot; }
    DEVICE int empty() const { return full() + 8; }

    DEVICE void next() {
        if (++slot == STAGES) slot = 0, parity ^= 1;
    }

    DEVICE void skip(int steps) {
        slot += steps;
        parity ^= slot / STAGES & 1;
        slot %= STAGES;
    }

    // By one thread, before a barrier of the block.
    DEVICE void init(const Args& p, int reading_warps) const {
        prefetch_map(&p.a), prefetch_map(&p.b);
        for (int i = 0; i < STAGES; i++) {
            const Ring own{barriers, i};
            barrier_init(own.full(), 1), barrier_init(own.empty(), reading_warps);
        }
        fence_async_proxy();
    }
};

// Has TMA load a tile's operands. For windows it gathers `a` from an image, a tap at a time; channels
// past the end arrive as zeros and cancel the next tap's weights.
struct TmaLoader {
    int row, column, x, y;

    DEVICE TmaLoader(const Args& p, int first_row, int first_column) : row(first_row), column(first_column) {
#if !IS(ROWS, Matrix)
        x = p.out_x.take(row) * p.stride_x - p.pad_x, y = p.out_y.take(row) * p.stride_y - p.pad_y;
#endif
    }

    DEVICE void load_a(const Args& p, int step, const Ring& ring) const {
#if !IS(ROWS, Matrix)
        const int channel = p.steps_per_tap.take(step) * STEP, dx = p.taps_x.take(step);
        copy_windows(ring.bytes(), &p.a, ring.full(), channel, x, y, row, dx * p.dilation_x, step * p.dilation_y);
#else
        copy_box(ring.bytes(), &p.a, ring.full(), step * STEP, row);
#endif
    }

    // The first of a step's two loads.
    DEVICE void load_b(const Args& p, int step, const Ring& ring) const {
        barrier_arrive_expecting(ring.full(), SLOT);
        const int half = PAIRED ? blockIdx.x % 2 * (TILE_COLUMNS / 2) : 0, to = ring.bytes() + A_SLOT + half * 128;
        if (DIRECT) copy_groups<PAIRED>(to, &p.b, ring.full(), first_k(p, step), (column + half) / 32);
        else if (PAIRED) copy_box_to_pair(to, &p.b, ring.full(), first_k(p, step), column + half);
        else copy_box(to, &p.b, ring.full(), first_k(p, step), column);
    }

    // Loads steps as fast as the readers free their slots.
    DEVICE void stream(const Args& p, int first, int end, Ring& ring) const {
        _Pragma("unroll 1") for (int step = first; step < end; step++, ring.next()) {
            barrier_await(ring.empty(), ring.parity ^ 1);
            load_b(p, step, ring), load_a(p, step, ring);
        }
    }
};
#endif
