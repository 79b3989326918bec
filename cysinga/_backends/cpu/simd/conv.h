/* What the fast float32 convolutions share. */
#ifndef CS_CONV_H
#define CS_CONV_H

#include "tile.h"

/* y[n, k, h, w] = bias[k] + sum of x[n, c, h * stride + r * dilation - pad, ...] * w[k, c, r, s].
 *
 * Channels are adjacent in y, and x counts as zero outside its bounds. Padding may be negative,
 * which lets the gradient of x be put as problems of the same form. For the gradient of the
 * filters, w is written and y holds dy. */
typedef struct {
    grid x, w, y;
    int64_t stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w;
    /* Only the depthwise method has several groups at once. Then w is the first group's filters. */
    int64_t groups, group_stride;
    const float *bias;
    epilogue after;
    int threads, precision;
    /* Constant filters can be packed ahead of time, into `prepared`, by a call that does no more.
     */
    enum { PACK_AND_RUN, PACK_ONLY, RUN_ONLY } stage;
    cs_arena *prepared;
} conv;

/* Scratch for the packed filters. */
INLINE float *take_filters(const conv *problem, cs_arena *arena, int64_t count) {
    return cs_take(problem->stage == PACK_AND_RUN ? arena : problem->prepared,
                   count * sizeof(float));
}

/* A method lays its buffers out in the arena. It only computes if the arena has memory. */
typedef void conv_method(const conv *problem, cs_arena *arena);

#define direct_forward OF_VARIANT(direct_forward)
#define direct_filter_gradient OF_VARIANT(direct_filter_gradient)
#define depthwise_forward OF_VARIANT(depthwise_forward)
#define depthwise_input_gradient OF_VARIANT(depthwise_input_gradient)
#define depthwise_pays OF_VARIANT(depthwise_pays)
#define gradient_problem OF_VARIANT(gradient_problem)
#define depthwise_filter_gradient OF_VARIANT(depthwise_filter_gradient)
#define winograd_forward OF_VARIANT(winograd_forward)
#define winograd_filter_gradient OF_VARIANT(winograd_filter_gradient)
#define winograd_pays OF_VARIANT(winograd_pays)
#define stage_input OF_VARIANT(stage_input)
#define gather_filters OF_VARIANT(gather_filters)
#define scatter_filters OF_VARIANT(scatter_filters)

conv_method direct_forward, direct_filter_gradient;
conv_method depthwise_forward, depthwise_input_gradient, depthwise_filter_gradient;
int depthwise_pays(const conv *problem);
conv_method winograd_forward, winograd_filter_gradient;
int winograd_pays(const conv *problem);

/* The gradient of the pixels of x at (top, left) + multiples of the stride, as a convolution of dy
 * with stride 1. It may have no taps. */
conv gradient_problem(const conv *forward, int64_t top, int64_t left);

/* The same problem, on a channels-last copy of x if it is not one already. With `padded`, the
 * padding is part of the copy, so that every window lies inside x. */
conv stage_input(const conv *problem, int padded, cs_arena *arena);

/* Between w[k..k + PANEL, c, :, :] and taps[tap * tap_stride + 0..PANEL]. Missing filters are 0. */
void gather_filters(const grid *w, int64_t k, int64_t c, float *taps, int64_t tap_stride);
void scatter_filters(const grid *w, int64_t k, int64_t c, const float *taps, int64_t tap_stride);

/* Add the later parts of a sum to the first, in order. */
INLINE void add_parts(float *sums, int64_t count, int64_t parts, int64_t part_stride) {
    for (int64_t part = 1; part < parts; part++)
        INDEPENDENT_FOR (int64_t i = 0; i < count; i++) sums[i] += sums[part * part_stride + i];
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

#endif
