/* Direct convolution: a matrix product that reads the windows in place in the image. */
#include "conv.h"

enum {
    PIXEL_BLOCK = 192,
    ENOUGH_TASKS = 32,
    TASK_PRODUCTS = 1 << 18,
    CACHED = 48 << 10 /* floats */
};

/* Where `count` consecutive output pixels have their windows in x, and their results in y. */
static void locate_pixels(const conv *p, int64_t first, int64_t count, int64_t *in_x,
                          int64_t *in_y) {
    position at = position_of(first, p->y.h, p->y.w);
    for (int64_t i = 0; i < count; i++, advance(&at, p->y.h, p->y.w)) {
        in_x[i] = pixel_offset(&p->x, at.n, at.h * p->stride_h, at.w * p->stride_w);
        in_y[i] = pixel_offset(&p->y, at.n, at.h, at.w);
    }
}

/* The offset of each (r, s, c) within a window, and then zeros for a tile's spare rows. */
static int64_t *list_taps(const conv *p, cs_arena *arena) {
    int64_t depth = p->w.c * p->w.h * p->w.w;
    int64_t *taps = cs_take(arena, (depth + TILE_ROWS) * sizeof(int64_t));
    position at = {0, 0, 0};
    for (int64_t i = 0; taps && i < depth + TILE_ROWS; i++, advance(&at, p->w.w, p->w.c))
        taps[i] = i < depth
                      ? pixel_offset(&p->x, 0, at.n * p->dilation_h, at.h * p->dilation_w) + at.w
                      : 0;
    return taps;
}

typedef struct {
    conv p;
    float *packed; /* [panel][r][s][c][PANEL] */
    int64_t pixels, depth, panels;
    int64_t *taps;
    int64_t block, blocks, panels_per_task;
    int64_t group; /* panels that stay in the cache while the pixels pass them */
} forward;

static void pack_panel(void *data, int64_t panel, int thread) {
    const forward *job = data;
    const grid *w = &job->p.w;
    float *to = job->packed + panel * job->depth * PANEL;
    for (int64_t c = 0; c < w->c; c++)
        gather_filters(w, panel * PANEL, c, to + c * PANEL, w->c * PANEL);
}

INLINE void forward_tile(const forward *job, int rows, int vectors, int64_t panel,
                         const int64_t *in_x, const int64_t *in_y, int64_t count) {
    const conv *p = &job->p;
    const float *a[TILE_ROWS], *b = job->packed + panel * job->depth * PANEL;
    int64_t k = panel * PANEL, lanes = p->y.c - k;
    tile sums;
    UNROLLED_FOR (int i = 0; i < rows; i++) a[i] = p->x.data + in_x[i];
    UNROLLED_FOR (int v = 0; v < vectors; v++) {
        vec bias = p->bias ? load_first(p->bias + k + v * LANES, lanes - v * LANES) : splat(0);
        UNROLLED_FOR (int i = 0; i < rows; i++) sums[i][v] = bias;
    }
    add_gathered_products(sums, rows, vectors, a, job->taps, b, job->depth);
    float *y = p->y.data;
    const epilogue after = p->after;
    if (count >= rows && lanes >= vectors * LANES) {
        UNROLLED_FOR (int i = 0; i < rows; i++)
            UNROLLED_FOR (int v = 0; v < vectors; v++)
                finish(&after, y, in_y[i] + k + v * LANES, sums[i][v], LANES);
        return;
    }
    float edge[TILE_ROWS * PANEL];
    UNROLLED_FOR (int i = 0; i < rows; i++)
        UNROLLED_FOR (int v = 0; v < vectors; v++) store(edge + i * PANEL + v * LANES, sums[i][v]);
    for (int i = 0; i < cs_min(rows, count); i++)
        for (int c = 0; c < vectors * LANES; c += LANES)
            finish(&after, y, in_y[i] + k + c, load(edge + i * PANEL + c), lanes - c);
}

/* Apart from their callers, so that the compiler has all the registers for the tile. */
#define FORWARD_TILE(name, rows, vectors)                                                \
    static __attribute__((noinline)) void name(const forward *job, int64_t panel,        \
                                               const int64_t *in_x, const int64_t *in_y, \
                                               int64_t count) {                          \
        forward_tile(job, rows, vectors, panel, in_x, in_y, count);                      \
    }

FORWARD_TILE(whole_tile, TILE_ROWS, TILE_VECTORS)
FORWARD_TILE(short_tile, FEWER_ROWS, TILE_VECTORS)
FORWARD_TILE(narrow_tile, TILE_ROWS, 1)

static void forward_task(void *data, int64_t task, int thread) {
    const forward *job = data;
    int64_t in_x[PIXEL_BLOCK + TILE_ROWS], in_y[PIXEL_BLOCK + TILE_ROWS];
    int64_t first = task % job->blocks * job->block,
            count = cs_min(job->block, job->pixels - first);
    int64_t group = task / job->blocks * job->panels_per_task;
    locate_pixels(&job->p, first, count, in_x, in_y);
    for (int i = 0; i < TILE_ROWS; i++) in_x[count + i] = in_x[0]; /* spare rows, never stored */
    for (int64_t last = cs_min(group + job->panels_per_task, job->panels); group < last;
         group += job->group)
        for (int64_t i = 0, rows; i < count; i += rows) {
            rows = job->p.y.c > LANES ? rows_to_take(count - i) : TILE_ROWS;
            for (int64_t panel = group; panel < cs_min(group + job->group, last); panel++) {
                if (job->p.y.c - panel * PANEL <= LANES)
                    narrow_tile(job, panel, in_x + i, in_y + i, cs_min(rows, count - i));
                else if (rows == TILE_ROWS)
                    whole_tile(job, panel, in_x + i, in_y + i, count - i);
                else
                    short_tile(job, panel, in_x + i, in_y + i, count - i);
            }
        }
}

void direct_forward(const conv *problem, cs_arena *arena) {
    forward job = {.p = stage_input(problem, 1, arena)};
    const conv *p = &job.p;
    job.pixels = p->y.n * p->y.h * p->y.w;
    job.depth = p->w.c * p->w.h * p->w.w;
    job.panels = cs_ceil_div(p->y.c, PANEL);
    job.block = even_piece(job.pixels, cs_min(PIXEL_BLOCK, cs_max(8 * TILE_ROWS, CACHED / p->x.c)),
                           TILE_ROWS);
    job.blocks = cs_ceil_div(job.pixels, job.block);
    job.panels_per_task = even_piece(job.panels, job.panels * job.blocks / ENOUGH_TASKS, 1);
    job.group = even_piece(job.panels_per_task, CACHED / (job.depth * PANEL), 1);
    job.taps = list_taps(p, arena);
    job.packed = take_filters(p, arena, job.panels * job.depth * PANEL);
    if (!arena->memory) return;
    int threads = job.pixels * job.depth * p->y.c > TASK_PRODUCTS ? p->threads : 1;
    if (p->stage != RUN_ONLY) cs_parallel(threads, job.panels, pack_panel, &job);
    if (p->stage == PACK_ONLY) return;
    cs_parallel(threads, job.blocks * cs_ceil_div(job.panels, job.panels_per_task), forward_task,
                &job);
}

/* dw[(r, s, c), k] is the sum over the pixels of x[window + (r, s, c)] * dy[k]. A task has some
 * rows and panels of dw, over one part of the pixels; the parts are fixed by the shape. */
enum { ROW_BLOCK = 192, PANEL_BLOCK = 128 / PANEL, PARTS_ELEMENTS = 1 << 21 };
enum {
    WIDE_PIXEL = 64,
    WINDOW_PITCH = ROW_BLOCK + 16,
    SCRATCH = PIXEL_BLOCK * (PANEL_BLOCK * PANEL + WINDOW_PITCH)
};

typedef struct {
    conv p;
    int64_t pixels, depth, padded_depth, panels;
    int64_t parts, row_block, row_blocks, panel_block, panel_blocks;
    int64_t *taps;
    float *sums;        /* [part][panel][padded_depth][PANEL] */
    cs_scratch scratch; /* a block of dy, and then of the windows */
} backward;

INLINE void backward_tile(int rows, int vectors, const float *x, const int64_t *taps,
                          const int64_t *in_x, const float *dy, int64_t count, float *out,
                          int accumulate) {
    const float *a[TILE_ROWS];
    tile sums;
    clear_tile(sums, rows);
    UNROLLED_FOR (int i = 0; i < rows; i++) a[i] = x + taps[i];
    add_gathered_products(sums, rows, vectors, a, in_x, dy, count);
    store_tile(out, sums, rows, accumulate);
}

/* to[panel][PIXEL_BLOCK][PANEL] */
static void pack_gradient(float *to, const grid *y, int64_t k, int64_t panels, const int64_t *in_y,
                          int64_t count) {
    const float *from = y->data + k;
    int64_t lanes = y->c - k;
    for (int64_t i = 0; i < count; i++)
        for (int64_t c = 0; c < panels * PANEL; c += PANEL)
            copy_panel_row(to + c * PIXEL_BLOCK + i * PANEL, from + in_y[i] + c, lanes - c);
}

/* Copy some rows of the windows side by side, and point `in_x` at the copies. Wide pixels would
 * otherwise all fall in the same few cache sets. */
static void pack_windows(const backward *job, float *to, int64_t first_row, int64_t end_row,
                         int64_t *in_x, int64_t count) {
    int64_t channels = job->p.w.c;
    for (int64_t row = first_row, run; row < end_row; row += run) {
        run = cs_min(channels - row % channels, end_row - row);
        for (int64_t i = 0; i < count; i++)
            memcpy(to + i * WINDOW_PITCH + row - first_row,
                   job->p.x.data + in_x[i] + job->taps[row], run * sizeof(float));
    }
    for (int64_t i = 0; i < count; i++) in_x[i] = i * WINDOW_PITCH;
}

static void backward_task(void *data, int64_t task, int thread) {
    static const int64_t adjacent[TILE_ROWS] = {0, 1, 2, 3, 4, 5};
    const backward *job = data;
    int64_t in_x[PIXEL_BLOCK], in_y[PIXEL_BLOCK];
    int64_t part = task / (job->row_blocks * job->panel_blocks);
    int64_t first_row = task / job->panel_blocks % job->row_blocks * job->row_block;
    int64_t end_row = cs_min(first_row + job->row_block, job->depth);
    int64_t first_panel = task % job->panel_blocks * job->panel_block;
    int64_t panels = cs_min(job->panel_block, job->panels - first_panel);
    int64_t start = job->pixels * part / job->parts, end = job->pixels * (part + 1) / job->parts;
    int64_t block = even_piece(end - start, PIXEL_BLOCK, 1);
    float *gradients = cs_scratch_of(job->scratch, thread),
          *windows = gradients + PANEL_BLOCK * PIXEL_BLOCK * PANEL;
    int packs = job->p.w.c >= WIDE_PIXEL && panels > 2;
    for (int64_t first = start; first < end; first += block) {
        int64_t count = cs_min(block, end - first);
        locate_pixels(&job->p, first, count, in_x, in_y);
        pack_gradient(gradients, &job->p.y, first_panel * PANEL, panels, in_y, count);
        if (packs) pack_windows(job, windows, first_row, end_row, in_x, count);
        for (int64_t panel = first_panel; panel < first_panel + panels; panel++) {
            const float *dy = gradients + (panel - first_panel) * PIXEL_BLOCK * PANEL;
            for (int64_t row = first_row, rows; row < end_row; row += rows) {
                float *out =
                    job->sums + ((part * job->panels + panel) * job->padded_depth + row) * PANEL;
                const float *x = packs ? windows + row - first_row : job->p.x.data;
                const int64_t *taps = packs ? adjacent : job->taps + row;
                rows = rows_to_take(end_row - row);
                if (job->p.y.c - panel * PANEL <= LANES)
                    backward_tile(rows = TILE_ROWS, 1, x, taps, in_x, dy, count, out,
                                  first > start);
                else if (rows == TILE_ROWS)
                    backward_tile(TILE_ROWS, TILE_VECTORS, x, taps, in_x, dy, count, out,
                                  first > start);
                else
                    backward_tile(FEWER_ROWS, TILE_VECTORS, x, taps, in_x, dy, count, out,
                                  first > start);
            }
        }
    }
}

static void collect_panel(void *data, int64_t panel, int thread) {
    const backward *job = data;
    const grid *w = &job->p.w;
    int64_t size = job->padded_depth * PANEL;
    float *sums = job->sums + panel * size;
    add_parts(sums, job->depth * PANEL, job->parts, job->panels * size);
    for (int64_t c = 0; c < w->c; c++)
        scatter_filters(w, panel * PANEL, c, sums + c * PANEL, w->c * PANEL);
}

void direct_filter_gradient(const conv *problem, cs_arena *arena) {
    backward job = {.p = stage_input(problem, 1, arena)};
    const conv *p = &job.p;
    job.pixels = p->y.n * p->y.h * p->y.w;
    job.depth = p->w.c * p->w.h * p->w.w;
    job.padded_depth = job.depth + TILE_ROWS;
    job.panels = cs_ceil_div(p->y.c, PANEL);
    job.row_block = even_piece(job.depth, ROW_BLOCK, TILE_ROWS);
    job.row_blocks = cs_ceil_div(job.depth, job.row_block);
    job.panel_block = even_piece(job.panels, PANEL_BLOCK, 1);
    job.panel_blocks = cs_ceil_div(job.panels, job.panel_block);
    int64_t size = job.panels * job.padded_depth * PANEL,
            blocks = job.row_blocks * job.panel_blocks;
    job.parts = cs_min(cs_ceil_div(ENOUGH_TASKS, blocks), job.pixels / PIXEL_BLOCK);
    job.parts = cs_max(1, cs_min(job.parts, PARTS_ELEMENTS / size));
    job.taps = list_taps(p, arena);
    job.sums = cs_take(arena, job.parts * size * sizeof(float));
    job.scratch = cs_take_scratch(arena, p->threads, SCRATCH * sizeof(float));
    if (!arena->memory) return;
    cs_parallel(p->threads, job.parts * blocks, backward_task, &job);
    cs_parallel(job.parts * size > TASK_ELEMENTS ? p->threads : 1, job.panels, collect_panel, &job);
}
