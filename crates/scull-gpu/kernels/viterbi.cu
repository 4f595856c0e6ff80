// A block decodes one sequence. By step and tag, `totals` holds the score of the best path that ends there, and
// `sources` the tag before.

// The tag with the highest total once its transition is added. Ties go to the lowest.
DEVICE int best_tag(const float* totals, const X* transitions, int stride, int tags, float& best) {
    int found = 0;
    best = totals[0] + convert<float>(transitions[0]);
    _Pragma("unroll 8") for (int tag = 1; tag < tags; tag++) {
        const float total = totals[tag] + convert<float>(transitions[tag * stride]);
        if (total > best) best = total, found = tag;
    }
    return found;
}

KERNEL(THREADS, 1) viterbi(const Args p) {
    const int sequence = blockIdx.x, stride = p.batch * p.tags;

    await_inputs();
    const int length = smaller<i64>(larger<i64>(p.lengths[sequence], 0), p.steps);
    for (int step = 0, row = sequence * p.tags; step < length; step++, row += stride) {
        for (int tag = threadIdx.x; tag < p.tags; tag += THREADS) {
            float arrival = convert<float>(p.transitions[tag]);
            if (step > 0) {
                const X* transitions = p.transitions + 2 * p.tags + tag;
                p.sources[row + tag] = best_tag(p.totals + row - stride, transitions, p.tags, p.tags, arrival);
            }
            p.totals[row + tag] = arrival + convert<float>(p.scores[row + tag]);
        }
        __syncthreads();
    }
    for (int step = length + threadIdx.x; step < p.steps; step += THREADS) p.out[step * p.batch + sequence] = 0;
    if (threadIdx.x != 0 || length == 0) return;
    float best;
    int tag = best_tag(p.totals + (length - 1) * stride + sequence * p.tags, p.transitions + p.tags, 1, p.tags, best);
    for (int step = length - 1; step >= 0; step--) {
        p.out[step * p.batch + sequence] = tag;
        if (step > 0) tag = p.sources[step * stride + sequence * p.tags + tag];
    }
}
