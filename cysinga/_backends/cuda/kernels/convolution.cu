/* Convolution and its input gradient as patches @ packed filters. The patches are never stored. */
#include "tiles.cuh"
#include "convolution.cuh"

KERNEL(TILE_THREADS)
convolve(const Convolution job, const Tiling tiling, const Matrix packing, const T *__restrict__ x,
         const T *__restrict__ packed, T *y, const T *bias, const T *addend, bool relu,
         const T *mask, T *sums, const T *normalized, const T *means) {
    __shared__ Tile tile;
    __shared__ Pixels pixels;
    Patches p = patches_of(job, blockIdx.z);
    Piece piece = piece_of(tiling, p.terms);
    if (piece.row >= p.pixels) return; /* this phase is smaller than the first */
    find_pixels(pixels, p, piece);

    x += group_start(job, piece.product);
    packed += p.terms_before * packing.depth_stride + piece.product * packing.side;
    bool in_runs = job.in_runs && fits_pack(x);
    Share of_a = share_of(true), of_b = share_of(false);
    multiply(tile, piece, of_a, of_b, [&](Fetched<ROWS> &a, Fetched<COLUMNS> &b, u32 k) {
        if (in_runs) {
            Site term = term_site(p, k + of_a.k, piece.end);
            UNROLLED_FOR (int n = 0; n < ROWS / BAND; n++)
                a.band[n] = gather<WIDE>(p, x, pixels.sites[of_a.i + n * BAND], term);
        } else {
            UNROLLED_FOR (int e = 0; e < WIDE; e++) {
                Site term = term_site(p, k + of_a.k + e, piece.end);
                UNROLLED_FOR (int n = 0; n < ROWS / BAND; n++)
                    a.band[n].at[e] = gather<1>(p, x, pixels.sites[of_a.i + n * BAND], term).at[0];
            }
        }
        fetch_runs<WIDE>(b, of_b, packing, packed, piece.column, k, piece.end);
    });
    Target to = {y, bias, {addend, relu, mask}, 0, 0, (SlabSums *)sums, 0, normalized, means};
    store_pixels(tile.at, p, piece, tiling, pixels, to);
}
