/* Reducers for `real`. No lane adds more than a few dozen terms before they join a double. */
#include "vector.h"

enum { STREAMS = 4, BLOCK = 16 * STREAMS * LANES };

#define VECTOR_ADD(a, b) ((a) + (b))
#define VECTOR_SMALLER(a, b) pick(((b) < (a)) | ((b) != (b)), b, a)
#define VECTOR_LARGER(a, b) pick(((b) > (a)) | ((b) != (b)), b, a)
#define VECTOR_ITSELF(x, centre) (x)
#define VECTOR_MAGNITUDE(x, centre) keep(~(ivec)splat(-0.0f), x)
#define VECTOR_SQUARED(x, centre) SQUARED(x, centre)

#define NEUTRAL_ADD 0
#define NEUTRAL_SMALLER __builtin_inff()
#define NEUTRAL_LARGER -__builtin_inff()

#define ROW(name, Part, TERM, COMBINE)                                                             \
    static void TYPED(name##_row)(cs_total * total, const void *data, int64_t count,               \
                                  const void *centre_data, int64_t first) {                        \
        const real *x = data, centre = *(const real *)centre_data;                                 \
        const vec neutral = splat(NEUTRAL_##COMBINE);                                              \
        (void)centre, (void)first;                                                                 \
        for (; count > 0; count -= BLOCK, x += BLOCK) {                                            \
            int64_t i = 0, end = cs_min(count, BLOCK);                                             \
            vec parts[STREAMS] = {neutral, neutral, neutral, neutral};                             \
            for (; i + STREAMS * LANES <= end; i += STREAMS * LANES)                               \
                UNROLL for (int s = 0; s < STREAMS; s++) {                                         \
                    vec term = VECTOR_##TERM(load(x + i + s * LANES), centre);                     \
                    parts[s] = VECTOR_##COMBINE(parts[s], term);                                   \
                }                                                                                  \
            UNROLL for (int s = 1; s < STREAMS; s++)                                               \
                parts[0] = VECTOR_##COMBINE(parts[0], parts[s]);                                   \
            for (; i < end; i += LANES) {                                                          \
                vec term = VECTOR_##TERM(load_first(x + i, end - i), centre);                      \
                term = pick(first_lanes(end - i), term, neutral);                                  \
                parts[0] = VECTOR_##COMBINE(parts[0], term);                                       \
            }                                                                                      \
            UNROLL for (int half = LANES / 2; half; half /= 2) {                                   \
                vec other = swap_lanes(parts[0], half);                                            \
                parts[0] = VECTOR_##COMBINE(parts[0], other);                                      \
            }                                                                                      \
            total->real = COMBINE(total->real, parts[0][0]);                                       \
        }                                                                                          \
    }

#define T real
#define PART real
#define TOTAL real
#define TYPED(name) OF_REAL(name)
#include "reducers.h"
