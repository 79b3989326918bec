/* Products with a right operand that is packed once and then used many times. */
#ifndef CS_PANELS_H
#define CS_PANELS_H

#include "tile.h"

/* This much of a panel stays in the first cache while the rows pass over it. */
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

/* What the sums of a tile are added to. A stride of 0 repeats one row. */
typedef struct {
    const real *data;
    int64_t stride;
} origin;

static const real NO_SUMS[PANEL];

INLINE void sum_tile(int height, int vectors, real *c, int64_t c_stride, origin start,
                     const real *a, int64_t down, int64_t across, int64_t rows, const real *panel,
                     int64_t depth) {
    const real *from[TILE_ROWS];
    tile sums;
    UNROLLED_FOR (int i = 0; i < height; i++) from[i] = a + (i < rows ? i : 0) * down;
    clear_tile(sums, height);
    add_products(sums, height, vectors, from, 0, across, panel, depth);
    UNROLLED_FOR (int i = 0; i < height; i++, c += c_stride, start.data += start.stride) {
        if (i >= rows) break;
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            store(c + v * LANES, sums[i][v] + load(start.data + v * LANES));
    }
}

/* The tile needs nearly every register. Inlined into a larger loop, it spills. */
#define TILE_FUNCTION(name, height, vectors, down, across, rows_used)                           \
    static __attribute__((noinline, unused)) void name(real *c, int64_t c_stride, origin start, \
                                                       const matrix *a, int64_t rows,           \
                                                       const real *panel, int64_t depth) {      \
        sum_tile(height, vectors, c, c_stride, start, a->data, down, across, rows_used, panel,  \
                 depth);                                                                        \
    }
TILE_FUNCTION(tile_by_rows, TILE_ROWS, TILE_VECTORS, a->down, 1, TILE_ROWS)
TILE_FUNCTION(tile_by_columns, TILE_ROWS, TILE_VECTORS, 1, a->across, TILE_ROWS)
TILE_FUNCTION(any_tile, TILE_ROWS, TILE_VECTORS, a->down, a->across, rows)
TILE_FUNCTION(low_tile, FEWER_ROWS, TILE_VECTORS, a->down, a->across, rows)

/* c = start + a @ panel, for up to TILE_ROWS rows. */
INLINE void multiply_tile(real *c, int64_t c_stride, origin start, const matrix *a, int64_t rows,
                          const real *panel, int64_t depth) {
    if (rows == TILE_ROWS && a->across == 1)
        tile_by_rows(c, c_stride, start, a, rows, panel, depth);
    else if (rows == TILE_ROWS && a->down == 1)
        tile_by_columns(c, c_stride, start, a, rows, panel, depth);
    else if (rows > FEWER_ROWS)
        any_tile(c, c_stride, start, a, rows, panel, depth);
    else
        low_tile(c, c_stride, start, a, rows, panel, depth);
}

INLINE int64_t tile_height(int64_t rows_left) { return cs_min(rows_to_take(rows_left), rows_left); }

/* c = a @ b, or c += a @ b. The rows of `c` have space for whole panels. Those of `b` were packed
 * `packed_depth` deep, of which `depth` is used. */
static inline void multiply_packed(real *c, int64_t c_stride, matrix a, int64_t rows, const real *b,
                                   int64_t packed_depth, int64_t depth, int64_t columns,
                                   int accumulate) {
    for (int64_t j = 0; j < columns; j += PANEL) /* so that b is read from start to end */
        for (int64_t p = 0; p < depth; p += PANEL_DEPTH)
            for (int64_t i = 0, height; i < rows; i += height) {
                real *to = c + i * c_stride + j;
                matrix strip = from_corner(a, i, p);
                origin start = accumulate || p ? (origin){to, c_stride} : (origin){NO_SUMS};
                height = tile_height(rows - i);
                multiply_tile(to, c_stride, start, &strip, height, b + j * packed_depth + p * PANEL,
                              cs_min(PANEL_DEPTH, depth - p));
            }
}

#endif
