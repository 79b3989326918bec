/* Reducers for the integer types. Sums and products are in 64 bits, and wrap. */
#include "vector.h"

#define PART int64_t
#define TOTAL integer

/* Several vectors of running results, so that no step waits for the one before. */
#define ROW(name, Part, TERM, COMBINE)                                               \
    static void TYPED(name##_row)(cs_total * total, const void *data, int64_t count, \
                                  const void *centre_data, int64_t first) {          \
        enum { WIDE = 4 * CS_VECTOR_BYTES / sizeof(Part) };                          \
        const T *x = data, centre = *(const T *)centre_data;                         \
        (void)centre, (void)first;                                                   \
        if (count <= 0) return;                                                      \
        Part result = TERM((Part)x[0], centre), parts[WIDE];                         \
        int64_t i = 1;                                                               \
        if (count > 4 * WIDE) {                                                      \
            for (int j = 0; j < WIDE; j++) parts[j] = TERM((Part)x[i + j], centre);  \
            for (i += WIDE; i + WIDE <= count; i += WIDE)                            \
                _Pragma("GCC unroll 4") for (int j = 0; j < WIDE; j++) {             \
                    Part part = parts[j], term = TERM((Part)x[i + j], centre);       \
                    parts[j] = COMBINE(part, term);                                  \
                }                                                                    \
            for (int j = 0; j < WIDE; j++) result = COMBINE(result, parts[j]);       \
        }                                                                            \
        for (; i < count; i++) {                                                     \
            Part term = TERM((Part)x[i], centre);                                    \
            result = COMBINE(result, term);                                          \
        }                                                                            \
        total->integer = COMBINE(total->integer, result);                            \
    }

#define T uint8_t
#define TYPED(name) OF_VARIANT(name##_uint8)
#include "reducers.h"

#define T int32_t
#define TYPED(name) OF_VARIANT(name##_int32)
#include "reducers.h"

#define T int64_t
#define TYPED(name) OF_VARIANT(name##_int64)
#include "reducers.h"
