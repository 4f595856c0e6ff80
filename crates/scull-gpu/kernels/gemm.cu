// Matrix products and convolutions (implicit GEMM): out[row, column] = sum over k of a[row, k] * b[column, k].
//
// A block computes a TILE_ROWS x TILE_COLUMNS tile. The blocks of a cluster split k (split-K), and add their tiles in rank order.
//
// TMA        one more warp feeds the ring through TMA; otherwise all threads load with cp.async
// WORKERS    the threads without that warp
// ENGINE     plain arithmetic, warp products (mma.sync) or warpgroup products (wgmma)
// F16X3      whether the last two take f32 operands apart: see f16x3.cuh
// INTEGERS   whether the last two take bytes, of which those of `b` are signed
// FLOAT8     whether they take bytes that are codes of e4m3
// ROWS       whether `a` is a matrix, or its rows are the windows of a plain or a transposed convolution
// PHASE_AXES if not 0, a column is a (phase, filter) of a transposed convolution over so many axes: see phases.rs
// GAPS       whether some phases have no tap for the first input of their window, and a weight of zero instead
// A_BYTES    the width of one load of `a`; channel counts and strides are multiples of it
// IN_FLIGHT  how many steps of warpgroup products may be unfinished when the next begins

#if !TMA
constexpr int AHEAD = STAGES - 1 - IN_FLIGHT;

// Loads one operand's rows. Rows past the end repeat the last one: their results are never stored.
template <int ROWS, int BYTES> struct MatrixLoader {
    static constexpr int LANES = 128 / BYTES, PASS = WORKERS / LANES, PASSES = divide_up(ROWS, PASS);
    const T* base;
    int offsets[PASSES], depth;

    DEVICE MatrixLoader(const T* matrix, int stride, int first, int count, int depth)
        : base(opaque(matrix + (i64)first * stride)), depth(depth) {
        UNROLLED for (int i = 0; i < PASSES; i++) {
            offsets[i] = smaller<int>(threadIdx.x / LANES + i * PASS, count - 1 - first) * stride;
        }
    }

    DEVICE void load(const Args& p, int step, int slot) const {
        const int byte = threadIdx.x % LANES * BYTES, k = step * STEP + byte / (int)sizeof(T);
        UNROLLED for (int i = 0; i < PASSES; i++) {
            const int row = threadIdx.x / LANES + i * PASS;
            if (ROWS % PASS == 0 || row < ROWS) {
                copy_async<BYTES>(slot + swizzled(row, byte), base + (offsets[i] + k), k < depth);
            }
        }
    }
};

// Rounds the floats of `a` that this thread has copied, with either loader. TMA rounds what it loads, and
// `b` was rounded when it was packed.
DEVICE void round_own_copies(int slot) {
    constexpr int N = A_BYTES / 4, LANES = 128 / A_BYTES, PASS = WORKERS / LANES;
    UNROLLED for (int i = 0; i < divide_up(TILE_ROWS, PASS); i++) {
        const int row = threadIdx.x / LANES + i * PASS;
        if (TILE_ROWS % PASS != 0 && row >= TILE_ROWS) break;
        float* const own = shared_at<float>(slot + swizzled(row, threadIdx.x % LANES * A_BYTES));
        const Pack<float, N> copied = load<N>(own);
        float rounded[N];
        UNROLLED for (int j = 0; j < N; j++) rounded[j] = round_to_tf32(copied[j]);
        store(own, rounded);
    }
}

#if !IS(ROWS, Matrix)
// Loads rows of the im2col matrix without building it: k counts taps, and channels within a tap.
struct WindowLoader {
    static constexpr int LANES = 128 / A_BYTES, PASS = WORKERS / LANES, PASSES = TILE_ROWS / PASS;
    const T* base;
    int origin[PASSES], z[PASSES], y[PASSES], x[PASSES];

    DEVICE WindowLoader(const Args& p, const T* image, int first) : base(opaque(image)) {
        UNROLLED for (int i = 0; i < PASSES; i++) {
            int rest = smaller<int>(first + threadIdx.x / LANES + i * PASS, p.rows - 1);
            x[i] = p.out_x.take(rest), y[i] = p.out_y.take(rest), z[i] = VOLUME ? p.out_z.take(rest) : 0;
            if (IS(ROWS, Windows)) {
                x[i] = x[i] * p.stride_x.value - p.pad_x, y[i] = y[i] * p.stride_y.value - p.pad_y;
                z[i] = VOLUME ? z[i] * p.stride_z.value - p.pad_z : 0;
                origin[i] = (((rest * p.in_z + z[i]) * p.in_y + y[i]) * p.in_x + x[i]) * p.a_stride;
            } else {
                x[i] += p.pad_x, y[i] += p.pad_y, z[i] += p.pad_z;
                origin[i] = rest;
            }
        }
    }

    // The input position that a transposed convolution sends to `position`, or -1.
    static DEVICE int source(int position, const Divisor& stride) {
        return position < 0 || stride.take(position) != 0 ? -1 : position;
    }

    DEVICE void load(const Args& p, int step, int slot) const {
        const int byte = threadIdx.x % LANES * A_BYTES, k = step * STEP + byte / (int)sizeof(T);
        int tap = k;
        const int channel = p.channels.take(tap), dx = p.taps_x.take(tap) * p.dilation_x;
        const int dy = (VOLUME ? p.taps_y.take(tap) : tap) * p.dilation_y, dz = VOLUME ? tap * p.dilation_z : 0;
        const int shift = ((dz * p.in_y + dy) * p.in_x + dx) * p.a_stride + channel;
        UNROLLED for (int i = 0; i < PASSES; i++) {
            int at_x = x[i] + dx, at_y = y[i] + dy, at_z = z[i] + dz, offset = origin[i] + shift;
            if (IS(ROWS, TransposedWindows)) {
                at_x = source(x[i] - dx, p.stride_x), at_y = source(y[i] - dy, p.stride_y);
                at_z = source(z[i] - dz, p.stride_z);
                offset = (((origin[i] * p.in_z + at_z) * p.in_y + at_y) * p.in_x + at_x) * p.a_stride + channel;
            }
            const bool valid =
                (k < p.depth) & inside(at_x, p.in_x) & inside(at_y, p.in_y) & (!VOLUME || inside(at_z, p.in_z));
            copy_async<A_BYTES>(slot + swizzled(threadIdx.x / LANES + i * PASS, byte), base + offset, valid);
        }
    }
};
#endif
#endif

// The finished tile passes through shared memory, so that the epilogue sees V adjacent columns per thread. Swapping
// the halves of every other run of 32 columns keeps its reads free of bank conflicts.
constexpr int SUMS = SharedSums::at(0), SUMS_STRIDE = SharedSums::ITEM / sizeof(real);
DEVICE int sum_index(int row, int column) { return row * SUMS_STRIDE + (column ^ (column >> 3 & 4)); }

#if F16X3
// Each warp has sixteen whole rows of the tile.
struct Engine : F16x3 {
    Parts parts;

    DEVICE Engine() : F16x3(threadIdx.x / 32) {}

#if !TMA
    DEVICE void multiply(int slot) { parts = take_apart(slot), start(slot, parts); }
    DEVICE void end_step() { F16x3::await(), add(parts); }
#endif

    DEVICE void spill() {
        UNROLLED for (int j = 0; j < COUNT / 2; j++) {
            const float pair[2] = {sums[j * 2], sums[j * 2 + 1]};
            store(shared_at<float>(SUMS) + sum_index(first_row + j % 2 * 8 + lane / 4, j / 2 * 8 + lane % 4 * 2), pair);
        }
    }
};
#elif IS(ENGINE, Plain)
struct Engine {
    static constexpr int ACROSS = 16, DOWN = WORKERS / ACROSS, N = 16 / sizeof(T);
    static constexpr int ROWS = TILE_ROWS / DOWN, COLUMNS = TILE_COLUMNS / ACROSS;
    real sums[ROWS][COLUMNS] = {};

    DEVICE void multiply(int slot) {
        _Pragma("unroll 2") for (int byte = 0; byte < 128; byte += 16) {
            Pack<T, N> b[COLUMNS];
            UNROLLED for (int j = 0; j < COLUMNS; j++) {
                b[j] = load<N>(shared_at<T>(slot + A_SLOT + swizzled(threadIdx.x % ACROSS + j * ACROSS, byte)));
            }
            UNROLLED for (int i = 0; i < ROWS; i++) {
                const Pack<T, N> a = load<N>(shared_at<T>(slot + swizzled(threadIdx.x / ACROSS + i * DOWN, byte)));
                UNROLLED for (int k = 0; k < N; k++) {
                    UNROLLED for (int j = 0; j < COLUMNS; j++) {
                        sums[i][j] += convert<real>(a[k]) * convert<real>(b[j][k]);
                    }
                }
            }
        }
    }

    template <int PENDING> DEVICE void await() {}

    DEVICE void spill() {
        UNROLLED for (int i = 0; i < ROWS; i++) {
            UNROLLED for (int j = 0; j < COLUMNS; j++) {
                shared_at<real>(SUMS)[sum_index(threadIdx.x / ACROSS + i * DOWN, threadIdx.x % ACROSS + j * ACROSS)] =
                    sums[i][j];
            }
        }
    }
};
#else
struct Engine {
    // Warps form a grid over the tile; each holds ROWS x COLUMNS fragments of 16 x 8.
    static constexpr int ACROSS = IS(ENGINE, Warpgroup) ? 1 : 2, DOWN = WORKERS / 32 / ACROSS;
    static constexpr int ROWS = TILE_ROWS / DOWN / 16, COLUMNS = TILE_COLUMNS / ACROSS / 8;
    const int lane = threadIdx.x % 32;
    const int first_row = threadIdx.x / 32 / ACROSS * ROWS * 16, first_column = threadIdx.x / 32 % ACROSS * COLUMNS * 8;
    Sum sums[ROWS][COLUMNS * 4] = {};

#if IS(ENGINE, Warp)
    DEVICE void multiply(int slot) {
        UNROLLED for (int byte = 0; byte < 128; byte += 32) {
            unsigned a[ROWS][4], b[4];
            UNROLLED for (int i = 0; i < ROWS; i++) {
                load_matrices(a[i], slot + swizzled(first_row + i * 16 + lane % 16, byte + lane / 16 * 16));
            }
            UNROLLED for (int j = 0; j < COLUMNS; j += 2) {
                const int column = first_column + j * 8 + lane / 16 * 8 + lane % 8;
                load_matrices(b, slot + A_SLOT + swizzled(column, byte + lane / 8 % 2 * 16));
                UNROLLED for (int i = 0; i < ROWS; i++) {
                    mma<T>(sums[i] + j * 4, a[i], b[0], b[1]);
                    mma<T>(sums[i] + j * 4 + 4, a[i], b[2], b[3]);
                }
            }
        }
    }

    template <int PENDING> DEVICE void await() {}
#else
    const u64 descriptor = tile_descriptor(0);
    const int group = TILE_ROWS > 64 ? warp_uniform(threadIdx.x / 128) : 0;

    DEVICE void multiply(int slot) {
        const u64 a = descriptor + ((slot + group * 64 * 128) >> 4), b = descriptor + ((slot + A_SLOT) >> 4);
        warpgroup_fence();
        UNROLLED for (int chunk = 0; chunk < 8; chunk += 2) warpgroup_multiply<T>(sums[0], a + chunk, b + chunk, true);
        warpgroup_commit();
    }

    template <int PENDING> DEVICE void await() {
        warpgroup_await<PENDING>();
        if (PENDING == 0) {
            UNROLLED for (int i = 0; i < COLUMNS * 4; i++) pin_register(sums[0][i]);
        }
    }
#endif

    DEVICE void spill() {
        UNROLLED for (int i = 0; i < ROWS; i++) {
            UNROLLED for (int j = 0; j < COLUMNS * 2; j++) {
                const int row = first_row + i * 16 + j % 2 * 8 + lane / 4,
                          column = first_column + j / 2 * 8 + lane % 4 * 2;
                const Sum pair[2] = {sums[i][j * 2], sums[i][j * 2 + 1]};
                store(shared_at<Sum>(SUMS) + sum_index(row, column), pair);
            }
        }
    }
};
#endif

// Runs the epilogue over this block's share of the tile's rows. A thread keeps its V columns and walks down.
struct Finisher {
    // With few registers to each thread, the scales of integer sums leave room for fewer rows.
    static constexpr int MOST_ROWS = is_byte<T> && TMA && TILE_ROWS > 64 && TILE_COLUMNS <= 64 ? 2 : 4;
    static constexpr int LANES = TILE_COLUMNS / V, PASS = WORKERS / LANES,
                         BATCH = smaller(divide_up(TILE_ROWS, PASS), MOST_ROWS);
    static constexpr int PIECE = V < 4 ? V : 4;
    Epilogue epilogue;
    Epilogue::Row operands[BATCH];
    int tile_column, column, begin, end, first_row;
#if PHASE_AXES
    int phase[3];
#endif
#if GAPS
    const T *image, *weights;
#endif

    DEVICE Finisher(const Args& p, int batch, int tile_row, int first_column, int rank) {
        tile_column = threadIdx.x % LANES * V, column = first_column + tile_column;
        const int share = p.split.quotient(TILE_ROWS + p.split.value - 1);
        const bool live = threadIdx.x < PASS * LANES && column < p.columns;
        begin = rank * share + threadIdx.x / LANES;
        end = live ? smaller(smaller(rank * share + share, TILE_ROWS), p.rows - tile_row) : 0;
#if GAPS
        image = p.image + (i64)batch * p.a_batch, weights = p.weights + (i64)batch * p.b_batch + (i64)column * p.weights_stride;
#endif
#if PHASE_AXES
        int rest = column;
        column = p.filters.take(rest);
        UNROLLED for (int axis = 2; axis >= 3 - PHASE_AXES; axis--) phase[axis] =
            p.phases[axis].take(rest) - p.cropped[axis];
#endif
        first_row = tile_row + batch * p.batch_rows, column += batch * p.batch_columns;
        if (live) epilogue.load_columns(p, column);
    }

    // Negative for a phase that lies outside the output.
    DEVICE int output_row(const Args& p, int row) const {
        row += first_row;
#if PHASE_AXES
        int pixel = 0, pixels = 1;
        bool valid = true;
        UNROLLED for (int axis = 2; axis >= 3 - PHASE_AXES; axis--) {
            const int at = p.grid[axis].take(row) * p.phases[axis].value + phase[axis];
            valid &= inside(at, p.sizes[axis]), pixel += at * pixels, pixels *= p.sizes[axis];
        }
        return valid ? row * pixels + pixel : -1;
#else
        return row;
#endif
    }

#if GAPS
    // One result, from the inputs that it has a tap for. A weight of zero lets in an infinity or a NaN beside them.
    DEVICE real without_gaps(const Args& p, int row, const T* filter) const {
        int cell[3], index = first_row + row;
        UNROLLED for (int axis = 2; axis >= 0; axis--) cell[axis] = p.grid[axis].take(index);
        real sum = 0;
        _Pragma("unroll 1") for (int tap = 0; tap < p.taps[0].value * p.taps[1].value * p.taps[2].value; tap++) {
            int rest = tap, pixel = 0, pixels = 1;
            bool is_read = true;
            UNROLLED for (int axis = 2; axis >= 3 - PHASE_AXES; axis--) {
                const int own = p.taps[axis].take(rest), at = cell[axis] + own * p.dilations[axis] - p.before[axis];
                is_read &= inside(at, p.inputs[axis]) && (own > 0 || phase[axis] + p.cropped[axis] < p.filled[axis]);
                pixel += at * pixels, pixels *= p.inputs[axis];
            }
            const T* values = image + (i64)(index * pixels + pixel) * p.image_stride;
            _Pragma("unroll 1") for (int i = 0; is_read && i < p.tap_depth; i++) {
                sum += convert<real>(values[i]) * convert<real>(filter[tap * p.tap_depth + i]);
            }
        }
        return sum;
    }
#endif

    DEVICE void fetch(const Args& p, int row) {
        UNROLLED for (int i = 0; i < BATCH; i++) {
            const int target = output_row(p, row + i * PASS);
            if (row + i * PASS < end && (!PHASE_AXES || target >= 0))
                operands[i] = Epilogue::load_row(p, target, column);
        }
    }

    DEVICE void add_sums(Sum (&values)[V], const unsigned char* memory, int row) const {
        UNROLLED for (int i = 0; i < V; i += PIECE) {
            const Pack<Sum, PIECE> piece = load<PIECE>((const Sum*)(memory + SUMS) + sum_index(row, tile_column + i));
            UNROLLED for (int j = 0; j < PIECE; j++) values[i + j] += piece[j];
        }
    }

    // The first batch of operands has been fetched.
    DEVICE void finish(const Args& p) {
        _Pragma("unroll 1") for (int row = begin; row < end; row += BATCH * PASS) {
            Epilogue::Row ready[BATCH];
            UNROLLED for (int i = 0; i < BATCH; i++) ready[i] = operands[i];
            if (BATCH * PASS < TILE_ROWS) fetch(p, row + BATCH * PASS);
            UNROLLED for (int i = 0; i < BATCH; i++) {
                if (row + i * PASS >= end) break;
                const int target = output_row(p, row + i * PASS);
                if (PHASE_AXES && target < 0) continue;
                Sum sums[V];
                UNROLLED for (int j = 0; j < V; j++) sums[j] = -0.0f;
                if (!CLUSTERS || p.split.value == 1) add_sums(sums, shared_memory, row + i * PASS);
#if CLUSTERS
                else {
                    _Pragma("unroll 4") for (int rank = 0; rank < p.split.value; rank++) {
                        add_sums(sums, cluster_memory(rank), row + i * PASS);
                    }
                }
#endif
                real values[V];
                to_real(p, epilogue, target, column, sums, values);
#if GAPS
                UNROLLED for (int j = 0; j < V; j++) {
                    if (values[j] != values[j]) values[j] = without_gaps(p, row + i * PASS, weights + j * p.weights_stride);
                }
#endif
                epilogue.apply(p, ready[i], values);
                Epilogue::write(p, target, column, values);
            }
        }
    }
};

// The block's tile, and its share of the steps.
struct Work {
    int batch = blockIdx.x, rank, first_column, first_row, first, steps;

    DEVICE Work(const Args& p) {
        rank = p.split.take(batch);
        first_column = p.column_tiles.take(batch) * TILE_COLUMNS, first_row = row_of_tile(p, p.row_tiles.take(batch));
        first = p.split.quotient(rank * p.steps), steps = p.split.quotient((rank + 1) * p.steps) - first;
    }
};

// Small tiles have the registers to fetch the epilogue's operands behind the product.
constexpr bool EARLY = TILE_ROWS * TILE_COLUMNS / WORKERS <= (F16X3 ? 16 : 48);

#if TMA
DEVICE void produce(const Args& p, const Work& work, Ring ring) {
    const TmaLoader loader(p, work.first_row, work.first_column);
    const int ahead = work.first + smaller(STAGES, work.steps), end = work.first + work.steps;
    if (!p.b_constant) await_inputs(p);
    Ring early = ring;
    _Pragma("unroll 1") for (int step = work.first; step < ahead; step++, early.next()) loader.load_b(p, step, early);
    if (p.b_constant) await_inputs(p);
    _Pragma("unroll 1") for (int step = work.first; step < ahead; step++, ring.next()) loader.load_a(p, step, ring);
    loader.stream(p, ahead, end, ring);
    // Any sooner, it would hold up this product's own weights.
    prefetch_upcoming(p);
}

DEVICE void multiply(const Args& p, const Work& work, Engine& engine, Finisher& finisher) {
    Ring ring{p.shared_barriers};
    if (threadIdx.x == WORKERS) ring.init(p, WORKERS / 32);
    __syncthreads();
    if (warp_uniform(threadIdx.x >= WORKERS)) {
        if (threadIdx.x == WORKERS) produce(p, work, ring);
        __syncwarp();
        return;
    }
    await_inputs(p);
    if (EARLY) finisher.fetch(p, finisher.begin);
#if F16X3
    engine.multiply(ring, work.steps);
#else
    _Pragma("unroll 1") for (int step = 0, previous = 0; step < work.steps; step++, ring.next()) {
        barrier_await(ring.full(), ring.parity);
        engine.multiply(ring.bytes());
        engine.await<1>();
        if (step > 0 && threadIdx.x % 32 == 0) barrier_arrive(previous);
        previous = ring.empty();
    }
    engine.await<0>();
#endif
}
#else
DEVICE void multiply(const Args& p, const Work& work, Engine& engine, Finisher& finisher) {
    const int first = work.first, steps = work.steps;
    const MatrixLoader<TILE_COLUMNS, 16> b(p.b + (i64)work.batch * p.b_batch, p.b_stride, work.first_column, p.columns,
                                           F16X3 ? p.b_stride : p.depth);
    if (!p.b_constant) await_inputs(p);
    _Pragma("unroll 1") for (int step = 0; step < smaller(AHEAD, steps); step++)
        b.load(p, first + step, step * SLOT + A_SLOT);
#if !IS(ROWS, Matrix)
    const WindowLoader a(p, p.a + (i64)work.batch * p.a_batch, work.first_row);
#else
    const MatrixLoader<TILE_ROWS, A_BYTES> a(p.a + (i64)work.batch * p.a_batch, p.a_stride, work.first_row, p.rows,
                                             p.depth);
#endif

    if (p.b_constant) await_inputs(p);
    _Pragma("unroll 1") for (int step = 0; step < AHEAD; step++) {
        if (step < steps) a.load(p, first + step, step * SLOT);
        commit_copies();
    }
    if (EARLY) finisher.fetch(p, finisher.begin);
    if (threadIdx.x == 0) prefetch_upcoming(p);
    int reading = 0, writing = AHEAD * SLOT;
    _Pragma("unroll 1") for (int step = 0; step < steps; step++) {
        await_copies<AHEAD - 1>();
        if (!IS(ENGINE, Plain) && !F16X3 && same_type<T, float>) round_own_copies(reading);
#if IS(ENGINE, Warpgroup)
        fence_async_proxy();
#endif
        __syncthreads();
        if (IS(ENGINE, Warpgroup)) engine.multiply(reading);
        if (step + AHEAD < steps) {
            a.load(p, first + step + AHEAD, writing);
            b.load(p, first + step + AHEAD, writing + A_SLOT);
        }
        commit_copies();
        if (!IS(ENGINE, Warpgroup)) engine.multiply(reading);
#if F16X3
        engine.end_step();
#else
        engine.await<IN_FLIGHT>();
#endif
        reading = reading == (STAGES - 1) * SLOT ? 0 : reading + SLOT;
        writing = writing == (STAGES - 1) * SLOT ? 0 : writing + SLOT;
    }
#if !F16X3
    engine.await<0>();
#endif
}
#endif

KERNEL(THREADS, BLOCKS) gemm(const GRID_CONSTANT Args p) {
    const Work work(p);
    Finisher finisher(p, work.batch, work.first_row, work.first_column, work.rank);
    Engine engine;
#if F16X3
    const F16x3::Scales scales(p, work.batch, work.first_column);
    multiply(p, work, engine, finisher);
    if (!TMA || warp_uniform(threadIdx.x < WORKERS)) {
        const int begin = first_k(p, work.first), end = first_k(p, work.first + work.steps);
        engine.finish(p, scales, work.batch, work.first_row, work.first_column, begin, end);
    }
#else
    multiply(p, work, engine, finisher);
#endif

    __syncthreads();
    if (!TMA || threadIdx.x < WORKERS) engine.spill();
    if (!EARLY) finisher.fetch(p, finisher.begin);
#if CLUSTERS
    if (p.split.value > 1) cluster_share();
    else __syncthreads();
    finisher.finish(p);
    // No block may leave while another still reads its sums.
    if (p.split.value > 1) __syncwarp(), cluster_meet();
#else
    __syncthreads();
    finisher.finish(p);
#endif
    await_overlapped(p);
}
