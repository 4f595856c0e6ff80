// What the attention kernels share. ZEROED says which rows get zero weights for NaN, and STORE_RESULTS may quantise.

// What a row's sums are multiplied by.
template <class Real> DEVICE Real inverse_total(const Args& p, Real total) {
#if EXCUSES_MASKED_ROWS
    if (total == 0) p.fault->is_excused = 1;
#endif
    return total == 0 && (!IS(ZEROED, None) || p.keys == 0) ? 0 : op_reciprocal(total);
}

// A column's result where all weights are zero, which is not zero if a value is infinite or NaN.
template <class Real> DEVICE Real unweighted(const Args& p, const T* column, int keys) {
    Real sum = 0;
    _Pragma("unroll 1") for (int key = 0; key < keys; key++) sum += 0 * convert<Real>(column[(i64)key * p.v_row]);
    return sum;
}

// The level of a product or a weight in a quantised model. A rounding is a step, its reciprocal and the two outermost levels.
DEVICE float level_in(const float (&rounding)[4], float value) {
    return round_small(fminf(fmaxf(value * rounding[1], rounding[2]), rounding[3]));
}
