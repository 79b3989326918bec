/* Going through OPERANDS strided tensors together. Axis 0 is the quickest. */

constexpr int MOST_AXES = 16;

struct StridedIndex {
    i64 size;
    int ndim, is_narrow;
    i64 length[MOST_AXES];
    Divisor by[MOST_AXES];
    i64 stride[MOST_AXES][OPERANDS];
};

/* The offsets, in elements, of N operands from `first` on. */
template <int N>
DEVICE void locate(const StridedIndex &indexer, i64 index, i64 (&at)[N], int first = 0) {
    UNROLLED_FOR (int n = 0; n < N; n++) at[n] = 0;
    _Pragma("unroll 1") for (int axis = 0; axis < indexer.ndim; axis++) {
        i64 rest = 0;
        if (axis < indexer.ndim - 1)
            rest = indexer.is_narrow ? quotient((u32)index, indexer.by[axis])
                                     : index / indexer.length[axis];
        i64 along = index - rest * indexer.length[axis];
        UNROLLED_FOR (int n = 0; n < N; n++) at[n] += along * indexer.stride[axis][first + n];
        index = rest;
    }
}

DEVICE i64 offset_of(const StridedIndex &indexer, i64 index, int operand) {
    i64 at[1];
    locate(indexer, index, at, operand);
    return at[0];
}
