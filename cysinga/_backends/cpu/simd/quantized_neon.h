/* The sums of quantized.c's tile on Arm, which has no instruction for pairs of 16-bit products.
 *
 * One load takes a step of eight columns, which have two vectors of sums. A tile lies within one
 * panel. Of each vector of inputs, only the first lanes are used. */
#ifndef CS_QUANTIZED_NEON_H
#define CS_QUANTIZED_NEON_H

#include "vector.h"

/* Given intrinsics, GCC moves and spills sums. Without `own`, it keeps the tile in memory. */
#define ADD_PRODUCTS(instruction, sum, weights, inputs)                        \
    do {                                                                       \
        vec own = sum;                                                         \
        __asm__ volatile(instruction : "+w"(own) : "w"(weights), "x"(inputs)); \
        sum = own;                                                             \
    } while (0)

#ifdef CS_DOTPROD
/* A dot product takes four bytes of each operand, and so two steps. An input is 256 times a signed
 * byte plus an unsigned one. The latter meets weights that are made unsigned by adding 128, so its
 * sums start from what takes that away again. They wrap, and come out exact. */

/* Turns each four integers into their high bytes and then their low. The start follows them. */
static void split_row(float *row, int64_t steps) {
    const uint8x8_t order = {1, 3, 5, 7, 0, 2, 4, 6};
    uint32x2_t totals = {0};
    if (steps % 2) row[steps++] = 0;
    for (uint8_t *at = (uint8_t *)row; at < (uint8_t *)(row + steps); at += sizeof order) {
        uint8x8_t bytes = vtbl1_u8(vld1_u8(at), order);
        totals = vdot_u32(totals, bytes, vdup_n_u8(128));
        vst1_u8(at, bytes);
    }
    memcpy(row + steps, &(uint32_t){-totals[1]}, sizeof *row);
}

INLINE void add_two_steps(int rows, int vectors, vec high[][4], vec low[][4], const float *a,
                          int64_t pitch, const int8_t *b, int64_t apart) {
    UNROLLED_FOR (int v = 0; v < vectors; v += 2, b += 4 * LANES) {
        int16x8_t first = (int16x8_t)vld1q_s8(b), second = (int16x8_t)vld1q_s8(b + apart);
        int8x16_t weights[] = {(int8x16_t)vzip1q_s16(first, second),
                               (int8x16_t)vzip2q_s16(first, second)};
        UNROLLED_FOR (int i = 0; i < rows; i++) {
            vec bytes = load(a + i * pitch);
            UNROLLED_FOR (int n = 0; n < 2; n++) {
                ADD_PRODUCTS("sdot %0.4s, %1.16b, %2.4b[0]", high[i][v + n], weights[n], bytes);
                ADD_PRODUCTS("udot %0.4s, %1.16b, %2.4b[1]", low[i][v + n], weights[n] ^ INT8_MIN,
                             bytes);
            }
        }
    }
}

INLINE void add_steps(int rows, int vectors, vec sums[][4], const float *a, int64_t pitch,
                      const int8_t *b, int64_t steps) {
    vec low[ROWS][4];
    UNROLLED_FOR (int i = 0; i < rows; i++)
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            low[i][v] = splat_bits(a + i * pitch + cs_round_up(steps, 2));
    for (; steps > 0; steps -= 2, a += 2, b += 4 * COLUMNS) {
        if (rows == 1) __builtin_prefetch(b + AHEAD);
        /* An odd last step is read twice, and the second time meets zeros. */
        add_two_steps(rows, vectors, sums, low, a, pitch, b, steps > 1 ? 2 * COLUMNS : 0);
    }
    UNROLLED_FOR (int i = 0; i < rows; i++)
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            sums[i][v] = (vec)(((uvec)sums[i][v] << 8) + (uvec)low[i][v]);
}
#else
INLINE void add_steps(int rows, int vectors, vec sums[][4], const float *a, int64_t pitch,
                      const int8_t *b, int64_t steps) {
    for (; steps; steps--, a++, b += 2 * COLUMNS) {
        int16x8_t first[2], second[2];
        if (rows == 1) __builtin_prefetch(b + AHEAD);
        UNROLLED_FOR (int n = 0; n < vectors / 2; n++) {
            int16x8_t both = (int16x8_t)vld1q_s8(b + n * 4 * LANES);
            first[n] = vshrq_n_s16(vshlq_n_s16(both, 8), 8), second[n] = vshrq_n_s16(both, 8);
        }
        UNROLLED_FOR (int i = 0; i < rows; i++) {
            vec pair = load(a + i * pitch);
            UNROLLED_FOR (int v = 0; v < vectors; v += 2) {
                ADD_PRODUCTS("smlal %0.4s, %1.4h, %2.h[0]", sums[i][v], first[v / 2], pair);
                ADD_PRODUCTS("smlal2 %0.4s, %1.8h, %2.h[0]", sums[i][v + 1], first[v / 2], pair);
            }
            UNROLLED_FOR (int v = 0; v < vectors; v += 2) {
                ADD_PRODUCTS("smlal %0.4s, %1.4h, %2.h[1]", sums[i][v], second[v / 2], pair);
                ADD_PRODUCTS("smlal2 %0.4s, %1.8h, %2.h[1]", sums[i][v + 1], second[v / 2], pair);
            }
        }
    }
}
#endif

#endif
