/* A convolution's filter gradient on tensor cores, as transposed patches @ dy. A group's channels
 * are whole chunks, and so is `line`, the distance between dy's pixels. */
#include "mma_tiles.cuh"
#include "convolution.cuh"

KERNEL(TILE_THREADS, RESIDENT)
mma_correlate(const Convolution job, const Tiling tiling, u32 line, const Operand *x,
              const Operand *dy, T *parts) {
    constexpr int A_LINE = ROWS * sizeof(Operand), B_LINE = COLUMNS * sizeof(Operand);
    __shared__ Site pixels[2][DEPTH]; /* of the panel that is being copied, and of the next */
    Patches p = patches_of(job, 0);
    Piece piece = piece_of(tiling, p.pixels);
    auto find_pixels = [&](u32 k) {
        if (threadIdx.x < DEPTH)
            pixels[k / DEPTH % 2][threadIdx.x] = pixel_site(p, k + threadIdx.x, piece.end);
    };
    find_pixels(piece.start);
    __syncthreads();

    Site term = term_site(p, piece.row + own_chunk<A_LINE>() * CHUNK, p.terms);
    u32 filter = piece.column + own_chunk<B_LINE>() * CHUNK;
    x += group_start(job, piece.product);
    dy += piece.product * job.filters.value + filter;
    auto copy_patches = [&](u8 *panel, u32 k) {
        for_own_chunks<TILE_THREADS, DEPTH, A_LINE>(panel, [&](u8 *to, u32 n) {
            Site pixel = pixels[k / DEPTH % 2][n];
            copy_async<THROUGH_L1>(to, element_at(x, pixel, term), is_inside(p, pixel, term));
        });
        find_pixels(k + DEPTH);
    };
    auto copy_gradients = [&](u8 *panel, u32 k) {
        u32 end = filter < job.filters.value ? piece.end - k : 0;
        const Operand *from = dy + (u64)k * line;
        for_own_chunks<TILE_THREADS, DEPTH, B_LINE>(panel, [&](u8 *to, u32 n) {
            copy_async<false>(to, from + (u64)n * line, n < end);
        });
    };
    store_terms(multiply<true>(piece, copy_patches, copy_gradients), p, piece, tiling, parts);
}
