/* Transposing four-byte elements in registers. */
#include "vector.h"

#if defined(__AVX2__)
enum { SIDE = 8 };

INLINE void transpose_square(float *to, int64_t to_stride, const float *from, int64_t from_stride) {
    UNROLLED_FOR (int half = 0; half < SIDE; half += 4) {
        __m256 rows[4]; /* the loads have already swapped the off-diagonal quarters */
        UNROLLED_FOR (int i = 0; i < 4; i++)
            rows[i] = _mm256_loadu2_m128(from + (i + 4) * from_stride + half,
                                         from + i * from_stride + half);
        __m256 a = _mm256_unpacklo_ps(rows[0], rows[1]), b = _mm256_unpacklo_ps(rows[2], rows[3]);
        __m256 c = _mm256_unpackhi_ps(rows[0], rows[1]), d = _mm256_unpackhi_ps(rows[2], rows[3]);
        _mm256_storeu_ps(to + (half + 0) * to_stride, _mm256_shuffle_ps(a, b, 0x44));
        _mm256_storeu_ps(to + (half + 1) * to_stride, _mm256_shuffle_ps(a, b, 0xEE));
        _mm256_storeu_ps(to + (half + 2) * to_stride, _mm256_shuffle_ps(c, d, 0x44));
        _mm256_storeu_ps(to + (half + 3) * to_stride, _mm256_shuffle_ps(c, d, 0xEE));
    }
}
#else
enum { SIDE = 4 };
typedef float line __attribute__((vector_size(16), aligned(4), may_alias));

INLINE void transpose_square(float *to, int64_t to_stride, const float *from, int64_t from_stride) {
    line rows[SIDE];
    UNROLLED_FOR (int i = 0; i < SIDE; i++) rows[i] = *(const line *)(from + i * from_stride);
    UNROLLED_FOR (int i = 0; i < SIDE; i++)
        *(line *)(to + i * to_stride) = (line){rows[0][i], rows[1][i], rows[2][i], rows[3][i]};
}
#endif

void OF_VARIANT(transpose)(void *to_data, int64_t to_stride, const void *from_data,
                           int64_t from_stride, int64_t rows, int64_t columns) {
    float *to = to_data;
    const float *from = from_data;
    int64_t whole_rows = rows - rows % SIDE, whole_columns = columns - columns % SIDE;
    for (int64_t c = 0; c < whole_columns; c += SIDE)
        for (int64_t r = 0; r < whole_rows; r += SIDE)
            transpose_square(to + r * to_stride + c, to_stride, from + c * from_stride + r,
                             from_stride);
    for (int64_t r = whole_rows; r < rows; r++)
        for (int64_t c = 0; c < whole_columns; c++)
            memcpy(to + r * to_stride + c, from + c * from_stride + r, sizeof(float));
    for (int64_t c = whole_columns; c < columns; c++)
        for (int64_t r = 0; r < rows; r++)
            memcpy(to + r * to_stride + c, from + c * from_stride + r, sizeof(float));
}
