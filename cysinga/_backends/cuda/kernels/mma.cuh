/* Tensor cores, from sm_80 on: a warp's products of 16 x 16, and the panels that feed them.
 *
 * An Operand is a float of 16 bits, or a float, which is rounded to TF32. With SPLITS, a float
 * becomes two of TF32, whose three products are as accurate as one in float.
 *
 * The layouts are those of "Matrix Fragments for mma.m16n8k8" and "m16n8k16" in the PTX manual. */
#include "runs.cuh"

constexpr bool IS_TF32 = sizeof(Operand) == 4;
constexpr int CHUNK = 16 / sizeof(Operand), STEP = 2 * CHUNK; /* the depth of an instruction */

#ifdef __CUDA_ARCH__
DEVICE u32 shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

/* Sixteen bytes or, unless they `exist`, zeros. They arrive by the wait for their group. */
template <bool THROUGH_L1>
DEVICE void copy_async(void *to, const void *from, bool exist) {
    u32 address = shared_address(to), bytes = exist ? 16 : 0;
    if constexpr (THROUGH_L1)
        asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                     "r"(bytes));
    else
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                     "r"(bytes));
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }
template <int GROUPS_LEFT>
DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(GROUPS_LEFT) : "memory");
}

/* Four matrices of 8 rows of 16 bytes. Each lane names a row. */
#define LOAD_MATRICES(variant)                                                                 \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" variant ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                          \
                 : "r"(shared_address(row)))
DEVICE void load_matrices(u32 (&to)[4], const void *row) { LOAD_MATRICES(""); }
DEVICE void load_matrices_transposed(u32 (&to)[4], const void *row) { LOAD_MATRICES(".trans"); }

#define MMA(name, shape, type)                                                \
    DEVICE void name(float (&sums)[4], const u32(&a)[4], u32 b0, u32 b1) {    \
        asm("mma.sync.aligned." shape ".row.col.f32." type "." type           \
            ".f32 "                                                           \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));  \
    }
MMA(mma_tf32, "m16n8k8", "tf32")
MMA(mma_float16, "m16n8k16", "f16")
MMA(mma_bfloat16, "m16n8k16", "bf16")

/* The tensor cores themselves would cut off the low bits, which biases a sum. */
DEVICE u32 to_tf32(float value) {
    u32 bits;
#if __CUDA_ARCH__ >= 900
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
    return bits;
}

DEVICE float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
#endif

/* Where a chunk lies in a panel with lines of BYTES. The same chunk of eight lines in a row is in
 * eight different banks. */
template <int BYTES>
DEVICE int swizzled(u32 line, u32 chunk) {
    return line * BYTES + (chunk ^ (BYTES < 128 ? line / 2 % 4 : line % 8)) * 16;
}

/* Calls copy(where it goes, line) for this thread's chunks of a panel, which all have one place. */
template <int BYTES>
DEVICE u32 own_chunk() {
    return threadIdx.x % (BYTES / 16);
}
template <int THREADS, int LINES, int BYTES, class Copy>
DEVICE void for_own_chunks(u8 *panel, Copy copy) {
    constexpr int STRIDE = THREADS / (BYTES / 16);
    static_assert(LINES % STRIDE == 0);
    UNROLLED_FOR (int n = 0; n < LINES; n += STRIDE) {
        u32 line = threadIdx.x / (BYTES / 16) + n % 8;
        copy(panel + swizzled<BYTES>(line, own_chunk<BYTES>()) + n / 8 * 8 * BYTES,
             line + n / 8 * 8);
    }
}

/* A lane's share of 16 rows of the left operand, or 16 columns of the right, by STEP terms. */
struct Fragment {
    u32 at[4];
};

enum Side { LEFT, RIGHT };

/* From a panel whose lines run along the depth. `first` is a multiple of 16. */
template <Side SIDE, int BYTES>
DEVICE Fragment along_depth(const u8 *panel, int first, int step) {
    u32 lane = threadIdx.x % WARP, low = lane / 8 % 2, high = lane / 16;
    u32 line = lane % 8 + 8 * (SIDE == LEFT ? low : high), chunk = SIDE == LEFT ? high : low;
    Fragment fragment;
    load_matrices(fragment.at, panel + first * BYTES + swizzled<BYTES>(line, 2 * step + chunk));
    return fragment;
}

/* From a panel with a line for each term. No instruction transposes floats, so for TF32 a lane
 * takes neighbours, in both directions, where the layout has halves: they are INTERLEAVED. */
template <Side SIDE, int BYTES>
DEVICE Fragment across_depth(const u8 *panel, u32 first, int step) {
    u32 lane = threadIdx.x % WARP, low = lane / 8 % 2, high = lane / 16;
    /* Swizzling stays within eight chunks. The rest becomes a constant, and takes no register. */
    panel += step * STEP * BYTES + first / (8 * CHUNK) * 128, first %= 8 * CHUNK;
    Fragment fragment;
    if constexpr (IS_TF32) {
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            int at =
                swizzled<BYTES>(lane % 4 * 2 + half, first / CHUNK + lane / 8) + lane / 4 % 2 * 8;
            Run<2, u32> pair = *(const Run<2, u32> *)(panel + at);
            fragment.at[SIDE == LEFT ? 2 * half : half] = pair.at[0];
            fragment.at[SIDE == LEFT ? 2 * half + 1 : half + 2] = pair.at[1];
        }
    } else {
        u32 line = lane % 8 + 8 * (SIDE == LEFT ? high : low), chunk = SIDE == LEFT ? low : high;
        load_matrices_transposed(fragment.at, panel + swizzled<BYTES>(line, first / CHUNK + chunk));
    }
    return fragment;
}

/* A lane's share of 16 x 16 sums: [half of the columns][2 * half of the rows + neighbour]. */
struct Sums {
    float at[2][4];
};

template <bool INTERLEAVED>
DEVICE int row_of(int half) {
    int group = threadIdx.x % WARP / 4;
    return INTERLEAVED ? 2 * group + half : group + 8 * half;
}

/* Of the first of two neighbouring sums. A lane has two such pairs in each of its rows. */
template <bool INTERLEAVED>
DEVICE int column_of(int pair) {
    int member = threadIdx.x % 4;
    return INTERLEAVED ? 4 * member + 2 * pair : 2 * member + 8 * pair;
}

template <bool INTERLEAVED>
DEVICE Run<2> pair_of(const Sums &sums, int half, int pair) {
    if (INTERLEAVED) return {sums.at[0][2 * half + pair], sums.at[1][2 * half + pair]};
    return {sums.at[pair][2 * half], sums.at[pair][2 * half + 1]};
}

/* Sums as the left operand of a product whose right one comes `across_depth`. */
template <class Of = Operand>
DEVICE Fragment as_fragment(const Sums &sums, int step) {
    Fragment fragment;
    UNROLLED_FOR (int n = 0; n < 4; n++) {
        if constexpr (is_half<Of>)
            fragment.at[n] = Of::pair(sums.at[n / 2][n % 2 * 2], sums.at[n / 2][n % 2 * 2 + 1]);
        else
            fragment.at[n] = __float_as_uint(sums.at[step][n % 2 * 2 + n / 2]);
    }
    return fragment;
}

/* A fragment as the tensor cores take it. */
struct Factor {
    Fragment high, low;
};

DEVICE Factor factor_of(const Fragment &fragment) {
    Factor factor = {fragment};
    if constexpr (IS_TF32)
        UNROLLED_FOR (int n = 0; n < 4; n++) {
            float value = __uint_as_float(fragment.at[n]);
            factor.high.at[n] = to_tf32(value);
            if (SPLITS) factor.low.at[n] = to_tf32(value - __uint_as_float(factor.high.at[n]));
        }
    return factor;
}

DEVICE void mma(const float *, float (&sums)[4], const Fragment &a, const u32 *b) {
    mma_tf32(sums, a.at, b[0], b[1]);
}
DEVICE void mma(const float16 *, float (&sums)[4], const Fragment &a, const u32 *b) {
    mma_float16(sums, a.at, b[0], b[1]);
}
DEVICE void mma(const bfloat16 *, float (&sums)[4], const Fragment &a, const u32 *b) {
    mma_bfloat16(sums, a.at, b[0], b[1]);
}

DEVICE void multiply_add(Sums &sums, const Factor &a, const Factor &b) {
    const Operand *kind = nullptr;
    UNROLLED_FOR (int half = 0; half < 2; half++) {
        if constexpr (SPLITS) { /* the tensor cores also round their sums towards 0 */
            float part[4] = {};
            mma(kind, part, a.low, b.high.at + 2 * half);
            mma(kind, part, a.high, b.low.at + 2 * half);
            mma(kind, part, a.high, b.high.at + 2 * half);
            UNROLLED_FOR (int n = 0; n < 4; n++) sums.at[half][n] += part[n];
        } else {
            mma(kind, sums.at[half], a.high, b.high.at + 2 * half);
        }
    }
}
