/* Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). A block of values depends only on the key
 * and its own counters, so threads cannot change it, and it can be drawn again. */
#ifndef CS_PHILOX_H
#define CS_PHILOX_H

#include "scalar_math.h"

enum { COUNTERS = 64, WORDS = 4 * COUNTERS, BLOCK = WORDS * 4 / sizeof(real) };

static void draw_words(uint32_t *words, uint64_t key, uint64_t first) {
    INDEPENDENT_FOR (int i = 0; i < COUNTERS; i++) {
        uint32_t a = (uint32_t)first + i, b = (uint32_t)(first >> 32), c = 0, d = 0;
        uint32_t low_key = (uint32_t)key, high_key = (uint32_t)(key >> 32);
        UNROLLED_FOR (int round = 0; round < 10; round++) {
            uint64_t from_a = (uint64_t)a * 0xD2511F53u, from_c = (uint64_t)c * 0xCD9E8D57u;
            a = (uint32_t)(from_c >> 32) ^ b ^ low_key, b = (uint32_t)from_c;
            c = (uint32_t)(from_a >> 32) ^ d ^ high_key, d = (uint32_t)from_a;
            low_key += 0x9E3779B9u, high_key += 0xBB67AE85u;
        }
        words[i] = a, words[COUNTERS + i] = b;
        words[2 * COUNTERS + i] = c, words[3 * COUNTERS + i] = d;
    }
}

INLINE uint64_t long_word(const uint32_t *words, int i) {
    return (uint64_t)words[i] << 32 | words[WORDS / 2 + i];
}

/* In [0, 1). */
INLINE real fraction(const uint32_t *words, int i) {
    if (sizeof(real) == 4) return (real)(int32_t)(words[i] >> 8) * (real)0x1p-24;
    return (real)(int64_t)(long_word(words, i) >> 11) * (real)0x1p-53;
}

#endif
