/* Separable resampling of dense channels-last images: a sparse matrix is applied along each axis.
 *
 * New pixel i sums weights[t] * old pixel sources[t], for t from bounds[i] to bounds[i + 1]. */
// nvrtc: --fmad=false
#include "runs.cuh"

struct Sizes {
    Divisor channels, columns, rows; /* of the result */
    i64 size, old_rows, old_columns;
};

struct Taps {
    const i64 *bounds, *sources;
    const T *weights;
};

/* The first term is not added to 0, so that a single tap keeps even the sign of a zero. */
template <int N>
DEVICE void add_term(Run<N> &total, bool is_first, T weight, const Run<N> &term) {
    UNROLLED_FOR (int e = 0; e < N; e++)
        total.at[e] = is_first ? weight * term.at[e] : total.at[e] + weight * term.at[e];
}

template <int N>
DEVICE void mix_runs(const Sizes &job, T *__restrict__ y, const T *__restrict__ x, const Taps &rows,
                     const Taps &columns) {
    i64 channels = job.channels.value;
    FOR_EACH (i, job.size / N) {
        i64 image = i * N;
        int channel = peel(image, job.channels);
        int w = peel(image, job.columns), h = peel(image, job.rows);
        i64 top = rows.bounds[h], bottom = rows.bounds[h + 1];
        i64 left = columns.bounds[w], right = columns.bounds[w + 1];
        Run<N> total = {};
        for (i64 r = top; r < bottom; r++) {
            i64 start = (image * job.old_rows + rows.sources[r]) * job.old_columns;
            Run<N> line = {};
            for (i64 s = left; s < right; s++) {
                Run<N> old = read<N>(x + (start + columns.sources[s]) * channels + channel);
                add_term(line, s == left, columns.weights[s], old);
            }
            add_term(total, r == top, rows.weights[r], line);
        }
        write(y + i * N, total);
    }
}

KERNEL(256)
resample(const Sizes job, T *y, const T *x, const i64 *row_bounds, const i64 *row_sources,
         const T *row_weights, const i64 *bounds, const i64 *sources, const T *weights) {
    Taps rows = {row_bounds, row_sources, row_weights}, columns = {bounds, sources, weights};
    if (job.channels.value % WIDE == 0 && fit_packs(y, x))
        mix_runs<WIDE>(job, y, x, rows, columns);
    else
        mix_runs<1>(job, y, x, rows, columns);
}
