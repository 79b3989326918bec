/* The matrix products between the transforms. */
#include "winograd.h"

/* Where a tile should fetch this many cache lines from; `idle` once all is fetched. */
INLINE const float *take_fetches(upcoming *ahead, int64_t lines, const float *idle) {
    UNROLLED_FOR (int i = 0; i < UPCOMING; i++)
        if (ahead[i].next < ahead[i].end) {
            const float *start = ahead[i].next;
            ahead[i].next += lines * LINE;
            return start;
        }
    return idle;
}

INLINE void multiply_tile(int rows, int panels, const float *a, int64_t row_stride,
                          int64_t depth_stride, const panel_product *p, float *c, upcoming *ahead) {
    const float *a_rows[TILE_ROWS];
    const float *soon = take_fetches(ahead, p->depth / UNROLLED * panels, p->b);
    tile sums;
    clear_tile(sums, rows);
    UNROLLED_FOR (int i = 0; i < rows; i++) a_rows[i] = a + i * row_stride;
    add_products(sums, rows, panels, a_rows, depth_stride, p->b, p->b_apart, p->depth, soon,
                 panels);
    const int64_t apart = p->c_apart, accumulate = p->accumulate;
    UNROLLED_FOR (int i = 0; i < rows; i++)
        UNROLLED_FOR (int v = 0; v < panels * TILE_VECTORS; v++) {
            float *to = c + i * PANEL + vector_offset(v, apart);
            store(to, accumulate ? load(to) + sums[i][v] : sums[i][v]);
        }
}

INLINE void multiply(int panels, const float *a, int64_t row_stride, int64_t depth_stride,
                     const panel_product *p, upcoming *ahead) {
    float *c = p->c;
    for (int64_t count = p->rows, rows; count > 0;
         count -= rows, a += rows * row_stride, c += rows * PANEL) {
        rows = rows_to_take(count);
        if (rows == TILE_ROWS)
            multiply_tile(TILE_ROWS, panels, a, row_stride, depth_stride, p, c, ahead);
        else
            multiply_tile(FEWER_ROWS, panels, a, row_stride, depth_stride, p, c, ahead);
    }
}

void multiply_rows(const float *a, int64_t row_stride, const panel_product *p, upcoming *ahead) {
    if (p->panels < MOST_PANELS)
        multiply(1, a, row_stride, 1, p, ahead);
    else
        multiply(MOST_PANELS, a, row_stride, 1, p, ahead);
}

void multiply_columns(const float *a, int64_t depth_stride, const panel_product *p,
                      upcoming *ahead) {
    if (p->panels < MOST_PANELS)
        multiply(1, a, 1, depth_stride, p, ahead);
    else
        multiply(MOST_PANELS, a, 1, depth_stride, p, ahead);
}
