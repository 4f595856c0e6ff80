// Max and average pooling, with fixed windows or, with ADAPTIVE, windows that divide the image. Axes are z, y, x.

struct Span {
    int first, step, taps, counted;

    DEVICE Span(const Args& p, int axis, int at, int fixed_taps) {
#if ADAPTIVE
        const int size = p.in_sizes[axis], cells = p.out_sizes[axis].value;
        first = (i64)at * size / cells, step = 1;
        counted = taps = ((i64)(at + 1) * size + cells - 1) / cells - first;
#else
        first = at * p.strides[axis] - p.before[axis], step = p.dilations[axis], taps = fixed_taps, counted = 0;
        const int low = p.count_padding ? p.before[axis] : 0, high = p.count_padding ? p.after[axis] : 0;
        for (int i = 0; i < taps; i++) counted += inside(first + i * step + low, low + p.in_sizes[axis] + high);
#endif
    }
};

template <class Bytes> DEVICE unsigned quad_of(const Bytes& pack, int index) { return ((const unsigned*)&pack)[index]; }

KERNEL(THREADS, 1) pool(const Args p) {
    int image = blockIdx.x * THREADS + threadIdx.x;
    const int channel = p.packs.take(image) * V, row = image;
    const Span x(p, 2, p.out_sizes[2].take(image), TAPS_X), y(p, 1, p.out_sizes[1].take(image), TAPS_Y);
    const Span z(p, 0, p.out_sizes[0].take(image), TAPS_Z);
    Epilogue epilogue;
    epilogue.load_columns(p, channel);

    await_inputs();
    if (row >= p.rows) return;
    real values[V];
    UNROLLED for (int j = 0; j < V; j++) values[j] = AVERAGE ? 0 : -INFINITE;
    bool any = false;
    // The larger of two halves has the larger high byte. So odd bytes are compared where they lie, and even ones moved up.
    constexpr bool IN_QUADS = is_byte<X> && V % 4 == 0 && !AVERAGE;
    unsigned odd[(V + 3) / 4] = {}, even[(V + 3) / 4] = {};
    constexpr int TAPS = TAPS_Z * TAPS_Y * TAPS_X;
#pragma unroll(ADAPTIVE ? 1 : TAPS <= 16 ? TAPS : 8)
    for (int tap = 0; tap < z.taps * y.taps * x.taps; tap++) {
        const int at_x = x.first + tap % x.taps * x.step, at_y = y.first + tap / x.taps % y.taps * y.step;
        const int at_z = z.first + tap / x.taps / y.taps * z.step;
        const bool valid = inside(at_x, p.in_sizes[2]) & inside(at_y, p.in_sizes[1]) & inside(at_z, p.in_sizes[0]);
        const int pixel = ((image * p.in_sizes[0] + at_z) * p.in_sizes[1] + at_y) * p.in_sizes[2] + at_x;
        Pack<X, V> pack = {};
        if (valid) pack = load<V>(p.x + (i64)pixel * p.x_stride + channel);
        any |= valid;
        if constexpr (IN_QUADS) {
            UNROLLED for (int j = 0; j < V / 4; j++) {
                const unsigned quad = valid ? quad_of(pack, j) ^ SIGN_FLIPS<X> : 0;
                odd[j] = larger_halves(odd[j], quad), even[j] = larger_halves(even[j], quad << 8);
            }
        } else {
            UNROLLED for (int j = 0; j < V; j++) {
                const real value = convert<real>(pack[j]);
                values[j] = AVERAGE ? values[j] + value : valid ? op_max(values[j], value) : values[j];
            }
        }
    }
    UNROLLED for (int j = 0; j < V * IN_QUADS; j++) {
        const unsigned bits = with_low_byte(__float_as_uint(SHIFTER), (j % 2 ? odd : even)[j / 4], j % 4 | 1);
        values[j] = __uint_as_float(bits) - (SHIFTER + (SIGN_FLIPS<X> & 255));
    }
    const real count = larger(z.counted * y.counted * x.counted, 1);
    UNROLLED for (int j = 0; j < V; j++) values[j] = AVERAGE ? (is_quick<real> ? values[j] * (1 / count) : values[j] / count)
                                                     : any   ? values[j]
                                                             : saturated<Out>(LOWEST_FINITE);
    epilogue.apply(p, Epilogue::load_row(p, row, channel), values);
    Epilogue::write(p, row, channel, values);
}
