/* The two floats of 16 bits. They are only stored: arithmetic is done in float. */

#ifdef __CUDA_ARCH__
DEVICE float from_float16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
DEVICE u16 to_half(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
DEVICE u16 to_half(double value) {
    u16 bits;
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(value));
    return bits;
}
#endif
template <class T>
DEVICE u16 to_float16(T value) {
    return sizeof(T) == 8 ? to_half((double)value) : to_half((float)value);
}

DEVICE float from_bfloat16(u16 bits) { return __uint_as_float((u32)bits << 16); }

template <class T>
DEVICE u16 to_bfloat16(T value) {
    float single = value;
    u32 bits = __float_as_uint(single);
    /* Rounding to an odd last bit on the way keeps two roundings from differing from one. */
    if constexpr (is_float<T> && sizeof(T) == 8)
        if (single != value) bits = (bits - (fabs((double)single) > fabs(value))) | 1;
    return single != single ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* A pair is two neighbours in one word, the first in its low half. */
#if __CUDA_ARCH__ >= 800
#define ROUND_PAIR(instruction, round)                                      \
    u32 word;                                                               \
    asm(instruction " %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first)); \
    return word
#else
#define ROUND_PAIR(instruction, round) return round(first) | (u32)round(second) << 16
#endif

struct float16 {
    u16 bits;
    DEVICE u32 pair(float first, float second) { ROUND_PAIR("cvt.rn.f16x2.f32", to_float16); }
    DEVICE float of_pair(u32 word, int which) { return from_float16(word >> 16 * which); }
    __device__ operator float() const { return from_float16(bits); }
    __device__ void operator=(float value) { bits = to_float16(value); }
};

struct bfloat16 {
    u16 bits;
    DEVICE u32 pair(float first, float second) { ROUND_PAIR("cvt.rn.bf16x2.f32", to_bfloat16); }
    DEVICE float of_pair(u32 word, int which) {
        return __uint_as_float(which ? word & 0xffff0000 : word << 16);
    }
    __device__ operator float() const { return from_bfloat16(bits); }
    __device__ void operator=(float value) { bits = pair(value, 0); }
};

template <class T>
constexpr bool is_half = false;
template <>
constexpr bool is_half<float16> = true;
template <>
constexpr bool is_half<bfloat16> = true;
