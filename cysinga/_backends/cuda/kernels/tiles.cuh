/* A block's ROWS x COLUMNS tile of a matrix product, whose operands the kernel fetches as it likes.
 *
 * The product advances DEPTH terms at a time. While one pair of panels in shared memory is being
 * multiplied, the next is on its way from global memory into registers, and from there into the
 * other pair. The threads stand 16 by 8, and each keeps its sums in registers. */

constexpr int TILE_THREADS = 128;
constexpr int PITCH = COLUMNS;
#include "tiling.cuh"

constexpr int DOWN = 16, ACROSS = 8, DEPTH = 4 * WIDE;
constexpr int ROW_RUNS = ROWS / (DOWN * WIDE), COLUMN_RUNS = COLUMNS / (ACROSS * WIDE);
constexpr int BAND = 32; /* the rows or columns of a panel that the threads cover with a run each */
constexpr int SKEW = 32 / sizeof(T); /* keeps the runs along the depth out of each other's banks */
constexpr int A_PANEL = DEPTH * ROWS + 4 * SKEW, STAGE = A_PANEL + DEPTH * COLUMNS + 4 * SKEW;

template <int SIDE>
DEVICE int in_panel(int k, int i) {
    return k * SIDE + k / WIDE * SKEW + i;
}

constexpr int RESULTS = ROWS * COLUMNS;

struct alignas(16) Tile {
    T at[RESULTS > 2 * STAGE ? RESULTS : 2 * STAGE];
};

/* A thread's share of a panel is a run from term k of row or column i, and likewise in each band.
 * The runs follow the operand's memory: along the depth, or along the side. */
struct Share {
    bool along_depth;
    int k, i;
};

DEVICE Share share_of(bool along_depth) {
    int t = threadIdx.x, runs = BAND / WIDE;
    return along_depth ? Share{true, t % 4 * WIDE, t / 4} : Share{false, t / runs, t % runs * WIDE};
}

template <int SIDE>
struct Fetched {
    Run<WIDE> band[SIDE / BAND];
};

template <int SIDE>
DEVICE void stash(T *panel, const Share &share, const Fetched<SIDE> &fetched) {
    T *to = panel + in_panel<SIDE>(share.k, share.i);
    UNROLLED_FOR (int b = 0; b < SIDE / BAND; b++, to += BAND) {
        if (share.along_depth) {
            UNROLLED_FOR (int e = 0; e < WIDE; e++) to[e * SIDE] = fetched.band[b].at[e];
        } else {
            write(to, fetched.band[b]);
        }
    }
}

/* An operand that is simply in memory. Its unit stride is along the depth or along the side. */
struct Matrix {
    i64 side_stride, depth_stride;
    int side;
    bool along_depth, in_runs; /* whether its strides and its edge leave every run whole */
};

/* From row or column `first` and term `k` on. What lies beyond the edge, or beyond `end`, is 0. */
template <int N, int SIDE>
DEVICE void fetch_runs(Fetched<SIDE> &fetched, const Share &share, const Matrix &matrix,
                       const T *__restrict__ data, u32 first, u32 k, u32 end) {
    u32 i = first + share.i, side = matrix.side;
    k += share.k;
    const T *from = data + i * matrix.side_stride + k * matrix.depth_stride;
    UNROLLED_FOR (int b = 0; b < SIDE / BAND; b++, i += BAND, from += BAND * matrix.side_stride) {
        if constexpr (N == WIDE) {
            fetched.band[b] = (i < side) & (k < end) ? read<WIDE>(from) : Run<WIDE>{};
        } else {
            int count = i >= side || k >= end ? 0 : share.along_depth ? end - k : side - i;
            UNROLLED_FOR (int e = 0; e < WIDE; e++) fetched.band[b].at[e] = e < count ? from[e] : 0;
        }
    }
}

template <int SIDE>
DEVICE void fetch_matrix(Fetched<SIDE> &fetched, const Share &share, const Matrix &matrix,
                         const T *__restrict__ data, u32 first, u32 k, u32 end) {
    if (matrix.in_runs && fits_pack(data))
        fetch_runs<WIDE>(fetched, share, matrix, data, first, k, end);
    else
        fetch_runs<1>(fetched, share, matrix, data, first, k, end);
}

typedef Run<WIDE> Sums[ROW_RUNS * WIDE][COLUMN_RUNS];

DEVICE void accumulate(Sums &sums, const T *a_panel, const T *b_panel) {
    UNROLLED_FOR (int k = 0; k < DEPTH; k++) {
        Run<WIDE> a[ROW_RUNS], b[COLUMN_RUNS];
        UNROLLED_FOR (int i = 0; i < ROW_RUNS; i++)
            a[i] = read<WIDE>(a_panel + in_panel<ROWS>(k, i * DOWN * WIDE));
        UNROLLED_FOR (int j = 0; j < COLUMN_RUNS; j++)
            b[j] = read<WIDE>(b_panel + in_panel<COLUMNS>(k, j * ACROSS * WIDE));
        UNROLLED_FOR (int i = 0; i < ROW_RUNS * WIDE; i++)
            UNROLLED_FOR (int j = 0; j < COLUMN_RUNS; j++)
                UNROLLED_FOR (int e = 0; e < WIDE; e++)
                    sums[i][j].at[e] += a[i / WIDE].at[i % WIDE] * b[j].at[e];
    }
}

/* Leaves the sums in `tile`, by rows. fetch(a, b, k) gets the thread's shares from term k on. */
template <class Fetch>
DEVICE void multiply(Tile &tile, const Piece &piece, const Share &of_a, const Share &of_b,
                     Fetch fetch) {
    int row = threadIdx.x / ACROSS * WIDE, column = threadIdx.x % ACROSS * WIDE, stage = 0;
    Sums sums = {};
    Fetched<ROWS> a = {};
    Fetched<COLUMNS> b = {};
    _Pragma("unroll 1") for (u32 k = piece.start; k < piece.end + DEPTH; k += DEPTH) {
        if (k < piece.end) fetch(a, b, k);
        if (k > piece.start)
            accumulate(sums, tile.at + stage + row, tile.at + stage + A_PANEL + column);
        stage = STAGE - stage;
        stash(tile.at + stage, of_a, a);
        stash(tile.at + stage + A_PANEL, of_b, b);
        __syncthreads();
    }
    UNROLLED_FOR (int i = 0; i < ROW_RUNS * WIDE; i++) {
        T *to = tile.at + (row + i / WIDE * DOWN * WIDE + i % WIDE) * COLUMNS + column;
        UNROLLED_FOR (int j = 0; j < COLUMN_RUNS; j++) write(to + j * ACROSS * WIDE, sums[i][j]);
    }
    __syncthreads();
}
