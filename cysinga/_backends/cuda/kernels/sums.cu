/* The quick way for a sum, or with SQUARES one of squares, whose terms or results are in runs.
 * The parts, [result][part], are for `combine_parts` of reductions.cu. */
#include "runs.cuh"
#include "strided_index.cuh"
#include "thread_groups.cuh"

/* A thread group takes a run of results or, if the terms are `along` the runs, one result.
 * `stride` lies between two of its runs. The indexer's second operand is the input. */
KERNEL(BLOCK_THREADS)
sum_runs(const ThreadGroups groups, const StridedIndex kept, bool along, i64 stride, Total *partial,
         const Item *x) {
    Member me = member_of(groups);
    i64 first = along ? me.group : me.group * WIDE;
    x += offset_of(kept, first, 1);
    Total totals[WIDE] = {};
    if constexpr (SQUARES) { /* in double, as they overflow long before their root does */
        FOR_TERMS (i, me, groups) {
            auto run = fetch<WIDE, IS_ALIGNED>(x + i * stride);
            UNROLLED_FOR (int e = 0; e < WIDE; e++) totals[e] += (Total)run[e] * run[e];
        }
    } else {
        add_terms(totals, me, groups, [&](T(&sums)[WIDE], i64 i) {
            auto run = fetch<WIDE, IS_ALIGNED>(x + i * stride);
            UNROLLED_FOR (int e = 0; e < WIDE; e++) sums[e] += run[e];
        });
    }
    UNROLLED_FOR (int e = 1; e < WIDE; e++)
        if (along) totals[0] += totals[e];
    UNROLLED_FOR (int e = 0; e < WIDE; e++) {
        if (along && e) break;
        Total total = group_reduce(groups, totals[e]);
        if (me.leads) partial[(first + e) * gridDim.y + blockIdx.y] = total;
    }
}
