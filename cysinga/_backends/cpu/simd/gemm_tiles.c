/* The register tiles of the matrix product. */
#include "gemm.h"
#include "pairs.h"

INLINE void take_step(int kind, int rows, int vectors, vec sums[][MOST_VECTORS],
                      const float *const *a, int64_t at, const float *b) {
    vec right[MOST_VECTORS];
    UNROLLED_FOR (int v = 0; v < vectors; v++) right[v] = load(b + v * LANES);
    UNROLLED_FOR (int i = 0; i < rows; i++) {
        vec left = kind < PAIRS ? splat(a[i][at]) : splat_bits(a[i] + at);
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            sums[i][v] = kind < PAIRS ? multiply_add_splat(left, right[v], sums[i][v])
                                      : add_pairs(kind, left, right[v], sums[i][v]);
    }
}

/* Runs the statement on `sum`, which has `lanes` in use and is at `at` in a tensor with these rows.
 */
#define EACH_SUM(table, left, ...)                                       \
    UNROLLED_FOR (int i = 0; i < rows; i++) {                            \
        const int64_t first = (table)[i] + left;                         \
        UNROLLED_FOR (int v = 0; v < vectors; v++) {                     \
            const int64_t at = first + v * LANES;                        \
            const int64_t lanes = v == vectors - 1 ? last_lanes : LANES; \
            vec sum = sums[i][v];                                        \
            __VA_ARGS__;                                                 \
            sums[i][v] = sum;                                            \
        }                                                                \
    }

INLINE void store_sums(int rows, int vectors, tile sums, const tile_job *job, int64_t last_lanes) {
    const int64_t left = job->left, stored = job->rows, *c_rows = job->c_rows;
    const float *start = job->start;
    float *c = job->c;
    if (start) EACH_SUM(job->start_rows, 0, sum += load_first(start + at, lanes));
    if (job->after) {
        const epilogue after = *job->after;
        if (after.addend) EACH_SUM(c_rows, left, sum += load_first(after.addend + at, lanes));
        if (after.relu == CLAMP) {
            EACH_SUM(c_rows, left, sum = clamped(sum, after.low, after.high));
        } else if (after.relu) {
            EACH_SUM(c_rows, left, sum = where_positive(sum, sum));
        }
        if (after.mask)
            EACH_SUM(c_rows, left, sum = where_positive(load_first(after.mask + at, lanes), sum));
    }
    EACH_SUM(c_rows, left, if (i < stored) store_first(c + at, sum, lanes));
}

/* Every instruction beside the products shows in the time, even a prefetch of b. */
#define TAKE_STEPS(count)                                                     \
    UNROLLED_FOR (int step = 0; step < count; step++, b += vectors * LANES) { \
        if (kind == GATHERED) at = *places++;                                 \
        take_step(kind, rows, vectors, sums, a, at, b);                       \
        at = opaque(at + stride);                                             \
    }

INLINE void multiply(int kind, int rows, int vectors, tile_job *job) {
    tile sums = {0};
    const float *a[TILE_ROWS], *b = job->b, **soon = job->soon;
    const int64_t *places = job->a_places, stride = kind == GATHERED ? 0 : job->a_stride;
    int64_t at = 0, steps = job->steps;
    UNROLLED_FOR (int i = 0; i < rows; i++) a[i] = job->a + job->a_rows[i];
    for (int64_t part = 0; steps >= UNROLLED && soon < job->end; steps -= UNROLLED) {
        if (job->pace) {
            for (int64_t n = job->pace; n && soon < job->end; n--) fetch(*soon++, WIDEST);
        } else {
            fetch(*soon + part, 1);
            if ((part += LINE) >= WIDEST) part = 0, soon++;
        }
        TAKE_STEPS(UNROLLED)
    }
    job->soon = soon;
    for (; steps >= UNROLLED; steps -= UNROLLED) TAKE_STEPS(UNROLLED)
    for (steps = opaque(steps); steps; steps--) TAKE_STEPS(1)
    /* In this order, nothing overflows or underflows unless the result does. */
    UNROLLED_FOR (int i = 0; kind >= PAIRS && i < rows; i++)
        UNROLLED_FOR (int v = 0; v < vectors; v++) {
            vec root = job->a_roots[i] * load(b + v * LANES);
            sums[i][v] = __builtin_convertvector((ivec)sums[i][v], vec) * root * root;
        }
    store_sums(rows, vectors, sums, job, job->last_lanes);
}

#define TILE(kind, rows, vectors)                                        \
    static void kind##_##rows##_##vectors(tile_job *job) {               \
        if (vectors <= MOST_VECTORS) multiply(kind, rows, vectors, job); \
    }
#define WIDTHS(EACH, kind, rows) \
    EACH(kind, rows, 1) EACH(kind, rows, 2) EACH(kind, rows, 3) EACH(kind, rows, 4)
#define ENTRY(kind, rows, vectors) kind##_##rows##_##vectors,
#define TABLE(name, kind)          \
    WIDTHS(TILE, kind, FEWER_ROWS) \
    WIDTHS(TILE, kind, TILE_ROWS)  \
    static tile_table name = {{WIDTHS(ENTRY, kind, FEWER_ROWS)}, {WIDTHS(ENTRY, kind, TILE_ROWS)}}

TABLE(strided, STRIDED);
TABLE(gathered, GATHERED);
TABLE(pairs, PAIRS);
#if defined(__AVX512BW__)
TABLE(vnni, VNNI);
#endif

const tile_table *tiles_for(int int16, int is_gathered) {
#if defined(__AVX512BW__)
    if (int16 && cs_cpu.has_vnni) return &vnni;
#endif
    return int16 ? &pairs : is_gathered ? &gathered : &strided;
}

/* How many times the rate of float32 this variant multiplies 16-bit integers at. */
static double int16_gain(void) {
#if defined(__AVX512BW__)
    return cs_cpu.has_vnni ? 1.7 : 1;
#elif defined(__AVX2__) && CS_VECTOR_BYTES == 32
    return cs_cpu.adds_beside_products ? 1.4 : 1;
#else /* NEON multiplies as many floats at a time as 16-bit integers, whole or by their bytes */
    return 1;
#endif
}

int int16_pays(int precision, int64_t m, int64_t n, int64_t k) {
    if (precision != CS_INT16_IF_QUICKER) return precision == CS_INT16_ALWAYS;
    /* In products of float32: rounding an element, finding a scale, and scaling a sum. */
    const double rounding = k > 4096 ? 22 : 14; /* such operands come from beyond the caches */
    const double measuring = 1300, scaling = 8;
    double per_element = rounding + measuring / k;
    return 1 / int16_gain() + per_element / m + per_element / n + scaling / k < 0.97;
}
