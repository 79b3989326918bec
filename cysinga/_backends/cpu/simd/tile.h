/* The register tile of the matrix products and convolutions. */
#ifndef CS_TILE_H
#define CS_TILE_H

#include "epilogue.h"

/* The register tile is TILE_ROWS by at most WIDEST, which is one PANEL or two. */
enum { TILE_ROWS = 6, TILE_VECTORS = 2, PANEL = TILE_VECTORS * LANES };
enum { MOST_VECTORS = REGISTERS / 8, WIDEST = MOST_VECTORS * LANES, MOST_PANELS = WIDEST / PANEL };

/* Four rows still keep the multipliers busy; one or two would not. */
enum { FEWER_ROWS = 4 };

/* The height of the next tile. It may overshoot, to the next even number or to FEWER_ROWS. */
INLINE int64_t rows_to_take(int64_t left) {
    return left <= FEWER_ROWS || (left > TILE_ROWS && left <= 2 * FEWER_ROWS) ? FEWER_ROWS
                                                                              : TILE_ROWS;
}

/* Up to `count` elements, and then zeros. */
INLINE void copy_panel_row(real *to, const real *from, int64_t count) {
    UNROLLED_FOR (int c = 0; c < PANEL; c += LANES)
        store(to + c, c < count ? load_first(from + c, count - c) : splat(0));
}

typedef vec tile[TILE_ROWS][MOST_VECTORS];

INLINE void clear_tile(tile sums, int rows) {
    UNROLLED_FOR (int i = 0; i < rows; i++)
        UNROLLED_FOR (int v = 0; v < MOST_VECTORS; v++) sums[i][v] = splat(0);
}

INLINE vec multiply_add(vec a, vec b, vec sum) {
#if defined(__FMA__) && CS_VECTOR_BYTES == 32 && !defined(CS_DOUBLE)
    /* The tile needs 15 of the 16 registers. Left to choose the form, GCC moves and spills sums. */
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#elif defined(__AVX512F__) && !defined(CS_DOUBLE)
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return a * b + sum;
#endif
}

/* The same, if all lanes of `a` are equal. NEON can take one lane, which a plain load fills. */
INLINE vec multiply_add_splat(vec a, vec b, vec sum) {
#if defined(__aarch64__) && !defined(CS_DOUBLE)
    /* Left to choose the order, compilers load far ahead, and move and spill sums. */
    __asm__ volatile("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum) : "w"(b), "w"(a[0]));
    return sum;
#else
    return multiply_add(a, b, sum);
#endif
}

/* Where a vector of a tile's row is, if its panels are `apart`. */
INLINE int64_t vector_offset(int v, int64_t apart) {
    return v / TILE_VECTORS * apart + v % TILE_VECTORS * LANES;
}

/* sums[i] += a[i][at] * a row of the panels at b */
INLINE void add_outer_product(tile sums, int rows, int panels, const real *const *a, int64_t at,
                              const real *b, int64_t apart) {
    vec right[MOST_VECTORS];
    UNROLLED_FOR (int v = 0; v < panels * TILE_VECTORS; v++)
        right[v] = load(b + vector_offset(v, apart));
    UNROLLED_FOR (int i = 0; i < rows; i++) {
        vec left = splat(a[i][at]);
        UNROLLED_FOR (int v = 0; v < panels * TILE_VECTORS; v++)
            sums[i][v] = multiply_add_splat(left, right[v], sums[i][v]);
    }
}

/* Hides a number from the compiler, which would otherwise give each of its multiples a register, or
 * unroll a loop that it counts. */
INLINE int64_t opaque(int64_t number) {
    __asm__("" : "+r"(number));
    return number;
}

enum { UNROLLED = 4 }; /* steps */

/* The same for `depth` consecutive rows, with `at` moving on by `stride` for each. It fetches a few
 * cache lines from `soon` on for every UNROLLED steps. */
INLINE void add_products(tile sums, int rows, int panels, const real *const *a, int64_t stride,
                         const real *b, int64_t apart, int64_t depth, const real *soon, int lines) {
    int64_t at = 0;
    for (; depth >= UNROLLED; depth -= UNROLLED, soon += lines * LINE) {
        fetch(soon, lines * LINE);
        UNROLLED_FOR (int i = 0; i < UNROLLED; i++, b += PANEL) {
            add_outer_product(sums, rows, panels, a, at, b, apart);
            at = __builtin_constant_p(stride) && i + 1 < UNROLLED ? at + stride
                                                                  : opaque(at + stride);
        }
    }
    for (depth = opaque(depth); depth > 0; depth--, at += stride, b += PANEL)
        add_outer_product(sums, rows, panels, a, at, b, apart);
}

/* The size of equal pieces of `total`, each about `most` or less, in whole `unit`s. */
INLINE int64_t even_piece(int64_t total, int64_t most, int64_t unit) {
    return cs_round_up(cs_ceil_div(total, cs_ceil_div(total, cs_max(most, 1))), unit);
}

#endif
