/* Any row of the elementwise table, a chain of them, or a copy. STATEMENTS compute in T, from the
 * values v[0], v[1]..., and return a Result. The output is operand 0.
 *
 * Without fused multiply-adds, a chain gives the same bits as its rows do one by one. */
// nvrtc: --fmad=false
#include "convert.cuh"
#include "runs.cuh"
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

/* An input with no pointer is a number. The first `packed` elements can go a run at a time. */
struct Operands {
    i64 packed;
    Divisor segments; /* of a line */
    int dtype[OPERANDS];
    T number[INPUTS];
};

/* The two quick ways know the dtypes: the operands with a bit in NARROW are Items, the rest T. */
DEVICE bool is_narrow(int operand) { return NARROW >> operand & 1; }

DEVICE T element_of(const void *data, int operand, i64 at) {
    return is_narrow(operand) ? (T)((const Item *)data)[at] : ((const T *)data)[at];
}

template <int N>
DEVICE void map_runs(const StridedIndex &indexer, const Operands &operands, void *out,
                     const void *const *in) {
    FOR_EACH (run, operands.packed / N) {
        i64 at[OPERANDS];
        Stored<N, Item> narrow[INPUTS] = {};
        Stored<N, T> wide[INPUTS] = {};
        T same[INPUTS], v[INPUTS];
        locate(indexer, run * N, at);
        UNROLLED_FOR (int n = 0; n < INPUTS; n++) {
            same[n] = operands.number[n];
            if (indexer.stride[0][n + 1] && is_narrow(n + 1))
                narrow[n] = fetch<N>((const Item *)in[n] + at[n + 1]);
            else if (indexer.stride[0][n + 1])
                wide[n] = fetch<N>((const T *)in[n] + at[n + 1]);
            else if (in[n])
                same[n] = element_of(in[n], n + 1, at[n + 1]);
        }
        Run<N> results;
        UNROLLED_FOR (int e = 0; e < N; e++) {
            UNROLLED_FOR (int n = 0; n < INPUTS; n++)
                v[n] = !indexer.stride[0][n + 1] ? same[n]
                       : is_narrow(n + 1)        ? narrow[n][e]
                                                 : wide[n][e];
            results.at[e] = evaluate(v);
        }
        if (is_narrow(0))
            write((Item *)out + at[0], results);
        else
            write((T *)out + at[0], results);
    }
}

/* For long lines of any length and stride. A warp takes a segment of N elements for each thread. */
template <int N>
DEVICE void map_lines(const StridedIndex &indexer, const Operands &operands, void *out,
                      const void *const *in) {
    i64 length = indexer.length[0];
    FOR_EACH (thread, operands.packed) {
        i64 line = thread / WARP, at[OPERANDS];
        i64 first = (i64)peel(line, operands.segments) * N * WARP + thread % WARP;
        if (first >= length) continue;
        int left = smaller<i64>(length - first, N * WARP);
        T v[N][INPUTS];
        locate(indexer, line * length + first, at);
        UNROLLED_FOR (int e = 0; e < N; e++)
            UNROLLED_FOR (int n = 0; n < INPUTS; n++) {
                i64 place = at[n + 1] + (e * WARP < left ? e * WARP : 0) * indexer.stride[0][n + 1];
                v[e][n] = NUMBERS >> n & 1 ? operands.number[n] : element_of(in[n], n + 1, place);
            }
        UNROLLED_FOR (int e = 0; e < N; e++) {
            i64 place = at[0] + e * WARP * indexer.stride[0][0];
            T result = evaluate(v[e]);
            if (e * WARP < left && is_narrow(0)) ((Item *)out)[place] = result;
            if (e * WARP < left && !is_narrow(0)) ((T *)out)[place] = result;
        }
    }
}

KERNEL(256)
elementwise(const StridedIndex indexer, const Operands operands, void *out, const void *in0,
            const void *in1, const void *in2, const void *in3, const void *in4, const void *in5) {
    const void *in[] = {in0, in1, in2, in3, in4, in5};
    if constexpr (SEGMENT > 0) return map_lines<SEGMENT + !SEGMENT>(indexer, operands, out, in);
    if constexpr (sizeof(T) > 1 && sizeof(Result) == sizeof(T))
        map_runs<WIDE>(indexer, operands, out, in);
    FOR_EACH (i, indexer.size - operands.packed) {
        i64 at[OPERANDS];
        T v[INPUTS];
        locate(indexer, operands.packed + i, at);
        UNROLLED_FOR (int n = 0; n < INPUTS; n++)
            v[n] = in[n] ? load<T>(in[n], operands.dtype[n + 1], at[n + 1]) : operands.number[n];
        store(out, operands.dtype[0], at[0], evaluate(v));
    }
}
