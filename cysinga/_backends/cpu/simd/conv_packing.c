/* Putting inputs and filters into the layouts that the convolution methods read. */
#include "conv.h"

typedef struct {
    grid from, to;
    int64_t top, left, rows_per_task;
} staging;

static void copy_pixels(float *to, const float *from, const grid *x, int64_t count) {
    if (x->c_stride == 1 && x->w_stride == x->c) {
        memcpy(to, from, count * x->c * sizeof(float));
    } else if (x->w_stride == 1) {
        OF_VARIANT(transpose)(to, x->c, from, x->c_stride, count, x->c);
    } else {
        for (int64_t w = 0; w < count; w++)
            for (int64_t c = 0; c < x->c; c++)
                to[w * x->c + c] = from[w * x->w_stride + c * x->c_stride];
    }
}

static void stage_rows(void *data, int64_t task, int thread) {
    const staging job = *(const staging *)data;
    const grid *to = &job.to, *from = &job.from;
    int64_t first = cs_min(cs_max(job.left, 0), to->w);
    int64_t end = cs_max(first, cs_min(job.left + from->w, to->w));
    int64_t last_row = cs_min((task + 1) * job.rows_per_task, to->n * to->h);
    for (int64_t row = task * job.rows_per_task; row < last_row; row++) {
        float *out = to->data + row * to->h_stride;
        int64_t h = row % to->h - job.top;
        if (h < 0 || h >= from->h || first == end) {
            memset(out, 0, to->h_stride * sizeof(float));
            continue;
        }
        memset(out, 0, first * to->c * sizeof(float));
        copy_pixels(out + first * to->c,
                    from->data + pixel_offset(from, row / to->h, h, first - job.left), from,
                    end - first);
        memset(out + end * to->c, 0, (to->w - end) * to->c * sizeof(float));
    }
}

conv stage_input(const conv *problem, int padded, cs_arena *arena) {
    const grid *x = &problem->x;
    conv staged = *problem;
    if (problem->stage == PACK_ONLY) return staged;
    staging job = {.from = *x, .to = *x};
    if (padded) {
        job.top = problem->pad_h, job.left = problem->pad_w;
        job.to.h =
            (problem->y.h - 1) * problem->stride_h + (problem->w.h - 1) * problem->dilation_h + 1;
        job.to.w =
            (problem->y.w - 1) * problem->stride_w + (problem->w.w - 1) * problem->dilation_w + 1;
        staged.pad_h = staged.pad_w = 0;
    }
    int inside = job.top == 0 && job.left == 0 && job.to.h <= x->h && job.to.w <= x->w;
    if (inside && (x->c_stride == 1 || x->c == 1)) return staged;

    job.to.c_stride = 1, job.to.w_stride = x->c, job.to.h_stride = job.to.w * x->c;
    job.to.n_stride = job.to.h * job.to.h_stride;
    job.to.data = cs_take(arena, x->n * job.to.n_stride * sizeof(float));
    job.rows_per_task = cs_ceil_div(TASK_ELEMENTS, job.to.h_stride);
    if (arena->memory)
        cs_parallel(problem->threads, cs_ceil_div(x->n * job.to.h, job.rows_per_task), stage_rows,
                    &job);
    staged.x = job.to;
    return staged;
}

/* 1 if each filter's taps are adjacent and in order, -1 if in reverse, and otherwise 0. */
INLINE int64_t tap_direction(const grid *w) {
    return cs_abs(w->w_stride) == 1 && w->h_stride == w->w * w->w_stride ? w->w_stride : 0;
}

/* Callers go through the channels in order, which takes only a little from each filter at a time.
 */
INLINE void fetch_later_channel(const grid *w, const float *first, int64_t filters) {
    int is_near = cs_abs(w->c_stride) < cs_abs(w->n_stride);
    first += (is_near ? 8 : 2) * w->c_stride;
    for (int64_t i = 0; i < filters; i++) fetch(first + i * w->n_stride, 1);
}

void gather_filters(const grid *w, int64_t k, int64_t c, float *taps, int64_t tap_stride) {
    const float *from = w->data + k * w->n_stride + c * w->c_stride;
    int64_t filters = cs_min(PANEL, w->n - k), count = w->h * w->w, direction = tap_direction(w);
    fetch_later_channel(w, from, filters);
    if (filters < PANEL)
        for (int64_t tap = 0; tap < count; tap++)
            memset(taps + tap * tap_stride, 0, PANEL * sizeof(float));
    if (direction) {
        int64_t first = direction < 0 ? count - 1 : 0;
        OF_VARIANT(transpose)(taps + first * tap_stride, direction * tap_stride, from - first,
                              w->n_stride, count, filters);
        return;
    }
    for (int64_t r = 0; r < w->h; r++)
        for (int64_t s = 0; s < w->w; s++, taps += tap_stride)
            for (int64_t i = 0; i < filters; i++) taps[i] = from[pixel_offset(w, i, r, s)];
}

void scatter_filters(const grid *w, int64_t k, int64_t c, const float *taps, int64_t tap_stride) {
    float *to = w->data + k * w->n_stride + c * w->c_stride;
    int64_t filters = cs_min(PANEL, w->n - k);
    fetch_later_channel(w, to, filters);
    if (tap_direction(w) == 1) {
        OF_VARIANT(transpose)(to, w->n_stride, taps, tap_stride, filters, w->h * w->w);
        return;
    }
    for (int64_t r = 0; r < w->h; r++)
        for (int64_t s = 0; s < w->w; s++, taps += tap_stride)
            for (int64_t i = 0; i < filters; i++) to[pixel_offset(w, i, r, s)] = taps[i];
}
