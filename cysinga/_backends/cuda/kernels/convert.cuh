/* Loads and stores whose dtype is only known at run time, converting as the CPU does.
 * source.py writes EACH_DTYPE from the table: X(code, type of an item, reading, writing). */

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

#define LOAD(code, Bits, read, write) \
    if (dtype == code) return convert<T>(read(((const Bits *)data)[at]));
#define STORE(code, Bits, read, write) \
    if (dtype == code) return (void)(((Bits *)data)[at] = write(value));

template <class T>
DEVICE T load(const void *data, int dtype, i64 at) {
    EACH_DTYPE(LOAD);
    return 0;
}

template <class T>
DEVICE void store(void *data, int dtype, i64 at, T value) {
    EACH_DTYPE(STORE);
}
