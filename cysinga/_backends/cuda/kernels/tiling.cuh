/* What the two kinds of tile share: which one a block takes, and how it stores its results.
 * Those wait in shared memory, in rows of PITCH. */
#include "slabs.cuh"

/* How the grid covers the products. Along x are the tiles of each product in turn, and along y the
 * parts of the depth, whose results go `part_stride` elements apart. */
struct Tiling {
    Divisor across, down;
    u32 part_length;
    i64 part_stride;
};

struct Piece {
    u32 product, row, column, start, end;
};

DEVICE Piece piece_of(const Tiling &tiling, u32 depth) {
    u32 line = quotient(blockIdx.x, tiling.across), product = quotient(line, tiling.down);
    u32 start = blockIdx.y * tiling.part_length;
    return {product, (line - product * tiling.down.value) * ROWS,
            (blockIdx.x - line * tiling.across.value) * COLUMNS, start,
            smaller(start + tiling.part_length, depth)};
}

/* Where the tile goes. */
struct Target {
    Item *out;
    const T *bias; /* from the tile's first column on */
    Epilogue after;
    int rows, columns; /* that are left, from the tile's corner on */
    /* For batch norm, if a tile is whole slabs. These too start at the tile's corner. */
    SlabSums *sums;
    i64 slabs;     /* in a channel */
    const Item *x; /* with the output's layout, if the output is its gradient */
    const T *means;
};

/* A thread takes a strand at a time, and leaves its sums in the last two of its rows. */
template <int N, class Place>
DEVICE void store_strands(T *tile, const Target &to, Place place) {
    constexpr int RUNS = COLUMNS / N, BATCH = N > 1 ? 4 : 1;
    int column = threadIdx.x % RUNS * N, rows = smaller(to.rows, ROWS);
    if (column >= to.columns) return;
    Run<N> bias = to.bias ? read<N>(to.bias + column) : Run<N>{};
    auto biased = [&](int row) {
        Run<N> value = read<N>(tile + row * PITCH + column);
        if (to.bias) add_to(value, bias);
        return value;
    };
    _Pragma("unroll 1") for (int first = threadIdx.x / RUNS * STRAND; first < ROWS;
                             first += TILE_THREADS / RUNS * STRAND) {
        Strand<N> sums = {};
        Run<N> centres = {};
        if (int top = first & -SLAB; to.sums && first < rows)
            centres =
                to.x ? read<N>(to.means + column)
                     : rounded(centres_of<N>(rows - top, [&](int n) { return biased(top + n); }));
        _Pragma("unroll 1") for (int row = first; row < smaller(first + STRAND, rows);
                                 row += BATCH) {
            /* No load could be moved above a store, as the output may be the addend or the mask. */
            EpilogueInputs<N> inputs[BATCH];
            Stored<N, Item> x[BATCH] = {};
            i64 at[BATCH];
            UNROLLED_FOR (int n = 0; n < BATCH; n++) {
                at[n] = place(smaller(row + n, rows - 1)) + column;
                inputs[n] = fetch<N>(to.after, at[n]);
                if (to.x) x[n] = fetch<N>(to.x + at[n]);
            }
            UNROLLED_FOR (int n = 0; n < BATCH; n++) {
                if (row + n >= rows) break;
                Run<N> value = finished(biased(row + n), to.after, inputs[n]);
                write(to.out + at[n], value);
                if (to.sums && to.x) add_row(sums, true, rounded(value), x[n], centres);
                if (to.sums && !to.x) add_row(sums, false, rounded(value), x[n], centres);
            }
        }
        if (!to.sums) continue;
        write(tile + (first + STRAND - 2) * PITCH + column, sums.plain);
        write(tile + (first + STRAND - 1) * PITCH + column, sums.weighted);
    }
}

/* place(row) is the offset of the first element of one of the tile's rows. The output is dense, so
 * if its rows are whole runs then every place is at the start of one. */
template <class Place>
DEVICE void store_tile(T *tile, const Target &to, Place place) {
    const Epilogue &after = to.after;
    if (to.columns % WIDE || !fit_packs(to.out, to.bias, after.addend, after.mask, to.x, to.means))
        store_strands<1>(tile, to, place);
    else if (to.bias || after.addend || after.relu || after.mask || to.x)
        store_strands<WIDE>(tile, to, place);
    else /* with nothing to load, instructions are the limit, and these constants spare many */
        store_strands<WIDE>(tile, {to.out, nullptr, {}, to.rows, to.columns, to.sums}, place);
    if (!to.sums) return;
    __syncthreads();
    for (int i = threadIdx.x; i < ROWS / SLAB * COLUMNS; i += TILE_THREADS) {
        int slab = i / COLUMNS, column = i % COLUMNS;
        if (column >= to.columns || slab * SLAB >= to.rows) continue;
        const T *first = tile + slab * SLAB * PITCH + column;
        Run<1> centre = rounded(centres_of<1>(to.rows - slab * SLAB, [&](int n) {
            return Run<1>{to.bias ? first[n * PITCH] + to.bias[column] : first[n * PITCH]};
        }));
        first += (STRAND - 2) * PITCH;
        to.sums[column * to.slabs + slab] =
            add_strands(centre.at[0], first, first + PITCH, STRAND * PITCH);
    }
}
