/* Layer normalisation of the rows of a contiguous matrix of T. The result and its gradient are
 * Items. Threads take runs of RUN, which they add up in T. */
// nvrtc: --fmad=false
#include "runs.cuh"
#include "thread_groups.cuh"

#define FOR_RUN(e) UNROLLED_FOR (int e = 0; e < RUN; e++)

template <class Of>
DEVICE Stored<RUN, Of> run_at(const Of *data, i64 run) {
    return fetch<RUN, ARE_ALIGNED>(data + run * RUN);
}

/* A thread group for each row. */
KERNEL(BLOCK_THREADS)
layer_norm(const ThreadGroups rows, double eps, Item *__restrict__ y, T *means, T *scales,
           const T *__restrict__ x, const T *__restrict__ weight, const T *__restrict__ bias) {
    Member me = member_of(rows);
    i64 start = me.group * rows.terms, length = rows.terms * RUN;
    /* Distances from the first value keep their digits where a row is far from 0. */
    T first = x[start * RUN];
    Total sum = 0, squares = 0;
    FOR_TERMS (i, me, rows) {
        auto values = run_at(x, start + i);
        T part = 0;
        FOR_RUN(e) part += values[e] - first;
        sum += part;
    }
    T mean = first + group_reduce(rows, sum) / length;
    FOR_TERMS (i, me, rows) {
        auto values = run_at(x, start + i);
        T part = 0;
        FOR_RUN(e) part = fma(values[e] - mean, values[e] - mean, part);
        squares += part;
    }
    T scale = 1 / sqrt(group_reduce(rows, squares) / length + eps);
    FOR_TERMS (i, me, rows) {
        auto values = run_at(x, start + i), gain = run_at(weight, i), shift = run_at(bias, i);
        Run<RUN> result;
        FOR_RUN(e) result.at[e] = fma((values[e] - mean) * scale, gain[e], shift[e]);
        write(y + (start + i) * RUN, result);
    }
    if (me.leads) means[me.group] = mean, scales[me.group] = scale;
}

KERNEL(BLOCK_THREADS)
input_gradient(const ThreadGroups rows, T *__restrict__ dx, const T *__restrict__ x, const T *means,
               const T *scales, const T *__restrict__ weight, const Item *__restrict__ dy) {
    Member me = member_of(rows);
    i64 start = me.group * rows.terms, length = rows.terms * RUN;
    T mean = means[me.group], scale = scales[me.group];
    Total sum = 0, moment = 0;
    FOR_TERMS (i, me, rows) {
        auto values = run_at(x, start + i), gain = run_at(weight, i);
        auto gradient = run_at(dy, start + i);
        T plain = 0, centred = 0;
        FOR_RUN(e) {
            T weighted = gradient[e] * gain[e];
            plain += weighted, centred = fma(weighted, values[e] - mean, centred);
        }
        sum += plain, moment += centred;
    }
    T shift = group_reduce(rows, sum) / length, slope = group_reduce(rows, moment) * scale / length;
    FOR_TERMS (i, me, rows) {
        auto values = run_at(x, start + i), gain = run_at(weight, i);
        auto gradient = run_at(dy, start + i);
        Run<RUN> result;
        FOR_RUN(e) {
            T unit = (values[e] - mean) * scale;
            result.at[e] = fma(-unit, slope, gradient[e] * gain[e] - shift) * scale;
        }
        write(dx + (start + i) * RUN, result);
    }
}

/* A thread group for each part of each run of columns. `partial` is [column][dweight or
 * dbias][part]. */
KERNEL(BLOCK_THREADS)
column_sums(const ThreadGroups columns, Total *partial, const T *x, const T *means, const T *scales,
            const Item *dy) {
    Member me = member_of(columns);
    Total totals[2 * RUN] = {};
    add_terms(totals, me, columns, [&](T(&sums)[2 *RUN], i64 row) {
        auto values = run_at(x, row * columns.count + me.group);
        auto gradient = run_at(dy, row * columns.count + me.group);
        FOR_RUN(e) {
            sums[2 * e] = fma(gradient[e], (values[e] - means[row]) * scales[row], sums[2 * e]);
            sums[2 * e + 1] += gradient[e];
        }
    });
    UNROLLED_FOR (int n = 0; n < 2 * RUN; n++) {
        Total total = group_reduce(columns, totals[n]);
        if (me.leads) partial[(me.group * 2 * RUN + n) * gridDim.y + blockIdx.y] = total;
    }
}

KERNEL(BLOCK_THREADS)
add_parts(const ThreadGroups sums, T *dweight, T *dbias, const Total *partial) {
    Member me = member_of(sums);
    Total total = 0;
    FOR_TERMS (part, me, sums) total += partial[me.group * sums.terms + part];
    total = group_reduce(sums, total);
    if (me.leads) (me.group % 2 ? dbias : dweight)[me.group / 2] = total;
}
