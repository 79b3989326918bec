/* Max and average pooling, and their gradients. Every operand is dense and channels-last.
 *
 * Each window covers at least one real pixel. A gradient is gathered from the windows that cover
 * each input, so one thread writes each element. An Argmax is h * width + w of a maximum. */
// nvrtc: --fmad=false
#include "runs.cuh"

struct Axis {
    Divisor inputs, outputs, stride;
    int pad, window, padded; /* the inputs and the padding on both sides */
};

struct Pool {
    Axis rows, columns;
    Divisor channels;
    i64 size; /* of the result */
    bool counts_padding;
};

struct Span {
    int first, end, count; /* of the pixels that share an average */
};

/* The i-th of `count` adaptive windows over `length`. Those over a pixel follow the same rule. */
DEVICE Span adaptive(i64 i, i64 count, i64 length) {
    int first = i * length / count, end = ((i + 1) * length + count - 1) / count;
    return {first, end, end - first};
}

DEVICE Span window_of(const Pool &pool, const Axis &axis, int output) {
    if (ADAPTS) return adaptive(output, axis.outputs.value, axis.inputs.value);
    int start = output * axis.stride.value, reach = smaller(axis.window, axis.padded - start);
    int first = larger(start - axis.pad, 0);
    int end = smaller(start - axis.pad + reach, (int)axis.inputs.value);
    return {first, end, pool.counts_padding ? reach : end - first};
}

DEVICE Span windows_over(const Axis &axis, int input) {
    if (ADAPTS) return adaptive(input, axis.inputs.value, axis.outputs.value);
    int padded = input + axis.pad;
    int first = padded < axis.window ? 0 : quotient(padded - axis.window, axis.stride) + 1;
    return {first, (int)smaller(quotient(padded, axis.stride) + 1, axis.outputs.value), 0};
}

DEVICE T share_of(const Span &rows, const Span &columns) {
    return 1 / ((T)rows.count * columns.count);
}

template <int N>
DEVICE void pool_runs(const Pool &pool, Item *__restrict__ y, Argmax *__restrict__ argmax,
                      const Item *__restrict__ x) {
    i64 channels = pool.channels.value, width = pool.columns.inputs.value;
    FOR_EACH (i, pool.size / N) {
        i64 image = i * N;
        int channel = peel(image, pool.channels);
        Span columns = window_of(pool, pool.columns, peel(image, pool.columns.outputs));
        Span rows = window_of(pool, pool.rows, peel(image, pool.rows.outputs));
        const Item *from = x + image * pool.rows.inputs.value * width * channels + channel;
        Run<N> result;
        Run<N, Argmax> best_at;
        UNROLLED_FOR (int e = 0; e < N; e++) {
            result.at[e] = OF_MAX ? -INFINITY : 0;
            best_at.at[e] = rows.first * width + columns.first;
        }
        for (int h = rows.first; h < rows.end; h++) {
            Run<N> row = {}; /* row by row, so that a large window loses no digits */
            int end = h * width + columns.end;
            _Pragma("unroll 4") for (int pixel = h * width + columns.first; pixel < end; pixel++) {
                Run<N> seen = read<N>(from + pixel * channels);
                add_to(row, seen);
                UNROLLED_FOR (int e = 0; e < N; e++)
                    if (OF_MAX && (seen.at[e] > result.at[e] || seen.at[e] != seen.at[e]))
                        result.at[e] = seen.at[e], best_at.at[e] = pixel;
            }
            if (!OF_MAX) add_to(result, row);
        }
        if (!OF_MAX)
            UNROLLED_FOR (int e = 0; e < N; e++) result.at[e] *= share_of(rows, columns);
        write(y + i * N, result);
        if (OF_MAX && argmax) *(Run<N, Argmax> *)(argmax + i * N) = best_at;
    }
}

template <int N>
DEVICE void spread_runs(const Pool &pool, Item *dx, const Item *__restrict__ dy,
                        const Argmax *__restrict__ argmax, const Epilogue &after) {
    i64 channels = pool.channels.value, width = pool.columns.outputs.value;
    FOR_EACH (i, pool.size / N) {
        i64 image = i * N;
        int channel = peel(image, pool.channels);
        int w = peel(image, pool.columns.inputs), h = peel(image, pool.rows.inputs);
        int pixel = h * pool.columns.inputs.value + w;
        Span rows = windows_over(pool.rows, h), columns = windows_over(pool.columns, w);
        Run<N> total = {};
        for (int r = rows.first; r < rows.end; r++) {
            i64 start = (image * pool.rows.outputs.value + r) * width * channels + channel;
            _Pragma("unroll 1") for (int s = columns.first; s < columns.end; s++) {
                Run<N> gradient = read<N>(dy + start + s * channels);
                if constexpr (OF_MAX) {
                    Run<N, Argmax> best_at =
                        *(const Run<N, Argmax> *)(argmax + start + s * channels);
                    UNROLLED_FOR (int e = 0; e < N; e++)
                        if (best_at.at[e] == pixel) total.at[e] += gradient.at[e];
                } else {
                    T share =
                        share_of(window_of(pool, pool.rows, r), window_of(pool, pool.columns, s));
                    UNROLLED_FOR (int e = 0; e < N; e++) total.at[e] += share * gradient.at[e];
                }
            }
        }
        write(dx + i * N, finished(total, after, i * N));
    }
}

KERNEL(256, 4)
pool(const Pool job, Item *y, Argmax *argmax, const Item *x) {
    if (job.channels.value % WIDE == 0 && fit_packs(y, argmax, x))
        pool_runs<WIDE>(job, y, argmax, x);
    else
        pool_runs<1>(job, y, argmax, x);
}

KERNEL(256)
spread(const Pool job, Item *dx, const Item *dy, const Argmax *argmax, const Item *addend,
       bool relu, const Item *mask) {
    if (job.channels.value % WIDE == 0 && fit_packs(dx, dy, argmax, addend, mask))
        spread_runs<WIDE>(job, dx, dy, argmax, {addend, relu, mask});
    else
        spread_runs<1>(job, dx, dy, argmax, {addend, relu, mask});
}
