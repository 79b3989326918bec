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

/* Rounding to an odd last bit on the way keeps two roundings from differing from one. */
INLINE uint16_t double_to_half(double value) {
    float single = (float)value;
    int32_t bits = bits_of_float(single) - (fabs((double)single) > fabs(value));
    return float_to_half(single == value || value != value ? single : from_bits_float(bits | 1));
}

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

#define READ_flag(x) (uint8_t)((x) != 0)
#define READ_uint8(x) (x)
#define READ_int32(x) (x)
#define READ_int64(x) (x)
#define READ_half(x) half_to_float(x)
#define READ_single(x) (x)
#define READ_double(x) (x)

#define WRITE_flag(x) ((x) != 0)
#define WRITE_uint8(x) (uint8_t)WRITE_int32(x)
#define WRITE_int32(x) (IS_FLOAT(x) ? float_to_int32(x) : (int32_t)(x))
#define WRITE_int64(x) (IS_FLOAT(x) ? float_to_int64(x) : (int64_t)(x))
#define WRITE_half(x) _Generic((x), double: double_to_half, default: float_to_half)(x)
#define WRITE_single(x) (float)(x)
#define WRITE_double(x) (double)(x)

typedef uint8_t flag_item, uint8_item;
typedef int32_t int32_item;
typedef int64_t int64_item;
typedef uint16_t half_item;
typedef float single_item;
typedef double double_item;

#define CAST(to, from)                                                                           \
    static void to##_from_##from(int64_t count, char *const *operands) {                         \
        to##_item *out = (to##_item *)operands[0];                                               \
        const from##_item *in = (const from##_item *)operands[1];                                \
        INDEPENDENT_FOR (int64_t i = 0; i < count; i++) out[i] = WRITE_##to(READ_##from(in[i])); \
    }

#define CASTS_TO(to)                                                         \
    CAST(to, flag)                                                           \
    CAST(to, uint8)                                                          \
    CAST(to, int32)                                                          \
    CAST(to, int64)                                                          \
    CAST(to, half)                                                           \
    CAST(to, single)                                                         \
    CAST(to, double)                                                         \
    static const cs_loop to_##to[CS_DTYPES] = {                              \
        to##_from_flag, to##_from_uint8,  to##_from_int32,  to##_from_int64, \
        to##_from_half, to##_from_single, to##_from_double,                  \
    };

CASTS_TO(flag)
CASTS_TO(uint8)
CASTS_TO(int32)
CASTS_TO(int64)
CASTS_TO(half)
CASTS_TO(single)
CASTS_TO(double)

const cs_loop *const OF_VARIANT(casts)[CS_DTYPES] = {
    to_flag, to_uint8, to_int32, to_int64, to_half, to_single, to_double,
};
