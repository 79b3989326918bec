/* Separable resampling of dense channels-last images: a sparse matrix is applied along each axis.
 * With the two matrices transposed, it is its own gradient. */
#include "vector.h"

/* New pixel i sums weights[t] * old pixel sources[t], for t from bounds[i] to bounds[i + 1]. */
typedef struct {
    const int64_t *bounds, *sources;
    const real *weights;
} taps;

typedef struct {
    grid x, y;
    taps rows, columns;
    cs_scratch lines; /* a new row that is still as wide as the old ones */
    int64_t rows_per_task;
} job;

static int64_t lay_out(job *work, const cs_launch *launch) {
    const cs_view *views = launch->views;
    *work = (job){.x = grid_of(&views[1]), .y = grid_of(&views[0])};
    for (int axis = 0; axis < 2; axis++) {
        const cs_view *own = views + 2 + 3 * axis;
        *(axis ? &work->columns : &work->rows) = (taps){
            (const int64_t *)own[0].data, (const int64_t *)own[1].data, (const real *)own[2].data};
    }
    cs_arena arena = {launch->workspace};
    work->lines =
        cs_take_scratch(&arena, launch->threads, (work->x.w * work->x.c + LANES) * sizeof(real));
    work->rows_per_task = cs_ceil_div(TASK_ELEMENTS, cs_max(work->x.w, work->y.w) * work->x.c);
    return arena.used;
}

/* Part of new pixel i, where the old ones are `stride` apart. */
INLINE void mix(real *to, const real *from, int64_t stride, const taps *along, int64_t i,
                int64_t channel, int vectors, int64_t lanes) {
    int64_t tap = along->bounds[i], end = along->bounds[i + 1];
    vec total[4] = {0};
    if (tap < end) { /* not added to 0, so that a single tap keeps even the sign of a zero */
        const real *old = from + along->sources[tap] * stride + channel;
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            total[v] = along->weights[tap] * load_first(old + v * LANES, lanes);
    }
    while (++tap < end) {
        const real *old = from + along->sources[tap] * stride + channel;
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            total[v] += along->weights[tap] * load_first(old + v * LANES, lanes);
    }
    UNROLLED_FOR (int v = 0; v < vectors; v++)
        store_first(to + channel + v * LANES, total[v], lanes);
}

/* A vector may run on into the next pixels of the row, which are written after it. */
INLINE void mix_whole_vectors(real *to, const real *from, int64_t stride, const taps *along,
                              int64_t i, int64_t channel, int vectors, int64_t lanes) {
    mix(to, from, stride, along, i, channel, vectors, LANES);
}

static void make_rows(void *data, int64_t task, int thread) {
    const job work = *(const job *)data;
    int64_t channels = work.x.c, length = work.x.w * channels;
    int64_t unmasked = work.y.w - cs_ceil_div(cs_round_up(channels, LANES) - channels, channels);
    int64_t end = cs_min((task + 1) * work.rows_per_task, work.y.n * work.y.h);
    real *line = cs_scratch_of(work.lines, thread);
    store(line + length, splat(0));
    for (int64_t row = task * work.rows_per_task; row < end; row++) {
        const real *image = work.x.data + row / work.y.h * work.x.h * length;
        OVER_CHANNELS(length, mix, line, image, length, &work.rows, row % work.y.h);
        real *to = work.y.data + row * work.y.w * channels;
        int64_t w = 0;
        for (; w < unmasked; w++, to += channels)
            OVER_CHANNELS(channels, mix_whole_vectors, to, line, channels, &work.columns, w);
        for (; w < work.y.w; w++, to += channels)
            OVER_CHANNELS(channels, mix, to, line, channels, &work.columns, w);
    }
}

static int64_t plan(const cs_launch *launch) { return lay_out(&(job){0}, launch); }

/* y <- x, then the bounds, sources and weights of the rows, and those of the columns */
static void run(cs_launch *launch) {
    job work;
    lay_out(&work, launch);
    int64_t tasks = cs_ceil_div(work.y.n * work.y.h, work.rows_per_task);
    cs_parallel(launch->threads, tasks, make_rows, &work);
}

const cs_kernel OF_REAL(resample)[] = {{"resample", REAL_DTYPE, 0, plan, run, NULL, "TTllTllT"},
                                       {0}};
