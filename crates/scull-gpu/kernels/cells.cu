// Gathers CELL_Y x CELL_X pixels of a padded image into each cell, at steps of STRIDE_Y and CELL_X. A thread makes a cell.
// STORE may quantise.

KERNEL(THREADS, 1) cells(const Args p) {
    const int cell = blockIdx.x * THREADS + threadIdx.x;
    int image = cell;
    const int x = p.cells_x.take(image) * CELL_X - p.pad_x, y = p.cells_y.take(image) * STRIDE_Y - p.pad_y;

    await_inputs();
    if (cell >= p.items) return;
    T values[CELL] = {};
    WATCH watch;
    UNROLLED for (int pixel = 0; pixel < CELL_Y * CELL_X; pixel++) {
        const int at_y = y + pixel / CELL_X, at_x = x + pixel % CELL_X;
        const i64 from = (i64)image * p.strides[0] + (i64)at_y * p.strides[1] + (i64)at_x * p.strides[2];
        UNROLLED for (int i = 0; i < CHANNELS; i++) {
            T& value = values[pixel * CHANNELS + i];
            value = inside(at_y, p.in_y) & inside(at_x, p.in_x) ? p.x[from + (i64)i * p.strides[3]] : convert<T>(p.zero);
            watch.see(convert<float>(value));
        }
    }
    watch.report(p);
    STORE(p.out + (i64)cell * CELL, values);
}
