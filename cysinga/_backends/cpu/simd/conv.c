/* The fast convolution kernels: turning a launch into problems, and choosing their method.
 * The choice depends on the shapes alone. */
#include "conv.h"

enum { FORWARD, INPUT_GRADIENT, FILTER_GRADIENT, PREPARE };
enum { PREPARED_OPERAND = 6 };

static conv_method *choose(const conv *problem, int algorithms, int direction) {
    int filters = direction == FILTER_GRADIENT;
    if (problem->groups > 1) return filters ? depthwise_filter_gradient : depthwise_forward;
    if (algorithms & CS_WINOGRAD && winograd_pays(problem))
        return filters ? winograd_filter_gradient : winograd_forward;
    return filters ? direct_filter_gradient : direct_forward;
}

/* Along one axis, leave out the taps that only ever see padding. Returns how many come first. */
static int64_t crop_taps(int64_t *taps, int64_t *pad, int64_t inputs, int64_t reach,
                         int64_t dilation) {
    int64_t first = 0, end = *taps;
    while (end - first > 1 && reach + first * dilation < *pad) first++;
    while (end - first > 1 && (end - 1) * dilation - *pad >= inputs) end--;
    *taps = end - first, *pad -= first * dilation;
    return first;
}

/* Late in a net, an image may be smaller than the filters. */
static conv cropped(conv p) {
    int64_t top = crop_taps(&p.w.h, &p.pad_h, p.x.h, (p.y.h - 1) * p.stride_h, p.dilation_h);
    int64_t left = crop_taps(&p.w.w, &p.pad_w, p.x.w, (p.y.w - 1) * p.stride_w, p.dilation_w);
    p.w.data += pixel_offset(&p.w, 0, top, left);
    return p;
}

static void zero_filter(void *data, int64_t k, int thread) {
    const grid *w = data;
    memset(w->data + k * w->n_stride, 0, w->c * w->h * w->w * sizeof(float));
}

static int64_t solve(const conv *whole, int algorithms, int direction, char *memory) {
    cs_arena arena = {memory, 0};
    const conv problem = whole->groups > 1 ? *whole : cropped(*whole);
    int is_cropped = problem.w.h * problem.w.w < whole->w.h * whole->w.w;
    if (memory && is_cropped && direction == FILTER_GRADIENT) /* which is row-major */
        cs_parallel(whole->threads, whole->w.n, zero_filter, (void *)&whole->w);
    choose(&problem, algorithms, direction)(&problem, &arena);
    return arena.used;
}

/* Along one axis, the inputs at phase, phase + stride, ... get their gradient from a subset of the
 * taps, as a convolution of dy with stride 1. */
typedef struct {
    int64_t inputs, taps, last_tap, tap_stride, pad, dilation;
} phase;

static phase phase_of(int64_t first, int64_t inputs, int64_t taps, int64_t stride, int64_t pad,
                      int64_t dilation) {
    phase part = {.inputs = cs_ceil_div(inputs - first, stride), .tap_stride = 1, .dilation = 1};
    for (int64_t tap = 0; tap < taps; tap++) {
        if ((first + pad - tap * dilation) % stride) continue;
        if (part.taps++) {
            part.tap_stride = tap - part.last_tap;
            part.dilation = part.tap_stride * dilation / stride;
        }
        part.last_tap = tap;
        part.pad = (tap * dilation - first - pad) / stride;
    }
    return part;
}

conv gradient_problem(const conv *forward, int64_t top, int64_t left) {
    const grid *x = &forward->x, *w = &forward->w;
    phase rows = phase_of(top, x->h, w->h, forward->stride_h, forward->pad_h, forward->dilation_h);
    phase columns =
        phase_of(left, x->w, w->w, forward->stride_w, forward->pad_w, forward->dilation_w);
    int64_t start = pixel_offset(x, 0, top, left);
    conv problem = *forward;
    problem.x = forward->y;
    problem.y = (grid){x->data + start,
                       x->n,
                       x->c,
                       rows.inputs,
                       columns.inputs,
                       x->n_stride,
                       1,
                       x->h_stride * forward->stride_h,
                       x->w_stride * forward->stride_w};
    problem.w = (grid){w->data + pixel_offset(w, 0, rows.last_tap, columns.last_tap),
                       w->c,
                       w->n,
                       rows.taps,
                       columns.taps,
                       w->c_stride,
                       w->n_stride,
                       -w->h_stride * rows.tap_stride,
                       -w->w_stride * columns.tap_stride};
    problem.stride_h = problem.stride_w = 1;
    problem.pad_h = rows.pad, problem.dilation_h = rows.dilation;
    problem.pad_w = columns.pad, problem.dilation_w = columns.dilation;
    if (problem.after.addend) problem.after.addend += start;
    if (problem.after.mask) problem.after.mask += start;
    return problem;
}

static void zero_row(void *data, int64_t row, int thread) {
    const conv *problem = data;
    const grid *y = &problem->y;
    for (int64_t w = 0, start = pixel_offset(y, row / y->h, row % y->h, 0); w < y->w; w++)
        for (int64_t c = 0; c < y->c; c += LANES)
            finish(&problem->after, y->data, start + w * y->w_stride + c, splat(0), y->c - c);
}

static int64_t solve_input_gradient(const conv *forward, int algorithms, char *memory) {
    if (forward->groups > 1) {
        cs_arena arena = {memory};
        depthwise_input_gradient(forward, &arena);
        return arena.used;
    }
    int64_t most = 0;
    for (int64_t top = 0; top < cs_min(forward->stride_h, forward->x.h); top++)
        for (int64_t left = 0; left < cs_min(forward->stride_w, forward->x.w); left++) {
            conv problem = gradient_problem(forward, top, left);
            if (problem.w.h && problem.w.w)
                most = cs_max(most, solve(&problem, algorithms, INPUT_GRADIENT, memory));
            else if (memory)
                cs_parallel(problem.threads, problem.y.n * problem.y.h, zero_row, &problem);
        }
    return most;
}

static conv group_of(conv problem, int64_t group, int direction) {
    problem.x.c = problem.w.c, problem.y.c = problem.w.n, problem.groups = 1;
    int64_t channel = group * problem.x.c, filter = group * problem.y.c;
    problem.x.data += channel * problem.x.c_stride;
    problem.y.data += filter;
    problem.w.data += group * problem.group_stride;
    if (problem.bias) problem.bias += filter;
    if (problem.after.addend)
        problem.after.addend += direction == INPUT_GRADIENT ? channel : filter;
    if (problem.after.mask) problem.after.mask += direction == INPUT_GRADIENT ? channel : filter;
    return problem;
}

/* Returns the workspace needed. Without `memory`, that is all it does. */
static int64_t convolve(const cs_launch *launch, char *memory) {
    static const int places[4][3] = {
        {1, 2, 0}, {0, 2, 1}, {1, 0, 2}, {1, 2, 3}}; /* of x, w and y */
    const int64_t *ints = launch->ints;
    int direction = *(const int *)launch->table, algorithms = (int)ints[CS_ALGORITHMS];
    const cs_view *w = &launch->views[places[direction][1]];
    conv problem = {
        grid_of(&launch->views[places[direction][0]]),
        grid_of(w),
        grid_of(&launch->views[places[direction][2]]),
        ints[CS_STRIDE_H],
        ints[CS_STRIDE_W],
        ints[CS_PAD_H],
        ints[CS_PAD_W],
        ints[CS_DILATION_H],
        ints[CS_DILATION_W],
        ints[CS_GROUPS],
        .bias = direction == FORWARD ? (const float *)launch->views[3].data : NULL,
        .after = epilogue_of(launch, direction == INPUT_GRADIENT ? 3 : 4),
        .threads = launch->threads,
        .precision = launch->precision,
    };
    problem.w.n /= problem.groups, problem.group_stride = problem.w.n * problem.w.n_stride;
    int at_once = depthwise_pays(&problem);
    int64_t most = 0;
    if (!(algorithms & CS_DIRECT)) return CS_DECLINE;

    cs_arena prepared = {NULL, 0};
    if (direction == PREPARE || launch->operands > PREPARED_OPERAND) {
        prepared.memory = launch->views[direction == PREPARE ? 0 : PREPARED_OPERAND].data;
        problem.stage = direction == PREPARE ? PACK_ONLY : RUN_ONLY;
        problem.prepared = &prepared;
    }
    for (int64_t group = 0; group < (at_once ? 1 : problem.groups); group++) {
        conv part = at_once ? problem : group_of(problem, group, direction);
        most = cs_max(most, direction == INPUT_GRADIENT
                                ? solve_input_gradient(&part, algorithms, memory)
                                : solve(&part, algorithms, direction, memory));
    }
    return cs_size(&launch->views[0]) ? most : prepared.used;
}

/* Never 0, because a NULL workspace means "only measure". */
static int64_t plan(const cs_launch *launch) {
    int64_t bytes = convolve(launch, NULL);
    return bytes ? bytes : 1;
}

static void run(cs_launch *launch) { convolve(launch, launch->workspace); }

const cs_kernel OF_VARIANT(convolution)[] = {
    /* packed filters <- x, w, y, of which only w is read. Given an empty output, its plan is the
     * number of bytes that the output needs. */
    {"conv2d_prepare", CS_FLOAT32, CS_FLUSHES_DENORMALS, plan, run, &(const int){PREPARE}},
    /* y <- x, w, bias (or None), and optionally an epilogue, and after that packed filters */
    {"conv2d", CS_FLOAT32, CS_FLUSHES_DENORMALS, plan, run, &(const int){FORWARD}},
    /* dx <- dy, w */
    {"conv2d_input_gradient", CS_FLOAT32, CS_FLUSHES_DENORMALS, plan, run,
     &(const int){INPUT_GRADIENT}},
    /* dw <- x, dy */
    {"conv2d_filter_gradient", CS_FLOAT32, CS_FLUSHES_DENORMALS, plan, run,
     &(const int){FILTER_GRADIENT}},
    {0},
};
