/* Loads and stores whose dtype is only known at run time, converting as the CPU does. */

enum { BOOL, UINT8, INT32, INT64, FLOAT16, FLOAT32, FLOAT64 };

#ifdef __CUDA_ARCH__
DEVICE float from_half(u16 bits) {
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

/* A float beyond an integer's range gives the nearest end of it, and NaN gives 0. */
template <class To, class From>
DEVICE To convert(From x) {
    if constexpr (!is_float<From> || is_float<To> || (To)2 == (To)1) {
        return (To)x;
    } else if constexpr (sizeof(To) == 8) {
        return x != x ? 0 : x >= (From)0x1p63 ? INT64_MAX : x < (From)-0x1p63 ? INT64_MIN : (i64)x;
    } else {
        const int most = 0x7fffffff;
        return (To)(x != x ? 0 : x >= (From)0x1p31 ? most : x < (From)-0x1p31 ? ~most : (int)x);
    }
}

template <class T>
DEVICE T load(const void *data, int dtype, i64 at) {
    if (dtype == FLOAT32) return convert<T>(((const float *)data)[at]);
    if (dtype == INT64) return convert<T>(((const i64 *)data)[at]);
    if (dtype == FLOAT64) return convert<T>(((const double *)data)[at]);
    if (dtype == INT32) return convert<T>(((const int *)data)[at]);
    if (dtype == FLOAT16) return convert<T>(from_half(((const u16 *)data)[at]));
    u8 byte = ((const u8 *)data)[at];
    return convert<T>(dtype == BOOL ? (u8)(byte != 0) : byte);
}

template <class T>
DEVICE void store(void *data, int dtype, i64 at, T value) {
    if (dtype == FLOAT32) {
        ((float *)data)[at] = convert<float>(value);
    } else if (dtype == INT64) {
        ((i64 *)data)[at] = convert<i64>(value);
    } else if (dtype == FLOAT64) {
        ((double *)data)[at] = convert<double>(value);
    } else if (dtype == INT32) {
        ((int *)data)[at] = convert<int>(value);
    } else if (dtype == FLOAT16) {
        ((u16 *)data)[at] = sizeof(T) == 8 ? to_half((double)value) : to_half((float)value);
    } else {
        ((u8 *)data)[at] = dtype == BOOL ? (u8)(value != 0) : convert<u8>(value);
    }
}
