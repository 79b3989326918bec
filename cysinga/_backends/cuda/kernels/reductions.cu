/* A reduction of kind KIND, computed in T, which is double or i64.
 *
 * A thread group makes each result, or one part of it if it has many terms. The parts are
 * combined in order by a second launch, so the same input always gives the same bits. The operands
 * of both indexers are the output, the input and the centre. */
#include "convert.cuh"
#include "strided_index.cuh"
#include "thread_groups.cuh"

enum { SUM, PROD, MIN, MAX, SUM_ABS, SUM_SQUARES, FIND };

struct Reduction {
    int dtype[OPERANDS];
    double divisor;
};

DEVICE Total nothing() {
    if constexpr (KIND == MIN || KIND == FIND) return convert<Total>(INFINITY);
    if constexpr (KIND == MAX) return convert<Total>(-INFINITY);
    return KIND == PROD;
}

/* A NaN on either side wins. */
DEVICE Total combine(Total a, Total b) {
    if constexpr (KIND == MIN || KIND == FIND) return b < a || b != b ? b : a;
    if constexpr (KIND == MAX) return b > a || b != b ? b : a;
    if constexpr (is_float<Total>) return KIND == PROD ? a * b : a + b;
    return KIND == PROD ? (u64)a * (u64)b : (u64)a + (u64)b;
}

DEVICE Total term(T x, T centre, i64 position) {
    if constexpr (KIND == FIND) return x == centre || x != x ? position : INT64_MAX;
    if constexpr (KIND == SUM_SQUARES) return (x - centre) * (x - centre);
    return KIND == SUM_ABS && x < 0 ? -x : x;
}

DEVICE void finish(const Reduction &job, void *out, i64 at, Total total) {
    if constexpr (is_float<Total>) total /= job.divisor;
    store(out, job.dtype[0], at, total);
}

/* With `partial`, [result][part], the totals go there instead of to the output. */
KERNEL(BLOCK_THREADS)
reduce(const ThreadGroups groups, const StridedIndex kept, const StridedIndex reduced,
       const Reduction job, void *out, Total *partial, const void *x, const void *centres) {
    __shared__ Total totals[BLOCK_THREADS];
    Member me = member_of(groups);
    i64 at[3];
    locate(kept, me.group, at);
    Total total = nothing();
    T centre = centres ? load<T>(centres, job.dtype[2], at[2]) : 0;
    for (i64 i = me.first; i < me.end; i += groups.size) {
        T value = load<T>(x, job.dtype[1], at[1] + offset_of(reduced, i, 1));
        total = combine(total, term(value, centre, i));
    }
    int lane = threadIdx.x >> groups.stride_bits & (groups.size - 1);
    for (int half = groups.size / 2; half; half /= 2) {
        if (lane >= half && lane < 2 * half) totals[threadIdx.x] = total;
        __syncthreads();
        if (lane < half) total = combine(total, totals[threadIdx.x + half * groups.stride]);
    }
    if (!me.leads) return;
    if (partial)
        partial[me.group * gridDim.y + blockIdx.y] = total;
    else
        finish(job, out, at[0], total);
}

/* A warp for each result, or a thread if it has only one part. */
KERNEL(BLOCK_THREADS)
combine_parts(const StridedIndex kept, const Reduction job, int parts, void *out,
              const Total *partial) {
    int lanes = parts > 1 ? WARP : 1;
    FOR_EACH (thread, kept.size * lanes) {
        i64 result = parts > 1 ? thread / WARP : thread;
        int lane = thread & (lanes - 1);
        Total total = nothing();
        _Pragma("unroll 4") for (int part = lane; part < parts; part += lanes) total =
            combine(total, partial[result * parts + part]);
        for (int half = lanes / 2; half; half /= 2)
            total = combine(total, __shfl_xor_sync(WHOLE_WARP, total, half));
        if (lane == 0) finish(job, out, offset_of(kept, result, 0), total);
    }
}
