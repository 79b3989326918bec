/* Products with a vector, which would leave a tile nearly empty. A thread group makes each result.
 * The indexer's operands are c, a, b and the bias. */
#include "runs.cuh"
#include "thread_groups.cuh"
#include "strided_index.cuh"

KERNEL(BLOCK_THREADS)
dots(const ThreadGroups results, const StridedIndex indexer, i64 a_stride, i64 b_stride,
     const T *__restrict__ a, const T *__restrict__ b, T *c, const T *bias, const T *addend,
     bool relu, const T *mask) {
    Member me = member_of(results);
    i64 at[4];
    locate(indexer, me.group, at);
    Total total[1] = {};
    add_terms(total, me, results, [&](T(&sum)[1], i64 k) {
        sum[0] += a[at[1] + k * a_stride] * b[at[2] + k * b_stride];
    });
    Run<1> value = {(T)group_reduce(results, total[0])};
    if (!me.leads) return;
    if (bias) value.at[0] += bias[at[3]];
    write(c + blockIdx.y * results.count + at[0], finished(value, {addend, relu, mask}, at[0]));
}
