/* A convolution's filter gradient as transposed patches @ dy. */
#include "tiles.cuh"
#include "convolution.cuh"

KERNEL(TILE_THREADS)
correlate(const Convolution job, const Tiling tiling, const Matrix gradients,
          const T *__restrict__ x, const T *__restrict__ dy, T *parts) {
    __shared__ Tile tile;
    __shared__ Site terms[WIDE][ROWS / WIDE]; /* so that neighbouring threads read neighbours */
    Patches p = patches_of(job, 0);
    Piece piece = piece_of(tiling, p.pixels);
    if (int t = threadIdx.x; t < ROWS)
        terms[t % WIDE][t / WIDE] = term_site(p, piece.row + t, p.terms);
    __syncthreads();

    x += group_start(job, piece.product);
    dy += piece.product * job.filters.value;
    bool in_runs = job.in_runs && fits_pack(x);
    Share share = share_of(false);
    multiply(tile, piece, share, share, [&](Fetched<ROWS> &a, Fetched<COLUMNS> &b, u32 k) {
        Site pixel = pixel_site(p, k + share.k, piece.end);
        int run = share.i / WIDE;
        if (in_runs) {
            UNROLLED_FOR (int n = 0; n < ROWS / BAND; n++)
                a.band[n] = gather<WIDE>(p, x, pixel, terms[0][run + n * BAND / WIDE]);
        } else {
            UNROLLED_FOR (int n = 0; n < ROWS / BAND; n++)
                UNROLLED_FOR (int e = 0; e < WIDE; e++)
                    a.band[n].at[e] = gather<1>(p, x, pixel, terms[e][run + n * BAND / WIDE]).at[0];
        }
        fetch_matrix(b, share, gradients, dy, piece.column, k, piece.end);
    });
    store_terms(tile.at, p, piece, tiling, parts);
}
