/* Conversion loops between every two dtypes. */
#include "scalar_math.h"

INLINE float half_to_float(uint16_t half) {
    int32_t magnitude = (half & 0x7FFF) << 13;
    float value = from_bits_float(magnitude + (112 << 23));
    if (magnitude < 1 << 23) value = (float)(half & 0x3FF) * 0x1p-24f;
    if (magnitude >= 31 << 23) value = from_bits_float(magnitude | 0x7F800000);
    return from_bits_float(bits_of_float(value) | (int32_t)((uint32_t)(half & 0x8000) << 16));
}

INLINE uint16_t float_to_half(float value) {
    int32_t bits = bits_of_float(value), magnitude = bits & 0x7FFFFFFF;
    int32_t half = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    int32_t denormal = bits_of_float(from_bits_float(magnitude) + 0.5f) - bits_of_float(0.5f);
    half = magnitude < 113 << 23 ? denormal : half;
    half = magnitude >= 143 << 23 ? 0x7C00 : half;
    half = magnitude > 0x7F800000 ? 0x7E00 : half;
    return (uint16_t)(half | (bits >> 16 & 0x8000));
}

INLINE uint16_t float_to_bfloat16(float value) {
    uint32_t bits = (uint32_t)bits_of_float(value);
    return (uint16_t)((value != value ? bits | 1 << 22 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

/* Rounding to an odd last bit on the way keeps two roundings from differing from one. */
INLINE float round_to_odd(double value) {
    float single = (float)value;
    int32_t bits = bits_of_float(single) - (fabs((double)single) > fabs(value));
    return single == value || value != value ? single : from_bits_float(bits | 1);
}
#define SINGLE(x) _Generic((x), double: round_to_odd(x), default: (float)(x))

/* A float beyond the range gives the nearest end of it, and NaN gives 0. */
INLINE int32_t float_to_int32(double value) {
    value = value == value ? value : 0;
    return (int32_t)(value < INT32_MIN ? INT32_MIN : value > INT32_MAX ? INT32_MAX : value);
}

INLINE int64_t float_to_int64(double value) {
    if (value >= 0x1p63) return INT64_MAX;
    return value >= -0x1p63 ? (int64_t)value : value < 0 ? INT64_MIN : 0;
}

#define IS_FLOAT(x) _Generic((x), float: 1, double: 1, default: 0)

/* Each dtype of the table has these two: from its storage to a C number, and back from any. */
#define READ_BOOL(x) (uint8_t)((x) != 0)
#define READ_UINT8(x) (x)
#define READ_INT8(x) (x)
#define READ_INT32(x) (x)
#define READ_INT64(x) (x)
#define READ_FLOAT16(x) half_to_float(x)
#define READ_BFLOAT16(x) from_bits_float((int32_t)((uint32_t)(x) << 16))
#define READ_FLOAT32(x) (x)
#define READ_FLOAT64(x) (x)

#define WRITE_BOOL(x) ((x) != 0)
#define WRITE_UINT8(x) (uint8_t)WRITE_INT32(x)
#define WRITE_INT8(x) (int8_t)WRITE_INT32(x)
#define WRITE_INT32(x) (IS_FLOAT(x) ? float_to_int32(x) : (int32_t)(x))
#define WRITE_INT64(x) (IS_FLOAT(x) ? float_to_int64(x) : (int64_t)(x))
#define WRITE_FLOAT16(x) float_to_half(SINGLE(x))
#define WRITE_BFLOAT16(x) float_to_bfloat16(SINGLE(x))
#define WRITE_FLOAT32(x) (float)(x)
#define WRITE_FLOAT64(x) (double)(x)

#define CAST(FROM, From, TO, To)                                                                 \
    static void TO##_from_##FROM(int64_t count, char *const *operands) {                         \
        To *out = (To *)operands[0];                                                             \
        const From *in = (const From *)operands[1];                                              \
        INDEPENDENT_FOR (int64_t i = 0; i < count; i++) out[i] = WRITE_##TO(READ_##FROM(in[i])); \
    }
#define CASTS_TO(TO, To, _) CS_EACH_DTYPE_AGAIN(CAST, TO, To)
CS_EACH_DTYPE(CASTS_TO)

#define ENTRY(FROM, From, TO) TO##_from_##FROM,
#define ROW(TO, To, _) (const cs_loop[]){CS_EACH_DTYPE_AGAIN(ENTRY, TO)},
const cs_loop *const OF_VARIANT(casts)[CS_DTYPES] = {CS_EACH_DTYPE(ROW)};
