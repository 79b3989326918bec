/* What the convolutions on the two kinds of tile share. It comes after either. */
#include "patches.cuh"

/* Where each of a tile's pixels is read and written. */
struct Pixels {
    Site sites[ROWS];
    i64 places[ROWS];
};

DEVICE void find_pixels(Pixels &pixels, const Patches &p, const Piece &piece) {
    for (int row = threadIdx.x; row < ROWS; row += TILE_THREADS) {
        pixels.sites[row] = pixel_site(p, piece.row + row, p.pixels);
        pixels.places[row] = output_place(p, piece.row + row);
    }
    __syncthreads();
}

/* `to` is as for the first tile. */
DEVICE void store_pixels(T *tile, const Patches &p, const Piece &piece, const Tiling &tiling,
                         const Pixels &pixels, Target to) {
    int filter = piece.product * p.job.filters.value + piece.column;
    to.out += blockIdx.y * tiling.part_stride;
    to.rows = p.pixels - piece.row, to.columns = p.job.filters.value - piece.column;
    to.slabs = (p.pixels + SLAB - 1) / SLAB;
    if (to.bias) to.bias += filter;
    if (to.means) to.means += filter;
    if (to.sums) to.sums += filter * to.slabs + piece.row / SLAB;
    store_tile(tile, to, [&](int row) { return pixels.places[row] + filter; });
}

/* A part of a filter gradient is [group][term][filter]. */
DEVICE void store_terms(T *tile, const Patches &p, const Piece &piece, const Tiling &tiling,
                        Item *parts) {
    int filters = p.job.filters.value;
    i64 corner = ((i64)piece.product * p.terms + piece.row) * filters + piece.column;
    Target to = {parts + blockIdx.y * tiling.part_stride};
    to.rows = p.terms - piece.row, to.columns = filters - piece.column;
    store_tile(tile, to, [&](int row) { return corner + (i64)row * filters; });
}
