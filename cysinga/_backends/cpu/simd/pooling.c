/* Max and average pooling, and their gradients. Channels are adjacent in every operand.
 *
 * Every window covers at least one real pixel. A gradient is gathered from the windows that cover
 * each input pixel, so each element is written once, by one thread. */
#include "epilogue.h"

typedef struct {
    int64_t first, end;
    real share; /* of an average that one row or column of the window gets */
} span;

typedef struct {
    grid x, y;    /* or their gradients */
    real *argmax; /* integers in y's layout: h * width + w of each maximum. May be NULL */
    epilogue after;
    span *rows, *columns;                   /* of x, in each window */
    span *covering_rows, *covering_columns; /* of y, over each input */
    int64_t rows_per_task;
} job;

typedef struct {
    cs_task task;
    int x, y, argmax, epilogue; /* places among the operands; 0 for no argmax */
} form;

static int64_t lay_out(job *pool, const cs_launch *launch) {
    const form *kind = launch->table;
    cs_arena arena = {launch->workspace};
    *pool = (job){.x = grid_of(&launch->views[kind->x]), .y = grid_of(&launch->views[kind->y])};
    pool->rows = cs_take(&arena, pool->y.h * sizeof(span));
    pool->columns = cs_take(&arena, pool->y.w * sizeof(span));
    pool->covering_rows = cs_take(&arena, pool->x.h * sizeof(span));
    pool->covering_columns = cs_take(&arena, pool->x.w * sizeof(span));
    pool->rows_per_task = cs_ceil_div(TASK_ELEMENTS, pool->x.w * pool->x.c);
    return arena.used;
}

/* `axis` is 0 for the height and 1 for the width. A stride of 0 makes the windows adaptive. */
static void find_spans(const int64_t *ints, int axis, int64_t inputs, int64_t outputs,
                       span *windows, span *covering) {
    int64_t pad = ints[CS_PAD_H + axis];
    memset(covering, 0, inputs * sizeof(span));
    for (int64_t out = 0; out < outputs; out++) {
        int64_t start = out * ints[CS_STRIDE_H + axis] - pad;
        int64_t stop = cs_min(start + ints[CS_WINDOW_H + axis], inputs + pad);
        if (!ints[CS_STRIDE_H + axis])
            start = out * inputs / outputs, stop = cs_ceil_div((out + 1) * inputs, outputs);
        int64_t first = cs_max(start, 0), end = cs_min(stop, inputs);
        windows[out] =
            (span){first, end, (real)1 / (ints[CS_COUNT_PADDING] ? stop - start : end - first)};
        for (int64_t in = first; in < end; in++) {
            if (!covering[in].end) covering[in].first = out;
            covering[in].end = out + 1;
        }
    }
}

INLINE void take_max(const job *pool, int64_t n, int64_t h, int64_t w, int64_t channel, int vectors,
                     int64_t lanes) {
    span rows = pool->rows[h], columns = pool->columns[w];
    vec best[4];
    ivec best_at[4];
    UNROLLED_FOR (int v = 0; v < vectors; v++) {
        best[v] = splat(-__builtin_inff());
        best_at[v] = (ivec){0} + (integer)(rows.first * pool->x.w + columns.first);
    }
    for (int64_t r = rows.first; r < rows.end; r++) {
        const real *x = pool->x.data + pixel_offset(&pool->x, n, r, columns.first) + channel;
        ivec here = (ivec){0} + (integer)(r * pool->x.w + columns.first);
        for (int64_t s = columns.first; s < columns.end; s++, x += pool->x.w_stride, here += 1)
            UNROLLED_FOR (int v = 0; v < vectors; v++) {
                vec value = load_first(x + v * LANES, lanes);
                ivec wins = (value > best[v]) | (value != value);
                best[v] = pick(wins, value, best[v]);
                best_at[v] = (ivec)pick(wins, (vec)here, (vec)best_at[v]);
            }
    }
    int64_t offset = pixel_offset(&pool->y, n, h, w) + channel;
    UNROLLED_FOR (int v = 0; v < vectors; v++) {
        store_first(pool->y.data + offset + v * LANES, best[v], lanes);
        if (pool->argmax) store_first(pool->argmax + offset + v * LANES, (vec)best_at[v], lanes);
    }
}

INLINE void take_average(const job *pool, int64_t n, int64_t h, int64_t w, int64_t channel,
                         int vectors, int64_t lanes) {
    span rows = pool->rows[h], columns = pool->columns[w];
    vec total[4] = {0};
    for (int64_t r = rows.first; r < rows.end; r++) {
        const real *x = pool->x.data + pixel_offset(&pool->x, n, r, columns.first) + channel;
        vec row[4] = {0}; /* row by row, so that a large window loses no digits */
        for (int64_t s = columns.first; s < columns.end; s++, x += pool->x.w_stride)
            UNROLLED_FOR (int v = 0; v < vectors; v++) row[v] += load_first(x + v * LANES, lanes);
        UNROLLED_FOR (int v = 0; v < vectors; v++) total[v] += row[v];
    }
    real *y = pool->y.data + pixel_offset(&pool->y, n, h, w) + channel;
    UNROLLED_FOR (int v = 0; v < vectors; v++)
        store_first(y + v * LANES, total[v] * (rows.share * columns.share), lanes);
}

INLINE void gather_gradient(const job *pool, int of_max, int64_t n, int64_t h, int64_t w,
                            int64_t channel, int vectors, int64_t lanes) {
    span rows = pool->covering_rows[h], columns = pool->covering_columns[w];
    ivec here = (ivec){0} + (integer)(h * pool->x.w + w);
    vec total[4] = {0};
    for (int64_t r = rows.first; r < rows.end; r++)
        for (int64_t s = columns.first; s < columns.end; s++) {
            int64_t offset = pixel_offset(&pool->y, n, r, s) + channel;
            real share = of_max ? 0 : pool->rows[r].share * pool->columns[s].share;
            UNROLLED_FOR (int v = 0; v < vectors; v++, offset += LANES) {
                vec dy = load_first(pool->y.data + offset, lanes);
                if (of_max)
                    total[v] += keep((ivec)load_first(pool->argmax + offset, lanes) == here, dy);
                else
                    total[v] += share * dy;
            }
        }
    int64_t offset = pixel_offset(&pool->x, n, h, w) + channel;
    UNROLLED_FOR (int v = 0; v < vectors; v++)
        finish(&pool->after, pool->x.data, offset + v * LANES, total[v], lanes);
}

/* A task over some rows of `out`. The job is copied so that stores cannot be thought to change it.
 */
#define ROWS_TASK(name, out, body, ...)                                                 \
    static void name(void *data, int64_t task, int thread) {                            \
        const job pool = *(const job *)data;                                            \
        int64_t end = cs_min((task + 1) * pool.rows_per_task, pool.out.n * pool.out.h); \
        for (int64_t row = task * pool.rows_per_task; row < end; row++) {               \
            int64_t n = row / pool.out.h, h = row % pool.out.h;                         \
            for (int64_t w = 0; w < pool.out.w; w++)                                    \
                OVER_CHANNELS(pool.out.c, body, __VA_ARGS__, n, h, w);                  \
        }                                                                               \
    }

ROWS_TASK(max_rows, y, take_max, &pool)
ROWS_TASK(average_rows, y, take_average, &pool)
ROWS_TASK(max_gradient_rows, x, gather_gradient, &pool, 1)
ROWS_TASK(average_gradient_rows, x, gather_gradient, &pool, 0)

static int64_t plan(const cs_launch *launch) { return lay_out(&(job){0}, launch); }

static void run(cs_launch *launch) {
    const form *kind = launch->table;
    job pool;
    lay_out(&pool, launch);
    pool.argmax = kind->argmax ? (real *)launch->views[kind->argmax].data : NULL;
    pool.after = epilogue_of(launch, kind->epilogue);
    find_spans(launch->ints, 0, pool.x.h, pool.y.h, pool.rows, pool.covering_rows);
    find_spans(launch->ints, 1, pool.x.w, pool.y.w, pool.columns, pool.covering_columns);
    int64_t rows = launch->views[0].shape[0] * launch->views[0].shape[2];
    cs_parallel(launch->threads, cs_ceil_div(rows, pool.rows_per_task), kind->task, &pool);
}

enum { NONE = CS_MAX_OPERANDS };

const cs_kernel OF_REAL(pooling)[] = {
    /* y, argmax (or None) <- x */
    {"max_pool2d", REAL_DTYPE, 0, plan, run, &(const form){max_rows, 2, 0, 1, NONE}, "TiT"},
    /* y <- x */
    {"avg_pool2d", REAL_DTYPE, 0, plan, run, &(const form){average_rows, 1, 0, 0, NONE}},
    /* dx <- dy, argmax */
    {"max_pool2d_gradient", REAL_DTYPE, 0, plan, run, &(const form){max_gradient_rows, 0, 1, 2, 3},
     "TTi"},
    /* dx <- dy */
    {"avg_pool2d_gradient", REAL_DTYPE, 0, plan, run,
     &(const form){average_gradient_rows, 0, 1, 0, 2}},
    {0},
};
