/* Packing the operands of the matrix product, and rounding them to 16-bit integers.
 *
 * A row of a block gets the scale max(norm / LARGEST_NORM, largest magnitude / 32767). By Cauchy
 * and Schwarz, no sum of products of two such rows then overflows 32 bits. Rounding moves an
 * element by at most norm / 65534, and so a sum by at most sqrt(INT16_DEPTH) / 32767 of the norms'
 * product. */
#include <math.h>

#include "gemm.h"
#include "lanes.h"

/* Rounding adds at most 8 to it, and 46,340 squared still fits. */
enum { LARGEST_NORM = 46300 };
enum { LINES_AHEAD = 12, DEALT_STEPS = 8 };

/* A patch as lines, each made of the same runs of adjacent elements. */
typedef struct {
    const float *data;
    int64_t count, length, runs;
    int64_t offsets[BLOCK_DEPTH];
    struct {
        int64_t offset, length;
    } run[BLOCK_DEPTH];
} lines;

static void find_lines(lines *found, const operand *x, patch part) {
    int by_depth = is_depth_major(x);
    const axis *along = by_depth ? &x->outer : &x->depth;
    int64_t at = by_depth ? part.first : part.top;
    found->data = x->data, found->runs = 0;
    found->count = by_depth ? part.depth : part.count;
    found->length = by_depth ? part.count : part.depth;
    list_offsets(found->offsets, by_depth ? &x->depth : &x->outer, by_depth ? part.top : part.first,
                 found->count);
    for (int64_t end = at + found->length, length; at < end; at += length) {
        length = along->stride == 1 ? cs_min(end - at, along->inner - at % along->inner) : 1;
        found->run[found->runs].offset = offset_at(along, at);
        found->run[found->runs++].length = length;
    }
}

/* With zeros up to a whole vector. If there are several runs, it may write one vector more. */
INLINE void copy_line(float *to, const lines *x, int64_t line) {
    const float *from = x->data + x->offsets[line];
    for (int64_t r = 0; r < x->runs; to += x->run[r++].length)
        for (int64_t i = 0, length = x->run[r].length; i < length; i += LANES)
            store(to + i, load_first(from + x->run[r].offset + i, length - i));
    if (x->runs > 1) store(to, splat(0));
}

/* The line where it lies, or else in `space`. */
INLINE const float *adjacent_line(float *space, const lines *x, int64_t line) {
    if (x->runs == 1) return x->data + x->offsets[line] + x->run[0].offset;
    copy_line(space, x, line);
    return space;
}

/* Lines that are far apart are too short for the processor to fetch ahead by itself. */
INLINE void fetch_source(const lines *x, int64_t line) {
    if (line >= x->count) return;
    fetch(x->data + x->offsets[line] + x->run[0].offset, x->run[0].length);
}

static void copy_lines(float *to, int64_t pitch, const lines *x) {
    for (int64_t line = 0; line < x->count; line++, to += pitch) {
        fetch_source(x, line + LINES_AHEAD);
        copy_line(to, x, line);
    }
}

/* As integers, a NaN is larger than any number. */
INLINE ivec magnitude(vec value) { return (ivec)value & INT32_MAX; }

INLINE ivec larger_bits(ivec a, ivec b) {
    UNROLLED_FOR (int i = 0; i < LANES; i++) a[i] = a[i] > b[i] ? a[i] : b[i];
    return a;
}

/* What to multiply by so that squares neither overflow nor underflow, and its inverse root. */
INLINE vec safe_factor(vec largest, vec *inverse_root) {
    ivec tiny = (largest > 0) & (largest < 0x1p-50f), huge = largest > 0x1p50f;
    *inverse_root = pick(tiny, splat(0x1p-50f), pick(huge, splat(0x1p50f), splat(1)));
    return pick(tiny, splat(0x1p100f), pick(huge, splat(0x1p-100f), splat(1)));
}

/* The roots of the scales, from squares that were summed after `safe_factor`. A NaN stands for any
 * value that is not finite. */
INLINE vec roots_of(vec largest, vec squares) {
    vec inverse_root, factor = safe_factor(largest, &inverse_root);
    vec scale =
        larger(square_root(squares) * (1.0f / LARGEST_NORM), largest * factor * (1.0f / 32767));
    return pick(largest < INFINITY, square_root(scale) * inverse_root, splat(NAN));
}

INLINE vec inverse_of(vec root) { return keep(root > 0, 1 / root); }

INLINE vec rounded_pair(vec low, vec high, vec inverse) {
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    uvec first = (uvec)(low * inverse * inverse + rounder);
    uvec second = (uvec)(high * inverse * inverse + rounder);
    return (vec)((first & 0xFFFF) | second << 16);
}

/* Each column of from[depth + 1][width] gets a scale. The spare row is for an odd depth. */
INLINE void round_vectors(int vectors, float *to, float *roots, float *from, int64_t width,
                          int64_t depth) {
    ivec largest[MOST_VECTORS] = {0};
    vec squares[MOST_VECTORS] = {0}, inverses[MOST_VECTORS], unused;
    for (int64_t p = 0; p < depth; p++)
        UNROLLED_FOR (int v = 0; v < vectors; v++) {
            vec value = load(from + p * width + v * LANES);
            largest[v] = larger_bits(largest[v], magnitude(value));
            squares[v] += value * value;
        }
    UNROLLED_FOR (int v = 0; v < vectors; v++) {
        vec factor = safe_factor((vec)largest[v], &unused);
        if (any_lane(factor != 1)) {
            squares[v] = splat(0);
            for (int64_t p = 0; p < depth; p++) {
                vec value = load(from + p * width + v * LANES) * factor;
                squares[v] += value * value;
            }
        }
        vec root = roots_of((vec)largest[v], squares[v]);
        inverses[v] = inverse_of(root);
        store(roots + v * LANES, root);
        store(from + depth * width + v * LANES, splat(0));
    }
    int64_t half = steps_in(depth, 1) * width;
    for (int64_t at = 0; at < half; at += width)
        UNROLLED_FOR (int v = 0; v < vectors; v++) {
            const float *low = from + at + v * LANES;
            store(to + at + v * LANES, rounded_pair(load(low), load(low + half), inverses[v]));
        }
}

/* to[step][width], which may be the scratch. */
static void round_columns(float *to, float *roots, const lines *x, float *scratch) {
    int64_t width = cs_round_up(x->length, LANES), c = 0;
    copy_lines(scratch, width, x);
    for (; c + MOST_VECTORS * LANES <= width; c += MOST_VECTORS * LANES)
        round_vectors(MOST_VECTORS, to + c, roots + c, scratch + c, width, x->count);
    for (; c < width; c += LANES) round_vectors(1, to + c, roots + c, scratch + c, width, x->count);
}

/* Lane i of the result is the largest, or the sum, of the lanes of vector i. */
INLINE vec reduce_each(vec *values, int by_sum) {
    UNROLLED_FOR (int half = LANES / 2; half; half /= 2)
        UNROLLED_FOR (int i = 0; i < half; i++) {
            ivec upper = (lane_numbers() & half) != 0;
            vec own = pick(upper, values[i + half], values[i]);
            vec other = swap_lanes(pick(upper, values[i], values[i + half]), half);
            values[i] = by_sum ? own + other : (vec)larger_bits((ivec)own, (ivec)other);
        }
    return values[0];
}

INLINE void measure_row(const float *row, int64_t length, float factor, vec *largest,
                        vec *squares) {
    ivec most = {0};
    vec even = splat(0), odd = even;
    for (int64_t i = 0; i < length; i += LANES) {
        vec value = load_first(row + i, length - i), scaled = value * factor;
        vec sum = even + scaled * scaled;
        even = odd, odd = sum, most = larger_bits(most, magnitude(value));
    }
    *largest = (vec)most, *squares = even + odd;
}

/* to[line][pitch], and roots up to a whole vector. */
static void round_rows(float *to, int64_t pitch, float *roots, const lines *x, float *scratch) {
    const int64_t length = x->length, steps = steps_in(length, 1);
    for (int64_t first = 0; first < x->count; first += LANES) {
        int64_t count = cs_min(LANES, x->count - first);
        const float *rows[LANES];
        vec largests[LANES] = {0}, squares[LANES] = {0}, unused;
        for (int64_t i = 0; i < count; i++) {
            fetch_source(x, first + i + LINES_AHEAD / 4);
            rows[i] = adjacent_line(scratch + i * (band_pitch(length) + LANES), x, first + i);
            measure_row(rows[i], length, 1, largests + i, squares + i);
        }
        vec largest = reduce_each(largests, 0), factor = safe_factor(largest, &unused);
        if (any_lane(factor != 1))
            for (int64_t i = 0; i < count; i++)
                measure_row(rows[i], length, factor[i], &unused, squares + i);
        vec root = roots_of(largest, reduce_each(squares, 1));
        float inverses[LANES];
        store(roots + first, root), store(inverses, inverse_of(root));
        for (int64_t i = 0; i < count; i++, to += pitch) {
            const float *row = rows[i];
            vec inverse = splat(inverses[i]);
            for (int64_t s = 0; s < steps; s += LANES) {
                vec high = load_first(row + steps + s, length - steps - s);
                store(to + s, rounded_pair(load_first(row + s, steps - s), high, inverse));
            }
        }
    }
}

/* Some steps of each strip, which are few enough to stay in cache. Words past `rows` are unused. */
INLINE void deal_to_strips(float *to, int64_t steps, const float *const *from, int64_t count,
                           int64_t rows) {
    int64_t row = 0;
    for (; row + TILE_ROWS <= rows; row += TILE_ROWS, to += steps * TILE_ROWS)
        for (int64_t s = 0; s < count; s++)
            memcpy(to + s * TILE_ROWS, from[s] + row, TILE_ROWS * sizeof(float));
    for (; row < rows; row++, to++)
        for (int64_t s = 0; s < count; s++)
            memcpy(to + s * TILE_ROWS, from[s] + row, sizeof(float));
}

void pack_band(float *to, const operand *a, patch part, int int16, float *scratch) {
    lines x;
    find_lines(&x, a, part);
    int64_t steps = steps_in(part.depth, int16), width = cs_round_up(part.count, LANES);
    float *roots = to;
    to += BAND;
    if (!is_depth_major(a)) {
        if (int16)
            round_rows(to, band_pitch(steps), roots, &x, scratch);
        else
            copy_lines(to, band_pitch(steps), &x);
        return;
    }
    if (int16) round_columns(scratch, roots, &x, scratch);
    for (int64_t first = 0; first < steps; first += DEALT_STEPS) {
        const float *from[DEALT_STEPS];
        int64_t count = cs_min(DEALT_STEPS, steps - first);
        for (int64_t s = 0; s < count; s++) {
            if (!int16) fetch_source(&x, first + s + DEALT_STEPS);
            from[s] = int16 ? scratch + (first + s) * width
                            : adjacent_line(scratch + s * (width + LANES), &x, first + s);
        }
        deal_to_strips(to + first * TILE_ROWS, steps, from, count, part.count);
    }
}

void pack_panel(float *to, const operand *b, patch part, int int16, float *scratch) {
    lines x;
    find_lines(&x, b, part);
    int64_t steps = steps_in(part.depth, int16), width = cs_round_up(part.count, LANES);
    float *roots = to + steps * width;
    if (is_depth_major(b)) {
        if (int16) {
            round_columns(to, roots, &x, scratch);
        } else if (x.runs == 1) {
            copy_lines(to, width, &x);
        } else {
            copy_lines(scratch, width, &x);
            memcpy(to, scratch, steps * width * sizeof(float));
        }
        return;
    }
    const float *from = scratch;
    int64_t pitch = band_pitch(steps) + LANES;
    if (int16)
        round_rows(scratch, pitch, roots, &x, scratch + WIDEST * pitch);
    else if (x.runs > 1)
        copy_lines(scratch, pitch, &x);
    else
        from = adjacent_line(NULL, &x, 0), pitch = b->outer.stride;
    for (int64_t s = 0; width > part.count && s < steps; s++)
        store(to + (s + 1) * width - LANES, splat(0));
    OF_VARIANT(transpose)(to, width, from, pitch, steps, part.count);
}
