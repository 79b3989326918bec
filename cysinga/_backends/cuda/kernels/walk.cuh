/* Going through OPERANDS strided tensors together. Axis 0 is the quickest. */

constexpr int MOST_AXES = 16;

struct Walk {
    i64 size;
    int ndim, is_narrow;
    i64 length[MOST_AXES];
    Divisor by[MOST_AXES];
    i64 step[MOST_AXES][OPERANDS];
};

/* The offsets, in elements, of N operands from `first` on. */
template <int N>
DEVICE void locate(const Walk &walk, i64 index, i64 (&at)[N], int first = 0) {
    UNROLLED_FOR (int n = 0; n < N; n++) at[n] = 0;
    _Pragma("unroll 1") for (int axis = 0; axis < walk.ndim; axis++) {
        i64 rest = 0;
        if (axis < walk.ndim - 1)
            rest = walk.is_narrow ? quotient((u32)index, walk.by[axis]) : index / walk.length[axis];
        i64 along = index - rest * walk.length[axis];
        UNROLLED_FOR (int n = 0; n < N; n++) at[n] += along * walk.step[axis][first + n];
        index = rest;
    }
}

DEVICE i64 offset_of(const Walk &walk, i64 index, int operand) {
    i64 at[1];
    locate(walk, index, at, operand);
    return at[0];
}
