// A convolution of up to four channels with a stride of two across. A block keeps the weights in shared memory, and walks over tiles
// that are sixteen pixels wide and have LINES lines for each warp.
//
// The input under a tile, its patch, lies in shared memory with 8 bytes to a pixel. So one line of a window is RUN adjacent items
// there, and the next window's start 16 bytes later: as they lie, they are the rows of a product's left side.

constexpr int TILE_Y = THREADS / 32 * LINES, PATCH_X = SharedLines::ITEM / 8, PIXELS = PATCH_X * SharedLines::COUNT;
constexpr int PASSES = divide_up(PIXELS, THREADS), DEPTH = TAPS_Y * RUN, SLOTS = SharedFilters::COUNT;

struct Tile {
    int image, y, x;

    DEVICE Tile(const Args& p, int index) : image(index) { x = p.tiles_x.take(image) * 16, y = p.tiles_y.take(image) * TILE_Y; }
};

// A thread's pixels, on their way to shared memory.
struct Patch {
    X values[PASSES][CHANNELS];

    DEVICE void fetch(const Args& p, const Tile& tile) {
        const X* const image = p.x + (i64)tile.image * p.strides[0];
        UNROLLED for (int i = 0; i < PASSES; i++) {
            const int pixel = threadIdx.x + i * THREADS;
            const int y = tile.y * STRIDE_Y - p.pad_y + pixel / PATCH_X, x = tile.x * 2 - p.pad_x + pixel % PATCH_X;
            const bool valid = (pixel < PIXELS) & inside(y, p.in_y) & inside(x, p.in_x);
            UNROLLED for (int j = 0; j < CHANNELS; j++) {
                values[i][j] = valid ? image[y * p.strides[1] + x * p.strides[2] + j * p.strides[3]] : X{0};
            }
        }
    }

    DEVICE void keep(const Args& p) const {
        WATCH watch;
        UNROLLED for (int i = 0; i < PASSES; i++) {
            float own[4] = {};
            UNROLLED for (int j = 0; j < CHANNELS; j++) own[j] = convert<float>(values[i][j]), watch.see(own[j]);
            if (threadIdx.x + i * THREADS < PIXELS) store(shared_at<T>(SharedLines::at(0) + (threadIdx.x + i * THREADS) * 8), own);
        }
        watch.report(p);
    }
};

// In an order that gives each lane V adjacent results in every 4 V.
DEVICE void load_filters(const Args& p) {
    for (int i = threadIdx.x; i < SLOTS * DEPTH / 8; i += THREADS) {
        const int slot = i / (DEPTH / 8), k = i % (DEPTH / 8) * 8, within = slot % (4 * V);
        const int filter = slot - within + within % 8 / 2 * V + within / 8 * 2 + within % 2;
        copy_async<16>(SharedFilters::at(slot) + 2 * k, p.weights + filter * DEPTH + k, slot < FILTERS);
    }
    commit_copies();
}

struct Warp {
    const int lane = threadIdx.x % 32, first_line = threadIdx.x / 32 * LINES;
    float sums[LINES][SLOTS / 2] = {};

    DEVICE void multiply() {
        UNROLLED for (int k = 0; k < DEPTH; k += 16) {
            unsigned a[LINES][4], b[4];
            UNROLLED for (int i = 0; i < LINES; i++) {
                const int line = (first_line + i) * STRIDE_Y + k / RUN;
                load_matrices(a[i], SharedLines::at(line) + (lane % 16 + lane / 16) * 16 + k % RUN * 2);
                // A weight of zero would let in a NaN from beside the window.
                UNROLLED for (int j = 0; j < 4; j++) {
                    const int tap = k % RUN / 4 + j / 2 * 2;
                    if (tap + 1 >= TAPS_X && tap + lane % 4 / 2 >= TAPS_X) a[i][j] = 0;
                }
            }
            UNROLLED for (int j = 0; j < SLOTS; j += 16) {
                load_matrices(b, SharedFilters::at(j + lane / 16 * 8 + lane % 8) + k * 2 + lane / 8 % 2 * 16);
                UNROLLED for (int i = 0; i < LINES; i++) {
                    mma<T>(sums[i] + j / 2, a[i], b[0], b[1]);
                    if (j + 8 < FILTERS) mma<T>(sums[i] + j / 2 + 4, a[i], b[2], b[3]);
                }
            }
        }
    }

    DEVICE void finish(const Args& p, const Tile& tile) const {
        UNROLLED for (int first = 0; first < FILTERS; first += 4 * V) {
            const int column = first + lane % 4 * V;
            Epilogue epilogue;
            epilogue.load_columns(p, column);
            UNROLLED for (int i = 0; i < 2 * LINES; i++) {
                const int y = tile.y + first_line + i / 2, x = tile.x + i % 2 * 8 + lane / 4;
                if (y >= p.out_y || x >= p.out_x) continue;
                const int row = (tile.image * p.out_y + y) * p.out_x + x;
                real values[V];
                UNROLLED for (int j = 0; j < V; j++) values[j] = sums[i / 2][first / 2 + j / 2 * 4 + i % 2 * 2 + j % 2];
                epilogue.apply(p, Epilogue::load_row(p, row, column), values);
                Epilogue::write(p, row, column, values);
            }
        }
    }
};

KERNEL(THREADS, BLOCKS) stem(const Args p) {
    Patch patch;
    load_filters(p);
    await_inputs();
    patch.fetch(p, Tile(p, blockIdx.x));
    await_copies<0>();
    _Pragma("unroll 1") for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
        patch.keep(p);
        __syncthreads();
        if (index + gridDim.x < p.tiles) patch.fetch(p, Tile(p, index + gridDim.x));
        Warp warp;
        warp.multiply();
        __syncthreads();
        warp.finish(p, Tile(p, index));
    }
}
