/* Products of 16-bit integers, two to a lane. */
#ifndef CS_PAIRS_H
#define CS_PAIRS_H

#include "vector.h"

enum { STRIDED, GATHERED, PAIRS, VNNI };

/* sum + the products of the low halves and of the high halves. The lanes hold integers. */
INLINE vec add_pairs(int kind, vec a, vec b, vec sum) {
#if defined(__AVX2__) && (CS_VECTOR_BYTES == 32 || defined(__AVX512BW__))
    vec products;
    if (kind == VNNI)
        __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    else
        __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                : "+v"(sum), "=&v"(products)
                : "v"(a), "v"(b));
    return sum;
#else
    ivec x = (ivec)a, y = (ivec)b, low_x = (ivec)((uvec)x << 16), low_y = (ivec)((uvec)y << 16);
    return (vec)((ivec)sum + (low_x >> 16) * (low_y >> 16) + (x >> 16) * (y >> 16));
#endif
}

INLINE vec splat_bits(const float *from) {
    int32_t bits;
    memcpy(&bits, from, sizeof bits);
    return (vec)(bits + (ivec){0});
}

#endif
