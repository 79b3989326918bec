/* Winograd convolution for stride 1: transform, multiply position by position, transform back.
 * A task takes a few tiles through all three stages, so that they stay in its core's cache. */
#include "winograd.h"

/* Operands above FAR_BYTES come from beyond a core's own caches, and are worth fetching ahead. */
enum { ENOUGH_TASKS = 16, FAR_BYTES = 4 << 20 };

/* The largest tiles magnify the rounding of the sums over channels most. Here it reaches 2e-5. */
enum { MOST_ACCURATE_CHANNELS = 384 };

typedef struct {
    conv p;
    const scheme *scheme;
    int64_t area, tile_rows, tile_columns, tiles, panels;
    const float *zeros; /* stands for every pixel outside an image */
} tiling;

static tiling tile_with(const conv *p, const scheme *chosen) {
    tiling t = {*p,
                chosen,
                chosen->side * chosen->side,
                cs_ceil_div(p->y.h, chosen->outputs),
                cs_ceil_div(p->y.w, chosen->outputs),
                .panels = cs_ceil_div(p->y.c, PANEL)};
    t.tiles = p->y.n * t.tile_rows * t.tile_columns;
    return t;
}

/* In vector multiplications; the weights of the transforms were measured against them. */
static double cost_of(const tiling *t) {
    double inputs = (double)cs_ceil_div(t->p.x.c, LANES),
           filters = (double)t->panels * TILE_VECTORS;
    inputs += t->p.x.c % LANES != 0; /* a short vector is copied first */
    double products = 1.15 * cs_max(t->tiles, FEWER_ROWS) * t->p.x.c * filters;
    return t->area * (products + t->tiles * 8 * (inputs + filters) + 8 * t->p.x.c * filters);
}

static const scheme *best_scheme(const conv *p) {
    const grid *w = &p->w;
    if (p->stride_h * p->stride_w * p->dilation_h * p->dilation_w != 1 || w->h != w->w) return NULL;
    const scheme *best = NULL;
    double least = (double)p->y.n * p->y.h * p->y.w * w->c * w->h * w->w * cs_ceil_div(w->n, LANES);
    for (const scheme *candidate = schemes; candidate->side; candidate++) {
        tiling t = tile_with(p, candidate);
        if (candidate->side == MAX_SIDE && cs_max(w->c, w->n) > MOST_ACCURATE_CHANNELS) continue;
        if (candidate->taps == w->h && cost_of(&t) < least) best = candidate, least = cost_of(&t);
    }
    return best;
}

int winograd_pays(const conv *problem) { return best_scheme(problem) != NULL; }

static tiling start_tiling(const conv *problem, cs_arena *arena) {
    conv staged = stage_input(problem, 0, arena);
    tiling t = tile_with(&staged, best_scheme(problem));
    int64_t bytes = cs_max(problem->x.c, problem->y.c) * sizeof(float);
    float *zeros = cs_take(arena, bytes);
    if (zeros) t.zeros = memset(zeros, 0, bytes);
    return t;
}

/* A plane's length, moved off the powers of two so that the planes use different cache sets. */
INLINE int64_t plane_of(int64_t elements) { return cs_round_up(elements, 32) + 16; }

/* Transformed tiles go to data[panel * panel_stride + position * plane + tile * tile_stride]. */
typedef struct {
    float *data;
    int64_t plane, tile_stride, panel_stride;
} planes;

/* Transform some channels of `count` tiles, of x or else of dy. */
static void spread_tiles(const tiling *t, int of_input, int64_t first, int64_t count,
                         int64_t first_channel, int64_t channels, planes to) {
    const grid *image = of_input ? &t->p.x : &t->p.y;
    int side = of_input ? t->scheme->side : t->scheme->outputs;
    __auto_type spread = of_input ? t->scheme->spread_input : t->scheme->spread_gradient;
    const float *pixels[MAX_AREA];
    float last[MAX_AREA * LANES];
    position at = position_of(first, t->tile_rows, t->tile_columns);
    for (int64_t i = 0; i < count; i++, advance(&at, t->tile_rows, t->tile_columns)) {
        int64_t top = at.h * t->scheme->outputs - (of_input ? t->p.pad_h : 0);
        int64_t left = at.w * t->scheme->outputs - (of_input ? t->p.pad_w : 0);
        for (int r = 0; r < side; r++) {
            int64_t offset = pixel_offset(image, at.n, top + r, left) + first_channel;
            uint64_t width = (uint64_t)(top + r) < (uint64_t)image->h ? image->w : 0;
            for (int s = 0; s < side; s++, offset += image->w_stride)
                pixels[r * side + s] =
                    (uint64_t)(left + s) < width ? image->data + offset : t->zeros;
        }
        for (int64_t c = 0; c < channels; c += LANES) {
            float *out = to.data + c / PANEL * to.panel_stride + c % PANEL + i * to.tile_stride;
            int short_vector = channels - c < LANES;
            for (int pixel = 0; short_vector && pixel < side * side; pixel++) {
                store(last + pixel * LANES, load_first(pixels[pixel] + c, channels - c));
                pixels[pixel] = last + pixel * LANES;
            }
            spread(pixels, short_vector ? 0 : c, out, to.plane);
        }
    }
}

/* The rows of an image under `count` tiles, if they have no gaps. */
static upcoming rows_under(const tiling *t, int of_input, int64_t first, int64_t count) {
    const grid *image = of_input ? &t->p.x : &t->p.y;
    if (first >= t->tiles || image->w_stride != image->c || image->h_stride != image->w * image->c)
        return (upcoming){0};
    position from = position_of(first, t->tile_rows, t->tile_columns);
    position to = position_of(cs_min(first + count, t->tiles) - 1, t->tile_rows, t->tile_columns);
    int64_t stride = t->scheme->outputs, pad = of_input ? t->p.pad_h : 0;
    int64_t bottom = to.h * stride - pad + (of_input ? t->scheme->side : stride);
    return (upcoming){
        image->data + pixel_offset(image, from.n, cs_max(from.h * stride - pad, 0), 0),
        image->data + pixel_offset(image, to.n, cs_min(bottom, image->h), 0)};
}

/* Forward. Whichever is smaller, the transformed filters or the transformed tiles, is made first
 * and shared. The tasks divide the other, and each transforms its own. */
enum { BLOCK_TILES = 24, GROUP_FILTERS = 64 };

typedef struct {
    tiling t;
    int shares_filters, is_far;
    int64_t block, blocks; /* tiles multiplied at a time */
    int64_t group, groups; /* likewise, panels */
    int64_t channels;      /* of x, rounded up to whole vectors */
    int64_t filter_plane, input_plane, product_plane;
    float *filters;     /* [panel][position][c][PANEL], if shared or prepared */
    float *inputs;      /* [block][position][tile][channels], if shared */
    cs_scratch scratch; /* products as [panel][position][tile][PANEL], and then its own operand */
} forward;

INLINE float *filters_in(const forward *job, int64_t panel) {
    return job->filters + panel * job->t.area * job->filter_plane;
}

INLINE float *inputs_in(const forward *job, int64_t block) {
    return job->inputs + block * job->t.area * job->input_plane;
}

INLINE float *own_operand(const forward *job, int thread) {
    return (float *)cs_scratch_of(job->scratch, thread) +
           job->group * job->t.area * job->product_plane;
}

static void spread_panel(const forward *job, int64_t panel, float *to) {
    float taps[MAX_AREA * PANEL];
    for (int64_t c = 0; c < job->t.p.w.c; c++) {
        gather_filters(&job->t.p.w, panel * PANEL, c, taps, PANEL);
        for (int lane = 0; lane < PANEL; lane += LANES)
            job->t.scheme->spread_filter(taps + lane, to + c * PANEL + lane, job->filter_plane);
    }
}

static void spread_block(const forward *job, int64_t block, int64_t from, int64_t count,
                         float *to) {
    int64_t first = block * job->block + from;
    planes out = {to + from * job->channels, job->input_plane, job->channels, PANEL};
    spread_tiles(&job->t, 1, first, cs_min(count, job->t.tiles - first), 0, job->t.p.x.c, out);
}

INLINE void write_outputs(const conv *p, const float *outputs, int64_t side, position at, int64_t k,
                          int vectors, int64_t lanes) {
    int64_t rows = cs_min(side, p->y.h - at.h * side), columns = cs_min(side, p->y.w - at.w * side);
    const grid y = p->y;
    const epilogue after = p->after;
    vec bias[TILE_VECTORS];
    UNROLLED_FOR (int v = 0; v < vectors; v++)
        bias[v] = p->bias ? load_first(p->bias + k + v * LANES, lanes) : splat(0);
    for (int64_t r = 0; r < rows; r++) {
        int64_t offset = pixel_offset(&y, at.n, at.h * side + r, at.w * side) + k;
        for (int64_t s = 0; s < columns; s++, offset += y.w_stride)
            UNROLLED_FOR (int v = 0; v < vectors; v++)
                finish(&after, y.data, offset + v * LANES,
                       load(outputs + (r * side + s) * PANEL + v * LANES) + bias[v], lanes);
    }
}

/* One block of tiles times one group of panels, from the transformed operands to the outputs. */
static void finish_block(const forward *job, int64_t block, int64_t group, const float *inputs,
                         const float *filters, int thread) {
    const tiling *t = &job->t;
    int64_t first = block * job->block, count = cs_min(job->block, t->tiles - first);
    int64_t panels = cs_min(job->group, t->panels - group * job->group), depth = t->p.x.c;
    int64_t filter_panel = t->area * job->filter_plane,
            product_panel = t->area * job->product_plane;
    float *products = cs_scratch_of(job->scratch, thread), outputs[MAX_AREA * PANEL];
    upcoming ahead[UPCOMING] = {0};
    if (group == 0 && job->shares_filters) ahead[SOONER_PIXELS] = rows_under(t, 0, first, count);
    if (group == job->groups - 1 && job->shares_filters)
        ahead[LATER_PIXELS] = rows_under(t, 1, first + count, count);
    for (int64_t i = 0; i < t->area;
         i++, inputs += job->input_plane, filters += job->filter_plane) {
        if (job->is_far)
            ahead[NEXT_A] = (upcoming){inputs + job->input_plane, inputs + 2 * job->input_plane};
        panel_product p = {
            count,        depth,        panels, filters, products + i * job->product_plane,
            filter_panel, product_panel};
        for (; p.panels > 0; take_next_panels(&p)) {
            if (job->is_far) expect_next_b(ahead, &p, filters + job->filter_plane);
            multiply_rows(inputs, job->channels, &p, ahead);
        }
    }
    position at = position_of(first, t->tile_rows, t->tile_columns);
    for (int64_t i = 0; i < count; i++, advance(&at, t->tile_rows, t->tile_columns))
        for (int64_t panel = 0; panel < panels; panel++) {
            int64_t k = (group * job->group + panel) * PANEL, lanes = cs_min(PANEL, t->p.y.c - k);
            const float *sums = products + panel * product_panel + i * PANEL;
            for (int c = 0; c < lanes; c += LANES)
                t->scheme->collect_output(sums + c, job->product_plane, outputs + c);
            if (lanes == PANEL)
                write_outputs(&t->p, outputs, t->scheme->outputs, at, k, TILE_VECTORS, LANES);
            else
                for (int c = 0; c < lanes; c += LANES)
                    write_outputs(&t->p, outputs + c, t->scheme->outputs, at, k + c, 1, lanes - c);
        }
}

static void share_panel(void *data, int64_t panel, int thread) {
    spread_panel(data, panel, filters_in(data, panel));
}

static void share_tiles(void *data, int64_t task, int thread) {
    const forward *job = data;
    int64_t block = 2 * task / job->block;
    spread_block(job, block, 2 * task % job->block, 2, inputs_in(job, block));
}

static void report_block(const forward *job, int64_t block, int thread) {
    const tiling *t = &job->t;
    const grid *y = &t->p.y;
    int64_t side = t->scheme->outputs, end = cs_min((block + 1) * job->block, t->tiles);
    for (int64_t first = block * job->block, run; first < end; first += run) {
        position at = position_of(first, t->tile_rows, t->tile_columns);
        run = cs_min(end - first, t->tile_columns - at.w);
        int64_t count = cs_min(run * side, y->w - at.w * side) * y->c;
        for (int64_t h = at.h * side; h < cs_min((at.h + 1) * side, y->h); h++)
            cs_report_finished(t->p.after.followers,
                               y->data + pixel_offset(y, at.n, h, at.w * side), count, thread);
    }
}

static void block_task(void *data, int64_t block, int thread) {
    const forward *job = data;
    float *inputs = own_operand(job, thread);
    spread_block(job, block, 0, job->block, inputs);
    for (int64_t group = 0; group < job->groups; group++)
        finish_block(job, block, group, inputs, filters_in(job, group * job->group), thread);
    if (job->t.p.after.followers && job->t.p.y.w_stride == job->t.p.y.c)
        report_block(job, block, thread);
}

static void group_task(void *data, int64_t group, int thread) {
    const forward *job = data;
    int is_prepared = job->t.p.stage == RUN_ONLY;
    int64_t first = group * job->group;
    float *filters = is_prepared ? filters_in(job, first) : own_operand(job, thread);
    for (int64_t i = 0; !is_prepared && i < cs_min(job->group, job->t.panels - first); i++)
        spread_panel(job, first + i, filters + i * job->t.area * job->filter_plane);
    for (int64_t block = 0; block < job->blocks; block++)
        finish_block(job, block, group, inputs_in(job, block), filters, thread);
}

void winograd_forward(const conv *problem, cs_arena *arena) {
    forward job = {.t = start_tiling(problem, arena)};
    const tiling *t = &job.t;
    int threads = problem->threads;
    job.shares_filters = t->tiles > problem->y.c;
    job.is_far =
        !job.shares_filters || t->area * problem->x.c * problem->y.c * sizeof(float) > FAR_BYTES;
    /* No sum depends on how tiles and panels are grouped, so that can follow the threads. */
    int64_t blocks = cs_ceil_div(t->tiles, (job.is_far ? 2 : 1) * BLOCK_TILES);
    int64_t groups = cs_ceil_div(t->panels, GROUP_FILTERS / PANEL);
    if (job.shares_filters)
        blocks = cs_round_up(blocks, threads);
    else
        groups = cs_round_up(groups, threads);
    job.block = cs_round_up(cs_ceil_div(t->tiles, blocks), TILE_ROWS);
    job.blocks = cs_ceil_div(t->tiles, job.block);
    job.group = cs_ceil_div(t->panels, groups);
    job.groups = cs_ceil_div(t->panels, job.group);
    job.channels = cs_round_up(problem->x.c, LANES);
    job.filter_plane = plane_of(problem->x.c * PANEL);
    job.input_plane = plane_of(job.block * job.channels);
    job.product_plane = plane_of(job.block * PANEL);
    int64_t bytes = t->area * sizeof(float);
    int64_t own = job.shares_filters ? job.input_plane : 0;
    if (job.shares_filters || problem->stage != PACK_AND_RUN)
        job.filters = take_filters(problem, arena, t->panels * t->area * job.filter_plane);
    else
        own = job.group * job.filter_plane;
    if (!job.shares_filters) job.inputs = cs_take(arena, job.blocks * job.input_plane * bytes);
    job.scratch = cs_take_scratch(arena, threads, (job.group * job.product_plane + own) * bytes);
    if (!arena->memory) return;
    if (problem->stage == PACK_ONLY || (problem->stage == PACK_AND_RUN && job.shares_filters))
        cs_parallel(threads, t->panels, share_panel, &job);
    if (problem->stage == PACK_ONLY) return;
    if (job.shares_filters) {
        cs_parallel(threads, job.blocks, block_task, &job);
    } else {
        cs_parallel(threads, cs_ceil_div(t->tiles, 2), share_tiles, &job);
        cs_parallel(threads, job.groups, group_task, &job);
    }
}

/* The gradient of the filters. A task has some channels and panels of it, over one part of the
 * tiles; the parts are fixed by the shape. */
enum { MOST_CHANNELS = 128, SUMMED_TILES = 64, PART_TILES = 160 };

typedef struct {
    tiling t;
    int is_far;
    int64_t parts, block;
    int64_t channel_block, channel_blocks, panel_block, panel_blocks;
    int64_t input_plane, gradient_plane, sum_plane;
    /* Inputs as [position][tile][channel_block], gradients as [panel][position][tile][PANEL], and
     * then sums as [panel][position][c][PANEL]. */
    cs_scratch scratch;
    float *taps; /* [part][panel][c][tap][PANEL], if there are several parts */
} backward;

INLINE float *taps_of(const backward *job, int64_t part, int64_t panel, int64_t c) {
    const grid *w = &job->t.p.w;
    return job->taps + ((part * job->t.panels + panel) * w->c + c) * w->h * w->w * PANEL;
}

static void backward_task(void *data, int64_t task, int thread) {
    const backward *job = data;
    const tiling *t = &job->t;
    int64_t part = task / (job->channel_blocks * job->panel_blocks);
    int64_t first_channel = task / job->panel_blocks % job->channel_blocks * job->channel_block;
    int64_t channels = cs_min(job->channel_block, t->p.x.c - first_channel);
    int64_t first_panel = task % job->panel_blocks * job->panel_block;
    int64_t panels = cs_min(job->panel_block, t->panels - first_panel);
    int64_t filters = cs_min(panels * PANEL, t->p.y.c - first_panel * PANEL);
    int64_t start = t->tiles * part / job->parts, end = t->tiles * (part + 1) / job->parts;
    int64_t block = even_piece(end - start, job->block, 1);
    planes inputs = {cs_scratch_of(job->scratch, thread), job->input_plane, job->channel_block,
                     PANEL};
    planes gradients = {inputs.data + t->area * job->input_plane, job->gradient_plane, PANEL,
                        t->area * job->gradient_plane};
    float *sums = gradients.data + job->panel_block * gradients.panel_stride,
          taps[MAX_AREA * PANEL];

    for (int64_t first = start; first < end; first += block) {
        int64_t count = cs_min(block, end - first);
        spread_tiles(t, 1, first, count, first_channel, channels, inputs);
        spread_tiles(t, 0, first, count, first_panel * PANEL, filters, gradients);
        upcoming ahead[UPCOMING] = {0};
        ahead[SOONER_PIXELS] = rows_under(t, 1, first + count, count);
        ahead[LATER_PIXELS] = rows_under(t, 0, first + count, count);
        for (int64_t i = 0; i < t->area; i++) {
            const float *a = inputs.data + i * inputs.plane;
            if (job->is_far) ahead[NEXT_A] = (upcoming){a + inputs.plane, a + 2 * inputs.plane};
            const float *b = gradients.data + i * gradients.plane;
            panel_product p = {channels,
                               count,
                               panels,
                               b,
                               sums + i * job->sum_plane,
                               gradients.panel_stride,
                               t->area * job->sum_plane,
                               first > start};
            for (; p.panels > 0; take_next_panels(&p)) {
                if (job->is_far) expect_next_b(ahead, &p, b + gradients.plane);
                multiply_columns(a, inputs.tile_stride, &p, ahead);
            }
        }
    }
    for (int64_t panel = 0; panel < panels; panel++, sums += t->area * job->sum_plane)
        for (int64_t c = 0; c < channels; c++) {
            float *to =
                job->parts > 1 ? taps_of(job, part, first_panel + panel, first_channel + c) : taps;
            for (int lane = 0; lane < PANEL; lane += LANES)
                t->scheme->collect_filter(sums + c * PANEL + lane, job->sum_plane, to + lane);
            if (job->parts == 1)
                scatter_filters(&t->p.w, (first_panel + panel) * PANEL, first_channel + c, taps,
                                PANEL);
        }
}

static void collect_parts(void *data, int64_t panel, int thread) {
    const backward *job = data;
    const grid *w = &job->t.p.w;
    int64_t size = w->c * w->h * w->w * PANEL;
    add_parts(taps_of(job, 0, panel, 0), size, job->parts, job->t.panels * size);
    for (int64_t c = 0; c < w->c; c++)
        scatter_filters(w, panel * PANEL, c, taps_of(job, 0, panel, c), PANEL);
}

void winograd_filter_gradient(const conv *problem, cs_arena *arena) {
    backward job = {.t = start_tiling(problem, arena)};
    const tiling *t = &job.t;
    const grid *w = &problem->w;
    job.channel_block = even_piece(w->c, MOST_CHANNELS, LANES);
    job.channel_blocks = cs_ceil_div(w->c, job.channel_block);
    job.panel_block = even_piece(t->panels, MOST_CHANNELS / PANEL, 1);
    job.panel_blocks = cs_ceil_div(t->panels, job.panel_block);
    job.is_far = job.channel_block * job.panel_block * PANEL > MOST_CHANNELS * MOST_CHANNELS / 2;
    job.block =
        cs_min(t->tiles, job.is_far && t->area == MAX_AREA ? SUMMED_TILES / 2 : SUMMED_TILES);
    /* Each part ends by transforming its sums back, so it needs enough tiles to be worth that. */
    int64_t blocks = job.channel_blocks * job.panel_blocks;
    job.parts = cs_max(1, cs_min(cs_ceil_div(ENOUGH_TASKS, blocks), t->tiles / PART_TILES));
    if (job.parts > 2) job.parts -= job.parts % 2;
    /* No sum depends on how the channels are cut, so that can follow the threads. */
    for (int64_t tasks = job.parts * blocks;
         tasks < problem->threads && job.channel_block >= 2 * LANES; tasks = job.parts * blocks) {
        job.channel_block = cs_round_up(job.channel_block / 2, LANES);
        job.channel_blocks = cs_ceil_div(w->c, job.channel_block);
        blocks = job.channel_blocks * job.panel_blocks;
    }
    job.input_plane = plane_of(job.block * job.channel_block);
    job.gradient_plane = plane_of(job.block * PANEL);
    job.sum_plane = plane_of(job.channel_block * PANEL);
    int64_t floats = job.input_plane + job.panel_block * (job.gradient_plane + job.sum_plane);
    job.scratch = cs_take_scratch(arena, cs_min(problem->threads, job.parts * blocks),
                                  floats * t->area * sizeof(float));
    if (job.parts > 1)
        job.taps =
            cs_take(arena, job.parts * t->panels * w->c * w->h * w->w * PANEL * sizeof(float));
    if (!arena->memory) return;
    cs_parallel(problem->threads, job.parts * blocks, backward_task, &job);
    if (job.parts > 1) cs_parallel(problem->threads, t->panels, collect_parts, &job);
}
