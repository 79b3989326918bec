/* Loads and stores whose dtype is only known at run time, converting as the CPU does.
 * source.py writes EACH_DTYPE from the table: X(code, type of an item, reading, writing). */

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

DEVICE u8 from_bool(u8 byte) { return byte != 0; }
#define to_bool(value) ((value) != 0)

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

#define LOAD(code, Item, read, write) \
    if (dtype == code) return convert<T>(read(((const Item *)data)[at]));
#define STORE(code, Item, read, write) \
    if (dtype == code) return (void)(((Item *)data)[at] = write(value));

template <class T>
DEVICE T load(const void *data, int dtype, i64 at) {
    EACH_DTYPE(LOAD);
    return 0;
}

template <class T>
DEVICE void store(void *data, int dtype, i64 at, T value) {
    EACH_DTYPE(STORE);
}
