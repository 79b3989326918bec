/* Depthwise convolution: each channel has its own filter, so the vectors run along the channels. */
#include "conv.h"

enum { MAX_PARTS = 32 };

typedef struct {
    conv p;
    int64_t padded; /* channels, rounded up to whole panels */
    float *taps;    /* [part][tap][padded] */
    int64_t rows, parts;
} job;

static job lay_out(const conv *problem, int64_t most_parts, cs_arena *arena) {
    job work = {.p = stage_input(problem, 0, arena)};
    const grid *y = &problem->y;
    work.padded = cs_round_up(y->c, PANEL);
    work.rows = y->n * y->h;
    work.parts =
        cs_max(1, cs_min(cs_min(work.rows * y->w * y->c / TASK_ELEMENTS, work.rows), most_parts));
    return work;
}

/* The taps whose inputs, at start + tap * dilation, lie within `size`. */
typedef struct {
    int64_t first, end;
} range;

INLINE range taps_inside(int64_t start, int64_t dilation, int64_t taps, int64_t size) {
    range inside = {0, taps};
    while (inside.first < taps && start + inside.first * dilation < 0) inside.first++;
    while (inside.end > inside.first && start + (inside.end - 1) * dilation >= size) inside.end--;
    return inside;
}

typedef struct {
    range rows, columns;
    int64_t in_x, in_y;
} window;

INLINE void convolve_pixel(const job *work, const window *at, int64_t c, int vectors,
                           int64_t lanes) {
    const conv *p = &work->p;
    vec sums[4];
    UNROLLED_FOR (int v = 0; v < vectors; v++)
        sums[v] = p->bias ? load_first(p->bias + c + v * LANES, lanes) : splat(0);
    for (int64_t r = at->rows.first; r < at->rows.end; r++)
        for (int64_t s = at->columns.first; s < at->columns.end; s++) {
            const float *x =
                p->x.data + at->in_x + pixel_offset(&p->x, 0, r * p->dilation_h, s * p->dilation_w);
            const float *w = work->taps + (r * p->w.w + s) * work->padded;
            UNROLLED_FOR (int v = 0; v < vectors; v++)
                sums[v] += load_first(x + c + v * LANES, lanes) * load(w + c + v * LANES);
        }
    UNROLLED_FOR (int v = 0; v < vectors; v++)
        finish(&p->after, p->y.data, at->in_y + c + v * LANES, sums[v], lanes);
}

static void forward_part(void *data, int64_t part, int thread) {
    const job work = *(const job *)data;
    const conv *p = &work.p;
    for (int64_t row = work.rows * part / work.parts; row < work.rows * (part + 1) / work.parts;
         row++) {
        int64_t n = row / p->y.h, h = row % p->y.h, top = h * p->stride_h - p->pad_h;
        window at = {.rows = taps_inside(top, p->dilation_h, p->w.h, p->x.h)};
        for (int64_t w = 0; w < p->y.w; w++) {
            int64_t left = w * p->stride_w - p->pad_w;
            at.columns = taps_inside(left, p->dilation_w, p->w.w, p->x.w);
            at.in_x = pixel_offset(&p->x, n, top, left), at.in_y = pixel_offset(&p->y, n, h, w);
            OVER_CHANNELS(p->y.c, convolve_pixel, &work, &at);
        }
    }
}

void depthwise_forward(const conv *problem, cs_arena *arena) {
    job work = lay_out(problem, INT64_MAX, arena);
    work.taps = cs_take(arena, problem->w.h * problem->w.w * work.padded * sizeof(float));
    if (!arena->memory) return;
    for (int64_t k = 0; k < work.padded; k += PANEL)
        gather_filters(&problem->w, k, 0, work.taps + k, work.padded);
    cs_parallel(problem->threads, work.parts, forward_part, &work);
}

/* Adds one output row's share of one tap's gradient. */
INLINE void correlate_row(const conv *p, const float *x, const float *dy, int64_t count, float *out,
                          int64_t c, int vectors, int64_t lanes) {
    vec sums[4] = {0};
    for (; count > 0; count--, x += p->stride_w * p->x.w_stride, dy += p->y.w_stride)
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            sums[v] += load_first(x + c + v * LANES, lanes) * load_first(dy + c + v * LANES, lanes);
    UNROLLED_FOR (int v = 0; v < vectors; v++)
        store(out + c + v * LANES, load(out + c + v * LANES) + sums[v]);
}

static void backward_part(void *data, int64_t part, int thread) {
    const job work = *(const job *)data;
    const conv *p = &work.p;
    int64_t size = p->w.h * p->w.w * work.padded;
    float *taps = memset(work.taps + part * size, 0, size * sizeof(float));
    for (int64_t row = work.rows * part / work.parts; row < work.rows * (part + 1) / work.parts;
         row++) {
        int64_t n = row / p->y.h, h = row % p->y.h, top = h * p->stride_h - p->pad_h;
        range rows = taps_inside(top, p->dilation_h, p->w.h, p->x.h);
        for (int64_t r = rows.first; r < rows.end; r++)
            for (int64_t s = 0; s < p->w.w; s++) {
                int64_t left = s * p->dilation_w - p->pad_w;
                range outputs = taps_inside(left, p->stride_w, p->y.w, p->x.w);
                if (outputs.first == outputs.end) continue;
                left += outputs.first * p->stride_w;
                const float *x = p->x.data + pixel_offset(&p->x, n, top + r * p->dilation_h, left);
                const float *dy = p->y.data + pixel_offset(&p->y, n, h, outputs.first);
                OVER_CHANNELS(p->y.c, correlate_row, p, x, dy, outputs.end - outputs.first,
                              taps + (r * p->w.w + s) * work.padded);
            }
    }
}

void depthwise_filter_gradient(const conv *problem, cs_arena *arena) {
    job work = lay_out(problem, MAX_PARTS, arena);
    int64_t size = problem->w.h * problem->w.w * work.padded;
    work.taps = cs_take(arena, work.parts * size * sizeof(float));
    if (!arena->memory) return;
    cs_parallel(problem->threads, work.parts, backward_part, &work);
    add_parts(work.taps, size, work.parts, size);
    for (int64_t k = 0; k < work.padded; k += PANEL)
        scatter_filters(&problem->w, k, 0, work.taps + k, work.padded);
}
