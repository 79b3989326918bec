/* Softmax, and the loss and metric of classification. A thread group takes each row of contiguous
 * scores. */
#include "thread_groups.cuh"

struct Exponentials {
    T largest, sum; /* of exp(x - largest) */
}
;

/* A NaN is never the largest, but it reaches the sum. */
DEVICE Exponentials exponentials_of(const ThreadGroups &rows, const Member &me, const T *x,
                                    i64 stride) {
    T largest = -INFINITY;
    FOR_TERMS(i, me, rows) largest = larger(largest, x[i * stride]);
    largest = group_reduce(rows, largest, true);
    Total sum = 0;
    FOR_TERMS(i, me, rows) sum += exp(x[i * stride] - largest);
    return {largest, (T)group_reduce(rows, sum)};
}

/* Along the middle axis of (outer, length, inner). */
KERNEL(BLOCK_THREADS)
softmax(const ThreadGroups rows, i64 inner, bool logarithm, T *__restrict__ y,
        const T *__restrict__ x) {
    Member me = member_of(rows);
    i64 start = me.group / inner * rows.terms * inner + me.group % inner;
    Exponentials all = exponentials_of(rows, me, x + start, inner);
    T scale = logarithm ? log(all.sum) : 1 / all.sum;
    FOR_TERMS(i, me, rows) {
        T shifted = x[start + i * inner] - all.largest;
        y[start + i * inner] = logarithm ? shifted - scale : exp(shifted) * scale;
    }
}

/* The row's label, or -1 if that is not a class. */
DEVICE i64 label_of(const ThreadGroups &rows, const Member &me, const i64 *labels, i64 *faults,
                    i64 ticket) {
    i64 label = labels[me.group];
    if (0 <= label && label < rows.terms) return label;
    if (me.leads) report(faults, ticket, label);
    return -1;
}

KERNEL(BLOCK_THREADS)
cross_entropy(const ThreadGroups rows, T *__restrict__ losses, T *__restrict__ dlogits,
              const T *__restrict__ logits, const i64 *labels, i64 *faults, i64 ticket) {
    Member me = member_of(rows);
    i64 label = label_of(rows, me, labels, faults, ticket), start = me.group * rows.terms;
    const T *x = logits + start;
    Exponentials all = exponentials_of(rows, me, x, 1);
    T scale = 1 / all.sum;
    FOR_TERMS(i, me, rows) {
        dlogits[start + i] = label < 0 ? 0 : exp(x[i] - all.largest) * scale - (i == label);
    }
    if (me.leads) losses[me.group] = label < 0 ? NAN : log(all.sum) + (all.largest - x[label]);
}

/* Of equal scores, the first ranks higher. */
KERNEL(BLOCK_THREADS)
top_k_hits(const ThreadGroups rows, i64 k, T *hits, const T *scores, const i64 *labels, i64 *faults,
           i64 ticket) {
    Member me = member_of(rows);
    i64 label = label_of(rows, me, labels, faults, ticket), ahead = 0;
    const T *x = scores + me.group * rows.terms;
    T own = label < 0 ? NAN : x[label];
    bool has_nan = own != own;
    FOR_TERMS(i, me, rows) {
        ahead += x[i] > own || (x[i] == own && i < label);
        has_nan |= x[i] != x[i];
    }
    Total rank = group_reduce(rows, has_nan ? k : ahead);
    if (me.leads) hits[me.group] = rank < k;
}
