/* A block's ROWS x COLUMNS tile of a matrix product on tensor cores.
 *
 * The product advances DEPTH terms at a time, through a ring of STAGES pairs of panels that
 * asynchronous copies fill. Each warp has its own rectangle of the sums, and loads the fragments of
 * one step while it multiplies those of the step before. */

constexpr int SPLITS = 0;
#include "mma.cuh"

constexpr int PITCH = COLUMNS + 8;
#include "tiling.cuh"

constexpr int STEPS = 4, DEPTH = STEPS * STEP, LINE = DEPTH * sizeof(Operand);
constexpr int A_PANEL = ROWS * LINE, STAGE = (ROWS + COLUMNS) * LINE;
constexpr int WARPS_ACROSS = TILE_THREADS / WARP / WARPS_DOWN;
constexpr int DOWN = ROWS / WARPS_DOWN / 16, ACROSS = COLUMNS / WARPS_ACROSS / 16;

/* Returns the sums, in shared memory. copy_a(panel, k) and copy_b(panel, k) start the copies of the
 * terms from k on, and a barrier comes between one such pair of calls and the next.
 *
 * With BY_TERMS, the panels have a line for each term. Otherwise they have one for each row or
 * column, and the right operand has been rounded already. */
template <bool BY_TERMS, class CopyA, class CopyB>
DEVICE T *multiply(const Piece &piece, CopyA copy_a, CopyB copy_b) {
    u8 *ring = dynamic_shared_memory();
    u32 warp = threadIdx.x / WARP;
    u32 row = warp / WARPS_ACROSS * DOWN * 16, column = warp % WARPS_ACROSS * ACROSS * 16;
    Sums sums[DOWN][ACROSS] = {};
    Fragment a[2][DOWN], b[2][ACROSS];
    auto load = [&](const u8 *stage, int step) {
        constexpr int A_LINE = ROWS * sizeof(Operand), B_LINE = COLUMNS * sizeof(Operand);
        UNROLLED_FOR (int i = 0; i < DOWN; i++)
            a[step % 2][i] = BY_TERMS ? across_depth<LEFT, A_LINE>(stage, row + 16 * i, step)
                                      : along_depth<LEFT, LINE>(stage, row + 16 * i, step);
        stage += A_PANEL;
        UNROLLED_FOR (int j = 0; j < ACROSS; j++)
            b[step % 2][j] = BY_TERMS ? across_depth<RIGHT, B_LINE>(stage, column + 16 * j, step)
                                      : along_depth<RIGHT, LINE>(stage, column + 16 * j, step);
    };

    u32 ahead = piece.start;
    UNROLLED_FOR (int stage = 0; stage < STAGES - 1; stage++, ahead += DEPTH) {
        if (BY_TERMS && stage) __syncthreads();
        if (ahead < piece.end)
            copy_a(ring + stage * STAGE, ahead), copy_b(ring + stage * STAGE + A_PANEL, ahead);
        commit_copies();
    }
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    load(ring, 0);
    int reading = 0, writing = (STAGES - 1) * STAGE;
    _Pragma("unroll 1") for (u32 k = piece.start; k < piece.end; k += DEPTH, ahead += DEPTH) {
        UNROLLED_FOR (int step = 0; step < STEPS; step++) {
            if (step == STEPS - 1) {
                commit_copies();
                wait_for_copies<STAGES - 2>();
                __syncthreads();
                writing = reading, reading = reading == (STAGES - 1) * STAGE ? 0 : reading + STAGE;
            }
            if (step < STEPS - 1 || k + DEPTH < piece.end) load(ring + reading, (step + 1) % STEPS);
            if (step == 0 && ahead < piece.end) copy_a(ring + writing, ahead);
            if (step == (STAGES > 2) && ahead < piece.end) copy_b(ring + writing + A_PANEL, ahead);
            Factor right[ACROSS];
            UNROLLED_FOR (int j = 0; j < ACROSS; j++)
                right[j] = BY_TERMS ? factor_of(b[step % 2][j]) : Factor{b[step % 2][j]};
            UNROLLED_FOR (int i = 0; i < DOWN; i++) {
                Factor left = factor_of(a[step % 2][i]);
                UNROLLED_FOR (int j = 0; j < ACROSS; j++) multiply_add(sums[i][j], left, right[j]);
            }
        }
    }

    constexpr bool INTERLEAVED = BY_TERMS && IS_TF32;
    T *tile = (T *)ring;
    __syncthreads();
    UNROLLED_FOR (int i = 0; i < DOWN; i++)
        UNROLLED_FOR (int j = 0; j < ACROSS; j++)
            UNROLLED_FOR (int n = 0; n < 4; n++) {
                int down = row + 16 * i + row_of<INTERLEAVED>(n / 2);
                int across = column + 16 * j + column_of<INTERLEAVED>(n % 2);
                write(tile + down * PITCH + across, pair_of<INTERLEAVED>(sums[i][j], n / 2, n % 2));
            }
    __syncthreads();
    return tile;
}
