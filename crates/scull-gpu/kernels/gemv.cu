// A product with very few rows and constant weights: one warp per result, its weights read before the inputs are ready.
// A lane takes ITEMS pieces of WIDTH adjacent items of k.

KERNEL(THREADS, 1) gemv(const Args p) {
    const int lane = threadIdx.x % 32;
    int row = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
    const int column = p.columns.take(row);
    Pack<T, WIDTH> weights[ITEMS], inputs[ITEMS];
    UNROLLED for (int i = 0; i < ITEMS; i++) {
        const int k = (i * 32 + lane) * WIDTH;
        weights[i] = inputs[i] = {};
        if (k < p.depth) weights[i] = load<WIDTH>(p.b + (i64)column * p.b_stride + k);
    }
    Epilogue epilogue;
    epilogue.load_columns(p, column);

    await_inputs();
    if (threadIdx.x == THREADS - 1) prefetch_upcoming(p);
    if (row >= p.rows) return;
    UNROLLED for (int i = 0; i < ITEMS; i++) {
        const int k = (i * 32 + lane) * WIDTH;
        if (k < p.depth) inputs[i] = load<WIDTH>(p.a + (i64)row * p.a_stride + k);
    }
    const Epilogue::Row operands = Epilogue::load_row(p, row, column);
    real sums[WIDTH] = {};
    UNROLLED for (int i = 0; i < ITEMS; i++) {
        UNROLLED for (int j = 0; j < WIDTH; j++) sums[j] += convert<real>(inputs[i][j]) * convert<real>(weights[i][j]);
    }
    UNROLLED for (int j = 1; j < WIDTH; j++) sums[0] += sums[j];
    real value[1] = {sum_across<32>(sums[0])};
    epilogue.apply(p, operands, value);
    if (lane == 0) Epilogue::write(p, row, column, value);
}
