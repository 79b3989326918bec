/* float32 matrix products, in which the bias and the epilogue cost no extra pass.
 *
 * A block of b is packed and stays in the second cache. Strips of a pass over it in place, each
 * from the first cache, while the next is fetched. Only a transposed a is packed too. */
#include "panels.h"

enum { MOST_COLUMNS = 256, TASK_PRODUCTS = 1 << 17 };
enum { STRIP_WIDTH = 8, STRIPS = 8 };          /* of a transposed a, packed together */
enum { SMALL_PRODUCTS = 1 << 26, THIN = 128 }; /* past both, BLAS wins back what a call costs */
enum { C, A, B, BIAS, EPILOGUE, PREPARED = EPILOGUE + 2 };

typedef struct {
    const cs_view *views;
    int64_t m, n, k, batch;
    int64_t depth, columns, rows; /* of a block */
    int64_t column_blocks, row_blocks, blocks_per_task;
    const float *bias, *prepared;
    epilogue after;
    cs_scratch scratch;
} job;

INLINE int64_t block_depth(int64_t k) { return even_piece(k, PANEL_DEPTH, 8); }

/* Whether BLAS may have wider or better-used vectors than this variant. */
static int blas_may_be_quicker(void) {
#if defined(__AVX2__)
    return CS_VECTOR_BYTES < 64 && __builtin_cpu_supports("avx512f");
#else
    return 1;
#endif
}

/* Of `pieces`, how many to lay across so that they are about square. Packing favours more. */
static int64_t pieces_across(int64_t pieces, int64_t m, int64_t n) {
    int64_t best = 1;
    for (int64_t across = 2; across <= cs_min(pieces, cs_ceil_div(n, 2 * PANEL)); across++)
        if (pieces % across == 0 &&
            m * across / pieces + 2 * n / across <= m * best / pieces + 2 * n / best)
            best = across;
    return best;
}

static int64_t lay_out(job *product, const cs_launch *launch) {
    const cs_view *c = &launch->views[C];
    int64_t m = c->shape[c->ndim - 2], n = c->shape[c->ndim - 1], k = c[A].shape[c->ndim - 1];
    if (m <= 1 || n <= 1) return CS_DECLINE;
    if ((double)m * n * k > SMALL_PRODUCTS && cs_min(m, n) > THIN && blas_may_be_quicker())
        return CS_DECLINE;
    *product = (job){launch->views,
                     m,
                     n,
                     k,
                     cs_size(c) / (m * n),
                     block_depth(k),
                     .bias = (const float *)c[BIAS].data,
                     .prepared = launch->operands > PREPARED ? (float *)c[PREPARED].data : NULL,
                     .after = epilogue_of(launch, EPILOGUE)};
    /* No sum depends on how the rows and columns are cut, so that can follow the threads. */
    int64_t pieces =
        cs_max(1, cs_min(m * n * k / TASK_PRODUCTS, cs_ceil_div(launch->threads, product->batch)));
    int64_t across = pieces_across(pieces, m, n), down = pieces / across;
    across = cs_round_up(cs_ceil_div(n, MOST_COLUMNS), across);
    product->columns = cs_round_up(cs_ceil_div(n, across), PANEL);
    product->column_blocks = cs_ceil_div(n, product->columns);
    product->rows = cs_round_up(cs_ceil_div(m, down), TILE_ROWS);
    product->row_blocks = cs_ceil_div(m, product->rows);
    product->blocks_per_task = cs_ceil_div(TASK_PRODUCTS, product->rows * product->columns * k);
    int64_t scratch =
        product->depth * product->columns + STRIPS * (product->depth * STRIP_WIDTH + LINE);
    cs_arena arena = {launch->workspace};
    product->scratch = cs_take_scratch(&arena, launch->threads, scratch * sizeof(float));
    return arena.used;
}

/* Where the sums of a strip start from and go to. */
typedef struct {
    float *c;
    int64_t offset, stride, rows, columns;
    const float *bias;
    int is_first, is_last; /* among the blocks of the depth */
    epilogue after;
} target;

/* The last few columns go through a tile of their own, since c has no space for a whole panel. */
static void multiply_edge(const target *to, int64_t left, origin start, const matrix *a,
                          const float *panel, int64_t depth) {
    float sums[TILE_ROWS * PANEL];
    int64_t columns = to->columns - left;
    for (int64_t i = 0; i < to->rows; i++)
        copy_panel_row(sums + i * PANEL, start.data + i * start.stride, columns);
    if (columns <= LANES)
        narrow_tile(sums, PANEL, (origin){sums, PANEL}, a, to->rows, panel, depth);
    else
        multiply_tile(sums, PANEL, (origin){sums, PANEL}, a, to->rows, panel, depth);
    for (int64_t i = 0; i < to->rows; i++)
        for (int64_t j = 0; j < columns; j += LANES)
            store_first(to->c + to->offset + i * to->stride + left + j, load(sums + i * PANEL + j),
                        columns - j);
}

static void finish_rows(const target to) {
    for (int64_t i = 0, offset = to.offset; i < to.rows; i++, offset += to.stride)
        for (int64_t j = 0; j < to.columns; j += LANES)
            finish(&to.after, to.c, offset + j, load_first(to.c + offset + j, to.columns - j),
                   to.columns - j);
}

/* Memory that will be wanted soon: `count` runs of `length`, of which each tile fetches `share`
 * lines. */
typedef struct {
    const float *run;
    int64_t count, length, stride, share, at;
} forecast;

INLINE forecast forecast_of(matrix a, int64_t rows, int64_t columns, int64_t tiles) {
    forecast soon = a.across == 1 ? (forecast){a.data, rows, columns, a.down}
                                  : (forecast){a.data, columns, rows, a.across};
    soon.share = cs_min(32, cs_ceil_div(soon.count * cs_ceil_div(soon.length, LINE), tiles));
    return soon;
}

INLINE void fetch_share(forecast *soon) {
    for (int64_t left = soon->share; left && soon->count > 0; left--) {
        __builtin_prefetch(soon->run + soon->at, 0, 2);
        if ((soon->at += LINE) >= soon->length)
            soon->at = 0, soon->run += soon->stride, soon->count--;
    }
}

static void multiply_rows(matrix a, const float *packed, int64_t depth, const target *to,
                          forecast *next_a, forecast *next_b) {
    const epilogue *after = &to->after;
    const float *other = !to->is_last ? NULL : after->addend ? after->addend : after->mask;
    for (int64_t left = 0; left < to->columns; left += PANEL, packed += depth * PANEL) {
        float *c = to->c + to->offset + left;
        fetch_share(next_a), fetch_share(next_b);
        UNROLLED_FOR (int i = 0; i < TILE_ROWS; i++) {
            __builtin_prefetch(c + i * to->stride + PANEL - 1);
            if (other) __builtin_prefetch(other + (c - to->c) + i * to->stride + PANEL - 1);
        }
        origin start = {to->bias ? to->bias + left : NO_SUMS};
        if (!to->is_first) start = (origin){c, to->stride};
        if (left + PANEL <= to->columns)
            multiply_tile(c, to->stride, start, &a, to->rows, packed, depth);
        else
            multiply_edge(to, left, start, &a, packed, depth);
    }
    if (other || (to->is_last && after->relu)) finish_rows(*to);
}

/* to[strip][depth][STRIP_WIDTH], from a column-major `a`. */
static void pack_strips(float *to, int64_t to_stride, matrix a, int64_t rows, int64_t depth) {
    for (int64_t p = 0; p < depth; p++, to += STRIP_WIDTH) {
        const float *from = a.data + p * a.across;
        int64_t row = 0;
        float *strip = to;
        for (; row + TILE_ROWS <= rows; row += TILE_ROWS, strip += to_stride)
            memcpy(strip, from + row, TILE_ROWS * sizeof(float));
        for (int64_t i = 0; row + i < rows; i++) strip[i] = from[row + i];
    }
}

/* One block of the depth, from the top of a block of c to its bottom. */
static void multiply_down(matrix a, int64_t rows, const float *packed, int64_t depth, target to,
                          float *strips, forecast next_b) {
    int packs = a.down == 1 && a.across > 4 * LANES && to.columns > PANEL;
    int64_t most = packs ? STRIPS * TILE_ROWS : TILE_ROWS, panels = cs_ceil_div(to.columns, PANEL);
    int64_t strip_stride = depth * STRIP_WIDTH + LINE;
    for (int64_t top = 0, height; top < rows; top += height) {
        height = packs ? cs_min(most, rows - top) : tile_height(rows - top);
        matrix part = from_corner(a, top, 0);
        forecast next_a =
            forecast_of(from_corner(part, height, 0), cs_min(most, rows - top - height), depth,
                        panels * most / TILE_ROWS);
        if (packs) pack_strips(strips, strip_stride, part, height, depth);
        for (int64_t row = 0; row < height; row += TILE_ROWS, to.offset += to.rows * to.stride) {
            to.rows = cs_min(TILE_ROWS, height - row);
            if (packs) part = (matrix){strips + row / TILE_ROWS * strip_stride, 1, STRIP_WIDTH};
            multiply_rows(part, packed, depth, &to, &next_a, &next_b);
        }
    }
}

/* Prepared, b is [block of the depth][panel][depth][PANEL]. */
INLINE int64_t prepared_offset(int64_t n, int64_t p, int64_t depth, int64_t left) {
    return p * cs_round_up(n, PANEL) + left * depth;
}

static void multiply_block(const job *product, int64_t block, float *scratch) {
    int64_t index = block / (product->row_blocks * product->column_blocks);
    int64_t top = block / product->column_blocks % product->row_blocks * product->rows;
    int64_t left = block % product->column_blocks * product->columns;
    int64_t rows = cs_min(product->rows, product->m - top);
    int64_t columns = cs_min(product->columns, product->n - left), k = product->k;
    int64_t tiles = cs_ceil_div(rows, TILE_ROWS) * cs_ceil_div(columns, PANEL);
    matrix a = matrix_of(&product->views[A], index), c = matrix_of(&product->views[C], index);
    matrix b = product->prepared ? (matrix){0} : matrix_of(&product->views[B], index);
    target to = {(float *)product->views[C].data, .stride = c.down,
                 .bias = product->bias ? product->bias + left : NULL, .after = product->after};
    to.columns = columns, to.offset = c.data - to.c + top * c.down + left;
    for (int64_t p = 0; p < k; p += product->depth) {
        int64_t depth = cs_min(product->depth, k - p);
        to.is_first = p == 0, to.is_last = p + depth == k;
        /* What comes after this block of b: the one below it, or else the top of the next columns.
         */
        int64_t next_p = to.is_last ? 0 : p + depth, next_left = left + to.is_last * columns;
        int64_t next_depth = cs_min(product->depth, k - next_p);
        int64_t next_columns = cs_min(columns, product->n - next_left);
        const float *packed = scratch;
        forecast next_b = {0};
        if (product->prepared) {
            packed = product->prepared + prepared_offset(product->n, p, depth, left);
            int64_t offset = prepared_offset(product->n, next_p, next_depth, next_left);
            next_b = forecast_of((matrix){product->prepared + offset, 0, 1}, next_columns > 0,
                                 next_depth * next_columns, tiles);
        } else {
            pack_panels(scratch, from_corner(b, p, left), depth, columns);
            if (rows > 2 * TILE_ROWS) /* fewer leave no time to fetch in */
                next_b =
                    forecast_of(from_corner(b, next_p, next_left), next_depth, next_columns, tiles);
        }
        multiply_down(from_corner(a, top, p), rows, packed, depth, to,
                      scratch + product->depth * product->columns, next_b);
    }
}

INLINE int64_t blocks_in(const job *product) {
    return product->batch * product->row_blocks * product->column_blocks;
}

static void multiply_blocks(void *data, int64_t task, int thread) {
    const job *product = data;
    int64_t end = cs_min((task + 1) * product->blocks_per_task, blocks_in(product));
    for (int64_t block = task * product->blocks_per_task; block < end; block++)
        multiply_block(product, block, cs_scratch_of(product->scratch, thread));
}

static int64_t plan(const cs_launch *launch) { return lay_out(&(job){0}, launch); }

static void run(cs_launch *launch) {
    job product;
    lay_out(&product, launch);
    cs_parallel(launch->threads, cs_ceil_div(blocks_in(&product), product.blocks_per_task),
                multiply_blocks, &product);
}

/* Given an empty output, it asks for the size of the prepared matrix, as a workspace. */
static int64_t plan_preparation(const cs_launch *launch) {
    const int64_t *shape = launch->views[1].shape;
    return cs_size(launch->views) ? 0 : shape[0] * cs_round_up(shape[1], PANEL) * sizeof(float);
}

static void prepare(cs_launch *launch) {
    int64_t k = launch->views[1].shape[0], n = launch->views[1].shape[1];
    for (int64_t p = 0; p < k; p += block_depth(k))
        pack_panels((float *)launch->views[0].data + prepared_offset(n, p, 0, 0),
                    from_corner(matrix_of(&launch->views[1], 0), p, 0),
                    cs_min(block_depth(k), k - p), n);
}

const cs_kernel OF_VARIANT(matmul)[] = {
    /* c <- a, b, bias (or None), optionally an epilogue, and after that optionally b prepared */
    {"matmul", CS_FLOAT32, 0, plan, run, NULL},
    {"matmul_prepare", CS_FLOAT32, 0, plan_preparation, prepare, NULL}, /* prepared <- b */
    {0},
};
