// Depthwise convolution. A thread makes RUN adjacent pixels of V channels, so each loaded pixel serves several taps.
// Weights are laid out as [tap, channel]. RUN is 1 unless DILATION_X is 1.

constexpr int TAPS = TAPS_Z * TAPS_Y * TAPS_X, SPAN = (RUN - 1) * STRIDE_X + TAPS_X;
// A window this small is unrolled whole, and its weights are read while the previous kernel still runs.
constexpr bool HELD = CONSTANT_WEIGHTS && TAPS <= 25;

KERNEL(THREADS, 1) depthwise(const Args p) {
    int image = blockIdx.x * THREADS + threadIdx.x;
    const bool live = image < p.items;
    const int channel = p.packs.take(image) * V, x = p.runs.take(image) * RUN, y = p.out_y.take(image);
    const int z = VOLUME ? p.out_z.take(image) : 0;
    const int first_row = ((image * p.out_z.value + z) * p.out_y.value + y) * p.out_x + x;
    const int first_x = x * STRIDE_X - p.pad_x;
    Epilogue epilogue;
    epilogue.load_columns(p, channel);
    Pack<T, V> held[HELD ? TAPS : 1];
    if (HELD) {
        UNROLLED for (int tap = 0; tap < TAPS; tap++) held[tap] = load<V>(p.weights + tap * p.channels + channel);
    }

    await_inputs();
    if (!live) return;
    Epilogue::Row operands[RUN];
    UNROLLED for (int r = 0; r < RUN; r++) {
        operands[r] = Epilogue::load_row(p, first_row + smaller(r, p.out_x - 1 - x), channel);
    }
    real sums[RUN][V] = {};
#pragma unroll(HELD ? TAPS_Z* TAPS_Y : 1)
    for (int line = 0; line < TAPS_Z * TAPS_Y; line++) {
        const int at_z = VOLUME ? z * p.stride_z - p.pad_z + line / TAPS_Y * p.dilation_z : 0;
        const int at_y = y * p.stride_y - p.pad_y + line % TAPS_Y * p.dilation_y;
        const bool line_inside = inside(at_y, p.in_y) & (!VOLUME || inside(at_z, p.in_z));
        const int origin = (((image * p.in_z + at_z) * p.in_y + at_y) * p.in_x + first_x) * p.x_stride + channel;
        Pack<T, V> pixels[SPAN];
        UNROLLED for (int i = 0; i < SPAN; i++) {
            pixels[i] = {};
            if (line_inside & inside(first_x + i * DILATION_X, p.in_x))
                pixels[i] = load<V>(p.x + (origin + i * DILATION_X * p.x_stride));
        }
        UNROLLED for (int i = 0; i < TAPS_X; i++) {
            const int tap = line * TAPS_X + i;
            const Pack<T, V> weight = HELD ? held[HELD ? tap : 0] : load<V>(p.weights + tap * p.channels + channel);
            UNROLLED for (int r = 0; r < RUN; r++) {
                UNROLLED for (int j = 0; j < V; j++) {
                    sums[r][j] += convert<real>(pixels[r * STRIDE_X + i][j]) * convert<real>(weight[j]);
                }
            }
        }
    }
    UNROLLED for (int r = 0; r < RUN; r++) {
        epilogue.apply(p, operands[r], sums[r]);
        if (x + r < p.out_x) Epilogue::write(p, first_row + r, channel, sums[r]);
    }
}
