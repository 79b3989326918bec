/* Products and convolutions with int8 weights. The launch contract is in _ops/quantized.py.
 *
 * Each row of the input is rounded to 16-bit integers with a scale of its own: 8 bits would not
 * survive the outliers among a language model's activations. Sums are exact, so neither the threads
 * nor the instruction set change a bit of them. */
#include <math.h>

#include "lanes.h"
#include "pairs.h"

enum { Y, X, WEIGHT, SCALE, BIAS };
enum { COLUMNS = 16 }; /* of a panel of weights, which is [step][column][2] */
#ifdef CS_DOTPROD
enum { VECTORS = 2 }; /* each has two sums */
#else
enum { VECTORS = REGISTERS / 8 };
#endif
enum { ROWS = 6, STRIP = 4 * LANES > COLUMNS ? 4 * LANES : COLUMNS };
enum { BAND_BYTES = 192 << 10, TASK_PRODUCTS = 1 << 15, AHEAD = 1024 };

typedef struct {
    const cs_launch *launch;
    grid x;
    int64_t m, n, steps, pitch; /* a step takes two of the depth; a row has `pitch` words */
    int64_t band, pieces;       /* a task has `band` rows, and one of the pieces of the columns */
    cs_scratch scratch;
} job;

typedef struct {
    float *window, *units, *rows; /* each word of `rows` holds two integers */
} scratch;

static scratch scratch_in(const job *work, cs_arena *arena) {
    scratch own;
    own.window = cs_take(arena, 2 * work->pitch * sizeof(float));
    own.units = cs_take(arena, work->band * sizeof(float));
    own.rows = cs_take(arena, work->band * work->pitch * sizeof(float));
    return own;
}

static int64_t lay_out(job *work, const cs_launch *launch) {
    const cs_view *y = launch->views + Y;
    *work = (job){launch, grid_of(launch->views + X), cs_size(y) / y->shape[1], y->shape[1],
                  launch->views[WEIGHT].shape[1]};
    work->pitch = cs_round_up(work->steps, LINE) + LINE;
    int64_t most = cs_max(BAND_BYTES / sizeof(float) / work->pitch / ROWS, 1) * ROWS;
    int64_t bands = cs_ceil_div(work->m, cs_min(most, 16 * ROWS));
    if (work->m >= 4 * ROWS * launch->threads) bands = cs_round_up(bands, launch->threads);
    work->band = cs_round_up(cs_ceil_div(work->m, bands), ROWS);
    int is_small = work->m * work->n * work->steps < TASK_PRODUCTS;
    work->pieces = is_small ? 1 : cs_ceil_div(launch->threads, cs_ceil_div(work->m, work->band));
    cs_arena measured = {0}, arena = {launch->workspace};
    scratch_in(work, &measured);
    work->scratch = cs_take_scratch(&arena, launch->threads, measured.used);
    return arena.used;
}

/* The inputs of one output pixel, as [tap][channel]. They are only copied if they lie apart. */
static const float *window_of(const job *work, int64_t pixel, float *copy) {
    const int64_t *ints = work->launch->ints, *shape = work->launch->views[Y].shape;
    const grid *x = &work->x;
    int64_t taps_h = ints[CS_GROUPS], taps_w = ints[CS_GROUPS + 1];
    int64_t left = pixel % shape[3] * ints[CS_STRIDE_W] - ints[CS_PAD_W];
    int64_t top = pixel / shape[3] % shape[2] * ints[CS_STRIDE_H] - ints[CS_PAD_H];
    int64_t image = pixel / shape[3] / shape[2];
    float *to = copy;
    for (int64_t i = 0, h = top; i < taps_h; i++, h += ints[CS_DILATION_H])
        for (int64_t j = 0, w = left; j < taps_w; j++, w += ints[CS_DILATION_W], to += x->c)
            if (h < 0 || h >= x->h || w < 0 || w >= x->w)
                memset(to, 0, x->c * sizeof(float));
            else if (taps_h * taps_w == 1)
                return x->data + pixel_offset(x, image, h, w);
            else
                memcpy(to, x->data + pixel_offset(x, image, h, w), x->c * sizeof(float));
    return copy;
}

/* Returns what 1 stands for. It keeps the magnitudes' sum under 2^24, so no sum of products with
 * 8-bit weights can overflow. */
static float round_row(int16_t *restrict to, const float *restrict from, int64_t depth) {
    enum { PARTS = 16 }; /* the same on every instruction set */
    vec sums[PARTS / LANES] = {0}, largest = splat(0);
    for (int64_t i = 0; i < depth; i += PARTS)
        UNROLLED_FOR (int v = 0; v < PARTS / LANES; v++) {
            if (i + v * LANES >= depth) break;
            vec size =
                (vec)((ivec)load_first(from + i + v * LANES, depth - i - v * LANES) & INT32_MAX);
            sums[v] += size, largest = larger(size, largest);
        }
    UNROLLED_FOR (int apart = PARTS / LANES / 2; apart; apart /= 2)
        UNROLLED_FOR (int v = 0; v < apart; v++) sums[v] += sums[v + apart];
    float total = sum_of_lanes(sums[0]), by_sum = total / (0.99f * (float)((1 << 24) - depth));
    float unit = largest_lane(largest) / 32767;
    unit = unit > by_sum ? unit : by_sum;
    if (depth % 2) to[depth] = 0;
    if (!(total < INFINITY) || unit < 0x1p-126f) {
        memset(to, 0, depth * sizeof *to);
        return total < INFINITY ? 0 : NAN;
    }
    float factor = 1 / unit;
    for (int64_t i = 0; i < depth; i++) to[i] = (int16_t)(int32_t)__builtin_rintf(from[i] * factor);
    return unit;
}

#if defined(__aarch64__)
#include "quantized_neon.h"
#else
/* The two weights of each of LANES columns, in 16 bits. */
INLINE vec widened(const int8_t *from) {
#if defined(__AVX512BW__)
    return (vec)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)from));
#elif defined(__AVX2__) && CS_VECTOR_BYTES == 32
    return (vec)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
#else
    int16_t wide[2 * LANES];
    for (int i = 0; i < 2 * LANES; i++) wide[i] = from[i];
    return load((const float *)wide);
#endif
}
#endif

/* Rows from `top`, of which `count` are stored, and `vectors` of columns from `left`. */
INLINE void multiply_tile(int kind, int rows, int vectors, const job *work, const float *a,
                          const float *units, int64_t top, int64_t count, int64_t left) {
    const cs_view *views = work->launch->views;
    const int8_t *b[4];
    vec sums[ROWS][4];
    int64_t steps = work->steps, pitch = work->pitch;
    UNROLLED_FOR (int v = 0; v < vectors; v++) {
        int64_t column = left + v * LANES < work->n ? left + v * LANES : left;
        b[v] = (const int8_t *)views[WEIGHT].data +
               2 * (column / COLUMNS * COLUMNS * steps + column % COLUMNS);
        UNROLLED_FOR (int i = 0; i < rows; i++) {
            sums[i][v] = splat(0);
            __builtin_prefetch((float *)views[Y].data + (top + i) * work->n + column, 1);
        }
    }
#if defined(__aarch64__)
    add_steps(rows, vectors, sums, a, pitch, b[0], steps);
#else
    _Pragma("GCC unroll 2") for (int64_t step = 0; step < steps; step++) {
        vec weights[4];
        UNROLLED_FOR (int v = 0; v < vectors; v++) {
            weights[v] = widened(b[v] + step * 2 * COLUMNS);
            if (rows == 1 && v * LANES % COLUMNS == 0)
                __builtin_prefetch(b[v] + step * 2 * COLUMNS + AHEAD);
        }
        UNROLLED_FOR (int i = 0; i < rows; i++) {
            vec pair = splat_bits(a + i * pitch + step);
            UNROLLED_FOR (int v = 0; v < vectors; v++)
                sums[i][v] = add_pairs(kind, pair, weights[v], sums[i][v]);
        }
    }
#endif
    UNROLLED_FOR (int v = 0; v < vectors; v++) {
        int64_t column = left + v * LANES, lanes = work->n - column;
        if (lanes <= 0) break;
        vec scale = load_first((const float *)views[SCALE].data + column, lanes), bias = splat(0);
        if (views[BIAS].data) bias = load_first((const float *)views[BIAS].data + column, lanes);
        UNROLLED_FOR (int i = 0; i < rows; i++)
            if (i < count)
                store_first(
                    (float *)views[Y].data + (top + i) * work->n + column,
                    __builtin_convertvector((ivec)sums[i][v], vec) * units[i] * scale + bias,
                    lanes);
    }
}

typedef void tile_function(const job *, const float *, const float *, int64_t, int64_t, int64_t);

/* The tile needs nearly every register. Inlined into a larger loop, it spills. */
#define TILE(name, kind, rows, vectors)                                                        \
    static __attribute__((noinline)) void name(const job *work, const float *a,                \
                                               const float *units, int64_t top, int64_t count, \
                                               int64_t left) {                                 \
        multiply_tile(kind, rows, vectors, work, a, units, top, count, left);                  \
    }
TILE(tall_tile, PAIRS, ROWS, VECTORS)
TILE(one_row, PAIRS, 1, 4)
#if defined(__AVX512BW__)
TILE(tall_vnni_tile, VNNI, ROWS, VECTORS)
#else
#define tall_vnni_tile tall_tile
#endif

static void run_task(void *data, int64_t task, int thread) {
    const job *work = data;
    scratch own = scratch_in(work, &(cs_arena){cs_scratch_of(work->scratch, thread)});
    const int64_t *ints = work->launch->ints;
    int64_t top = task / work->pieces * work->band, count = cs_min(work->band, work->m - top);
    int64_t depth = work->x.c * ints[CS_GROUPS] * ints[CS_GROUPS + 1];
    for (int64_t i = 0; i < count; i++)
        own.units[i] = round_row((int16_t *)(own.rows + i * work->pitch),
                                 window_of(work, top + i, own.window), depth);
#ifdef CS_DOTPROD
    for (int64_t i = 0; i < count; i++) split_row(own.rows + i * work->pitch, work->steps);
#endif
    /* The tile's spare rows read whatever is in the scratch, and are not stored. */
    int64_t tall = count % ROWS > 2 ? count : count - count % ROWS;
    int64_t strips = cs_ceil_div(work->n, STRIP), piece = task % work->pieces;
    tile_function *tile = cs_cpu.has_vnni ? tall_vnni_tile : tall_tile;
    for (int64_t s = strips * piece / work->pieces; s < strips * (piece + 1) / work->pieces; s++) {
        int64_t end = cs_min((s + 1) * STRIP, work->n);
        for (int64_t left = s * STRIP; left < end; left += VECTORS * LANES)
            for (int64_t i = 0; i < tall; i += ROWS)
                tile(work, own.rows + i * work->pitch, own.units + i, top + i, tall - i, left);
        for (int64_t i = tall; i < count; i++)
            one_row(work, own.rows + i * work->pitch, own.units + i, top + i, 1, s * STRIP);
    }
}

static int64_t plan(const cs_launch *launch) { return lay_out(&(job){0}, launch); }

static void run(cs_launch *launch) {
    job work;
    lay_out(&work, launch);
    cs_parallel(launch->threads, cs_ceil_div(work.m, work.band) * work.pieces, run_task, &work);
}

const cs_kernel OF_VARIANT(quantized)[] = {
    {"quantized_conv2d", CS_FLOAT32, CS_FLUSHES_DENORMALS, plan, run, NULL, "TTc"},
    {0},
};
