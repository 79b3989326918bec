/* The inner loops of the reductions, for one element type.
 *
 * The including file defines T, the PART type in which a few terms are combined, the TOTAL field of
 * cs_total that they then join, TYPED(name), and ROW, which reduces adjacent elements. */

#ifndef CS_REDUCERS_H
#define CS_REDUCERS_H

#define ADD(a, b) ((a) + (b))
#define MULTIPLY(a, b) ((a) * (b))
/* A NaN on either side wins. In this form the compiler finds the processor's min and max. */
#define NAN_OR(b, value)             \
    ({                               \
        __auto_type best_ = (value); \
        (b) != (b) ? (b) : best_;    \
    })
#define SMALLER(a, b) NAN_OR(b, (b) < (a) ? (b) : (a))
#define LARGER(a, b) NAN_OR(b, (b) > (a) ? (b) : (a))

#define ITSELF(x, centre) (x)
#define MAGNITUDE(x, centre) ((x) < 0 ? -(x) : (x))
#define SQUARED(x, centre) (((x) - (centre)) * ((x) - (centre)))

enum { ROWS_AT_ONCE = 8, SEARCH_BLOCK = 64, MOST_COLUMNS = 1024 };

#define COLUMNS(name, Part, TERM, COMBINE)                                                      \
    static void TYPED(name##_columns)(cs_total * totals, const void *data, int64_t rows,        \
                                      int64_t stride, int64_t columns, const void *centre_data, \
                                      int64_t first) {                                          \
        const T *x = data, *centres = centre_data;                                              \
        __typeof__(totals->TOTAL) *out = &totals->TOTAL;                                        \
        (void)centres, (void)first;                                                             \
        for (; rows >= ROWS_AT_ONCE; rows -= ROWS_AT_ONCE, x += ROWS_AT_ONCE * stride)          \
            INDEPENDENT_FOR (int64_t c = 0; c < columns; c++) {                                 \
                Part part = TERM((Part)x[c], centres[c]);                                       \
                UNROLLED_FOR (int r = 1; r < ROWS_AT_ONCE; r++) {                               \
                    Part term = TERM((Part)x[r * stride + c], centres[c]);                      \
                    part = COMBINE(part, term);                                                 \
                }                                                                               \
                out[c] = COMBINE(out[c], part);                                                 \
            }                                                                                   \
        for (; rows > 0; rows--, x += stride)                                                   \
            INDEPENDENT_FOR (int64_t c = 0; c < columns; c++) {                                 \
                Part term = TERM((Part)x[c], centres[c]);                                       \
                out[c] = COMBINE(out[c], term);                                                 \
            }                                                                                   \
    }

/* Extremes lose nothing in the elements' own type, so they only widen once, at the end. */
#define EXTREME_COLUMNS(name, COMBINE)                                                      \
    static void TYPED(name##_columns)(cs_total * totals, const void *data, int64_t rows,    \
                                      int64_t stride, int64_t columns, const void *centres, \
                                      int64_t first) {                                      \
        const T *x = data;                                                                  \
        T best[MOST_COLUMNS];                                                               \
        __typeof__(totals->TOTAL) *out = &totals->TOTAL;                                    \
        (void)centres, (void)first;                                                         \
        if (rows <= 0) return;                                                              \
        memcpy(best, x, columns * sizeof(T));                                               \
        for (rows--, x += stride; rows >= 4; rows -= 4, x += 4 * stride)                    \
            INDEPENDENT_FOR (int64_t c = 0; c < columns; c++) {                             \
                T part = best[c];                                                           \
                UNROLLED_FOR (int r = 0; r < 4; r++) {                                      \
                    T term = x[r * stride + c];                                             \
                    part = COMBINE(part, term);                                             \
                }                                                                           \
                best[c] = part;                                                             \
            }                                                                               \
        for (; rows > 0; rows--, x += stride)                                               \
            INDEPENDENT_FOR (int64_t c = 0; c < columns; c++) {                             \
                T part = best[c], term = x[c];                                              \
                best[c] = COMBINE(part, term);                                              \
            }                                                                               \
        INDEPENDENT_FOR (int64_t c = 0; c < columns; c++) {                                 \
            __typeof__(*out) part = out[c], term = best[c];                                 \
            out[c] = COMBINE(part, term);                                                   \
        }                                                                                   \
    }

/* One term after another. */
#define PLAIN_ROW(name, Part, TERM, COMBINE)                                         \
    static void TYPED(name##_row)(cs_total * total, const void *data, int64_t count, \
                                  const void *centre_data, int64_t first) {          \
        const T *x = data, centre = *(const T *)centre_data;                         \
        (void)centre, (void)first;                                                   \
        if (count <= 0) return;                                                      \
        Part part = TERM((Part)x[0], centre);                                        \
        for (int64_t i = 1; i < count; i++) {                                        \
            Part term = TERM((Part)x[i], centre);                                    \
            part = COMBINE(part, term);                                              \
        }                                                                            \
        total->TOTAL = COMBINE(total->TOTAL, part);                                  \
    }

#define REDUCER(name) {TYPED(name##_row), TYPED(name##_columns)}
#endif

ROW(sum, PART, ITSELF, ADD)
ROW(min, T, ITSELF, SMALLER)
ROW(max, T, ITSELF, LARGER)
ROW(sum_abs, PART, MAGNITUDE, ADD)
ROW(sum_squares, PART, SQUARED, ADD)
PLAIN_ROW(prod, __typeof__((cs_total){0}.TOTAL), ITSELF, MULTIPLY)

COLUMNS(sum, PART, ITSELF, ADD)
EXTREME_COLUMNS(min, SMALLER)
EXTREME_COLUMNS(max, LARGER)
COLUMNS(sum_abs, PART, MAGNITUDE, ADD)
COLUMNS(sum_squares, PART, SQUARED, ADD)
COLUMNS(prod, __typeof__((cs_total){0}.TOTAL), ITSELF, MULTIPLY)

static void TYPED(find_row)(cs_total *total, const void *data, int64_t count, const void *centre,
                            int64_t first) {
    const T *x = data, wanted = *(const T *)centre;
    int64_t i = 0;
    if (total->integer < first) return;
    UNROLLED_FOR (int block = SEARCH_BLOCK; block >= 16; block /= 4)
        for (; i + block <= count; i += block) {
            int found = 0;
            for (int j = 0; j < block; j++) found |= (x[i + j] == wanted) | (x[i + j] != x[i + j]);
            if (found) break;
        }
    while (i < count && x[i] != wanted && x[i] == x[i]) i++;
    if (i < count) total->integer = first + i;
}

static void TYPED(find_columns)(cs_total *totals, const void *data, int64_t rows, int64_t stride,
                                int64_t columns, const void *centres, int64_t first) {
    const T *x = data, *wanted = centres;
    int64_t *out = &totals->integer;
    for (int64_t position = first; position < first + rows; position++, x += stride)
        INDEPENDENT_FOR (int64_t c = 0; c < columns; c++) {
            int found = (x[c] == wanted[c]) | (x[c] != x[c]);
            out[c] = (found & (position < out[c])) ? position : out[c];
        }
}

const cs_reducer TYPED(reducers)[CS_REDUCTIONS] = {
    [CS_SUM] = REDUCER(sum),         [CS_PROD] = REDUCER(prod),
    [CS_MIN] = REDUCER(min),         [CS_MAX] = REDUCER(max),
    [CS_SUM_ABS] = REDUCER(sum_abs), [CS_SUM_SQUARES] = REDUCER(sum_squares),
    [CS_FIND] = REDUCER(find),
};

#undef T
#undef TYPED
