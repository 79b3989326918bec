/* Products with a right operand that is packed once and then used many times. */
#ifndef CS_PANELS_H
#define CS_PANELS_H

#include "tile.h"

/* This much of the depth is summed at a time. */
enum { PANEL_DEPTH = 256 };

typedef struct {
    const real *data;
    int64_t down, across;
} matrix;

INLINE matrix from_corner(matrix a, int64_t row, int64_t column) {
    return (matrix){a.data + row * a.down + column * a.across, a.down, a.across};
}

INLINE matrix flipped(matrix a) { return (matrix){a.data, a.across, a.down}; }

/* One of a batch of matrices, which are the last two axes. */
static inline matrix matrix_of(const cs_view *view, int64_t index) {
    matrix found = {(const real *)view->data, view->strides[view->ndim - 2],
                    view->strides[view->ndim - 1]};
    for (int axis = view->ndim - 3; axis >= 0; index /= view->shape[axis--])
        found.data += index % view->shape[axis] * view->strides[axis];
    return found;
}

/* to[panel][depth][PANEL], with zeros beyond the columns. `b` has a unit stride along one axis. */
static inline void pack_panels(real *to, matrix b, int64_t depth, int64_t columns) {
    if (b.across == 1 || columns == 1) {
        for (int64_t p = 0; p < depth; p++)
            for (int64_t j = 0; j < columns; j += PANEL)
                copy_panel_row(to + j * depth + p * PANEL, b.data + p * b.down + j, columns - j);
        return;
    }
    for (int64_t j = 0; j < columns; j += PANEL, to += depth * PANEL) {
        int64_t width = cs_min(PANEL, columns - j);
        if (width < PANEL) memset(to, 0, depth * PANEL * sizeof(real));
#ifdef CS_DOUBLE
        for (int64_t c = 0; c < width; c++)
            for (int64_t p = 0; p < depth; p++) to[p * PANEL + c] = b.data[(j + c) * b.across + p];
#else
        OF_VARIANT(transpose)(to, PANEL, b.data + j * b.across, b.across, depth, width);
#endif
    }
}

/* c = start + a @ b, for one tile. A stride of 0 repeats one row of `start`. */
typedef struct {
    real *c;
    const real *start, *b, *soon;
    matrix a;
    int64_t c_stride, start_stride, apart, rows, depth;
} panel_tile;

static const real NO_SUMS[WIDEST];

INLINE void sum_tile(int height, int panels, int fetches, const panel_tile *job, int64_t down,
                     int64_t across, int64_t rows) {
    const real *from[TILE_ROWS];
    tile sums;
    UNROLLED_FOR (int i = 0; i < height; i++) from[i] = job->a.data + (i < rows ? i : 0) * down;
    clear_tile(sums, height);
    add_products(sums, height, panels, from, across, job->b, job->apart, job->depth, job->soon,
                 fetches * panels * 2);
    panel_tile own = *job;
    UNROLLED_FOR (int i = 0; i < height;
                  i++, own.c += own.c_stride, own.start += own.start_stride) {
        if (i >= rows) break;
        UNROLLED_FOR (int v = 0; v < panels * TILE_VECTORS; v++)
            store(own.c + v * LANES, sums[i][v] + load(own.start + v * LANES));
    }
}

/* The tile needs nearly every register. Inlined into a larger loop, it spills. */
#define TILE_FUNCTION(name, height, fetches, down, across, rows)                            \
    static __attribute__((noinline, unused)) void name(const panel_tile *job, int panels) { \
        if (panels < MOST_PANELS)                                                           \
            sum_tile(height, 1, fetches, job, down, across, rows);                          \
        else                                                                                \
            sum_tile(height, MOST_PANELS, fetches, job, down, across, rows);                \
    }
TILE_FUNCTION(fetching_tile, TILE_ROWS, 1, job->a.down, 1, TILE_ROWS)
TILE_FUNCTION(tile_by_rows, TILE_ROWS, 0, job->a.down, 1, TILE_ROWS)
TILE_FUNCTION(tile_by_columns, TILE_ROWS, 0, 1, job->a.across, TILE_ROWS)
TILE_FUNCTION(any_tile, TILE_ROWS, 0, job->a.down, job->a.across, job->rows)
TILE_FUNCTION(low_tile, FEWER_ROWS, 0, job->a.down, job->a.across, job->rows)

/* With FETCH_NEXT, b is far away, and whatever follows it in memory will be wanted next. */
enum { ACCUMULATE = 1, FETCH_NEXT = 2 };

/* c = a @ b, or c += a @ b. The rows of `c` have space for whole panels. Those of `b` were packed
 * `packed_depth` deep, of which `depth` is used. */
INLINE void multiply_packed(real *c, int64_t c_stride, matrix a, int64_t rows, const real *b,
                            int64_t packed_depth, int64_t depth, int64_t columns, int options) {
    panel_tile job = {.c_stride = c_stride, .apart = packed_depth * PANEL};
    for (int64_t j = 0; j < columns; j += WIDEST) { /* so that b is read from start to end */
        int panels = (int)cs_min(MOST_PANELS, cs_ceil_div(columns - j, PANEL));
        job.soon = b + j * packed_depth + panels * job.apart;
        const real *fetched = job.soon + (options & FETCH_NEXT ? panels * job.apart : 0);
        for (int64_t p = 0; p < depth; p += PANEL_DEPTH)
            for (int64_t i = 0; i < rows; i += job.rows) {
                int adds = options & ACCUMULATE || p;
                job.c = c + i * c_stride + j, job.a = from_corner(a, i, p);
                job.start = adds ? job.c : NO_SUMS, job.start_stride = adds ? c_stride : 0;
                job.b = b + j * packed_depth + p * PANEL,
                job.depth = cs_min(PANEL_DEPTH, depth - p);
                job.rows = cs_min(rows_to_take(rows - i), rows - i);
                if (job.rows < TILE_ROWS)
                    (job.rows > FEWER_ROWS ? any_tile : low_tile)(&job, panels);
                else if (a.across != 1)
                    (a.down == 1 ? tile_by_columns : any_tile)(&job, panels);
                else if (!(options & FETCH_NEXT) || job.soon >= fetched)
                    tile_by_rows(&job, panels);
                else
                    fetching_tile(&job, panels),
                        job.soon += job.depth / UNROLLED * panels * 2 * LINE;
            }
    }
}

#endif
