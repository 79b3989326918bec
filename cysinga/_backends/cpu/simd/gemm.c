/* Cutting a matrix product into tasks, and those into pieces that suit the caches.
 *
 * A slab is a few blocks of the depth. A group of b's panels, one slab deep, stays in the second
 * cache while strips of a pass over it, each from the first. An operand that several tasks need is
 * packed once, beforehand. A task packs any other just before use, having fetched it meanwhile. */
#include "gemm.h"

enum { TASK_PRODUCTS = 1 << 17, TASKS_PER_THREAD = 2, WIDE_SHARE = 192 };
enum { MOST_ROWS = 20 * BAND, MOST_SHARED = 1 << 24, MOST_SLAB_BLOCKS = 4 };
/* A deep product with few results is summed in parts, which the threads share out. */
enum { FEW_RESULTS = 3 << 15, PART_DEPTH = 1024, MOST_PARTS = 32, PARTS_ELEMENTS = 1 << 20 };
enum { MOST_SHARE = 96 }; /* fetches that one tile makes for an operand */

/* Bands of a or panels of b, from those with this first element, and from this block on. */
typedef struct {
    float *data;
    int64_t stride, first, first_block;
} packing;

typedef struct {
    product p;
    const tile_table *tiles;
    int64_t depth, blocks, slab, parts, batch; /* `depth` is that of a block */
    int64_t width, band_size, panel_steps;     /* the last two for one block */
    int64_t rows, columns, group;              /* of a task; and its columns that go together */
    int64_t row_tasks, column_tasks, pieces, pieces_per_task;
    int packs_a, shares_a, shares_b, fetches, reports;
    packing a, b;
    float *sums; /* [part][m][n], if sums cannot wait in c */
    cs_scratch scratch;
    int64_t own_a, own_b; /* where they start in the scratch */
} job;

INLINE patch patch_of(const job *work, int64_t first, int64_t count, int64_t block) {
    int64_t top = block * work->depth;
    return (patch){first, count, top, cs_min(work->depth, work->p.k - top)};
}

INLINE float *band_at(const job *work, const packing *a, int64_t top, int64_t block) {
    return a->data + (top - a->first) / BAND * a->stride +
           (block - a->first_block) * work->band_size;
}

/* The start of a panel's block, given that of the panel. */
INLINE int64_t block_offset(const job *work, const packing *b, int64_t columns, int64_t block) {
    return (block - b->first_block) * work->panel_steps * cs_round_up(columns, LANES);
}

INLINE float *panel_at(const job *work, const packing *b, int64_t left) {
    return b->data + (left - b->first) / work->width * b->stride;
}

static void pack_one_panel(const job *work, const operand *b, const packing *to, int64_t left,
                           int64_t block, float *scratch) {
    int64_t columns = cs_min(work->width, work->p.n - left);
    pack_panel(panel_at(work, to, left) + block_offset(work, to, columns, block), b,
               patch_of(work, left, columns, block), work->p.int16, scratch);
}

/* The tasks follow the operand through memory. */
INLINE void split_index(const job *work, const operand *x, int64_t task, int64_t count,
                        int64_t *outer, int64_t *block) {
    if (is_depth_major(x))
        *outer = task % count, *block = task / count;
    else
        *outer = task / work->blocks, *block = task % work->blocks;
}

INLINE int64_t shared_bands(const job *work) {
    return work->shares_a ? cs_ceil_div(work->p.m, BAND) : 0;
}

INLINE int64_t shared_panels(const job *work) {
    return work->shares_b && !work->p.b_is_packed ? cs_ceil_div(work->p.n, work->width) : 0;
}

static void pack_shared(void *data, int64_t task, int thread) {
    const job *work = data;
    const product *p = &work->p;
    float *scratch = cs_scratch_of(work->scratch, thread);
    int64_t of_a = shared_bands(work) * work->blocks, outer, block;
    if (task < of_a) {
        split_index(work, &p->a, task, shared_bands(work), &outer, &block);
        patch part = patch_of(work, outer * BAND, cs_min(BAND, p->m - outer * BAND), block);
        pack_band(band_at(work, &work->a, part.first, block), &p->a, part, p->int16, scratch);
    } else {
        split_index(work, &p->b, task - of_a, shared_panels(work), &outer, &block);
        pack_one_panel(work, &p->b, &work->b, outer * work->width, block, scratch);
    }
}

static void run_shared_packing(job *work) {
    int64_t elements = (shared_bands(work) * BAND + shared_panels(work) * work->width) * work->p.k;
    cs_parallel(elements > TASK_ELEMENTS ? work->p.threads : 1,
                (shared_bands(work) + shared_panels(work)) * work->blocks, pack_shared, work);
}

/* Where a task is: a piece of c, and within that a slab and a group of columns. */
typedef struct {
    int64_t number, matrix, part, top, bottom, left, right, first_block, end_block;
    int64_t block, slab_end, group_left, group_right;
    operand a, b;
    int64_t c_offset;
} piece;

static int64_t matrix_offset(const cs_view *view, int64_t index) {
    int64_t offset = 0;
    for (int i = view->ndim - 3; index && i >= 0; index /= view->shape[i--])
        offset += index % view->shape[i] * view->strides[i];
    return offset;
}

INLINE void set_ends(const job *work, piece *at) {
    at->slab_end = cs_min(at->block + work->slab, at->end_block);
    at->group_right = cs_min(at->group_left + work->group, at->right);
}

static piece piece_at(const job *work, int64_t number) {
    const product *p = &work->p;
    if (number == work->pieces) return (piece){number};
    int64_t index = number / (work->row_tasks * work->column_tasks);
    piece at = {number, index, index % work->parts, .a = p->a, .b = p->b};
    at.top = number / work->column_tasks % work->row_tasks * work->rows;
    at.left = at.group_left = number % work->column_tasks * work->columns;
    at.bottom = cs_min(at.top + work->rows, p->m), at.right = cs_min(at.left + work->columns, p->n);
    at.first_block = at.block = work->blocks * at.part / work->parts;
    at.end_block = work->blocks * (at.part + 1) / work->parts;
    if (work->batch > 1) {
        at.c_offset = matrix_offset(p->batches, index);
        at.a.data += matrix_offset(p->batches + 1, index);
        at.b.data += matrix_offset(p->batches + 2, index);
    }
    set_ends(work, &at);
    return at;
}

/* After a piece's last group comes the next piece, which this thread will probably take. */
static piece following(const job *work, piece at) {
    if ((at.group_left = at.group_right) == at.right) {
        at.group_left = at.left, at.block = at.slab_end;
        if (at.block == at.end_block) return piece_at(work, at.number + 1);
    }
    set_ends(work, &at);
    return at;
}

/* Memory that will be wanted soon: `count` runs of `length`, of which each tile takes a share. */
typedef struct {
    const float *run;
    int64_t count, length, stride, share, at;
} forecast;

INLINE forecast spread_over(forecast soon, int64_t tiles) {
    if (soon.stride <= soon.length) soon.length += (soon.count - 1) * soon.stride, soon.count = 1;
    soon.share =
        cs_min(MOST_SHARE, cs_ceil_div(soon.count * cs_ceil_div(soon.length, WIDEST), tiles));
    return soon;
}

/* For nested axes it is only a guess. */
static forecast source_forecast(const job *work, const operand *x, int64_t first, int64_t count,
                                const piece *at) {
    int64_t top = at->block * work->depth;
    int64_t depth = cs_min(at->slab_end * work->depth, work->p.k) - top;
    const float *start = x->data + offset_at(&x->outer, first) + offset_at(&x->depth, top);
    return is_depth_major(x)
               ? (forecast){start, depth, cs_min(count, x->outer.inner), x->depth.stride}
               : (forecast){start, count, cs_min(depth, x->depth.inner), x->outer.stride};
}

static forecast b_forecast(const job *work, const piece *at) {
    int64_t columns = at->group_right - at->group_left, blocks = at->slab_end - at->block;
    if (!work->shares_b) return source_forecast(work, &at->b, at->group_left, columns, at);
    return (forecast){panel_at(work, &work->b, at->group_left) +
                          block_offset(work, &work->b, work->width, at->block),
                      cs_ceil_div(columns, work->width), blocks * work->panel_steps * work->width,
                      work->b.stride};
}

static forecast a_forecast(const job *work, const piece *at, int64_t top, const packing *a) {
    int64_t rows = cs_min(BAND, at->bottom - top);
    if (!work->shares_a && (!work->packs_a || at->group_left == at->left))
        return source_forecast(work, &at->a, top, rows, at);
    return (forecast){band_at(work, a, top, at->block), 1,
                      (at->slab_end - at->block) * work->band_size};
}

INLINE const float **take_share(const float **to, forecast *soon) {
    forecast own = *soon;
    for (int64_t left = own.share; left && own.count > 0; left--) {
        *to++ = own.run + own.at;
        if ((own.at += WIDEST) >= own.length) own.at = 0, own.run += own.stride, own.count--;
    }
    soon->run = own.run, soon->at = own.at, soon->count = own.count;
    return to;
}

static const int64_t SAME_ROW[TILE_ROWS];
static const int64_t BUFFER_ROWS[TILE_ROWS] = {0,          WIDEST,     2 * WIDEST,
                                               3 * WIDEST, 4 * WIDEST, 5 * WIDEST};

enum { NEXT_B, NEXT_A, NEXT_C, FORECASTS = NEXT_C + MOST_ALONGSIDE };

/* A band of rows on its way through a slab. Its tables go on to a whole tile. */
typedef struct {
    const job *work;
    const piece *at;
    const packing *b;
    const float *a, *start; /* the bias, or where earlier slabs left their sums */
    const int64_t *a_places;
    float *c;
    int64_t a_rows[BAND + TILE_ROWS], sum_rows[BAND + TILE_ROWS], c_rows[BAND + TILE_ROWS];
    int is_first, forecasts;
    const epilogue *after;
    forecast soon[FORECASTS];
    int64_t pace;
} band;

/* Sets where the strip's operands are in block `n` of the slab. */
INLINE void find_strip(tile_job *tile, int64_t *strip_rows, const band *on, int64_t row,
                       int64_t rows, int64_t n) {
    const job *work = on->work;
    patch part = patch_of(work, 0, 0, on->at->block + n);
    tile->steps = steps_in(part.depth, work->p.int16);
    if (work->packs_a) {
        int by_depth = is_depth_major(&work->p.a);
        int64_t pitch = by_depth ? tile->steps : band_pitch(tile->steps);
        tile->a_roots = on->a + n * work->band_size + row;
        tile->a = on->a + n * work->band_size + BAND + row * pitch;
        UNROLLED_FOR (int i = 0; i < TILE_ROWS; i++)
            strip_rows[i] = i < rows ? i * (by_depth ? 1 : pitch) : 0;
        tile->a_rows = strip_rows, tile->a_stride = by_depth ? TILE_ROWS : 1;
    } else {
        tile->a_stride = on->a_places ? 0 : work->p.a.depth.stride;
        tile->a = on->a + part.top * tile->a_stride, tile->a_rows = on->a_rows + row;
        tile->a_places = on->a_places ? on->a_places + n * work->depth : NULL;
    }
}

/* There is a job for each block of the slab. Between them the sums wait in a buffer, since the
 * epilogue's tensors may be c's own memory. */
static void multiply_band(band *on, int64_t rows) {
    const job *work = on->work;
    const piece *at = on->at;
    const float *first_panel = panel_at(work, on->b, at->group_left);
    const int64_t last = at->slab_end - at->block - 1, right = at->group_right, width = work->width;
    const int is_in_strips = work->packs_a && is_depth_major(&work->p.a);
    _Alignas(64) float buffer[TILE_ROWS * WIDEST];
    const float *fetches[FORECASTS * MOST_SHARE];
    tile_job tiles[MOST_SLAB_BLOCKS];
    int64_t strip_rows[MOST_SLAB_BLOCKS][TILE_ROWS];
    for (int64_t n = 0; n <= last; n++) {
        tiles[n].start_rows = tiles[n].c_rows = BUFFER_ROWS;
        tiles[n].after = n == last ? on->after : NULL, tiles[n].pace = on->pace;
    }
    for (int64_t row = 0, height; row < rows; row += height) {
        height = cs_min(is_in_strips ? TILE_ROWS : rows_to_take(rows - row), rows - row);
        for (int64_t n = 0; n <= last; n++) {
            tiles[n].rows = n == last ? height : TILE_ROWS;
            find_strip(tiles + n, strip_rows[n], on, row, height, n);
        }
        tiles[0].start_rows = on->is_first ? SAME_ROW : on->sum_rows + row;
        tiles[last].c_rows = on->c_rows + row;
        const float *panel = first_panel;
        for (int64_t left = at->group_left; left < right; left += width, panel += on->b->stride) {
            int64_t columns = cs_min(width, right - left), more = (uint64_t)(columns - 1) / LANES;
            tile_function *multiply = (*work->tiles)[height > FEWER_ROWS][more];
            const float *b = panel + block_offset(work, on->b, columns, at->block);
            const float **soon = fetches, **end = fetches;
            for (int n = 0; n < on->forecasts; n++) end = take_share(end, on->soon + n);
            for (int64_t n = 0; n <= last; n++, b += work->panel_steps * (more + 1) * LANES) {
                tile_job *tile = tiles + n;
                tile->start = n ? buffer : on->start ? on->start + left : NULL;
                tile->c = n == last ? on->c : buffer, tile->left = n == last ? left : 0;
                tile->b = b, tile->last_lanes = columns - more * LANES;
                tile->soon = soon, tile->end = end;
                multiply(tile);
                soon = tile->soon;
            }
            for (; soon < end; soon++) fetch(*soon, WIDEST);
        }
    }
}

/* Rows past the end repeat the first. */
INLINE void list_rows(int64_t *to, const axis *along, int64_t top, int64_t count, int64_t start) {
    list_offsets(to, along, top, count);
    for (int64_t i = 0; start && i < count; i++) to[i] += start;
    for (int64_t i = 0; i < TILE_ROWS; i++) to[count + i] = to[0];
}

/* What the band at `top` of a piece will need, apart from b. */
static void expect_band(band *on, const piece *at, int64_t top, const packing *a, int64_t tiles) {
    const job *work = on->work;
    const product *p = &work->p;
    const float *tensors[MOST_ALONGSIDE];
    int is_last = at->slab_end == at->end_block && work->parts == 1;
    epilogue after = is_last ? p->after : (epilogue){0};
    if (!work->reports) after.followers = NULL;
    int count = work->sums && !is_last ? 0 : list_alongside(tensors, &after, p->c);
    int64_t corner = at->c_offset + offset_at(&p->c_rows, top) + at->group_left;
    on->soon[NEXT_A] = spread_over(a_forecast(work, at, top, a), tiles);
    for (int n = 0; n < count; n++)
        on->soon[NEXT_C + n] =
            spread_over((forecast){tensors[n] + corner, cs_min(BAND, at->bottom - top),
                                   at->group_right - at->group_left, p->c_rows.stride},
                        tiles);
    on->forecasts = NEXT_C + count;
    int64_t addresses = 0, blocks = on->at->slab_end - on->at->block;
    int64_t turns = cs_max(1, blocks * steps_in(work->depth, p->int16) / UNROLLED);
    for (int n = 0; n < on->forecasts; n++) addresses += on->soon[n].share;
    on->pace = addresses * cs_ceil_div(WIDEST, LINE) <= turns ? 0 : cs_ceil_div(addresses, turns);
}

static void multiply_group(const job *work, const piece *at, const piece *next, int thread) {
    const product *p = &work->p;
    float *scratch = cs_scratch_of(work->scratch, thread);
    packing a = work->a, b = work->b;
    if (!work->shares_a) a = (packing){scratch + work->own_a, a.stride, at->top, at->block};
    if (!work->shares_b) {
        b = (packing){scratch + work->own_b, b.stride, at->group_left, at->block};
        for (int64_t block = at->block; block < at->slab_end; block++)
            for (int64_t left = at->group_left; left < at->group_right; left += work->width)
                pack_one_panel(work, &at->b, &b, left, block, scratch);
    }
    int is_last = at->slab_end == at->end_block && work->parts == 1;
    float *sums = work->sums ? work->sums : p->c;
    band on;
    on.work = work, on.at = at, on.b = &b, on.a = at->a.data, on.a_places = NULL;
    on.is_first = at->block == at->first_block;
    on.start = !on.is_first ? sums : at->part ? NULL : p->bias, on.c = is_last ? p->c : sums;
    on.after = is_last && has_work(&p->after) ? &p->after : NULL;
    on.soon[NEXT_B] = (forecast){0};

    int64_t places[MOST_SLAB_BLOCKS * BLOCK_DEPTH], top = at->block * work->depth;
    if (!work->packs_a && p->a.depth.inner < p->k) {
        list_offsets(places, &p->a.depth, top, cs_min(at->slab_end * work->depth, p->k) - top);
        on.a_places = places;
    }
    int64_t panels = cs_ceil_div(at->group_right - at->group_left, work->width);
    int has_next = work->fetches && next->number < work->pieces;
    if (has_next &&
        (!work->shares_b || next->block != at->block || next->group_left != at->group_left))
        on.soon[NEXT_B] = spread_over(b_forecast(work, next),
                                      panels * cs_ceil_div(at->bottom - at->top, TILE_ROWS));
    const axis sum_rows = work->sums ? plain_axis(p->n) : p->c_rows;
    int64_t sums_start = work->sums ? at->matrix * p->m * p->n : at->c_offset;
    for (top = at->top; top < at->bottom; top += BAND) {
        int64_t rows = cs_min(BAND, at->bottom - top),
                tiles = panels * cs_ceil_div(rows, TILE_ROWS);
        if (work->packs_a)
            on.a = band_at(work, &a, top, at->block);
        else
            list_rows(on.a_rows, &p->a.outer, top, rows, 0);
        if (work->packs_a && !work->shares_a && at->group_left == at->left)
            for (int64_t block = at->block; block < at->slab_end; block++)
                pack_band(band_at(work, &a, top, block), &at->a, patch_of(work, top, rows, block),
                          p->int16, scratch);
        if (!on.is_first) list_rows(on.sum_rows, &sum_rows, top, rows, sums_start);
        list_rows(on.c_rows, is_last ? &p->c_rows : &sum_rows, top, rows,
                  is_last ? at->c_offset : sums_start);
        on.forecasts = on.pace = 0;
        if (work->fetches && top + BAND < at->bottom)
            expect_band(&on, at, top + BAND, &a, tiles);
        else if (has_next)
            expect_band(&on, next, next->top, &a, tiles);
        multiply_band(&on, rows);
        if (work->reports && is_last && at->group_right == p->n)
            cs_report_finished(p->after.followers, p->c + on.c_rows[0], rows * p->n, thread);
    }
}

static void multiply_pieces(void *data, int64_t task, int thread) {
    const job *work = data;
    int64_t end = cs_min((task + 1) * work->pieces_per_task, work->pieces);
    for (piece at = piece_at(work, task * work->pieces_per_task), next; at.number < end;
         at = next) {
        next = following(work, at);
        multiply_group(work, &at, &next, thread);
    }
}

static void add_up_band(void *data, int64_t task, int thread) {
    const job *work = data;
    const product *p = &work->p;
    for (int64_t row = task * TILE_ROWS; row < cs_min((task + 1) * TILE_ROWS, p->m); row++) {
        int64_t offset = offset_at(&p->c_rows, row);
        for (int64_t j = 0; j < p->n; j += LANES) {
            const float *part = work->sums + row * p->n + j;
            vec sum = load_first(part, p->n - j);
            for (int64_t n = 1; n < work->parts; n++)
                sum += load_first(part + n * p->m * p->n, p->n - j);
            finish(&p->after, p->c, offset + j, sum, p->n - j);
        }
    }
}

static job with_blocks(const product *p) {
    job work = {*p, .depth = even_piece(p->k, p->int16 ? INT16_DEPTH : BLOCK_DEPTH, 32),
                .width = panel_width(p->n)};
    work.depth = cs_min(work.depth, p->k), work.blocks = cs_ceil_div(p->k, work.depth);
    int64_t steps = steps_in(work.depth, p->int16);
    work.band_size = BAND * (1 + band_pitch(steps)) + 2 * LANES,
    work.panel_steps = steps + p->int16;
    work.b.stride = (p->int16 ? work.blocks * work.panel_steps : p->k) * work.width;
    return work;
}

static int64_t parts_for(const job *work) {
    const product *p = &work->p;
    if (work->batch > 1 || p->m * p->n > FEW_RESULTS) return 1;
    int64_t deep = p->m <= BAND && p->n <= 8 * WIDEST ? work->blocks : p->k / PART_DEPTH;
    int64_t most = cs_min(cs_min(MOST_PARTS, deep), PARTS_ELEMENTS / (p->m * p->n));
    int64_t parts = 1;
    while (2 * parts <= most) parts *= 2;
    return parts;
}

/* No sum depends on any of this. */
static void cut_tasks(job *work) {
    product *p = &work->p;
    if (work->batch * work->blocks == 1 && p->m <= BAND && p->n <= WIDEST &&
        p->m * p->n * p->k < 2 * TASK_PRODUCTS) { /* too small to be worth the divisions below */
        work->slab = work->row_tasks = work->column_tasks = work->pieces = work->pieces_per_task =
            1;
        work->rows = BAND, work->columns = work->group = work->width;
        work->shares_b = p->b_is_packed, p->threads = 1;
        return;
    }
    int64_t step_bytes = work->panel_steps * sizeof(float), matrices = work->batch * work->parts;
    int64_t slab = cs_min(MOST_SLAB_BLOCKS, cs_cpu.first_cache / 5 / (TILE_ROWS * step_bytes));
    work->slab = even_piece(cs_ceil_div(work->blocks, work->parts), slab, 1);
    int64_t held = cs_cpu.second_cache / 2 / (work->slab * step_bytes); /* rows, or columns */
    int64_t panels = cs_ceil_div(p->n, work->width), group = cs_max(1, held * 3 / 4 / work->width);
    if (p->m <= 2 * BAND) group = 1; /* there is little else to do while b is on its way */

    double products = (double)p->m * cs_max(p->n, LANES) * p->k * work->batch;
    if (products < 2 * TASK_PRODUCTS) p->threads = 1;
    int64_t threads = p->threads, down = 1, across = 1;
    int64_t wanted = products / TASK_PRODUCTS < TASKS_PER_THREAD * threads || threads == 1
                         ? threads
                         : TASKS_PER_THREAD * threads;
    /* Threads that each have a wide enough share do better to pack for themselves, into their
     * cache. */
    int may_share = matrices == 1 && (p->int16 || cs_max(p->m, p->n) < WIDE_SHARE * threads) &&
                    cs_min(p->m, p->n) * p->k <= MOST_SHARED && threads > 1;
    if (!may_share) wanted = cs_ceil_div(threads, matrices);
    if (p->m >= p->n) {
        down = cs_max(cs_min(wanted, p->m / BAND),
                      may_share ? cs_ceil_div(p->m, cs_max(held, BAND)) : 1);
        down = may_share && (down > 1 || panels % threads) ? cs_round_up(down, threads) : down;
        across = down < threads ? cs_ceil_div(cs_min(wanted, threads), down) : 1;
    } else {
        across = cs_min(panels, cs_max(wanted, may_share ? cs_ceil_div(panels, group) : 1));
        across = cs_ceil_div(panels, panels / across);
        if (across < 4 * threads && across % cs_min(wanted, threads))
            down = cs_min(wanted, threads);
    }
    if (!may_share) down *= cs_ceil_div(p->m, down * MOST_ROWS);
    work->columns = cs_ceil_div(panels, across) * work->width;
    work->column_tasks = cs_ceil_div(p->n, work->columns);
    work->group = even_piece(work->columns, group * work->width, work->width);
    work->shares_a = may_share && work->packs_a && work->column_tasks > 1;
    work->rows = cs_round_up(cs_ceil_div(p->m, down), work->shares_a ? BAND : TILE_ROWS);
    work->row_tasks = cs_ceil_div(p->m, work->rows);
    work->shares_b = p->b_is_packed || (may_share && work->row_tasks > 1);
    work->pieces = matrices * work->row_tasks * work->column_tasks;
    work->pieces_per_task = (int64_t)(TASK_PRODUCTS * work->pieces / products / 2) + 1;
    work->fetches = p->b_is_packed ||
                    (p->m * p->n + (p->m + p->n) * p->k) * work->batch * (int64_t)sizeof(float) >
                        cs_cpu.second_cache / 2;
}

INLINE int64_t packed_b_size(const job *work) {
    return cs_ceil_div(work->p.n, work->width) * work->b.stride;
}

void gemm(const product *p, cs_arena *arena) {
    job work = with_blocks(p);
    work.batch = p->batches ? cs_size(p->batches) / (p->m * p->n) : 1;
    work.parts = parts_for(&work);
    /* A strip of a depth-major a uses little of each cache line that it touches. That matters if it
     * is read again and again, or if the lines crowd into a few sets of the cache. */
    int64_t apart = p->a.depth.stride;
    work.packs_a = p->int16 || (is_depth_major(&p->a) && apart > 4 * LINE &&
                                p->n > (apart % (32 * LINE) ? WIDEST : LANES));
    work.tiles = tiles_for(p->int16, !work.packs_a && p->a.depth.inner < p->k);
    cut_tasks(&work);
    work.reports = p->after.followers && work.column_tasks == 1 && p->c_rows.inner >= p->m &&
                   p->c_rows.stride == p->n; /* followers take whole rows */

    int64_t scratch = packing_scratch(work.depth);
    if (work.shares_a) {
        work.a.stride = work.blocks * work.band_size;
        work.a.data = cs_take(arena, shared_bands(&work) * work.a.stride * sizeof(float));
    } else if (work.packs_a) { /* with one group, no band is needed twice */
        int64_t size = work.slab * work.band_size;
        work.a.stride = work.group < work.columns ? size : 0, work.own_a = scratch;
        scratch += size + (cs_ceil_div(work.rows, BAND) - 1) * work.a.stride;
    }
    if (p->b_is_packed) {
        work.b.data = (float *)p->b.data;
    } else if (work.shares_b) {
        work.b.data = cs_take(arena, packed_b_size(&work) * sizeof(float));
    } else {
        work.b.stride = work.slab * work.panel_steps * work.width, work.own_b = scratch;
        scratch += work.group / work.width * work.b.stride;
    }
    /* The epilogue's tensors may be c's own memory. */
    if (work.parts > 1 || (work.blocks > work.slab && (p->after.addend || p->after.mask)))
        work.sums = cs_take(arena, work.parts * work.batch * p->m * p->n * sizeof(float));
    work.scratch = cs_take_scratch(arena, work.p.threads, scratch * sizeof(float));
    if (!arena->memory) return;
    run_shared_packing(&work);
    cs_parallel(work.p.threads, cs_ceil_div(work.pieces, work.pieces_per_task), multiply_pieces,
                &work);
    if (work.parts > 1)
        cs_parallel(work.parts * p->m * p->n > TASK_ELEMENTS ? p->threads : 1,
                    cs_ceil_div(p->m, TILE_ROWS), add_up_band, &work);
}

int64_t gemm_pack_b(const product *p, float *to, cs_arena *arena) {
    job work = with_blocks(p);
    work.shares_b = 1, work.b.data = to;
    work.scratch = cs_take_scratch(arena, p->threads, packing_scratch(work.depth) * sizeof(float));
    if (to && arena->memory) run_shared_packing(&work);
    return packed_b_size(&work);
}
