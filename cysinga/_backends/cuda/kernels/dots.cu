/* Products with a vector, which would leave a tile nearly empty. A thread group makes each result.
 * The indexer's operands are c, a, b and the bias. */
#include "runs.cuh"
#include "thread_groups.cuh"
#include "strided_index.cuh"

constexpr int SHORT_SUM = 8; /* terms that are added in T: most GPUs are slow in double */

KERNEL(BLOCK_THREADS)
dots(const ThreadGroups results, const StridedIndex indexer, i64 a_stride, i64 b_stride,
     const T *__restrict__ a, const T *__restrict__ b, T *c, const T *bias, const T *addend,
     bool relu, const T *mask) {
    Member me = member_of(results);
    i64 at[4];
    locate(indexer, me.group, at);
    Total total = 0;
    for (i64 k = me.first; k < me.end;) {
        T sum = 0;
        UNROLLED_FOR (int n = 0; n < SHORT_SUM; n++, k += results.size)
            if (k < me.end) sum += a[at[1] + k * a_stride] * b[at[2] + k * b_stride];
        total += sum;
    }
    Run<1> value = {(T)group_reduce(results, total)};
    if (!me.leads) return;
    if (bias) value.at[0] += bias[at[3]];
    write(c + blockIdx.y * results.count + at[0], finished(value, {addend, relu, mask}, at[0]));
}
