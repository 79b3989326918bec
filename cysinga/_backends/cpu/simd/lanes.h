/* From a vector to one number. */
#ifndef CS_LANES_H
#define CS_LANES_H

#include "vector.h"

INLINE real sum_of_lanes(vec value) {
    UNROLLED_FOR (int distance = LANES / 2; distance; distance /= 2)
        value += swap_lanes(value, distance);
    return value[0];
}

/* A NaN may be missed. */
INLINE vec larger(vec a, vec b) {
#if defined(__AVX2__) && CS_VECTOR_BYTES == 32 && !defined(CS_DOUBLE)
    return _mm256_max_ps(a, b);
#else
    return pick(a > b, a, b);
#endif
}

INLINE real largest_lane(vec value) {
    UNROLLED_FOR (int distance = LANES / 2; distance; distance /= 2)
        value = larger(value, swap_lanes(value, distance));
    return value[0];
}

#endif
