// Greedy non-max suppression. A block takes one class of one image, and its candidates from `order`, THREADS at a time.
// A thread tracks its candidate's worst overlap with the kept boxes, since the threshold may still change before its
// turn.

#if WIDTH == 4
struct alignas(16) Box {
    float at[WIDTH];

    DEVICE float area(float margin) const { return (at[2] - at[0] + margin) * (at[3] - at[1] + margin); }

    DEVICE float overlap(const Box& other, float margin) const {
        const Box common = {{fmax(at[0], other.at[0]), fmax(at[1], other.at[1]), fmin(at[2], other.at[2]),
                             fmin(at[3], other.at[3])}};
        const float shared = common.area(margin);
        const bool apart = common.at[2] < common.at[0] || common.at[3] < common.at[1];
        return apart ? 0 : shared / (area(margin) + other.area(margin) - shared);
    }
};
#else
// A polygon is the signed sum of the regions under its edges. So what two have in common is a sum over pairs of edges,
// of the region under the lower one.
struct Edge {
    double x0, y0, x1, y1;

    DEVICE double height(double x) const { return y0 + (y1 - y0) * (x - x0) / (x1 - x0); }

    DEVICE double under_both(const Edge& b) const {
        const double left = larger(smaller(x0, x1), smaller(b.x0, b.x1));
        const double right = smaller(larger(x0, x1), larger(b.x0, b.x1));
        if (!(left < right)) return 0;
        const double f0 = height(left), f1 = height(right), g0 = b.height(left), g1 = b.height(right);
        const double first = f0 - g0, last = f1 - g1, span = op_abs(first) + op_abs(last);
        const double gap = first * last < 0 ? (first * first + last * last) / span : span;
        return ((x0 < x1) == (b.x0 < b.x1) ? 1 : -1) * (right - left) * (f0 + f1 + g0 + g1 - gap) / 4;
    }
};

struct Box {
    float at[WIDTH];

    DEVICE Edge edge(int i) const { return {at[i], at[i + 1], at[(i + 2) % WIDTH], at[(i + 3) % WIDTH]}; }

    DEVICE float overlap(const Box& other, float) const {
        double own = 0, theirs = 0, common = 0;
        _Pragma("unroll 1") for (int i = 0; i < WIDTH; i += 2) {
            const Edge a = edge(i), b = other.edge(i);
            own += a.x0 * a.y1 - a.x1 * a.y0, theirs += b.x0 * b.y1 - b.x1 * b.y0;
            _Pragma("unroll 1") for (int j = 0; j < WIDTH; j += 2) common += a.under_both(other.edge(j));
        }
        return own == 0 || theirs == 0 ? 0 : op_abs(common) / ((op_abs(own) + op_abs(theirs)) / 2 - op_abs(common));
    }
};
#endif

struct Candidate {
    Box box;
    float worst = -INFINITE;
    bool live;

    DEVICE void meet(const Args& p, const Box& kept) {
        if (!live) return;
        const float overlap = box.overlap(kept, p.margin);
        if (overlap != overlap && p.drop_degenerate) live = false;
        worst = fmax(worst, overlap);
    }
};

KERNEL(THREADS, 1) nms(const Args p) {
    const i64 row = blockIdx.x;
    const auto* corners = p.boxes + (i64)p.classes.quotient(row) * p.length * WIDTH;
    Box *boxes = SharedBoxes::as<Box>(), *kept_boxes = (Box*)p.kept + row * smaller(p.count, p.candidates);
    i64* out = p.out + row * p.count;

    await_inputs();
    double threshold = p.thresholds[1];
    int kept = 0;
    for (int first = 0; first < p.candidates && kept < p.count; first += THREADS) {
        // A profile repeats this kernel on whatever later steps have left in `order`.
        const int place = smaller<int>(first + threadIdx.x, p.candidates - 1);
        const int index = smaller<u64>(p.order[row * p.candidates + place], p.length - 1);
        Candidate own;
        UNROLLED for (int i = 0; i < WIDTH; i++) own.box.at[i] = convert<float>(corners[(i64)index * WIDTH + i]);
        own.live = place == first + threadIdx.x && convert<float>(p.scores[row * p.length + index]) > p.thresholds[0];
        if (!__syncthreads_or(own.live)) break;
        boxes[threadIdx.x] = own.box;
        for (int i = 0; i < kept; i++) own.meet(p, kept_boxes[i]);

        for (; kept < p.count; kept++) {
            const int bid = own.live && !(own.worst > threshold) ? threadIdx.x : THREADS;
            const int next = across_lanes<THREADS>(bid, [](int a, int b) { return smaller(a, b); });
            if (next == THREADS) break;
            if (threadIdx.x == next) out[kept] = index, kept_boxes[kept] = own.box;
            own.live &= threadIdx.x > next;
            own.meet(p, boxes[next]);
            if (threshold > 0.5) threshold *= p.decay;
        }
    }
    for (int i = kept + threadIdx.x; i < p.count; i += THREADS) out[i] = -1;
}
