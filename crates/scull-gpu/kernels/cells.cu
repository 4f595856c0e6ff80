// Gathers each STRIDE_Y x STRIDE_X pixels of a padded image into one cell of bytes. A thread makes a cell.
// T is a byte, or a float that STORE quantises.

KERNEL(THREADS, 1) cells(const Args p) {
    const int cell = blockIdx.x * THREADS + threadIdx.x;
    int image = cell;
    const int x = p.cells_x.take(image) * STRIDE_X - p.pad_x, y = p.cells_y.take(image) * STRIDE_Y - p.pad_y;

    await_inputs();
    if (cell >= p.items) return;
    T values[CELL] = {};
    UNROLLED for (int pixel = 0; pixel < STRIDE_Y * STRIDE_X; pixel++) {
        const int at_y = y + pixel / STRIDE_X, at_x = x + pixel % STRIDE_X;
        const i64 from = (i64)image * p.strides[0] + (i64)at_y * p.strides[1] + (i64)at_x * p.strides[2];
        UNROLLED for (int i = 0; i < CHANNELS; i++) {
            values[pixel * CHANNELS + i] = inside(at_y, p.in_y) & inside(at_x, p.in_x) ? p.x[from + (i64)i * p.strides[3]] : p.zero;
        }
    }
    STORE(p.out + (i64)cell * CELL, values);
}
