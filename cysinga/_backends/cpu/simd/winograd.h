/* Winograd's minimal filtering, F(m x m, r x r), on tiles of side m + r - 1.
 *
 * With B the input transform, and E_n the evaluation of n coefficients at the points,
 *     y  = E_m' [ (scaled E_r w) . (B x) ]        dw = E_r' [ scaled (E_m dy) . (B x) ]
 * along both axes. A side of 8 uses the points 0, 1, -1, 2, -2, 1/2, -1/2 and infinity; the smaller
 * sides leave out the later pairs. Each transformed position is then a plain matrix product. */
#ifndef CS_WINOGRAD_H
#define CS_WINOGRAD_H

#include "conv.h"

enum { MAX_SIDE = 8, MAX_AREA = MAX_SIDE * MAX_SIDE };

/* Transformed values go to, or come from, planes[position * plane]. */
typedef struct {
    int side, taps, outputs;
    /* One vector of channels, from pixels[position] + channel. */
    void (*spread_input)(const float *const *pixels, int64_t channel, float *planes, int64_t plane);
    void (*spread_gradient)(const float *const *pixels, int64_t channel, float *planes,
                            int64_t plane);
    /* One vector of filters, with the taps or outputs PANEL apart. */
    void (*spread_filter)(const float *taps, float *planes, int64_t plane);
    void (*collect_filter)(const float *planes, int64_t plane, float *taps);
    void (*collect_output)(const float *planes, int64_t plane, float *outputs);
} scheme;

#define schemes OF_VARIANT(schemes)
extern const scheme schemes[]; /* ends with a side of 0 */

/* Memory that later products will read. Each tile fetches a little of it, so that the wait for the
 * outer caches is spread over the arithmetic. */
typedef struct {
    const float *next, *end;
} upcoming;

/* The most pressing first: the next operands, and then the pixels that the next transforms touch.
 */
enum { NEXT_B, NEXT_A = NEXT_B + MOST_PANELS, SOONER_PIXELS, LATER_PIXELS, UPCOMING };

/* c[rows][PANEL] (+)= a[rows][depth] b[depth][PANEL], for as many of the `panels` as a tile takes.
 * It may go past `rows`, to the next even number or to FEWER_ROWS, so a and c have space for that.
 */
typedef struct {
    int64_t rows, depth, panels;
    const float *b;
    float *c;
    int64_t b_apart, c_apart; /* from one panel to the next */
    int accumulate;
} panel_product;

/* The elements of a are adjacent along its rows, or along its columns. */
#define multiply_rows OF_VARIANT(multiply_rows)
#define multiply_columns OF_VARIANT(multiply_columns)
void multiply_rows(const float *a, int64_t row_stride, const panel_product *p, upcoming *ahead);
void multiply_columns(const float *a, int64_t depth_stride, const panel_product *p,
                      upcoming *ahead);

/* The next b is that of the later panels or, after the last, of the next position. */
INLINE void expect_next_b(upcoming *ahead, const panel_product *p, const float *next_position) {
    const float *next = p->panels > MOST_PANELS ? p->b + MOST_PANELS * p->b_apart : next_position;
    for (int i = 0; i < MOST_PANELS; i++, next += p->b_apart)
        ahead[NEXT_B + i] = (upcoming){next, next + p->depth * PANEL};
}

INLINE void take_next_panels(panel_product *p) {
    p->panels -= MOST_PANELS, p->b += MOST_PANELS * p->b_apart, p->c += MOST_PANELS * p->c_apart;
}

#endif
