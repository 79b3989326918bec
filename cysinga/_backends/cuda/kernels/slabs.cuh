/* Batch norm's sums over the rows of each channel, as far as they are made in T.
 *
 * The rows are cut into slabs, and those into strands, which one thread adds up in order. So a
 * convolution that sums its own tiles gets the same bits as a kernel that does nothing else.
 *
 * With d = x - centre, the sums are of d and d * d, and the centre is one of the slab's values. For
 * a gradient they are of dy and dy * d, and the centre is the mean. */
#include "runs.cuh"

constexpr int SLAB = 128;
constexpr int STRAND = 8, STRANDS = SLAB / STRAND;

/* Products of integers have the same tiles, and never these sums. */
DEVICE u32 fma(u32 a, u32 b, u32 c) { return a * b + c; }
DEVICE u64 fma(u64 a, u64 b, u64 c) { return a * b + c; }

/* There is one for each [set][channel][slab]. */
struct alignas(4 * sizeof(T)) SlabSums {
    T centre, plain, weighted, unused;
};

template <int N>
struct Strand {
    Run<N> plain, weighted;
};

/* The median of a slab's first three rows: around an outlier, the squares would cancel. */
template <int N, class Read>
DEVICE Run<N> centres_of(int rows, Read read_row) {
    Run<N> a = read_row(0), b = read_row(smaller(1, rows - 1)), c = read_row(smaller(2, rows - 1));
    UNROLLED_FOR (int e = 0; e < N; e++)
        a.at[e] = larger(smaller(a.at[e], b.at[e]), smaller(larger(a.at[e], b.at[e]), c.at[e]));
    return a;
}

/* `values` are dy for a gradient, and otherwise x. */
template <int N>
DEVICE void add_row(Strand<N> &strand, bool is_gradient, const Run<N> &values,
                    const Stored<N, Item> &x, const Run<N> &centres) {
    UNROLLED_FOR (int e = 0; e < N; e++) {
        T d = (is_gradient ? x[e] : values.at[e]) - centres.at[e];
        T factor = is_gradient ? values.at[e] : d;
        strand.plain.at[e] += factor;
        strand.weighted.at[e] = fma(factor, d, strand.weighted.at[e]);
    }
}

/* From the sums of a channel's strands, which lie `stride` apart. */
DEVICE SlabSums add_strands(T centre, const T *plain, const T *weighted, int stride) {
    SlabSums sums = {centre};
    UNROLLED_FOR (int s = 0; s < STRANDS; s++)
        sums.plain += plain[s * stride], sums.weighted += weighted[s * stride];
    return sums;
}
