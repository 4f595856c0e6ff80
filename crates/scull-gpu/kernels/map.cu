// An epilogue on its own. With FROM_INPUT it applies to the rows of `x`, such as those that a library has left.
// A thread takes ITEMS packs, a block's width apart, and reads them all before it computes.

KERNEL(THREADS, 1) map(const Args p) {
    int rows[ITEMS], columns[ITEMS];
    Epilogue epilogues[ITEMS];
    UNROLLED for (int i = 0; i < ITEMS; i++) {
        rows[i] = (blockIdx.x * ITEMS + i) * THREADS + threadIdx.x;
        columns[i] = p.packs.take(rows[i]) * V;
        epilogues[i].load_columns(p, columns[i]);
    }

    await_inputs();
    Epilogue::Row operands[ITEMS];
    real values[ITEMS][V] = {};
    UNROLLED for (int i = 0; i < ITEMS; i++) {
        if (rows[i] >= p.rows) break;
        operands[i] = Epilogue::load_row(p, rows[i], columns[i]);
#if FROM_INPUT
        const auto pack = load<V>(p.x + (i64)rows[i] * p.x_stride + columns[i]);
        UNROLLED for (int j = 0; j < V; j++) values[i][j] = convert<real>(pack[j]);
#endif
    }
    UNROLLED for (int i = 0; i < ITEMS; i++) {
        if (rows[i] >= p.rows) break;
        epilogues[i].apply(p, operands[i], values[i]);
        UNROLLED for (int j = 0; j < V; j++) values[i][j] = saturated<Out>(values[i][j]);
        Epilogue::write(p, rows[i], columns[i], values[i]);
    }
}
