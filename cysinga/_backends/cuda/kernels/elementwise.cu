/* Any row of the elementwise table, a chain of them, or a copy. STATEMENTS compute in T, from the
 * values v[0], v[1]..., and return a Result. The output is operand 0.
 *
 * Without fused multiply-adds, a chain gives the same bits as its rows do one by one. */
// nvrtc: --fmad=false
#include "convert.cuh"
#include "strided_index.cuh"

constexpr bool IS_BOOL = (T)2 == (T)1;
#define uint64_t u64

/* What the table's expressions use besides C's own functions. */
template <class R>
DEVICE R sigmoid(R x) {
    R small = exp(-fabs(x));
    return (x < 0 ? small : 1) / (1 + small);
}

template <class R>
DEVICE R falling_exp(R x) {
    return exp(x);
}

template <class R>
DEVICE R floor_remainder(R a, R b) {
    R rest = fmod(a, b);
    return rest == 0 ? copysign((R)0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class R>
DEVICE R floor_divide(R a, R b) {
    if (b == 0) return a / b;
    R rest = fmod(a, b), exact = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
    if (exact == 0) return copysign((R)0, a / b);
    R whole = floor(exact);
    return whole + (exact - whole > (R)0.5);
}

template <class I>
DEVICE i64 integer_pow(I base, I exponent) {
    if ((i64)exponent < 0) return base == 1 || base + 1 == 0 ? (exponent & 1 ? base : 1) : 0;
    u64 result = 1, square = (u64)base;
    for (u64 left = exponent; left; left >>= 1, square *= square)
        if (left & 1) result *= square;
    return (i64)result;
}

DEVICE Result evaluate(const T (&v)[INPUTS]) { STATEMENTS }

/* An input with no pointer is a number. The first `packed` elements can go a Pack at a time. */
struct Operands {
    i64 packed;
    int dtype[OPERANDS];
    T number[INPUTS];
};

KERNEL(256)
elementwise(const StridedIndex indexer, const Operands operands, void *out, const void *in0,
            const void *in1, const void *in2, const void *in3, const void *in4, const void *in5) {
    const void *in[] = {in0, in1, in2, in3, in4, in5};
    i64 at[OPERANDS], done = 0;
    T v[INPUTS];
    if constexpr (sizeof(T) >= 4 && sizeof(Result) == sizeof(T)) {
        constexpr int WIDTH = Pack<T>::WIDTH;
        bool aligned = fits_pack(out);
        UNROLLED_FOR (int n = 0; n < INPUTS; n++)
            aligned &= !indexer.stride[0][n + 1] || fits_pack(in[n]);
        done = aligned ? operands.packed : 0;
        FOR_EACH(pack, done / WIDTH) {
            Pack<T> values[INPUTS];
            Pack<Result> results;
            locate(indexer, pack * WIDTH, at);
            UNROLLED_FOR (int n = 0; n < INPUTS; n++) {
                if (indexer.stride[0][n + 1]) {
                    values[n] = *(const Pack<T> *)((const T *)in[n] + at[n + 1]);
                } else {
                    T same = in[n] ? ((const T *)in[n])[at[n + 1]] : operands.number[n];
                    UNROLLED_FOR (int k = 0; k < WIDTH; k++) values[n].at[k] = same;
                }
            }
            UNROLLED_FOR (int k = 0; k < WIDTH; k++) {
                UNROLLED_FOR (int n = 0; n < INPUTS; n++) v[n] = values[n].at[k];
                results.at[k] = evaluate(v);
            }
            *(Pack<Result> *)((Result *)out + at[0]) = results;
        }
    }
    FOR_EACH(i, indexer.size - done) {
        locate(indexer, done + i, at);
        UNROLLED_FOR (int n = 0; n < INPUTS; n++)
            v[n] = in[n] ? load<T>(in[n], operands.dtype[n + 1], at[n + 1]) : operands.number[n];
        store(out, operands.dtype[0], at[0], evaluate(v));
    }
}
