/* Threads that share out the terms of one result, and combine their Totals in a fixed order. */

constexpr int BLOCK_THREADS = 256;

/* A thread group's threads are `stride` apart in their block. It and `size` are powers of two. */
struct ThreadGroups {
    i64 count;
    int size, stride, size_bits, stride_bits;
    i64 terms, part_length; /* blockIdx.y says which part of the terms a block takes */
};

/* A thread goes through its terms from `first` to `end`, in strides of the group's size. Those
 * beyond the last group have none, but they still have to reach `group_reduce`. */
struct Member {
    i64 group, first, end;
    bool leads;
};

DEVICE Member member_of(const ThreadGroups &groups) {
    int width = BLOCK_THREADS >> groups.size_bits;
    int lane = threadIdx.x >> groups.stride_bits & (groups.size - 1);
    int column = groups.stride > 1 ? threadIdx.x & (width - 1) : threadIdx.x >> groups.size_bits;
    i64 group = (i64)blockIdx.x * width + column, start = blockIdx.y * groups.part_length;
    if (group >= groups.count) return {0, 0, 0, false};
    return {group, start + lane, smaller(start + groups.part_length, groups.terms), lane == 0};
}

#define FOR_TERMS(i, me, groups) \
    _Pragma("unroll 4") for (i64 i = (me).first; i < (me).end; i += (groups).size)

constexpr int SHORT_SUM = 8; /* terms that are added in T: most GPUs are slow in double */

/* add(sums, i) adds a thread's term i to N short sums, which go into the `totals`. */
template <int N, class Add>
DEVICE void add_terms(Total (&totals)[N], const Member &me, const ThreadGroups &groups, Add add) {
    for (i64 i = me.first; i < me.end; i += SHORT_SUM * groups.size) {
        T sums[N] = {};
        if (i + (SHORT_SUM - 1) * groups.size < me.end) /* so that the loads need not wait */
            UNROLLED_FOR (int n = 0; n < SHORT_SUM; n++) add(sums, i + n * groups.size);
        else
            _Pragma("unroll 1") for (i64 rest = i; rest < me.end; rest += groups.size)
                add(sums, rest);
        UNROLLED_FOR (int n = 0; n < N; n++) totals[n] += sums[n];
    }
}

/* The sum, or the largest, for every member. */
DEVICE Total group_reduce(const ThreadGroups &groups, Total value, bool largest = false) {
    __shared__ Total offered[BLOCK_THREADS];
    auto combine = [=](Total a, Total b) { return largest ? larger(a, b) : a + b; };
    int span = groups.size * groups.stride, stride = larger(groups.stride, WARP);
    for (int distance = groups.stride; distance < smaller(span, WARP); distance *= 2)
        value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
    if (span <= stride) return value;
    offered[threadIdx.x] = value;
    __syncthreads();
    const Total *own = offered + (threadIdx.x & -span) + (threadIdx.x & (stride - 1));
    value = own[0];
    for (int at = stride; at < span; at += stride) value = combine(value, own[at]);
    __syncthreads();
    return value;
}
