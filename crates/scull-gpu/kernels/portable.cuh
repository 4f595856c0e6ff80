// The intrinsics that plain C++ can spell, for the dialects without PTX.
#if defined(__HIP__) || defined(SCULL_EMULATED)

DEVICE float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

DEVICE unsigned floats_to_halves(float low, float high) {
    return __builtin_bit_cast(unsigned short, (_Float16)low) |
           (unsigned)__builtin_bit_cast(unsigned short, (_Float16)high) << 16;
}

DEVICE unsigned floats_to_bfloats(float low, float high) {
    auto narrow = [](float value) {
        const unsigned bits = __builtin_bit_cast(unsigned, value);
        return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    };
    return narrow(low) | narrow(high) << 16;
}

DEVICE unsigned low_bytes(unsigned a, unsigned b, unsigned c, unsigned d) {
    return (a & 255) | (b & 255) << 8 | (c & 255) << 16 | d << 24;
}

DEVICE unsigned with_low_byte(unsigned word, unsigned bytes, int index) { return (word & ~255u) | (bytes >> 8 * index & 255); }

constexpr bool PACKS_BYTES = true;

DEVICE unsigned floats_to_bytes(const float (&values)[4]) {
    auto level = [&](int i) { return (unsigned)__builtin_rintf(values[i] > 255 ? 255 : values[i] > 0 ? values[i] : 0); };
    return low_bytes(level(0), level(1), level(2), level(3));
}

DEVICE unsigned larger_halves(unsigned a, unsigned b) {
    return ((a > b ? a : b) & 0xffff0000) | ((a << 16 > b << 16 ? a : b) & 0xffff);
}

DEVICE float strict_max(float a, float b) { return a > b || a != a ? a : b; }
DEVICE float strict_min(float a, float b) { return a < b || a != a ? a : b; }

#endif
