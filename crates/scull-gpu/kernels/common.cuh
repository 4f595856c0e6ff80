// Element types, packed loads, division by a run-time constant and reductions across lanes.

typedef long long i64;
typedef unsigned long long u64;
struct f16 {
    unsigned short bits;
};
struct bf16 {
    unsigned short bits;
};

template <class A, class B> constexpr bool same_type = false;
template <class A> constexpr bool same_type<A, A> = true;
template <class T> constexpr bool is_real = same_type<T, float> || same_type<T, double>;
template <class T> constexpr bool is_byte = same_type<T, signed char> || same_type<T, unsigned char>;

#define UNROLLED _Pragma("unroll")
#define INFINITE __uint_as_float(0x7f800000u)
constexpr float LOG2_E = 1.4426950408889634f;
// Its neighbours are whole, and their low bits count from zero. Adding it is four times as quick as a conversion.
constexpr float SHIFTER = 0x1.8p23f;

template <class T> DEVICE constexpr T smaller(T a, T b) { return b < a ? b : a; }
template <class T> DEVICE constexpr T larger(T a, T b) { return a < b ? b : a; }
DEVICE constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

template <class To, class From> DEVICE To convert(From value) {
    if constexpr (same_type<To, From>) return value;
    else if constexpr (same_type<From, f16>) return convert<To>(half_to_float(value.bits));
    else if constexpr (same_type<From, bf16>) return convert<To>(__uint_as_float((unsigned)value.bits << 16));
    else if constexpr (same_type<To, f16>) return f16{(unsigned short)floats_to_halves((float)value, 0)};
    else if constexpr (same_type<To, bf16>) return bf16{(unsigned short)floats_to_bfloats((float)value, 0)};
    else if constexpr (is_byte<From> && same_type<To, float>) {
        constexpr int FLIP = same_type<From, signed char> ? 128 : 0;
        return __uint_as_float((__float_as_uint(SHIFTER) | FLIP) ^ (unsigned char)value) - (SHIFTER + FLIP);
    }
    else if constexpr (is_real<From> && !is_real<To> && !same_type<To, bool> && sizeof(To) < 8) return (To)(i64)value;
    else return (To)value;
}

template <class T> DEVICE unsigned narrow_pair(float low, float high) {
    return same_type<T, f16> ? floats_to_halves(low, high) : floats_to_bfloats(low, high);
}

// Tensor cores cut the low bits off a float, which would shrink every product a little. A finite number stays finite.
DEVICE float round_to_tf32(float value) {
    const unsigned bits = __float_as_uint(value);
    return (bits & 0x7fffffff) < 0x7f7ff000 ? __uint_as_float((bits + 0x1000) & ~0x1fff) : value;
}

#if TILED
template <class T> DEVICE void mma(float* d, const unsigned (&a)[4], unsigned b0, unsigned b1) {
    if constexpr (same_type<T, f16>) mma_f16(d, a, b0, b1);
    else if constexpr (same_type<T, bf16>) mma_bf16(d, a, b0, b1);
    else if constexpr (is_byte<T>) mma_e4m3(d, a, b0, b1);
    else mma_tf32(d, a, b0, b1);
}

template <class T> DEVICE void mma(int* d, const unsigned (&a)[4], unsigned b0, unsigned b1) {
    if constexpr (same_type<T, signed char>) mma_s8(d, a, b0, b1);
    else mma_u8(d, a, b0, b1);
}
#endif

// N adjacent items that move as one access. Narrow items share registers, two or four to each.
template <class T, int N,
          int SHARING = (same_type<T, f16> || same_type<T, bf16>) && N % 2 == 0 ? 2 : is_byte<T> && N % 4 == 0 ? 4 : 1>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T items[N];
    DEVICE T operator[](int i) const { return items[i]; }
    template <class From> DEVICE void fill(const From (&values)[N]) {
        UNROLLED for (int i = 0; i < N; i++) items[i] = convert<T>(values[i]);
    }
};

template <class T, int N> struct alignas(N < 8 ? 2 * N : 16) Pack<T, N, 2> {
    unsigned pairs[N / 2];
    DEVICE T operator[](int i) const { return T{(unsigned short)(pairs[i / 2] >> i % 2 * 16)}; }
    template <class From> DEVICE void fill(const From (&values)[N]) {
        UNROLLED for (int i = 0; i < N; i += 2) {
            pairs[i / 2] = narrow_pair<T>(convert<float>(values[i]), convert<float>(values[i + 1]));
        }
    }
};

template <class T, int N> struct alignas(N < 16 ? N : 16) Pack<T, N, 4> {
    unsigned quads[N / 4];
    DEVICE T operator[](int i) const { return (T)(quads[i / 4] >> i % 4 * 8); }
    template <class From> DEVICE void fill(const From (&values)[N]) {
        UNROLLED for (int i = 0; i < N; i += 4) {
            quads[i / 4] = low_bytes(convert<T>(values[i]), convert<T>(values[i + 1]), convert<T>(values[i + 2]),
                                     convert<T>(values[i + 3]));
        }
    }
};

// What turns four bytes into unsigned ones in the same order, and back.
template <class T> constexpr unsigned SIGN_FLIPS = same_type<T, signed char> ? 0x80808080 : 0;

template <class To, class T, int N, int SHARING> DEVICE To item_as(const Pack<T, N, SHARING>& pack, int i) {
    if constexpr (SHARING == 4 && same_type<To, float>) {
        const unsigned bits = with_low_byte(__float_as_uint(SHIFTER), pack.quads[i / 4] ^ SIGN_FLIPS<T>, i % 4);
        return __uint_as_float(bits) - (SHIFTER + (SIGN_FLIPS<T> & 255));
    } else return convert<To>(pack[i]);
}

template <int N, class T> DEVICE Pack<T, N> load(const T* address) { return *(const Pack<T, N>*)address; }

template <int N, class T, class From> DEVICE void store(T* address, const From (&values)[N]) {
    Pack<T, N> pack;
    pack.fill(values);
    *(Pack<T, N>*)address = pack;
}

// Whether the host has set a switch to this variant. A name that it does not know is a syntax error.
#define IS(name, variant) name##_IS_##variant()

// `offset` is in bytes, and comes from a region's `at`.
template <class T> DEVICE T* shared_at(int offset) { return (T*)(shared_memory + offset); }

// The host lays out shared memory, and declares each part as one of these. COUNT is 0 if it depends on the shape.
template <int BYTES, int N> struct Items {
    static constexpr int ITEM = BYTES, COUNT = N;
};

template <int OFFSET, int BYTES, int N> struct Region : Items<BYTES, N> {
    static DEVICE constexpr int at(int item) { return OFFSET + item * BYTES; }

    template <class T> static DEVICE T* as() {
        static_assert(sizeof(T) == BYTES && OFFSET % alignof(T) == 0, "the host has laid out items of another type");
        return shared_at<T>(OFFSET);
    }
};

struct SharedLanes;

template <class Args> DEVICE void report_fault(const Args& p, i64 index = 0, i64 axis_size = 0) {
    p.fault->failed_task = p.task + 1, p.fault->index = index, p.fault->axis_size = axis_size;
}

// Divides numbers from 0 to 2^31 - 1 with a multiplication and a shift, which the host works out.
struct Divisor {
    int value;
    unsigned multiplier, shift;
    DEVICE int quotient(int n) const { return (__umulhi(n, multiplier) + n) >> shift; }
    DEVICE int remainder(int n) const { return n - quotient(n) * value; }
    // Returns n % value and leaves n / value in n: one digit of a mixed-radix number.
    DEVICE int take(int& n) const {
        const int rest = quotient(n), digit = n - rest * value;
        n = rest;
        return digit;
    }
};

// Describes a tensor to TMA; only the driver knows the layout.
struct alignas(64) TensorMap {
    unsigned long long words[16];
};

// Called by one thread of each block: has this block's share of the next product's weights brought to L2.
template <class Args> DEVICE void prefetch_upcoming(const Args& p) {
    const i64 first = (i64)blockIdx.x * p.upcoming_share;
    if (first < p.upcoming_bytes)
        prefetch_to_l2((const char*)p.upcoming + first, smaller<int>(p.upcoming_share, p.upcoming_bytes - first));
}

DEVICE bool inside(int position, int size) { return (unsigned)position < (unsigned)size; }

template <class T> DEVICE T shuffle_xor(T value, int mask) { return __shfl_xor_sync(0xffffffffu, value, mask); }

// Combines `value` over each aligned group of LANES threads; all get the result. A group wider than a warp must be
// the whole block, and needs `SharedLanes`.
template <int LANES, class T, class Combine, class Room = SharedLanes> DEVICE T across_lanes(T value, Combine combine) {
    UNROLLED for (int mask = smaller(LANES, 32) / 2; mask > 0; mask /= 2) {
        value = combine(value, shuffle_xor(value, mask));
    }
    if constexpr (LANES > 32) {
        static_assert(sizeof(T) <= Room::ITEM && LANES / 32 <= Room::COUNT);
        T* const warps = shared_at<T>(Room::at(0));
        __syncthreads();
        if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
        __syncthreads();
        value = across_lanes<LANES / 32>(warps[threadIdx.x % (LANES / 32)], combine);
    }
    return value;
}

template <int LANES, class T> DEVICE T sum_across(T value) {
    return across_lanes<LANES>(value, [](T a, T b) { return a + b; });
}

template <int LANES, class T> DEVICE T max_across(T value) {
    return across_lanes<LANES>(value, [](T a, T b) { return fmax(a, b); });
}
