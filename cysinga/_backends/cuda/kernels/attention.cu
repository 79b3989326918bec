/* The softmax of attention, in place, with a thread group for each row of contiguous scores. The
 * operand of `indexer`, which goes through the rows, is the mask. */
#include "philox.cuh"
#include "thread_groups.cuh"
#include "strided_index.cuh"

struct Settings {
    i64 queries;
    int causal;
    T scale, dropout;
};

/* Scores become weights, after dropout. With `dscores`, which comes in as the gradient of those
 * weights, that becomes the gradient of the scores. */
KERNEL(BLOCK_THREADS)
weigh(const ThreadGroups rows, const StridedIndex indexer, const Settings given, T *scores,
      T *dscores, const T *mask, const i64 *generator) {
    Member me = member_of(rows);
    i64 start = me.group * rows.terms, at[1];
    i64 seen = given.causal ? me.group % given.queries + 1 : rows.terms;
    locate(indexer, me.group, at);
    T *row = scores + start, gain = given.dropout < 1 ? 1 / (1 - given.dropout) : 0;
    auto kept = [&](i64 i) -> T {
        return generator && uniform_at<T>(generator, start + i) < given.dropout ? 0 : gain;
    };

    Total largest = -INFINITY, sum = 0, moment = 0;
    FOR_TERMS (i, me, rows) {
        row[i] = i < seen ? row[i] * given.scale + (mask ? mask[at[0] + i] : 0) : -INFINITY;
        largest = larger(largest, (Total)row[i]);
    }
    largest = group_reduce(rows, largest, true);
    T shift = largest == -INFINITY ? 0 : largest;
    FOR_TERMS (i, me, rows) {
        sum += row[i] = exp(row[i] - shift);
        if (dscores) moment += row[i] * (dscores[start + i] *= kept(i));
    }
    sum = group_reduce(rows, sum);
    T factor = sum == 0 ? 0 : 1 / sum, mean = dscores ? group_reduce(rows, moment) * factor : 0;
    FOR_TERMS (i, me, rows) {
        T weight = row[i] * factor;
        if (dscores) dscores[start + i] = weight * (dscores[start + i] - mean) * given.scale;
        row[i] = weight * kept(i);
    }
}
