// Resizes AXES spatial axes.
//
// SAMPLING  0 linear, 1 floor, 2 ceil, 3 nearest with ties down, 4 nearest with ties up
// MAPPING   0 asymmetric, 1 half pixel, 2 half pixel or zero, 3 aligned corners

// Rounded after every operation, as the host does, or a tie could pick another pixel.
DEVICE float source_position(int at, int from, int to, float given_scale) {
    const float scale = given_scale > 0 ? given_scale : __fdiv_rn(to, from);
    if (MAPPING >= 2 && to == 1) return 0;
    if (MAPPING == 3) return __fdiv_rn(__fmul_rn(at, from - 1), to - 1);
    return MAPPING == 0 ? __fdiv_rn(at, scale) : __fadd_rn(__fdiv_rn(at + 0.5f, scale), -0.5f);
}

KERNEL(THREADS, 1) resize(const Args p) {
    int image = blockIdx.x * THREADS + threadIdx.x;
    const int channel = p.packs.take(image) * V, row = image;
    int low[AXES], high[AXES];
    float fraction[AXES];
    UNROLLED for (int axis = AXES - 1; axis >= 0; axis--) {
        const int size = p.in_sizes[axis], at = p.out_sizes[axis].take(image);
        const float position =
            op_clip<float>(source_position(at, size, p.out_sizes[axis].value, p.scales[axis]), 0, size - 1);
        low[axis] = position, fraction[axis] = position - low[axis];
        const float part = fraction[axis];
        low[axis] += SAMPLING == 2 ? part > 0 : SAMPLING == 3 ? part > 0.5f : SAMPLING == 4 && part >= 0.5f;
        low[axis] = smaller(low[axis], size - 1), high[axis] = smaller(low[axis] + 1, size - 1);
    }
    Epilogue epilogue;
    epilogue.load_columns(p, channel);

    await_inputs();
    if (row >= p.rows) return;
    const Epilogue::Row operands = Epilogue::load_row(p, row, channel);
    real values[V];
    UNROLLED for (int corner = 0; corner < (SAMPLING == 0 ? 1 << AXES : 1); corner++) {
        int pixel = image;
        real weight = 1;
        UNROLLED for (int axis = 0; axis < AXES; axis++) {
            const bool far = corner >> axis & 1;
            pixel = pixel * p.in_sizes[axis] + (far ? high[axis] : low[axis]);
            if (SAMPLING == 0) weight *= far ? (real)fraction[axis] : 1 - (real)fraction[axis];
        }
        const auto pack = load<V>(p.x + (i64)pixel * p.x_stride + channel);
        UNROLLED for (int j = 0; j < V; j++) {
            values[j] = corner == 0 ? weight * convert<real>(pack[j]) : values[j] + weight * convert<real>(pack[j]);
        }
    }
    epilogue.apply(p, operands, values);
    Epilogue::write(p, row, channel, values);
}
