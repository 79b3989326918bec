/* Softmax, and the loss and metric of classification. A thread group takes each row of contiguous
 * scores. */
// nvrtc: --fmad=false
#include "thread_groups.cuh"

struct Exponentials {
    T largest, sum; /* of exp(x - largest) */
};

constexpr int BATCH = 8; /* terms that a thread loads at once, and adds in T */

/* In one pass, as a long row does not stay in the cache. A NaN is never the largest, but it reaches
 * the sum. */
DEVICE Exponentials exponentials_of(const ThreadGroups &rows, const Member &me, const Item *x,
                                    i64 stride) {
    T largest = -INFINITY;
    Total sum = 0;
    for (i64 i = me.first; i < me.end; i += BATCH * rows.size) {
        T values[BATCH], before = largest, part = 0;
        UNROLLED_FOR (int n = 0; n < BATCH; n++)
            values[n] = x[smaller(i + n * rows.size, me.end - 1) * stride];
        UNROLLED_FOR (int n = 0; n < BATCH; n++) {
            if (i + n * rows.size >= me.end) values[n] = -INFINITY;
            largest = larger(largest, values[n]);
        }
        T shift = largest == -INFINITY ? 0 : largest;
        UNROLLED_FOR (int n = 0; n < BATCH; n++) part += exp(values[n] - shift);
        sum = fma(sum, (Total)exp(before - shift), (Total)part);
    }
    T of_all = group_reduce(rows, largest, true);
    return {of_all, (T)group_reduce(rows, sum * exp(largest - of_all))};
}

/* Along the middle axis of (outer, length, inner). */
KERNEL(BLOCK_THREADS)
softmax(const ThreadGroups rows, i64 inner, bool logarithm, T *__restrict__ y,
        const Item *__restrict__ x) {
    Member me = member_of(rows);
    i64 start = me.group / inner * rows.terms * inner + me.group % inner;
    Exponentials all = exponentials_of(rows, me, x + start, inner);
    T scale = logarithm ? log(all.sum) : 1 / all.sum;
    FOR_TERMS (i, me, rows) {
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
              const Item *__restrict__ logits, const i64 *labels, i64 *faults, i64 ticket) {
    Member me = member_of(rows);
    i64 label = label_of(rows, me, labels, faults, ticket), start = me.group * rows.terms;
    const Item *x = logits + start;
    Exponentials all = exponentials_of(rows, me, x, 1);
    T scale = 1 / all.sum;
    for (i64 first = me.first; first < me.end; first += BATCH * rows.size) {
        T values[BATCH];
        UNROLLED_FOR (int n = 0; n < BATCH; n++)
            values[n] = x[smaller(first + n * rows.size, me.end - 1)];
        UNROLLED_FOR (int n = 0; n < BATCH; n++) {
            i64 i = first + n * rows.size;
            T gradient = fma(exp(values[n] - all.largest), scale, -(T)(i == label));
            if (i < me.end) dlogits[start + i] = label < 0 ? 0 : gradient;
        }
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
    FOR_TERMS (i, me, rows) {
        ahead += x[i] > own || (x[i] == own && i < label);
        has_nan |= x[i] != x[i];
    }
    Total rank = group_reduce(rows, has_nan ? k : ahead);
    if (me.leads) hits[me.group] = rank < k;
}
