/* A reduction of kind KIND, computed in T, which is double or i64.
 *
 * A block makes `width` results, and its threads share out one part of what each reduces. Parts are
 * combined in order by a second launch, so the same input always gives the same bits. The operands
 * of both indexers are the output, the input and the centre. */
#include "convert.cuh"
#include "strided_index.cuh"

enum { SUM, PROD, MIN, MAX, SUM_ABS, SUM_SQUARES, FIND };
constexpr int THREADS = 256;

struct Reduction {
    int out_dtype, dtype, centre_dtype;
    int width, by_columns; /* whether neighbouring threads work on neighbouring results */
    i64 part_length;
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
    store(out, job.out_dtype, at, total);
}

/* With `partial`, [result][part], the totals go there instead of to the output. */
KERNEL(THREADS)
reduce(const StridedIndex kept, const StridedIndex reduced, const Reduction job, void *out,
       Total *partial, const void *x, const void *centres) {
    __shared__ Total totals[THREADS];
    int lanes = THREADS / job.width, lane_stride = job.by_columns ? job.width : 1;
    int lane = threadIdx.x / lane_stride % lanes;
    int column = job.by_columns ? threadIdx.x % job.width : threadIdx.x / lanes;
    i64 result = (i64)blockIdx.x * job.width + column, at[3] = {};
    Total total = nothing();
    if (result < kept.size) {
        locate(kept, result, at);
        T centre = centres ? load<T>(centres, job.centre_dtype, at[2]) : 0;
        i64 start = blockIdx.y * job.part_length;
        i64 end = smaller(start + job.part_length, reduced.size);
        for (i64 i = start + lane; i < end; i += lanes) {
            T value = load<T>(x, job.dtype, at[1] + offset_of(reduced, i, 1));
            total = combine(total, term(value, centre, i));
        }
    }
    for (int half = lanes / 2; half; half /= 2) {
        if (lane >= half && lane < 2 * half) totals[threadIdx.x] = total;
        __syncthreads();
        if (lane < half) total = combine(total, totals[threadIdx.x + half * lane_stride]);
    }
    if (lane || result >= kept.size) return;
    if (partial)
        partial[result * gridDim.y + blockIdx.y] = total;
    else
        finish(job, out, at[0], total);
}

/* A warp for each result. */
KERNEL(THREADS)
combine_parts(const StridedIndex kept, const Reduction job, int parts, void *out,
              const Total *partial) {
    FOR_EACH(thread, kept.size * WARP) {
        i64 result = thread / WARP;
        Total total = nothing();
        for (int part = thread % WARP; part < parts; part += WARP)
            total = combine(total, partial[result * parts + part]);
        for (int half = WARP / 2; half; half /= 2)
            total = combine(total, __shfl_xor_sync(WHOLE_WARP, total, half));
        if (thread % WARP == 0) finish(job, out, offset_of(kept, result, 0), total);
    }
}
