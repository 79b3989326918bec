/* Reducers for `real`. No lane adds more than a few dozen terms before they join a double. */
#include "vector.h"

enum { STREAMS = 4 };

/* These instructions keep `a` if either is NaN. Setting every bit then makes a NaN of `b` too. */
#if defined(__AVX2__) && CS_VECTOR_BYTES == 32 && defined(CS_DOUBLE)
#define EXTREME(name, beats, a, b) (vec)((ivec)_mm256_##name##_pd(b, a) | ((b) != (b)))
#elif defined(__AVX2__) && CS_VECTOR_BYTES == 32
#define EXTREME(name, beats, a, b) (vec)((ivec)_mm256_##name##_ps(b, a) | ((b) != (b)))
#else
#define EXTREME(name, beats, a, b) pick(((b)beats(a)) | ((b) != (b)), b, a)
#endif

/* How many terms a lane takes before they join the total. Only sums lose by waiting. */
#define TERMS_ADD 16
#define TERMS_SMALLER 4096
#define TERMS_LARGER 4096

#define VECTOR_ADD(a, b) ((a) + (b))
#define VECTOR_SMALLER(a, b) EXTREME(min, <, a, b)
#define VECTOR_LARGER(a, b) EXTREME(max, >, a, b)
#define VECTOR_ITSELF(x, centre) (x)
#define VECTOR_MAGNITUDE(x, centre) keep(~(ivec)splat(-0.0f), x)
#define VECTOR_SQUARED(x, centre) SQUARED(x, centre)

#define NEUTRAL_ADD 0
#define NEUTRAL_SMALLER __builtin_inff()
#define NEUTRAL_LARGER -__builtin_inff()

/* A row's squares overflow long before their root does, so they are then added again in double. */
static double squares_in_double(const real *x, int64_t count, double centre) {
    double total = 0;
    for (int64_t i = 0; i < count; i++) total += (x[i] - centre) * (x[i] - centre);
    return total;
}

#define PART_ITSELF(part, x, count, centre) (part)
#define PART_MAGNITUDE(part, x, count, centre) (part)
#define PART_SQUARED(part, x, count, centre) \
    (__builtin_isinf(part) ? squares_in_double(x, count, centre) : (part))

#define ROW(name, Part, TERM, COMBINE)                                               \
    static void TYPED(name##_row)(cs_total * total, const void *data, int64_t count, \
                                  const void *centre_data, int64_t first) {          \
        const real *x = data, centre = *(const real *)centre_data;                   \
        const vec neutral = splat(NEUTRAL_##COMBINE);                                \
        enum { BLOCK = TERMS_##COMBINE * STREAMS * LANES };                          \
        (void)centre, (void)first;                                                   \
        for (; count > 0; count -= BLOCK, x += BLOCK) {                              \
            int64_t i = 0, end = cs_min(count, BLOCK);                               \
            vec parts[STREAMS] = {neutral, neutral, neutral, neutral};               \
            for (; i + STREAMS * LANES <= end; i += STREAMS * LANES)                 \
                UNROLLED_FOR (int s = 0; s < STREAMS; s++) {                         \
                    vec term = VECTOR_##TERM(load(x + i + s * LANES), centre);       \
                    parts[s] = VECTOR_##COMBINE(parts[s], term);                     \
                }                                                                    \
            UNROLLED_FOR (int s = 1; s < STREAMS; s++)                               \
                parts[0] = VECTOR_##COMBINE(parts[0], parts[s]);                     \
            for (; i < end; i += LANES) {                                            \
                vec term = VECTOR_##TERM(load_first(x + i, end - i), centre);        \
                term = pick(first_lanes(end - i), term, neutral);                    \
                parts[0] = VECTOR_##COMBINE(parts[0], term);                         \
            }                                                                        \
            UNROLLED_FOR (int half = LANES / 2; half; half /= 2) {                   \
                vec other = swap_lanes(parts[0], half);                              \
                parts[0] = VECTOR_##COMBINE(parts[0], other);                        \
            }                                                                        \
            double part = PART_##TERM(parts[0][0], x, end, centre);                  \
            total->real = COMBINE(total->real, part);                                \
        }                                                                            \
    }

#define T real
#define PART real
#define TOTAL real
#define TYPED(name) OF_REAL(name)
#include "reducers.h"
