/* Direct convolution: a matrix product that reads the windows in place in the image. */
#include "conv.h"
#include "gemm.h"

static axis pixels_of(const conv *p, const grid *image, int64_t stride_h, int64_t stride_w) {
    return nested_axis(
        (int64_t[]){p->y.n, p->y.h, p->y.w},
        (int64_t[]){image->n_stride, image->h_stride * stride_h, image->w_stride * stride_w});
}

/* The elements of a window, in the order (r, s, c). */
static axis window_of(const conv *p) {
    return nested_axis(
        (int64_t[]){p->w.h, p->w.w, p->w.c},
        (int64_t[]){p->x.h_stride * p->dilation_h, p->x.w_stride * p->dilation_w, 1});
}

/* The filters as a matrix, [(r, s, c)][pitch]. */
typedef struct {
    const grid *w;
    float *data;
    int64_t pitch;
} filter_matrix;

static filter_matrix take_matrix(const grid *w, cs_arena *arena) {
    int64_t pitch = cs_round_up(w->n, PANEL) + LINE; /* never a power of two */
    return (filter_matrix){w, cs_take(arena, w->c * w->h * w->w * pitch * sizeof(float)), pitch};
}

static void gather_panel(void *data, int64_t panel, int thread) {
    const filter_matrix *to = data;
    for (int64_t c = 0, k = panel * PANEL; c < to->w->c; c++)
        gather_filters(to->w, k, c, to->data + c * to->pitch + k, to->w->c * to->pitch);
}

static void scatter_panel(void *data, int64_t panel, int thread) {
    const filter_matrix *from = data;
    for (int64_t c = 0, k = panel * PANEL; c < from->w->c; c++)
        scatter_filters(from->w, k, c, from->data + c * from->pitch + k, from->w->c * from->pitch);
}

static void over_panels(const conv *p, cs_task task, filter_matrix *filters) {
    int64_t size = p->w.n * p->w.c * p->w.h * p->w.w;
    cs_parallel(size > TASK_ELEMENTS ? p->threads : 1, cs_ceil_div(p->w.n, PANEL), task, filters);
}

/* Float32 reads the windows in place. Copying them out costs too much if their rows are short. */
static int uses_int16(const conv *p, const product *job) {
    int has_short_rows = p->w.h > 1 && p->w.w * p->w.c < 64;
    if (has_short_rows && p->precision == CS_INT16_IF_QUICKER) return 0;
    return int16_pays(p->precision, job->m, job->n, job->k);
}

void direct_forward(const conv *problem, cs_arena *arena) {
    const conv p = stage_input(problem, 1, arena);
    const grid *w = &p.w;
    product job = {p.y.n * p.y.h * p.y.w,
                   w->n,
                   w->c * w->h * w->w,
                   {p.x.data, pixels_of(&p, &p.x, p.stride_h, p.stride_w), window_of(&p)},
                   {w->data, plain_axis(w->n_stride), plain_axis(w->c_stride)},
                   p.y.data,
                   pixels_of(&p, &p.y, 1, 1),
                   p.bias,
                   p.after,
                   p.threads};
    job.int16 = uses_int16(&p, &job);
    if (p.stage != RUN_ONLY && (w->h * w->w > 1 || cs_min(w->n_stride, w->c_stride) > 1)) {
        filter_matrix filters = take_matrix(w, arena);
        if (arena->memory) over_panels(&p, gather_panel, &filters);
        job.b = (operand){filters.data, plain_axis(1), plain_axis(filters.pitch)};
    }
    if (p.stage != PACK_AND_RUN) {
        float *packed = take_filters(&p, arena, gemm_pack_b(&job, NULL, &(cs_arena){0}));
        if (p.stage == PACK_ONLY) {
            gemm_pack_b(&job, packed, arena);
            return;
        }
        job.b.data = packed, job.b_is_packed = 1;
    }
    gemm(&job, arena);
}

/* dw[(r, s, c), k] is the sum over the pixels of x[window + (r, s, c)] * dy[k]. */
void direct_filter_gradient(const conv *problem, cs_arena *arena) {
    const conv p = stage_input(problem, 1, arena);
    const grid *w = &p.w;
    operand windows = {p.x.data, window_of(&p), pixels_of(&p, &p.x, p.stride_h, p.stride_w)};
    operand dy = {p.y.data, plain_axis(1), pixels_of(&p, &p.y, 1, 1)};
    int64_t pixels = p.y.n * p.y.h * p.y.w, depth = w->c * w->h * w->w;
    if (depth == w->c && w->c_stride == 1 && w->c >= cs_min(w->n, WIDEST)) {
        product job = {w->n, depth, pixels, dy, windows, w->data, plain_axis(w->n_stride)};
        job.threads = p.threads, job.int16 = uses_int16(&p, &job);
        gemm(&job, arena);
        return;
    }
    filter_matrix sums = take_matrix(w, arena);
    product job = {depth, w->n, pixels, windows, dy, sums.data, plain_axis(sums.pitch)};
    job.threads = p.threads, job.int16 = uses_int16(&p, &job);
    gemm(&job, arena);
    if (arena->memory) over_panels(&p, scatter_panel, &sums);
}
