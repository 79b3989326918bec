/* Vectors of `real`, as wide as the variant being compiled.
 *
 * Every file here is compiled once for each variant, with CS_VARIANT and CS_VECTOR_BYTES set, and
 * those written in terms of `real` once more with CS_DOUBLE. */
#ifndef CS_VECTOR_H
#define CS_VECTOR_H

#include <string.h>

#include "../kernel.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#if defined(__clang__)
/* Given a count, Clang unrolls before it inlines, and a tile's sums then stay in memory. */
#define UNROLLED_FOR _Pragma("clang loop unroll(full)") for
#else
/* GCC gives this to the loop around it, if it ends the body of one that has no increment. */
#define UNROLLED_FOR _Pragma("GCC unroll 16") for
#endif
/* A loop whose iterations may run at once, even if its output is one of its inputs. */
#if defined(__clang__)
#define INDEPENDENT_FOR _Pragma("clang loop vectorize(assume_safety)") for
#else
#define INDEPENDENT_FOR _Pragma("GCC ivdep") for
#endif

#define JOIN_(a, b) a##_##b
#define JOIN(a, b) JOIN_(a, b)
#define OF_VARIANT(name) JOIN(name, CS_VARIANT)

#ifdef CS_DOUBLE
typedef double real;
typedef int64_t integer; /* as wide as real */
#define REAL_DTYPE CS_FLOAT64
#define OF_REAL(name) OF_VARIANT(JOIN(name, double))
#else
typedef float real;
typedef int32_t integer;
#define REAL_DTYPE CS_FLOAT32
#define OF_REAL(name) OF_VARIANT(JOIN(name, float))
#endif

enum { LANES = CS_VECTOR_BYTES / sizeof(real), LINE = 64 / sizeof(real) };
#if CS_VECTOR_BYTES == 64 || defined(__aarch64__)
enum { REGISTERS = 32 };
#else
enum { REGISTERS = 16 };
#endif

/* Elements worth handing to another thread. */
enum { TASK_ELEMENTS = 16384 };

typedef real vec __attribute__((vector_size(CS_VECTOR_BYTES)));
typedef integer ivec __attribute__((vector_size(CS_VECTOR_BYTES)));
typedef uint32_t uvec __attribute__((vector_size(CS_VECTOR_BYTES)));
typedef real unaligned_vec __attribute__((vector_size(CS_VECTOR_BYTES), aligned(4), may_alias));

INLINE vec splat(real value) { return value - (vec){0}; }
INLINE vec load(const real *from) { return *(const unaligned_vec *)from; }
INLINE void store(real *to, vec value) { *(unaligned_vec *)to = value; }
INLINE vec keep(ivec mask, vec value) { return (vec)(mask & (ivec)value); }

INLINE vec pick(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

/* Lane i takes the value of lane i ^ distance. */
INLINE vec swap_lanes(vec value, int distance) {
    vec swapped = value;
    UNROLLED_FOR (int i = 0; i < LANES; i++) swapped[i] = value[i ^ distance];
    return swapped;
}

INLINE int any_lane(ivec mask) {
#if defined(__AVX512F__)
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
#elif defined(__AVX2__) && CS_VECTOR_BYTES == 32
    return !_mm256_testz_si256((__m256i)mask, (__m256i)mask);
#elif defined(__aarch64__)
    return vmaxvq_u32((uint32x4_t)mask) != 0;
#else
    integer any = 0;
    UNROLLED_FOR (int i = 0; i < LANES; i++) any |= mask[i];
    return any != 0;
#endif
}

INLINE ivec lane_numbers(void) {
    ivec lane;
    UNROLLED_FOR (int i = 0; i < LANES; i++) lane[i] = i;
    return lane;
}

INLINE ivec first_lanes(int64_t count) { return lane_numbers() < (integer)count; }

INLINE vec square_root(vec value) {
    UNROLLED_FOR (int i = 0; i < LANES; i++)
        value[i] = sizeof(real) == 4 ? __builtin_sqrtf(value[i]) : __builtin_sqrt(value[i]);
    return value;
}

/* Start bringing `count` elements into the second cache. */
INLINE void fetch(const real *from, int64_t count) {
    for (int64_t i = 0; i < count; i += LINE) __builtin_prefetch(from + i, 0, 2);
}

/* The first `count` lanes, or all if there are fewer. Memory beyond them is not touched. */
INLINE vec load_first(const real *from, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
#if defined(__AVX512F__) && !defined(CS_DOUBLE)
    return _mm512_maskz_loadu_ps((__mmask16)((1u << count) - 1), from);
#elif defined(__AVX2__) && CS_VECTOR_BYTES == 32 && !defined(CS_DOUBLE)
    return _mm256_maskload_ps(from, (__m256i)first_lanes(count));
#elif defined(__aarch64__) /* a call of memcpy would spill every vector that is in use */
    vec value = {0};
    UNROLLED_FOR (int i = 0; i < LANES - 1; i++)
        if (i < count) value[i] = from[i];
    return value;
#else
    real lanes[LANES] = {0};
    memcpy(lanes, from, count * sizeof(real));
    return load(lanes);
#endif
}

INLINE void store_first(real *to, vec value, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) {
        store(to, value);
        return;
    }
#if defined(__AVX512F__) && !defined(CS_DOUBLE)
    _mm512_mask_storeu_ps(to, (__mmask16)((1u << count) - 1), value);
#elif defined(__aarch64__)
    UNROLLED_FOR (int i = 0; i < LANES - 1; i++)
        if (i < count) to[i] = value[i];
#else
    real lanes[LANES];
    const real *from = lanes;
    store(lanes, value);
    UNROLLED_FOR (int part = LANES / 2; part; part /= 2)
        if (count & part) {
            memcpy(to, from, part * sizeof(real));
            to += part, from += part;
        }
#endif
}

/* Calls body(..., channel, vectors, lanes) to cover `count` channels: four vectors at a time while
 * they last, then two, then one, of which `lanes` are in use. */
#define OVER_CHANNELS(count, body, ...)                                   \
    do {                                                                  \
        int64_t channel_ = 0;                                             \
        for (; channel_ + 4 * LANES <= (count); channel_ += 4 * LANES)    \
            body(__VA_ARGS__, channel_, 4, LANES);                        \
        if (channel_ + 2 * LANES <= (count))                              \
            body(__VA_ARGS__, channel_, 2, LANES), channel_ += 2 * LANES; \
        for (; channel_ < (count); channel_ += LANES)                     \
            body(__VA_ARGS__, channel_, 1, (count) - channel_);           \
    } while (0)

/* A 4-d operand: (batch, channels, height, width), or (filters, channels, height, width). */
typedef struct {
    real *data;
    int64_t n, c, h, w;
    int64_t n_stride, c_stride, h_stride, w_stride;
} grid;

INLINE grid grid_of(const cs_view *view) {
    const int64_t *shape = view->shape, *strides = view->strides;
    return (grid){(real *)view->data, shape[0],   shape[1],   shape[2],  shape[3],
                  strides[0],         strides[1], strides[2], strides[3]};
}

INLINE int64_t pixel_offset(const grid *image, int64_t n, int64_t h, int64_t w) {
    return n * image->n_stride + h * image->h_stride + w * image->w_stride;
}

/* to[r * to_stride + c] = from[c * from_stride + r], for four-byte elements. */
void OF_VARIANT(transpose)(void *to, int64_t to_stride, const void *from, int64_t from_stride,
                           int64_t rows, int64_t columns);

#endif
