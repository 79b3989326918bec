/* Threads that share out the terms of one result, and combine their Totals in a fixed order. */

constexpr int TEAMS_THREADS = 256;

/* A team's threads are `step` apart in their block. It and `size` are powers of two. */
struct Teams {
    i64 count;
    int size, step, size_bits, step_bits;
    i64 terms, part_length; /* blockIdx.y says which part of the terms a block takes */
};

/* A thread goes through its terms from `first` to `end`, in strides of the team's size. Those
 * beyond the last team have none, but they still have to reach `across_team`. */
struct Member {
    i64 team, first, end;
    bool leads;
};

DEVICE Member member_of(const Teams &teams) {
    int width = TEAMS_THREADS >> teams.size_bits;
    int lane = threadIdx.x >> teams.step_bits & (teams.size - 1);
    int column = teams.step > 1 ? threadIdx.x & (width - 1) : threadIdx.x >> teams.size_bits;
    i64 team = (i64)blockIdx.x * width + column, start = blockIdx.y * teams.part_length;
    if (team >= teams.count) return {0, 0, 0, false};
    return {team, start + lane, smaller(start + teams.part_length, teams.terms), lane == 0};
}

#define FOR_TERMS(i, me, teams) \
    _Pragma("unroll 4") for (i64 i = (me).first; i < (me).end; i += (teams).size)

/* The sum, or the largest, for every member. */
DEVICE Total across_team(const Teams &teams, Total value, bool largest = false) {
    __shared__ Total offered[TEAMS_THREADS];
    auto combine = [=](Total a, Total b) { return largest ? larger(a, b) : a + b; };
    int span = teams.size * teams.step, stride = larger(teams.step, WARP);
    for (int distance = teams.step; distance < smaller(span, WARP); distance *= 2)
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
