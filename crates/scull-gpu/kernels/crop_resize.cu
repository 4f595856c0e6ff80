// Crops, resizes and normalises pictures of bytes, with the arithmetic that `CropResize` states. A thread makes one pixel.

// Two neighbours along an axis, and their weights in 2048ths.
struct Linear {
    int pixels[2], weights[2];

    DEVICE Linear(int index, int from, int to) {
        const int place = rint(2048 * (float)((double)((2ll * index + 1) * from - to) / (2 * to)));
        pixels[0] = smaller(larger(place >> 11, 0), from - 1), pixels[1] = smaller((place >> 11) + 1, from - 1);
        weights[1] = place & 2047, weights[0] = 2048 - weights[1];
    }
};

#if HAS_QUADS
struct Cubic {
    int pixels[4], weights[4];

    DEVICE Cubic(float place, int size) {
        const int fixed = rint(32 * (place >= -2 ? smaller(place, size + 1.0f) : -2.0f)), t = fixed & 31, s = 32 - t;
        UNROLLED for (int k = 0; k < 4; k++) pixels[k] = smaller(larger((fixed >> 5) + k - 1, 0), size - 1);
        weights[0] = (32 - 3 * t * s * s) >> 6, weights[3] = (32 - 3 * s * t * t) >> 6;
        weights[2] = ((5 * s - 288) * s * s + (1 << 17) + 32) >> 6;
        weights[1] = 2048 - weights[0] - weights[2] - weights[3];
    }
};

// `a b + c d`, with nothing fused.
DEVICE float two_products(float a, float b, float c, float d) { return __fadd_rn(__fmul_rn(a, b), __fmul_rn(c, d)); }

DEVICE int whole_length(const float (&edge)[2]) {
    const float length = sqrt(two_products(edge[0], edge[0], edge[1], edge[1]));
    return length >= 1 ? (int)smaller(length, (float)MOST_SIDE) : 1;
}

struct Source {
    int width, height;
    float origin[2], across[2], down[2], g, h;

    DEVICE Source(const Args& p, int item) {
        const float* const quad = p.quads + 8ll * item;
        float top[2], bottom[2], left[2], right[2], skew[2];
        UNROLLED for (int axis = 0; axis < 2; axis++) {
            origin[axis] = quad[axis];
            top[axis] = quad[2 + axis] - quad[axis], bottom[axis] = quad[4 + axis] - quad[6 + axis];
            left[axis] = quad[6 + axis] - quad[axis], right[axis] = quad[4 + axis] - quad[2 + axis];
            skew[axis] = bottom[axis] - top[axis];
        }
        width = larger(whole_length(top), whole_length(bottom)), height = larger(whole_length(left), whole_length(right));
        const float area = two_products(right[0], bottom[1], -bottom[0], right[1]);
        g = __fdiv_rn(two_products(bottom[0], skew[1], -skew[0], bottom[1]), area);
        h = __fdiv_rn(two_products(skew[0], right[1], -right[0], skew[1]), area);
        UNROLLED for (int axis = 0; axis < 2; axis++) {
            across[axis] = __fmul_rn(top[axis], 1 + g), down[axis] = __fmul_rn(left[axis], 1 + h);
        }
    }

    DEVICE void read(const Args& p, int column, int row, int (&values)[CHANNELS]) const {
        const float u = __fdiv_rn(column, width), v = __fdiv_rn(row, height), depth = two_products(g, u, h, v) + 1;
        const Cubic x(origin[0] + __fdiv_rn(two_products(across[0], u, down[0], v), depth), p.in_x);
        const Cubic y(origin[1] + __fdiv_rn(two_products(across[1], u, down[1], v), depth), p.in_y);
        UNROLLED for (int c = 0; c < CHANNELS; c++) values[c] = 1 << 21;
        UNROLLED for (int tap = 0; tap < 16; tap++) {
            const unsigned char* const pixel = p.pictures + ((i64)y.pixels[tap / 4] * p.in_x + x.pixels[tap % 4]) * p.depth;
            const int weight = y.weights[tap / 4] * x.weights[tap % 4];
            UNROLLED for (int c = 0; c < CHANNELS; c++) values[c] += weight * pixel[p.sources[c]];
        }
        UNROLLED for (int c = 0; c < CHANNELS; c++) values[c] = smaller(larger(values[c] >> 22, 0), 255);
    }
};
#else
struct Source {
    int width, height, item;

    DEVICE Source(const Args& p, int item) : width(p.in_x), height(p.in_y), item(item) {}

    DEVICE void read(const Args& p, int column, int row, int (&values)[CHANNELS]) const {
        const unsigned char* const pixel = p.pictures + (((i64)item * height + row) * width + column) * p.depth;
        UNROLLED for (int c = 0; c < CHANNELS; c++) values[c] = pixel[p.sources[c]];
    }
};
#endif

KERNEL(THREADS, 1) crop_resize(const Args p) {
    const int at = blockIdx.x * THREADS + threadIdx.x;
    int item = at, filled = p.out_x.value;
    const int column = p.out_x.take(item), row = p.out_y.take(item);

    await_inputs();
    if (at >= p.items) return;
#if HAS_WIDTHS
    filled = smaller(filled, p.widths[item]);
#endif
    float results[CHANNELS] = {};
    if (column < filled) {
        const Source source(p, item);
        const Linear x(column, source.width, filled), y(row, source.height, p.out_y.value);
        int sums[CHANNELS] = {};
        UNROLLED for (int k = 0; k < 2; k++) {
            int left[CHANNELS], right[CHANNELS];
            source.read(p, x.pixels[0], y.pixels[k], left), source.read(p, x.pixels[1], y.pixels[k], right);
            UNROLLED for (int c = 0; c < CHANNELS; c++) {
                sums[c] += y.weights[k] * ((x.weights[0] * left[c] + x.weights[1] * right[c]) >> 4) >> 16;
            }
        }
        UNROLLED for (int c = 0; c < CHANNELS; c++) {
            results[c] = __fadd_rn(__fmul_rn((sums[c] + 2) >> 2, p.gains[c]), p.offsets[c]);
        }
    }
    UNROLLED for (int c = 0; c < CHANNELS; c++) p.out[(i64)at * CHANNELS + c] = convert<Out>(results[c]);
}
