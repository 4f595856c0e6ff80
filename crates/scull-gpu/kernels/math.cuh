// The elementwise functions of the operator set, for float, double and, where they apply, integers.
// Under FAST_MATH results are about to be rounded to sixteen bits, so float may use the approximate instructions.

template <class T> constexpr bool is_quick = FAST_MATH && same_type<T, float>;

// Each rounds on its own. The compiler would fuse a plain product with the sum after it.
template <class T> DEVICE T op_add(T a, T b) {
    if constexpr (same_type<T, float>) return __fadd_rn(a, b);
    else if constexpr (is_real<T>) return a + b;
    else return (T)((u64)a + (u64)b);
}
template <class T> DEVICE T op_sub(T a, T b) {
    if constexpr (is_real<T>) return op_add(a, -b);
    else return (T)((u64)a - (u64)b);
}
template <class T> DEVICE T op_mul(T a, T b) {
    if constexpr (same_type<T, float>) return __fmul_rn(a, b);
    else if constexpr (is_real<T>) return a * b;
    else return (T)((u64)a * (u64)b);
}
template <class T> DEVICE T op_neg(T x) {
    if constexpr (is_real<T>) return -x;
    else return op_sub<T>(0, x);
}
template <class T> DEVICE T op_div(T a, T b) {
    if constexpr (is_real<T>) return a / b;
    else return b == 0 ? 0 : b < 0 && b == (T)-1 ? op_neg(a) : a / b;
}
template <class T> DEVICE T op_rem(T a, T b) {
    if constexpr (is_real<T>) return fmod(a, b);
    else return b == 0 || (b < 0 && b == (T)-1) ? 0 : a % b;
}
// Powers and logarithms are often rounded to whole numbers next, and float's own may be a last bit short of one.
template <class T> DEVICE T op_pow(T base, T exponent) {
    if constexpr (is_quick<T>) return pow(base, exponent);
    else if constexpr (is_real<T>) return pow((double)base, (double)exponent);
    else {
        if (exponent < 0) return base == 1 || (base < 0 && base == (T)-1) ? (exponent & 1 ? base : 1) : 0;
        T result = 1;
        for (; exponent > 0; exponent >>= 1, base = op_mul(base, base)) {
            if (exponent & 1) result = op_mul(result, base);
        }
        return result;
    }
}
template <class T> DEVICE T op_min(T a, T b) {
    if constexpr (same_type<T, float>) return strict_min(a, b);
    else return a < b || a != a ? a : b;
}
template <class T> DEVICE T op_max(T a, T b) {
    if constexpr (same_type<T, float>) return strict_max(a, b);
    else return a > b || a != a ? a : b;
}
template <class T> DEVICE T op_equal(T a, T b) { return a == b; }
template <class T> DEVICE T op_less(T a, T b) { return a < b; }
template <class T> DEVICE T op_less_or_equal(T a, T b) { return a <= b; }
template <class T> DEVICE T op_bit_and(T a, T b) { return a & b; }
template <class T> DEVICE T op_and(T a, T b) { return a != 0 && b != 0; }
template <class T> DEVICE T op_or(T a, T b) { return a != 0 || b != 0; }
template <class T> DEVICE T op_not(T x) { return x == 0; }
template <class T> DEVICE T op_is_nan(T x) { return x != x; }
template <class T> DEVICE T op_abs(T x) { return x <= 0 ? op_sub<T>(0, x) : x; }
template <class T> DEVICE T op_sign(T x) { return x > 0 ? (T)1 : x < 0 ? (T)-1 : x; }

template <class T> DEVICE T op_floor(T x) { return floor(x); }
template <class T> DEVICE T op_ceil(T x) { return ceil(x); }
template <class T> DEVICE T op_round(T x) { return rint(x); }
template <class T> DEVICE T op_round_to_f16(T x) { return convert<T>(convert<f16>(x)); }
template <class T> DEVICE T op_round_to_bf16(T x) { return convert<T>(convert<bf16>(x)); }
// A sum with `room` times its power of two leaves a value as many bits as the format has.
template <class T> DEVICE T op_round_to_f8(T x, T largest, T least_normal, T room) {
    const float size = strict_min(op_abs(x), largest);
    const float shifter = __uint_as_float(__float_as_uint(fmaxf(size, least_normal)) & 0x7f800000) * room;
    return __uint_as_float(__float_as_uint(op_sub(op_add(size, shifter), shifter)) | (__float_as_uint(x) & 0x80000000));
}
template <class T> DEVICE T op_sqrt(T x) { return sqrt(x); }
template <class T> DEVICE T op_log(T x) { return is_quick<T> ? log(x) : (T)log((double)x); }
template <class T> DEVICE T op_sin(T x) { return sin(x); }
template <class T> DEVICE T op_cos(T x) { return cos(x); }
template <class T> DEVICE T op_atan(T x) { return atan(x); }
template <class T> DEVICE T op_tanh(T x) { return tanh(x); }
template <class T> DEVICE T op_erf(T x) { return erf(x); }
template <class T> DEVICE T op_reciprocal(T x) {
    if constexpr (is_quick<T>) return quick_reciprocal(x);
    else return 1 / x;
}
template <class T> DEVICE T op_exp(T x) {
    if constexpr (is_quick<T>) return quick_exp2(x * LOG2_E);
    else return exp(x);
}

template <class T> DEVICE T op_relu(T x) { return op_max<T>(x, 0); }
template <class T> DEVICE T op_leaky_relu(T x, T slope) { return x < 0 ? x * slope : x; }
template <class T> DEVICE T op_clip(T x, T low, T high) { return op_min(op_max(x, low), high); }
template <class T> DEVICE T op_hard_sigmoid(T x, T slope, T offset) { return op_clip<T>(x * slope + offset, 0, 1); }
template <class T> DEVICE T op_hard_swish(T x) {
    if constexpr (same_type<T, float>) return x * __saturatef(x * (1.0f / 6) + 0.5f);
    else return x * op_hard_sigmoid<T>(x, 1.0 / 6, 0.5);
}
template <class T> DEVICE T op_sigmoid(T x) { return op_reciprocal(1 + op_exp(-x)); }
template <class T> DEVICE T op_swish(T x) { return x * op_sigmoid(x); }
template <class T> DEVICE T op_softplus(T x) { return (x > 0 ? x : 0) + log1p(exp(-op_abs(x))); }
template <class T> DEVICE T op_gelu_tanh(T x) {
    return x * op_sigmoid((T)1.5957691216057308 * (x + (T)0.044715 * x * x * x));
}
template <class T> DEVICE T op_gelu(T x) {
    if constexpr (is_quick<T>) {
        // x * sigmoid(an odd quintic), a minimax fit that stays within 3e-5 of the erf form.
        const float square = fminf(x * x, 50.0f);
        return x *
               quick_reciprocal(1 + quick_exp2(x * (-2.30112134f + square * (-0.106775726f + square * 0.0010142633f))));
    } else return x / 2 * (1 + erf(x * (T)0.7071067811865476));
}

// Keeps a negative value finite when it is stored as To. Masks are often the most negative float.
template <class To, class T> DEVICE T saturated(T x) {
    if constexpr (is_real<T> && (same_type<To, f16> || same_type<To, bf16>)) {
        constexpr float LIMIT = same_type<To, f16> ? 65504.0f : 3.3895313892515355e38f;
        return x == -INFINITE ? x : op_max<T>(x, -LIMIT);
    } else return x;
}

// Rounds a number below 2^22, with ties to even.
DEVICE float round_small(float x) { return op_add(op_add(x, SHIFTER), -SHIFTER); }

// The level of a value that has been divided by its scale.
template <class T> DEVICE T level_of(float steps, float zero) {
    constexpr float LOW = same_type<T, signed char> ? -128 : 0;
    return (T)(int)fminf(fmaxf(rint(steps) + zero, LOW), LOW + 255);
}

// SHIFTER plus the nearest whole number from 0 to 255.
DEVICE float shifted_byte(float x) { return op_add(fminf(fmaxf(x, 0), 255), SHIFTER); }

// Scales values, rounds them and clips them to 256 whole numbers. `grid` is a factor and an offset, and then the two that
// lead back: see `Ruler` in quantized.rs.
template <int N> DEVICE void round_to_bytes(float (&values)[N], const float (&grid)[4]) {
    UNROLLED for (int j = 0; j < N; j++) values[j] = __fmaf_rn(values[j], grid[0], grid[1]);
    if constexpr (N % 4 == 0 && PACKS_BYTES) {
        UNROLLED for (int j = 0; j < N; j += 4) {
            const unsigned quad = floats_to_bytes({values[j], values[j + 1], values[j + 2], values[j + 3]});
            UNROLLED for (int i = 0; i < 4; i++) values[j + i] = __uint_as_float(with_low_byte(__float_as_uint(SHIFTER), quad, i));
        }
    } else {
        UNROLLED for (int j = 0; j < N; j++) values[j] = shifted_byte(values[j]);
    }
    UNROLLED for (int j = 0; j < N; j++) values[j] = __fmaf_rn(values[j], grid[2], grid[3]);
}

template <bool MULTIPLIES, class Args, class T, int N> DEVICE void store_levels(const Args& p, T* to, const float (&values)[N]) {
    // A quotient is rounded before the offset can take its last bits.
    auto steps = [&](int j) {
        return MULTIPLIES ? __fmaf_rn(values[j], p.level_scale, p.level_offset) : round_small(values[j] / p.level_scale) + p.level_offset;
    };
    if constexpr (N % 4 == 0) {
        unsigned quads[N / 4];
        UNROLLED for (int j = 0; j < N; j += 4) {
            quads[j / 4] = floats_to_bytes({steps(j), steps(j + 1), steps(j + 2), steps(j + 3)}) ^ p.level_flips;
        }
        store((unsigned*)to, quads);
    } else {
        T levels[N];
        UNROLLED for (int j = 0; j < N; j++) levels[j] = (T)(__float_as_uint(shifted_byte(steps(j))) ^ p.level_flips);
        store(to, levels);
    }
}

template <bool MULTIPLIES, class Args, int N> DEVICE void store_e4m3(const Args& p, unsigned char* to, const float (&values)[N]) {
    auto codes = [&](int j) {
        auto steps = [&](float value) { return MULTIPLIES ? value * p.level_scale : value / p.level_scale; };
        return floats_to_e4m3(steps(values[j]), steps(values[smaller(j + 1, N - 1)]));
    };
    if constexpr (N % 4 == 0) {
        unsigned quads[N / 4];
        UNROLLED for (int j = 0; j < N; j += 4) quads[j / 4] = codes(j) | codes(j + 2) << 16;
        store((unsigned*)to, quads);
    } else if constexpr (N == 2) *(unsigned short*)to = codes(0);
    else UNROLLED for (int j = 0; j < N; j++) to[j] = codes(j);
}

// Each looks at the values that pass between f16 and a wider type: see overflow.rs.
struct Unwatched {
    template <class T> DEVICE void see(T) {}
    template <class Args> DEVICE void report(const Args&) {}
};

struct Leaving {
    bool is_finite = true;
    template <class T> DEVICE void see(T x) { is_finite &= (x < INFINITE) & (x > -INFINITE); }
    template <class Args> DEVICE void report(const Args& p) {
        if (!is_finite && !p.fault->is_excused && !p.fault->overflowed_task) p.fault->overflowed_task = p.task + 1;
    }
};

struct Entering : Leaving {
    template <class Args> DEVICE void report(const Args& p) {
        if (!is_finite) p.fault->is_excused = 1;
    }
};

struct EnteringMask : Entering {
    template <class T> DEVICE void see(T x) { is_finite &= x < INFINITE; }
};
