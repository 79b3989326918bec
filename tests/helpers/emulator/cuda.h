/* CUDA's built-ins, so that a C++ compiler can compile the kernels. threads.cpp runs them. */

struct Index {
    unsigned x, y, z;
};
extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
void emulate_barrier();
/* The whole warp offers up to 32 bytes each, and gets to see them all. */
typedef unsigned Offer[8];
const Offer *emulate_exchange(unsigned mask, const void *own, unsigned size);
void emulate_copy(void *to, const void *from, bool exists);
void emulate_commit();
void emulate_wait(unsigned groups_left);
unsigned char *dynamic_shared_memory();
void *emulate_pointer(const void *device_address);
}

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
/* Blocks run one after another. threads.cpp spoils this section before each. */
#define __shared__ static __attribute__((section("shared_memory")))

inline void __syncthreads() { emulate_barrier(); }
inline void __syncwarp() { emulate_exchange(0xffffffffu, "", 0); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
    __builtin_memcpy(&value, emulate_exchange(mask, &value, sizeof value)[lane % 32], sizeof value);
    return value;
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ flip);
}

template <class T>
T atomicCAS(T *at, T expected, T value) {
    T old = *at;
    if (old == expected) *at = value;
    return old;
}

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }

inline void *pointer_at(unsigned long long address) { return emulate_pointer((void *)address); }

/* These are inline PTX on a GPU, where every NaN comes out alike. */
inline float from_float16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
template <class T>
unsigned short to_half(T x) {
    return x != x ? 0x7fff : __builtin_bit_cast(unsigned short, (_Float16)x);
}

// clang-format off
#define OF_ONE(name)                                                \
    inline float name(float x) { return __builtin_##name##f(x); }   \
    inline double name(double x) { return __builtin_##name(x); }
#define OF_TWO(name)                                                          \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    inline double name(double x, double y) { return __builtin_##name(x, y); }
OF_ONE(fabs) OF_ONE(sqrt) OF_ONE(exp) OF_ONE(expm1) OF_ONE(log) OF_ONE(log1p) OF_ONE(log2)
OF_ONE(log10) OF_ONE(erf) OF_ONE(erfc) OF_ONE(sin) OF_ONE(cos) OF_ONE(tan) OF_ONE(asin) OF_ONE(acos)
OF_ONE(atan) OF_ONE(sinh) OF_ONE(cosh) OF_ONE(tanh) OF_ONE(asinh) OF_ONE(acosh) OF_ONE(atanh)
OF_ONE(floor) OF_ONE(ceil) OF_ONE(trunc) OF_ONE(rint)
OF_TWO(fmax) OF_TWO(pow) OF_TWO(fmod) OF_TWO(copysign) OF_TWO(atan2) OF_TWO(hypot) OF_TWO(nextafter)
    // clang-format on
    inline double normcdf(double x) {
    return erfc(x * -0.7071067811865476) / 2;
}
inline float normcdf(float x) { return normcdf((double)x); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }

/* Calling a kernel as the driver does, from an array of pointers to its arguments' bytes. */
template <class T>
struct Argument {
    static const T &read(void *bytes) { return *(T *)bytes; }
};
template <class T>
struct Argument<T *> {
    static T *read(void *bytes) { return (T *)emulate_pointer(*(void **)bytes); }
};
template <int... N>
struct Places {};
template <int Count, int... N>
struct Counted : Counted<Count - 1, Count - 1, N...> {};
template <int... N>
struct Counted<0, N...> : Places<N...> {};

template <class... T, int... N>
void call_with(void (*kernel)(T...), void **bytes, Places<N...>) {
    kernel(Argument<T>::read(bytes[N])...);
}
template <class... T>
void call(void (*kernel)(T...), void **bytes) {
    call_with(kernel, bytes, Counted<sizeof...(T)>{});
}
template <class... T>
static const int *sizes_of(void (*)(T...)) {
    static const int sizes[] = {sizeof(T)..., 0};
    return sizes;
}

#define EXPORT(name)                                                \
    extern "C" void run_##name(void **bytes) { call(name, bytes); } \
    extern "C" const int *sizes_##name() { return sizes_of(name); }

extern "C" __attribute__((weak, visibility("hidden"))) char __start_shared_memory[],
    __stop_shared_memory[];
extern "C" void spoil_shared_memory() {
    if (__start_shared_memory)
        __builtin_memset(__start_shared_memory, 0xFF, __stop_shared_memory - __start_shared_memory);
}
