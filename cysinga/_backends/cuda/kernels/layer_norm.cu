/* Layer normalisation of the rows of a contiguous matrix of T. */
#include "thread_groups.cuh"

/* A thread group for each row. */
KERNEL(BLOCK_THREADS)
layer_norm(const ThreadGroups rows, double eps, T *y, T *means, T *scales, const T *x,
           const T *weight, const T *bias) {
    Member me = member_of(rows);
    i64 start = me.group * rows.terms;
    Total sum = 0, squares = 0;
    FOR_TERMS(i, me, rows) sum += x[start + i];
    T mean = group_reduce(rows, sum) / rows.terms;
    FOR_TERMS(i, me, rows) squares += (x[start + i] - mean) * (x[start + i] - mean);
    T scale = 1 / sqrt(group_reduce(rows, squares) / rows.terms + eps);
    FOR_TERMS(i, me, rows) y[start + i] = (x[start + i] - mean) * scale * weight[i] + bias[i];
    if (me.leads) means[me.group] = mean, scales[me.group] = scale;
}

KERNEL(BLOCK_THREADS)
input_gradient(const ThreadGroups rows, T *dx, const T *x, const T *means, const T *scales,
               const T *weight, const T *dy) {
    Member me = member_of(rows);
    i64 start = me.group * rows.terms;
    T mean = means[me.group], scale = scales[me.group];
    Total sum = 0, moment = 0;
    FOR_TERMS(i, me, rows) {
        T weighted = dy[start + i] * weight[i];
        sum += weighted, moment += weighted * (x[start + i] - mean);
    }
    T shift = group_reduce(rows, sum) / rows.terms;
    T slope = group_reduce(rows, moment) * scale / rows.terms;
    FOR_TERMS(i, me, rows)
    dx[start + i] =
        (dy[start + i] * weight[i] - shift - (x[start + i] - mean) * scale * slope) * scale;
}

/* A thread group for each part of each column. `partial` is [part][column][weight or bias]. */
KERNEL(BLOCK_THREADS)
column_sums(const ThreadGroups columns, Total *partial, const T *x, const T *means, const T *scales,
            const T *dy) {
    Member me = member_of(columns);
    Total dweight = 0, dbias = 0;
    FOR_TERMS(row, me, columns) {
        i64 at = row * columns.count + me.group;
        dweight += dy[at] * (x[at] - means[row]) * scales[row], dbias += dy[at];
    }
    dweight = group_reduce(columns, dweight), dbias = group_reduce(columns, dbias);
    i64 to = 2 * (blockIdx.y * columns.count + me.group);
    if (me.leads) partial[to] = dweight, partial[to + 1] = dbias;
}

KERNEL(128)
add_parts(i64 columns, int parts, T *dweight, T *dbias, const Total *partial) {
    FOR_EACH(i, 2 * columns) {
        Total total = 0;
        for (int part = 0; part < parts; part++) total += partial[2 * part * columns + i];
        (i % 2 ? dbias : dweight)[i / 2] = total;
    }
}
