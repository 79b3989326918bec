/* The transforms of winograd.h, unrolled for each scheme. */
#include "winograd.h"

/* The positive point of each pair. */
INLINE float point(int pair) { return pair == 0 ? 1.0f : pair == 1 ? 2.0f : 0.5f; }

INLINE float power(float base, int exponent) {
    float result = 1;
    UNROLLED_FOR (int i = 0; i < exponent; i++) result *= base;
    return result;
}

/* The reciprocal of each row of B, as a polynomial, at its own point. */
INLINE float scale(int side, int position) {
    static const float by_side[3][MAX_SIDE] = {
        {1, 1.0f / 2, 1.0f / 2, 1},
        {1.0f / 4, -1.0f / 6, -1.0f / 6, 1.0f / 24, 1.0f / 24, 1},
        {1, -2.0f / 9, -2.0f / 9, 1.0f / 90, 1.0f / 90, 32.0f / 45, 32.0f / 45, 1},
    };
    return by_side[side / 2 - 2][position];
}

INLINE void plus_and_minus(vec *out, vec even, vec odd) {
    out[0] = even + odd, out[1] = even - odd;
}

/* Each row of B is a polynomial that vanishes at all the points but one. */
INLINE void apply_b(int side, const vec *d, vec *out) {
    if (side == 4) {
        out[0] = d[0] - d[2];
        plus_and_minus(out + 1, d[2], d[1]);
        out[3] = d[3] - d[1];
    } else if (side == 6) {
        out[0] = 4 * d[0] + (d[4] - 5 * d[2]);
        plus_and_minus(out + 1, d[4] - 4 * d[2], d[3] - 4 * d[1]);
        plus_and_minus(out + 3, d[4] - d[2], 2 * (d[3] - d[1]));
        out[5] = 4 * d[1] + (d[5] - 5 * d[3]);
    } else {
        out[0] = d[0] - d[6] + 5.25f * (d[4] - d[2]);
        plus_and_minus(out + 1, d[2] + d[6] - 4.25f * d[4], d[1] + d[5] - 4.25f * d[3]);
        plus_and_minus(out + 3, d[6] + 0.25f * d[2] - 1.25f * d[4],
                       0.5f * d[1] - 2.5f * d[3] + 2 * d[5]);
        plus_and_minus(out + 5, d[6] + 4 * d[2] - 5 * d[4], 2 * d[1] - 2.5f * d[3] + 0.5f * d[5]);
        out[7] = d[7] - d[1] + 5.25f * (d[3] - d[5]);
    }
}

INLINE void evaluate(int side, int count, int scaled, const vec *terms, vec *out) {
    out[0] = terms[0];
    UNROLLED_FOR (int pair = 0; pair < side / 2 - 1; pair++) {
        vec halves[2] = {terms[0], point(pair) * terms[1]};
        UNROLLED_FOR (int j = 2; j < count; j++) halves[j % 2] += power(point(pair), j) * terms[j];
        plus_and_minus(out + 1 + 2 * pair, halves[0], halves[1]);
    }
    out[side - 1] = terms[count - 1];
    if (scaled)
        UNROLLED_FOR (int i = 0; i < side; i++) out[i] *= scale(side, i);
}

/* The transpose of evaluate. */
INLINE void collect(int side, int count, int scaled, vec *values, vec *out) {
    vec halves[MAX_SIDE];
    if (scaled)
        UNROLLED_FOR (int i = 0; i < side; i++) values[i] *= scale(side, i);
    UNROLLED_FOR (int i = 1; i < side - 1; i += 2)
        plus_and_minus(halves + i - 1, values[i], values[i + 1]);
    UNROLLED_FOR (int j = 0; j < count; j++) {
        out[j] = halves[j % 2];
        UNROLLED_FOR (int pair = 1; pair < side / 2 - 1; pair++)
            out[j] += power(point(pair), j) * halves[2 * pair + j % 2];
    }
    out[0] += values[0];
    out[count - 1] += values[side - 1];
}

/* Apply STEP(in, out), from `from` values to `to`, down the columns and then along the rows. */
#define BOTH_AXES(from, to, READ, STEP, WRITE)                                                   \
    vec half_done[MAX_SIDE][MAX_SIDE], in[MAX_SIDE], out[MAX_SIDE];                              \
    for (int column = 0; column < from; column++) {                                              \
        UNROLLED_FOR (int row = 0; row < from; row++) in[row] = load(READ(row * from + column)); \
        STEP;                                                                                    \
        UNROLLED_FOR (int row = 0; row < to; row++) half_done[row][column] = out[row];           \
    }                                                                                            \
    for (int row = 0; row < to; row++) {                                                         \
        UNROLLED_FOR (int column = 0; column < from; column++)                                   \
            in[column] = half_done[row][column];                                                 \
        STEP;                                                                                    \
        UNROLLED_FOR (int column = 0; column < to; column++)                                     \
            store(WRITE(row * to + column), out[column]);                                        \
    }

#define PIXEL(index) (pixels[index] + channel)
#define PLANE(index) (planes + (index) * plane)
#define PACKED(index) (packed + (index) * PANEL)

#define SPREAD_INPUT(side)                                                                      \
    static void spread_input_##side(const float *const *pixels, int64_t channel, float *planes, \
                                    int64_t plane) {                                            \
        BOTH_AXES(side, side, PIXEL, apply_b(side, in, out), PLANE)                             \
    }

#define TRANSFORMS(side, r)                                                                     \
    static void spread_gradient_##side##r(const float *const *pixels, int64_t channel,          \
                                          float *planes, int64_t plane) {                       \
        BOTH_AXES((side + 1 - r), side, PIXEL, evaluate(side, side + 1 - r, 0, in, out), PLANE) \
    }                                                                                           \
    static void spread_filter_##side##r(const float *packed, float *planes, int64_t plane) {    \
        BOTH_AXES(r, side, PACKED, evaluate(side, r, 1, in, out), PLANE)                        \
    }                                                                                           \
    static void collect_filter_##side##r(const float *planes, int64_t plane, float *packed) {   \
        BOTH_AXES(side, r, PLANE, collect(side, r, 1, in, out), PACKED)                         \
    }                                                                                           \
    static void collect_output_##side##r(const float *planes, int64_t plane, float *packed) {   \
        BOTH_AXES(side, (side + 1 - r), PLANE, collect(side, side + 1 - r, 0, in, out), PACKED) \
    }

#define SCHEME(side, r)         \
    {side,                      \
     r,                         \
     side + 1 - r,              \
     spread_input_##side,       \
     spread_gradient_##side##r, \
     spread_filter_##side##r,   \
     collect_filter_##side##r,  \
     collect_output_##side##r}

SPREAD_INPUT(4)
SPREAD_INPUT(6)
SPREAD_INPUT(8)
TRANSFORMS(4, 3)
TRANSFORMS(6, 3)
TRANSFORMS(8, 3)
TRANSFORMS(6, 5)
TRANSFORMS(8, 5)

const scheme schemes[] = {SCHEME(4, 3), SCHEME(6, 3), SCHEME(8, 3),
                          SCHEME(6, 5), SCHEME(8, 5), {0}};
