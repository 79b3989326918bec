/* What every kernel may use. NVRTC has no standard headers, and none of CUDA's are needed.
 *
 * The launcher reads a kernel's block size and parameters from its declaration, which starts a line
 * with KERNEL. A parameter is a number, a pointer, or a struct of numbers, structs and arrays. */

typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

/* The threads of a block and then, to limit its registers, the blocks of a multiprocessor. */
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define DEVICE static __device__ __forceinline__
#define UNROLLED_FOR _Pragma("unroll") for
#define FOR_EACH(i, count)                                                \
    for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < (count); \
         i += (i64)gridDim.x * blockDim.x)

#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#define INT64_MAX 0x7fffffffffffffffLL
#define INT64_MIN (-INT64_MAX - 1)

constexpr int WARP = 32;
constexpr u32 WHOLE_WARP = 0xffffffffu;

template <class T>
constexpr bool is_float = false;
template <>
constexpr bool is_float<float> = true;
template <>
constexpr bool is_float<double> = true;

template <class T>
DEVICE T smaller(T a, T b) {
    return b < a ? b : a;
}
template <class T>
DEVICE T larger(T a, T b) {
    return b > a ? b : a;
}

/* For dividing numbers below 2^31 by one that the host has prepared. */
struct Divisor {
    u32 value, multiplier, shift;
};

DEVICE u32 quotient(u32 n, const Divisor &by) {
    return (__umulhi(n, by.multiplier) + n) >> by.shift;
}

/* Sixteen bytes, which a thread loads or stores in one instruction. */
template <class T>
struct alignas(16) Pack {
    static constexpr int WIDTH = 16 / sizeof(T);
    T at[WIDTH];
};

DEVICE bool fits_pack(const void *pointer) { return (u64)pointer % 16 == 0; }

/* A pointer within a struct. The launcher fills in an array of them that is named `addresses`. */
typedef u64 Address;

#ifdef __CUDA_ARCH__
DEVICE void *pointer_at(Address address) { return __cvta_global_to_generic(address); }

/* As many bytes as the launch asked for. */
DEVICE u8 *dynamic_shared_memory() {
    extern __shared__ __align__(128) u8 memory[];
    return memory;
}
#endif

/* Keep the first value that a kernel could not use, for the host to raise when it next waits. */
DEVICE void report(i64 *faults, i64 ticket, i64 value) {
    if (atomicCAS((u64 *)faults, 0ULL, (u64)ticket) == 0) faults[1] = value;
}

DEVICE bool has_faulted(const i64 *faults) { return faults[0] != 0; }

#include "halves.cuh"
