/* The gradient of an embedding. The tokens are sorted by id, so that one thread makes each row of
 * the table, in one pass and in the tokens' order.
 *
 * The sparse gradient is rows[slots]: it has a row for each id that occurs, after one of zeros. */
#include "vector.h"

enum { SUMMED_TOKENS = 32 }; /* before they join a double */

typedef struct {
    real *table;
    const real *dy;
    int64_t ids, features, ids_per_task;
    int64_t *slots;           /* or NULL */
    int64_t *bounds, *tokens; /* id i has the tokens from bounds[i] to bounds[i + 1] */
} job;

static int64_t lay_out(job *work, const cs_launch *launch) {
    cs_arena arena = {launch->workspace};
    const cs_view *table = &launch->views[0], *dy = &launch->views[launch->outputs];
    *work = (job){(real *)table->data, (const real *)dy->data, table->shape[0], table->shape[1]};
    if (launch->outputs > 1)
        work->slots = (int64_t *)launch->views[1].data, work->ids = launch->views[1].shape[0];
    int64_t tasks = cs_ceil_div(cs_size(table) + cs_size(dy), TASK_ELEMENTS);
    work->ids_per_task = cs_ceil_div(work->ids, cs_max(tasks, 1));
    work->bounds = cs_take(&arena, (work->ids + 2) * sizeof(int64_t));
    work->tokens = cs_take(&arena, cs_size(dy + 1) * sizeof(int64_t));
    return arena.used;
}

INLINE void sum_tokens(const job *work, real *to, int64_t first, int64_t end, int64_t feature,
                       int vectors, int64_t lanes) {
    vec total[4] = {0};
    for (; first < end; first++) {
        const real *dy = work->dy + work->tokens[first] * work->features + feature;
        UNROLLED_FOR (int v = 0; v < vectors; v++) total[v] += load_first(dy + v * LANES, lanes);
    }
    UNROLLED_FOR (int v = 0; v < vectors; v++)
        store_first(to + feature + v * LANES, total[v], lanes);
}

static void sum_many_tokens(const job *work, real *row, int64_t first, int64_t end) {
    enum { WIDTH = 512 };
    for (int64_t start = 0; start < work->features; start += WIDTH) {
        double totals[WIDTH] = {0};
        int64_t width = cs_min(WIDTH, work->features - start);
        job part = *work;
        part.dy += start;
        for (int64_t token = first; token < end; token += SUMMED_TOKENS) {
            int64_t stop = cs_min(token + SUMMED_TOKENS, end);
            OVER_CHANNELS(width, sum_tokens, &part, row + start, token, stop);
            for (int64_t i = 0; i < width; i++) totals[i] += row[start + i];
        }
        for (int64_t i = 0; i < width; i++) row[start + i] = (real)totals[i];
    }
}

static void make_rows(void *data, int64_t task, int thread) {
    const job work = *(const job *)data;
    int64_t last = cs_min((task + 1) * work.ids_per_task, work.ids);
    for (int64_t id = task * work.ids_per_task; id < last; id++) {
        if (work.slots && !work.slots[id]) continue;
        real *row = work.table + (work.slots ? work.slots[id] : id) * work.features;
        int64_t first = work.bounds[id], end = work.bounds[id + 1];
        if (end - first > SUMMED_TOKENS)
            sum_many_tokens(&work, row, first, end);
        else
            OVER_CHANNELS(work.features, sum_tokens, &work, row, first, end);
    }
}

static int64_t plan(const cs_launch *launch) { return lay_out(&(job){0}, launch); }

/* dweight, or rows and slots <- dy, int64 ids that are in range; all contiguous.
 * ints: the id to leave out, or -1. */
static void run(cs_launch *launch) {
    job work;
    lay_out(&work, launch);
    const int64_t *ids = (const int64_t *)launch->views[launch->outputs + 1].data;
    int64_t count = cs_size(&launch->views[launch->outputs + 1]), padding = launch->ints[0];
    memset(work.bounds, 0, (work.ids + 2) * sizeof(int64_t));
    for (int64_t token = 0; token < count; token++)
        work.bounds[ids[token] + 2] += ids[token] != padding;
    for (int64_t id = 2; id < work.ids + 2; id++) work.bounds[id] += work.bounds[id - 1];
    for (int64_t token = 0; token < count; token++) /* moves each start on to be an end */
        if (ids[token] != padding) work.tokens[work.bounds[ids[token] + 1]++] = token;
    if (work.slots) {
        memset(work.table, 0, work.features * sizeof(real));
        for (int64_t id = 0, used = 0; id < work.ids; id++)
            work.slots[id] = work.bounds[id + 1] > work.bounds[id] ? ++used : 0;
    }
    cs_parallel(launch->threads, cs_ceil_div(work.ids, work.ids_per_task), make_rows, &work);
}

const cs_kernel OF_REAL(embedding)[] = {
    {"embedding_gradient", REAL_DTYPE, 0, plan, run, NULL, "TTl"},
    {"sparse_embedding_gradient", REAL_DTYPE, 0, plan, run, NULL, "TlTl"},
    {0},
};
