/* The instructions of mma.cuh, written from the PTX manual's description of each. */

template <bool>
void copy_async(void *to, const void *from, bool exists) {
    emulate_copy(to, from, exists);
}
inline void commit_copies() { emulate_commit(); }
template <int GROUPS_LEFT>
void wait_for_copies() {
    emulate_wait(GROUPS_LEFT);
}

/* Lanes 8 * m to 8 * m + 7 name the rows of matrix m. Each four lanes get one of its rows. */
inline void emulate_ldmatrix(unsigned (&to)[4], const void *row, bool transposed) {
    if ((unsigned long long)row % 16) __builtin_trap();
    const Offer *rows = emulate_exchange(0xffffffffu, row, 16);
    int lane = threadIdx.x % 32;
    for (int m = 0; m < 4; m++) {
        auto item = [&](int i, int j) {
            return ((const unsigned short *)rows[8 * m + (transposed ? j : i)])[transposed ? i : j];
        };
        to[m] = item(lane / 4, lane % 4 * 2) | (unsigned)item(lane / 4, lane % 4 * 2 + 1) << 16;
    }
}
inline void load_matrices(unsigned (&to)[4], const void *row) { emulate_ldmatrix(to, row, false); }
inline void load_matrices_transposed(unsigned (&to)[4], const void *row) {
    emulate_ldmatrix(to, row, true);
}

/* A register holds PER elements along the depth, which `value` takes out of it. */
template <int PER, class Value>
void emulate_mma(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, Value value) {
    unsigned own[] = {a[0], a[1], a[2], a[3], b0, b1};
    const Offer *lanes = emulate_exchange(0xffffffffu, own, sizeof own);
    for (int n = 0; n < 4; n++) {
        int row = threadIdx.x % 32 / 4 + n / 2 * 8, column = threadIdx.x % 4 * 2 + n % 2;
        double total = sums[n];
        for (int k = 0; k < 8 * PER; k++) {
            int member = k / PER % 4, upper = k / (4 * PER);
            total += (double)value(lanes[row % 8 * 4 + member][row / 8 + 2 * upper], k % PER) *
                     value(lanes[column * 4 + member][4 + upper], k % PER);
        }
        sums[n] = total;
    }
}

inline void mma_tf32(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    emulate_mma<1>(sums, a, b0, b1, [](unsigned x, int) { return __uint_as_float(x & ~0x1fffu); });
}
inline void mma_bfloat16(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    emulate_mma<2>(sums, a, b0, b1,
                   [](unsigned x, int n) { return __uint_as_float(x >> 16 * n << 16); });
}
inline void mma_float16(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    emulate_mma<2>(sums, a, b0, b1, [](unsigned x, int n) { return from_float16(x >> 16 * n); });
}

inline unsigned to_tf32(float x) {
    unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fffe000 : (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu;
}

inline float quick_exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
