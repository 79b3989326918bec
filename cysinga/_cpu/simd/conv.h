/* What the fast float32 convolutions share: the problem, and the register tile. */
#ifndef CS_CONV_H
#define CS_CONV_H

#include "epilogue.h"

/* y[n, k, h, w] = bias[k] + sum of x[n, c, h * stride + r * dilation - pad, ...] * w[k, c, r, s].
 *
 * Channels are adjacent in y, and x counts as zero outside its bounds. Padding may be negative,
 * which lets the gradient of x be put as problems of the same form. For the gradient of the
 * filters, w is written and y holds dy. */
typedef struct {
    grid x, w, y;
    int64_t stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w;
    int depthwise; /* then filter k sees only channel k */
    const float *bias;
    epilogue after;
    int threads;
} conv;

/* A method lays its buffers out in the arena. It only computes if the arena has memory. */
typedef void conv_method(const conv *problem, cs_arena *arena);

#define direct_forward OF_VARIANT(direct_forward)
#define direct_filter_gradient OF_VARIANT(direct_filter_gradient)
#define depthwise_forward OF_VARIANT(depthwise_forward)
#define depthwise_filter_gradient OF_VARIANT(depthwise_filter_gradient)
#define winograd_forward OF_VARIANT(winograd_forward)
#define winograd_filter_gradient OF_VARIANT(winograd_filter_gradient)
#define winograd_pays OF_VARIANT(winograd_pays)
#define stage_input OF_VARIANT(stage_input)
#define gather_filters OF_VARIANT(gather_filters)
#define scatter_filters OF_VARIANT(scatter_filters)

conv_method direct_forward, direct_filter_gradient;
conv_method depthwise_forward, depthwise_filter_gradient;
conv_method winograd_forward, winograd_filter_gradient;
int winograd_pays(const conv *problem);

/* The same problem, on a channels-last copy of x if it is not one already. With `padded`, the
 * padding is part of the copy, so that every window lies inside x. */
conv stage_input(const conv *problem, int padded, cs_arena *arena);

/* The register tile is TILE_ROWS by PANEL. Filters are handled a panel at a time. */
enum { TILE_ROWS = 6, TILE_VECTORS = 2, PANEL = TILE_VECTORS * LANES };

/* Between w[k..k + PANEL, c, :, :] and taps[tap * tap_step + 0..PANEL]. Missing filters are 0. */
void gather_filters(const grid *w, int64_t k, int64_t c, float *taps, int64_t tap_step);
void scatter_filters(const grid *w, int64_t k, int64_t c, const float *taps, int64_t tap_step);

/* Four rows still keep the multipliers busy; one or two would not. */
enum { FEWER_ROWS = 4 };

/* The height of the next tile. A multiple of TILE_ROWS is never overshot; another count by up to 3. */
INLINE int64_t rows_to_take(int64_t left) {
    return left <= FEWER_ROWS || (left > TILE_ROWS && left <= 2 * FEWER_ROWS) ? FEWER_ROWS : TILE_ROWS;
}

typedef vec tile[TILE_ROWS][TILE_VECTORS];

INLINE void clear_tile(tile sums, int rows) {
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[i][v] = splat(0);
}

/* sums[i] += a[i][at] * b[0..PANEL] */
INLINE void add_outer_product(tile sums, int rows, int vectors, const float *const *a, int64_t at,
                              const float *b) {
    vec right[TILE_VECTORS];
    UNROLL for (int v = 0; v < vectors; v++) right[v] = load(b + v * LANES);
    UNROLL for (int i = 0; i < rows; i++) {
        vec left = splat(a[i][at]);
        UNROLL for (int v = 0; v < vectors; v++) sums[i][v] += left * right[v];
    }
}

/* Into consecutive rows of a panel. */
INLINE void store_tile(float *c, tile sums, int rows, int accumulate) {
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            float *to = c + i * PANEL + v * LANES;
            store(to, accumulate ? load(to) + sums[i][v] : sums[i][v]);
        }
}

/* Add the later parts of a sum to the first, in order. */
INLINE void add_parts(float *sums, int64_t count, int64_t parts, int64_t part_step) {
    for (int64_t part = 1; part < parts; part++)
        INDEPENDENT for (int64_t i = 0; i < count; i++) sums[i] += sums[part * part_step + i];
}

/* Counts through (n, h, w) without dividing at each step. */
typedef struct {
    int64_t n, h, w;
} position;

INLINE position position_of(int64_t index, int64_t height, int64_t width) {
    return (position){index / (height * width), index / width % height, index % width};
}

INLINE void advance(position *at, int64_t height, int64_t width) {
    if (++at->w < width) return;
    at->w = 0;
    if (++at->h < height) return;
    at->h = 0;
    at->n++;
}

/* The size of each piece when `total` is cut evenly into pieces of about `most`, in whole `unit`s. */
INLINE int64_t even_piece(int64_t total, int64_t most, int64_t unit) {
    return cs_round_up(cs_ceil_div(total, cs_ceil_div(total, cs_max(most, 1))), unit);
}

#endif
