/* One query for each head, which is too few to pack the keys for. The launch contract is in
 * _ops/varlen_attention.py. */
#include "flushed_math.h"
#include "lanes.h"

enum { Y, QUERY, KEYS, VALUES, POSITION };
enum { TASK_PRODUCTS = 1 << 14 };

static int64_t pitch_of(const cs_launch *launch) {
    return cs_round_up(launch->views[KEYS].shape[1], LINE) + LINE;
}

static int64_t count_of(const cs_launch *launch) {
    int64_t position = *(const int64_t *)launch->views[POSITION].data;
    return cs_min(cs_max(position, -1), launch->views[KEYS].shape[1] - 1) + 1;
}

INLINE void add_values(real *y, const real *values, int64_t stride, const real *weights,
                       int64_t count, real factor, int64_t first, int vectors, int64_t lanes) {
    vec sums[4] = {0};
    for (int64_t j = 0; j < count; j++)
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            sums[v] += weights[j] * load_first(values + j * stride + first + v * LANES, lanes);
    UNROLLED_FOR (int v = 0; v < vectors; v++)
        store_first(y + first + v * LANES, sums[v] * factor, lanes);
}

static void attend(void *data, int64_t head, int thread) {
    const cs_launch *launch = data;
    const cs_view *views = launch->views;
    int64_t group = head / views[Y].shape[1], depth = views[Y].shape[2], count = count_of(launch);
    const real *query = (const real *)views[QUERY].data + group * views[QUERY].strides[0] +
                        head % views[Y].shape[1] * views[QUERY].strides[1];
    const real *key = (const real *)views[KEYS].data + group * views[KEYS].strides[0];
    const real *values = (const real *)views[VALUES].data + group * views[VALUES].strides[0];
    real *scores = (real *)launch->workspace + thread * pitch_of(launch), largest = -INFINITY;
    for (int64_t j = 0; j < count; j++, key += views[KEYS].strides[1]) {
        vec sum = splat(0);
        for (int64_t i = 0; i < depth; i += LANES)
            sum += load_first(query + i, depth - i) * load_first(key + i, depth - i);
        scores[j] = sum_of_lanes(sum) * (real)launch->reals[0];
        largest = scores[j] > largest ? scores[j] : largest;
    }
    INDEPENDENT_FOR (int64_t j = 0; j < count; j++) scores[j] = flushed_exp(scores[j] - largest);
    vec total = splat(0);
    for (int64_t j = 0; j < count; j += LANES) total += load_first(scores + j, count - j);
    OVER_CHANNELS(depth, add_values, (real *)views[Y].data + head * depth, values,
                  views[VALUES].strides[1], scores, count, count ? 1 / sum_of_lanes(total) : 0);
}

static int64_t plan(const cs_launch *launch) {
    return launch->threads * pitch_of(launch) * sizeof(real);
}

static void run(cs_launch *launch) {
    const cs_view *y = launch->views;
    int threads = cs_size(y) * count_of(launch) < TASK_PRODUCTS ? 1 : launch->threads;
    cs_parallel(threads, y->shape[0] * y->shape[1], attend, launch);
}

const cs_kernel OF_REAL(cached_attention)[] = {
    {"cached_attention", REAL_DTYPE, CS_FLUSHES_DENORMALS, plan, run, NULL, "TTTTl"},
    {0},
};
