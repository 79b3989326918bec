/* Depthwise convolution, and any other whose groups are so small that a vector holds several.
 *
 * A tile is a few neighbouring outputs by one vector of filters. It goes through the filters a span
 * of adjacent taps at a time, so that each input that it loads serves all the taps of the span. */
#include "conv.h"

enum { PIXELS = 8, MOST_SPAN = 7 };
enum { PART_PIXELS = 256, MOST_PARTS = 32, ENOUGH_TASKS = 8 };

typedef struct job job;

/* The outputs at y, of which the first has its window's corner at x. */
typedef struct {
    const float *x;
    int64_t y, count, first_row, end_row; /* the rows of the window that lie within the image */
    const int32_t *inside;                /* for each span, a bit for each input that does */
    float *taps;
} place;

typedef void tile_function(const job *work, const place *at, int64_t vector, int64_t end);

struct job {
    conv p;
    int64_t span, spans;       /* along a row of a filter */
    int64_t filters, channels; /* of one vector */
    int64_t vectors, full_vectors, vector_size, tiles;
    tile_function *full, *general;
    integer sources[LANES]; /* the channel that each lane reads, from that of the first */
    float *taps;            /* [vector][channel of the group][row][column][LANES] */
    int32_t *inside;        /* [tile][span] */
    int fetches;
};

INLINE vec permuted(vec value, ivec sources) {
#if defined(__clang__)
    vec result;
    UNROLLED_FOR (int i = 0; i < LANES; i++) result[i] = value[sources[i]];
    return result;
#else
    return __builtin_shuffle(value, sources);
#endif
}

/* Going forward, `pixels` are the sums; for the filters' gradient they are dy. A span of one tap
 * serves for any stride. */
INLINE void take_span(int is_gradient, int is_full, int span, int stride, vec *pixels, float *taps,
                      const float *x, int64_t step, int32_t inside, int64_t lanes, ivec sources) {
    vec weights[MOST_SPAN];
    UNROLLED_FOR (int s = 0; s < span; s++)
        weights[s] = is_gradient ? splat(0) : load(taps + s * LANES);
#pragma GCC unroll 32
    for (int j = 0; j < (PIXELS - 1) * stride + span; j++, x += step) {
        __asm__("" : "+r"(x)); /* or each multiple of the step would get a place on the stack */
        if (__builtin_expect(!(inside >> j & 1), 0)) continue;
        vec value = is_full ? load(x) : permuted(load_first(x, lanes), sources);
        UNROLLED_FOR (int s = 0; s < span; s++) {
            int i = (j - s) / stride;
            if (j < s || (j - s) % stride || i >= PIXELS) continue;
            if (is_gradient)
                weights[s] = multiply_add(value, pixels[i], weights[s]);
            else
                pixels[i] = multiply_add(value, weights[s], pixels[i]);
        }
    }
    UNROLLED_FOR (int s = 0; is_gradient && s < span; s++)
        store(taps + s * LANES, load(taps + s * LANES) + weights[s]);
}

INLINE void convolve_tile(int is_gradient, int is_full, int span, int stride, const job *work,
                          const place *at, int64_t vector, int64_t end) {
    const conv *p = &work->p;
    const int64_t step = p->x.w_stride * (span == 1 ? p->stride_w : 1), y_step = p->y.w_stride;
    const int64_t row_step = p->x.h_stride * p->dilation_h, count = at->count, spans = work->spans;
    const int64_t span_step = p->x.w_stride * p->dilation_w * span;
    const ivec sources = (ivec)load((const float *)work->sources);
    for (; vector < end; vector++) {
        int64_t k = vector * work->filters,
                lanes = is_full ? LANES : cs_min(work->filters, p->y.c - k);
        vec pixels[PIXELS], bias = p->bias ? load_first(p->bias + k, lanes) : splat(0);
        float *y = p->y.data + at->y + k;
        UNROLLED_FOR (int i = 0; i < PIXELS; i++)
            pixels[i] = is_gradient && i < count ? load_first(y + i * y_step, lanes) : bias;
        for (int64_t c = 0; c < (is_full ? 1 : p->w.c); c++) {
            int64_t channel = vector * work->channels + c;
            float *taps = at->taps + vector * work->vector_size +
                          (c * p->w.h + at->first_row) * p->w.w * LANES;
            for (int64_t r = at->first_row; r < at->end_row; r++)
                for (int64_t n = 0; n < spans; n++, taps += span * LANES)
                    take_span(is_gradient, is_full, span, stride, pixels, taps,
                              at->x + r * row_step + n * span_step + channel, step, at->inside[n],
                              p->x.c - channel, sources);
        }
        if (is_gradient) continue;
        if (is_full && !has_work(&p->after)) {
            UNROLLED_FOR (int i = 0; i < PIXELS; i++)
                if (i < count) store(y + i * y_step, pixels[i]);
            continue;
        }
        const epilogue after = p->after;
        float sums[PIXELS][LANES], *data = p->y.data;
        UNROLLED_FOR (int i = 0; i < PIXELS; i++) store(sums[i], pixels[i]);
        int64_t left = opaque(count), offset = at->y + k;
        for (int64_t i = 0; i < left; i++, offset += y_step)
            finish(&after, data, offset, load(sums[i]), lanes);
    }
}

#define SPANS(EACH) \
    EACH(7, 1)      \
    EACH(5, 1) EACH(4, 1) EACH(3, 1) EACH(2, 1) EACH(7, 2) EACH(5, 2) EACH(3, 2) EACH(1, 1)
#define TILE(is_gradient, is_full, span, stride)                                            \
    static void tile_##is_gradient##is_full##span##stride(const job *work, const place *at, \
                                                          int64_t vector, int64_t end) {    \
        convolve_tile(is_gradient, is_full, span, stride, work, at, vector, end);           \
    }
#define TILES(span, stride)  \
    TILE(0, 0, span, stride) \
    TILE(0, 1, span, stride) TILE(1, 0, span, stride) TILE(1, 1, span, stride)
#define ENTRY(span, stride)                           \
    {span,                                            \
     stride,                                          \
     {{tile_00##span##stride, tile_01##span##stride}, \
      {tile_10##span##stride, tile_11##span##stride}}},

SPANS(TILES)

static const struct kind {
    int span, stride;
    tile_function *tiles[2][2]; /* [is_gradient][is_full] */
} kinds[] = {SPANS(ENTRY)};

static int64_t groups_per_vector(const grid *w) { return LANES / cs_max(w->n, w->c); }

int depthwise_pays(const conv *problem) {
    return problem->groups > 1 && groups_per_vector(&problem->w) > 1;
}

static void mark_inside(const job *work, int64_t stride) {
    const conv *p = &work->p;
    int64_t step = work->span == 1 ? p->stride_w : 1;
    for (int64_t tile = 0; tile < work->tiles; tile++) {
        int64_t inputs = (cs_min(PIXELS, p->y.w - tile * PIXELS) - 1) * stride + work->span;
        for (int64_t n = 0; n < work->spans; n++) {
            int64_t left = tile * PIXELS * p->stride_w - p->pad_w + n * work->span * p->dilation_w;
            int32_t bits = 0;
            for (int64_t j = 0; j < inputs; j++)
                bits |= ((uint64_t)(left + j * step) < (uint64_t)p->x.w) << j;
            work->inside[tile * work->spans + n] = bits;
        }
    }
}

/* x is channels-last already. */
static job lay_out(const conv *p, int is_gradient, cs_arena *arena) {
    const struct kind *kind = kinds;
    while (kind->span > 1 &&
           (p->w.w % kind->span || p->stride_w != kind->stride || p->dilation_w > 1))
        kind++;
    int64_t groups = groups_per_vector(&p->w);
    job work = {*p,
                kind->span,
                p->w.w / kind->span,
                groups * p->w.n,
                groups * p->w.c,
                cs_ceil_div(p->groups, groups)};
    work.full_vectors = groups == LANES ? p->groups / LANES : 0;
    work.vector_size = p->w.c * p->w.h * p->w.w * LANES, work.tiles = cs_ceil_div(p->y.w, PIXELS);
    work.general = kind->tiles[is_gradient][0], work.full = kind->tiles[is_gradient][1];
    for (int lane = 0; lane < work.filters; lane++) work.sources[lane] = lane / p->w.n * p->w.c;
    work.fetches = p->x.n * p->x.h * p->x.w * p->x.c * (int64_t)sizeof(float) > cs_cpu.second_cache;
    work.inside = cs_take(arena, work.tiles * work.spans * sizeof(int32_t));
    if (arena->memory) mark_inside(&work, kind->stride);
    return work;
}

/* Between w and one vector's taps. */
static void move_taps(const job *work, int64_t vector, int to_filters) {
    const conv *p = &work->p;
    const grid w = p->w;
    int64_t first = vector * work->filters, lanes = cs_min(work->filters, p->y.c - first);
    float *taps = work->taps + vector * work->vector_size;
    if (!to_filters && lanes < LANES) memset(taps, 0, work->vector_size * sizeof(float));
    for (int64_t lane = 0; lane < lanes; lane++) {
        float *filter = w.data + (first + lane) / w.n * p->group_stride, *tap = taps + lane;
        for (int64_t c = 0; c < w.c; c++)
            for (int64_t r = 0; r < w.h; r++) {
                float *row = filter + pixel_offset(&w, lane % w.n, r, 0) + c * w.c_stride;
                for (int64_t s = 0; s < w.w; s++, tap += LANES)
                    if (to_filters)
                        row[s * w.w_stride] = *tap;
                    else
                        *tap = row[s * w.w_stride];
            }
    }
}

static void gather_vector(void *data, int64_t vector, int thread) { move_taps(data, vector, 0); }

INLINE int threads_for_taps(const job *work) {
    return work->vectors * work->vector_size > TASK_ELEMENTS / 4 ? work->p.threads : 1;
}

static void pack_taps(job *work, cs_arena *arena) {
    work->taps = take_filters(&work->p, arena, work->vectors * work->vector_size);
    if (arena->memory && work->p.stage != RUN_ONLY)
        cs_parallel(threads_for_taps(work), work->vectors, gather_vector, work);
}

/* Tiles jump about within a row, which the processor cannot foresee. So each fetches its share of
 * what the next row will need. */
typedef struct {
    int count;
    struct {
        const float *next;
        int64_t share;
    } streams[MOST_ALONGSIDE + 1];
} forecast;

static forecast next_row(const job *work, int64_t n, int64_t h) {
    const conv *p = &work->p;
    const float *tensors[MOST_ALONGSIDE];
    forecast soon = {list_alongside(tensors, &p->after, p->y.data)};
    int64_t steps = work->tiles * work->vectors;
    for (int i = 0; i < soon.count; i++) {
        soon.streams[i].next = tensors[i] + pixel_offset(&p->y, n, h + 1, 0);
        soon.streams[i].share = cs_ceil_div(p->y.w * p->y.w_stride, steps);
    }
    int64_t below = h * p->stride_h - p->pad_h + (p->w.h - 1) * p->dilation_h + 1;
    soon.streams[soon.count].next = p->x.data + pixel_offset(&p->x, n, below, 0);
    soon.streams[soon.count++].share =
        cs_ceil_div(cs_min(p->stride_h, p->w.h) * p->x.w * p->x.c, steps);
    return soon;
}

static void convolve_row(const job *work, int64_t n, int64_t h, float *taps, int64_t first_vector,
                         int64_t end_vector, int fetches) {
    const conv *p = &work->p;
    int64_t top = h * p->stride_h - p->pad_h;
    place at = {p->x.data + pixel_offset(&p->x, n, top, -p->pad_w), pixel_offset(&p->y, n, h, 0),
                .end_row = p->w.h, work->inside, taps};
    while (at.first_row < at.end_row && top + at.first_row * p->dilation_h < 0) at.first_row++;
    while (at.end_row > at.first_row && top + (at.end_row - 1) * p->dilation_h >= p->x.h)
        at.end_row--;
    forecast soon = fetches ? next_row(work, n, h) : (forecast){0};
    for (int64_t w = 0; w < p->y.w; w += PIXELS) {
        at.count = cs_min(PIXELS, p->y.w - w);
        for (int64_t vector = first_vector, end; vector < end_vector; vector = end) {
            int is_full = vector < work->full_vectors;
            end = cs_min(vector + (fetches ? 1 : work->vectors), end_vector);
            if (is_full) end = cs_min(end, work->full_vectors);
            for (int i = 0; i < soon.count; soon.streams[i].next += soon.streams[i].share, i++)
                fetch(soon.streams[i].next, soon.streams[i].share);
            (is_full ? work->full : work->general)(work, &at, vector, end);
        }
        at.x += PIXELS * p->stride_w * p->x.w_stride, at.y += PIXELS * p->y.w_stride;
        at.inside += work->spans;
    }
}

/* Jobs that share out the pixels of one image: job (top, left) has those from there on, `down` and
 * `across` apart. */
typedef struct {
    const job *jobs;
    int64_t down, across;
    grid image;
    int64_t tasks;
} interleaving;

static void make_rows(void *data, int64_t task, int thread) {
    const interleaving *all = data;
    const grid *image = &all->image;
    const cs_followers *followers = all->jobs->p.after.followers;
    int64_t rows = image->n * image->h;
    for (int64_t row = rows * task / all->tasks; row < rows * (task + 1) / all->tasks; row++) {
        int64_t n = row / image->h, h = row % image->h;
        const job *work = all->jobs + h % all->down * all->across;
        for (int64_t left = 0; left < all->across; left++, work++)
            convolve_row(work, n, h / all->down, work->taps, 0, work->vectors,
                         work->fetches && !left);
        if (followers)
            cs_report_finished(followers, image->data + pixel_offset(image, n, h, 0),
                               image->w * image->c, thread);
    }
}

static void make_image(const job *jobs, int64_t down, int64_t across, const grid *image) {
    int64_t rows = image->n * image->h;
    int64_t tasks = cs_min(rows, cs_ceil_div(rows * image->w * image->c, TASK_ELEMENTS / 2));
    cs_parallel(jobs->p.threads, tasks, make_rows,
                &(interleaving){jobs, down, across, *image, tasks});
}

void depthwise_forward(const conv *problem, cs_arena *arena) {
    const conv p = stage_input(problem, 0, arena);
    job work = lay_out(&p, 0, arena);
    pack_taps(&work, arena);
    if (arena->memory && p.stage != PACK_ONLY) make_image(&work, 1, 1, &p.y);
}

void depthwise_input_gradient(const conv *forward, cs_arena *arena) {
    int64_t down = cs_min(forward->stride_h, forward->x.h);
    int64_t across = cs_min(forward->stride_w, forward->x.w);
    job *jobs = cs_take(arena, down * across * sizeof(job));
    conv first = gradient_problem(forward, 0, 0);
    const grid dy = stage_input(&first, 0, arena).x;
    for (int64_t n = 0; n < down * across; n++) {
        conv p = gradient_problem(forward, n / across, n % across);
        p.x = dy;
        job work = lay_out(&p, 0, arena);
        work.fetches |=
            forward->x.n * forward->x.n_stride * (int64_t)sizeof(float) > cs_cpu.second_cache;
        pack_taps(&work, arena);
        if (jobs) jobs[n] = work;
    }
    if (jobs) make_image(jobs, down, across, &forward->x);
}

/* The filters' gradient is summed in parts, which are fixed by the shape. */
typedef struct {
    job work;
    int64_t parts, blocks; /* of the rows, and of the vectors */
} summing;

static void sum_part(void *data, int64_t task, int thread) {
    const summing *sums = data;
    const job *work = &sums->work;
    int64_t part = task / sums->blocks, block = task % sums->blocks, height = work->p.y.h;
    int64_t first = work->vectors * block / sums->blocks, rows = work->p.y.n * height;
    int64_t end = work->vectors * (block + 1) / sums->blocks;
    float *taps = work->taps + part * work->vectors * work->vector_size;
    memset(taps + first * work->vector_size, 0, (end - first) * work->vector_size * sizeof(float));
    for (int64_t row = rows * part / sums->parts; row < rows * (part + 1) / sums->parts; row++)
        convolve_row(work, row / height, row % height, taps, first, end,
                     work->fetches && sums->blocks == 1);
}

static void scatter_vector(void *data, int64_t vector, int thread) {
    const summing *sums = data;
    const job *work = &sums->work;
    add_parts(work->taps + vector * work->vector_size, work->vector_size, sums->parts,
              work->vectors * work->vector_size);
    move_taps(work, vector, 1);
}

void depthwise_filter_gradient(const conv *problem, cs_arena *arena) {
    const conv p = stage_input(problem, 0, arena);
    summing sums = {lay_out(&p, 1, arena)};
    job *work = &sums.work;
    int64_t rows = p.y.n * p.y.h, most = cs_min(rows, MOST_PARTS);
    sums.parts = cs_max(1, cs_min(rows * p.y.w / PART_PIXELS, most));
    sums.blocks = cs_min(cs_ceil_div(ENOUGH_TASKS, sums.parts), cs_ceil_div(work->vectors, 4));
    work->taps = cs_take(arena, sums.parts * work->vectors * work->vector_size * sizeof(float));
    if (!arena->memory) return;
    cs_parallel(rows * p.y.w * p.y.c > TASK_ELEMENTS ? p.threads : 1, sums.parts * sums.blocks,
                sum_part, &sums);
    cs_parallel(threads_for_taps(work), work->vectors, scatter_vector, &sums);
}
