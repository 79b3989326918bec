/* The matrix product behind float32 matmul and direct convolution.
 *
 * The depth is cut into blocks by the shape alone, and a result is its bias plus the sum of each
 * block in turn. So neither the threads nor the sizes of the caches change a bit of it. */
#ifndef CS_GEMM_H
#define CS_GEMM_H

#include "tile.h"

/* The error bound of 16-bit products allows no deeper block of those. */
enum { BLOCK_DEPTH = 384, INT16_DEPTH = 256 };

/* Rows of a that are packed together. */
enum { BAND = 8 * TILE_ROWS };

/* Up to three nested axes seen as one, such as the pixels of a batch or the taps of a window. */
typedef struct {
    int64_t stride, inner, middle_stride, middle, outer_stride;
} axis;

INLINE axis plain_axis(int64_t stride) { return (axis){stride, INT64_MAX}; }

static inline axis nested_axis(const int64_t lengths[3], const int64_t strides[3]) {
    int64_t length[3] = {1, 1, 1}, stride[3] = {1, 0, 0};
    int count = 0;
    for (int i = 2; i >= 0; i--) {
        if (lengths[i] == 1) continue;
        if (count && strides[i] == stride[count - 1] * length[count - 1])
            length[count - 1] *= lengths[i];
        else
            length[count] = lengths[i], stride[count++] = strides[i];
    }
    return count < 2 ? plain_axis(stride[0])
                     : (axis){stride[0], length[0], stride[1], length[1], stride[2]};
}

INLINE int64_t offset_at(const axis *along, int64_t index) {
    if (index < along->inner) return index * along->stride;
    int64_t rest = index / along->inner;
    return index % along->inner * along->stride + rest % along->middle * along->middle_stride +
           rest / along->middle * along->outer_stride;
}

static inline void list_offsets(int64_t *to, const axis *along, int64_t first, int64_t count) {
    for (int64_t run; count > 0; count -= run, first += run, to += run) {
        int64_t start = offset_at(along, first), stride = along->stride;
        run = cs_min(count, along->inner - (first < along->inner ? first : first % along->inner));
        for (int64_t i = 0; i < run; i++) to[i] = start + i * stride;
    }
}

/* `outer` runs down the rows of a, or along the columns of b. Unless it has a unit stride, the
 * depth should have one, and then b's `outer` must be plain. */
typedef struct {
    const float *data;
    axis outer, depth;
} operand;

INLINE int is_depth_major(const operand *x) { return x->outer.stride == 1 && x->depth.stride != 1; }

/* c[m][n] = a[m][k] b[k][n] + bias[n], and then the epilogue. */
typedef struct {
    int64_t m, n, k;
    operand a, b;
    float *c;
    axis c_rows; /* the columns are adjacent */
    const float *bias;
    epilogue after;
    int threads, int16;
    int b_is_packed;        /* b.data is then what gemm_pack_b wrote */
    const cs_view *batches; /* NULL, or c, a and b, with a product for each of their matrices */
} product;

#define gemm OF_VARIANT(gemm)
#define gemm_pack_b OF_VARIANT(gemm_pack_b)
#define int16_pays OF_VARIANT(int16_pays)
#define pack_band OF_VARIANT(pack_band)
#define pack_panel OF_VARIANT(pack_panel)
#define tiles_for OF_VARIANT(tiles_for)

/* It lays its buffers out in the arena, and only computes if that has memory. */
void gemm(const product *p, cs_arena *arena);

/* Returns the number of floats in the packed b, which it writes unless `to` is NULL. */
int64_t gemm_pack_b(const product *p, float *to, cs_arena *arena);

int int16_pays(int precision, int64_t m, int64_t n, int64_t k);

/* A packed b is [panel][block][step][column]. Panels have this width, but for a last one that is
 * only as many vectors wide as it must be. */
INLINE int64_t panel_width(int64_t n) { return even_piece(n, WIDEST, LANES); }

/* A step of the tile takes one float, or a word that holds the 16-bit integers from `step` and
 * `steps + step`. Those have a scale for each row of a and column of b in each block. Its square
 * root is what is kept, since that is a normal float whatever the data. */
INLINE int64_t steps_in(int64_t depth, int int16) { return int16 ? (depth + 1) / 2 : depth; }

/* Some rows of a, or columns of b, in one block of the depth. */
typedef struct {
    int64_t first, count, top, depth;
} patch;

INLINE int64_t packing_scratch(int64_t depth) { /* in floats */
    return cs_round_up(depth + 2 * LINE, LINE) * (cs_max(WIDEST, BAND) + LANES);
}

/* to[BAND] roots, then [strip][step][TILE_ROWS] if a is depth-major, or else [row][band_pitch]. */
INLINE int64_t band_pitch(int64_t steps) { return cs_round_up(steps, LANES); }
void pack_band(float *to, const operand *a, patch part, int int16, float *scratch);

/* to[step][whole vectors], and then a row of roots if it is in 16 bits. */
void pack_panel(float *to, const operand *b, patch part, int int16, float *scratch);

/* c = start + a b and then the epilogue, for one tile and one block. Row i of c is at
 * c + c_rows[i] + left, and so in the epilogue's tensors; a and `start` have no `left`.
 * Rows past `rows` are read, but not stored. */
typedef struct {
    const float *a, *a_roots, *b, *start; /* with no `start`, it is 0 */
    float *c;
    const int64_t *a_rows, *start_rows, *c_rows;
    int64_t rows, left, last_lanes, steps, a_stride;
    const int64_t *a_places; /* if gathered, the offset of each step in a row of a */
    const epilogue *after;   /* or NULL */
    /* Meanwhile it fetches WIDEST floats from each address before `end`. Many at once would hold up
     * the loads of b, so it takes `pace` addresses every UNROLLED steps or, with 0, one line. */
    const float **soon, **end;
    int64_t pace;
} tile_job;

typedef void tile_function(tile_job *job);
typedef tile_function *const tile_table[2][4]; /* [FEWER_ROWS or TILE_ROWS][vectors - 1] */

const tile_table *tiles_for(int int16, int is_gathered);

#endif
