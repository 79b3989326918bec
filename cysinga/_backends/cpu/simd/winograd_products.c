/* The matrix products between the transforms. */
#include "winograd.h"

enum { STEPS_PER_FETCH = 4 };

/* Where a tile of `depth` steps should fetch from; `idle` once all is fetched. */
INLINE const float *take_fetches(upcoming *ahead, int64_t depth, const float *idle) {
    UNROLLED_FOR (int i = 0; i < UPCOMING; i++)
        if (ahead[i].next < ahead[i].end) {
            const float *start = ahead[i].next;
            ahead[i].next += depth / STEPS_PER_FETCH * LINE;
            return start;
        }
    return idle;
}

INLINE void multiply_tile(int rows, const float *a, int64_t row_stride, int64_t depth_stride,
                          const float *b, int64_t depth, float *c, int accumulate,
                          upcoming *ahead) {
    const float *a_rows[TILE_ROWS];
    const float *first = take_fetches(ahead, depth, b);
    int64_t at = 0;
    tile sums;
    clear_tile(sums, rows);
    UNROLLED_FOR (int i = 0; i < rows; i++) a_rows[i] = a + i * row_stride;
    for (; depth >= STEPS_PER_FETCH; depth -= STEPS_PER_FETCH, first += LINE) {
        __builtin_prefetch(first, 0, 2);
        UNROLLED_FOR (int step = 0; step < STEPS_PER_FETCH; step++, at += depth_stride, b += PANEL)
            add_outer_product(sums, rows, TILE_VECTORS, a_rows, at, b);
    }
    for (; depth > 0; depth--, at += depth_stride, b += PANEL)
        add_outer_product(sums, rows, TILE_VECTORS, a_rows, at, b);
    store_tile(c, sums, rows, accumulate);
}

INLINE void multiply(int64_t count, const float *a, int64_t row_stride, int64_t depth_stride,
                     const float *b, int64_t depth, float *c, int accumulate, upcoming *ahead) {
    for (int64_t rows; count > 0; count -= rows, a += rows * row_stride, c += rows * PANEL) {
        rows = rows_to_take(count);
        if (rows == TILE_ROWS)
            multiply_tile(TILE_ROWS, a, row_stride, depth_stride, b, depth, c, accumulate, ahead);
        else
            multiply_tile(FEWER_ROWS, a, row_stride, depth_stride, b, depth, c, accumulate, ahead);
    }
}

void multiply_rows(int64_t count, const float *a, int64_t row_stride, const float *b, int64_t depth,
                   float *c, upcoming *ahead) {
    multiply(count, a, row_stride, 1, b, depth, c, 0, ahead);
}

void multiply_columns(int64_t count, const float *a, int64_t depth_stride, const float *b,
                      int64_t depth, float *c, int accumulate, upcoming *ahead) {
    multiply(count, a, 1, depth_stride, b, depth, c, accumulate, ahead);
}
