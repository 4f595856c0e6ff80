// What both sorting kernels share. KEY is the expression in `x` that is sorted by.

struct alignas(sizeof(Key) < 8 ? 8 : 16) Entry {
    Key key;
    int index;

    // A strict order with no ties, in which NaN is the largest key.
    DEVICE bool precedes(const Entry& other) const {
        const Key low = DESCENDING ? other.key : key, high = DESCENDING ? key : other.key;
        if (low != low) return high != high && index < other.index;
        return low == high ? index < other.index : !(low > high);
    }
};
