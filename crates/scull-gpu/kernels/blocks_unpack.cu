// Writes block weights out for a product of many rows. A thread takes one word.

KERNEL(THREADS, 1) blocks_unpack(const Args p) {
    constexpr int WORDS = DEPTH / PER_WORD;
    const int index = blockIdx.x * THREADS + threadIdx.x, column = index / WORDS;
    const Word word = Word::at(p, smaller(column, p.columns - 1), index % WORDS);
    float values[PER_WORD];
    UNROLLED for (int i = 0; i < PER_WORD; i++) values[i] = word[i] * word.scale;
    UNROLLED for (int i = 0; i < PER_WORD; i++) values[i] = TO_TF32 ? round_to_tf32(values[i]) : values[i];

    await_inputs();
    if (column < p.columns) store(p.out + (i64)index * PER_WORD, values);
}
