// Block weights, as `Blocks` in `scull-ir` lays them out.

constexpr int PER_WORD = 32 / BITS;

// The weights in one 32-bit word of a column.
struct Word {
    unsigned levels;
    float scale, zero;

    DEVICE static Word at(const Args& p, int column, int index) {
        const unsigned char* const row = p.weights + (i64)column * ROW_BYTES;
        const float* const scale = (const float*)(row + LEVEL_BYTES) + index / (BLOCK_SIZE / PER_WORD);
        return {((const unsigned*)row)[index], *scale, HAS_ZEROS ? scale[BLOCK_COUNT] : float(1 << (BITS - 1))};
    }

    // Before its scale. The level becomes the low bits of 2^23, which is quicker than a conversion.
    DEVICE float operator[](int i) const {
        return __uint_as_float(0x4b000000u | (levels >> i * BITS & ((1u << BITS) - 1))) - 8388608.0f - zero;
    }
};
