// A product of a few rows with block weights: one warp per result. A lane reads ITEMS words at a time, the first of them
// before the inputs are ready.

constexpr int WORDS = DEPTH / PER_WORD, ITEMS = smaller(divide_up(WORDS, 32), 8);

KERNEL(THREADS, 1) blocks_gemv(const Args p) {
    const int lane = threadIdx.x % 32;
    int rest = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
    const int row = p.rows.take(rest), column = smaller(rest, p.columns - 1);
    Word words[ITEMS];
    const auto fetch = [&](int first) {
        UNROLLED for (int i = 0; i < ITEMS; i++) words[i] = Word::at(p, column, smaller(first + i * 32, WORDS - 1));
    };
    fetch(lane);
    Epilogue epilogue;
    epilogue.load_columns(p, column);

    await_inputs();
    if (rest >= p.columns) return;
    const Epilogue::Row operands = Epilogue::load_row(p, row, column);
    float sum = 0;
    for (int first = lane; first < WORDS; first += 32 * ITEMS) {
        if (first != lane) fetch(first);
        UNROLLED for (int i = 0; i < ITEMS; i++) {
            if (first + i * 32 >= WORDS) break;
            const T* const inputs = p.a + (i64)row * p.a_stride + (first + i * 32) * PER_WORD;
            float part = 0;
            UNROLLED for (int j = 0; j < PER_WORD; j += WIDTH) {
                const auto pack = load<WIDTH>(inputs + j);
                UNROLLED for (int k = 0; k < WIDTH; k++) part += convert<float>(pack[k]) * words[i][j + k];
            }
            sum += part * words[i].scale;
        }
    }
    real value[1] = {sum_across<32>(sum)};
    epilogue.apply(p, operands, value);
    if (lane == 0) Epilogue::write(p, row, column, value);
}
